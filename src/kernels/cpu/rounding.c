#include "kernels/cpu/rounded.h"

/* What a token's largest magnitude becomes: two digits can hold it, and a group's sum stays below 2^30. */
static const float LARGEST_INTEGER = 127 * 256;

/* Orders magnitudes by their bits, so that NaN is the largest. */
static ivec larger_magnitude(ivec largest, vec x) {
    ivec magnitude = (ivec)vec_abs(x);
    return (ivec)vec_select(magnitude > largest, (vec)magnitude, (vec)largest);
}

/* The floor keeps the reciprocal finite. */
static vec scale_for(ivec largest, float integer) {
    return (vec)larger_magnitude(largest, vec_splat(1e-30f)) / integer;
}

/* The column of a run, or of a span, of `length` that takes this place among its codes. */
static inline int column_at(int place, int length, bool nibbles) {
    int per_code = CODE_BITS / 4, codes = length / per_code;
    return nibbles ? place % codes * per_code + place / codes : place;
}

/* Stores DIGITS vectors, in which code i of each lane comes from x[i]. Returns their end. */
static inline float *store_codes(float *to, float x[CODES_PER_LANE][LANES], vec reciprocal) {
    const uint32_t mask = (1u << CODE_BITS) - 1, half = 1u << (CODE_BITS - 1);
    uvec digits[DIGITS] = {0};
    UNROLLED
    for (int i = 0; i < CODES_PER_LANE; i++) {
        uvec integer = (uvec)(vec_load(x[i]) * reciprocal + VEC_ROUNDER);
        UNROLLED
        for (int d = 0; d < DIGITS; d++) {
            digits[d] |= (integer & mask) << i * CODE_BITS;
            integer = (integer + half) >> CODE_BITS; /* a digit that reads as negative borrows */
        }
    }
    memcpy(to, digits, sizeof digits);
    return to + (int64_t)DIGITS * LANES;
}

static void round_wide(float *panel, int64_t columns, bool nibbles) {
    ivec largest[PANEL_VECTORS] = {0};
    for (int64_t i = 0; i < columns * PANEL_VECTORS; i += PANEL_VECTORS) {
        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++)
            largest[v] = larger_magnitude(largest[v], vec_load(panel + (i + v) * LANES));
    }
    vec reciprocals[PANEL_VECTORS];
    for (int v = 0; v < PANEL_VECTORS; v++) {
        vec_store(panel + (columns * PANEL_VECTORS + v) * LANES, scale_for(largest[v], LARGEST_INTEGER));
        reciprocals[v] = 1 / scale_for(largest[v], LARGEST_INTEGER);
    }
    float *to = panel;
    for (int64_t first = 0; first < columns; first += RUN) {
        float run[PANEL_VECTORS][RUN][LANES];
        for (int place = 0; place < RUN; place++) {
            const float *column = panel + (first + column_at(place, RUN, nibbles)) * PANEL_LANES;
            UNROLLED
            for (int64_t v = 0; v < PANEL_VECTORS; v++)
                vec_store(run[v][place], vec_load(column + v * LANES));
        }
        for (int place = 0; place < RUN; place += CODES_PER_LANE) {
            UNROLLED
            for (int v = 0; v < PANEL_VECTORS; v++)
                to = store_codes(to, &run[v][place], reciprocals[v]);
        }
    }
}

/* The columns from `first` to `end`, which are whole runs or spans of `length`. */
SPECIALIZED void round_columns(float *row, int first, int end, int length, bool nibbles, vec reciprocal) {
    for (float *to = row + first / 2; first < end; first += length) {
        float run[SPAN / CODES_PER_LANE / LANES][CODES_PER_LANE][LANES];
#pragma GCC unroll 128
        for (int place = 0; place < length; place++) {
            int lane = place / CODES_PER_LANE;
            run[lane / LANES][place % CODES_PER_LANE][lane % LANES] =
                row[first + column_at(place, length, nibbles)];
        }
        UNROLLED
        for (int v = 0; v < length / CODES_PER_LANE / LANES; v++)
            to = store_codes(to, run[v], reciprocal);
    }
}

static void round_narrow(float *row, const lt_weight *weight) {
    int columns = weight->columns, spanned = lt_reads_spans(weight) ? columns / SPAN * SPAN : 0;
    ivec by_lane = {0}, largest = {0};
    for (int i = 0; i < columns; i += LANES)
        by_lane = larger_magnitude(by_lane, vec_load(row + i));
    for (int lane = 0; lane < LANES; lane++)
        largest = larger_magnitude(largest, vec_splat(((vec)by_lane)[lane]));
    vec scale = scale_for(largest, LARGEST_INTEGER);
    row[columns] = scale[0];
    round_columns(row, 0, spanned, SPAN, true, 1 / scale);
    if (weight->dtype == LT_INT8)
        round_columns(row, 0, columns, RUN, false, 1 / scale);
    else
        round_columns(row, spanned, columns, RUN, true, 1 / scale);
}

/* One run of one vector of a wide panel. `to` may overlap it. */
SPECIALIZED void round_run_to_bytes(float *to, const float *from, bool nibbles) {
    ivec largest = {0}, sum = {0};
    for (int64_t i = 0; i < RUN; i++)
        largest = larger_magnitude(largest, vec_load(from + i * PANEL_LANES));
    vec scale = scale_for(largest, INT8_MAX), reciprocal = 1 / scale;
    uvec bytes[BYTE_STEPS] = {0};
#pragma GCC unroll RUN
    for (int place = 0; place < RUN; place++) {
        vec x = vec_load(from + (int64_t)column_at(place, RUN, nibbles) * PANEL_LANES);
        uvec code = (uvec)(x * reciprocal + VEC_ROUNDER) << 24;
        bytes[place / 4] |= code >> (24 - place % 4 * 8);
        sum += (ivec)code >> 24;
    }
    for (int64_t step = 0; step < BYTE_STEPS; step++)
        vec_store(to + step * PANEL_LANES, (vec)bytes[step]);
    vec_store(to + (int64_t)BYTE_STEPS * PANEL_LANES, (vec)(sum * -BYTE_OFFSET));
    vec_store(to + (int64_t)(BYTE_STEPS + 1) * PANEL_LANES, scale);
}

SPECIALIZED void round_to_bytes(float *panel, int tokens, int columns, bool nibbles) {
    for (int64_t run = 0; run < columns / RUN; run++)
        for (int t = 0; t < LT_MIN(tokens, PANEL_LANES); t += LANES)
            round_run_to_bytes(panel + run * BYTE_RUN_FLOATS + t, panel + run * RUN * PANEL_LANES + t,
                               nibbles);
}

void lt_round_panels(const lt_panels *panels, const lt_weight *weight) {
    bool nibbles = weight->dtype != LT_INT8, bytes = NARROW_PRODUCTS && panels->rounding == LT_AS_INT8;
    for (int t = 0; t < panels->tokens; t += panels->lanes) {
        float *panel = lt_panel_element(panels, t, 0);
        if (bytes && nibbles)
            round_to_bytes(panel, panels->tokens - t, weight->columns, true);
        else if (bytes)
            round_to_bytes(panel, panels->tokens - t, weight->columns, false);
        else if (panels->lanes > 1)
            round_wide(panel, weight->columns, nibbles);
        else
            round_narrow(panel, weight);
    }
}
