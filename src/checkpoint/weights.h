/* The tensors of a checkpoint: one safetensors file or an index of shards, mapped into memory. */
#ifndef LT_CHECKPOINT_WEIGHTS_H
#define LT_CHECKPOINT_WEIGHTS_H

#include "base/dtype.h"
#include "base/status.h"

enum { LT_MAX_RANK = 8, LT_ANY_SIZE = -1 };

/* All pointers live as long as the lt_weights. */
typedef struct lt_stored_tensor {
    const char *name, *path;
    const void *data; /* read-only, row-major, aligned to the element's size */
    size_t bytes;
    lt_dtype dtype;
    int rank;
    int64_t shape[LT_MAX_RANK];
} lt_stored_tensor;

/* Immutable once open. */
typedef struct lt_weights lt_weights;

/* Checks every header against its file and the index, and reads no tensor. */
latens_status lt_weights_open(const char *folder, lt_weights **weights, latens_error *error);
void lt_weights_close(lt_weights *weights);

/* Names are in strcmp order. */
size_t lt_weights_count(const lt_weights *weights);
const char *lt_weights_name(const lt_weights *weights, size_t index);
bool lt_weights_has(const lt_weights *weights, const char *name);

/* LATENS_NOT_FOUND when there is no such tensor, LATENS_UNSUPPORTED when its type is no lt_dtype. */
latens_status lt_weights_find(const lt_weights *weights, const char *name, lt_stored_tensor *tensor,
                              latens_error *error);

/* Also checks the shape, in which LT_ANY_SIZE matches any size. */
latens_status lt_weights_require(const lt_weights *weights, const char *name, int rank, const int64_t *shape,
                                 lt_stored_tensor *tensor, latens_error *error);

/* Drops a tensor's pages from resident memory, for when it has been copied elsewhere. It stays readable. */
void lt_weights_evict(const lt_weights *weights, const lt_stored_tensor *tensor);

#endif
