/* Choosing tokens on the device. Each running request has a *batch slot*, under which the device keeps its
 * settings, its token counts and its latest token.
 *
 * The order is vLLM's: logit biases; the repetition, frequency and presence penalties; temperature; min-p;
 * top-k; top-p. Both cuts keep every token that ties with the last one kept. The sample is the largest
 * logit plus Gumbel noise that depends on (seed, position, token) alone, so a seeded request gives the same
 * answer in any batch and after preemption. Ties go to the lower token. */
#ifndef LT_KERNELS_SAMPLING_H
#define LT_KERNELS_SAMPLING_H

#include "kernels/tensor.h"
#include "latens/sampling.h"

#include <math.h>

enum { LT_MAX_BARRED_TOKENS = 64 };

typedef struct lt_sampling {
    float temperature; /* 0 takes the largest logit */
    float top_p, min_p;
    int32_t top_k; /* 0 keeps all */
    float presence_penalty, frequency_penalty, repetition_penalty;
    int32_t bias_count, barred_count;
    int32_t barred_until; /* tokens at earlier positions are never one of `barred` */
    uint64_t seed;
    int32_t barred[LT_MAX_BARRED_TOKENS];
    int32_t reported_count; /* unless 0, a generated token's alternatives are `reported` */
    int32_t reported[LATENS_MAX_LOGPROBS];
    latens_logit_bias biases[LATENS_MAX_LOGIT_BIASES]; /* for distinct tokens */
} lt_sampling;

/* The bytes of the settings, without the unused biases. */
static inline size_t lt_sampling_bytes(const lt_sampling *sampling) {
    return offsetof(lt_sampling, biases) + (size_t)sampling->bias_count * sizeof *sampling->biases;
}

/* A token count: how often the request has generated the token, saturating, and whether its prompt has it.
 * A batch slot's counts are read and kept up only if it has penalties. */
enum { LT_COUNT_IN_PROMPT = 0x8000, LT_COUNT_MASK = 0x7fff };

LT_INLINE bool lt_has_penalties(const lt_sampling *sampling) {
    return sampling->presence_penalty != 0 || sampling->frequency_penalty != 0 ||
           sampling->repetition_penalty != 1;
}

LT_INLINE float lt_penalize(const lt_sampling *sampling, float logit, uint16_t count) {
    if (!count)
        return logit;
    int generated = count & LT_COUNT_MASK;
    logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    return logit - sampling->frequency_penalty * (float)generated -
           (generated ? sampling->presence_penalty : 0);
}

/* `purpose` is 0 for the tokens of the reply. Drafting has others, so its noise is independent of theirs. */
LT_INLINE uint64_t lt_noise_stream(uint64_t seed, int32_t position, int32_t purpose) {
    return lt_mix64(lt_mix64(seed) + (uint64_t)position + ((uint64_t)purpose << 32));
}

/* The uniform is finest near 0, where the noise is large and decides the sample. */
LT_INLINE float lt_gumbel_noise(uint64_t stream, int32_t token) {
    float uniform = ((float)(uint32_t)(lt_mix64(stream + (uint64_t)token) >> 32) + 0.5f) * 0x1.fffffep-33f;
    return -logf(-log1pf(-uniform));
}

/* What to do with one row of logits. */
typedef struct lt_sample_request {
    int32_t batch_slot;
    int32_t position; /* of the token that the row predicts */
    int32_t given;    /* a prompt token that is only scored, leaving the batch slot alone; -1 to choose one */
    int32_t top_count; /* alternatives to report; with -1 only the result's `token` is meaningful */
    /* A run of `draft_tokens` + 1 samples checks that many draft tokens (kernels/drafting.h), and leaves the
     * batch slot alone. This one comes after `drafted` of them, the last of which is `input`. */
    int32_t draft_tokens, drafted, input;
    int32_t mask;      /* which of the step's masks limits the choice, from 1; 0 for none */
    int16_t padding;   /* this many of the run's draft tokens, the last, only fill it and are rejected */
    int16_t looked_up; /* the run's draft tokens are from an n-gram match, so they have no probabilities */
} lt_sample_request;

LT_INLINE uint16_t lt_count_once_more(uint16_t count) {
    return (uint16_t)(count + ((count & LT_COUNT_MASK) < LT_COUNT_MASK));
}

