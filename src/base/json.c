#include "base/json.h"

#include "base/file.h"
#include "base/json_reader.h"
#include "base/utf8.h"
#include "base/util.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static latens_status parse(lt_json_reader *reader, json_object **value, latens_error *error) {
    *value = lt_json_read_value(reader);
    latens_status status = lt_json_finish(reader, error);
    if (status != LATENS_OK) {
        json_object_put(*value);
        *value = NULL;
    }
    return status;
}

latens_status lt_json_parse(const char *text, size_t length, json_object **value, latens_error *error) {
    return lt_json_parse_bulk(text, length, (lt_json_bulk_keys){0}, value, error);
}

latens_status lt_json_parse_bulk(const char *text, size_t length, lt_json_bulk_keys keys, json_object **value,
                                 latens_error *error) {
    lt_json_reader reader = lt_json_reader_of(text, length);
    reader.bulk_keys = keys;
    return parse(&reader, value, error);
}

const lt_json_packed *lt_json_packed_items(const json_object *value) {
    return json_object_is_type(value, json_type_array) ? json_object_get_userdata((json_object *)value)
                                                       : NULL;
}

const char *lt_json_unparsed(const json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_userdata((json_object *)value)
                                                        : NULL;
}

static latens_status load(const char *path, lt_mapping *file, json_object **object, latens_error *error) {
    LT_TRY(lt_file_map(path, file, error));
    LT_TRY(lt_refuse_lfs_pointer(path, file->data, file->length, error));
    lt_json_reader reader = lt_json_reader_of(file->data, file->length);
    reader.allow_nonfinite = true;
    if (lt_json_peek(&reader) != '{')
        lt_json_enter(&reader, '{');
    latens_status status = parse(&reader, object, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", path);
    return status;
}

latens_status lt_json_load(const char *folder, const char *name, json_object **object, latens_error *error) {
    *object = NULL;
    char *path = lt_path_join(folder, name);
    if (!path)
        return LT_FAIL_MEMORY(error);
    lt_mapping file;
    latens_status status = load(path, &file, object, error);
    lt_file_unmap(&file);
    free(path);
    return status;
}

latens_status lt_json_load_optional(const char *folder, const char *name, json_object **object,
                                    latens_error *error) {
    *object = NULL;
    return lt_file_is_listed(folder, name) ? lt_json_load(folder, name, object, error) : LATENS_OK;
}

/* Most objects have a few members, and comparing their keys is quicker than hashing one. */
json_object *lt_json_get(const json_object *object, const char *key) {
    enum { FEW_MEMBERS = 8 };
    struct lh_table *members = json_object_get_object(object);
    if (members && members->count > FEW_MEMBERS)
        return json_object_object_get(object, key);
    for (struct lh_entry *member = members ? members->head : NULL; member; member = member->next)
        if (*(const char *)member->k == *key && strcmp(member->k, key) == 0)
            return lh_entry_v(member);
    return NULL;
}

/* json-c copies each key to an allocation of its own, which is then a cache miss for every lookup. These keys
 * recur in every message of a conversation, so all objects share them. */
bool lt_json_put(json_object *object, const char *key, json_object *value) {
    static const char shared[][20] = {"role",
                                      "content",
                                      "type",
                                      "text",
                                      "id",
                                      "name",
                                      "function",
                                      "arguments",
                                      "tool_calls",
                                      "tool_call_id",
                                      "source_index",
                                      "reasoning",
                                      "reasoning_content",
                                      "thinking",
                                      "signature",
                                      "input",
                                      "output",
                                      "call_id",
                                      "tool_use_id",
                                      "description"};
    for (size_t i = 0; i < LT_COUNT(shared); i++)
        if (shared[i][0] == *key && strcmp(shared[i], key) == 0)
            return json_object_object_add_ex(object, shared[i], value, JSON_C_OBJECT_KEY_IS_CONSTANT) == 0;
    return json_object_object_add(object, key, value) == 0;
}

/* json-c's accessor takes no const, but changes nothing when the value is a string. */
static const char *string_of(const json_object *json) {
    return json_object_get_string((json_object *)json);
}

bool lt_json_is(const json_object *value, const char *text) {
    return json_object_is_type(value, json_type_string) &&
           (size_t)json_object_get_string_len(value) == strlen(text) && strcmp(string_of(value), text) == 0;
}

latens_status lt_json_require(const json_object *object, const char *key, latens_error *error) {
    if (!lt_json_get(object, key))
        return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' is required", key);
    return LATENS_OK;
}

/* Strings are not quoted, since they may be prompts and messages may be logged. */
static const char *describe(const json_object *json, char *scratch, size_t size) {
    switch (json_object_get_type(json)) {
    case json_type_boolean:
        return json_object_get_boolean(json) ? "true" : "false";
    case json_type_int:
        snprintf(scratch, size, "%" PRId64, json_object_get_int64(json));
        return scratch;
    case json_type_double:
        snprintf(scratch, size, "%.15g", json_object_get_double(json));
        return scratch;
    case json_type_string:
        return "that string";
    case json_type_array:
        return "an array";
    case json_type_object:
        return "an object";
    default:
        return "null";
    }
}

void lt_json_mismatch(latens_error *error, const json_object *json, const char *name, const char *expected) {
    char scratch[32];
    lt_error_set(error, LATENS_INVALID, name, "'%s' must be %s, not %s", name, expected,
                 describe(json, scratch, sizeof scratch));
}

static bool to_integer(const json_object *json, int64_t *value) {
    if (json_object_is_type(json, json_type_int)) {
        *value = json_object_get_int64(json);
        return true;
    }
    if (!json_object_is_type(json, json_type_double))
        return false;
    double number = json_object_get_double(json);
    if (number != floor(number) || fabs(number) > 0x1p53)
        return false;
    *value = (int64_t)number;
    return true;
}

latens_status lt_json_as_int64(const json_object *json, const char *name, int64_t min, int64_t max,
                               int64_t *value, latens_error *error) {
    int64_t number;
    if (to_integer(json, &number) && number >= min && number <= max) {
        *value = number;
        return LATENS_OK;
    }
    char expected[80];
    snprintf(expected, sizeof expected, "an integer from %" PRId64 " to %" PRId64, min, max);
    return LT_FAIL_JSON(error, json, name, expected);
}

latens_status lt_json_as_double(const json_object *json, const char *name, double min, double max,
                                double *value, latens_error *error) {
    bool is_number = json_object_is_type(json, json_type_double) || json_object_is_type(json, json_type_int);
    double number = is_number ? json_object_get_double(json) : NAN;
    if (isfinite(number) && number >= min && number <= max) {
        *value = number;
        return LATENS_OK;
    }
    char expected[80] = "a finite number";
    if (max < FLT_MAX)
        snprintf(expected, sizeof expected, "a number from %g to %g", min, max);
    else if (min > -FLT_MAX)
        snprintf(expected, sizeof expected, "a finite number of at least %g", min);
    return LT_FAIL_JSON(error, json, name, expected);
}

latens_status lt_json_as_string(const json_object *json, const char *name, const char **value, size_t *length,
                                latens_error *error) {
    if (!json_object_is_type(json, json_type_string))
        return LT_FAIL_JSON(error, json, name, "a string");
    size_t bytes = (size_t)json_object_get_string_len(json);
    if (length)
        *length = bytes;
    else if (strlen(string_of(json)) != bytes)
        return LT_FAIL_PARAM(error, LATENS_INVALID, name, "'%s' must not contain NUL", name);
    *value = string_of(json);
    return LATENS_OK;
}

latens_status lt_json_get_int64(const json_object *object, const char *key, int64_t min, int64_t max,
                                int64_t *value, latens_error *error) {
    const json_object *field = lt_json_get(object, key);
    return field ? lt_json_as_int64(field, key, min, max, value, error) : LATENS_OK;
}

latens_status lt_json_get_int(const json_object *object, const char *key, int min, int max, int *value,
                              latens_error *error) {
    const json_object *field = lt_json_get(object, key);
    if (field) {
        int64_t wide;
        LT_TRY(lt_json_as_int64(field, key, min, max, &wide, error));
        *value = (int)wide;
    }
    return LATENS_OK;
}

latens_status lt_json_get_double(const json_object *object, const char *key, double min, double max,
                                 double *value, latens_error *error) {
    const json_object *field = lt_json_get(object, key);
    return field ? lt_json_as_double(field, key, min, max, value, error) : LATENS_OK;
}

latens_status lt_json_get_float(const json_object *object, const char *key, double min, double max,
                                float *value, latens_error *error) {
    const json_object *field = lt_json_get(object, key);
    if (field) {
        double wide;
        LT_TRY(lt_json_as_double(field, key, LT_MAX(min, -FLT_MAX), LT_MIN(max, FLT_MAX), &wide, error));
        *value = (float)wide;
    }
    return LATENS_OK;
}

latens_status lt_json_get_string(const json_object *object, const char *key, const char **value,
                                 size_t *length, latens_error *error) {
    const json_object *field = lt_json_get(object, key);
    return field ? lt_json_as_string(field, key, value, length, error) : LATENS_OK;
}

static latens_status get_typed(const json_object *object, const char *key, json_type type,
                               const char *expected, json_object **value, latens_error *error) {
    json_object *field = lt_json_get(object, key);
    if (field && !json_object_is_type(field, type))
        return LT_FAIL_JSON(error, field, key, expected);
    if (field)
        *value = field;
    return LATENS_OK;
}

latens_status lt_json_get_bool(const json_object *object, const char *key, bool *value, latens_error *error) {
    json_object *field = NULL;
    LT_TRY(get_typed(object, key, json_type_boolean, "true or false", &field, error));
    if (field)
        *value = json_object_get_boolean(field);
    return LATENS_OK;
}

latens_status lt_json_get_array(const json_object *object, const char *key, json_object **value,
                                latens_error *error) {
    return get_typed(object, key, json_type_array, "an array", value, error);
}

latens_status lt_json_get_object(const json_object *object, const char *key, json_object **value,
                                 latens_error *error) {
    return get_typed(object, key, json_type_object, "an object", value, error);
}

/* Writes up to six bytes, and returns their end. */
static char *write_escape(char *to, char c) {
    static const char letters[0x80] = {
        ['"'] = '"', ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    static const char digits[] = "0123456789abcdef";
    if (letters[(uint8_t)c])
        return mempcpy(to, (char[]){'\\', letters[(uint8_t)c]}, 2);
    return mempcpy(to, (char[]){'\\', 'u', '0', '0', digits[c >> 4], digits[c & 15]}, 6);
}

/* Source code has an escape every few dozen bytes, so the output is gathered here and appended in pieces. */
void lt_json_append_characters(lt_buffer *buffer, const char *text, size_t length) {
    enum { PIECE_BYTES = 4096, LONGEST_ESCAPE = 6 };
    char piece[PIECE_BYTES + LONGEST_ESCAPE], *to = piece;
    for (size_t at = 0, bytes; at < length; at += bytes) {
        size_t room = (size_t)(piece + PIECE_BYTES - to);
        bytes = lt_json_copy_plain_ascii(to, text + at, LT_MIN(length - at, room));
        if (bytes)
            to += bytes;
        else if ((uint8_t)text[at] < 0x80)
            to = write_escape(to, text[at]), bytes = 1;
        else if (lt_utf8_next(text + at, length - at, &bytes) == LT_UTF8_VALID)
            to = mempcpy(to, text + at, bytes);
        else
            to = mempcpy(to, LT_UTF8_REPLACEMENT, strlen(LT_UTF8_REPLACEMENT));
        if (to >= piece + PIECE_BYTES || at + bytes == length) {
            lt_buffer_append(buffer, piece, (size_t)(to - piece));
            to = piece;
        }
    }
}

void lt_json_append_string(lt_buffer *buffer, const char *text, size_t length) {
    lt_buffer_puts(buffer, "\"");
    lt_json_append_characters(buffer, text, length);
    lt_buffer_puts(buffer, "\"");
}

static void append_members(lt_buffer *buffer, const json_object *object) {
    const char *comma = "";
    json_object_object_foreach(object, key, value) {
        lt_buffer_puts(buffer, comma);
        lt_json_append_string(buffer, key, strlen(key));
        lt_buffer_puts(buffer, ":");
        lt_json_append_value(buffer, value);
        comma = ",";
    }
}

void lt_json_append_value(lt_buffer *buffer, const json_object *value) {
    if (json_object_is_type(value, json_type_string)) {
        lt_json_append_string(buffer, string_of(value), (size_t)json_object_get_string_len(value));
    } else if (json_object_is_type(value, json_type_object)) {
        lt_buffer_puts(buffer, "{");
        append_members(buffer, value);
        lt_buffer_puts(buffer, "}");
    } else if (json_object_is_type(value, json_type_array)) {
        lt_buffer_puts(buffer, "[");
        for (size_t i = 0; i < json_object_array_length(value); i++) {
            lt_buffer_puts(buffer, i ? "," : "");
            lt_json_append_value(buffer, json_object_array_get_idx(value, i));
        }
        lt_buffer_puts(buffer, "]");
    } else {
        const char *text = json_object_to_json_string_ext((json_object *)value, JSON_C_TO_STRING_PLAIN);
        buffer->failed |= !text;
        lt_buffer_puts(buffer, text ? text : "");
    }
}

static bool append_sound_value(lt_buffer *buffer, lt_json_reader *reader, lt_buffer *key);

static void append_sound_members(lt_buffer *buffer, lt_json_reader *reader, lt_buffer *key, bool has_keys) {
    for (bool first = true; has_keys ? lt_json_next_key(reader, key) : lt_json_next_item(reader);
         first = false) {
        size_t before = buffer->length;
        lt_buffer_puts(buffer, first ? "" : ", ");
        if (has_keys) {
            lt_json_append_string(buffer, key->data, key->length);
            lt_buffer_puts(buffer, ": ");
        }
        if (!append_sound_value(buffer, reader, key))
            lt_buffer_truncate(buffer, before);
    }
}

/* False if the value is neither whole nor the start of an array or an object. */
static bool append_sound_value(lt_buffer *buffer, lt_json_reader *reader, lt_buffer *key) {
    char first = lt_json_peek(reader);
    const char *start = reader->at;
    if (first != '{' && first != '[') {
        json_object_put(lt_json_read_value(reader));
        lt_buffer_append(buffer, start, (size_t)(reader->at - start));
        return !reader->fault;
    }
    lt_json_enter(reader, first);
    if (reader->fault)
        return false;
    lt_buffer_append(buffer, &first, 1);
    append_sound_members(buffer, reader, key, first == '{');
    lt_buffer_puts(buffer, first == '{' ? "}" : "]");
    return true;
}

void lt_json_append_sound_part(lt_buffer *buffer, const char *text, size_t length) {
    lt_json_reader reader = lt_json_reader_of(text, length);
    lt_buffer key = {0};
    append_sound_value(buffer, &reader, &key);
    lt_buffer_free(&key);
}
