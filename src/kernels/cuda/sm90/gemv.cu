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
 * - FP8 weights are widened to fp16. They meet the input in fp16 too, which rounds it less than bf16 would.
 * In each half of a run a segment is then 32 neighbouring columns, whose scale multiplies the result.
 *
 * Spare blocks store cache rows, compress or choose experts. */
#include "kernels/cuda/hold.cuh"
#include "kernels/cuda/indexer/compressor.cuh"
#include "kernels/cuda/moe/choose.cuh"
#include "kernels/cuda/sm90/dense.h"
#include "kernels/cuda/sm90/row_store.cuh"

#include <type_traits>

enum {
    WARPS = 16,
    THREADS = WARPS * LT_WARP,
    RUN = 512,
    HELD = RUN / LT_WARP, /* columns of a lane */
    SEGMENTS = 8,
    MAX_STAGES = WARPS
};

struct gemv_part {
    const char *weight;
    const void *scales; /* with them the weight is FP8 */
    const float *bias;
    char *output;
    int rows, block_rows, stages; /* block_rows is even */
    bool narrow;                  /* the output is bf16 */
    bool grouped;                 /* the scales are MXFP8's */
};

struct gemv_args {
    int blocks, first_blocks[LT_MAX_PROJECTIONS]; /* of the GEMM, and of each part */
    int columns, runs, groups; /* warps form `groups` of `runs`; a stage has a pair of rows for each group */
    int scales_at, sums_at;    /* in dynamic shared memory, after the ring */
    float inverse_columns;
    bool accumulate;
    const void *input;
    lt_bf16 *normalized; /* or NULL */
    lt_norm norm;
    unsigned *mailboxes; /* with `route`, they get the results */
    gemv_part parts[LT_MAX_PROJECTIONS];
    bool compresses;
    union {
        lt_route_args route;
        row_stores stores;
        lt_compress_args compress;
    };
};

struct gemv_shared {
    float squares[WARPS][2]; /* zero past the runs */
    lt_barrier full[MAX_STAGES], scales;
    unsigned readers[MAX_STAGES]; /* that have finished with the stage */
};

