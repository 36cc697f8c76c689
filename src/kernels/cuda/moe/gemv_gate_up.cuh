/* The first kernel of gemv.cu, and the choice of its CTAs' shape. */
#ifndef LT_KERNELS_CUDA_MOE_GEMV_GATE_UP_CUH
#define LT_KERNELS_CUDA_MOE_GEMV_GATE_UP_CUH

#include "kernels/cuda/moe/gemv_layer.cuh"

/* A warp fetches one of `shares` shares of the shared expert's matrix. */
LT_DEVICE void prefetch_share(const product &of, unsigned share, unsigned shares) {
    auto prefetch = [&](const char *first, unsigned bytes) {
        unsigned each = (bytes / shares + 16) & ~15u, at = share * each;
        if (at < bytes && threadIdx.x % LT_WARP == 0)
            lt_prefetch_bytes(first + at, min(each, bytes - at));
    };
    prefetch(of.codes, of.code_bytes);
    if (of.format > FP8)
        prefetch(of.scales, of.scale_bytes);
}

/* Run by one warp. An expert's pairs are cut into runs in their order. The run has no tokens unless it starts
 * at pair `leader`. */
LT_DEVICE void find_run(const layer &job, int leader, run &made, uint16_t *pairs) {
    int lane = threadIdx.x % LT_WARP, length = job.run_lengths[ROUTED], earlier = 0, count = 0;
    auto expert_of = [&](int pair) {
        return pair < job.routing.pairs ? lt_expert_of(job.routing, pair) : -1;
    };
    float per_choice = __fdividef(1, (float)job.chosen);
    int expert = expert_of(leader), experts[LT_GEMV_PAIRS / LT_WARP];
#pragma unroll
    for (int i = 0; i < LT_GEMV_PAIRS / LT_WARP; i++)
        experts[i] = expert_of(i * LT_WARP + lane);
#pragma unroll
    for (int i = 0; i < LT_GEMV_PAIRS / LT_WARP; i++) {
        if (i * LT_WARP >= job.routing.pairs)
            break;
        int pair = i * LT_WARP + lane;
        bool same = experts[i] == expert;
        earlier += __popc(__ballot_sync(LT_ALL_LANES, same && pair < leader));
        unsigned members = __ballot_sync(LT_ALL_LANES, same && pair >= leader);
        int place = count + __popc(members & ((1u << lane) - 1));
        if (members >> lane & 1 && place < length)
            pairs[place] = pair, made.rows[place] = (int)(((float)pair + 0.5f) * per_choice);
        count += __popc(members);
    }
    if (lane == 0)
        made.expert = expert, made.count = expert < 0 || earlier & (length - 1) ? 0 : min(count, length);
}

/* Every `stride`th step of one run. */
struct split_cursor {
    const run *own;
    int step, stride, end;

    __device__ __forceinline__ bool exists() const {
        return step < end;
    }
    __device__ __forceinline__ void advance() {
        step += stride;
    }
    __device__ __forceinline__ const run &own_run() const {
        return *own;
    }
};

enum { BATON_BYTES = 2 * LT_WARP * sizeof(float4) };

/* Each side is a relay. Warp w waits at named barrier w + 1. All but the warp of the last step end with
 * zeros. */
template <typename Stream>
LT_DEVICE float sum_in_relay(Stream &stream, split_cursor at, int sides, float (&sums)[4], float4 &baton) {
    unsigned warp = lt_warp_index(), next = (warp + sides) % (sides * at.stride);
    float gain = 0;
#pragma unroll 1
    for (; at.exists(); at.advance()) {
        gain = stream.add_in_relay(sums, at.step, [&](float(&taken)[4]) {
            if (at.step == 0)
                return;
            asm volatile("bar.sync %0, 64;" ::"r"(warp + 1) : "memory");
            float4 four = baton;
            taken[0] = four.x, taken[1] = four.y, taken[2] = four.z, taken[3] = four.w;
        });
        if (at.step + 1 < at.end) {
            baton = {sums[0], sums[1], sums[2], sums[3]};
            asm volatile("bar.arrive %0, 64;" ::"r"(next + 1) : "memory");
            sums[0] = sums[1] = sums[2] = sums[3] = 0;
        }
    }
    return gain;
}

