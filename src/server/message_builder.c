#include "server/message_builder.h"

#include "base/json_reader.h"

#include <stdio.h>

enum { MAX_NAMESPACE_BYTES = 256 };

static void next_item(lt_buffer *array) {
    lt_buffer_puts(array, array->length ? "," : "[");
}

/* Writes ,"KEY": */
static void write_key(const char *key, lt_buffer *out) {
    lt_buffer_puts(out, ",\"");
    lt_buffer_puts(out, key);
    lt_buffer_puts(out, "\":");
}

/* Writes ,"KEY":VALUE unless the value is null. */
static void write_field(const char *key, json_object *value, lt_buffer *out) {
    if (!value)
        return;
    write_key(key, out);
    lt_json_append_value(out, value);
}

/* Moves an array into the open message, unless it is empty. */
static void move_array(message_builder *t, const char *key, lt_buffer *array) {
    if (!array->length)
        return;
    write_key(key, &t->messages);
    lt_buffer_append(&t->messages, array->data, array->length);
    lt_buffer_puts(&t->messages, "]");
    lt_buffer_truncate(array, 0);
}

static void end_message(message_builder *t) {
    if (!t->role)
        return;
    move_array(t, "content", &t->texts);
    move_array(t, "tool_calls", &t->calls);
    if (t->reasoning.length) {
        lt_buffer_puts(&t->messages, ",\"reasoning\":");
        lt_json_append_string(&t->messages, t->reasoning.data, t->reasoning.length);
        lt_buffer_truncate(&t->reasoning, 0);
    }
    lt_buffer_puts(&t->messages, "}");
}

void message_builder_begin(message_builder *t, const char *role) {
    end_message(t);
    next_item(&t->messages);
    char head[64];
    snprintf(head, sizeof head, "{\"role\":\"%s\",\"source_index\":%d", role, t->source_index);
    lt_buffer_puts(&t->messages, head);
    t->role = role;
    t->has_turns = t->has_turns || !lt_is_one_of(role, "system|developer");
}

void message_builder_join_user(message_builder *t) {
    message_builder_begin(t, "user");
    lt_buffer_puts(&t->messages, ",\"continues_turn\":true");
}

void message_builder_continue(message_builder *t, const char *role) {
    if (!t->role || strcmp(t->role, role) != 0)
        message_builder_begin(t, role);
}

static latens_status require_string(const json_object *object, const char *key, const char **text,
                                    size_t *length, latens_error *error) {
    LT_TRY(lt_json_require(object, key, error));
    return lt_json_as_string(lt_json_get(object, key), key, text, length, error);
}

/* Writes PREFIX and then the string object[key]. */
static latens_status copy_string(const json_object *object, const char *key, const char *prefix,
                                 lt_buffer *out, latens_error *error) {
    const char *text;
    size_t length;
    LT_TRY(require_string(object, key, &text, &length, error));
    lt_buffer_puts(out, prefix);
    lt_json_append_string(out, text, length);
    return LATENS_OK;
}

latens_status message_builder_begin_result(message_builder *t, const json_object *object, const char *id_key,
                                           latens_error *error) {
    message_builder_begin(t, "tool");
    return copy_string(object, id_key, ",\"tool_call_id\":", &t->messages, error);
}

static void add_json(message_builder *t, const json_object *value) {
    next_item(&t->texts);
    lt_json_append_value(&t->texts, value);
}

latens_status message_builder_add_result(message_builder *t, const json_object *object, const char *key,
                                         latens_error *error) {
    const json_object *result = lt_json_get(object, key);
    if (json_object_is_type(result, json_type_string))
        return message_builder_add_text(t, object, key, error);
    if (json_object_is_type(result, json_type_array))
        for (size_t i = 0; i < json_object_array_length(result); i++)
            add_json(t, json_object_array_get_idx(result, i));
    else if (result)
        add_json(t, result);
    return LATENS_OK;
}

latens_status message_builder_add_text(message_builder *t, const json_object *object, const char *key,
                                       latens_error *error) {
    next_item(&t->texts);
    return copy_string(object, key, "", &t->texts, error);
}

void message_builder_add_note(message_builder *t, const char *note) {
    next_item(&t->texts);
    api_write_string(note, &t->texts);
}

