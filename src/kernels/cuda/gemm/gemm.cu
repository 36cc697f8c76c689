/* Choosing a kernel for a GEMM, and cutting the GEMM into that kernel's tiles. */
#include "kernels/cuda/gemm/gemm.cuh"

/* Every block normalises all tokens for itself, and keeps them in shared memory. */
enum { FUSED_NORM_TOKENS = 2, FUSED_NORM_COLUMNS = 8192 };

bool lt_suits_tensor_cores(const lt_gemm &gemm) {
    lt_dtype dtype = gemm.parts[0].weight.dtype;
    if (dtype == LT_F32 || dtype == LT_F16)
        return false;
    for (int p = 0; p < gemm.part_count; p++) {
        const lt_gemm_part &part = gemm.parts[p];
        bool weights = part.weight.dtype == dtype && !part.transposed &&
                       lt_array_bytes(dtype, part.weight.columns) % 16 == 0 &&
                       ((uintptr_t)part.weight.data | (uintptr_t)part.up) % 16 == 0;
        bool scales = !part.up || !lt_dtype_is_grouped(dtype) ||
                      ((uintptr_t)part.weight.groups.scales ^ (uintptr_t)part.up_scales) % 4 == 0;
        bool inputs = part.input.dtype == LT_BF16 && lt_rows_aligned(part.input) && part.input_step % 8 == 0;
        if (!weights || !scales || !(inputs || gemm.norm.weight))
            return false;
    }
    return true;
}

bool lt_fuses_norm(const lt_gemm &gemm) {
    return gemm.tokens <= FUSED_NORM_TOKENS && gemm.parts[0].weight.columns <= FUSED_NORM_COLUMNS &&
           lt_suits_tensor_cores(gemm);
}

static void cut_into_tiles(lt_gemm &gemm, lt_gemm_kernel kernel) {
    gemm.tile_count = 0;
    for (int p = 0; p < gemm.part_count; p++) {
        lt_gemm_part &part = gemm.parts[p];
        part.row_tiles = lt_blocks_for(part.weight.rows, lt_tile_outputs(part, kernel.rows));
        part.token_tiles = part.pairs_per_input ? gemm.routing.run_count
                                                : part.groups * lt_blocks_for(gemm.tokens, kernel.tokens);
        gemm.tile_count += part.row_tiles * part.token_tiles;
    }
}

unsigned lt_count_tiles(lt_gemm gemm, lt_gemm_kernel kernel) {
    cut_into_tiles(gemm, kernel);
    return gemm.tile_count;
}

/* Larger tiles read less through the L2 cache, but there must be enough of them to go round. */
static bool fills_device(const lt_device *device, const lt_gemm &gemm, lt_gemm_kernel kernel) {
    return 3 * lt_count_tiles(gemm, kernel) >= 2 * (unsigned)device->processors;
}

/* An expert's weights are read once if its tokens fit a tile, so the tile leaves room above the mean. */
static lt_gemm_kernel choose_for_experts(const lt_device *device, const lt_gemm &gemm) {
    int mean = gemm.routing.mean_pairs;
    if (gemm.tokens <= 4)
        return lt_mma_gemm_kernel(LT_MMA_8_TOKENS);
    if (mean <= 9)
        return lt_mma_gemm_kernel(LT_MMA_16_TOKENS);
    if (lt_suits_wgmma(device, gemm))
        return lt_wgmma_gemm_kernel();
    return lt_mma_gemm_kernel(mean <= 48 ? LT_MMA_64_TOKENS : LT_MMA_128_TOKENS);
}

/* Where a multiprocessor gets only a tile or two, each must keep more bytes in flight. */
static lt_gemm_kernel choose_for_few_tokens(const lt_device *device, const lt_gemm &gemm) {
    bool wide = gemm.tokens > 8;
    lt_gemm_kernel kernel = lt_mma_gemm_kernel(wide ? LT_MMA_16_TOKENS : LT_MMA_8_TOKENS);
    if (lt_count_tiles(gemm, kernel) > 2 * (unsigned)device->processors)
        return kernel;
    return lt_mma_gemm_kernel(wide ? LT_MMA_16_TOKENS_DEEP : LT_MMA_8_TOKENS_DEEP);
}

lt_gemm_kernel lt_choose_gemm_kernel(const lt_device *device, const lt_gemm &gemm) {
    if (!lt_suits_tensor_cores(gemm))
        return lt_scalar_gemm_kernel();
    if (gemm.parts[0].weight.dtype == LT_E4M3)
        return lt_choose_e4m3_kernel(device, gemm);
    if (lt_dtype_is_grouped(gemm.parts[0].weight.dtype))
        return lt_choose_grouped_kernel(device, gemm);
    if (device->batch_invariant)
        return lt_mma_gemm_kernel(LT_MMA_64_TOKENS);
    if (gemm.routing.pairs)
        return choose_for_experts(device, gemm);
    if (gemm.tokens > 16 && lt_suits_wgmma(device, gemm) &&
        fills_device(device, gemm, lt_wgmma_gemm_kernel()))
        return lt_wgmma_gemm_kernel();
    if (gemm.tokens > 64 && fills_device(device, gemm, lt_mma_gemm_kernel(LT_MMA_128_TOKENS)))
        return lt_mma_gemm_kernel(LT_MMA_128_TOKENS);
    if (gemm.tokens > 16 && fills_device(device, gemm, lt_mma_gemm_kernel(LT_MMA_64_TOKENS)))
        return lt_mma_gemm_kernel(LT_MMA_64_TOKENS);
    return choose_for_few_tokens(device, gemm);
}

void lt_multiply(lt_device *device, lt_gemm_kernel kernel, lt_gemm gemm) {
    cut_into_tiles(gemm, kernel);
    if (gemm.tile_count)
        kernel.launch(device, gemm);
}
