/* Hopper's GEMM for steps that are bound by reading weights, but have too many tokens for gemv.cu.
 *
 * Weights are the tall operand of wgmma: each of one or two warpgroups has 64 rows, and up to 128 *operand
 * rows* of tokens. The blocks of a cluster split a tile's columns, and send their partial sums to each
 * other's shared memory, where they are added in a fixed order. So a weight of few rows still fills the
 * device. A block fills its ring with weights before it waits for its input.
 *
 * FP8 weights meet the input in e4m3. While operand rows cost no time, a token has two that are *paired*: its
 * rounded values, and what the rounding left over. Under a power of two they hold all eight bits of a bf16.
 */
#ifndef LT_KERNELS_CUDA_SM90_SPLIT_GEMM_CUH
#define LT_KERNELS_CUDA_SM90_SPLIT_GEMM_CUH

#include "device/cuda/clusters.h"
#include "kernels/cuda/sm90/hopper.cuh"
#include "kernels/kernels.h"

enum {
    GROUP_ROWS = 64,
    MAX_GROUPS = 2,
    MAX_SPLITS = LT_MAX_CLUSTER_BLOCKS,
    MAX_STAGES = 24,
    MAX_SPLIT_BLOCKS = 128,                   /* of LT_BLOCK columns */
    FRAGMENT_BYTES = LT_WARP * sizeof(float4) /* a warp's sums for eight operand rows */
};

struct split_part {
    lt_rows output;
    const float *bias, *scales; /* with scales the weight is FP8 */
    int rows, tiles;
};

struct split_args {
    CUtensorMap weights[LT_MAX_PROJECTIONS], inputs[2]; /* the inputs in bf16, and in e4m3 */
    const float *input_scales;                          /* [blocks][all operand rows] */
    int tokens, blocks;                                 /* of LT_BLOCK columns */
    int groups, splits, split_blocks;
    int stages, stage_bytes, prefetched_lines;
    int scales_at, partials_at; /* in dynamic shared memory, which starts with the ring */
    bool accumulate, paired;
    split_part parts[LT_MAX_PROJECTIONS];
};

struct split_shared {
    lt_barrier full[MAX_STAGES], empty[MAX_STAGES], partials_sent;
    float scales[MAX_SPLIT_BLOCKS];
};

/* A block's share. A *line* is LT_LINE_BYTES of every row. */
struct split_work {
    const split_part *part;
    bool fp8, paired;
    int first_row, rank, first_line, lines, operand_rows;
};

template <int N> LT_DEVICE split_work find_work(const split_args &args) {
    const split_part *part = args.parts;
    int tile = blockIdx.z, rank = blockIdx.x;
    for (; tile >= part->tiles; part++)
        tile -= part->tiles;
    bool fp8 = part->scales, paired = fp8 && args.paired;
    int first = rank * args.split_blocks;
    return {.part = part,
            .fp8 = fp8,
            .paired = paired,
            .first_row = tile * args.groups * GROUP_ROWS,
            .rank = rank,
            .first_line = first << !fp8,
            .lines = min(args.split_blocks, args.blocks - first) << !fp8,
            .operand_rows = max(min((args.tokens << paired) - (int)blockIdx.y * N, N), 0)};
}

LT_DEVICE void load_box(uint32_t to, const CUtensorMap *map, lt_barrier *barrier, int line, int row,
                        uint64_t policy) {
    asm volatile(LT_LOAD_BOX(2) ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to), "l"(map),
                 "r"(lt_shared_address(barrier)), "r"(line * LT_LINE_COLUMNS), "r"(row), "l"(policy)
                 : "memory");
}

