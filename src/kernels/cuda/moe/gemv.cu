/* A feed-forward layer for very few tokens, where the time is that of a chain of trips to memory.
 *
 * Each token meets each of its MLPs, its *sources*, on its own: nothing is sorted, and what two tokens share
 * comes to the second from the L2 cache. A CTA sums 16 rows of weights, and its warps split the columns:
 *
 *     gate_up    inner = the top-k weight * activation(gate * x, up * x), for one source
 *     down       output += down * inner, over all of the token's sources
 *
 * So no sum passes from CTA to CTA, and the experts' outputs never exist. */
#include "kernels/cuda/moe/gemv.h"
#include "kernels/cuda/moe/warp_dot.cuh"
#include "kernels/cuda/next_weights.cuh"

enum { MAX_WARPS = 32, SUMS_BYTES = MAX_WARPS * ROWS * sizeof(float) };
/* Shared memory of a multiprocessor. With more, neighbouring kernels would find no room to start early. */
enum { RINGS_BYTES = 150 << 10 };

struct part {
    matrix gate, up, down;
    weight_format format;
    float limit;    /* infinite for none */
    int items;      /* of gate_up, for each source; 0 if the part is absent */
    lt_bf16 *inner; /* [tokens or pairs][gate's rows] */
};

struct layer {
    part shared, routed;
    int tokens, chosen;
    lt_routing routing;
    const float *topk_weights;
    uint64_t *experts_read;
    lt_rows input, output;
    lt_situ situ;
    lt_next_weights next_weights;
};

/* Thread i below 2 * ROWS gets the sum of row i % ROWS over the even warps, or from ROWS on over the odd. */
LT_DEVICE float sum_over_warps(float2 own) {
    __shared__ float sums[MAX_WARPS * ROWS];
    unsigned warp = threadIdx.x / LT_WARP, lane = threadIdx.x % LT_WARP;
    if (lane % 4 < 2)
        sums[warp * ROWS + lane % 2 * 8 + lane / 4] = lane % 2 ? own.y : own.x;
    __syncthreads();
    float sum = 0;
#pragma unroll 4
    for (unsigned i = lane; warp == 0 && i < blockDim.x / LT_WARP * ROWS; i += 2 * ROWS)
        sum += sums[i];
    return sum;
}

LT_DEVICE float matrix_scale(const part &own, const matrix &of, int expert) {
    return own.format == NVFP4 ? nvfp4_matrix_scale(of.scales, of.scale_bytes, expert) : 1;
}

/* CTAs go by item and then by token. The shared expert's come first: they need not wait for the ids.
 *
 * In a tiled format even warps have 16 rows of the gate, and odd ones those of up. Otherwise each warp has 8
 * rows of both. `inner` also takes down's scale for the matrix. */
static __global__ void __launch_bounds__(MAX_WARPS *LT_WARP)
    gate_up(const __grid_constant__ layer job, int ring_bytes) {
    int token = blockIdx.x % job.tokens, item = blockIdx.x / job.tokens, row = token, expert = 0;
    bool routed = item >= job.shared.items;
    const part &own = routed ? job.routed : job.shared;
    float weight = 1;
    if (routed) {
        item -= job.shared.items;
        row = token * job.chosen + item / own.items, item %= own.items;
        lt_wait_for_inputs();
        lt_let_next_start();
        expert = lt_expert_of(job.routing, row);
        weight = __ldcg(job.topk_weights + row);
        if (expert < 0)
            return;
    }
    bool tiled = own.format > FP8;
    int warp = lt_warp_index(), warps = blockDim.x / LT_WARP, first_row = item * (tiled ? ROWS : ROWS / 2);
    float scale = matrix_scale(own, threadIdx.x < ROWS ? own.gate : own.up, expert);
    float down_scale = matrix_scale(own, own.down, expert);
    const lt_bf16 *input = (const lt_bf16 *)job.input.data + token * job.input.stride;
    float2 sums = with_format(
        own.format, [&](auto format) __attribute__((always_inline)) {
            return warp_dot<format.value>(
                {tiled && warp % 2 ? own.up : own.gate, first_row}, {own.up, first_row},
                {warp >> tiled, warps >> tiled, own.gate.steps},
                [&](int step) {
                    return step_place{expert, step, input};
                },
                ring_bytes, routed);
        });
    float pair[2] = {sum_over_warps(sums) * scale};
    if (warp)
        return;
    if (!tiled)
        pair[0] += __shfl_xor_sync(LT_ALL_LANES, pair[0], ROWS);
    int outputs = tiled ? ROWS : ROWS / 2;
    pair[1] = __shfl_down_sync(LT_ALL_LANES, pair[0], outputs);
    lt_activate<1>(own.limit, job.situ, pair);
    if (threadIdx.x < outputs)
        own.inner[row * own.down.column_blocks * BLOCK_COLUMNS + first_row + threadIdx.x] =
            lt_round_to_bf16(pair[0] * weight * down_scale);
}

