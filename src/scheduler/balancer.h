/* Chooses the data-parallel engine for each request: the one that holds its longest prefix, weighed against
 * load. The schedulers' thread drives it. */
#ifndef LT_SCHEDULER_BALANCER_H
#define LT_SCHEDULER_BALANCER_H

#include "scheduler/scheduler.h"

/* Ready for use when zeroed. */
typedef struct lt_balancer {
    int count;
    lt_scheduler *schedulers[LT_MAX_ENGINES];
    double recent_work[LT_MAX_ENGINES]; /* each engine's recent work, in tokens computed; it decays */
} lt_balancer;

/* Adds an engine's scheduler, which is borrowed. All schedulers must have the same config. */
static inline void lt_balancer_add(lt_balancer *balancer, lt_scheduler *scheduler) {
    balancer->schedulers[balancer->count++] = scheduler;
}

/* Returns the engine to whose scheduler the caller must add the request. That is `wanted`, unless `wanted` is
 * -1. */
int lt_balancer_route(lt_balancer *balancer, const lt_sequence_spec *spec, int wanted);

#endif
