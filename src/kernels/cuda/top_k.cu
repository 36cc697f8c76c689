/* Choosing each query's best positions, and turning them into slots.
 *
 * A block finds the k-th best rank digit by digit, from histograms, and then copies out what reaches it, in
 * order. The first digit usually leaves few enough candidates for shared memory, so scores are read twice.
 * When rows are few and long, several blocks each choose k from a part of one, and the last to finish chooses
 * among those. */
#include "kernels/cuda/index_scores.cuh"
#include "kernels/cuda/operations.h"

enum {
    THREADS = 1024,
    LONG_RUN = 8,  /* neighbouring candidates that a thread takes at a time */
    SHORT_RUN = 4, /* the same in the shortlist */
    DIGIT_BITS = 12,
    BINS = 1 << DIGIT_BITS,
    SHORTLIST = 6144,
    SPLIT_LENGTH = 16384 /* one block is faster than two rounds for rows up to this long */
};

/* Entries `first` to `end` - 1, in rising order of position. `scores` is aligned to 16 bytes, and can be read
 * up to the next multiple of 16 entries. */
struct candidates {
    float *scores;
    int32_t *positions; /* or NULL, if they are the indices */
    int first, end;
};

/* What is known of the k-th best rank: all but its last `unknown_bits`, which are zero in `rank`. */
struct cut {
    uint32_t rank;
    int unknown_bits;
    int above, level; /* how many candidates are above it in the known bits, and how many equal */
};

struct selection_memory {
    int bins[BINS];
    float scores[SHORTLIST];
    int32_t positions[SHORTLIST];
    cut found;
};

/* Ranks the RUN candidates from `index` on. Returns which of them exist, one bit each. */
template <int RUN> LT_DEVICE uint32_t read_ranks(const candidates &list, int index, uint32_t (&ranks)[RUN]) {
    if (index >= list.end)
        return 0;
#pragma unroll
    for (int i = 0; i < RUN; i += 4) {
        float4 scores = *(const float4 *)(list.scores + index + i);
        ranks[i] = lt_score_rank(scores.x);
        ranks[i + 1] = lt_score_rank(scores.y);
        ranks[i + 2] = lt_score_rank(scores.z);
        ranks[i + 3] = lt_score_rank(scores.w);
    }
    return ((1u << min(list.end - index, RUN)) - 1) & ~0u << max(list.first - index, 0);
}

/* Learns the next digit of the cut. */
template <int RUN> LT_DEVICE cut refine(selection_memory &shared, const candidates &list, int k, cut known) {
    constexpr int OWN_BINS = BINS / THREADS;
    int shift = max(known.unknown_bits - DIGIT_BITS, 0);
    uint32_t digits = 1u << (known.unknown_bits - shift);
    for (int i = threadIdx.x; i < BINS; i += THREADS)
        shared.bins[i] = 0;
    __syncthreads();
    for (int index = (list.first & -RUN) + threadIdx.x * RUN; index < list.end; index += THREADS * RUN) {
        uint32_t ranks[RUN], present = read_ranks(list, index, ranks);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            uint32_t digit = (ranks[i] ^ known.rank) >> shift;
            if (digit < digits && present >> i & 1)
                atomicAdd(&shared.bins[digit], 1);
        }
    }
    __syncthreads();
    int lowest = BINS - (threadIdx.x + 1) * OWN_BINS, counts[OWN_BINS], own = 0, total;
#pragma unroll
    for (int i = 0; i < OWN_BINS; i++)
        own += counts[i] = shared.bins[lowest + i];
    int above = known.above + lt_block_sum_before(own, total);
#pragma unroll
    for (int i = OWN_BINS - 1; i >= 0; above += counts[i--])
        if (above < k && above + counts[i] >= k)
            shared.found = {known.rank | (uint32_t)(lowest + i) << shift, shift, above, counts[i]};
    __syncthreads();
    return shared.found;
}

