/* The GEMM of one token on sm_90, built for the time from the end of one launch to the end of the next.
 *
 * The weights' rows are dealt out evenly, to one block for each multiprocessor. A block fills its ring with
 * them before it waits for its input, so most weights arrive while earlier kernels still run. What follows
 * the wait lasts as long as one warp takes over its instructions, about 200 in a microsecond, so it is kept
 * short:
 *
 * - A warp keeps a *run* of the input's columns in registers, and takes pairs of rows. The tensor cores see
 * the run as eight segments, which are the columns of one operand and, for each row of the pair, eight rows
 * of the other. The wanted sums lie on the diagonals.
 * - The norm's scale multiplies the results, unless the normalised input is itself wanted.
 * - FP8 weights are widened to fp16. They meet the input times their scales, also in fp16, which rounds it
 * less than bf16 would.
 *
 * A spare block stores cache rows or chooses experts. */
#include "kernels/cuda/moe/choose.cuh"
#include "kernels/cuda/sm90/dense.h"
#include "kernels/cuda/sm90/row_store.cuh"

enum {
    WARPS = 15,
    CONSUMERS = WARPS * LT_WARP,
    THREADS = CONSUMERS + LT_WARP, /* the last warp fills the ring */
    RUN = 512,
    HELD = RUN / LT_WARP, /* columns of a lane */
    RUN_BLOCKS = RUN / LT_BLOCK,
    SEGMENTS = 8,
    MAX_STAGES = 16
};

struct gemv_part {
    const char *weight;
    const float *scales, *bias; /* with scales the weight is FP8 */
    char *output;
    int rows, block_rows, stages; /* block_rows is even */
    bool narrow;                  /* the output is bf16 */
};

struct gemv_args {
    int blocks, first_blocks[LT_MAX_PROJECTIONS]; /* of the GEMM, and of each part */
    int columns, runs, groups; /* warps form `groups` of `runs`; a stage has a pair of rows for each group */
    int sums_at;               /* in dynamic shared memory, after the ring */
    float inverse_columns;
    bool accumulate;
    const void *input;
    lt_bf16 *normalized; /* or NULL */
    lt_norm norm;
    unsigned *mailboxes; /* with `route`, they get the results */
    gemv_part parts[LT_MAX_PROJECTIONS];
    lt_route_args route;
    row_stores stores;
};

struct gemv_shared {
    lt_barrier full[MAX_STAGES], empty[MAX_STAGES];
    float squares[WARPS + 1][SEGMENTS]; /* zero past the runs */
};

/* A block's share. */
struct gemv_work {
    const gemv_part &part;
    int first_row, rows, row_bytes, stage_bytes;
};

LT_DEVICE gemv_work find_work(const gemv_args &args) {
    int index = 0;
#pragma unroll
    for (int p = 1; p < LT_MAX_PROJECTIONS; p++)
        index += blockIdx.x >= args.first_blocks[p];
    const gemv_part &part = args.parts[index];
    int first = (blockIdx.x - args.first_blocks[index]) * part.block_rows,
        bytes = args.columns << !part.scales;
    return {part, first, min(part.block_rows, part.rows - first), bytes, 2 * args.groups * bytes};
}

/* One thread. A block's weights are contiguous. */
LT_DEVICE void produce(const gemv_args &args, const gemv_work &work, gemv_shared &shared, uint32_t ring) {
    const char *weights = work.part.weight + (int64_t)work.first_row * work.row_bytes;
    int bytes = work.rows * work.row_bytes, stages = work.part.stages;
    uint64_t policy = lt_evict_first();
    auto load = [&](int at, int stage) {
        int length = min(work.stage_bytes, bytes - at);
        lt_arrive_expecting(&shared.full[stage], length);
        lt_load_bytes(ring + stage * work.stage_bytes, weights + at, length, &shared.full[stage], policy);
    };
    int at = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages && at < bytes; stage++, at += work.stage_bytes)
        load(at, stage);
