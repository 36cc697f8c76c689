/* The tilings for e4m3 weights, and the choice among them and Hopper's kernels. Dequantising costs
 * instructions, so tiles fit the tokens more closely than those for bf16. Shapes and thresholds were measured
 * on an H100.
 */
#include "kernels/cuda/gemm/mma.cuh"

/* Up to here time goes to reading weights, so rounding activations would gain nothing. */
enum { UNROUNDED_TOKENS = 16 };

using short_8 = tiling<LT_E4M3, 16, 8, 1024, 2, 1, 1>;
using tall_8 = tiling<LT_E4M3, 32, 8, 512, 3, 2, 1>;
using short_16 = tiling<LT_E4M3, 32, 16, 512, 2, 2, 1>;
using tall_16 = tiling<LT_E4M3, 64, 16, 256, 2, 4, 1>;
using short_32 = tiling<LT_E4M3, 32, 32, 256, 3, 2, 1>;
using short_64 = tiling<LT_E4M3, 64, 64, 128, 4, 4, 1>;
using tall_64 = tiling<LT_E4M3, 128, 64, 128, 3, 4, 2>;

static lt_gemm_kernel choose_for_experts(const lt_device *device, const lt_gemm &gemm) {
    if (gemm.tokens <= 4)
        return kernel_for<tall_8>();
    if (gemm.routing.mean_pairs <= 9 || gemm.tokens <= UNROUNDED_TOKENS)
        return kernel_for<tall_16>();
    return lt_suits_wgmma(device, gemm) ? lt_wgmma_e4m3_kernel(LT_WGMMA_ROWS) : kernel_for<tall_64>();
}

/* The shortest tile with which no multiprocessor gets two. Only the tallest serves `up`. */
static lt_gemm_kernel choose_wgmma(const lt_device *device, const lt_gemm &gemm) {
    for (int rows = LT_WGMMA_ROWS / 4; rows < LT_WGMMA_ROWS && !gemm.parts[0].up; rows *= 2)
        if (lt_count_tiles(gemm, lt_wgmma_e4m3_kernel(rows)) <= (unsigned)device->processors)
            return lt_wgmma_e4m3_kernel(rows);
    return lt_wgmma_e4m3_kernel(LT_WGMMA_ROWS);
}

lt_gemm_kernel lt_choose_e4m3_kernel(const lt_device *device, const lt_gemm &gemm) {
    if (device->batch_invariant)
        return kernel_for<short_32>();
    if (gemm.routing.pairs)
        return choose_for_experts(device, gemm);
    if (gemm.tokens <= 4)
        return kernel_for<short_8>();
    if (gemm.tokens <= 8)
        return tall_or_short<tall_8, short_8>(device, gemm);
    if (gemm.tokens <= UNROUNDED_TOKENS)
        return tall_or_short<tall_16, short_16>(device, gemm);
    if (gemm.tokens <= 32)
        return kernel_for<short_32>();
    if (lt_suits_wgmma(device, gemm))
        return choose_wgmma(device, gemm);
    bool few = 2 * lt_count_tiles(gemm, kernel_for<short_64>()) < (unsigned)device->processors;
    return few ? kernel_for<short_32>() : tall_or_short<tall_64, short_64>(device, gemm);
}
