/* Seeded random traffic through the scheduler and the cache. The simulator checks every read and write; this
 * file checks each request's cached tokens against a naive model, which compares it with all earlier ones. */
#include "scheduler/scheduler_state.h"
#include "simulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { REQUESTS = 48, MAX_LENGTH = 160, SEEDS = 150 };

/* What a model keeps besides plain rows. */
enum { STATES = 1, WINDOW = 2, COMPRESSED = 4, LATE_LAYERS = 8 };

/* What the naive model knows of a request. */
typedef struct record {
    bool admitted;
    bool forgotten;                   /* it was admitted before the latest reset */
    bool state_after[MAX_LENGTH + 1]; /* promised once it has computed that far */
} record;

typedef struct trial {
    simulator *sim;
    uint64_t seed, random;
    bool tight;  /* memory is short, so the model is only an upper bound */
    bool serial; /* one request at a time */
    record records[REQUESTS];
} trial;

static int below(trial *t, int bound) {
    return (int)(lt_mix64(t->random++) % (uint64_t)bound);
}

#define ONE_OF(t, ...) ((const int[]){__VA_ARGS__})[below(t, (int)LT_COUNT(((const int[]){__VA_ARGS__})))]

static sim_config random_config(trial *t, int caches) {
    bool states = caches & STATES;
    sim_config config = {.max_length = MAX_LENGTH};
    config.page_size = ONE_OF(t, 1, 2, 4, 16);
    config.row_ranks = ONE_OF(t, 1, 2, 4, 8);
    config.pages_per_state = states ? ONE_OF(t, 1, 3, 7) : 0;
    config.batch_slots = ONE_OF(t, 1, 3, 8, 16);
    config.tokens = ONE_OF(t, 1, 7, 64, 512);
    config.retention_interval = ONE_OF(t, 0, 0, 5, 32);
    config.stages = ONE_OF(t, 1, 1, 2, 5);
    config.drafts = config.tokens > 1 ? ONE_OF(t, 0, 0, 1, 4) : 0;
    int kind = config.drafts ? below(t, 3) : -1; /* a lookup, an MTP layer, or a model of the target's kind */
    config.drafter =
        (lt_drafter_traits){.lookup_min = kind == 0 || (kind > 0 && below(t, 3) == 0),
                            .lookup_max = 3,
                            .scratch_states = states && kind == 2 ? 2 : 0,
                            .repeated_tokens = states || kind != 1              ? 0
                                               : caches & (WINDOW | COMPRESSED) ? 1
                                                                                : ONE_OF(t, 1, 1, 3),
                            .lengths.adaptive = kind > 0 && below(t, 3) == 0};
    config.proposals = kind > 0 && config.drafter.lookup_min ? 1 + below(t, config.drafts) : 0;
    config.no_prefix_caching = below(t, 16) == 0;
    config.event_block_size = t->seed % 5 < 3 ? 0 : 1 << t->seed % 7;
    if (caches & WINDOW) {
        config.window = ONE_OF(t, 1, 3, 16, 41);
        config.pages_per_window_block = ONE_OF(t, 1, 1, 3);
        config.window_shrink = ONE_OF(t, 1, 1, 4);
    }
    if (caches & COMPRESSED) {
        config.tokens_per_row = ONE_OF(t, 4, 4, 2, 32);
        config.compressed_window = ONE_OF(t, 0, 8, 70);
    }
    if (caches & LATE_LAYERS)
        config.late_reach = ONE_OF(t, 1, 6, 25);
    lt_geometry geometry = sim_geometry(config);
    int least = (int)lt_pages_needed(&geometry, MAX_LENGTH);
    config.pages = t->tight ? least + below(t, 3) * below(t, least) : 16384 * geometry.table_count;
    return config;
}

