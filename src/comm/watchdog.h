/* Finds out that a job has failed where its own calls would wait for ever: a rank has stopped without dying,
 * or NCCL has lost a link.
 *
 * A thread on each rank sends heartbeats, so a long step is no silence. Rank 0 listens for all the others,
 * and they for rank 0. The first failure sticks: it is reported once, and ends every wait on MPI. A wait on a
 * GPU cannot be ended, so whoever is told must not count on the thread that runs the steps. */
#ifndef LT_COMM_WATCHDOG_H
#define LT_COMM_WATCHDOG_H

#include "comm/group.h"

/* A single rank has none, so all functions but lt_watchdog_fail take NULL. */
typedef struct lt_watchdog lt_watchdog;

/* `timeout` is the silence, in seconds, that fails the job; 0 for none. */
latens_status lt_watchdog_start(const lt_world *world, double timeout, lt_watchdog **watchdog,
                                latens_error *error);

/* Ends the heartbeats. The other functions still work. */
void lt_watchdog_stop(lt_watchdog *watchdog);
void lt_watchdog_destroy(lt_watchdog *watchdog);

/* Sets the groups that the watchdog polls for failures. They must stay open until the next call replaces
 * them. */
void lt_watchdog_watch(lt_watchdog *watchdog, lt_groups groups);

/* The handler is told of the failure, at once if there is one already. It may be NULL, and may not call the
 * watchdog. */
typedef void lt_failure_handler(void *user, const latens_error *failure);
void lt_watchdog_set_handler(lt_watchdog *watchdog, lt_failure_handler *handler, void *user);

void lt_watchdog_fail(lt_watchdog *watchdog, const latens_error *failure);
latens_status lt_watchdog_check(lt_watchdog *watchdog, latens_error *error);

#endif
