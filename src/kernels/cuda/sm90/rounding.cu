/* Rounding a product's input to e4m3, after its norm if it has one. A block takes a token. */
#include "kernels/cuda/octets.cuh"
#include "kernels/cuda/product.cuh"
#include "kernels/cuda/sm90/rounding.cuh"

enum { THREADS = 128, HELD = 2, BLOCK_LANES = LT_BLOCK / LT_OCTET };

/* Half a warp holds the columns of one scale. Lanes whose columns lie past `width` take no part. */
LT_DEVICE void round_octet(void *row, int column, int width, const float (&values)[LT_OCTET]) {
    float largest = 0;
#pragma unroll
    for (float value : values)
        largest = fmaxf(largest, fabsf(value));
    int present = min(width - column / LT_BLOCK * LT_BLOCK, LT_BLOCK) / LT_OCTET;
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
    normalizer.run(lt_rows_at(from, blockIdx.x, 0), [&](int column, const float(&values)[LT_OCTET]) {
        round_octet(lt_row(to, blockIdx.x), column, width, values);
    });
}

static __global__ void __launch_bounds__(THREADS) round_rows(lt_rows from, int width, lt_rows to) {
    lt_let_next_start();
    lt_wait_for_inputs();
    for (int column = threadIdx.x * LT_OCTET; column < width; column += THREADS * LT_OCTET) {
        float values[LT_OCTET];
        lt_unpack_octet(lt_fetch_octet(lt_row(from, blockIdx.x), LT_BF16, column, width), LT_BF16, values);
        round_octet(lt_row(to, blockIdx.x), column, width, values);
    }
}

void lt_round_input(lt_device *device, lt_product &product, void *room) {
    int width = product.parts[0].weight.columns;
    lt_rows from = product.parts[0].input, to = lt_rounded_rows(room, width);
    lt_grid grid = {(unsigned)product.tokens, THREADS};
    if (product.norm.weight)
        lt_launch(device, normalize_and_round, grid, from, product.norm, width, to);
    else
        lt_launch(device, round_rows, grid, from, width, to);
    product.norm = {};
    for (int p = 0; p < product.part_count; p++)
        product.parts[p].input = to;
}