/* Mostly a resend, a next turn or a fork of an earlier request. */
static void add_request(trial *t) {
    int32_t tokens[MAX_LENGTH];
    sim_prompt prompt = {.tokens = tokens, .salt = below(t, 8) == 0 ? 1 + below(t, 11) : 0};
    int earlier = (int)t->sim->requests.count;
    if (earlier && below(t, 6)) {
        int back = below(t, 2) ? earlier : LT_MIN(earlier, 2);
        const sim_request *old = t->sim->requests.items[earlier - 1 - below(t, back)];
        int whole = old->prompt.count + old->generated, anywhere = below(t, whole + 1);
        int count = ONE_OF(t, old->prompt.count, old->prompt.stable_count, whole, anywhere);
        while (prompt.count < count && (old->prompt.tokens[prompt.count] != SIM_POISON || below(t, 2))) {
            tokens[prompt.count] = old->prompt.tokens[prompt.count];
            prompt.count++;
        }
        prompt.salt = below(t, 8) ? old->prompt.salt : prompt.salt;
    }
    int added = below(t, ONE_OF(t, 1, 4, 30, MAX_LENGTH));
    for (; (added > 0 || !prompt.count) && prompt.count < MAX_LENGTH; added--)
        tokens[prompt.count++] = below(t, 700) ? below(t, SIM_VOCAB) : SIM_POISON;
    prompt.stable_count = below(t, 2) ? prompt.count - below(t, LT_MIN(prompt.count, 6)) : 0;
    prompt.max_tokens = below(t, ONE_OF(t, 3, 20, MAX_LENGTH));
    prompt.max_tokens = LT_MIN(prompt.max_tokens, MAX_LENGTH - prompt.count);
    prompt.stop_after = below(t, 40);
    prompt.seed = below(t, 2);
    prompt.priority = t->seed % 3 ? 0 : below(t, 3) - 1;
    prompt.scored = below(t, 10) == 0;
    sim_add(t->sim, prompt);
}

/* The naive model. */

typedef struct expectation {
    int32_t rows, state, possible_state; /* the longest prefix of `count` tokens that has them */
    bool goes_on;                        /* some sequence has rows past `rows` */
} expectation;

static expectation look_up(const trial *t, const sim_request *request, int32_t count) {
    expectation found = {0};
    for (size_t i = 0; i < t->sim->requests.count && t->sim->config.prefix_caching; i++) {
        const sim_request *other = t->sim->requests.items[i];
        if (other == request || other->prompt.salt != request->prompt.salt || t->records[i].forgotten)
            continue;
        /* After preemption `computed` starts again, so the bound is all that it ever may compute. */
        int32_t computed = t->tight ? other->prompt.count + other->generated : other->computed, same = 0;
        while (same < count && same < computed &&
               other->prompt.tokens[same] == request->prompt.tokens[same]) {
            same++;
            bool at_end = t->serial && same == computed;
            /* A deep pipeline may have had several chunks of a cancelled prompt in flight, and a short
             * prefill may have left its windows out. */
            bool overtaken = (t->sim->config.limits.stages > 2 || t->sim->config.late_reach) &&
                             computed < other->prompt.count;
            if (t->records[i].state_after[same] || (at_end && !other->failed && !overtaken))
                found.state = LT_MAX(found.state, same);
            if (at_end) /* after NaN, that state is left only if no later step was in flight */
                found.possible_state = LT_MAX(found.possible_state, same);
        }
        found.goes_on = (same >= found.rows && computed > same) || (same <= found.rows && found.goes_on);
        found.rows = LT_MAX(found.rows, same);
    }
    return found;
}

static void promise_states(trial *t, size_t index, expectation found) {
    const sim_request *request = t->sim->requests.items[index];
    const sim_prompt *prompt = &request->prompt;
    int32_t cached = lt_sequence_cached_tokens(request->handle), interval = t->sim->config.retention_interval;
    bool *state_after = t->records[index].state_after;
    for (int32_t at = cached + 1; at <= MAX_LENGTH; at++)
        state_after[at] = at == prompt->count - 1 || at == prompt->stable_count || at == found.rows ||
                          (interval && at % interval == 0);
}

/* A reply that parts from an earlier sequence leaves a state there, once it has sampled the differing token.
 */
