/* The collectives over peer memory. A block waits for blocks of other ranks, so a grid is never larger than
 * what runs at once.
 *
 * A token has LT_ROW_THREADS threads. On sm_90 they are a cluster of eight blocks, since one multiprocessor
 * cannot fill the links. */
#include "kernels/cuda/peers.cuh"

#include "kernels/cuda/add_norm.cuh"

enum { SMALL_BLOCK = 128, SMALL_BLOCKS_PER_PROCESSOR = 3, ROW_WARPS = LT_ROW_THREADS / LT_WARP };

/* lt_block_sum over a token's threads. Warps pass their sums with a flag, as ranks do, since a barrier's
 * fence would wait for the stores that are on their way to other GPUs. */
template <int THREADS> struct row_reducer {
    static constexpr int BLOCKS = LT_ROW_THREADS / THREADS;
    uint64_t (&words)[2][ROW_WARPS];
    uint32_t turn = 0;

    __device__ explicit row_reducer(uint64_t (&shared)[2][ROW_WARPS]) : words(shared) {
        if (threadIdx.x < 2 * ROW_WARPS)
            words[threadIdx.x / ROW_WARPS][threadIdx.x % ROW_WARPS] = 0;
#if __CUDA_ARCH__ >= 900
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
        __syncthreads();
#endif
    }

    __device__ __forceinline__ float sum(float value, int warp) {
        unsigned lane = threadIdx.x % LT_WARP;
        turn++;
        uint64_t word = (uint64_t)turn << 32 | __float_as_uint(lt_warp_sum(value));
        uint32_t to = lt_shared_address(&words[turn % 2][warp]),
                 from = lt_shared_address(&words[turn % 2][lane]);
#if __CUDA_ARCH__ >= 900
        if (lane < BLOCKS)
            asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                         "st.relaxed.cluster.shared::cluster.u64 [remote], %2; }" ::"r"(to),
                         "r"(lane), "l"(word)
                         : "memory");
        do
            asm volatile("ld.relaxed.cluster.shared.u64 %0, [%1];" : "=l"(word) : "r"(from) : "memory");
#else
        if (lane == 0)
            asm volatile("st.relaxed.cta.shared.u64 [%0], %1;" ::"r"(to), "l"(word) : "memory");
        do
            asm volatile("ld.relaxed.cta.shared.u64 %0, [%1];" : "=l"(word) : "r"(from) : "memory");
#endif
        while (word >> 32 != turn);
        return lt_warp_sum(__uint_as_float((uint32_t)word));
    }
};

/* A thread's eight elements travel in one chunk as bf16, and in two as fp32. */
template <int CHUNKS> LT_DEVICE uint4 pack(const float (&values)[LT_VEC8], int half) {
    const float *four = values + 4 * half;
    return CHUNKS == 1 ? lt_pack_vec8(values)
                       : uint4{__float_as_uint(four[0]), __float_as_uint(four[1]), __float_as_uint(four[2]),
                               __float_as_uint(four[3])};
}

template <int CHUNKS> LT_DEVICE void accumulate(float (&sums)[LT_VEC8], int half, uint4 data) {
    float values[LT_VEC8];
    lt_unpack_vec8({data}, CHUNKS == 1 ? LT_BF16 : LT_F32, values);
#pragma unroll
    for (int i = 0; i < LT_VEC8 / CHUNKS; i++)
        sums[4 * half + i] += values[i];
}

