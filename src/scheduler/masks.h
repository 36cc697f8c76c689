/* A constrained request's masks. */
#ifndef LT_SCHEDULER_MASKS_H
#define LT_SCHEDULER_MASKS_H

#include "scheduler/scheduler_state.h"

/* Makes room for the masks of the samples that have just been written for `scheduled`. */
latens_status lt_sequence_emit_masks(const lt_sequence *sequence, lt_scheduled_sequence *scheduled,
                                     lt_step *step, latens_error *error);

#endif
