/* Sampling in three launches, with no sort:
 *
 *     scan    a block for each chunk of a row: maxima, softmax sums, likeliest tokens, adjusted logits
 *     cut     a block for each row: merges the chunks, and finds the lowest logit that the cuts keep
 *     sample  a block for each chunk: the largest noisy logit
 *
 * Greedy rows are finished before the last. So are rows without cuts, whose noise the scan adds.
 *
 * Chunks have one size and probabilities are summed as integers, so a row's token does not depend on its
 * batch. */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/ranking.cuh"
#include "kernels/scratch.h"

enum { THREADS = 256, PER_THREAD = 8, CHUNK = THREADS * PER_THREAD, CUT_THREADS = 1024 };

struct chunk_summary {
    float largest, sum; /* of the logits as given, and of exp(logit - largest). NaN counts as +infinity. */
    lt_ranked best;     /* adjusted logit */
    lt_ranked noisy;    /* from noisiest_in_chunk: the scan's is relative to `best` */
    lt_ranked likeliest[LATENS_MAX_LOGPROBS];
};

struct row_summary {
    bool finished;
    float log_sum;    /* of the logits as given */
    float top, floor; /* the adjusted logits that may be sampled */
};

struct sampler {
    lt_sample_args args;
    int chunk_count;
    chunk_summary *chunks; /* [rows][chunk_count] */
    row_summary *rows;
    float *adjusted; /* [rows][vocab], written only for rows whose settings change a logit */
    unsigned *counters;
};

/* One row's view of the above. The row is blockIdx.y in every launch. */
struct sample_row {
    lt_sample_request sample;
    const lt_sampling *settings;
    const float *logits;
    float *adjusted; /* the logits themselves, unless `changed` */
    uint16_t *counts;
    chunk_summary *chunks;
    int vocab;
    bool changed;

    __device__ explicit sample_row(const sampler &all)
        : sample(all.args.samples[blockIdx.y]), settings(all.args.settings + sample.batch_slot),
          logits((const float *)lt_row(all.args.logits, blockIdx.y)),
          counts(all.args.counts + (int64_t)sample.batch_slot * all.args.vocab),
          chunks(all.chunks + blockIdx.y * all.chunk_count), vocab(all.args.vocab) {
        changed = sample.given < 0 &&
                  (sample.mask || settings->bias_count || barring() || lt_has_penalties(settings));
        adjusted = changed ? all.adjusted + (int64_t)blockIdx.y * vocab : (float *)logits;
    }

    __device__ bool barring() const {
        return settings->barred_count && sample.position < settings->barred_until;
    }

    /* Whether the row is sampled at a temperature, and that needs nothing but its logits. */
    __device__ bool is_uncut(const lt_sample_args &args) const {
        return sample.given < 0 && lt_temperature(&args, &sample) != 0 && !args.probs.data &&
               !(settings->min_p > 0 || settings->top_k > 0 || settings->top_p < 1);
    }

    __device__ int top_count() const {
        return min(sample.top_count, vocab);
    }
};

/* The token of this thread's element i of the block's chunk. */
LT_DEVICE int own_token(int i) {
    return blockIdx.x * CHUNK + i * THREADS + threadIdx.x;
}

LT_DEVICE void read_chunk(const float *logits, int vocab, float (&values)[PER_THREAD]) {
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        values[i] = own_token(i) < vocab ? logits[own_token(i)] : -INFINITY;
}

/* The chunk's best value that ranks below `bound`. Tokens past the vocabulary lose to all within it. */
LT_DEVICE lt_ranked best_in_chunk(const float (&values)[PER_THREAD], lt_ranked bound = ~0ull) {
    lt_ranked best = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
        lt_ranked ranked = lt_rank(lt_key_of(isnan(values[i]) ? INFINITY : values[i]), own_token(i));
        best = ranked < bound ? max(best, ranked) : best;
    }
    return lt_block_best(best);
}

/* The largest (value - top) / temperature + noise, or 0 if all values are -infinity. Few tokens can win, and
 * only those get the noise's two exact logarithms: with u its uniform, the noise is at most -log(u), and
 * within 0.33 of that if u < 1 / 2, or else within 3.6. */
LT_DEVICE lt_ranked noisiest_in_chunk(const sample_row &row, int draft, const float (&values)[PER_THREAD],
                                      float top) {
    uint64_t stream = lt_noise_stream(row.settings->seed, row.sample.position, draft);
    float temperature = row.settings->temperature, inverse = fminf(1 / temperature, 0x1p127f);
    float bounds[PER_THREAD], reached = -INFINITY;
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
        float log2_uniform = __log2f((float)(uint32_t)(lt_mix64(stream + own_token(i)) >> 32) + 0.5f) - 32;
        bounds[i] = (values[i] - top) * inverse - 0.6931472f * log2_uniform;
        reached = fmaxf(reached, bounds[i] - (log2_uniform < -1 ? 0.4f : 4));
    }
    reached = lt_value_of(__reduce_max_sync(LT_ALL_LANES, lt_key_of(reached)));
    unsigned candidates = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        candidates |= (bounds[i] > reached) << i;
    lt_ranked best = 0;
