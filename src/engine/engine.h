/* The engine's state. Callers' threads leave jobs and take outputs under `lock`; the loop's thread does the
 * rest. */
#ifndef LT_ENGINE_ENGINE_H
#define LT_ENGINE_ENGINE_H

#include "engine/job.h"
#include "engine/rank.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct lt_output_list {
    lt_output *first, *last;
} lt_output_list;

struct latens_engine {
    /* Fixed once the engine exists. */
    lt_rank rank; /* but for its steps, which are the loop's */
    latens_tokenizer *tokenizer;
    lt_job_rules rules;
    latens_engine_info info;
    latens_observer observer;
    uint64_t seed;
    int output_fd;

    _Atomic uint64_t next_id;
    pthread_mutex_t index_lock; /* guards the making of rules.token_index, and of these */
    lt_thread_pool *mask_threads;

    /* The loop's. */
    pthread_t thread;
    bool started;
    lt_scheduler *scheduler;
    lt_output_list unpublished;
    bool is_producer;
    lt_output_list held; /* a producer's last outputs, until their requests are in the store */
    uint64_t experts_read;

    pthread_mutex_t lock; /* guards the rest, and the jobs' links and `cancelled` */
    pthread_cond_t has_work, has_outputs;
    lt_job *oldest, *newest;
    lt_job *arrivals; /* it and those after it have not reached the scheduler */
    uint64_t arrival_count;
    bool has_cancellations, wants_reset, has_reports, stopping;
    lt_output_list outputs;
    latens_stats stats;
    latens_error failure;
};

/* The loop's thread, whose argument is the engine. It runs until `stopping`, or until a failure, which ends
 * every job with that error. */
void *lt_engine_loop(void *argument);

#endif