union spare_memory {
    lt_choice choice;
    store_memory stores[LT_MAX_FUSED_UPDATES];
    lt_compressor_memory compressor;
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

/* One thread loads the stage's worth of the block's weights, which are contiguous, from row `row` on. */
LT_DEVICE void load_stage(const gemv_work &work, gemv_shared &shared, uint32_t ring, int stage, int row) {
    int bytes = min(work.stage_bytes, (work.rows - row) * work.row_bytes);
    lt_arrive_expecting(&shared.full[stage], bytes);
    lt_load_bytes(ring + stage * work.stage_bytes,
                  work.part.weight + (int64_t)(work.first_row + row) * work.row_bytes, bytes,
                  &shared.full[stage], lt_evict_first());
}

/* Each warp's first lane starts one stage, and asks the L2 cache for what it will hold later. */
LT_DEVICE void start_ring(const gemv_args &args, const gemv_work &work, gemv_shared &shared, uint32_t ring) {
    int stage = lt_warp_index(), stage_rows = 2 * args.groups, row = stage * stage_rows;
    if (!lt_elect())
        return;
    if (stage == WARPS - 1 && work.part.grouped) {
        int row_bytes = work.row_bytes / LT_MIN_GROUP;
        lt_barrier_init(&shared.scales, 1);
        lt_publish_barriers();
        lt_arrive_expecting(&shared.scales, work.rows * row_bytes);
        lt_load_bytes(ring + args.scales_at,
                      (const char *)work.part.scales + (int64_t)work.first_row * row_bytes,
                      work.rows * row_bytes, &shared.scales, lt_evict_first());
    }
    if (stage >= work.part.stages || row >= work.rows)
        return;
    shared.readers[stage] = 0;
    lt_barrier_init(&shared.full[stage], 1);
    lt_publish_barriers();
    load_stage(work, shared, ring, stage, row);
#pragma unroll 1
    while ((row += work.part.stages * stage_rows) < work.rows)
        lt_prefetch_bytes(work.part.weight + (int64_t)(work.first_row + row) * work.row_bytes,
                          min(stage_rows, work.rows - row) * work.row_bytes);
}

/* A lane's columns of a run are those that ldmatrix gives it of the weights, in words of WORD. The second
 * half of a run may lie past the end, and is then zero. In bf16 a lane has a word in every 128 bytes. In FP8
 * it has one in either half of its segment, and later segments take those in the other order, which spreads
 * the banks. */
template <int WORD> struct lane_columns {
    int first, second; /* the second word's, from the first's */
    bool whole;

    __device__ lane_columns(int run, int columns) : whole((run + 1) * RUN <= columns) {
        int lane = threadIdx.x % LT_WARP;
        first = run * RUN + (WORD == 2 ? lane * WORD : lane / 4 * 32 + lane / 16 * 16 + lane % 4 * WORD);
        second = lane < 16 ? 16 : -16;
    }

    template <typename Visit> __device__ __forceinline__ void for_each_word(Visit visit) const {
#pragma unroll
        for (int i = 0; i < HELD; i += WORD)
            if (i < HELD / 2 || whole)
                visit(i, WORD == 2 ? i * LT_WARP : i / 8 * (RUN / 2) + i / WORD % 2 * second);
    }

    /* `from` is at the lane's first column. */
    template <bool FP32> __device__ __forceinline__ void load(float (&to)[HELD], const void *from) const {
        struct __align__(WORD * (FP32 ? 4 : 2)) stored {
            uint32_t words[FP32 ? WORD : WORD / 2];
        }
        loaded[HELD / WORD] = {};
        for_each_word([&](int i, int column) {
            loaded[i / WORD] = *(const stored *)((const char *)from + column * (FP32 ? 4 : 2));
        });
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            uint32_t word = loaded[i / WORD].words[i % WORD / (FP32 ? 1 : 2)];
            to[i] = __uint_as_float(FP32 ? word : i % 2 ? word & 0xffff0000u : word << 16);
        }
    }
};

/* A warp's way through the ring, two stages at a time. For each pair it leaves [run][segment] of two sums in
 * shared memory. The last warp to finish with a stage refills it. */
struct pair_reader {
    uint32_t address, second_half, sums;
    int row, rows; /* the next pair, and the end, counted within the block */
    bool diagonal, odd;

    __device__ pair_reader(const gemv_args &args, const gemv_work &work, uint32_t ring, int run, int group,
                           bool whole) {
        int lane = threadIdx.x % LT_WARP, run_bytes = RUN << !work.part.scales;
        row = 2 * group, rows = group < args.groups ? work.rows : 0;
        int piece = work.part.scales ? lane % 8 * 2 + (lane / 16 ^ lane % 8 / 4) : lane / 16 * 8 + lane % 8;
        address = ring + (row + lane / 8 % 2) * work.row_bytes + run * run_bytes + piece * 16;
        second_half = whole ? run_bytes / 2 : 0;
        sums = ring + args.sums_at + ((group * args.runs + run) * SEGMENTS + lane / 4) * sizeof(float2);
        diagonal = lane % 4 == lane / 8, odd = lane / 4 % 2;
        lt_hold(address, sums);
    }