#pragma unroll 1
    for (; candidates; candidates &= candidates - 1) {
        int own = __ffs(candidates) - 1;
        float value = values[0];
#pragma unroll
        for (int i = 1; i < PER_THREAD; i++)
            value = i == own ? values[i] : value;
        value = (value - top) / temperature + lt_gumbel_noise(stream, own_token(own));
        best = max(best, lt_rank(lt_key_of(value), own_token(own)));
    }
    return lt_block_best(best);
}

LT_DEVICE void adjust(const sample_row &row, const lt_sample_request *sample, const uint32_t *mask,
                      float (&values)[PER_THREAD]) {
    __shared__ float chunk[CHUNK];
    const lt_sampling *settings = row.settings;
    unsigned first = blockIdx.x * CHUNK;
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        chunk[own_token(i) - first] =
            mask && own_token(i) < row.vocab && !lt_has_bit(mask, own_token(i)) ? -INFINITY : values[i];
    __syncthreads();
    for (int i = threadIdx.x; i < settings->bias_count; i += THREADS)
        if (settings->biases[i].token - first < CHUNK)
            chunk[settings->biases[i].token - first] += settings->biases[i].bias;
    __syncthreads();
    if (row.barring() && threadIdx.x < settings->barred_count &&
        settings->barred[threadIdx.x] - first < CHUNK)
        chunk[settings->barred[threadIdx.x] - first] = -INFINITY;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
        int token = own_token(i);
        if (token < row.vocab)
            row.adjusted[token] = values[i] =
                lt_penalize(settings, chunk[token - first],
                            lt_has_penalties(settings) ? lt_count_at(sample, row.counts, token) : 0);
    }
}

static __global__ void __launch_bounds__(THREADS) scan(sampler all) {
    lt_let_next_start();
    lt_wait_for_inputs();
    float values[PER_THREAD];
    read_chunk((const float *)lt_row(all.args.logits, blockIdx.y), all.args.vocab, values);
    sample_row row(all);
    chunk_summary &summary = row.chunks[blockIdx.x];
    lt_ranked best = best_in_chunk(values), next = best;
    float largest = lt_ranked_value(best), sum = 0;
    if (row.sample.top_count >= 0 && isfinite(largest)) {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            sum += expf(values[i] - largest);
        sum = lt_block_sum(sum);
    }
    for (int i = 0; i < row.top_count(); i++, next = best_in_chunk(values, next))
        if (threadIdx.x == 0)
            summary.likeliest[i] = next;
    if (row.changed) {
        adjust(row, all.args.samples + blockIdx.y, lt_mask_of(&all.args, &row.sample), values);
        best = best_in_chunk(values);
    }
    bool uncut = row.is_uncut(all.args) && isfinite(lt_ranked_value(best));
    lt_ranked noisy = uncut ? noisiest_in_chunk(row, all.args.draft, values, lt_ranked_value(best)) : 0;
    if (threadIdx.x == 0)
        summary.largest = largest, summary.sum = sum, summary.best = best, summary.noisy = noisy;
}

/* Run by one thread. */
LT_DEVICE void finish(const sampler &all, const sample_row &row, int token, float log_sum) {
    latens_logprobs &result = all.args.results[blockIdx.y];
    bool finite = token != LT_TOKEN_NOT_FINITE, reported = finite && row.sample.top_count >= 0;
    result.token = token;
    result.logprob = reported ? row.logits[token] - log_sum : 0;
    result.top_count = reported ? row.top_count() : 0;
    if (lt_sample_is_final(&all.args, &row.sample))
        lt_commit_token(&all.args, row.sample.batch_slot, token);
}

/* The best of rank(chunk) over a row's chunks. */
template <typename Rank> LT_DEVICE lt_ranked best_of_chunks(const sampler &all, Rank rank) {
    lt_ranked best = 0;
    for (int chunk = threadIdx.x; chunk < all.chunk_count; chunk += blockDim.x)
        best = max(best, rank(chunk));
    return lt_block_best(best);
}

