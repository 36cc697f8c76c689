/* POST /v1/messages and /v1/messages/count_tokens: Anthropic's Messages API. */
#include "server/message_builder.h"

#include "base/util.h"

/* The request. */

static latens_status read_result(message_builder *t, const json_object *block, latens_error *error) {
    LT_TRY(message_builder_begin_result(t, block, "tool_use_id", error));
    return message_builder_add_result(t, block, "content", error);
}

static latens_status read_user_block(message_builder *t, const json_object *block, latens_error *error) {
    if (api_has_type(block, "tool_result"))
        return read_result(t, block, error);
    message_builder_continue(t, "user");
    return message_builder_add_part(t, block, error);
}

/* The calls of tools that Anthropic runs itself, and their results, are all in the assistant's message. */
static latens_status read_assistant_block(message_builder *t, const json_object *block, latens_error *error) {
    if (lt_json_get(block, "tool_use_id"))
        return read_result(t, block, error);
    message_builder_continue(t, "assistant");
    if (!api_has_type(block, "tool_use") && !api_has_type(block, "server_tool_use") &&
        !api_has_type(block, "mcp_tool_use"))
        return message_builder_add_part(t, block, error);
    return message_builder_add_call(t, block, "id", "input", false, error);
}

static bool has_type_prefix(const json_object *object, const char *prefix) {
    const char *type = json_object_get_string(lt_json_get(object, "type"));
    return type && strncmp(type, prefix, strlen(prefix)) == 0;
}

/* Tools that Anthropic runs itself are left out. Those that it only defines, such as bash_20250124, have no
 * schema to show the model. */
static latens_status add_tool(message_builder *t, const json_object *tool, bool deferred,
                              latens_error *error) {
    static const char *const hosted[] = {"web_search",  "web_fetch", "code_execution",
                                         "tool_search", "advisor",   "mcp_toolset"};
    for (size_t i = 0; i < LT_COUNT(hosted); i++)
        if (has_type_prefix(tool, hosted[i]))
            return LATENS_OK;
    if (lt_json_get(tool, "type") && !api_has_type(tool, "custom"))
        return message_builder_refuse_type(tool, "tools with an input_schema", error);
    return message_builder_add_tool(t, tool, "input_schema", deferred, error);
}

static latens_status read_tool(message_builder *t, const json_object *tool, latens_error *error) {
    bool deferred = false;
    LT_TRY(lt_json_get_bool(tool, "defer_loading", &deferred, error));
    return add_tool(t, tool, deferred, error);
}

static latens_status read_undeferred_tool(message_builder *t, const json_object *tool, latens_error *error) {
    return add_tool(t, tool, false, error);
}

/* Tools that only Anthropic's own search could load are shown from the start. A lone question with only
 * hosted tools is refused, which ends no conversation: it is how Claude Code searches the web, and the model
 * would make up the results. */
static latens_status read_tools(message_builder *t, const json_object *body, latens_error *error) {
    json_object *tools = NULL;
    bool has_hosted_search = false;
    LT_TRY(lt_json_get_array(body, "tools", &tools, error));
    size_t count = tools ? json_object_array_length(tools) : 0;
    for (size_t i = 0; i < count; i++)
        has_hosted_search |= has_type_prefix(json_object_array_get_idx(tools, i), "tool_search");
    LT_TRY(message_builder_read_each(t, body, "tools", has_hosted_search ? read_undeferred_tool : read_tool,
                                     error));
    if (!count || t->tools.length || t->source_index > 0)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "tools[0].type",
                         "tools[0].type '%.40s' is not supported: the server runs no tools itself",
                         json_object_get_string(lt_json_get(json_object_array_get_idx(tools, 0), "type")));
}

static latens_status read_system_block(message_builder *t, const json_object *block, latens_error *error) {
    const json_object *tool = lt_json_get(block, "tool");
    if (!tool)
        return message_builder_add_part(t, block, error);
    if (api_has_type(block, "tool_removal") && lt_json_get(tool, "name")) {
        message_builder_add_note(t, "This tool is no longer available:");
        return message_builder_add_text(t, tool, "name", error);
    }
    if (api_has_type(tool, "tool_reference"))
        return message_builder_add_part(t, tool, error);
    if (!lt_json_get(tool, "definition"))
        return LATENS_OK;
    t->declares_in_place = true;
    latens_status status = add_tool(t, lt_json_get(tool, "definition"), true, error);
    t->declares_in_place = false;
    return status;
}

