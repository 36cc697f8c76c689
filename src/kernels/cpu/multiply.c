#include "kernels/cpu/multiply.h"

#include "kernels/cpu/arrays.h"

#include <stdalign.h>

enum {
    /* The tile of dot products: 12 sums, 3 inputs and a weight fill 16 registers. AVX-512 has more. */
    DOT_TOKENS = LANES > 8 ? 4 : 3,
    /* Pairs need no widening, so they always take the low strip, and its tile has room for twice the tokens.
     */
    PAIRED_DOT_TOKENS = DOT_TOKENS * STRIP_ROWS / LOW_STRIP_ROWS,
    /* Columns at a time for wide panels. A tile of weights stays in the first-level cache, and a token block
     * in the second. */
    DEPTH_BLOCK = 512,
    /* AMX takes two of its tiles of rows at a time, and has no dot products: more than a few tokens go wide.
     */
    AMX_BLOCK_ROWS = 2 * AMX_ROWS,
    AMX_NARROW_TOKENS = 8,
    /* Rows at a time of a transposed weight. */
    TRANSPOSED_WIDE_DEPTH = 32,
    TRANSPOSED_NARROW_DEPTH = 4,
    TRANSPOSED_AHEAD = 12, /* the least that is prefetched */
};

_Static_assert((int)DEPTH_BLOCK <= TILE_PITCH, "a widened row must fit its pitch");

/* Integer products cannot take FP8 codes, nor in wide panels NVFP4's short groups. */
static bool meets_integers(const lt_weight *weight, bool wide) {
    return lt_dtype_is_grouped(weight->dtype) && weight->dtype != LT_E4M3_CODE &&
           !(wide && lt_is_nvfp4(*weight));
}

/* Narrow panels take bf16 only to meet weights that are stored so, and only where arithmetic counts. */
static lt_panels choose_input(const lt_device *device, int tokens, const lt_weight *weight,
                              lt_input_bits bits) {
    lt_panels plain = {.lanes = lt_lanes_for(device, tokens)};
    if (bits == LT_EXACT_INPUT || weight->dtype == LT_F32)
        return plain;
    lt_rounding bf16 = lt_bf16_rounding(device);
    bool wide = tokens > ROUNDED_NARROW_TOKENS && !device->batch_invariant;
    if (bf16 == LT_AS_TILES && tokens > AMX_NARROW_TOKENS)
        return (lt_panels){.lanes = PANEL_LANES, .rounding = bf16};
    bool bytes = NARROW_PRODUCTS && wide && bits == LT_8_BIT_INPUT && device->multiplies_bytes;
    if (meets_integers(weight, wide))
        return (lt_panels){.lanes = wide ? PANEL_LANES : 1, .rounding = bytes ? LT_AS_INT8 : LT_AS_INT16};
    if (bf16 == LT_AS_PAIRS && weight->dtype == LT_BF16 && tokens > 1)
        return (lt_panels){.lanes = wide ? PANEL_LANES : 1, .rounding = bf16};
    return bf16 == LT_AS_PAIRS && wide ? (lt_panels){.lanes = PANEL_LANES, .rounding = bf16} : plain;
}

lt_panels lt_take_input(lt_exec *exec, int tokens, const lt_weight *weight, lt_input_bits bits) {
    lt_panels chosen = choose_input(exec->device, tokens, weight, bits);
    lt_panels input = lt_take_panels(exec, tokens, chosen.lanes, weight->columns);
    input.rounding = weight->columns % PAIR_GRAIN ? LT_AS_FP32 : chosen.rounding;
    return input;
}

void lt_round_input(const lt_panels *panels, const lt_weight *weight) {
    if (NARROW_PRODUCTS && lt_has_pairs(panels->rounding))
        lt_pair_panels(panels, weight->columns);
    else if (panels->rounding != LT_AS_FP32)
        lt_round_panels(panels, weight);
}

