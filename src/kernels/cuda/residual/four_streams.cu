/* Hyper-connections over four streams, in a launch that reads and writes each stream once.
 *
 * A block has a slice of the columns, and keeps that slice of the weight in registers. It updates a tile of
 * tokens, and publishes its part of their sums. Unless mixing is delayed, it then adds up all slices' parts
 * for the read gains, and mixes its slice of the input. So blocks wait for each other, and a launch has no
 * more of them than can run at once.
 *
 * The gains for later calls take longer than all that. A second launch makes them, or with few tokens the
 * next call does, before its inputs come. */
#include "kernels/cuda/hold.cuh"
#include "kernels/cuda/residual/stream_sums.cuh"

enum {
    TILE = 8,     /* tokens */
    WARPS = TILE, /* each also adds up one token's sums */
    THREADS = WARPS * LT_WARP,
    WARP_COLUMNS = 16, /* lane 4g + c has four of them, of token g */
    SLICE = WARPS * WARP_COLUMNS,
    RUNS = MOST_ROWS / 8
};

struct block_memory {
    float sums[WARPS][TILE]
              [40]; /* the rows', and then the squares. The padding spreads them over the banks. */
    float4 gains[TILE][2 + FOUR + 1]; /* a token's read gains, its update, and padding */
    uint32_t launch;
};

struct stream_job {
    lt_hyper_connection_args args;
    lt_cuda_mailboxes *mailboxes;
    int slices;
    bool reads_own; /* the input is mixed by this call's read gains */
    /* An update is five rows of four gains: with which the block's output, and then each stream, goes to each
     * stream. This many are stored. The others pass on what there is to pass on. */
    int stored_rows;
    lt_cuda_packet *packets; /* for many tokens: [tokens][slices][PACKETS] */
    later_gains deferred;    /* for few */
};

LT_DEVICE float unstored_gain(int row, int stream) {
    return row == 0 || row == 1 + stream;
}

LT_DEVICE void unpack(uint2 words, float (&values)[4]) {
    float2 low = lt_unpack_bf16(words.x), high = lt_unpack_bf16(words.y);
    values[0] = low.x, values[1] = low.y, values[2] = high.x, values[3] = high.y;
}

LT_DEVICE uint2 pack(const float (&values)[4]) {
    return {lt_pack_bf16(values[0], values[1]), lt_pack_bf16(values[2], values[3])};
}

/* Where a lane's columns of one token are. */
struct lane_places {
    uint2 *streams;
    float4 *output;
    void *input;

    __device__ lane_places(const lt_hyper_connection_args &args, int token, int column)
        : streams((uint2 *)((lt_bf16 *)args.streams.data + token * args.streams.stride + column)),
          output((float4 *)((float *)args.block_output.data + token * args.block_output.stride + column)),
          input(lt_rows_at(args.block_input, token, column).data) {}
};

/* Those columns of the streams. */
struct lane_streams {
    uint2 words[FOUR] = {};

    /* Returns the block's output. */
    __device__ __forceinline__ float4 load(const lt_hyper_connection_args &args, const lane_places &places) {
        float4 added = args.written ? float4{} : __ldcg(places.output);
#pragma unroll
        for (int s = 0; s < FOUR; s++)
            words[s] = args.first ? uint2{} : __ldcg(places.streams + s * (args.width >> 2));
        return added;
    }

    /* As lt_updated_element, where gains(row) is a row of the update. */
    template <typename Gains> __device__ __forceinline__ void update(float4 added, Gains gains) {
        float values[FOUR][4];
#pragma unroll
        for (int row = 0; row <= FOUR; row++) {
            float4 four = gains(row);
            float source[4] = {added.x, added.y, added.z, added.w},
                  gain[FOUR] = {four.x, four.y, four.z, four.w};
            if (row)
                unpack(words[row - 1], source);
#pragma unroll
            for (int i = 0; i < FOUR * 4; i++) {
                float &value = values[i / 4][i % 4];
                value = row ? fmaf(gain[i / 4], source[i % 4], value) : __fmul_rn(gain[i / 4], source[i % 4]);
            }
        }
#pragma unroll
        for (int s = 0; s < FOUR; s++)
            words[s] = pack(values[s]);
    }

