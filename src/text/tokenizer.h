/* What the rest of the library needs from a tokenizer, beyond latens/text.h. */
#ifndef LT_TEXT_TOKENIZER_H
#define LT_TEXT_TOKENIZER_H

#include "base/containers.h"
#include "latens/text.h"

/* Bytes [start, end) of a text. */
typedef struct lt_span {
    size_t start, end;
} lt_span;

typedef struct lt_encode_options {
    unsigned flags; /* LATENS_ADD_SPECIAL_TOKENS */
    /* Sorted and disjoint. The text of a special token that overlaps one of them stays plain text. So does
     * that of DeepSeek's and Kimi's control tokens, which their files do not all mark as special. */
    const lt_span *plain;
    size_t plain_count;
    const size_t *breaks; /* sorted offsets; the texts on their two sides are tokenised apart */
    size_t break_count;
    size_t mark; /* a byte offset; see lt_encoding */
} lt_encode_options;

typedef struct lt_encoding {
    int32_t *tokens; /* the caller frees them */
    size_t count;
    size_t before_mark; /* how many tokens end at or before the mark */
} lt_encoding;

/* Text that is not UTF-8 is LATENS_INVALID. */
latens_status lt_tokenizer_encode(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                  const lt_encode_options *options, lt_encoding *encoding,
                                  latens_error *error);

/* The token that stands for exactly these bytes, an added one by preference; -1 if there is none. */
int32_t lt_tokenizer_find(const latens_tokenizer *tokenizer, const char *text, size_t length);

/* Whether LATENS_SKIP_SPECIAL_TOKENS leaves the token out. */
bool lt_tokenizer_is_special(const latens_tokenizer *tokenizer, int32_t token);

/* The id of tokenizer_config.json's eos_token, or -1. */
int32_t lt_tokenizer_eos(const latens_tokenizer *tokenizer);

/* A token that the tokenizer's config gives a role, as chat templates see it: {"bos_token", "<s>"}. */
typedef struct lt_named_token {
    const char *name, *text;
} lt_named_token;

/* Only those that are set. They live as long as the tokenizer. */
const lt_named_token *lt_tokenizer_named_tokens(const latens_tokenizer *tokenizer, size_t *count);

#endif
