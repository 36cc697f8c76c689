/* What pool.c, restore.c and save.c share. All three call batch.c. */
#ifndef LT_POOL_POOL_STATE_H
#define LT_POOL_POOL_STATE_H

#include "pool/pool.h"

/* A block that is held until a step has the copy that saves it. */
typedef struct lt_held {
    int group;
    int32_t id;
} lt_held;

/* A chunk that found no host block. It holds its blocks on the device until one is free. */
typedef struct lt_deferred_save {
    lt_chunk chunk;
    bool to_store;
    lt_block_table blocks;
} lt_deferred_save;

struct lt_pool {
    lt_pool_settings settings;
    lt_cache *cache;
    lt_host_cache host_cache;
    lt_announcer *announcer; /* NULL without KV events */
    lt_transfer_batch batch;
    LT_VEC(lt_host_entry *) savings; /* entries that the next step fills from the device */
    LT_VEC(lt_held) held;
    LT_VEC(lt_deferred_save) deferred; /* oldest first */
    int64_t deferred_pages;
    double deferred_deadline;      /* when deferred saves are dropped, unless one finds a host block first */
    double last_answer, last_load; /* when the store last answered a lookup, and a load */
    double next_deadline;
    latens_stats stats;
};

/* Whether there is a store that is worth waiting for. */
static inline bool lt_pool_has_store(const lt_pool *pool) {
    return pool->settings.io_workers && !lt_io_workers_store_is_stalled(pool->settings.io_workers);
}

static inline lt_hashed_prefix *lt_prefetch_prefix(lt_prefetch *prefetch, const int32_t *tokens,
                                                   int32_t length) {
    prefetch->hashed.tokens = tokens;
    prefetch->hashed.length = length;
    return &prefetch->hashed;
}

/* Counts a save to the store as ended. */
void lt_pool_end_save(lt_pool *pool, bool done);

/* Extends the chain of keys over the whole chunks of the first `count` tokens. False without memory, or if
 * the chain lacks its first key. */
bool lt_prefetch_extend_chain(lt_prefetch *prefetch, const int32_t *tokens, int32_t count);

/* Queues the copies between a chunk's host blocks and the device's `blocks`, all or none. Of rows, it copies
 * those of positions `start` to `end` that `blocks` has. */
bool lt_pool_queue_copies(lt_pool *pool, const lt_host_entry *item, const lt_block_table *blocks,
                          int32_t start, int32_t end, bool restores);

/* Queues a transfer between a chunk's host blocks and the store, and pins them until its report. */
bool lt_pool_queue_transfer(lt_pool *pool, lt_host_entry *item, bool loads, double seconds);

/* save.c: starts the deferred saves that host blocks are free for, or gives all up if `drop`. */
void lt_pool_resume_saves(lt_pool *pool, bool drop);

#endif
