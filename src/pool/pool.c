#include "pool/pool_state.h"

#include <stdlib.h>

latens_status lt_pool_create(const lt_pool_settings *settings, lt_cache *cache, lt_pool **pool,
                             latens_error *error) {
    *pool = malloc(sizeof **pool);
    if (!*pool)
        return LT_FAIL_MEMORY(error);
    **pool = (lt_pool){.settings = *settings, .cache = cache, .next_deadline = INFINITY};
    lt_host_cache *host_cache = &(*pool)->host_cache;
    LT_TRY(lt_host_cache_init(host_cache, settings->host_blocks, settings->retains, error));
    if (!cache->settings.events)
        return LATENS_OK;
    host_cache->user = (*pool)->announcer = lt_announcer_create(cache->settings.events);
    host_cache->on_discard = lt_withdraw_entry;
    return host_cache->user ? LATENS_OK : LT_FAIL_MEMORY(error);
}

void lt_pool_destroy(lt_pool *pool) {
    if (!pool)
        return;
    lt_pool_resume_saves(pool, true);
    free(pool->deferred.items);
    lt_host_cache_free(&pool->host_cache);
    lt_announcer_destroy(pool->announcer);
    free(pool->batch.copies.items);
    free(pool->batch.transfers.items);
    free(pool->batch.host_blocks.items);
    free(pool->savings.items);
    free(pool->held.items);
    free(pool);
}

static void hear_answer(const lt_pool *pool, const lt_store_lookup *store_lookup) {
    lt_prefetch *prefetch = store_lookup->asker;
    if (!prefetch)
        return;
    prefetch->store_lookup = NULL;
    prefetch->phase = LT_ANSWERED;
    prefetch->store_hit = store_lookup->hit;
    prefetch->stored = store_lookup->stored;
    prefetch->spent = pool->settings.timeout - (store_lookup->deadline - store_lookup->answered);
}

static void finish_transfer(lt_pool *pool, const lt_report *report) {
    lt_host_entry *item = lt_host_cache_find(&pool->host_cache, &report->transfer.chunk);
    if (report->transfer.loads) {
        item->filling = report->done ? LT_FILLED : LT_LOST;
        item->loaded = lt_now();
        pool->stats.pool_store_bytes_read += report->bytes;
    } else {
        item->storing = false;
        pool->stats.pool_store_bytes_written += report->bytes;
        lt_pool_end_save(pool, report->done);
    }
    lt_host_cache_unpin(&pool->host_cache, item);
}

void lt_pool_listen(lt_pool *pool) {
    pool->next_deadline = INFINITY;
    for (lt_report report;
         pool->settings.io_workers &&
         lt_io_workers_take_report(pool->settings.io_workers, pool->settings.engine, &report);) {
        pool->stats.pool_store_failures += report.failed || (!report.store_lookup && !report.done);
        if (report.timed_out)
            lt_io_workers_report_stall(pool->settings.io_workers,
                                       report.transfer.loads ? &report.transfer.chunk : NULL);
        if (!report.failed && (report.store_lookup || report.transfer.loads))
            *(report.store_lookup ? &pool->last_answer : &pool->last_load) = lt_now();
        if (report.store_lookup)
            hear_answer(pool, report.store_lookup);
        else
            finish_transfer(pool, &report);
        lt_store_lookup_destroy(report.store_lookup);
    }
    lt_pool_resume_saves(pool, false);
}

/* Every rank runs later steps after this one, so the host blocks that it saves to count as filled at once. */
void lt_pool_take_batch(lt_pool *pool, lt_transfer_batch *batch) {
    while (pool->held.count) {
        lt_held held = pool->held.items[--pool->held.count];
        lt_block_drop(&pool->cache->memory, held.group, held.id, LT_HELD_BY_REQUEST);
    }
    while (pool->savings.count) {
        lt_host_entry *item = pool->savings.items[--pool->savings.count];
        item->filling = LT_FILLED;
        lt_host_cache_unpin(&pool->host_cache, item);
    }
    lt_transfer_batch empty = *batch;
    *batch = pool->batch;
    pool->batch = empty;
}

double lt_pool_next_deadline(const lt_pool *pool) {
    return pool->deferred.count ? fmin(pool->next_deadline, pool->deferred_deadline) : pool->next_deadline;
}

void lt_pool_stats(const lt_pool *pool, latens_stats *stats) {
    const lt_host_cache *host_cache = &pool->host_cache;
    stats->pool_host_bytes = (uint64_t)(host_cache->geometry.count * host_cache->geometry.bytes);
    stats->pool_host_bytes_in_use =
        stats->pool_host_bytes - (uint64_t)(host_cache->free_count * host_cache->geometry.bytes);
    stats->pool_store_bytes_read = pool->stats.pool_store_bytes_read;
    stats->pool_store_bytes_written = pool->stats.pool_store_bytes_written;
    stats->pool_store_failures = pool->stats.pool_store_failures;
    stats->pool_saves_begun = pool->stats.pool_saves_begun;
    stats->pool_saves_ended = pool->stats.pool_saves_ended;
}

/* Touches the request's chunks from last to first. A chunk is useless without those before it, so the last
 * should be evicted first. */
void lt_prefetch_close(lt_pool *pool, lt_prefetch *prefetch) {
    lt_prefetch_unpin(pool, prefetch);
    for (size_t i = prefetch->chain.count; i-- > 1;) {
        lt_host_entry *item =
            lt_host_cache_find(&pool->host_cache, &(lt_chunk){.prefix = prefetch->chain.items[i]});
        if (item) {
            lt_host_cache_pin(&pool->host_cache, item);
            lt_host_cache_unpin(&pool->host_cache, item);
        }
    }
    if (prefetch->store_lookup)
        prefetch->store_lookup->asker = NULL;
    free(prefetch->chain.items);
    free(prefetch->hashed.hashes.items);
    free(prefetch->pinned.items);
}
