/* Choosing each query's best positions, and turning them into slots.
 *
 * A cluster has a row, and each of its blocks a slice. A first pass counts the scores in bins that are spread
 * evenly over the upper part of a sample. The bin of the k-th best then has a few dozen, which every block
 * ranks. A second pass marks what lies above that bin, and the marks are listed in order.
 *
 * If the sample misleads, or many scores are equal, further passes find such a bin digit by digit. */
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/indexer/scores.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/ranking.cuh"

enum {
    THREADS = 256, /* most of a block's time is work that each warp repeats */
    WARPS = THREADS / LT_WARP,
    BINS = LT_WARP * LT_WARP,
    RUN = 8,            /* neighbouring scores of a thread: a byte of marks */
    MOST_IN_BIN = 512,  /* that are ranked one by one */
    STAGED = 2048,      /* positions that leave through shared memory, in whole lines */
    MOST_BLOCKS = 16,   /* of a cluster */
    SOLO_LENGTH = 4096, /* up to which a cluster saves no time */
    SLICE_LENGTH = 12288,
    MOST_PREFETCHED = 32768,
    MOST_SHARED_MARKS = 32 << 10 /* bytes */
};

struct top_k_call {
    lt_top_k_args args;
    int solo_length; /* a row up to this long is one block's */
    int mark_words;  /* for each block */
    uint32_t *marks; /* or NULL, if they are in shared memory */
};

/* Counts of scores in the whole row, and in the slices before the block's. */
struct tally {
    int all, earlier;
};

/* The bin of the k-th best score, or a negative number if the bins have fewer than k. */
struct cut {
    int bin;
    tally above, inside;
};

/* 32 counts of every block. */
struct count_exchange {
    lt_inbox inbox;
    int counts[MOST_BLOCKS][LT_WARP];
};

struct selection_memory {
    int no_bins[LT_WARP],
        bins[BINS]; /* each lane counts what is in no bin by itself, which needs no branch */
    count_exchange groups, group_bins; /* a group is 32 bins */
    float2 extremes[WARPS];
    int listed;
    lt_inbox inbox;
    lt_ranked in_bin[MOST_IN_BIN];
    int32_t staged[STAGED];
    uint32_t marks[];
};

/* A block's part of a row. `from` and `to` are multiples of 32, within the row's stride. */
struct slice {
    const float *scores;
    lt_visible visible;
    int from, to;
    int blocks; /* that have one */

    template <typename Type> __device__ void send(lt_inbox &inbox, int rank, Type *to, Type value) const {
        if (blocks > 1)
            inbox.send(rank, to, value);
        else
            *to = value;
    }

    /* Called by the whole block. */
    __device__ void receive(lt_inbox &inbox, int bytes, int round) const {
        if (blocks == 1)
            return __syncthreads();
        if (threadIdx.x == 0)
            inbox.expect(bytes);
        inbox.receive(round);
    }
};

/* Binnings. Each gives a score a level that never falls as its rank rises. Bin b is the level FIRST_LEVEL +
 * b, whose low bits are b. The last bin has all higher levels too. Lower ones, NaN and what the query does
 * not see are in no bin. */

constexpr float FIRST_LEVEL = 0x1.8p23f;

struct even_bins {
    float slope, offset;

    __device__ float level(float score, int) const {
        return fmaf(score, slope, offset);
    }
};

/* By a digit of the rank and the position together, among those that have the digits before it. */
struct digit_bins {
    static constexpr int BITS = 9;
    lt_ranked prefix; /* followed by a zero digit */
    int shift;

    __device__ float level(float score, int position) const {
        lt_ranked digits = lt_rank(lt_score_rank(score), position) >> shift;
        return digits < prefix ? 0 : FIRST_LEVEL + (float)(int)min(digits - prefix, (lt_ranked)1 << BITS);
    }
};

/* Every block takes the same sample. The bins start at the least of the maxima of runs of lanes, which are so
 * short that the k-th best is almost surely above it, and go twice as far as the sample does. */