/* Run by one warp. */
LT_DEVICE void count_experts(const layer &job) {
    int distinct = 0;
    for (int pair = threadIdx.x % LT_WARP; pair < job.routing.pairs; pair += LT_WARP) {
        int expert = lt_expert_of(job.routing, pair);
        bool first = expert >= 0;
        for (int earlier = 0; earlier < pair / job.chosen * job.chosen; earlier++)
            first &= lt_expert_of(job.routing, earlier) != expert;
        distinct += first;
    }
    if (distinct)
        atomicAdd((unsigned long long *)job.experts_read, distinct);
}

/* A token's sources in one part. Lane i has the i-th that the GPU holds, and its row of `inner`. */
struct source_list {
    int count = 1, expert = 0, row;

    __device__ __forceinline__ source_list(const layer &job, int token, bool routed) : row(token) {
        if (!routed)
            return;
        int lane = threadIdx.x % LT_WARP, first = token * job.chosen;
        expert = lane < job.chosen ? lt_expert_of(job.routing, first + lane) : -1;
        unsigned held = __ballot_sync(LT_ALL_LANES, expert >= 0);
        count = __popc(held);
        int choice = count == job.chosen ? lane : __fns(held, 0, lane + 1) % LT_WARP;
        expert = __shfl_sync(LT_ALL_LANES, expert, choice), row = first + choice;
    }
};

/* The first `shared_warps` split the shared expert's steps, and the others those of the routed sources.
 * gate_up lets this start only once the ids are there, so the first weights come before the wait. */
static __global__ void __launch_bounds__(MAX_WARPS *LT_WARP)
    down(const __grid_constant__ layer job, int ring_bytes, int shared_warps) {
    lt_let_next_start();
    int token = blockIdx.x % job.tokens, first_row = blockIdx.x / job.tokens * ROWS;
    int warp = lt_warp_index(), warps = blockDim.x / LT_WARP;
    bool routed = warp >= shared_warps;
    const part &own = routed ? job.routed : job.shared;
    source_list sources(job, token, routed);
    unsigned steps = own.down.steps;
    auto locate = [&](unsigned index) {
        int source = index / steps, row = __shfl_sync(LT_ALL_LANES, sources.row, source);
        return step_place{__shfl_sync(LT_ALL_LANES, sources.expert, source), (int)(index % steps),
                          own.inner + row * own.down.column_blocks * BLOCK_COLUMNS};
    };
    step_range range = {routed ? warp - shared_warps : warp, routed ? warps - shared_warps : shared_warps,
                        sources.count * (int)steps};
    float2 sums = with_format(
        own.format, [&](auto format) __attribute__((always_inline)) {
            return warp_dot<format.value>({own.down, first_row}, {own.down, first_row + 8}, range, locate,
                                          ring_bytes, false);
        });
    if (threadIdx.x == 0)
        lt_fetch_next_weights(job.next_weights, blockIdx.x, gridDim.x);
    float sum = sum_over_warps(sums);
    if (warp == 1 && blockIdx.x == 0 && job.experts_read)
        count_experts(job);
    if (warp)
        return;
    sum += __shfl_xor_sync(LT_ALL_LANES, sum, ROWS);
    if (threadIdx.x < ROWS) /* the only writer: the atomic spares it a read */
        atomicAdd((float *)job.output.data + token * job.output.stride + first_row + threadIdx.x, sum);
}

