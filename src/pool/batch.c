/* Naming a request's chunks, and adding their copies and transfers to the next step's batch. */
#include "pool/pool_state.h"

bool lt_prefetch_extend_chain(lt_prefetch *prefetch, const int32_t *tokens, int32_t count) {
    if (!prefetch->chain.count || !LT_VEC_RESERVE(&prefetch->chain, count / LT_CHUNK + 1))
        return false;
    for (size_t *length = &prefetch->chain.count; *length <= (size_t)(count / LT_CHUNK); ++*length)
        prefetch->chain.items[*length] =
            lt_key_after(&prefetch->chain.items[*length - 1], tokens + (*length - 1) * LT_CHUNK,
                         LT_CHUNK * sizeof *tokens);
    return true;
}

/* Queues the copies of a chunk's units from `start` to `end` in one group, for one page of each block. */
static bool queue_units(lt_pool *pool, const lt_host_entry *item, const lt_block_table *blocks, int group,
                        int piece, int32_t start, int32_t end, bool restores) {
    const lt_geometry *geometry = &pool->cache->geometry;
    const lt_cache_group *shape = &geometry->groups[group];
    lt_chunk_units units = lt_units_of(&pool->host_cache.geometry, geometry, group);
    bool of_rows = lt_tables_of(shape) > 0;
    for (int32_t at = start, count; at < end; at += count) {
        count =
            LT_MIN(units.per_page - at % units.per_page, units.per_host_block - at % units.per_host_block);
        count = LT_MIN(count, end - at);
        int32_t number = at / units.per_page,
                block = of_rows ? lt_block_at(blocks, number) : blocks->blocks.items[0];
        lt_host_copy copy = {
            .host_block = item->host_blocks[(of_rows ? at % LT_CHUNK : at) / units.per_host_block],
            .page = lt_block_page(&pool->cache->memory, shape->owner, block, of_rows ? piece : number),
            .start = at,
            .count = count,
            .table = (int16_t)(of_rows ? shape->first_table + piece : LT_STATE_TABLE),
            .restores = restores};
        if (!LT_VEC_PUSH(&pool->batch.copies, copy))
            return false;
    }
    return true;
}

bool lt_pool_queue_copies(lt_pool *pool, const lt_host_entry *item, const lt_block_table *blocks,
                          int32_t start, int32_t end, bool restores) {
    const lt_geometry *geometry = &pool->cache->geometry;
    size_t before = pool->batch.copies.count;
    bool queued = true;
    for (int g = item->chunk.group; g < geometry->group_count; g++) {
        const lt_cache_group *group = &geometry->groups[g];
        if (group->owner != item->chunk.group)
            continue;
        if (!lt_tables_of(group))
            queued &= queue_units(pool, item, blocks, g, 0, 0, (int32_t)(group->row_bytes / LT_STATE_GRAIN),
                                  restores);
        for (int piece = 0; piece < lt_tables_of(group); piece++)
            queued &= queue_units(pool, item, blocks, g, piece,
                                  LT_MAX(start, blocks->first * group->block_tokens), end, restores);
    }
    if (!queued)
        pool->batch.copies.count = before;
    return queued;
}

bool lt_pool_queue_transfer(lt_pool *pool, lt_host_entry *item, bool loads, double seconds) {
    lt_transfer_batch *batch = &pool->batch;
    size_t count = (size_t)lt_host_blocks_of(&pool->host_cache.geometry, &item->chunk);
    if (!LT_VEC_RESERVE(&batch->host_blocks, batch->host_blocks.count + count) ||
        !LT_VEC_PUSH(&batch->transfers,
                     (lt_transfer){item->chunk, (int32_t)batch->host_blocks.count, loads, (float)seconds}))
        return false;
    for (size_t i = 0; i < count; i++)
        batch->host_blocks.items[batch->host_blocks.count++] = item->host_blocks[i];
    lt_host_cache_pin(&pool->host_cache, item);
    item->storing = !loads;
    pool->stats.pool_saves_begun += !loads;
    return true;
}

void lt_pool_end_save(lt_pool *pool, bool done) {
    pool->stats.pool_saves_ended++;
    if (pool->announcer)
        lt_announcer_hear_save(pool->announcer, pool->stats.pool_saves_ended, done);
}