latens_status message_builder_add_reasoning(message_builder *t, const json_object *object, const char *key,
                                            latens_error *error) {
    const char *text;
    size_t length;
    LT_TRY(require_string(object, key, &text, &length, error));
    lt_buffer_append(&t->reasoning, text, length);
    return LATENS_OK;
}

latens_status message_builder_add_part(message_builder *t, const json_object *part, latens_error *error) {
    const char *type;
    LT_TRY(require_string(part, "type", &type, NULL, error));
    if (lt_is_one_of(type, "text|input_text|output_text"))
        return message_builder_add_text(t, part, "text", error);
    add_json(t, part);
    return LATENS_OK;
}

latens_status message_builder_check_namespace(const char *name, const char *field, latens_error *error) {
    if (strlen(name) <= MAX_NAMESPACE_BYTES)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_INVALID, field, "'%s' may have at most %d bytes", field,
                         MAX_NAMESPACE_BYTES);
}

/* Writes "name":"NAMESPACE__NAME", or the name alone if `namespace` is NULL or empty. */
static latens_status write_name(message_builder *t, const json_object *object, const char *namespace,
                                lt_buffer *out, latens_error *error) {
    const char *name;
    LT_TRY(require_string(object, "name", &name, NULL, error));
    lt_buffer_truncate(&t->name, 0);
    if (namespace && *namespace)
        lt_buffer_printf(&t->name, "%s__", namespace);
    lt_buffer_puts(&t->name, name);
    lt_buffer_puts(out, "\"name\":");
    lt_json_append_string(out, t->name.data, t->name.length);
    return LATENS_OK;
}

latens_status message_builder_add_call(message_builder *t, const json_object *object, const char *id_key,
                                       const char *arguments_key, bool is_custom, latens_error *error) {
    const char *namespace = NULL;
    LT_TRY(lt_json_get_string(object, "namespace", &namespace, NULL, error));
    next_item(&t->calls);
    LT_TRY(copy_string(object, id_key, "{\"id\":", &t->calls, error));
    lt_buffer_puts(&t->calls,
                   is_custom ? ",\"type\":\"custom\",\"custom\":{" : ",\"type\":\"function\",\"function\":{");
    LT_TRY(write_name(t, object, namespace, &t->calls, error));
    if (is_custom)
        LT_TRY(copy_string(object, "input", ",\"input\":", &t->calls, error));
    else
        write_field("arguments", lt_json_get(object, arguments_key), &t->calls);
    lt_buffer_puts(&t->calls, "}}");
    return LATENS_OK;
}

/* The model is shown the grammar of a custom tool's text, but is not held to it. */
static latens_status write_custom_schema(const json_object *tool, lt_buffer *out, latens_error *error) {
    static const char lead[] = "Text that follows this grammar:\n";
    const char *grammar = NULL;
    size_t length = 0;
    LT_TRY(lt_json_get_string(lt_json_get(tool, "format"), "definition", &grammar, &length, error));
    lt_buffer_puts(out,
                   ",\"parameters\":{\"type\":\"object\",\"properties\":{\"input\":{\"type\":\"string\"");
    if (grammar) {
        lt_buffer_puts(out, ",\"description\":\"");
        lt_json_append_characters(out, lead, strlen(lead));
        lt_json_append_characters(out, grammar, length);
        lt_buffer_puts(out, "\"");
    }
    lt_buffer_puts(out, "}},\"required\":[\"input\"]}");
    return LATENS_OK;
}

latens_status message_builder_add_tool(message_builder *t, const json_object *tool, const char *schema_key,
                                       bool deferred, latens_error *error) {
    json_object *schema = NULL;
    next_item(&t->tools);
    lt_buffer_printf(&t->tools, "{\"type\":\"function\",%s\"function\":{",
                     deferred ? "\"defer_loading\":true," : "");
    LT_TRY(write_name(t, tool, t->namespace, &t->tools, error));
    if (lt_json_get(tool, "description"))
        LT_TRY(copy_string(tool, "description", ",\"description\":", &t->tools, error));
    LT_TRY(schema_key ? lt_json_get_object(tool, schema_key, &schema, error)
                      : write_custom_schema(tool, &t->tools, error));
    write_field("parameters", schema, &t->tools);
    write_field("strict", lt_json_get(tool, "strict"), &t->tools);
    lt_buffer_puts(&t->tools, "}}");
    if (t->declares_in_place) {
        next_item(&t->texts);
        lt_buffer_puts(&t->texts, "{\"type\":\"tool_reference\",\"name\":");
        lt_json_append_string(&t->texts, t->name.data, t->name.length);
        lt_buffer_puts(&t->texts, "}");
    }
    return LATENS_OK;
}

