/* A feed-forward layer for few tokens, where the time is that of reading the weights once, and of a chain of
 * trips to memory. No launch sorts: each CTA finds in the ids the *runs* of tokens that share an expert. It
 * has 16 rows of weights, and its warps split the columns:
 *
 *     gate_up    inner = activation(gate * x, up * x), for one run
 *     down       output += the top-k weight * down * inner, over all runs
 *
 * So no sum passes from CTA to CTA, and the experts' outputs stay in shared memory.
 *
 * On a batch-invariant device the results have the bits of sm90/experts/, which sums the columns in their
 * order. So down splits none, and gate_up's warps form a *relay*: each prepares a step, takes over the sums,
 * and hands them on. */
#include "kernels/cuda/moe/gemv.h"
#include "kernels/cuda/moe/warp_dot.cuh"
#include "kernels/cuda/next_weights.cuh"

#include <initializer_list>

/* The most warps of a multiprocessor that its registers allow, and of a CTA. */
enum { RESIDENT_WARPS = 32, MAX_WARPS = 16, RELAY_WARPS = 8 };
/* The most that is fetched early into the L2 cache, of the shared expert and of the next block's weights. */
constexpr size_t SHARED_BYTES = 12 * LT_MIB, NEXT_BYTES = 8 * LT_MIB;

/* Shorter steps cost more instructions, but a relay keeps a whole step in registers. */
using fast_steps = step_style<2, false>;
using exact_steps = step_style<2, true>;
using relay_steps = step_style<1, true>;

enum { SHARED, ROUTED };
enum { GATE, UP, DOWN };

struct layer {
    product products[3][2]; /* by matrix and part. An absent part has no steps. */
    float limits[2];        /* infinite for none */
    int tokens, chosen, shared_runs;
    int run_lengths[2]; /* the routed experts' is a power of two */
    lt_routing routing;
    const float *topk_weights;
    uint64_t *experts_read;
    lt_rows output;
    lt_situ situ;
    bool batch_invariant, prefetches_shared;
    lt_next_weights next_weights;
};

LT_DEVICE char *dynamic_shared() {
    extern __shared__ __align__(LT_LINE_BYTES) char memory[];
    return memory;
}

/* In a tiled format a CTA of gate_up has two *sides*: its even warps have ROWS rows of the gate, and the odd
 * ones those of up. Otherwise each warp has half as many of both. */
LT_INLINE int sides_of(weight_format format) {
    return format > FP8 ? 2 : 1;
}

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

/* Run by RUN_TOKENS threads. */
LT_DEVICE void make_shared_run(const layer &job, int index, run &made) {
    int first = index * job.run_lengths[SHARED], own = threadIdx.x % RUN_TOKENS;
    made.rows[own] = first + own;
    if (own == 0)
        made.expert = 0, made.count = min(job.run_lengths[SHARED], job.tokens - first);
}

/* Run by one warp. An expert's pairs are cut into runs in their order. The run has no tokens unless it starts
 * at pair `leader`. */
