/* Dense and mixture-of-experts layers, with no trip to the host:
 *
 *     sort       (token, choice) pairs by expert, in runs that fit a tile
 *     GEMM    inner = silu(gate * x) . (up * x), for the shared and the routed experts at once
 *     GEMM    each expert's down * inner, kept apart
 *     combine    output += their weighted sum, in a fixed order
 *
 * A dense layer adds its second GEMM straight to the output. */
#include "kernels/cuda/gemm/widen.h"
#include "kernels/cuda/moe/direct.h"
#include "kernels/cuda/moe/formats.cuh"
#include "kernels/cuda/moe/gemv.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sm90/experts/experts.h"

#include <initializer_list>

/* So few tokens seldom share an expert, and sorting would cost more than reading one twice. */
enum { UNSORTED_TOKENS = 2 };
enum { COMBINE_THREADS = 256 };

struct combine_args {
    int tokens, hidden, chosen;
    lt_rows shared, routed; /* [tokens][hidden] or NULL, and [pairs][hidden], of one type and padded */
    const float *topk_weights;
    uint64_t *experts_read; /* NULL if the sort has counted them */
    lt_rows output;
    lt_routing routing; /* settled */
};

/* Counts the distinct experts, with at most one pair a thread. */
LT_DEVICE void count_experts(const combine_args &args) {
    __shared__ int32_t ids[COMBINE_THREADS];
    ids[threadIdx.x] = threadIdx.x < args.routing.pairs ? lt_expert_of(args.routing, threadIdx.x) : -1;
    bool first = ids[threadIdx.x] >= 0;
    __syncthreads();
    for (int earlier = 0; first && earlier < threadIdx.x; earlier++)
        first = ids[earlier] != ids[threadIdx.x];
    int distinct = __syncthreads_count(first);
    lt_wait_for_inputs();
    if (threadIdx.x == 0 && blockIdx.y == 0)
        atomicAdd((unsigned long long *)args.experts_read, distinct);
}

LT_DEVICE float2 dequantize(float2 two) {
    return two;
}

LT_DEVICE float2 dequantize(uint32_t two) {
    return lt_unpack_bf16(two);
}

/* x is the token and y a run of its columns. An extra x counts the experts. With few tokens the time is that
 * of one warp's instructions, so a thread has only two columns, which it loads as one `Two`. */
template <typename Two> static __global__ void __launch_bounds__(COMBINE_THREADS) combine(combine_args args) {
    constexpr int IN_FLIGHT = 8;
    lt_let_next_start();
    int token = blockIdx.x, column = 2 * (blockIdx.y * COMBINE_THREADS + threadIdx.x);
    if (token == args.tokens) {
        count_experts(args);
        return;
    }
    /* Lane j looks after the token's choice j. */
    int lane = threadIdx.x % LT_WARP, first_pair = token * args.chosen;
    bool computed = lane < args.chosen && lt_expert_of(args.routing, first_pair + lane) >= 0;
    float own_share = computed ? __ldcg(args.topk_weights + first_pair + lane) : 0;
    unsigned wanted = __ballot_sync(LT_ALL_LANES, computed);
    wanted = column < args.hidden ? wanted : 0;
    const Two *routed = (const Two *)lt_rows_at(args.routed, first_pair, column).data;
    const Two *shared = (const Two *)lt_rows_at(args.shared, token, column).data;
    float *output = (float *)lt_rows_at(args.output, token, column).data;
    int64_t stride = args.routed.stride / 2;
    lt_wait_for_inputs();

    Two of_shared = args.shared.data && column < args.hidden ? *shared : Two{};
    float2 sum = {};
#pragma unroll 1
    for (int first = 0; first < args.chosen; first += IN_FLIGHT) {
        Two results[IN_FLIGHT];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++)
            results[j] = wanted >> (first + j) & 1 ? routed[(first + j) * stride] : Two{};
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) {
            float share = __shfl_sync(LT_ALL_LANES, own_share, first + j);
            sum = {sum.x + share * dequantize(results[j]).x, sum.y + share * dequantize(results[j]).y};
        }
    }
    if (column < args.hidden)
        atomicAdd(output, sum.x + dequantize(of_shared).x); /* the only writer */
    if (column + 1 < args.hidden)
        atomicAdd(output + 1, sum.y + dequantize(of_shared).y);
}

static lt_rows take_rows(lt_exec &exec, int rows, int width, lt_dtype dtype) {
    int64_t stride = lt_round_up(width, 64);
    return {lt_scratch_take(&exec, rows * stride * lt_dtype_bytes(dtype)), dtype, stride};
}

/* The two GEMMs of a layer. */
struct mlp_gemms {
    lt_gemm inner, down;
};

