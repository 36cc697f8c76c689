/* Finds NaN and infinity in narrow weights and their scales. Kernels widen these by moving bits, which turns
 * such a code into an ordinary number, so a damaged checkpoint would give wrong answers and no error. */
#ifndef LT_WEIGHTS_FINITE_H
#define LT_WEIGHTS_FINITE_H

#include "checkpoint/weights.h"
#include "weights/stored_matrix.h"

/* Whether no element is NaN or infinite. `data` may have any alignment, and `dtype` be any. */
bool lt_all_finite(const void *data, lt_dtype dtype, size_t count);

/* Looks at some rows of the part and at their scales, and at nothing else of the tensors. Returns an address
 * in a tensor that has such an element, or NULL. A wide matrix is left alone unless it `becomes_fp8`. */
const void *lt_stored_find_non_finite(const lt_stored_matrix *matrix, int first, int rows);

/* The error that names the tensor at this address. */
latens_status lt_fail_non_finite(const lt_weights *weights, const void *address, latens_error *error);

#endif
