/* An engine without a model. It drives the real scheduler, and runs its steps on symbols: a row or a state is
 * a hash of the salt and of the tokens that it depends on. Every read is checked against the hash that the
 * request should see, and every fault fails the running test. */
#ifndef LT_TESTS_SIMULATOR_H
#define LT_TESTS_SIMULATOR_H

#include "engine/scheduler.h"

/* Replies draw from the tokens below SIM_VOCAB. A chunk that holds SIM_POISON gives NaN in all its rows. */
enum { SIM_VOCAB = 3, SIM_POISON = 1 << 30 };

/* A 0 takes a roomy default. */
typedef struct sim_config {
    int page_size, row_ranks, pages_per_state; /* without states by default */
    int window, pages_per_pane, pages_in_pane; /* without a window by default; the last is in length */
    int pages, seats, tokens, max_length;
    int retention_interval, stages;
    int drafts; /* guessed by a drafter that is right two times in three, unless it looks them up */
    lt_drafter_traits drafter;
    bool no_prefix_caching;
} sim_config;

typedef struct sim_prompt {
    const int32_t *tokens;
    int32_t count, stable_count, max_tokens;
    int32_t stop_after; /* the reply ends by itself after this many tokens; 0: never */
    int salt;           /* 0 is none */
    int seed;           /* the same prompt and seed give the same reply */
    bool scored;        /* asks for the prompt's log-probabilities */
} sim_prompt;

typedef struct sim_request {
    sim_prompt prompt;  /* its `tokens` go on with the whole reply */
    uint64_t *hashes;   /* [count + max_tokens + 1]: of the first i tokens */
    lt_request *handle; /* NULL once it has ended */
    int32_t cached, generated, scores;
    int32_t computed;         /* positions, as of its latest completed step */
    int32_t right;            /* positions in its latest step, up to the first wrong guess */
    int32_t poisoned_from;    /* the start of the chunk that gave NaN */
    int64_t first_token_step; /* the number of steps completed by then */
    bool seated, failed;
} sim_request;

typedef struct sim_flight {
    lt_step step;
    LT_VEC(sim_request *) requests; /* by sequence */
    LT_VEC(latens_logprobs) results;
} sim_flight;

typedef struct simulator {
    lt_scheduler_config config;
    lt_scheduler *scheduler;
    LT_VEC(sim_request *) requests;
    sim_flight flights[LT_MAX_STEPS_IN_FLIGHT];
    int64_t scheduled, completed; /* steps */
    int64_t tokens_computed;

    /* The runner's memory. */
    uint64_t *cells; /* [pages][page_cells] */
    int page_cells;
    int64_t *writers; /* [pages]: the sequence that wrote it last, numbered over all steps */
    int64_t sequences;
    int32_t *page_table, *slot_table, *latest;
    sim_request **seated;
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
