#include "base/thread_pool.h"

#include "base/util.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Long enough to bridge the gaps between the jobs of a forward pass, and short enough that a waiting thread
 * soon gives its processor to a descheduled one that holds a task. */
static const double SPIN_SECONDS = 100e-6;

enum { CACHE_LINE = 64, PAUSES_PER_CLOCK_READ = 32, STOP = -1 };

/* A number that threads wait on. Whoever changes it makes a system call only if someone sleeps. */
typedef struct counter {
    alignas(CACHE_LINE) atomic_int value;
    atomic_int sleepers;
} counter;

typedef struct worker {
    lt_thread_pool *pool;
    pthread_t handle;
    int index;
} worker;

struct lt_thread_pool {
    counter unclaimed;  /* tasks, or STOP */
    counter unfinished; /* tasks */
    /* The job. It cannot end while a claimed task is unfinished, so these are read only after a claim. */
    lt_task *run;
    const void *job;
    int count;

    int worker_count;
    worker *workers;
};

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool spin_while_equal(counter *watched, int value) {
    double deadline = lt_now() + SPIN_SECONDS;
    do {
        for (int i = 0; i < PAUSES_PER_CLOCK_READ; i++) {
            if (atomic_load(&watched->value) != value)
                return true;
            pause_briefly();
        }
    } while (lt_now() < deadline);
    return false;
}

/* May return early, so callers look again. */
static void wait_while_equal(counter *watched, int value) {
    if (spin_while_equal(watched, value))
        return;
    atomic_fetch_add(&watched->sleepers, 1);
    syscall(SYS_futex, &watched->value, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
    atomic_fetch_sub(&watched->sleepers, 1);
}

static void wake(counter *watched, int threads) {
    if (atomic_load(&watched->sleepers))
        syscall(SYS_futex, &watched->value, FUTEX_WAKE_PRIVATE, threads, NULL, NULL, 0);
}

static void run_unclaimed_tasks(lt_thread_pool *pool, int thread) {
    int left = atomic_load(&pool->unclaimed.value);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed.value, &left, left - 1))
            continue;
        pool->run(pool->job, pool->count - left, thread);
        if (atomic_fetch_sub(&pool->unfinished.value, 1) == 1)
            wake(&pool->unfinished, 1);
        left = atomic_load(&pool->unclaimed.value);
    }
}

static void *work(void *argument) {
    const worker *self = argument;
    while (atomic_load(&self->pool->unclaimed.value) != STOP) {
        run_unclaimed_tasks(self->pool, self->index);
        wait_while_equal(&self->pool->unclaimed, 0);
    }
    return NULL;
}

int lt_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* a fault that is blocked would bypass the program's handler */
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return failure;
}

/* 0, or the error number of the first failure. */
static int start_workers(lt_thread_pool *pool, int count) {
    int failure = 0;
    while (pool->worker_count < count && !failure) {
        worker *next = &pool->workers[pool->worker_count];
        *next = (worker){.pool = pool, .index = pool->worker_count + 1};
        failure = lt_start_thread(&next->handle, work, next);
        pool->worker_count += !failure;
    }
    return failure;
}

latens_status lt_thread_pool_create(int threads, lt_thread_pool **pool, latens_error *error) {
    lt_thread_pool *created = aligned_alloc(alignof(lt_thread_pool), sizeof *created);
    if (!created)
        return LT_FAIL_MEMORY(error);
    *created = (lt_thread_pool){.workers = calloc((size_t)threads, sizeof(worker))};
    if (!created->workers) {
        free(created);
        return LT_FAIL_MEMORY(error);
    }
    int failure = start_workers(created, threads - 1);
    if (failure) {
        lt_thread_pool_destroy(created);
        return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start %d threads: %s; ask for fewer", threads,
                       strerror(failure));
    }
    *pool = created;
    return LATENS_OK;
}

void lt_thread_pool_destroy(lt_thread_pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->unclaimed.value, STOP);
    wake(&pool->unclaimed, INT_MAX);
    for (int i = 0; i < pool->worker_count; i++)
        pthread_join(pool->workers[i].handle, NULL);
    free(pool->workers);
    free(pool);
}

int lt_thread_pool_size(const lt_thread_pool *pool) {
    return pool->worker_count + 1;
}

pthread_t lt_thread_pool_handle(const lt_thread_pool *pool, int thread) {
    return pool->workers[thread - 1].handle;
}

void lt_thread_pool_run(lt_thread_pool *pool, int count, lt_task *run, const void *job) {
    if (count <= 1 || !pool->worker_count) {
        for (int task = 0; task < count; task++)
            run(job, task, 0);
        return;
    }
    pool->run = run;
    pool->job = job;
    pool->count = count;
    atomic_store(&pool->unfinished.value, count);
    atomic_store(&pool->unclaimed.value, count);
    wake(&pool->unclaimed, count - 1);
    run_unclaimed_tasks(pool, 0);
    for (int left; (left = atomic_load(&pool->unfinished.value)) != 0;)
        wait_while_equal(&pool->unfinished, left);
}
