/* Speculative decoding on the device. A step feeds the target a sequence's last token and the draft tokens
 * that follow it, and samples after each:
 *
 *     input     t    d0   d1   d2
 *     sample    d0   d1   x    y         each row on its own
 *     verify    d0   d1   x    rejected
 *
 * The drafter then goes on from x, in one pass or in one for each new draft token. */
#ifndef LT_KERNELS_DRAFTING_H
#define LT_KERNELS_DRAFTING_H

#include "kernels/sampling.h"
#include "kernels/sparse.h"

enum { LT_MAX_DRAFTS = 15 };

/* With p and q the target's and the drafter's distributions, draft token d is accepted with probability
 * min(1, p(d) / q(d)), and the first that is rejected is replaced by a sample from max(p - q, 0) (Leviathan
 * et al., 2023). Where d was not sampled at random, that is the same as accepting it if the target sampled it
 * too, and a seeded request then gets the very tokens that it would without drafting.
 *
 * Block verification (Sun et al., arXiv 2403.10444) judges prefixes instead. With w[0] = 1 and
 * w[i + 1] = min(1, w[i] p(d) / q(d)), and z the sum of max(w[i] p - q, 0) in row i, the first i draft tokens
 * pass with probability z / (z + 1 - w[i]), and all of them with w[count]. The longest prefix that passes is
 * accepted, and the next token comes from that remainder.
 *
 * `verify` rewrites the results of each run of draft tokens, and does to the batch slot what `sample` left
 * undone. */
typedef struct lt_verify_args {
    lt_sample_args sampled; /* of whole runs */
    /* The probabilities of draft token i of a batch slot are in row batch slot * drafts + i. Absent if draft
     * tokens are not sampled at random. */
    lt_rows draft_probs;
    int drafts;
    bool by_block;
    /* For benchmarks: once those before it are, draft token i is accepted with probability acceptance[i],
     * whatever the target sampled. Runs with masks are verified all the same. */
    bool synthetic;
    float acceptance[LT_MAX_DRAFTS];
} lt_verify_args;

/* A uniform number in [0, 1), for draft token `index` of the run whose first sample is `first`. */
LT_INLINE float lt_verdict_uniform(const lt_sampling *settings, const lt_sample_request *first, int index) {
    uint64_t stream = lt_noise_stream(settings->seed, first->position, -1 - index);
    return (float)(lt_mix64(stream) >> 40) * 0x1p-24f;
}

LT_INLINE bool lt_is_synthetic(const lt_verify_args *args, const lt_sample_request *sample) {
    return args->synthetic && !sample->mask;
}

LT_INLINE bool lt_draft_tokens_are_random(const lt_verify_args *args, const lt_sample_request *sample) {
    return args->draft_probs.data && !sample->looked_up && !lt_is_synthetic(args, sample) &&
           lt_temperature(&args->sampled, sample) > 0;
}

/* Of the run that starts at row `first`: the draft tokens before the first row that is not finite, or, unless
 * they are `random`, that sampled another token. */
LT_INLINE int lt_count_possible_draft_tokens(const lt_verify_args *args, int first, bool random) {
    const lt_sample_request *samples = args->sampled.samples + first;
    const latens_logprobs *results = args->sampled.results + first;
    const lt_sampling *settings = args->sampled.settings + samples->batch_slot;
    int count = 0;
    for (; count < samples->draft_tokens - samples->padding; count++) {
        bool passes = lt_is_synthetic(args, samples)
                          ? lt_verdict_uniform(settings, samples, count) < args->acceptance[count]
                          : random || results[count].token == samples[count + 1].input;
        if (!passes || results[count].token == LT_TOKEN_NOT_FINITE)
            break;
    }
    return count;
}

/* Makes `token` the result of a row. */
LT_INLINE void lt_replace_token(const lt_sample_args *args, int row, int32_t token) {
    const float *logits = (const float *)lt_row(args->logits, row);
    latens_logprobs *result = &args->results[row];
    if (args->samples[row].top_count >= 0)
        result->logprob += logits[token] - logits[result->token];
    result->token = token;
}

/* Accepts the first `accepted` draft tokens of the run that starts at row `first`. The next row has its
 * token. */
LT_INLINE void lt_settle_run(const lt_sample_args *args, int first, int accepted) {
    const lt_sample_request *samples = args->samples + first;
    for (int i = 0; i <= samples->draft_tokens; i++) {
        if (i < accepted)
            lt_replace_token(args, first + i, samples[i + 1].input);
        if (i <= accepted)
            lt_commit_token(args, samples->batch_slot, args->results[first + i].token);
        else
            args->results[first + i].token = LT_TOKEN_REJECTED;
    }
}

/* An MTP or EAGLE layer's input at a token is the hidden vector of the token before. Between steps that waits
 * in a state slot. All rows are fp32. */
enum { LT_NO_SLOT = -1, LT_FROM_PREVIOUS_TOKEN = -2 };

typedef struct lt_shift_hidden_args {
    int tokens, width;
    lt_rows hidden, shifted;
    const int32_t *from; /* [tokens]: a slot, LT_FROM_PREVIOUS_TOKEN, or LT_NO_SLOT for zeros */
    const int32_t *to;   /* [tokens]: the slot that keeps the token's vector, or LT_NO_SLOT; written last */
    lt_paged_states states;
} lt_shift_hidden_args;

LT_INLINE float lt_shifted_element(const lt_shift_hidden_args *args, int t, int i) {
    if (args->from[t] == LT_FROM_PREVIOUS_TOKEN)
        return ((const float *)lt_row(args->hidden, t - 1))[i];
    return args->from[t] == LT_NO_SLOT ? 0 : *lt_state_at(&args->states, args->from[t], i * sizeof(float));
}

/* A sequence for which the drafter is to propose tokens. */
typedef struct lt_draft_plan {
    int32_t last_sample; /* its last in the step */
    int32_t limit;       /* its pages end at this position; draft tokens made from there on are not used */
    int32_t scratch_slots[2]; /* for a drafter with states */
} lt_draft_plan;

/* output[t][v] = input[t][rows[v]], or -infinity where rows[v] is -1: the logits of a drafter whose head has
 * only some of the target's tokens. */
typedef struct lt_expand_logits_args {
    int tokens, vocab;
    lt_rows input, output; /* fp32 */
    const int32_t *rows;   /* [vocab] */
} lt_expand_logits_args;

LT_INLINE void lt_expand_logit(const lt_expand_logits_args *args, int t, int token) {
    int row = args->rows[token];
    ((float *)lt_row(args->output, t))[token] =
        row < 0 ? -INFINITY : ((const float *)lt_row(args->input, t))[row];
}

#endif