typedef struct strip {
    int indices[STRIP_ROWS];
    const char *rows[STRIP_ROWS];
    const float *scales[STRIP_ROWS]; /* of an LT_E4M3 row's blocks */
    int columns;
    lt_lookahead ahead;
} strip;

typedef vec dot_totals[STRIP_ROWS][PAIRED_DOT_TOKENS];

SPECIALIZED void dot_step(dot_totals totals, const strip *weights, int height, lt_dtype dtype, bool pairs,
                          const lt_panels *input, int tokens, int64_t column, const vec *scales) {
    vec x[PAIRED_DOT_TOKENS];
    UNROLLED
    for (int t = 0; t < tokens; t++)
        x[t] = vec_load(input->data + t * input->pitch + (pairs ? column / 2 : column));
    UNROLLED
    for (int row = 0; row < height; row++) {
        vec w = pairs ? vec_load(weights->rows[row] + 2 * column)
                      : vec_load_as(weights->rows[row], dtype, column);
        if (dtype == LT_E4M3)
            w *= scales[row];
        UNROLLED
        for (int t = 0; t < tokens; t++)
            totals[row][t] = lt_add_product(totals[row][t], w, x[t], pairs);
    }
}

/* One pass over a strip, for the first `tokens` of the panels. */
SPECIALIZED void dot_tile(strip *weights, int height, lt_dtype dtype, bool pairs, lt_panels input, int tokens,
                          lt_panels sums) {
    dot_totals totals = {0};
    int64_t line = CACHE_LINE / (int64_t)lt_dtype_bytes(dtype), column = 0;
    for (; column + line <= weights->columns; column += line, weights->ahead.bytes += weights->ahead.step) {
        vec scales[STRIP_ROWS];
        UNROLLED
        for (int row = 0; row < height; row++) {
            __builtin_prefetch(weights->rows[row] + weights->ahead.bytes);
            scales[row] =
                vec_splat(dtype == LT_E4M3 ? weights->scales[row][column / LT_BLOCK] * E4M3_SHRINK : 1);
        }
#pragma GCC unroll 1
        for (int64_t i = column; i < column + line; i += pairs ? 2 * LANES : LANES)
            dot_step(totals, weights, height, dtype, pairs, &input, tokens, i, scales);
    }
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int row = 0; row < height; row++)
            sums.data[t * sums.pitch + weights->indices[row]] = vec_sum(totals[row][t]);
    }
}

SPECIALIZED void choose_rows(strip *weights, int height, lt_weight_part part, lt_dtype dtype, int index) {
    UNROLLED
    for (int i = 0; i < height; i++) {
        weights->indices[i] = lt_strip_row(part, height, index, i);
        int row = part.first + weights->indices[i];
        weights->rows[i] = lt_weight_at(part.whole, row, 0);
        if (dtype == LT_E4M3)
            weights->scales[i] =
                part.whole->scales + row / LT_BLOCK * lt_ceil_div(weights->columns, LT_BLOCK);
    }
}

SPECIALIZED void dot_strips(lt_weight_part part, int height, lt_dtype dtype, bool pairs,
                            const lt_panels *input, const lt_panels *sums) {
    int most = pairs ? PAIRED_DOT_TOKENS : DOT_TOKENS, passes = (int)lt_ceil_div(input->tokens, most);
    strip weights = {.columns = part.whole->columns};
    lt_lookahead ahead = lt_look_ahead(height, lt_array_bytes(dtype, weights.columns), CACHE_LINE, passes);
    for (int index = 0; index < lt_strip_count(part, height); index++) {
        choose_rows(&weights, height, part, dtype, index);
        weights.ahead = ahead;
        for (int t = 0; t < input->tokens; t += most) {
            lt_panels x = lt_panels_part(input, t, most), to = lt_panels_part(sums, t, most);
            UNROLLED
            for (int tokens = 1; tokens <= most; tokens++) /* a copy of the tile for each count */
                if (x.tokens == tokens)
                    dot_tile(&weights, height, dtype, pairs, x, tokens, to);
        }
    }
}

