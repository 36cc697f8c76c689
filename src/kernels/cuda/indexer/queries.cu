/* The rounding of an indexer's queries. */
#include "kernels/compressor.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vec8.cuh"

enum { MAX_WIDTH = LT_MAX_COMPRESSED_WIDTH, THREADS = 128 };

/* A warp has whole heads, and two lanes the elements under one scale. */
enum { QUERY_RUN = MAX_WIDTH / LT_WARP };

LT_DEVICE void hadamard(float (&values)[QUERY_RUN], int width) {
#pragma unroll
    for (int distance = 1; distance < QUERY_RUN; distance *= 2)
#pragma unroll
        for (int i = 0; i < QUERY_RUN; i++) {
            if (i & distance)
                continue;
            float low = values[i], high = values[i | distance];
            values[i] = low + high;
            values[i | distance] = low - high;
        }
#pragma unroll 1
    for (int distance = 1; distance * QUERY_RUN < width; distance *= 2)
#pragma unroll
        for (float &value : values)
            value =
                __shfl_xor_sync(LT_ALL_LANES, value, distance) + (threadIdx.x & distance ? -value : value);
    float scale = 1 / sqrtf((float)width);
#pragma unroll
    for (float &value : values)
        value *= scale;
}

/* Adding a power of two whose last bit is e2m1's step rounds to that step, ties to even. */
LT_DEVICE float round_to_e2m1(float value) {
    float size = fminf(fabsf(value), 6);
    float bias = __uint_as_float(max(__float_as_uint(size) & 0x7f800000u, 0x3f800000u) + (22 << 23));
    return copysignf(__fadd_rn(size, bias) - bias, value);
}

/* x is the token, and y a run of its elements. */
static __global__ void __launch_bounds__(THREADS) round_queries(const lt_round_queries_args args) {
    int t = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * QUERY_RUN,
        width = args.heads * args.dim;
    int first_pair = ((column & (args.dim - 1)) - (args.dim - args.rope_dim)) / 2;
    const float *rotation = args.rotations + (int64_t)t * args.rope_dim + first_pair;
    void *row = lt_row(args.rows, t);
    float values[QUERY_RUN], largest = 0;
    auto &vec8s = (float(&)[QUERY_RUN / LT_VEC8][LT_VEC8]) values;
    lt_let_next_start();
    lt_wait_for_inputs();
#pragma unroll
    for (int i = 0; i < QUERY_RUN / LT_VEC8; i++)
        lt_unpack_vec8(lt_fetch_vec8(row, args.rows.dtype, column + i * LT_VEC8, width), args.rows.dtype,
                       vec8s[i]);
#pragma unroll
    for (int i = 0; i < QUERY_RUN / 2; i++) {
        bool turns = first_pair + i >= 0;
        float cosine = turns ? rotation[i] : 1, sine = turns ? rotation[args.rope_dim / 2 + i] : 0;
        float even = values[2 * i], odd = values[2 * i + 1];
        values[2 * i] = even * cosine - odd * sine;
        values[2 * i + 1] = odd * cosine + even * sine;
    }
    if (args.hadamard)
        hadamard(values, args.dim);
#pragma unroll
    for (float value : values)
        largest = fmaxf(largest, fabsf(value));
    uint8_t scale = lt_narrow_scale_byte(LT_ROWS_MXFP4, lt_warp_max(largest, 2));
#pragma unroll
    for (float &value : values)
        value = round_to_e2m1(value * lt_from_e8m0((uint8_t)(254 - scale))) * lt_from_e8m0(scale);
#pragma unroll
    for (int i = 0; i < QUERY_RUN / LT_VEC8 && column < width; i++)
        lt_store_vec8(row, args.rows.dtype, column + i * LT_VEC8, width, vec8s[i]);
}

void lt_cuda_round_queries(lt_exec exec, const lt_round_queries_args *args) {
    lt_launch(exec.device, round_queries,
              {dim3(args->tokens, lt_blocks_for(args->heads * args->dim, THREADS * QUERY_RUN)), THREADS},
              *args);
}