#pragma unroll 1
    for (int later = at; later < bytes; later += work.stage_bytes)
        lt_prefetch_bytes(weights + later, min(work.stage_bytes, bytes - later));
#pragma unroll 1
    for (int stage = 0, parity = 0; at < bytes; at += work.stage_bytes) {
        lt_wait(&shared.empty[stage], parity);
        load(at, stage);
        if (++stage == stages)
            stage = 0, parity ^= 1;
    }
    lt_wait_for_inputs();
}

/* A lane's columns of a run are those that ldmatrix gives it of the weights: WORD neighbours in every 128
 * bytes. The second half of a run may lie past the end, and is then zero. */
template <int WORD> struct lane_columns {
    static constexpr int SPAN = WORD * LT_WARP;
    int first;
    bool whole;

    template <typename Visit> __device__ __forceinline__ void for_each_word(Visit visit) const {
#pragma unroll
        for (int i = 0; i < HELD; i += WORD)
            if (i < HELD / 2 || whole)
                visit(i, i / WORD * SPAN);
    }

    /* `from` is at the lane's first column. */
    template <bool FP32> __device__ __forceinline__ void load(float (&to)[HELD], const void *from) const {
        struct __align__(WORD * (FP32 ? 4 : 2)) stored {
            uint32_t words[FP32 ? WORD : WORD / 2];
        }
        loaded[HELD / WORD] = {};
        for_each_word([&](int i, int column) { loaded[i / WORD] = ((const stored *)from)[column / WORD]; });
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            uint32_t word = loaded[i / WORD].words[i % WORD / (FP32 ? 1 : 2)];
            to[i] = __uint_as_float(FP32 ? word : i % 2 ? word & 0xffff0000u : word << 16);
        }
    }
};

/* A warp's way through the ring. For each pair it leaves [run][segment] of two sums in shared memory. */
struct pair_reader {
    uint32_t address, second_half, full, sums;
    int stage = 0, parity = 0, stages, stage_bytes, sums_step;
    int row, row_step, rows, released_until; /* the next pair, and others, counted within the block */
    bool diagonal, odd;

    __device__ pair_reader(const gemv_args &args, const gemv_work &work, gemv_shared &shared, uint32_t ring,
                           int run, int group, bool whole) {
        int lane = threadIdx.x % LT_WARP, run_bytes = RUN << !work.part.scales;
        row = 2 * group, row_step = 2 * args.groups, rows = group < args.groups ? work.rows : 0;
        stages = work.part.stages, stage_bytes = work.stage_bytes,
        released_until = rows - stages * row_step + row;
        address = ring + (row + lane / 8 % 2) * work.row_bytes + run * run_bytes + lane / 16 * LT_LINE_BYTES +
                  lane % 8 * 16;
        second_half = whole ? run_bytes / 2 : 0;
        full = lt_shared_address(shared.full);
        sums_step = args.groups * args.runs * SEGMENTS * sizeof(float2);
        sums = ring + args.sums_at + ((group * args.runs + run) * SEGMENTS + lane / 4) * sizeof(float2);
        diagonal = lane % 4 == lane / 8, odd = lane / 4 % 2;
        lt_settle(address, second_half, full, sums, stages, stage_bytes, sums_step, row, row_step, rows,
                  released_until);
    }

    /* Takes the pairs before row `end`. multiply(sums, address, half) adds half of the run. */
    template <typename Multiply>
    __device__ __forceinline__ void read(int end, float scale, Multiply multiply) {
#pragma unroll 1
        for (; row < end; row += row_step, sums += sums_step) {
            lt_barrier *barrier = (lt_barrier *)__cvta_shared_to_generic(full) + stage;
            float first[4] = {}, second[4] = {};
            lt_wait(barrier, parity);
            multiply(first, address + stage * stage_bytes, 0);
            multiply(second, address + stage * stage_bytes + second_half, 1);
            if (diagonal)
                *(float2 *)__cvta_shared_to_generic(sums) = {
                    scale * (odd ? first[1] + second[1] : first[0] + second[0]),
                    scale * (odd ? first[3] + second[3] : first[2] + second[2])};
            if (row < released_until && threadIdx.x % LT_WARP == 0)
                lt_arrive(barrier + MAX_STAGES);
            if (++stage == stages)
                stage = 0, parity ^= 1;
        }
    }
};

