/* POST /v1/responses: the part of OpenAI's Responses API that stores nothing. */
#include "server/transcript.h"

#include "base/util.h"

#include <inttypes.h>

/* The request. */

static latens_status read_content_part(transcript *t, const json_object *part, latens_error *error) {
    if (api_has_type(part, "input_text") || api_has_type(part, "output_text"))
        return transcript_add_text(t, part, "text", error);
    return api_has_type(part, "refusal") ? transcript_add_text(t, part, "refusal", error)
                                         : transcript_refuse_type(part, "input_text and output_text", error);
}

static latens_status read_reasoning_part(transcript *t, const json_object *part, latens_error *error) {
    return transcript_add_reasoning(t, part, "text", error);
}

static latens_status read_message(transcript *t, const json_object *item, latens_error *error) {
    static const char *const roles[] = {"system", "developer", "user", "assistant"};
    const json_object *role = lt_json_get(item, "role");
    LT_TRY(lt_json_require(item, "content", error));
    for (size_t i = 0; i < LT_COUNT(roles); i++) {
        if (!lt_json_is(role, roles[i]))
            continue;
        (lt_json_is(role, "assistant") ? transcript_continue : transcript_begin)(t, roles[i]);
        return transcript_read_content(t, item, "content", read_content_part, error);
    }
    return LT_FAIL_JSON(error, role, "role", "system, developer, user or assistant");
}

/* Reasoning, text and calls that follow each other are one turn of the assistant. */
static latens_status read_item(transcript *t, const json_object *item, latens_error *error) {
    if (!lt_json_get(item, "type") || api_has_type(item, "message"))
        return read_message(t, item, error);
    if (api_has_type(item, "function_call_output")) {
        LT_TRY(transcript_begin_result(t, item, "call_id", error));
        return transcript_read_content(t, item, "output", read_content_part, error);
    }
    transcript_continue(t, "assistant");
    if (api_has_type(item, "function_call"))
        return transcript_add_call(t, item, "call_id", "arguments", error);
    if (!api_has_type(item, "reasoning"))
        return transcript_refuse_type(item, "message, reasoning, function_call and function_call_output",
                                      error);
    LT_TRY(transcript_read_each(t, item, "content", read_reasoning_part, error));
    return t->reasoning.length ? LATENS_OK
                               : transcript_read_each(t, item, "summary", read_reasoning_part, error);
}

static latens_status read_tool(transcript *t, const json_object *tool, latens_error *error) {
    return api_has_type(tool, "function") ? transcript_add_tool(t, tool, "parameters", error)
                                          : transcript_refuse_type(tool, "tools of type function", error);
}

static latens_status read_turns(transcript *t, const json_object *body, api_turns *turns,
                                latens_error *error) {
    const json_object *instructions = lt_json_get(body, "instructions");
    if (instructions && !lt_json_is(instructions, "")) {
        transcript_begin(t, "system");
        LT_TRY(transcript_add_text(t, body, "instructions", error));
    }
    LT_TRY(lt_json_require(body, "input", error));
    if (json_object_is_type(lt_json_get(body, "input"), json_type_string))
        transcript_begin(t, "user");
    LT_TRY(transcript_read_content(t, body, "input", read_item, error));
    LT_TRY(transcript_read_each(t, body, "tools", read_tool, error));
    LT_TRY(api_read_tool_choice(lt_json_get(body, "tool_choice"), turns, error));
    return transcript_end(t, turns, error);
}

static latens_status read_options(json_object *body, latens_error *error) {
    static const api_refusal refusals[] = {{"n", "[1]"},           {"previous_response_id", "[]"},
                                           {"conversation", "[]"}, {"background", "[false]"},
                                           {"prompt", "[]"},       {"top_logprobs", "[0]"}};
    json_object *text = NULL, *reasoning = NULL;
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    LT_TRY(lt_json_get_object(body, "text", &text, error));
    LT_TRY(api_adopt_field(body, text, "format", "response_format", error));
    LT_TRY(lt_json_get_object(body, "reasoning", &reasoning, error));
    return api_read_effort(body, reasoning, "effort", error);
}

