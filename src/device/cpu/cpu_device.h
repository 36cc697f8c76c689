/* What kernels need of the CPU device beyond its table. */
#ifndef LT_DEVICE_CPU_CPU_DEVICE_H
#define LT_DEVICE_CPU_CPU_DEVICE_H

#include "base/thread_pool.h"
#include "device/device.h"

typedef struct lt_cpu_options {
    int threads;      /* 0 takes an equal part of what affinity and container limits allow */
    int index, count; /* among the devices that share the same cores */
    const char *root; /* as in host.h */
} lt_cpu_options;

/* lt_cpu_device_create, for one of several ranks on a machine. */
latens_status lt_cpu_device_create_shared(lt_cpu_options options, lt_device **device, latens_error *error);

/* lt_thread_pool_run on the device's `processors` threads. */
void lt_cpu_run(lt_device *device, int count, lt_task *run, const void *job);

#endif
