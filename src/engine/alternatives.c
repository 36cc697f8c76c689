#include "engine/alternatives.h"

#include <math.h>
#include <stdlib.h>

static int by_likelihood(const void *left, const void *right) {
    const latens_alternative *a = left, *b = right;
    return a->logprob != b->logprob ? (a->logprob < b->logprob) - (a->logprob > b->logprob)
                                    : a->token - b->token;
}

/* The sampler's log-probability of its token gives the row's normaliser, unless that token is impossible. */
static double log_sum_of(const float *logits, int32_t vocab, const latens_logprobs *sampled, float largest) {
    if (isfinite(sampled->logprob))
        return (double)logits[sampled->token] - sampled->logprob;
    double sum = 0;
    for (int32_t token = 0; token < vocab; token++)
        sum += exp((double)logits[token] - largest);
    return largest + log(sum);
}

/* Candidates gather until there are twice `count`. The better half then stays, and sets the bar for the rest.
 */
bool lt_append_alternatives(lt_alternatives *list, const float *logits, int32_t vocab,
                            const latens_logprobs *sampled, int32_t count) {
    size_t wanted = (size_t)count, held = 0;
    if (!LT_VEC_RESERVE(list, list->count + 2 * wanted))
        return false;
    latens_alternative *best = list->items + list->count;
    float bar = NAN;
    for (int32_t token = 0; token < vocab; token++) {
        if (logits[token] <= bar)
            continue;
        best[held++] = (latens_alternative){.token = token, .logprob = logits[token]};
        if (held == 2 * wanted) {
            qsort(best, held, sizeof *best, by_likelihood);
            held = wanted;
            bar = best[held - 1].logprob;
        }
    }
    qsort(best, held, sizeof *best, by_likelihood);
    double log_sum = log_sum_of(logits, vocab, sampled, best->logprob);
    for (size_t i = 0; i < wanted; i++)
        best[i].logprob = (float)(best[i].logprob - log_sum);
    list->count += wanted;
    return true;
}
