/* From a lease into host blocks, and on to the store. */
#include "pool/pool_state.h"

#include <stdlib.h>

/* Queues the copy off the device, whose blocks are held until a step has that copy. */
static lt_host_entry *take_from_device(lt_pool *pool, const lt_chunk *chunk, const lt_block_table *blocks) {
    const lt_cache_group *group = &pool->cache->geometry.groups[chunk->group];
    int32_t start = lt_chunk_start(chunk->end), end_block = lt_blocks_for(group, chunk->end);
    int32_t first_block = LT_MAX(start / group->block_tokens, blocks->first);
    bool listed = LT_VEC_RESERVE(&pool->savings, pool->savings.count + 1) &&
                  LT_VEC_RESERVE(&pool->held, pool->held.count + (size_t)(end_block - first_block));
    lt_host_entry *item = listed ? lt_host_cache_add(&pool->host_cache, chunk, LT_SAVING) : NULL;
    if (!item)
        return NULL;
    if (!lt_pool_queue_copies(pool, item, blocks, start, chunk->end, false)) {
        item->filling = LT_LOST;
        lt_host_cache_unpin(&pool->host_cache, item);
        return NULL;
    }
    pool->savings.items[pool->savings.count++] = item;
    for (int32_t number = first_block; number < end_block; number++) {
        lt_held held = {.group = chunk->group, .id = lt_block_at(blocks, number)};
        lt_block_hold(&pool->cache->memory, held.group, held.id, LT_HELD_BY_REQUEST);
        pool->held.items[pool->held.count++] = held;
    }
    return item;
}

static lt_table_owner owner_of(const lt_pool *pool, const lt_chunk *chunk) {
    return (lt_table_owner){
        .memory = &pool->cache->memory, .group = chunk->group, .holder = LT_HELD_BY_REQUEST};
}

static int64_t pages_of(const lt_pool *pool, const lt_deferred_save *save) {
    return (int64_t)save->blocks.blocks.count *
           pool->cache->geometry.groups[save->chunk.group].pages_per_block;
}

/* Keeps a chunk's device blocks until a host block is free. Deferred saves hold at most half of the cache.
 * They count as begun, so a reply that waits for its saves waits for these too. */
static bool defer(lt_pool *pool, lt_chunk chunk, const lt_block_table *blocks, bool to_store) {
    const lt_cache_group *group = &pool->cache->geometry.groups[chunk.group];
    lt_deferred_save save = {.chunk = chunk, .to_store = to_store};
    lt_block_table_fill(&save.blocks, owner_of(pool, &chunk), blocks,
                        lt_chunk_start(chunk.end) / group->block_tokens, lt_blocks_for(group, chunk.end));
    if (!save.blocks.blocks.count ||
        pool->deferred_pages + pages_of(pool, &save) > lt_pages_total(&pool->cache->memory) / 2 ||
        !LT_VEC_PUSH(&pool->deferred, save)) {
        lt_block_table_free(&save.blocks, owner_of(pool, &chunk));
        pool->stats.pool_store_failures += to_store;
        return false;
    }
    if (pool->deferred.count == 1)
        pool->deferred_deadline = lt_now() + pool->settings.timeout;
    pool->deferred_pages += pages_of(pool, &save);
    pool->stats.pool_saves_begun += to_store;
    return true;
}

/* Starts a deferred save; false while no host block is free. The transfer is queued even if another has the
 * same chunk, since saves must end in the order that they began. */
static bool start_deferred(lt_pool *pool, const lt_deferred_save *save) {
    lt_host_entry *item = lt_host_cache_find(&pool->host_cache, &save->chunk);
    if (!item)
        item = take_from_device(pool, &save->chunk, &save->blocks);
    if (!item || !save->to_store)
        return item != NULL;
    if (item->filling == LT_LOADING || !lt_pool_queue_transfer(pool, item, false, pool->settings.timeout))
        return false;
    pool->stats.pool_saves_begun--; /* it was counted when it was deferred */
    return true;
}

void lt_pool_resume_saves(lt_pool *pool, bool drop) {
    if (!pool->deferred.count)
        return;
    drop |= pool->settings.io_workers && !lt_pool_has_store(pool);
    size_t done = 0;
    for (; done < pool->deferred.count; done++) {
        lt_deferred_save *save = &pool->deferred.items[done];
        if (!drop && start_deferred(pool, save)) {
            pool->deferred_deadline = lt_now() + pool->settings.timeout;
        } else if (drop || lt_now() >= pool->deferred_deadline) {
            drop = true;
            if (save->to_store)
                lt_pool_end_save(pool, false);
            pool->stats.pool_store_failures += save->to_store;
        } else {
            break;
        }
        pool->deferred_pages -= pages_of(pool, save);
        lt_block_table_free(&save->blocks, owner_of(pool, &save->chunk));
    }
    pool->deferred.count -= done;
    memmove(pool->deferred.items, pool->deferred.items + done,
            pool->deferred.count * sizeof *pool->deferred.items);
}

/* Saves a chunk to host memory and the store, as far as they want it. False if it found no host block, and
 * must be offered again. */