static matrix matrix_of(lt_weight weight) {
    return {.codes = (const char *)weight.data,
            .scales = (const char *)(weight.tiled ? weight.groups.scales : weight.scales),
            .code_bytes = (unsigned)lt_weight_bytes(weight),
            .scale_bytes = (unsigned)lt_scale_bytes(weight),
            .column_blocks = weight.columns / BLOCK_COLUMNS,
            .steps = (int)lt_blocks_for(weight.columns, step_blocks(format_of(weight)) * BLOCK_COLUMNS),
            .group_shift = group_shift_of(weight)};
}

static part part_of(lt_exec &exec, const lt_mlp &mlp, int rows, float limit) {
    return {.gate = matrix_of(mlp.gate),
            .up = matrix_of(mlp.up),
            .down = matrix_of(mlp.down),
            .format = format_of(mlp.gate),
            .limit = lt_limit_or_none(limit),
            .items = mlp.gate.rows / (mlp.gate.tiled ? ROWS : ROWS / 2),
            .inner = (lt_bf16 *)lt_scratch_take(&exec, (size_t)rows * mlp.gate.rows * sizeof(lt_bf16))};
}

struct cta_shape {
    int warps, ring_bytes;

    lt_grid grid(int ctas) const {
        return {(unsigned)ctas, (unsigned)warps * LT_WARP, (size_t)warps * ring_bytes};
    }
};

/* As many warps, in twos, as let all CTAs be resident at once, unless that leaves a CTA too few. */
static cta_shape shape_for(lt_device *device, const layer &job, int ctas) {
    int slot = LT_MAX(job.shared.items ? slot_layout(job.shared.format).end : 0,
                      job.chosen ? slot_layout(job.routed.format).end : 0);
    int room = LT_MIN(RINGS_BYTES, lt_cuda(device)->max_shared_bytes - SUMS_BYTES);
    int resident = (int)lt_blocks_for(ctas, device->processors);
    int warps =
        LT_MAX(LT_MIN(room / (FEWEST_SLOTS * slot), MAX_WARPS) / resident / 2 * 2, job.tokens == 1 ? 8 : 4);
    return {warps, LT_MAX(room / resident / warps / LT_LINE_BYTES * LT_LINE_BYTES, FEWEST_SLOTS * slot)};
}

void lt_feed_forward_gemv(lt_exec exec, const lt_feed_forward_args &args) {
    layer job = {.tokens = args.tokens,
                 .chosen = args.chosen,
                 .routing = lt_routing_of(args),
                 .topk_weights = args.topk_weights,
                 .experts_read = args.experts_read,
                 .input = args.input,
                 .output = args.output,
                 .situ = args.situ};
    if (args.shared.gate.data)
        job.shared = part_of(exec, args.shared, args.tokens, args.shared_limit);
    if (args.chosen)
        job.routed = part_of(exec, args.experts[0], job.routing.pairs, args.expert_limit);
    if (exec.device->compute_capability >= 90 && args.tokens == 1) /* with more, the prefetch costs time */
        job.next_weights = lt_weights_to_fetch(exec, NEXT_BYTES);

    int ctas = args.tokens * (job.shared.items + args.chosen * job.routed.items);
    cta_shape shape = shape_for(exec.device, job, ctas);
    lt_launch(exec.device, gate_up, shape.grid(ctas), job, shape.ring_bytes);

    int hidden = args.chosen ? args.experts->down.rows : args.shared.down.rows;
    ctas = args.tokens * hidden / ROWS;
    shape = shape_for(exec.device, job, ctas);
    float shared_bytes = (float)job.shared.down.code_bytes;
    float share = shared_bytes / (shared_bytes + (float)args.chosen * (float)job.routed.down.code_bytes);
    int shared_warps = LT_MIN((int)lroundf(share * (float)shape.warps), shape.warps - (args.chosen > 0));
    lt_launch(exec.device, down, shape.grid(ctas), job, shape.ring_bytes,
              LT_MAX(shared_warps, job.shared.items > 0));
}
