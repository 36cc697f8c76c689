/* Checking and repairing UTF-8. */
#ifndef LT_BASE_UTF8_H
#define LT_BASE_UTF8_H

#include "base/containers.h"

#define LT_UTF8_REPLACEMENT "\xef\xbf\xbd" /* U+FFFD */

typedef enum lt_utf8_kind { LT_UTF8_VALID, LT_UTF8_INVALID, LT_UTF8_UNFINISHED } lt_utf8_kind;

/* Classifies the sequence that starts `text` (length > 0) and gives its length. That of a faulty one is
 * Unicode's "maximal subpart": the bytes that one U+FFFD replaces. */
lt_utf8_kind lt_utf8_next(const char *text, size_t length, size_t *bytes);

/* The length of the longest prefix that is valid. */
size_t lt_utf8_valid_prefix(const char *text, size_t length);

/* The code points of valid text. */
size_t lt_utf8_count(const char *text, size_t length);

/* Appends `text` with U+FFFD in place of each faulty sequence. */
void lt_utf8_append_repaired(lt_buffer *buffer, const char *text, size_t length);

#endif