/* Adds `experts` MLPs that lie back to back, or with 0 one that all tokens visit. */
static void add_mlps(lt_exec &exec, mlp_gemms &gemms, const lt_feed_forward_args &args, const lt_mlp &mlp,
                     int experts, lt_rows output) {
    lt_rows inner =
        take_rows(exec, args.tokens * (experts ? args.chosen : 1), mlp.gate.rows, args.input.dtype);
    lt_gemm_part &first = lt_add_part(gemms.inner, mlp.gate, args.input, inner);
    lt_gemm_part &second = lt_add_part(gemms.down, mlp.down, inner, output);
    first.up = mlp.up.data;
    first.up_scales = lt_dtype_is_grouped(mlp.up.dtype) ? mlp.up.groups.scales : mlp.up.scales;
    first.limit = lt_limit_or_none(experts ? args.expert_limit : args.shared_limit);
    first.situ = args.situ;
    if (!experts)
        return;
    first.groups = second.groups = experts;
    first.weight_step = second.weight_step = (int64_t)mlp.gate.rows * mlp.gate.columns;
    first.pairs_per_input = args.chosen;
    second.pairs_per_input = 1;
}

/* Has the first GEMM round its results as it writes them. */
static void round_inner(mlp_gemms &gemms) {
    for (int p = 0; p < gemms.inner.part_count; p++) {
        lt_gemm_part &first = gemms.inner.parts[p];
        first.output = gemms.down.parts[p].input = lt_rounded_rows(first.output.data, first.weight.rows);
    }
}

static void run_dense(lt_exec exec, const lt_feed_forward_args &args) {
    mlp_gemms gemms = {{args.tokens}, {args.tokens, true}};
    add_mlps(exec, gemms, args, args.shared, 0, args.output);
    if (args.shared.gate.tiled) {
        for (const lt_gemm &gemm : {gemms.inner, gemms.down})
            if (!lt_multiply_widened(exec, gemm))
                lt_multiply(exec.device, lt_direct_gemm_kernel(args.tokens), gemm);
        return;
    }
    lt_gemm_kernel inner = lt_choose_gemm_kernel(exec.device, gemms.inner);
    lt_gemm_kernel down = lt_choose_gemm_kernel(exec.device, gemms.down);
    if (inner.wants_rounded)
        lt_round_input(exec.device, gemms.inner, exec.scratch);
    if (inner.wants_rounded && down.wants_rounded)
        round_inner(gemms);
    if (inner.wants_rounded || !lt_multiply_widened(exec, gemms.inner))
        lt_multiply(exec.device, inner, gemms.inner);
    if (!inner.wants_rounded && down.wants_rounded)
        lt_round_input(exec.device, gemms.down, exec.scratch);
    if (down.wants_rounded)
        lt_multiply(exec.device, down, gemms.down);
    else if (!lt_multiply_widened(exec, gemms.down))
        lt_multiply_plain(exec.device, gemms.down);
}

static void run_experts(lt_exec exec, const lt_feed_forward_args &args, bool direct) {
    int hidden = args.experts[0].gate.columns, pairs = args.tokens * args.chosen;
    lt_dtype kept = args.input.dtype;
    combine_args sum = {args.tokens,
                        hidden,
                        args.chosen,
                        {NULL, kept},
                        take_rows(exec, pairs, hidden, kept),
                        args.topk_weights,
                        args.experts_read,
                        args.output};
    lt_routing routing = lt_routing_of(args);
    mlp_gemms gemms = {{args.tokens}, {args.tokens}};
    /* The shared expert comes first: its blocks can fetch weights before the routing is known. */
    if (args.shared.gate.data) {
        sum.shared = take_rows(exec, args.tokens, hidden, kept);
        add_mlps(exec, gemms, args, args.shared, 0, sum.shared);
    }
    add_mlps(exec, gemms, args, args.experts[0], args.expert_count, sum.routed);

    /* Runs are cut for one kernel, so both GEMMs take that of the more demanding. If both suit tensor
     * cores, the width that the first writes is aligned, since the second sums over it. */
    gemms.inner.routing = gemms.down.routing = routing;
    lt_gemm_kernel kernel =
        direct ? lt_direct_gemm_kernel(LT_MIN(routing.mean_pairs, args.tokens))
               : lt_choose_gemm_kernel(exec.device,
                                       lt_suits_tensor_cores(gemms.inner) ? gemms.down : gemms.inner);
    if (kernel.wants_rounded) {
        lt_round_input(exec.device, gemms.inner, sum.routed.data); /* free until the second GEMM */
        round_inner(gemms);
    }
    if (args.tokens > UNSORTED_TOKENS) {
        lt_sort_pairs(exec, routing, args.tokens, kernel.tokens, args.experts_read);
        sum.experts_read = NULL;
    }
    gemms.inner.routing = routing;
    routing.settled = true;
    gemms.down.routing = sum.routing = routing;
    lt_multiply(exec.device, kernel, gemms.inner);
    lt_multiply(exec.device, kernel, gemms.down);
    dim3 blocks(args.tokens + (sum.experts_read ? 1 : 0), lt_blocks_for(hidden, 2 * COMBINE_THREADS));
    lt_launch(exec.device, kept == LT_F32 ? combine<float2> : combine<uint32_t>, {blocks, COMBINE_THREADS},
              sum);
}

