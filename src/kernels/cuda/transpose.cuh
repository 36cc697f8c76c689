/* Transposing an 8 x 8 matrix of bf16 that a warp holds as lt_mma does. */
#ifndef LT_KERNELS_CUDA_TRANSPOSE_CUH
#define LT_KERNELS_CUDA_TRANSPOSE_CUH

#include "kernels/cuda/common.cuh"

LT_DEVICE uint32_t lt_transpose(uint32_t matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

#endif
