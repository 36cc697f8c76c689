/* The request of POST /v1/responses: its items and tools as chat messages and functions. */
#include "server/api_store.h"
#include "server/message_builder.h"
#include "server/responses.h"

#include "base/util.h"
#include "text/slice.h"

#include <stdlib.h>

/* Tools. */

static latens_status remember_tool(message_builder *t, const json_object *tool, latens_error *error) {
    api_request *request = t->request;
    const char *name = json_object_get_string(lt_json_get(tool, "name"));
    responses_tool *entry = API_NEW(request, responses_tool, 1);
    if (!entry)
        return LT_FAIL_MEMORY(error);
    *entry = (responses_tool){.function = api_keep(request, t->name.data, t->name.length),
                              .namespace = t->namespace,
                              .is_custom = api_has_type(tool, "custom"),
                              .next = request->responses->tools};
    if (!entry->function || t->name.failed)
        return LT_FAIL_MEMORY(error);
    entry->name = entry->function + t->name.length - strlen(name);
    request->responses->tools = entry;
    return LATENS_OK;
}

static latens_status read_tool(message_builder *t, const json_object *tool, latens_error *error);

static latens_status read_namespace(message_builder *t, const json_object *group, latens_error *error) {
    const char *name = "";
    LT_TRY(lt_json_require(group, "name", error));
    LT_TRY(lt_json_get_string(group, "name", &name, NULL, error));
    LT_TRY(message_builder_check_namespace(name, "name", error));
    t->namespace = api_keep(t->request, name, strlen(name));
    latens_status status =
        t->namespace ? message_builder_read_each(t, group, "tools", read_tool, error) : LT_FAIL_MEMORY(error);
    t->namespace = NULL;
    return status;
}

/* Tools that OpenAI runs itself, such as web_search, are left out. */
static latens_status read_tool(message_builder *t, const json_object *tool, latens_error *error) {
    LT_TRY(lt_json_require(tool, "type", error));
    if (api_has_type(tool, "namespace") && !t->namespace)
        return read_namespace(t, tool, error);
    bool is_custom = api_has_type(tool, "custom");
    if (!is_custom && !api_has_type(tool, "function"))
        return LATENS_OK;
    LT_TRY(message_builder_add_tool(t, tool, is_custom ? NULL : "parameters", t->declares_in_place, error));
    return is_custom || t->namespace ? remember_tool(t, tool, error) : LATENS_OK;
}

/* Tools that come with an item are declared in the open message, which keeps the prefix cached. */
static latens_status read_tools_in_place(message_builder *t, const json_object *item, latens_error *error) {
    t->declares_in_place = true;
    latens_status status = message_builder_read_each(t, item, "tools", read_tool, error);
    t->declares_in_place = false;
    return status;
}

/* Gives a reference to a tool in a namespace the name that the model knows. */
static latens_status qualify_name(const api_request *request, json_object *reference, latens_error *error) {
    const char *namespace = NULL;
    LT_TRY(lt_json_get_string(reference, "namespace", &namespace, NULL, error));
    for (const responses_tool *tool = request->responses->tools; tool && namespace; tool = tool->next)
        if (tool->namespace && strcmp(tool->namespace, namespace) == 0 &&
            lt_json_is(lt_json_get(reference, "name"), tool->name))
            return api_set_field(reference, "name", json_object_new_string(tool->function), error);
    return LATENS_OK;
}

static latens_status read_tool_choice(message_builder *t, json_object *choice, api_turns *turns,
                                      latens_error *error) {
    json_object *allowed = NULL;
    lt_json_get_array(choice, "tools", &allowed, NULL);
    LT_TRY(qualify_name(t->request, choice, error));
    for (size_t i = 0; allowed && i < LT_MIN(json_object_array_length(allowed), LATENS_MAX_ALLOWED_FUNCTIONS);
         i++)
        LT_TRY(qualify_name(t->request, json_object_array_get_idx(allowed, i), error));
    return api_read_tool_choice(t->request, choice, turns, error);
}

/* Items. */

static latens_status read_reasoning_part(message_builder *t, const json_object *part, latens_error *error) {
    return message_builder_add_reasoning(t, part, "text", error);
}

