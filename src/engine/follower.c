/* A rank other than 0. The caller's thread receives steps as soon as they are sent, the step queue's launches
 * them, and a third waits for each to end. A failure anywhere goes through the watchdog, which ends the
 * caller's waits. */
#include "engine/engine.h"
#include "scheduler/step_message.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

typedef struct follower {
    lt_rank rank;
    sem_t vacancies; /* step buffers that hold no step */
    sem_t arrivals;  /* steps submitted and not collected, and at last one more for the end */
} follower;

static void wait_on(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) /* a signal came */
        continue;
}

static latens_status receive_masks(follower *f, lt_step *step, lt_message *message, latens_error *error) {
    LT_TRY(lt_world_receive(&f->rank.world, 0, message, error));
    size_t words = message->count / sizeof *step->masks.items;
    if (!LT_VEC_RESERVE(&step->masks, words))
        return LT_FAIL_MEMORY(error);
    memcpy(step->masks.items, message->items, words * sizeof *step->masks.items);
    step->masks.count = words;
    lt_step_queue_submit_masks(f->rank.step_queue);
    return LATENS_OK;
}

/* An empty message is the last. */
static latens_status receive_steps(follower *f, lt_message *message, latens_error *error) {
    lt_rank *rank = &f->rank;
    for (;;) {
        LT_TRY(lt_world_receive(&rank->world, 0, message, error));
        if (!message->count)
            return LATENS_OK;
        wait_on(&f->vacancies);
        LT_TRY(lt_watchdog_check(rank->world.watchdog, error));
        LT_TRY(lt_step_decode(message->items, message->count, lt_step_queue_vacant(rank->step_queue), error));
        lt_step_queue_submit(rank->step_queue);
        sem_post(&f->arrivals);
        lt_step *masked = lt_step_queue_awaiting_masks(rank->step_queue);
        if (masked)
            LT_TRY(receive_masks(f, masked, message, error));
    }
}

static latens_status complete_steps(follower *f, latens_error *error) {
    lt_rank *rank = &f->rank;
    for (wait_on(&f->arrivals); lt_step_queue_in_flight(rank->step_queue); wait_on(&f->arrivals)) {
        size_t bytes =
            lt_step_result_bytes(&rank->engine_config.limits, lt_step_queue_oldest(rank->step_queue));
        const lt_step_result *result;
        LT_TRY(lt_rank_end_step(rank, &result, error));
        lt_layout layout = rank->engine_config.layout;
        if (rank->world.rank == lt_reporting_rank(layout, layout.engine))
            LT_TRY(lt_world_send(&rank->world, 0, result, bytes, error));
        sem_post(&f->vacancies);
    }
    return LATENS_OK;
}

static void *run_completer(void *argument) {
    follower *f = argument;
    latens_error error;
    if (complete_steps(f, &error) != LATENS_OK)
        lt_watchdog_fail(f->rank.world.watchdog, &error);
    return NULL;
}

static void wake_receiver(void *user, const latens_error *failure) {
    (void)failure;
    sem_post(&((follower *)user)->vacancies);
}

static latens_status follow(follower *f, const char *model, const latens_options *options,
                            latens_error *error) {
    pthread_t completer;
    LT_TRY(lt_rank_plan(&f->rank, model, options, error));
    LT_TRY(lt_rank_load(&f->rank, options, LATENS_OK, error));
    sem_init(&f->vacancies, 0, (unsigned)lt_steps_in_flight(&f->rank.engine_config.limits));
    sem_init(&f->arrivals, 0, 0);
    lt_watchdog_set_handler(f->rank.world.watchdog, wake_receiver, f);
    if (pthread_create(&completer, NULL, run_completer, f) != 0)
        return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    lt_message message = {0};
    latens_status status = receive_steps(f, &message, error);
    free(message.items);
    LT_TRY(status);
    sem_post(&f->arrivals);
    pthread_join(completer, NULL);
    return lt_watchdog_check(f->rank.world.watchdog, error);
}

latens_status lt_engine_follow(const char *model, const latens_options *options, latens_error *error) {
    follower *f = calloc(1, sizeof *f);
    if (!f)
        return LT_FAIL_MEMORY(error);
    latens_error cause;
    latens_status status = follow(f, model, options, &cause);
    bool alone = status != LATENS_OK && !f->rank.failed_together; /* otherwise rank 0 has the error */
    if (alone)
        lt_error_set(error, status, "", "rank %d: %s", f->rank.world.rank, cause.message);
    if (lt_rank_free(&f->rank, alone))
        free(f);
    return alone ? status : LATENS_OK;
}