/* A response repeats these fields of its request. */
static latens_status keep_settings(api_request *request, const json_object *body, latens_error *error) {
    static const char *const defaults[][2] = {{"instructions", "null"},
                                              {"tools", "[]"},
                                              {"tool_choice", "\"auto\""},
                                              {"parallel_tool_calls", "true"},
                                              {"temperature", "null"},
                                              {"top_p", "null"},
                                              {"max_output_tokens", "null"},
                                              {"reasoning", "null"},
                                              {"metadata", "{}"},
                                              {"text", "{\"format\":{\"type\":\"text\"}}"}};
    lt_buffer settings = {0};
    for (size_t i = 0; i < LT_COUNT(defaults); i++) {
        const char *value;
        settings.failed |= api_serialise(lt_json_get(body, defaults[i][0]), &value, NULL) != LATENS_OK;
        lt_buffer_printf(&settings, ",\"%s\":%s", defaults[i][0], value ? value : defaults[i][1]);
    }
    request->settings = settings.failed ? NULL : api_keep(request, settings.data, settings.length);
    lt_buffer_free(&settings);
    return request->settings ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status read_body(api_request *request, json_object *body, lt_buffer *reply,
                               latens_error *error) {
    (void)reply;
    LT_TRY(read_options(body, error));
    LT_TRY(keep_settings(request, body, error));
    transcript t = {0};
    api_turns turns = {0};
    latens_status status = read_turns(&t, body, &turns, error);
    if (status == LATENS_OK)
        status = api_read_chat(request, body, &turns, "max_output_tokens", error);
    transcript_free(&t);
    return status;
}

/* The reply. Each part is an item of its output. */

static const struct {
    const char *id_prefix, *fields;
    const char *text_type;   /* of its one content part; NULL for a call, which has none */
    const char *text_fields; /* further ones of that part */
    const char *delta_event, *done_event;
} ITEMS[] = {
    [LATENS_PART_CONTENT] = {"msg", "\"type\":\"message\",\"role\":\"assistant\"", "output_text",
                             ",\"annotations\":[],\"logprobs\":[]", "response.output_text.delta",
                             "response.output_text.done"},
    [LATENS_PART_REASONING] = {"rs", "\"type\":\"reasoning\",\"summary\":[]", "reasoning_text", "",
                               "response.reasoning_text.delta", "response.reasoning_text.done"},
    [LATENS_PART_TOOL_CALL] = {"fc", "\"type\":\"function_call\"", NULL, NULL,
                               "response.function_call_arguments.delta",
                               "response.function_call_arguments.done"},
};

static void write_item_id(const api_choice *choice, const api_delta *delta, lt_buffer *out) {
    lt_buffer_printf(out, "\"%s_%s_%zu\"", ITEMS[delta->part->kind].id_prefix, choice->request->serial,
                     delta->index);
}

static void write_content_part(const latens_part *part, bool empty, lt_buffer *out) {
    lt_buffer_printf(out, "{\"type\":\"%s\"%s,\"text\":", ITEMS[part->kind].text_type,
                     ITEMS[part->kind].text_fields);
    lt_json_append_string(out, part->text, empty ? 0 : part->length);
    lt_buffer_puts(out, "}");
}

/* A stream starts each item empty. */
static void write_item(const api_choice *choice, const api_delta *delta, bool empty, lt_buffer *out) {
    const latens_part *part = delta->part;
    const char *status = empty ? "in_progress" : part->complete && !part->broken ? "completed" : "incomplete";
    lt_buffer_printf(out, "{%s,\"status\":\"%s\",\"id\":", ITEMS[part->kind].fields, status);
    write_item_id(choice, delta, out);
    if (part->kind == LATENS_PART_TOOL_CALL) {
        lt_buffer_puts(out, ",\"call_id\":");
        api_write_call_id(choice, delta, out);
        lt_buffer_puts(out, ",\"name\":");
        api_write_string(part->name, out);
        lt_buffer_puts(out, ",\"arguments\":");
        lt_json_append_string(out, part->text, empty ? 0 : part->length);
    } else {
        lt_buffer_puts(out, ",\"content\":[");
        if (!empty)
            write_content_part(part, false, out);
        lt_buffer_puts(out, "]");
    }
    lt_buffer_puts(out, "}");
}

/* Leaves the object open. */
static void write_head(const api_request *request, const char *status, lt_buffer *out) {
    lt_buffer_printf(out,
                     "{\"id\":\"%s\",\"object\":\"response\",\"created_at\":%" PRId64
                     ",\"status\":\"%s\",\"store\":false,\"model\":",
                     request->id, request->created, status);
    api_write_string(request->config->names.items[0], out);
    lt_buffer_puts(out, request->settings);
}

static void write_usage(const api_request *request, lt_buffer *out) {
    api_usage usage = api_request_usage(request);
    lt_buffer_printf(out,
                     ",\"usage\":{\"input_tokens\":%zu,\"output_tokens\":%zu,\"total_tokens\":%zu,"
                     "\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},"
                     "\"output_tokens_details\":{\"reasoning_tokens\":%zu}}",
                     usage.prompt, usage.generated, usage.prompt + usage.generated, usage.cached,
                     request->choices->reasoning_count);
}

static bool is_cut_short(const api_request *request) {
    return request->choices->finish == LATENS_FINISH_LENGTH;
}

static void write_response(const api_request *request, const latens_error *failure, lt_buffer *out) {
    bool cut = !failure && is_cut_short(request);
    write_head(request, failure ? "failed" : cut ? "incomplete" : "completed", out);
    lt_buffer_printf(out, ",\"incomplete_details\":%s,\"error\":%s",
                     cut ? "{\"reason\":\"max_output_tokens\"}" : "null",
                     failure ? "{\"code\":\"server_error\",\"message\":" : "null");
    if (failure) {
        api_write_string(failure->message, out);
        lt_buffer_puts(out, "}");
    }
    write_usage(request, out);
    lt_buffer_puts(out, ",\"output\":[");
    api_cursor cursor = {0};
    for (api_delta delta; api_next_delta(request->choices, &cursor, &delta);) {
        api_separate(delta.index, out);
        write_item(request->choices, &delta, false, out);
    }
    lt_buffer_puts(out, "]}");
}

static void write_reply(const api_request *request, lt_buffer *out) {
    write_response(request, NULL, out);
}

/* The stream. */

static void begin_event(api_request *request, const char *type, lt_buffer *out) {
    api_begin_event(type, out);
    lt_buffer_printf(out, ",\"sequence_number\":%zu", request->event_count++);
}

static void write_item_event(api_choice *choice, const api_delta *delta, bool added, lt_buffer *out) {
    begin_event(choice->request, added ? "response.output_item.added" : "response.output_item.done", out);
    lt_buffer_printf(out, ",\"output_index\":%zu,\"item\":", delta->index);
    write_item(choice, delta, added, out);
    api_end_event(out);
}

static void begin_event_in_item(api_choice *choice, const api_delta *delta, const char *type,
                                lt_buffer *out) {
    begin_event(choice->request, type, out);
    lt_buffer_printf(out, "%s,\"output_index\":%zu,\"item_id\":",
                     ITEMS[delta->part->kind].text_type ? ",\"content_index\":0" : "", delta->index);
    write_item_id(choice, delta, out);
}

static void write_part_event(api_choice *choice, const api_delta *delta, bool added, lt_buffer *out) {
    if (!ITEMS[delta->part->kind].text_type)
        return;
    begin_event_in_item(choice, delta, added ? "response.content_part.added" : "response.content_part.done",
                        out);
    lt_buffer_puts(out, ",\"part\":");
    write_content_part(delta->part, added, out);
    api_end_event(out);
}

/* The new text, or when `done` all of it. */
static void write_text_event(api_choice *choice, const api_delta *delta, bool done, lt_buffer *out) {
    const latens_part *part = delta->part;
    begin_event_in_item(choice, delta, done ? ITEMS[part->kind].done_event : ITEMS[part->kind].delta_event,
                        out);
    if (part->kind == LATENS_PART_CONTENT)
        lt_buffer_puts(out, ",\"logprobs\":[]");
    lt_buffer_printf(out, ",\"%s\":",
                     !done                                 ? "delta"
                     : part->kind == LATENS_PART_TOOL_CALL ? "arguments"
                                                           : "text");
    lt_json_append_string(out, done ? part->text : delta->text, done ? part->length : delta->length);
    api_end_event(out);
}

static void write_delta_events(api_choice *choice, const api_delta *delta, lt_buffer *out) {
    if (delta->opens) {
        write_item_event(choice, delta, true, out);
        write_part_event(choice, delta, true, out);
    }
    if (delta->length)
        write_text_event(choice, delta, false, out);
    if (delta->part->complete) {
        write_text_event(choice, delta, true, out);
        write_part_event(choice, delta, false, out);
        write_item_event(choice, delta, false, out);
    }
}

static void open_stream(api_request *request, lt_buffer *out) {
    static const char *const types[] = {"response.created", "response.in_progress"};
    while (request->event_count < LT_COUNT(types)) {
        begin_event(request, types[request->event_count], out);
        lt_buffer_puts(out, ",\"response\":");
        write_head(request, "in_progress", out);
        lt_buffer_puts(out, ",\"output\":[]}");
        api_end_event(out);
    }
}

static void write_chunk(api_choice *choice, lt_buffer *out) {
    open_stream(choice->request, out);
    for (api_delta delta; api_next_delta(choice, &choice->written, &delta);)
        write_delta_events(choice, &delta, out);
    if (!out->length && api_owes_sign_of_life(choice))
        lt_buffer_puts(out, ": generating\n\n");
}

static void write_end(api_request *request, int http_status, const latens_error *failure, lt_buffer *out) {
    (void)http_status;
    open_stream(request, out);
    begin_event(request,
                failure                 ? "response.failed"
                : is_cut_short(request) ? "response.incomplete"
                                        : "response.completed",
                out);
    lt_buffer_puts(out, ",\"response\":");
    write_response(request, failure, out);
    api_end_event(out);
}

static const api_alias ALIASES[] = {{"prompt", "input"},
                                    {"messages", "input"},
                                    {"max_tokens", "max_output_tokens"},
                                    {"response_format", "text"},
                                    {0}};

const api_route api_responses = {read_body, "resp_", write_reply, write_chunk, write_end, .aliases = ALIASES};