    __device__ __forceinline__ void store(const lt_hyper_connection_args &args,
                                          const lane_places &places) const {
#pragma unroll
        for (int s = 0; s < FOUR; s++)
            __stcg(places.streams + s * (args.width >> 2), words[s]);
        __stcg(places.output, float4{});
    }

    __device__ __forceinline__ void store_input(lt_dtype dtype, void *to, float4 read_gains) const {
        float gains[FOUR] = {read_gains.x, read_gains.y, read_gains.z, read_gains.w}, sums[4] = {}, values[4];
#pragma unroll
        for (int s = 0; s < FOUR; s++) {
            unpack(words[s], values);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i] += gains[s] * values[i];
        }
        if (dtype == LT_BF16)
            __stcg((uint2 *)to, pack(sums));
        else
            __stcg((float4 *)to, {sums[0], sums[1], sums[2], sums[3]});
    }
};

/* The warp's columns of the weight, as operands of tensor cores. An fp32 weight has two TERMS in bf16. */
template <int TERMS> struct warp_weights {
    uint2 words[TERMS][FOUR][RUNS] = {};

    __device__ __forceinline__ warp_weights(const lt_weight &weight, int width, int column) {
#pragma unroll
        for (int i = 0; i < FOUR * RUNS; i++) {
            int row = i % RUNS * 8 + threadIdx.x % LT_WARP / 4;
            int index = row * weight.columns + i / RUNS * width + column;
            uint2 &first = words[0][i / RUNS][i % RUNS];
            if constexpr (TERMS == 1) {
                first = row < weight.rows ? *(const uint2 *)((const lt_bf16 *)weight.data + index) : uint2{};
            } else {
                float4 exact =
                    row < weight.rows ? *(const float4 *)((const float *)weight.data + index) : float4{};
                float rounded[4];
                unpack(first = pack({exact.x, exact.y, exact.z, exact.w}), rounded);
                words[1][i / RUNS][i % RUNS] = pack(
                    {exact.x - rounded[0], exact.y - rounded[1], exact.z - rounded[2], exact.w - rounded[3]});
            }
        }
    }

    /* Leaves the warp's part of the sums of the lane's token. The squares lie on the diagonal of the streams'
     * product with themselves. */
    __device__ __forceinline__ void multiply(const lane_streams &streams, float *to) const {
        float sums[RUNS + 1][4] = {};
#pragma unroll
        for (int s = 0; s < FOUR; s++) {
            uint2 own = streams.words[s];
            lt_mma(sums[RUNS], {own.x, 0, own.y, 0}, own.x, own.y);
#pragma unroll
            for (int i = 0; i < TERMS * RUNS; i++)
                lt_mma(sums[i % RUNS], {own.x, 0, own.y, 0}, words[i / RUNS][s][i % RUNS].x,
                       words[i / RUNS][s][i % RUNS].y);
        }
#pragma unroll
        for (int run = 0; run <= RUNS; run++)
            ((float2 *)to)[4 * run + threadIdx.x % 4] = {sums[run][0], sums[run][1]};
    }
};

/* The block's part of the sums of the warp's token. */
LT_DEVICE sum_packer add_up_warps(const block_memory &shared) {
    int lane = threadIdx.x % LT_WARP, t = threadIdx.x / LT_WARP, index = lane ? lane - 1 : MOST_ROWS + t;
    float sums[2] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        sums[warp % 2] += shared.sums[warp][t][index];
    return sum_packer(sums[0] + sums[1]);
}

LT_DEVICE int own_column() {
    return blockIdx.x * SLICE + threadIdx.x / LT_WARP * WARP_COLUMNS + threadIdx.x % 4 * 4;
}

