/* The engine's loop: take in what callers left, keep the pipeline full, and hand out the oldest step's
 * tokens. Data-parallel engines go in step: whenever one has work, all get a step. */
#include "engine/engine.h"

#include "engine/beam_search.h"

#include <sys/eventfd.h>

static void append_outputs(lt_output_list *list, lt_output *first, lt_output *last) {
    *(list->last ? &list->last->next : &list->first) = first;
    list->last = last;
}

static lt_engine_core *core_of(latens_engine *engine, const lt_request *request) {
    return &engine->cores[lt_request_engine(request)];
}

static double next_deadline(const latens_engine *engine) {
    double deadline = INFINITY;
    for (int i = 0; i < engine->core_count; i++)
        deadline = fmin(deadline, lt_scheduler_next_deadline(engine->cores[i].scheduler));
    return deadline;
}

/* The functions down to `publish` are called with the lock held. */

static void retire(latens_engine *engine, lt_request *request) {
    if (request->sequence && !engine->failure.status)
        lt_scheduler_finish(core_of(engine, request)->scheduler, request->sequence);
    if (request->beam_sequence && !engine->failure.status)
        lt_scheduler_finish(core_of(engine, request)->scheduler, request->beam_sequence);
    *(request->previous ? &request->previous->next : &engine->oldest) = request->next;
    *(request->next ? &request->next->previous : &engine->newest) = request->previous;
    if (engine->last_cancelled == request)
        engine->last_cancelled = NULL;
    lt_request_destroy(request);
}

/* Ends a request early, with `error`, or as cancelled if that is NULL. */
static void abandon(latens_engine *engine, lt_request *request, const latens_error *error) {
    lt_output *output = lt_request_abandon(request, error);
    append_outputs(&engine->unpublished, output, output);
    retire(engine, request);
}

static void take_arrivals(latens_engine *engine) {
    for (int i = 0; engine->wants_reset && i < engine->core_count; i++)
        lt_scheduler_reset_prefix_cache(engine->cores[i].scheduler);
    for (lt_request *request = engine->arrivals, *next; request; request = next) {
        latens_error error;
        next = request->next;
        if (lt_request_start(request, &engine->balancer, &error) != LATENS_OK)
            abandon(engine, request, &error);
    }
    for (lt_request *request = engine->oldest, *next;
         request && (engine->has_cancellations || engine->stopping); request = next) {
        next = request->next;
        if (request->cancelled || engine->stopping)
            abandon(engine, request, NULL);
    }
    engine->arrivals = NULL;
    engine->arrival_count = 0;
    engine->wants_reset = engine->has_cancellations = engine->has_reports = false;
}

static void refresh_stats(const latens_engine *engine, lt_engine_core *core) {
    if (!engine->failure.status)
        lt_scheduler_stats(core->scheduler, &core->stats);
    core->stats.experts_read = core->from_results.experts_read;
    core->stats.compute_nanoseconds = core->from_results.compute_nanoseconds;
    core->stats.graph_captures = core->from_results.graph_captures;
    core->stats.longest_capture_nanoseconds = core->from_results.longest_capture_nanoseconds;
}

/* Refreshes an engine's statistics, publishes its KV events, and releases the outputs whose saves have ended.
 * When the loop `has_ended`, it releases all of them. */
static void update_core(latens_engine *engine, lt_engine_core *core, bool has_ended) {
    refresh_stats(engine, core);
    lt_publish_events(core->publisher, &core->events);
    for (lt_output *output; (output = core->held.first);) {
        if (output->saves > core->stats.pool_saves_ended && !has_ended)
            break;
        core->held = output->next ? (lt_output_list){output->next, core->held.last} : (lt_output_list){0};
        output->next = NULL;
        append_outputs(&engine->unpublished, output, output);
    }
}

/* Statistics go out with the outputs, so a caller who has seen a request end finds it counted. */
static void publish(latens_engine *engine) {
    for (int i = 0; i < engine->core_count; i++)
        update_core(engine, &engine->cores[i], false);
    if (!engine->unpublished.first)
        return;
    if (!engine->outputs.first)
        eventfd_write(engine->output_fd, 1);
    append_outputs(&engine->outputs, engine->unpublished.first, engine->unpublished.last);
    engine->unpublished = (lt_output_list){0};
    pthread_cond_broadcast(&engine->has_outputs);
}

/* Ends every request, with `error` if that has a status. With the lock held. */
static void end_all(latens_engine *engine, const latens_error *error) {
    engine->failure = *error;
    engine->arrival_count = 0;
    for (lt_request *request = engine->oldest, *next; request; request = next) {
        next = request->next;
        abandon(engine, request, error->status ? error : NULL);
    }
    for (int i = 0; i < engine->core_count; i++)
        update_core(engine, &engine->cores[i], true);
    publish(engine);
    if (error->status) /* an idle server must hear of it too */
        eventfd_write(engine->output_fd, 1);
}

