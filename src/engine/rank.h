/* One process's part of an engine: its device, its share of the model, and its links to the others.
 *
 * Rank 0 schedules. It sends each step to all ranks, runs its own part, and gets the result from the first
 * rank of the last stage. The other ranks only follow.
 *
 * Ranks start in phases, and compare notes after each, so a failure anywhere stops all of them with the same
 * error. A failure in a step is not shared: its process exits, and the launcher ends the job. */
#ifndef LT_ENGINE_RANK_H
#define LT_ENGINE_RANK_H

#include "comm/world.h"
#include "engine/pipeline.h"
#include "engine/plan.h"

typedef struct lt_rank {
    lt_blueprint blueprint;
    lt_runner *runner;
    lt_pipeline *pipeline;
    lt_frames frames;      /* zero without a pool */
    lt_pool_settings pool; /* likewise; it owns the couriers */

    lt_world world; /* zero for a single rank */
    lt_groups groups;
    bool started, failed_together;
    lt_buffer step_message;
    lt_message result_message;
} lt_rank;

/* Finds the other ranks, opens the device, makes the blueprint and sets the pool up. `rank` starts zeroed,
 * and is to be freed whatever happens. */
latens_status lt_rank_plan(lt_rank *rank, const char *model, const latens_options *options,
                           latens_error *error);

/* Allocates and loads, unless `status` says that what the caller did since the plan has failed. */
latens_status lt_rank_load(lt_rank *rank, const latens_options *options, latens_status status,
                           latens_error *error);

/* On rank 0, lets the others return. After a `failed` step they may be waiting in it, so nothing that would
 * wait for them is freed. */
void lt_rank_free(lt_rank *rank, bool failed);

/* For rank 0: the pipeline's functions of these names, over all ranks. */
latens_status lt_rank_submit(lt_rank *rank, latens_error *error);
latens_status lt_rank_submit_masks(lt_rank *rank, latens_error *error);
latens_status lt_rank_collect(lt_rank *rank, const lt_step_result **result, latens_error *error);

/* For every rank: waits for its own part of the oldest step, and starts that step's errands. */
latens_status lt_rank_end_step(lt_rank *rank, const lt_step_result **result, latens_error *error);

/* The rank that sends results to rank 0, unless it is rank 0. */
static inline int lt_reporting_rank(lt_layout layout) {
    return lt_layout_ranks(layout) - layout.tensor;
}

#endif
