#include "kernels/cpu/rounded.h"

#include <stdalign.h>

enum {
    /* The tile of dot products: its sums take half of the registers. */
    DOT_TOKENS = LANES > 8 ? 4 : 2,
    SCALE_BLOCK = 128, /* groups at a time for narrow panels */
    /* Columns at a time for wide panels: as many bytes as the fp32 tile takes. */
    DEPTH_BLOCK = 1024,
    COLUMNS_PER_FLOAT = 2, /* of a token, once they are rounded */
};

static inline int64_t run_bytes(bool nibbles) {
    return nibbles ? RUN / 2 : RUN;
}

/* The integers of one run of a weight's row. Nibbles need `values`, from lt_nibble_values. */
SPECIALIZED void load_run(ivec codes[RUN_VECTORS], const char *from, bool nibbles, const int8_t *values) {
    if (nibbles) {
        vec_load_nibbles(codes, from, values);
        return;
    }
    UNROLLED
    for (int64_t v = 0; v < RUN_VECTORS; v++)
        codes[v] = vec_load_codes(from + v * (RUN / RUN_VECTORS));
}

/* A sum of products, kept apart by the digit of the activation. */
typedef struct total {
    ivec digits[DIGITS];
} total;

SPECIALIZED void add_products(total *sum, ivec weights, const float *activations) {
    UNROLLED
    for (int64_t d = 0; d < DIGITS; d++)
        sum->digits[d] = vec_dot_codes(sum->digits[d], weights, (ivec)vec_load(activations + d * LANES));
}

SPECIALIZED vec total_value(const total *sum) {
    uvec value = (uvec)sum->digits[0];
    UNROLLED
    for (int d = 1; d < DIGITS; d++)
        value += (uvec)sum->digits[d] << d * CODE_BITS;
    return __builtin_convertvector((ivec)value, vec);
}

/* Narrow panels. */

/* Up to SCALE_BLOCK groups of a strip. */
typedef struct strip {
    const char *rows[STRIP_ROWS];
    float scales[STRIP_ROWS][SCALE_BLOCK];
    int8_t values[16]; /* from lt_nibble_values */
    int runs;
    int group_shift; /* log2 of the runs in a group */
    lt_lookahead ahead;
} strip;

/* One run of each row meets `tokens` rows of activations, which lie `pitch` apart. */
SPECIALIZED void dot_run(total sums[STRIP_ROWS][DOT_TOKENS], const strip *weights, bool nibbles, int64_t run,
                         int64_t ahead, const float *x, int64_t pitch, int tokens) {
    UNROLLED
    for (int row = 0; row < STRIP_ROWS; row++) {
        __builtin_prefetch(weights->rows[row] + ahead);
        ivec codes[RUN_VECTORS];
        load_run(codes, weights->rows[row] + run * run_bytes(nibbles), nibbles, weights->values);
        UNROLLED
        for (int t = 0; t < tokens; t++) {
            UNROLLED
            for (int64_t v = 0; v < RUN_VECTORS; v++)
                add_products(&sums[row][t], codes[v],
                             x + t * pitch + run * (RUN / COLUMNS_PER_FLOAT) + v * DIGITS * LANES);
        }
    }
}

/* One pass over a strip, which adds to results[t][row]. The usual group of 4-bit weights is one run, so their
 * sums are scaled after each, which spares them the inner loop. */
SPECIALIZED void dot_tile(strip *weights, bool nibbles, const float *x, int64_t pitch, int tokens,
                          float (*results)[STRIP_ROWS]) {
    vec scaled[STRIP_ROWS][DOT_TOKENS] = {0};
    int64_t ahead = weights->ahead.bytes;
    for (int64_t run = 0; run < weights->runs;) {
        total sums[STRIP_ROWS][DOT_TOKENS] = {0};
        int64_t group = run >> weights->group_shift, end = (group + 1) << weights->group_shift;
        do {
            dot_run(sums, weights, nibbles, run++, ahead, x, pitch, tokens);
            ahead += weights->ahead.step;
        } while (!nibbles && run < end);
        UNROLLED
        for (int row = 0; row < STRIP_ROWS; row++) {
            UNROLLED
            for (int t = 0; t < tokens; t++)
                scaled[row][t] = vec_fma(total_value(&sums[row][t]), vec_splat(weights->scales[row][group]),
                                         scaled[row][t]);
        }
    }
    weights->ahead.bytes = ahead;
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int row = 0; row < STRIP_ROWS; row++)
            results[t][row] += vec_sum(scaled[row][t]);
    }
}

