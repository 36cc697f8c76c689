/* A GPU whose stream and memory belong to the library's caller. It can queue kernels, copies and fills,
 * between `enter` and `leave`, and nothing else. Making one is legal while a graph is being captured. */
#ifndef LT_DEVICE_CALLER_DEVICE_H
#define LT_DEVICE_CALLER_DEVICE_H

#include "device/device.h"

enum { LT_CALLER_DEVICE_COUNTER_BYTES = 256 << 10 };

/* Fails as lt_cuda_device_create does. */
latens_status lt_caller_device_create(int ordinal, lt_device **device, latens_error *error);

#endif
