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
    bool all_added_are_controls;
    const size_t *breaks; /* sorted offsets; the texts on their two sides are tokenised apart */
    size_t break_count;
    size_t mark;                  /* a byte offset; see lt_encoding */
    struct lt_token_cache *cache; /* a cache for this tokenizer, or NULL */
    const char *cache_salt;       /* may be NULL */
    size_t cache_salt_length;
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

/* As latens_tokenizer_estimate_excess. */
size_t lt_tokenizer_estimate_excess(const latens_tokenizer *tokenizer, const char *text, size_t length,
                                    size_t limit);

/* The token that stands for exactly these bytes, an added one by preference; -1 if there is none. */
int32_t lt_tokenizer_find(const latens_tokenizer *tokenizer, const char *text, size_t length);

/* The same among the added tokens alone. */
int32_t lt_tokenizer_find_added(const latens_tokenizer *tokenizer, const char *text, size_t length);

/* Appends the token as its vocabulary spells it, which is what transformers' convert_ids_to_tokens gives. */
void lt_tokenizer_spell(const latens_tokenizer *tokenizer, int32_t token, lt_buffer *out);

/* Whether LATENS_SKIP_SPECIAL_TOKENS leaves the token out. */
bool lt_tokenizer_is_special(const latens_tokenizer *tokenizer, int32_t token);

/* The id of tokenizer_config.json's eos_token, or -1. */
int32_t lt_tokenizer_eos(const latens_tokenizer *tokenizer);

/* A token that the tokenizer's config gives a role, as chat templates see it: {"bos_token", "<s>"}. */
typedef struct lt_named_token {
    const char *name, *text;
} lt_named_token;

/* The named tokens that the config sets. They live as long as the tokenizer. */
const lt_named_token *lt_tokenizer_named_tokens(const latens_tokenizer *tokenizer, size_t *count);

/* Implementations of the latens_ functions of the same names, which check the arguments. */
latens_status lt_tokenizer_load(const char *folder, latens_tokenizer **tokenizer, latens_error *error);
void lt_tokenizer_destroy(latens_tokenizer *tokenizer);
int32_t lt_tokenizer_size(const latens_tokenizer *tokenizer);
const char *lt_tokenizer_piece(const latens_tokenizer *tokenizer, int32_t token, size_t *length);
latens_status lt_tokenizer_decode(const latens_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                                  unsigned flags, char **text, size_t *length, latens_error *error);
latens_status lt_detokenizer_create(const latens_tokenizer *tokenizer, unsigned flags,
                                    latens_detokenizer **detokenizer, latens_error *error);
void lt_detokenizer_destroy(latens_detokenizer *detokenizer);
const char *lt_detokenizer_push(latens_detokenizer *detokenizer, int32_t token, size_t *length);
const char *lt_detokenizer_flush(latens_detokenizer *detokenizer, size_t *length);

#endif
