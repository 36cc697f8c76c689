#include "kernels/cpu/multiply.h"

#include "kernels/cpu/arrays.h"

#include <stdalign.h>

enum {
    /* The tile of dot products: 12 sums, 3 inputs and a weight fill 16 registers. AVX-512 has more. */
    DOT_TOKENS = LANES > 8 ? 4 : 3,
    /* Columns at a time for wide panels. A tile of weights stays in the first-level cache, and a token block
     * in the second. */
    DEPTH_BLOCK = 512,
    /* Rows at a time of a transposed weight. */
    TRANSPOSED_WIDE_DEPTH = 32,
    TRANSPOSED_NARROW_DEPTH = 4,
};

_Static_assert((int)DEPTH_BLOCK <= TILE_PITCH, "a widened row must fit its pitch");

typedef struct strip {
    int indices[STRIP_ROWS];
    const char *rows[STRIP_ROWS];
    const float *scales[STRIP_ROWS]; /* of an LT_E4M3 row's blocks */
    int columns;
    lt_lookahead ahead;
} strip;

typedef vec dot_totals[STRIP_ROWS][DOT_TOKENS];

SPECIALIZED void dot_step(dot_totals totals, const strip *weights, lt_dtype dtype, const lt_panels *input,
                          int tokens, int64_t column, const vec *scales) {
    vec x[DOT_TOKENS];
    UNROLLED
    for (int t = 0; t < tokens; t++)
        x[t] = vec_load(input->data + t * input->pitch + column);
    UNROLLED
    for (int row = 0; row < STRIP_ROWS; row++) {
        vec w = vec_load_as(weights->rows[row], dtype, column);
        if (dtype == LT_E4M3)
            w *= scales[row];
        UNROLLED
        for (int t = 0; t < tokens; t++)
            totals[row][t] = vec_pin(vec_fma(w, x[t], totals[row][t]));
    }
}

/* One pass over a strip, for the first `tokens` of the panels. */
SPECIALIZED void dot_tile(strip *weights, lt_dtype dtype, lt_panels input, int tokens, lt_panels sums) {
    dot_totals totals = {0};
    int64_t line = CACHE_LINE / (int64_t)lt_dtype_bytes(dtype), column = 0;
    for (; column + line <= weights->columns; column += line, weights->ahead.bytes += weights->ahead.step) {
        vec scales[STRIP_ROWS];
        UNROLLED
        for (int row = 0; row < STRIP_ROWS; row++) {
            __builtin_prefetch(weights->rows[row] + weights->ahead.bytes);
            scales[row] =
                vec_splat(dtype == LT_E4M3 ? weights->scales[row][column / LT_BLOCK] * E4M3_SHRINK : 1);
        }
#pragma GCC unroll 1
        for (int64_t i = column; i < column + line; i += LANES)
            dot_step(totals, weights, dtype, &input, tokens, i, scales);
    }
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int row = 0; row < STRIP_ROWS; row++)
            sums.data[t * sums.pitch + weights->indices[row]] = vec_sum(totals[row][t]);
    }
}

SPECIALIZED void choose_rows(strip *weights, lt_weight_part part, lt_dtype dtype, int index) {
    UNROLLED
    for (int i = 0; i < STRIP_ROWS; i++) {
        weights->indices[i] = lt_strip_row(part, index, i);
        int row = part.first + weights->indices[i];
        weights->rows[i] = lt_weight_at(part.whole, row, 0);
        if (dtype == LT_E4M3)
            weights->scales[i] =
                part.whole->scales + row / LT_BLOCK * lt_ceil_div(weights->columns, LT_BLOCK);
    }
}