/* Warps may come from different places in the code. */
template <int NAME = 0> LT_DEVICE void sync_threads(int count) {
    asm volatile("barrier.sync %0, %1;" ::"n"(NAME), "r"(count) : "memory");
}

LT_DEVICE uint32_t begin_launch(const stream_job &job, block_memory &shared) {
    if (threadIdx.x == blockDim.x - 1)
        shared.launch = take_launch_number(job.mailboxes);
    sync_threads(blockDim.x);
    lt_let_next_start();
    return shared.launch;
}

template <int TERMS> constexpr int RESIDENT_BLOCKS = TERMS == 1 ? 3 : 2;

/* Few tokens. */

/* Launches take turns at two halves of the mailboxes. */
LT_DEVICE lt_cuda_packet *mailbox_of(lt_cuda_mailboxes *mailboxes, uint32_t launch, int token, int slices) {
    return mailboxes->packets + launch % 2 * (LT_CUDA_PACKETS / 2) + token * slices * PACKETS;
}

/* A lane's element of block_memory.gains, for the warp's token. */
struct lane_gain {
    const float *stored; /* or NULL if `value` has it */
    float value;

    /* `made` is the lane's deferred gain. */
    __device__ lane_gain(const stream_job &job, int token, float made) {
        const lt_hyper_connection_args &args = job.args;
        int lane = threadIdx.x % LT_WARP, row = lane / FOUR - 1;
        stored = row >= job.stored_rows    ? nullptr
                 : row >= 0                ? lt_write_gains_of(args, token) + lane - FOUR
                 : args.earlier_read_gains ? args.earlier_read_gains + token * FOUR + lane
                                           : nullptr;
        value = row < 0 ? 1.0f / FOUR : unstored_gain(row, lane % FOUR);
        if (stored && lane < job.deferred.mixer.weight.rows &&
            (row >= 0 || args.earlier_read_gains == job.deferred.read_gains))
            stored = nullptr, value = made;
    }
};

LT_DEVICE void share_gain(block_memory &shared, int t, const lane_gain &gain) {
    if (threadIdx.x % LT_WARP < MOST_ROWS)
        ((float *)shared.gains[t])[threadIdx.x % LT_WARP] = gain.stored ? __ldcg(gain.stored) : gain.value;
}

/* One more warp for each token does this, while the others wait for their inputs. */
LT_DEVICE void make_deferred_gains(const stream_job &job, block_memory &shared, int token) {
    const row_gain row(job.deferred.mixer);
    uint32_t earlier = begin_launch(job, shared) - 1;
    float made = job.deferred.make(row, mailbox_of(job.mailboxes, earlier, token, job.slices), job.slices,
                                   tag_of(earlier, 0));
    lane_gain gain(job, token, made);
    lt_wait_for_inputs();
    share_gain(shared, token, gain);
    sync_threads(blockDim.x);
    if (blockIdx.x == 0)
        job.deferred.store(token, made);
}

