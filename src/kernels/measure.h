/* Timing work on a device, and the hardware limits that benchmarks quote beside their figures. */
#ifndef LT_KERNELS_MEASURE_H
#define LT_KERNELS_MEASURE_H

#include "kernels/scratch.h"

enum { LT_MAX_REPLAYS = 1000 };

/* The median time of what `queue` queues, replayed as a graph where the device has them, each time after its
 * caches were flushed. A GPU rests first, because a clock lowered by its power limit would carry over from
 * the measurement before. */
latens_status lt_measure_cold(lt_device *device, void (*queue)(void *work), void *work, int replays,
                              double *seconds, latens_error *error);

/* The best of several passes over a buffer far larger than any cache, in bytes a second. */
latens_status lt_measure_read_bandwidth(lt_device *device, double *bandwidth, latens_error *error);

/* Measures the bytes a second of one large copy from staging memory. */
latens_status lt_measure_upload_rate(lt_device *device, double *rate, latens_error *error);

/* The best of several large matrix products, in operations a second. */
latens_status lt_measure_product_rate(lt_device *device, lt_target target, double *rate, latens_error *error);

#endif