/* How gate_up divides a part. A run has `tiles` CTAs, of whose warps the first `warps` work. Those take turns
 * on the CTA's *sides*. In a tiled format one side has ROWS rows of the gate, and a second the same rows of
 * up. Otherwise there is one side, with half as many rows of both. */
struct gate_up_part {
    int tiles, warps, sides, slot_bytes;
};

struct gate_up_shape {
    gate_up_part parts[2];
};

/* Waits for the ids, and returns the tokens of `own` once the first warp has made it with find(). */
template <typename Find> LT_DEVICE int wait_for_run(const run &own, Find find) {
    lt_wait_for_inputs();
    lt_let_next_start();
    if (threadIdx.x < LT_WARP)
        find();
    __syncthreads();
    return lt_uniform(own.count);
}

/* The shared expert's CTAs come first, since they need not wait for the ids, and then each pair's. */
template <typename Style, bool RELAY>
static __global__ void __launch_bounds__((RELAY ? RELAY_WARPS : MAX_WARPS) * LT_WARP, 2)
    gate_up(const __grid_constant__ layer job, const __grid_constant__ gate_up_shape shape) {
    __shared__ run own;
    __shared__ uint16_t pairs[RUN_TOKENS];
    __shared__ float4 batons[BATON_BYTES / sizeof(float4)];
    unsigned shared_ctas = job.shared_runs * shape.parts[SHARED].tiles;
    int part = blockIdx.x >= shared_ctas, warp = lt_warp_index(), tile, pair = -1, count = 0;
    const gate_up_part &cut = shape.parts[part];
    int tiles = cut.tiles, warps = cut.warps, sides = cut.sides, slot_bytes = cut.slot_bytes;
    const product &gate = job.products[GATE][part], &up = job.products[UP][part],
                  &down = job.products[DOWN][part];
    if (part == SHARED) {
        tile = blockIdx.x / job.shared_runs;
        if (threadIdx.x < RUN_TOKENS)
            make_shared_run(job, blockIdx.x % job.shared_runs, own);
#pragma unroll 1
        for (int matrix = GATE; job.prefetches_shared && warp < warps && matrix <= DOWN; matrix++)
            prefetch_share(job.products[matrix][SHARED], blockIdx.x * warps + warp, shared_ctas * warps);
        __syncthreads();
        count = lt_uniform(own.count);
    } else {
        tile = (blockIdx.x - shared_ctas) % tiles, pair = (blockIdx.x - shared_ctas) / tiles;
        if (job.tokens > 1 && !(count = wait_for_run(own, [&] { find_run(job, pair, own, pairs); })))
            return;
    }
    int side_shift = __ffs(sides) - 1, side = warp & (sides - 1), outputs = sides * ROWS / 2;
    lt_bf16 *inner = (lt_bf16 *)down.inputs + tile * outputs;
    unsigned inner_stride = down.input_pitch / sizeof(lt_bf16);
    float limit = job.limits[part];
    lt_situ situ = job.situ;
    lt_settle(inner, inner_stride, limit, situ.gate_bound);

    auto make_single_run = [&] {
        int expert = lt_expert_of(job.routing, pair);
        if (threadIdx.x == 0)
            own.count = expert >= 0, own.expert = expert, own.rows[0] = 0, pairs[0] = pair;
    };
    /* A warp's sums take the place of its slots. */
    auto slots_of = [&](int of_warp) { return dynamic_shared() + of_warp * SLOTS * slot_bytes; };
    float sums[4] = {};
    float gain = with_format(
        gate.format, [&](auto format) __attribute__((always_inline)) {
            split_cursor at = {&own, warp < warps ? warp >> side_shift : gate.steps, warps >> side_shift,
                               gate.steps};
            int first_row = tile * outputs + side / 2 * ROWS;
            step_stream<format.value, Style, split_cursor> stream(
                {side % 2 ? up : gate, first_row}, {up, first_row},
                {slots_of(warp), slot_bytes, job.run_lengths[part]}, at);
            /* A single token's CTAs start early, and wait only now. */
            if (part == ROUTED && job.tokens == 1 && !(count = wait_for_run(own, make_single_run)))
                return 0.0f;
            stream.start(part == ROUTED);
            if constexpr (RELAY)
                return sum_in_relay(stream, at, sides, sums, batons[side * LT_WARP + threadIdx.x % LT_WARP]);
            float latest = 0;
#pragma unroll 1
            for (; at.exists(); at.advance())
                latest = stream.add(sums, at.step);
            return latest;
        });
    if (!count)
        return;
    write_sums(sums, gain, warp < warps ? count : 0,
               [&](int token) { return (float *)slots_of(warp) + token * ROWS; });
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * outputs; i += blockDim.x) {
        unsigned token = i / (ROWS / 2) >> side_shift, row = i & (outputs - 1);
        const float *gates = (const float *)slots_of(row / ROWS * 2) + token * ROWS + row % ROWS;
        const float *ups = gates + (sides > 1 ? SLOTS * slot_bytes / sizeof(float) : ROWS / 2);
        float both[2] = {};
#pragma unroll 4
        for (int other = 0; other < warps; other += sides) {
            unsigned at = (slots_of(other) - slots_of(0)) / sizeof(float);
            both[0] += gates[at], both[1] += ups[at];
        }
        lt_activate<1>(limit, situ, both);
        inner[(part == SHARED ? own.rows : pairs)[token] * inner_stride + row] = lt_round_to_bf16(both[0]);
    }
}

