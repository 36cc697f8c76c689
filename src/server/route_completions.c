/* POST /v1/completions. */
#include "server/openai.h"

#include "base/utf8.h"
#include "base/util.h"

#include <limits.h>
#include <string.h>

enum { DEFAULT_MAX_TOKENS = 16 };

static latens_status read_prompt(api_request *request, const json_object *json, bool add_special_tokens,
                                 api_prompt *prompt, latens_error *error) {
    bool is_text = json_object_is_type(json, json_type_string);
    if (!is_text && !json_object_is_type(json, json_type_array))
        return LT_FAIL_JSON(error, json, "prompt", "text, token ids, or a list of either");
    LT_TRY(is_text ? api_read_text(request, json, add_special_tokens, api_token_limit(request), prompt, error)
                   : api_read_tokens(request, json, "prompt", prompt, error));
    if (!prompt->tokens && prompt->count)
        return api_refuse_length(request, prompt->count, error);
    if (!is_text && request->echo && request->tokenizer)
        LT_TRY(api_decode_prompt(request, prompt, error));
    return api_truncate(request, is_text && add_special_tokens, prompt, error);
}

static bool is_list_of_prompts(const json_object *json) {
    if (!json_object_is_type(json, json_type_array))
        return false;
    const json_object *first = json_object_array_get_idx(json, 0);
    return json_object_is_type(first, json_type_string) || json_object_is_type(first, json_type_array);
}

static latens_status read_prompts(api_request *request, const json_object *body, latens_error *error) {
    bool add_special_tokens = true;
    LT_TRY(lt_json_get_bool(body, "add_special_tokens", &add_special_tokens, error));
    const json_object *json = lt_json_get(body, "prompt");
    if (!json)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "prompt",
                             "Either prompt or prompt_embeds must be provided and non-empty. This server "
                             "takes only 'prompt'.");
    bool several = is_list_of_prompts(json);
    request->prompt_count = several ? json_object_array_length(json) : 1;
    LT_TRY(api_check_choice_count(request, error));
    request->prompts = API_NEW(request, api_prompt, request->prompt_count);
    if (!request->prompts)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < request->prompt_count; i++)
        LT_TRY(read_prompt(request, several ? json_object_array_get_idx(json, i) : json, add_special_tokens,
                           &request->prompts[i], error));
    return LATENS_OK;
}

/* As in vLLM, `return_token_ids` gives a text back as its ids, in place of an echo. A request that only
 * scores its prompt, or sends ids itself, would get nothing that way. */
static bool echoes_as_ids(const api_request *request, const json_object *prompt) {
    const json_object *first = is_list_of_prompts(prompt) ? json_object_array_get_idx(prompt, 0) : prompt;
    return request->return_token_ids && request->sampling.max_tokens &&
           json_object_is_type(first, json_type_string);
}

static latens_status read_body(api_request *request, json_object *body, lt_buffer *reply,
                               latens_error *error) {
    (void)reply;
    static const api_refusal refusals[] = {{"suffix", "[\"\"]"}, {"prompt_embeds", "[[]]"}};
    latens_request *sampling = &request->sampling;
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    LT_TRY(api_read_sampling(request, body, error));
    LT_TRY(lt_json_get_bool(body, "echo", &request->echo, error));
    sampling->max_tokens = DEFAULT_MAX_TOKENS;
    LT_TRY(lt_json_get_int(body, "max_tokens", request->echo ? 0 : 1, INT_MAX, &sampling->max_tokens, error));
    LT_TRY(api_read_alternative_count(request, body, "logprobs", &sampling->logprobs, error));
    LT_TRY(api_check_stream_options(request, body, error));
    request->echo &= !echoes_as_ids(request, lt_json_get(body, "prompt"));
    LT_TRY(api_read_scores(request, body, error));
    request->wants_text_offsets = sampling->logprobs >= 0;
    LT_TRY(api_read_demands(request, body, (latens_demands){0}, error));
    return read_prompts(request, body, error);
}

/* How many of the prompt's tokens go into this reply or chunk. */
static size_t echoed_count(const api_choice *choice) {
    return choice->request->echo && !choice->begun ? choice->prompt->count - choice->prompt->unechoed_count
                                                   : 0;
}

/* Log-probabilities by index, over the echoed and then the generated tokens. A prompt's first
 * token has no entry. */
static api_position position_at(const api_choice *choice, size_t index) {
    size_t echoed = echoed_count(choice);
    if (index >= echoed)
        return api_reply_position(choice, index - echoed);
    index += choice->prompt->unechoed_count;
    return index ? api_prompt_position(choice, index - 1) : (api_position){0};
}

static void write_token(const api_choice *choice, size_t index, lt_buffer *out) {
    const latens_logprobs *entry = position_at(choice, index).entry;
    openai_write_token(choice->request, entry ? entry->token : choice->prompt->tokens[0], out);
}

static void write_token_logprob(const api_choice *choice, size_t index, lt_buffer *out) {
    const latens_logprobs *entry = position_at(choice, index).entry;
    if (entry)
        openai_write_logprob(entry->logprob, out);
    else
        lt_buffer_puts(out, "null");
}

