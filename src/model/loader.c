#include "model/loader.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum { CONVERTED_AT_ONCE = 1 << 22 };

typedef struct tensor_name {
    char text[192];
} tensor_name;

static tensor_name name_of(const lt_loader *loader, const char *format, va_list arguments) {
    tensor_name name;
    size_t length = (size_t)snprintf(name.text, sizeof name.text, "%s", loader->prefix);
    vsnprintf(name.text + length, sizeof name.text - length, format, arguments);
    return name;
}

/* Reserves device memory. NULL in the first pass, and after a failure. */
static void *place(lt_loader *loader, lt_region *region, size_t bytes) {
    if (!loader->in_run)
        region->bytes = lt_device_align(region->bytes);
    region->bytes += bytes;
    loader->bytes += bytes;
    return region->memory && lt_loader_ok(loader) ? region->memory + region->bytes - bytes : NULL;
}

void lt_loader_begin_run(lt_loader *loader) {
    place(loader, &loader->tensors, 0);
    place(loader, &loader->scales, 0);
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

/* With `shape` NULL, any will do. */
static bool find(lt_loader *loader, const char *name, int rank, const int64_t *shape,
                 lt_stored_tensor *tensor) {
    if (!lt_loader_ok(loader))
        return false;
    lt_loader_skip(loader, name);
    return LATENS_OK ==
           (shape ? lt_weights_require(loader->weights, name, rank, shape, tensor, &loader->failure)
                  : lt_weights_find(loader->weights, name, tensor, &loader->failure));
}

static size_t element_count(const lt_stored_tensor *tensor) {
    return tensor->bytes / lt_dtype_bytes(tensor->dtype);
}

/* Uploads the tensor as `dtype`. `scales` are those of an FP8 matrix of `columns` that is being widened. */
static void upload(lt_loader *loader, char *to, lt_dtype dtype, const lt_stored_tensor *tensor,
                   const lt_stored_tensor *scales, int columns) {
    lt_device *device = loader->device;
    if (dtype == tensor->dtype) {
        device->ops->upload(device, to, tensor->data, tensor->bytes);
        return;
    }
    int64_t count = (int64_t)element_count(tensor), size = (int64_t)lt_dtype_bytes(dtype);
    void *piece = malloc((size_t)(LT_MIN(count, CONVERTED_AT_ONCE) * size));
    if (!piece)
        (void)LT_FAIL_MEMORY(&loader->failure);
    for (int64_t first = 0; piece && first < count; first += CONVERTED_AT_ONCE) {
        int64_t end = LT_MIN(count, first + CONVERTED_AT_ONCE);
        for (int64_t i = first; i < end; i++) {
            float value = lt_load(tensor->data, tensor->dtype, i);
            if (scales)
                value *= lt_load(scales->data, scales->dtype,
                                 i / columns / LT_BLOCK * scales->shape[1] + i % columns / LT_BLOCK);
            lt_store(piece, dtype, i - first, value);
        }
        device->ops->upload(device, to + first * size, piece, (size_t)((end - first) * size));
    }
    free(piece);
}

static const float *copy_as_fp32(lt_loader *loader, lt_region *region, const lt_stored_tensor *tensor) {
    void *to = place(loader, region, element_count(tensor) * sizeof(float));
    if (to)
        upload(loader, to, LT_F32, tensor, NULL, 0);
    return to;
}

/* Where a matrix comes from: the checkpoint, or else a seed. */
typedef struct source {
    lt_weight weight; /* its data is the host's */
    lt_stored_tensor tensor, scales;
    uint64_t seed;
    float deviation;
} source;

static uint64_t dummy_seed(const lt_loader *loader, const char *name, int64_t part) {
    return XXH3_64bits_withSeed(name, strlen(name), loader->seed + lt_mix64((uint64_t)part));
}

/* Writes `rows` rows from `first` on to the device, as `dtype`. */
static void write_rows(lt_loader *loader, const source *from, int first, int rows, void *to, lt_dtype dtype) {
    int columns = from->weight.columns;
    size_t skipped = (size_t)first * (size_t)columns, count = (size_t)rows * (size_t)columns;
    if (!loader->weights) { /* the seed advances by one for every four elements */
        lt_device_kernels(loader->device)
            ->fill_random((lt_exec){.device = loader->device}, to, dtype, count, from->seed + skipped / 4, 0,
                          from->deviation);
        return;
    }
    lt_stored_tensor part = from->tensor;
    part.data = (const char *)from->weight.data + skipped * lt_dtype_bytes(part.dtype);
    part.bytes = count * lt_dtype_bytes(part.dtype);
    upload(loader, to, dtype, &part, from->scales.data ? &from->scales : NULL, columns);
    if (part.bytes >= LT_MIB / 4)
        lt_weights_evict(loader->weights, &part);
}

/* A band of rows at a time, so that the wide matrix is never on the device whole. */
static lt_weight quantize(lt_loader *loader, const source *from) {
    lt_weight weight = {NULL, LT_E4M3, from->weight.rows, from->weight.columns}, band = from->weight;
    uint8_t *data = place(loader, &loader->tensors, lt_weight_bytes(weight));
    float *scales = place(loader, &loader->scales, lt_scale_count(weight) * sizeof *scales);
    weight.data = data;
    weight.scales = scales;
    loader->widest = LT_MAX(loader->widest, weight.columns);
    if (!data || !scales)
        return weight;
    band.data = loader->band.memory;
    band.dtype = band.dtype == LT_F16 ? LT_F32 : band.dtype;
    int most = (int)(loader->band.bytes / (sizeof(float) * (size_t)weight.columns * LT_BLOCK)) * LT_BLOCK;
    for (int first = 0; first < weight.rows; first += most) {
        band.rows = LT_MIN(most, weight.rows - first);
        write_rows(loader, from, first, band.rows, loader->band.memory, band.dtype);
        lt_device_kernels(loader->device)->quantize((lt_exec){.device = loader->device}, band, data, scales);
        data += (int64_t)band.rows * band.columns;
        scales += lt_scale_count(band);
    }
    return weight;
}

static bool find_matrix(lt_loader *loader, lt_matrix_request request, const char *name, source *from) {
    const int64_t flat[] = {request.rows, request.columns};
    const int64_t stacked[] = {request.stack, request.stack_rows, request.columns};
    if (!find(loader, name, request.stack ? 3 : 2, request.stack ? stacked : flat, &from->tensor))
        return false;
    from->weight.dtype = from->tensor.dtype;
    from->weight.data = (const char *)from->tensor.data +
                        request.first_row * request.columns * (int64_t)lt_dtype_bytes(from->tensor.dtype);
    if (from->tensor.dtype != LT_E4M3)
        return true;
    if (request.stack) {
        lt_error_set(
            &loader->failure, LATENS_UNSUPPORTED, "",
            "%s: tensor %s stacks its experts in FP8, which is not supported; use the bf16 checkpoint "
            "with --quantization fp8",
            from->tensor.path, name);
        return false;
    }
    char scales_name[sizeof(tensor_name) + 16];
    snprintf(scales_name, sizeof scales_name, "%s_scale_inv", name);
    const int64_t blocks[] = {lt_ceil_div(request.rows, LT_BLOCK), lt_ceil_div(request.columns, LT_BLOCK)};
    return find(loader, scales_name, 2, blocks, &from->scales);
}

static lt_weight place_matrix(lt_loader *loader, lt_precision precision, const source *from) {
    lt_weight weight = from->weight;
    bool stored_in_fp8 = weight.dtype == LT_E4M3;
    if (precision == LT_ANY_PRECISION && stored_in_fp8)
        weight.scales = copy_as_fp32(loader, &loader->scales, &from->scales);
    else if (precision == LT_ANY_PRECISION && loader->quantize)
        return quantize(loader, from);
    else if (stored_in_fp8)
        weight.dtype = loader->widened_dtype;
    else if (precision != LT_AS_STORED && loader->target.dtype == LT_BF16)
        weight.dtype = LT_BF16;

    if (loader->weights && loader->target.kind == LT_DEVICE_CPU && weight.dtype == from->weight.dtype) {
        loader->bytes += lt_weight_bytes(weight); /* read in place */
        return weight;
    }
    void *to = place(loader, &loader->tensors, lt_weight_bytes(weight));
    if (to)
        write_rows(loader, from, 0, weight.rows, to, weight.dtype);
    weight.data = to;
    return weight;
}

lt_weight lt_load_matrix(lt_loader *loader, lt_matrix_request request, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    tensor_name full = name_of(loader, name, arguments);
    va_end(arguments);
    source from = {.weight = {NULL, loader->assumed_dtype, request.rows, request.columns},
                   .seed = dummy_seed(loader, full.text, request.first_row),
                   .deviation = (request.gain > 0 ? request.gain : 1) / sqrtf((float)request.columns)};
    if (loader->weights && !find_matrix(loader, request, full.text, &from))
        return from.weight;
    size_t placed = loader->tensors.bytes;
    lt_weight weight = place_matrix(loader, request.precision, &from);
    if (loader->tensors.bytes > placed)
        lt_progress(loader->observer, "Loading weights", loader->bytes, loader->total_bytes);
    return weight;
}

static bool find_vector(lt_loader *loader, const char *name, int count, lt_stored_tensor *tensor) {
    if (!find(loader, name, 0, NULL, tensor))
        return false;
    if (element_count(tensor) != (size_t)count || tensor->dtype == LT_E4M3)
        lt_error_set(&loader->failure, LATENS_INVALID, "",
                     "%s: tensor %s has %zu elements of %s, but the config asks for %d of 16 bits or more",
                     tensor->path, name, element_count(tensor), lt_dtype_name(tensor->dtype), count);
    return lt_loader_ok(loader);
}

const float *lt_load_vector(lt_loader *loader, int count, float mean, float deviation, const char *name,
                            ...) {
    va_list arguments;
    va_start(arguments, name);
    tensor_name full = name_of(loader, name, arguments);
    va_end(arguments);
    lt_stored_tensor tensor;
    if (loader->weights)
        return find_vector(loader, full.text, count, &tensor)
                   ? copy_as_fp32(loader, &loader->tensors, &tensor)
                   : NULL;
    float *to = place(loader, &loader->tensors, (size_t)count * sizeof *to);
    if (to)
        lt_device_kernels(loader->device)
            ->fill_random((lt_exec){.device = loader->device}, to, LT_F32, (size_t)count,
                          dummy_seed(loader, full.text, 0), mean, deviation);
    return to;
}

void lt_load_optional_scale(lt_loader *loader, const char *name, float *scale) {
    tensor_name full;
    lt_stored_tensor tensor;
    snprintf(full.text, sizeof full.text, "%s%s", loader->prefix, name);
    if (!loader->weights || !lt_weights_has(loader->weights, full.text) ||
        !find_vector(loader, full.text, 1, &tensor))
        return;
    *scale = lt_load(tensor.data, tensor.dtype, 0);
    if (!(*scale > 0 && isfinite(*scale)))
        lt_error_set(&loader->failure, LATENS_INVALID, "", "%s: tensor %s must be a positive number",
                     tensor.path, full.text);
}

lt_projection lt_load_projection(lt_loader *loader, int rows, int columns, bool bias, const char *name) {
    lt_projection projection = {
        lt_load_matrix(loader, (lt_matrix_request){rows, columns}, "%s.weight", name)};
    projection.bias = bias ? lt_load_vector(loader, rows, 0, 0.1f, "%s.bias", name) : NULL;
    return projection;
}

lt_norm lt_load_norm(lt_loader *loader, int width, float epsilon, const char *name) {
    return (lt_norm){lt_load_vector(loader, width, 1, 0.1f, "%s.weight", name), epsilon};
}

const float *lt_load_values(lt_loader *loader, const float *values, int count) {
    lt_stored_tensor tensor = {.data = values, .bytes = (size_t)count * sizeof *values, .dtype = LT_F32};
    return count ? copy_as_fp32(loader, &loader->tensors, &tensor) : NULL;
}
