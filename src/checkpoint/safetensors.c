#include "checkpoint/safetensors.h"

#include "base/file.h"
#include "base/json_reader.h"

#include <stdlib.h>

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000 /* the format's own limit */ };

typedef struct parser {
    const char *path;
    const char *payload; /* what follows the header */
    size_t payload_bytes;
    lt_arena *arena;
    lt_tensor_entries *entries;
} parser;

static latens_status read_type(parser *file, const json_object *fields, lt_tensor_entry *entry,
                               latens_error *error) {
    static const char *const names[] = {
        [LT_F32] = "F32", [LT_BF16] = "BF16", [LT_F16] = "F16", [LT_E4M3] = "F8_E4M3", [LT_E8M0] = "F8_E8M0"};
    const char *name;
    LT_TRY(lt_json_as_string(lt_json_get(fields, "dtype"), "dtype", &name, NULL, error));
    for (size_t i = 0; i < LT_COUNT(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            entry->tensor.dtype = (lt_dtype)i;
            entry->tensor.type = names[i];
            return LATENS_OK;
        }
    }
    entry->is_foreign = true;
    entry->tensor.type = lt_arena_strndup(file->arena, name, strlen(name));
    return entry->tensor.type ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status read_sizes(const json_object *fields, const char *key, size_t min_count,
                                size_t max_count, int64_t *sizes, int *count, latens_error *error) {
    const json_object *array = lt_json_get(fields, key);
    if (!json_object_is_type(array, json_type_array))
        return LT_FAIL_JSON(error, array, key, "an array");
    size_t length = json_object_array_length(array);
    if (length < min_count || length > max_count)
        return LT_FAIL(error, LATENS_INVALID, "'%s' cannot have %zu entries", key, length);
    for (size_t i = 0; i < length; i++)
        LT_TRY(lt_json_as_int64(json_object_array_get_idx(array, i), key, 0, INT64_MAX, &sizes[i], error));
    *count = (int)length;
    return LATENS_OK;
}

static latens_status check_bytes(const lt_stored_tensor *tensor, size_t element_bytes, latens_error *error) {
    size_t bytes = element_bytes;
    bool overflows = false;
    for (int i = 0; i < tensor->rank; i++)
        overflows |= __builtin_mul_overflow(bytes, tensor->shape[i], &bytes);
    if (overflows || bytes != tensor->bytes)
        return LT_FAIL(error, LATENS_INVALID, "its %zu bytes do not match its shape and type", tensor->bytes);
    return LATENS_OK;
}

static latens_status read_entry(parser *file, const json_object *fields, lt_tensor_entry *entry,
                                latens_error *error) {
    lt_stored_tensor *tensor = &entry->tensor;
    int64_t offsets[2] = {0};
    int offset_count;
    LT_TRY(read_type(file, fields, entry, error));
    LT_TRY(read_sizes(fields, "shape", 0, LT_MAX_RANK, tensor->shape, &tensor->rank, error));
    LT_TRY(read_sizes(fields, "data_offsets", 2, 2, offsets, &offset_count, error));
    if (offsets[1] < offsets[0])
        return LT_FAIL(error, LATENS_INVALID, "its bytes end before they start");
    if ((size_t)offsets[1] > file->payload_bytes)
        return LT_FAIL(error, LATENS_INVALID,
                       "it ends %zu bytes past the end of the file, which is truncated: download it again",
                       (size_t)offsets[1] - file->payload_bytes);
    tensor->data = file->payload + offsets[0];
    tensor->bytes = (size_t)(offsets[1] - offsets[0]);
    size_t element_bytes = !entry->is_foreign                    ? lt_dtype_bytes(tensor->dtype)
                           : lt_is_one_of(tensor->type, "I8|U8") ? 1
                           : strcmp(tensor->type, "I32") == 0    ? 4
                                                                 : 0; /* no matrix is made of the others */
    return element_bytes ? check_bytes(tensor, element_bytes, error) : LATENS_OK;
}

static latens_status add_entry(parser *file, const lt_buffer *name, const json_object *fields,
                               latens_error *error) {
    if (strlen(name->data) != name->length)
        return LT_FAIL(error, LATENS_INVALID, "a tensor's name contains NUL");
    lt_tensor_entry entry = {.tensor.path = file->path};
    latens_status status = read_entry(file, fields, &entry, error);
    if (status != LATENS_OK) {
        lt_error_prefix(error, "tensor %s", name->data);
        return status;
    }
    entry.tensor.name = lt_arena_strndup(file->arena, name->data, name->length);
    return entry.tensor.name && LT_VEC_PUSH(file->entries, entry) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status read_header(parser *file, const char *header, size_t length, latens_error *error) {
    lt_json_reader reader = lt_json_reader_of(header, length);
    lt_buffer name = {0};
    latens_status status = LATENS_OK;
    lt_json_enter(&reader, '{');
    while (status == LATENS_OK && lt_json_next_key(&reader, &name)) {
        json_object *fields = lt_json_read_value(&reader);
        if (!reader.fault && strcmp(name.data, "__metadata__") != 0)
            status = add_entry(file, &name, fields, error);
        json_object_put(fields);
    }
    lt_buffer_free(&name);
    return status == LATENS_OK ? lt_json_finish(&reader, error) : status;
}

static int compare_places(const void *left, const void *right) {
    const lt_stored_tensor *a = &((const lt_tensor_entry *)left)->tensor;
    const lt_stored_tensor *b = &((const lt_tensor_entry *)right)->tensor;
    if (a->data != b->data)
        return (const char *)a->data < (const char *)b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* The entries from `first` on must cover the payload exactly. */
static latens_status check_coverage(parser *file, size_t first, latens_error *error) {
    lt_tensor_entries *entries = file->entries;
    if (entries->count > first)
        qsort(entries->items + first, entries->count - first, sizeof *entries->items, compare_places);
    size_t covered = 0;
    for (size_t i = first; i < entries->count; i++) {
        const lt_stored_tensor *tensor = &entries->items[i].tensor;
        if (tensor->data != file->payload + covered)
            return LT_FAIL(error, LATENS_INVALID, "tensor %s does not start where the one before it ends",
                           tensor->name);
        covered += tensor->bytes;
    }
    if (covered != file->payload_bytes)
        return LT_FAIL(error, LATENS_INVALID, "%zu bytes follow the last tensor: download the file again",
                       file->payload_bytes - covered);
    return LATENS_OK;
}

/* What a file that is not safetensors appears to be, and the remedy. */
static const char *diagnose(const char *data, size_t length) {
    static const char pickle[] = "is a PyTorch pickle, not safetensors: load it with transformers and save "
                                 "it again with save_pretrained";
    if (length <= LENGTH_BYTES || memcmp(data + LENGTH_BYTES / 2, "\0\0\0\0{", 5) == 0)
        return "is truncated: download it again";
    if (memcmp(data, "GGUF", 4) == 0)
        return "is a GGUF file, not safetensors: use the model's original checkpoint";
    if (memcmp(data, "PK\3\4", 4) == 0) /* torch.save writes a zip archive */
        return pickle;
    if ((uint8_t)data[0] == 0x80 && data[1] >= 2 && data[1] <= 5)
        return pickle;
    if (data[0] == '<')
        return "is a web page, not safetensors: download it again";
    return "is not a safetensors file";
}

latens_status lt_safetensors_parse(const char *path, const char *data, size_t length, lt_arena *arena,
                                   lt_tensor_entries *entries, latens_error *error) {
    LT_TRY(lt_refuse_lfs_pointer(path, data, length, error));
    uint64_t header_bytes = 0;
    if (length > LENGTH_BYTES)
        memcpy(&header_bytes, data, LENGTH_BYTES);
    if (!header_bytes || header_bytes > MAX_HEADER_BYTES || header_bytes > length - LENGTH_BYTES)
        return LT_FAIL(error, LATENS_INVALID, "%s %s", path, diagnose(data, length));

    size_t payload_start = LENGTH_BYTES + header_bytes, first = entries->count;
    parser file = {path, data + payload_start, length - payload_start, arena, entries};
    latens_status status = read_header(&file, data + LENGTH_BYTES, header_bytes, error);
    if (status == LATENS_OK)
        status = check_coverage(&file, first, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", path);
    return status;
}

static latens_status list_shards(lt_shard_index *index, latens_error *error) {
    index->weight_map = lt_json_get(index->root, "weight_map");
    if (!json_object_is_type(index->weight_map, json_type_object))
        return LT_FAIL_JSON(error, index->weight_map, "weight_map", "an object");
    json_object_object_foreach(index->weight_map, tensor, value) {
        const char *shard;
        LT_TRY(lt_json_as_string(value, tensor, &shard, NULL, error));
        size_t known = index->shards.count; /* searched backwards, as neighbours tend to share a file */
        while (known && strcmp(index->shards.items[known - 1], shard) != 0)
            known--;
        if (known)
            continue;
        if (!lt_path_stays_inside(shard))
            return LT_FAIL(error, LATENS_INVALID, "tensor %s is in '%s', which is not inside the folder",
                           tensor, shard);
        if (!LT_VEC_PUSH(&index->shards, shard))
            return LT_FAIL_MEMORY(error);
    }
    return index->shards.count ? LATENS_OK : LT_FAIL(error, LATENS_INVALID, "'weight_map' is empty");
}

latens_status lt_shard_index_load(const char *folder, lt_shard_index *index, latens_error *error) {
    *index = (lt_shard_index){0};
    LT_TRY(lt_json_load(folder, LT_INDEX_FILE, &index->root, error));
    latens_status status = list_shards(index, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s/" LT_INDEX_FILE, folder);
    return status;
}

void lt_shard_index_free(lt_shard_index *index) {
    json_object_put(index->root);
    free(index->shards.items);
    *index = (lt_shard_index){0};
}
