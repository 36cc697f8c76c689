/* The codes, scales and zero points of a grouped matrix, however its checkpoint packs them. */
#include "weights/stored_matrix.h"

enum { WORD_BYTES = 4, WORD_NIBBLES = 8 };

/* Which nibble of its word a row has. */
static int nibble_of_row(const lt_stored_matrix *matrix, int64_t row) {
    int place = (int)(row % WORD_NIBBLES);
    return matrix->groups.packing == LT_PACKED_AWQ ? place / 2 + place % 2 * 4 : place;
}

static void gather_awq(const lt_stored_matrix *matrix, int64_t row, int column, int64_t bytes,
                       uint8_t *codes) {
    int nibble = nibble_of_row(matrix, row), shift = nibble % 2 * 4;
    int64_t pitch = matrix->rows.total / 2;
    const uint8_t *from =
        (const uint8_t *)matrix->data + column * pitch + row / WORD_NIBBLES * WORD_BYTES + nibble / 2;
    for (int64_t i = 0; i < bytes; i++, from += 2 * pitch)
        codes[i] = (uint8_t)((from[0] >> shift & 15) | from[pitch] >> shift << 4);
}

void lt_stored_codes(const lt_stored_matrix *matrix, int64_t row, int column, int count, uint8_t *codes) {
    const uint8_t *data = matrix->data;
    lt_dtype dtype = matrix->dtype;
    int64_t element = row * matrix->columns.total + column, bytes = lt_array_bytes(dtype, count);
    uint8_t flip = dtype == LT_INT4 ? 0x88 : 0x80;
    switch (matrix->groups.packing) {
    case LT_PACKED_AS_KERNELS:
        memcpy(codes, data + lt_array_bytes(dtype, element), (size_t)bytes);
        break;
    case LT_PACKED_SIGN_FLIPPED:
        for (int64_t i = 0, first = lt_array_bytes(dtype, element); i < bytes; i++)
            codes[i] = data[first + i] ^ flip;
        break;
    case LT_PACKED_IN_BYTES:
        for (int64_t i = 0; i < bytes; i++)
            codes[i] = (uint8_t)(((data[element + 2 * i] & 15) | data[element + 2 * i + 1] << 4) ^ flip);
        break;
    case LT_PACKED_GPTQ:
        flip = dtype == LT_INT8 ? flip : 0;
        for (uint64_t i = 0, at = (uint64_t)lt_array_bytes(dtype, column); i < (uint64_t)bytes; i++, at++)
            codes[i] = data[(at / WORD_BYTES * (uint64_t)matrix->rows.total + (uint64_t)row) * WORD_BYTES +
                            at % WORD_BYTES] ^
                       flip;
        break;
    case LT_PACKED_AWQ:
        gather_awq(matrix, row, column, bytes, codes);
        break;
    }
}

/* An element's index in an array with `rows` rows and an entry for each group of columns. */
static int64_t index_of(const lt_stored_matrix *matrix, int64_t rows, int64_t row, int column) {
    int group = column / matrix->groups.columns;
    return lt_stored_is_transposed(matrix)
               ? group * rows + row
               : row * lt_ceil_div(matrix->columns.total, matrix->groups.columns) + group;
}

const void *lt_stored_scale(const lt_stored_matrix *matrix, int64_t row, int column) {
    int64_t index = index_of(matrix, matrix->rows.total, row / matrix->groups.rows, column);
    return (const char *)matrix->scales + lt_array_bytes(matrix->scale_dtype, index);
}

int lt_stored_zero_point(const lt_stored_matrix *matrix, int64_t row, int column) {
    if (!matrix->groups.zero_points)
        return 8;
    int64_t word =
        index_of(matrix, lt_ceil_div(matrix->rows.total, WORD_NIBBLES), row / WORD_NIBBLES, column);
    int nibble = nibble_of_row(matrix, row);
    int byte = ((const uint8_t *)matrix->groups.zero_points)[word * WORD_BYTES + nibble / 2];
    return ((byte >> nibble % 2 * 4) + matrix->groups.zero_point_offset) & 15;
}

void lt_stored_dequantize(const lt_stored_matrix *matrix, int64_t row, int column, int count, float *values) {
    int group = matrix->groups.columns, pair = matrix->dtype >= LT_INT4 ? 2 : 1;
    for (int end = column + count, run; column < end; column += run, values += run) {
        run = LT_MIN(LT_MIN(end - column, group - column % group), LT_MAX_GROUP);
        uint8_t codes[LT_MAX_GROUP + 2];
        int skipped = column % pair;
        lt_stored_codes(matrix, row, column - skipped, (int)lt_round_up(skipped + run, pair), codes);
        float scale = lt_load(lt_stored_scale(matrix, row, column), matrix->scale_dtype, 0) *
                      matrix->groups.matrix_scale,
              offset = (float)(8 - lt_stored_zero_point(matrix, row, column));
        for (int i = 0; i < run; i++)
            values[i] = (lt_load_code(codes, matrix->dtype, skipped + i) + offset) * scale;
    }
}