/* A warp takes about a microsecond over a step, and a CTA three to start. */
static void launch_gate_up(lt_device *device, const layer &job) {
    constexpr int MOST_AT_ONCE = 3, FEWEST_STEPS = 7, MOST_STEPS = 24, FEWEST_WARPS = 4;
    const int runs[2] = {job.shared_runs, job.routing.pairs};
    gate_up_shape shape = {};
    int ctas = 0;
    for (int part : {SHARED, ROUTED}) {
        const product &down = job.products[DOWN][part];
        int sides = shape.parts[part].sides = down.format > FP8 ? 2 : 1;
        shape.parts[part].tiles = down.column_blocks * BLOCK_COLUMNS / (sides * ROWS / 2);
        ctas += runs[part] * shape.parts[part].tiles;
    }
    /* Few CTAs all start at once. They take so much room that no multiprocessor gets more than its share. */
    int resident = (int)lt_blocks_for(ctas, device->processors), warps = 0;
    bool at_once = resident <= MOST_AT_ONCE;
    int room =
        at_once ? room_for(device, resident + 1) + LT_LINE_BYTES : room_for(device, job.tokens == 1 ? 3 : 4);
    int most = job.batch_invariant ? LT_MIN(LT_MAX(2 * RELAY_WARPS / resident, FEWEST_WARPS), RELAY_WARPS)
                                   : MAX_WARPS;
    int bytes = at_once ? room : 0;
    for (int part : {ROUTED, SHARED}) {
        if (!runs[part])
            continue;
        gate_up_part &own = shape.parts[part];
        int sides = own.sides, steps = sides * job.products[GATE][part].steps;
        own.slot_bytes = slot_bytes_of(job, GATE, part);
        int wanted = job.tokens == 1
                         ? steps
                         : LT_MAX(steps / FEWEST_STEPS, job.tokens > RUN_TOKENS ? 2 : FEWEST_WARPS);
        if (warps) /* the shared expert makes do with the routed experts' CTAs, if it can */
            wanted = warps, room = bytes;
        wanted =
            LT_MAX(LT_MIN(wanted, room / (SLOTS * own.slot_bytes)), (int)lt_blocks_for(steps, MOST_STEPS));
        wanted = LT_MIN(LT_MIN(wanted, most), (room_for(device, 1) - BATON_BYTES) / (SLOTS * own.slot_bytes));
        own.warps = LT_MAX(wanted / sides, 1) * sides;
        warps = LT_MAX(warps, own.warps), bytes = LT_MAX(bytes, own.warps * SLOTS * own.slot_bytes);
    }
    lt_launch(device, job.batch_invariant ? gate_up<relay_steps, true> : gate_up<fast_steps, false>,
              {(unsigned)ctas, (unsigned)warps * LT_WARP, (size_t)bytes}, job, shape);
}

#endif
