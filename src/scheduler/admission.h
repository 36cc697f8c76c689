/* Which waiting requests start to run. */
#ifndef LT_SCHEDULER_ADMISSION_H
#define LT_SCHEDULER_ADMISSION_H

#include "scheduler/scheduler_state.h"

/* Admits waiting requests while there is room, and sets the `chunk` of each to the tokens that it must
 * compute. */
latens_status lt_admit_waiting(lt_scheduler *scheduler, latens_error *error);

#endif
