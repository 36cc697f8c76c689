/* A router's norm and logits for up to eight tokens, in one short launch.
 *
 * The weights are so few that they wait for the input in registers. The eight blocks of a cluster split the
 * columns of 16 or 32 experts, and a warp has 64 of them. A lane takes the same columns of the weights and of
 * one token, straight into the operands of lt_mma. The blocks exchange only their sums of squares: each
 * leaves its part of the logits for the kernel that chooses. */
#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/sm90/aligned_vec8.cuh"
#include "kernels/cuda/sm90/dense.h"

enum {
    RANKS = LT_LOGIT_PARTS,
    MAX_TOKENS = 8,
    TOKEN_LANES = LT_WARP / MAX_TOKENS,
    MAX_WARPS = 16,
    WARP_COLUMNS = 2 * TOKEN_LANES * LT_VEC8,
    TILE_ROWS = 16,
    TILE_SUMS = TILE_ROWS * MAX_TOKENS
};

struct router_args {
    int tokens, experts, columns, warps; /* that have columns */
    float inverse_columns;
    lt_rows input, hidden;
    lt_norm norm;
    const lt_bf16 *weight;
    float *parts;
};

/* What belongs to warps that have no columns is zero. */
template <int TILES> struct router_shared {
    float sums[MAX_WARPS][TILES * TILE_SUMS];
    float warp_squares[MAX_TOKENS][MAX_WARPS], rank_squares[MAX_TOKENS][RANKS];
    float gains[MAX_WARPS * WARP_COLUMNS];
    lt_inbox inbox;
};

LT_DEVICE float sum_of_four(const float *values) {
    float4 four = *(const float4 *)values;
    return (four.x + four.y) + (four.z + four.w);
}

/* The inverse RMS of the lane's token, from the squares of the lane's columns. */
template <int TILES>
LT_DEVICE float inverse_rms(const router_args &args, router_shared<TILES> &shared, float squares) {
    static_assert(MAX_WARPS == 4 * TOKEN_LANES && RANKS == 2 * TOKEN_LANES);
    int warp = threadIdx.x / LT_WARP, token = threadIdx.x % LT_WARP / TOKEN_LANES,
        own = threadIdx.x % TOKEN_LANES;
    squares = lt_warp_sum(squares, TOKEN_LANES);
    if (own == 0)
        shared.warp_squares[token][warp] = squares;
    __syncthreads();
    if (warp < 2) {
        float sum = lt_warp_sum(sum_of_four(&shared.warp_squares[token][4 * own]), TOKEN_LANES);
        shared.inbox.send(warp * TOKEN_LANES + own, &shared.rank_squares[token][blockIdx.x],
                          __float_as_int(sum));
    }
    shared.inbox.receive(0);
    float sum = sum_of_four(shared.rank_squares[token]) + sum_of_four(shared.rank_squares[token] + 4);
    return rsqrtf(sum * args.inverse_columns + args.norm.epsilon);
}

/* x is the rank, and y a run of experts. A block has a thread for each of its sums. */
template <bool FP32, int TILES>
static __global__ void __launch_bounds__(MAX_WARPS *LT_WARP, 2)
    score(const __grid_constant__ router_args args) {
    constexpr int SECOND = WARP_COLUMNS / 2; /* where a lane's second vec8 lies */
    __shared__ __align__(16) router_shared<TILES> shared;
    lt_let_next_start();
    int warp = threadIdx.x / LT_WARP, lane = threadIdx.x % LT_WARP, token = lane / TOKEN_LANES;
    int column = (blockIdx.x * args.warps + warp) * WARP_COLUMNS + lane % TOKEN_LANES * LT_VEC8;
    int first_expert = blockIdx.y * TILES * TILE_ROWS;
    bool has_columns = warp < args.warps && column < args.columns,
         has_input = has_columns && token < args.tokens;
    uint4 weights[2][2 * TILES];
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int expert = min(first_expert + 8 * i + token, args.experts - 1);
            weights[half][i] =
                fetch_aligned(args.weight + expert * args.columns, false, column + half * SECOND, has_columns)
                    .low;
        }
    }
    int gain = blockIdx.x * args.warps * WARP_COLUMNS + 2 * threadIdx.x;
    ((float2 *)shared.gains)[threadIdx.x] =
        has_columns ? *(const float2 *)(args.norm.weight + gain) : float2{};
    if (threadIdx.x == 0)
        shared.inbox.init();
    for (unsigned i = threadIdx.x; i < offsetof(router_shared<TILES>, rank_squares) / sizeof(uint4);
         i += blockDim.x)
        ((uint4 *)&shared)[i] = {};
    __syncthreads();
    lt_cluster_arrive();
    if (threadIdx.x == 0)
        shared.inbox.expect(sizeof shared.rank_squares);
    int from = token * args.input.stride + column;
    lt_settle(from);
    lt_cluster_wait();
    lt_wait_for_inputs();

    float values[2][LT_VEC8];
