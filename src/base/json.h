/* JSON as json-c trees: strict parsing, checked access to fields, and writing strings.
 * Release a tree with json_object_put. JSON's null is the NULL pointer. */
#ifndef LT_BASE_JSON_H
#define LT_BASE_JSON_H

#include "base/containers.h"

#include <json-c/json.h>

/* Parses one value of any type by RFC 8259, which json-c's own parser does not: NaN, invalid UTF-8, keys with
 * NUL, trailing text and nesting beyond 128 levels are refused with their line and column. A byte-order mark
 * is skipped. An integer beyond 64 bits becomes a double, and doubles keep their spelling. */
latens_status lt_json_parse(const char *text, size_t length, json_object **value, latens_error *error);

/* The keys of an object's members that may be too large for a tree, which takes allocations for each value.
 * Either may be NULL. The members are checked like any other. */
typedef struct lt_json_bulk_keys {
    /* Within this member, an array of whole numbers below 10^9 gets no items. lt_json_packed_items gives its
     * numbers, borrowed, and NULL for any other value. */
    const char *packed;
    /* If this member is an array, it stays text. lt_json_unparsed gives that, and NULL for any other value.
     */
    const char *unparsed;
} lt_json_bulk_keys;

typedef LT_VEC(int32_t) lt_json_packed;
latens_status lt_json_parse_bulk(const char *text, size_t length, lt_json_bulk_keys keys, json_object **value,
                                 latens_error *error);
const lt_json_packed *lt_json_packed_items(const json_object *value);
const char *lt_json_unparsed(const json_object *value);

/* Parses FOLDER/NAME, which must hold an object; errors name the file. Python writes most of these files, so
 * NaN and Infinity are let through, to be refused by the getters. lt_json_load_optional gives NULL, which the
 * getters take for an empty object, when there is no such file. */
latens_status lt_json_load(const char *folder, const char *name, json_object **object, latens_error *error);
latens_status lt_json_load_optional(const char *folder, const char *name, json_object **object,
                                    latens_error *error);

/* The field, borrowed. NULL when it is absent or null, or when `object` is no object. */
json_object *lt_json_get(const json_object *object, const char *key);

/* Sets a field, and takes over `value` unless memory runs out. */
bool lt_json_put(json_object *object, const char *key, json_object *value);

/* Whether `value` is exactly the string `text`. */
bool lt_json_is(const json_object *value, const char *text);

/* Fails when the field is absent or null. */
latens_status lt_json_require(const json_object *object, const char *key, latens_error *error);

/* Getters. A field that is absent or null leaves *value as it is, so put the default there first. A wrong one
 * is LATENS_INVALID, with `key` in the message and in `param`. Ranges include their ends. Results are
 * borrowed from `object`. An integer may be written as 3.0. When `length` is NULL a string may not hold NUL.
 */
latens_status lt_json_get_int(const json_object *object, const char *key, int min, int max, int *value,
                              latens_error *error);
latens_status lt_json_get_int64(const json_object *object, const char *key, int64_t min, int64_t max,
                                int64_t *value, latens_error *error);
latens_status lt_json_get_double(const json_object *object, const char *key, double min, double max,
                                 double *value, latens_error *error);
latens_status lt_json_get_float(const json_object *object, const char *key, double min, double max,
                                float *value, latens_error *error);
latens_status lt_json_get_bool(const json_object *object, const char *key, bool *value, latens_error *error);
latens_status lt_json_get_string(const json_object *object, const char *key, const char **value,
                                 size_t *length, latens_error *error);
latens_status lt_json_get_array(const json_object *object, const char *key, json_object **value,
                                latens_error *error);
latens_status lt_json_get_object(const json_object *object, const char *key, json_object **value,
                                 latens_error *error);

/* The same checks for a value in hand, such as an array's item, which errors call `name`. Null is wrong. */
latens_status lt_json_as_int64(const json_object *json, const char *name, int64_t min, int64_t max,
                               int64_t *value, latens_error *error);
latens_status lt_json_as_double(const json_object *json, const char *name, double min, double max,
                                double *value, latens_error *error);
latens_status lt_json_as_string(const json_object *json, const char *name, const char **value, size_t *length,
                                latens_error *error);

/* Fills `error` with "'NAME' must be EXPECTED, not ..." and a short description of `json`. */
#define LT_FAIL_JSON(error, json, name, expected) \
    (lt_json_mismatch(error, json, name, expected), LATENS_INVALID)
void lt_json_mismatch(latens_error *error, const json_object *json, const char *name, const char *expected);

/* Returns how many bytes at the start are ASCII and stand for themselves in a JSON string. Unless `to` is
 * NULL it copies them there, and may overwrite the rest of `length` bytes. */
static inline size_t lt_json_copy_plain_ascii(char *to, const char *text, size_t length) {
    const uint64_t ones = 0x0101010101010101u;
    size_t at = 0;
    for (uint64_t word; at + sizeof word <= length; at += sizeof word) {
        memcpy(&word, text + at, sizeof word);
        if (to)
            memcpy(to + at, &word, sizeof word);
        /* Of ASCII bytes, the first that is too small or zero borrows, and so sets its high bit. */
        uint64_t stops =
            (word | (word - ones * ' ') | ((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones)) &
            ones << 7;
        if (stops)
            return at + (size_t)__builtin_ctzll(stops) / 8; /* little-endian, like the checkpoints */
    }
    for (; at < length && (uint8_t)(text[at] - ' ') < 0x60 && text[at] != '"' && text[at] != '\\'; at++)
        if (to)
            to[at] = text[at];
    return at;
}

static inline size_t lt_json_plain_ascii(const char *text, size_t length) {
    return lt_json_copy_plain_ascii(NULL, text, length);
}

/* Appends `text` as a JSON string, quotes included. Bytes that are not UTF-8 become U+FFFD. */
void lt_json_append_string(lt_buffer *buffer, const char *text, size_t length);
void lt_json_append_characters(lt_buffer *buffer, const char *text, size_t length); /* without the quotes */

/* Appends a tree with no spaces, as json-c prints it but several times as fast. */
void lt_json_append_value(lt_buffer *buffer, const json_object *value);

/* `text` starts with '{', and may be cut off or malformed. Appends an object of the values that are whole
 * before its first fault. */
void lt_json_append_sound_part(lt_buffer *buffer, const char *text, size_t length);

#endif
