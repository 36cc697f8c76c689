/* The tilings for int8, int4 and MXFP4 weights, and the choice among them and Hopper's kernel. Shapes and
 * thresholds were measured on an H100. */
#include "kernels/cuda/product_mma.cuh"

template <lt_dtype CODES> struct tilings {
    static constexpr int EXTRA = CODES == LT_INT4; /* stages, since they are smaller */
    using short_8 = tiling<CODES, 16, 8, 1024, 2, 1, 1>;
    using tall_8 = tiling<CODES, 64, 8, 256, 3 + EXTRA, 4, 1>;
    using short_16 = tiling<CODES, 32, 16, 512, 2, 2, 1>;
    using tall_64 = tiling<CODES, 128, 64, 128, 2 + EXTRA, 4, 2>;
};

template <typename T>
static lt_product_kernel choose_for_experts(const lt_device *device, const lt_product &product) {
    int mean = product.routing.mean_pairs;
    if (product.tokens == 1)
        return kernel_for<typename T::short_8>();
    if (mean <= 9)
        return kernel_for<typename T::tall_8>();
    return mean > 12 && lt_suits_wgmma(device, product) ? lt_wgmma_grouped_kernel()
                                                        : kernel_for<typename T::tall_64>();
}

template <typename T> static lt_product_kernel choose(const lt_device *device, const lt_product &product) {
    if (product.routing.pairs)
        return choose_for_experts<T>(device, product);
    if (product.tokens <= 8)
        return product.norm.weight ? kernel_for<typename T::short_8>()
                                   : tall_or_short<typename T::tall_8, typename T::short_8>(device, product);
    if (product.tokens > 64 && lt_suits_wgmma(device, product) &&
        3 * lt_count_tiles(product, lt_wgmma_grouped_kernel()) >= (unsigned)device->processors)
        return lt_wgmma_grouped_kernel();
    if (product.tokens <= 16)
        return kernel_for<typename T::short_16>();
    return tall_or_short<typename T::tall_64, typename T::short_16>(device, product);
}

lt_product_kernel lt_choose_grouped_kernel(const lt_device *device, const lt_product &product) {
    return product.parts[0].weight.dtype == LT_INT8 ? choose<tilings<LT_INT8>>(device, product)
                                                    : choose<tilings<LT_INT4>>(device, product);
}
