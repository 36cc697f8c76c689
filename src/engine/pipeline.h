/* The steps in flight. A thread of its own launches them, so that the engine prepares the next step and hands
 * out the last one's tokens while the CPU computes, or while a long step is queued on the GPU. One thread
 * submits steps, and it or one other collects them. */
#ifndef LT_ENGINE_PIPELINE_H
#define LT_ENGINE_PIPELINE_H

#include "engine/runner.h"

typedef struct lt_pipeline lt_pipeline;

latens_status lt_pipeline_create(lt_device *device, lt_runner *runner, int lanes, lt_pipeline **pipeline,
                                 latens_error *error);

void lt_pipeline_destroy(lt_pipeline *pipeline);

int lt_pipeline_in_flight(lt_pipeline *pipeline);

/* While fewer than `lanes` are in flight: fill in the vacant step, then submit it. */
lt_step *lt_pipeline_vacant(lt_pipeline *pipeline);
void lt_pipeline_submit(lt_pipeline *pipeline);

/* The step submitted last, if it waits for its masks; otherwise NULL. Write them and say so before submitting
 * another. Only for the thread that submits. */
lt_step *lt_pipeline_awaiting_masks(lt_pipeline *pipeline);
void lt_pipeline_submit_masks(lt_pipeline *pipeline);

const lt_step *lt_pipeline_oldest(const lt_pipeline *pipeline);

/* Waits for the oldest step. Its result lasts until the next submission. */
latens_status lt_pipeline_collect(lt_pipeline *pipeline, const lt_step_result **result, latens_error *error);

#endif
