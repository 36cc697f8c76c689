/* Kimi K3's attention over depth. A block takes one token and reads its sums twice, the second time from the
 * caches: to score them, and to mix them. */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vec8.cuh"

enum { MAX_WARPS = 32, IN_FLIGHT = 3 };

/* What each warp has found of each residual block: the product with the query, and the sum of squares. */
typedef float2 warp_parts[MAX_WARPS][LT_MAX_RESIDUAL_BLOCKS + 1];

/* The sums of IN_FLIGHT residual blocks at `column`; zeros past the open residual block. */
LT_DEVICE void fetch_sums(const lt_attention_residual_args &args, int first, int column,
                          float (&values)[IN_FLIGHT][LT_VEC8]) {
#pragma unroll
    for (int s = 0; s < IN_FLIGHT; s++)
        lt_unpack_vec8(lt_fetch_vec8(lt_residual_block_sum(&args, first + s, blockIdx.x), LT_F32, column,
                                     first + s <= args.closed ? args.width : 0),
                       LT_F32, values[s]);
}

LT_DEVICE void score_residual_blocks(const lt_attention_residual_args &args, int first, warp_parts &parts) {
    float2 own[IN_FLIGHT] = {};
    for (int column = threadIdx.x * LT_VEC8; column < args.width; column += blockDim.x * LT_VEC8) {
        float values[IN_FLIGHT][LT_VEC8], query[LT_VEC8], gains[LT_VEC8];
        fetch_sums(args, first, column, values);
        lt_unpack_vec8(lt_fetch_vec8(args.query, LT_F32, column, args.width), LT_F32, query);
        lt_unpack_vec8(lt_fetch_vec8(args.norm.weight, LT_F32, column, args.width), LT_F32, gains);
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
#pragma unroll
            for (int s = 0; s < IN_FLIGHT; s++)
                own[s] = {own[s].x + values[s][i] * (query[i] * gains[i]),
                          own[s].y + values[s][i] * values[s][i]};
    }
#pragma unroll
    for (int s = 0; s < IN_FLIGHT; s++) {
        float2 part = {lt_warp_sum(own[s].x), lt_warp_sum(own[s].y)};
        if (threadIdx.x % LT_WARP == 0 && first + s <= args.closed)
            parts[threadIdx.x / LT_WARP][first + s] = part;
    }
}

/* For one warp, whose lane s gets the share of residual block s. */
LT_DEVICE float softmax_of_scores(const lt_attention_residual_args &args, const warp_parts &parts) {
    bool present = threadIdx.x <= args.closed;
    float dot = 0, squares = 0;
    for (int warp = 0; present && warp < blockDim.x / LT_WARP; warp++) {
        dot += parts[warp][threadIdx.x].x;
        squares += parts[warp][threadIdx.x].y;
    }
    float score = present ? dot * rsqrtf(squares / args.width + args.norm.epsilon) : -INFINITY;
    float prob = expf(score - lt_warp_max(score));
    return prob / lt_warp_sum(prob);
}

LT_DEVICE void mix_vec8(const lt_attention_residual_args &args, int column, const float *shares) {
    float mix[LT_VEC8] = {};
    for (int first = 0; first <= args.closed; first += IN_FLIGHT) {
        float values[IN_FLIGHT][LT_VEC8];
        fetch_sums(args, first, column, values);
#pragma unroll
        for (int s = 0; s < IN_FLIGHT; s++)
#pragma unroll
            for (int i = 0; i < LT_VEC8; i++)
                mix[i] += shares[min(first + s, args.closed)] * values[s][i];
    }
    lt_store_vec8(lt_row(args.block_input, blockIdx.x), LT_F32, column, args.width, mix);
}

LT_DEVICE void close_vec8(const lt_attention_residual_args &args, int column) {
    void *open = lt_row(args.open_sum, blockIdx.x);
    float values[LT_VEC8], zeros[LT_VEC8] = {};
    lt_unpack_vec8(lt_fetch_vec8(open, LT_F32, column, args.width), LT_F32, values);
    lt_store_vec8(lt_closed_sum(&args, blockIdx.x), LT_F32, column, args.width, values);
    lt_store_vec8(open, LT_F32, column, args.width, zeros);
}

static __global__ void __launch_bounds__(MAX_WARPS *LT_WARP)
    attention_residual(lt_attention_residual_args args) {
    static_assert(LT_MAX_RESIDUAL_BLOCKS + 1 == LT_WARP, "a lane for each span");
    __shared__ warp_parts parts;
    __shared__ float shares[LT_WARP];
    lt_let_next_start();
    lt_wait_for_inputs();
    for (int first = 0; first <= args.closed; first += IN_FLIGHT)
        score_residual_blocks(args, first, parts);
    __syncthreads();
    if (threadIdx.x < LT_WARP)
        shares[threadIdx.x] = softmax_of_scores(args, parts);
    __syncthreads();
    for (int column = threadIdx.x * LT_VEC8; column < args.width; column += blockDim.x * LT_VEC8) {
        mix_vec8(args, column, shares);
        if (args.closes)
            close_vec8(args, column);
    }
}

void lt_cuda_attention_residual(lt_exec exec, const lt_attention_residual_args *args) {
    unsigned warps = LT_MIN(lt_blocks_for(args->width, LT_WARP * LT_VEC8), (unsigned)MAX_WARPS);
    lt_launch(exec.device, attention_residual, {(unsigned)args->tokens, warps * LT_WARP}, *args);
}