SPECIALIZED void dot_tiles(strip *weights, bool nibbles, const lt_panels *input, int column,
                           float (*results)[STRIP_ROWS]) {
    for (int t = 0; t < input->tokens; t += DOT_TOKENS) {
        const float *x = input->data + t * input->pitch + column / COLUMNS_PER_FLOAT;
        int tokens = LT_MIN(DOT_TOKENS, input->tokens - t);
        if (tokens == 1)
            dot_tile(weights, nibbles, x, input->pitch, 1, results + t);
        else if (DOT_TOKENS > 2 && tokens == 2)
            dot_tile(weights, nibbles, x, input->pitch, 2, results + t);
        else if (DOT_TOKENS > 3 && tokens == 3)
            dot_tile(weights, nibbles, x, input->pitch, 3, results + t);
        else
            dot_tile(weights, nibbles, x, input->pitch, DOT_TOKENS, results + t);
    }
}

/* Also requests the scales of the next strip, which follow these. */
static void begin_strip(strip *weights, lt_weight_part part, int index, int column, int tokens) {
    const lt_weight *whole = part.whole;
    int columns = LT_MIN(SCALE_BLOCK * whole->groups.size, whole->columns - column);
    weights->runs = columns / RUN;
    weights->ahead = lt_look_ahead(lt_array_bytes(whole->dtype, columns), lt_array_bytes(whole->dtype, RUN),
                                   lt_ceil_div(tokens, DOT_TOKENS));
    int64_t groups = lt_groups_in(whole, columns), bytes = lt_array_bytes(whole->groups.dtype, groups);
    for (int i = 0; i < STRIP_ROWS; i++) {
        int row = part.first + lt_strip_row(part, index, i);
        weights->rows[i] = lt_weight_at(whole, row, column);
        const char *next_scales = lt_group_scale_at(whole, row, column) + bytes;
        for (int64_t at = 0; at < bytes; at += CACHE_LINE)
            __builtin_prefetch(next_scales + at + CACHE_LINE);
        lt_widen_scales(weights->scales[i], whole, row, column, (int)groups);
    }
}

static void multiply_narrow(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    const lt_weight *whole = part.whole;
    strip weights = {.group_shift = __builtin_ctz((unsigned)whole->groups.size / RUN)};
    memcpy(weights.values, lt_nibble_values(whole->dtype), sizeof weights.values);
    for (int index = 0; index < lt_strip_count(part); index++) {
        float results[ROUNDED_NARROW_TOKENS][STRIP_ROWS] = {0};
        for (int column = 0; column < whole->columns; column += SCALE_BLOCK * whole->groups.size) {
            begin_strip(&weights, part, index, column, input->tokens);
            if (whole->dtype == LT_INT8)
                dot_tiles(&weights, false, input, column, results);
            else
                dot_tiles(&weights, true, input, column, results);
        }
        for (int t = 0; t < input->tokens; t++)
            for (int i = 0; i < STRIP_ROWS; i++)
                *lt_panel_element(sums, t, lt_strip_row(part, index, i)) =
                    results[t][i] * *lt_panel_element(input, t, whole->columns);
    }
}

/* Wide panels. */

/* TILE_ROWS rows of a weight, unpacked for up to DEPTH_BLOCK columns. */
typedef struct tile {
    alignas(CACHE_LINE) code_int codes[TILE_ROWS][DEPTH_BLOCK];
    float scales[TILE_ROWS][DEPTH_BLOCK / RUN];
    int groups, group_size;
} tile;

SPECIALIZED void unpack_row(code_int *to, const char *from, int count, bool nibbles, const int8_t *values) {
    for (int i = 0; i < count; i += RUN, from += run_bytes(nibbles)) {
        ivec codes[RUN_VECTORS];
        load_run(codes, from, nibbles, values);
        UNROLLED
        for (int64_t v = 0; v < RUN_VECTORS; v++)
            vec_store(to + i + v * (RUN / RUN_VECTORS), (vec)codes[v]);
    }
}

static void unpack_tile(tile *weights, lt_weight_part part, int first, int column) {
    const lt_weight *whole = part.whole;
    int depth = LT_MIN(DEPTH_BLOCK, whole->columns - column);
    weights->groups = (int)lt_groups_in(whole, depth);
    weights->group_size = whole->groups.size;
    for (int i = 0; i < TILE_ROWS; i++) {
        int row = part.first + LT_MIN(first + i, part.rows - 1);
        if (whole->dtype == LT_INT8)
            unpack_row(weights->codes[i], lt_weight_at(whole, row, column), depth, false, NULL);
        else
            unpack_row(weights->codes[i], lt_weight_at(whole, row, column), depth, true,
                       lt_nibble_values(whole->dtype));
        lt_widen_scales(weights->scales[i], whole, row, column, weights->groups);
    }
}

