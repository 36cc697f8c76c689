/* The reply of POST /v1/responses, OpenAI's Responses API. */
#include "server/api_store.h"
#include "server/responses.h"

#include "base/util.h"

#include <inttypes.h>

/* Each part of the reply is an item of the output. */

enum { CUSTOM_CALL = LATENS_PART_TOOL_CALL + 1 };

typedef struct item_kind {
    const char *id_prefix, *fields;
    const char *text_key;    /* the key of the item's whole text */
    const char *text_type;   /* the type of its one content part; NULL for a call */
    const char *text_fields; /* further fields of that part */
    const char *delta_event, *done_event;
} item_kind;

static const item_kind ITEMS[] = {
    [LATENS_PART_CONTENT] = {"msg", "\"type\":\"message\",\"role\":\"assistant\"", "text", "output_text",
                             ",\"annotations\":[],\"logprobs\":[]", "response.output_text.delta",
                             "response.output_text.done"},
    [LATENS_PART_REASONING] = {"rs", "\"type\":\"reasoning\",\"summary\":[]", "text", "reasoning_text", "",
                               "response.reasoning_text.delta", "response.reasoning_text.done"},
    [LATENS_PART_TOOL_CALL] = {"fc", "\"type\":\"function_call\"", "arguments", NULL, NULL,
                               "response.function_call_arguments.delta",
                               "response.function_call_arguments.done"},
    [CUSTOM_CALL] = {"ctc", "\"type\":\"custom_tool_call\"", "input", NULL, NULL,
                     "response.custom_tool_call_input.delta", "response.custom_tool_call_input.done"},
};

/* The custom or namespaced tool that the part calls, or NULL. */
static const responses_tool *tool_of(const api_choice *choice, const latens_part *part) {
    const responses_tool *tool =
        part->kind == LATENS_PART_TOOL_CALL ? choice->request->responses->tools : NULL;
    while (tool && strcmp(tool->function, part->name) != 0)
        tool = tool->next;
    return tool;
}

static const item_kind *kind_of(const api_choice *choice, const latens_part *part) {
    const responses_tool *tool = tool_of(choice, part);
    return &ITEMS[tool && tool->is_custom ? CUSTOM_CALL : part->kind];
}

/* Writes a custom call's text: the argument `input`, else the only argument, else all of them as the model
 * wrote them. A broken call gets an empty text, since half of one would look whole. */
static void write_custom_input(const latens_part *call, lt_buffer *out) {
    json_object *arguments = NULL, *input = NULL;
    bool is_whole = call->complete && !call->broken;
    if (is_whole && lt_json_parse(call->text, call->length, &arguments, NULL) == LATENS_OK) {
        json_object_object_foreach(arguments, key, value) {
            input = json_object_object_length(arguments) == 1 || strcmp(key, "input") == 0 ? value : input;
        }
    }
    if (json_object_is_type(input, json_type_string))
        lt_json_append_string(out, json_object_get_string(input), (size_t)json_object_get_string_len(input));
    else
        lt_json_append_string(out, call->text, is_whole ? call->length : 0);
    json_object_put(arguments);
}

static void write_text(const item_kind *kind, const latens_part *part, const char *text, size_t length,
                       lt_buffer *out) {
    if (kind == &ITEMS[CUSTOM_CALL] && length)
        write_custom_input(part, out);
    else
        lt_json_append_string(out, text, length);
}

