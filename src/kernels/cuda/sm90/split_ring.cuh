/* How a block of split_gemm.cuh finds its work, fills its ring and multiplies. */
#ifndef LT_KERNELS_CUDA_SM90_SPLIT_RING_CUH
#define LT_KERNELS_CUDA_SM90_SPLIT_RING_CUH

#include "device/cuda/clusters.h"
#include "kernels/cuda/sm90/prepare.cuh"

enum {
    WARP_ROWS = 16,
    GROUP_ROWS = 64,
    MAX_GROUPS = 2,
    MAX_WARPS = MAX_GROUPS * LT_WARPGROUP_WARPS,
    MAX_SPLITS = LT_MAX_CLUSTER_BLOCKS,
    MAX_STAGES = LT_WARP,
    MAX_PAIRED_TOKENS = 32, /* of a tile */
    PIECE_BYTES = 32,       /* that one wgmma takes of a row */
    PIECES = LT_LINE_BYTES / PIECE_BYTES
};

/* FP8 weights in blocks meet rounded or paired inputs. Those in groups meet paired ones. */
enum split_format { WIDE, ROUNDED, PAIRED, GROUPED };

struct split_part {
    split_format format;
    int rows, tile_rows, head_tiles;
    unsigned inverse_head_tiles; /* 2^31 / head_tiles, rounded up */
    int stages, prefetched_lines, line_cycles;
    int input_step; /* in shared memory, from the input for one line of the weights to the next */
    /* In dynamic shared memory, which starts with the ring of weights. */
    int inputs_at, input_scales_at, scales_at, gains_at, squares_at, partials_at;
    int group_shift;
    lt_dtype scale_dtype;
    const void *scales;
    const float *bias;
    lt_rows output;
};

/* The input of a block comes through the ring, or all at once. In the last way it is not prepared yet. */
enum split_input { STREAMED, RESIDENT, RAW };

struct split_args {
    int first_tiles[LT_MAX_PROJECTIONS], tiles; /* of each part, and of all */
    int tokens, columns, blocks;                /* of LT_BLOCK columns */
    int splits, inverse_splits;                 /* the latter is 2^16 / splits, rounded up */
    int split_blocks, head_rows;
    split_input input;
    bool accumulate, fp32;
    const float *input_scales; /* [blocks][all tiles' tokens] */
    /* For a raw input. */
    int token_shift; /* the tokens, rounded up to a power of two */
    float inverse_columns;
    lt_norm norm;
    lt_rows normalized;
    split_part parts[LT_MAX_PROJECTIONS];
    row_stores stores;
    CUtensorMap weights[LT_MAX_PROJECTIONS], inputs[2]; /* for bf16 weights, and for FP8 ones */
};

struct split_barriers {
    lt_barrier full[MAX_STAGES], empty[MAX_STAGES], woken, inputs, squares, partials[MAX_WARPS];
};

/* lt_wait at an address that was worked out before the wait for inputs. */
LT_DEVICE void wait_at(uint32_t barrier, int parity) {
    lt_wait(&shared_at<lt_barrier>(barrier), parity);
}

/* A block's share. A *line* is LT_LINE_BYTES of every row. */
struct split_work {
    const split_part &part;
    int index, head, first_row, warps; /* that have rows */
    int first_block, blocks, first_token, tokens;

    __device__ bool wide() const {
        return part.format == WIDE;
    }
    __device__ int lines() const {
        return blocks << wide();
    }
    __device__ int groups() const {
        return 1 + (warps > LT_WARPGROUP_WARPS);
    }
};

template <int TOKENS> LT_DEVICE split_work find_work(const split_args &args) {
    int index = 0, tile = blockIdx.z, first = blockIdx.x * args.split_blocks;
#pragma unroll
    for (int p = 1; p < LT_MAX_PROJECTIONS; p++)
        if (blockIdx.z >= args.first_tiles[p])
            index = p, tile = blockIdx.z - args.first_tiles[p];
    const split_part &part = args.parts[index];
    int head = __umulhi(2 * tile, part.inverse_head_tiles);
    return {.part = part,
            .index = index,
            .head = head,
            .first_row = (tile - head * part.head_tiles) * part.tile_rows,
            .warps = (int)((unsigned)part.tile_rows / WARP_ROWS),
            .first_block = first,
            .blocks = min(args.split_blocks, args.blocks - first),
            .first_token = (int)blockIdx.y * TOKENS,
            .tokens = min(args.tokens - (int)blockIdx.y * TOKENS, TOKENS)};
}

