/* Hopper's GEMM for steps that are bound by reading weights, or by the time from one launch to the next.
 *
 * Weights are the tall operand of wgmma: each of one or two warpgroups has up to 64 rows of a tile. The
 * blocks of a cluster split its columns, and send their partial sums to each other's shared memory, where
 * they are added in a fixed order. So a weight of few rows still fills the device. A block fills its ring
 * with weights before it waits for its input.
 *
 * With few tokens spare blocks store cache rows, and a block may prepare its own columns of the input.
 * Otherwise an earlier launch does both, to the same bits. */
#ifndef LT_KERNELS_CUDA_SM90_SPLIT_GEMM_CUH
#define LT_KERNELS_CUDA_SM90_SPLIT_GEMM_CUH

#include "kernels/cuda/sm90/split_ring.cuh"

enum {
    PREPARERS = MAX_WARPS * LT_WARP,
    TEAMS = PREPARERS / TEAM_LANES,
    MAX_RAW_TOKENS = 16,
    FRAGMENT_BYTES = LT_WARP * sizeof(float4) /* a warp's sums for eight tokens */
};

LT_DEVICE uint32_t at_rank(uint32_t address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

/* Prepares a raw input where it lies. A team keeps to one token, and in each *turn* takes one of its blocks
 * of columns. The block's two or four lines become two that are wide or paired, or one that is rounded. */
template <int TOKENS> struct input_preparer {
    static constexpr int LINE_BYTES = TOKENS * LT_LINE_BYTES;
    uint32_t from, to, gains, scale, square; /* in the first turn, where they vary */
    uint32_t squares;                        /* for inverse_rms */
    int turns, own_turns, step, step_bytes;  /* the warp's turns, and the team's */
    int token, block;

    input_preparer() = default;
    __device__ input_preparer(const split_args &args, const split_work &work, uint32_t memory) {
        const split_part &part = work.part;
        int team = threadIdx.x / TEAM_LANES, lane = threadIdx.x % TEAM_LANES;
        int block_bytes = LINE_BYTES * (args.fp32 ? 4 : 2), shift = __ffs(TEAMS) - 1 - args.token_shift;
        token = team & (1 << args.token_shift) - 1;
        block = team >> args.token_shift;
        step = 1 << shift, step_bytes = block_bytes << shift;
        own_turns = token < args.tokens ? work.blocks - block + step - 1 >> shift : 0;
        turns = lt_uniform(own_turns);
        uint32_t row = memory + part.inputs_at + block * block_bytes + token * LT_LINE_BYTES;
        from = lt_swizzle(row + (args.fp32 ? lane / 4 * LINE_BYTES + lane % 4 * 32 : lane * 16));
        to = lt_swizzle(row + lane * (work.wide() ? 16 : 8));
        gains = memory + part.gains_at + (block * LT_BLOCK + lane * LT_VEC8) * sizeof(float);
        scale = memory + part.input_scales_at + (block * TOKENS + token) * sizeof(float);
        int pitch = args.blocks + SQUARES_AT_ONCE - 1 & -SQUARES_AT_ONCE;
        squares = memory + part.squares_at + min(token, args.tokens - 1) * pitch * sizeof(float);
        square = squares + (work.first_block + block) * sizeof(float);
#pragma unroll 1
        for (int i = args.blocks + lane; i < pitch && args.norm.weight && block == 0; i += TEAM_LANES)
            (&shared_at<float>(squares))[i] = 0;
        squares += lane * sizeof(float4);
        lt_settle(from, to, gains, scale, squares, square, own_turns);
    }

    __device__ __forceinline__ lane_values read(int turn, bool fp32) const {
        stored_columns stored = {};
        uint32_t at = from + turn * step_bytes;
#pragma unroll
        for (int half = 0; half < 2 && turn < own_turns; half++) {
            stored.halves[half].low = shared_at<uint4>(at + half * (fp32 ? 2 : 1) * LINE_BYTES);
            if (fp32)
                stored.halves[half].high = shared_at<uint4>((at ^ 16) + half * 2 * LINE_BYTES);
        }
        lane_values values;
        values.unpack(stored, fp32);
        return values;
    }

    /* Lane r of a team sends its squares to rank r. */
    template <bool FP32>
    __device__ __forceinline__ float exchange_squares(const split_args &args, uint32_t barriers) const {
        int rank = threadIdx.x % TEAM_LANES;
#pragma unroll 1
        for (int turn = 0; turn < turns; turn++) {
            float sum = read(turn, FP32).team_squares();
            uint32_t at = square + turn * step * sizeof(float);
            if (turn < own_turns && args.splits == 1)
                shared_at<float>(at) = sum;
            else if (turn < own_turns && rank < args.splits)
                asm volatile(
                    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                        at_rank(at, rank)),
                    "f"(sum), "r"(at_rank(barriers + offsetof(split_barriers, squares), rank))
                    : "memory");
        }
        if (args.splits == 1)
            lt_named_sync(1, PREPARERS);
        else
            wait_at(barriers + offsetof(split_barriers, squares), 0);
        return inverse_rms(squares, args.blocks, args.inverse_columns, args.norm.epsilon);
    }

    template <bool PAIRED>
    __device__ __forceinline__ void write_rounded(int turn, const lane_values &values) const {
        rounded_columns result = values.round<PAIRED>();
        __syncwarp();
        if (turn >= own_turns)
            return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t at = (to ^ half * HALF_BLOCK) + turn * step_bytes;
            shared_at<uint2>(at) = result.rounded[half];
            if (PAIRED)
                shared_at<uint2>(at + LINE_BYTES) = result.left_over[half];
        }
        shared_at<float>(scale + turn * step * TOKENS * sizeof(float)) = result.scale;
    }

    template <bool FP32>
    __device__ __forceinline__ void run(const split_args &args, split_format format,
                                        uint32_t barriers) const {
        bool normalizes = args.norm.weight;
        float inverse = normalizes ? exchange_squares<FP32>(args, barriers) : 1;
#pragma unroll 1
        for (int turn = 0; turn < turns; turn++) {
            lane_values values = read(turn, FP32);
            if (normalizes) {
                stored_columns factors;
                factors.fetch(&shared_at<float>(gains + turn * step * LT_BLOCK * sizeof(float)), true,
                              turn < own_turns ? LT_BLOCK : 0);
                values.normalize(inverse, factors);
            }
            if (format >= PAIRED) {
                write_rounded<true>(turn, values);
            } else if (format == ROUNDED) {
                write_rounded<false>(turn, values);
            } else {
                __syncwarp();
#pragma unroll
                for (int half = 0; half < 2 && turn < own_turns; half++)
                    shared_at<uint4>(to + turn * step_bytes + half * (FP32 ? 2 : 1) * LINE_BYTES) =
                        lt_pack_vec8(values.halves[half]);
            }
        }
        lt_fence_async();
        lt_named_sync(1, PREPARERS);
    }

    /* Of a wide input that has been prepared. */
    __device__ __forceinline__ void copy_out(const split_work &work, lt_rows rows) const {
        uint4 *first =
            (uint4 *)((lt_bf16 *)rows.data + token * rows.stride + (work.first_block + block) * LT_BLOCK);
#pragma unroll 1
        for (int turn = 0; turn < own_turns; turn++)
#pragma unroll
            for (int half = 0; half < 2; half++)
                first[(2 * turn * step + half) * TEAM_LANES + threadIdx.x % TEAM_LANES] =
                    shared_at<uint4>(to + turn * step_bytes + half * work.part.input_step);
    }
};

