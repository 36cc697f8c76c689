/* Clusters of blocks, from sm_90 on. A cluster lies within one group of multiprocessors, and the groups
 * differ from card to card, so fewer clusters run at once than a division suggests. */
#ifndef LT_DEVICE_CUDA_CLUSTERS_H
#define LT_DEVICE_CUDA_CLUSTERS_H

#include "device/device.h"

LT_BEGIN_C

enum { LT_MAX_CLUSTER_BLOCKS = 8 };

/* How many clusters of `blocks` run at once if each block takes a whole multiprocessor; at least 1. The
 * driver is asked only once for each size, and about `kernel`, which must have no limit of its own on that.
 */
int lt_cuda_clusters_at_once(lt_device *device, const void *kernel, int blocks);

LT_END_C
#endif
