/* The elements of narrow cache rows (kernels/rows.h) as pairs of bf16, which hold them exactly. */
#ifndef LT_KERNELS_CUDA_NARROW_CUH
#define LT_KERNELS_CUDA_NARROW_CUH

#include "kernels/cuda/gemm/dequantize.cuh"

LT_DEVICE uint32_t lt_e8m0_twice(uint32_t byte) {
    return byte * 0x00800080u;
}

/* Codes i and i + 4 of a word of e2m1, times `scales`. */
LT_DEVICE uint32_t lt_scale_e2m1_pair(uint32_t codes, int i, uint32_t scales) {
    uint32_t fields = (codes >> 4 * i & 0x000f000fu) * 0x1040 & 0x81c081c0u;
    return lt_multiply_pairs(lt_multiply_pairs(fields, lt_powers_of_two(126, 126)), scales);
}

#endif
