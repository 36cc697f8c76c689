/* Reading FP8 cache rows of any format as fp32. */
#ifndef LT_KERNELS_CUDA_ATTENTION_FP8_ROWS_CUH
#define LT_KERNELS_CUDA_ATTENTION_FP8_ROWS_CUH

#include "kernels/cuda/attention/tiles.cuh"
#include "kernels/cuda/vec8.cuh"

/* Eight elements of a row, from a multiple of eight on. They lie under one scale. */
LT_DEVICE void lt_read_fp8_vec8(const lt_paged_rows &cache, int page, int row, int column,
                                float (&values)[LT_VEC8]) {
    const char *bytes = (const char *)lt_paged_row(&cache, page, row);
    bool tiles = cache.format == LT_ROWS_FP8_DS_MLA;
    if (tiles && column >= LT_DS_LATENT)
        return lt_unpack_vec8(
            lt_fetch_vec8(bytes + LT_DS_ROPE_AT, LT_BF16, column - LT_DS_LATENT, LT_DS_ROPE), LT_BF16,
            values);
    float scale = tiles ? ((const float *)(bytes + LT_DS_SCALES_AT))[column / LT_DS_TILE]
                  : cache.format == LT_ROWS_FP8
                      ? lt_layer_scale(&cache, column)
                      : lt_row_scales(&cache, page, row)[column / lt_scale_span(&cache)];
    uint2 words = *(const uint2 *)(bytes + column);
#pragma unroll
    for (int i = 0; i < LT_VEC8; i += 2) {
        float2 pair =
            lt_e4m3_pair_over_256(__byte_perm(i < 4 ? words.x : words.y, 0, i % 4 ? 0x3424 : 0x1404));
        values[i] = pair.x * 256 * scale;
        values[i + 1] = pair.y * 256 * scale;
    }
}

#endif
