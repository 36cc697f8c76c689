/* Launches that prepare a GEMM's input, store cache rows, or both. */
#include "kernels/cuda/sm90/prepare.cuh"

#include "kernels/cuda/sm90/dense.h"

enum { MAX_THREADS = MAX_NORMALIZED_COLUMNS / LT_BLOCK * TEAM_LANES, USUAL_THREADS = 2 * LT_WARPGROUP };

/* `to` is at the lane's first column, and `left` columns are to be written from there on. */
template <bool PAIRED>
LT_DEVICE void write_rounded(const lane_values &values, char *to, int left, float *scale) {
    rounded_columns result = values.round<PAIRED>();
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (left > half * HALF_BLOCK) {
            *(uint2 *)(to + half * HALF_BLOCK) = result.rounded[half];
            if (PAIRED)
                *(uint2 *)(to + half * HALF_BLOCK + LT_BLOCK) = result.left_over[half];
        }
    if (left > 0 && threadIdx.x % TEAM_LANES == 0)
        *scale = result.scale;
}

/* The first `takers` blocks along x take turns at the tokens, and y is a run of columns. */
template <bool FP32>
static __global__ void __launch_bounds__(MAX_THREADS)
    prepare(const __grid_constant__ prepare_args args, int takers, float inverse_columns) {
    extern __shared__ __align__(16) char memory[];
    __shared__ __align__(16) float squares[2][MAX_THREADS / TEAM_LANES];
    lt_let_next_start();
    if (blockIdx.x >= takers) {
        if (blockIdx.y == 0)
            store_rows(args.stores, blockIdx.x - takers, memory);
        return;
    }
    int team = (blockIdx.y * blockDim.x + threadIdx.x) / TEAM_LANES;
    int column = team * LT_BLOCK + threadIdx.x % TEAM_LANES * LT_VEC8, left = args.columns - column;
    stored_columns gains, next;
    gains.fetch(args.norm.weight + column, true, args.norm.weight ? left : 0);
    /* Offsets are in bytes, but that of the scale. */
    int64_t token = blockIdx.x, from = (token * args.input.stride + column) * (FP32 ? 4 : 2);
    int64_t wide = (token * args.wide.stride + column) * sizeof(lt_bf16);
    int64_t rounded = token * args.rounded.stride + column + args.paired * team * LT_BLOCK;
    int64_t scale = token * args.token_scales + team * args.block_scales;
    uint32_t own_square = lt_shared_address(squares) + team * sizeof(float);
    uint32_t row_squares = lt_shared_address(squares) + threadIdx.x % TEAM_LANES * sizeof(float4);
    int padding = blockDim.x / TEAM_LANES + threadIdx.x;
    if (threadIdx.x < SQUARES_AT_ONCE && padding < MAX_THREADS / TEAM_LANES)
        squares[0][padding] = squares[1][padding] = 0;
    lt_settle(from, wide, rounded, scale, own_square, row_squares, left);
    lt_wait_for_inputs();
    next.fetch((const char *)args.input.data + from, FP32, left);
#pragma unroll 1
    for (int later = args.tokens - blockIdx.x - takers, turn = 0;;
         later -= takers, turn ^= sizeof squares[0]) {
        lane_values values;
        values.unpack(next, FP32);
        if (later > 0)
            next.fetch((const char *)args.input.data + (from += takers * args.input.stride * (FP32 ? 4 : 2)),
                       FP32, left);
        if (args.norm.weight) {
            shared_at<float>(own_square + turn) = values.team_squares();
            __syncthreads();
            values.normalize(inverse_rms(row_squares + turn, (args.columns + LT_BLOCK - 1u) / LT_BLOCK,
                                         inverse_columns, args.norm.epsilon),
                             gains);
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (args.wide.data && column + half * HALF_BLOCK < args.wide_columns)
                ((uint4 *)((char *)args.wide.data + wide))[half * TEAM_LANES] =
                    lt_pack_vec8(values.halves[half]);
        if (args.rounded.data)
            (args.paired ? write_rounded<true>(values, (char *)args.rounded.data + rounded,
                                               args.rounded_columns - column, args.scales + scale)
                         : write_rounded<false>(values, (char *)args.rounded.data + rounded,
                                                args.rounded_columns - column, args.scales + scale));
        if (later <= 0)
            return;
        wide += takers * args.wide.stride * sizeof(lt_bf16);
        rounded += takers * args.rounded.stride;
        scale += takers * args.token_scales;
    }
}

void lt_prepare_input(lt_device *device, const prepare_args &args) {
    int lanes = (int)lt_ceil_div(args.columns, LT_BLOCK) * TEAM_LANES;
    int threads = (int)lt_round_up(args.norm.weight ? lanes : LT_MIN(lanes, USUAL_THREADS),
                                   args.stores.rows ? LT_WARPGROUP : LT_WARP);
    int runs = lt_blocks_for(lanes, threads), groups = LT_MAX(threads / LT_WARPGROUP, 1);
    int resident = LT_MAX(MAX_THREADS / threads * device->processors / runs, 1);
    int takers = args.wide.data || args.rounded.data ? LT_MIN(args.tokens, resident) : 0;
    lt_launch(device, args.input.dtype == LT_F32 ? prepare<true> : prepare<false>,
              {dim3(takers + lt_blocks_for(args.stores.rows, groups), runs), (unsigned)threads,
               args.stores.rows ? groups * sizeof(store_memory) : 0},
              args, takers, 1.0f / args.columns);
}

static __global__ void __launch_bounds__(USUAL_THREADS, 4) store(const __grid_constant__ row_stores stores) {
    __shared__ store_memory memory[USUAL_THREADS / LT_WARPGROUP];
    lt_let_next_start();
    store_rows(stores, blockIdx.x, memory);
}

bool lt_hopper_cache_update(lt_exec exec, const lt_cache_update_args *args) {
    row_stores stores;
    if (exec.device->compute_capability != 90 || !make_row_stores(args, 1, stores))
        return false;
    lt_launch(exec.device, store, {lt_blocks_for(stores.rows, USUAL_THREADS / LT_WARPGROUP), USUAL_THREADS},
              stores);
    return true;
}