static latens_status read_reasoning(message_builder *t, const json_object *item, latens_error *error) {
    message_builder_continue(t, "assistant");
    size_t before = t->reasoning.length;
    LT_TRY(message_builder_read_each(t, item, "content", read_reasoning_part, error));
    return t->reasoning.length > before
               ? LATENS_OK
               : message_builder_read_each(t, item, "summary", read_reasoning_part, error);
}

static latens_status read_message(message_builder *t, const json_object *item, latens_error *error) {
    static const char *const roles[] = {"system", "developer", "user", "assistant"};
    const json_object *role = lt_json_get(item, "role");
    if (!lt_json_is(role, "assistant") || lt_json_get(item, "tool_calls"))
        LT_TRY(lt_json_require(item, "content", error));
    for (size_t i = 0; i < LT_COUNT(roles); i++) {
        if (!lt_json_is(role, roles[i]))
            continue;
        (lt_json_is(role, "assistant") ? message_builder_continue : message_builder_begin)(t, roles[i]);
        return message_builder_read_content(t, item, "content", message_builder_add_part, error);
    }
    return LT_FAIL_JSON(error, role, "role", "system, developer, user or assistant");
}

static latens_status read_output(message_builder *t, const json_object *item, const char *id_key,
                                 latens_error *error) {
    LT_TRY(message_builder_begin_result(t, item, id_key, error));
    LT_TRY(read_tools_in_place(t, item, error));
    return message_builder_add_result(t, item, "output", error);
}

/* The call of a tool that is built into OpenAI's models, such as local_shell, gets the name of its type. */
static latens_status read_call(message_builder *t, json_object *item, const char *type, latens_error *error) {
    static const char *const keys[] = {"arguments", "input", "action", "operation"};
    size_t key = 0;
    while (key + 1 < LT_COUNT(keys) && !lt_json_get(item, keys[key]))
        key++;
    if (!lt_json_get(item, "name") && !lt_is_one_of(type, "function_call|custom_tool_call"))
        LT_TRY(api_set_field(item, "name",
                             json_object_new_string_len(type, (int)(strlen(type) - strlen("_call"))), error));
    message_builder_continue(t, "assistant");
    return message_builder_add_call(t, item, "call_id", keys[key], strcmp(type, "custom_tool_call") == 0,
                                    error);
}

static bool ends_with(const char *text, const char *end) {
    size_t length = strlen(text), end_length = strlen(end);
    return length >= end_length && strcmp(text + length - end_length, end) == 0;
}

static latens_status read_item(message_builder *t, const json_object *item, latens_error *error);

/* Appends the JSON to `text`, and parses all of that. *json is NULL if the store lacks it. */
static latens_status recall(api_request *request, const char *id, api_stored_text which, lt_buffer *text,
                            json_object **json, latens_error *error) {
    *json = NULL;
    lt_buffer_puts(text, which == STORED_INPUT ? "[" : "");
    if (!api_store_get(request->config->responses, id, which, text))
        return LATENS_OK;
    lt_buffer_puts(text, which == STORED_INPUT ? "]" : "");
    if (text->failed)
        return LT_FAIL_MEMORY(error);
    LT_TRY(api_count_reading(request, text->data, text->length, error));
    return lt_json_parse(text->data, text->length, json, error);
}

/* An item's id ends with its index in its response's output. */
static latens_status read_reference(message_builder *t, const json_object *item, latens_error *error) {
    const char *id = "";
    LT_TRY(lt_json_get_string(item, "id", &id, NULL, error));
    lt_buffer text = {0};
    json_object *output;
    latens_status status = recall(t->request, id, STORED_OUTPUT, &text, &output, error);
    const json_object *stored =
        output ? json_object_array_get_idx(output, strtoul(strrchr(id, '_') + 1, NULL, 10)) : NULL;
    if (status == LATENS_OK)
        status = stored ? read_item(t, stored, error)
                        : LT_FAIL_PARAM(error, LATENS_INVALID, "id",
                                        "'id' names no item that is stored; send the item itself");
    json_object_put(output);
    lt_buffer_free(&text);
    return status;
}

/* Reasoning, text and calls that follow each other are one turn of the assistant. Other items are records of
 * what OpenAI's own tools did, which this model cannot use. */
