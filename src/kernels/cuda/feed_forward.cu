/* Dense and mixture-of-experts layers, with no trip to the host:
 *
 *     sort       (token, choice) pairs by expert, in runs that fit a tile
 *     product    inner = silu(gate * x) . (up * x), for the shared and the routed experts at once
 *     product    each expert's down * inner, kept apart
 *     combine    output += their weighted sum, in a fixed order
 *
 * A dense layer adds its second product straight to the output. */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/product.cuh"

/* So few tokens seldom share an expert, and sorting would cost more than reading one twice. */
enum { UNSORTED_TOKENS = 2 };
enum { SORT_THREADS = LT_MAX_EXPERTS, COMBINE_THREADS = 256 };

/* The sum of `value` over the threads before this one. `total` gets the sum over all SORT_THREADS. */
LT_DEVICE int2 sum_before(int2 value, int2 &total) {
    __shared__ int2 warp_totals[LT_WARP];
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    int2 sum = value;
    for (int distance = 1; distance < LT_WARP; distance *= 2) {
        int2 other = {__shfl_up_sync(LT_ALL_LANES, sum.x, distance),
                      __shfl_up_sync(LT_ALL_LANES, sum.y, distance)};
        if (lane >= distance)
            sum = {sum.x + other.x, sum.y + other.y};
    }
    if (lane == LT_WARP - 1)
        warp_totals[warp] = sum;
    __syncthreads();
    int2 other = warp_totals[lane];
    total = {__reduce_add_sync(LT_ALL_LANES, other.x), __reduce_add_sync(LT_ALL_LANES, other.y)};
    return {sum.x - value.x + __reduce_add_sync(LT_ALL_LANES, lane < warp ? other.x : 0),
            sum.y - value.y + __reduce_add_sync(LT_ALL_LANES, lane < warp ? other.y : 0)};
}

/* Calls visit(pair, expert) for the thread's pairs. Loads are issued in batches, since none can pass the
 * atomics of an earlier visit. */
template <typename Visit> LT_DEVICE void for_each_pair(const lt_routing &routing, Visit visit) {
    constexpr int IN_FLIGHT = 8;
    for (int first = threadIdx.x; first < routing.pairs; first += IN_FLIGHT * SORT_THREADS) {
        int experts[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            experts[i] = first + i * SORT_THREADS < routing.pairs
                             ? lt_expert_of(routing, first + i * SORT_THREADS)
                             : -1;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (experts[i] >= 0)
                visit(first + i * SORT_THREADS, experts[i]);
    }
}

/* A counting sort, where thread e stands for expert e. Every block counts all pairs, and then places those of
 * its share of the experts; the blocks are a power of two. The order among an expert's pairs varies from call
 * to call, and no result depends on it. */
static __global__ void __launch_bounds__(SORT_THREADS)
    sort_pairs(lt_routing routing, int run_length, int32_t *order, lt_expert_run *runs,
               uint64_t *experts_read) {
    __shared__ int places[LT_MAX_EXPERTS];
    lt_let_next_start();
    int expert = threadIdx.x;
    places[expert] = 0;
    __syncthreads();
    lt_wait_for_inputs();
    for_each_pair(routing, [&](int, int chosen) { atomicAdd(&places[chosen], 1); });
    __syncthreads();

    auto owns = [](int e) { return (e & (gridDim.x - 1)) == blockIdx.x; };
    int count = places[expert];
    int2 total, first = sum_before({count, (count + run_length - 1) / run_length}, total);
    places[expert] = first.x;
    for (int done = 0, run = first.y; done < count && owns(expert); done += run_length)
        runs[run++] = {expert, first.x + done, min(run_length, count - done)};
    for (int run = total.y + threadIdx.x; run < routing.run_count && blockIdx.x == 0; run += SORT_THREADS)
        runs[run] = {};
    int distinct = __syncthreads_count(count);
    if (experts_read && blockIdx.x == 0 && threadIdx.x == 0)
        atomicAdd((unsigned long long *)experts_read, distinct);
    for_each_pair(routing, [&](int pair, int chosen) {
        if (owns(chosen))
            order[atomicAdd(&places[chosen], 1)] = pair;
    });
}

struct combine_args {
    int tokens, hidden, chosen;
    lt_rows shared, routed; /* [tokens][hidden] or NULL, and [pairs][hidden], of one type and padded */
    const float *shares;
    uint64_t *experts_read; /* NULL if the sort has counted them */
    lt_rows output;
    lt_routing routing; /* settled */
};

/* For at most one pair a thread. */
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

LT_DEVICE float2 widen(float2 two) {
    return two;
}

LT_DEVICE float2 widen(uint32_t two) {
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
    float own_share = computed ? __ldcg(args.shares + first_pair + lane) : 0;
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
            sum = {sum.x + share * widen(results[j]).x, sum.y + share * widen(results[j]).y};
        }
    }
    if (column < args.hidden)
        atomicAdd(output, sum.x + widen(of_shared).x); /* the only writer */
    if (column + 1 < args.hidden)
        atomicAdd(output + 1, sum.y + widen(of_shared).y);
}