LT_DEVICE void load_box(uint32_t to, const CUtensorMap *map, lt_barrier *barrier, int line, int row,
                        uint64_t policy) {
    asm volatile(LT_LOAD_BOX(2) ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to), "l"(map),
                 "r"(lt_shared_address(barrier)), "r"(line * LT_LINE_COLUMNS), "r"(row), "l"(policy)
                 : "memory");
}

LT_DEVICE uint64_t evict_normal() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* Calls load(line, stage) for the lines after the ring's first lap, as their stages come free. */
template <typename Load> LT_DEVICE void refill(const split_work &work, split_barriers &barriers, Load load) {
    int lines = work.lines(), stages = work.part.stages;
#pragma unroll 1
    for (int line = stages, stage = 0, parity = 0; line < lines; line++) {
        lt_wait(&barriers.empty[stage], parity);
        load(line, stage);
        if (++stage == stages)
            stage = 0, parity ^= 1;
    }
}

/* One thread loads the weights. A stage is a line of them, and what it needs of a streamed input.
 *
 * Requests that memory cannot serve at once hold up every other load, even of what the L2 cache has. So while
 * earlier kernels run, a ring that holds all lines asks for them at intervals. */
template <int TOKENS>
LT_DEVICE void load_weights(const split_args &args, const split_work &work, split_barriers &barriers,
                            uint32_t ring) {
    const split_part &part = work.part;
    const CUtensorMap *map = &args.weights[work.index];
    int lines = work.lines(), first_line = work.first_block << work.wide();
    int row = work.head * args.head_rows + work.first_row, bytes = part.tile_rows * LT_LINE_BYTES;
    int input_bytes = args.input == STREAMED ? part.input_step + !work.wide() * TOKENS * sizeof(float) : 0;
    uint64_t policy = gridDim.y > 1 ? evict_normal() : lt_evict_first();
    auto load = [&](int line, int stage) {
        lt_arrive_expecting(&barriers.full[stage], bytes + input_bytes);
        load_box(ring + stage * bytes, map, &barriers.full[stage], first_line + line, row, policy);
    };
    unsigned due = clock();
#pragma unroll 1
    for (int line = 0; line < min(lines, part.prefetched_lines); line++, due += part.line_cycles) {
        while ((int)(due - (unsigned)clock()) > 0 && !lt_phase_ended(&barriers.woken, 0))
            __nanosleep(32);
        if (line < part.stages)
            load(line, line);
        else
            asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map),
                         "r"((first_line + line) * LT_LINE_COLUMNS), "r"(row));
    }
    refill(work, barriers, load);
    lt_wait_for_inputs();
}

/* Another thread loads the input, in one of these two ways. */
template <int TOKENS>
LT_DEVICE void load_streamed(const split_args &args, const split_work &work, split_barriers &barriers,
                             uint32_t memory) {
    constexpr int SCALE_BYTES = TOKENS * sizeof(float);
    const split_part &part = work.part;
    const CUtensorMap *map = &args.inputs[!work.wide()];
    int first_line = work.head * args.blocks + work.first_block << work.wide(),
        paired = part.format >= PAIRED;
    const float *scales = args.input_scales + work.first_block * gridDim.y * TOKENS + work.first_token;
    auto load = [&](int line, int stage) {
        lt_load_box(memory + part.inputs_at + stage * part.input_step, map, &barriers.full[stage], 0,
                    work.first_token, first_line + line << paired);
        if (!work.wide())
            lt_load_bytes(memory + part.input_scales_at + stage * SCALE_BYTES,
                          scales + line * gridDim.y * TOKENS, SCALE_BYTES, &barriers.full[stage]);
    };
    lt_wait_for_inputs();
    lt_arrive(&barriers.woken);
#pragma unroll 1
    for (int line = 0; line < min(work.lines(), part.stages); line++)
        load(line, line);
    refill(work, barriers, load);
}

