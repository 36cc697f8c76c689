#include "comm/watchdog.h"

#include "comm/mpi/plugin.h"
#include "comm/world.h"

#include <pthread.h>
#include <stdlib.h>

static const double LONGEST_TICK_SECONDS = 0.25;

struct lt_watchdog {
    const lt_world *world;
    double timeout;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t stop;
    bool stopped;
    lt_groups groups;
    lt_failure_handler *handler;
    void *user;
    latens_error failure;
    double silence[]; /* of each rank, in seconds */
};

/* Called with the lock held. The handler runs before waits are abandoned, so it learns the real cause first.
 */
static void fail(lt_watchdog *w, const latens_error *failure) {
    if (w->failure.status)
        return;
    w->failure = *failure;
    if (w->handler)
        w->handler(w->user, failure);
    w->world->mpi->abandon(w->world->comm);
}

/* Silence is counted in ticks, not read off the clock, so that pausing the whole job is harmless. */
static latens_status exchange_heartbeats(lt_watchdog *w, double tick, latens_error *error) {
    const lt_world *world = w->world;
    int first = world->rank == 0, end = world->rank == 0 ? world->size : 1, code = 0;
    for (int peer = first; peer < end && !code; peer++) {
        w->silence[peer] += tick;
        code = world->mpi->send_heartbeat(world->comm, peer);
    }
    for (int peer; !code && !(code = world->mpi->take_heartbeat(world->comm, &peer)) && peer >= 0;)
        w->silence[peer] = 0;
    if (code)
        return lt_mpi_error(world, code, error);
    for (int peer = first; peer < end && w->timeout > 0; peer++)
        if (w->silence[peer] > w->timeout)
            return LT_FAIL(error, LATENS_IO, "rank %d has shown no sign of life for %g s (--rank-timeout)",
                           peer, w->timeout);
    return LATENS_OK;
}

static void *watch(void *argument) {
    lt_watchdog *w = argument;
    double tick = w->timeout > 0 ? LT_MIN(w->timeout / 10, LONGEST_TICK_SECONDS) : LONGEST_TICK_SECONDS;
    pthread_mutex_lock(&w->lock);
    while (!w->stopped && !w->failure.status) {
        latens_error error;
        if (exchange_heartbeats(w, tick, &error) != LATENS_OK ||
            lt_groups_poll(&w->groups, &error) != LATENS_OK)
            fail(w, &error);
        struct timespec next = lt_timespec_of(lt_now() + tick);
        while (!w->stopped && pthread_cond_clockwait(&w->stop, &w->lock, CLOCK_MONOTONIC, &next) == 0)
            continue;
    }
    pthread_mutex_unlock(&w->lock);
    return NULL;
}

latens_status lt_watchdog_start(const lt_world *world, double timeout, lt_watchdog **watchdog,
                                latens_error *error) {
    lt_watchdog *w = calloc(1, sizeof *w + (size_t)world->size * sizeof *w->silence);
    if (!w)
        return LT_FAIL_MEMORY(error);
    *w = (lt_watchdog){.world = world,
                       .timeout = timeout,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .stop = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&w->thread, NULL, watch, w) != 0) {
        free(w);
        return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    }
    *watchdog = w;
    return LATENS_OK;
}

void lt_watchdog_stop(lt_watchdog *watchdog) {
    if (!watchdog)
        return;
    pthread_mutex_lock(&watchdog->lock);
    bool was_running = !watchdog->stopped;
    watchdog->stopped = true;
    pthread_cond_signal(&watchdog->stop);
    pthread_mutex_unlock(&watchdog->lock);
    if (was_running)
        pthread_join(watchdog->thread, NULL);
}

void lt_watchdog_destroy(lt_watchdog *watchdog) {
    lt_watchdog_stop(watchdog);
    free(watchdog);
}

void lt_watchdog_watch(lt_watchdog *watchdog, lt_groups groups) {
    if (!watchdog)
        return;
    pthread_mutex_lock(&watchdog->lock);
    watchdog->groups = groups;
    pthread_mutex_unlock(&watchdog->lock);
}

void lt_watchdog_set_handler(lt_watchdog *watchdog, lt_failure_handler *handler, void *user) {
    if (!watchdog)
        return;
    pthread_mutex_lock(&watchdog->lock);
    watchdog->handler = handler;
    watchdog->user = user;
    if (handler && watchdog->failure.status)
        handler(user, &watchdog->failure);
    pthread_mutex_unlock(&watchdog->lock);
}

void lt_watchdog_fail(lt_watchdog *watchdog, const latens_error *failure) {
    pthread_mutex_lock(&watchdog->lock);
    fail(watchdog, failure);
    pthread_mutex_unlock(&watchdog->lock);
}

latens_status lt_watchdog_check(lt_watchdog *watchdog, latens_error *error) {
    if (!watchdog)
        return LATENS_OK;
    pthread_mutex_lock(&watchdog->lock);
    latens_status status = watchdog->failure.status;
    if (status && error)
        *error = watchdog->failure;
    pthread_mutex_unlock(&watchdog->lock);
    return status;
}
