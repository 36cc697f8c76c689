/* Threads that do slow work for the event loop and hand it back. */
#ifndef LT_SERVER_WORKERS_H
#define LT_SERVER_WORKERS_H

#include <event2/event.h>
#include <stdbool.h>
#include <sys/queue.h>

typedef struct worker_job {
    void *user;
    void (*work)(void *user); /* on a worker */
    void (*done)(void *user); /* afterwards, on the loop */
    bool has_started;
    TAILQ_ENTRY(worker_job) link;
} worker_job;

typedef struct worker_pool worker_pool;

/* `niceness` is added to that of the process. NULL when memory, threads or descriptors run out. */
worker_pool *worker_pool_create(struct event_base *base, int thread_count, int niceness);

/* Waits for the work in progress, and forgets every job. */
void worker_pool_destroy(worker_pool *pool);

/* Jobs start in the order given. `job` must live until its `done` is called. */
void worker_pool_submit(worker_pool *pool, worker_job *job);

/* Removes a submitted job. Returns false if it has already started. */
bool worker_pool_withdraw(worker_pool *pool, worker_job *job);

#endif