LT_DEVICE even_bins bins_from_sample(selection_memory &shared, const slice &row, int k) {
    int length = row.visible.end - row.visible.first, lane = threadIdx.x % LT_WARP;
    float score = row.scores[row.visible.first + (int64_t)length * threadIdx.x / THREADS];
    float top = fabsf(score) < INFINITY ? score : NAN;
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2)
        top = fmaxf(top, __shfl_xor_sync(LT_ALL_LANES, top, length >= 4 * distance * k ? distance : 0));
    auto extremes = [](float low, float high) {
        uint32_t least = __reduce_min_sync(LT_ALL_LANES, low == low ? lt_key_of(low) : ~0u);
        uint32_t most = __reduce_max_sync(LT_ALL_LANES, high == high ? lt_key_of(high) : 0);
        return float2{lt_value_of(least), lt_value_of(most)};
    };
    float2 range = extremes(top, top);
    if (lane == 0)
        shared.extremes[threadIdx.x / LT_WARP] = range;
    __syncthreads();
    range = shared.extremes[lane % WARPS];
    range = extremes(range.x, range.y);
    /* With few scores to drop, the k-th best may lie below the whole sample. */
    float span = range.y - range.x, low = length / 2 < k ? range.x - span : range.x;
    float slope = fminf(fmaxf(__fdividef(BINS, range.y + span - low), 1e-30f), 1e30f);
    return {slope, FIRST_LEVEL + 1 - low * slope};
}

/* Calls use(position, levels) for each of the thread's runs. A pass that goes BACKWARDS starts with what is
 * still in the caches. */
template <bool BACKWARDS, typename Bins, typename Use>
LT_DEVICE void for_each_run(const slice &row, Bins bins, Use use) {
    constexpr int AT_ONCE = 3, STEP = THREADS * RUN;
    int rounds = (row.to - row.from + AT_ONCE * STEP - 1u) / (AT_ONCE * STEP);
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
        int first = row.from + (BACKWARDS ? rounds - 1 - round : round) * AT_ONCE * STEP + threadIdx.x * RUN;
        float4 runs[AT_ONCE][2];
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++)
            if (int at = first + i / 2 * STEP; at < row.to)
                runs[i / 2][i % 2] = ((const float4 *)(row.scores + at))[i % 2];
#pragma unroll
        for (int i = 0, at = first; i < AT_ONCE && at < row.to; i++, at += STEP) {
            float levels[RUN];
            memcpy(levels, runs[i], sizeof levels);
#pragma unroll
            for (int j = 0; j < RUN; j++)
                levels[j] = bins.level(levels[j], at + j);
            if (at < row.visible.first || at + RUN > row.visible.end) {
#pragma unroll
                for (int j = 0; j < RUN; j++)
                    levels[j] = at + j < row.visible.first || at + j >= row.visible.end ? 0 : levels[j];
            }
            use(at, levels);
        }
    }
}

LT_DEVICE void clear_bins(selection_memory &shared) {
    for (int i = threadIdx.x; i < BINS; i += THREADS)
        shared.bins[i] = 0;
    if (threadIdx.x == 0)
        shared.listed = 0;
}

/* Narrows the cut to one of 32 counts, once all blocks have sent theirs. Every warp finds the same. */
LT_DEVICE cut descend(const slice &row, count_exchange &exchange, int round, cut known, int k) {
    int lane = threadIdx.x % LT_WARP;
    row.receive(exchange.inbox, row.blocks * sizeof exchange.counts[0], round);
    tally own = {};
#pragma unroll 4
    for (int rank = 0; rank < row.blocks; rank++) {
        int count = exchange.counts[rank][lane];
        own = {own.all + count, own.earlier + (rank < blockIdx.x ? count : 0)};
    }
    int reaching = own.all;
#pragma unroll
    for (int distance = 1; distance < LT_WARP; distance *= 2) {
        int higher = __shfl_down_sync(LT_ALL_LANES, reaching, distance);
        reaching += lane + distance < LT_WARP ? higher : 0;
    }
    int chosen = __popc(__ballot_sync(LT_ALL_LANES, known.above.all + reaching >= k)) - 1;
    auto sum_above = [=](int count) { return __reduce_add_sync(LT_ALL_LANES, lane > chosen ? count : 0); };
    return {known.bin * LT_WARP + chosen,
            {known.above.all + sum_above(own.all), known.above.earlier + sum_above(own.earlier)},
            {__shfl_sync(LT_ALL_LANES, own.all, chosen), __shfl_sync(LT_ALL_LANES, own.earlier, chosen)}};
}

