/* The steps in flight. A thread of its own launches them, so that the engine prepares the next step and hands
 * out the last one's tokens while the CPU computes, or while a long step is queued on the GPU. One thread
 * submits steps, and it or one other collects them. */
#ifndef LT_WORKER_STEP_QUEUE_H
#define LT_WORKER_STEP_QUEUE_H

#include "worker/runner.h"

typedef struct lt_step_queue lt_step_queue;

latens_status lt_step_queue_create(lt_device *device, lt_runner *runner, int step_buffers,
                                   lt_step_queue **step_queue, latens_error *error);

void lt_step_queue_destroy(lt_step_queue *step_queue);

int lt_step_queue_in_flight(lt_step_queue *step_queue);

/* While fewer than `step_buffers` are in flight: fill in the vacant step, then submit it. */
lt_step *lt_step_queue_vacant(lt_step_queue *step_queue);
void lt_step_queue_submit(lt_step_queue *step_queue);

/* The step submitted last, if it waits for its masks; otherwise NULL. Write them and say so before submitting
 * another. Only for the thread that submits. */
lt_step *lt_step_queue_awaiting_masks(lt_step_queue *step_queue);
void lt_step_queue_submit_masks(lt_step_queue *step_queue);

const lt_step *lt_step_queue_oldest(const lt_step_queue *step_queue);

/* Waits for the oldest step. Its result lasts until the next submission. */
latens_status lt_step_queue_collect(lt_step_queue *step_queue, const lt_step_result **result,
                                    latens_error *error);

#endif
