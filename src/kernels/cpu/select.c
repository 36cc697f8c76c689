#include "kernels/cpu/select.h"

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

static bool outranks(float a, float b) {
    return a > b || (isnan(b) && !isnan(a));
}

/* Passes over the vectors, from element i, that hold nothing above `bar`. */
static int skip_vectors(const float *x, int i, int count, float bar) {
    while (count - i > LANES && !vec_any(~(vec_load(x + i) <= vec_splat(bar))))
        i += LANES;
    return i;
}

/* An insertion sort that keeps only the front. */
int lt_find_largest(const float *x, int count, int wanted, int32_t *indices) {
    int found = 0;
    for (int i = 0; i < count && wanted > 0; i++) {
        if (found == wanted) {
            i = skip_vectors(x, i, count, x[indices[found - 1]]);
            if (!outranks(x[i], x[indices[found - 1]]))
                continue;
        }
        found += found < wanted;
        int place = found - 1;
        for (; place > 0 && outranks(x[i], x[indices[place - 1]]); place--)
            indices[place] = indices[place - 1];
        indices[place] = i;
    }
    return found;
}

/* The highest digit down to which the bins hold `*wanted`, which becomes what is wanted of that bin. If they
 * hold less, the lowest that holds any. */
static uint32_t find_digit(const double *bins, double *wanted) {
    int found = 0;
    double above = 0, sum = 0;
    for (int digit = DIGITS - 1; digit >= 0 && (sum == 0 || sum < *wanted); digit--)
        if (bins[digit] > 0) {
            found = digit;
            above = sum;
            sum += bins[digit];
        }
    *wanted -= above;
    return (uint32_t)found;
}

/* A radix selection: each pass sums the probabilities by the next digit of the ranks that match the cut so
 * far. */
uint32_t lt_find_cut(const float *x, const float *probs, int count, double *wanted) {
    uint64_t prefix = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double bins[DIGITS] = {0};
        for (int i = 0; i < count; i++) {
            uint64_t digits = lt_score_rank(x[i]) >> shift;
            if (digits >> DIGIT_BITS == prefix)
                bins[digits % DIGITS] += probs ? probs[i] : 1;
        }
        prefix = prefix << DIGIT_BITS | find_digit(bins, wanted);
    }
    return (uint32_t)prefix;
}
