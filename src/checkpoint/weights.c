#include "checkpoint/weights.h"

#include "base/file.h"
#include "checkpoint/safetensors.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

typedef struct shard {
    char *path;
    lt_mapping mapping;
    struct stat opened; /* from just before it was mapped */
} shard;

struct lt_weights {
    char *source; /* the path of the index or of the only file */
    LT_VEC(shard) shards;
    lt_tensor_entries entries; /* by name */
    lt_arena arena;            /* names, and copies of tensors that their file does not align */
};

static int compare_names(const void *left, const void *right) {
    return strcmp(((const lt_tensor_entry *)left)->tensor.name,
                  ((const lt_tensor_entry *)right)->tensor.name);
}

static const lt_tensor_entry *find_entry(const lt_weights *weights, const char *name) {
    if (!weights->entries.count)
        return NULL;
    lt_tensor_entry key = {.tensor.name = name};
    return bsearch(&key, weights->entries.items, weights->entries.count, sizeof key, compare_names);
}

static latens_status add_shard(lt_weights *weights, const char *folder, const char *name,
                               latens_error *error) {
    if (!LT_VEC_PUSH(&weights->shards, (shard){0}))
        return LT_FAIL_MEMORY(error);
    shard *file = &weights->shards.items[weights->shards.count - 1];
    file->path = lt_path_join(folder, name);
    if (!file->path)
        return LT_FAIL_MEMORY(error);
    if (stat(file->path, &file->opened) != 0)
        return lt_file_error("open", file->path, error);
    LT_TRY(lt_file_map(file->path, &file->mapping, error));
    return lt_safetensors_parse(file->path, file->mapping.data, file->mapping.length, &weights->arena,
                                &weights->entries, error);
}

static latens_status sort_entries(lt_weights *weights, latens_error *error) {
    lt_tensor_entry *entries = weights->entries.items;
    if (weights->entries.count)
        qsort(entries, weights->entries.count, sizeof *entries, compare_names);
    for (size_t i = 1; i < weights->entries.count; i++)
        if (compare_names(&entries[i - 1], &entries[i]) == 0)
            return LT_FAIL(error, LATENS_INVALID, "tensor %s is stored twice, in %s and in %s",
                           entries[i].tensor.name, entries[i - 1].tensor.path, entries[i].tensor.path);
    return LATENS_OK;
}

/* Of a tensor that several shards hold, the index says which copy counts. */
static latens_status add_indexed_shard(lt_weights *weights, const char *folder, const lt_shard_index *index,
                                       const char *name, latens_error *error) {
    if (!lt_file_exists(folder, name))
        return LT_FAIL(error, LATENS_NOT_FOUND, "%s lists %s, which is missing: download it", weights->source,
                       name);
    lt_tensor_entries *entries = &weights->entries;
    size_t kept = entries->count;
    LT_TRY(add_shard(weights, folder, name, error));
    for (size_t i = kept; i < entries->count; i++) {
        const json_object *listed = lt_json_get(index->weight_map, entries->items[i].tensor.name);
        if (!listed || lt_json_is(listed, name))
            entries->items[kept++] = entries->items[i];
    }
    entries->count = kept;
    return LATENS_OK;
}

static latens_status open_sharded(lt_weights *weights, const char *folder, lt_shard_index *index,
                                  latens_error *error) {
    LT_TRY(lt_shard_index_load(folder, index, error));
    for (size_t i = 0; i < index->shards.count; i++)
        LT_TRY(add_indexed_shard(weights, folder, index, index->shards.items[i], error));
    LT_TRY(sort_entries(weights, error));
    json_object_object_foreach(index->weight_map, name, file) {
        if (!find_entry(weights, name))
            return LT_FAIL(error, LATENS_INVALID, "%s puts tensor %s in %s, which does not hold it",
                           weights->source, name, json_object_get_string(file));
    }
    return LATENS_OK;
}

static bool folder_has(const char *folder, const char *pattern) {
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    const struct dirent *entry;
    while ((entry = readdir(listing)) && fnmatch(pattern, entry->d_name, FNM_EXTMATCH) != 0)
        continue;
    bool found = entry != NULL;
    closedir(listing);
    return found;
}

