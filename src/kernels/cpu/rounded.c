#include "kernels/cpu/rounded.h"

#include <stdalign.h>

enum {
    /* The tile of dot products: its sums take half of the registers. */
    DOT_TOKENS = LANES > 8 ? 4 : 2,
    SCALE_BLOCK = 128, /* groups at a time for narrow panels */
    /* Columns at a time for wide panels: as many bytes as the fp32 tile takes. */
    DEPTH_BLOCK = 1024,
    CODE_PITCH =
        DEPTH_BLOCK + CACHE_LINE / sizeof(code_int), /* so that rows do not compete for a cache set */
    SCALES_AHEAD_BYTES = 256,
    COLUMNS_PER_FLOAT = 2, /* of a token, once they are rounded */
};

/* How the runs of a row are read. */
typedef enum run_kind { BYTES, NIBBLES, NIBBLES_WITH_ZERO_POINTS, NVFP4_NIBBLES, SPANS } run_kind;

/* What the 16 codes stand for under a zero point. */
static inline const int8_t *values_less(int zero_point) {
    static const int8_t ramp[] = {-15, -14, -13, -12, -11, -10, -9, -8, -7, -6, -5, -4, -3, -2, -1, 0,
                                  1,   2,   3,   4,   5,   6,   7,  8,  9,  10, 11, 12, 13, 14, 15};
    return ramp + 15 - zero_point;
}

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
    float scales[STRIP_ROWS][SCALE_BLOCK + LANES]; /* with room for a vector from the last */
    int8_t values[16];                             /* from lt_nibble_values */
    uint8_t zero_points[STRIP_ROWS][SCALE_BLOCK];
    int runs;
    int column_shift; /* log2 of the columns in a group */
    int group_shift;  /* log2 of the runs in a group; 0 in NVFP4, where a run has two */
    lt_lookahead ahead;
} strip;

/* One run of each row meets `tokens` rows of activations, which lie `pitch` apart. */
SPECIALIZED void dot_run(total sums[STRIP_ROWS][DOT_TOKENS], const strip *weights, int height, run_kind kind,
                         int64_t run, int64_t ahead, const float *x, int64_t pitch, int tokens) {
    UNROLLED
    for (int row = 0; row < height; row++) {
        if (run % (CACHE_LINE / run_bytes(kind != BYTES)) == 0)
            __builtin_prefetch(weights->rows[row] + ahead);
        ivec codes[RUN_VECTORS];
        const int8_t *values = kind == NIBBLES_WITH_ZERO_POINTS
                                   ? values_less(weights->zero_points[row][run >> weights->group_shift])
                                   : weights->values;
        load_run(codes, weights->rows[row] + run * run_bytes(kind != BYTES), kind != BYTES, values);
        UNROLLED
        for (int t = 0; t < tokens; t++) {
            UNROLLED
            for (int64_t v = 0; v < RUN_VECTORS; v++)
                add_products(&sums[row][t], codes[v],
                             x + t * pitch + run * (RUN / COLUMNS_PER_FLOAT) + v * DIGITS * LANES);
        }
    }
}

/* The scale of each lane's sum. Of four lanes, two have the first half of a run of nibbles. */
SPECIALIZED vec lane_scales(const float *scales, run_kind kind, int64_t group) {
    if (kind != NVFP4_NIBBLES)
        return vec_splat(scales[group]);
    ivec second = {0};
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        second[lane] = lane % 4 < 2 ? 0 : -1;
    return vec_select(second, vec_splat(scales[2 * group + 1]), vec_splat(scales[2 * group]));
}

/* One span of each row, from its `byte` and `group`, meets the tokens, which have a float for each byte. A
 * lane sums eight neighbouring columns, which share a scale. */
