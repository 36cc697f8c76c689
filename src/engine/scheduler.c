/* The scheduling policy. Each step is made in three passes.
 *
 * 1. Memory. Running requests, oldest first, reserve what their next token needs. One that cannot preempts
 *    the youngest; if it is the youngest itself, it sits the step out. So the oldest always finishes.
 * 2. Admission. Waiting requests, oldest first, take a seat and the pages for all of their prompt. One
 *    whose prefix is about to be computed by another waits for that. A long prompt also waits while much
 *    is still to be prefilled, or it would evict prefixes long before it writes to their pages. Short
 *    prompts may pass those that wait.
 * 3. Tokens. Every decode gets one. Half of the rest goes to the oldest prefill, so that none starves.
 *    What remains goes to those with the least to do, so that a short turn never waits for a long one.
 *    Guesses come before prefills, but leave them half. Windowed layers get their memory only now, and a
 *    chunk is as short as that makes it.
 *
 * In a pipeline the first stage cannot see what the last has drawn, so a decode waits for its step to
 * complete. A step then takes only its share of the decodes, which keeps every stage busy. */
#include "engine/scheduler_state.h"

#include <stdlib.h>

/* Waiting for another request costs two steps, which a shorter common prefix does not repay. */
enum { MIN_SHARED_TOKENS = 32 };

/* Long prompts are admitted until one part in this many of the cache awaits prefill. */
enum { BACKLOG_PARTS = 8 };

/* The tokens that the request could compute now: 1 if a step in flight is drawing the next. */
static int32_t tokens_ready(const lt_request *request) {
    if (request->scheduled == request->final_length)
        return 0;
    return LT_MAX((int32_t)request->tokens.count - request->scheduled, 1);
}

/* Pass 1: memory. */

/* Sets each running request's `chunk` to what it is ready and has memory for. False if memory ran short. */
static bool reserve_for_running(lt_scheduler *scheduler) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    bool plenty = true;
    for (size_t i = 0; i < running->count; i++) {
        lt_request *request = running->items[i];
        request->awaited = 0;
        bool drawing = request->scheduled >= (int32_t)request->tokens.count;
        request->chunk = drawing && scheduler->limits.stages > 1 ? 0 : tokens_ready(request);
        while (request->chunk &&
               !lt_lease_reserve(&scheduler->cache, &request->lease, request->scheduled + 1)) {
            plenty = false;
            lt_request *youngest = running->items[running->count - 1];
            if (youngest == request) {
                request->chunk = 0;
            } else {
                lt_request_stop(scheduler, youngest, LT_WAITING);
                scheduler->stats.preemptions++;
            }
        }
    }
    return plenty;
}

/* Pass 2: admission. */

/* What the resume point will be for the first `common` tokens of a running request once it has published
 * them. A state that is not yet scheduled can be had anywhere, by asking. */
static int32_t coming_resume_point(const lt_scheduler *scheduler, const lt_request *leader, int32_t common) {
    if (!lt_cache_has_states(&scheduler->cache) || common > leader->scheduled)
        return common;
    int32_t point = 0;
    for (size_t i = 0; i < leader->lease.marks.count; i++) {
        lt_state state = leader->lease.marks.items[i].state;
        if (state.slot >= 0 && state.position <= common)
            point = state.position;
    }
    return point;
}

/* Finds the running request that would let this one resume furthest beyond its match. Raises *fork to the
 * longest prefix in common with any of them, if a checkpoint might be wanted there. */
