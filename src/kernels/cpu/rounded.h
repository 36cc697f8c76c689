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
 * vec_load_nibbles, if that is how they are read. Narrow panels take that of vec_decode_nibble within a
 * *span*, a whole vector of nibbles, where lt_reads_spans. Runs follow the last whole span.
 *
 * LT_AS_INT8 halves the arithmetic of wide panels again. Each run of a token then has its own scale, and the
 * weights become unsigned by an offset. A run of a panel is these rows of PANEL_VECTORS:
 *
 *     [RUN / 4] bytes, four of a token to a lane; what cancels the offset in their sum; their scale */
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
    SPAN = 8 * LANES,
    BYTE_OFFSET = 128,
    BYTE_STEPS = RUN / 4,
    BYTE_RUN_FLOATS = (BYTE_STEPS + 2) * PANEL_LANES,
};

static inline bool lt_reads_spans(const lt_weight *weight) {
    return NARROW_PRODUCTS && weight->dtype != LT_INT8 && !lt_has_zero_points(*weight) &&
           (weight->columns % SPAN == 0 || !lt_is_nvfp4(*weight));
}

/* lt_round_input, to integers. */
void lt_round_panels(const lt_panels *panels, const lt_weight *weight) PER_VARIANT(lt_round_panels);

/* lt_multiply, for such panels. */
void lt_multiply_rounded(lt_weight_part weight, const lt_panels *input, const lt_panels *sums)
    PER_VARIANT(lt_multiply_rounded);

#endif
