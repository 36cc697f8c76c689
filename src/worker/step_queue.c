#include "worker/step_queue.h"

#include <pthread.h>
#include <stdlib.h>

struct lt_step_queue {
    lt_device *device;
    lt_runner *runner;
    uint64_t step_buffers;
    lt_step steps[LT_MAX_STEPS_IN_FLIGHT]; /* step n is in step buffer n % step buffers */
    uint64_t collected;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    uint64_t submitted, launched;
    bool awaits_masks; /* the step submitted last */
    bool stopping;
    latens_error failure;
};

static void wait_for_masks(void *argument) {
    lt_step_queue *p = argument;
    pthread_mutex_lock(&p->lock);
    while (p->awaits_masks && p->launched + 1 == p->submitted && !p->stopping)
        pthread_cond_wait(&p->changed, &p->lock);
    pthread_mutex_unlock(&p->lock);
}

static void *launch_steps(void *argument) {
    lt_step_queue *p = argument;
    latens_error failure = {0};
    p->device->ops->dedicate_thread(p->device);
    pthread_mutex_lock(&p->lock);
    while (!p->stopping && !failure.status) {
        if (p->launched == p->submitted) {
            pthread_cond_wait(&p->changed, &p->lock);
            continue;
        }
        int step_buffer = (int)(p->launched % p->step_buffers);
        pthread_mutex_unlock(&p->lock);
        lt_runner_launch(p->runner, step_buffer, &p->steps[step_buffer], (lt_mask_gate){wait_for_masks, p},
                         &failure);
        pthread_mutex_lock(&p->lock);
        if (failure.status)
            p->failure = failure;
        else
            p->launched++;
        pthread_cond_broadcast(&p->changed);
    }
    pthread_mutex_unlock(&p->lock);
    return NULL;
}

latens_status lt_step_queue_create(lt_device *device, lt_runner *runner, int step_buffers,
                                   lt_step_queue **step_queue, latens_error *error) {
    lt_step_queue *p = malloc(sizeof *p);
    if (!p)
        return LT_FAIL_MEMORY(error);
    *p = (lt_step_queue){.device = device,
                         .runner = runner,
                         .step_buffers = (uint64_t)step_buffers,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .changed = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&p->thread, NULL, launch_steps, p) != 0) {
        free(p);
        return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    }
    *step_queue = p;
    return LATENS_OK;
}

void lt_step_queue_destroy(lt_step_queue *step_queue) {
    if (!step_queue)
        return;
    pthread_mutex_lock(&step_queue->lock);
    step_queue->stopping = true;
    pthread_cond_broadcast(&step_queue->changed);
    pthread_mutex_unlock(&step_queue->lock);
    pthread_join(step_queue->thread, NULL);
    for (int i = 0; i < LT_MAX_STEPS_IN_FLIGHT; i++)
        lt_step_free(&step_queue->steps[i]);
    free(step_queue);
}

int lt_step_queue_in_flight(lt_step_queue *step_queue) {
    pthread_mutex_lock(&step_queue->lock);
    int count = (int)(step_queue->submitted - step_queue->collected);
    pthread_mutex_unlock(&step_queue->lock);
    return count;
}

const lt_step *lt_step_queue_oldest(const lt_step_queue *step_queue) {
    return &step_queue->steps[step_queue->collected % step_queue->step_buffers];
}

lt_step *lt_step_queue_vacant(lt_step_queue *step_queue) {
    return &step_queue->steps[step_queue->submitted % step_queue->step_buffers];
}

void lt_step_queue_submit(lt_step_queue *step_queue) {
    pthread_mutex_lock(&step_queue->lock);
    step_queue->awaits_masks = lt_step_has_masks(lt_step_queue_vacant(step_queue));
    step_queue->submitted++;
    pthread_cond_broadcast(&step_queue->changed);
    pthread_mutex_unlock(&step_queue->lock);
}

lt_step *lt_step_queue_awaiting_masks(lt_step_queue *step_queue) {
    return step_queue->awaits_masks
               ? &step_queue->steps[(step_queue->submitted - 1) % step_queue->step_buffers]
               : NULL;
}

void lt_step_queue_submit_masks(lt_step_queue *step_queue) {
    pthread_mutex_lock(&step_queue->lock);
    step_queue->awaits_masks = false;
    pthread_cond_broadcast(&step_queue->changed);
    pthread_mutex_unlock(&step_queue->lock);
}

latens_status lt_step_queue_collect(lt_step_queue *step_queue, const lt_step_result **result,
                                    latens_error *error) {
    pthread_mutex_lock(&step_queue->lock);
    while (step_queue->launched == step_queue->collected && !step_queue->failure.status)
        pthread_cond_wait(&step_queue->changed, &step_queue->lock);
    bool launched = step_queue->launched > step_queue->collected;
    pthread_mutex_unlock(&step_queue->lock);
    if (!launched)
        return LT_FAIL(error, step_queue->failure.status, "%s", step_queue->failure.message);
    return lt_runner_wait(step_queue->runner, (int)(step_queue->collected++ % step_queue->step_buffers),
                          result, error);
}