/* x is the slice and y the tile. */
template <int TERMS>
static __global__ void __maxnreg__(TERMS == 1 ? 80 : 128) mix_few(const __grid_constant__ stream_job job) {
    __shared__ block_memory shared;
    const lt_hyper_connection_args &args = job.args;
    int warp = lt_warp_index(), t = threadIdx.x % LT_WARP / 4, first = blockIdx.y * TILE;
    if (warp >= WARPS)
        return make_deferred_gains(job, shared, warp - WARPS);
    const row_gain row(args.mixer);
    const warp_weights<TERMS> weights(args.mixer.weight, args.width, own_column());
    bool sums = first + warp < args.tokens, exists = first + t < args.tokens;
    lane_gain gain(job, min(first + warp, args.tokens - 1), 0);
    lane_places places(args, min(first + t, args.tokens - 1), own_column());
    lt_hold(places.streams, places.output, gain.stored);
    uint32_t launch = begin_launch(job, shared), tag = tag_of(launch, 0);
    lt_cuda_packet *mailbox = mailbox_of(job.mailboxes, launch, first + warp, job.slices);
    lt_cuda_packet *own_packet = sum_packer::place(mailbox, PACKETS);
    sum_reader<READ_PACKETS, PACKETS> reader(mailbox, job.slices);
    const float4 *gains = shared.gains[t];
    lt_wait_for_inputs();

    lane_streams streams;
    float4 added = streams.load(args, places);
    if (blockDim.x == THREADS)
        share_gain(shared, warp, gain);
    sync_threads(blockDim.x);
    streams.update(added, [&](int row) { return gains[1 + row]; });
    weights.multiply(streams, shared.sums[warp][t]);
    sync_threads<1>(THREADS);
    if (sums)
        add_up_warps(shared).send(own_packet, tag);
    if (exists)
        streams.store(args, places);
    if (job.reads_own) {
        if (sums) {
            float squares, sum = reader.add_up(job.slices, tag, squares);
            if (threadIdx.x % LT_WARP < FOUR)
                ((float *)shared.gains[warp])[threadIdx.x % LT_WARP] =
                    row.for_reading(args.mixer, sum, squares);
        }
        sync_threads<1>(THREADS);
    }
    if (exists)
        streams.store_input(args.block_input.dtype, places.input, gains[0]);
}

/* Many tokens. */

/* A block publishes turn i only after all have published turn i - 2, and so have read turn i - RING. */
enum { RING = LAUNCH_TAGS / 2 };

LT_DEVICE lt_cuda_packet *mailbox_of(const stream_job &job, unsigned turn) {
    return job.mailboxes->packets +
           ((blockIdx.y * RING + turn % RING) * TILE + threadIdx.x / LT_WARP) * job.slices * READ_PACKETS;
}

/* A tile is copied here two turns ahead. The padding spreads its tokens over the banks. */
struct staged_token {
    uint2 streams[FOUR][SLICE / 4];
    float4 output[SLICE / 4], update[1 + FOUR], padding;
};

static_assert(sizeof(staged_token) % 128 == 96);

/* Each warp copies one token. Rows of the update that are not stored stay as they are. */
LT_DEVICE void stage_token(const stream_job &job, int token, staged_token &to) {
    const lt_hyper_connection_args &args = job.args;
    int lane = threadIdx.x % LT_WARP;
    if (token < args.tokens) {
        lane_places places(args, token, blockIdx.x * SLICE);
#pragma unroll
        for (int s = 0; s < FOUR; s += 2)
            lt_copy_async(lt_shared_address(to.streams[s]) + 16 * lane,
                          places.streams + (s + lane / 16) * (args.width >> 2) + lane % 16 * 2, !args.first);
        lt_copy_async(lt_shared_address(&to.output[lane]), places.output + lane, !args.written);
        if (lane < job.stored_rows)
            lt_copy_async(lt_shared_address(&to.update[lane]), lt_write_gains_of(args, token) + FOUR * lane);
    }
    lt_commit_copies();
}

LT_DEVICE lane_streams staged_columns(const staged_token &token, int four) {
    lane_streams streams;
#pragma unroll
    for (int s = 0; s < FOUR; s++)
        streams.words[s] = token.streams[s][four];
    return streams;
}

/* Updates the lane's columns in place. */
LT_DEVICE lane_streams update_token(staged_token &token) {
    int own = threadIdx.x / LT_WARP * 4 + threadIdx.x % 4;
    lane_streams streams = staged_columns(token, own);
    streams.update(token.output[own], [&](int row) { return token.update[row]; });
#pragma unroll
    for (int s = 0; s < FOUR; s++)
        token.streams[s][own] = streams.words[s];
    return streams;
}

/* x is the slice, and the blocks along y take turns at the tiles. Once a tile is updated, each warp
 * stores one token, and mixes its input one turn later. */