SPECIALIZED void dot_whole_lines(lt_weight_part part, lt_dtype dtype, bool pairs, const lt_panels *input,
                                 const lt_panels *sums) {
    if (!pairs && lt_strip_height(dtype, input->tokens) == STRIP_ROWS)
        dot_strips(part, STRIP_ROWS, dtype, pairs, input, sums);
    else
        dot_strips(part, LOW_STRIP_ROWS, dtype, pairs, input, sums);
}

/* Adds the columns from `first` on, which are dequantised a row at a time. */
static void add_dequantized(lt_weight_part part, int first, const lt_panels *input, const lt_panels *sums) {
    alignas(CACHE_LINE) float dequantized[DEPTH_BLOCK];
    for (int row = 0; row < part.rows; row++)
        for (int column = first; column < part.whole->columns; column += DEPTH_BLOCK) {
            int count = LT_MIN(DEPTH_BLOCK, part.whole->columns - column);
            lt_dequantize_weight(dequantized, part.whole, part.first + row, column, count);
            for (int t = 0; t < input->tokens; t++) {
                float *sum = lt_panel_element(sums, t, row);
                *sum = (column ? *sum : 0) + lt_dot(dequantized, lt_panel_element(input, t, column), count);
            }
        }
}

static void multiply_narrow(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    lt_dtype dtype = part.whole->dtype;
    if (NARROW_PRODUCTS && input->rounding == LT_AS_PAIRS)
        dot_whole_lines(part, LT_BF16, true, input, sums);
    else if (dtype == LT_BF16)
        dot_whole_lines(part, LT_BF16, false, input, sums);
    else if (dtype == LT_F16)
        dot_whole_lines(part, LT_F16, false, input, sums);
    else if (dtype == LT_E4M3)
        dot_whole_lines(part, LT_E4M3, false, input, sums);
    else
        dot_whole_lines(part, LT_F32, false, input, sums);
    int columns = part.whole->columns;
    add_dequantized(part, columns - columns % (int)(CACHE_LINE / lt_dtype_bytes(dtype)), input, sums);
}

static void load_tile_row(float *to, const lt_weight *weight, int row, int column, int count, bool pairs) {
    if (NARROW_PRODUCTS && pairs)
        lt_weight_as_bf16(to, weight, row, column, count);
    else
        lt_dequantize_weight(to, weight, row, column, count);
}

/* A whole tile of bf16 is already the pairs that the register tile reads, unless it is misaligned for them.
 */
static bool find_in_place(lt_operand *tile, const lt_weight *weight, int row, int column) {
    const void *stored = lt_weight_at(weight, row, column);
    if (tile->rounding != LT_AS_PAIRS || weight->dtype != LT_BF16 || tile->rows < TILE_ROWS ||
        (uintptr_t)stored % sizeof(float))
        return false;
    tile->data = stored;
    tile->pitch = weight->columns / 2;
    return true;
}