    /* multiply(row, first, second) gets the addresses of the run's halves, and returns the pair's sums. */
    template <typename Multiply>
    __device__ __forceinline__ void read(const gemv_args &args, const gemv_work &work, gemv_shared &shared,
                                         uint32_t ring, Multiply multiply) {
        int row_step = 2 * args.groups, sums_step = args.groups * args.runs * SEGMENTS * sizeof(float2);
        int stages = work.part.stages, refilled = stages * row_step;
#pragma unroll 1
        for (int stage = 0, parity = 0; row < rows; row += 2 * row_step, sums += 2 * sums_step) {
            int second = row + row_step < rows; /* otherwise the first stage stands for it */
            uint32_t at[2] = {address + stage * work.stage_bytes,
                              address + (stage + second) * work.stage_bytes};
            lt_wait(&shared.full[stage], parity);
            lt_wait(&shared.full[stage + second], parity);
            float2 pairs[2] = {multiply(row, at[0], at[0] + second_half),
                               multiply(row + second * row_step, at[1], at[1] + second_half)};
            if (diagonal) {
                *(float2 *)__cvta_shared_to_generic(sums) = pairs[0];
                *(float2 *)__cvta_shared_to_generic(sums + second * sums_step) = pairs[1];
            }
            if (refilled < rows && lt_elect()) {
                unsigned last = args.groups * args.runs - 1;
                if (atomicInc(&shared.readers[stage], last) == last)
#pragma unroll 1
                    for (int i = 0; i < 2 && refilled + i * row_step < rows; i++)
                        load_stage(work, shared, ring, stage + i, refilled + i * row_step);
            }
            refilled += 2 * row_step;
            if ((stage += 2) == stages)
                stage = 0, parity ^= 1;
        }
    }

    __device__ __forceinline__ float2 on_diagonal(const float (&products)[4]) const {
        return {odd ? products[1] : products[0], odd ? products[3] : products[2]};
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

/* The scales of the lane's segment, for each half of a run and a pair of rows. Construction reads only
 * weights. */
struct block_scales {
    float values[2][2]; /* the block's rows lie under two blocks of scales at most */
    int second_row;

    __device__ block_scales(const gemv_args &args, const gemv_work &work, gemv_shared &, uint32_t, int run,
                            bool whole) {
        second_row = LT_BLOCK - work.first_row % LT_BLOCK;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            unsigned row = work.first_row + i / 2 * (work.rows - 1);
            const float *from = (const float *)work.part.scales +
                                row / LT_BLOCK * ((unsigned)args.columns / LT_BLOCK) +
                                run * (RUN / LT_BLOCK) + threadIdx.x % LT_WARP / 16;
            values[i / 2][i % 2] = i % 2 == 0 || whole ? from[i % 2 * 2] : 0;
        }
    }

    __device__ __forceinline__ void await() const {}

    __device__ __forceinline__ float2 of(int row, int half) const {
        float scale = row < second_row ? values[0][half] : values[1][half];
        return {scale, scale};
    }
};

struct group_scales {
    uint32_t first, second_half, row_bytes;
    lt_barrier *barrier;

    __device__ group_scales(const gemv_args &args, const gemv_work &, gemv_shared &shared, uint32_t ring,
                            int run, bool whole) {
        first = ring + args.scales_at + run * (RUN / LT_MIN_GROUP) + threadIdx.x % LT_WARP / 4;
        second_half = whole ? SEGMENTS : 0, row_bytes = args.columns / LT_MIN_GROUP;
        barrier = &shared.scales;
        lt_hold(first);
    }

    __device__ __forceinline__ void await() const {
        lt_wait(barrier, 0);
    }

    __device__ __forceinline__ float2 of(int row, int half) const {
        uint32_t at = first + row * row_bytes + half * second_half;
        auto scale = [](uint32_t from) {
            return __uint_as_float(*(uint8_t *)__cvta_shared_to_generic(from) << 23);
        };
        return {scale(at), scale(at + row_bytes)};
    }
};

struct no_scales {
    __device__ no_scales(const gemv_args &, const gemv_work &, gemv_shared &, uint32_t, int, bool) {}