SPECIALIZED void add_span(vec scaled[STRIP_ROWS][DOT_TOKENS], const strip *weights, int height, int64_t byte,
                          int64_t group, int64_t ahead, const float *x, int64_t pitch, int tokens) {
    ivec lane_groups = {0};
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        lane_groups[lane] = 8 * lane;
    lane_groups >>= weights->column_shift;
    UNROLLED
    for (int row = 0; row < height; row++) {
        __builtin_prefetch(weights->rows[row] + ahead);
        if (tokens > 2) /* or the compiler keeps the tokens for all rows, and spills sums */
            __asm__ volatile("" : "+r"(x));
        ivec packed = (ivec)vec_load(weights->rows[row] + byte);
        total sums[DOT_TOKENS] = {0};
        UNROLLED
        for (int64_t n = 0; n < CODE_BITS / 4; n++) {
            ivec codes = vec_decode_nibble(packed, (int)n, weights->values);
            UNROLLED
            for (int t = 0; t < tokens; t++)
                add_products(&sums[t], codes, x + t * pitch + byte + n * LANES);
        }
        vec scales = vec_look_up(vec_load(weights->scales[row] + group), lane_groups);
        UNROLLED
        for (int t = 0; t < tokens; t++)
            scaled[row][t] = vec_fma(total_value(&sums[t]), scales, scaled[row][t]);
    }
}

/* One pass over a strip, which adds to results[t][row]. The usual group of 4-bit weights is one run, so their
 * sums are scaled after each, which spares them the inner loop. */
SPECIALIZED void dot_tile(strip *weights, int height, run_kind kind, const float *x, int64_t pitch,
                          int tokens, float (*results)[STRIP_ROWS]) {
    vec scaled[STRIP_ROWS][DOT_TOKENS] = {0};
    int64_t ahead = weights->ahead.bytes, run = 0;
    if (NARROW_PRODUCTS && kind == SPANS) {
        int64_t end = weights->runs / (SPAN / RUN) * sizeof(vec), groups = SPAN >> weights->column_shift,
                step = SPAN / RUN * weights->ahead.step;
        for (int64_t byte = 0, group = 0; byte < end; byte += sizeof(vec), group += groups, ahead += step)
            add_span(scaled, weights, height, byte, group, ahead, x, pitch, tokens);
        run = end / run_bytes(true);
    }
    while (run < weights->runs) {
        total sums[STRIP_ROWS][DOT_TOKENS] = {0};
        int64_t group = run >> weights->group_shift, end = (group + 1) << weights->group_shift;
        do {
            dot_run(sums, weights, height, kind, run++, ahead, x, pitch, tokens);
            ahead += weights->ahead.step;
        } while (kind == BYTES && run < end);
        UNROLLED
        for (int row = 0; row < height; row++) {
            UNROLLED
            for (int t = 0; t < tokens; t++)
                scaled[row][t] = vec_fma(total_value(&sums[row][t]),
                                         lane_scales(weights->scales[row], kind, group), scaled[row][t]);
        }
    }
    weights->ahead.bytes = ahead;
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int row = 0; row < height; row++)
            results[t][row] += vec_sum(scaled[row][t]);
    }
}

SPECIALIZED void dot_tiles(strip *weights, int height, run_kind kind, const lt_panels *input, int column,
                           float (*results)[STRIP_ROWS]) {
    for (int t = 0; t < input->tokens; t += DOT_TOKENS) {
        const float *x = input->data + t * input->pitch + column / COLUMNS_PER_FLOAT;
        int tokens = LT_MIN(DOT_TOKENS, input->tokens - t);
        if (tokens == 1)
            dot_tile(weights, height, kind, x, input->pitch, 1, results + t);
        else if (DOT_TOKENS > 2 && tokens == 2)
            dot_tile(weights, height, kind, x, input->pitch, 2, results + t);
        else if (DOT_TOKENS > 3 && tokens == 3)
            dot_tile(weights, height, kind, x, input->pitch, 3, results + t);
        else
            dot_tile(weights, height, kind, x, input->pitch, DOT_TOKENS, results + t);
    }
}

/* The scales of `groups` from (row, column). A strip is read so fast that a call for each row, with a scalar
 * tail, would leave memory idle for a tenth of the time. So the usual type is read in whole vectors. */
