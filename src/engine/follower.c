/* A rank other than 0. One thread receives steps as soon as they are sent, the pipeline's launches them, and
 * the caller's waits for each to end. */
#include "engine/rank.h"
#include "engine/step_message.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

typedef struct follower {
    lt_rank rank;
    sem_t vacancies;      /* lanes that hold no step */
    sem_t arrivals;       /* steps submitted and not collected, and at last one more for the end */
    latens_error failure; /* of the receiving thread */
} follower;

static void wait_on(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) /* a signal came */
        continue;
}

static latens_status receive_masks(follower *f, lt_step *step, lt_message *message) {
    LT_TRY(lt_world_receive(&f->rank.world, 0, message, &f->failure));
    size_t words = message->count / sizeof *step->masks.items;
    if (!LT_VEC_RESERVE(&step->masks, words))
        return LT_FAIL_MEMORY(&f->failure);
    memcpy(step->masks.items, message->items, words * sizeof *step->masks.items);
    step->masks.count = words;
    return LATENS_OK;
}

/* An empty message is the last. */
static latens_status receive_steps(follower *f, lt_message *message) {
    lt_rank *rank = &f->rank;
    for (;;) {
        LT_TRY(lt_world_receive(&rank->world, 0, message, &f->failure));
        if (!message->count)
            return LATENS_OK;
        wait_on(&f->vacancies);
        LT_TRY(
            lt_step_decode(message->items, message->count, lt_pipeline_vacant(rank->pipeline), &f->failure));
        lt_pipeline_submit(rank->pipeline);
        sem_post(&f->arrivals);
        lt_step *masked = lt_pipeline_awaiting_masks(rank->pipeline);
        if (!masked)
            continue;
        latens_status status = receive_masks(f, masked, message);
        lt_pipeline_submit_masks(rank->pipeline); /* or a failure would leave the step waiting for ever */
        LT_TRY(status);
    }
}

static void *run_receiver(void *argument) {
    follower *f = argument;
    lt_message message = {0};
    receive_steps(f, &message);
    free(message.items);
    sem_post(&f->arrivals);
    return NULL;
}

static latens_status complete_steps(follower *f, latens_error *error) {
    lt_rank *rank = &f->rank;
    for (wait_on(&f->arrivals); lt_pipeline_in_flight(rank->pipeline); wait_on(&f->arrivals)) {
        size_t bytes = lt_step_result_bytes(
            lt_step_result_count(lt_pipeline_oldest(rank->pipeline), &rank->blueprint.limits));
        const lt_step_result *result;
        LT_TRY(lt_rank_end_step(rank, &result, error));
        if (rank->world.rank == lt_reporting_rank(rank->blueprint.layout))
            LT_TRY(lt_world_send(&rank->world, 0, result, bytes, error));
        sem_post(&f->vacancies);
    }
    return f->failure.status ? LT_FAIL(error, f->failure.status, "%s", f->failure.message) : LATENS_OK;
}

static latens_status follow(follower *f, const char *model, const latens_options *options,
                            latens_error *error) {
    pthread_t receiver;
    LT_TRY(lt_rank_plan(&f->rank, model, options, error));
    LT_TRY(lt_rank_load(&f->rank, options, LATENS_OK, error));
    sem_init(&f->vacancies, 0, (unsigned)lt_steps_in_flight(&f->rank.blueprint.limits));
    sem_init(&f->arrivals, 0, 0);
    if (pthread_create(&receiver, NULL, run_receiver, f) != 0)
        return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    LT_TRY(complete_steps(f, error));
    pthread_join(receiver, NULL);
    return LATENS_OK;
}

int32_t latens_launched_rank(void) {
    int rank, size;
    lt_launcher_says(&rank, &size);
    return size > 1 ? rank : -1;
}

latens_status latens_engine_follow(const char *model, const latens_options *options, latens_error *error) {
    if (latens_launched_rank() < 1 || latens_options_ranks(options) == 1)
        return LT_FAIL(error, LATENS_INVALID,
                       "only the ranks after the first of an engine with several can follow it");
    follower *f = calloc(1, sizeof *f);
    if (!f)
        return LT_FAIL_MEMORY(error);
    latens_error cause;
    latens_status status = follow(f, model, options, &cause);
    if (status != LATENS_OK && !f->rank.failed_together) /* the other threads may still be using `f` */
        return LT_FAIL(error, status, "rank %d: %s", f->rank.world.rank, cause.message);
    lt_rank_free(&f->rank, false);
    free(f);
    return LATENS_OK;
}