/* One thread fills the ring. A stage is a line of the input and then one of the weights. */
template <int N>
LT_DEVICE void produce(const split_args &args, const split_work &work, split_shared &shared, uint32_t ring) {
    const CUtensorMap *map = &args.weights[work.part - args.parts];
    constexpr int SCALE_BYTES = N * sizeof(float);
    int first_lap = min(work.lines, args.stages);
    uint64_t kept;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(kept));
    uint64_t policy = gridDim.y > 1 ? kept : lt_evict_first();
    auto load_weights = [&](int line, int stage) {
        lt_arrive_expecting(&shared.full[stage], args.stage_bytes + (work.fp8 ? SCALE_BYTES : 0));
        load_box(ring + stage * args.stage_bytes + N * LT_LINE_BYTES, map, &shared.full[stage],
                 work.first_line + line, work.first_row, policy);
    };
    auto load_inputs = [&](int line, int stage) {
        load_box(ring + stage * args.stage_bytes, &args.inputs[work.fp8], &shared.full[stage],
                 work.first_line + line, blockIdx.y * N, kept);
        if (work.fp8)
            lt_load_bytes(ring + args.scales_at + stage * SCALE_BYTES,
                          args.input_scales + ((work.first_line + line) * gridDim.y + blockIdx.y) * N,
                          SCALE_BYTES, &shared.full[stage]);
    };

    lt_prefetch_map(&args.inputs[work.fp8]);
#pragma unroll 1
    for (int line = 0; line < first_lap; line++)
        load_weights(line, line);
#pragma unroll 1
    for (int line = first_lap; line < min(work.lines, args.prefetched_lines); line++)
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map),
                     "r"((work.first_line + line) * LT_LINE_COLUMNS), "r"(work.first_row));
    lt_wait_for_inputs();
#pragma unroll 1
    for (int line = 0; line < first_lap; line++)
        load_inputs(line, line);
#pragma unroll 1
    for (int line = first_lap, stage = 0, parity = 0; line < work.lines; line++) {
        lt_wait(&shared.empty[stage], parity);
        load_weights(line, stage);
        load_inputs(line, stage);
        if (++stage == args.stages)
            stage = 0, parity ^= 1;
    }
}

/* Multiplying. */

#define NARROW_WGMMA(n, operands, add, ...)                                                            \
    if constexpr (FP8)                                                                                 \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                     "k32.f32.e4m3.e4m3 " operands ", p, 1, 1; }"                                      \
                     : __VA_ARGS__                                                                     \
                     : "r"((int)accumulate), "l"(a), "l"(b));                                          \
    else                                                                                               \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                     "k16.f32.bf16.bf16 " operands ", p, 1, 1, 0, 0; }"                                \
                     : __VA_ARGS__                                                                     \
                     : "r"((int)accumulate), "l"(a), "l"(b))

/* 32 bytes of each row: lt_wgmma or lt_wgmma_e4m3, for narrow operands too. */
template <bool FP8, int COUNT>
LT_DEVICE void multiply_32_bytes(float (&sums)[COUNT], uint64_t a, uint64_t b, bool accumulate) {
    if constexpr (COUNT == 8) {
        NARROW_WGMMA(16, "{%0, %1, %2, %3, %4, %5, %6, %7}, %9, %10", "%8", LT_SUMS_4(0), LT_SUMS_4(4));
    } else if constexpr (COUNT == 16) {
        NARROW_WGMMA(32, "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %17, %18",
                     "%16", LT_SUMS_16(0));
    } else if constexpr (FP8) {
        lt_wgmma_e4m3(sums, a, b, accumulate);
    } else {
        lt_wgmma<LT_B_N_BY_K>(sums, a, b, accumulate);
    }
}

/* A warpgroup's way through the ring. */
template <int N> struct ring_reader {
    const split_args &args;
    split_shared &shared;
    uint64_t inputs, weights;
    int stage = 0, parity = 0;

    __device__ ring_reader(const split_args &args, split_shared &shared, uint32_t ring)
        : args(args), shared(shared), inputs(lt_matrix(ring, LT_ATOM_BYTES)),
          weights(lt_matrix_at(inputs,
                               (N + lt_warp_index() / LT_WARPGROUP_WARPS * GROUP_ROWS) * LT_LINE_BYTES)) {}

    /* Starts the product of the next line, and returns its stage. */
    template <bool FP8> __device__ __forceinline__ int start(float (&sums)[N / 2], bool accumulate) {
        int taken = stage, at = stage * args.stage_bytes;
        lt_wait(&shared.full[stage], parity);
        lt_wgmma_begin();
#pragma unroll
        for (int byte = 0; byte < LT_LINE_BYTES; byte += 32)
            multiply_32_bytes<FP8>(sums, lt_matrix_at(weights, at + byte), lt_matrix_at(inputs, at + byte),
                                   accumulate || byte);
        lt_wgmma_commit();
        if (++stage == args.stages)
            stage = 0, parity ^= 1;
        return taken;
    }

    __device__ __forceinline__ void release(int taken) const {
        if (threadIdx.x % LT_WARP == 0)
            lt_arrive(&shared.empty[taken]);
    }
};