template <int TOKENS>
LT_DEVICE void load_resident(const split_args &args, const split_work &work, split_barriers &barriers,
                             uint32_t memory) {
    const split_part &part = work.part;
    int bytes = args.split_blocks * part.input_step << work.wide();
    int first_line = (work.head * args.blocks + work.first_block) * (part.input_step << work.wide()) /
                     (TOKENS * LT_LINE_BYTES);
    int scale_bytes = args.input == RESIDENT && !work.wide() ? work.blocks * TOKENS * sizeof(float) : 0;
    int gain_bytes = args.input == RAW && args.norm.weight ? work.blocks * LT_BLOCK * sizeof(float) : 0;
    lt_arrive_expecting(&barriers.inputs, bytes + scale_bytes + gain_bytes);
    if (gain_bytes)
        lt_load_bytes(memory + part.gains_at, args.norm.weight + work.first_block * LT_BLOCK, gain_bytes,
                      &barriers.inputs);
    uint32_t inputs = memory + part.inputs_at, scales = memory + part.input_scales_at;
    const CUtensorMap *map = &args.inputs[!work.wide()];
    const float *from = args.input_scales + work.first_block * TOKENS;
    lt_settle(inputs, scales, map, from, first_line);
    lt_wait_for_inputs();
    lt_load_box(inputs, map, &barriers.inputs, 0, 0, first_line);
    if (scale_bytes)
        lt_load_bytes(scales, from, scale_bytes, &barriers.inputs);
    lt_arrive(&barriers.woken);
}

/* The weights' scales go to shared memory as floats: those of blocks at [line][warp], and those of groups at
 * [row][piece]. */

LT_INLINE int group_scale_pitch(int lines) {
    return (lines | 1) * PIECES; /* spreads the rows over the banks */
}

