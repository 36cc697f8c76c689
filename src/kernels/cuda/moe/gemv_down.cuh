/* The second kernel of gemv.cu, and the choice of its CTAs' shape. */
#ifndef LT_KERNELS_CUDA_MOE_GEMV_DOWN_CUH
#define LT_KERNELS_CUDA_MOE_GEMV_DOWN_CUH

#include "kernels/cuda/moe/gemv_layer.cuh"
#include "kernels/cuda/next_weights.cuh"

/* How a CTA of down divides a part among warps. An *item* is one split of a run. */
struct down_part {
    int warps, split_shift, slot_bytes, warp_bytes;
    int slots, sums; /* where these begin in shared memory; the second are [tokens or pairs][splits][ROWS] */
};

/* A CTA has one or two *halves* of ROWS rows. Each has the parts' warps, slots and sums to itself. */
struct down_shape {
    down_part parts[2];
    int half_shift, half_bytes;
    int weights, runs; /* where the top-k weights begin, with 0 for another GPU's expert, and the runs */
};

/* Every `stride`th item, each of whose splits has every `splits`th step. */
struct item_cursor {
    const run *runs;
    int item, step, stride, end, split_shift, steps;

    __device__ __forceinline__ int split() const {
        return item & ((1 << split_shift) - 1);
    }
    __device__ __forceinline__ bool exists() const {
        return item < end;
    }
    __device__ __forceinline__ bool ends_item() const {
        return step + (1 << split_shift) >= steps;
    }
    __device__ __forceinline__ void advance() {
        bool ends = ends_item();
        item += ends ? stride : 0;
        step = ends ? split() : step + (1 << split_shift);
    }
    __device__ __forceinline__ const run &own_run() const {
        return runs[item >> split_shift];
    }
};

/* Lists the routed experts' runs, in no fixed order. Returns how many there are, and how many distinct
 * experts. A mask of tokens and a first run for each expert borrow the slots. */
LT_DEVICE int2 list_runs(const layer &job, run *runs, float *weights) {
    __shared__ unsigned counts; /* of runs, and of experts in the high half */
    unsigned *masks = (unsigned *)dynamic_shared();
    uint16_t *first_runs = (uint16_t *)(masks + job.routing.experts);
    int16_t *experts = (int16_t *)first_runs + job.routing.experts;
    int length = job.run_lengths[ROUTED];
    auto for_each_pair = [&](auto visit) {
        __syncthreads();
#pragma unroll 1
        for (unsigned pair = threadIdx.x; pair < job.routing.pairs; pair += blockDim.x)
            if (experts[pair] >= 0)
                visit(pair, experts[pair], 1u << pair / job.chosen);
    };
#pragma unroll 1
    for (int pair = threadIdx.x; pair < job.routing.pairs; pair += blockDim.x) {
        float weight = __ldcg(job.topk_weights + pair);
        int expert = experts[pair] = lt_expert_of(job.routing, pair);
        weights[pair] = expert < 0 ? 0 : weight;
        if (expert >= 0)
            atomicExch(&masks[expert], 0);
    }
    if (threadIdx.x == 0)
        counts = 0;
    for_each_pair([&](int, int expert, unsigned bit) { atomicOr(&masks[expert], bit); });
    for_each_pair([&](int, int expert, unsigned bit) {
        if (!(masks[expert] & (bit - 1)))
            first_runs[expert] = atomicAdd(&counts, 1 << 16 | lt_runs_for(__popc(masks[expert]), length));
    });
    for_each_pair([&](int pair, int expert, unsigned bit) {
        int rank = __popc(masks[expert] & (bit - 1)), place = rank & (length - 1);
        run &own = runs[first_runs[expert] + lt_runs_for(rank - place, length)];
        own.rows[place] = pair;
        if (!place)
            own.expert = expert, own.count = min(__popc(masks[expert]) - rank, length);
    });
    __syncthreads();
    return {(int)(counts & 0xffff), (int)(counts >> 16)};
}

/* The same for one token, whose experts are distinct. */
LT_DEVICE int2 list_single_runs(const layer &job, run *runs, float *weights) {
    unsigned pair = threadIdx.x;
    int expert = pair < job.routing.pairs ? lt_expert_of(job.routing, pair) : -1;
    if (pair < job.routing.pairs) {
        float weight = __ldcg(job.topk_weights + pair);
        weights[pair] = expert < 0 ? 0 : weight;
    }
    unsigned held = __ballot_sync(LT_ALL_LANES, expert >= 0);
    if (expert >= 0) {
        run &own = runs[__popc(held & ((1u << pair) - 1))];
        own.count = 1, own.expert = expert, own.rows[0] = pair;
    }
    int count = __syncthreads_count(expert >= 0);
    return {count, count};
}

