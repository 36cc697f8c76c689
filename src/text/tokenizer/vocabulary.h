/* The tokens of a byte-level BPE model, as the bytes that they stand for, and the merges between them. */
#ifndef LT_TEXT_TOKENIZER_VOCABULARY_H
#define LT_TEXT_TOKENIZER_VOCABULARY_H

#include "base/containers.h"
#include "base/util.h"

enum { LT_MAX_TOKEN_ID = (1 << 22) - 1 }; /* bounds what a file can make us allocate */

typedef enum lt_piece_kind {
    LT_PIECE_NONE,    /* an id without a token */
    LT_PIECE_BYTES,   /* a token that merging can produce */
    LT_PIECE_LITERAL, /* one that can only be matched as an added token */
} lt_piece_kind;

typedef struct lt_piece {
    uint32_t offset, length; /* the piece's place in the vocabulary's `bytes` */
    uint8_t kind;
    bool special;
} lt_piece;

typedef struct lt_merge {
    uint64_t pair; /* see lt_pair_key; 0 in a free slot */
    uint32_t rank; /* the lowest is applied first */
    int32_t token;
} lt_merge;

/* Ready when zeroed. Both tables use open addressing, and are at most half full. */
typedef struct lt_vocabulary {
    lt_buffer bytes;
    LT_VEC(lt_piece) pieces; /* by id */
    size_t longest;          /* bytes of the longest piece */

    int32_t *ids; /* by the hash of a piece; -1 in a free slot */
    size_t id_mask;
    lt_merge *merges; /* NULL in tiktoken's scheme, where any pair that spells a token merges, by its id */
    size_t merge_mask;

    int32_t byte_tokens[256]; /* -1 for a byte that has no token */
    int32_t unknown_token;    /* replaces a byte that has no token; -1 drops the byte */
    bool fuse_unknown;        /* a run of such bytes becomes one unknown token */
    bool whole_words;         /* a word that is a token is taken without merging */
} lt_vocabulary;

latens_status lt_vocabulary_add(lt_vocabulary *vocabulary, int32_t id, lt_piece_kind kind, const char *bytes,
                                size_t length, latens_error *error);

/* Makes the pieces added so far known to lt_vocabulary_find and in byte_tokens. Called once. */
latens_status lt_vocabulary_index(lt_vocabulary *vocabulary, latens_error *error);

/* The id of a piece, or -1 when there is none. */
int32_t lt_vocabulary_find(const lt_vocabulary *vocabulary, lt_piece_kind kind, const char *bytes,
                           size_t length);

/* No more merges may be added than were reserved. A pair that comes again takes the later rank. */
latens_status lt_vocabulary_reserve_merges(lt_vocabulary *vocabulary, size_t count, latens_error *error);
void lt_vocabulary_add_merge(lt_vocabulary *vocabulary, int32_t left, int32_t right, uint32_t rank,
                             int32_t token);

void lt_vocabulary_free(lt_vocabulary *vocabulary);

/* tokenizer.json spells each byte as a printable character, such as U+0120 for a space. This turns a valid
 * UTF-8 spelling into its bytes in place, unless it has other characters and so is literal. */
lt_piece_kind lt_unspell(char *text, size_t *length);

/* Appends the spelling of these bytes. */
void lt_spell(const char *bytes, size_t length, lt_buffer *out);

/* The token that tokenizer.json spells so, or -1. */
latens_status lt_vocabulary_find_spelled(const lt_vocabulary *vocabulary, const char *text, size_t length,
                                         int32_t *id, latens_error *error);

static inline uint64_t lt_pair_key(int32_t left, int32_t right) {
    return ((uint64_t)left + 1) << 32 | (uint32_t)right;
}

/* The pair's slot, which is free if the pair does not merge. */
static inline lt_merge *lt_vocabulary_merge_slot(const lt_vocabulary *vocabulary, int32_t left,
                                                 int32_t right) {
    uint64_t pair = lt_pair_key(left, right);
    size_t slot = lt_mix64(pair) & vocabulary->merge_mask;
    while (vocabulary->merges[slot].pair && vocabulary->merges[slot].pair != pair)
        slot = (slot + 1) & vocabulary->merge_mask;
    return &vocabulary->merges[slot];
}

#endif
