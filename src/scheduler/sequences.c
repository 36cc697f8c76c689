/* The life of the scheduler and of its requests. */
#include "scheduler/sequences.h"

#include "scheduler/pool.h"

#include <stdlib.h>

/* At this interval Kimi-Linear's checkpoints take less memory than the rows between them. */
enum { DEFAULT_RETENTION_INTERVAL = 8192 };

static latens_status check_limits(const lt_geometry *geometry, const lt_step_limits *limits,
                                  latens_error *error) {
    if (limits->batch_slots < 1 || limits->tokens < 1 || limits->max_length < 1 ||
        limits->max_length > 1 << 30)
        return LT_FAIL(error, LATENS_INVALID,
                       "a step needs a batch slot and a token, and a length from 1 to 2^30");
    if (limits->pages < lt_pages_needed(geometry, limits->max_length))
        return LT_FAIL(error, LATENS_INVALID,
                       "%d pages cannot hold a request of %d tokens; enlarge the cache", limits->pages,
                       limits->max_length);
    if (limits->pages_per_batch_slot < lt_table_length(geometry, limits->max_length) ||
        limits->slots < lt_slot_count(geometry, limits->pages))
        return LT_FAIL(error, LATENS_INVALID, "the tables of pages are too small for the cache");
    if (lt_page_table_at(limits, geometry->table_count, 0) > INT32_MAX)
        return LT_FAIL(error, LATENS_INVALID,
                       "%d requests of %d pages are too many; lower --max-num-seqs or raise --block-size",
                       limits->batch_slots, limits->pages_per_batch_slot);
    return LATENS_OK;
}

/* Frees what a scheduler has before its first request. */
static void free_unused(lt_scheduler *scheduler) {
    lt_pool_destroy(scheduler->pool);
    lt_cache_free(&scheduler->cache);
    free(scheduler->prefills.items);
    free(scheduler->drafting.items);
    free(scheduler->slot_sequences);
    free(scheduler->updates);
    free(scheduler);
}

latens_status lt_scheduler_create(const lt_scheduler_config *config, lt_scheduler **scheduler,
                                  latens_error *error) {
    LT_TRY(check_limits(&config->geometry, &config->limits, error));
    lt_scheduler *made = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    size_t batch_slots = (size_t)config->limits.batch_slots;
    made->limits = config->limits;
    made->drafter = config->drafter;
    lt_draft_lengths_init(&made->draft_lengths, &config->drafter.lengths,
                          made->limits.proposals ? made->limits.proposals : made->limits.drafts);
    lt_cache_settings cache = {.pages = config->limits.pages,
                               .enabled = config->prefix_caching,
                               .late_reach = config->late_reach,
                               .events = config->events,
                               .retention_interval = config->retention_interval < 0
                                                         ? DEFAULT_RETENTION_INTERVAL
                                                         : config->retention_interval};
    made->slot_sequences = calloc(batch_slots, sizeof *made->slot_sequences);
    made->updates = calloc(batch_slots, sizeof *made->updates);
    latens_status status = made->slot_sequences && made->updates &&
                                   LT_VEC_RESERVE(&made->prefills, batch_slots) &&
                                   LT_VEC_RESERVE(&made->drafting, batch_slots)
                               ? lt_cache_init(&made->cache, &config->geometry, cache, error)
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
    for (int step_buffer = 0; step_buffer < LT_MAX_STEPS_IN_FLIGHT; step_buffer++)
        free(scheduler->pending_steps[step_buffer].scheduled_sequences.items);
    free_unused(scheduler);
}

