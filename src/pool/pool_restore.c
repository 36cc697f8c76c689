/* From the store into frames, and from frames into a lease. */
#include "pool/pool_state.h"
#include "pool/search.h"

#include <stdlib.h>

static latens_status probe_shelf(void *tier, const lt_parcel *parcels, int count, bool *found,
                                 latens_error *error) {
    (void)error;
    for (int i = 0; i < count; i++) {
        const lt_shelved *item = lt_shelf_find(tier, &parcels[i]);
        found[i] = item && item->filling == LT_FILLED;
    }
    return LATENS_OK;
}

/* Rows may also come from a parcel that ends one token too late. All must fit the frames at once. */
static int32_t search_limit(const lt_pool *pool, const lt_wish *wish) {
    const lt_frame_geometry *frames = &pool->shelf.geometry;
    int64_t fits = (int64_t)(wish->from / LT_CHUNK + frames->count - frames->frames_per_state) * LT_CHUNK;
    return (int32_t)LT_MIN(wish->limit + (wish->limit > wish->from && !frames->frames_per_state), fits);
}

static lt_keyed_tokens keyed(const lt_claim *claim, const lt_wish *wish) {
    return (lt_keyed_tokens){wish->tokens, claim->chain.items};
}

static int32_t search_shelf(lt_pool *pool, const lt_claim *claim, const lt_wish *wish) {
    int32_t reach;
    lt_search_resume_point(&(lt_search){keyed(claim, wish), wish->from, search_limit(pool, wish),
                                        lt_cache_has_states(pool->cache), probe_shelf, &pool->shelf},
                           &reach, NULL);
    return reach;
}

static bool has_keys(const lt_pool *pool, lt_claim *claim, const lt_wish *wish) {
    lt_salt salt = wish->salt;
    if (!claim->chain.count &&
        !LT_VEC_PUSH(&claim->chain, lt_key_after(&pool->settings.model, salt.bytes, salt.length)))
        return false;
    return lt_claim_extend_chain(claim, wish->tokens, wish->limit + 1);
}

static void start_clock(const lt_pool *pool, lt_claim *claim) {
    claim->deadline = lt_now() + pool->settings.timeout - claim->spent;
}

static bool ask(lt_pool *pool, lt_claim *claim, const lt_wish *wish) {
    lt_inquiry *inquiry = malloc(sizeof *inquiry);
    if (!inquiry)
        return false;
    int32_t limit = pool->settings.loads ? search_limit(pool, wish) : wish->from;
    start_clock(pool, claim);
    *inquiry = (lt_inquiry){.from = wish->from, .limit = limit, .deadline = claim->deadline, .asker = claim};
    inquiry->tokens = malloc(((size_t)limit + 1) * sizeof *inquiry->tokens);
    inquiry->chain = malloc(claim->chain.count * sizeof *inquiry->chain);
    bool asked = inquiry->tokens && inquiry->chain;
    if (asked) {
        memcpy(inquiry->tokens, wish->tokens, (size_t)limit * sizeof *wish->tokens);
        memcpy(inquiry->chain, claim->chain.items, claim->chain.count * sizeof(lt_key));
        asked = lt_couriers_inquire(pool->settings.couriers, inquiry);
    }
    if (asked)
        claim->inquiry = inquiry;
    else
        lt_inquiry_destroy(inquiry);
    return asked;
}

static bool pin(lt_pool *pool, lt_claim *claim, lt_parcel parcel, bool may_load) {
    lt_shelved *item = lt_shelf_find(&pool->shelf, &parcel);
    if (!LT_VEC_RESERVE(&claim->pinned, claim->pinned.count + 1))
        return false;
    if (item)
        lt_shelf_pin(&pool->shelf, item);
    else if (!may_load || !(item = lt_shelf_add(&pool->shelf, &parcel, LT_LOADING)))
        return false;
    else if (!lt_pool_order_errand(pool, item, true, claim->deadline - lt_now()))
        item->filling = LT_LOST;
    claim->pinned.items[claim->pinned.count++] = item;
    return true;
}

/* The parcels that it takes to go from `from` to `reach`: the rows in order, and then the state. */
static bool pin_all(lt_pool *pool, lt_claim *claim, lt_keyed_tokens sequence, int32_t from, int32_t reach,
                    bool may_load) {
    for (int32_t start = from / LT_CHUNK * LT_CHUNK; start < reach; start += LT_CHUNK)
        if (!pin(pool, claim, lt_parcel_at(sequence, LT_MIN(start + LT_CHUNK, reach), false), may_load))
            return false;
    return !lt_cache_has_states(pool->cache) ||
           pin(pool, claim, lt_parcel_at(sequence, reach, true), may_load);
}

void lt_claim_unpin(lt_pool *pool, lt_claim *claim) {
    while (claim->pinned.count)
        lt_shelf_unpin(&pool->shelf, claim->pinned.items[--claim->pinned.count]);
}

/* It takes all its frames at once, or two claims could each hold half of what both need. */
static bool has_room(const lt_pool *pool, const lt_claim *claim, lt_keyed_tokens sequence) {
    const lt_shelf *shelf = &pool->shelf;
    int64_t wanted = shelf->geometry.frames_per_state;
    for (int32_t start = claim->from / LT_CHUNK * LT_CHUNK; start < claim->store_reach; start += LT_CHUNK) {
        lt_parcel parcel = lt_parcel_at(sequence, LT_MIN(start + LT_CHUNK, claim->store_reach), false);
        const lt_shelved *item = lt_shelf_find(shelf, &parcel);
        wanted += !item || !item->pins;
    }
    return shelf->pinned_count + wanted <= shelf->geometry.count;
}