static lt_leader find_leader(const lt_scheduler *scheduler, const lt_request *request, const lt_match *match,
                             int32_t *fork) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    const int32_t *tokens = request->tokens.items;
    lt_leader best = {0};
    for (size_t i = 0; i < running->count; i++) {
        const lt_request *other = running->items[i];
        if (!other->lease.node || lt_salt_compare(other->salt, request->salt) != 0)
            continue;
        /* What neither has in the tree is compared first: it tells most requests apart at once. */
        int32_t from = LT_MAX(match->resume, other->lease.node->end);
        int32_t end = LT_MIN(lt_request_hit_limit(request), (int32_t)other->tokens.count);
        if (from >= end || tokens[from] != other->tokens.items[from])
            continue;
        int32_t common = from + lt_common_prefix(tokens + from, other->tokens.items + from, end - from);
        int32_t point = coming_resume_point(scheduler, other, common);
        bool leads = point > best.position && point >= match->resume + MIN_SHARED_TOKENS;
        if ((!leads && common <= *fork) || lt_common_prefix(tokens, other->tokens.items, from) < from)
            continue;
        *fork = LT_MAX(*fork, common);
        if (leads)
            best = (lt_leader){.seat = other->seat, .arrival = other->arrival, .position = point};
    }
    return best;
}

/* Whether the request's leader has yet to publish what they share. If so, it is asked to hurry there and to
 * leave a checkpoint. */
static latens_status follow_leader(lt_scheduler *scheduler, lt_request *request, bool *following,
                                   latens_error *error) {
    int32_t position = request->leader.position;
    lt_request *leader = scheduler->occupants[request->leader.seat];
    *following = position && leader && leader->arrival == request->leader.arrival && leader->lease.node &&
                 leader->lease.node->end < position;
    if (!*following || position <= leader->scheduled)
        return LATENS_OK;
    leader->awaited = leader->awaited ? LT_MIN(leader->awaited, position) : position;
    return lt_lease_mark(&scheduler->cache, &leader->lease, position, LT_CHECKPOINT_FORK, error);
}

/* The checkpoints of a prompt. Those at intervals are added as chunks are written, and the one at the end of
 * the reply when the lease closes. */
static latens_status mark_checkpoints(const lt_cache *cache, lt_request *request, const lt_match *match,
                                      int32_t fork, latens_error *error) {
    lt_lease *lease = &request->lease;
    /* A resend has to compute its last token. */
    LT_TRY(lt_lease_mark(cache, lease, request->prompt_count - 1, LT_CHECKPOINT_TURN, error));
    /* The next turn's template may rewrite everything after this. */
    LT_TRY(lt_lease_mark(cache, lease, request->stable_count, LT_CHECKPOINT_TURN, error));
    /* Where it parts from the tree, and from requests that are not in the tree yet. */
    const int32_t forks[] = {match->seen, fork};
    for (size_t i = 0; i < LT_COUNT(forks); i++) {
        if (forks[i] < lt_request_hit_limit(request))
            LT_TRY(lt_lease_mark(cache, lease, forks[i], LT_CHECKPOINT_FORK, error));
    }
    return LATENS_OK;
}

static void count_lookup(lt_scheduler *scheduler, lt_request *request, const lt_match *match) {
    latens_stats *stats = &scheduler->stats;
    request->was_admitted = true;
    request->cached_tokens = request->scheduled;
    stats->prompt_tokens += (uint64_t)request->prompt_count;
    if (!scheduler->cache.enabled || request->prompt_logprobs >= 0)
        return;
    stats->prefix_queries += (uint64_t)request->prompt_count;
    int32_t local = LT_MIN(match->resume, request->cached_tokens);
    lt_request_count_pool_hit(scheduler, request, local);
    stats->prefix_hits += (uint64_t)local;
    stats->missed_no_state += (uint64_t)(match->rows - local);
    stats->missed_evicted += (uint64_t)(match->seen - match->rows);
    stats->missed_unseen += (uint64_t)(request->prompt_count - match->seen);
}

/* A page of each group is kept back for each running request, or one would soon be preempted. */
static int32_t pages_kept_back(const lt_scheduler *scheduler) {
    return (int32_t)scheduler->queues[LT_RUNNING].count * (1 + scheduler->cache.memory.panes.size);
}

/* By the request's last lookup. A prompt is short if one step can compute what it misses. */
static bool may_enter(const lt_scheduler *scheduler, const lt_request *request, bool only_short) {
    int32_t spare = lt_cache_available(&scheduler->cache) - pages_kept_back(scheduler);
    return request->pages_wanted <= spare &&
           (!only_short || request->tokens_missing <= scheduler->limits.tokens);
}

