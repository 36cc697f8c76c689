/* The CUDA device, as its kernels' launchers see it. */
#ifndef LT_DEVICE_CUDA_CUDA_DEVICE_H
#define LT_DEVICE_CUDA_CUDA_DEVICE_H

#include "device/device.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

LT_BEGIN_C

enum { LT_CUDA_COUNTERS = 1 << 16 };

typedef struct lt_cuda_blas lt_cuda_blas;

typedef struct lt_cuda_device {
    lt_device base;
    cudaStream_t stream;
    int max_shared_bytes; /* that one block may have */
    /* [LT_CUDA_COUNTERS] on the device, for blocks to count each other. Any kernel may use any of them after
     * its dependency wait, finds them zero, and leaves them zero. */
    unsigned *counters;
    bool next_launch_waits; /* the next kernel may not start before the last has ended */
    lt_cuda_blas *blas;     /* NULL without cuBLASLt */
} lt_cuda_device;

static inline lt_cuda_device *lt_cuda(lt_device *device) {
    return (lt_cuda_device *)device;
}

/* Each keeps the device's first failure for `check` and `wait` to report. `what` is a string literal. The
 * first returns whether `result` is success. */
bool lt_cuda_note(lt_device *device, cudaError_t result, const char *what);
void lt_cuda_fail(lt_device *device, const char *what, const char *reason);

/* A function of the driver, as it was in a version of CUDA such as 12040; or NULL. */
void *lt_cuda_driver_function(const char *name, unsigned version);

/* Lets `kernel` have `bytes` of dynamic shared memory. */
void lt_cuda_allow_shared(lt_device *device, const void *kernel, size_t bytes);

/* A bf16 tensor for the bulk copy engine of sm_90. Dimension 0 is contiguous, and elements outside the
 * tensor read as zero. */
typedef struct lt_cuda_tensor {
    const void *data;
    int rank;
    uint64_t sizes[5];
    uint64_t stride_bytes[4]; /* of dimensions 1 and up: multiples of 16 */
    uint32_t box[5];          /* what one copy moves */
    CUtensorMapSwizzle swizzle;
    bool wide_fetches; /* the L2 cache fetches 256 bytes at a time, not 128 */
} lt_cuda_tensor;

/* On failure it fails the device and returns false. */
bool lt_cuda_tensor_map(lt_device *device, const lt_cuda_tensor *tensor, CUtensorMap *map);

LT_END_C
#endif
