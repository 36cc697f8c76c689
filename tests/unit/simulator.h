/* An engine without a model. It drives the real scheduler, and runs its steps on symbols: a row or a state is
 * a hash of the salt and of the tokens that it depends on. Every read is checked against the hash that the
 * request should see, and every fault fails the running test. */
#ifndef LT_TESTS_SIMULATOR_H
#define LT_TESTS_SIMULATOR_H

#include "pool/copier.h"
#include "scheduler/scheduler.h"

/* Replies sample from the tokens below SIM_VOCAB. A chunk that holds SIM_POISON gives NaN in all its rows. */
enum { SIM_VOCAB = 3, SIM_POISON = 1 << 30 };

/* A 0 takes a roomy default. */
typedef struct sim_config {
    int page_size, row_ranks, pages_per_state; /* without states by default */
    int window;                                /* none by default */
    int pages_per_window_block; /* the window's layers, each as large as the one that keeps all rows */
    int window_shrink;          /* makes them that many times smaller, so that a page has more tokens */
    int tokens_per_row;         /* adds a layer that keeps all rows, one for this many tokens */
    int compressed_window;      /* adds another such layer, with this window */
    int host_blocks;            /* adds a pool, for one rank */
    const char *store;          /* behind it; the host blocks then retain nothing */
    int pages, batch_slots, tokens, max_length;
    int retention_interval, stages;
    int late_reach; /* makes the layers with a window late ones */
    int drafts;     /* drafted by a drafter that is right two times in three, unless it looks them up */
    int proposals;  /* gives lookups that drafter beside them, for this many */
    lt_drafter_traits drafter;
    bool no_prefix_caching;
    int event_block_size; /* makes KV events, which the audit checks and nobody reads */
} sim_config;

typedef struct sim_prompt {
    const int32_t *tokens;
    int32_t count, stable_count, max_tokens;
    int32_t stop_after; /* the reply ends by itself after this many tokens; 0: never */
    int salt;           /* 0 is none */
    int seed;           /* the same prompt and seed give the same reply */
    bool scored;        /* asks for the prompt's log-probabilities */
    int priority;
} sim_prompt;

typedef struct sim_request {
    sim_prompt prompt;   /* its `tokens` go on with the whole reply */
    uint64_t *hashes;    /* [count + max_tokens + 1]: of the first i tokens */
    lt_sequence *handle; /* NULL once it has ended */
    int32_t cached, generated, scores;
    int32_t computed;         /* positions, as of its latest completed step */
    int32_t right;            /* positions in its latest step, up to the first wrong draft token */
    int32_t poisoned_from;    /* the start of the chunk that gave NaN */
    int32_t inexact_end;      /* the windows' rows before this position may be spoilt by a short prefill */
    int64_t first_token_step; /* the number of steps completed by then */
    bool announced, failed;
} sim_request;

typedef struct sim_step {
    lt_step step;
    LT_VEC(sim_request *) requests; /* by sequence */
    LT_VEC(latens_logprobs) results;
} sim_step;

/* Where a registered entry of rows lies. */
typedef struct sim_layer {
    const lt_cache_group *group;
    int table;
    int64_t offset, row_bytes;
} sim_layer;

typedef struct simulator {
    lt_registry registry;
    LT_VEC(sim_layer) layers;
    lt_scheduler_config config;
    lt_scheduler *scheduler;
    LT_VEC(sim_request *) requests;
    sim_step pending_steps[LT_MAX_STEPS_IN_FLIGHT];
    int64_t scheduled, completed;             /* steps */
    int64_t tokens_computed, tokens_skipping; /* the second skipped the late layers */
    int64_t continued; /* sequences that did not wait for the draft tokens of the step before */

    /* The runner's memory. */
    char *memory; /* a page is those of all ranks together */
    int64_t page_bytes;
    int64_t *writers; /* [pages]: the sequence that wrote it last, numbered over all steps */
    int64_t sequences;
    int32_t *page_table, *slot_table, *latest;
    lt_slot_progress *progress;
    sim_request **announced;

    lt_device *device;
    lt_host_blocks host_blocks;
    lt_copier *copier;
    lt_pool_settings pool;
    lt_events events;
} simulator;

typedef struct sim_text {
    int32_t tokens[2048], count;
} sim_text;

/* Texts with different numbers differ at every position, and from every reply. */
static inline int32_t sim_token(int text, int position) {
    return SIM_VOCAB + text * 1000 + position % 997;
}

/* The first `shared` tokens of one text, then `count` of another. */
sim_text sim_text_of(int prefix, int shared, int text, int count);

lt_geometry sim_geometry(sim_config config);
simulator *sim_create(sim_config config);

/* Checks that nothing is in use if every request has ended. */
void sim_destroy(simulator *sim);

sim_request *sim_add(simulator *sim, sim_prompt prompt);
void sim_finish(simulator *sim, sim_request *request);

/* Schedules a step and runs it. False if it was empty. */
bool sim_schedule(simulator *sim);

/* Completes the oldest step, and finishes the requests that it ends. */
void sim_complete(simulator *sim);

/* One turn of an engine's loop, with two steps in flight. False when there was nothing to do. */
bool sim_advance(simulator *sim);
void sim_drain(simulator *sim);

/* Adds a request and drains. */
sim_request *sim_run(simulator *sim, sim_prompt prompt);

latens_stats sim_stats(const simulator *sim);
void sim_audit(const simulator *sim);

#endif