/* Each tile of weights is dequantised once, and then meets every panel. */
static void multiply_wide(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    alignas(CACHE_LINE) float dequantized[NARROW_PRODUCTS ? AMX_BLOCK_ROWS : TILE_ROWS][TILE_PITCH];
    lt_prefetch_queue queue;
    bool amx = NARROW_PRODUCTS && input->rounding == LT_AS_TILES, pairs = lt_has_pairs(input->rounding);
    int rows = amx ? AMX_BLOCK_ROWS : TILE_ROWS, depth = pairs && !amx ? 2 * DEPTH_BLOCK : DEPTH_BLOCK;
    lt_prefetch_first_tile(&queue, part, rows, depth);
    if (NARROW_PRODUCTS && amx)
        lt_amx_begin();
    for (int column = 0; column < part.whole->columns; column += depth) {
        int count = LT_MIN(depth, part.whole->columns - column);
        for (int first = 0; first < part.rows; first += rows) {
            lt_operand tile = {dequantized[0], TILE_PITCH,     false, LT_MIN(rows, part.rows - first),
                               count >> pairs, input->rounding};
            bool in_place = find_in_place(&tile, part.whole, part.first + first, column);
            for (int row = 0; !in_place && row < lt_round_up(tile.rows, amx ? AMX_ROWS : TILE_ROWS); row++)
                load_tile_row(dequantized[row], part.whole, part.first + LT_MIN(first + row, part.rows - 1),
                              column, count, pairs);
            lt_prefetch_next_tile(&queue, part, first, column, rows, depth);
            for (int t = 0; t < input->tokens; t += PANEL_LANES)
                lt_multiply_panel(&tile, lt_panel_element(input, t, column >> pairs), input->tokens - t,
                                  lt_panel_element(sums, t, first), column > 0, &queue);
        }
    }
    if (NARROW_PRODUCTS && amx)
        lt_amx_end();
}

static void multiply_block(lt_weight_part weight, const lt_panels *input, const lt_panels *sums) {
    if (input->rounding == LT_AS_INT16 || input->rounding == LT_AS_INT8)
        lt_multiply_rounded(weight, input, sums);
    else if (input->lanes > 1)
        multiply_wide(weight, input, sums);
    else if (lt_dtype_is_grouped(weight.whole->dtype))
        add_dequantized(weight, 0, input, sums);
    else
        multiply_narrow(weight, input, sums);
}

void lt_multiply(lt_weight_part weight, const lt_panels *input, const lt_panels *sums) {
    int block = input->lanes > 1                 ? input->tokens
                : input->rounding == LT_AS_INT16 ? ROUNDED_NARROW_TOKENS
                                                 : NARROW_TOKENS;
    for (int t = 0; t < input->tokens; t += block) {
        lt_panels some = lt_panels_part(input, t, block), their_sums = lt_panels_part(sums, t, block);
        multiply_block(weight, &some, &their_sums);
    }
}

/* lt_multiply_panel for a transposed matrix and one token. */
static void combine_rows(const lt_operand *matrix, const float *x, float *sums, bool accumulate,
                         lt_prefetch_queue *queue) {
    for (int i = 0; i < matrix->rows; i += LANES) {
        vec sum = accumulate ? vec_load(sums + i) : vec_splat(0);
        for (int k = 0; k < matrix->depth; k++) {
            if (k % 2 == 0 && queue->next < queue->count)
                __builtin_prefetch(queue->lines[queue->next++]);
            sum = vec_fma(vec_splat(x[k]), vec_load(matrix->data + k * matrix->pitch + i), sum);
        }
        vec_store(sums + i, sum);
    }
}

void lt_multiply_transposed(lt_weight_part weight, int first_column, int columns, const lt_panels *input,
                            const lt_panels *sums, lt_exec workspace) {
    int depth = input->lanes > 1 ? TRANSPOSED_WIDE_DEPTH : TRANSPOSED_NARROW_DEPTH;
    lt_panels dequantized = lt_take_panels(&workspace, depth, 1, columns);
    lt_prefetch_queue queue;
    int ahead = LT_MAX(depth, TRANSPOSED_AHEAD);
    lt_prefetch_block(&queue, weight, 0, ahead, first_column, columns);
    lt_prefetch_all(&queue);
    for (int first = 0; first < weight.rows; first += depth) {
        lt_operand transpose = {dequantized.data, dequantized.pitch, true, columns,
                                LT_MIN(depth, weight.rows - first)};
        for (int k = 0; k < transpose.depth; k++)
            lt_dequantize_weight(lt_panel_element(&dequantized, k, 0), weight.whole, weight.first + first + k,
                                 first_column, columns);
        lt_prefetch_block(&queue, weight, first + ahead, depth, first_column, columns);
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
