/* The likeliest tokens of a position, for requests that want more of them than the sampler reports. */
#ifndef LT_ENGINE_ALTERNATIVES_H
#define LT_ENGINE_ALTERNATIVES_H

#include "base/containers.h"
#include "latens/sampling.h"

typedef LT_VEC(latens_alternative) lt_alternatives;

/* Appends the `count` likeliest of the row's `vocab` tokens, likeliest first, and of equals the lower first.
 * `sampled` is the sampler's result for these logits. False when memory runs out. */
bool lt_append_alternatives(lt_alternatives *list, const float *logits, int32_t vocab,
                            const latens_logprobs *sampled, int32_t count);

#endif
