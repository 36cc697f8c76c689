/* From a lease into frames, and on to the store. */
#include "pool/pool_state.h"

static void hold_rows(lt_pool *pool, const lt_lease *lease, int32_t start, int32_t end) {
    lt_cache *cache = pool->cache;
    int page_tokens = cache->tree.page_tokens, pane_tokens = cache->tree.window.pane_tokens;
    for (int32_t number = start / page_tokens; number * page_tokens < end; number++) {
        lt_page_hold(&cache->memory, lease->pages.items[number], LT_HELD_BY_REQUEST);
        pool->held.items[pool->held.count++] = (lt_held){lt_page_drop, lease->pages.items[number]};
    }
    for (int32_t number = pane_tokens ? start / pane_tokens : 0; pane_tokens && number * pane_tokens < end;
         number++) {
        lt_pane_hold(&cache->memory, lt_stretch_pane(&lease->stretch, number), LT_HELD_BY_REQUEST);
        pool->held.items[pool->held.count++] =
            (lt_held){lt_pane_drop, lt_stretch_pane(&lease->stretch, number)};
    }
}

/* Orders the copy off the device, whose memory is held until a step has that order. */
static lt_shelved *take_from_device(lt_pool *pool, const lt_parcel *parcel, const lt_lease *lease,
                                    int32_t slot) {
    bool listed = LT_VEC_RESERVE(&pool->savings, pool->savings.count + 1) &&
                  LT_VEC_RESERVE(&pool->held, pool->held.count + (size_t)2 * LT_CHUNK);
    lt_shelved *item = listed ? lt_shelf_add(&pool->shelf, parcel, LT_SAVING) : NULL;
    if (!item)
        return NULL;
    int32_t start = lt_chunk_start(parcel->end);
    if (!(parcel->is_state ? lt_pool_order_state(pool, item, slot, false)
                           : lt_pool_order_rows(pool, item, lease, start, parcel->end, false))) {
        item->filling = LT_LOST;
        lt_shelf_unpin(&pool->shelf, item);
        return NULL;
    }
    pool->savings.items[pool->savings.count++] = item;
    if (parcel->is_state) {
        lt_slot_hold(&pool->cache->memory, slot, LT_HELD_BY_REQUEST);
        pool->held.items[pool->held.count++] = (lt_held){lt_slot_drop, slot};
    } else {
        hold_rows(pool, lease, start, parcel->end);
    }
    return item;
}

static bool is_behind_window(const lt_pool *pool, const lt_lease *lease, const lt_parcel *parcel) {
    return !parcel->is_state &&
           lt_chunk_start(parcel->end) < lease->stretch.first * pool->cache->tree.window.pane_tokens;
}

/* False if there is no frame for it now. `slot` is -1 for rows. */
static bool save(lt_pool *pool, lt_parcel parcel, const lt_lease *lease, int32_t slot, bool is_stored) {
    const lt_pool_settings *settings = &pool->settings;
    bool to_store = settings->couriers && settings->saves && !is_stored;
    /* A prompt longer than all the frames would push out its own beginning. */
    bool to_host = settings->retains && parcel.end <= (int64_t)settings->frames.count * LT_CHUNK;
    if (!to_store && !to_host)
        return true;
    lt_shelved *item = lt_shelf_find(&pool->shelf, &parcel);
    if (!item && is_behind_window(pool, lease, &parcel))
        return true;
    if (!item && !(item = take_from_device(pool, &parcel, lease, slot)))
        return false;
    if (to_store && !item->storing && item->filling != LT_LOADING)
        lt_pool_order_errand(pool, item, false, settings->timeout);
    return true;
}

static int32_t checkpoint_at(const lt_lease *lease, int32_t position) {
    const lt_node *node = lease->node;
    while (node->end > position)
        node = node->parent;
    return node->end == position ? node->checkpoint.slot : -1;
}

void lt_claim_offer(lt_pool *pool, lt_claim *claim, const lt_lease *lease, const int32_t *tokens,
                    int32_t mark) {
    int32_t published = lease->node->end;
    if ((claim->offered + LT_CHUNK > published && !mark) || !lt_claim_extend_chain(claim, tokens, published))
        return;
    claim->from = LT_MAX(claim->from, published);
    lt_keyed_tokens sequence = {tokens, claim->chain.items};
    for (int32_t end = claim->offered + LT_CHUNK; end <= published; claim->offered = end, end += LT_CHUNK)
        if (!save(pool, lt_parcel_at(sequence, end, false), lease, -1, end <= claim->stored))
            return;
    int32_t slot = mark ? checkpoint_at(lease, mark) : -1;
    if (!mark || (slot < 0 && lt_cache_has_states(pool->cache)))
        return;
    if ((mark % LT_CHUNK == 0 || save(pool, lt_parcel_at(sequence, mark, false), lease, -1, false)) &&
        slot >= 0)
        save(pool, lt_parcel_at(sequence, mark, true), lease, slot, false);
}