/* Adding up. Fragments are numbered with the tokens fastest. Rank f % splits owns fragment f, and keeps its
 * partial sums at [f / splits][rank], for the warp that has the same rows. */
template <int TOKENS> struct fragment_adder {
    uint32_t partials, barrier; /* the warp's first slot, and its barrier */
    int first_owner, eights, first_eight;
    int64_t at, stride; /* in the output: the lane's first result among those that the warp adds up */
    int tokens;         /* from that one on */
    int upper, lower;   /* whether its rows exist */
    float upper_bias, lower_bias;

    /* The first of a warp's fragments that the block owns. */
    LT_DEVICE int first_owned(int first_owner, int splits) {
        return (int)blockIdx.x - first_owner + ((int)blockIdx.x < first_owner ? splits : 0);
    }

    LT_DEVICE int by_splits(const split_args &args, int small) {
        return small * args.inverse_splits >> 16;
    }

    LT_DEVICE int expected_bytes(const split_args &args, const split_work &work, int warp) {
        int first = warp * TOKENS / 8, owner = first - by_splits(args, first) * args.splits;
        int left = (work.tokens + 7) / 8 - first_owned(owner, args.splits);
        return by_splits(args, left + args.splits - 1) * args.splits * FRAGMENT_BYTES;
    }

    __device__ fragment_adder(const split_args &args, const split_work &work, uint32_t barriers,
                              uint32_t memory) {
        const split_part &part = work.part;
        int warp = threadIdx.x / LT_WARP, lane = threadIdx.x % LT_WARP;
        int first = by_splits(args, warp * TOKENS / 8) * args.splits;
        partials = memory + part.partials_at + first * FRAGMENT_BYTES + lane * sizeof(float4);
        barrier = barriers + offsetof(split_barriers, partials) + warp * sizeof(lt_barrier);
        first_owner = warp * TOKENS / 8 - first;
        first_eight = first_owned(first_owner, args.splits);
        eights = warp < work.warps ? (work.tokens + 7) / 8 : 0;
        int row = work.first_row + warp * WARP_ROWS + lane / 4, token = 8 * first_eight + lane % 4 * 2;
        stride = part.output.stride;
        at = (work.first_token + token) * stride + work.head * part.rows + row;
        tokens = work.tokens - token;
        upper = row < part.rows, lower = row + 8 < part.rows;
        upper_bias = upper && part.bias ? part.bias[row] : 0;
        lower_bias = lower && part.bias ? part.bias[row + 8] : 0;
    }

    __device__ __forceinline__ void settle() {
        lt_settle(partials, barrier, first_owner, eights, first_eight, at, stride, tokens, upper, lower);
    }

    __device__ __forceinline__ void send(const float (&sums)[TOKENS / 2], int splits) const {
        uint32_t to = partials + blockIdx.x * FRAGMENT_BYTES;
        int owner = first_owner;
#pragma unroll
        for (int j = 0; j < TOKENS / 8; j++) {
            if (j < eights)
                asm volatile(
                    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, "
                    "%3, %4}, [%5];" ::"r"(at_rank(to, owner)),
                    "f"(sums[4 * j]), "f"(sums[4 * j + 1]), "f"(sums[4 * j + 2]), "f"(sums[4 * j + 3]),
                    "r"(at_rank(barrier, owner))
                    : "memory");
            if (++owner == splits)
                owner = 0, to += splits * FRAGMENT_BYTES;
        }
    }

    /* With one split. */
    __device__ __forceinline__ void keep(const float (&sums)[TOKENS / 2]) const {
#pragma unroll
        for (int j = 0; j < TOKENS / 8; j++)
            if (j < eights)
                shared_at<float4>(partials + j * FRAGMENT_BYTES) = {sums[4 * j], sums[4 * j + 1],
                                                                    sums[4 * j + 2], sums[4 * j + 3]};
    }

    /* write(element, value, exists) gets the results, as elements of the part's output. Four loads are in
     * flight: of one fragment's ranks, or of several fragments. */
    template <typename Write> __device__ __forceinline__ void add_up(int splits, Write write) {
        constexpr int EIGHTS = TOKENS <= 16 ? 1 : TOKENS == 32 ? 2 : 4, RANKS = 4 / EIGHTS;
        uint32_t from = partials + (first_eight + first_owner >= splits ? splits * FRAGMENT_BYTES : 0);
        if (splits > 1 && first_eight < eights)
            wait_at(barrier, 0);
#pragma unroll 1
        for (int eight = first_eight; eight < eights; eight += EIGHTS * splits) {
            uint32_t slots[EIGHTS];
            float4 sums[EIGHTS];
#pragma unroll
            for (int e = 0; e < EIGHTS; e++) {
                slots[e] = from + (eight + e * splits < eights ? e * splits * FRAGMENT_BYTES : 0);
                sums[e] = shared_at<float4>(slots[e]);
            }
#pragma unroll 1
            for (int first = 1; first < splits; first += RANKS) {
                float4 others[RANKS * EIGHTS];
#pragma unroll
                for (int i = 0; i < RANKS * EIGHTS; i++)
                    others[i] = shared_at<float4>(slots[i % EIGHTS] +
                                                  min(first + i / EIGHTS, splits - 1) * FRAGMENT_BYTES);
#pragma unroll
                for (int i = 0; i < RANKS * EIGHTS && (i < EIGHTS || first + i / EIGHTS < splits); i++) {
                    float4 &sum = sums[i % EIGHTS];
                    sum = {sum.x + others[i].x, sum.y + others[i].y, sum.z + others[i].z,
                           sum.w + others[i].w};
                }
            }
#pragma unroll
            for (const float4 &sum : sums) {
                write(at, sum.x + upper_bias, tokens > 0 && upper);
                write(at + 8, sum.z + lower_bias, tokens > 0 && lower);
                write(at + stride, sum.y + upper_bias, tokens > 1 && upper);
                write(at + stride + 8, sum.w + lower_bias, tokens > 1 && lower);
                tokens -= 8 * splits, at += 8 * splits * stride;
            }
            if (TOKENS == 8)
                break;
            from += EIGHTS * splits * FRAGMENT_BYTES;
        }
    }
};

