/* POST /v1/chat/completions. */
#include "server/openai.h"

#include "base/util.h"

#include <limits.h>

static latens_status read_logprobs(latens_request *sampling, const json_object *body, latens_error *error) {
    bool wanted = false;
    int alternatives = 0;
    LT_TRY(lt_json_get_bool(body, "logprobs", &wanted, error));
    LT_TRY(lt_json_get_int(body, "top_logprobs", 0, LATENS_MAX_LOGPROBS, &alternatives, error));
    if (alternatives && !wanted)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "top_logprobs", "'top_logprobs' needs 'logprobs': true");
    sampling->logprobs = wanted ? alternatives : -1;
    return LATENS_OK;
}

static latens_status read_body(api_request *request, json_object *body, lt_buffer *reply,
                               latens_error *error) {
    (void)reply;
    static const api_refusal refusals[] = {
        {"tools", "[[]]"},     {"tool_choice", "[\"none\", \"auto\"]"},
        {"functions", "[[]]"}, {"function_call", "[\"none\", \"auto\"]"},
        {"echo", "[false]"},   {"modalities", "[[\"text\"]]"},
        {"audio", "[]"},       {"web_search_options", "[]"},
    };
    latens_request *sampling = &request->sampling;
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    LT_TRY(api_read_sampling(request, body, error));
    LT_TRY(lt_json_get_int(body, "max_tokens", 1, INT_MAX, &sampling->max_tokens, error));
    LT_TRY(lt_json_get_int(body, "max_completion_tokens", 1, INT_MAX, &sampling->max_tokens, error));
    LT_TRY(read_logprobs(sampling, body, error));
    request->prompts = API_NEW(request, api_prompt, 1);
    if (!request->prompts)
        return LT_FAIL_MEMORY(error);
    request->prompt_count = 1;
    return api_read_conversation(request, body, request->prompts, error);
}

/* Leaves the object open. */
static void write_token(const api_request *request, int32_t token, float logprob, lt_buffer *out) {
    lt_buffer_puts(out, "{\"token\":");
    openai_write_token(request, token, out);
    lt_buffer_puts(out, ",\"logprob\":");
    openai_write_logprob(logprob, out);
    lt_buffer_puts(out, ",\"bytes\":[");
    size_t length;
    const char *piece = latens_tokenizer_piece(request->tokenizer, token, &length);
    for (size_t i = 0; i < length; i++)
        lt_buffer_printf(out, i ? ",%d" : "%d", (unsigned char)piece[i]);
    lt_buffer_puts(out, "]");
}

static void write_position(const api_request *request, const latens_logprobs *entry, lt_buffer *out) {
    write_token(request, entry->token, entry->logprob, out);
    lt_buffer_puts(out, ",\"top_logprobs\":[");
    for (size_t i = 0; i < (size_t)entry->top_count; i++) {
        openai_separate(i, out);
        write_token(request, entry->top_tokens[i], entry->top_logprobs[i], out);
        lt_buffer_puts(out, "}");
    }
    lt_buffer_puts(out, "]}");
}

static void write_logprobs(const api_choice *choice, lt_buffer *out) {
    lt_buffer_puts(out, "{\"content\":[");
    for (size_t i = 0; i < choice->logprobs.count; i++) {
        openai_separate(i, out);
        write_position(choice->request, &choice->logprobs.items[i], out);
    }
    lt_buffer_puts(out, "]}");
}

static void write_content(const api_choice *choice, lt_buffer *out) {
    lt_buffer_puts(out, choice->request->stream ? ",\"delta\":{" : ",\"message\":{");
    if (!choice->begun)
        lt_buffer_puts(out, "\"role\":\"assistant\",");
    lt_buffer_puts(out, "\"content\":");
    lt_json_append_string(out, choice->text.data, choice->text.length);
    lt_buffer_puts(out, "},\"logprobs\":");
    if (choice->logprobs.count)
        write_logprobs(choice, out);
    else
        lt_buffer_puts(out, "null");
}

static void write_extras(const api_request *request, lt_buffer *out) {
    openai_write_prompt_ids(request, request->prompts, out);
}

static const openai_format FORMAT = {"chat.completion", "chat.completion.chunk", write_content, write_extras};

static void write_reply(const api_request *request, lt_buffer *out) {
    openai_write_reply(&FORMAT, request, out);
}

/* A choice opens with a chunk that has only the role, as OpenAI's do: the official client's accumulator
 * counts the log-probabilities of a first chunk twice. */
static void write_chunk(const api_choice *choice, lt_buffer *out) {
    if (!choice->begun)
        openai_write_chunk(&FORMAT, &(api_choice){.request = choice->request, .index = choice->index}, out);
    api_choice content = *choice;
    content.begun = true;
    openai_write_chunk(&FORMAT, &content, out);
}

static void write_end(const api_request *request, int status, const latens_error *failure, lt_buffer *out) {
    openai_write_end(&FORMAT, request, status, failure, out);
}

const api_route api_chat = {read_body, "chatcmpl", write_reply, write_chunk, write_end};
