/* POST .../render: the prompts that a request would have, for routers that choose a server by its tokens. */
#include "server/openai.h"

#include "base/util.h"

/* Repeats the body's further sampling fields, so that /inference/v1/generate can take the result. */
static void write_given_sampling(const api_request *request, const json_object *body, lt_buffer *out) {
    static const char *const fields[] = {"seed",
                                         "stop",
                                         "stop_token_ids",
                                         "include_stop_str_in_output",
                                         "min_tokens",
                                         "ignore_eos",
                                         "presence_penalty",
                                         "frequency_penalty",
                                         "repetition_penalty",
                                         "logit_bias",
                                         "allowed_token_ids",
                                         "bad_words",
                                         "prompt_logprobs",
                                         "logprob_token_ids",
                                         "response_format",
                                         "structured_outputs",
                                         "use_beam_search",
                                         "length_penalty"};
    for (size_t i = 0; i < LT_COUNT(fields); i++) {
        if (lt_json_get(body, fields[i])) {
            lt_buffer_printf(out, ",\"%s\":", fields[i]);
            lt_json_append_value(out, lt_json_get(body, fields[i]));
        }
    }
    if (request->sampling.logprobs >= 0)
        lt_buffer_printf(out, ",\"logprobs\":%d", request->sampling.logprobs);
    lt_buffer_printf(out, ",\"skip_special_tokens\":%s",
                     request->sampling.skip_special_tokens ? "true" : "false");
}

static void write_prompt(const api_request *request, const json_object *body, const api_prompt *prompt,
                         lt_buffer *out) {
    const latens_request *sampling = &request->sampling;
    lt_buffer_printf(out, "{\"request_id\":\"%s\",\"model\":", request->id);
    api_write_string(request->config->names.items[0], out);
    lt_buffer_puts(out, ",\"token_ids\":");
    openai_write_token_ids(prompt->tokens, prompt->count, out);
    int64_t room = (int64_t)api_context_length(request) - (int64_t)prompt->count;
    lt_buffer_printf(out,
                     ",\"sampling_params\":{\"n\":%d,\"max_tokens\":%lld,\"temperature\":%.7g,\"top_p\":%.7g,"
                     "\"top_k\":%d,\"min_p\":%.7g",
                     request->n, (long long)(sampling->max_tokens < 0 ? room : sampling->max_tokens),
                     (double)sampling->temperature, (double)sampling->top_p, sampling->top_k,
                     (double)sampling->min_p);
    write_given_sampling(request, body, out);
    lt_buffer_printf(out,
                     "},\"stream\":%s,\"priority\":%lld,\"cache_salt\":", request->stream ? "true" : "false",
                     (long long)sampling->priority);
    if (sampling->cache_salt)
        lt_json_append_string(out, sampling->cache_salt, sampling->cache_salt_length);
    else
        lt_buffer_puts(out, "null");
    lt_buffer_puts(out, "}");
}

/* Reads and checks the body as `route` does, and leaves nothing to generate. A chat gives one object. */
static latens_status render(const api_route *route, api_request *request, json_object *body, lt_buffer *reply,
                            latens_error *error) {
    LT_TRY(route->read(request, body, reply, error));
    LT_TRY(api_request_name(request, route, NULL, error));
    lt_buffer_puts(reply, request->rendered ? "" : "[");
    for (size_t i = 0; i < request->prompt_count; i++) {
        latens_request params = request->sampling;
        params.prompt = request->prompts[i].tokens;
        params.prompt_count = request->prompts[i].count;
        LT_TRY(latens_request_check(request->config->engine, &params, error));
        api_separate(i, reply);
        write_prompt(request, body, &request->prompts[i], reply);
    }
    lt_buffer_puts(reply, request->rendered ? "" : "]");
    request->prompt_count = 0;
    request->is_constrained = false;
    return LATENS_OK;
}

static latens_status render_completions(api_request *request, json_object *body, lt_buffer *reply,
                                        latens_error *error) {
    return render(&api_completions, request, body, reply, error);
}

static latens_status render_chat(api_request *request, json_object *body, lt_buffer *reply,
                                 latens_error *error) {
    return render(&api_chat, request, body, reply, error);
}

static latens_status render_messages(api_request *request, json_object *body, lt_buffer *reply,
                                     latens_error *error) {
    return render(&api_messages, request, body, reply, error);
}

static latens_status render_responses(api_request *request, json_object *body, lt_buffer *reply,
                                      latens_error *error) {
    return render(&api_responses, request, body, reply, error);
}

const api_route api_render_completions = {.read = render_completions},
                api_render_chat = {.read = render_chat, .bulk_keys.unparsed = "messages"},
                api_render_messages = {.read = render_messages, .bulk_keys.unparsed = "messages"},
                api_render_responses = {.read = render_responses, .bulk_keys.unparsed = "input"};
