#include "kernels/cpu/multiply.h"

#include "kernels/cpu/arrays.h"
#include "kernels/cpu/tile.h"

#include <stdalign.h>

enum {
    /* The tile of dot products: 12 sums, 3 inputs and a weight fill 16 registers. */
    DOT_ROWS = 4,
    DOT_TOKENS = 3,
    /* Columns at a time for wide panels. A tile of weights stays in the first-level cache, and a token block
     * in the second. */
    DEPTH_BLOCK = 512,
    /* Rows at a time of a transposed weight. */
    TRANSPOSED_WIDE_DEPTH = 32,
    TRANSPOSED_NARROW_DEPTH = 4,
};

static const char *weight_at(const lt_weight *weight, int64_t row, int64_t column) {
    return (const char *)weight->data +
           (row * weight->columns + column) * (int64_t)lt_dtype_bytes(weight->dtype);
}

/* DOT_ROWS rows of a weight. At its end the last row repeats. */
typedef struct strip {
    const char *rows[DOT_ROWS];
    int columns;
    /* Each step prefetches `ahead` and advances it, so that the passes over this strip bring in the next. */
    const char *ahead;
    int64_t ahead_step;
} strip;

SPECIALIZED void dot_tile(strip *weights, lt_dtype dtype, const float *input, int64_t input_pitch, int tokens,
                          float *sums, int64_t sums_pitch) {
    vec totals[DOT_ROWS][DOT_TOKENS] = {0};
    const char *ahead = weights->ahead;
    int64_t column = 0;
    for (; column <= weights->columns - LANES; column += LANES, ahead += weights->ahead_step) {
        __builtin_prefetch(ahead);
        if (dtype == LT_F32)
            __builtin_prefetch(ahead + CACHE_LINE);
        vec x[DOT_TOKENS];
        UNROLLED
        for (int t = 0; t < tokens; t++)
            x[t] = vec_load(input + t * input_pitch + column);
        UNROLLED
        for (int row = 0; row < DOT_ROWS; row++) {
            vec w = vec_load_as(weights->rows[row], dtype, column);
            UNROLLED
            for (int t = 0; t < tokens; t++)
                totals[row][t] = vec_pin(vec_fma(w, x[t], totals[row][t]));
        }
    }
    weights->ahead = ahead;
    UNROLLED
    for (int t = 0; t < tokens; t++)
        UNROLLED
    for (int row = 0; row < DOT_ROWS; row++)
        sums[t * sums_pitch + row] = vec_sum(totals[row][t]);
    for (; column < weights->columns; column++)
        for (int t = 0; t < tokens; t++)
            for (int row = 0; row < DOT_ROWS; row++)
                sums[t * sums_pitch + row] +=
                    lt_load(weights->rows[row], dtype, column) * input[t * input_pitch + column];
}

SPECIALIZED void multiply_narrow(const lt_weight *weight, lt_dtype dtype, const lt_panels *input,
                                 const lt_panels *sums) {
    int64_t passes = lt_ceil_div(input->tokens, DOT_TOKENS);
    strip weights = {.columns = weight->columns,
                     .ahead_step = lt_ceil_div((int64_t)lt_dtype_bytes(dtype) * DOT_ROWS * LANES, passes)};
    for (int first = 0; first < weight->rows; first += DOT_ROWS) {
        for (int row = 0; row < DOT_ROWS; row++)
            weights.rows[row] = weight_at(weight, LT_MIN(first + row, weight->rows - 1), 0);
        weights.ahead = weight_at(weight, first + DOT_ROWS, 0);
        for (int t = 0; t < input->tokens; t += DOT_TOKENS) {
            const float *x = lt_panel_element(input, t, 0);
            float *to = lt_panel_element(sums, t, first);
            if (input->tokens - t == 1)
                dot_tile(&weights, dtype, x, input->pitch, 1, to, sums->pitch);
            else if (input->tokens - t == 2)
                dot_tile(&weights, dtype, x, input->pitch, 2, to, sums->pitch);
            else
                dot_tile(&weights, dtype, x, input->pitch, DOT_TOKENS, to, sums->pitch);
        }
    }
}

