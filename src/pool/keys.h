/* What the pool keeps, and under which names. These are part of the stored format: see docs/pool.md. */
#ifndef LT_POOL_KEYS_H
#define LT_POOL_KEYS_H

#include "cache/tree.h"
#include "pool/store.h"

enum { LT_CHUNK = 256 };

/* The rows of a sequence from the last multiple of LT_CHUNK below `end` up to it, or its state after `end`
 * tokens, for every cache of that kind. A store has one value for each of those. */
typedef struct lt_parcel {
    lt_key prefix; /* of the first `end` tokens */
    int32_t end;
    bool is_state;
} lt_parcel;

static inline int32_t lt_chunk_start(int32_t end) {
    return (end - 1) / LT_CHUNK * LT_CHUNK;
}

/* A sequence with its keys: chain[i] is that of its first i chunks. */
typedef struct lt_keyed_tokens {
    const int32_t *tokens;
    const lt_key *chain;
} lt_keyed_tokens;

/* SHA-256 of a key followed by some bytes. Every key but the first is made so. */
lt_key lt_key_after(const lt_key *before, const void *bytes, size_t count);

lt_parcel lt_parcel_at(lt_keyed_tokens sequence, int32_t end, bool is_state);

/* The same for every end after `first` up to `last`, which lie in one chunk. */
void lt_parcels_between(lt_keyed_tokens sequence, int32_t first, int32_t last, bool is_state,
                        lt_parcel *parcels);

#endif
