/* Verification, and the bookkeeping between a drafter's passes. */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/ranking.cuh"

enum { THREADS = 256, JUDGES = 1024, SEQUENCE_THREADS = 512, MOVED_ELEMENTS = 2 };

/* The target's and the drafter's distributions at one draft token. Its functions are for a whole block. */
struct contest {
    const float *p, *q;
    float p_scale, q_scale;
    int vocab;

    template <typename Term> __device__ float sum(Term term) const {
        float total = 0;
#pragma unroll 8
        for (int token = threadIdx.x; token < vocab; token += JUDGES)
            total += term(token);
        return lt_block_sum(total);
    }

    __device__ contest(const lt_verify_args &args, int first, int index)
        : p((const float *)lt_row(args.sampled.probs, first + index)),
          q((const float *)lt_row(args.draft_probs,
                                  (int64_t)args.sampled.samples[first].batch_slot * args.drafts + index)),
          vocab(args.sampled.vocab) {
        p_scale = 1 / sum([&](int token) { return p[token]; });
        q_scale = 1 / sum([&](int token) { return q[token]; });
    }

    __device__ float excess(float weight, int token) const {
        return fmaxf(weight * p[token] * p_scale - q[token] * q_scale, 0);
    }

    __device__ float passing_chance(float weight) const {
        float prob = sum([&](int token) { return excess(weight, token); });
        return weight < 1 ? prob / (prob + (1 - weight)) : 1;
    }

    /* `otherwise` is for when rounding has left no excess. */
    __device__ int sample_from_excess(float weight, uint64_t stream, int otherwise) const {
        lt_ranked best = 0;
#pragma unroll 4
        for (int token = threadIdx.x; token < vocab; token += JUDGES)
            if (float prob = excess(weight, token))
                best = max(best, lt_rank(lt_key_of(logf(prob) + lt_gumbel_noise(stream, token)), token));
        best = lt_block_best(best);
        return best ? lt_ranked_index(best) : otherwise;
    }
};

/* Says how many of the first `count` draft tokens are accepted. If not all, it replaces the next token. */
LT_DEVICE int judge_random_draft_tokens(const lt_verify_args &args, int first, int count) {
    const lt_sample_request *samples = args.sampled.samples + first;
    const lt_sampling *settings = args.sampled.settings + samples->batch_slot;
    int accepted = 0;
    float weight = 1, weight_at_accepted = 1;
    for (int i = 0; i < count; i++) {
        contest c(args, first, i);
        if (args.by_block && i && lt_verdict_uniform(settings, samples, i - 1) < c.passing_chance(weight))
            accepted = i, weight_at_accepted = weight;
        int draft_token = samples[i + 1].input;
        float ratio = c.p[draft_token] * c.p_scale / (c.q[draft_token] * c.q_scale);
        weight = fminf(args.by_block ? weight * ratio : ratio, 1);
        if ((!args.by_block || i + 1 == count) && lt_verdict_uniform(settings, samples, i) < weight)
            accepted = i + 1;
        else if (!args.by_block)
            break;
    }
    if (accepted < count) {
        uint64_t stream = lt_noise_stream(settings->seed, samples[accepted].position, 0);
        int token =
            contest(args, first, accepted)
                .sample_from_excess(weight_at_accepted, stream, args.sampled.results[first + accepted].token);
        if (threadIdx.x == 0)
            lt_replace_token(&args.sampled, first + accepted, token);
    }
    return accepted;
}

/* A run is judged by the block of its first row. */
static __global__ void __launch_bounds__(JUDGES) verify(const lt_verify_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    const lt_sample_request *sample = args.sampled.samples + blockIdx.x;
    if (!sample->draft_tokens || sample->drafted)
        return;
    bool random = lt_draft_tokens_are_random(&args, sample);
    int accepted = lt_count_possible_draft_tokens(&args, blockIdx.x, random);
    if (random)
        accepted = judge_random_draft_tokens(args, blockIdx.x, accepted);
    __syncthreads();
    if (threadIdx.x == 0)
        lt_settle_run(&args.sampled, blockIdx.x, accepted);
}

