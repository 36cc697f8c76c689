/* Finds the tensors that hold a matrix, and tells its format by their names, types and shapes. */
#ifndef LT_WEIGHTS_STORED_LAYOUT_H
#define LT_WEIGHTS_STORED_LAYOUT_H

#include "checkpoint/weights.h"
#include "weights/stored_format.h"
#include "weights/stored_matrix.h"

typedef struct lt_tensor_search {
    const lt_weights *weights;
    const lt_stored_format *format;
    bool *used; /* gets what is found, by the index of its name; may be NULL */
} lt_tensor_search;

/* Whether the checkpoint has this matrix as codes. */
bool lt_is_narrow_matrix(const lt_weights *weights, const char *name);

/* `name` is that of the wide matrix, MODULE.weight. `matrix` comes with its rows and columns. */
latens_status lt_find_narrow_matrix(lt_tensor_search in, const char *name, lt_stored_matrix *matrix,
                                    latens_error *error);

/* What such a matrix would be, without its tensors. */
void lt_assume_narrow_matrix(const lt_scheme *scheme, lt_stored_matrix *matrix);

/* Whether a tensor calibrates activations, which kernels keep wide or scale by themselves. */
bool lt_is_activation_scale(const char *name);

#endif
