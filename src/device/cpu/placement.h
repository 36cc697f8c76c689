/* Where a device's threads and memory go on a machine with several NUMA nodes.
 *
 * Ranks that share the same cores divide the nodes, so each reads only local memory. A device with several
 * nodes interleaves its memory over them, since any thread may claim any task, and gives each node threads in
 * proportion to its cores. */
#ifndef LT_DEVICE_CPU_PLACEMENT_H
#define LT_DEVICE_CPU_PLACEMENT_H

#include "device/cpu/host.h"

#include <pthread.h>

/* Leaves the nodes of device `index` of the `count` that share them. They are divided only into equal parts,
 * and otherwise every device keeps all. Leaves none if there are not several to choose from. */
void lt_keep_share_of_nodes(lt_host_nodes *nodes, int index, int count);

/* The node of one of `threads`. There must be some. */
const lt_host_node *lt_node_of_thread(const lt_host_nodes *nodes, int thread, int threads);

/* These return false if the system refuses. */
bool lt_bind_thread(pthread_t thread, const lt_host_node *node);
/* For whole pages that have not been touched. A full node spills into others. A policy that the process was
 * started with, as by numactl, is left to decide. */
bool lt_place_memory(const lt_host_nodes *nodes, void *pages, size_t bytes);

#endif