void lt_cuda_verify(lt_exec exec, const lt_verify_args *args) {
    unsigned threads = args->draft_probs.data ? (unsigned)JUDGES : LT_WARP;
    lt_launch(exec.device, verify, {(unsigned)args->sampled.count, threads}, *args);
}

/* Calls write(i, read(i)) for the thread's elements of token blockIdx.x, with all reads in flight at once. */
template <typename Read, typename Write> LT_DEVICE void move_elements(int width, Read read, Write write) {
    int first = blockIdx.y * MOVED_ELEMENTS * THREADS + threadIdx.x;
    float values[MOVED_ELEMENTS];
#pragma unroll
    for (int i = 0; i < MOVED_ELEMENTS; i++)
        values[i] = read(min(first + i * THREADS, width - 1));
#pragma unroll
    for (int i = 0; i < MOVED_ELEMENTS; i++)
        if (first + i * THREADS < width)
            write(first + i * THREADS, values[i]);
}

static __global__ void __launch_bounds__(THREADS) shift_hidden(const lt_shift_hidden_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    move_elements(
        args.width, [&](int i) { return lt_shifted_element(&args, blockIdx.x, i); },
        [&](int i, float value) { lt_write(args.shifted, blockIdx.x, i, value); });
}

static __global__ void __launch_bounds__(THREADS) keep_hidden(const lt_shift_hidden_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int slot = args.to[blockIdx.x];
    if (slot >= 0)
        move_elements(
            args.width, [&](int i) { return lt_read(args.hidden, blockIdx.x, i); },
            [&](int i, float value) { *lt_state_at(&args.states, slot, i * sizeof(float)) = value; });
}

void lt_cuda_shift_hidden(lt_exec exec, const lt_shift_hidden_args *args) {
    dim3 blocks((unsigned)args->tokens, lt_blocks_for(args->width, MOVED_ELEMENTS * THREADS));
    lt_launch(exec.device, shift_hidden, {blocks, THREADS}, *args);
    lt_launch(exec.device, keep_hidden, {blocks, THREADS}, *args);
}

static __global__ void __launch_bounds__(THREADS) expand_logits(const lt_expand_logits_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int token = blockIdx.x * THREADS + threadIdx.x;
    if (token < args.vocab)
        lt_expand_logit(&args, blockIdx.y, token);
}

void lt_cuda_expand_logits(lt_exec exec, const lt_expand_logits_args *args) {
    dim3 blocks(lt_blocks_for(args->vocab, THREADS), (unsigned)args->tokens);
    lt_launch(exec.device, expand_logits, {blocks, THREADS}, *args);
}

/* x is the sequence, and y a group of rows or, last, all else. */
static __global__ void __launch_bounds__(SEQUENCE_THREADS) prepare_batch(const lt_prepare_batch_args args) {
    lt_wait_for_inputs();
    lt_step_sequence sequence = lt_resolve_sequence(&args, blockIdx.x);
    for (int i = threadIdx.x; i < sequence.count; i += blockDim.x)
        if (blockIdx.y < args.tables.group_count)
            lt_prepare_token_rows(&args, &sequence, blockIdx.x, i, blockIdx.y);
        else
            lt_prepare_token(&args, &sequence, blockIdx.x, i);
}

void lt_cuda_prepare_batch(lt_exec exec, const lt_prepare_batch_args *args) {
    unsigned threads = args->tokens > LT_WARP * args->sequences ? (unsigned)SEQUENCE_THREADS : LT_WARP;
    lt_launch_batch_writer(exec.device, prepare_batch,
                           {dim3(args->sequences, args->tables.group_count + 1), threads}, *args);
}

static __global__ void __launch_bounds__(LT_WARP) record_progress(const lt_step_arrays step) {
    lt_wait_for_inputs();
    int s = blockIdx.x * LT_WARP + threadIdx.x;
    if (s < step.sequence_count)
        lt_record_progress(&step, s);
}

void lt_cuda_record_progress(lt_exec exec, const lt_step_arrays *step) {
    lt_launch(exec.device, record_progress, {lt_blocks_for(step->sequence_count, LT_WARP), LT_WARP}, *step);
}
