/* Choosing tokens on the device. Each running request has a *seat*, under which the device keeps its
 * settings, its token counts and its latest token.
 *
 * The order is vLLM's: logit biases; the repetition, frequency and presence penalties; temperature; min-p;
 * top-k; top-p. Both cuts keep every token that ties with the last one kept. The draw is the largest
 * logit plus Gumbel noise that depends on (seed, position, token) alone, so a seeded request gives the same
 * answer in any batch and after preemption. Ties go to the lower token. */
#ifndef LT_KERNELS_SAMPLING_H
#define LT_KERNELS_SAMPLING_H

#include "kernels/tensor.h"
#include "latens/engine.h"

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
    latens_logit_bias biases[LATENS_MAX_LOGIT_BIASES]; /* for distinct tokens */
} lt_sampling;

/* Without the unused biases. */
static inline size_t lt_sampling_bytes(const lt_sampling *sampling) {
    return offsetof(lt_sampling, biases) + (size_t)sampling->bias_count * sizeof *sampling->biases;
}

/* A token count: how often the request has generated the token, saturating, and whether its prompt has it.
 * A seat's counts are read and kept up only if it has penalties. */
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

LT_INLINE uint64_t lt_noise_stream(uint64_t seed, int32_t position) {
    return lt_mix64(lt_mix64(seed) + (uint64_t)position);
}

/* The uniform is finest near 0, where the noise is large and decides the draw. */
LT_INLINE float lt_gumbel_noise(uint64_t stream, int32_t token) {
    float uniform = ((float)(uint32_t)(lt_mix64(stream + (uint64_t)token) >> 32) + 0.5f) * 0x1.fffffep-33f;
    return -logf(-log1pf(-uniform));
}

/* What to do with one row of logits. */
typedef struct lt_draw {
    int32_t seat;
    int32_t position;  /* of the token that the row predicts */
    int32_t given;     /* a prompt token that is only scored, leaving the seat alone; -1 to choose one */
    int32_t top_count; /* alternatives to report; with -1 only the result's `token` is meaningful */
} lt_draw;

/* A row that holds NaN or +infinity, or only -infinity, gives this token, and its seat's latest token
 * becomes 0. */
enum { LT_TOKEN_NOT_FINITE = -1 };

typedef struct lt_sample_args {
    int count, vocab;
    lt_rows logits; /* fp32 [count][vocab]; may be overwritten */
    const lt_draw *draws;
    const lt_sampling *settings; /* [seats] */
    uint16_t *counts;            /* [seats][vocab] */
    int32_t *latest;             /* [seats] */
    latens_logprobs *results;    /* [count]; log-probabilities are of the logits as given */
} lt_sample_args;

#endif