static void promise_reply_fork(trial *t, size_t index) {
    const sim_request *request = t->sim->requests.items[index];
    int32_t length = request->prompt.count + request->generated;
    expectation found = look_up(t, request, length);
    if (found.rows >= request->prompt.count && found.rows < length && found.goes_on)
        t->records[index].state_after[found.rows] = true;
}

static void check_admission(trial *t, size_t index) {
    const sim_request *request = t->sim->requests.items[index];
    expectation found = look_up(t, request, request->prompt.scored ? 0 : request->prompt.count - 1);
    int32_t least = t->sim->config.geometry.pages_per_state ? found.state : found.rows;
    /* Requests that overlap in time leave more states than the model follows. */
    int32_t most = t->serial && !t->tight ? LT_MAX(least, found.possible_state) : found.rows;
    int32_t cached = lt_sequence_cached_tokens(request->handle);
    least -= LT_MIN(least, t->sim->config.drafter.repeated_tokens);
    most -= LT_MIN(most, t->sim->config.drafter.repeated_tokens);
    if (cached > most || (cached < least && !t->tight))
        fail_msg("seed %d, request %zu: %d cached tokens, not %d to %d", (int)t->seed, index, cached, least,
                 most);
    t->records[index].admitted = true;
    promise_states(t, index, found);
}

/* The traffic. */

/* A request writes only to pages that no other has in its table, even one that is not in the step. */
static void check_private_pages(const simulator *sim) {
    const lt_queue *running = &sim->scheduler->queues[LT_RUNNING];
    for (size_t i = 0; i < running->count; i++) {
        const lt_sequence *writer = running->items[i];
        size_t number = (size_t)((writer->scheduled + writer->repeats) / sim->config.geometry.page_tokens);
        const lt_block_table *own = &writer->lease.groups[0].rows.table;
        for (size_t j = 0; j < running->count && number < own->blocks.count; j++) {
            const lt_block_table *other = &running->items[j]->lease.groups[0].rows.table;
            if (j != i && number < other->blocks.count)
                assert_int_not_equal(other->blocks.items[number], own->blocks.items[number]);
        }
    }
}

/* With nothing in flight, a request has only its windows' blocks, and those that it has reserved. */
static void check_windows(const simulator *sim) {
    const lt_queue *running = &sim->scheduler->queues[LT_RUNNING];
    for (size_t i = 0; i < running->count && sim->scheduled == sim->completed; i++) {
        const lt_sequence *request = running->items[i];
        for (int g = 0; g < sim->config.geometry.owner_count; g++) {
            const lt_cache_group *group = &sim->config.geometry.groups[g];
            if (group->keeps == LT_KEEPS_WINDOW)
                assert_true((request->lease.groups[g].rows.table.first + 1) * group->block_tokens >
                            request->scheduled - group->window);
        }
    }
}

static bool schedule(trial *t) {
    check_windows(t->sim);
    bool made = sim_schedule(t->sim);
    for (size_t i = 0; i < t->sim->requests.count; i++) {
        const lt_sequence *handle = t->sim->requests.items[i]->handle;
        if (handle && handle->was_admitted && !t->records[i].admitted)
            check_admission(t, i);
    }
    check_private_pages(t->sim);
    return made;
}

static void maybe_cancel(trial *t) {
    int count = (int)t->sim->requests.count;
    sim_request *request = count ? t->sim->requests.items[count - 1 - below(t, LT_MIN(count, 8))] : NULL;
    if (request && request->handle && below(t, 60) == 0)
        sim_finish(t->sim, request);
}

static void reset(trial *t) {
    lt_scheduler_reset_prefix_cache(t->sim->scheduler);
    for (size_t i = 0; i < t->sim->requests.count; i++) { /* one that is preempted commits again */
        bool may_return = t->tight && t->sim->requests.items[i]->handle;
        t->records[i].forgotten = t->records[i].admitted && !may_return;
    }
}