/* Queues a block of the weight, as far as the weight has it. */
static void prefetch_block(lt_prefetch_queue *queue, const lt_weight *weight, int first_row, int rows,
                           int first_column, int columns) {
    int64_t bytes = LT_MIN(columns, weight->columns - first_column) * (int64_t)lt_dtype_bytes(weight->dtype);
    lt_prefetch_clear(queue);
    for (int row = first_row; bytes > 0 && row < LT_MIN(first_row + rows, weight->rows); row++)
        lt_prefetch_add(queue, weight_at(weight, row, first_column), bytes);
}

/* Each tile of weights is widened once, and then meets every panel. */
static void multiply_wide(const lt_weight *weight, const lt_panels *input, const lt_panels *sums) {
    alignas(CACHE_LINE) float widened[TILE_ROWS][DEPTH_BLOCK];
    lt_prefetch_queue queue;
    for (int column = 0; column < weight->columns; column += DEPTH_BLOCK) {
        lt_operand tile = {widened[0], DEPTH_BLOCK, false, TILE_ROWS,
                           LT_MIN(DEPTH_BLOCK, weight->columns - column)};
        for (int first = 0; first < weight->rows; first += TILE_ROWS) {
            for (int row = 0; row < TILE_ROWS; row++)
                lt_widen(widened[row], weight_at(weight, LT_MIN(first + row, weight->rows - 1), column),
                         weight->dtype, tile.depth);
            if (first + TILE_ROWS < weight->rows)
                prefetch_block(&queue, weight, first + TILE_ROWS, TILE_ROWS, column, DEPTH_BLOCK);
            else
                prefetch_block(&queue, weight, 0, TILE_ROWS, column + DEPTH_BLOCK, DEPTH_BLOCK);
            for (int t = 0; t < input->tokens; t += PANEL_LANES)
                lt_multiply_panel(&tile, lt_panel_element(input, t, column), input->tokens - t,
                                  lt_panel_element(sums, t, first), column > 0, &queue);
        }
    }
}

void lt_multiply(lt_weight weight, const lt_panels *input, const lt_panels *sums) {
    if (input->lanes > 1)
        multiply_wide(&weight, input, sums);
    else if (weight.dtype == LT_BF16)
        multiply_narrow(&weight, LT_BF16, input, sums);
    else if (weight.dtype == LT_F16)
        multiply_narrow(&weight, LT_F16, input, sums);
    else
        multiply_narrow(&weight, LT_F32, input, sums);
}

/* lt_multiply_panel for a transposed matrix and one token. */
static void combine_rows(const lt_operand *matrix, const float *x, float *sums, bool accumulate,
                         lt_prefetch_queue *queue) {
    for (int i = 0; i < matrix->rows; i += LANES) {
        vec sum = accumulate ? vec_load(sums + i) : vec_splat(0);
        for (int k = 0; k < matrix->depth; k++) {
            if (k % 4 == 0 && queue->next < queue->count)
                __builtin_prefetch(queue->lines[queue->next++]);
            sum = vec_fma(vec_splat(x[k]), vec_load(matrix->data + k * matrix->pitch + i), sum);
        }
        vec_store(sums + i, sum);
    }
}

void lt_multiply_transposed(lt_weight weight, int first_column, int columns, const lt_panels *input,
                            const lt_panels *sums, lt_exec workspace) {
    int depth = input->lanes > 1 ? TRANSPOSED_WIDE_DEPTH : TRANSPOSED_NARROW_DEPTH;
    lt_panels widened = lt_take_panels(&workspace, depth, 1, columns);
    lt_prefetch_queue queue;
    for (int first = 0; first < weight.rows; first += depth) {
        lt_operand transpose = {widened.data, widened.pitch, true, columns,
                                LT_MIN(depth, weight.rows - first)};
        for (int k = 0; k < transpose.depth; k++)
            lt_widen(lt_panel_element(&widened, k, 0), weight_at(&weight, first + k, first_column),
                     weight.dtype, columns);
        prefetch_block(&queue, &weight, first + depth, depth, first_column, columns);
        for (int t = 0; t < input->tokens; t += input->lanes) {
            const float *x = lt_panel_element(input, t, first);
            if (input->lanes > 1)
                lt_multiply_panel(&transpose, x, input->tokens - t, lt_panel_element(sums, t, 0), first > 0,
                                  &queue);
            else
                combine_rows(&transpose, x, lt_panel_element(sums, t, 0), first > 0, &queue);
        }
    }
}
