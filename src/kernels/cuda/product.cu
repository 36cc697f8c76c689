/* Choosing a kernel for a product, and cutting the product into that kernel's tiles. */
#include "kernels/cuda/product.cuh"

/* Every block normalises all tokens for itself, and keeps them in shared memory. */
enum { FUSED_NORM_TOKENS = 2, FUSED_NORM_COLUMNS = 8192 };

bool lt_suits_tensor_cores(const lt_product &product) {
    lt_dtype dtype = product.parts[0].weight.dtype;
    if (dtype == LT_F32 || dtype == LT_F16)
        return false;
    for (int p = 0; p < product.part_count; p++) {
        const lt_product_part &part = product.parts[p];
        bool weights = part.weight.dtype == dtype && !part.transposed &&
                       lt_array_bytes(dtype, part.weight.columns) % 16 == 0 &&
                       ((uintptr_t)part.weight.data | (uintptr_t)part.up) % 16 == 0;
        bool scales = !part.up || !lt_dtype_is_grouped(dtype) ||
                      ((uintptr_t)part.weight.groups.scales ^ (uintptr_t)part.up_scales) % 4 == 0;
        bool inputs = part.input.dtype == LT_BF16 && lt_rows_aligned(part.input) && part.input_step % 8 == 0;
        if (!weights || !scales || !(inputs || product.norm.weight))
            return false;
    }
    return true;
}

bool lt_fuses_norm(const lt_product &product) {
    return product.tokens <= FUSED_NORM_TOKENS && product.parts[0].weight.columns <= FUSED_NORM_COLUMNS &&
           lt_suits_tensor_cores(product);
}

static void cut_into_tiles(lt_product &product, lt_product_kernel kernel) {
    product.tile_count = 0;
    for (int p = 0; p < product.part_count; p++) {
        lt_product_part &part = product.parts[p];
        part.row_tiles = lt_blocks_for(part.weight.rows, lt_tile_outputs(part, kernel.rows));
        part.token_tiles = part.pairs_per_input ? product.routing.run_count
                                                : part.groups * lt_blocks_for(product.tokens, kernel.tokens);
        product.tile_count += part.row_tiles * part.token_tiles;
    }
}

unsigned lt_count_tiles(lt_product product, lt_product_kernel kernel) {
    cut_into_tiles(product, kernel);
    return product.tile_count;
}

/* Larger tiles read less through the L2 cache, but there must be enough of them to go round. */
static bool fills_device(const lt_device *device, const lt_product &product, lt_product_kernel kernel) {
    return 3 * lt_count_tiles(product, kernel) >= 2 * (unsigned)device->processors;
}

/* An expert's weights are read once if its tokens fit a tile, so the tile leaves room above the mean. */
static lt_product_kernel choose_for_experts(const lt_device *device, const lt_product &product) {
    int mean = product.routing.mean_pairs;
    if (product.tokens <= 4)
        return lt_mma_product_kernel(LT_MMA_8_TOKENS);
    if (mean <= 9)
        return lt_mma_product_kernel(LT_MMA_16_TOKENS);
    if (lt_suits_wgmma(device, product))
        return lt_wgmma_product_kernel();
    return lt_mma_product_kernel(mean <= 48 ? LT_MMA_64_TOKENS : LT_MMA_128_TOKENS);
}

/* Where a multiprocessor gets only a tile or two, each must keep more bytes in flight. */
static lt_product_kernel choose_for_few_tokens(const lt_device *device, const lt_product &product) {
    bool wide = product.tokens > 8;
    lt_product_kernel kernel = lt_mma_product_kernel(wide ? LT_MMA_16_TOKENS : LT_MMA_8_TOKENS);
    if (lt_count_tiles(product, kernel) > 2 * (unsigned)device->processors)
        return kernel;
    return lt_mma_product_kernel(wide ? LT_MMA_16_TOKENS_DEEP : LT_MMA_8_TOKENS_DEEP);
}

lt_product_kernel lt_choose_product_kernel(const lt_device *device, const lt_product &product) {
    if (!lt_suits_tensor_cores(product))
        return lt_scalar_product_kernel();
    if (product.parts[0].weight.dtype == LT_E4M3)
        return lt_choose_e4m3_kernel(device, product);
    if (lt_dtype_is_grouped(product.parts[0].weight.dtype))
        return lt_choose_grouped_kernel(device, product);
    if (product.routing.pairs)
        return choose_for_experts(device, product);
    if (product.tokens > 16 && lt_suits_wgmma(device, product) &&
        fills_device(device, product, lt_wgmma_product_kernel()))
        return lt_wgmma_product_kernel();
    if (product.tokens > 64 && fills_device(device, product, lt_mma_product_kernel(LT_MMA_128_TOKENS)))
        return lt_mma_product_kernel(LT_MMA_128_TOKENS);
    if (product.tokens > 16 && fills_device(device, product, lt_mma_product_kernel(LT_MMA_64_TOKENS)))
        return lt_mma_product_kernel(LT_MMA_64_TOKENS);
    return choose_for_few_tokens(device, product);
}

void lt_multiply(lt_device *device, lt_product_kernel kernel, lt_product product) {
    cut_into_tiles(product, kernel);
    if (product.tile_count)
        kernel.launch(device, product);
}
