/* Products of weights, read where they lie, with packed activations. Each runs on the calling thread, and
 * reads every weight once. `input` and `sums` have the same tokens and layout. */
#ifndef LT_KERNELS_CPU_MULTIPLY_H
#define LT_KERNELS_CPU_MULTIPLY_H

#include "kernels/cpu/rounded.h"

/* Tasks take a multiple of ROW_GRAIN rows of a weight, which is whole tiles and whole vectors. */
enum { ROW_GRAIN = LANES > 8 ? 48 : 24, ROW_BLOCK = 192 };

/* The rows for each task of a job that has `rows` in all. */
static inline int lt_rows_per_task(const lt_device *device, int64_t rows) {
    int64_t even = lt_round_up(lt_ceil_div(rows, (int64_t)device->processors * TASKS_PER_THREAD), ROW_GRAIN);
    return (int)LT_MAX(ROW_GRAIN, LT_MIN(even, ROW_BLOCK));
}

/* Room for the input of a product with this weight, in the faster layout. Grouped weights meet fp32 only in
 * wide panels: that is for exactness, and speed comes second. */
static inline lt_panels lt_take_input(lt_exec *exec, int tokens, const lt_weight *weight, bool may_round) {
    bool grouped = lt_dtype_is_grouped(weight->dtype);
    int lanes = !grouped                                       ? lt_lanes_for(tokens)
                : may_round && tokens <= ROUNDED_NARROW_TOKENS ? 1
                                                               : PANEL_LANES;
    lt_panels input = lt_take_panels(exec, tokens, lanes, weight->columns);
    input.rounded = grouped && may_round;
    return input;
}

/* sums[t][row] = the sum of weight[row][column] * input[t][column]. A narrow `input` needs no padding. One
 * that is marked as rounded has been through lt_round_panels. */
void lt_multiply(lt_weight_part weight, const lt_panels *input, const lt_panels *sums)
    PER_VARIANT(lt_multiply);

/* sums[t][i] = the sum of weight[row][first_column + i] * input[t][row], for i below `columns`, which is at
 * most TRANSPOSED_BLOCK. */
enum { TRANSPOSED_BLOCK = 512 };
void lt_multiply_transposed(lt_weight_part weight, int first_column, int columns, const lt_panels *input,
                            const lt_panels *sums, lt_exec workspace) PER_VARIANT(lt_multiply_transposed);

#endif