/* The bins are clear, and a barrier has followed. */
template <typename Bins>
LT_DEVICE cut find_cut(selection_memory &shared, const slice &row, Bins bins, int k, int round) {
    float lowest = FIRST_LEVEL - 1 - (float)(threadIdx.x % LT_WARP);
    uint32_t base = lt_shared_address(shared.bins) - __float_as_uint(FIRST_LEVEL) * 4;
    int one = k > 0; /* adding a constant 1 compiles to an instruction that is slow on different addresses */
    for_each_run<false>(row, bins, [&](int, const float(&levels)[RUN]) {
#pragma unroll
        for (float level : levels) {
            uint32_t bin = __float_as_uint(fminf(fmaxf(level, lowest), FIRST_LEVEL + (BINS - 1)));
            asm volatile("red.shared.add.u32 [%0], %1;" ::"r"(base + 4 * bin), "r"(one) : "memory");
        }
    });
    __syncthreads();
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
#pragma unroll
    for (int first = 0; first < LT_WARP; first += WARPS) {
        int count = __reduce_add_sync(LT_ALL_LANES, shared.bins[first * LT_WARP + threadIdx.x]);
        if (lane < row.blocks)
            row.send(shared.groups.inbox, lane, &shared.groups.counts[blockIdx.x][first + warp], count);
    }
    cut found = descend(row, shared.groups, round, {}, k);
    for (int rank = warp; rank < row.blocks; rank += WARPS)
        row.send(shared.group_bins.inbox, rank, &shared.group_bins.counts[blockIdx.x][lane],
                 shared.bins[max(found.bin, 0) * LT_WARP + lane]);
    return descend(row, shared.group_bins, round, found, k);
}

/* Marks the scores above the cut's bin, and lists those inside it. */
template <typename Bins>
LT_DEVICE void mark(selection_memory &shared, const slice &row, Bins bins, const cut &found,
                    uint32_t *marks) {
    float least = FIRST_LEVEL + found.bin, next = found.bin < BINS - 1 ? least + 1 : NAN;
    for_each_run<true>(row, bins, [&](int position, const float(&levels)[RUN]) {
        uint32_t above = 0, reaching = 0;
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            above |= levels[i] >= next ? 1 << i : 0;
            reaching |= levels[i] >= least ? 1 << i : 0;
        }
        ((uint8_t *)marks)[(position - row.from) / RUN] = (uint8_t)above;
        for (uint32_t inside = reaching ^ above; inside; inside &= inside - 1) {
            int at = position + __ffs(inside) - 1;
            shared.in_bin[found.inside.earlier + atomicAdd(&shared.listed, 1)] =
                lt_rank(lt_score_rank(row.scores[at]), at);
        }
    });
}

static __device__ __noinline__ cut mark_by_digits(selection_memory &shared, slice row, int k,
                                                  uint32_t *marks) {
    digit_bins bins = {0, 64 - digit_bins::BITS};
#pragma unroll 1
    for (int round = 1;; round++, bins.shift -= bins.BITS) {
        if (row.blocks > 1) /* no block still reads the counts */
            lt_sync_cluster();
        else
            __syncthreads();
        clear_bins(shared);
        __syncthreads();
        cut found = find_cut(shared, row, bins, k, round);
        if (found.inside.all <= MOST_IN_BIN) {
            mark(shared, row, bins, found, marks);
            return found;
        }
        bins.prefix = (bins.prefix + found.bin) << bins.BITS;
    }
}

/* Marks the slice's share of the best in the cut's bin. Returns how many of the k lie in earlier slices. */
LT_DEVICE int settle_bin(selection_memory &shared, const slice &row, const cut &found, int k,
                         uint32_t *marks) {
    __syncthreads();
    if (row.blocks > 1) {
        lt_ranked *own = &shared.in_bin[found.inside.earlier];
        int rank = threadIdx.x / (THREADS / MOST_BLOCKS),
            count = rank < row.blocks && rank != blockIdx.x ? shared.listed : 0;
        for (int i = threadIdx.x % (THREADS / MOST_BLOCKS); i < count; i += THREADS / MOST_BLOCKS)
            shared.inbox.send(rank, own + i, own[i]);
        row.receive(shared.inbox, (found.inside.all - shared.listed) * sizeof(lt_ranked), 0);
    }
    int earlier = found.above.earlier, end = found.inside.earlier + shared.listed;
#pragma unroll 1
    for (int first = 0; first < end; first += THREADS) {
        int place = first + threadIdx.x, better = k;
        if (place < end) {
            lt_ranked own = shared.in_bin[place];
            better = found.above.all;
#pragma unroll 4
            for (int i = 0; i < found.inside.all; i++)
                better += shared.in_bin[i] > own;
            if (int bit = lt_ranked_index(own) - row.from; better < k && bit >= 0)
                atomicOr(&marks[bit / LT_WARP], 1u << bit % LT_WARP);
        }
        earlier += __syncthreads_count(better < k && place < found.inside.earlier);
    }
    return earlier;
}