/* Widens two words of e4m3, one of each row, and multiplies them in fp16. */
LT_DEVICE void multiply_e4m3(float (&sums)[4], uint32_t upper, uint32_t lower, uint32_t b0, uint32_t b1) {
    asm("{ .reg .b16 h<4>; .reg .b32 a<4>; mov.b32 {h0, h2}, %4; mov.b32 {h1, h3}, %5;"
        "cvt.rn.f16x2.e4m3x2 a0, h0; cvt.rn.f16x2.e4m3x2 a1, h1; cvt.rn.f16x2.e4m3x2 a2, h2; "
        "cvt.rn.f16x2.e4m3x2 a3, h3;"
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {a0, a1, a2, a3}, {%6, %7}, "
        "{%0, %1, %2, %3}; }"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper), "r"(lower), "r"(b0), "r"(b1));
}

/* The weights' scales for a run, in one block of rows. */
struct run_scales {
    float values[RUN_BLOCKS];

    LT_DEVICE const float *address(const gemv_args &args, const gemv_work &work, unsigned row, int run) {
        return work.part.scales + (work.first_row + row) / LT_BLOCK * ((unsigned)args.columns / LT_BLOCK) +
               run * RUN_BLOCKS;
    }

    __device__ __forceinline__ void load(const gemv_args &args, const gemv_work &work, int row, int run,
                                         bool whole) {
        const float *from = address(args, work, row, run);
#pragma unroll
        for (int i = 0; i < RUN_BLOCKS; i++)
            values[i] = row < work.rows && (i < RUN_BLOCKS / 2 || whole) ? from[i] : 0;
    }
};

/* Takes the pairs before row `end`, which all have `scales`. */
LT_DEVICE void read_e4m3(pair_reader &reader, int end, const float (&input)[HELD], const run_scales &scales) {
    constexpr int WORD = HELD / RUN_BLOCKS;
    float largest = 0;
#pragma unroll
    for (int i = 0; i < HELD; i += WORD)
        largest = fmaxf(largest, fabsf(scales.values[i / WORD]) *
                                     fmaxf(fmaxf(fabsf(input[i]), fabsf(input[i + 1])),
                                           fmaxf(fabsf(input[i + 2]), fabsf(input[i + 3]))));
    /* The largest goes to between 2^14 and 2^15. */
    uint32_t exponent = max(__reduce_max_sync(LT_ALL_LANES, __float_as_uint(largest)) >> 23, 40u) - 14;
    float scale = __uint_as_float(exponent << 23);
    uint32_t b[HELD / 2];
#pragma unroll
    for (int i = 0; i < HELD; i += 2) {
        float factor = scales.values[i / WORD] * inverse_power_of_two(scale);
        asm("cvt.rn.f16x2.f32 %0, %1, %2;"
            : "=r"(b[i / 2])
            : "f"(input[i + 1] * factor), "f"(input[i] * factor));
    }
    reader.read(end, scale, [&](float(&sums)[4], uint32_t address, int half) {
        uint32_t codes[4];
        lt_load_matrices(codes, address);
        multiply_e4m3(sums, codes[0], codes[1], b[4 * half], b[4 * half + 1]);
        multiply_e4m3(sums, codes[2], codes[3], b[4 * half + 2], b[4 * half + 3]);
    });
}

LT_DEVICE void sync_consumers() {
    lt_named_sync(1, CONSUMERS);
}

/* The input's inverse RMS, in every lane of a warp. */
LT_DEVICE float inverse_rms(const gemv_args &args, const gemv_shared &shared) {
    static_assert((WARPS + 1) * SEGMENTS == 4 * LT_WARP);
    float4 four = ((const float4 *)shared.squares)[threadIdx.x % LT_WARP];
    return rsqrtf(lt_warp_sum((four.x + four.y) + (four.z + four.w)) * args.inverse_columns +
                  args.norm.epsilon);
}

