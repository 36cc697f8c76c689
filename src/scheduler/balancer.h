/* Chooses the data-parallel engine for each request: the one that holds its longest prefix, weighed against
 * load and free memory. The schedulers' thread drives it. */
#ifndef LT_SCHEDULER_BALANCER_H
#define LT_SCHEDULER_BALANCER_H

#include "scheduler/scheduler.h"

/* The last two count tokens. */
enum { LT_LOAD_REQUESTS, LT_LOAD_PROMPT, LT_LOAD_COMPUTED, LT_LOAD_MEASURES };

typedef struct lt_engine_load {
    double by[LT_LOAD_MEASURES];
} lt_engine_load;

/* Ready for use when zeroed. */
typedef struct lt_balancer {
    int count;
    lt_scheduler *schedulers[LT_MAX_ENGINES];
    lt_engine_load loads[LT_MAX_ENGINES]; /* that each was given lately */
    double allowance; /* tokens of hits that may be given up for even loads; it can be negative */
} lt_balancer;

/* Adds an engine's scheduler, which is borrowed. All schedulers must have the same config. */
static inline void lt_balancer_add(lt_balancer *balancer, lt_scheduler *scheduler) {
    balancer->schedulers[balancer->count++] = scheduler;
}

/* Returns the engine to whose scheduler the caller must add the request. That is `wanted`, unless `wanted` is
 * -1. Sets the spec's shared_count. */
int lt_balancer_route(lt_balancer *balancer, lt_sequence_spec *spec, int wanted);

#endif
