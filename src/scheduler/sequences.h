/* Moving a request between the scheduler's queues. */
#ifndef LT_SCHEDULER_SEQUENCES_H
#define LT_SCHEDULER_SEQUENCES_H

#include "scheduler/scheduler_state.h"

/* Gives a batch slot to a waiting request whose lease is open at `position`. */
void lt_sequence_start(lt_scheduler *scheduler, lt_sequence *sequence, int32_t position);

/* Moves the request to `phase`. A running one loses its batch slot, its lease and its parts in flight. */
void lt_sequence_stop(lt_scheduler *scheduler, lt_sequence *sequence, lt_phase phase);

#endif
