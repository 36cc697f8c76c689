/* Products of weights, read where they lie, with packed activations. Each runs on the calling thread, and
 * reads every weight once. `input` and `sums` have the same tokens and layout. */
#ifndef LT_KERNELS_CPU_MULTIPLY_H
#define LT_KERNELS_CPU_MULTIPLY_H

#include "kernels/cpu/panels.h"

/* Tasks take a multiple of ROW_GRAIN rows of a weight, which is whole tiles and whole vectors. */
enum { ROW_GRAIN = 24, ROW_BLOCK = 8 * ROW_GRAIN };

/* The rows for each task of a job that has `rows` in all. */
static inline int lt_rows_per_task(const lt_device *device, int64_t rows) {
    int64_t even = lt_round_up(lt_ceil_div(rows, (int64_t)device->processors * TASKS_PER_THREAD), ROW_GRAIN);
    return (int)LT_MAX(ROW_GRAIN, LT_MIN(even, ROW_BLOCK));
}

/* Up to `count` rows from `first`. */
static inline lt_weight lt_weight_rows(lt_weight weight, int first, int count) {
    weight.data =
        (const char *)weight.data + (size_t)first * (size_t)weight.columns * lt_dtype_bytes(weight.dtype);
    weight.rows = LT_MIN(count, weight.rows - first);
    return weight;
}

/* sums[t][row] = the sum of weight[row][column] * input[t][column]. */
void lt_multiply(lt_weight weight, const lt_panels *input, const lt_panels *sums) PER_VARIANT(lt_multiply);

/* sums[t][i] = the sum of weight[row][first_column + i] * input[t][row], for i below `columns`, which is at
 * most TRANSPOSED_BLOCK. */
enum { TRANSPOSED_BLOCK = 512 };
void lt_multiply_transposed(lt_weight weight, int first_column, int columns, const lt_panels *input,
                            const lt_panels *sums, lt_exec workspace) PER_VARIANT(lt_multiply_transposed);

#endif
