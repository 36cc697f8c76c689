#include "kernels/cpu/weights.h"

#include "kernels/cpu/arrays.h"

const int8_t *lt_nibble_values(lt_dtype dtype) {
    static const int8_t int4[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    static const int8_t e2m1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return dtype == LT_INT4 ? int4 : e2m1;
}

/* Halved, to undo the doubling of the codes. */
static void widen_e8m0(float *to, const char *from, int count) {
    int i = 0;
    for (; i <= count - LANES; i += LANES)
        vec_store(to + i, (vec)((uvec)vec_load_bytes(from + i) << 24 >> 1) * 0.5f);
    for (; i < count; i++)
        to[i] = lt_load(from, LT_E8M0, i) * 0.5f;
}

void lt_widen_scales(float *to, const lt_weight *weight, int row, int column, int count) {
    const char *from = lt_group_scale_at(weight, row, column);
    if (weight->groups.dtype == LT_E8M0)
        widen_e8m0(to, from, count);
    else
        lt_widen(to, from, weight->groups.dtype, count);
}

static void widen_group(float *to, const lt_weight *weight, int row, int column) {
    const char *codes = lt_weight_at(weight, row, column);
    int8_t unpacked[LT_MAX_GROUP] = {0};
    if (weight->dtype != LT_INT8) {
        const int8_t *values = lt_nibble_values(weight->dtype);
        for (int i = 0; i < weight->groups.size; i += 2) {
            unpacked[i] = values[codes[i / 2] & 15];
            unpacked[i + 1] = values[(uint8_t)codes[i / 2] >> 4];
        }
        codes = (const char *)unpacked;
    }
    float scale;
    lt_widen_scales(&scale, weight, row, column, 1);
    for (int i = 0; i < weight->groups.size; i += LANES)
        vec_store(to + i, __builtin_convertvector(vec_load_bytes(codes + i), vec) * scale);
}

void lt_widen_weight(float *to, const lt_weight *weight, int row, int column, int count) {
    if (lt_dtype_is_grouped(weight->dtype)) {
        for (int i = 0; i < count; i += weight->groups.size)
            widen_group(to + i, weight, row, column + i);
    } else if (weight->dtype == LT_E4M3) {
        for (int run; count > 0; to += run, column += run, count -= run) {
            run = LT_MIN(count, LT_BLOCK - column % LT_BLOCK);
            lt_widen_e4m3(to, (const uint8_t *)lt_weight_at(weight, row, column), run,
                          lt_weight_scale(*weight, row, column));
        }
    } else {
        lt_widen(to, lt_weight_at(weight, row, column), weight->dtype, count);
    }
}

void lt_prefetch_block(lt_prefetch_queue *queue, lt_weight_part part, int first_row, int rows,
                       int first_column, int columns) {
    const lt_weight *weight = part.whole;
    columns = LT_MIN(columns, weight->columns - first_column);
    lt_prefetch_clear(queue);
    for (int row = first_row; columns > 0 && row < LT_MIN(first_row + rows, part.rows); row++) {
        lt_prefetch_add(queue, lt_weight_at(weight, part.first + row, first_column),
                        lt_array_bytes(weight->dtype, columns));
        if (lt_dtype_is_grouped(weight->dtype))
            lt_prefetch_add(queue, lt_group_scale_at(weight, part.first + row, first_column),
                            lt_array_bytes(weight->groups.dtype, lt_groups_in(weight, columns)));
    }
}
