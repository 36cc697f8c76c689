/* A rank's part of a matrix in the checkpoint, and copying it in another type. */
#ifndef LT_WEIGHTS_STORED_MATRIX_H
#define LT_WEIGHTS_STORED_MATRIX_H

#include "kernels/tensor.h"
#include "weights/shard.h"

/* A word is an int32, filled from its lowest bits. Unless it says otherwise, a packing has 4-bit integers
 * plus 8 and 8-bit ones plus 128. */
typedef enum lt_packing {
    LT_PACKED_AS_KERNELS,   /* [rows][columns], as base/dtype.h has the type */
    LT_PACKED_SIGN_FLIPPED, /* the same with each code's top bit flipped: 4 bits in two's complement, 8 plus
                               128 */
    LT_PACKED_IN_BYTES,     /* [rows][columns]: 4-bit integers, each in a byte of two's complement */
    LT_PACKED_GPTQ,         /* [words of columns][rows], with scales [groups][rows] */
    LT_PACKED_AWQ           /* [columns][words of rows 0 2 4 6 1 3 5 7], with scales [groups][rows] */
} lt_packing;

/* An element is (code - zero point) * scale * matrix_scale. */
typedef struct lt_stored_groups {
    lt_packing packing;
    int columns,
        rows; /* under one scale; those at the edges may be fewer. 0 in a matrix that is not grouped */
    /* 4 bits for each scale, in words of eight rows, or NULL: [words][groups], or [groups][words] beside
     * scales that are transposed. AWQ orders their rows as it does those of the codes. */
    const void *zero_points;
    int zero_point_offset; /* is added to each, modulo 16 */
    float matrix_scale;
} lt_stored_groups;

typedef struct lt_stored_matrix {
    const void *data; /* the host's: [rows.total][columns.total] */
    lt_dtype dtype;
    lt_weight_shard rows, columns; /* idle columns read as zero */
    /* One for each block of the whole matrix, or NULL. If `dtype` is not LT_E4M3, elements are rounded to it
     * under these. */
    const void *scales;
    lt_dtype scale_dtype;
    lt_stored_groups groups; /* with a grouped type, this says instead what `data` and `scales` hold */
    bool becomes_fp8;        /* it is wide, and will be rounded to FP8 */
} lt_stored_matrix;

/* Whether its codes and scales are stored with columns first. */
static inline bool lt_stored_is_transposed(const lt_stored_matrix *matrix) {
    return matrix->groups.packing >= LT_PACKED_GPTQ;
}

static inline const void *lt_stored_row(const lt_stored_matrix *matrix, int row) {
    int64_t first = (int64_t)(matrix->rows.first + row) * matrix->columns.total + matrix->columns.first;
    return (const char *)matrix->data + lt_array_bytes(matrix->dtype, first);
}

/* Whether the part is one run of bytes, to be used as it is. */
static inline bool lt_stored_is_contiguous(const lt_stored_matrix *matrix) {
    return matrix->columns.count == matrix->columns.total && !matrix->columns.idle;
}

/* Whether the part consists of whole blocks of FP8 scales. */
bool lt_stored_keeps_blocks(const lt_stored_matrix *matrix);

/* The scales of such a part. */
lt_stored_matrix lt_stored_scales(const lt_stored_matrix *matrix);

/* The fp32 scales that `quantize` would give the whole matrix. The caller frees them; NULL without memory. */
float *lt_stored_find_scales(const lt_stored_matrix *matrix);

/* Values of the whole matrix. They lie in one block, and `count` is a multiple of LT_MIN_GROUP. */
void lt_stored_read(const lt_stored_matrix *matrix, int64_t row, int column, int count, float *values);

/* Writes some rows of the part densely to host memory, with their scales applied unless `dtype` is LT_E4M3.
 */
void lt_stored_convert(const lt_stored_matrix *matrix, int first, int rows, void *to, lt_dtype dtype);

/* The functions below read a grouped matrix. */

/* Writes `count` codes of the whole matrix as kernels have them. With 4 bits, `column` and `count` are even.
 */
void lt_stored_codes(const lt_stored_matrix *matrix, int64_t row, int column, int count, uint8_t *codes);

/* The bytes of an element's scale. */
const void *lt_stored_scale(const lt_stored_matrix *matrix, int64_t row, int column);

/* The stored code that stands for zero in an LT_INT4 element's group. */
int lt_stored_zero_point(const lt_stored_matrix *matrix, int64_t row, int column);

/* The values of any run of a row of the whole matrix. */
void lt_stored_dequantize(const lt_stored_matrix *matrix, int64_t row, int column, int count, float *values);

#endif
