#include "server/workers.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

TAILQ_HEAD(job_queue, worker_job);

struct worker_pool {
    int thread_count, niceness;
    int done_fd; /* readable once a job has finished */
    struct event *done_event;

    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t changed;
    struct job_queue waiting, finished;
    bool stopping;

    pthread_t threads[]; /* [thread_count] */
};

static worker_job *pop(struct job_queue *queue) {
    worker_job *job = TAILQ_FIRST(queue);
    if (job)
        TAILQ_REMOVE(queue, job, link);
    return job;
}

static void *worker_main(void *user) {
    worker_pool *pool = user;
    /* Linux applies this to the calling thread alone. */
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + pool->niceness);
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        worker_job *job = pop(&pool->waiting);
        if (!job) {
            pthread_cond_wait(&pool->changed, &pool->lock);
            continue;
        }
        job->has_started = true;
        pthread_mutex_unlock(&pool->lock);
        job->work(job->user);
        pthread_mutex_lock(&pool->lock);
        TAILQ_INSERT_TAIL(&pool->finished, job, link);
        eventfd_write(pool->done_fd, 1);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void on_jobs_finished(evutil_socket_t fd, short what, void *user) {
    (void)what;
    worker_pool *pool = user;
    eventfd_t count;
    eventfd_read(fd, &count);
    struct job_queue finished = TAILQ_HEAD_INITIALIZER(finished);
    pthread_mutex_lock(&pool->lock);
    TAILQ_CONCAT(&finished, &pool->finished, link);
    pthread_mutex_unlock(&pool->lock);
    for (worker_job *job; (job = pop(&finished));)
        job->done(job->user);
}

worker_pool *worker_pool_create(struct event_base *base, int thread_count, int niceness) {
    worker_pool *pool = malloc(sizeof *pool + (size_t)thread_count * sizeof *pool->threads);
    if (!pool)
        return NULL;
    *pool = (worker_pool){.niceness = niceness,
                          .done_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .waiting = TAILQ_HEAD_INITIALIZER(pool->waiting),
                          .finished = TAILQ_HEAD_INITIALIZER(pool->finished)};
    if (pool->done_fd >= 0)
        pool->done_event = event_new(base, pool->done_fd, EV_READ | EV_PERSIST, on_jobs_finished, pool);
    if (pool->done_event && event_add(pool->done_event, NULL) == 0)
        while (pool->thread_count < thread_count &&
               pthread_create(&pool->threads[pool->thread_count], NULL, worker_main, pool) == 0)
            pool->thread_count++;
    if (pool->thread_count == thread_count)
        return pool;
    worker_pool_destroy(pool);
    return NULL;
}

void worker_pool_destroy(worker_pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    if (pool->done_event)
        event_free(pool->done_event);
    if (pool->done_fd >= 0)
        close(pool->done_fd);
    free(pool);
}

void worker_pool_submit(worker_pool *pool, worker_job *job) {
    pthread_mutex_lock(&pool->lock);
    job->has_started = false;
    TAILQ_INSERT_TAIL(&pool->waiting, job, link);
    pthread_cond_signal(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

bool worker_pool_withdraw(worker_pool *pool, worker_job *job) {
    pthread_mutex_lock(&pool->lock);
    bool waits = !job->has_started;
    if (waits)
        TAILQ_REMOVE(&pool->waiting, job, link);
    pthread_mutex_unlock(&pool->lock);
    return waits;
}
