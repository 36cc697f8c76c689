/* The hardware limit that benchmarks quote beside their figures. */
#ifndef LT_KERNELS_MEASURE_H
#define LT_KERNELS_MEASURE_H

#include "device/device.h"

/* The best of several passes over a buffer far larger than any cache, in bytes a second. */
latens_status lt_measure_read_bandwidth(lt_device *device, double *bandwidth, latens_error *error);

#endif