SPECIALIZED void load_scales(float *to, const lt_weight *weight, int row, int column, int64_t groups) {
    const char *from = lt_group_scale_at(weight, row, column);
    int64_t bytes = lt_array_bytes(weight->groups.dtype, groups);
    for (int64_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch(from + bytes + at + SCALES_AHEAD_BYTES);
    if (weight->groups.dtype == LT_BF16 &&
        from + bytes + sizeof(vec) <= lt_group_scale_at(weight, weight->rows, 0))
        for (int64_t i = 0; i < groups; i += LANES)
            vec_store(to + i, vec_load_as(from, LT_BF16, i));
    else
        lt_dequantize_scales(to, weight, row, column, (int)groups);
}

SPECIALIZED void begin_strip(strip *weights, int height, lt_weight_part part, int index, int column,
                             int tokens) {
    const lt_weight whole = *part.whole; /* a copy, which no store can change */
    int columns = LT_MIN(SCALE_BLOCK * whole.groups.size, whole.columns - column);
    weights->runs = columns / RUN;
    weights->ahead = lt_look_ahead(height, lt_array_bytes(whole.dtype, columns),
                                   lt_array_bytes(whole.dtype, RUN), lt_ceil_div(tokens, DOT_TOKENS));
    int64_t groups = lt_groups_in(&whole, columns);
    UNROLLED
    for (int i = 0; i < height; i++) {
        int row = part.first + lt_strip_row(part, height, index, i);
        weights->rows[i] = lt_weight_at(&whole, row, column);
        load_scales(weights->scales[i], &whole, row, column, groups);
        for (int group = 0; lt_has_zero_points(whole) && group < groups; group++)
            weights->zero_points[i][group] = (uint8_t)lt_take_zero_point(&weights->scales[i][group]);
    }
}

/* The strips' own prefetches skip the start of each stream, which in a short task is much of it. */
SPECIALIZED void prefetch_starts(lt_weight_part part, int height) {
    int64_t bytes =
        lt_array_bytes(part.whole->dtype, (int64_t)lt_strip_count(part, height) * part.whole->columns);
    for (int64_t at = 0; at < LT_MIN(bytes, STRIP_AHEAD_BYTES / height); at += CACHE_LINE)
        for (int i = 0; i < height; i++) {
            int row = part.first + lt_strip_row(part, height, 0, i);
            if (at < SCALES_AHEAD_BYTES + 2 * CACHE_LINE)
                __builtin_prefetch(lt_group_scale_at(part.whole, row, 0) + at);
            __builtin_prefetch(lt_weight_at(part.whole, row, 0) + at, 0, 2);
        }
}

SPECIALIZED void dot_strips(lt_weight_part part, int height, run_kind kind, const lt_panels *input,
                            const lt_panels *sums) {
    const lt_weight *whole = part.whole;
    strip weights = {.group_shift = __builtin_ctz((unsigned)LT_MAX(whole->groups.size / RUN, 1)),
                     .column_shift = __builtin_ctz((unsigned)whole->groups.size)};
    memcpy(weights.values, lt_nibble_values(whole->dtype), sizeof weights.values);
    if (kind == SPANS)
        prefetch_starts(part, height);
    for (int index = 0; index < lt_strip_count(part, height); index++) {
        float results[ROUNDED_NARROW_TOKENS][STRIP_ROWS] = {0};
        for (int column = 0; column < whole->columns; column += SCALE_BLOCK * whole->groups.size) {
            begin_strip(&weights, height, part, index, column, input->tokens);
            dot_tiles(&weights, height, kind, input, column, results);
        }
        for (int t = 0; t < input->tokens; t++)
            for (int i = 0; i < height; i++)
                *lt_panel_element(sums, t, lt_strip_row(part, height, index, i)) =
                    results[t][i] * *lt_panel_element(input, t, whole->columns);
    }
}

static void multiply_narrow(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    const lt_weight *whole = part.whole;
    if (whole->dtype == LT_INT8 && lt_strip_height(LT_INT8, input->tokens) != STRIP_ROWS)
        dot_strips(part, LOW_STRIP_ROWS, BYTES, input, sums);
    else if (whole->dtype == LT_INT8)
        dot_strips(part, STRIP_ROWS, BYTES, input, sums);
    else if (lt_reads_spans(whole))
        dot_strips(part, STRIP_ROWS, SPANS, input, sums);
    else if (lt_has_zero_points(*whole))
        dot_strips(part, STRIP_ROWS, NIBBLES_WITH_ZERO_POINTS, input, sums);
    else if (lt_is_nvfp4(*whole))
        dot_strips(part, STRIP_ROWS, NVFP4_NIBBLES, input, sums);
    else
        dot_strips(part, STRIP_ROWS, NIBBLES, input, sums);
}

/* Wide panels. */

/* TILE_ROWS rows of a weight, unpacked for up to DEPTH_BLOCK columns. Unsigned bytes take the front of a row.
 */
typedef struct tile {
    alignas(CACHE_LINE) code_int codes[TILE_ROWS][CODE_PITCH];
    float scales[TILE_ROWS][DEPTH_BLOCK / RUN];
    int groups, group_size;
} tile;

SPECIALIZED void store_unsigned(uint8_t *to, const char *from, const ivec *codes, bool nibbles) {
    code_int wide __attribute__((vector_size(RUN * sizeof(code_int))));
    uint8_t bytes __attribute__((vector_size(RUN)));
    memcpy(&wide, codes, sizeof wide);
    if (nibbles)
        bytes = __builtin_convertvector(wide, __typeof__(bytes));
    else
        memcpy(&bytes, from, sizeof bytes);
    bytes += BYTE_OFFSET;
    memcpy(to, &bytes, sizeof bytes);
}

/* Unpacks `count` columns from `first` of a row, which starts at `from`. */
SPECIALIZED void unpack_row(code_int *to, const char *from, int first, int count, const int8_t *values,
                            bool nibbles, bool to_bytes) {
    int64_t i = first;
    for (; to_bytes && !nibbles && i + (int64_t)sizeof(vec) <= first + count; i += sizeof(vec))
        vec_store((uint8_t *)to + i, (vec)((uvec)vec_load(from + i) ^ BYTE_OFFSET * 0x01010101u));
#pragma GCC unroll 4
    for (const char *run = from + i / RUN * run_bytes(nibbles); i < first + count;
         i += RUN, run += run_bytes(nibbles)) {
        ivec codes[RUN_VECTORS];
        load_run(codes, run, nibbles, values);
        if (to_bytes)
            store_unsigned((uint8_t *)to + i, run, codes, nibbles);
        else
            memcpy(to + i, codes, sizeof codes);
    }
}

SPECIALIZED void unpack_tile(tile *weights, lt_weight_part part, int first, int column, bool to_bytes) {
    const lt_weight *whole = part.whole;
    int depth = LT_MIN(DEPTH_BLOCK, whole->columns - column);
    weights->groups = (int)lt_groups_in(whole, depth);
    weights->group_size = whole->groups.size;
    int8_t values[16]; /* a copy, which no store can change */
    memcpy(values, lt_nibble_values(whole->dtype), sizeof values);
    for (int i = 0; i < TILE_ROWS; i++) {
        int row = part.first + LT_MIN(first + i, part.rows - 1);
        const char *from = lt_weight_at(whole, row, column);
        lt_dequantize_scales(weights->scales[i], whole, row, column, weights->groups);
        if (whole->dtype == LT_INT8)
            unpack_row(weights->codes[i], from, 0, depth, NULL, false, to_bytes);
        else if (!lt_has_zero_points(*whole))
            unpack_row(weights->codes[i], from, 0, depth, values, true, to_bytes);
        else
            for (int at = 0, size = whole->groups.size; at < depth; at += size)
                unpack_row(weights->codes[i], from, at, size,
                           values_less(lt_take_zero_point(&weights->scales[i][at / size])), true, to_bytes);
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
        memcpy(&lane, codes + row * CODE_PITCH, sizeof lane);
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

/* The tile for LT_AS_INT8 has TILE_ROWS sums: that many rows of one vector, or half as many of two. So their
 * scaled totals fit in registers too. Storing those after each run would take as long as its products. */
SPECIALIZED void sum_byte_run(ivec sums[TILE_ROWS], const char *bytes, const float *panel, int vectors) {
    UNROLLED
    for (int64_t i = 0; i < TILE_ROWS; i++)
        sums[i] = (ivec)vec_load(panel + (int64_t)BYTE_STEPS * PANEL_LANES + i % vectors * LANES);
#pragma GCC unroll 8
    for (int64_t step = 0; step < BYTE_STEPS; step++) {
        UNROLLED
        for (int64_t i = 0; i < TILE_ROWS; i++) {
            int32_t lane;
            memcpy(&lane, bytes + i / vectors * CODE_PITCH * sizeof(code_int) + 4 * step, sizeof lane);
            sums[i] = vec_dot_bytes(sums[i], (ivec){0} + lane,
                                    (ivec)vec_load(panel + step * PANEL_LANES + i % vectors * LANES));
        }
    }
}

/* results[row][lane] += the tile's rows from `first`, times the same columns of a panel. */
SPECIALIZED void add_byte_runs(const tile *weights, int64_t first, const float *panel, int vectors,
                               float *results, lt_prefetch_queue *queue) {
    const char **line = queue->lines + queue->next, **lines_end = queue->lines + queue->count;
    int shift = __builtin_ctz((unsigned)weights->group_size / RUN);
    vec totals[TILE_ROWS];
    UNROLLED
    for (int64_t i = 0; i < TILE_ROWS; i++)
        totals[i] = vec_load(results + (first + i / vectors) * PANEL_LANES + i % vectors * LANES);
    for (int64_t run = 0, runs = weights->groups << shift; run < runs; run++, panel += BYTE_RUN_FLOATS) {
        line = lt_prefetch_some(lt_prefetch_some(lt_prefetch_some(line, lines_end), lines_end), lines_end);
        ivec sums[TILE_ROWS];
        sum_byte_run(sums, (const char *)weights->codes[first] + run * RUN, panel, vectors);
        UNROLLED
        for (int64_t i = 0; i < TILE_ROWS; i++) {
            vec scale = vec_load(panel + (int64_t)(BYTE_STEPS + 1) * PANEL_LANES + i % vectors * LANES);
            totals[i] = vec_fma(__builtin_convertvector(sums[i], vec) * scale,
                                vec_splat(weights->scales[first + i / vectors][run >> shift]), totals[i]);
        }
    }
    UNROLLED
    for (int64_t i = 0; i < TILE_ROWS; i++)
        vec_store(results + (first + i / vectors) * PANEL_LANES + i % vectors * LANES, totals[i]);
    queue->next = (int)(line - queue->lines);
}

__attribute__((noinline)) static void multiply_byte_runs(const tile *weights, const float *panel, int tokens,
                                                         float *results, lt_prefetch_queue *queue) {
    if (tokens <= LANES)
        add_byte_runs(weights, 0, panel, 1, results, queue);
    else
        for (int64_t first = 0; first < TILE_ROWS; first += TILE_ROWS / PANEL_VECTORS)
            add_byte_runs(weights, first, panel, PANEL_VECTORS, results, queue);
}

/* The tile begins at (row, column). */
static void multiply_tile(const tile *weights, int row, int column, const lt_panels *input,
                          const lt_panels *sums, lt_prefetch_queue *queue) {
    int64_t group_floats = (int64_t)weights->group_size / COLUMNS_PER_FLOAT * PANEL_LANES;
    for (int t = 0; t < input->tokens; t += PANEL_LANES) {
        const float *panel = lt_panel_element(input, t, column / COLUMNS_PER_FLOAT);
        float *results = lt_panel_element(sums, t, row);
        if (!column) {
            UNROLLED
            for (int64_t i = 0; i < (int64_t)TILE_ROWS * PANEL_VECTORS; i++)
                vec_store(results + i * LANES, vec_splat(0));
        }
        if (NARROW_PRODUCTS && input->rounding == LT_AS_INT8)
            multiply_byte_runs(weights,
                               lt_panel_element(input, t, 0) + (int64_t)column / RUN * BYTE_RUN_FLOATS,
                               input->tokens - t, results, queue);
        else
            for (int64_t group = 0; group < weights->groups; group++)
                multiply_group(weights, group, panel + group * group_floats, input->tokens - t, results,
                               queue);
    }
}

static void multiply_wide(lt_weight_part part, const lt_panels *input, const lt_panels *sums) {
    tile weights;
    lt_prefetch_queue queue;
    lt_prefetch_first_tile(&queue, part, TILE_ROWS, DEPTH_BLOCK);
    for (int column = 0; column < part.whole->columns; column += DEPTH_BLOCK)
        for (int row = 0; row < part.rows; row += TILE_ROWS) {
            if (NARROW_PRODUCTS && input->rounding == LT_AS_INT8)
                unpack_tile(&weights, part, row, column, true);
            else
                unpack_tile(&weights, part, row, column, false);
            lt_prefetch_next_tile(&queue, part, row, column, TILE_ROWS, DEPTH_BLOCK);
            multiply_tile(&weights, row, column, input, sums, &queue);
        }
    for (int t = 0; input->rounding == LT_AS_INT16 && t < input->tokens; t += LANES) {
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