static bool starts_with_result(const json_object *content) {
    return json_object_is_type(content, json_type_array) &&
           api_has_type(json_object_array_get_idx(content, 0), "tool_result");
}

/* Neighbours of the same role make one turn. A tool's result is a message of its own. */
static latens_status read_message(message_builder *t, const json_object *message, latens_error *error) {
    static const struct {
        const char *name;
        message_builder_reader *read_block;
    } roles[] = {
        {"user", read_user_block}, {"assistant", read_assistant_block}, {"system", read_system_block}};
    const json_object *role = lt_json_get(message, "role");
    t->source_index++;
    if (!lt_json_is(role, "assistant"))
        LT_TRY(lt_json_require(message, "content", error));
    for (size_t i = 0; i < LT_COUNT(roles); i++) {
        if (!lt_json_is(role, roles[i].name))
            continue;
        if (!lt_json_is(role, "user"))
            message_builder_continue(t, roles[i].name);
        else if (!starts_with_result(lt_json_get(message, "content")))
            message_builder_join_user(t);
        return message_builder_read_content(t, message, "content", roles[i].read_block, error);
    }
    return LT_FAIL_JSON(error, role, "role", "user, assistant or system");
}

static latens_status refuse_length(size_t count, size_t limit, latens_error *error) {
    return LT_FAIL_PARAM(error, LATENS_INVALID, "messages", "prompt is too long: %zu tokens > %zu maximum",
                         count, LT_MIN(limit, count - 1));
}

static latens_status read_turns(message_builder *t, const json_object *body, api_turns *turns,
                                latens_error *error) {
    const json_object *system = lt_json_get(body, "system");
    if (system && !lt_json_is(system, ""))
        message_builder_begin(t, "system");
    if (t->role)
        LT_TRY(message_builder_read_content(t, body, "system", message_builder_add_part, error));
    LT_TRY(lt_json_require(body, "messages", error));
    LT_TRY(message_builder_read_each(t, body, "messages", read_message, error));
    if (t->source_index == API_FROM_SYSTEM)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "messages", "'messages' must hold at least one message");
    turns->continues = t->role && strcmp(t->role, "assistant") == 0 && !t->calls.length;
    LT_TRY(read_tools(t, body, error));
    return message_builder_end(t, turns, error);
}

static bool keeps_all_thinking(const json_object *body) {
    const json_object *edits = lt_json_get(lt_json_get(body, "context_management"), "edits");
    for (size_t i = 0; json_object_is_type(edits, json_type_array) && i < json_object_array_length(edits);
         i++) {
        const json_object *edit = json_object_array_get_idx(edits, i), *keep = lt_json_get(edit, "keep");
        if (has_type_prefix(edit, "clear_thinking"))
            return lt_json_is(keep, "all") || api_has_type(keep, "all");
    }
    return false;
}

static latens_status read_thinking(json_object *body, latens_error *error) {
    json_object *thinking = NULL, *output = NULL;
    const char *effort = NULL;
    if (keeps_all_thinking(body))
        LT_TRY(api_keep_reasoning(body, error));
    LT_TRY(lt_json_get_object(body, "thinking", &thinking, error));
    LT_TRY(lt_json_get_object(body, "output_config", &output, error));
    LT_TRY(lt_json_get_string(output, "effort", &effort, NULL, error));
    return thinking || effort ? api_set_thinking(body, !api_has_type(thinking, "disabled"), effort, error)
                              : LATENS_OK;
}

/* Reads the thinking mode and the reply's constraints. They can change the prompt, so counting needs them
 * too. */
static latens_status read_demands(api_request *request, json_object *body, api_turns *turns,
                                  latens_error *error) {
    json_object *choice = NULL;
    LT_TRY(lt_json_get_object(body, "tool_choice", &choice, error));
    LT_TRY(api_read_tool_choice(request, choice, turns, error));
    LT_TRY(lt_json_get_bool(choice, "disable_parallel_tool_use", &request->single_call, error));
    LT_TRY(api_adopt_field(body, body, "output_format", "response_format", error));
    return api_adopt_field(body, lt_json_get(body, "output_config"), "format", "response_format", error);
}