static lt_rows take_rows(lt_exec &exec, int rows, int width, lt_dtype dtype) {
    int64_t stride = lt_round_up(width, 64);
    return {lt_scratch_take(&exec, rows * stride * lt_dtype_bytes(dtype)), dtype, stride};
}

/* The two products of a layer. */
struct mlp_products {
    lt_product inner, down;
};

/* Adds `experts` MLPs that lie back to back, or with 0 one that all tokens visit. */
static void add_mlps(lt_exec &exec, mlp_products &products, const lt_feed_forward_args &args,
                     const lt_mlp &mlp, int experts, lt_rows output) {
    lt_rows inner =
        take_rows(exec, args.tokens * (experts ? args.chosen : 1), mlp.gate.rows, args.input.dtype);
    lt_product_part &first = lt_add_part(products.inner, mlp.gate, args.input, inner);
    lt_product_part &second = lt_add_part(products.down, mlp.down, inner, output);
    first.up = mlp.up.data;
    first.up_scales = lt_dtype_is_grouped(mlp.up.dtype) ? mlp.up.groups.scales : mlp.up.scales;
    first.limit = experts && args.expert_limit > 0 ? args.expert_limit : INFINITY;
    first.situ = args.situ;
    if (!experts)
        return;
    first.groups = second.groups = experts;
    first.weight_step = second.weight_step = (int64_t)mlp.gate.rows * mlp.gate.columns;
    first.pairs_per_input = args.chosen;
    second.pairs_per_input = 1;
}

/* Has the first product round its results as it writes them. */
static void round_inner(mlp_products &products) {
    for (int p = 0; p < products.inner.part_count; p++) {
        lt_product_part &first = products.inner.parts[p];
        first.output = products.down.parts[p].input = lt_rounded_rows(first.output.data, first.weight.rows);
    }
}

static void run_dense(lt_exec exec, const lt_feed_forward_args &args) {
    mlp_products products = {{args.tokens}, {args.tokens, true}};
    add_mlps(exec, products, args, args.shared, 0, args.output);
    lt_product_kernel inner = lt_choose_product_kernel(exec.device, products.inner);
    lt_product_kernel down = lt_choose_product_kernel(exec.device, products.down);
    if (inner.wants_rounded)
        lt_round_input(exec.device, products.inner, exec.scratch);
    if (inner.wants_rounded && down.wants_rounded)
        round_inner(products);
    lt_multiply(exec.device, inner, products.inner);
    if (!inner.wants_rounded && down.wants_rounded)
        lt_round_input(exec.device, products.down, exec.scratch);
    if (down.wants_rounded)
        lt_multiply(exec.device, down, products.down);
    else
        lt_multiply_plain(exec.device, products.down);
}