static bool is_waiting(const lt_claim *claim) {
    for (size_t i = claim->pinned.count; i-- > 0;) {
        lt_filling filling = claim->pinned.items[i]->filling;
        if (filling == LT_LOADING || filling == LT_SAVING)
            return true;
    }
    return claim->phase == LT_ASKING;
}

/* Whether the claim has time left, in which case the engine must look again when that runs out. */
static bool keeps_waiting(lt_pool *pool, const lt_claim *claim) {
    if (lt_now() >= claim->deadline)
        return false;
    pool->next_deadline = fmin(pool->next_deadline, claim->deadline);
    return true;
}

bool lt_claim_may_be_ready(lt_pool *pool, const lt_claim *claim) {
    return claim->phase == LT_SETTLED || !is_waiting(claim) || !keeps_waiting(pool, claim);
}

/* What has not arrived is saved again when it has been computed. */
static void settle(const lt_pool *pool, lt_claim *claim) {
    double timeout = pool->settings.timeout;
    for (size_t i = 0; i < claim->pinned.count; i++) {
        const lt_shelved *item = claim->pinned.items[i];
        if (item->filling != LT_FILLED)
            claim->stored = LT_MIN(claim->stored, lt_chunk_start(item->parcel.end));
        if (claim->phase == LT_FETCHING)
            claim->spent = fmax(claim->spent, timeout - (claim->deadline - item->loaded));
    }
    if (claim->phase == LT_FINDING_ROOM || is_waiting(claim))
        claim->spent = timeout - (claim->deadline - lt_now());
    if (claim->inquiry)
        claim->inquiry->asker = NULL;
    claim->inquiry = NULL;
    claim->phase = LT_SETTLED;
}

/* Asks, finds room and fetches, as far as that goes now. True once the claim is settled. */
static bool advance(lt_pool *pool, lt_claim *claim, const lt_wish *wish) {
    if (claim->phase == LT_UNASKED) {
        claim->from = wish->from;
        claim->host_reach = search_shelf(pool, claim, wish);
        claim->phase = pool->settings.couriers && ask(pool, claim, wish) ? LT_ASKING : LT_SETTLED;
    }
    if ((claim->phase == LT_ANSWERED || claim->phase == LT_FINDING_ROOM) &&
        claim->store_reach > LT_MAX(wish->from, search_shelf(pool, claim, wish))) {
        if (claim->phase == LT_ANSWERED)
            start_clock(pool, claim);
        claim->phase = LT_FINDING_ROOM;
        if (has_room(pool, claim, keyed(claim, wish)) && lt_now() < claim->deadline) {
            pin_all(pool, claim, keyed(claim, wish), claim->from, claim->store_reach, true);
            claim->phase = LT_FETCHING;
        } else if (keeps_waiting(pool, claim)) {
            lt_claim_unpin(pool, claim);
            return false;
        }
    }
    if (!lt_claim_may_be_ready(pool, claim))
        return false;
    settle(pool, claim);
    return true;
}

/* A request holds no pages while it waits, so others can evict the part of its prefix that it did not fetch.
 */
static bool should_ask_again(lt_pool *pool, const lt_claim *claim, const lt_wish *wish) {
    const lt_pool_settings *settings = &pool->settings;
    return settings->couriers && settings->loads && claim->spent < settings->timeout &&
           wish->from < claim->from && search_shelf(pool, claim, wish) < claim->from;
}

bool lt_claim_prepare(lt_pool *pool, lt_claim *claim, const lt_wish *wish) {
    if (!has_keys(pool, claim, wish))
        return true;
    if (claim->phase != LT_SETTLED && !advance(pool, claim, wish))
        return false;
    if (!should_ask_again(pool, claim, wish))
        return true;
    claim->phase = LT_UNASKED;
    return advance(pool, claim, wish);
}

int32_t lt_claim_reach(lt_pool *pool, lt_claim *claim, const lt_wish *wish) {
    int32_t reach = has_keys(pool, claim, wish) ? search_shelf(pool, claim, wish) : wish->from;
    size_t loaded = claim->pinned.count;
    bool pinned = reach > wish->from && pin_all(pool, claim, keyed(claim, wish), wish->from, reach, false);
    for (size_t i = 0; i < claim->pinned.count; i++) {
        if (i < loaded || !pinned)
            lt_shelf_unpin(&pool->shelf, claim->pinned.items[i]);
        else
            claim->pinned.items[i - loaded] = claim->pinned.items[i];
    }
    claim->pinned.count = pinned ? claim->pinned.count - loaded : 0;
    claim->from = wish->from;
    return pinned ? LT_MIN(reach, wish->limit) : wish->from;
}

bool lt_claim_restore(lt_pool *pool, lt_claim *claim, const lt_lease *lease, int32_t from, int32_t end) {
    claim->from = end;
    for (size_t i = 0; i < claim->pinned.count; i++) {
        const lt_shelved *item = claim->pinned.items[i];
        int32_t start = LT_MAX(lt_chunk_start(item->parcel.end), from);
        if (!(item->parcel.is_state
                  ? lt_pool_order_state(pool, item, lease->state.slot, true)
                  : lt_pool_order_rows(pool, item, lease, start, LT_MIN(item->parcel.end, end), true)))
            return false;
    }
    return true;
}