static latens_status read_generation(api_request *request, json_object *body, const api_turns *turns,
                                     latens_error *error) {
    static const api_refusal refusals[] = {{"n", "[1]"}, {"mcp_servers", "[[]]"}, {"container", "[]"}};
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    request->needs_unique_call_ids = true;
    LT_TRY(api_adopt_field(body, body, "stop_sequences", "stop", error));
    return api_read_chat(request, body, turns, "max_tokens", error);
}

static latens_status write_count(api_request *request, json_object *body, const api_turns *turns,
                                 lt_buffer *reply, latens_error *error) {
    api_prompt prompt;
    LT_TRY(api_render(request, body, turns, 0, &prompt, error));
    lt_buffer_printf(reply, "{\"input_tokens\":%zu}", prompt.count);
    return LATENS_OK;
}

/* Translates the request into a chat. With a `count_reply`, it only counts the prompt's tokens. */
static latens_status translate(api_request *request, json_object *body, lt_buffer *count_reply,
                               latens_error *error) {
    LT_TRY(read_thinking(body, error));
    message_builder t = {.request = request, .source_index = API_FROM_SYSTEM};
    api_turns turns = {.refuse_length = refuse_length};
    LT_TRY(read_demands(request, body, &turns, error));
    latens_status status = read_turns(&t, body, &turns, error);
    if (status == LATENS_OK)
        status = count_reply ? write_count(request, body, &turns, count_reply, error)
                             : read_generation(request, body, &turns, error);
    message_builder_free(&t);
    return status;
}

static latens_status read_body(api_request *request, json_object *body, lt_buffer *reply,
                               latens_error *error) {
    (void)reply;
    return translate(request, body, NULL, error);
}

/* The reply. */

static const struct {
    const char *type, *delta_type, *delta_key;
} BLOCKS[] = {[LATENS_PART_CONTENT] = {"text", "text_delta", "text"},
              [LATENS_PART_REASONING] = {"thinking", "thinking_delta", "thinking"},
              [LATENS_PART_TOOL_CALL] = {"tool_use", "input_json_delta", "partial_json"}};

/* A stream starts each block empty. Nothing checks a signature, but clients drop thinking without one. */
static void write_block(const api_choice *choice, const api_delta *delta, bool empty, lt_buffer *out) {
    const latens_part *part = delta->part;
    const char *type = BLOCKS[part->kind].type;
    lt_buffer_printf(out, "{\"type\":\"%s\",", type);
    if (part->kind == LATENS_PART_TOOL_CALL) {
        lt_buffer_puts(out, "\"id\":");
        api_write_call_id(choice, delta, out);
        lt_buffer_puts(out, ",\"name\":");
        api_write_string(part->name, out);
        lt_buffer_puts(out, ",\"input\":");
        lt_buffer_puts(out, empty ? "{}" : part->text);
    } else {
        lt_buffer_printf(out, "\"%s\":", type);
        lt_json_append_string(out, part->text, empty ? 0 : part->length);
    }
    if (part->kind == LATENS_PART_REASONING)
        lt_buffer_printf(out, ",\"signature\":\"%s\"", empty ? "" : choice->request->serial);
    lt_buffer_puts(out, "}");
}

/* Writes the stop reason. Any cut call gives `max_tokens`, the only reason by which clients recognise one. */
static void write_stop(const api_choice *choice, lt_buffer *out) {
    bool calls = api_has_calls(choice);
    const char *reason = choice->finish == LATENS_FINISH_LENGTH ? "max_tokens"
                         : calls                                ? "tool_use"
                         : choice->stop_string                  ? "stop_sequence"
                         : api_has_broken_call(choice)          ? "max_tokens"
                                                                : "end_turn";
    lt_buffer_printf(out, "\"stop_reason\":\"%s\",\"stop_sequence\":", reason);
    api_write_string(calls ? NULL : choice->stop_string, out);
}

/* Anthropic's input_tokens leave out those that came from the cache. */
static void write_usage(const api_request *request, bool opens_stream, lt_buffer *out) {
    api_usage usage = api_request_usage(request);
    lt_buffer_printf(out,
                     ",\"usage\":{\"input_tokens\":%zu,\"cache_creation_input_tokens\":0,"
                     "\"cache_read_input_tokens\":%zu,\"output_tokens\":%zu}",
                     usage.prompt - usage.cached, usage.cached, opens_stream ? 0 : usage.generated);
}

/* Writes the start of a message, and leaves its array of blocks open. */
static void write_head(const api_request *request, lt_buffer *out) {
    lt_buffer_printf(out,
                     "{\"id\":\"%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", request->id);
    api_write_string(request->config->names.items[0], out);
    write_usage(request, request->stream, out);
    lt_buffer_puts(out, ",\"content\":[");
}