static void write_item_id(const api_choice *choice, const api_delta *delta, lt_buffer *out) {
    lt_buffer_printf(out, "\"%s_%s_%zu\"", kind_of(choice, delta->part)->id_prefix, choice->request->serial,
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
    const responses_tool *tool = tool_of(choice, part);
    const item_kind *kind = kind_of(choice, part);
    const char *status = empty ? "in_progress" : part->complete && !part->broken ? "completed" : "incomplete";
    lt_buffer_printf(out, "{%s,\"status\":\"%s\",\"id\":", kind->fields, status);
    write_item_id(choice, delta, out);
    if (part->kind == LATENS_PART_TOOL_CALL) {
        lt_buffer_puts(out, ",\"call_id\":");
        api_write_call_id(choice, delta, out);
        lt_buffer_puts(out, ",\"name\":");
        api_write_string(tool ? tool->name : part->name, out);
        if (tool && tool->namespace) {
            lt_buffer_puts(out, ",\"namespace\":");
            api_write_string(tool->namespace, out);
        }
        lt_buffer_printf(out, ",\"%s\":", kind->text_key);
        write_text(kind, part, part->text, empty ? 0 : part->length, out);
    } else {
        lt_buffer_puts(out, ",\"content\":[");
        if (!empty)
            write_content_part(part, false, out);
        lt_buffer_puts(out, "]");
    }
    lt_buffer_puts(out, "}");
}

/* Writes the start of a response, and leaves the object open. */
static void write_head(const api_request *request, const char *status, lt_buffer *out) {
    lt_buffer_printf(
        out, "{\"id\":\"%s\",\"object\":\"response\",\"created_at\":%" PRId64 ",\"status\":\"%s\",\"model\":",
        request->id, request->created, status);
    api_write_string(request->config->names.items[0], out);
    lt_buffer_puts(out, request->responses->settings);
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
    return request->choices->finish == LATENS_FINISH_LENGTH || api_has_broken_call(request->choices);
}

static void write_output(const api_request *request, lt_buffer *out) {
    api_cursor cursor = {0};
    lt_buffer_puts(out, "[");
    for (api_delta delta; api_next_delta(request->choices, &cursor, &delta);) {
        api_separate(delta.index, out);
        write_item(request->choices, &delta, false, out);
    }
    lt_buffer_puts(out, "]");
}

static void write_response(const api_request *request, const latens_error *failure, lt_buffer *out) {
    size_t start = out->length;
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
    lt_buffer output = {0};
    write_output(request, &output);
    lt_buffer_printf(out, ",\"output\":%s}", output.failed ? "" : output.data);
    out->failed |= output.failed;
    if (request->responses->input && !failure && !out->failed) {
        const char *texts[] = {[STORED_INPUT] = request->responses->input,
                               [STORED_OUTPUT] = output.data,
                               [STORED_REPLY] = out->data + start};
        api_store_put(request->config->responses, request->serial, texts);
    }
    lt_buffer_free(&output);
}

static void write_reply(const api_request *request, lt_buffer *out) {
    write_response(request, NULL, out);
}

/* The stream. */

static void begin_event(api_request *request, const char *type, lt_buffer *out) {
    api_begin_event(type, out);
    lt_buffer_printf(out, ",\"sequence_number\":%zu", request->responses->event_count++);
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

/* Writes an event with the item's new text, or with all of it when `done`. */
static void write_text_event(api_choice *choice, const api_delta *delta, bool done, lt_buffer *out) {
    const latens_part *part = delta->part;
    const item_kind *kind = kind_of(choice, part);
    begin_event_in_item(choice, delta, done ? kind->done_event : kind->delta_event, out);
    if (part->kind == LATENS_PART_CONTENT)
        lt_buffer_puts(out, ",\"logprobs\":[]");
    lt_buffer_printf(out, ",\"%s\":", done ? kind->text_key : "delta");
    write_text(kind, part, done ? part->text : delta->text, done ? part->length : delta->length, out);
    api_end_event(out);
}

/* A custom tool's text is known only when its call is whole, so all its events come then. */
static void write_delta_events(api_choice *choice, api_delta *delta, lt_buffer *out) {
    if (kind_of(choice, delta->part) == &ITEMS[CUSTOM_CALL]) {
        delta->opens = delta->part->complete;
        delta->length = delta->part->complete ? delta->part->length : 0;
    }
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
    while (request->responses->event_count < LT_COUNT(types)) {
        begin_event(request, types[request->responses->event_count], out);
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

static void write_error(int http_status, const latens_error *error, lt_buffer *out) {
    const char *code = strncmp(error->message, RESPONSES_TOO_LONG, strlen(RESPONSES_TOO_LONG)) == 0
                           ? "context_length_exceeded"
                       : strncmp(error->message, "Previous response", strlen("Previous response")) == 0
                           ? "previous_response_not_found"
                           : NULL;
    lt_buffer_puts(out, "{\"error\":");
    api_write_error(api_error_type(http_status), http_status, code, error, out);
    lt_buffer_puts(out, "}");
}

static const api_alias ALIASES[] = {{"prompt", "input"},
                                    {"messages", "input"},
                                    {"max_tokens", "max_output_tokens"},
                                    {"response_format", "text"},
                                    {0}};

const api_route api_responses = {responses_read_body, "resp_",
                                 write_reply,         write_chunk,
                                 write_end,           .write_error = write_error,
                                 .aliases = ALIASES,  .bulk_keys.unparsed = "input"};