/* Eight lanes add up the sums of a pair of rows, and the first two write them. */
struct row_writer {
    static constexpr int PAIRS_AT_ONCE = CONSUMERS / SEGMENTS;
    uint32_t sums;
    char *output;
    int rows; /* from the thread's pair on */
    float bias;
    bool narrow;

    __device__ row_writer(const gemv_args &args, const gemv_work &work, uint32_t ring)
        : narrow(work.part.narrow) {
        int pair = threadIdx.x / SEGMENTS, own = threadIdx.x % SEGMENTS,
            row = work.first_row + 2 * pair + own;
        sums = ring + args.sums_at + (pair * args.runs * SEGMENTS + own) * sizeof(float2);
        output = (args.mailboxes ? (char *)args.mailboxes : work.part.output) + row * (narrow ? 2 : 4);
        rows = work.rows - 2 * pair;
        bias = work.part.bias && own < min(rows, 2) ? work.part.bias[row] : 0;
        lt_settle(sums, output, rows, bias);
    }

    __device__ __forceinline__ void write(const gemv_args &args, const gemv_shared &shared,
                                          bool normalizes) const {
        constexpr int IN_FLIGHT = 5;
        const float2 *from = (const float2 *)__cvta_shared_to_generic(sums);
        float2 sum = {};
#pragma unroll 1
        for (int left = rows > 0 ? args.runs : 0; left > 0; left -= IN_FLIGHT, from += IN_FLIGHT * SEGMENTS) {
#pragma unroll
            for (int run = 0; run < IN_FLIGHT; run++)
                if (run < left)
                    sum = {sum.x + from[run * SEGMENTS].x, sum.y + from[run * SEGMENTS].y};
        }
        float scale = normalizes ? inverse_rms(args, shared) : 1;
        bool odd = threadIdx.x % 2;
        float value = (odd ? sum.y : sum.x) + __shfl_xor_sync(LT_ALL_LANES, odd ? sum.x : sum.y, 1);
        value += __shfl_xor_sync(LT_ALL_LANES, value, 2);
        value = (value + __shfl_xor_sync(LT_ALL_LANES, value, 4)) * scale + bias;
        if ((int)(threadIdx.x % SEGMENTS) >= min(rows, 2))
            return;
        if (args.accumulate) /* the only writer: the atomic spares it a trip for the old value */
            atomicAdd((float *)output, value);
        else if (narrow)
            *(lt_bf16 *)output = lt_round_to_bf16(value);
        else
            *(volatile uint32_t *)output = args.mailboxes ? lt_key_of(value) : __float_as_uint(value);
    }
};

