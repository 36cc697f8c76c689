#include "kernels/cpu/weights.h"

#include "kernels/cpu/arrays.h"

const int8_t *lt_nibble_values(lt_dtype dtype) {
    static const int8_t int4[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    static const int8_t e2m1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return dtype == LT_INT4 ? int4 : e2m1;
}

static void dequantize_e8m0(float *to, const char *from, int count, float factor) {
    int i = 0;
    for (; i <= count - LANES; i += LANES)
        vec_store(to + i, (vec)((uvec)vec_load_bytes(from + i) << 24 >> 1) * factor);
    for (; i < count; i++)
        to[i] = lt_load(from, LT_E8M0, i) * factor;
}

void lt_dequantize_scales(float *to, const lt_weight *weight, int row, int column, int count) {
    const char *from = lt_group_scale_at(weight, row, column);
    float factor = weight->dtype == LT_E2M1 ? 0.5f : 1; /* to undo the doubling of the codes */
    if (lt_is_nvfp4(*weight)) {
        factor *= lt_load((const char *)weight->groups.scales + lt_matrix_scale_offset(*weight), LT_F32, 0);
        int i = 0;
        for (; i <= count - LANES; i += LANES)
            vec_store(to + i, vec_abs(vec_load_e4m3(from + i)) * E4M3_SHRINK * factor);
        for (; i < count; i++)
            to[i] = fabsf(lt_load(from, LT_E4M3, i)) * factor;
    } else if (weight->groups.dtype == LT_E8M0) {
        dequantize_e8m0(to, from, count, factor);
    } else {
        lt_dequantize(to, from, weight->groups.dtype, count);
    }
}

/* `count` columns of whole groups, at most GROUPED_AT_ONCE. */
enum { GROUPED_AT_ONCE = 512 };

static void dequantize_groups(float *to, const lt_weight *weight, int row, int column, int count) {
    const char *codes = lt_weight_at(weight, row, column);
    int size = weight->groups.size, groups = count / size;
    float scales[GROUPED_AT_ONCE / LT_NVFP4_GROUP];
    int8_t unpacked[GROUPED_AT_ONCE] = {0};
    lt_dequantize_scales(scales, weight, row, column, groups);
    if (weight->dtype >= LT_INT4) {
        const int8_t *values = lt_nibble_values(weight->dtype);
        for (int i = 0; i < count; i += 2) {
            unpacked[i] = values[codes[i / 2] & 15];
            unpacked[i + 1] = values[(uint8_t)codes[i / 2] >> 4];
        }
        codes = (const char *)unpacked;
    }
    for (int group = 0; group < groups; group++, to += size, codes += size) {
        float scale = scales[group];
        int shift = lt_has_zero_points(*weight) ? 8 - lt_take_zero_point(&scale) : 0;
        if (weight->dtype == LT_E4M3_CODE)
            lt_dequantize_e4m3(to, (const uint8_t *)codes, size, scale);
        else
            for (int i = 0; i < size; i += LANES)
                vec_store(to + i, __builtin_convertvector(vec_load_bytes(codes + i) + shift, vec) * scale);
    }
}

void lt_dequantize_weight(float *to, const lt_weight *weight, int row, int column, int count) {
    if (lt_dtype_is_grouped(weight->dtype)) {
        for (int i = 0; i < count; i += GROUPED_AT_ONCE)
            dequantize_groups(to + i, weight, row, column + i, LT_MIN(count - i, GROUPED_AT_ONCE));
    } else if (weight->dtype == LT_E4M3) {
        for (int run; count > 0; to += run, column += run, count -= run) {
            run = LT_MIN(count, LT_BLOCK - column % LT_BLOCK);
            lt_dequantize_e4m3(to, (const uint8_t *)lt_weight_at(weight, row, column), run,
                               lt_weight_scale(*weight, row, column));
        }
    } else {
        lt_dequantize(to, lt_weight_at(weight, row, column), weight->dtype, count);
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
