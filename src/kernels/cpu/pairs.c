#include "kernels/cpu/pairs.h"

#if NARROW_PRODUCTS

enum { COLUMNS_AT_ONCE = 1024 }; /* of a weight; whole groups */

void lt_round_to_bf16(void *to, const float *from, int count) {
    for (int64_t i = 0; i < count; i += PAIR_GRAIN)
        vec_store((uint16_t *)to + i, vec_round_both(vec_load(from + i), vec_load(from + i + LANES)));
}

void lt_pair_panels(const lt_panels *panels, int columns) {
    for (int t = 0; t < panels->tokens; t += LT_MIN(panels->lanes, LANES)) {
        float *first = lt_panel_element(panels, t, 0);
        if (panels->lanes == 1)
            lt_round_to_bf16(first, first, columns);
        else
            for (int64_t i = 0; i < columns; i += 2)
                vec_store(first + i / 2 * PANEL_LANES,
                          vec_round_pairs(vec_load(first + i * PANEL_LANES),
                                          vec_load(first + (i + 1) * PANEL_LANES)));
    }
}

/* A byte's two nibbles make a pair. NVFP4 has two groups in a vector, and the other types at most one. */
static void nibbles_as_bf16(uint16_t *to, const lt_weight *weight, int row, int column, int count) {
    const ivec second_half = {0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};
    const char *codes = lt_weight_at(weight, row, column);
    vec values = __builtin_convertvector(vec_load_bytes(lt_nibble_values(weight->dtype)), vec);
    float scales[COLUMNS_AT_ONCE / LT_NVFP4_GROUP];
    lt_dequantize_scales(scales, weight, row, column, (int)lt_groups_in(weight, count));
    bool has_zero_points = lt_has_zero_points(*weight);
    int shift = __builtin_ctz((unsigned)weight->groups.size);
    for (int i = 0; i < count; i += PAIR_GRAIN) {
        float first = scales[i >> shift], second = scales[(i + LANES) >> shift];
        vec table = values;
        if (has_zero_points) {
            table += (float)(8 - lt_take_zero_point(&first));
            second = first;
        }
        vec scale = vec_select(second_half, vec_splat(second), vec_splat(first));
        ivec bytes = vec_load_bytes(codes + i / 2);
        vec_store(to + i,
                  vec_round_pairs(vec_look_up(table, bytes) * scale, vec_look_up(table, bytes >> 4) * scale));
    }
}

void lt_weight_as_bf16(void *to, const lt_weight *weight, int row, int column, int count) {
    uint16_t *rounded = to;
    if (weight->dtype == LT_BF16) {
        const uint16_t *stored = (const void *)lt_weight_at(weight, row, column);
        for (int i = 0; i < count; i += PAIR_GRAIN)
            vec_store(rounded + i, vec_load(stored + i));
        return;
    }
    for (int i = 0; i < count; i += COLUMNS_AT_ONCE) {
        float wide[COLUMNS_AT_ONCE];
        int now = LT_MIN(count - i, COLUMNS_AT_ONCE);
        if (weight->dtype == LT_F32) {
            lt_round_to_bf16(rounded + i, (const void *)lt_weight_at(weight, row, column + i), now);
        } else if (weight->dtype == LT_INT4 || weight->dtype == LT_E2M1) {
            nibbles_as_bf16(rounded + i, weight, row, column + i, now);
        } else {
            lt_dequantize_weight(wide, weight, row, column + i, now);
            lt_round_to_bf16(rounded + i, wide, now);
        }
    }
}

lt_operand lt_pair_rows(float *room, const float *rows, int64_t pitch, int count, int columns,
                        lt_rounding rounding) {
    bool transposed = rounding != LT_AS_TILES;
    lt_operand paired = {
        room, transposed ? lt_padded_columns(columns) : count / 2, transposed, columns, count / 2, rounding};
    for (int64_t first = 0; first < paired.depth; first += LANES)
        for (int64_t column = 0; column < columns; column += LANES) {
            const float *from = rows + 2 * first * pitch + column / 2;
            vec square[LANES];
            UNROLLED
            for (int64_t i = 0; i < LANES; i++)
                square[i] = vec_load_pairs(from + 2 * i * pitch, from + (2 * i + 1) * pitch);
            if (!transposed)
                vec_transpose(square);
            float *to = room + (transposed ? first * paired.pitch + column : column * paired.pitch + first);
            UNROLLED
            for (int64_t i = 0; i < LANES; i++)
                vec_store(to + i * paired.pitch, square[i]);
        }
    return paired;
}

#endif
