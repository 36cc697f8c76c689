/* The engine's loop: take in what callers left, keep the pipeline full, and hand out the oldest step's
 * tokens. */
#include "engine/engine.h"

#include <sys/eventfd.h>

static void append_outputs(lt_output_list *list, lt_output *first, lt_output *last) {
    *(list->last ? &list->last->next : &list->first) = first;
    list->last = last;
}

/* The functions down to `publish` are called with the lock held. */

static void retire(latens_engine *engine, lt_job *job) {
    if (job->request && !engine->failure.status)
        lt_scheduler_finish(engine->scheduler, job->request);
    *(job->previous ? &job->previous->next : &engine->oldest) = job->next;
    *(job->next ? &job->next->previous : &engine->newest) = job->previous;
    lt_job_destroy(job);
}

/* `error` is NULL for a cancellation. */
static void abandon(latens_engine *engine, lt_job *job, const latens_error *error) {
    lt_output *output = lt_job_abandon(job, error);
    append_outputs(&engine->unpublished, output, output);
    retire(engine, job);
}

static void take_arrivals(latens_engine *engine) {
    if (engine->wants_reset)
        lt_scheduler_reset_prefix_cache(engine->scheduler);
    for (lt_job *job = engine->arrivals, *next; job; job = next) {
        latens_error error;
        next = job->next;
        if (lt_job_start(job, engine->scheduler, &error) != LATENS_OK)
            abandon(engine, job, &error);
    }
    for (lt_job *job = engine->oldest, *next; job && (engine->has_cancellations || engine->stopping);
         job = next) {
        next = job->next;
        if (job->cancelled || engine->stopping)
            abandon(engine, job, NULL);
    }
    engine->arrivals = NULL;
    engine->arrival_count = 0;
    engine->wants_reset = engine->has_cancellations = engine->has_reports = false;
}

/* Statistics go out with the outputs, so a caller who has seen a request end finds it counted. */
static void publish(latens_engine *engine) {
    if (!engine->failure.status)
        lt_scheduler_stats(engine->scheduler, &engine->stats);
    engine->stats.experts_read = engine->experts_read;
    for (lt_output *output; (output = engine->held.first);) {
        if (output->saves > engine->stats.pool_saves_ended)
            break;
        engine->held = output->next ? (lt_output_list){output->next, engine->held.last} : (lt_output_list){0};
        output->next = NULL;
        append_outputs(&engine->unpublished, output, output);
    }
    if (!engine->unpublished.first)
        return;
    if (!engine->outputs.first)
        eventfd_write(engine->output_fd, 1);
    append_outputs(&engine->outputs, engine->unpublished.first, engine->unpublished.last);
    engine->unpublished = (lt_output_list){0};
    pthread_cond_broadcast(&engine->has_outputs);
}

/* A step that waits for its masks holds up the next. */
static latens_status fill_pipeline(latens_engine *engine, latens_error *error) {
    lt_pipeline *pipeline = engine->rank.pipeline;
    for (;;) {
        lt_step *step = lt_pipeline_awaiting_masks(pipeline);
        if (step && !lt_scheduler_can_write_masks(engine->scheduler))
            return LATENS_OK;
        if (step) {
            lt_scheduler_write_masks(engine->scheduler, step, engine->mask_threads);
            LT_TRY(lt_rank_submit_masks(&engine->rank, error));
        }
        if (lt_pipeline_in_flight(pipeline) == lt_steps_in_flight(&engine->rank.blueprint.limits))
            return LATENS_OK;
        step = lt_pipeline_vacant(pipeline);
        LT_TRY(lt_scheduler_schedule(engine->scheduler, step, error));
        if (lt_step_is_empty(step))
            return LATENS_OK;
        LT_TRY(lt_rank_submit(&engine->rank, error));
    }
}

/* Whoever has a producer's reply can count on finding the request in the store. */
static void end_job(latens_engine *engine, lt_job *job, lt_output *last) {
    pthread_mutex_lock(&engine->lock);
    retire(engine, job);
    lt_scheduler_stats(engine->scheduler, &engine->stats);
    last->saves = engine->stats.pool_saves_begun;
    pthread_mutex_unlock(&engine->lock);
    append_outputs(engine->is_producer ? &engine->held : &engine->unpublished, last, last);
}

/* An output for each token, so that a reply ends at the same one with and without guesses. */
static latens_status deliver(latens_engine *engine, lt_request_update *update, latens_error *error) {
    lt_job *job = update->user;
    for (lt_output *output; (output = lt_job_advance(job, update));) {
        if (output->output.finish)
            end_job(engine, job, output);
        else
            append_outputs(&engine->unpublished, output, output);
        if (output->output.finish || !update->more)
            break;
        LT_TRY(lt_scheduler_accept(engine->scheduler, job->request, update, error));
    }
    return LATENS_OK;
}

static latens_status complete_step(latens_engine *engine, latens_error *error) {
    const lt_step_result *result;
    lt_request_update *updates;
    size_t count;
    LT_TRY(lt_rank_collect(&engine->rank, &result, error));
    LT_TRY(lt_scheduler_complete(engine->scheduler, result->draws, &updates, &count, error));
    engine->experts_read = result->experts_read;
    for (size_t i = 0; i < count; i++)
        LT_TRY(deliver(engine, &updates[i], error));
    return LATENS_OK;
}

/* Without a step in flight, it is *idle. */
static latens_status take_turn(latens_engine *engine, bool *idle, latens_error *error) {
    LT_TRY(fill_pipeline(engine, error));
    *idle = !lt_pipeline_in_flight(engine->rank.pipeline);
    pthread_mutex_lock(&engine->lock); /* a step can be long: show what it is running */
    publish(engine);
    pthread_mutex_unlock(&engine->lock);
    return *idle ? LATENS_OK : complete_step(engine, error);
}

/* With the lock held. */
static latens_status wait_for_work(latens_engine *engine, latens_error *error) {
    double deadline = lt_scheduler_next_deadline(engine->scheduler);
    if (engine->arrivals || engine->has_cancellations || engine->wants_reset || engine->has_reports ||
        engine->stopping)
        return LATENS_OK;
    if (isinf(deadline) && engine->oldest)
        return LT_FAIL(error, LATENS_INTERNAL, "the scheduler has requests but no step for them");
    struct timespec time = lt_timespec_of(fmin(deadline, lt_now() + 3600));
    pthread_cond_clockwait(&engine->has_work, &engine->lock, CLOCK_MONOTONIC, &time);
    return LATENS_OK;
}

/* On stopping it cancels every job, and goes on until the pool has handed its last saves to the couriers. */
void *lt_engine_loop(void *argument) {
    latens_engine *engine = argument;
    latens_error error = {0};
    lt_device *device = engine->rank.blueprint.device;
    device->ops->attach_thread(device);
    pthread_mutex_lock(&engine->lock);
    for (bool idle = false, last_turn = false; !error.status && !(last_turn && idle);) {
        last_turn = engine->stopping;
        take_arrivals(engine);
        publish(engine);
        pthread_mutex_unlock(&engine->lock);
        take_turn(engine, &idle, &error);
        pthread_mutex_lock(&engine->lock);
        if (idle && !error.status)
            wait_for_work(engine, &error);
    }
    engine->failure = error;
    engine->arrival_count = 0;
    for (lt_job *job = engine->oldest, *next; job; job = next) {
        next = job->next;
        abandon(engine, job, error.status ? &error : NULL);
    }
    if (engine->held.first)
        append_outputs(&engine->unpublished, engine->held.first, engine->held.last);
    engine->held = (lt_output_list){0};
    publish(engine);
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}
