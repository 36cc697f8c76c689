#include "kernels/cpu/rounded.h"

/* What a token's largest magnitude becomes: two digits can hold it, and a group's sum stays below 2^30. */
static const float LARGEST_INTEGER = 127 * 256;

/* Orders magnitudes by their bits, so that NaN is the largest. */
static ivec larger_magnitude(ivec largest, vec x) {
    ivec magnitude = (ivec)vec_abs(x);
    return (ivec)vec_select(magnitude > largest, (vec)magnitude, (vec)largest);
}

/* The floor keeps the reciprocal finite. */
static vec scale_for(ivec largest) {
    return (vec)larger_magnitude(largest, vec_splat(1e-30f)) / LARGEST_INTEGER;
}

/* The column of a run that takes this place among its codes. */
static inline int column_at(int place, bool nibbles) {
    enum { PER_CODE = CODE_BITS / 4, CODES = RUN / PER_CODE };
    return nibbles ? place % CODES * PER_CODE + place / CODES : place;
}

/* Stores DIGITS vectors, in which code i of each lane comes from x[i]. Returns their end. */
static inline float *store_codes(float *to, float x[CODES_PER_LANE][LANES], vec reciprocal) {
    const vec rounder = vec_splat(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    const uint32_t mask = (1u << CODE_BITS) - 1, half = 1u << (CODE_BITS - 1);
    uvec digits[DIGITS] = {0};
    UNROLLED
    for (int i = 0; i < CODES_PER_LANE; i++) {
        uvec integer = (uvec)(vec_load(x[i]) * reciprocal + rounder);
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
        vec_store(panel + (columns * PANEL_VECTORS + v) * LANES, scale_for(largest[v]));
        reciprocals[v] = 1 / scale_for(largest[v]);
    }
    float *to = panel;
    for (int64_t first = 0; first < columns; first += RUN) {
        float run[PANEL_VECTORS][RUN][LANES];
        for (int place = 0; place < RUN; place++) {
            const float *column = panel + (first + column_at(place, nibbles)) * PANEL_LANES;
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

SPECIALIZED void round_narrow(float *row, int columns, bool nibbles) {
    ivec by_lane = {0}, largest = {0};
    for (int i = 0; i < columns; i += LANES)
        by_lane = larger_magnitude(by_lane, vec_load(row + i));
    for (int lane = 0; lane < LANES; lane++)
        largest = larger_magnitude(largest, vec_splat(((vec)by_lane)[lane]));
    vec scale = scale_for(largest);
    row[columns] = scale[0];
    float *to = row;
    for (int first = 0; first < columns; first += RUN) {
        float run[RUN_VECTORS][CODES_PER_LANE][LANES];
#pragma GCC unroll RUN
        for (int place = 0; place < RUN; place++) {
            int lane = place / CODES_PER_LANE;
            run[lane / LANES][place % CODES_PER_LANE][lane % LANES] = row[first + column_at(place, nibbles)];
        }
        UNROLLED
        for (int v = 0; v < RUN_VECTORS; v++)
            to = store_codes(to, run[v], 1 / scale);
    }
}

void lt_round_panels(const lt_panels *panels, const lt_weight *weight) {
    bool nibbles = weight->dtype != LT_INT8;
    for (int t = 0; t < panels->tokens; t += panels->lanes) {
        float *panel = lt_panel_element(panels, t, 0);
        if (panels->lanes > 1)
            round_wide(panel, weight->columns, nibbles);
        else if (nibbles)
            round_narrow(panel, weight->columns, true);
        else
            round_narrow(panel, weight->columns, false);
    }
}
