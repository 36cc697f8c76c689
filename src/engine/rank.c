/* A running rank: handing steps to the others, collecting their results, and stopping. */
#include "engine/rank.h"

#include "scheduler/step_message.h"

#include <stdlib.h>

static latens_status tell_followers(lt_rank *rank, int engine, const void *message, size_t bytes,
                                    latens_error *error) {
    int ranks = lt_layout_ranks(rank->engine_config.layout);
    for (int r = LT_MAX(engine * ranks, 1); r < (engine + 1) * ranks; r++)
        LT_TRY(lt_world_send(&rank->world, r, message, bytes, error));
    return LATENS_OK;
}

bool lt_rank_free(lt_rank *rank, bool failed) {
    lt_watchdog_set_handler(rank->world.watchdog, NULL, NULL);
    if (rank->world.comm && (rank->started ? failed : !rank->failed_together)) {
        lt_watchdog_stop(rank->world.watchdog);
        return false;
    }
    lt_watchdog_watch(rank->world.watchdog, (lt_groups){0});
    lt_buffer_free(&rank->step_message);
    free(rank->result_message.items);
    for (int engine = 0;
         rank->started && rank->world.rank == 0 && engine < rank->engine_config.layout.engines; engine++)
        tell_followers(rank, engine, "", 0, NULL);
    lt_step_queue_destroy(rank->step_queue);
    if (rank->engine_config.device)
        rank->engine_config.device->ops->attach_thread(rank->engine_config.device);
    lt_io_workers_destroy(rank->pool.io_workers);
    lt_runner_destroy(rank->runner);
    lt_host_blocks_free(&rank->host_blocks);
    lt_groups_close(&rank->groups);
    lt_engine_config_free(&rank->engine_config);
    lt_world_leave(&rank->world);
    return true;
}

latens_status lt_rank_submit(lt_rank *rank, int engine, const lt_step *step, latens_error *error) {
    lt_buffer *message = &rank->step_message;
    if (rank->world.comm) {
        LT_TRY(lt_step_encode(step, message, error));
        LT_TRY(tell_followers(rank, engine, message->data, message->length, error));
    }
    if (engine == 0)
        lt_step_queue_submit(rank->step_queue);
    return LATENS_OK;
}

latens_status lt_rank_submit_masks(lt_rank *rank, int engine, const lt_step *step, latens_error *error) {
    if (engine == 0)
        lt_step_queue_submit_masks(rank->step_queue);
    return tell_followers(rank, engine, step->masks.items, step->masks.count * sizeof *step->masks.items,
                          error);
}

latens_status lt_rank_end_step(lt_rank *rank, const lt_step_result **result, latens_error *error) {
    const lt_step *step = lt_step_queue_oldest(rank->step_queue);
    LT_TRY(lt_step_queue_collect(rank->step_queue, result, error));
    return rank->pool.io_workers ? lt_io_workers_dispatch(rank->pool.io_workers, &step->pool, error)
                                 : LATENS_OK;
}

latens_status lt_rank_collect(lt_rank *rank, int engine, const lt_step_result **result, latens_error *error) {
    if (engine == 0)
        LT_TRY(lt_rank_end_step(rank, result, error));
    int reporter = lt_reporting_rank(rank->engine_config.layout, engine);
    if (reporter) {
        LT_TRY(lt_world_receive(&rank->world, reporter, &rank->result_message, error));
        *result = (const lt_step_result *)rank->result_message.items;
    }
    return LATENS_OK;
}