/* One thread's view of a sum over ranks. Its methods are for whole warps that have a part of the row. */
template <int THREADS, int CHUNKS> struct summand {
    static constexpr int IN_FLIGHT = THREADS == LT_ROW_THREADS ? 2 : LT_MAX_PEERS; /* as registers allow */
    const lt_peer_links &links;
    const lt_add_norm_args &args;
    int warp, column;

    __device__ __forceinline__ int chunk_of(int token, int half) const {
        return token * LT_ROW_CHUNKS + warp * CHUNKS + half;
    }

    __device__ __forceinline__ uint32_t two_shot_use(int token, int half) const {
        return lt_memory_of(links, links.rank).two_shot_uses[chunk_of(token, half)] + 1;
    }

    __device__ __forceinline__ void take_part(int token, float (&values)[LT_VEC8]) const {
        lt_unpack_vec8(lt_fetch_vec8(lt_part_row(args, 0, token), args.parts.dtype, column, args.width),
                       args.parts.dtype, values);
        lt_clear_part(args, token, column);
    }

    __device__ __forceinline__ void sum_in_one_shot(int token, float (&sums)[LT_VEC8]) const {
        float part[LT_VEC8];
        uint32_t uses[CHUNKS];
#pragma unroll
        for (int half = 0; half < CHUNKS; half++)
            uses[half] = lt_memory_of(links, links.rank).one_shot_uses[chunk_of(token, half)];
        take_part(token, part);
#pragma unroll
        for (int half = 0; half < CHUNKS; half++) {
            uint4 data = pack<CHUNKS>(part, half);
            lt_trade<IN_FLIGHT>(
                links, chunk_of(token, half), uses[half] + 1, [&](int) { return data; },
                [&](int, uint4 other) { accumulate<CHUNKS>(sums, half, other); });
        }
    }

    /* Rank token % ranks sums the token. */
    __device__ __forceinline__ void send_part(int token) const {
        float part[LT_VEC8];
        int owner = token % links.ranks;
        take_part(token, part);
#pragma unroll
        for (int half = 0; half < CHUNKS; half++)
            lt_send(lt_memory_of(links, owner).parts[chunk_of(token - owner + links.rank, half)],
                    two_shot_use(token, half), pack<CHUNKS>(part, half));
    }

    __device__ __forceinline__ void send_sum(int token) const {
        float sums[LT_VEC8] = {};
#pragma unroll
        for (int half = 0; half < CHUNKS; half++) {
            uint32_t use = two_shot_use(token, half);
            lt_receive<IN_FLIGHT>(links,
                                  &lt_memory_of(links, links.rank).parts[chunk_of(token - links.rank, half)],
                                  LT_ROW_CHUNKS, 0, links.ranks, use,
                                  [&](int, uint4 part) { accumulate<CHUNKS>(sums, half, part); });
            for (int rank = 0; rank < links.ranks; rank++)
                lt_send(lt_memory_of(links, rank).sums[chunk_of(token, half)], use, pack<CHUNKS>(sums, half));
        }
    }

    __device__ __forceinline__ void receive_sum(int token, float (&sums)[LT_VEC8]) const {
        lt_peer_memory &own = lt_memory_of(links, links.rank);
#pragma unroll
        for (int half = 0; half < CHUNKS; half++) {
            uint32_t use = two_shot_use(token, half);
            lt_receive<1>(links, &own.sums[chunk_of(token, half)], 0, token % links.ranks, 1, use,
                          [&](int, uint4 sum) { accumulate<CHUNKS>(sums, half, sum); });
            lt_count_use(own.two_shot_uses[chunk_of(token, half)], use);
        }
    }
};

/* The next kernel may start only after the wait for inputs. Otherwise a run of collectives could fill the GPU
 * with blocks that wait. */
template <int THREADS, int CHUNKS>
static __global__ void __launch_bounds__(THREADS, THREADS == SMALL_BLOCK ? SMALL_BLOCKS_PER_PROCESSOR + 1 : 1)
    add_norm_over_peers(const __grid_constant__ lt_peer_links links,
                        const __grid_constant__ lt_add_norm_args args, bool two_shot) {
    constexpr int BLOCKS = LT_ROW_THREADS / THREADS;
    __shared__ uint64_t words[2][ROW_WARPS];
    int thread = blockIdx.x % BLOCKS * THREADS + threadIdx.x, first = blockIdx.x / BLOCKS,
        step = gridDim.x / BLOCKS;
    summand<THREADS, CHUNKS> own = {links, args, thread / LT_WARP, thread * LT_VEC8};
    bool has_part = own.warp * LT_WARP * LT_VEC8 < args.width;
    lt_vec8 gains = lt_fetch_gains(args, own.column);
    row_reducer<THREADS> reducer(words);
    lt_wait_for_inputs();
    lt_let_next_start();
    if (two_shot && has_part) {
        for (int token = first; token < args.tokens; token += step)
            own.send_part(token);
        for (int token = first * links.ranks + links.rank; token < args.tokens; token += step * links.ranks)
            own.send_sum(token);
    }
    for (int token = first; token < args.tokens; token += step) {
        float values[LT_VEC8] = {};
        lt_vec8 residual = lt_fetch_residual(args, token, own.column);
        if (has_part && two_shot)
            own.receive_sum(token, values);
        else if (has_part)
            own.sum_in_one_shot(token, values);
        float squares = lt_add_to_residual(args, token, own.column, residual, values);
        if (args.norm.weight)
            lt_store_normed(args, token, own.column, gains, reducer.sum(squares, own.warp), values);
    }
}