template <int TERMS>
static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<TERMS>)
    mix_many(const __grid_constant__ stream_job job) {
    __shared__ block_memory shared;
    __shared__ staged_token staged[2][TILE];
    const lt_hyper_connection_args &args = job.args;
    int warp = lt_warp_index(), lane = threadIdx.x % LT_WARP, t = lane / 4, step = gridDim.y * TILE;
    const row_gain row(args.mixer);
    const warp_weights<TERMS> weights(args.mixer.weight, args.width, own_column());
    uint32_t launch = begin_launch(job, shared);
    lane_streams streams;
    lt_wait_for_inputs();
#pragma unroll
    for (int turn = 0; turn < 2; turn++) {
        if (lane >= FOUR * job.stored_rows && lane < FOUR * (1 + FOUR))
            ((float *)staged[turn][warp].update)[lane] = unstored_gain(lane / FOUR, lane % FOUR);
        stage_token(job, blockIdx.y * TILE + turn * step + warp, staged[turn][warp]);
    }
    lt_wait_for_copies<1>();
    __syncthreads();
#pragma unroll 1
    for (int first = blockIdx.y * TILE, turn = 0; first - step < args.tokens; first += step, turn++) {
        int token = first + warp, column = blockIdx.x * SLICE + 4 * lane;
        bool finishes = turn && token - step < args.tokens;
        float gain = finishes && !job.reads_own ? lt_read_gain(&args, token - step, lane % FOUR, 0) : 0;
        if (first < args.tokens)
            weights.multiply(update_token(staged[turn % 2][t]), shared.sums[warp][t]);
        __syncthreads();
        const lane_streams earlier = streams;
        if (token < args.tokens) {
            streams = staged_columns(staged[turn % 2][warp], lane);
            sum_packer sums = add_up_warps(shared);
            if (job.reads_own)
                sums.send(sums.place(mailbox_of(job, turn), READ_PACKETS), tag_of(launch, turn));
            sums.send(sums.place(job.packets + token * job.slices * PACKETS, PACKETS), 0);
            streams.store(args, lane_places(args, token, column));
            __syncwarp();
        }
        stage_token(job, token + 2 * step, staged[turn % 2][warp]);
        if (finishes) {
            if (job.reads_own) {
                float squares,
                    sum = sum_reader<READ_PACKETS, READ_PACKETS>(mailbox_of(job, turn - 1), job.slices)
                              .add_up(job.slices, tag_of(launch, turn - 1), squares);
                gain = row.for_reading(args.mixer, sum, squares);
            }
            auto of = [&](int stream) { return __shfl_sync(LT_ALL_LANES, gain, stream); };
            earlier.store_input(args.block_input.dtype, lane_places(args, token - step, column).input,
                                {of(0), of(1), of(2), of(3)});
        }
        lt_wait_for_copies<1>();
        __syncthreads();
    }
}

/* A warp takes a token. Without `packets` they are in the mailboxes of the launch before, beside which it
 * then runs. */
static __global__ void __launch_bounds__(THREADS)
    make_gains(const later_gains gains, int tokens, int slices, const lt_cuda_packet *packets,
               lt_cuda_mailboxes *mailboxes) {
    __shared__ uint32_t launch;
    const row_gain row(gains.mixer);
    int token = blockIdx.x * (blockDim.x / LT_WARP) + lt_warp_index();
    if (threadIdx.x == 0)
        launch = packets ? 0 : last_launch_number(mailboxes);
    __syncthreads();
    lt_let_next_start();
    if (packets)
        lt_wait_for_inputs();
    float gain = token >= tokens ? 0
                                 : gains.make(row,
                                              packets ? packets + token * slices * PACKETS
                                                      : mailbox_of(mailboxes, launch, token, slices),
                                              slices, packets ? 0 : tag_of(launch, 0));
    lt_wait_for_inputs();
    if (token < tokens)
        gains.store(token, gain);
}

/* Launching. */

static bool suits(const lt_device *device, const lt_hyper_connection_args &args) {
    return args.count == FOUR && args.streams.dtype == LT_BF16 && args.width && args.width % SLICE == 0 &&
           args.width / SLICE <= device->processors && args.mixer.weight.dtype != LT_F16 &&
           ((uintptr_t)args.mixer.weight.data | (uintptr_t)args.write_gains) % 16 == 0 &&
           lt_rows_aligned(args.streams) && lt_rows_aligned(args.block_output) &&
           lt_rows_aligned(args.block_input);
}