template <bool FP32, bool FP8>
LT_DEVICE void consume(const gemv_args &args, const gemv_work &work, gemv_shared &shared, uint32_t ring) {
    constexpr int WORD = FP8 ? 4 : 2;
    int lane = threadIdx.x % LT_WARP, warp = lt_warp_index(), run = warp % args.runs,
        group = warp / args.runs;
    lane_columns<WORD> columns = {run * RUN + lane * WORD, (run + 1) * RUN <= args.columns};
    float gains[HELD], input[HELD];
    bool normalizes = args.norm.weight, exactly = !FP8 && args.normalized;
    if (normalizes)
        columns.template load<true>(gains, args.norm.weight + columns.first);
    pair_reader reader(args, work, shared, ring, run, group, columns.whole);
    run_scales scales;
    if (FP8) { /* the block's rows lie under two blocks of scales at most */
        asm volatile("prefetch.global.L1 [%0];" ::"l"(run_scales::address(args, work, work.rows - 1, run)));
        scales.load(args, work, reader.row, run, columns.whole);
    }
    row_writer writer(args, work, ring);
    const char *source = (const char *)args.input + columns.first * (FP32 ? 4 : 2);
    lt_settle(source);
    lt_wait_for_inputs();

    columns.template load<FP32>(input, source);
    if (normalizes) {
        float squares[4] = {};
#pragma unroll
        for (int i = 0; i < HELD; i++)
            squares[i % 4] += input[i] * input[i];
        float sum = lt_warp_sum((squares[0] + squares[1]) + (squares[2] + squares[3]), LT_WARP / SEGMENTS);
        shared.squares[warp][lane / 4] = group == 0 ? sum : 0;
        if (exactly) {
            sync_consumers();
            float exact = inverse_rms(args, shared);
#pragma unroll
            for (float &value : input)
                value *= exact;
        }
#pragma unroll
        for (int i = 0; i < HELD; i++)
            input[i] *= gains[i];
    }
    uint32_t b[HELD / 2];
    if constexpr (FP8) {
        while (reader.row < reader.rows) {
            int end = ((work.first_row + reader.row) | LT_BLOCK - 1) + 1 - work.first_row;
            read_e4m3(reader, min(end, reader.rows), input, scales);
            if (end < reader.rows)
                scales.load(args, work, end, run, columns.whole);
        }
    } else {
#pragma unroll
        for (int i = 0; i < HELD / 2; i++)
            b[i] = lt_pack_bf16(input[2 * i], input[2 * i + 1]);
        reader.read(reader.rows, 1, [&](float(&sums)[4], uint32_t address, int half) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint32_t a[4];
                lt_load_matrices(a, address + 2 * i * LT_LINE_BYTES);
                lt_mma(sums, a, b[4 * half + 2 * i], b[4 * half + 2 * i + 1]);
            }
        });
    }
    sync_consumers();
    if (warp * 2 * LT_WARP / SEGMENTS < work.rows)
        writer.write(args, shared, normalizes && !exactly);
    if constexpr (!FP8)
        if (exactly && blockIdx.x == 0 && group == 0)
            columns.for_each_word([&](int i, int column) {
                *(uint32_t *)(args.normalized + columns.first + column) = b[i / 2];
            });
}

/* Logits come in the device's counters. They come as keys, which are never zero, so each is its own flag and
 * needs no fence. Only this block waits, so those that it waits for always find room to run. */
LT_DEVICE void choose_experts(const gemv_args &args, lt_choice &choice) {
    lt_expert_chooser chooser(args.route.router, choice);
    volatile unsigned *mailbox = args.mailboxes + threadIdx.x;
    unsigned key = 0;
    lt_wait_for_inputs();
    if (chooser.exists) {
        while (!(key = *mailbox))
            ;
        *mailbox = 0;
    }
    __syncwarp();
    chooser.choose(lt_value_of(key), args.route.token_ids, args.route.ids, args.route.topk_weights);
}

template <bool FP32>
static __global__ void __launch_bounds__(THREADS, 2) gemv(const __grid_constant__ gemv_args args) {
    extern __shared__ __align__(LT_LINE_BYTES) char memory[];
    __shared__ __align__(16) gemv_shared shared;
    lt_let_next_start();
    if (blockIdx.x == args.blocks) {
        if (args.mailboxes)
            choose_experts(args, *(lt_choice *)memory);
        else
            store_rows(args.stores, 0, memory);
        return;
    }
    gemv_work work = find_work(args);
    if (threadIdx.x < MAX_STAGES) {
        lt_barrier_init(&shared.full[threadIdx.x], 1);
        lt_barrier_init(&shared.empty[threadIdx.x], args.groups * args.runs);
        lt_publish_barriers();
        shared.squares[WARPS][threadIdx.x % SEGMENTS] = 0;
    }
    __syncthreads();
    uint32_t ring = lt_shared_address(memory);
    if (threadIdx.x == CONSUMERS)
        produce(args, work, shared, ring);
    else if (threadIdx.x < CONSUMERS && work.part.scales)
        consume<FP32, true>(args, work, shared, ring);
    else if (threadIdx.x < CONSUMERS)
        consume<FP32, false>(args, work, shared, ring);
}