/* One lane's worth of each row's codes, broadcast, meets the same columns of every token. */
SPECIALIZED void add_outer_product(total sums[TILE_ROWS][PANEL_VECTORS], const code_int *codes,
                                   const float *panel, int vectors) {
    vec activations[PANEL_VECTORS][DIGITS];
    UNROLLED
    for (int64_t i = 0; i < (int64_t)vectors * DIGITS; i++)
        activations[i / DIGITS][i % DIGITS] = vec_load(panel + i * LANES);
    UNROLLED
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        int32_t lane;
        memcpy(&lane, codes + row * DEPTH_BLOCK, sizeof lane);
        UNROLLED
        for (int v = 0; v < vectors; v++)
            add_products(&sums[row][v], (ivec){0} + lane, (const float *)activations[v]);
    }
}

/* results[row][lane] += one group of the tile, times the same columns of a panel. */
SPECIALIZED void add_group(const tile *weights, int64_t group, const float *panel, int vectors,
                           float *results, lt_prefetch_queue *queue) {
    const char **line = queue->lines + queue->next, **lines_end = queue->lines + queue->count;
    total sums[TILE_ROWS][PANEL_VECTORS] = {0};
    const code_int *codes = weights->codes[0] + group * weights->group_size,
                   *end = codes + weights->group_size;
    do {
        line = lt_prefetch_some(line, lines_end);
        UNROLLED
        for (int i = 0; i < STEPS_PER_PREFETCH; i++) {
            add_outer_product(sums, codes, panel, vectors);
            codes += CODES_PER_LANE;
            panel += (int64_t)DIGITS * PANEL_LANES;
        }
    } while (codes < end);
    queue->next = (int)(line - queue->lines);
    UNROLLED
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        vec scale = vec_splat(weights->scales[row][group]);
        UNROLLED
        for (int64_t v = 0; v < vectors; v++) {
            float *result = results + row * PANEL_LANES + v * LANES;
            vec_store(result, vec_fma(total_value(&sums[row][v]), scale, vec_load(result)));
        }
    }
}

/* On its own, the compiler finds a register for every sum. Inlined in the loops below, it spills some. */
__attribute__((noinline)) static void multiply_group(const tile *weights, int64_t group, const float *panel,
                                                     int tokens, float *results, lt_prefetch_queue *queue) {
    if (tokens > LANES)
        add_group(weights, group, panel, PANEL_VECTORS, results, queue);
    else
        add_group(weights, group, panel, 1, results, queue);
}

/* The tile begins at (row, column). */
static void multiply_tile(const tile *weights, int row, int column, const lt_panels *input,
                          const lt_panels *sums, lt_prefetch_queue *queue) {
    int64_t group_floats = (int64_t)weights->group_size / COLUMNS_PER_FLOAT * PANEL_LANES;
    for (int t = 0; t < input->tokens; t += PANEL_LANES) {
        const float *panel = lt_panel_element(input, t, column / COLUMNS_PER_FLOAT);
        float *results = lt_panel_element(sums, t, row);
        if (!column)
            memset(results, 0, sizeof(float[TILE_ROWS][PANEL_LANES]));
        for (int64_t group = 0; group < weights->groups; group++) {
            multiply_group(weights, group, panel + group * group_floats, input->tokens - t, results, queue);
        }
    }
}

static void multiply_wide(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    tile weights;
    lt_prefetch_queue queue;
    for (int column = 0; column < part.whole->columns; column += DEPTH_BLOCK)
        for (int row = 0; row < part.rows; row += TILE_ROWS) {
            unpack_tile(&weights, part, row, column);
            lt_prefetch_next_tile(&queue, part, row, column, DEPTH_BLOCK);
            multiply_tile(&weights, row, column, input, sums, &queue);
        }
    for (int t = 0; t < input->tokens; t += LANES) {
        vec scales = vec_load(lt_panel_element(input, t, part.whole->columns));
        for (int row = 0; row < part.rows; row++)
            vec_store(lt_panel_element(sums, t, row), vec_load(lt_panel_element(sums, t, row)) * scales);
    }
}

void lt_multiply_rounded(lt_weight_part weight, const lt_panels *input, const lt_panels *sums) {
    if (input->lanes > 1)
        multiply_wide(weight, input, sums);
    else
        multiply_narrow(weight, input, sums);
}
