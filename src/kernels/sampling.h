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

/* `purpose` is 0 for the tokens of the reply. Drafting has others, so its noise is independent of theirs. */
LT_INLINE uint64_t lt_noise_stream(uint64_t seed, int32_t position, int32_t purpose) {
    return lt_mix64(lt_mix64(seed) + (uint64_t)position + ((uint64_t)purpose << 32));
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
    /* A run of `guesses` + 1 draws checks that many guesses (kernels/drafting.h), and leaves the seat alone.
     * This one comes after `guessed` of them, the last of which is `input`. */
    int32_t guesses, guessed, input;
    int32_t mask; /* which of the step's masks limits the choice, from 1; 0 for none */
} lt_draw;

LT_INLINE uint16_t lt_count_once_more(uint16_t count) {
    return (uint16_t)(count + ((count & LT_COUNT_MASK) < LT_COUNT_MASK));
}

/* A token's count as a draw sees it: with the guesses before it. `draw` points into its run. */
LT_INLINE uint16_t lt_count_at(const lt_draw *draw, const uint16_t *counts, int token) {
    uint16_t count = counts[token];
    for (int i = 0; i < draw->guessed; i++)
        count = draw[-i].input == token ? lt_count_once_more(count) : count;
    return count;
}

/* A row that holds NaN or +infinity, or only -infinity, gives the first of these, and its seat's latest token
 * becomes 0. Verification puts the second after a guess that has fallen. */
enum { LT_TOKEN_NOT_FINITE = -1, LT_TOKEN_REJECTED = -2 };

typedef struct lt_sample_args {
    int count, vocab;
    lt_rows logits; /* fp32 [count][vocab] */
    const lt_draw *draws;
    const lt_sampling *settings; /* [seats] */
    uint16_t *counts;            /* [seats][vocab] */
    int32_t *latest;             /* [seats] */
    latens_logprobs *results;    /* [count]; log-probabilities are of the logits as given */
    const uint32_t *masks;       /* [][lt_bit_words(vocab)]; a token whose bit is clear is barred */

    int draft;   /* 0, or which guess of a step a drafter draws, from 1. It leaves the seats alone. */
    bool greedy; /* whatever the temperatures */
    /* Optional, fp32 [vocab]. A row that is drawn at a temperature leaves its distribution here, not
     * normalised: the target in the row of the same number, and a drafter in its seat's. */
    lt_rows masses;
} lt_sample_args;

/* NULL if the draw has none. */
LT_INLINE const uint32_t *lt_mask_of(const lt_sample_args *args, const lt_draw *draw) {
    return draw->mask ? args->masks + (size_t)(draw->mask - 1) * lt_bit_words(args->vocab) : NULL;
}

LT_INLINE float lt_temperature(const lt_sample_args *args, const lt_draw *draw) {
    return args->greedy ? 0 : args->settings[draw->seat].temperature;
}

/* NULL if they are not wanted. */
LT_INLINE float *lt_masses_of(const lt_sample_args *args, int row) {
    const lt_draw *draw = &args->draws[row];
    bool wanted = args->masses.data && draw->given < 0 && lt_temperature(args, draw) > 0;
    return wanted ? (float *)lt_row(args->masses, args->draft ? draw->seat : row) : NULL;
}

/* Returns `token`, which gets all the mass. */
static inline int32_t lt_only_choice(int32_t token, float *masses, int vocab) {
    for (int i = 0; masses && i < vocab; i++)
        masses[i] = (float)(i == LT_MAX(token, 0));
    return token;
}

LT_INLINE bool lt_draw_is_final(const lt_sample_args *args, const lt_draw *draw) {
    return draw->given < 0 && !draw->guesses && !args->draft;
}

/* The token has become part of the seat's reply. */
LT_INLINE void lt_commit_token(const lt_sample_args *args, int seat, int32_t token) {
    args->latest[seat] = LT_MAX(token, 0);
    uint16_t *counts = args->counts + (int64_t)seat * args->vocab;
    if (token >= 0 && lt_has_penalties(&args->settings[seat]))
        counts[token] = lt_count_once_more(counts[token]);
}

#endif