static latens_status read_item(message_builder *t, const json_object *item, latens_error *error) {
    const char *type = lt_json_get(item, "id") && !lt_json_get(item, "role") ? "item_reference" : "message";
    LT_TRY(lt_json_get_string(item, "type", &type, NULL, error));
    if (strcmp(type, "message") == 0)
        return read_message(t, item, error);
    if (strcmp(type, "reasoning") == 0)
        return read_reasoning(t, item, error);
    if (strcmp(type, "item_reference") == 0)
        return read_reference(t, item, error);
    if (strcmp(type, "agent_message") == 0) {
        message_builder_begin(t, "user");
        return message_builder_read_content(t, item, "content", message_builder_add_part, error);
    }
    if (strcmp(type, "current_time_reminder") == 0) {
        message_builder_begin(t, "developer");
        return message_builder_add_text(t, item, "current_time", error);
    }
    if (strcmp(type, "additional_tools") == 0) {
        if (!t->has_turns)
            return message_builder_read_each(t, item, "tools", read_tool, error);
        message_builder_begin(t, "developer");
        return read_tools_in_place(t, item, error);
    }
    if (strcmp(type, "local_shell_call_output") == 0 && !lt_json_get(item, "call_id"))
        return read_output(t, item, "id", error);
    if (!lt_json_get(item, "call_id") && strncmp(type, "function_", 9) != 0 &&
        strncmp(type, "custom_", 7) != 0)
        return LATENS_OK;
    return ends_with(type, "_output") ? read_output(t, item, "call_id", error)
           : ends_with(type, "_call") ? read_call(t, (json_object *)item, type, error)
                                      : LATENS_OK;
}

static latens_status read_next_item(message_builder *t, const json_object *item, latens_error *error) {
    t->source_index++;
    return read_item(t, item, error);
}

/* The conversation. */

/* Appends the items of a JSON array, without its brackets. */
static void append_items(const char *array, size_t length, lt_buffer *items) {
    if (length <= strlen("[]"))
        return;
    lt_slice inner = lt_trim((lt_slice){array + 1, array + length - 1});
    if (lt_slice_length(inner))
        api_separate(items->length, items);
    lt_append_slice(items, inner);
}

static latens_status read_stored(message_builder *t, const char *id, api_stored_text which, lt_buffer *items,
                                 latens_error *error) {
    lt_buffer text = {0};
    json_object *array;
    latens_status status = recall(t->request, id, which, &text, &array, error);
    if (status == LATENS_OK && !array)
        status =
            LT_FAIL_PARAM(error, LATENS_INVALID, "previous_response_id",
                          "Previous response with id '%.100s' not found. The server keeps only the latest, "
                          "in memory; send the whole conversation without 'previous_response_id'",
                          id);
    for (size_t i = 0; status == LATENS_OK && i < json_object_array_length(array); i++)
        status = read_item(t, json_object_array_get_idx(array, i), error);
    append_items(text.data, text.length, items);
    json_object_put(array);
    lt_buffer_free(&text);
    return status;
}

/* Reads the conversation, and appends all of its items to `items` in the form of STORED_INPUT. */
static latens_status read_input(message_builder *t, json_object *body, bool stores, lt_buffer *items,
                                latens_error *error) {
    const char *previous = NULL;
    LT_TRY(lt_json_get_string(body, "previous_response_id", &previous, NULL, error));
    t->source_index = API_FROM_PREVIOUS_RESPONSE;
    for (int which = STORED_INPUT; previous && which <= STORED_OUTPUT; which++)
        LT_TRY(read_stored(t, previous, which, items, error));
    json_object *input = lt_json_get(body, "input");
    const char *array = lt_json_unparsed(input);
    bool is_text = !array && json_object_is_type(input, json_type_string);
    if (!previous)
        LT_TRY(lt_json_require(body, "input", error));
    t->source_index = is_text ? 0 : -1;
    if (is_text)
        message_builder_begin(t, "user");
    LT_TRY(message_builder_read_content(t, body, "input", read_next_item, error));
    if (stores && array)
        append_items(array, strlen(array), items);
    if (stores && is_text) {
        api_separate(items->length, items);
        lt_buffer_puts(items, "{\"role\":\"user\",\"content\":");
        lt_json_append_value(items, input);
        lt_buffer_puts(items, "}");
    }
    return LATENS_OK;
}

