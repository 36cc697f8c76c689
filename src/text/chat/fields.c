#include "text/chat/fields.h"

/* Every message gets several paths, so they are not made by printf. */
static lt_field_path joined(const char *name, char separator, const char *rest) {
    lt_field_path path;
    char *to = path.text, *last = path.text + sizeof path.text - 1;
    to = mempcpy(to, name, strnlen(name, (size_t)(last - to)));
    if (to < last)
        *to++ = separator;
    to = mempcpy(to, rest, strnlen(rest, (size_t)(last - to)));
    *to = '\0';
    return path;
}

lt_field_path lt_field_member(const char *name, const char *key) {
    return joined(name, '.', key);
}

lt_field_path lt_field_item(const char *name, size_t index) {
    char text[sizeof "18446744073709551615]"], *at = memcpy(text + sizeof text - sizeof "]", "]", sizeof "]");
    do
        *--at = (char)('0' + index % 10);
    while (index /= 10);
    return joined(name, '[', at);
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
    lt_field_path field = lt_field_member(name, key);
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
    if (value && lt_json_put(object, key, value))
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
