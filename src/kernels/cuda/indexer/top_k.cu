/* Choosing each query's best positions, and turning them into slots.
 *
 * A block finds the k-th best rank digit by digit, from histograms, and then copies out what reaches it, in
 * order. That costs dozens of instructions a score, so a long row is first cut to a shortlist that holds its
 * best k, in a pass of a few instructions a score. When rows are few and very long, several blocks
 * each choose k from a split of one, and the last to finish chooses among those. */
#include "kernels/cuda/indexer/scores.cuh"
#include "kernels/cuda/operations.h"

enum {
    THREADS = 1024,
    RUN = 4, /* neighbouring scores in one load */
    DIGIT_BITS = 12,
    BINS = 1 << DIGIT_BITS,
    CLASSES = THREADS * RUN,
    SHORTLIST = 6144,
    LEAST_SAMPLE_K = 24,
    WORD_BITS = 32,
    NARROW_LENGTH = 8192, /* shorter rows are faster without a shortlist */
    SPLIT_LENGTH = 98304  /* shorter rows are faster in one round */
};

/* Entries `first` to `end` - 1, in rising order of position. `scores` is aligned to 16 bytes, and can be read
 * up to the next multiple of 16 entries. */
struct candidates {
    float *scores;
    int32_t *positions; /* or NULL, if they are the indices */
    int first, end;

    __device__ int position(int index) const {
        return positions ? positions[index] : index;
    }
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
    uint32_t marks[THREADS];
    cut found;
};

/* Which of the 32 entries from `index` on are in the list, one bit each. */
LT_DEVICE uint32_t present_from(const candidates &list, int index) {
    auto below = [&](int bound) { return __funnelshift_lc(~0u, 0, max(bound - index, 0)); };
    return below(list.end) & ~below(list.first);
}

/* A run that lies past the end reads as -inf. */
LT_DEVICE void read_run(const candidates &list, int index, float (&scores)[RUN]) {
    float4 run = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    if (index < list.end)
        run = *(const float4 *)(list.scores + index);
    memcpy(scores, &run, sizeof run);
}

/* Learns the next digit of the cut. */
LT_DEVICE cut refine(selection_memory &shared, const candidates &list, int k, cut known) {
    constexpr int OWN_BINS = BINS / THREADS;
    int shift = max(known.unknown_bits - DIGIT_BITS, 0);
    uint32_t digits = 1u << (known.unknown_bits - shift);
    for (int i = threadIdx.x; i < BINS; i += THREADS)
        shared.bins[i] = 0;
    __syncthreads();
    for (int index = (list.first & -RUN) + threadIdx.x * RUN; index < list.end; index += THREADS * RUN) {
        float scores[RUN];
        read_run(list, index, scores);
        uint32_t present = present_from(list, index);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            uint32_t digit = (lt_score_rank(scores[i]) ^ known.rank) >> shift;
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
    if (above < k && above + own >= k) {
#pragma unroll
        for (int i = OWN_BINS - 1; i >= 0; above += counts[i--])
            if (above < k)
                shared.found = {known.rank | (uint32_t)(lowest + i) << shift, shift, above, counts[i]};
    }
    __syncthreads();
    return shared.found;
}

/* Refines the cut until at most k + `slack` candidates reach it, or only ties are left. */
LT_DEVICE cut find_cut(selection_memory &shared, const candidates &list, int k, int slack) {
    cut known = {0, 32};
#pragma unroll 1
    do
        known = refine(shared, list, k, known);
    while (known.unknown_bits && known.above + known.level > k + slack);
    return known;
}

/* Copies to `to` the candidates above `rank`, and the first `ties` of those at it. Its scores may be NULL. */
LT_DEVICE void keep(const candidates &list, uint32_t rank, int ties, const candidates &to) {
    int kept = to.first;
    for (int round = list.first & -RUN; round < list.end; round += THREADS * RUN) {
        int index = round + threadIdx.x * RUN, totals;
        float scores[RUN];
        read_run(list, index, scores);
        uint32_t present = present_from(list, index), above = 0, level = 0;
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            above |= (uint32_t)(lt_score_rank(scores[i]) > rank) << i & present;
            level |= (uint32_t)(lt_score_rank(scores[i]) == rank) << i & present;
        }
        int before = lt_block_sum_before(__popc(level) << 16 | __popc(above), totals);
        int place = kept + (before & 0xffff) + min(before >> 16, ties), own_ties = ties - (before >> 16);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            if (!(above >> i & 1) && !(level >> i & 1 && own_ties-- > 0))
                continue;
            if (to.scores)
                to.scores[place] = scores[i];
            to.positions[place++] = list.position(index + i);
        }
        kept += (totals & 0xffff) + min(totals >> 16, ties);
        ties = max(ties - (totals >> 16), 0);
    }
}

