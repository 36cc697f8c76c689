#include "kernels/kernels.h"

const lt_kernels *lt_device_kernels(const lt_device *device) {
#ifdef LATENS_WITH_CUDA
    if (device->kind == LT_DEVICE_CUDA)
        return lt_cuda_kernels();
#endif
    (void)device;
    return lt_cpu_kernels();
}
