/* Products of grouped weights with activations that are rounded to 16-bit integers, under one scale for each
 * token. Within a group the sum is exact, in 32 bits; the groups are scaled and added in fp32.
 *
 * Panels are rounded in place. Their front half then holds vectors for vec_dot_codes, and the column after
 * the last holds the tokens' scales:
 *
 *     wide     [columns / CODES_PER_LANE][PANEL_VECTORS][DIGITS]   a lane has codes of one token
 *     narrow   [columns / CODES_PER_LANE / LANES][DIGITS]          the lanes go on along the token
 *
 * Where a code has only eight bits, an activation is two signed *digits*, of which the second counts 256
 * times. Within a *run* of columns, the activations take the order in which the weights come out of
 * vec_load_nibbles, if that is how they are read. */
#ifndef LT_KERNELS_CPU_ROUNDED_H
#define LT_KERNELS_CPU_ROUNDED_H

#include "kernels/cpu/weights.h"

enum {
    CODE_BITS = 8 * sizeof(code_int),
    CODES_PER_LANE = 32 / CODE_BITS,
    DIGITS = 16 / CODE_BITS,
    RUN = LT_MIN_GROUP,
    RUN_VECTORS = RUN / CODES_PER_LANE / LANES,
    ROUNDED_NARROW_TOKENS = LANES > 8 ? 12 : LANES, /* the most in narrow panels */
};

/* Rounds packed panels for products with weights of this width and type. A token with a NaN or an infinity
 * gives no finite sum. */
void lt_round_panels(const lt_panels *panels, const lt_weight *weight) PER_VARIANT(lt_round_panels);

/* lt_multiply, for such panels. */
void lt_multiply_rounded(lt_weight_part weight, const lt_panels *input, const lt_panels *sums)
    PER_VARIANT(lt_multiply_rounded);

#endif