static __global__ void __launch_bounds__(SMALL_BLOCK, SMALL_BLOCKS_PER_PROCESSOR + 1)
    exchange_with_peers(const __grid_constant__ lt_peer_links links, const lt_exchange_args args) {
    lt_wait_for_inputs();
    lt_let_next_start();
    size_t end = lt_round_up(args.bytes, LT_CHUNK_BYTES), step = gridDim.x * SMALL_BLOCK * sizeof(uint4);
    for (size_t at = (blockIdx.x * SMALL_BLOCK + threadIdx.x) * sizeof(uint4); at < end; at += step) {
        int chunk = at / LT_CHUNK_BYTES;
        uint32_t use = lt_memory_of(links, links.rank).one_shot_uses[chunk] + 1;
        const char *sent = (const char *)args.sent + at;
        for (int rank = 0; at < args.bytes && args.sent_pitch && rank < links.ranks; rank++)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(sent + rank * args.sent_pitch));
        lt_trade<LT_MAX_PEERS>(
            links, chunk, use,
            [&](int rank) {
                return at < args.bytes ? *(const uint4 *)(sent + rank * args.sent_pitch) : uint4{};
            },
            [&](int rank, uint4 data) {
                if (at < args.bytes)
                    *(uint4 *)((char *)args.received + rank * args.bytes + at) = data;
            });
    }
}

static bool has_clusters(const lt_device *device) {
    return device->compute_capability >= 90;
}

static auto add_norm_kernel(const lt_device *device, lt_dtype dtype) {
    if (has_clusters(device))
        return dtype == LT_BF16 ? add_norm_over_peers<SMALL_BLOCK, 1> : add_norm_over_peers<SMALL_BLOCK, 2>;
    return dtype == LT_BF16 ? add_norm_over_peers<LT_ROW_THREADS, 1> : add_norm_over_peers<LT_ROW_THREADS, 2>;
}

static void add_norm(lt_device *device, const lt_peer_links *links, const lt_add_norm_args *args,
                     bool two_shot) {
    unsigned cluster = has_clusters(device) ? LT_ROW_THREADS / SMALL_BLOCK : 1;
    int at_once =
        cluster > 1 ? links->processors * SMALL_BLOCKS_PER_PROCESSOR / (int)cluster : links->processors;
    unsigned tokens = LT_MIN(args->tokens, LT_MAX(at_once, 1));
    lt_launch(device, add_norm_kernel(device, args->dtype),
              {tokens * cluster, LT_ROW_THREADS / cluster, 0, cluster}, *links, *args, two_shot);
}

static void exchange(lt_device *device, const lt_peer_links *links, const lt_exchange_args *args) {
    unsigned blocks = LT_MIN(lt_blocks_for((int64_t)args->bytes, SMALL_BLOCK * sizeof(uint4)),
                             (unsigned)links->processors * SMALL_BLOCKS_PER_PROCESSOR);
    lt_launch(device, exchange_with_peers, {blocks, SMALL_BLOCK}, *links, *args);
}

static void load(lt_device *device) {
    const void *kernels[] = {(const void *)add_norm_kernel(device, LT_BF16),
                             (const void *)add_norm_kernel(device, LT_F32),
                             (const void *)exchange_with_peers};
    cudaFuncAttributes attributes;
    for (const void *kernel : kernels)
        lt_cuda_note(device, cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
}

const lt_peer_kernels *lt_cuda_peer_kernels(void) {
    static const lt_peer_kernels kernels = {sizeof(lt_peer_memory), load, add_norm, exchange};
    return &kernels;
}
