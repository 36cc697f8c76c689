/* Borrowed pieces of text. Each `take` moves past what it finds, and leaves the slice alone if it finds
 * nothing. */
#ifndef LT_TEXT_SLICE_H
#define LT_TEXT_SLICE_H

#include "base/containers.h"

typedef struct lt_slice {
    const char *start, *end;
} lt_slice;

static inline bool lt_is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

static inline size_t lt_slice_length(lt_slice text) {
    return (size_t)(text.end - text.start);
}

static inline lt_slice lt_slice_of(const char *text) {
    return (lt_slice){text, text + strlen(text)};
}

static inline void lt_append_slice(lt_buffer *buffer, lt_slice text) {
    lt_buffer_append(buffer, text.start, lt_slice_length(text));
}

/* The length of the common prefix of `a` and `b`, which may overlap. */
static inline size_t lt_common_bytes(const char *a, const char *b, size_t most) {
    enum { BLOCK = 64 };
    size_t length = 0;
    while (length + BLOCK <= most && memcmp(a + length, b + length, BLOCK) == 0)
        length += BLOCK;
    while (length < most && a[length] == b[length])
        length++;
    return length;
}

static inline lt_slice lt_trim_start(lt_slice text) {
    while (text.start < text.end && lt_is_blank(*text.start))
        text.start++;
    return text;
}

static inline lt_slice lt_trim(lt_slice text) {
    text = lt_trim_start(text);
    while (text.start < text.end && lt_is_blank(text.end[-1]))
        text.end--;
    return text;
}

/* Whether `text` is all of `word`, or its start. */
static inline bool lt_slice_begins(lt_slice text, const char *word) {
    return lt_slice_length(text) <= strlen(word) && memcmp(text.start, word, lt_slice_length(text)) == 0;
}

static inline bool lt_slice_is(lt_slice text, const char *word) {
    return lt_slice_length(text) == strlen(word) && lt_slice_begins(text, word);
}

static inline bool lt_take(lt_slice *text, const char *prefix) {
    size_t length = strlen(prefix);
    if (length > lt_slice_length(*text) || memcmp(text->start, prefix, length) != 0)
        return false;
    text->start += length;
    return true;
}

static inline bool lt_take_last(lt_slice *text, const char *suffix) {
    size_t length = strlen(suffix);
    if (length > lt_slice_length(*text) || memcmp(text->end - length, suffix, length) != 0)
        return false;
    text->end -= length;
    return true;
}

static inline bool lt_take_until(lt_slice *text, const char *marker, lt_slice *before) {
    const char *found = memmem(text->start, lt_slice_length(*text), marker, strlen(marker));
    if (!found)
        return false;
    *before = (lt_slice){text->start, found};
    text->start = found + strlen(marker);
    return true;
}

/* Takes `tag`, and any white space before it. */
static inline bool lt_take_tag(lt_slice *text, const char *tag) {
    lt_slice rest = lt_trim_start(*text);
    if (!lt_take(&rest, tag))
        return false;
    *text = rest;
    return true;
}

#endif
