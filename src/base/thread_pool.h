/* Threads that share out the tasks of one job at a time.
 *
 * Tasks are claimed one by one, and the caller takes part. A job waits for its tasks and not for the threads,
 * so a thread that is asleep or descheduled between tasks delays nobody. */
#ifndef LT_BASE_THREAD_POOL_H
#define LT_BASE_THREAD_POOL_H

#include "base/status.h"

#include <pthread.h>

typedef struct lt_thread_pool lt_thread_pool;

/* `thread` is below the pool's size, and no two tasks that run at once have the same. The caller's is 0. */
typedef void lt_task(const void *job, int task, int thread);

/* `threads` is at least 1, and counts the caller. The new threads block all signals but SIGBUS. */
latens_status lt_thread_pool_create(int threads, lt_thread_pool **pool, latens_error *error);
void lt_thread_pool_destroy(lt_thread_pool *pool);
int lt_thread_pool_size(const lt_thread_pool *pool);
/* Of a thread other than the caller's. */
pthread_t lt_thread_pool_handle(const lt_thread_pool *pool, int thread);

/* Runs tasks 0 to count - 1, which start in that order, and returns when all are done. One thread at a time
 * may call this, and a task may not. */
void lt_thread_pool_run(lt_thread_pool *pool, int count, lt_task *run, const void *job);

/* pthread_create, for a thread that blocks all signals but SIGBUS. Returns 0 or the error number. */
int lt_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

#endif
