#include "text/chat/fields.h"

#include <stdarg.h>
#include <stdio.h>

lt_field_path lt_field_path_of(const char *format, ...) {
    lt_field_path made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

latens_status lt_field_expect(const json_object *value, json_type type, const char *name,
                              latens_error *error) {
    if (json_object_is_type(value, type))
        return LATENS_OK;
    return LT_FAIL_JSON(error, value, name,
                        type == json_type_string  ? "a string"
                        : type == json_type_array ? "an array"
                                                  : "an object");
}

latens_status lt_field_require(const json_object *object, const char *name, const char *key, json_type type,
                               json_object **value, latens_error *error) {
    *value = lt_json_get(object, key);
    if (json_object_is_type(*value, type))
        return LATENS_OK;
    lt_field_path field = lt_field_path_of("%s.%s", name, key);
    if (!*value)
        return LT_FAIL_PARAM(error, LATENS_INVALID, field.text, "'%s' is required", field.text);
    return lt_field_expect(*value, type, field.text, error);
}

latens_status lt_field_optional(json_object *object, const char *name, const char *key, json_type type,
                                json_object **value, latens_error *error) {
    *value = lt_json_get(object, key);
    if (*value)
        return lt_field_require(object, name, key, type, value, error);
    json_object_object_del(object, key);
    return LATENS_OK;
}

latens_status lt_field_put(json_object *object, const char *key, json_object *value, latens_error *error) {
    if (value && json_object_object_add(object, key, value) == 0)
        return LATENS_OK;
    json_object_put(value);
    return LT_FAIL_MEMORY(error);
}

latens_status lt_field_append(json_object *array, json_object *value, latens_error *error) {
    if (value && json_object_array_add(array, value) == 0)
        return LATENS_OK;
    json_object_put(value);
    return LT_FAIL_MEMORY(error);
}

json_object *lt_string_from_buffer(lt_buffer *buffer) {
    lt_buffer_puts(buffer, "");
    json_object *string =
        buffer->failed ? NULL : json_object_new_string_len(buffer->data, (int)buffer->length);
    lt_buffer_free(buffer);
    return string;
}

bool lt_string_is_one_of(json_object *value, const char *words) {
    return json_object_is_type(value, json_type_string) &&
           strlen(json_object_get_string(value)) == lt_string_length(value) &&
           lt_is_one_of(json_object_get_string(value), words);
}
