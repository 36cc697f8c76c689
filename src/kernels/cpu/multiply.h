/* Products of weights, read where they lie, with packed activations. Each runs on the calling thread, and
 * reads every weight once. `input` and `sums` have the same tokens and layout. */
#ifndef LT_KERNELS_CPU_MULTIPLY_H
#define LT_KERNELS_CPU_MULTIPLY_H

#include "kernels/cpu/pairs.h"
#include "kernels/cpu/rounded.h"

enum {
    /* Tasks with many tokens take a multiple of ROW_GRAIN rows of a weight, which is whole tiles and vectors.
     */
    ROW_GRAIN = LANES > 8 ? 48 : 24,
    ROW_BLOCK = 192,
    /* The most for a task with few tokens. */
    STREAMED_BYTES = 768 << 10,
    STREAMED_ROWS = 1536,
};

/* The rows for each task of a job that has `rows` like those of `weight`, for at most `tokens`. Small tasks
 * let the threads finish close together. But few tokens are limited by memory, which reaches its speed only
 * in long streams, so they get long tasks, and equally many for each thread. Among more threads a
 * slow one is likelier, so each gets more. */
static inline int lt_rows_per_task(const lt_device *device, int64_t rows, const lt_weight *weight,
                                   int tokens) {
    int64_t threads = device->processors,
            row_bytes = LT_MAX(lt_array_bytes(weight->dtype, weight->columns), 1);
    rows = LT_MAX(rows, 1);
    if (tokens > ROUNDED_NARROW_TOKENS)
        return (int)LT_MIN(lt_round_up(lt_ceil_div(rows, threads * TASKS_PER_THREAD), ROW_GRAIN), ROW_BLOCK);
    int64_t most = LT_MIN(lt_ceil_div(STREAMED_BYTES, row_bytes), STREAMED_ROWS);
    int64_t tasks = threads * LT_MAX(lt_ceil_div(rows, threads * most), LT_MIN(2 + threads / 5, 5));
    return (int)lt_round_up(lt_ceil_div(rows, tasks), LANES);
}

/* The fewest bits that the input of a product may be rounded to. Eight cost the perplexity too much in all
 * but the MLPs, which hold most of the arithmetic. */
typedef enum lt_input_bits { LT_EXACT_INPUT, LT_16_BIT_INPUT, LT_8_BIT_INPUT } lt_input_bits;

/* Room for the input of a product with this weight, in the fastest layout and rounding. The layout does not
 * depend on the weight's shape. */
lt_panels lt_take_input(lt_exec *exec, int tokens, const lt_weight *weight, lt_input_bits bits)
    PER_VARIANT(lt_take_input);

/* Gives packed panels from lt_take_input their rounding. A token with a NaN or an infinity gives no finite
 * sum. */
void lt_round_input(const lt_panels *panels, const lt_weight *weight) PER_VARIANT(lt_round_input);

/* sums[t][row] = the sum of weight[row][column] * input[t][column]. A narrow `input` needs no padding. */
void lt_multiply(lt_weight_part weight, const lt_panels *input, const lt_panels *sums)
    PER_VARIANT(lt_multiply);

/* sums[t][i] = the sum of weight[row][first_column + i] * input[t][row], for i below `columns`, which is at
 * most TRANSPOSED_BLOCK. */
enum { TRANSPOSED_BLOCK = 512 };
void lt_multiply_transposed(lt_weight_part weight, int first_column, int columns, const lt_panels *input,
                            const lt_panels *sums, lt_exec workspace) PER_VARIANT(lt_multiply_transposed);

#endif