void message_builder_rename_field(latens_error *error, const char *place) {
    size_t length = strlen(error->param);
    bool quoted = length && error->message[0] == '\'' &&
                  strncmp(error->message + 1, error->param, length) == 0 &&
                  error->message[length + 1] == '\'';
    lt_error_set(error, error->status, place, "'%s'%s%s", place, quoted ? "" : " ",
                 error->message + (quoted ? length + 2 : 0));
}

/* Puts KEY[INDEX] before the field that the error names. */
static void locate(latens_error *error, const char *key, size_t index) {
    char place[sizeof error->param * 2];
    snprintf(place, sizeof place, "%s[%zu]%s%s", key, index, *error->param ? "." : "", error->param);
    message_builder_rename_field(error, place);
}

static latens_status read_one(message_builder *t, const json_object *item, const char *key, size_t index,
                              message_builder_reader *read, latens_error *error) {
    latens_status status = json_object_is_type(item, json_type_object)
                               ? read(t, item, error)
                               : LT_FAIL(error, LATENS_INVALID, "must be an object");
    if (status != LATENS_OK)
        locate(error, key, index);
    return status;
}

/* Only one item is a tree at a time, so a long history stays within the processor's cache. */
static latens_status read_unparsed(message_builder *t, const char *array, const char *key,
                                   message_builder_reader *read, latens_error *error) {
    lt_json_reader reader = lt_json_reader_of(array, strlen(array));
    lt_json_enter(&reader, '[');
    for (size_t i = 0; lt_json_next_item(&reader); i++) {
        json_object *item = lt_json_read_value(&reader);
        latens_status status = reader.fault ? LATENS_OK : read_one(t, item, key, i, read, error);
        json_object_put(item);
        LT_TRY(status);
    }
    return lt_json_finish(&reader, error);
}

latens_status message_builder_read_each(message_builder *t, const json_object *object, const char *key,
                                        message_builder_reader *read, latens_error *error) {
    const char *unparsed = lt_json_unparsed(lt_json_get(object, key));
    if (unparsed)
        return read_unparsed(t, unparsed, key, read, error);
    json_object *items = NULL;
    LT_TRY(lt_json_get_array(object, key, &items, error));
    for (size_t i = 0; items && i < json_object_array_length(items); i++)
        LT_TRY(read_one(t, json_object_array_get_idx(items, i), key, i, read, error));
    return LATENS_OK;
}

latens_status message_builder_read_content(message_builder *t, const json_object *object, const char *key,
                                           message_builder_reader *read, latens_error *error) {
    const json_object *content = lt_json_get(object, key);
    bool is_array = json_object_is_type(content, json_type_array) || lt_json_unparsed(content);
    if (!is_array && json_object_is_type(content, json_type_string))
        return message_builder_add_text(t, object, key, error);
    if (content && !is_array)
        return LT_FAIL_JSON(error, content, key, "a string or an array");
    return message_builder_read_each(t, object, key, read, error);
}

latens_status message_builder_refuse_type(const json_object *item, const char *supported,
                                          latens_error *error) {
    const char *type;
    LT_TRY(require_string(item, "type", &type, NULL, error));
    return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "type",
                         "'type' is '%.40s', which is not supported here; send only %s", type, supported);
}

latens_status message_builder_end(message_builder *t, api_turns *turns, latens_error *error) {
    end_message(t);
    lt_buffer_puts(&t->messages, t->role ? "]" : "[]");
    if (t->tools.length)
        lt_buffer_puts(&t->tools, "]");
    turns->messages = t->messages.data;
    turns->tools = t->tools.data;
    bool failed = t->messages.failed || t->tools.failed || t->texts.failed || t->calls.failed ||
                  t->reasoning.failed || t->name.failed;
    return failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

void message_builder_free(message_builder *t) {
    lt_buffer_free(&t->name);
    lt_buffer_free(&t->messages);
    lt_buffer_free(&t->tools);
    lt_buffer_free(&t->texts);
    lt_buffer_free(&t->calls);
    lt_buffer_free(&t->reasoning);
}
