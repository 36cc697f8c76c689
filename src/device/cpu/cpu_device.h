/* What kernels need of the CPU device beyond its table. */
#ifndef LT_DEVICE_CPU_CPU_DEVICE_H
#define LT_DEVICE_CPU_CPU_DEVICE_H

#include "base/thread_pool.h"
#include "device/device.h"

/* lt_thread_pool_run on the device's `processors` threads. */
void lt_cpu_run(lt_device *device, int count, lt_task *run, const void *job);

#endif
