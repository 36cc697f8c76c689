/* POST /tokenize and /detokenize. */
#include "server/api_chat.h"
#include "server/openai.h"

#include "text/tokenizer.h"

static latens_status read_prompt(api_request *request, json_object *body, api_prompt *prompt,
                                 latens_error *error) {
    size_t limit = request->config->max_tokenize_tokens;
    if (lt_json_get(body, "messages")) {
        api_turns turns;
        LT_TRY(api_read_turns(request, body, &turns, error));
        return api_render(request, body, &turns, limit, prompt, error);
    }
    const json_object *text = lt_json_get(body, "prompt");
    if (!text)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "prompt", "'prompt' or 'messages' is required");
    bool add_special_tokens = true;
    LT_TRY(lt_json_get_bool(body, "add_special_tokens", &add_special_tokens, error));
    return api_read_text(request, text, add_special_tokens, limit, prompt, error);
}

static void write_token_strings(const api_request *request, const api_prompt *prompt, lt_buffer *out) {
    lt_buffer spelling = {0};
    lt_buffer_puts(out, ",\"token_strs\":[");
    for (size_t i = 0; i < prompt->count; i++) {
        api_separate(i, out);
        lt_buffer_truncate(&spelling, 0);
        lt_tokenizer_spell(request->tokenizer, prompt->tokens[i], &spelling);
        lt_json_append_string(out, spelling.data, spelling.length);
    }
    out->failed |= spelling.failed;
    lt_buffer_free(&spelling);
    lt_buffer_puts(out, "]");
}

static latens_status tokenize(api_request *request, json_object *body, lt_buffer *reply,
                              latens_error *error) {
    api_prompt prompt;
    bool with_strings = false;
    LT_TRY(lt_json_get_bool(body, "return_token_strs", &with_strings, error));
    LT_TRY(read_prompt(request, body, &prompt, error));
    size_t limit = request->config->max_tokenize_tokens;
    if (limit && prompt.count > limit)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "input_tokens",
                             "the input has about %zu tokens, but the maximum context length for /tokenize "
                             "is %zu tokens (--max-tokenize-tokens)",
                             prompt.count, limit);
    lt_buffer_printf(reply, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", prompt.count,
                     latens_engine_describe(request->config->engine)->plan->max_model_len);
    openai_write_token_ids(prompt.tokens, prompt.count, reply);
    if (with_strings)
        write_token_strings(request, &prompt, reply);
    else
        lt_buffer_puts(reply, ",\"token_strs\":null");
    lt_buffer_puts(reply, "}");
    return LATENS_OK;
}

static latens_status detokenize(api_request *request, json_object *body, lt_buffer *reply,
                                latens_error *error) {
    api_prompt prompt;
    LT_TRY(lt_json_require(body, "tokens", error));
    LT_TRY(api_require_tokenizer(request, "tokens", error));
    LT_TRY(api_read_tokens(request, lt_json_get(body, "tokens"), "tokens", &prompt, error));
    LT_TRY(api_decode_prompt(request, &prompt, error));
    lt_buffer_puts(reply, "{\"prompt\":");
    lt_json_append_string(reply, prompt.text, prompt.text_length);
    lt_buffer_puts(reply, "}");
    return LATENS_OK;
}

const api_route api_tokenize = {.read = tokenize, .bulk_keys.unparsed = "messages"},
                api_detokenize = {.read = detokenize};
