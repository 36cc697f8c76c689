/* Unicode normalisation that remembers where it moved the text. */
#ifndef LT_TEXT_TOKENIZER_NORMALIZER_H
#define LT_TEXT_TOKENIZER_NORMALIZER_H

#include "text/tokenizer.h"

/* Any sequence of NFC, NFD, NFKC and NFKD amounts to one of them. Zeroed, it changes nothing. */
typedef struct lt_text_normalizer {
    bool enabled, compatibility, compose;
} lt_text_normalizer;

/* False when `form` is none of the four. */
bool lt_normalizer_add(lt_text_normalizer *normalizer, const char *form);

typedef struct lt_text_edit {
    lt_span before, after;
} lt_text_edit;

/* Ready when zeroed, and reusable. */
typedef struct lt_normalized {
    const char *text; /* the input itself when nothing changed */
    size_t length;
    LT_VEC(lt_text_edit) edits; /* in order */
    lt_buffer output;
    LT_VEC(int32_t) codes;
    LT_VEC(uint64_t) sort_keys;
} lt_normalized;

/* `text` is valid UTF-8. False when memory runs out. */
bool lt_normalize(const lt_text_normalizer *normalizer, const char *text, size_t length,
                  lt_normalized *result);

/* Where an offset of the input went. One inside an edit goes to its start, or with `round_up` to its end. */
size_t lt_normalized_offset(const lt_normalized *result, size_t offset, bool round_up);

void lt_normalized_free(lt_normalized *result);

#endif
