#include "pool/pool_state.h"

#include <stdlib.h>

latens_status lt_pool_create(const lt_pool_settings *settings, lt_cache *cache, lt_pool **pool,
                             latens_error *error) {
    *pool = malloc(sizeof **pool);
    if (!*pool)
        return LT_FAIL_MEMORY(error);
    **pool = (lt_pool){*settings, cache, .next_deadline = INFINITY};
    return lt_shelf_init(&(*pool)->shelf, settings->frames, settings->retains, error);
}

void lt_pool_destroy(lt_pool *pool) {
    if (!pool)
        return;
    lt_shelf_free(&pool->shelf);
    free(pool->orders.moves.items);
    free(pool->orders.errands.items);
    free(pool->orders.frames.items);
    free(pool->savings.items);
    free(pool->held.items);
    free(pool);
}

bool lt_claim_extend_chain(lt_claim *claim, const int32_t *tokens, int32_t count) {
    if (!claim->chain.count || !LT_VEC_RESERVE(&claim->chain, count / LT_CHUNK + 1))
        return false;
    for (size_t *length = &claim->chain.count; *length <= (size_t)(count / LT_CHUNK); ++*length)
        claim->chain.items[*length] = lt_key_after(
            &claim->chain.items[*length - 1], tokens + (*length - 1) * LT_CHUNK, LT_CHUNK * sizeof *tokens);
    return true;
}

static int32_t page_in_group(const lt_pool *pool, const lt_lease *lease, int group, int32_t number) {
    return group ? lt_bundle_pages(&pool->cache->memory.panes,
                                   lt_stretch_pane(&lease->stretch, number))[group - 1]
                 : lease->pages.items[number];
}

bool lt_pool_order_rows(lt_pool *pool, const lt_shelved *item, const lt_lease *lease, int32_t start,
                        int32_t end, bool restores) {
    const lt_geometry *geometry = &pool->settings.geometry;
    lt_pool_orders *orders = &pool->orders;
    size_t most = (size_t)lt_group_count(geometry) * (LT_CHUNK / (size_t)geometry->page_tokens + 2);
    if (!LT_VEC_RESERVE(&orders->moves, orders->moves.count + most))
        return false;
    for (int group = 0; group < lt_group_count(geometry); group++) {
        int32_t in_page = lt_group_page_size(geometry, group) * geometry->row_ranks;
        for (int32_t at = LT_MAX(start, group ? lease->stretch.first * in_page : 0), count; at < end;
             at += count) {
            count = LT_MIN(in_page - at % in_page, end - at);
            orders->moves.items[orders->moves.count++] =
                (lt_move){item->frames[0],
                          page_in_group(pool, lease, group, at / in_page),
                          at,
                          count,
                          (int16_t)group,
                          false,
                          restores};
        }
    }
    return true;
}

bool lt_pool_order_state(lt_pool *pool, const lt_shelved *item, int32_t slot, bool restores) {
    const lt_geometry *geometry = &pool->settings.geometry;
    const lt_frame_geometry *frames = &pool->shelf.geometry;
    lt_pool_orders *orders = &pool->orders;
    if (!LT_VEC_RESERVE(&orders->moves,
                        orders->moves.count + (size_t)(geometry->pages_per_state + frames->frames_per_state)))
        return false;
    const int32_t *pages = lt_bundle_pages(&pool->cache->memory.slots, slot);
    int32_t in_page = (int32_t)(geometry->page_payload / LT_STATE_GRAIN),
            in_frame = (int32_t)(frames->bytes / LT_STATE_GRAIN);
    for (int32_t at = 0, end = (int32_t)(geometry->state_bytes / LT_STATE_GRAIN), count; at < end;
         at += count) {
        count = LT_MIN(LT_MIN(in_page - at % in_page, in_frame - at % in_frame), end - at);
        orders->moves.items[orders->moves.count++] =
            (lt_move){item->frames[at / in_frame], pages[at / in_page], at, count, 0, true, restores};
    }
    return true;
}