/* A request follows another that computes its prefix, or the pool that fetches it. */
typedef enum admission { ADMITTED, FOLLOWING, BLOCKED } admission;

static latens_status try_to_admit(lt_scheduler *scheduler, lt_request *request, bool only_short,
                                  admission *outcome, latens_error *error) {
    lt_cache *cache = &scheduler->cache;
    bool following, opened;
    LT_TRY(follow_leader(scheduler, request, &following, error));
    following |= !lt_request_may_meet_pool(scheduler, request);
    *outcome = following ? FOLLOWING : BLOCKED;
    if (following || !may_enter(scheduler, request, only_short))
        return LATENS_OK;

    lt_match match =
        lt_cache_match(cache, request->salt, request->tokens.items, lt_request_hit_limit(request));
    int32_t fork = match.seen, length = (int32_t)request->tokens.count;
    request->leader = find_leader(scheduler, request, &match, &fork);
    if (request->leader.position) {
        *outcome = FOLLOWING;
        return follow_leader(scheduler, request, &following, error);
    }

    int32_t reach;
    if (!lt_request_meet_pool(scheduler, request, match.resume, &reach)) {
        *outcome = FOLLOWING;
        return LATENS_OK;
    }
    request->pages_wanted = lt_lease_cost(cache, &match, length);
    request->tokens_missing = length - reach;
    if (!may_enter(scheduler, request, only_short))
        return LATENS_OK;
    LT_TRY(lt_lease_open(cache, &request->lease, &match, length, request->final_length, &opened, error));
    if (opened && reach > match.resume)
        LT_TRY(lt_lease_skip_to(cache, &request->lease, reach, &opened, error));
    if (!opened)
        return LATENS_OK;
    *outcome = ADMITTED;
    request->resumed = match.resume;
    lt_request_start(scheduler, request, reach);
    if (!request->was_admitted)
        count_lookup(scheduler, request, &match);
    request->chunk = tokens_ready(request);
    return mark_checkpoints(cache, request, &match, fork, error);
}

/* At most one request runs for each of a step's tokens, so that every decode fits. */
static latens_status admit_waiting(lt_scheduler *scheduler, latens_error *error) {
    const lt_queue *waiting = &scheduler->queues[LT_WAITING], *running = &scheduler->queues[LT_RUNNING];
    size_t max_running = (size_t)LT_MIN(scheduler->limits.seats, scheduler->limits.tokens);
    int64_t max_backlog = lt_tree_capacity(&scheduler->cache.tree) / BACKLOG_PARTS, backlog = 0;
    for (size_t i = 0; i < running->count && waiting->count; i++)
        backlog += LT_MAX(running->items[i]->chunk - 1, 0);
    bool passing = false;
    for (size_t i = 0; i < waiting->count && running->count < max_running;) {
        lt_request *request = waiting->items[i];
        admission outcome;
        LT_TRY(try_to_admit(scheduler, request, passing || backlog > max_backlog, &outcome, error));
        /* A request may be passed only while it has to wait for its elders anyway, which bounds its wait. */
        if (outcome == BLOCKED && (!running->count || running->items[0]->arrival > request->arrival))
            break;
        passing |= outcome == BLOCKED;
        if (outcome == ADMITTED)
            backlog += request->chunk - 1;
        else
            i++;
    }
    return LATENS_OK;
}

/* Pass 3: tokens. */

/* A request that others wait for counts only what they wait for. */
static int32_t work_left(const lt_request *request) {
    return request->awaited ? request->awaited - request->scheduled : tokens_ready(request);
}

