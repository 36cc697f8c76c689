/* A rank's part of a matrix in a grouped format, which the checkpoint has or which is made on the way.
 *
 * Groups are always those of the whole matrix, so every element has the same value however ranks divide it.
 * A part that cuts groups gets smaller ones that repeat their scales, or else a wide type. */
#ifndef LT_WEIGHTS_GROUPED_MATRIX_H
#define LT_WEIGHTS_GROUPED_MATRIX_H

#include "weights/stored_matrix.h"

typedef struct lt_grouped_matrix {
    lt_stored_matrix stored;     /* quantised unless its type is `dtype` */
    lt_dtype dtype, scale_dtype; /* as kernels get them */
    int group;                   /* columns under one scale */
} lt_grouped_matrix;

/* A matrix that is stored in groups and keeps its codes. */
lt_grouped_matrix lt_grouped_as_stored(lt_stored_matrix stored);

/* The size of the groups in which kernels can take the part, or 0 if they cannot. */
int lt_grouped_part_size(const lt_grouped_matrix *matrix);

/* Where the part's next rows go, in host memory. */
typedef struct lt_grouped_band {
    int first_row, rows;
    lt_dtype dtype; /* the matrix's, or a wide one */
    void *data, *scales;
} lt_grouped_band;

void lt_grouped_convert(const lt_grouped_matrix *matrix, lt_grouped_band band);

#endif