/* Whether one block for each slice and tile surely finds room, as do its packets. */
static bool is_few(const lt_device *device, const lt_hyper_connection_args &args) {
    int blocks = lt_blocks_for(args.tokens, TILE) * (args.width / SLICE);
    return blocks <= RESIDENT_BLOCKS<2> * device->processors &&
           blocks * TILE * PACKETS <= LT_CUDA_PACKETS / 2;
}

/* All the next call's blocks make the gains of their tile, which only pays for a few tokens. */
static bool defers(const lt_device *device, const lt_hyper_connection_args &args) {
    return args.may_defer && args.tokens <= TILE / 2 && suits(device, args) && is_few(device, args);
}

static void launch_gains(lt_device *device, const lt_hyper_connection_args &args,
                         const lt_cuda_packet *packets) {
    unsigned warps = packets ? WARPS : 1;
    if (args.mixer.weight.rows > FOUR || (args.mixer.weight.rows && args.later_read_gains))
        lt_launch(device, make_gains, {lt_blocks_for(args.tokens, warps), warps * LT_WARP},
                  later_gains_of(args), args.tokens, args.width / SLICE, packets,
                  lt_cuda_mailboxes_of(device));
}

template <int TERMS> static void launch(lt_exec exec, stream_job job) {
    const lt_hyper_connection_args args = job.args;
    if (is_few(exec.device, args)) {
        unsigned threads = THREADS + (job.deferred.mixer.weight.rows ? args.tokens * LT_WARP : 0);
        lt_launch(exec.device, mix_few<TERMS>, {dim3(job.slices, lt_blocks_for(args.tokens, TILE)), threads},
                  job);
        if (!defers(exec.device, args))
            launch_gains(exec.device, args, NULL);
        return;
    }
    int fitting =
        lt_cuda(exec.device)->max_shared_bytes / (sizeof(block_memory) + 2 * TILE * sizeof(staged_token));
    int most_blocks = LT_MIN(LT_MIN(RESIDENT_BLOCKS<TERMS>, fitting) * exec.device->processors,
                             LT_CUDA_PACKETS / (RING * TILE * READ_PACKETS));
    int room = (int)LT_MIN(exec.scratch_bytes / (job.slices * PACKETS * sizeof(lt_cuda_packet)), args.tokens);
    job.packets = (lt_cuda_packet *)exec.scratch;
    for (int done = 0; done < args.tokens; done += room) {
        job.args = lt_some_tokens(args, done, room);
        unsigned groups = LT_MIN((int)lt_blocks_for(job.args.tokens, TILE), most_blocks / job.slices);
        lt_launch(exec.device, mix_many<TERMS>, {dim3(job.slices, groups), THREADS}, job);
        launch_gains(exec.device, job.args, job.packets);
    }
}

bool lt_mix_four_streams(lt_exec exec, const lt_hyper_connection_args &args) {
    const lt_hyper_connection_args *deferred = args.deferred;
    const lt_weight &weight = args.mixer.weight;
    bool is_owed = deferred && defers(exec.device, *deferred);
    if (!suits(exec.device, args)) {
        if (is_owed)
            launch_gains(exec.device, *deferred, NULL);
        return false;
    }
    stream_job job = {args, lt_cuda_mailboxes_of(exec.device), args.width / SLICE};
    job.reads_own = weight.rows && !args.earlier_read_gains && !args.later_read_gains;
    job.stored_rows = args.first || args.written ? 0 : args.mixer.sinkhorn_iterations ? 1 + FOUR : 1;
    if (is_owed)
        job.deferred = later_gains_of(*deferred);
    (weight.rows && weight.dtype == LT_F32 ? launch<2> : launch<1>)(exec, job);
    return true;
}
