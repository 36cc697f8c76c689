/* POST /inference/v1/generate: vLLM's route from token ids to token ids, for callers that render and parse
 * elsewhere. */
#include "server/api_chat.h"
#include "server/openai.h"

#include "base/util.h"

#include <limits.h>

/* Moves the fields of `sampling_params` up into the body, where the other routes have them. */
static latens_status lift_sampling(json_object *body, latens_error *error) {
    json_object *params;
    LT_TRY(lt_json_require(body, "sampling_params", error));
    LT_TRY(lt_json_get_object(body, "sampling_params", &params, error));
    json_object_object_foreach(params, key, value) {
        if (value && !lt_json_get(body, key))
            LT_TRY(api_set_field(body, key, json_object_get(value), error));
    }
    return LATENS_OK;
}

static latens_status read_reply_form(api_request *request, const json_object *body, latens_error *error) {
    const json_object *mode = lt_json_get(body, "output_mode");
    const char *id = NULL;
    LT_TRY(lt_json_get_string(body, "request_id", &id, NULL, error));
    request->client_id = id ? api_keep(request, id, strlen(id)) : NULL;
    request->return_token_ids = true;
    if (!mode || lt_json_is(mode, "tokens"))
        return LATENS_OK;
    request->returns_text = true;
    return lt_json_is(mode, "text") ? api_require_tokenizer(request, "output_mode", error)
                                    : LT_FAIL_JSON(error, mode, "output_mode", "tokens or text");
}

static latens_status read_body(api_request *request, json_object *body, lt_buffer *reply,
                               latens_error *error) {
    (void)reply;
    static const api_refusal refusals[] = {{"features", "[]"},
                                           {"content_parts", "[[]]"},
                                           {"extra_args", "[{}]"},
                                           {"prompt_logprob_token_ids", "[[]]"},
                                           {"reasoning_ended", "[true]"}};
    latens_request *sampling = &request->sampling;
    LT_TRY(lift_sampling(body, error));
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    LT_TRY(api_read_sampling(request, body, error));
    LT_TRY(lt_json_get_int(body, "max_tokens", 1, INT_MAX, &sampling->max_tokens, error));
    LT_TRY(api_read_alternative_count(request, body, "logprobs", &sampling->logprobs, error));
    LT_TRY(api_read_scores(request, body, error));
    LT_TRY(api_read_demands(request, body, (latens_demands){0}, error));
    LT_TRY(read_reply_form(request, body, error));
    request->prompts = API_NEW(request, api_prompt, 1);
    if (!request->prompts)
        return LT_FAIL_MEMORY(error);
    request->prompt_count = 1;
    LT_TRY(api_read_tokens(request, lt_json_get(body, "token_ids"), "token_ids", request->prompts, error));
    return api_truncate(request, false, request->prompts, error);
}

/* Leaves the object open. A rank of 0 is not known. */
static void write_token(latens_alternative token, int32_t rank, lt_buffer *out) {
    lt_buffer_printf(out, "{\"token_id\":%d,\"logprob\":", token.token);
    openai_write_logprob(token.logprob, out);
    if (rank)
        lt_buffer_printf(out, ",\"rank\":%d", rank);
    else
        lt_buffer_puts(out, ",\"rank\":null");
}

static void write_position(api_position position, bool is_ranked, lt_buffer *out) {
    int32_t rank = 0;
    for (int32_t i = 0; is_ranked && i < position.count; i++)
        rank = api_alternative(position, i).token == position.entry->token ? i + 1 : rank;
    write_token((latens_alternative){.token = position.entry->token, .logprob = position.entry->logprob},
                rank, out);
    lt_buffer_puts(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < position.count; i++) {
        api_separate((size_t)i, out);
        write_token(api_alternative(position, i), is_ranked ? i + 1 : 0, out);
        lt_buffer_puts(out, "}");
    }
    lt_buffer_puts(out, "]}");
}

static void write_tokens(const api_choice *choice, lt_buffer *out) {
    lt_buffer_puts(out, choice->logprobs.count ? ",\"logprobs\":{\"content\":[" : ",\"logprobs\":null");
    for (size_t i = 0; i < choice->logprobs.count; i++) {
        api_separate(i, out);
        write_position(api_reply_position(choice, i), !choice->request->sampling.logprob_token_count, out);
    }
    lt_buffer_puts(out, choice->logprobs.count ? "]}" : "");
}

static void write_text(const api_choice *choice, lt_buffer *out) {
    lt_buffer_puts(out, ",\"text\":");
    lt_json_append_string(out, choice->text.data, choice->text.length);
    openai_write_chat_logprobs(choice, out);
}

static openai_format format_of(const api_request *request) {
    const char *mode = request->returns_text ? "text" : "tokens";
    return (openai_format){.id_key = "request_id",
                           .object_key = "output_mode",
                           .reply_object = mode,
                           .chunk_object = mode,
                           .write_content = request->returns_text ? write_text : write_tokens,
                           .write_extras = openai_write_only_prompt};
}

static void write_reply(const api_request *request, lt_buffer *out) {
    openai_format format = format_of(request);
    openai_write_reply(&format, request, out);
}

static void write_chunk(api_choice *choice, lt_buffer *out) {
    openai_format format = format_of(choice->request);
    openai_write_chunk(&format, choice, out);
}

static void write_end(api_request *request, int status, const latens_error *failure, lt_buffer *out) {
    openai_format format = format_of(request);
    openai_write_end(&format, request, status, failure, out);
}

static const api_alias ALIASES[] = {{"prompt", "token_ids"}, {0}};

const api_route api_generate = {.read = read_body,
                                .id_prefix = "generate-tokens-",
                                .write_reply = write_reply,
                                .write_chunk = write_chunk,
                                .write_end = write_end,
                                .aliases = ALIASES,
                                .bulk_keys.packed = "token_ids",
                                .takes_client_id = true};
