/* A request's dealings with the pool. Without a pool these do nothing, and no request waits. */
#ifndef LT_SCHEDULER_POOL_H
#define LT_SCHEDULER_POOL_H

#include "scheduler/scheduler_state.h"

/* A cheap test that returns false while lt_sequence_meet_pool is sure to return false. */
bool lt_sequence_may_meet_pool(lt_scheduler *scheduler, const lt_sequence *sequence);

/* Starts or goes on with the request's prefetch, and returns false while that waits. Otherwise it sets *reach
 * to the pool's resume point, which is at least `from`, the prefix tree's. */
bool lt_sequence_meet_pool(lt_scheduler *scheduler, lt_sequence *sequence, int32_t from, int32_t *reach);

/* Counts the request's cached tokens beyond the `local` ones, by tier. */
void lt_sequence_count_pool_hit(lt_scheduler *scheduler, const lt_sequence *sequence, int32_t local);

/* Adds the restore of the request's pool hit to the step being made, unless that has been done. */
latens_status lt_sequence_restore(lt_scheduler *scheduler, lt_sequence *sequence, latens_error *error);

/* Offers the pool what a running request has committed. Call it after each commit, and when it `ends`. */
void lt_sequence_offer(lt_scheduler *scheduler, lt_sequence *sequence, bool ends);

#endif
