/* Rounding a GEMM's input to e4m3, after its norm if it has one. A block takes a token. */
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/sm90/rounding.cuh"
#include "kernels/cuda/vec8.cuh"

enum { THREADS = 128, HELD = 2, BLOCK_LANES = LT_BLOCK / LT_VEC8 };

/* Half a warp holds the columns of one scale. Lanes whose columns lie past `width` take no part. */
LT_DEVICE void round_vec8(void *row, int column, int width, const float (&values)[LT_VEC8]) {
    float largest = 0;
#pragma unroll
    for (float value : values)
        largest = fmaxf(largest, fabsf(value));
    int present = min(width - column / LT_BLOCK * LT_BLOCK, LT_BLOCK) / LT_VEC8;
    unsigned lanes = ((1u << present) - 1) << (threadIdx.x & BLOCK_LANES);
    float scale = lt_block_scale(__uint_as_float(__reduce_max_sync(lanes, __float_as_uint(largest))));
    float inverse = 1 / scale;
    auto pair = [&](int i) -> uint32_t { return lt_pack_e4m3(values[i] * inverse, values[i + 1] * inverse); };
    *(uint2 *)((char *)row + column) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    if (column % LT_BLOCK == 0)
        lt_rounded_scales(row, width)[column / LT_BLOCK] = scale;
}

static __global__ void __launch_bounds__(THREADS)
    normalize_and_round(lt_rows from, lt_norm norm, int width, lt_rows to) {
    lt_let_next_start();
    lt_normalizer<THREADS, HELD> normalizer(norm, width);
    lt_wait_for_inputs();
    normalizer.run(lt_rows_at(from, blockIdx.x, 0), [&](int column, const float(&values)[LT_VEC8]) {
        round_vec8(lt_row(to, blockIdx.x), column, width, values);
    });
}

static __global__ void __launch_bounds__(THREADS) round_rows(lt_rows from, int width, lt_rows to) {
    lt_let_next_start();
    lt_wait_for_inputs();
    for (int column = threadIdx.x * LT_VEC8; column < width; column += THREADS * LT_VEC8) {
        float values[LT_VEC8];
        lt_unpack_vec8(lt_fetch_vec8(lt_row(from, blockIdx.x), LT_BF16, column, width), LT_BF16, values);
        round_vec8(lt_row(to, blockIdx.x), column, width, values);
    }
}

void lt_round_input(lt_device *device, lt_gemm &gemm, void *room) {
    int width = gemm.parts[0].weight.columns;
    lt_rows from = gemm.parts[0].input, to = lt_rounded_rows(room, width);
    lt_grid grid = {(unsigned)gemm.tokens, THREADS};
    if (gemm.norm.weight)
        lt_launch(device, normalize_and_round, grid, from, gemm.norm, width, to);
    else
        lt_launch(device, round_rows, grid, from, width, to);
    gemm.norm = {};
    for (int p = 0; p < gemm.part_count; p++)
        gemm.parts[p].input = to;
}