#pragma unroll
    for (int half = 0; half < 2; half++)
        unpack_aligned(fetch_aligned(args.input.data, FP32, from + half * SECOND, has_input), FP32,
                       values[half]);
    float scale = inverse_rms(args, shared, sum_of_squares(values[0]) + sum_of_squares(values[1]));
    float sums[TILES][4] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        apply_norm(values[half], scale,
                   fetch_aligned(shared.gains, true,
                                 warp * WARP_COLUMNS + lane % TOKEN_LANES * LT_VEC8 + half * SECOND, true));
        uint4 input = lt_pack_vec8(values[half]);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            uint4 upper = weights[half][2 * tile], lower = weights[half][2 * tile + 1];
            lt_mma(sums[tile], {upper.x, lower.x, upper.y, lower.y}, input.x, input.y);
            lt_mma(sums[tile], {upper.z, lower.z, upper.w, lower.w}, input.z, input.w);
        }
        if (blockIdx.y == 0 && has_input)
            *(uint4 *)((lt_bf16 *)args.hidden.data + token * args.hidden.stride + column + half * SECOND) =
                input;
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
        ((float4 *)shared.sums[warp])[tile * LT_WARP + lane] = {sums[tile][0], sums[tile][1], sums[tile][2],
                                                                sums[tile][3]};
    __syncthreads();
    /* The sums lie as lt_mma leaves them. */
    int sum_token = threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
    int expert =
        first_expert + threadIdx.x / TILE_SUMS * TILE_ROWS + threadIdx.x / 2 % 2 * 8 + threadIdx.x / 16 % 8;
    if (threadIdx.x < TILES * TILE_SUMS && sum_token < args.tokens && expert < args.experts) {
        float four[4] = {};
#pragma unroll
        for (int other = 0; other < MAX_WARPS; other++)
            four[other % 4] += shared.sums[other][threadIdx.x];
        args.parts[(sum_token * RANKS + blockIdx.x) * args.experts + expert] =
            (four[0] + four[1]) + (four[2] + four[3]);
    }
}

bool lt_hopper_score_experts(lt_exec exec, const lt_linear_args *args, lt_rows hidden, float *parts) {
    const lt_weight &weight = args->projections[0].weight;
    int clusters = exec.device->processors / RANKS,
        warps = lt_blocks_for(weight.columns, RANKS * WARP_COLUMNS);
    int tiles = lt_blocks_for(weight.rows, LT_MAX(clusters, 1) * TILE_ROWS);
    if (!lt_suits_hopper_dense(exec.device, *args, {.normalized = hidden}) || exec.device->batch_invariant ||
        weight.dtype != LT_BF16 || !args->norm.weight || args->tokens > MAX_TOKENS ||
        weight.columns % WARP_COLUMNS || warps > MAX_WARPS || tiles > 2)
        return false;
    router_args all = {args->tokens,
                       weight.rows,
                       weight.columns,
                       warps,
                       1.0f / weight.columns,
                       args->input,
                       hidden,
                       args->norm,
                       (const lt_bf16 *)weight.data,
                       parts};
    bool fp32 = args->input.dtype == LT_F32;
    auto kernel =
        tiles == 1 ? (fp32 ? score<true, 1> : score<false, 1>) : (fp32 ? score<true, 2> : score<false, 2>);
    unsigned threads = LT_MAX(warps * LT_WARP, tiles * TILE_SUMS);
    lt_launch(exec.device, kernel,
              {dim3(RANKS, lt_blocks_for(weight.rows, tiles * TILE_ROWS)), threads, 0, RANKS}, all);
    return true;
}