    __device__ __forceinline__ void await() const {}
};

/* read(multiply) is the reader's. */
template <typename Scales, typename Read>
LT_DEVICE void read_e4m3(const pair_reader &reader, Read read, const float (&input)[HELD],
                         const Scales &scales) {
    float largest[4];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        largest[i % 4] = i < 4 ? fabsf(input[i]) : fmaxf(largest[i % 4], fabsf(input[i]));
    /* The largest goes to between 2^14 and 2^15. */
    uint32_t bits = __float_as_uint(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
    float scale = __uint_as_float(max(__reduce_max_sync(LT_ALL_LANES, bits) >> 23, 15u) - 14 << 23);
    uint32_t b[HELD / 2];
#pragma unroll
    for (int i = 0; i < HELD; i += 2)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;"
            : "=r"(b[i / 2])
            : "f"(input[i + 1] * inverse_power_of_two(scale)), "f"(input[i] * inverse_power_of_two(scale)));
    read([&](int row, uint32_t first, uint32_t second) {
        uint32_t codes[2][4];
        lt_load_matrices(codes[0], first);
        lt_load_matrices(codes[1], second);
        float2 pair = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float products[4] = {};
            multiply_e4m3(products, codes[half][0], codes[half][1], b[4 * half], b[4 * half + 1]);
            multiply_e4m3(products, codes[half][2], codes[half][3], b[4 * half + 2], b[4 * half + 3]);
            float2 own = reader.on_diagonal(products), factors = scales.of(row, half);
            pair = {pair.x + own.x * factors.x, pair.y + own.y * factors.y};
        }
        return float2{pair.x * scale, pair.y * scale};
    });
}

/* The input's inverse RMS, in every lane of a warp. */
LT_DEVICE float inverse_rms(const gemv_args &args, const gemv_shared &shared) {
    static_assert(2 * WARPS == 4 * SEGMENTS);
    float4 four = ((const float4 *)shared.squares)[threadIdx.x % SEGMENTS];
    return rsqrtf(lt_warp_sum((four.x + four.y) + (four.z + four.w), SEGMENTS) * args.inverse_columns +
                  args.norm.epsilon);
}