template <int N> LT_DEVICE void sum_bf16(float (&sums)[N / 2], ring_reader<N> ring, int lines) {
#pragma unroll 1
    for (int line = 0, previous = 0; line < lines; line++) {
        int stage = ring.template start<false>(sums, true);
        lt_wgmma_wait<1>();
        if (line)
            ring.release(previous);
        previous = stage;
    }
    lt_wgmma_wait<0>();
    lt_pin(sums);
}

/* Each line is summed by itself, and then scaled and added in fp32. */
template <int N>
LT_DEVICE void sum_e4m3(float (&sums)[N / 2], ring_reader<N> ring, int lines, const float2 *input_scales) {
    float own[N / 2] = {};
#pragma unroll 1
    for (int line = 0; line < lines; line++) {
        int stage = ring.template start<true>(own, false);
        float scale = ring.shared.scales[line];
        float2 scales[N / 8];
#pragma unroll
        for (int j = 0; j < N / 8; j++) {
            scales[j] = input_scales[stage * N / 2 + 4 * j + threadIdx.x % 4];
            scales[j].x *= scale, scales[j].y *= scale;
        }
        lt_wgmma_wait<0>();
        lt_pin(own);
        __syncwarp();
        ring.release(stage);
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            sums[i] += own[i] * (i % 2 ? scales[i / 4].y : scales[i / 4].x);
    }
}

/* Adding up. Rank j % splits owns operand rows 8j to 8j + 7. It keeps their partial sums as fragments, at
 * [j / splits][rank][warp], and each of its warps adds up the rows that it computed itself. */

LT_DEVICE int owned_fragments(const split_args &args, const split_work &work) {
    return ((work.operand_rows + 7) / 8 - work.rank + args.splits - 1) / args.splits;
}

LT_DEVICE uint32_t at_rank(uint32_t address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

template <int N>
LT_DEVICE void send_partials(const float (&sums)[N / 2], const split_args &args, const split_work &work,
                             split_shared &shared, float4 *partials) {
    int threads = args.groups * LT_WARPGROUP, owner = 0;
    if (args.splits == 1) { /* the partials then take the ring's place */
        lt_named_sync(1, threads);
#pragma unroll
        for (int j = 0; j < N / 8; j++)
            partials[j * threads] = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
        return;
    }
    uint32_t to = lt_shared_address(partials + work.rank * threads);
#pragma unroll
    for (int j = 0; j < N / 8; j++) {
        if (8 * j < work.operand_rows)
            asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, "
                         "%3, %4}, [%5];" ::"r"(at_rank(to, owner)),
                         "f"(sums[4 * j]), "f"(sums[4 * j + 1]), "f"(sums[4 * j + 2]), "f"(sums[4 * j + 3]),
                         "r"(at_rank(lt_shared_address(&shared.partials_sent), owner))
                         : "memory");
        if (++owner == args.splits)
            owner = 0, to += args.splits * threads * sizeof(float4);
    }
    lt_wait(&shared.partials_sent, 0);
}

