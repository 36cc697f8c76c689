#include "kernels/cpu/panels.h"

#include "kernels/cpu/arrays.h"

_Static_assert((int)PANEL_LANES <= LT_CPU_TOKEN_PADDING && LT_CPU_TOKEN_BLOCK % PANEL_LANES == 0,
               "the scratch is planned for panels of at most 32 tokens");

/* Fills one vector of each column from `count` rows, at most LANES. Spare lanes repeat the last. */
static void pack_vectors(float *to, int columns, const lt_scaled_row *rows, int count, const float *gains) {
    const float *from[LANES];
    vec scales = {0};
    for (int lane = 0; lane < LANES; lane++) {
        from[lane] = rows[LT_MIN(lane, count - 1)].data;
        scales[lane] = rows[LT_MIN(lane, count - 1)].scale;
    }
    int64_t column = 0;
    for (; column <= columns - LANES; column += LANES) {
        vec square[LANES];
        UNROLLED
        for (int lane = 0; lane < LANES; lane++)
            square[lane] = vec_load(from[lane] + column);
        vec_transpose(square);
        UNROLLED
        for (int i = 0; i < LANES; i++)
            vec_store(to + (column + i) * PANEL_LANES, square[i] * scales * (gains ? gains[column + i] : 1));
    }
    for (; column < columns; column++)
        for (int lane = 0; lane < LANES; lane++)
            to[column * PANEL_LANES + lane] = from[lane][column] * scales[lane] * (gains ? gains[column] : 1);
}

void lt_pack(const lt_panels *panels, int columns, const lt_scaled_row *rows, const float *gains) {
    if (panels->lanes == 1)
        for (int t = 0; t < panels->tokens; t++)
            lt_scale(lt_panel_element(panels, t, 0), rows[t].data, columns, rows[t].scale, gains);
    else
        for (int t = 0; t < panels->tokens; t += LANES)
            pack_vectors(lt_panel_element(panels, t, 0), columns, rows + t, LT_MIN(LANES, panels->tokens - t),
                         gains);
}

static inline void put(float *to, vec x, float scale, int left, bool accumulate) {
    vec_store_up_to(to, accumulate ? vec_fma(x, vec_splat(scale), vec_load_up_to(to, left)) : x * scale,
                    left);
}

/* One square: the columns from `column`, of which `left` remain, for `count` rows. */
SPECIALIZED void unpack_square(const float *from, const lt_scaled_row *rows, int count, int64_t column,
                               int left, bool accumulate) {
    vec square[LANES];
    UNROLLED
    for (int64_t i = 0; i < LANES; i++)
        square[i] = vec_load(from + i * PANEL_LANES);
    vec_transpose(square);
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        if (lane < count)
            put(rows[lane].data + column, square[lane], rows[lane].scale, left, accumulate);
}

/* Stores that miss the cache overlap poorly, so this prefetches for the vector after, of the `count` rows
 * left. */
static void unpack_vectors(const float *from, int columns, const lt_scaled_row *rows, int count,
                           int first_column, bool accumulate) {
    for (int64_t column = 0; column < columns; column += LANES, from += (int64_t)LANES * PANEL_LANES) {
        for (int lane = LANES; lane < LT_MIN(count, 2 * LANES); lane++)
            __builtin_prefetch(rows[lane].data + first_column + column, 1);
        if (columns - column >= LANES)
            unpack_square(from, rows, count, first_column + column, LANES, accumulate);
        else
            unpack_square(from, rows, count, first_column + column, (int)(columns - column), accumulate);
    }
}

void lt_unpack(const lt_panels *panels, int columns, const lt_scaled_row *rows, int first_column,
               bool accumulate) {
    if (panels->lanes == 1)
        for (int t = 0; t < panels->tokens; t++)
            for (int i = 0; i < columns; i += LANES)
                put(rows[t].data + first_column + i, vec_load(lt_panel_element(panels, t, i)), rows[t].scale,
                    columns - i, accumulate);
    else
        for (int t = 0; t < panels->tokens; t += LANES)
            unpack_vectors(lt_panel_element(panels, t, 0), columns, rows + t, panels->tokens - t,
                           first_column, accumulate);
}