/* Adds the experts' outputs to the layer's, in the order of the choices. */
LT_DEVICE void combine(const layer &job, const down_shape &shape, int token, int cta_row) {
    const char *half = dynamic_shared() + cta_row / ROWS * shape.half_bytes;
    int row = cta_row % ROWS;
    auto output = [&](int part, int index) {
        int splits = 1 << shape.parts[part].split_shift;
        const float *sums = (const float *)(half + shape.parts[part].sums) + index * splits * ROWS + row;
        float sum = sums[0];
#pragma unroll 1
        for (int split = 1; split < splits; split++)
            sum += sums[split * ROWS];
        return job.batch_invariant ? lt_from_bf16(lt_round_to_bf16(sum).bits) : sum;
    };
    float sum = job.shared_runs ? output(SHARED, token) : 0;
    int pair = token * job.chosen, end = pair + job.chosen;
    auto add = [&](float value) {
        float weight = ((const float *)(dynamic_shared() + shape.weights))[pair];
        sum = fmaf(weight, weight != 0 ? value : 0, sum);
    };
    if (shape.parts[ROUTED].split_shift || job.batch_invariant) {
#pragma unroll 1
        for (; pair < end; pair++)
            add(output(ROUTED, pair));
    } else {
#pragma unroll 4
        for (; pair < end; pair++)
            add(((const float *)(half + shape.parts[ROUTED].sums))[pair * ROWS + row]);
    }
    /* The only writer: the atomic spares it a read. */
    atomicAdd((float *)job.output.data + token * job.output.stride + (blockIdx.x * ROWS << shape.half_shift) +
                  cta_row,
              sum);
}

/* The shared expert has the first warps. gate_up lets this start only once the ids are there, so the first
 * weights come before the wait. */
template <typename Style>
static __global__ void __launch_bounds__(RESIDENT_WARPS *LT_WARP)
    down(const __grid_constant__ layer job, const __grid_constant__ down_shape shape) {
    lt_let_next_start();
    run *runs = (run *)(dynamic_shared() + shape.runs);
    float *weights = (float *)(dynamic_shared() + shape.weights);
    if (threadIdx.x < job.shared_runs * RUN_TOKENS)
        make_shared_run(job, threadIdx.x / RUN_TOKENS, runs[threadIdx.x / RUN_TOKENS]);
    int2 counts = job.tokens == 1 ? list_single_runs(job, runs + job.shared_runs, weights)
                                  : list_runs(job, runs + job.shared_runs, weights);
    int warp = lt_warp_index(), half = warp & shape.half_shift;
    char *memory = dynamic_shared() + half * shape.half_bytes;
    warp >>= shape.half_shift;
    int part = warp >= shape.parts[SHARED].warps;
    const down_part &own = shape.parts[part];
    const product &of = job.products[DOWN][part];
    warp -= part == ROUTED ? shape.parts[SHARED].warps : 0;
    item_cursor at = {.runs = runs + (part == ROUTED ? job.shared_runs : 0),
                      .item = warp,
                      .stride = own.warps,
                      .end = lt_uniform(part == ROUTED ? counts.x : job.shared_runs) << own.split_shift,
                      .split_shift = own.split_shift,
                      .steps = of.steps};
    at.step = at.split();
    warp_slots slots = {memory + own.slots + warp * own.warp_bytes, own.slot_bytes, job.run_lengths[part]};
    float *all_sums = (float *)(memory + own.sums);
    with_format(
        of.format, [&](auto format) __attribute__((always_inline)) {
            int first_row = ((blockIdx.x << shape.half_shift) + half) * ROWS;
            step_stream<format.value, Style, item_cursor> stream({of, first_row}, {of, first_row + 8}, slots,
                                                                 at);
            stream.start(false);
            float sums[4] = {};
#pragma unroll 1
            for (; at.exists(); at.advance()) {
                float gain = stream.add(sums, at.step);
                if (!at.ends_item())
                    continue;
                write_sums(sums, gain, at.own_run().count, [&](int token) {
                    return all_sums + ((at.own_run().rows[token] << at.split_shift) + at.split()) * ROWS;
                });
                sums[0] = sums[1] = sums[2] = sums[3] = 0;
            }
            return 0;
        });
    if (threadIdx.x == blockDim.x - 1)
        lt_fetch_next_weights(job.next_weights, blockIdx.x, gridDim.x);
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < job.tokens * ROWS << shape.half_shift; i += blockDim.x)
        combine(job, shape, i / ROWS >> shape.half_shift, i & ((ROWS << shape.half_shift) - 1));
    if (blockIdx.x == 0 && threadIdx.x == 0 && job.experts_read)
        atomicAdd((unsigned long long *)job.experts_read, counts.y);
}

