/* A strict JSON reader that is pulled one value at a time, so that a large file needs no tree.
 *
 *     lt_json_enter(&reader, '{');
 *     while (lt_json_next_key(&reader, &key))
 *         ... read exactly one value ...
 *     LT_TRY(lt_json_finish(&reader, error));
 *
 * After the first fault every call does nothing and every loop ends, so one check at the end is enough. */
#ifndef LT_BASE_JSON_READER_H
#define LT_BASE_JSON_READER_H

#include "base/json.h"

enum { LT_JSON_MAX_DEPTH = 128 };

typedef struct lt_json_reader {
    const char *start, *at, *end;
    int depth;
    bool just_entered;    /* no comma comes before the next member */
    bool allow_nonfinite; /* NaN, Infinity and -Infinity, which Python writes */
    const char *fault;    /* what is wrong at `at`, or NULL */
    lt_json_bulk_keys bulk_keys;
    bool packs; /* the reader is inside the packed member */
} lt_json_reader;

/* Skips a byte-order mark. The text must outlive the reader. */
lt_json_reader lt_json_reader_of(const char *text, size_t length);

/* The first character of the next value; NUL at the end or after a fault. */
char lt_json_peek(lt_json_reader *reader);

/* `bracket` is '{' or '['. */
void lt_json_enter(lt_json_reader *reader, char bracket);

/* Each moves to the next member, or past the closing bracket and is then false. `key` is overwritten. */
bool lt_json_next_item(lt_json_reader *reader);
bool lt_json_next_key(lt_json_reader *reader, lt_buffer *key);

/* Overwrites `text`. The escape of half a surrogate pair becomes U+FFFD. */
bool lt_json_read_string(lt_json_reader *reader, lt_buffer *text);

/* A whole number from 0 to INT32_MAX; -1 after a fault. */
int32_t lt_json_read_index(lt_json_reader *reader);

/* Any value, as a tree that the caller releases. NULL for null, and after a fault. */
json_object *lt_json_read_value(lt_json_reader *reader);

/* Records a fault that the caller found at the present position. `fault` must outlive the reader. */
void lt_json_fail(lt_json_reader *reader, const char *fault);

/* Fails if there was a fault or if more than white space is left. */
latens_status lt_json_finish(lt_json_reader *reader, latens_error *error);

#endif