/* What is written for a position. */
struct slot_map {
    const int32_t *pages; /* or NULL */
    int page_shift;

    __device__ int operator()(int position) const {
        return pages ? pages[position >> page_shift] << page_shift | (position & ((1 << page_shift) - 1))
                     : position;
    }
};

LT_DEVICE void list_marks(selection_memory &shared, const slice &row, const uint16_t *marks, slot_map map,
                          int32_t *positions) {
    constexpr int AT_ONCE = 4;
    int all = (row.to - row.from) / 16, each = (all + THREADS - 1) / THREADS;
    int first = threadIdx.x * each, end = min(first + each, all), count = 0, total;
#pragma unroll 1
    for (int i = first; i < end; i++)
        count += __popc(marks[i]);
    int place = lt_block_sum_before(count, total);
    int32_t *list = total <= STAGED ? shared.staged : positions;
#pragma unroll 1
    for (int i = first; i < end; i++)
        for (uint32_t left = marks[i]; left; left &= left - 1)
            list[place++] = row.from + 16 * i + __ffs(left) - 1;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < total; i += AT_ONCE * THREADS) {
        int entries[AT_ONCE];
#pragma unroll
        for (int j = 0; j < AT_ONCE; j++)
            entries[j] = i + j * THREADS < total ? map(list[i + j * THREADS]) : 0;
#pragma unroll
        for (int j = 0; j < AT_ONCE && i + j * THREADS < total; j++)
            positions[i + j * THREADS] = entries[j];
    }
}

LT_DEVICE slice slice_of(const top_k_call &call, int64_t token) {
    const lt_top_k_args &args = call.args;
    slice row = {(const float *)args.scores.data + token * args.scores.stride, args.visible[token]};
    row.blocks = row.visible.end - row.visible.first <= max(call.solo_length, args.k) ? 1 : gridDim.x;
    int start = row.visible.first & -LT_WARP, words = (row.visible.end - start + LT_WARP - 1) / LT_WARP;
    int each = (words + row.blocks - 1) >> __ffs(row.blocks) - 1;
    row.from = start + min(each * (int)blockIdx.x, words) * LT_WARP;
    row.to = start + min(each * (int)(blockIdx.x + 1), words) * LT_WARP;
    return row;
}

LT_DEVICE void prefetch_to_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/* Grid: (the cluster's blocks, tokens). */
static __global__ void __launch_bounds__(THREADS, 4) top_k(const __grid_constant__ top_k_call call) {
    extern __shared__ __align__(16) char memory[];
    selection_memory &shared = *(selection_memory *)memory;
    const lt_top_k_args &args = call.args;
    lt_let_next_start();
    int64_t token = blockIdx.y;
    slice row = slice_of(call, token);
    if (blockIdx.x >= row.blocks)
        return lt_wait_for_inputs();
    if (threadIdx.x == 0 && row.from < row.to) /* the L2 cache stays coherent with the kernel before */
        lt_prefetch_bytes(row.scores + row.from, min(row.to - row.from, MOST_PREFETCHED) * sizeof(float));
    if (row.blocks > 1) {
        if (threadIdx.x == 0)
            for (lt_inbox *inbox : {&shared.groups.inbox, &shared.group_bins.inbox, &shared.inbox})
                inbox->init();
        __syncwarp();
        lt_cluster_arrive();
    }
    slot_map map = {NULL, __ffs(args.slots.page_size) - 1};
    if (args.slots.counts)
        map.pages = lt_pages_of(args.slots.batch,
                                lt_sequence_by_block(args.slots.batch, args.slots.first_token + token));
    int k = args.k, length = row.visible.end - row.visible.first;
    int32_t *positions = args.positions + token * k;
    uint32_t *marks =
        call.marks ? call.marks + (token * gridDim.x + blockIdx.x) * call.mark_words : shared.marks;
    clear_bins(shared);
    if (row.blocks > 1)
        lt_cluster_wait();
    lt_wait_for_inputs();
    if (args.slots.counts && blockIdx.x == 0 && threadIdx.x == 0)
        args.slots.counts[token] = max(min(length, k), 0);
    if (length <= k) {
        for (int i = threadIdx.x; i < k; i += THREADS)
            positions[i] = i < length ? map(row.visible.first + i) : -1;
        return;
    }
    if (int line = row.from + threadIdx.x * LT_WARP; line < row.to) {
        prefetch_to_l1(row.scores + line);
        if (map.pages && threadIdx.x % 16 == 0)
            prefetch_to_l1(map.pages + (line >> map.page_shift));
    }
    even_bins bins = bins_from_sample(shared, row, k);
    cut found = find_cut(shared, row, bins, k, 0);
    if (found.bin >= 0 && found.inside.all <= MOST_IN_BIN)
        mark(shared, row, bins, found, marks);
    else
        found = mark_by_digits(shared, row, k, marks);
    positions += settle_bin(shared, row, found, k, marks);
    list_marks(shared, row, (const uint16_t *)marks, map, positions);
}

