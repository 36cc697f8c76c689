/* From the store into host blocks, and from host blocks into a lease. */
#include "pool/pool_state.h"
#include "pool/search.h"

#include <stdlib.h>

static latens_status probe_host_cache(void *tier, const lt_chunk *chunks, int count, bool *found,
                                      latens_error *error) {
    (void)error;
    for (int i = 0; i < count; i++) {
        const lt_host_entry *item = lt_host_cache_find(tier, &chunks[i]);
        found[i] = item && item->filling == LT_FILLED;
    }
    return LATENS_OK;
}

/* The positions worth searching. They are limited, since all that a hit restores must fit the host blocks at
 * once. */
static lt_search_range search_range(const lt_pool *pool, const lt_query *query) {
    const lt_host_block_geometry *host_blocks = &pool->host_cache.geometry;
    int32_t first = query->from / LT_CHUNK, fit = 0, most = query->limit / LT_CHUNK + 1 - first;
    while (fit < most) {
        int32_t middle = (fit + most + 1) / 2;
        if (lt_host_blocks_to_resume(host_blocks, &pool->cache->geometry, middle) <= host_blocks->count)
            fit = middle;
        else
            most = middle - 1;
    }
    int32_t end = (first + fit) * LT_CHUNK;
    return (lt_search_range){
        .from = query->from, .limit = LT_MIN(query->limit, end), .one_more = query->limit < end};
}

static lt_keyed_tokens keyed(const lt_prefetch *prefetch, const lt_query *query) {
    return (lt_keyed_tokens){query->tokens, prefetch->chain.items};
}

static lt_pool_hit search_host_cache(lt_pool *pool, const lt_prefetch *prefetch, const lt_query *query) {
    lt_search search = {.geometry = &pool->cache->geometry,
                        .sequence = keyed(prefetch, query),
                        .range = search_range(pool, query),
                        .probe = probe_host_cache,
                        .tier = &pool->host_cache};
    lt_pool_hit hit;
    lt_search_resume_point(&search, &hit, NULL);
    return hit;
}

static bool has_keys(const lt_pool *pool, lt_prefetch *prefetch, const lt_query *query) {
    lt_salt salt = prefetch->hashed.salt = query->salt;
    if (!prefetch->chain.count &&
        !LT_VEC_PUSH(&prefetch->chain, lt_key_after(&pool->settings.model, salt.bytes, salt.length)))
        return false;
    return lt_prefetch_extend_chain(prefetch, query->tokens, query->limit + 1);
}

int32_t lt_prefetch_peek(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query) {
    bool may_hit = pool->settings.retains && has_keys(pool, prefetch, query);
    return may_hit ? LT_MAX(search_host_cache(pool, prefetch, query).position, query->from) : query->from;
}

static void start_clock(const lt_pool *pool, lt_prefetch *prefetch) {
    prefetch->since = lt_now();
    prefetch->deadline = prefetch->since + pool->settings.timeout - prefetch->spent;
}

static bool ask(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query) {
    lt_store_lookup *store_lookup = malloc(sizeof *store_lookup);
    if (!store_lookup)
        return false;
    lt_search_range range = search_range(pool, query);
    if (!pool->settings.loads)
        range.limit = range.from;
    size_t tokens = (size_t)LT_MAX(range.limit, range.from) + 1;
    start_clock(pool, prefetch);
    *store_lookup = (lt_store_lookup){.range = range, .deadline = prefetch->deadline, .asker = prefetch};
    store_lookup->tokens = malloc(tokens * sizeof *store_lookup->tokens);
    store_lookup->chain = malloc(prefetch->chain.count * sizeof *store_lookup->chain);
    bool asked = store_lookup->tokens && store_lookup->chain;
    if (asked) {
        memcpy(store_lookup->tokens, query->tokens, tokens * sizeof *query->tokens);
        memcpy(store_lookup->chain, prefetch->chain.items, prefetch->chain.count * sizeof(lt_key));
        asked = lt_io_workers_look_up(pool->settings.io_workers, pool->settings.engine, store_lookup);
    }
    if (asked)
        prefetch->store_lookup = store_lookup;
    else
        lt_store_lookup_destroy(store_lookup);
    return asked;
}

static bool pin(lt_pool *pool, lt_prefetch *prefetch, lt_chunk chunk, bool may_load) {
    lt_host_entry *item = lt_host_cache_find(&pool->host_cache, &chunk);
    if (!LT_VEC_RESERVE(&prefetch->pinned, prefetch->pinned.count + 1))
        return false;
    if (item)
        lt_host_cache_pin(&pool->host_cache, item);
    else if (!may_load || !(item = lt_host_cache_add(&pool->host_cache, &chunk, LT_LOADING)))
        return false;
    else if (!lt_pool_queue_transfer(pool, item, true, prefetch->deadline - lt_now()))
        item->filling = LT_LOST;
    prefetch->pinned.items[prefetch->pinned.count++] = item;
    return true;
}