static void write_pair(const api_request *request, int32_t token, float logprob, lt_buffer *out) {
    openai_write_token(request, token, out);
    lt_buffer_puts(out, ":");
    openai_write_logprob(logprob, out);
}

/* The chosen token, and then the other alternatives. */
static void write_alternatives(const api_choice *choice, size_t index, lt_buffer *out) {
    api_position position = position_at(choice, index);
    const latens_logprobs *entry = position.entry;
    lt_buffer_puts(out, entry ? "{" : "null");
    if (!entry)
        return;
    int32_t count = position.count;
    if (index < echoed_count(choice))
        count = LT_MIN(count, choice->request->sampling.logprobs);
    write_pair(choice->request, entry->token, entry->logprob, out);
    for (int32_t i = 0; i < count; i++) {
        latens_alternative other = api_alternative(position, i);
        if (other.token != entry->token) {
            lt_buffer_puts(out, ",");
            write_pair(choice->request, other.token, other.logprob, out);
        }
    }
    lt_buffer_puts(out, "}");
}

static void write_column(const api_choice *choice, const char *opening,
                         void (*write_item)(const api_choice *, size_t, lt_buffer *), lt_buffer *out) {
    lt_buffer_puts(out, opening);
    for (size_t i = 0; i < echoed_count(choice) + choice->logprobs.count; i++) {
        api_separate(i, out);
        write_item(choice, i, out);
    }
    lt_buffer_puts(out, "]");
}

/* Whether the prompt's first token is one that the tokenizer added, such as BOS, and so has no text. */
static bool begins_with_added_token(const latens_tokenizer *tokenizer, const api_prompt *prompt) {
    size_t length;
    const char *piece = latens_tokenizer_piece(tokenizer, prompt->tokens[0], &length);
    return length && lt_utf8_valid_prefix(piece, length) == length &&
           (length > prompt->text_length || memcmp(piece, prompt->text, length) != 0);
}

static void write_echo_offsets(const api_choice *choice, lt_buffer *out) {
    const latens_tokenizer *tokenizer = choice->request->tokenizer;
    latens_detokenizer *detokenizer = NULL;
    if (tokenizer && latens_detokenizer_create(tokenizer, 0, &detokenizer, NULL) != LATENS_OK)
        out->failed = true;
    size_t first = choice->prompt->unechoed_count;
    for (size_t i = first, offset = 0, length; i < choice->prompt->count; i++) {
        lt_buffer_printf(out, i > first ? ",%zu" : "%zu", offset);
        if (!detokenizer || (i == 0 && begins_with_added_token(tokenizer, choice->prompt)))
            continue;
        const char *text = latens_detokenizer_push(detokenizer, choice->prompt->tokens[i], &length);
        offset += lt_utf8_count(text, length);
    }
    latens_detokenizer_destroy(detokenizer);
}

static void write_logprobs(const api_choice *choice, lt_buffer *out) {
    write_column(choice, "{\"tokens\":[", write_token, out);
    write_column(choice, ",\"token_logprobs\":[", write_token_logprob, out);
    write_column(choice, ",\"top_logprobs\":[", write_alternatives, out);
    lt_buffer_puts(out, ",\"text_offset\":[");
    size_t echoed = echoed_count(choice);
    if (echoed)
        write_echo_offsets(choice, out);
    for (size_t i = 0; i < choice->text_offsets.count; i++)
        lt_buffer_printf(out, echoed + i ? ",%zu" : "%zu", choice->text_offsets.items[i]);
    lt_buffer_puts(out, "]}");
}

static void write_text(const api_choice *choice, lt_buffer *out) {
    if (!echoed_count(choice)) {
        lt_json_append_string(out, choice->text.data, choice->text.length);
        return;
    }
    lt_buffer joined = {0};
    lt_buffer_append(&joined, choice->prompt->text, choice->prompt->text_length);
    lt_buffer_append(&joined, choice->text.data, choice->text.length);
    lt_json_append_string(out, joined.data, joined.length);
    out->failed |= joined.failed;
    lt_buffer_free(&joined);
}

static void write_content(const api_choice *choice, lt_buffer *out) {
    lt_buffer_puts(out, ",\"text\":");
    write_text(choice, out);
    lt_buffer_puts(out, ",\"logprobs\":");
    if (choice->request->sampling.logprobs >= 0)
        write_logprobs(choice, out);
    else
        lt_buffer_puts(out, "null");
    if (!choice->begun)
        openai_write_prompt(choice, out);
}

static const openai_format FORMAT = {
    .reply_object = "text_completion", .chunk_object = "text_completion", .write_content = write_content};

static void write_reply(const api_request *request, lt_buffer *out) {
    openai_write_reply(&FORMAT, request, out);
}

static void write_chunk(api_choice *choice, lt_buffer *out) {
    openai_write_chunk(&FORMAT, choice, out);
}

static void write_end(api_request *request, int status, const latens_error *failure, lt_buffer *out) {
    openai_write_end(&FORMAT, request, status, failure, out);
}

const api_route api_completions = {read_body,
                                   "cmpl-",
                                   write_reply,
                                   write_chunk,
                                   .write_end = write_end,
                                   .bulk_keys.packed = "prompt",
                                   .takes_client_id = true};
