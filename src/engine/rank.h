/* One process's part of an engine: its device, its share of the model, and its links to the others.
 *
 * Rank 0 schedules, for all data-parallel engines. It sends each step to the ranks of its engine, runs its
 * own part, and gets the result from the first rank of the engine's last stage. The other ranks only follow.
 *
 * Ranks start in phases, and compare notes after each, so a failure anywhere stops all of them with the same
 * error. A failure in a step is not shared: its process exits, and the launcher ends the job. A rank that
 * stops without exiting is found by comm/watchdog.h. */
#ifndef LT_ENGINE_RANK_H
#define LT_ENGINE_RANK_H

#include "comm/world.h"
#include "engine/plan.h"
#include "worker/step_queue.h"

typedef struct lt_rank {
    lt_engine_config engine_config;
    lt_runner *runner;
    lt_step_queue *step_queue;
    lt_host_blocks host_blocks; /* zero without a pool */
    lt_pool_settings pool;      /* likewise; it owns the I/O workers */

    lt_world world; /* zero for a single rank */
    lt_groups groups;
    bool started, failed_together;
    lt_buffer step_message;
    lt_message result_message;
} lt_rank;

/* Finds the other ranks, and opens the device and the groups. `rank` starts zeroed, and is to be freed
 * whatever happens. */
latens_status lt_rank_connect(lt_rank *rank, const latens_options *options, latens_error *error);

/* Calls lt_rank_connect, makes the engine config and sets the pool up. */
latens_status lt_rank_plan(lt_rank *rank, const char *model, const latens_options *options,
                           latens_error *error);

/* For lt_rank_plan, with a pool; the second only with a store. */
latens_status lt_rank_make_host_blocks(lt_rank *rank, const latens_options *options, latens_error *error);
latens_status lt_rank_start_io_workers(lt_rank *rank, const latens_options *options, latens_error *error);

/* Allocates and loads, unless `status` says that what the caller did since the plan has failed. */
latens_status lt_rank_load(lt_rank *rank, const latens_options *options, latens_status status,
                           latens_error *error);

/* On rank 0, lets the others return. After a `failed` step they may be waiting in it, so nothing that would
 * wait for them is freed, and it returns false: the rank's threads may go on using it. */
bool lt_rank_free(lt_rank *rank, bool failed);

/* Rank 0's versions of the step queue's submit, submit_masks and collect, which reach all ranks of one
 * engine. Every engine gets the same number of steps, if only empty ones. Engine 0's steps are the step
 * queue's own. A result lasts until the next call. */
latens_status lt_rank_submit(lt_rank *rank, int engine, const lt_step *step, latens_error *error);
latens_status lt_rank_submit_masks(lt_rank *rank, int engine, const lt_step *step, latens_error *error);
latens_status lt_rank_collect(lt_rank *rank, int engine, const lt_step_result **result, latens_error *error);

/* For every rank: waits for its own part of the oldest step, and starts that step's transfers. */
latens_status lt_rank_end_step(lt_rank *rank, const lt_step_result **result, latens_error *error);

/* The rank of the job that sends an engine's results to rank 0, unless it is rank 0. */
static inline int lt_reporting_rank(lt_layout layout, int engine) {
    return (engine + 1) * lt_layout_ranks(layout) - layout.tensor;
}

#endif
