/* Writing a request's part of a step. */
#ifndef LT_SCHEDULER_STEPS_H
#define LT_SCHEDULER_STEPS_H

#include "scheduler/scheduler_state.h"

/* Appends the request's next `chunk` tokens, and its draft tokens, to the step being made. */
latens_status lt_sequence_emit(lt_scheduler *scheduler, lt_sequence *sequence, lt_step *step,
                               latens_error *error);

#endif
