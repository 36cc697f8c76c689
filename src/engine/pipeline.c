#include "engine/pipeline.h"

#include <pthread.h>
#include <stdlib.h>

struct lt_pipeline {
    lt_device *device;
    lt_runner *runner;
    uint64_t lanes;
    lt_step steps[LT_MAX_STEPS_IN_FLIGHT]; /* step n is in lane n % lanes */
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
    lt_pipeline *p = argument;
    pthread_mutex_lock(&p->lock);
    while (p->awaits_masks && p->launched + 1 == p->submitted && !p->stopping)
        pthread_cond_wait(&p->changed, &p->lock);
    pthread_mutex_unlock(&p->lock);
}

static void *launch_steps(void *argument) {
    lt_pipeline *p = argument;
    latens_error failure = {0};
    p->device->ops->attach_thread(p->device);
    pthread_mutex_lock(&p->lock);
    while (!p->stopping && !failure.status) {
        if (p->launched == p->submitted) {
            pthread_cond_wait(&p->changed, &p->lock);
            continue;
        }
        int lane = (int)(p->launched % p->lanes);
        pthread_mutex_unlock(&p->lock);
        lt_runner_launch(p->runner, lane, &p->steps[lane], (lt_mask_gate){wait_for_masks, p}, &failure);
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

latens_status lt_pipeline_create(lt_device *device, lt_runner *runner, int lanes, lt_pipeline **pipeline,
                                 latens_error *error) {
    lt_pipeline *p = malloc(sizeof *p);
    if (!p)
        return LT_FAIL_MEMORY(error);
    *p = (lt_pipeline){.device = device,
                       .runner = runner,
                       .lanes = (uint64_t)lanes,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .changed = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&p->thread, NULL, launch_steps, p) != 0) {
        free(p);
        return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    }
    *pipeline = p;
    return LATENS_OK;
}

void lt_pipeline_destroy(lt_pipeline *pipeline) {
    if (!pipeline)
        return;
    pthread_mutex_lock(&pipeline->lock);
    pipeline->stopping = true;
    pthread_cond_broadcast(&pipeline->changed);
    pthread_mutex_unlock(&pipeline->lock);
    pthread_join(pipeline->thread, NULL);
    for (int i = 0; i < LT_MAX_STEPS_IN_FLIGHT; i++)
        lt_step_free(&pipeline->steps[i]);
    free(pipeline);
}

int lt_pipeline_in_flight(lt_pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    int count = (int)(pipeline->submitted - pipeline->collected);
    pthread_mutex_unlock(&pipeline->lock);
    return count;
}

const lt_step *lt_pipeline_oldest(const lt_pipeline *pipeline) {
    return &pipeline->steps[pipeline->collected % pipeline->lanes];
}

lt_step *lt_pipeline_vacant(lt_pipeline *pipeline) {
    return &pipeline->steps[pipeline->submitted % pipeline->lanes];
}

void lt_pipeline_submit(lt_pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    pipeline->awaits_masks = lt_step_has_masks(lt_pipeline_vacant(pipeline));
    pipeline->submitted++;
    pthread_cond_broadcast(&pipeline->changed);
    pthread_mutex_unlock(&pipeline->lock);
}

lt_step *lt_pipeline_awaiting_masks(lt_pipeline *pipeline) {
    return pipeline->awaits_masks ? &pipeline->steps[(pipeline->submitted - 1) % pipeline->lanes] : NULL;
}

void lt_pipeline_submit_masks(lt_pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    pipeline->awaits_masks = false;
    pthread_cond_broadcast(&pipeline->changed);
    pthread_mutex_unlock(&pipeline->lock);
}

latens_status lt_pipeline_collect(lt_pipeline *pipeline, const lt_step_result **result, latens_error *error) {
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->launched == pipeline->collected && !pipeline->failure.status)
        pthread_cond_wait(&pipeline->changed, &pipeline->lock);
    bool launched = pipeline->launched > pipeline->collected;
    pthread_mutex_unlock(&pipeline->lock);
    if (!launched)
        return LT_FAIL(error, pipeline->failure.status, "%s", pipeline->failure.message);
    return lt_runner_wait(pipeline->runner, (int)(pipeline->collected++ % pipeline->lanes), result, error);
}
