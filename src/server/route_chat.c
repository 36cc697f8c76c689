/* POST /v1/chat/completions, its batch form, and /invocations. */
#include "server/api_chat.h"
#include "server/openai.h"

#include "base/util.h"

static latens_status read_logprobs(api_request *request, const json_object *body, latens_error *error) {
    bool wanted = false;
    int alternatives = 0;
    LT_TRY(lt_json_get_bool(body, "logprobs", &wanted, error));
    LT_TRY(api_read_alternative_count(request, body, "top_logprobs", &alternatives, error));
    if (alternatives && !wanted)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "top_logprobs", "'top_logprobs' needs 'logprobs': true");
    request->sampling.logprobs = wanted ? alternatives : -1;
    return api_read_scores(request, body, error);
}

static latens_status keep_echo(api_request *request, const json_object *messages, latens_error *error) {
    const json_object *last = json_object_array_get_idx(messages, json_object_array_length(messages) - 1);
    const char *text = "";
    if (!lt_json_is(lt_json_get(last, "role"), "assistant"))
        return LATENS_OK;
    LT_TRY(lt_json_get_string(last, "content", &text, NULL, error));
    request->echoed_message = api_keep(request, text, strlen(text));
    return request->echoed_message ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* `echo` repeats the start of the reply that the client has given. */
static latens_status read_echo(api_request *request, const json_object *body, const api_turns *turns,
                               latens_error *error) {
    bool echo = false;
    json_object *messages;
    LT_TRY(lt_json_get_bool(body, "echo", &echo, error));
    if (!echo)
        return LATENS_OK;
    LT_TRY(lt_json_parse(turns->messages, strlen(turns->messages), &messages, error));
    latens_status status = keep_echo(request, messages, error);
    json_object_put(messages);
    return status;
}

/* A router may forward the prefill server's tokens. The rendered conversation still sets up the parsers. As
 * in vLLM, a request that asks for its own text back is answered from its messages. */
static latens_status read_forwarded_prompt(api_request *request, const json_object *body,
                                           latens_error *error) {
    const json_object *ids = lt_json_get(lt_json_get(body, "kv_transfer_params"), "prompt_token_ids");
    if (!ids || !request->config->takes_forwarded_prompts || request->returns_prompt_text ||
        request->echoed_message)
        return LATENS_OK;
    LT_TRY(api_read_tokens(request, ids, "kv_transfer_params.prompt_token_ids", request->prompts, error));
    request->prompts->is_spliced = true;
    return LATENS_OK;
}

static const api_refusal REFUSALS[] = {
    {"functions", "[[]]"},          {"function_call", "[\"none\", \"auto\"]"},
    {"modalities", "[[\"text\"]]"}, {"audio", "[]"},
    {"web_search_options", "[]"},
};

static latens_status read_body(api_request *request, json_object *body, lt_buffer *reply,
                               latens_error *error) {
    (void)reply;
    api_turns turns;
    LT_TRY(api_refuse_fields(body, REFUSALS, LT_COUNT(REFUSALS), error));
    LT_TRY(api_read_turns(request, body, &turns, error));
    LT_TRY(api_read_chat(request, body, &turns, "max_completion_tokens", error));
    LT_TRY(lt_json_get_bool(body, "return_prompt_text", &request->returns_prompt_text, error));
    LT_TRY(read_echo(request, body, &turns, error));
    LT_TRY(read_forwarded_prompt(request, body, error));
    LT_TRY(api_check_stream_options(request, body, error));
    return read_logprobs(request, body, error);
}

static latens_status read_batch(api_request *request, json_object *body, lt_buffer *reply,
                                latens_error *error) {
    (void)reply;
    LT_TRY(api_refuse_fields(body, REFUSALS, LT_COUNT(REFUSALS), error));
    LT_TRY(api_read_conversations(request, body, error));
    return read_logprobs(request, body, error);
}

/* SageMaker sends every request to one path, so the body decides between a chat and a completion. */
static latens_status read_invocation(api_request *request, json_object *body, lt_buffer *reply,
                                     latens_error *error) {
    request->chosen_route = lt_json_get(body, "messages") ? &api_chat : &api_completions;
    return request->chosen_route->read(request, body, reply, error);
}

/* Only the first delta of a call names it. */
static void add_call(const api_choice *choice, const api_delta *call, lt_buffer *calls) {
    lt_buffer_puts(calls, calls->length ? ",{" : ",\"tool_calls\":[{");
    if (choice->request->stream)
        lt_buffer_printf(calls, "\"index\":%zu,", call->call_index);
    if (call->opens) {
        lt_buffer_puts(calls, "\"id\":");
        api_write_call_id(choice, call, calls);
        lt_buffer_puts(calls, ",\"type\":\"function\",\"function\":{\"name\":");
        api_write_string(call->part->name, calls);
    }
    lt_buffer_puts(calls, call->opens ? ",\"arguments\":" : "\"function\":{\"arguments\":");
    lt_json_append_string(calls, call->text, call->length);
    lt_buffer_puts(calls, "}}");
}

/* Writes a message's fields. Reasoning gets both of the names that clients read. */
static void write_fields(const lt_buffer *content, const lt_buffer *reasoning, const lt_buffer *calls,
                         lt_buffer *out) {
    static const char *const names[] = {"reasoning", "reasoning_content"};
    lt_buffer_puts(out, "\"content\":");
    if (content->length || !calls->length)
        lt_json_append_string(out, content->data, content->length);
    else
        lt_buffer_puts(out, "null");
    for (size_t i = 0; reasoning->length && i < LT_COUNT(names); i++) {
        lt_buffer_printf(out, ",\"%s\":", names[i]);
        lt_json_append_string(out, reasoning->data, reasoning->length);
    }
    lt_buffer_append(out, calls->data, calls->length);
    lt_buffer_puts(out, calls->length ? "]" : "");
}

/* A message has one field for each kind of part, so the parts are sorted into them. */
static void write_message(const api_choice *choice, lt_buffer *out) {
    lt_buffer content = {0}, reasoning = {0}, calls = {0};
    api_cursor cursor = choice->written;
    if (!choice->begun && choice->request->echoed_message)
        lt_buffer_puts(&content, choice->request->echoed_message);
    for (api_delta delta; choice->parser && api_next_delta(choice, &cursor, &delta);) {
        latens_part_kind kind = delta.part->kind;
        if (kind == LATENS_PART_TOOL_CALL)
            add_call(choice, &delta, &calls);
        else
            lt_buffer_append(kind == LATENS_PART_CONTENT ? &content : &reasoning, delta.text, delta.length);
    }
    write_fields(&content, &reasoning, &calls, out);
    out->failed |= content.failed || reasoning.failed || calls.failed;
    lt_buffer_free(&content);
    lt_buffer_free(&reasoning);
    lt_buffer_free(&calls);
}

static void write_content(const api_choice *choice, lt_buffer *out) {
    lt_buffer_puts(out, choice->request->stream ? ",\"delta\":{" : ",\"message\":{");
    if (!choice->begun)
        lt_buffer_puts(out, "\"role\":\"assistant\",");
    write_message(choice, out);
    lt_buffer_puts(out, "}");
    openai_write_chat_logprobs(choice, out);
}

static void write_extras(const api_request *request, lt_buffer *out) {
    openai_write_only_prompt(request, out);
    if (request->returns_prompt_text) {
        lt_buffer_puts(out, ",\"prompt_text\":");
        lt_json_append_string(out, request->rendered->text, request->rendered->text_length);
    }
}

static const openai_format FORMAT = {.reply_object = "chat.completion",
                                     .chunk_object = "chat.completion.chunk",
                                     .write_content = write_content,
                                     .write_extras = write_extras};

static void write_reply(const api_request *request, lt_buffer *out) {
    openai_write_reply(&FORMAT, request, out);
}

static void write_batch_reply(const api_request *request, lt_buffer *out) {
    openai_write_reply(&(openai_format){.reply_object = FORMAT.reply_object, .write_content = write_content},
                       request, out);
}

/* A choice opens with a chunk that has only the role, as OpenAI's do: the official client's accumulator
 * counts the log-probabilities of a first chunk twice. */
static void write_chunk(api_choice *choice, lt_buffer *out) {
    if (!choice->begun)
        openai_write_chunk(&FORMAT, &(api_choice){.request = choice->request, .index = choice->index}, out);
    choice->begun = true;
    openai_write_chunk(&FORMAT, choice, out);
    for (api_delta delta; api_next_delta(choice, &choice->written, &delta);)
        continue;
}

static void write_end(api_request *request, int status, const latens_error *failure, lt_buffer *out) {
    openai_write_end(&FORMAT, request, status, failure, out);
}

static const api_alias ALIASES[] = {
    {"prompt", "messages"}, {"max_tokens", "max_completion_tokens"}, {"logprobs", "top_logprobs"}, {0}};

const api_route api_chat = {read_body,          "chatcmpl-",
                            write_reply,        write_chunk,
                            write_end,          .bulk_keys.unparsed = "messages",
                            .aliases = ALIASES, .takes_client_id = true};

const api_route api_chat_batch = {.read = read_batch,
                                  .id_prefix = "chatcmpl-",
                                  .write_reply = write_batch_reply,
                                  .aliases = ALIASES,
                                  .takes_client_id = true};

const api_route api_invocations = {
    .read = read_invocation, .aliases = ALIASES, .bulk_keys = {.packed = "prompt", .unparsed = "messages"}};