static const char *explain_absence(const char *folder) {
    if (folder_has(folder, "model.safetensors?(.index.json)"))
        return "the entry of that name is a broken link or a folder";
    if (folder_has(folder, "*.safetensors"))
        return "its safetensors files need their index, or a single one needs that name";
    if (folder_has(folder, "*.@(bin|pt|pth|ckpt|pkl)"))
        return "its weights are a PyTorch pickle; load them with transformers and save them again with "
               "save_pretrained";
    if (folder_has(folder, "*.gguf"))
        return "its weights are a GGUF file; use the model's original checkpoint";
    return "download the weights, or use --load-format dummy";
}

/* Early writers did not pad the header, which leaves every tensor at an odd address. */
static latens_status align_tensors(lt_weights *weights, latens_error *error) {
    for (size_t i = 0; i < weights->entries.count; i++) {
        lt_stored_tensor *tensor = &weights->entries.items[i].tensor;
        if (weights->entries.items[i].is_foreign ||
            (uintptr_t)tensor->data % lt_dtype_bytes(tensor->dtype) == 0)
            continue;
        void *copy = lt_arena_alloc(&weights->arena, tensor->bytes, 1);
        if (!copy)
            return LT_FAIL_MEMORY(error);
        memcpy(copy, tensor->data, tensor->bytes);
        lt_weights_evict(weights, tensor);
        tensor->data = copy;
    }
    return LATENS_OK;
}

/* The names are the arena's own copies, and only get shorter. */
static latens_status lift_language_model(lt_weights *weights, latens_error *error) {
    static const char *const renames[][2] = {{"model.language_model.", "model."},
                                             {"model.visual.", "visual."}};
    bool renamed = false;
    for (size_t i = 0; i < weights->entries.count; i++)
        for (size_t r = 0; r < LT_COUNT(renames); r++) {
            const char **name = &weights->entries.items[i].tensor.name;
            size_t before = strlen(renames[r][0]), after = strlen(renames[r][1]);
            if (strncmp(*name, renames[r][0], before) != 0)
                continue;
            *name = memcpy((char *)*name + before - after, renames[r][1], after);
            renamed = true;
        }
    return renamed ? sort_entries(weights, error) : LATENS_OK;
}

static latens_status open_files(lt_weights *weights, const char *folder, latens_error *error) {
    bool single = lt_file_exists(folder, LT_SINGLE_FILE);
    if (!single && !lt_file_exists(folder, LT_INDEX_FILE))
        return LT_FAIL(error, LATENS_NOT_FOUND, "%s has no " LT_SINGLE_FILE " or " LT_INDEX_FILE ": %s",
                       folder, explain_absence(folder));
    weights->source = lt_path_join(folder, single ? LT_SINGLE_FILE : LT_INDEX_FILE);
    if (!weights->source)
        return LT_FAIL_MEMORY(error);
    if (single) {
        LT_TRY(add_shard(weights, folder, LT_SINGLE_FILE, error));
        LT_TRY(sort_entries(weights, error));
    } else {
        lt_shard_index index;
        latens_status status = open_sharded(weights, folder, &index, error);
        lt_shard_index_free(&index);
        LT_TRY(status);
    }
    LT_TRY(lift_language_model(weights, error));
    return align_tensors(weights, error);
}

latens_status lt_weights_open(const char *folder, lt_weights **weights, latens_error *error) {
    *weights = calloc(1, sizeof **weights);
    if (!*weights)
        return LT_FAIL_MEMORY(error);
    latens_status status = open_files(*weights, folder, error);
    if (status != LATENS_OK) {
        lt_weights_close(*weights);
        *weights = NULL;
    }
    return status;
}

void lt_weights_close(lt_weights *weights) {
    if (!weights)
        return;
    for (size_t i = 0; i < weights->shards.count; i++) {
        lt_file_unmap(&weights->shards.items[i].mapping);
        free(weights->shards.items[i].path);
    }
    free(weights->shards.items);
    free(weights->entries.items);
    lt_arena_free(&weights->arena);
    free(weights->source);
    free(weights);
}

size_t lt_weights_count(const lt_weights *weights) {
    return weights->entries.count;
}

const char *lt_weights_name(const lt_weights *weights, size_t index) {
    return weights->entries.items[index].tensor.name;
}

bool lt_weights_has(const lt_weights *weights, const char *name) {
    return find_entry(weights, name) != NULL;
}

void lt_weights_mark(const lt_weights *weights, const char *name, bool *marks) {
    const lt_tensor_entry *entry = marks ? find_entry(weights, name) : NULL;
    if (entry)
        marks[entry - weights->entries.items] = true;
}

