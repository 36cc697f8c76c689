/* CUDA loads a kernel when it is first launched, which can hold up a request for tens of milliseconds. */
#ifndef LT_DEVICE_CUDA_PRELOAD_H
#define LT_DEVICE_CUDA_PRELOAD_H

#include "device/device.h"

LT_BEGIN_C

/* Every file of kernels puts the address of one in this section of the program. */
#define LT_KERNEL_FILES "lt_kernel_files"

/* Loads those files, and cuBLASLt's GEMMs. */
void lt_cuda_preload(lt_device *device);

LT_END_C
#endif
