/* Activations rounded to e4m3, for FP8 tensor cores. Each run of LT_BLOCK columns in a row has its own scale,
 * chosen as for weights. A row's scales follow its last element. */
#ifndef LT_KERNELS_CUDA_SM90_ROUNDING_CUH
#define LT_KERNELS_CUDA_SM90_ROUNDING_CUH

#include "kernels/cuda/common.cuh"
#include "kernels/kernels.h"

/* `width` is a multiple of 16. */
LT_DEVICE float *lt_rounded_scales(void *row, int width) {
    return (float *)((char *)row + width);
}

/* Two e4m3, the first in the low byte. Rounds to nearest and saturates; NaN stays NaN. */
LT_DEVICE uint16_t lt_pack_e4m3(float first, float second) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
}

#endif
