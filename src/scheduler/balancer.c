/* An engine's cost for a request, in tokens to compute, is
 *
 *     the tokens that it would miss + OPEN_REQUEST_COST for each open request + LOAD_WEIGHT * its work
 *
 * where the work is that of its open requests and of those it was given lately. The request goes to the
 * engine with the longest prefix, unless another is clearly cheaper. So a conversation stays with its cache
 * until that engine has been ahead by many times what moving costs, and a common system prompt soon spreads.
 */
#include "scheduler/balancer.h"

#include "scheduler/scheduler_state.h"

static const double OPEN_REQUEST_COST = 256, LOAD_WEIGHT = 1.0 / 64, LEAST_GAIN = 2048;

/* Recent work fades to 1/e in this many requests for each engine. */
static const double FADING_REQUESTS = 128;

/* Of a longer queue, the oldest are taken to be like the newest. */
enum { MOST_INSPECTED = 512 };

/* The work of a request beside its prefill: attending to its context, and a usual reply. */
static double serving_work(int32_t prompt_count, int32_t max_tokens) {
    enum { DECODE_WORK = 16, USUAL_REPLY = 512 };
    return (double)prompt_count + DECODE_WORK * LT_MIN(max_tokens, USUAL_REPLY);
}

static size_t first_inspected(const lt_queue *queue) {
    return queue->count - LT_MIN(queue->count, MOST_INSPECTED);
}

static double open_cost(const lt_scheduler *scheduler) {
    double cost = 0;
    for (int phase = LT_WAITING; phase <= LT_RUNNING; phase++) {
        const lt_queue *queue = &scheduler->queues[phase];
        double some = 0;
        for (size_t i = first_inspected(queue); i < queue->count; i++)
            some += OPEN_REQUEST_COST +
                    LOAD_WEIGHT * serving_work(queue->items[i]->prompt_count, queue->items[i]->max_tokens);
        cost += some * fmax((double)queue->count / MOST_INSPECTED, 1);
    }
    return cost;
}

typedef struct candidate {
    int engine;
    int32_t hit, seen; /* `seen` is as in lt_match, and at least `hit` */
    double open_cost, cost;
} candidate;

/* What the scheduler has of the prompt on the device or in host memory, or is about to compute for another.
 */
static void find_hit(const lt_scheduler *scheduler, lt_query query, lt_prefetch *keys, candidate *found) {
    if (!scheduler->cache.settings.enabled)
        return;
    lt_match match = lt_cache_match(&scheduler->cache, query.salt, query.tokens, query.limit);
    query.from = match.resume;
    int32_t hit = scheduler->pool ? lt_prefetch_peek(scheduler->pool, keys, &query) : query.from;
    for (int phase = LT_WAITING; phase <= LT_RUNNING; phase++) {
        const lt_queue *queue = &scheduler->queues[phase];
        for (size_t i = first_inspected(queue); i < queue->count; i++) {
            const lt_sequence *other = queue->items[i];
            int32_t end = LT_MIN(query.limit, other->prompt_count);
            if (hit < end && query.tokens[hit] == other->tokens.items[hit] &&
                lt_salt_compare(other->salt, query.salt) == 0)
                hit = LT_MAX(hit, lt_common_prefix(query.tokens, other->tokens.items, end));
        }
    }
    found->hit = hit;
    found->seen = LT_MAX(hit, match.seen);
}

/* With states, a fork gets its checkpoint only where its rows have been seen before. */
static bool is_longer(const candidate *a, const candidate *b) {
    if (a->hit != b->hit)
        return a->hit > b->hit;
    return a->seen != b->seen ? a->seen > b->seen : a->cost < b->cost;
}

int lt_balancer_route(lt_balancer *balancer, const lt_sequence_spec *spec, int wanted) {
    if (balancer->count == 1)
        return 0;
    lt_query query = {.salt = {spec->salt, spec->salt_length},
                      .tokens = spec->prompt,
                      .limit = spec->prompt_logprobs < 0 ? spec->prompt_count - 1 : 0};
    lt_prefetch keys = {0};
    candidate cheapest = {.cost = INFINITY}, longest = {.hit = -1};
    for (int i = 0; i < balancer->count; i++) {
        balancer->recent_work[i] *= 1 - 1 / (FADING_REQUESTS * balancer->count);
        if (wanted >= 0 && i != wanted)
            continue;
        candidate own = {.engine = i, .open_cost = open_cost(balancer->schedulers[i])};
        find_hit(balancer->schedulers[i], query, &keys, &own);
        own.cost = own.open_cost + LOAD_WEIGHT * balancer->recent_work[i] - own.hit;
        if (own.cost < cheapest.cost)
            cheapest = own;
        if (is_longer(&own, &longest))
            longest = own;
    }
    /* Leaving an engine that is no busier only spreads the memory, so it may at most double the prefill. */
    bool may_move = longest.open_cost > cheapest.open_cost ||
                    longest.hit - cheapest.hit <= spec->prompt_count - longest.hit;
    candidate chosen = may_move && longest.cost - cheapest.cost > LEAST_GAIN ? cheapest : longest;
    if (balancer->schedulers[chosen.engine]->pool)
        lt_prefetch_close(balancer->schedulers[chosen.engine]->pool, &keys);
    balancer->recent_work[chosen.engine] +=
        spec->prompt_count - chosen.hit + serving_work(spec->prompt_count, spec->max_tokens);
    return chosen.engine;
}
