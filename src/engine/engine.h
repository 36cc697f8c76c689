/* The engine's state. Callers' threads leave requests and take outputs under `lock`; the loop's thread does
 * the rest. */
#ifndef LT_ENGINE_ENGINE_H
#define LT_ENGINE_ENGINE_H

#include "engine/rank.h"
#include "engine/request.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct lt_output_list {
    lt_output *first, *last;
} lt_output_list;

/* What rank 0 keeps for each data-parallel engine. Only the loop's thread uses it, except for `stats`. */
typedef struct lt_engine_core {
    lt_scheduler *scheduler;
    lt_publisher *publisher; /* or NULL */
    lt_events events;
    lt_output_list held;       /* last outputs that wait until their requests are in the store */
    latens_stats from_results; /* only the fields that steps' results give */
    lt_step remote_step;       /* holds its steps; engine 0 uses the step queue's buffers instead */
    lt_step *step;             /* the step that was scheduled last */
    bool awaits_masks;         /* the masks of `step` have not been sent */
    bool is_idle[LT_MAX_STEPS_IN_FLIGHT]; /* by step in flight: the scheduler's step was empty */
    latens_stats stats;                   /* under the engine's lock */
} lt_engine_core;

struct latens_engine {
    /* Fixed once the engine exists. */
    lt_rank rank; /* its steps belong to the loop's thread */
    latens_tokenizer *tokenizer;
    char *tokenizer_folder; /* NULL: the checkpoint's */
    lt_request_rules rules;
    latens_engine_info info;
    latens_observer observer;
    uint64_t seed;
    int output_fd;

    _Atomic uint64_t next_id;
    pthread_mutex_t mask_lock; /* guards the creation of `mask_threads` */
    lt_thread_pool *mask_threads;

    /* Only the loop's thread uses these. */
    pthread_t thread;
    bool started;
    lt_engine_core *cores;
    int core_count;
    lt_balancer balancer;
    uint64_t steps_submitted, steps_collected;
    lt_output_list unpublished;
    bool is_producer, has_warned_of_store;

    pthread_mutex_t lock; /* guards the rest, and the requests' links and `cancelled` */
    pthread_cond_t has_work, has_outputs;
    lt_request *oldest, *newest;
    lt_request *arrivals; /* the first request that has not reached a scheduler */
    uint64_t arrival_count;
    lt_request *last_cancelled; /* or NULL */
    bool has_cancellations, wants_reset, has_reports, stopping;
    lt_output_list outputs;
    latens_error failure;
    latens_error job_failure; /* what the watchdog has found */
    /* The loop is in a call that waits for other ranks. If the job fails then, the call may never return, so
     * the watchdog's thread takes the loop's place and leaves it `stranded`. */
    bool waits_for_ranks, stranded;
    bool has_ended; /* the loop has ended */
};

/* The loop's thread, whose argument is the engine. It runs until `stopping`, or until a failure, which ends
 * every request with that error. */
void *lt_engine_loop(void *argument);

/* The watchdog's handler, whose `user` is the engine. */
lt_failure_handler lt_engine_fail_job;

/* These implement the latens_ functions of the same names in latens/engine.h, which check the arguments
 * first. */
latens_status lt_engine_create(const char *model, const latens_options *options, latens_engine **engine,
                               latens_error *error);
latens_status lt_engine_follow(const char *model, const latens_options *options, latens_error *error);
void lt_engine_destroy(latens_engine *engine);
latens_status lt_engine_health(latens_engine *engine, latens_error *error);
latens_status lt_engine_submit(latens_engine *engine, const latens_request *requests, size_t count,
                               uint64_t *ids, latens_error *error);
void lt_engine_cancel(latens_engine *engine, uint64_t id);
latens_output *lt_engine_next(latens_engine *engine, int timeout_ms);
void lt_engine_stats(latens_engine *engine, int first_core, int core_count, latens_stats *stats);
void lt_engine_reset_prefix_cache(latens_engine *engine);

#endif
