/* Checked access to the JSON of a conversation, with errors that give a field's whole path. */
#ifndef LT_TEXT_CHAT_FIELDS_H
#define LT_TEXT_CHAT_FIELDS_H

#include "base/json.h"

/* Where a value is in the request: "messages[2].content". The `name` arguments below are such texts. */
typedef struct lt_field_path {
    char text[96];
} lt_field_path;

/* NAME.KEY and NAME[INDEX], cut off if they are too long. */
lt_field_path lt_field_member(const char *name, const char *key);
lt_field_path lt_field_item(const char *name, size_t index);

/* `type` is a string, an array or an object. */
latens_status lt_field_expect(const json_object *value, json_type type, const char *name,
                              latens_error *error);
latens_status lt_field_require(const json_object *object, const char *name, const char *key, json_type type,
                               json_object **value, latens_error *error);

/* Reads an optional field. A null one is removed, since templates ask `'tool_calls' in message`. */
latens_status lt_field_optional(json_object *object, const char *name, const char *key, json_type type,
                                json_object **value, latens_error *error);

/* Each takes over `value`, for which NULL means that memory ran out. */
latens_status lt_field_put(json_object *object, const char *key, json_object *value, latens_error *error);
latens_status lt_field_append(json_object *array, json_object *value, latens_error *error);

/* A JSON string of the buffer, which it frees. NULL if memory has run out. */
json_object *lt_string_from_buffer(lt_buffer *buffer);

/* A JSON string's length; 0 for any other value. */
static inline size_t lt_string_length(const json_object *string) {
    return (size_t)json_object_get_string_len(string);
}

static inline size_t lt_array_length(const json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

/* Whether `value` is a string among `words`, which have bars between them. */
bool lt_string_is_one_of(json_object *value, const char *words);

static inline bool lt_has_role(const json_object *message, const char *roles) {
    return lt_string_is_one_of(lt_json_get(message, "role"), roles);
}

#endif