/* Where the request is in the queue, or would go. */
static size_t place_in(const lt_queue *queue, const lt_sequence *sequence) {
    size_t low = 0, high = queue->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (lt_sequence_precedes(queue->items[middle], sequence))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void enqueue(lt_scheduler *scheduler, lt_sequence *sequence, lt_phase phase) {
    lt_queue *queue = &scheduler->queues[phase];
    size_t place = place_in(queue, sequence);
    LT_VEC_INSERT(queue, place, sequence);
    sequence->phase = phase;
}

static void dequeue(lt_scheduler *scheduler, const lt_sequence *sequence) {
    lt_queue *queue = &scheduler->queues[sequence->phase];
    size_t place = place_in(queue, sequence);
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
static lt_sequence *copy_request(const lt_sequence_spec *spec) {
    size_t sampling_bytes = lt_sampling_bytes(spec->sampling), count = (size_t)spec->prompt_count;
    lt_sequence *sequence = malloc(sizeof *sequence + sampling_bytes + spec->salt_length);
    int32_t *copy = spec->lends_prompt ? NULL : malloc(count * sizeof *copy);
    if (!sequence || !(copy || spec->lends_prompt)) {
        free(sequence);
        free(copy);
        return NULL;
    }
    char *salt = (char *)(sequence + 1) + sampling_bytes;
    if (spec->salt_length)
        memcpy(salt, spec->salt, spec->salt_length);
    *sequence = (lt_sequence){
        .tokens = {.items = copy ? memcpy(copy, spec->prompt, count * sizeof *copy) : (int32_t *)spec->prompt,
                   .count = count,
                   .capacity = copy ? count : 0},
        .prompt_count = spec->prompt_count,
        .max_tokens = spec->max_tokens,
        .final_length = spec->prompt_count + LT_MAX(spec->max_tokens - 1, 0),
        .scored = spec->prompt_logprobs < 0 ? spec->prompt_count - 1 : 0,
        .logprobs = spec->logprobs,
        .prompt_logprobs = spec->prompt_logprobs,
        .user = spec->user,
        .matcher = spec->matcher,
        .filter = spec->filter,
        .priority = spec->priority,
        .urgency = spec->priority,
        .stable_count = spec->stable_count,
        .shared_count = spec->shared_count,
        .is_tentative = spec->is_tentative,
        .salt = {salt, spec->salt_length},
        .sampling = memcpy(sequence + 1, spec->sampling, sampling_bytes)};
    return sequence;
}

latens_status lt_scheduler_add(lt_scheduler *scheduler, const lt_sequence_spec *spec, lt_sequence **sequence,
                               latens_error *error) {
    if (spec->prompt_count < 1 || spec->max_tokens < 0 ||
        spec->max_tokens > scheduler->limits.max_length - spec->prompt_count)
        return LT_FAIL(error, LATENS_INVALID,
                       "a prompt of %d tokens and a reply of %d do not fit a length of %d",
                       spec->prompt_count, spec->max_tokens, scheduler->limits.max_length);
    if (spec->stable_count < 0 || spec->stable_count > spec->prompt_count)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "stable_count",
                             "stable_count must lie within the prompt");
    *sequence = make_room_in_queues(scheduler) ? copy_request(spec) : NULL;
    if (!*sequence)
        return LT_FAIL_MEMORY(error);
    (*sequence)->arrival = scheduler->arrivals++;
    enqueue(scheduler, *sequence, LT_WAITING);
    return LATENS_OK;
}

void lt_sequence_start(lt_scheduler *scheduler, lt_sequence *sequence, int32_t position) {
    sequence->batch_slot = 0;
    while (scheduler->slot_sequences[sequence->batch_slot])
        sequence->batch_slot++;
    scheduler->slot_sequences[sequence->batch_slot] = sequence;
    sequence->announced = false;
    sequence->repeats = position == (int32_t)sequence->tokens.count
                            ? 1
                            : LT_MIN(position, scheduler->drafter.repeated_tokens);
    sequence->scheduled = position - sequence->repeats;
    sequence->unverified = sequence->proposed = 0;
    sequence->offered = sequence->awaited = sequence->pages_wanted = sequence->tokens_missing = 0;
    for (int step_buffer = 0; step_buffer < LT_MAX_STEPS_IN_FLIGHT; step_buffer++)
        sequence->scheduled_sequences[step_buffer] = -1;
    dequeue(scheduler, sequence);
    enqueue(scheduler, sequence, LT_RUNNING);
}

/* Takes the request off its queue, and releases what it holds while running. A preempted request later
 * samples its tokens in flight again and gets the same ones, since a sample depends on its position. */
static void leave(lt_scheduler *scheduler, lt_sequence *sequence, bool for_good) {
    dequeue(scheduler, sequence);
    if (sequence->phase != LT_RUNNING)
        return;
    for (int step_buffer = 0; step_buffer < LT_MAX_STEPS_IN_FLIGHT; step_buffer++) {
        if (sequence->scheduled_sequences[step_buffer] >= 0)
            scheduler->pending_steps[step_buffer]
                .scheduled_sequences.items[sequence->scheduled_sequences[step_buffer]]
                .sequence = NULL;
    }
    scheduler->slot_sequences[sequence->batch_slot] = NULL;
    if (for_good)
        lt_sequence_offer(scheduler, sequence, true);
    if (scheduler->pool)
        lt_prefetch_unpin(scheduler->pool, &sequence->prefetch);
    int32_t last = sequence->prompt_count - 1;
    int32_t turn_start = sequence->stable_count ? LT_MIN(sequence->stable_count, last) : last;
    lt_lease_close(&scheduler->cache, &sequence->lease, turn_start);
}

void lt_sequence_stop(lt_scheduler *scheduler, lt_sequence *sequence, lt_phase phase) {
    leave(scheduler, sequence, phase != LT_WAITING);
    enqueue(scheduler, sequence, phase);
}

void lt_scheduler_finish(lt_scheduler *scheduler, lt_sequence *sequence) {
    leave(scheduler, sequence, true);
    if (scheduler->pool)
        lt_prefetch_close(scheduler->pool, &sequence->prefetch);
    lt_ngram_free(&sequence->ngram);
    if (sequence->tokens.capacity)
        free(sequence->tokens.items);
    free(sequence);
}

int32_t lt_sequence_cached_tokens(const lt_sequence *sequence) {
    return sequence->cached_tokens;
}

lt_parting lt_sequence_parting(const lt_sequence *sequence) {
    return sequence->parting;
}

double lt_sequence_first_scheduled(const lt_sequence *sequence) {
    return sequence->first_scheduled;
}

void lt_scheduler_stats(const lt_scheduler *scheduler, latens_stats *stats) {
    latens_stats now = scheduler->stats;
    now.size = stats->size;
    now.running = scheduler->queues[LT_RUNNING].count;
    now.waiting = scheduler->queues[LT_WAITING].count;
    now.pages = (uint64_t)scheduler->limits.pages;
    now.pages_in_use = (uint64_t)scheduler->cache.memory.in_use;
    if (scheduler->pool)
        lt_pool_stats(scheduler->pool, &now);
    *stats = now;
}

/* Every field after `size` is a uint64_t. */
void lt_add_stats(latens_stats *sum, const latens_stats *part) {
    uint64_t longest = LT_MAX(sum->longest_capture_nanoseconds, part->longest_capture_nanoseconds);
    for (size_t at = offsetof(latens_stats, running); at < sizeof *sum; at += sizeof(uint64_t))
        *(uint64_t *)((char *)sum + at) += *(const uint64_t *)((const char *)part + at);
    sum->longest_capture_nanoseconds = longest;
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
