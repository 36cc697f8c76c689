/* The n-gram drafter: it guesses that a sequence goes on as it did where its last few tokens came before. */
#ifndef LT_ENGINE_LOOKUP_H
#define LT_ENGINE_LOOKUP_H

#include "base/containers.h"

/* An index of one growing sequence, so that a guess costs the same at any length. Ready when zeroed. */
typedef struct lt_lookup {
    LT_VEC(int32_t) earlier; /* by position: the last one before it whose n-gram has the same hash, or 0 */
    int32_t *latest;         /* by hash */
    size_t mask;
} lt_lookup;

/* Finds the longest of the last `shortest` to `longest` tokens that came before, and of equals the latest.
 * Fills all `wanted` guesses, or returns false: there is no match, or no memory. */
bool lt_lookup_guess(lt_lookup *lookup, const int32_t *tokens, int32_t count, int shortest, int longest,
                     int32_t *guesses, int wanted);
void lt_lookup_free(lt_lookup *lookup);

#endif
