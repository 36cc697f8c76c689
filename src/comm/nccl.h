/* Groups over NCCL, which is loaded when needed. */
#ifndef LT_COMM_NCCL_H
#define LT_COMM_NCCL_H

#include "comm/group.h"

latens_status lt_nccl_check_support(latens_error *error);

/* NCCL refuses two ranks on one GPU unless they seem to be on different machines. This makes them seem so,
 * through the process's environment. Collectives then take milliseconds. */
void lt_nccl_share_gpu(int rank);

/* The ranks of `hosts` call this together. It connects them, so that NCCL's buffers exist before the memory
 * plan is made. Whatever the status, *group is either unchanged or a new group that has `hosts`. */
latens_status lt_nccl_group_open(lt_group *hosts, lt_device *device, lt_group **group, latens_error *error);

#endif