/* Copies to `to` the candidates above `rank`, and the first `ties` of those at it. Its scores may be NULL. */
template <int RUN>
LT_DEVICE void keep(const candidates &list, uint32_t rank, int ties, const candidates &to) {
    int kept = to.first;
    for (int round = list.first & -RUN; round < list.end; round += THREADS * RUN) {
        int index = round + threadIdx.x * RUN, totals;
        uint32_t ranks[RUN] = {}, present = read_ranks(list, index, ranks), above = 0, level = 0;
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            above |= (uint32_t)(ranks[i] > rank) << i;
            level |= (uint32_t)(ranks[i] == rank) << i;
        }
        above &= present;
        level &= present;
        int before = lt_block_sum_before(__popc(level) << 16 | __popc(above), totals);
        int place = kept + (before & 0xffff) + min(before >> 16, ties), own_ties = ties - (before >> 16);
        for (uint32_t left = own_ties > 0 ? above | level : above; left; left &= left - 1) {
            int i = __ffs(left) - 1;
            if (level >> i & 1 && own_ties-- <= 0)
                continue;
            if (to.scores)
                to.scores[place] = list.scores[index + i];
            to.positions[place++] = list.positions ? list.positions[index + i] : index + i;
        }
        kept += (totals & 0xffff) + min(totals >> 16, ties);
        ties = max(ties - (totals >> 16), 0);
    }
}

/* The best k of at least k candidates. */
LT_DEVICE void choose(selection_memory &shared, candidates list, int k, candidates to) {
    cut known = {0, 32, 0, list.end - list.first};
    do
        known = refine<LONG_RUN>(shared, list, k, known);
    while (known.unknown_bits && known.above + known.level > SHORTLIST);
    if (!known.unknown_bits) {
        keep<LONG_RUN>(list, known.rank, k - known.above, to);
        return;
    }
    candidates shortlist = {shared.scores, shared.positions, 0, known.above + known.level};
    keep<LONG_RUN>(list, known.rank, known.level, shortlist);
    while (known.unknown_bits)
        known = refine<SHORT_RUN>(shared, shortlist, k, known);
    keep<SHORT_RUN>(shortlist, known.rank, k - known.above, to);
}

/* With p parts the two rounds read length / p and p * k candidates, which is least when they are equal. */
LT_INLINE int parts_for(int64_t length, int k, int most) {
    return length <= SPLIT_LENGTH ? 1 : LT_MAX(LT_MIN((int)sqrtf((float)(length / k)), most), 1);
}

/* x is the token and y the part. Each token has `finalists.end` entries there. */
static __global__ void __launch_bounds__(THREADS)
    top_k(lt_top_k_args args, candidates finalists, unsigned *counters) {
    extern __shared__ __align__(16) char memory[];
    lt_let_next_start();
    lt_wait_for_inputs();
    int64_t token = blockIdx.x, part = blockIdx.y;
    lt_visible visible = args.visible[token];
    int k = args.k, length = visible.end - visible.first, parts = parts_for(length, k, gridDim.y);
    candidates result = {NULL, args.positions + token * k};
    if (part >= parts)
        return;
    if (length <= k) {
        for (int i = threadIdx.x; i < k; i += THREADS)
            result.positions[i] = i < length ? visible.first + i : -1;
        return;
    }
    candidates list = {(float *)lt_row(args.scores, token), NULL,
                       visible.first + (int)(length * part / parts),
                       visible.first + (int)(length * (part + 1) / parts)};
    finalists = {finalists.scores + token * finalists.end, finalists.positions + token * finalists.end,
                 (int)part * k, parts * k};
    for (bool last_round = parts == 1;; last_round = true) {
        candidates to = finalists;
        if (last_round)
            to = result;
        choose(*(selection_memory *)memory, list, k, to);
        if (last_round || !lt_last_block_to_arrive(counters + token, parts))
            return;
        list = {finalists.scores, finalists.positions, 0, finalists.end};
    }
}

void lt_cuda_top_k(lt_exec exec, const lt_top_k_args *args) {
    if (!args->tokens || !args->k)
        return;
    size_t room = exec.scratch_bytes / 4 / sizeof(float) / args->tokens / args->k;
    int most = (int)LT_MIN((size_t)(2 * exec.device->processors / args->tokens), room);
    int parts = parts_for(args->scores.stride, args->k, most);
    candidates finalists = {};
    if (parts > 1) {
        finalists.end = (int)lt_round_up(parts * args->k, 16);
        size_t bytes = (size_t)args->tokens * finalists.end * sizeof(float);
        finalists.scores = (float *)lt_scratch_take(&exec, bytes);
        finalists.positions = (int32_t *)lt_scratch_take(&exec, bytes);
    }
    lt_launch(exec.device, top_k, {dim3(args->tokens, parts), THREADS, sizeof(selection_memory)}, *args,
              finalists, lt_cuda(exec.device)->counters);
}

enum { COMPACT_THREADS = 512, COMPACT_RUN = 4 };

/* A block for each token. */
static __global__ void __launch_bounds__(COMPACT_THREADS) compact(lt_compact_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    const int32_t *pages = lt_pages_of(args.batch, lt_sequence_of(args.batch, blockIdx.x));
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
