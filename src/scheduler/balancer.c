/* Costs are in tokens to compute. A request's *home* is the engine where it costs least now, counting what
 * it would miss, the open requests, and its tokens for which those leave no room.
 *
 * Over time, engines should also get even shares of requests, prompt tokens and computed tokens. So each
 * engine has a *price*, which rises steeply with its shares. A request leaves home for a lower price if it
 * loses little, or if home is overloaded and the *allowance*, a small part of the recent hits, covers the
 * loss. */
#include "scheduler/balancer.h"

#include "scheduler/scheduler_state.h"

/* An open request costs this much, and a part of its work. */
static const double OPEN_REQUEST_COST = 256, OPEN_WORK_WEIGHT = 1.0 / 64;

/* Open requests that do not fit together evict each other's prefixes, turn after turn. */
static const double OVERFLOW_WEIGHT = 8;

/* A prefix that an engine has seen but cannot resume is still worth something: its record of use is there,
 * and with states a fork gets its checkpoint only there. */
static const double SEEN_WEIGHT = 0.5;

/* No prefix is left for less than this. */
static const double LEAST_GAIN = 2048;

/* A share is an engine's load over the mean, as if each had also been given EVEN_REQUESTS usual requests. A
 * request stands for EXPECTED_TURNS of its conversation. */
static const double EVEN_REQUESTS = 32, EXPECTED_TURNS = 16, PRICE_EXPONENT = 8, OVERLOADED_SHARE = 1.3;

/* A small loss is this part of the prefill at home. The allowance gains this part of each hit. */
static const double SMALL_LOSS = 0.25, ALLOWANCE_RATE = 1.0 / 64;

/* Loads and the allowance fade to 1/e in this many requests for each engine. */
static const double FADING_REQUESTS = 128;

/* Of a longer queue, the oldest are taken to be like the newest. */
enum { MOST_INSPECTED = 512 };

/* One engine, for one request. */
typedef struct candidate {
    int32_t hit;      /* on the device or in host memory, or about to be computed for an open request */
    int32_t shared;   /* with an open request */
    double affinity;  /* the hit, and the worth of what was seen beyond it */
    double open_cost; /* of its open requests */
    double overflow;  /* the request's tokens that do not fit beside them */
    double cost, price;
    bool has_evicted; /* a part of the prompt that it would otherwise hit */
    bool is_overloaded;
} candidate;

/* What a request costs now. */

static size_t first_inspected(const lt_queue *queue) {
    return queue->count - LT_MIN(queue->count, MOST_INSPECTED);
}

static void find_hit(const lt_scheduler *scheduler, lt_query query, lt_prefetch *keys, candidate *found) {
    if (!scheduler->cache.settings.enabled)
        return;
    int32_t shared = 0;
    for (int phase = LT_WAITING; phase <= LT_RUNNING; phase++) {
        const lt_queue *queue = &scheduler->queues[phase];
        for (size_t i = queue->count; i-- > first_inspected(queue);) {
            const lt_sequence *other = queue->items[i];
            int32_t end = LT_MIN(query.limit, other->prompt_count);
            if (shared < end && query.tokens[shared] == other->tokens.items[shared] &&
                lt_salt_compare(other->salt, query.salt) == 0)
                shared = LT_MAX(shared, lt_common_prefix(query.tokens, other->tokens.items, end));
        }
    }
    lt_match match = lt_cache_match(&scheduler->cache, query.salt, query.tokens, query.limit);
    query.from = match.resume;
    int32_t kept = scheduler->pool ? lt_prefetch_peek(scheduler->pool, keys, &query) : match.resume;
    found->shared = shared;
    found->hit = LT_MAX(kept, shared);
    found->has_evicted = match.seen > LT_MAX(match.rows, found->hit);
    found->affinity = found->hit + SEEN_WEIGHT * LT_MAX(match.seen - found->hit, 0);
}

/* The work of a request beside its prefill: attending to its context, and a usual reply. */
static double serving_work(const lt_sequence *sequence) {
    enum { DECODE_WORK = 16, USUAL_REPLY = 512 };
    return (double)sequence->prompt_count + DECODE_WORK * LT_MIN(sequence->max_tokens, USUAL_REPLY);
}

/* The memory that a prompt adds to that of the open requests, in tokens' rows. */
static double own_memory(const lt_cache *cache, int32_t prompt_count, int32_t shared_count) {
    int64_t pages = lt_pages_needed(&cache->geometry, prompt_count);
    return fmax((double)pages * cache->geometry.page_tokens - shared_count, 0);
}

static void weigh_open_requests(const lt_scheduler *scheduler, int32_t prompt_count, candidate *found) {
    const lt_cache *cache = &scheduler->cache;
    double room = (double)lt_cache_available(cache) * cache->geometry.page_tokens;
    for (int phase = LT_WAITING; phase <= LT_RUNNING; phase++) {
        const lt_queue *queue = &scheduler->queues[phase];
        double stands_for = fmax((double)queue->count / MOST_INSPECTED, 1);
        for (size_t i = first_inspected(queue); i < queue->count; i++) {
            const lt_sequence *other = queue->items[i];
            found->open_cost += stands_for * (OPEN_REQUEST_COST + OPEN_WORK_WEIGHT * serving_work(other));
            if (phase == LT_WAITING)
                room -= stands_for * own_memory(cache, other->prompt_count, other->shared_count);
        }
    }
    found->overflow = fmax(own_memory(cache, prompt_count, found->shared) - fmax(room, 0), 0);
}

