/* What the machine, and the container around this process, allow.
 *
 * `root` goes before every path under /proc and /sys: "" for the real ones. */
#ifndef LT_DEVICE_CPU_HOST_H
#define LT_DEVICE_CPU_HOST_H

#include "device/device.h"

/* The physical cores in the affinity mask, or the control group's quota if that is less. At least 1. */
int lt_host_threads(const char *root);

/* Free memory includes the file cache that the system would give up. */
void lt_host_memory(const char *root, uint64_t *free_bytes, uint64_t *total_bytes);

void lt_host_processor_name(const char *root, char *name, size_t capacity);

/* Where there is AMX, this also asks the system to let the whole process use it. */
lt_bf16_unit lt_host_bf16_unit(void);

#endif