/* Steps through the chunks that it takes to go from `from` to a hit, group by group. Start with a zeroed
 * chunk; false after the last. */
static bool next_chunk(const lt_pool *pool, lt_keyed_tokens sequence, int32_t from, const lt_pool_hit *hit,
                       lt_chunk *chunk) {
    const lt_geometry *geometry = &pool->cache->geometry;
    int32_t start = chunk->end;
    for (int group = chunk->group; group < geometry->owner_count; group++, start = 0) {
        start = LT_MAX(start, lt_first_chunk(&geometry->groups[group], from, hit->position));
        if (start < hit->position && pool->host_cache.geometry.per_chunk[group]) {
            *chunk = lt_chunk_at(sequence, LT_MIN(start + LT_CHUNK, hit->ends[group]), group);
            return true;
        }
    }
    return false;
}

static bool pin_all(lt_pool *pool, lt_prefetch *prefetch, lt_keyed_tokens sequence, int32_t from,
                    const lt_pool_hit *hit, bool may_load) {
    for (lt_chunk chunk = {0}; next_chunk(pool, sequence, from, hit, &chunk);)
        if (!pin(pool, prefetch, chunk, may_load))
            return false;
    return true;
}

void lt_prefetch_unpin(lt_pool *pool, lt_prefetch *prefetch) {
    while (prefetch->pinned.count)
        lt_host_cache_unpin(&pool->host_cache, prefetch->pinned.items[--prefetch->pinned.count]);
}

/* Whether the store's hit fits in host memory now. A prefetch pins all its host blocks at once, or two
 * prefetches could each hold half of what both need. */
static bool has_room(const lt_pool *pool, const lt_prefetch *prefetch, lt_keyed_tokens sequence) {
    const lt_host_cache *host_cache = &pool->host_cache;
    int64_t wanted = 0;
    for (lt_chunk chunk = {0}; next_chunk(pool, sequence, prefetch->from, &prefetch->store_hit, &chunk);) {
        const lt_host_entry *item = lt_host_cache_find(host_cache, &chunk);
        wanted += item && item->pins ? 0 : lt_host_blocks_of(&host_cache->geometry, &chunk);
    }
    return host_cache->pinned_count + wanted <= host_cache->geometry.count;
}

static bool is_waiting(const lt_prefetch *prefetch) {
    for (size_t i = prefetch->pinned.count; i-- > 0;) {
        lt_filling filling = prefetch->pinned.items[i]->filling;
        if (filling == LT_LOADING || filling == LT_SAVING)
            return true;
    }
    return prefetch->phase == LT_ASKING;
}

/* Whether the prefetch has time left. If so, its deadline is noted, so that the engine wakes by then. */
static bool keeps_waiting(lt_pool *pool, const lt_prefetch *prefetch) {
    if (lt_now() >= prefetch->deadline || (pool->settings.io_workers && !lt_pool_has_store(pool)))
        return false;
    pool->next_deadline = fmin(pool->next_deadline, prefetch->deadline);
    return true;
}

bool lt_prefetch_may_be_ready(lt_pool *pool, const lt_prefetch *prefetch) {
    return prefetch->phase == LT_SETTLED || !is_waiting(prefetch) || !keeps_waiting(pool, prefetch);
}

/* A store that has merely fallen behind still answers others. One that has been silent for half of the
 * timeout while this prefetch waited has stalled. */
static void check_for_stall(const lt_pool *pool, const lt_prefetch *prefetch) {
    const lt_chunk *loading = NULL;
    for (size_t i = 0; i < prefetch->pinned.count && !loading; i++)
        loading = prefetch->pinned.items[i]->filling == LT_LOADING ? &prefetch->pinned.items[i]->chunk : NULL;
    double silence = lt_now() - fmax(prefetch->since, loading ? pool->last_load : pool->last_answer);
    if ((loading || prefetch->phase == LT_ASKING) && pool->settings.timeout > 0 &&
        silence >= pool->settings.timeout / 2)
        lt_io_workers_report_stall(pool->settings.io_workers, loading);
}

/* Ends the prefetch's waiting. Chunks that have not arrived count as missing from the store, so they are
 * saved again once computed. */