void lt_engine_fail_job(void *user, const latens_error *failure) {
    latens_engine *engine = user;
    pthread_mutex_lock(&engine->lock);
    engine->job_failure = *failure;
    engine->stranded = engine->waits_for_ranks;
    if (engine->stranded)
        end_all(engine, failure);
    pthread_cond_broadcast(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
}

static latens_status set_waiting(latens_engine *engine, bool waits, latens_status status,
                                 latens_error *error) {
    pthread_mutex_lock(&engine->lock);
    if (engine->job_failure.status) {
        *error = engine->job_failure;
        status = error->status;
    }
    engine->waits_for_ranks = waits && status == LATENS_OK;
    pthread_mutex_unlock(&engine->lock);
    return status;
}

/* LT_TRY for a call that may wait for other ranks, and touches no request. */
#define TRY_WITH_RANKS(engine, call, error)                  \
    do {                                                     \
        LT_TRY(set_waiting(engine, true, LATENS_OK, error)); \
        LT_TRY(set_waiting(engine, false, call, error));     \
    } while (0)

/* Sends the masks that can be written now. *sent_all is false while a step still waits for its own. */
static latens_status send_masks(latens_engine *engine, bool *sent_all, latens_error *error) {
    *sent_all = true;
    for (int i = 0; i < engine->core_count; i++) {
        lt_engine_core *core = &engine->cores[i];
        if (core->awaits_masks && lt_scheduler_can_write_masks(core->scheduler)) {
            lt_scheduler_write_masks(core->scheduler, core->step, engine->mask_threads);
            core->awaits_masks = false;
            TRY_WITH_RANKS(engine, lt_rank_submit_masks(&engine->rank, i, core->step, error), error);
        }
        *sent_all &= !core->awaits_masks;
    }
    return LATENS_OK;
}

static latens_status schedule(latens_engine *engine, bool *has_work, latens_error *error) {
    *has_work = false;
    for (int i = 0; i < engine->core_count; i++) {
        lt_engine_core *core = &engine->cores[i];
        core->step = i ? &core->remote_step : lt_step_queue_vacant(engine->rank.step_queue);
        LT_TRY(lt_scheduler_schedule(core->scheduler, core->step, error));
        bool is_idle = lt_step_is_empty(core->step);
        core->is_idle[engine->steps_submitted % LT_MAX_STEPS_IN_FLIGHT] = is_idle;
        core->awaits_masks = lt_step_has_masks(core->step);
        *has_work |= !is_idle;
    }
    return LATENS_OK;
}

/* Submits steps until the pipeline is full or no engine has work. A step that waits for its masks holds up
 * the next. */
static latens_status fill_pipeline(latens_engine *engine, latens_error *error) {
    uint64_t most = (uint64_t)lt_steps_in_flight(&engine->rank.engine_config.limits);
    for (bool sent_masks, has_work;; engine->steps_submitted++) {
        LT_TRY(send_masks(engine, &sent_masks, error));
        if (!sent_masks || engine->steps_submitted - engine->steps_collected == most)
            return LATENS_OK;
        LT_TRY(schedule(engine, &has_work, error));
        if (!has_work)
            return LATENS_OK;
        for (int i = 0; i < engine->core_count; i++)
            TRY_WITH_RANKS(engine, lt_rank_submit(&engine->rank, i, engine->cores[i].step, error), error);
    }
}

/* Queues a request's last output. For a producer, or a request that awaits the store, the output is held
 * until the request's rows can be read there. */
static void end_request(latens_engine *engine, lt_request *request, lt_output *last) {
    lt_engine_core *core = core_of(engine, request);
    bool is_held = engine->is_producer || request->input->settings.awaits_store;
    if (is_held && !(engine->rank.pool.io_workers && engine->rank.pool.saves) &&
        !engine->has_warned_of_store) {
        lt_log(&engine->observer, LATENS_LOG_WARNING,
               "a request is to be decoded elsewhere, but no store is written, so its prompt will be "
               "computed twice; give both servers the same --kv-pool");
        engine->has_warned_of_store = true;
    }
    pthread_mutex_lock(&engine->lock);
    retire(engine, request);
    refresh_stats(engine, core);
    last->saves = core->stats.pool_saves_begun;
    pthread_mutex_unlock(&engine->lock);
    append_outputs(is_held ? &core->held : &engine->unpublished, last, last);
}

/* Returns whether the output has ended its request, which is then gone. */
static bool hand_out(latens_engine *engine, lt_request *request, lt_output *output) {
    if (output->output.finish)
        end_request(engine, request, output);
    else
        append_outputs(&engine->unpublished, output, output);
    return output->output.finish;
}

static void deliver_to_beams(latens_engine *engine, lt_request *request, const lt_sequence_update *update) {
    lt_request_input *input = request->input;
    if (!lt_beam_search_take(input->beams, request, update, core_of(engine, request)->scheduler))
        return;
    input->holders++;
    for (int32_t i = 0; i < LT_MAX(input->settings.n, 1); i++)
        for (lt_request *reply; (reply = *lt_beam_search_reply(input->beams, i));)
            hand_out(engine, reply, lt_beam_search_next_output(input->beams, reply));
    lt_request_input_release(input);
}

/* Makes an output for each token of the update, so that a reply ends at the same token with and without
 * drafting. */
static latens_status deliver(latens_engine *engine, lt_sequence_update *update, latens_error *error) {
    lt_request *request = update->user;
    if (request->input->beams) {
        deliver_to_beams(engine, request, update);
        return LATENS_OK;
    }
    for (lt_output *output; (output = lt_request_advance(request, update)) &&
                            !hand_out(engine, request, output) && update->more;)
        LT_TRY(lt_scheduler_accept(core_of(engine, request)->scheduler, request->sequence, update, error));
    return LATENS_OK;
}

static void count_result(latens_stats *stats, const lt_step_result *result) {
    stats->experts_read = result->experts_read;
    stats->compute_nanoseconds += (uint64_t)(1e9 * result->seconds);
    stats->graph_captures += (uint64_t)result->captures;
    stats->longest_capture_nanoseconds =
        LT_MAX(stats->longest_capture_nanoseconds, (uint64_t)(1e9 * result->capture_seconds));
}

static latens_status complete_step(latens_engine *engine, int number, latens_error *error) {
    lt_engine_core *core = &engine->cores[number];
    const lt_step_result *result;
    lt_sequence_update *updates;
    size_t count;
    TRY_WITH_RANKS(engine, lt_rank_collect(&engine->rank, number, &result, error), error);
    count_result(&core->from_results, result);
    if (core->is_idle[engine->steps_collected % LT_MAX_STEPS_IN_FLIGHT])
        return LATENS_OK;
    if (!result->captures)
        lt_scheduler_time_step(core->scheduler, result->seconds);
    LT_TRY(lt_scheduler_complete(core->scheduler, result->samples, &updates, &count, error));
    for (size_t i = 0; i < count; i++)
        LT_TRY(deliver(engine, &updates[i], error));
    return LATENS_OK;
}

/* Submits what steps it can, and completes the oldest. Sets *idle if none is in flight. */
static latens_status take_turn(latens_engine *engine, bool *idle, latens_error *error) {
    LT_TRY(fill_pipeline(engine, error));
    *idle = engine->steps_collected == engine->steps_submitted;
    pthread_mutex_lock(&engine->lock); /* a step can be long: show what it is running */
    publish(engine);
    pthread_mutex_unlock(&engine->lock);
    for (int i = 0; !*idle && i < engine->core_count; i++)
        LT_TRY(complete_step(engine, i, error));
    engine->steps_collected += !*idle;
    return LATENS_OK;
}

/* Sleeps until a caller, an I/O worker or a deadline needs the loop. Call it with the lock held. */
static latens_status wait_for_work(latens_engine *engine, bool saw_stop, latens_error *error) {
    double deadline = next_deadline(engine);
    if (engine->job_failure.status) {
        *error = engine->job_failure;
        return error->status;
    }
    if (engine->arrivals || engine->has_cancellations || engine->wants_reset || engine->has_reports ||
        (engine->stopping && (!saw_stop || isinf(deadline))))
        return LATENS_OK;
    if (isinf(deadline) && engine->oldest)
        return LT_FAIL(error, LATENS_INTERNAL, "the scheduler has requests but no step for them");
    struct timespec time = lt_timespec_of(fmin(deadline, lt_now() + 3600));
    pthread_cond_clockwait(&engine->has_work, &engine->lock, CLOCK_MONOTONIC, &time);
    return LATENS_OK;
}

/* On stopping, the loop cancels every request, and goes on until the pool has handed its last saves to the
 * I/O workers. */
void *lt_engine_loop(void *argument) {
    latens_engine *engine = argument;
    latens_error error = {0};
    lt_device *device = engine->rank.engine_config.device;
    device->ops->attach_thread(device);
    pthread_mutex_lock(&engine->lock);
    for (bool done = false; !error.status && !done;) {
        bool idle = false, saw_stop = engine->stopping;
        take_arrivals(engine);
        publish(engine);
        pthread_mutex_unlock(&engine->lock);
        take_turn(engine, &idle, &error);
        pthread_mutex_lock(&engine->lock);
        if (!idle || error.status)
            continue;
        done = saw_stop && isinf(next_deadline(engine));
        wait_for_work(engine, saw_stop, &error);
    }
    if (!engine->stranded)
        end_all(engine, &error);
    engine->has_ended = true;
    pthread_cond_broadcast(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}
