#include "device/caller_device.h"

#ifndef LATENS_WITH_CUDA
latens_status lt_cuda_device_create(int ordinal, lt_device **device, latens_error *error) {
    (void)ordinal;
    *device = NULL;
    return LT_FAIL(error, LATENS_NOT_FOUND, "this build has no CUDA support; rebuild with nvcc on the PATH");
}

latens_status lt_caller_device_create(int ordinal, lt_device **device, latens_error *error) {
    return lt_cuda_device_create(ordinal, device, error);
}

int lt_cuda_device_count(void) {
    return 0;
}
#endif