/* A token's count as a sample sees it: with the draft tokens before it. `sample` points into its run. */
LT_INLINE uint16_t lt_count_at(const lt_sample_request *sample, const uint16_t *counts, int token) {
    uint16_t count = counts[token];
    for (int i = 0; i < sample->drafted; i++)
        count = sample[-i].input == token ? lt_count_once_more(count) : count;
    return count;
}

/* A row that holds NaN or +infinity, or only -infinity, gives the first of these, and its batch slot's latest
 * token becomes 0. Verification puts the second after a draft token that it rejects. */
enum { LT_TOKEN_NOT_FINITE = -1, LT_TOKEN_REJECTED = -2 };

typedef struct lt_sample_args {
    int count, vocab;
    lt_rows logits; /* fp32 [count][vocab] */
    const lt_sample_request *samples;
    const lt_sampling *settings; /* [batch slots] */
    uint16_t *counts;            /* [batch slots][vocab] */
    int32_t *latest;             /* [batch slots] */
    latens_logprobs *results;    /* [count]; log-probabilities are of the logits as given */
    const uint32_t *masks;       /* [][lt_bit_words(vocab)]; a token whose bit is clear is barred */

    int draft;   /* 0, or which draft token of a step a drafter samples, from 1. It leaves the batch slots
                    alone. */
    bool greedy; /* whatever the temperatures */
    /* Optional, fp32 [vocab]. A row that is sampled at a temperature leaves its distribution here, not
     * normalised: the target in the row of the same number, and a drafter in its batch slot's. */
    lt_rows probs;
} lt_sample_args;

/* The sample's mask of allowed tokens, or NULL. */
LT_INLINE const uint32_t *lt_mask_of(const lt_sample_args *args, const lt_sample_request *sample) {
    return sample->mask ? args->masks + (size_t)(sample->mask - 1) * lt_bit_words(args->vocab) : NULL;
}

LT_INLINE float lt_temperature(const lt_sample_args *args, const lt_sample_request *sample) {
    return args->greedy ? 0 : args->settings[sample->batch_slot].temperature;
}

/* Where a row's probabilities go, or NULL if they are not wanted. */
LT_INLINE float *lt_probs_of(const lt_sample_args *args, int row) {
    const lt_sample_request *sample = &args->samples[row];
    bool wanted = args->probs.data && sample->given < 0 && lt_temperature(args, sample) > 0;
    return wanted ? (float *)lt_row(args->probs, args->draft ? sample->batch_slot : row) : NULL;
}

/* Returns `token`, which gets all the probability. */
static inline int32_t lt_only_choice(int32_t token, float *probs, int vocab) {
    for (int i = 0; probs && i < vocab; i++)
        probs[i] = (float)(i == LT_MAX(token, 0));
    return token;
}

/* Whether `other` comes before `token` among the likeliest. */
LT_INLINE bool lt_outranks(const float *logits, int other, int token) {
    return logits[other] > logits[token] || (logits[other] == logits[token] && other < token);
}

/* Replaces the alternatives of a row's result, if its request has chosen its own. */
LT_INLINE void lt_report_chosen(const lt_sample_args *args, int row, float log_sum) {
    const lt_sample_request *sample = &args->samples[row];
    const lt_sampling *settings = &args->settings[sample->batch_slot];
    if (sample->given >= 0 || !settings->reported_count)
        return;
    latens_logprobs *result = &args->results[row];
    result->top_count = settings->reported_count;
    for (int i = 0; i < settings->reported_count; i++) {
        result->top_tokens[i] = settings->reported[i];
        result->top_logprobs[i] = ((const float *)lt_row(args->logits, row))[settings->reported[i]] - log_sum;
    }
}

LT_INLINE bool lt_sample_is_final(const lt_sample_args *args, const lt_sample_request *sample) {
    return sample->given < 0 && !sample->draft_tokens && !args->draft;
}

/* The token has become part of the batch slot's reply. */
LT_INLINE void lt_commit_token(const lt_sample_args *args, int batch_slot, int32_t token) {
    args->latest[batch_slot] = LT_MAX(token, 0);
    uint16_t *counts = args->counts + (int64_t)batch_slot * args->vocab;
    if (token >= 0 && lt_has_penalties(&args->settings[batch_slot]))
        counts[token] = lt_count_once_more(counts[token]);
}

#endif