/* Slices are short enough that those of all running blocks stay in the L2 cache between the passes, and
 * shorter still while multiprocessors are idle. */
void lt_cuda_top_k(lt_exec exec, const lt_top_k_args *args) {
    if (!args->tokens || !args->k)
        return;
    lt_device *device = exec.device;
    top_k_call call = {*args, SOLO_LENGTH};
    int64_t stride = args->scores.stride;
    unsigned blocks = 1, most = lt_allow_clusters(device, top_k);
    while (
        blocks < most && stride > call.solo_length &&
        (2 * blocks * args->tokens <= device->processors || (blocks < 8 && stride > blocks * SLICE_LENGTH)))
        blocks *= 2;
    if (blocks * args->tokens >
        2 * device->processors) /* a graph's rows may be far shorter than their stride */
        call.solo_length = 2 * SLICE_LENGTH;
    call.mark_words = (int)LT_MAX(stride / blocks, call.solo_length) / LT_WARP + 2;
    size_t mark_bytes = call.mark_words * sizeof(uint32_t), tile = UINT16_MAX;
    if (mark_bytes > MOST_SHARED_MARKS) {
        call.marks = (uint32_t *)exec.scratch;
        tile = LT_MIN(tile, exec.scratch_bytes / (blocks * mark_bytes));
    }
    for (int first = 0; first < args->tokens; first += (int)tile) {
        call.args.visible = args->visible + first;
        call.args.scores = lt_rows_at(args->scores, first, 0);
        call.args.positions = args->positions + (int64_t)first * args->k;
        call.args.slots.first_token = args->slots.first_token + first;
        call.args.slots.counts = args->slots.counts ? args->slots.counts + first : NULL;
        lt_launch(device, top_k,
                  {dim3(blocks, LT_MIN(args->tokens - first, (int)tile)), THREADS,
                   sizeof(selection_memory) + (call.marks ? 0 : mark_bytes), blocks},
                  call);
    }
}

enum { COMPACT_THREADS = 512, COMPACT_RUN = 4 };

/* A block for each token. */
static __global__ void __launch_bounds__(COMPACT_THREADS) compact(lt_compact_args args) {
    lt_let_next_start();
    const int32_t *pages = lt_pages_of(args.batch, lt_sequence_by_block(args.batch, blockIdx.x));
    lt_wait_for_inputs();
    const int32_t *positions = args.positions + (int64_t)blockIdx.x * args.k;
    int32_t *to = args.slots + (int64_t)blockIdx.x * args.k;
    int count = 0, page_shift = __ffs(args.page_size) - 1;
    for (int round = 0; round < args.k; round += COMPACT_THREADS * COMPACT_RUN) {
        int slots[COMPACT_RUN], owned = 0, total;
#pragma unroll
        for (int i = 0; i < COMPACT_RUN; i++) {
            int index = round + threadIdx.x * COMPACT_RUN + i, row = index < args.k ? positions[index] : -1;
            if (args.shard.ranks > 1)
                row = lt_shard_row(args.shard, row);
            slots[i] = row < 0 ? -1 : pages[row >> page_shift] << page_shift | (row & (args.page_size - 1));
            owned += row >= 0;
        }
        int place = count + lt_block_sum_before(owned, total);
#pragma unroll
        for (int slot : slots)
            if (slot >= 0)
                to[place++] = slot;
        count += total;
    }
    if (threadIdx.x == 0)
        args.counts[blockIdx.x] = count;
}

void lt_cuda_compact(lt_exec exec, const lt_compact_args *args) {
    lt_launch(exec.device, compact, {(unsigned)args->batch.tokens, COMPACT_THREADS}, *args);
}