static latens_status refuse_length(size_t count, size_t limit, latens_error *error) {
    return LT_FAIL_PARAM(
        error, LATENS_INVALID, "input",
        RESPONSES_TOO_LONG " It has %zu tokens, and the maximum context length is %zu tokens.", count, limit);
}

static latens_status read_turns(message_builder *t, json_object *body, api_turns *turns,
                                latens_error *error) {
    const json_object *instructions = lt_json_get(body, "instructions");
    bool stores = true;
    LT_TRY(lt_json_get_bool(body, "store", &stores, error));
    t->source_index = API_FROM_SYSTEM;
    if (instructions && !lt_json_is(instructions, "")) {
        message_builder_begin(t, "system");
        LT_TRY(message_builder_add_text(t, body, "instructions", error));
    }
    LT_TRY(message_builder_read_each(t, body, "tools", read_tool, error));
    lt_buffer items = {0};
    latens_status status = read_input(t, body, stores, &items, error);
    if (status == LATENS_OK && stores &&
        (items.failed || !(t->request->responses->input = api_keep(t->request, items.data, items.length))))
        status = LT_FAIL_MEMORY(error);
    lt_buffer_free(&items);
    LT_TRY(status);
    LT_TRY(read_tool_choice(t, lt_json_get(body, "tool_choice"), turns, error));
    return message_builder_end(t, turns, error);
}

/* The other fields. */

static latens_status read_options(json_object *body, latens_error *error) {
    static const api_refusal refusals[] = {{"n", "[1]"},
                                           {"conversation", "[]"},
                                           {"background", "[false]"},
                                           {"prompt", "[]"},
                                           {"top_logprobs", "[0]"}};
    json_object *text = NULL, *reasoning = NULL;
    json_object_object_del(body, "return_token_ids"); /* a response has no field for token ids */
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    json_object *included = NULL;
    LT_TRY(lt_json_get_array(body, "include", &included, error));
    for (size_t i = 0; included && i < json_object_array_length(included); i++)
        if (lt_json_is(json_object_array_get_idx(included, i), "message.output_text.logprobs"))
            return LT_FAIL_PARAM(
                error, LATENS_UNSUPPORTED, "include",
                "'include' asks for log-probabilities, which only /v1/chat/completions gives");
    LT_TRY(lt_json_get_object(body, "text", &text, error));
    LT_TRY(api_adopt_field(body, text, "format", "response_format", error));
    LT_TRY(lt_json_get_object(body, "reasoning", &reasoning, error));
    return api_read_effort(body, reasoning, "effort", error);
}

/* A response repeats these fields of its request. */
static latens_status keep_settings(api_request *request, const json_object *body, latens_error *error) {
    static const char *const defaults[][2] = {{"instructions", "null"},
                                              {"previous_response_id", "null"},
                                              {"store", "true"},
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
        const json_object *value = lt_json_get(body, defaults[i][0]);
        lt_buffer_printf(&settings, ",\"%s\":%s", defaults[i][0], value ? "" : defaults[i][1]);
        if (value)
            lt_json_append_value(&settings, value);
    }
    request->responses->settings = settings.failed ? NULL : api_keep(request, settings.data, settings.length);
    lt_buffer_free(&settings);
    return request->responses->settings ? LATENS_OK : LT_FAIL_MEMORY(error);
}

latens_status responses_read_body(api_request *request, json_object *body, lt_buffer *reply,
                                  latens_error *error) {
    (void)reply;
    request->responses = API_NEW(request, responses_state, 1);
    if (!request->responses)
        return LT_FAIL_MEMORY(error);
    LT_TRY(read_options(body, error));
    LT_TRY(keep_settings(request, body, error));
    message_builder t = {.request = request};
    api_turns turns = {.refuse_length = refuse_length};
    latens_status status = read_turns(&t, body, &turns, error);
    if (status == LATENS_OK)
        status = api_read_chat(request, body, &turns, "max_output_tokens", error);
    message_builder_free(&t);
    if (status != LATENS_OK && strncmp(error->param, "messages[", strlen("messages[")) == 0) {
        char place[sizeof error->param] = "input";
        strncat(place, error->param + strlen("messages"), sizeof place - sizeof "input");
        message_builder_rename_field(error, place);
    }
    return status;
}