bool lt_weights_find_any(const lt_weights *weights, const char *name, lt_stored_tensor *tensor) {
    const lt_tensor_entry *entry = find_entry(weights, name);
    if (entry)
        *tensor = entry->tensor;
    return entry != NULL;
}

latens_status lt_weights_find(const lt_weights *weights, const char *name, lt_stored_tensor *tensor,
                              latens_error *error) {
    const lt_tensor_entry *entry = find_entry(weights, name);
    if (!entry)
        return LT_FAIL(error, LATENS_NOT_FOUND, "%s has no tensor %s, which the config calls for",
                       weights->source, name);
    if (entry->is_foreign)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "%s: tensor %s is stored as %s: use a checkpoint in BF16, F16, F32 or F8_E4M3",
                       entry->tensor.path, name, entry->tensor.type);
    *tensor = entry->tensor;
    return LATENS_OK;
}

latens_status lt_weights_require_int64(const lt_weights *weights, const char *name, int64_t count,
                                       const char **data, latens_error *error) {
    const lt_tensor_entry *entry = find_entry(weights, name);
    if (!entry)
        return lt_weights_find(weights, name, &(lt_stored_tensor){0}, error);
    if (strcmp(entry->tensor.type, "I64") != 0 || entry->tensor.bytes != (size_t)count * sizeof(int64_t))
        return LT_FAIL(error, LATENS_INVALID, "%s: tensor %s must have %" PRId64 " elements of type I64",
                       entry->tensor.path, name, count);
    *data = entry->tensor.data;
    return LATENS_OK;
}

static void append_shape(lt_buffer *text, int rank, const int64_t *shape) {
    lt_buffer_puts(text, "[");
    for (int i = 0; i < rank; i++) {
        lt_buffer_puts(text, i ? ", " : "");
        if (shape[i] == LT_ANY_SIZE)
            lt_buffer_puts(text, "any");
        else
            lt_buffer_printf(text, "%" PRId64, shape[i]);
    }
    lt_buffer_puts(text, "]");
}

latens_status lt_stored_check_shape(const lt_stored_tensor *tensor, int rank, const int64_t *shape,
                                    latens_error *error) {
    bool matches = tensor->rank == rank;
    for (int i = 0; matches && i < rank; i++)
        matches = shape[i] == LT_ANY_SIZE || shape[i] == tensor->shape[i];
    if (matches)
        return LATENS_OK;
    lt_buffer text = {0};
    append_shape(&text, tensor->rank, tensor->shape);
    lt_buffer_puts(&text, ", but the config calls for ");
    append_shape(&text, rank, shape);
    latens_status status = text.failed ? LT_FAIL_MEMORY(error)
                                       : LT_FAIL(error, LATENS_INVALID, "%s: tensor %s has shape %s",
                                                 tensor->path, tensor->name, text.data);
    lt_buffer_free(&text);
    return status;
}

latens_status lt_weights_require(const lt_weights *weights, const char *name, int rank, const int64_t *shape,
                                 lt_stored_tensor *tensor, latens_error *error) {
    LT_TRY(lt_weights_find(weights, name, tensor, error));
    return lt_stored_check_shape(tensor, rank, shape, error);
}

void lt_weights_evict(const lt_weights *weights, const lt_stored_tensor *tensor) {
    lt_weights_evict_range(weights, (uintptr_t)tensor->data, (uintptr_t)tensor->data + tensor->bytes);
}

void lt_weights_evict_range(const lt_weights *weights, uintptr_t first, uintptr_t end) {
    for (size_t i = 0; i < weights->shards.count; i++) {
        const lt_mapping *file = &weights->shards.items[i].mapping;
        uintptr_t start = (uintptr_t)file->data, from = LT_MAX(first, start),
                  to = LT_MIN(end, start + file->length);
        if (from < to)
            lt_file_evict(file, file->data + (from - start), to - from);
    }
}

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* A file that was replaced counts too: other ranks may have opened the new one. */
latens_status lt_weights_check_unchanged(const lt_weights *weights, latens_error *error) {
    for (size_t i = 0; weights && i < weights->shards.count; i++) {
        const shard *file = &weights->shards.items[i];
        struct stat now;
        if (stat(file->path, &now) != 0 || now.st_size != file->opened.st_size ||
            !is_same_time(now.st_mtim, file->opened.st_mtim) ||
            !is_same_time(now.st_ctim, file->opened.st_ctim))
            return LT_FAIL(error, LATENS_IO,
                           "%s changed while it was being loaded; start again when it is complete",
                           file->path);
    }
    return LATENS_OK;
}
