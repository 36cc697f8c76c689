/* What the pool keeps, and under which names. These are part of the stored format: see
 * docs/reference/pool-format.md. */
#ifndef LT_POOL_KEYS_H
#define LT_POOL_KEYS_H

#include "cache/tree.h"
#include "pool/store/store.h"

enum { LT_CHUNK = 256 };

_Static_assert(LT_CHUNK % LT_MAX_TOKENS_PER_ROW == 0, "no row lies in two chunks");

/* What one group has of a sequence after `end` tokens: the rows completed since the last multiple of LT_CHUNK
 * below `end`, or the state. A store has one value for each entry that lies in the group's blocks. */
typedef struct lt_chunk {
    lt_key prefix; /* of the first `end` tokens */
    int32_t end;
    int32_t group;
} lt_chunk;

static inline int32_t lt_chunk_start(int32_t end) {
    return (end - 1) / LT_CHUNK * LT_CHUNK;
}

/* A sequence with its keys: chain[i] is that of its first i chunks. */
typedef struct lt_keyed_tokens {
    const int32_t *tokens;
    const lt_key *chain;
} lt_keyed_tokens;

/* SHA-256 of a key followed by some bytes. Every key but the model's is derived this way. */
lt_key lt_key_after(const lt_key *before, const void *bytes, size_t count);

/* Names the group's chunk that ends after `end` tokens of the sequence. */
lt_chunk lt_chunk_at(lt_keyed_tokens sequence, int32_t end, int group);

/* Fills `chunks` as lt_chunk_at would for each end from `first` + 1 to `last`, which lie in one chunk. */
void lt_chunks_between(lt_keyed_tokens sequence, int32_t first, int32_t last, int group, lt_chunk *chunks);

#endif