/* A run of each thread makes a sample of the candidates, in sectors of two runs at even distances. */
LT_DEVICE float4 sample_run(const candidates &list) {
    constexpr int SECTOR = 2 * RUN;
    int first = (list.first + SECTOR - 1) & -SECTOR;
    int64_t sector = (int64_t)((list.end - first) / SECTOR) * (threadIdx.x / 2) / (THREADS / 2);
    return *(const float4 *)(list.scores + first + sector * SECTOR + threadIdx.x % 2 * RUN);
}

/* Candidates are dealt out to classes in turn, and each thread finds the maxima of a run of classes. At least
 * k candidates reach the k-th best maximum: for k = CLASSES / 2, about 1.5 k at any length. Reading backwards
 * leaves the start of the row in the L2 cache for the next pass. */
LT_DEVICE float4 class_maxima(const candidates &list) {
    constexpr int AT_ONCE = 8;
    float4 best = {NAN, NAN, NAN, NAN};
    for (int index = (list.end & -RUN) - RUN - threadIdx.x * RUN; index >= list.first;
         index -= AT_ONCE * CLASSES) {
        float4 runs[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            runs[i] = index - i * CLASSES >= list.first ? *(const float4 *)(list.scores + index - i * CLASSES)
                                                        : best;
#pragma unroll
        for (float4 run : runs)
            best = {fmaxf(best.x, run.x), fmaxf(best.y, run.y), fmaxf(best.z, run.z), fmaxf(best.w, run.w)};
    }
    return best;
}

/* A score that k of the threads' runs reach, and few more; or NaN. */
LT_DEVICE float bound_among(selection_memory &shared, float4 own, int k) {
    *(float4 *)(shared.scores + threadIdx.x * RUN) = own;
    uint32_t rank = find_cut(shared, {shared.scores, NULL, 0, CLASSES}, k, k / 8).rank;
    return __uint_as_float(rank >> 31 ? rank ^ 0x80000000u : ~rank); /* undoes lt_score_rank */
}

/* Marks the scores that reach `bound`, among the warp's 32 for each lane from `index` on. The warp
 * reads them in order, and a lane gets the marks of 32 neighbours. */
LT_DEVICE uint32_t mark(selection_memory &shared, const candidates &list, int index, float bound) {
    constexpr int BYTES = WORD_BITS / 8, BYTE_RUNS = 8 / RUN;
    int lane = threadIdx.x % LT_WARP;
    float scores[BYTES][BYTE_RUNS][RUN];
#pragma unroll
    for (int byte = 0; byte < BYTES; byte++)
#pragma unroll
        for (int run = 0; run < BYTE_RUNS; run++)
            read_run(list, index + (byte * LT_WARP + lane) * 8 + run * RUN, scores[byte][run]);
    uint8_t *bytes = (uint8_t *)&shared.marks[threadIdx.x - lane];
#pragma unroll
    for (int byte = 0; byte < BYTES; byte++) {
        uint32_t marks = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (scores[byte][i / RUN][i % RUN] >= bound)
                marks |= 1 << i;
        bytes[byte * LT_WARP + lane] = (uint8_t)marks;
    }
    __syncwarp();
    return shared.marks[threadIdx.x];
}

LT_DEVICE void copy_word_async(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(lt_shared_address(to)), "l"(from)
                 : "memory");
}

/* Asks for the thread's part of a round of list_reaching. */
LT_DEVICE void prefetch_round(const candidates &list, int round) {
    if (int index = round + threadIdx.x * WORD_BITS; index < list.end)
        lt_prefetch_to_l2(list.scores + index);
}

/* Puts the candidates that reach `bound` in shared memory, with their indices as positions. Returns their
 * count, or stops at a count above SHORTLIST. */
LT_DEVICE int list_reaching(selection_memory &shared, const candidates &list, float bound) {
    int count = 0;
    for (int round = list.first & -RUN; round < list.end; round += THREADS * WORD_BITS) {
        int index = round + threadIdx.x * WORD_BITS, total;
        prefetch_round(list, round + THREADS * WORD_BITS);
        uint32_t marks =
            mark(shared, list, index - threadIdx.x % LT_WARP * WORD_BITS, bound) & present_from(list, index);
        int place = count + lt_block_sum_before(__popc(marks), total);
        count += total;
        if (count > SHORTLIST)
            break;
        for (; marks; marks &= marks - 1, place++) {
            shared.positions[place] = index + __ffs(marks) - 1;
            copy_word_async(&shared.scores[place], &list.scores[index + __ffs(marks) - 1]);
        }
    }
    lt_commit_copies();
    lt_wait_for_copies<0>();
    __syncthreads();
    return count;
}

