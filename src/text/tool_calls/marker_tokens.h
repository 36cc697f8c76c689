/* A marker counts only if it is written with the format's own tokens, where the vocabulary has them. The same
 * text from other tokens is a *quotation*, and plain text.
 *
 * Whatever compares bytes tells the two apart by LT_MARK, put before the last byte of the token's text in one
 * of them. The parser marks quotations, which then match no marker, and takes the marks out of its parts. A
 * grammar cannot see a quotation in any single token, so it marks the real tokens, and demands the mark. */
#ifndef LT_TEXT_TOOL_CALLS_MARKER_TOKENS_H
#define LT_TEXT_TOOL_CALLS_MARKER_TOKENS_H

#include "latens/text.h"
#include "text/slice.h"

#define LT_MARK '\xff' /* a byte that UTF-8 never uses */

/* The token whose text ends `text`, or NULL. */
static inline const latens_marker_token *lt_last_marker_token(const latens_marker_tokens *tokens,
                                                              lt_slice text) {
    for (size_t i = 0; i < LATENS_MAX_MARKER_TOKENS && *tokens->items[i].text; i++)
        if (lt_take_last(&text, tokens->items[i].text))
            return &tokens->items[i];
    return NULL;
}

/* Whether `text`, whose last byte came from `token`, ends in a quotation. */
static inline bool lt_ends_in_quotation(const latens_marker_tokens *tokens, lt_slice text, int32_t token) {
    const latens_marker_token *spelled = lt_last_marker_token(tokens, text);
    return spelled && spelled->id != token;
}

/* Removes the marks from the buffer's bytes at `from` and behind. */
static inline void lt_unmark(lt_buffer *text, size_t from) {
    size_t kept = from;
    for (size_t at = from; at < text->length; at++)
        if (text->data[at] != LT_MARK)
            text->data[kept++] = text->data[at];
    if (kept < text->length)
        lt_buffer_truncate(text, kept);
}

#endif
