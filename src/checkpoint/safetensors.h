/* The safetensors format, and the index that spreads a checkpoint over several such files.
 *
 *     | header length: 8 bytes, little-endian | JSON header | the tensors' bytes, with no gaps | */
#ifndef LT_CHECKPOINT_SAFETENSORS_H
#define LT_CHECKPOINT_SAFETENSORS_H

#include "base/json.h"
#include "checkpoint/stored_tensor.h"

#define LT_SINGLE_FILE "model.safetensors"
#define LT_INDEX_FILE "model.safetensors.index.json"

typedef struct lt_tensor_entry {
    lt_stored_tensor tensor; /* `data` points into the file, and may not be aligned */
    bool is_foreign;         /* its type is no lt_dtype */
} lt_tensor_entry;

typedef LT_VEC(lt_tensor_entry) lt_tensor_entries;

/* Appends the tensors of the file whose content is `data`. Their names are allocated in `arena`. */
latens_status lt_safetensors_parse(const char *path, const char *data, size_t length, lt_arena *arena,
                                   lt_tensor_entries *entries, latens_error *error);

typedef struct lt_shard_index {
    json_object *root;
    json_object *weight_map;     /* from a tensor's name to its file's */
    LT_VEC(const char *) shards; /* distinct paths, none of which leaves the folder */
} lt_shard_index;

/* Free the index whatever this returns. */
latens_status lt_shard_index_load(const char *folder, lt_shard_index *index, latens_error *error);
void lt_shard_index_free(lt_shard_index *index);

#endif
