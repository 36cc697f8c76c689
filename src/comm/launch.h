/* Starting the ranks of one machine through Open MPI's mpirun. */
#ifndef LT_COMM_LAUNCH_H
#define LT_COMM_LAUNCH_H

#include "base/status.h"

/* Implements latens_launch_ranks. */
latens_status lt_launch_ranks(int ranks, const char *const *command, latens_error *error);

#endif
