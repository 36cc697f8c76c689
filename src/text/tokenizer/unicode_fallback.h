/* `tokenizers` and `tiktoken` know Unicode 16, while the PCRE2 of current distributions may stop at 14 and
 * take a recent emoji for an unassigned code. So patterns are shown an older character of the same category.
 */
#ifndef LT_TEXT_TOKENIZER_UNICODE_FALLBACK_H
#define LT_TEXT_TOKENIZER_UNICODE_FALLBACK_H

#include "base/containers.h"

/* Valid UTF-8 with its recent characters replaced, at the same offsets: `text` itself if it has none, or else
 * the data of `copy`. NULL when memory runs out. */
const char *lt_with_unicode_fallback(const char *text, size_t length, lt_buffer *copy);

#endif