/* A call's `input` is an object, which cannot show that it was cut off. So a broken call is left out. */
static void write_reply(const api_request *request, lt_buffer *out) {
    write_head(request, out);
    api_cursor cursor = {0};
    size_t written = 0;
    for (api_delta delta; api_next_delta(request->choices, &cursor, &delta);) {
        if (delta.part->broken)
            continue;
        api_separate(written++, out);
        write_block(request->choices, &delta, false, out);
    }
    lt_buffer_puts(out, "],");
    write_stop(request->choices, out);
    lt_buffer_puts(out, "}");
}

static void begin_block_event(const char *type, const api_delta *delta, lt_buffer *out) {
    api_begin_event(type, out);
    lt_buffer_printf(out, ",\"index\":%zu", delta->index);
}

static void write_block_delta(const api_delta *delta, const char *type, const char *key, const char *text,
                              size_t length, lt_buffer *out) {
    begin_block_event("content_block_delta", delta, out);
    lt_buffer_printf(out, ",\"delta\":{\"type\":\"%s\",\"%s\":", type, key);
    lt_json_append_string(out, text, length);
    lt_buffer_puts(out, "}");
    api_end_event(out);
}

static void write_block_events(const api_choice *choice, const api_delta *delta, lt_buffer *out) {
    latens_part_kind kind = delta->part->kind;
    if (delta->opens) {
        begin_block_event("content_block_start", delta, out);
        lt_buffer_puts(out, ",\"content_block\":");
        write_block(choice, delta, true, out);
        api_end_event(out);
    }
    if (delta->length)
        write_block_delta(delta, BLOCKS[kind].delta_type, BLOCKS[kind].delta_key, delta->text, delta->length,
                          out);
    if (!delta->part->complete)
        return;
    const char *signature = choice->request->serial;
    if (kind == LATENS_PART_REASONING)
        write_block_delta(delta, "signature_delta", "signature", signature, strlen(signature), out);
    begin_block_event("content_block_stop", delta, out);
    api_end_event(out);
}

static void write_chunk(api_choice *choice, lt_buffer *out) {
    if (!choice->begun) {
        api_begin_event("message_start", out);
        lt_buffer_puts(out, ",\"message\":");
        write_head(choice->request, out);
        lt_buffer_puts(out, "],\"stop_reason\":null,\"stop_sequence\":null}");
        api_end_event(out);
    }
    for (api_delta delta; api_next_delta(choice, &choice->written, &delta);)
        write_block_events(choice, &delta, out);
    if (!out->length && api_owes_sign_of_life(choice)) {
        api_begin_event("ping", out);
        api_end_event(out);
    }
}

static void write_error(int http_status, const latens_error *error, lt_buffer *out) {
    const char *type = http_status == 413   ? "request_too_large"
                       : http_status == 404 ? "not_found_error"
                       : http_status >= 500 ? "api_error"
                                            : api_error_type(http_status);
    lt_buffer_puts(out, "{\"type\":\"error\",\"error\":");
    api_write_error(type, http_status, NULL, error, out);
    lt_buffer_puts(out, "}");
}

static void write_end(api_request *request, int http_status, const latens_error *failure, lt_buffer *out) {
    if (failure) {
        lt_buffer_puts(out, "event: error\ndata: ");
        write_error(http_status, failure, out);
        lt_buffer_puts(out, "\n\n");
        return;
    }
    api_begin_event("message_delta", out);
    lt_buffer_puts(out, ",\"delta\":{");
    write_stop(request->choices, out);
    lt_buffer_puts(out, "}");
    write_usage(request, false, out);
    api_end_event(out);
    api_begin_event("message_stop", out);
    api_end_event(out);
}

static const api_alias ALIASES[] = {{"prompt", "messages"},
                                    {"stop", "stop_sequences"},
                                    {"response_format", "output_config"},
                                    {"response_format", "output_format"},
                                    {0}};

const api_route api_messages = {read_body,          "msg_",
                                write_reply,        write_chunk,
                                write_end,          .write_error = write_error,
                                .aliases = ALIASES, .bulk_keys.unparsed = "messages"};
const api_route api_count_tokens = {
    .read = translate, .write_error = write_error, .bulk_keys.unparsed = "messages"};
