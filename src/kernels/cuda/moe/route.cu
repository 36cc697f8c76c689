/* Routing: a launch that normalises, a GEMM for the logits, and a launch that chooses. With few tokens the
 * first two are one, and with one token on Hopper all three are. */
#include "kernels/cuda/moe/choose.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sm90/dense.h"
#include "kernels/cuda/vec8.cuh"

/* Each of up to FUSED_TOKENS tokens reads the router's weights for itself. */
enum { WARPS = 32, THREADS = WARPS * LT_WARP, EXPERTS_PER_BLOCK = 4, FUSED_TOKENS = 4 };

/* A block has a token. `logits` is [tokens][PARTS][experts]. */
template <int PARTS>
static __global__ void __launch_bounds__(LT_MAX_EXPERTS)
    choose(const __grid_constant__ lt_route_args args, const float *logits) {
    __shared__ lt_choice choice;
    lt_let_next_start();
    lt_expert_chooser chooser(args.router, choice);
    int64_t first = (int64_t)blockIdx.x * args.router.chosen;
    logits += (int64_t)blockIdx.x * PARTS * args.router.weight.rows + (chooser.exists ? threadIdx.x : 0);
    lt_wait_for_inputs();
    float logit = 0;
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        logit += logits[part * args.router.weight.rows];
    chooser.choose(logit, args.token_ids + blockIdx.x, args.ids + first, args.topk_weights + first);
}

/* Sums each of the block's dot products, and writes those of the `count` experts that exist. */
LT_DEVICE void write_logits(const float (&dots)[EXPERTS_PER_BLOCK], float *logits, int count) {
    __shared__ float warp_dots[EXPERTS_PER_BLOCK][WARPS];
#pragma unroll
    for (int e = 0; e < EXPERTS_PER_BLOCK; e++) {
        float sum = lt_warp_sum(dots[e]);
        if (threadIdx.x % LT_WARP == 0)
            warp_dots[e][threadIdx.x / LT_WARP] = sum;
    }
    __syncthreads();
    if (threadIdx.x < min(count, EXPERTS_PER_BLOCK)) {
        float sum = 0;
        for (int warp = 0; warp < WARPS; warp++)
            sum += warp_dots[threadIdx.x][warp];
        logits[threadIdx.x] = sum;
    }
}

/* x is a run of experts and y the token. */
static __global__ void __launch_bounds__(THREADS) normalize_and_score(lt_route_args args, float *logits) {
    lt_let_next_start();
    const lt_weight &weight = args.router.weight;
    int token = blockIdx.y, first_expert = blockIdx.x * EXPERTS_PER_BLOCK;
    lt_normalizer<THREADS, 1> normalizer(args.norm, weight.columns);
    float weights[EXPERTS_PER_BLOCK][LT_VEC8];
    auto fetch_weights = [&](int column) {
        lt_rows rows = {(void *)weight.data, weight.dtype, weight.columns};
        lt_vec8 vec8s[EXPERTS_PER_BLOCK];
#pragma unroll
        for (int e = 0; e < EXPERTS_PER_BLOCK; e++)
            vec8s[e] = lt_fetch_vec8(lt_row(rows, min(first_expert + e, weight.rows - 1)), weight.dtype,
                                     column, weight.columns);
#pragma unroll
        for (int e = 0; e < EXPERTS_PER_BLOCK; e++)
            lt_unpack_vec8(vec8s[e], weight.dtype, weights[e]);
    };
    fetch_weights(normalizer.first);
    lt_wait_for_inputs();

    float dots[EXPERTS_PER_BLOCK] = {};
    normalizer.run(lt_rows_at(args.input, token, 0), [&](int column, float(&values)[LT_VEC8]) {
        if (blockIdx.x == 0)
            lt_store_vec8(lt_row(args.hidden, token), args.hidden.dtype, column, weight.columns, values);
        if (args.hidden.dtype == LT_BF16)
            lt_unpack_vec8({lt_pack_vec8(values)}, LT_BF16, values);
        if (column != normalizer.first)
            fetch_weights(column);
#pragma unroll
        for (int e = 0; e < EXPERTS_PER_BLOCK; e++)
#pragma unroll
            for (int i = 0; i < LT_VEC8; i++)
                dots[e] += weights[e][i] * values[i];
    });
    write_logits(dots, logits + token * weight.rows + first_expert, weight.rows - first_expert);
}

static void score(lt_exec exec, const lt_route_args &args, lt_linear_args scoring) {
    const lt_weight &weight = args.router.weight;
    if (lt_hopper_gemv(exec, &scoring, {.normalized = args.hidden}) ||
        lt_hopper_split_gemm(exec, &scoring, {.normalized = args.hidden}))
        return;
    if (args.tokens <= FUSED_TOKENS && !exec.device->batch_invariant) {
        dim3 blocks(lt_blocks_for(weight.rows, EXPERTS_PER_BLOCK), args.tokens);
        lt_launch(exec.device, normalize_and_score, {blocks, THREADS}, args,
                  (float *)scoring.projections[0].output.data);
        return;
    }
    lt_rms_norm_args norm = {args.tokens, weight.columns, args.input, NULL, args.norm, args.hidden};
    lt_cuda_rms_norm(exec, &norm);
    scoring.input = args.hidden;
    scoring.norm = {};
    lt_cuda_linear(exec, &scoring);
}

void lt_cuda_route(lt_exec exec, const lt_route_args *args) {
    const lt_weight &weight = args->router.weight;
    float *logits = (float *)lt_scratch_take(&exec, (size_t)args->tokens * weight.rows * sizeof(float));
    lt_linear_args scoring = {args->tokens, args->hidden.dtype, args->input, args->norm, 1};
    scoring.projections[0] = {weight, NULL, {logits, LT_F32, weight.rows}};
    if (lt_hopper_gemv(exec, &scoring, {.normalized = args->hidden, .route = args}))
        return;
    lt_grid grid = {(unsigned)args->tokens, (unsigned)lt_round_up(weight.rows, LT_WARP)};
    if (lt_hopper_score_experts(exec, &scoring, args->hidden, (float *)exec.scratch))
        return lt_launch(exec.device, choose<LT_LOGIT_PARTS>, grid, *args, (const float *)exec.scratch);
    score(exec, *args, scoring);
    lt_launch(exec.device, choose<1>, grid, *args, logits);
}
