/* The sampler's plain data, which engine.h's requests and outputs carry and the kernels read and write. */
#ifndef LATENS_SAMPLING_H
#define LATENS_SAMPLING_H

#include <stdint.h>

enum { LATENS_MAX_LOGPROBS = 20, LATENS_MAX_LOGIT_BIASES = 1024 };

typedef struct latens_logit_bias {
    int32_t token;
    float bias;
} latens_logit_bias;

typedef struct latens_alternative {
    int32_t token;
    float logprob;
} latens_alternative;

/* The model's own log-probabilities at one position, before temperature, penalties and biases. */
typedef struct latens_logprobs {
    int32_t token;
    float logprob;
    int32_t top_count;
    int32_t top_tokens[LATENS_MAX_LOGPROBS]; /* likeliest first, or the request's `logprob_token_ids` */
    float top_logprobs[LATENS_MAX_LOGPROBS];
    int32_t rank; /* of a prompt's token among all, from 1; 0 for a generated one */
} latens_logprobs;

#endif
