/* The tilings for grouped weights, and the choice among them and Hopper's kernel. With four bits
 * instructions are the limit before memory is, so tiles fit the tokens closely, even where that reads a
 * weight twice. Shapes and thresholds were measured on an H100. */
#include "kernels/cuda/gemm/mma.cuh"

template <lt_dtype CODES> struct tilings {
    static constexpr bool NARROW = CODES == LT_INT4; /* smaller stages, so one more */
    using short_8 = tiling<CODES, 16, 8, 1024, 2, 1, 1>;
    using middle_8 = std::conditional_t<NARROW, tiling<CODES, 32, 8, 512, 4, 2, 1>, short_8>;
    using tall_8 = tiling<CODES, 64, 8, 256, 3 + NARROW, 4, 1>;
    using tall_16 = tiling<CODES, 64, 16, 256, 2 + NARROW, 4, 1>;
    using tall_64 = tiling<CODES, 128, 64, 128, 2 + NARROW, 4, 2>;
};

static bool suits_wgmma(const lt_device *device, const lt_gemm &gemm) {
    lt_weight weight = gemm.parts[0].weight;
    return lt_suits_wgmma(device, gemm) && weight.dtype != LT_E4M3_CODE && !lt_has_zero_points(weight) &&
           !lt_is_nvfp4(weight);
}

static float tiles_per_processor(const lt_device *device, const lt_gemm &gemm, lt_gemm_kernel kernel) {
    return (float)lt_count_tiles(gemm, kernel) / (float)device->processors;
}

template <typename T> static lt_gemm_kernel choose_for_experts(const lt_device *device, const lt_gemm &gemm) {
    int mean = gemm.routing.mean_pairs;
    if (gemm.tokens <= 8 && tiles_per_processor(device, gemm, kernel_for<typename T::tall_8>()) < 4)
        return kernel_for<typename T::middle_8>();
    if (mean <= (T::NARROW ? 6 : 3))
        return kernel_for<typename T::tall_8>();
    if (mean <= 10)
        return kernel_for<typename T::tall_16>();
    return suits_wgmma(device, gemm) ? lt_wgmma_grouped_kernel() : kernel_for<typename T::tall_64>();
}

/* The largest tile of which there are enough. */
template <typename T> static lt_gemm_kernel choose(const lt_device *device, const lt_gemm &gemm) {
    auto enough = [&](lt_gemm_kernel kernel, float tiles) {
        return tiles_per_processor(device, gemm, kernel) >= tiles;
    };
    if (device->batch_invariant)
        return kernel_for<typename T::tall_16>();
    if (gemm.routing.pairs)
        return choose_for_experts<T>(device, gemm);
    if (gemm.norm.weight) /* no other tiling fuses it */
        return kernel_for<typename T::short_8>();
    if (gemm.tokens > 16 && suits_wgmma(device, gemm) && enough(lt_wgmma_grouped_kernel(), 0.2f))
        return lt_wgmma_grouped_kernel();
    if (gemm.tokens > 32 && enough(kernel_for<typename T::tall_64>(), 0.9f))
        return kernel_for<typename T::tall_64>();
    if (gemm.tokens > 8 && enough(kernel_for<typename T::tall_16>(), 3))
        return kernel_for<typename T::tall_16>();
    if (enough(kernel_for<typename T::tall_8>(), 1.5f))
        return kernel_for<typename T::tall_8>();
    return gemm.tokens > 8 ? kernel_for<typename T::middle_8>() : kernel_for<typename T::short_8>();
}

lt_gemm_kernel lt_choose_grouped_kernel(const lt_device *device, const lt_gemm &gemm) {
    return gemm.parts[0].weight.dtype < LT_INT4 ? choose<tilings<LT_INT8>>(device, gemm)
                                                : choose<tilings<LT_INT4>>(device, gemm);
}
