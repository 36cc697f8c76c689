/* The n-gram drafter proposes that a sequence goes on as it did where its last few tokens came before. It
 * runs on the host. */
#ifndef LT_SPECULATIVE_NGRAM_H
#define LT_SPECULATIVE_NGRAM_H

#include "base/containers.h"

/* An index of one growing sequence, so that a draft token costs the same at any length. Ready when zeroed. */
typedef struct lt_ngram {
    LT_VEC(int32_t) earlier; /* by position: the last one before it whose n-gram has the same hash, or 0 */
    int32_t *latest;         /* by hash */
    size_t mask;
} lt_ngram;

/* Finds the longest of the last `shortest` to `longest` tokens that came before, and of equals the latest.
 * Fills all `wanted` draft tokens, or returns false: there is no match, or no memory. */
bool lt_ngram_propose(lt_ngram *lookup, const int32_t *tokens, int32_t count, int shortest, int longest,
                      int32_t *draft_tokens, int wanted);
void lt_ngram_free(lt_ngram *lookup);

#endif
