/* The tilings for int8, int4 and MXFP4 weights, and the choice among them and Hopper's kernel. Shapes and
 * thresholds were measured on an H100. */
#include "kernels/cuda/product_mma.cuh"

template <lt_dtype CODES> struct tilings;

template <> struct tilings<LT_INT8> {
    using short_8 = tiling<LT_INT8, 16, 8, 1024, 2, 1, 1>;
    using tall_8 = tiling<LT_INT8, 32, 8, 512, 3, 2, 1>;
    using tall_16 = tiling<LT_INT8, 64, 16, 256, 2, 4, 1>;
    using tall_64 = tiling<LT_INT8, 128, 64, 128, 3, 4, 2>;
};

template <> struct tilings<LT_INT4> {
    using short_8 = tiling<LT_INT4, 16, 8, 1024, 2, 1, 1>;
    using tall_8 = tiling<LT_INT4, 32, 8, 512, 4, 2, 1>;
    using tall_16 = tiling<LT_INT4, 64, 16, 256, 3, 4, 1>;
    using tall_64 = tiling<LT_INT4, 128, 64, 128, 3, 4, 2>;
};

template <typename T> static lt_product_kernel choose(const lt_device *device, const lt_product &product) {
    bool wgmma = lt_suits_wgmma(device, product);
    if (product.routing.pairs) {
        if (product.tokens <= 8)
            return kernel_for<typename T::tall_8>();
        if (product.routing.mean_pairs <= 12)
            return kernel_for<typename T::tall_16>();
        return wgmma ? lt_wgmma_grouped_kernel() : kernel_for<typename T::tall_64>();
    }
    if (product.tokens <= 16 &&
            lt_count_tiles(product, kernel_for<typename T::tall_16>()) < (unsigned)device->processors ||
        product.tokens <= 8)
        return tall_or_short<typename T::tall_8, typename T::short_8>(device, product);
    if (product.tokens > 32 && wgmma &&
        2 * lt_count_tiles(product, lt_wgmma_grouped_kernel()) >= (unsigned)device->processors)
        return lt_wgmma_grouped_kernel();
    if (product.tokens <= 32)
        return kernel_for<typename T::tall_16>();
    return tall_or_short<typename T::tall_64, typename T::tall_16>(device, product);
}

lt_product_kernel lt_choose_grouped_kernel(const lt_device *device, const lt_product &product) {
    return product.parts[0].weight.dtype == LT_INT8 ? choose<tilings<LT_INT8>>(device, product)
                                                    : choose<tilings<LT_INT4>>(device, product);
}