static int compare(int32_t a_key, int32_t b_key, const lt_request *a, const lt_request *b) {
    return a_key != b_key ? (a_key > b_key) - (a_key < b_key)
                          : (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

static int by_work_left(const void *left, const void *right) {
    const lt_request *a = *(lt_request *const *)left, *b = *(lt_request *const *)right;
    return compare(work_left(a), work_left(b), a, b);
}

static int by_size(const void *left, const void *right) {
    const lt_request *a = *(lt_request *const *)left, *b = *(lt_request *const *)right;
    return compare(a->chunk + a->guesses, b->chunk + b->guesses, a, b);
}

/* Adds up to `tokens` to the request's chunk, and says how many. */
static int32_t grant(lt_scheduler *scheduler, lt_request *request, int32_t tokens) {
    int32_t start = request->scheduled + request->chunk;
    int32_t end = start + LT_MIN(tokens, tokens_ready(request) - request->chunk);
    int32_t granted =
        lt_lease_reserve_panes(&scheduler->cache, &request->lease, end, pages_kept_back(scheduler)) - start;
    request->chunk += granted;
    return granted;
}

static void divide_among_prefills(lt_scheduler *scheduler, int32_t budget) {
    lt_queue *prefills = &scheduler->prefills;
    budget -= grant(scheduler, prefills->items[0], (budget + 1) / 2);
    qsort(prefills->items, prefills->count, sizeof *prefills->items, by_work_left);
    for (size_t i = 0; i < prefills->count; i++)
        budget -= grant(scheduler, prefills->items[i], budget);
}

static latens_status fill_step(lt_scheduler *scheduler, lt_step *step, latens_error *error) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    lt_queue *prefills = &scheduler->prefills, *guessers = &scheduler->guessers;
    int64_t share = lt_ceil_div((int64_t)running->count, LT_MAX(scheduler->limits.stages, 1));
    int32_t budget = scheduler->limits.tokens;
    prefills->count = guessers->count = 0;
    for (size_t i = 0; i < running->count; i++) {
        lt_request *request = running->items[i];
        if (request->chunk > 1) {
            request->chunk = 0;
            prefills->items[prefills->count++] = request;
        } else if (request->chunk && share-- > 0) {
            budget--;
            if (scheduler->limits.drafts)
                guessers->items[guessers->count++] = request;
            else
                LT_TRY(lt_request_emit(scheduler, request, step, error));
        }
    }
    int32_t for_prefills = prefills->count ? (budget + 1) / 2 : 0;
    for (size_t i = 0; i < guessers->count; i++)
        budget -= lt_request_take_guesses(scheduler, guessers->items[i], budget - for_prefills);
    if (prefills->count)
        divide_among_prefills(scheduler, budget);

    lt_queue *rest = guessers;
    for (size_t i = 0; i < prefills->count; i++)
        if (prefills->items[i]->chunk)
            rest->items[rest->count++] = prefills->items[i];
    qsort(rest->items, rest->count, sizeof *rest->items, by_size);
    for (size_t i = 0; i < rest->count; i++)
        LT_TRY(lt_request_emit(scheduler, rest->items[i], step, error));
    return LATENS_OK;
}

static latens_status make_step(lt_scheduler *scheduler, lt_step *step, latens_error *error) {
    if (scheduler->pool)
        lt_pool_listen(scheduler->pool);
    if (reserve_for_running(scheduler))
        LT_TRY(admit_waiting(scheduler, error));
    LT_TRY(fill_step(scheduler, step, error));
    if (scheduler->pool)
        lt_pool_give_orders(scheduler->pool, &step->pool);
    return LATENS_OK;
}

latens_status lt_scheduler_schedule(lt_scheduler *scheduler, lt_step *step, latens_error *error) {
    lt_step_clear(step);
    uint64_t in_flight = scheduler->stats.steps - scheduler->steps_completed;
    if (in_flight == (uint64_t)lt_steps_in_flight(&scheduler->limits))
        return LATENS_OK;
    LT_TRY(make_step(scheduler, step, error));
    bool has_work = scheduler->queues[LT_RUNNING].count || scheduler->queues[LT_WAITING].count;
    if (has_work && lt_step_is_empty(step) && !in_flight && isinf(lt_scheduler_next_deadline(scheduler))) {
        /* One request needs the whole cache, even the page that the tree keeps at the end of its prefix. */
        lt_scheduler_reset_prefix_cache(scheduler);
        LT_TRY(make_step(scheduler, step, error));
    }
    scheduler->stats.steps += !lt_step_is_empty(step);
    return LATENS_OK;
}
