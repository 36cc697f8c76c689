/* What the machine, and the container around this process, allow.
 *
 * `root` goes before every path under /proc and /sys: "" for the real ones. */
#ifndef LT_DEVICE_CPU_HOST_H
#define LT_DEVICE_CPU_HOST_H

#include "device/device.h"

#include <sched.h>

enum { LT_MAX_PROCESSORS = 8192, LT_MAX_NODES = 64 };

typedef struct lt_processor_set {
    cpu_set_t bits[LT_MAX_PROCESSORS / CPU_SETSIZE];
} lt_processor_set;

/* The part of a NUMA node that the process may run on. */
typedef struct lt_host_node {
    int id, cores; /* physical ones; at least 1 */
    lt_processor_set processors;
} lt_host_node;

typedef struct lt_host_nodes {
    int count;
    lt_host_node list[LT_MAX_NODES];
} lt_host_nodes;

/* The calling thread's affinity mask. */
void lt_host_allowed(lt_processor_set *allowed);

/* The nodes that have some of these processors, in order. None if the system does not describe them all. */
void lt_host_find_nodes(const char *root, const lt_processor_set *allowed, lt_host_nodes *nodes);

/* The physical cores in the affinity mask, or the control group's quota if that is less. At least 1. */
int lt_host_threads(const char *root);

/* Free memory includes the file cache that the system would give up. */
void lt_host_memory(const char *root, uint64_t *free_bytes, uint64_t *total_bytes);

void lt_host_processor_name(const char *root, char *name, size_t capacity);

/* Where there is AMX, this also asks the system to let the whole process use it. */
lt_bf16_unit lt_host_bf16_unit(void);

#endif
