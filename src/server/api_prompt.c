/* Prompts from token ids and from text, and their truncation. */
#include "server/api.h"

#include "base/util.h"

latens_status api_require_tokenizer(const api_request *request, const char *field, latens_error *error) {
    if (request->tokenizer)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, field,
                         "'%s' needs a tokenizer and the checkpoint has none; it serves only completions of "
                         "token ids",
                         field);
}

latens_status api_read_tokens(api_request *request, const json_object *array, const char *field,
                              api_prompt *prompt, latens_error *error) {
    if (!json_object_is_type(array, json_type_array))
        return LT_FAIL_JSON(error, array, field, "an array of token ids");
    const lt_json_packed *packed = lt_json_packed_items(array);
    size_t count = packed ? packed->count : json_object_array_length(array);
    int32_t *tokens = API_NEW(request, int32_t, count);
    if (!tokens)
        return LT_FAIL_MEMORY(error);
    int32_t last = latens_engine_describe(request->config->engine)->vocab_size - 1;
    for (size_t i = 0; i < count; i++) {
        if (packed && (tokens[i] = packed->items[i]) <= last)
            continue;
        json_object *item =
            packed ? json_object_new_int(tokens[i]) : json_object_get(json_object_array_get_idx(array, i));
        int64_t token;
        latens_status status = lt_json_as_int64(item, field, 0, last, &token, error);
        json_object_put(item);
        if (status != LATENS_OK) {
            lt_error_prefix(error, "the token id at position %zu is out of vocabulary", i);
            return status;
        }
        tokens[i] = (int32_t)token;
    }
    *prompt = (api_prompt){.tokens = tokens, .count = count};
    return LATENS_OK;
}

size_t api_context_length(const api_request *request) {
    return (size_t)latens_engine_describe(request->config->engine)->plan->max_model_len;
}

size_t api_token_limit(const api_request *request) {
    return request->truncation ? 0 : api_context_length(request);
}

latens_status api_refuse_length(const api_request *request, size_t count, latens_error *error) {
    return LT_FAIL_PARAM(error, LATENS_INVALID, "prompt",
                         "'prompt' has about %zu tokens, but this model's maximum context length is %zu "
                         "tokens, reply included",
                         count, api_context_length(request));
}

static latens_status encode(api_request *request, const char *text, size_t length, unsigned flags,
                            api_prompt *prompt, latens_error *error) {
    int32_t *tokens;
    size_t count;
    LT_TRY(latens_tokenizer_encode(request->tokenizer, text, length, flags, &tokens, &count, error));
    *prompt = (api_prompt){.tokens = api_keep(request, tokens, count * sizeof *tokens), .count = count};
    latens_free(tokens);
    return prompt->tokens ? LATENS_OK : LT_FAIL_MEMORY(error);
}

latens_status api_read_text(api_request *request, const json_object *string, bool add_special_tokens,
                            size_t limit, api_prompt *prompt, latens_error *error) {
    const char *text;
    size_t length;
    LT_TRY(lt_json_as_string(string, "prompt", &text, &length, error));
    LT_TRY(api_require_tokenizer(request, "prompt", error));
    size_t excessive = latens_tokenizer_estimate_excess(request->tokenizer, text, length, limit);
    *prompt = (api_prompt){.count = excessive};
    if (excessive)
        return LATENS_OK;
    LT_TRY(encode(request, text, length, add_special_tokens ? LATENS_ADD_SPECIAL_TOKENS : 0, prompt, error));
    if (request->echo) {
        prompt->text = api_keep(request, text, length);
        prompt->text_length = length;
    }
    return prompt->text || !request->echo ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* Bounds the text that token ids decode to, since two bytes of a body can name a token of hundreds. */
static latens_status check_decoded_length(api_request *request, const api_prompt *prompt,
                                          latens_error *error) {
    size_t limit = request->config->max_memory_bytes / 32, length;
    for (size_t i = 0; i < prompt->count; i++) {
        latens_tokenizer_piece(request->tokenizer, prompt->tokens[i], &length);
        request->decoded_bytes += length;
    }
    if (request->decoded_bytes <= limit)
        return LATENS_OK;
    return LT_FAIL(error, LATENS_INVALID,
                   "the text of these tokens is over the limit of %zu bytes; send fewer", limit);
}

latens_status api_decode_prompt(api_request *request, api_prompt *prompt, latens_error *error) {
    char *text;
    LT_TRY(check_decoded_length(request, prompt, error));
    LT_TRY(latens_tokenizer_decode(request->tokenizer, prompt->tokens + prompt->unechoed_count,
                                   prompt->count - prompt->unechoed_count, 0, &text, &prompt->text_length,
                                   error));
    prompt->text = api_keep(request, text, prompt->text_length);
    latens_free(text);
    return prompt->text ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* The tokens that the tokenizer adds to any text, such as BOS. */
static latens_status find_added_tokens(api_request *request, api_prompt *added, latens_error *error) {
    return encode(request, "", 0, LATENS_ADD_SPECIAL_TOKENS, added, error);
}

/* The prompt becomes `first` and then `count` of its own tokens, starting at `from`. */
static latens_status splice(api_request *request, api_prompt first, size_t from, size_t count,
                            api_prompt *prompt, latens_error *error) {
    int32_t *tokens = API_NEW(request, int32_t, first.count + count);
    if (!tokens)
        return LT_FAIL_MEMORY(error);
    if (first.count)
        memcpy(tokens, first.tokens, first.count * sizeof *tokens);
    if (count)
        memcpy(tokens + first.count, prompt->tokens + from, count * sizeof *tokens);
    size_t stable = LT_MIN(prompt->stable_count - LT_MIN(prompt->stable_count, from), count);
    *prompt = (api_prompt){.tokens = tokens,
                           .count = first.count + count,
                           .stable_count = stable ? first.count + stable : 0,
                           .is_spliced = true};
    return LATENS_OK;
}

latens_status api_add_special_tokens(api_request *request, api_prompt *prompt, latens_error *error) {
    api_prompt added;
    LT_TRY(find_added_tokens(request, &added, error));
    return added.count && prompt->tokens ? splice(request, added, 0, prompt->count, prompt, error)
                                         : LATENS_OK;
}

latens_status api_truncate(api_request *request, bool has_added_tokens, api_prompt *prompt,
                           latens_error *error) {
    size_t context = api_context_length(request), kept = (size_t)request->truncation;
    if (request->truncation < 0) {
        int32_t reply = request->sampling.max_tokens;
        kept = context - LT_MIN(context - 1, reply < 0 ? 1 : (size_t)reply);
    }
    if (!request->truncation || prompt->count <= kept)
        return LATENS_OK;
    api_prompt added = {0};
    if (has_added_tokens)
        LT_TRY(find_added_tokens(request, &added, error));
    size_t leading = 0;
    while (leading < LT_MIN(added.count, kept) && added.tokens[leading] == prompt->tokens[leading])
        leading++;
    added.count = leading;
    size_t from = request->truncates_right ? leading : prompt->count - (kept - leading);
    LT_TRY(splice(request, added, from, kept - leading, prompt, error));
    prompt->unechoed_count = leading;
    return request->echo && request->tokenizer ? api_decode_prompt(request, prompt, error) : LATENS_OK;
}
