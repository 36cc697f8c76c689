/* The host tier's index: which chunks have host blocks. Rank 0 keeps it for all ranks. */
#ifndef LT_POOL_HOST_CACHE_H
#define LT_POOL_HOST_CACHE_H

#include "pool/host_blocks.h"

typedef enum lt_filling {
    LT_SAVING,  /* from the device, by the next step */
    LT_LOADING, /* from the store */
    LT_FILLED,
    LT_LOST /* the load failed; it cannot be found any more, and goes with its last pin */
} lt_filling;

typedef struct lt_host_claim lt_host_claim; /* see announcer.h */

typedef struct lt_host_entry {
    lt_chunk chunk;
    lt_filling filling;
    bool storing; /* a transfer is writing it to the store */
    int pins;
    double loaded; /* when the store's answer came, on the clock of lt_now */
    struct lt_host_entry *next_in_bucket, *older, *newer;
    LT_VEC(lt_host_claim *) claims;
    int32_t host_blocks[];
} lt_host_entry;

typedef struct lt_host_cache {
    lt_host_block_geometry geometry;
    /* Whether unpinned chunks stay until their host blocks are needed. If not, host memory only stages
     * transfers. */
    bool retains;
    lt_host_entry **buckets;
    size_t bucket_count;
    lt_host_entry *oldest, *newest; /* the LRU list of unpinned entries */
    int32_t *free_host_blocks;      /* a stack */
    int32_t free_count, pinned_count;
    /* Unless NULL, called with `user` before an entry is freed. */
    void (*on_discard)(void *user, lt_host_entry *entry);
    void *user;
} lt_host_cache;

/* Call lt_host_cache_free whether or not this succeeds. */
latens_status lt_host_cache_init(lt_host_cache *host_cache, lt_host_block_geometry geometry, bool retains,
                                 latens_error *error);
void lt_host_cache_free(lt_host_cache *host_cache);

lt_host_entry *lt_host_cache_find(const lt_host_cache *host_cache, const lt_chunk *chunk);

/* Adds an entry that has one pin, evicting the least recently unpinned entries for it. NULL if too many host
 * blocks are pinned, or without memory. */
lt_host_entry *lt_host_cache_add(lt_host_cache *host_cache, const lt_chunk *chunk, lt_filling filling);

void lt_host_cache_pin(lt_host_cache *host_cache, lt_host_entry *entry);
void lt_host_cache_unpin(lt_host_cache *host_cache, lt_host_entry *entry);

#endif
