/* The tilings for bf16 weights. */
#include "kernels/cuda/gemm/mma.cuh"

lt_gemm_kernel lt_mma_gemm_kernel(lt_mma_tile tile) {
    switch (tile) {
    case LT_MMA_8_TOKENS:
        return kernel_for<tiling<LT_BF16, 16, 8, 512, 3, 1, 1>>();
    case LT_MMA_8_TOKENS_DEEP:
        return kernel_for<tiling<LT_BF16, 16, 8, 512, 4, 1, 1>>();
    case LT_MMA_16_TOKENS:
        return kernel_for<tiling<LT_BF16, 32, 16, 256, 2, 2, 1>>();
    case LT_MMA_16_TOKENS_DEEP:
        return kernel_for<tiling<LT_BF16, 16, 16, 512, 3, 1, 1>>();
    case LT_MMA_64_TOKENS:
        return kernel_for<tiling<LT_BF16, 64, 64, 128, 3, 2, 2>>();
    default:
        return kernel_for<tiling<LT_BF16, 128, 128, 64, 3, 2, 4>>();
    }
}