/* Eight lanes add up the sums of a pair of rows, and the first two write them. */
struct row_writer {
    static constexpr int PAIRS_AT_ONCE = THREADS / SEGMENTS;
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
        lt_hold(sums, output);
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
        float inverse = inverse_rms(args, shared), scale = normalizes ? inverse : 1;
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

template <bool FP32, typename Scales>
LT_DEVICE void consume(const gemv_args &args, const gemv_work &work, gemv_shared &shared, uint32_t ring) {
    constexpr bool FP8 = !std::is_same_v<Scales, no_scales>;
    constexpr int WORD = FP8 ? 4 : 2;
    int lane = threadIdx.x % LT_WARP, warp = lt_warp_index(), run = warp % args.runs,
        group = warp / args.runs;
    lane_columns<WORD> columns(run, args.columns);
    float gains[HELD], input[HELD];
    bool normalizes = args.norm.weight, exactly = !FP8 && args.normalized;
    if (normalizes)
        columns.template load<true>(gains, args.norm.weight + columns.first);
    pair_reader reader(args, work, ring, run, group, columns.whole);
    Scales scales(args, work, shared, ring, run, columns.whole);
    row_writer writer(args, work, ring);
    const char *source = (const char *)args.input + columns.first * (FP32 ? 4 : 2);
    lt_hold(source);
    if (group || !normalizes)
        shared.squares[warp][lane / 16] = 0;
    __syncthreads();
    scales.await();
    lt_wait_for_inputs();

    columns.template load<FP32>(input, source);
    if (normalizes) {
        if (group == 0) {
            float squares[4] = {};
#pragma unroll
            for (int i = 0; i < HELD; i++)
                squares[i % 4] += input[i] * input[i];
            shared.squares[warp][lane / 16] =
                lt_warp_sum((squares[0] + squares[1]) + (squares[2] + squares[3]), 16);
        }
        if (exactly) {
            __syncthreads();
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
    auto read = [&](auto multiply) { reader.read(args, work, shared, ring, multiply); };
    if constexpr (FP8) {
        if (reader.row < reader.rows)
            read_e4m3(reader, read, input, scales);
    } else {
#pragma unroll
        for (int i = 0; i < HELD / 2; i++)
            b[i] = lt_pack_bf16(input[2 * i], input[2 * i + 1]);
        read([&](int, uint32_t first, uint32_t second) {
            float products[2][4] = {};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t a[4];
                lt_load_matrices(a, (i < 2 ? first : second) + i % 2 * 2 * LT_LINE_BYTES);
                lt_mma(products[i / 2], a, b[2 * i], b[2 * i + 1]);
            }
            float2 halves[] = {reader.on_diagonal(products[0]), reader.on_diagonal(products[1])};
            return float2{halves[0].x + halves[1].x, halves[0].y + halves[1].y};
        });
    }
    __syncthreads();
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
    if (blockIdx.x >= args.blocks) {
        if (args.mailboxes)
            choose_experts(args, *(lt_choice *)memory);
        else if (!args.compresses)
            store_rows(args.stores, 0, memory);
        else if (!FP32 && threadIdx.x < LT_COMPRESSOR_THREADS)
            lt_compress_token(args.compress, args.compress.parts[blockIdx.x - args.blocks], 0,
                              *(lt_compressor_memory *)memory, 1);
        return;
    }
    gemv_work work = find_work(args);
    uint32_t ring = lt_shared_address(memory);
    start_ring(args, work, shared, ring);
    __syncwarp();
    if (work.part.grouped)
        consume<FP32, group_scales>(args, work, shared, ring);
    else if (work.part.scales)
        consume<FP32, block_scales>(args, work, shared, ring);
    else
        consume<FP32, no_scales>(args, work, shared, ring);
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
    int pairs = 0, scale_bytes = 0;
    for (gemv_part *part = gemv.parts; part < gemv.parts + args.count; part++) {
        int row_bytes = gemv.columns << !part->scales, stage_bytes = 2 * gemv.groups * row_bytes;
        part->stages = LT_MIN(RING_BYTES / stage_bytes / 2 * 2, MAX_STAGES);
        gemv.scales_at =
            LT_MAX(gemv.scales_at, LT_MIN(part->stages * stage_bytes, part->block_rows * row_bytes));
        scale_bytes = LT_MAX(scale_bytes, part->grouped * part->block_rows * row_bytes / LT_MIN_GROUP);
        pairs = LT_MAX(pairs, part->block_rows / 2);
    }
    gemv.sums_at = gemv.scales_at + scale_bytes;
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
        bool grouped = weight.dtype == LT_E4M3_CODE;
        if (grouped && (weight.groups.dtype != LT_E8M0 || weight.groups.size != LT_MIN_GROUP ||
                        weight.rows % 2 || (uintptr_t)weight.groups.scales % 16))
            return false;
        all.parts[p] = {(const char *)weight.data,
                        grouped                   ? weight.groups.scales
                        : weight.dtype == LT_E4M3 ? weight.scales
                                                  : NULL,
                        projection.bias, (char *)projection.output.data, weight.rows};
        all.parts[p].grouped = grouped;
        all.parts[p].narrow = projection.output.dtype == LT_BF16;
    }
    if (args->compress && args->input.dtype == LT_F32)
        return false;
    int spare = args->compress ? args->compress->count : extras.route || extras.update_count;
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
    if ((all.compresses = args->compress))
        all.compress = *args->compress;
    if (spare)
        shared_bytes = LT_MAX(shared_bytes, sizeof(spare_memory));
    auto kernel = args->input.dtype == LT_F32 ? gemv<true> : gemv<false>;
    lt_launch(exec.device, kernel, {(unsigned)(all.blocks + spare), THREADS, shared_bytes}, all);
    return true;
}
