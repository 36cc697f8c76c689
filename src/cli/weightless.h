/* An engine without a model, for benchmarks: the real scheduler and cache manager, whose steps
 * nobody runs. Every drawn token is 0, and every guess stands. */
#ifndef LT_CLI_WEIGHTLESS_H
#define LT_CLI_WEIGHTLESS_H

#include "engine/scheduler.h"

typedef struct weightless {
    lt_scheduler *scheduler;
    lt_step step;
    latens_logprobs *results;
    lt_request **requests; /* [seats]: the unfinished ones, and NULL */
    int seats, unfinished, in_flight, most_in_flight;
} weightless;

/* Sets the config's drafter, and one rank's geometry for `model`, or if that is NULL for DeepSeek-V3's
 * caches, which are rows alone. `head_ranks` share out the entries that split by head. */
latens_status weightless_geometry(const char *model, const latens_options *options, int page_size,
                                  int row_ranks, int head_ranks, lt_scheduler_config *config,
                                  latens_error *error);

/* Derives `limits.pages_per_seat` and `limits.slots`. Call weightless_free even if this fails. */
latens_status weightless_init(weightless *engine, lt_scheduler_config config, latens_error *error);
void weightless_free(weightless *engine);

/* At most one request for each seat may be unfinished. */
latens_status weightless_add(weightless *engine, const int32_t *prompt, int32_t count, int32_t stable_count,
                             int32_t max_tokens, latens_error *error);

/* Schedules until enough steps are in flight, or there is nothing to schedule. */
latens_status weightless_schedule(weightless *engine, latens_error *error);

/* Schedules, completes the oldest step, and finishes the requests that it ends. */
latens_status weightless_advance(weightless *engine, latens_error *error);

latens_stats weightless_stats(const weightless *engine);

#endif