/* write(element, value) gets the results of the thread's two rows, as elements of the part's output. */
template <int N, typename Write>
LT_DEVICE void add_up(const split_args &args, const split_work &work, const float4 *partials, int owned,
                      Write write) {
    const split_part &part = *work.part;
    int threads = args.groups * LT_WARPGROUP,
        row = work.first_row + threadIdx.x / LT_WARP * 16 + threadIdx.x % LT_WARP / 4;
    bool upper = row < part.rows, lower = row + 8 < part.rows;
    float upper_bias = upper && part.bias ? part.bias[row] : 0,
          lower_bias = lower && part.bias ? part.bias[row + 8] : 0;
    int operand = 8 * work.rank + threadIdx.x % 4 * 2;
    int64_t stride = part.output.stride, at = ((blockIdx.y * N + operand) >> work.paired) * stride + row;
#pragma unroll 2
    for (int i = 0; i < owned; i++) {
        float4 sum = *partials;
        partials += threads;
#pragma unroll 2
        for (int rank = 1; rank < args.splits; rank++, partials += threads)
            sum = {sum.x + partials->x, sum.y + partials->y, sum.z + partials->z, sum.w + partials->w};
        bool first = operand < work.operand_rows, second = !work.paired && operand + 1 < work.operand_rows;
        if (first && upper)
            write(at, (work.paired ? sum.x + sum.y : sum.x) + upper_bias);
        if (first && lower)
            write(at + 8, (work.paired ? sum.z + sum.w : sum.z) + lower_bias);
        if (second && upper)
            write(at + stride, sum.y + upper_bias);
        if (second && lower)
            write(at + stride + 8, sum.w + lower_bias);
        operand += 8 * args.splits;
        at += (8 * args.splits >> work.paired) * stride;
    }
}

template <int N>
LT_DEVICE void consume(const split_args &args, const split_work &work, split_shared &shared, char *memory) {
    const split_part &part = *work.part;
    if (work.fp8 && threadIdx.x < work.lines)
        shared.scales[threadIdx.x] =
            part.scales[work.first_row / LT_BLOCK * args.blocks + work.first_line + threadIdx.x];
    lt_named_sync(1, args.groups * LT_WARPGROUP);
    int owned = owned_fragments(args, work);
    float sums[N / 2] = {};
    ring_reader<N> ring(args, shared, lt_shared_address(memory));
    lt_wait_for_inputs();
    if (work.fp8)
        sum_e4m3(sums, ring, work.lines, (const float2 *)(memory + args.scales_at));
    else
        sum_bf16(sums, ring, work.lines);
    if (args.splits > 1)
        lt_cluster_wait();
    float4 *partials = (float4 *)(memory + args.partials_at) + threadIdx.x;
    send_partials<N>(sums, args, work, shared, partials);

    float *wide = (float *)part.output.data;
    lt_bf16 *narrow = (lt_bf16 *)wide;
    if (args.accumulate) /* the only writer: the atomic spares it a trip for the old value */
        add_up<N>(args, work, partials, owned, [=](int64_t at, float value) { atomicAdd(wide + at, value); });
    else if (part.output.dtype == LT_F32)
        add_up<N>(args, work, partials, owned, [=](int64_t at, float value) { wide[at] = value; });
    else
        add_up<N>(args, work, partials, owned,
                  [=](int64_t at, float value) { narrow[at] = lt_round_to_bf16(value); });
}

/* x is the rank, y the tile of tokens, and z that of rows. The last warp produces. */
template <int N>
static __global__ void __launch_bounds__(MAX_GROUPS *LT_WARPGROUP + LT_WARP, N <= 32 ? 2 : 1)
    split_gemm(const __grid_constant__ split_args args) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    __shared__ split_shared shared;
    lt_let_next_start();
    split_work work = find_work<N>(args);
    int consumers = args.groups * LT_WARPGROUP_WARPS;
    if (threadIdx.x < args.stages) {
        lt_barrier_init(&shared.full[threadIdx.x], 1);
        lt_barrier_init(&shared.empty[threadIdx.x], consumers);
    }
    if (threadIdx.x == LT_WARP) {
        lt_prefetch_map(&args.weights[work.part - args.parts]);
        lt_barrier_init(&shared.partials_sent, 1);
        lt_arrive_expecting(&shared.partials_sent,
                            owned_fragments(args, work) * args.splits * consumers * FRAGMENT_BYTES);
    }
    lt_publish_barriers();
    __syncthreads();
    if (args.splits > 1)
        lt_cluster_arrive();
    if (lt_warp_index() < consumers)
        consume<N>(args, work, shared, memory);
    else if (lt_elect())
        produce<N>(args, work, shared, lt_shared_address(memory));
}

#endif
