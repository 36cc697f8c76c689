/* GEMMs in true fp32, for any type, size and alignment. */
#include "kernels/cuda/gemm/gemm.cuh"

/* A thread sums one row for PER_THREAD tokens. */
enum { ROWS = LT_WARP, TOKENS = 32, COLUMNS = 64, WARPS = 8, PER_THREAD = TOKENS / WARPS };

/* One weight, without its scale. */
LT_DEVICE float read_weight(const void *row, lt_dtype dtype, int64_t index) {
    if (lt_dtype_is_grouped(dtype))
        return lt_load_code(row, dtype, index);
    return dtype == LT_E4M3 ? lt_from_e4m3(((const uint8_t *)row)[index]) : lt_read(row, dtype, index);
}

/* Element `column` of the tile's row i. */
LT_DEVICE float scale_code(const lt_tile &tile, int i, int column, float code) {
    const lt_gemm_part &part = *tile.part;
    lt_weight weight = part.weight;
    bool up = part.up && i >= ROWS / 2;
    int64_t row = min(tile.first_row + i - (up ? ROWS / 2 : 0), weight.rows - 1);
    const char *scales = (const char *)(up ? part.up_scales : weight.groups.scales);
    return lt_scaled_code(weight, scales + tile.group * lt_scale_bytes(weight),
                          (row * weight.columns + min(column, weight.columns - 1)) / weight.groups.size,
                          code);
}

static __global__ void __launch_bounds__(WARPS *LT_WARP) multiply(const __grid_constant__ lt_gemm gemm) {
    __shared__ float weights[ROWS][COLUMNS + 1], inputs[TOKENS][COLUMNS];
    __shared__ int targets[TOKENS];
    lt_wait_for_inputs();
    lt_tile tile = lt_locate_tile(gemm, blockIdx.x, ROWS);
    lt_find_tokens(gemm, tile, TOKENS);
    if (!tile.count)
        return;
    if (threadIdx.x < tile.count)
        targets[threadIdx.x] = lt_tile_target(gemm, tile, threadIdx.x);
    __syncthreads();

    const lt_weight &weight = tile.part->weight;
    lt_tile_rows<ROWS> rows = lt_tile_weights<ROWS>(tile, weight.dtype);
    int64_t column_stride = tile.part->transposed ? weight.rows : 1;
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    const float *scales = weight.dtype == LT_E4M3 ? lt_tile_scales(tile, ROWS, lane >= ROWS / 2) : NULL;
    float sums[PER_THREAD] = {};
    for (int first = 0; first < weight.columns; first += COLUMNS) {
        int own = threadIdx.x % COLUMNS, column = first + own;
        bool present = column < weight.columns;
#pragma unroll 4
        for (int i = threadIdx.x / COLUMNS; i < ROWS; i += WARPS * LT_WARP / COLUMNS) {
            float value = present ? read_weight(rows(i), weight.dtype, column * column_stride) : 0;
            weights[i][own] = lt_dtype_is_grouped(weight.dtype) ? scale_code(tile, i, column, value) : value;
            inputs[i][own] =
                present && i < tile.count ? lt_read(lt_tile_input(tile, targets[i]), 0, column) : 0;
        }
        __syncthreads();
        /* Summing each run of columns on its own keeps the rounding error of long rows small. */
        float run[PER_THREAD] = {};
#pragma unroll 8
        for (int k = 0; k < COLUMNS; k++)
            for (int t = 0; t < PER_THREAD; t++)
                run[t] += weights[lane][k] * inputs[warp * PER_THREAD + t][k];
        float scale = scales ? scales[first / LT_BLOCK] : 1;
        for (int t = 0; t < PER_THREAD; t++)
            sums[t] += run[t] * scale;
        __syncthreads();
    }
    for (int t = 0; t < PER_THREAD; t++)
        inputs[warp * PER_THREAD + t][lane] = sums[t];
    __syncthreads();
    lt_write_tile<ROWS>(gemm, tile, targets, [&](int i, int row) { return inputs[i][row]; });
}

static void launch(lt_device *device, const lt_gemm &gemm) {
    static_assert(ROWS == TOKENS, "one loop stages both");
    lt_launch(device, multiply, {gemm.tile_count, WARPS * LT_WARP}, gemm);
}

lt_gemm_kernel lt_scalar_gemm_kernel() {
    return {ROWS, TOKENS, launch};
}
