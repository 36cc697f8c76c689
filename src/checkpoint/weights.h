/* The tensors of a checkpoint: one safetensors file or an index of shards, mapped into memory. */
#ifndef LT_CHECKPOINT_WEIGHTS_H
#define LT_CHECKPOINT_WEIGHTS_H

#include "base/status.h"
#include "checkpoint/stored_tensor.h"

/* Immutable once open. */
typedef struct lt_weights lt_weights;

/* Checks every header against its file and the index, and reads no tensor. */
latens_status lt_weights_open(const char *folder, lt_weights **weights, latens_error *error);
void lt_weights_close(lt_weights *weights);

/* Names are in strcmp order. In a multimodal checkpoint of transformers' layout, those that begin
 * "model.language_model." begin "model." here, and "model.visual." is "visual.". */
size_t lt_weights_count(const lt_weights *weights);
const char *lt_weights_name(const lt_weights *weights, size_t index);
bool lt_weights_has(const lt_weights *weights, const char *name);

/* Sets the mark with this tensor's index, if there is such a tensor and `marks` is not NULL. */
void lt_weights_mark(const lt_weights *weights, const char *name, bool *marks);

/* Whatever its type. False if there is none. */
bool lt_weights_find_any(const lt_weights *weights, const char *name, lt_stored_tensor *tensor);

/* LATENS_NOT_FOUND when there is no such tensor, LATENS_UNSUPPORTED when its type is no lt_dtype. */
latens_status lt_weights_find(const lt_weights *weights, const char *name, lt_stored_tensor *tensor,
                              latens_error *error);

/* LT_ANY_SIZE matches any size. */
latens_status lt_stored_check_shape(const lt_stored_tensor *tensor, int rank, const int64_t *shape,
                                    latens_error *error);

/* lt_weights_find, and then that check. */
latens_status lt_weights_require(const lt_weights *weights, const char *name, int rank, const int64_t *shape,
                                 lt_stored_tensor *tensor, latens_error *error);

/* Fails if a file has changed since it was opened, so that what was read may be of two checkpoints. `weights`
 * may be NULL. */
latens_status lt_weights_check_unchanged(const lt_weights *weights, latens_error *error);

/* The `count` elements of an I64 vector, which may not be aligned. */
latens_status lt_weights_require_int64(const lt_weights *weights, const char *name, int64_t count,
                                       const char **data, latens_error *error);

/* Drops a tensor's pages from resident memory, for when it has been copied elsewhere. It stays readable. */
void lt_weights_evict(const lt_weights *weights, const lt_stored_tensor *tensor);
/* Drops from resident memory whatever the files have mapped between two addresses. */
void lt_weights_evict_range(const lt_weights *weights, uintptr_t first, uintptr_t end);

#endif
