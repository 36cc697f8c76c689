/* Products in bf16, which are summed in fp32. Two neighbours along the sum make a *pair*, which takes the
 * place of one float. So a matrix of bf16 is an lt_operand of half the depth, and panels keep their layout,
 * in their front half. That is also the layout that AMX reads. The functions here exist only with
 * NARROW_PRODUCTS. */
#ifndef LT_KERNELS_CPU_PAIRS_H
#define LT_KERNELS_CPU_PAIRS_H

#include "kernels/cpu/weights.h"

enum {
    PAIR_GRAIN = 32, /* every count of bf16 here is a multiple of this: a vector, or a row of an AMX tile */
    AMX_ROWS = 16,
};

/* How a device multiplies wide panels in bf16, if it does. Pairs would tie a sum to its neighbours' places in
 * the batch. */
static inline lt_rounding lt_bf16_rounding(const lt_device *device) {
    if (!NARROW_PRODUCTS || device->bf16_unit == LT_NO_BF16_UNIT || device->batch_invariant)
        return LT_AS_FP32;
    return device->bf16_unit == LT_BF16_TILES ? LT_AS_TILES : LT_AS_PAIRS;
}

static inline bool lt_has_pairs(lt_rounding rounding) {
    return rounding == LT_AS_PAIRS || rounding == LT_AS_TILES;
}

SPECIALIZED vec lt_add_product(vec sum, vec a, vec b, bool pairs) {
    return NARROW_PRODUCTS && pairs ? vec_dot_pairs(sum, a, b) : vec_pin(vec_fma(a, b, sum));
}

/* `to` may be `from`. */
void lt_round_to_bf16(void *to, const float *from, int count) PER_VARIANT(lt_round_to_bf16);

void lt_pair_panels(const lt_panels *panels, int columns) PER_VARIANT(lt_pair_panels);

/* lt_dequantize_weight, to bf16. */
void lt_weight_as_bf16(void *to, const lt_weight *weight, int row, int column, int count)
    PER_VARIANT(lt_weight_as_bf16);

/* The transpose of `count` rows of bf16 that lie `pitch` floats apart, paired along the rows, in the layout
 * that suits the rounding. `room` is count / 2 narrow panels of `columns`. */
lt_operand lt_pair_rows(float *room, const float *rows, int64_t pitch, int count, int columns,
                        lt_rounding rounding) PER_VARIANT(lt_pair_rows);

/* lt_multiply_panel with LT_AS_TILES, where the matrix is not transposed and a tile has AMX_ROWS. A thread
 * calls it only between lt_amx_begin and lt_amx_end. */
void lt_amx_multiply(const lt_operand *matrix, const float *panel, int tokens, float *sums, bool accumulate,
                     lt_prefetch_queue *queue) PER_VARIANT(lt_amx_multiply);
void lt_amx_begin(void) PER_VARIANT(lt_amx_begin);
void lt_amx_end(void) PER_VARIANT(lt_amx_end);

#endif
