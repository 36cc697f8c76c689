/* The life of the scheduler and of its requests. */
#include "engine/scheduler_state.h"

#include <stdlib.h>

/* At this interval Kimi-Linear's checkpoints take less memory than the rows between them. */
enum { DEFAULT_RETENTION_INTERVAL = 8192 };

/* One window and a pane would do. The second lets a prompt be read in chunks of a useful size. */
int64_t lt_scheduler_pages_needed(const lt_geometry *geometry, int64_t length) {
    lt_window window = geometry->window;
    int64_t held = LT_MIN(length, 2 * (int64_t)window.tokens + window.pane_tokens);
    int64_t panes = window.tokens ? lt_ceil_div(held, window.pane_tokens) : 0;
    return lt_ceil_div(length, geometry->page_tokens) + 2 * (int64_t)geometry->pages_per_state +
           panes * geometry->pages_per_pane;
}

static latens_status check_limits(const lt_geometry *geometry, const lt_step_limits *limits,
                                  latens_error *error) {
    if (limits->seats < 1 || limits->tokens < 1 || limits->max_length < 1 || limits->max_length > 1 << 30)
        return LT_FAIL(error, LATENS_INVALID, "a step needs a seat and a token, and a length from 1 to 2^30");
    if (limits->pages < lt_scheduler_pages_needed(geometry, limits->max_length))
        return LT_FAIL(error, LATENS_INVALID,
                       "%d pages cannot hold a request of %d tokens; enlarge the cache", limits->pages,
                       limits->max_length);
    if (limits->pages_per_seat < lt_ceil_div(limits->max_length, geometry->page_tokens) ||
        (geometry->pages_per_state && limits->slots < limits->pages / geometry->pages_per_state))
        return LT_FAIL(error, LATENS_INVALID, "the tables of pages are too small for the cache");
    if (lt_page_table_at(limits, lt_group_count(geometry), 0) > INT32_MAX)
        return LT_FAIL(error, LATENS_INVALID,
                       "%d requests of %d pages are too many; lower --max-num-seqs or raise --block-size",
                       limits->seats, limits->pages_per_seat);
    return LATENS_OK;
}

/* Frees what a scheduler has before its first request. */
static void free_unused(lt_scheduler *scheduler) {
    lt_pool_destroy(scheduler->pool);
    lt_cache_free(&scheduler->cache);
    free(scheduler->prefills.items);
    free(scheduler->guessers.items);
    free(scheduler->occupants);
    free(scheduler->updates);
    free(scheduler);
}

latens_status lt_scheduler_create(const lt_scheduler_config *config, lt_scheduler **scheduler,
                                  latens_error *error) {
    LT_TRY(check_limits(&config->geometry, &config->limits, error));
    lt_scheduler *made = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    size_t seats = (size_t)config->limits.seats;
    made->limits = config->limits;
    made->drafter = config->drafter;
    made->retention_interval =
        config->retention_interval < 0 ? DEFAULT_RETENTION_INTERVAL : config->retention_interval;
    made->occupants = calloc(seats, sizeof *made->occupants);
    made->updates = calloc(seats, sizeof *made->updates);
    latens_status status = made->occupants && made->updates && LT_VEC_RESERVE(&made->prefills, seats) &&
                                   LT_VEC_RESERVE(&made->guessers, seats)
                               ? lt_cache_init(&made->cache, &config->geometry, config->limits.pages,
                                               config->prefix_caching, error)
                               : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK && config->pool)
        status = lt_pool_create(config->pool, &made->cache, &made->pool, error);
    if (status == LATENS_OK)
        *scheduler = made;
    else
        free_unused(made);
    return status;
}

void lt_scheduler_destroy(lt_scheduler *scheduler) {
    if (!scheduler)
        return;
    for (int phase = 0; phase < LT_PHASES; phase++) {
        lt_queue *queue = &scheduler->queues[phase];
        for (size_t i = queue->count; i-- > 0;)
            lt_scheduler_finish(scheduler, queue->items[i]);
        free(queue->items);
    }
    for (int lane = 0; lane < LT_MAX_STEPS_IN_FLIGHT; lane++)
        free(scheduler->flights[lane].parts.items);
    free_unused(scheduler);
}