static __device__ __noinline__ void find_run(const layer &job, int leader, run &made, uint16_t *pairs) {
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

/* How gate_up divides a part. A run has `tiles` CTAs, of whose warps the first `warps` work. */
struct gate_up_part {
    int tiles, warps, slot_bytes;
};

struct gate_up_shape {
    gate_up_part parts[2];
};

/* Makes `own` the routed run that starts at `pair`, and returns its tokens. */
LT_DEVICE int wait_for_run(const layer &job, int pair, run &own, uint16_t *pairs) {
    lt_wait_for_inputs();
    lt_let_next_start();
    if (threadIdx.x == 0 && job.tokens == 1) {
        int expert = lt_expert_of(job.routing, pair);
        own.count = expert >= 0, own.expert = expert, own.rows[0] = 0, pairs[0] = pair;
    } else if (threadIdx.x < LT_WARP && job.tokens > 1) {
        find_run(job, pair, own, pairs);
    }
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
    int part = blockIdx.x >= shared_ctas, warp = lt_warp_index(), tile, pair = -1, count;
    const auto [tiles, warps, slot_bytes] = shape.parts[part];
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
    }
    int sides = sides_of(gate.format), outputs = sides * ROWS / 2;
    lt_bf16 *inner = (lt_bf16 *)down.inputs + tile * outputs;
    unsigned inner_stride = down.input_pitch / sizeof(lt_bf16);
    float limit = job.limits[part];
    lt_situ situ = job.situ;
    lt_settle(inner, inner_stride, limit, situ.gate_bound);

    /* A warp's sums take the place of its slots. */
    auto slots_of = [&, bytes = SLOTS * slot_bytes](int of_warp) {
        return dynamic_shared() + of_warp * bytes;
    };
    float sums[4] = {};
    float gain = with_format(
        gate.format,
        [&, warps = warps, slot_bytes = slot_bytes ](auto format) __attribute__((always_inline)) {
            constexpr int SIDES = format.value > FP8 ? 2 : 1;
            split_cursor at = {&own, warp < warps ? warp / SIDES : gate.steps, warps / SIDES, gate.steps};
            step_stream<format.value, Style, split_cursor> stream(
                {warp % SIDES ? up : gate, tile * outputs}, {up, tile * outputs},
                {slots_of(warp), slot_bytes, job.run_lengths[part]}, at);
            if (part == ROUTED && !(count = wait_for_run(job, pair, own, pairs)))
                return 0.0f;
            stream.start(part == ROUTED);
            if constexpr (RELAY)
                return sum_in_relay(stream, at, SIDES, sums, batons[threadIdx.x % (SIDES * LT_WARP)]);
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
    for (unsigned i = threadIdx.x; i < count * ROWS; i += blockDim.x) {
        if (i % ROWS >= outputs)
            continue;
        const float *gates = (const float *)slots_of(0) + i;
        const float *ups = sides == 2 ? (const float *)slots_of(1) + i : gates + ROWS / 2;
        float both[2] = {};
#pragma unroll 4
        for (int other = 0; other < warps; other += sides) {
            unsigned at = (slots_of(other) - slots_of(0)) / sizeof(float);
            both[0] += gates[at], both[1] += ups[at];
        }
        lt_activate<1>(limit, situ, both);
        inner[(part == SHARED ? own.rows : pairs)[i / ROWS] * inner_stride + i % ROWS] =
            lt_round_to_bf16(both[0]);
    }
}

/* How a CTA of down divides a part among warps. An *item* is one split of a run. */
struct down_part {
    int warps, split_shift, slot_bytes, warp_bytes;
    int slots, sums; /* where these begin in shared memory; the second are [tokens or pairs][splits][ROWS] */
};

struct down_shape {
    down_part parts[2];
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
LT_DEVICE void combine(const layer &job, const down_shape &shape, int token, int row) {
    auto output = [&](int part, int index) {
        int splits = 1 << shape.parts[part].split_shift;
        const float *sums =
            (const float *)(dynamic_shared() + shape.parts[part].sums) + index * splits * ROWS + row;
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
            add(((const float *)(dynamic_shared() + shape.parts[ROUTED].sums))[pair * ROWS + row]);
    }
    /* The only writer: the atomic spares it a read. */
    atomicAdd((float *)job.output.data + token * job.output.stride + blockIdx.x * ROWS + row, sum);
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
    int warp = lt_warp_index(), part = warp >= shape.parts[SHARED].warps;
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
    warp_slots slots = {dynamic_shared() + own.slots + warp * own.warp_bytes, own.slot_bytes,
                        job.run_lengths[part]};
    float *all_sums = (float *)(dynamic_shared() + own.sums);
    with_format(
        of.format, [&](auto format) __attribute__((always_inline)) {
            int first_row = blockIdx.x * ROWS;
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
    for (unsigned i = threadIdx.x; i < job.tokens * ROWS; i += blockDim.x)
        combine(job, shape, i / ROWS, i % ROWS);
    if (blockIdx.x == 0 && threadIdx.x == 0 && job.experts_read)
        atomicAdd((unsigned long long *)job.experts_read, counts.y);
}

static product product_of(lt_weight weight, const void *inputs, int64_t input_stride, int lines) {
    return {.codes = (const char *)weight.data,
            .scales = (const char *)(weight.tiled ? weight.groups.scales : weight.scales),
            .inputs = (const char *)inputs,
            .code_bytes = (unsigned)lt_weight_bytes(weight),
            .scale_bytes = (unsigned)lt_scale_bytes(weight),
            .input_pitch = (unsigned)(input_stride * sizeof(lt_bf16)),
            .column_blocks = weight.columns / BLOCK_COLUMNS,
            .steps = (int)lt_blocks_for(weight.columns,
                                        slot_layout(format_of(weight), lines).blocks * BLOCK_COLUMNS),
            .group_shift = group_shift_of(weight),
            .format = format_of(weight)};
}

static int lines_of(const layer &job, int matrix) {
    return !job.batch_invariant ? fast_steps::LINES
           : matrix == DOWN     ? exact_steps::LINES
                                : relay_steps::LINES;
}

static void add_part(lt_exec &exec, layer &job, int part, const lt_mlp &mlp, lt_rows input, int rows) {
    void *inner = lt_scratch_take(&exec, (size_t)rows * mlp.gate.rows * sizeof(lt_bf16));
    job.products[GATE][part] = product_of(mlp.gate, input.data, input.stride, lines_of(job, GATE));
    job.products[UP][part] = product_of(mlp.up, input.data, input.stride, lines_of(job, UP));
    job.products[DOWN][part] = product_of(mlp.down, inner, mlp.down.columns, lines_of(job, DOWN));
}

static int slot_bytes_of(const layer &job, int matrix, int part) {
    const product &of = job.products[matrix][part];
    return of.steps ? slot_layout(of.format, lines_of(job, matrix)).bytes(job.run_lengths[part]) : 0;
}

/* The dynamic shared memory that a CTA may have, if a multiprocessor is to hold `resident`. */
static int room_for(lt_device *device, int resident) {
    constexpr int SYSTEM_BYTES = 1024, STATIC_BYTES = 128;
    return ((lt_cuda(device)->max_shared_bytes + SYSTEM_BYTES) / resident & -LT_LINE_BYTES) - SYSTEM_BYTES -
           STATIC_BYTES;
}

/* A warp takes about a microsecond over a step, and a CTA three to start. */
static void launch_gate_up(lt_device *device, const layer &job) {
    constexpr int MOST_AT_ONCE = 3, FEWEST_STEPS = 7, MOST_STEPS = 24, FEWEST_WARPS = 4;
    const int runs[2] = {job.shared_runs, job.routing.pairs};
    gate_up_shape shape = {};
    int ctas = 0;
    for (int part : {SHARED, ROUTED}) {
        const product &down = job.products[DOWN][part];
        shape.parts[part].tiles = down.column_blocks * BLOCK_COLUMNS / (sides_of(down.format) * ROWS / 2);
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
        int sides = sides_of(job.products[GATE][part].format), steps = sides * job.products[GATE][part].steps;
        own.slot_bytes = slot_bytes_of(job, GATE, part);
        int wanted = job.tokens == 1 ? steps : LT_MAX(steps / FEWEST_STEPS, FEWEST_WARPS);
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
    shape.weights = bytes, shape.runs = bytes + job.routing.pairs * sizeof(float);
    return shape.runs + (runs[SHARED] + runs[ROUTED]) * sizeof(run);
}

/* Warps go one by one to the part whose warps have the most steps, while all CTAs can be resident at once. */
static void launch_down(lt_device *device, const layer &job, int hidden) {
    constexpr int LEAST_BYTES = 48 << 10; /* of a CTA, or else they take turns */
    int ctas = hidden / ROWS;
    int resident =
        LT_MIN((int)lt_blocks_for(ctas, device->processors), lt_cuda(device)->max_shared_bytes / LEAST_BYTES);
    const int runs[2] = {job.shared_runs, job.routing.pairs};
    down_shape shape = {.parts = {{.warps = runs[SHARED] > 0}, {.warps = runs[ROUTED] > 0}}};
    int bytes = lay_out_down(job, shape), warps = shape.parts[SHARED].warps + shape.parts[ROUTED].warps;
    for (; warps < RESIDENT_WARPS / resident; warps++) {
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
        if (loads[part] <= SLOTS || needed > room_for(device, resident))
            break;
        shape = larger, bytes = needed;
    }
    lt_launch(device, job.batch_invariant ? down<exact_steps> : down<fast_steps>,
              {(unsigned)ctas, (unsigned)warps * LT_WARP, (size_t)bytes}, job, shape);
}

/* Room for a run's tokens is taken from the weights, and an expert with more is read again. */
static int choose_run_length(const lt_feed_forward_args &args) {
    int pairs = args.tokens * args.chosen, experts = LT_MAX(args.router_experts, args.expert_count),
        length = 1;
    while (length < LT_MIN(args.tokens, 2 * pairs < experts ? 2 : 4))
        length *= 2;
    return length;
}

void lt_feed_forward_gemv(lt_exec exec, const lt_feed_forward_args &args) {
    layer job = {.limits = {lt_limit_or_none(args.shared_limit), lt_limit_or_none(args.expert_limit)},
                 .tokens = args.tokens,
                 .chosen = args.chosen,
                 .run_lengths = {LT_MIN(args.tokens, (int)RUN_TOKENS), choose_run_length(args)},
                 .routing = lt_routing_of(args),
                 .topk_weights = args.topk_weights,
                 .experts_read = args.experts_read,
                 .output = args.output,
                 .situ = args.situ,
                 .batch_invariant = exec.device->batch_invariant};
    if (args.shared.gate.data) {
        job.shared_runs = lt_blocks_for(args.tokens, job.run_lengths[SHARED]);
        add_part(exec, job, SHARED, args.shared, args.input, args.tokens);
    }
    if (args.chosen)
        add_part(exec, job, ROUTED, args.experts[0], args.input, job.routing.pairs);
    if (exec.device->compute_capability >= 90) {
        job.prefetches_shared = 3 * (size_t)job.products[DOWN][SHARED].code_bytes <= SHARED_BYTES;
        job.next_weights = lt_weights_to_fetch(exec, args.tokens == 1 ? NEXT_BYTES : 0);
    }
    launch_gate_up(exec.device, job);
    launch_down(exec.device, job, args.chosen ? args.experts->down.rows : args.shared.down.rows);
}