SPECIALIZED void dot_whole_lines(lt_weight_part part, lt_dtype dtype, const lt_panels *input,
                                 const lt_panels *sums) {
    int passes = (int)lt_ceil_div(input->tokens, DOT_TOKENS);
    strip weights = {.columns = part.whole->columns};
    lt_lookahead ahead = lt_look_ahead(lt_array_bytes(dtype, weights.columns), CACHE_LINE, passes);
    for (int index = 0; index < lt_strip_count(part); index++) {
        choose_rows(&weights, part, dtype, index);
        weights.ahead = ahead;
        for (int t = 0; t < input->tokens; t += DOT_TOKENS) {
            lt_panels x = lt_panels_part(input, t, DOT_TOKENS), to = lt_panels_part(sums, t, DOT_TOKENS);
            if (x.tokens == 1)
                dot_tile(&weights, dtype, x, 1, to);
            else if (x.tokens == 2)
                dot_tile(&weights, dtype, x, 2, to);
            else if (DOT_TOKENS > 3 && x.tokens == 3)
                dot_tile(&weights, dtype, x, 3, to);
            else
                dot_tile(&weights, dtype, x, DOT_TOKENS, to);
        }
    }
}

static void multiply_narrow(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    lt_dtype dtype = part.whole->dtype;
    if (dtype == LT_BF16)
        dot_whole_lines(part, LT_BF16, input, sums);
    else if (dtype == LT_F16)
        dot_whole_lines(part, LT_F16, input, sums);
    else if (dtype == LT_E4M3)
        dot_whole_lines(part, LT_E4M3, input, sums);
    else
        dot_whole_lines(part, LT_F32, input, sums);

    int rest = part.whole->columns % (int)(CACHE_LINE / lt_dtype_bytes(dtype)),
        first = part.whole->columns - rest;
    for (int row = 0; rest && row < part.rows; row++) {
        float widened[CACHE_LINE];
        lt_widen_weight(widened, part.whole, part.first + row, first, rest);
        for (int t = 0; t < input->tokens; t++)
            *lt_panel_element(sums, t, row) += lt_dot(widened, lt_panel_element(input, t, first), rest);
    }
}

/* Each tile of weights is widened once, and then meets every panel. */
static void multiply_wide(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    alignas(CACHE_LINE) float widened[TILE_ROWS][TILE_PITCH];
    lt_prefetch_queue queue;
    for (int column = 0; column < part.whole->columns; column += DEPTH_BLOCK) {
        lt_operand tile = {widened[0], TILE_PITCH, false, TILE_ROWS,
                           LT_MIN(DEPTH_BLOCK, part.whole->columns - column)};
        for (int first = 0; first < part.rows; first += TILE_ROWS) {
            for (int row = 0; row < TILE_ROWS; row++)
                lt_widen_weight(widened[row], part.whole, part.first + LT_MIN(first + row, part.rows - 1),
                                column, tile.depth);
            lt_prefetch_next_tile(&queue, part, first, column, DEPTH_BLOCK);
            for (int t = 0; t < input->tokens; t += PANEL_LANES)
                lt_multiply_panel(&tile, lt_panel_element(input, t, column), input->tokens - t,
                                  lt_panel_element(sums, t, first), column > 0, &queue);
        }
    }
}

void lt_multiply(lt_weight_part weight, const lt_panels *input, const lt_panels *sums) {
    if (input->rounded)
        lt_multiply_rounded(weight, input, sums);
    else if (input->lanes > 1)
        multiply_wide(weight, input, sums);
    else
        multiply_narrow(weight, input, sums);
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

void lt_multiply_transposed(lt_weight_part weight, int first_column, int columns, const lt_panels *input,
                            const lt_panels *sums, lt_exec workspace) {
    int depth = input->lanes > 1 ? TRANSPOSED_WIDE_DEPTH : TRANSPOSED_NARROW_DEPTH;
    lt_panels widened = lt_take_panels(&workspace, depth, 1, columns);
    lt_prefetch_queue queue;
    for (int first = 0; first < weight.rows; first += depth) {
        lt_operand transpose = {widened.data, widened.pitch, true, columns,
                                LT_MIN(depth, weight.rows - first)};
        for (int k = 0; k < transpose.depth; k++)
            lt_widen_weight(lt_panel_element(&widened, k, 0), weight.whole, weight.first + first + k,
                            first_column, columns);
        lt_prefetch_block(&queue, weight, first + depth, depth, first_column, columns);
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