/* Where the request is in the queue, or would go. */
static size_t place_in(const lt_queue *queue, const lt_request *request) {
    size_t low = 0, high = queue->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (queue->items[middle]->arrival < request->arrival)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void enqueue(lt_scheduler *scheduler, lt_request *request, lt_phase phase) {
    lt_queue *queue = &scheduler->queues[phase];
    size_t place = place_in(queue, request);
    LT_VEC_INSERT(queue, place, request);
    request->phase = phase;
}

static void dequeue(lt_scheduler *scheduler, const lt_request *request) {
    lt_queue *queue = &scheduler->queues[request->phase];
    size_t place = place_in(queue, request);
    LT_VEC_REMOVE(queue, place);
}

static bool make_room_in_queues(lt_scheduler *scheduler) {
    size_t total = 1;
    for (int phase = 0; phase < LT_PHASES; phase++)
        total += scheduler->queues[phase].count;
    for (int phase = 0; phase < LT_PHASES; phase++) {
        if (!LT_VEC_RESERVE(&scheduler->queues[phase], total))
            return false;
    }
    return true;
}

/* The sampling settings and the salt follow the request in one allocation. */
static lt_request *copy_request(const lt_request_spec *spec) {
    size_t sampling_bytes = lt_sampling_bytes(spec->sampling), count = (size_t)spec->prompt_count;
    lt_request *request = malloc(sizeof *request + sampling_bytes + spec->salt_length);
    int32_t *tokens = malloc(count * sizeof *tokens);
    if (!request || !tokens) {
        free(request);
        free(tokens);
        return NULL;
    }
    char *salt = (char *)(request + 1) + sampling_bytes;
    if (spec->salt_length)
        memcpy(salt, spec->salt, spec->salt_length);
    *request = (lt_request){.tokens = {memcpy(tokens, spec->prompt, count * sizeof *tokens), count, count},
                            .prompt_count = spec->prompt_count,
                            .max_tokens = spec->max_tokens,
                            .final_length = spec->prompt_count + LT_MAX(spec->max_tokens - 1, 0),
                            .scored = spec->prompt_logprobs < 0 ? spec->prompt_count - 1 : 0,
                            .logprobs = spec->logprobs,
                            .prompt_logprobs = spec->prompt_logprobs,
                            .user = spec->user,
                            .matcher = spec->matcher,
                            .stable_count = spec->stable_count,
                            .salt = {salt, spec->salt_length},
                            .sampling = memcpy(request + 1, spec->sampling, sampling_bytes)};
    return request;
}

latens_status lt_scheduler_add(lt_scheduler *scheduler, const lt_request_spec *spec, lt_request **request,
                               latens_error *error) {
    if (spec->prompt_count < 1 || spec->max_tokens < 0 ||
        spec->max_tokens > scheduler->limits.max_length - spec->prompt_count)
        return LT_FAIL(error, LATENS_INVALID,
                       "a prompt of %d tokens and a reply of %d do not fit a length of %d",
                       spec->prompt_count, spec->max_tokens, scheduler->limits.max_length);
    if (spec->stable_count < 0 || spec->stable_count > spec->prompt_count)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "stable_count",
                             "stable_count must lie within the prompt");
    *request = make_room_in_queues(scheduler) ? copy_request(spec) : NULL;
    if (!*request)
        return LT_FAIL_MEMORY(error);
    (*request)->arrival = scheduler->arrivals++;
    enqueue(scheduler, *request, LT_WAITING);
    return LATENS_OK;
}

void lt_request_start(lt_scheduler *scheduler, lt_request *request, int32_t position) {
    request->seat = 0;
    while (scheduler->occupants[request->seat])
        request->seat++;
    scheduler->occupants[request->seat] = request;
    request->seated = false;
    request->repeats = position > 0 && scheduler->drafter.repeats_token;
    request->scheduled = position - request->repeats;
    request->offered = request->draft_count = request->awaited = request->pages_wanted =
        request->tokens_missing = 0;
    for (int lane = 0; lane < LT_MAX_STEPS_IN_FLIGHT; lane++)
        request->parts[lane] = -1;
    dequeue(scheduler, request);
    enqueue(scheduler, request, LT_RUNNING);
}

/* A preempted request draws its tokens in flight again, and gets the same: draws depend on the position. */
static void leave(lt_scheduler *scheduler, lt_request *request, bool for_good) {
    dequeue(scheduler, request);
    if (request->phase != LT_RUNNING)
        return;
    for (int lane = 0; lane < LT_MAX_STEPS_IN_FLIGHT; lane++) {
        if (request->parts[lane] >= 0)
            scheduler->flights[lane].parts.items[request->parts[lane]].request = NULL;
    }
    scheduler->occupants[request->seat] = NULL;
    if (for_good)
        lt_request_offer(scheduler, request, true);
    if (scheduler->pool)
        lt_claim_unpin(scheduler->pool, &request->claim);
    int32_t last = request->prompt_count - 1;
    int32_t turn_start = request->stable_count ? LT_MIN(request->stable_count, last) : last;
    lt_lease_close(&scheduler->cache, &request->lease, turn_start);
}

void lt_request_stop(lt_scheduler *scheduler, lt_request *request, lt_phase phase) {
    leave(scheduler, request, phase != LT_WAITING);
    enqueue(scheduler, request, phase);
}

void lt_scheduler_finish(lt_scheduler *scheduler, lt_request *request) {
    leave(scheduler, request, true);
    if (scheduler->pool)
        lt_claim_close(scheduler->pool, &request->claim);
    lt_lookup_free(&request->lookup);
    free(request->tokens.items);
    free(request);
}

int32_t lt_request_cached_tokens(const lt_request *request) {
    return request->cached_tokens;
}

double lt_request_first_scheduled(const lt_request *request) {
    return request->first_scheduled;
}

void lt_scheduler_stats(const lt_scheduler *scheduler, latens_stats *stats) {
    latens_stats now = scheduler->stats;
    now.size = stats->size;
    now.experts_read = stats->experts_read;
    now.running = scheduler->queues[LT_RUNNING].count;
    now.waiting = scheduler->queues[LT_WAITING].count;
    now.pages = (uint64_t)scheduler->limits.pages;
    now.pages_in_use = (uint64_t)lt_pages_in_use(&scheduler->cache.memory);
    if (scheduler->pool)
        lt_pool_stats(scheduler->pool, &now);
    *stats = now;
}

void lt_scheduler_reset_prefix_cache(lt_scheduler *scheduler) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING], *waiting = &scheduler->queues[LT_WAITING];
    lt_tree_clear(&scheduler->cache.tree);
    for (size_t i = 0; i < running->count; i++)
        running->items[i]->lease.node = NULL;
    for (size_t i = 0; i < waiting->count; i++)
        waiting->items[i]->pages_wanted = 0;
}

latens_status lt_scheduler_audit(const lt_scheduler *scheduler, latens_error *error) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    const lt_lease **leases = calloc(running->count + 1, sizeof *leases);
    if (!leases)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < running->count; i++)
        leases[i] = &running->items[i]->lease;
    latens_status status = lt_cache_audit(&scheduler->cache, leases, running->count, error);
    free(leases);
    return status;
}