template <lt_dtype DTYPE>
LT_DEVICE void fetch_group_scales(const split_args &args, const split_work &work, float *to, int warps) {
    constexpr int IN_FLIGHT = 8;
    const split_part &part = work.part;
    int in_row = args.columns >> part.group_shift, pitch = group_scale_pitch(work.blocks);
#pragma unroll 1
    for (int piece = threadIdx.x % LT_WARP; piece < work.blocks * PIECES; piece += LT_WARP) {
        int group = min((work.first_block * PIECES + piece) * PIECE_BYTES >> part.group_shift, in_row - 1);
#pragma unroll 1
        for (int first = threadIdx.x / LT_WARP * IN_FLIGHT; first < part.tile_rows;
             first += warps * IN_FLIGHT) {
            float scales[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                int at = min(work.first_row + first + i, part.rows - 1) * in_row + group;
                scales[i] =
                    DTYPE == LT_E8M0 ? lt_load(part.scales, DTYPE, at) : lt_read(part.scales, DTYPE, at);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                to[(first + i) * pitch + piece] = scales[i];
        }
    }
}

/* The block's first `warps` call this. */
LT_DEVICE void fetch_scales(const split_args &args, const split_work &work, float *to, int warps) {
    const split_part &part = work.part;
    if (work.wide())
        return;
    if (part.format == GROUPED) {
        if (part.scale_dtype == LT_E8M0)
            fetch_group_scales<LT_E8M0>(args, work, to, warps);
        else if (part.scale_dtype == LT_F32)
            fetch_group_scales<LT_F32>(args, work, to, warps);
        else
            fetch_group_scales<LT_BF16>(args, work, to, warps);
        return;
    }
    int row = min(work.first_row + (int)threadIdx.x % MAX_WARPS * WARP_ROWS, part.rows - 1);
    const float *from = (const float *)part.scales + row / LT_BLOCK * args.blocks + work.first_block;
#pragma unroll 1
    for (int i = threadIdx.x; i < work.blocks * MAX_WARPS; i += warps * LT_WARP)
        to[i] = from[i / MAX_WARPS];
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

/* lt_wgmma or lt_wgmma_e4m3, for narrow operands too. */
template <bool FP8, int COUNT>
LT_DEVICE void multiply_piece(float (&sums)[COUNT], uint64_t a, uint64_t b, bool accumulate) {
    if constexpr (COUNT == 4) {
        NARROW_WGMMA(8, "{%0, %1, %2, %3}, %5, %6", "%4", LT_SUMS_4(0));
    } else if constexpr (COUNT == 8) {
        NARROW_WGMMA(16, "{" LT_OPERANDS_8 "}, %9, %10", "%8", LT_SUMS_4(0), LT_SUMS_4(4));
    } else if constexpr (COUNT == 16) {
        NARROW_WGMMA(32, "{" LT_OPERANDS_16 "}, %17, %18", "%16", LT_SUMS_16(0));
    } else if constexpr (FP8) {
        lt_wgmma_e4m3(sums, a, b, accumulate);
    } else {
        lt_wgmma<LT_B_N_BY_K>(sums, a, b, accumulate);
    }
}

/* A line that has arrived. The operands are the low words of lt_matrix. */
struct ring_line {
    uint32_t barrier, weights, inputs;
    uint32_t scales; /* of the thread's first two tokens */

    template <bool FP8, int COUNT>
    __device__ __forceinline__ void multiply(float (&sums)[COUNT], int piece, bool accumulate) const {
        auto operand = [&](uint32_t low) {
            uint64_t matrix;
            asm("mov.b64 %0, {%1, %2};"
                : "=l"(matrix)
                : "r"(low + piece * PIECE_BYTES / 16), "r"((uint32_t)(lt_matrix(0, LT_ATOM_BYTES) >> 32)));
            return matrix;
        };
        multiply_piece<FP8>(sums, operand(weights), operand(inputs), accumulate);
    }

    __device__ __forceinline__ float2 input_scales(int eight) const {
        return shared_at<float2>(scales + eight * 8 * sizeof(float));
    }
};

/* A warpgroup's way through the ring. */
template <int TOKENS> struct ring_reader {
    uint32_t barriers, weights, inputs, input_scales, scales;
    int lines, stages, weight_step, input_step, input_mask, second_row, stage = 0, parity = 0;
    int releases;

    /* `memory` and `barriers` are settled, which the operands' addresses must not be. */
    __device__ ring_reader(const split_args &args, const split_work &work, uint32_t barriers, uint32_t memory,
                           uint32_t operands)
        : barriers(barriers),
          weights(lt_matrix(operands + lt_warp_index() / LT_WARPGROUP_WARPS * GROUP_ROWS * LT_LINE_BYTES, 0)),
          inputs(lt_matrix(operands + work.part.inputs_at, 0)),
          input_scales(memory + work.part.input_scales_at + threadIdx.x % 4 * sizeof(float2)),
          lines(work.lines()), stages(work.part.stages),
          weight_step(work.part.tile_rows * LT_LINE_BYTES / 16), input_step(work.part.input_step / 16),
          input_mask(args.input == STREAMED ? 0 : ~0),
          second_row(8 * group_scale_pitch(lines) * sizeof(float)) {
        int warp = threadIdx.x / LT_WARP,
            row = min(warp, work.warps - 1) * WARP_ROWS + threadIdx.x % LT_WARP / 4;
        scales = memory + work.part.scales_at +
                 (work.part.format == GROUPED ? row * group_scale_pitch(lines) : warp) * sizeof(float);
        releases = threadIdx.x % LT_WARP == 0 && lines > stages;
        lt_settle(input_scales, scales, releases);
    }

    __device__ __forceinline__ ring_line take(int line) {
        int slot = input_mask ? line : stage;
        ring_line taken = {barriers + stage * (int)sizeof(lt_barrier), weights + stage * weight_step,
                           inputs + slot * input_step, input_scales + slot * TOKENS * (int)sizeof(float)};
        wait_at(taken.barrier, parity);
        if (++stage == stages)
            stage = 0, parity ^= 1;
        return taken;
    }

    __device__ __forceinline__ void release(uint32_t barrier) const {
        if (releases)
            lt_arrive(&shared_at<lt_barrier>(barrier) + MAX_STAGES);
    }

    /* What the tensor cores have for sum i. */
    template <int OWN> LT_DEVICE float unscaled(const float (&own)[OWN], int i) {
        return OWN == TOKENS ? own[i] + own[i + OWN - TOKENS / 2] : own[i];
    }

    __device__ __forceinline__ void sum_bf16(float (&sums)[TOKENS / 2]) {
#pragma unroll 1
        for (int line = 0, previous = 0; line < lines; line++) {
            ring_line taken = take(line);
            lt_wgmma_begin();
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
                taken.multiply<false>(sums, piece, true);
            lt_wgmma_commit();
            lt_wgmma_wait<1>();
            if (line)
                release(previous);
            previous = taken.barrier;
        }
        lt_wgmma_wait<0>();
        lt_pin(sums);
    }

    /* Each line is summed by itself, and then scaled and added in fp32. Where two go together, an odd last
     * one is multiplied twice. */
    template <bool PAIRED> __device__ __forceinline__ void sum_blocks(float (&sums)[TOKENS / 2]) {
        constexpr int OWN = TOKENS / 2 << PAIRED, AT_ONCE = TOKENS <= 32 ? 2 : 1;
        float own[AT_ONCE][OWN] = {};
#pragma unroll 1
        for (int line = 0; line < lines; line += AT_ONCE) {
            ring_line taken[AT_ONCE];
#pragma unroll
            for (int l = 0; l < AT_ONCE; l++)
                taken[l] = l == 0 || line + l < lines ? take(line + l) : taken[0];
            lt_wgmma_begin();
#pragma unroll
            for (int i = 0; i < PIECES * AT_ONCE; i++)
                taken[i % AT_ONCE].template multiply<true>(own[i % AT_ONCE], i / AT_ONCE, i / AT_ONCE);
            lt_wgmma_commit();
            float2 factors[AT_ONCE][TOKENS / 8];
#pragma unroll
            for (int l = 0; l < AT_ONCE; l++) {
                float scale = shared_at<float>(scales + (line + l) * MAX_WARPS * sizeof(float));
#pragma unroll
                for (int j = 0; j < TOKENS / 8; j++)
                    factors[l][j] = {taken[l].input_scales(j).x * scale, taken[l].input_scales(j).y * scale};
            }
            lt_wgmma_wait<0>();
            __syncwarp();
#pragma unroll
            for (int l = 0; l < AT_ONCE; l++) {
                lt_pin(own[l]);
                if (l && line + l >= lines)
                    break;
                release(taken[l].barrier);
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i++)
                    sums[i] = __fmaf_rn(unscaled(own[l], i),
                                        i % 2 ? factors[l][i / 4].y : factors[l][i / 4].x, sums[i]);
            }
        }
    }

    /* Each piece is summed by itself, since it has its own scale in every row. */
    __device__ __forceinline__ void sum_groups(float (&sums)[TOKENS / 2]) {
        constexpr int AT_ONCE = TOKENS == 8 ? PIECES : PIECES / 2;
        float own[AT_ONCE][TOKENS] = {};
#pragma unroll 1
        for (int line = 0; line < lines; line++) {
            ring_line taken = take(line);
            float of_line[TOKENS / 2] = {}, of_rows[2][PIECES];
#pragma unroll
            for (int half = 0; half < 2; half++)
                *(float4 *)of_rows[half] =
                    shared_at<float4>(scales + half * second_row + line * sizeof(float4));
#pragma unroll
            for (int first = 0; first < PIECES; first += AT_ONCE) {
                lt_wgmma_begin();
#pragma unroll
                for (int p = 0; p < AT_ONCE; p++)
                    taken.multiply<true>(own[p], first + p, false);
                lt_wgmma_commit();
                lt_wgmma_wait<0>();
#pragma unroll
                for (int p = 0; p < AT_ONCE; p++) {
                    lt_pin(own[p]);
#pragma unroll
                    for (int i = 0; i < TOKENS / 2; i++)
                        of_line[i] += unscaled(own[p], i) * of_rows[i / 2 % 2][first + p];
                }
                lt_pin(of_line);
            }
#pragma unroll
            for (int i = 0; i < TOKENS / 2; i++)
                sums[i] += of_line[i] * (i % 2 ? taken.input_scales(i / 4).y : taken.input_scales(i / 4).x);
            __syncwarp();
            release(taken.barrier);
        }
    }

    __device__ __forceinline__ void sum(float (&sums)[TOKENS / 2], split_format format) {
        if (format == WIDE)
            sum_bf16(sums);
        else if (TOKENS > MAX_PAIRED_TOKENS || format == ROUNDED)
            sum_blocks<false>(sums);
        else if constexpr (TOKENS <= MAX_PAIRED_TOKENS)
            format == PAIRED ? sum_blocks<true>(sums) : sum_groups(sums);
    }
};

#endif