/* Gives each block `pairs` pairs of FP8 rows, or half as many of bf16, and returns the blocks. */
static int deal_rows(const lt_linear_args &args, int pairs, gemv_args &gemv) {
    int blocks = 0;
    for (int p = 0; p < LT_MAX_PROJECTIONS; p++) {
        gemv.first_blocks[p] = p < args.count ? blocks : INT32_MAX;
        if (p >= args.count)
            continue;
        gemv_part &part = gemv.parts[p];
        part.block_rows = 2 * (part.scales ? pairs : LT_MAX(pairs / 2, 1));
        blocks += (int)lt_ceil_div(part.rows, part.block_rows);
    }
    return blocks;
}

/* Returns the bytes of dynamic shared memory, or 0 if a block would have too many rows. The ring leaves room
 * for the next launch's. */
static size_t plan(const lt_linear_args &args, int processors, gemv_args &gemv) {
    constexpr int RING_BYTES = 128 << 10, MOST_SUM_BYTES = 16 << 10;
    for (int pairs = 1; (gemv.blocks = deal_rows(args, pairs, gemv)) > processors; pairs++)
        if (pairs > 2 * row_writer::PAIRS_AT_ONCE)
            return 0;
    int pairs = 0;
    for (gemv_part *part = gemv.parts; part < gemv.parts + args.count; part++) {
        int row_bytes = gemv.columns << !part->scales, stage_bytes = 2 * gemv.groups * row_bytes;
        part->stages = LT_MIN(RING_BYTES / stage_bytes, MAX_STAGES);
        gemv.sums_at = LT_MAX(gemv.sums_at, LT_MIN(part->stages * stage_bytes, part->block_rows * row_bytes));
        pairs = LT_MAX(pairs, part->block_rows / 2);
    }
    size_t sum_bytes = pairs * gemv.runs * SEGMENTS * sizeof(float2);
    return pairs <= row_writer::PAIRS_AT_ONCE && sum_bytes <= MOST_SUM_BYTES ? gemv.sums_at + sum_bytes : 0;
}

bool lt_hopper_gemv(lt_exec exec, const lt_linear_args *args, lt_dense_extras extras) {
    int columns = args->projections[0].weight.columns;
    if (!lt_suits_hopper_dense(exec.device, *args, extras) || args->tokens != 1 ||
        exec.device->batch_invariant || columns % (RUN / 2) || columns > WARPS * RUN ||
        (extras.route && extras.route->router.weight.rows > THREADS))
        return false;
    gemv_args all = {.columns = columns, .runs = (int)lt_ceil_div(columns, RUN)};
    all.groups = WARPS / all.runs;
    for (int p = 0; p < args->count; p++) {
        const lt_projection &projection = args->projections[p];
        const lt_weight &weight = projection.weight;
        if (weight.dtype == LT_E4M3_CODE)
            return false;
        all.parts[p] = {(const char *)weight.data, weight.dtype == LT_E4M3 ? weight.scales : NULL,
                        projection.bias, (char *)projection.output.data, weight.rows};
        all.parts[p].narrow = projection.output.dtype == LT_BF16;
    }
    int spare = extras.route || extras.update_count;
    size_t shared_bytes = plan(*args, exec.device->processors - spare, all);
    if (!shared_bytes || !make_row_stores(extras.updates, extras.update_count, all.stores))
        return false;
    all.inverse_columns = 1.0f / columns;
    all.accumulate = args->accumulate;
    all.input = args->input.data;
    all.normalized = (lt_bf16 *)extras.normalized.data;
    all.norm = args->norm;
    if (extras.route) {
        all.route = *extras.route;
        all.mailboxes = lt_cuda(exec.device)->counters;
    }
    if (spare)
        shared_bytes =
            LT_MAX(shared_bytes, LT_MAX(sizeof(lt_choice), LT_MAX_FUSED_UPDATES * sizeof(store_memory)));
    auto kernel = args->input.dtype == LT_F32 ? gemv<true> : gemv<false>;
    lt_launch(exec.device, kernel, {(unsigned)(all.blocks + spare), THREADS, shared_bytes}, all);
    return true;
}