/* `warps` call this: those that multiply, and all that prepare. All that can be is worked out before the
 * input comes, since afterwards time is the length of a warp's path. */
template <int TOKENS>
LT_DEVICE void consume(const split_args &args, const split_work &work, split_barriers &shared, char *dynamic,
                       int warps) {
    constexpr bool FEW = TOKENS <= MAX_PAIRED_TOKENS;
    const split_part &part = work.part;
    uint32_t memory = lt_shared_address(dynamic), barriers = lt_shared_address(&shared);
    lt_settle(memory, barriers);
    fetch_scales(args, work, (float *)(dynamic + part.scales_at), warps);
    bool raw = TOKENS <= MAX_RAW_TOKENS && args.input == RAW;
    input_preparer<TOKENS> preparer;
    if (raw)
        preparer = {args, work, memory};
    ring_reader<TOKENS> reader(args, work, barriers, memory, lt_shared_address(dynamic));
    fragment_adder<TOKENS> adder(args, work, barriers, memory);
    if (FEW)
        adder.settle();
    int warp = lt_warp_index();
    lt_named_sync(1, warps * LT_WARP);
    if (args.splits > 1)
        lt_cluster_wait();
    lt_wait_for_inputs();
    if (args.input != STREAMED)
        wait_at(barriers + offsetof(split_barriers, inputs), 0);
    if (raw)
        args.fp32 ? preparer.template run<true>(args, part.format, barriers)
                  : preparer.template run<false>(args, part.format, barriers);
    if (warp < work.groups() * LT_WARPGROUP_WARPS) {
        float sums[TOKENS / 2] = {};
        reader.sum(sums, part.format);
        if (args.splits > 1) {
            adder.send(sums, args.splits);
        } else {
            if (!FEW) /* the sums take the ring's place */
                lt_named_sync(1, warps * LT_WARP);
            adder.keep(sums);
        }
        float *wide = (float *)part.output.data;
        lt_bf16 *narrow = (lt_bf16 *)wide;
        if (args.accumulate) /* the only writer: the atomic spares it a trip for the old value */
            adder.add_up(args.splits, [=](int64_t at, float value, bool exists) {
                asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1; }" ::"l"(
                                 wide + at),
                             "f"(value), "r"((int)exists)
                             : "memory");
            });
        else if (part.output.dtype == LT_F32)
            adder.add_up(args.splits, [=](int64_t at, float value, bool exists) {
                if (exists)
                    wide[at] = value;
            });
        else
            adder.add_up(args.splits, [=](int64_t at, float value, bool exists) {
                lt_bf16 rounded = lt_round_to_bf16(value);
                if (exists)
                    narrow[at] = rounded;
            });
    }
    if (raw && args.normalized.data && blockIdx.z == 0)
        preparer.copy_out(work, args.normalized);
}