static void sort_by_expert(lt_exec &exec, const lt_feed_forward_args &args, int run_length,
                           lt_routing &routing) {
    /* Each expert that is chosen has at most one run that is not full. */
    int partial_runs = LT_MIN(args.expert_count, routing.pairs);
    int full_runs = args.tokens > run_length ? (routing.pairs - partial_runs) / run_length : 0;
    routing.run_count = partial_runs + full_runs;
    int32_t *order = (int32_t *)lt_scratch_take(&exec, routing.pairs * sizeof *order);
    lt_expert_run *runs = (lt_expert_run *)lt_scratch_take(&exec, routing.run_count * sizeof *runs);
    unsigned blocks =
        routing.pairs > 4 * SORT_THREADS ? 16 : 1; /* scattered stores are slow from one multiprocessor */
    lt_launch(exec.device, sort_pairs, {blocks, SORT_THREADS}, routing, run_length, order, runs,
              args.experts_read);
    routing.order = order;
    routing.runs = runs;
}

static void run_experts(lt_exec exec, const lt_feed_forward_args &args) {
    int hidden = args.experts[0].gate.columns, pairs = args.tokens * args.chosen;
    lt_dtype kept = args.input.dtype;
    combine_args sum = {args.tokens,
                        hidden,
                        args.chosen,
                        {NULL, kept},
                        take_rows(exec, pairs, hidden, kept),
                        args.shares,
                        args.experts_read,
                        args.output};
    int choices = LT_MAX(args.router_experts, args.expert_count);
    lt_routing routing = {pairs, pairs, args.ids, args.first_expert, args.expert_count, pairs / choices};
    mlp_products products = {{args.tokens}, {args.tokens}};
    /* The shared expert comes first: its blocks can fetch weights before the routing is known. */
    if (args.shared.gate.data) {
        sum.shared = take_rows(exec, args.tokens, hidden, kept);
        add_mlps(exec, products, args, args.shared, 0, sum.shared);
    }
    add_mlps(exec, products, args, args.experts[0], args.expert_count, sum.routed);

    /* Runs are cut for one kernel, so both products take that of the more demanding. If both suit tensor
     * cores, the width that the first writes is aligned, since the second sums over it. */
    products.inner.routing = products.down.routing = routing;
    lt_product_kernel kernel = lt_choose_product_kernel(
        exec.device, lt_suits_tensor_cores(products.inner) ? products.down : products.inner);
    if (kernel.wants_rounded) {
        lt_round_input(exec.device, products.inner, sum.routed.data); /* free until the second product */
        round_inner(products);
    }
    if (args.tokens > UNSORTED_TOKENS) {
        sort_by_expert(exec, args, kernel.tokens, routing);
        sum.experts_read = NULL;
    }
    products.inner.routing = routing;
    routing.settled = true;
    products.down.routing = sum.routing = routing;
    lt_multiply(exec.device, kernel, products.inner);
    lt_multiply(exec.device, kernel, products.down);
    dim3 blocks(args.tokens + (sum.experts_read ? 1 : 0), lt_blocks_for(hidden, 2 * COMBINE_THREADS));
    lt_launch(exec.device, kept == LT_F32 ? combine<float2> : combine<uint32_t>, {blocks, COMBINE_THREADS},
              sum);
}

void lt_cuda_feed_forward(lt_exec exec, const lt_feed_forward_args *args) {
    static_assert(UNSORTED_TOKENS * LT_MAX_CHOSEN_EXPERTS <= COMBINE_THREADS, "count_experts");
    static_assert(LT_MAX_CHOSEN_EXPERTS <= (int)LT_WARP, "combine");
    if (!args->tokens)
        return;
    if (args->chosen)
        run_experts(exec, *args);
    else if (args->shared.gate.data)
        run_dense(exec, *args);
}