/* The candidates that may be among the best k, in shared memory, or `list` itself if they do not fit. The
 * bound is first estimated from a sample, with equal room to err either way. If that fails, or too little of
 * the sample would reach it, the bound comes from a pass over the whole row. */
LT_DEVICE candidates narrow(selection_memory &shared, const candidates &list, int k) {
    int sample_k = (int)(sqrtf((float)k * SHORTLIST) * CLASSES / (float)(list.end - list.first)), count;
#pragma unroll 1
    for (bool sampled = sample_k >= LEAST_SAMPLE_K;; sampled = false) {
        float4 own = sampled ? sample_run(list) : class_maxima(list);
        prefetch_round(list, list.first & -RUN);
        count = list_reaching(shared, list, bound_among(shared, own, sampled ? sample_k : k));
        if (count >= k && count <= SHORTLIST)
            break;
        if (!sampled)
            return list;
    }
    for (int i = threadIdx.x; i < count && list.positions; i += THREADS)
        shared.positions[i] = list.positions[shared.positions[i]];
    return {shared.scores, shared.positions, 0, count};
}

/* The best k of at least k candidates. */
LT_DEVICE void choose(selection_memory &shared, candidates list, int k, candidates to) {
    if (list.end - list.first > NARROW_LENGTH && k < CLASSES)
        list = narrow(shared, list, k);
    cut known = find_cut(shared, list, k, 0);
    keep(list, known.rank, k - known.above, to);
}

/* With p splits the two rounds read length / p and p * k candidates, which is least when they are equal. */
LT_INLINE int splits_for(int64_t length, int k, int most) {
    return length <= SPLIT_LENGTH ? 1 : LT_MAX(LT_MIN((int)sqrtf((float)(length / k)), most), 1);
}

/* x is the token and y the split. Each token has `finalists.end` entries there. */
static __global__ void __launch_bounds__(THREADS)
    top_k(lt_top_k_args args, candidates finalists, unsigned *counters) {
    extern __shared__ __align__(16) char memory[];
    lt_let_next_start();
    lt_wait_for_inputs();
    int64_t token = blockIdx.x, split = blockIdx.y;
    lt_visible visible = args.visible[token];
    int k = args.k, length = visible.end - visible.first, splits = splits_for(length, k, gridDim.y);
    candidates result = {NULL, args.positions + token * k};
    if (split >= splits)
        return;
    if (length <= k) {
        for (int i = threadIdx.x; i < k; i += THREADS)
            result.positions[i] = i < length ? visible.first + i : -1;
        return;
    }
    candidates list = {(float *)lt_row(args.scores, token), NULL,
                       visible.first + (int)(length * split / splits),
                       visible.first + (int)(length * (split + 1) / splits)};
    finalists = {finalists.scores + token * finalists.end, finalists.positions + token * finalists.end,
                 (int)split * k, splits * k};
    for (bool last_round = splits == 1;; last_round = true) {
        candidates to = finalists;
        if (last_round)
            to = result;
        choose(*(selection_memory *)memory, list, k, to);
        if (last_round || !lt_last_block_to_arrive(counters + token, splits))
            return;
        list = {finalists.scores, finalists.positions, 0, finalists.end};
    }
}

void lt_cuda_top_k(lt_exec exec, const lt_top_k_args *args) {
    if (!args->tokens || !args->k)
        return;
    size_t room = exec.scratch_bytes / 4 / sizeof(float) / args->tokens / args->k;
    int most = (int)LT_MIN((size_t)(exec.device->processors / args->tokens), room);
    int splits = splits_for(args->scores.stride, args->k, most);
    candidates finalists = {};
    if (splits > 1) {
        finalists.end = (int)lt_round_up(splits * args->k, 16);
        size_t bytes = (size_t)args->tokens * finalists.end * sizeof(float);
        finalists.scores = (float *)lt_scratch_take(&exec, bytes);
        finalists.positions = (int32_t *)lt_scratch_take(&exec, bytes);
    }
    lt_launch(exec.device, top_k, {dim3(args->tokens, splits), THREADS, sizeof(selection_memory)}, *args,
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