/* Lays out down's shared memory for these numbers of warps, and returns its size. */
static int lay_out_down(const layer &job, down_shape &shape) {
    const int runs[2] = {job.shared_runs, job.routing.pairs}, outputs[2] = {job.tokens, job.routing.pairs};
    int bytes = 0;
    for (int part : {SHARED, ROUTED}) {
        down_part &own = shape.parts[part];
        int steps = job.products[DOWN][part].steps;
        /* With several items for each warp, it matters less that some have one more. */
        own.split_shift = 0;
        while (!job.batch_invariant && 2 << own.split_shift <= steps &&
               (runs[part] << own.split_shift) % own.warps && runs[part] << own.split_shift < 3 * own.warps)
            own.split_shift++;
        bool single_step = runs[part] << own.split_shift <= own.warps && steps <= 1 << own.split_shift;
        own.slots = bytes, own.slot_bytes = slot_bytes_of(job, DOWN, part);
        own.warp_bytes = (single_step ? 1 : SLOTS) * own.slot_bytes;
        bytes += own.warps * own.warp_bytes;
    }
    bytes =
        LT_MAX(bytes, (int)lt_round_up(6 * job.routing.experts + 2 * job.routing.pairs, 16)); /* list_runs */
    for (int part : {SHARED, ROUTED}) {
        shape.parts[part].sums = bytes;
        bytes += runs[part] ? (outputs[part] << shape.parts[part].split_shift) * ROWS * sizeof(float) : 0;
    }
    shape.half_bytes = (int)lt_round_up(bytes, LT_LINE_BYTES);
    shape.weights = shape.half_bytes << shape.half_shift;
    shape.runs = shape.weights + job.routing.pairs * sizeof(float);
    return shape.runs + (runs[SHARED] + runs[ROUTED]) * sizeof(run);
}

/* Warps go one by one to the part whose warps have the most steps, while all CTAs can be resident at once. */
static void launch_down(lt_device *device, const layer &job, int hidden) {
    constexpr int LEAST_BYTES = 48 << 10; /* of a half with several tokens, or else CTAs take turns */
    int halves = (int)lt_blocks_for(hidden / ROWS, device->processors); /* of a multiprocessor */
    if (job.tokens > 1)
        halves = LT_MIN(halves, lt_cuda(device)->max_shared_bytes / LEAST_BYTES);
    const int runs[2] = {job.shared_runs, job.routing.pairs};
    down_shape shape = {.parts = {{.warps = runs[SHARED] > 0}, {.warps = runs[ROUTED] > 0}}};
    /* Two halves share the work of listing the runs, which matters with many pairs. */
    shape.half_shift =
        job.tokens > 2 && halves % 2 == 0 && job.routing.pairs && device->compute_capability >= 90;
    int bytes = lay_out_down(job, shape), warps = shape.parts[SHARED].warps + shape.parts[ROUTED].warps;
    int room = room_for(device, halves >> shape.half_shift);
    for (; warps < RESIDENT_WARPS / halves; warps++) {
        float loads[2] = {};
        for (int part : {SHARED, ROUTED}) {
            int steps = job.products[DOWN][part].steps, held = shape.parts[part].warps;
            if (held < runs[part] * (device->batch_invariant ? 1 : 1 << (31 - __builtin_clz(steps | 1))))
                loads[part] = (float)(runs[part] * steps) / (float)held;
        }
        int part = loads[ROUTED] >= loads[SHARED];
        down_shape larger = shape;
        larger.parts[part].warps++;
        int needed = lay_out_down(job, larger);
        /* Once all steps are in the slots, a warp more must leave room for gate_up to run beside it. */
        if (loads[part] <= 1 || needed > (loads[part] <= SLOTS ? room / 5 * 4 : room))
            break;
        shape = larger, bytes = needed;
    }
    lt_launch(device,
              job.batch_invariant    ? down<exact_steps>
              : job.short_down_steps ? down<short_steps>
                                     : down<fast_steps>,
              {(unsigned)hidden / ROWS >> shape.half_shift, (unsigned)warps * LT_WARP << shape.half_shift,
               (size_t)bytes},
              job, shape);
}

#endif
