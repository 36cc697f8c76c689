/* KV events: what a router hears of the prefixes that this engine can resume, in vLLM's msgpack format. A
 * *block* here is `block_size` tokens, named by a hash of the salt and of all tokens up to its end. Each
 * medium announces a block after its parent, and removes it once before it announces it again. */
#ifndef LT_CACHE_EVENTS_H
#define LT_CACHE_EVENTS_H

#include "base/containers.h"

/* The text of a salt. */
typedef struct lt_salt {
    const char *bytes;
    size_t length;
} lt_salt;

typedef enum lt_medium { LT_ON_DEVICE, LT_IN_HOST_MEMORY, LT_IN_STORE } lt_medium;

enum { LT_MAX_EVENT_BLOCK = 256 };

/* The events since the last lt_events_take. */
typedef struct lt_events {
    int engine;           /* the data-parallel engine that they describe */
    int block_size;       /* a power of two up to LT_MAX_EVENT_BLOCK */
    bool has_other_media; /* a pool announces blocks too, so a reset must not send AllBlocksCleared */
    uint32_t count;
    lt_buffer packed;
} lt_events;

/* Consecutive blocks of one sequence. */
typedef struct lt_event_blocks {
    lt_salt salt;         /* needed only if `first` is 0 */
    int32_t first, count; /* in blocks */
    uint64_t parent;      /* the hash of the block before, unless `first` is 0 */
    const int32_t *tokens;
    uint64_t *hashes; /* [count] */
} lt_event_blocks;

/* Computes blocks->hashes from the tokens, the parent and the salt. */
void lt_hash_blocks(const lt_events *events, const lt_event_blocks *blocks);

void lt_events_stored(lt_events *events, lt_medium medium, const lt_event_blocks *blocks);
void lt_events_removed(lt_events *events, lt_medium medium, const uint64_t *hashes, int32_t count);
void lt_events_cleared(lt_events *events);

/* Moves the events into one msgpack batch, which the caller frees. The batch is marked `failed` if an event
 * was lost for want of memory. */
lt_buffer lt_events_take(lt_events *events);

#endif
