/* A GPU whose stream and memory belong to the library's caller. It can queue kernels, copies and fills,
 * between `enter` and `leave`, and nothing else. Making one is legal while a graph is being captured. */
#ifndef LT_DEVICE_GUEST_H
#define LT_DEVICE_GUEST_H

#include "device/device.h"

enum { LT_GUEST_COUNTER_BYTES = 256 << 10 };

/* Fails as lt_cuda_device_create does. */
latens_status lt_guest_create(int ordinal, lt_device **device, latens_error *error);

#ifdef LATENS_WITH_CUDA
/* Makes the GPU the thread's current one. `counters` must be zeroed before a kernel that uses them. */
void lt_guest_enter(lt_device *device, void *stream, void *counters);

/* Restores the thread's GPU. Reports the first failure since `enter`, which then does not stick. */
latens_status lt_guest_leave(lt_device *device, latens_error *error);
#endif

#endif