bool lt_pool_order_errand(lt_pool *pool, lt_shelved *item, bool loads, double seconds) {
    lt_pool_orders *orders = &pool->orders;
    size_t count = (size_t)lt_frames_of(&pool->shelf.geometry, &item->parcel);
    if (!LT_VEC_RESERVE(&orders->frames, orders->frames.count + count) ||
        !LT_VEC_PUSH(&orders->errands,
                     (lt_errand){item->parcel, (int32_t)orders->frames.count, loads, (float)seconds}))
        return false;
    for (size_t i = 0; i < count; i++)
        orders->frames.items[orders->frames.count++] = item->frames[i];
    lt_shelf_pin(&pool->shelf, item);
    item->storing = !loads;
    pool->stats.pool_saves_begun += !loads;
    return true;
}

static void hear_answer(const lt_pool *pool, const lt_inquiry *inquiry) {
    lt_claim *claim = inquiry->asker;
    if (!claim)
        return;
    claim->inquiry = NULL;
    claim->phase = LT_ANSWERED;
    claim->store_reach = inquiry->reach;
    claim->stored = inquiry->stored;
    claim->spent = pool->settings.timeout - (inquiry->deadline - inquiry->answered);
}

static void hear_errand(lt_pool *pool, const lt_report *report) {
    lt_shelved *item = lt_shelf_find(&pool->shelf, &report->errand.parcel);
    if (report->errand.loads) {
        item->filling = report->done ? LT_FILLED : LT_LOST;
        item->loaded = lt_now();
        pool->stats.pool_store_bytes_read += report->bytes;
    } else {
        item->storing = false;
        pool->stats.pool_store_bytes_written += report->bytes;
        pool->stats.pool_saves_ended++;
    }
    lt_shelf_unpin(&pool->shelf, item);
}

void lt_pool_listen(lt_pool *pool) {
    pool->next_deadline = INFINITY;
    for (lt_report report;
         pool->settings.couriers && lt_couriers_take_report(pool->settings.couriers, &report);) {
        pool->stats.pool_store_failures += report.failed || (!report.inquiry && !report.done);
        if (report.inquiry)
            hear_answer(pool, report.inquiry);
        else
            hear_errand(pool, &report);
        lt_inquiry_destroy(report.inquiry);
    }
}

/* Later steps follow this one on every rank, so its frames count as filled at once. */
void lt_pool_give_orders(lt_pool *pool, lt_pool_orders *orders) {
    while (pool->held.count) {
        lt_held held = pool->held.items[--pool->held.count];
        held.drop(&pool->cache->memory, held.id, LT_HELD_BY_REQUEST);
    }
    while (pool->savings.count) {
        lt_shelved *item = pool->savings.items[--pool->savings.count];
        item->filling = LT_FILLED;
        lt_shelf_unpin(&pool->shelf, item);
    }
    lt_pool_orders empty = *orders;
    *orders = pool->orders;
    pool->orders = empty;
}

double lt_pool_next_deadline(const lt_pool *pool) {
    return pool->next_deadline;
}

void lt_pool_stats(const lt_pool *pool, latens_stats *stats) {
    const lt_shelf *shelf = &pool->shelf;
    stats->pool_host_bytes = (uint64_t)(shelf->geometry.count * shelf->geometry.bytes);
    stats->pool_host_bytes_in_use =
        stats->pool_host_bytes - (uint64_t)(shelf->free_count * shelf->geometry.bytes);
    stats->pool_store_bytes_read = pool->stats.pool_store_bytes_read;
    stats->pool_store_bytes_written = pool->stats.pool_store_bytes_written;
    stats->pool_store_failures = pool->stats.pool_store_failures;
    stats->pool_saves_begun = pool->stats.pool_saves_begun;
    stats->pool_saves_ended = pool->stats.pool_saves_ended;
}

/* A chunk is of no use without those before it, so the last is the first to go. */
void lt_claim_close(lt_pool *pool, lt_claim *claim) {
    lt_claim_unpin(pool, claim);
    for (size_t i = claim->chain.count; i-- > 1;) {
        lt_shelved *item = lt_shelf_find(&pool->shelf, &(lt_parcel){claim->chain.items[i]});
        if (item) {
            lt_shelf_pin(&pool->shelf, item);
            lt_shelf_unpin(&pool->shelf, item);
        }
    }
    if (claim->inquiry)
        claim->inquiry->asker = NULL;
    free(claim->chain.items);
    free(claim->pinned.items);
}
