/* An engine without a model, for benchmarks: the real scheduler and cache manager, whose steps
 * nobody runs. Every sampled token is 0, and every draft token stands. */
#ifndef LT_BENCH_SIMULATED_ENGINE_H
#define LT_BENCH_SIMULATED_ENGINE_H

#include "scheduler/scheduler.h"

typedef struct simulated_engine {
    lt_scheduler *scheduler;
    lt_step step;
    latens_logprobs *results;
    lt_sequence **requests; /* [batch slots]: the unfinished ones, and NULL */
    int newest;             /* the index in `requests` of the one added last */
    int batch_slots, unfinished, in_flight, most_in_flight;
} simulated_engine;

/* Sets the config's drafter, and one rank's geometry for `model`, or if that is NULL for DeepSeek-V3's
 * caches, which are rows alone. `head_ranks` share out the entries that split by head. */
latens_status simulated_engine_geometry(const char *model, const latens_options *options, int page_size,
                                        int row_ranks, int head_ranks, lt_scheduler_config *config,
                                        latens_error *error);

/* Derives `limits.pages_per_batch_slot` and `limits.slots`. Call simulated_engine_free even if this fails. */
latens_status simulated_engine_init(simulated_engine *engine, lt_scheduler_config config,
                                    latens_error *error);
void simulated_engine_free(simulated_engine *engine);

/* Sets the spec's user, and makes it greedy and without log-probabilities. At most one request for each batch
 * slot may be unfinished. */
latens_status simulated_engine_add(simulated_engine *engine, lt_sequence_spec spec, latens_error *error);

/* Schedules until enough steps are in flight, or there is nothing to schedule. */
latens_status simulated_engine_schedule(simulated_engine *engine, latens_error *error);

/* Schedules, completes the oldest step, and finishes the requests that it ends. */
latens_status simulated_engine_advance(simulated_engine *engine, latens_error *error);

latens_stats simulated_engine_stats(const simulated_engine *engine);

#endif
