#include "model/loader.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum { MAX_NAME = 192, CONVERTED_AT_ONCE = 1 << 22 };

/* Reserves device memory. NULL in the first pass. */
static void *place(lt_loader *loader, size_t bytes) {
    if (!loader->in_run)
        loader->placed_bytes = lt_device_align(loader->placed_bytes);
    loader->placed_bytes += bytes;
    loader->bytes += bytes;
    return loader->memory && lt_loader_ok(loader) ? loader->memory + loader->placed_bytes - bytes : NULL;
}

void lt_loader_begin_run(lt_loader *loader) {
    place(loader, 0);
    loader->in_run = true;
}

void lt_loader_end_run(lt_loader *loader) {
    loader->in_run = false;
}

void lt_loader_skip(lt_loader *loader, const char *name) {
    size_t low = 0, high = loader->used ? lt_weights_count(loader->weights) : 0;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        int order = strcmp(name, lt_weights_name(loader->weights, middle));
        if (order == 0) {
            loader->used[middle] = true;
            return;
        }
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
}

static void upload_converted(lt_loader *loader, char *to, lt_dtype dtype, const lt_stored_tensor *tensor) {
    size_t count = tensor->bytes / lt_dtype_bytes(tensor->dtype), size = lt_dtype_bytes(dtype);
    void *piece = malloc(LT_MIN(count, CONVERTED_AT_ONCE) * size);
    if (!piece) {
        (void)LT_FAIL_MEMORY(&loader->failure);
        return;
    }
    for (size_t first = 0; first < count; first += CONVERTED_AT_ONCE) {
        size_t length = LT_MIN(count - first, CONVERTED_AT_ONCE);
        for (size_t i = 0; i < length; i++)
            lt_store(piece, dtype, (int64_t)i, lt_load(tensor->data, tensor->dtype, (int64_t)(first + i)));
        loader->device->ops->upload(loader->device, to + first * size, piece, length * size);
    }
    free(piece);
}

static const void *copy_tensor(lt_loader *loader, const lt_stored_tensor *tensor, lt_dtype dtype) {
    void *to = place(loader, tensor->bytes / lt_dtype_bytes(tensor->dtype) * lt_dtype_bytes(dtype));
    if (!to)
        return NULL;
    if (dtype == tensor->dtype)
        loader->device->ops->upload(loader->device, to, tensor->data, tensor->bytes);
    else
        upload_converted(loader, to, dtype, tensor);
    if (tensor->bytes >= LT_MIB) {
        lt_weights_evict(loader->weights, tensor);
        lt_progress(loader->observer, "Loading weights", loader->bytes, loader->total_bytes);
    }
    return to;
}

static const void *make_dummy(lt_loader *loader, const char *name, size_t count, lt_dtype dtype, float mean,
                              float deviation) {
    void *to = place(loader, count * lt_dtype_bytes(dtype));
    if (!to)
        return NULL;
    uint64_t seed = XXH3_64bits_withSeed(name, strlen(name), loader->seed);
    lt_device_kernels(loader->device)
        ->fill_random((lt_exec){.device = loader->device}, to, dtype, count, seed, mean, deviation);
    lt_progress(loader->observer, "Loading weights", loader->bytes, loader->total_bytes);
    return to;
}

lt_weight lt_load_matrix(lt_loader *loader, lt_matrix_request request, const char *name, ...) {
    char full_name[MAX_NAME];
    size_t length = (size_t)snprintf(full_name, sizeof full_name, "%s", loader->prefix);
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(full_name + length, sizeof full_name - length, name, arguments);
    va_end(arguments);

    lt_weight weight = {NULL, loader->assumed_dtype, request.rows, request.columns};
    lt_stored_tensor tensor;
    if (loader->weights) {
        const int64_t shape[] = {request.rows, request.columns};
        if (!lt_loader_ok(loader) ||
            lt_weights_require(loader->weights, full_name, 2, shape, &tensor, &loader->failure) != LATENS_OK)
            return weight;
        lt_loader_skip(loader, full_name);
        weight.dtype = tensor.dtype;
    }
    if (loader->target.dtype == LT_BF16 && !request.exact)
        weight.dtype = LT_BF16;

    if (!loader->weights) {
        float deviation = (request.gain > 0 ? request.gain : 1) / sqrtf((float)request.columns);
        size_t count = (size_t)request.rows * (size_t)request.columns;
        weight.data = make_dummy(loader, full_name, count, weight.dtype, 0, deviation);
    } else if (loader->target.kind == LT_DEVICE_CPU) {
        weight.data = tensor.data;
        loader->bytes += tensor.bytes;
    } else {
        weight.data = copy_tensor(loader, &tensor, weight.dtype);
    }
    return weight;
}

static const float *load_vector(lt_loader *loader, int count, float mean, float deviation, const char *name,
                                const char *suffix) {
    char full_name[MAX_NAME];
    snprintf(full_name, sizeof full_name, "%s%s%s", loader->prefix, name, suffix);
    if (!loader->weights)
        return make_dummy(loader, full_name, (size_t)count, LT_F32, mean, deviation);
    lt_stored_tensor tensor;
    if (!lt_loader_ok(loader) ||
        lt_weights_find(loader->weights, full_name, &tensor, &loader->failure) != LATENS_OK)
        return NULL;
    size_t stored = tensor.bytes / lt_dtype_bytes(tensor.dtype);
    if (stored != (size_t)count) {
        lt_error_set(&loader->failure, LATENS_INVALID, "",
                     "%s: tensor '%s' has %zu elements, but the config asks for %d", tensor.path, full_name,
                     stored, count);
        return NULL;
    }
    lt_loader_skip(loader, full_name);
    return copy_tensor(loader, &tensor, LT_F32);
}

const float *lt_load_vector(lt_loader *loader, int count, float mean, float deviation, const char *name) {
    return load_vector(loader, count, mean, deviation, name, "");
}

lt_projection lt_load_projection(lt_loader *loader, int rows, int columns, bool bias, const char *name) {
    lt_projection projection = {0};
    projection.weight =
        lt_load_matrix(loader, (lt_matrix_request){.rows = rows, .columns = columns}, "%s.weight", name);
    projection.bias = bias ? load_vector(loader, rows, 0, 0.1f, name, ".bias") : NULL;
    return projection;
}

lt_norm lt_load_norm(lt_loader *loader, int width, float epsilon, const char *name) {
    return (lt_norm){load_vector(loader, width, 1, 0.1f, name, ".weight"), epsilon};
}

const float *lt_load_values(lt_loader *loader, const float *values, int count) {
    lt_stored_tensor tensor = {.data = values, .bytes = (size_t)count * sizeof *values, .dtype = LT_F32};
    return count ? copy_tensor(loader, &tensor, LT_F32) : NULL;
}
