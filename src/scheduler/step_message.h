/* A step as bytes, for the other ranks. All run the same program on the same kind of processor. */
#ifndef LT_SCHEDULER_STEP_MESSAGE_H
#define LT_SCHEDULER_STEP_MESSAGE_H

#include "scheduler/step.h"

/* Replaces the buffer's content. */
latens_status lt_step_encode(const lt_step *step, lt_buffer *message, latens_error *error);

/* Overwrites `step`. */
latens_status lt_step_decode(const char *message, size_t bytes, lt_step *step, latens_error *error);

#endif