static void add_arrivals(trial *t) {
    latens_stats stats = sim_stats(t->sim);
    bool idle = stats.running + stats.waiting == 0;
    size_t count = t->sim->requests.count;
    if (t->serial && idle && count)
        promise_reply_fork(t, count - 1);
    int arrivals = t->serial ? idle : (idle || below(t, 12) == 0) * (1 + below(t, 4));
    for (; arrivals && t->sim->requests.count < REQUESTS; arrivals--)
        add_request(t);
}

static latens_stats run_trial(uint64_t seed, int caches, bool tight, int64_t *tokens_skipping) {
    trial t = {.seed = seed, .random = lt_mix64(seed * 16 + (uint64_t)(caches * 2 + tight)), .tight = tight};
    t.serial = seed % 4 == 0;
    t.sim = sim_create(random_config(&t, caches));
    for (int turn = 0;; turn++) {
        assert_true(turn < REQUESTS * MAX_LENGTH * 4); /* it makes progress */
        add_arrivals(&t);
        if (below(&t, 400) == 0)
            reset(&t);
        while (schedule(&t) && below(&t, 8))
            continue;
        if (!t.serial)
            maybe_cancel(&t);
        if (t.sim->scheduled > t.sim->completed)
            sim_complete(t.sim);
        else if (t.sim->requests.count == REQUESTS)
            break;
        maybe_cancel(&t);
        if (turn % (tight ? 4 : 64) == 0)
            sim_audit(t.sim);
    }
    latens_stats stats = sim_stats(t.sim);
    assert_int_equal(stats.running + stats.waiting, 0);
    assert_int_equal(stats.prefix_queries,
                     stats.prefix_hits + stats.missed_unseen + stats.missed_evicted + stats.missed_no_state);
    assert_true((caches & STATES) || (caches && tight) || t.sim->config.drafter.repeated_tokens ||
                !stats.missed_no_state);
    const lt_step_limits *limits = &t.sim->config.limits;
    if (!tight && limits->proposals && limits->stages < 2 && stats.draft_tokens > 20)
        assert_true(t.sim->continued > 0);
    *tokens_skipping += t.sim->tokens_skipping;
    sim_destroy(t.sim);
    return stats;
}

static void run_trials(int caches, bool tight) {
    latens_stats sum = {0};
    int64_t tokens_skipping = 0;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        latens_stats stats = run_trial(seed, caches, tight, &tokens_skipping);
        sum.prefix_hits += stats.prefix_hits;
        sum.preemptions += stats.preemptions;
        sum.missed_evicted += stats.missed_evicted;
        sum.missed_no_state += stats.missed_no_state;
        sum.draft_tokens += stats.draft_tokens;
        sum.draft_tokens_accepted += stats.draft_tokens_accepted;
    }
    assert_true(sum.prefix_hits > 0);
    assert_int_equal(tokens_skipping > 10000, (caches & LATE_LAYERS) != 0);
    assert_int_equal(sum.preemptions > 0, tight);
    assert_int_equal(sum.missed_evicted > 0, tight);
    assert_true(sum.missed_no_state > 0);
    assert_in_range(sum.draft_tokens_accepted, sum.draft_tokens / 10, sum.draft_tokens * 9 / 10);
}

static void in_ample_memory(void **state) {
    run_trials(*(const int *)*state, false);
}

static void in_tight_memory(void **state) {
    run_trials(*(const int *)*state, true);
}

int main(void) {
#define BOTH(name, caches)                                                         \
    {name " in ample memory", in_ample_memory, .initial_state = &(int){caches}}, { \
        name " in tight memory", in_tight_memory, .initial_state = &(int) {        \
            caches                                                                 \
        }                                                                          \
    }
    const struct CMUnitTest tests[] = {BOTH("rows", 0),
                                       BOTH("states", STATES),
                                       BOTH("a window", WINDOW),
                                       BOTH("states and a window", STATES | WINDOW),
                                       BOTH("compressed rows and windows", WINDOW | COMPRESSED),
                                       BOTH("every kind of group", STATES | WINDOW | COMPRESSED),
                                       BOTH("late layers", STATES | WINDOW | LATE_LAYERS)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
