/* One tensor of a checkpoint, as its file has it. */
#ifndef LT_CHECKPOINT_STORED_TENSOR_H
#define LT_CHECKPOINT_STORED_TENSOR_H

#include "base/dtype.h"

enum { LT_MAX_RANK = 8, LT_ANY_SIZE = -1 };

/* All pointers live as long as the lt_weights. */
typedef struct lt_stored_tensor {
    const char *name, *path;
    const char *type; /* as the file names it, such as "BF16" or "I32" */
    const void *data; /* read-only and row-major; aligned to the element's size if the type is an lt_dtype */
    size_t bytes;
    lt_dtype dtype; /* if the type is one */
    int rank;
    int64_t shape[LT_MAX_RANK];
} lt_stored_tensor;

#endif