/* Lists the likeliest tokens, and returns the log of the softmax's denominator. */
LT_DEVICE float report_likeliest(const sampler &all, const sample_row &row, float largest) {
    latens_logprobs &result = all.args.results[blockIdx.y];
    float sum = 0;
    for (int chunk = threadIdx.x; chunk < all.chunk_count; chunk += CUT_THREADS)
        sum += row.chunks[chunk].sum * expf(row.chunks[chunk].largest - largest);
    float log_sum = largest + logf(lt_block_sum(sum));
    lt_ranked bound = ~0ull;
    for (int i = 0; i < row.top_count(); i++) {
        bound = best_of_chunks(all, [&](int chunk) {
            const lt_ranked *next = row.chunks[chunk].likeliest;
            while (*next >= bound)
                next++;
            return *next;
        });
        if (threadIdx.x == 0) {
            result.top_tokens[i] = lt_ranked_index(bound);
            result.top_logprobs[i] = lt_ranked_value(bound) - log_sum;
        }
    }
    return log_sum;
}

/* Cuts, by radix selection on the logits' keys. Each pass makes a histogram of probability over the next bits
 * of the keys that agree with the floor's so far. A token's probability is 1, or its probability in fixed
 * point. */

enum { DIGIT_BITS = 10, BINS = 1 << DIGIT_BITS };
typedef unsigned long long prob;
constexpr float PROB_OF_TOP = 0x1p40f;

/* Shared memory has no 64-bit addition of its own. */
LT_DEVICE void add_prob(prob *bin, prob amount) {
    uint32_t low = (uint32_t)amount, before = atomicAdd((uint32_t *)bin, low);
    uint32_t high = (uint32_t)(amount >> 32) + (before + low < low);
    if (high)
        atomicAdd((uint32_t *)bin + 1, high);
}

/* The sum of `own` over this thread and those after it. */
LT_DEVICE prob sum_from(prob own, prob &total) {
    __shared__ prob warp_totals[CUT_THREADS / LT_WARP];
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    for (int distance = 1; distance < LT_WARP; distance *= 2) {
        prob later = __shfl_down_sync(LT_ALL_LANES, own, distance);
        own += lane + distance < LT_WARP ? later : 0;
    }
    if (lane == 0)
        warp_totals[warp] = own;
    __syncthreads();
    total = 0;
    for (int other = 0; other < CUT_THREADS / LT_WARP; other++) {
        total += warp_totals[other];
        own += other > warp ? warp_totals[other] : 0;
    }
    return own;
}

/* Also visits some NaN, whose key lies outside every range. Loads are issued in batches, since none can pass
 * the atomics of an earlier visit. */