static bool save(lt_pool *pool, lt_chunk chunk, const lt_block_table *blocks, bool is_stored,
                 bool may_defer) {
    const lt_pool_settings *settings = &pool->settings;
    bool to_store = lt_pool_has_store(pool) && settings->saves && !is_stored;
    /* A prompt longer than all the host blocks would push out its own beginning. */
    bool to_host = settings->retains &&
                   lt_host_blocks_to_resume(&settings->host_blocks, &pool->cache->geometry,
                                            lt_ceil_div(chunk.end, LT_CHUNK)) <= settings->host_blocks.count;
    if ((!to_store && !to_host) || !lt_host_blocks_of(&settings->host_blocks, &chunk))
        return true;
    lt_host_entry *item = lt_host_cache_find(&pool->host_cache, &chunk);
    if (item && (!to_store || item->storing || item->filling == LT_LOADING))
        return true;
    if (pool->deferred.count || (!item && !(item = take_from_device(pool, &chunk, blocks))))
        return may_defer && defer(pool, chunk, blocks, to_store);
    if (to_store)
        lt_pool_queue_transfer(pool, item, false, settings->timeout);
    return true;
}

/* The chunk's entry if it is in host memory to stay, and KV events are wanted. */
static lt_host_entry *entry_to_announce(const lt_pool *pool, const lt_chunk *chunk) {
    lt_host_entry *item =
        pool->announcer && pool->settings.retains ? lt_host_cache_find(&pool->host_cache, chunk) : NULL;
    return item && item->filling != LT_LOADING ? item : NULL;
}

static bool save_rows(lt_pool *pool, lt_prefetch *prefetch, lt_keyed_tokens sequence,
                      const lt_block_table *pages, int32_t end, bool may_defer) {
    lt_chunk chunk = lt_chunk_at(sequence, end, 0);
    if (!save(pool, chunk, pages, end % LT_CHUNK == 0 && end <= prefetch->stored, may_defer))
        return false;
    lt_host_entry *item = entry_to_announce(pool, &chunk);
    if (item)
        lt_announce_rows(pool->announcer, lt_prefetch_prefix(prefetch, sequence.tokens, end), item,
                         pool->cache->geometry.owner_count == 1);
    return true;
}

static void announce_resume_point(lt_pool *pool, lt_prefetch *prefetch, lt_keyed_tokens sequence,
                                  int32_t point) {
    const lt_geometry *geometry = &pool->cache->geometry;
    lt_hashed_prefix *prefix = lt_prefetch_prefix(prefetch, sequence.tokens, point);
    if (lt_pool_has_store(pool) && pool->settings.saves)
        lt_announce_after_saves(pool->announcer, prefix, pool->stats.pool_saves_begun);
    LT_VEC(lt_host_entry *) items = {0};
    bool whole = true;
    for (int g = 1; g < geometry->owner_count; g++) {
        for (int32_t start = lt_first_chunk(&geometry->groups[g], 0, point); start < point && whole;
             start += LT_CHUNK) {
            lt_chunk chunk = lt_chunk_at(sequence, LT_MIN(start + LT_CHUNK, point), g);
            lt_host_entry *item = entry_to_announce(pool, &chunk);
            whole = item && LT_VEC_PUSH(&items, item);
        }
    }
    if (whole && items.count)
        lt_announce_resume_point(pool->announcer, prefix, items.items, items.count);
    free(items.items);
}

/* Saves what every group needs to resume at `point`, but for the whole chunks of group 0. Windows are kept
 * from a multiple of LT_CHUNK on, so their chunks are whole. */
static void save_resume_point(lt_pool *pool, lt_prefetch *prefetch, lt_keyed_tokens sequence,
                              const lt_lease *lease, int32_t point) {
    const lt_geometry *geometry = &pool->cache->geometry;
    const lt_block_table *blocks[LT_MAX_CACHE_GROUPS] = {0};
    for (int g = 0; g < geometry->owner_count; g++)
        if (!(blocks[g] = lt_lease_committed_blocks(pool->cache, lease, g, point)))
            return;
    if (!blocks[0] || (point % LT_CHUNK && !save_rows(pool, prefetch, sequence, blocks[0], point, true)))
        return;
    for (int g = 1; g < geometry->owner_count; g++)
        for (int32_t start = lt_first_chunk(&geometry->groups[g], 0, point); start < point; start += LT_CHUNK)
            if (!save(pool, lt_chunk_at(sequence, LT_MIN(start + LT_CHUNK, point), g), blocks[g], false,
                      true))
                return;
    if (pool->announcer)
        announce_resume_point(pool, prefetch, sequence, point);
}

void lt_prefetch_offer(lt_pool *pool, lt_prefetch *prefetch, const lt_lease *lease, const int32_t *tokens,
                       int32_t point) {
    int32_t committed = lease->node->end;
    if ((prefetch->offered + LT_CHUNK > committed && !point) ||
        !lt_prefetch_extend_chain(prefetch, tokens, committed))
        return;
    prefetch->from = LT_MAX(prefetch->from, committed);
    lt_keyed_tokens sequence = {.tokens = tokens, .chain = prefetch->chain.items};
    const lt_block_table *pages = lt_lease_committed_blocks(pool->cache, lease, 0, committed);
    for (int32_t end = prefetch->offered + LT_CHUNK; end <= committed;
         prefetch->offered = end, end += LT_CHUNK)
        if (!save_rows(pool, prefetch, sequence, pages, end, point > 0))
            return;
    if (point)
        save_resume_point(pool, prefetch, sequence, lease, point);
}
