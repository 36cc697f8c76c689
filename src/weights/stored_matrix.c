#include "weights/stored_matrix.h"

#include "kernels/kernels.h"

#include <stdlib.h>

static int blocks_in(int elements) {
    return (int)lt_ceil_div(elements, LT_BLOCK);
}

static bool keeps_blocks(lt_weight_shard shard) {
    int cuts[] = {shard.first, shard.first + shard.idle, shard.first + shard.count};
    for (size_t i = 0; i < LT_COUNT(cuts); i++)
        if (cuts[i] % LT_BLOCK && cuts[i] != shard.total)
            return false;
    return true;
}

bool lt_stored_keeps_blocks(const lt_stored_matrix *matrix) {
    return keeps_blocks(matrix->rows) && keeps_blocks(matrix->columns);
}

static lt_weight_shard blocks_of(lt_weight_shard shard) {
    return (lt_weight_shard){blocks_in(shard.total), shard.first / LT_BLOCK, blocks_in(shard.count)};
}

lt_stored_matrix lt_stored_scales(const lt_stored_matrix *matrix) {
    return (lt_stored_matrix){matrix->scales, matrix->scale_dtype, blocks_of(matrix->rows),
                              blocks_of(matrix->columns)};
}

static int64_t block_of(const lt_stored_matrix *matrix, int64_t row, int64_t column) {
    return row / LT_BLOCK * blocks_in(matrix->columns.total) + column / LT_BLOCK;
}

float *lt_stored_find_scales(const lt_stored_matrix *matrix) {
    int rows = matrix->rows.total, columns = matrix->columns.total;
    size_t count = (size_t)blocks_in(rows) * (size_t)blocks_in(columns);
    float *scales = calloc(count, sizeof *scales);
    if (!scales)
        return NULL;
    for (int64_t row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++) {
            float *largest = &scales[block_of(matrix, row, column)];
            *largest = fmaxf(*largest, fabsf(lt_load(matrix->data, matrix->dtype, row * columns + column)));
        }
    for (size_t i = 0; i < count; i++)
        scales[i] = lt_block_scale(scales[i]);
    return scales;
}

void lt_stored_read(const lt_stored_matrix *matrix, int64_t row, int column, int count, float *values) {
    if (matrix->groups.columns) {
        lt_stored_dequantize(matrix, row, column, count, values);
        return;
    }
    const char *from =
        (const char *)matrix->data + lt_array_bytes(matrix->dtype, row * matrix->columns.total + column);
    if (matrix->dtype == LT_BF16) { /* the usual type gets a loop that is vectorised */
        for (int first = 0; first < count; first += LT_MIN_GROUP)
            for (int i = 0; i < LT_MIN_GROUP; i++)
                values[first + i] = lt_from_bf16(((const uint16_t *)from)[first + i]);
        return;
    }
    float scale =
        matrix->scales ? lt_load(matrix->scales, matrix->scale_dtype, block_of(matrix, row, column)) : 1;
    for (int i = 0; i < count; i++)
        values[i] = scale * lt_load(from, matrix->dtype, i);
}

static bool is_copied(const lt_stored_matrix *matrix, lt_dtype dtype) {
    return dtype == matrix->dtype && (dtype == LT_E4M3 || !matrix->scales);
}

static void convert_row(const lt_stored_matrix *matrix, int row, void *to, lt_dtype dtype) {
    const void *from = lt_stored_row(matrix, row);
    lt_weight_shard columns = matrix->columns;
    if (is_copied(matrix, dtype))
        memcpy(to, from, (size_t)columns.count * lt_dtype_bytes(dtype));
    else
        for (int i = 0; i < columns.count; i++) {
            float value = lt_load(from, matrix->dtype, i);
            if (matrix->scales) {
                float scale = lt_load(matrix->scales, matrix->scale_dtype,
                                      block_of(matrix, matrix->rows.first + row, columns.first + i));
                value = scale * (matrix->dtype == LT_E4M3 ? value : lt_from_e4m3(lt_to_e4m3(value / scale)));
            }
            lt_store(to, dtype, i, value);
        }
    memset(to, 0, (size_t)columns.idle * lt_dtype_bytes(dtype));
}

void lt_stored_convert(const lt_stored_matrix *matrix, int first, int rows, void *to, lt_dtype dtype) {
    size_t row_bytes = (size_t)matrix->columns.count * lt_dtype_bytes(dtype);
    if (is_copied(matrix, dtype) && lt_stored_is_contiguous(matrix))
        memcpy(to, lt_stored_row(matrix, first), (size_t)rows * row_bytes);
    else
        for (int i = 0; i < rows; i++)
            convert_row(matrix, first + i, (char *)to + (size_t)i * row_bytes, dtype);
}
