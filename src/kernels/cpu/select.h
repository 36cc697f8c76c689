/* Finding the best elements of an array without sorting it, on the calling thread. */
#ifndef LT_KERNELS_CPU_SELECT_H
#define LT_KERNELS_CPU_SELECT_H

#include "kernels/cpu/vector.h"
#include "kernels/sparse.h"

/* For a few: the indices of the `wanted` largest elements, best first, with the lowest of equals before the
 * others and NaN last. Returns how many there are, which is fewer only if `count` is. */
int lt_find_largest(const float *x, int count, int wanted, int32_t *indices) PER_VARIANT(lt_find_largest);

/* For many: the highest lt_score_rank at and above which the elements have `*wanted` of probability, or the
 * lowest that has any. `*wanted` becomes what is needed of that rank's own elements. NULL `probs` are all 1.
 */
uint32_t lt_find_cut(const float *x, const float *probs, int count, double *wanted) PER_VARIANT(lt_find_cut);

/* The inverse of lt_score_rank. */
static inline float lt_rank_score(uint32_t rank) {
    return lt_float_from_bits(rank >> 31 ? rank & INT32_MAX : ~rank);
}

#endif