/* Even shares. */

static lt_engine_load load_of(int32_t prompt_count, int32_t hit) {
    return (lt_engine_load){{1, prompt_count, prompt_count - hit}};
}

/* Fades the loads and the allowance. Returns the mean load, with `coming` counted in. */
static lt_engine_load fade(lt_balancer *balancer, lt_engine_load coming) {
    double fading = 1 - 1 / (FADING_REQUESTS * balancer->count);
    lt_engine_load mean = {0};
    balancer->allowance *= fading;
    for (int m = 0; m < LT_LOAD_MEASURES; m++) {
        double sum = coming.by[m];
        for (int i = 0; i < balancer->count; i++) {
            balancer->loads[i].by[m] *= fading;
            sum += balancer->loads[i].by[m];
        }
        mean.by[m] = sum / balancer->count;
    }
    return mean;
}

/* The price is what a turn adds to the sum of the shares' powers. The missed tokens are computed only once,
 * and a move would add to them, so they make no engine overloaded. */
static void weigh_shares(lt_engine_load load, lt_engine_load mean, int32_t prompt_count, candidate *found) {
    lt_engine_load added = load_of(prompt_count, found->hit);
    double even = EVEN_REQUESTS / mean.by[LT_LOAD_REQUESTS], rise = 0;
    for (int m = 0; m < LT_LOAD_MEASURES; m++) {
        bool recurs = m != LT_LOAD_COMPUTED;
        double turns = recurs ? EXPECTED_TURNS : 1, share = (load.by[m] / mean.by[m] + even) / (1 + even);
        double later = share + turns * added.by[m] / mean.by[m] / (1 + even);
        rise += (pow(later, PRICE_EXPONENT) - pow(share, PRICE_EXPONENT)) / PRICE_EXPONENT / turns;
        found->is_overloaded |= recurs && share > OVERLOADED_SHARE;
    }
    found->price = rise * mean.by[LT_LOAD_PROMPT] * (1 + even);
}

/* Choosing. */

/* Leaving an engine that is no busier gains only memory. So a lone conversation never moves. */
static bool may_move(const candidate *home, const candidate *to, int32_t prompt_count, double allowance) {
    if (to->overflow > home->overflow)
        return false;
    if (home->affinity - to->affinity <= SMALL_LOSS * (prompt_count - home->affinity))
        return true;
    return home->is_overloaded && home->hit - to->hit <= allowance &&
           (to->open_cost < home->open_cost || home->has_evicted);
}

static int choose(const candidate *all, int count, int32_t prompt_count, double allowance) {
    const candidate *home = all;
    for (const candidate *other = all; other < all + count; other++)
        home = other->cost < home->cost ? other : home;
    const candidate *chosen = home;
    for (const candidate *other = all; other < all + count; other++)
        if (may_move(home, other, prompt_count, allowance) &&
            other->cost + other->price < chosen->cost + chosen->price)
            chosen = other;
    return (int)(chosen - all);
}

int lt_balancer_route(lt_balancer *balancer, lt_sequence_spec *spec, int wanted) {
    if (balancer->count == 1)
        return 0;
    int32_t count = spec->prompt_count, best_hit = 0;
    lt_query query = {.salt = {spec->salt, spec->salt_length},
                      .tokens = spec->prompt,
                      .limit = spec->prompt_logprobs < 0 ? count - 1 : 0};
    lt_prefetch keys = {0};
    candidate all[LT_MAX_ENGINES] = {0};
    double best_affinity = 0;
    for (int i = 0; i < balancer->count; i++) {
        if (wanted < 0 || i == wanted)
            find_hit(balancer->schedulers[i], query, &keys, &all[i]);
        best_hit = LT_MAX(best_hit, all[i].hit);
        best_affinity = fmax(best_affinity, all[i].affinity);
    }
    lt_engine_load mean = fade(balancer, load_of(count, best_hit));
    balancer->allowance += ALLOWANCE_RATE * best_hit;
    for (int i = 0; wanted < 0 && i < balancer->count; i++) {
        candidate *own = &all[i];
        weigh_open_requests(balancer->schedulers[i], count, own);
        own->cost = count - own->affinity + (own->affinity < best_affinity ? LEAST_GAIN : 0) +
                    own->open_cost + OVERFLOW_WEIGHT * own->overflow;
        weigh_shares(balancer->loads[i], mean, count, own);
    }
    int engine = wanted < 0 ? choose(all, balancer->count, count, balancer->allowance) : wanted;
    lt_engine_load added = load_of(count, all[engine].hit);
    for (int m = 0; m < LT_LOAD_MEASURES; m++)
        balancer->loads[engine].by[m] += added.by[m];
    balancer->allowance -= best_hit - all[engine].hit;
    if (balancer->schedulers[engine]->pool)
        lt_prefetch_close(balancer->schedulers[engine]->pool, &keys);
    spec->shared_count = all[engine].shared;
    return engine;
}