template <typename Visit> LT_DEVICE void for_each_logit(const sample_row &row, Visit visit) {
    constexpr int IN_FLIGHT = 16;
    for (int first = threadIdx.x; first < row.vocab; first += IN_FLIGHT * CUT_THREADS) {
        float logits[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            logits[i] = first + i * CUT_THREADS < row.vocab ? row.adjusted[first + i * CUT_THREADS] : NAN;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            visit(logits[i]);
    }
}

/* The highest floor, no lower than the given one, that keeps top_k tokens, or top_p of the probability. */
LT_DEVICE float raise_floor(const sample_row &row, float top, float floor, bool weighted) {
    static_assert(BINS == CUT_THREADS, "a thread for each bin");
    __shared__ prob bins[BINS], above_chosen;
    /* Keys count from the floor's, which saves a pass when the range is narrow. */
    uint32_t low = lt_key_of(floor), span = lt_key_of(top) - low;
    float inverse_temperature = 1 / row.settings->temperature;
    prob wanted = 0;
    while (span) {
        int shift = max(32 - __clz(span) - DIGIT_BITS, 0);
        bins[threadIdx.x] = 0;
        __syncthreads();
        for_each_logit(row, [&](float logit) {
            uint32_t offset = lt_key_of(logit) - low;
            if (offset > span)
                return;
            float exponent = logit == top ? 0 : (logit - top) * inverse_temperature;
            if (prob amount = weighted ? (prob)(expf(exponent) * PROB_OF_TOP) : 1)
                add_prob(&bins[offset >> shift], amount);
        });
        __syncthreads();
        prob total, own = bins[threadIdx.x], kept = sum_from(own, total);
        if (!wanted)
            wanted =
                weighted ? max((prob)ceil((double)row.settings->top_p * total), 1ull) : row.settings->top_k;
        int chosen = __syncthreads_count(kept >= wanted) - 1;
        if (chosen < 0)
            return floor;
        if (threadIdx.x == chosen)
            above_chosen = kept - own;
        __syncthreads();
        wanted -= above_chosen;
        low += (uint32_t)chosen << shift;
        span = min(span - ((uint32_t)chosen << shift), (1u << shift) - 1);
    }
    return lt_value_of(low);
}

LT_DEVICE float find_floor(const sample_row &row, float top) {
    const lt_sampling *settings = row.settings;
    float floor = settings->min_p > 0 ? top + settings->temperature * logf(settings->min_p) : -INFINITY;
    if (settings->top_k > 0)
        floor = raise_floor(row, top, floor, false);
    return settings->top_p < 1 ? raise_floor(row, top, floor, true) : floor;
}

static __global__ void __launch_bounds__(CUT_THREADS, 1) cut(sampler all) {
    lt_let_next_start();
    lt_wait_for_inputs();
    sample_row row(all);
    float largest = lt_ranked_value(
        best_of_chunks(all, [&](int chunk) { return lt_rank(lt_key_of(row.chunks[chunk].largest), 0); }));
    lt_ranked best = best_of_chunks(all, [&](int chunk) { return row.chunks[chunk].best; });
    row_summary summary = {true, 0, lt_ranked_value(best)};
    int token = LT_TOKEN_NOT_FINITE;
    if (isfinite(largest)) {
        token = row.sample.given < 0 ? lt_ranked_index(best) : row.sample.given;
        summary.finished =
            row.sample.given >= 0 || lt_temperature(&all.args, &row.sample) == 0 || !isfinite(summary.top);
        if (row.sample.top_count >= 0)
            summary.log_sum = report_likeliest(all, row, largest);
    }
    if (!summary.finished && row.is_uncut(all.args)) {
        summary.finished = true;
        token = lt_ranked_index(best_of_chunks(all, [&](int index) {
            const chunk_summary &chunk = row.chunks[index];
            float below = (lt_ranked_value(chunk.best) - summary.top) / row.settings->temperature;
            uint32_t key = lt_key_of(lt_ranked_value(chunk.noisy) + below);
            return chunk.noisy ? lt_rank(key, lt_ranked_index(chunk.noisy)) : 0;
        }));
    }
    if (!summary.finished)
        summary.floor = find_floor(row, summary.top);
    if (threadIdx.x == 0) {
        all.rows[blockIdx.y] = summary;
        if (summary.finished)
            finish(all, row, token, summary.log_sum);
    }
}

static __global__ void __launch_bounds__(THREADS) sample(sampler all) {
    lt_wait_for_inputs();
    row_summary summary = all.rows[blockIdx.y];
    float *probs = lt_probs_of(&all.args, blockIdx.y);
    if (summary.finished) {
        for (int i = 0; probs && i < PER_THREAD && own_token(i) < all.args.vocab; i++)
            probs[own_token(i)] = own_token(i) == max(all.args.results[blockIdx.y].token, 0);
        return;
    }
    sample_row row(all);
    float values[PER_THREAD], temperature = row.settings->temperature;
    read_chunk(row.adjusted, row.vocab, values);
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        if (probs && own_token(i) < row.vocab)
            probs[own_token(i)] =
                values[i] >= summary.floor ? expf((values[i] - summary.top) / temperature) : 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        values[i] = values[i] >= summary.floor ? values[i] : -INFINITY;
    lt_ranked best = noisiest_in_chunk(row, all.args.draft, values, summary.top);
    if (threadIdx.x == 0)
        row.chunks[blockIdx.x].noisy = best;
    if (!lt_last_block_to_arrive(all.counters + blockIdx.y, gridDim.x))
        return;
    best = best_of_chunks(all, [&](int chunk) { return __ldcg(&row.chunks[chunk].noisy); });
    if (threadIdx.x == 0)
        finish(all, row, lt_ranked_index(best), summary.log_sum);
}

void lt_cuda_sample(lt_exec exec, const lt_sample_args *args) {
    size_t most = LT_MIN(args->count, LT_GPU_SAMPLE_ROWS);
    sampler all = {*args, (int)lt_ceil_div(args->vocab, CHUNK)};
    all.chunks = (chunk_summary *)lt_scratch_take(&exec, most * all.chunk_count * sizeof *all.chunks);
    all.rows = (row_summary *)lt_scratch_take(&exec, most * sizeof *all.rows);
    all.adjusted = (float *)lt_scratch_take(&exec, most * args->vocab * sizeof *all.adjusted);
    all.counters = lt_cuda(exec.device)->counters;
    for (int first = 0; first < args->count; first += LT_GPU_SAMPLE_ROWS) {
        unsigned rows = LT_MIN(args->count - first, LT_GPU_SAMPLE_ROWS);
        all.args.logits = lt_rows_at(args->logits, first, 0);
        all.args.samples = args->samples + first;
        all.args.results = args->results + first;
        if (args->probs.data && !args->draft)
            all.args.probs = lt_rows_at(args->probs, first, 0);
        lt_launch(exec.device, scan, {dim3(all.chunk_count, rows), THREADS}, all);
        lt_launch(exec.device, cut, {dim3(1, rows), CUT_THREADS}, all);
        lt_launch(exec.device, sample, {dim3(all.chunk_count, rows), THREADS}, all);
    }
}
