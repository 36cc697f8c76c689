#include "server/transcript.h"

#include <stdio.h>

static void next_item(lt_buffer *array) {
    lt_buffer_puts(array, array->length ? "," : "[");
}

/* Writes ,"KEY":VALUE unless the value is null. */
static void write_field(const char *key, json_object *value, lt_buffer *out) {
    const char *text;
    if (api_serialise(value, &text, NULL) != LATENS_OK)
        out->failed = true;
    if (!text)
        return;
    lt_buffer_printf(out, ",\"%s\":", key);
    lt_buffer_puts(out, text);
}

/* Moves an array into the open message, unless it is empty. */
static void move_array(transcript *t, const char *key, lt_buffer *array) {
    if (!array->length)
        return;
    lt_buffer_printf(&t->messages, ",\"%s\":", key);
    lt_buffer_append(&t->messages, array->data, array->length);
    lt_buffer_puts(&t->messages, "]");
    lt_buffer_truncate(array, 0);
}

static void end_message(transcript *t) {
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

void transcript_begin(transcript *t, const char *role) {
    end_message(t);
    next_item(&t->messages);
    lt_buffer_printf(&t->messages, "{\"role\":\"%s\"", role);
    t->role = role;
}

void transcript_continue(transcript *t, const char *role) {
    if (!t->role || strcmp(t->role, role) != 0)
        transcript_begin(t, role);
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

latens_status transcript_begin_result(transcript *t, const json_object *object, const char *id_key,
                                      latens_error *error) {
    transcript_begin(t, "tool");
    return copy_string(object, id_key, ",\"tool_call_id\":", &t->messages, error);
}

latens_status transcript_add_text(transcript *t, const json_object *object, const char *key,
                                  latens_error *error) {
    next_item(&t->texts);
    return copy_string(object, key, "", &t->texts, error);
}

latens_status transcript_add_reasoning(transcript *t, const json_object *object, const char *key,
                                       latens_error *error) {
    const char *text;
    size_t length;
    LT_TRY(require_string(object, key, &text, &length, error));
    lt_buffer_append(&t->reasoning, text, length);
    return LATENS_OK;
}

latens_status transcript_add_call(transcript *t, const json_object *object, const char *id_key,
                                  const char *arguments_key, latens_error *error) {
    next_item(&t->calls);
    LT_TRY(copy_string(object, id_key, "{\"id\":", &t->calls, error));
    LT_TRY(copy_string(object, "name", ",\"type\":\"function\",\"function\":{\"name\":", &t->calls, error));
    write_field("arguments", lt_json_get(object, arguments_key), &t->calls);
    lt_buffer_puts(&t->calls, "}}");
    return LATENS_OK;
}

latens_status transcript_add_tool(transcript *t, const json_object *tool, const char *schema_key,
                                  latens_error *error) {
    json_object *schema = NULL;
    next_item(&t->tools);
    LT_TRY(copy_string(tool, "name", "{\"type\":\"function\",\"function\":{\"name\":", &t->tools, error));
    if (lt_json_get(tool, "description"))
        LT_TRY(copy_string(tool, "description", ",\"description\":", &t->tools, error));
    LT_TRY(lt_json_get_object(tool, schema_key, &schema, error));
    write_field("parameters", schema, &t->tools);
    write_field("strict", lt_json_get(tool, "strict"), &t->tools);
    lt_buffer_puts(&t->tools, "}}");
    return LATENS_OK;
}

/* Puts KEY[INDEX] before the field that the error names, in `param` and at the start of the message. */
static void locate(latens_error *error, const char *key, size_t index) {
    char place[sizeof error->param * 2];
    size_t length = strlen(error->param);
    bool quoted = length && error->message[0] == '\'' &&
                  strncmp(error->message + 1, error->param, length) == 0 &&
                  error->message[length + 1] == '\'';
    snprintf(place, sizeof place, "%s[%zu]%s%s", key, index, length ? "." : "", error->param);
    lt_error_set(error, error->status, place, "'%s'%s%s", place, quoted ? "" : " ",
                 error->message + (quoted ? length + 2 : 0));
}

latens_status transcript_read_each(transcript *t, const json_object *object, const char *key,
                                   transcript_reader *read, latens_error *error) {
    json_object *items = NULL;
    LT_TRY(lt_json_get_array(object, key, &items, error));
    for (size_t i = 0; items && i < json_object_array_length(items); i++) {
        const json_object *item = json_object_array_get_idx(items, i);
        latens_status status = json_object_is_type(item, json_type_object)
                                   ? read(t, item, error)
                                   : LT_FAIL(error, LATENS_INVALID, "must be an object");
        if (status != LATENS_OK) {
            locate(error, key, i);
            return status;
        }
    }
    return LATENS_OK;
}

latens_status transcript_read_content(transcript *t, const json_object *object, const char *key,
                                      transcript_reader *read, latens_error *error) {
    const json_object *content = lt_json_get(object, key);
    if (json_object_is_type(content, json_type_string))
        return transcript_add_text(t, object, key, error);
    if (content && !json_object_is_type(content, json_type_array))
        return LT_FAIL_JSON(error, content, key, "a string or an array");
    return transcript_read_each(t, object, key, read, error);
}

latens_status transcript_refuse_type(const json_object *item, const char *supported, latens_error *error) {
    const char *type;
    LT_TRY(require_string(item, "type", &type, NULL, error));
    return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "type",
                         "'type' is '%.40s', which is not supported here; send only %s", type, supported);
}

latens_status transcript_end(transcript *t, api_turns *turns, latens_error *error) {
    end_message(t);
    lt_buffer_puts(&t->messages, t->role ? "]" : "[]");
    if (t->tools.length)
        lt_buffer_puts(&t->tools, "]");
    turns->messages = t->messages.data;
    turns->tools = t->tools.data;
    bool failed =
        t->messages.failed || t->tools.failed || t->texts.failed || t->calls.failed || t->reasoning.failed;
    return failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

void transcript_free(transcript *t) {
    lt_buffer_free(&t->messages);
    lt_buffer_free(&t->tools);
    lt_buffer_free(&t->texts);
    lt_buffer_free(&t->calls);
    lt_buffer_free(&t->reasoning);
}