static void settle(const lt_pool *pool, lt_prefetch *prefetch) {
    double timeout = pool->settings.timeout;
    for (size_t i = 0; i < prefetch->pinned.count; i++) {
        const lt_host_entry *item = prefetch->pinned.items[i];
        if (item->filling != LT_FILLED)
            prefetch->stored = LT_MIN(prefetch->stored, lt_chunk_start(item->chunk.end));
        if (prefetch->phase == LT_FETCHING)
            prefetch->spent = fmax(prefetch->spent, timeout - (prefetch->deadline - item->loaded));
    }
    if (prefetch->phase == LT_FINDING_ROOM || is_waiting(prefetch))
        prefetch->spent = timeout - (prefetch->deadline - lt_now());
    if (prefetch->store_lookup)
        prefetch->store_lookup->asker = NULL;
    prefetch->store_lookup = NULL;
    prefetch->phase = LT_SETTLED;
}

/* Asks, finds room and fetches, as far as that goes now. True once the prefetch is settled. */
static bool advance(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query) {
    if (prefetch->phase == LT_UNASKED) {
        prefetch->from = query->from;
        prefetch->host_reach = search_host_cache(pool, prefetch, query).position;
        prefetch->phase = lt_pool_has_store(pool) && ask(pool, prefetch, query) ? LT_ASKING : LT_SETTLED;
    }
    if (prefetch->phase == LT_ANSWERED && pool->announcer && pool->settings.loads) {
        int32_t found =
            prefetch->store_hit.position > prefetch->from ? prefetch->store_hit.position : prefetch->stored;
        lt_withdraw_from_store(
            pool->announcer, lt_prefetch_prefix(prefetch, query->tokens, query->limit / LT_CHUNK * LT_CHUNK),
            found);
    }
    if ((prefetch->phase == LT_ANSWERED || prefetch->phase == LT_FINDING_ROOM) &&
        prefetch->store_hit.position >
            LT_MAX(prefetch->from, search_host_cache(pool, prefetch, query).position)) {
        if (prefetch->phase == LT_ANSWERED)
            start_clock(pool, prefetch);
        prefetch->phase = LT_FINDING_ROOM;
        if (lt_pool_has_store(pool) && has_room(pool, prefetch, keyed(prefetch, query)) &&
            lt_now() < prefetch->deadline) {
            pin_all(pool, prefetch, keyed(prefetch, query), prefetch->from, &prefetch->store_hit, true);
            prefetch->phase = LT_FETCHING;
        } else if (keeps_waiting(pool, prefetch)) {
            lt_prefetch_unpin(pool, prefetch);
            return false;
        }
    }
    if (!lt_prefetch_may_be_ready(pool, prefetch))
        return false;
    check_for_stall(pool, prefetch);
    settle(pool, prefetch);
    return true;
}

/* Whether the device has lost tokens that the prefetch did not fetch. A waiting request holds no pages, so
 * other requests can evict its prefix. */
static bool should_ask_again(lt_pool *pool, const lt_prefetch *prefetch, const lt_query *query) {
    const lt_pool_settings *settings = &pool->settings;
    return lt_pool_has_store(pool) && settings->loads && prefetch->spent < settings->timeout &&
           query->from < prefetch->from && search_host_cache(pool, prefetch, query).position < prefetch->from;
}

bool lt_prefetch_prepare(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query) {
    if (!has_keys(pool, prefetch, query))
        return true;
    if (prefetch->phase != LT_SETTLED && !advance(pool, prefetch, query))
        return false;
    if (!should_ask_again(pool, prefetch, query))
        return true;
    prefetch->phase = LT_UNASKED;
    return advance(pool, prefetch, query);
}

int32_t lt_prefetch_reach(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query) {
    lt_pool_hit hit =
        has_keys(pool, prefetch, query) ? search_host_cache(pool, prefetch, query) : (lt_pool_hit){0};
    size_t loaded = prefetch->pinned.count;
    bool pinned = hit.position > query->from &&
                  pin_all(pool, prefetch, keyed(prefetch, query), query->from, &hit, false);
    for (size_t i = 0; i < prefetch->pinned.count; i++) {
        if (i < loaded || !pinned)
            lt_host_cache_unpin(&pool->host_cache, prefetch->pinned.items[i]);
        else
            prefetch->pinned.items[i - loaded] = prefetch->pinned.items[i];
    }
    prefetch->pinned.count = pinned ? prefetch->pinned.count - loaded : 0;
    prefetch->from = query->from;
    return pinned ? hit.position : query->from;
}

bool lt_prefetch_restore(lt_pool *pool, lt_prefetch *prefetch, lt_lease *lease, int32_t end) {
    prefetch->from = end;
    for (size_t i = 0; i < prefetch->pinned.count; i++) {
        const lt_host_entry *item = prefetch->pinned.items[i];
        lt_block_table blocks = lt_lease_current_blocks(pool->cache, lease, item->chunk.group);
        int32_t start = LT_MAX(lt_chunk_start(item->chunk.end), lease->hit);
        if (!lt_pool_queue_copies(pool, item, &blocks, start, LT_MIN(item->chunk.end, end), true))
            return false;
    }
    return true;
}