/* The GEMV kernels start and end sooner than the others. But each pair costs them CTAs even if it shares its
 * expert, and the experts' outputs take shared memory from the weights. Other cards than Hopper have little.
 */
static bool suits_gemv(const lt_feed_forward_args &args, bool hopper) {
    constexpr int FEW_TOKENS = 4, MOST_OUTPUTS = 5 << 18;
    int pairs = args.tokens * args.chosen;
    if (args.tokens <= FEW_TOKENS || !args.chosen)
        return args.tokens <= LT_GEMV_TOKENS;
    return hopper && args.tokens <= LT_GEMV_TOKENS && pairs <= LT_GEMV_PAIRS &&
           !lt_routing_of(args).mean_pairs && (pairs + args.tokens) * args.experts->down.rows <= MOST_OUTPUTS;
}

/* Whether the weights are in one of the formats of formats.cuh. */
static bool is_blocked(const lt_mlp &mlp) {
    lt_weight gate = mlp.gate;
    return gate.tiled ||
           ((gate.dtype == LT_BF16 || gate.dtype == LT_E4M3) && gate.rows % BLOCK_ROWS == 0 &&
            gate.columns % BLOCK_COLUMNS == 0 &&
            ((uintptr_t)gate.data | (uintptr_t)mlp.up.data | (uintptr_t)mlp.down.data) % 16 == 0);
}

enum method { GEMV, PERSISTENT, DIRECT_GEMMS, GEMMS };

/* The first three multiply in bf16, and Hopper's FP8 tensor cores are faster once an expert has
 * FP8_TENSOR_CORE_PAIRS tokens. Wide bf16 experts have tiles enough for the GEMMs, which are faster with few
 * tokens for each, and with very many. */
enum { FP8_TENSOR_CORE_PAIRS = 40, WIDE_EXPERT_ROWS = 1024, WIDE_FEWEST_PAIRS = 10, WIDE_MOST_PAIRS = 96 };

static method choose_method(const lt_device *device, const lt_feed_forward_args &args) {
    const lt_mlp &mlp = args.chosen ? args.experts[0] : args.shared;
    if (args.input.dtype != LT_BF16 || !lt_rows_aligned(args.input) || !lt_rows_aligned(args.output) ||
        !is_blocked(mlp))
        return GEMMS;
    bool hopper = device->compute_capability == 90;
    if (device->batch_invariant && hopper) /* these two give the same bits */
        return suits_gemv(args, hopper) ? GEMV : PERSISTENT;
    if (device->batch_invariant)
        return mlp.gate.tiled ? DIRECT_GEMMS : GEMMS;
    if (!args.chosen && args.tokens >= (mlp.gate.tiled ? LT_WIDENED_TILED_TOKENS : 2))
        return GEMMS;
    int pairs = lt_routing_of(args).mean_pairs;
    if (suits_gemv(args, hopper) && (args.chosen || args.tokens <= LT_GEMV_RUN_TOKENS))
        return GEMV;
    if (mlp.gate.dtype == LT_BF16) {
        bool narrow = mlp.gate.rows < WIDE_EXPERT_ROWS;
        return hopper && (narrow || (pairs >= WIDE_FEWEST_PAIRS && pairs <= WIDE_MOST_PAIRS)) ? PERSISTENT
                                                                                              : GEMMS;
    }
    if (!hopper)
        return DIRECT_GEMMS;
    return mlp.gate.dtype == LT_E4M3 && pairs >= FP8_TENSOR_CORE_PAIRS ? GEMMS : PERSISTENT;
}

/* Whether the shared expert can run in the routed experts' launches. */
static bool joins_experts(method chosen, const lt_feed_forward_args &args) {
    lt_weight shared = args.shared.gate;
    if (chosen == GEMMS)
        return lt_same_format(shared, args.experts->gate) && !shared.tiled;
    return is_blocked(args.shared) && !(chosen == DIRECT_GEMMS && shared.dtype == LT_BF16);
}

void lt_cuda_feed_forward(lt_exec exec, const lt_feed_forward_args *given) {
    static_assert(UNSORTED_TOKENS * LT_MAX_CHOSEN_EXPERTS <= COMBINE_THREADS, "count_experts");
    static_assert(LT_MAX_CHOSEN_EXPERTS <= (int)LT_WARP, "combine");
    lt_feed_forward_args args = *given;
    if (!args.tokens || !(args.chosen || args.shared.gate.data))
        return;
    method chosen = choose_method(exec.device, args);
    if (args.chosen && args.shared.gate.data && !joins_experts(chosen, args)) {
        lt_feed_forward_args alone = args;
        alone.chosen = alone.expert_count = 0;
        lt_cuda_feed_forward({exec.device, exec.scratch, exec.scratch_bytes}, &alone);
        args.shared = {};
    }
    if (chosen == GEMV)
        lt_feed_forward_gemv(exec, args);
    else if (chosen == PERSISTENT)
        lt_hopper_feed_forward(exec, args);
    else if (args.chosen)
        run_experts(exec, args, chosen == DIRECT_GEMMS);
    else
        run_dense(exec, args);
}