/* A barrier takes 30 ns to make, so one lane of every warp makes a few, and none that is not needed. */
template <int TOKENS>
LT_DEVICE void make_barriers(const split_args &args, const split_work &work, split_barriers &barriers,
                             int warp, int warps) {
    bool laps = work.lines() > work.part.stages;
#pragma unroll 1
    for (int stage = warps - 1 - warp; stage < work.part.stages; stage += warps) {
        lt_barrier_init(&barriers.full[stage], 1);
        if (laps)
            lt_barrier_init(&barriers.empty[stage], work.groups() * LT_WARPGROUP_WARPS);
    }
    if (warp < work.warps && args.splits > 1) {
        lt_barrier_init(&barriers.partials[warp], 1);
        lt_arrive_expecting(&barriers.partials[warp],
                            fragment_adder<TOKENS>::expected_bytes(args, work, warp));
    } else if (warp == warps - 1) {
        lt_barrier_init(&barriers.woken, 1);
        lt_barrier_init(&barriers.inputs, 1);
    } else if (warp == warps - 2 && args.input == RAW) {
        lt_barrier_init(&barriers.squares, 1);
        lt_arrive_expecting(&barriers.squares, args.tokens * args.blocks * sizeof(float));
    }
    lt_publish_barriers();
}

/* x is the rank, y the tile of tokens, and z that of rows. The last two warps load. */
template <int TOKENS>
static __global__ void __launch_bounds__(PREPARERS + 2 * LT_WARP, TOKENS <= MAX_RAW_TOKENS ? 2 : 1)
    split_gemm(const __grid_constant__ split_args args) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    __shared__ split_barriers barriers;
    lt_let_next_start();
    if (TOKENS <= MAX_RAW_TOKENS && blockIdx.z >= args.tiles) {
        if (threadIdx.x < PREPARERS)
            store_rows(args.stores, (blockIdx.z - args.tiles) * gridDim.x + blockIdx.x, memory);
        return;
    }
    split_work work = find_work<TOKENS>(args);
    int warp = lt_warp_index(), warps = blockDim.x / LT_WARP;
    int consumers = args.input == RAW ? MAX_WARPS : work.groups() * LT_WARPGROUP_WARPS;
    if (lt_elect())
        make_barriers<TOKENS>(args, work, barriers, warp, warps);
    __syncthreads();
    if (args.splits > 1)
        lt_cluster_arrive();
    if (warp < consumers) {
        consume<TOKENS>(args, work, barriers, memory, consumers);
    } else if (warp == warps - 2) {
        if (lt_elect())
            load_weights<TOKENS>(args, work, barriers, lt_shared_address(memory));
    } else if (warp == warps - 1 && lt_elect()) {
        lt_prefetch_map(&args.inputs[!work.wide()]);
        if (args.input == STREAMED)
            load_streamed<TOKENS>(args, work, barriers, lt_shared_address(memory));
        else
            load_resident<TOKENS>(args, work, barriers, lt_shared_address(memory));
    }
}

#endif
