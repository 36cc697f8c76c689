/* A rank's part of a matrix in the checkpoint, and copying it to the device in another type. */
#ifndef LT_MODEL_STORED_MATRIX_H
#define LT_MODEL_STORED_MATRIX_H

#include "kernels/tensor.h"
#include "model/share.h"

typedef struct lt_stored_matrix {
    const void *data; /* the host's: [rows.total][columns.total] */
    lt_dtype dtype;
    lt_share rows, columns; /* idle columns read as zero */
    /* One for each block of the whole matrix, or NULL. If `dtype` is not LT_E4M3, elements are rounded to it
     * under these. */
    const void *scales;
    lt_dtype scale_dtype;
    int group; /* with a grouped type, there is instead a scale for each row and this many columns */
} lt_stored_matrix;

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

/* Values of the whole matrix, which is not grouped. They lie in one block, and `count` is a multiple of
 * LT_MIN_GROUP. */
void lt_stored_read(const lt_stored_matrix *matrix, int64_t row, int column, int count, float *values);

/* Writes the part densely, with its scales applied unless `dtype` is LT_E4M3. False without memory. */
bool lt_stored_upload(lt_device *device, const lt_stored_matrix *matrix, void *to, lt_dtype dtype);

#endif
