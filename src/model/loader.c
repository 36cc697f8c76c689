#include "model/loader.h"

#include "model/stored_matrix.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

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

static void mark_used(lt_loader *loader, const char *name) {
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

static tensor_name scales_of(const char *name) {
    tensor_name scales;
    snprintf(scales.text, sizeof scales.text, "%.180s_scale_inv", name);
    return scales;
}

void lt_loader_skip(lt_loader *loader, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    tensor_name full = name_of(loader, name, arguments), scales = scales_of(full.text);
    va_end(arguments);
    mark_used(loader, full.text);
    mark_used(loader, scales.text);
}

/* With `shape` NULL, any will do. */
static bool find(lt_loader *loader, const char *name, int rank, const int64_t *shape,
                 lt_stored_tensor *tensor) {
    if (!lt_loader_ok(loader))
        return false;
    mark_used(loader, name);
    return LATENS_OK ==
           (shape ? lt_weights_require(loader->weights, name, rank, shape, tensor, &loader->failure)
                  : lt_weights_find(loader->weights, name, tensor, &loader->failure));
}

static size_t element_count(const lt_stored_tensor *tensor) {
    return tensor->bytes / lt_dtype_bytes(tensor->dtype);
}

static void upload(lt_loader *loader, const lt_stored_matrix *matrix, void *to, lt_dtype dtype) {
    if (!lt_stored_upload(loader->device, matrix, to, dtype))
        (void)LT_FAIL_MEMORY(&loader->failure);
}

static const float *copy_as_fp32(lt_loader *loader, lt_region *region, lt_stored_matrix matrix) {
    void *to =
        place(loader, region, (size_t)matrix.rows.count * (size_t)matrix.columns.count * sizeof(float));
    if (to)
        upload(loader, &matrix, to, LT_F32);
    return to;
}

/* Where a matrix comes from: the checkpoint, or else a seed. */
typedef struct source {
    lt_stored_matrix matrix;
    uint64_t seed;
    float deviation;
} source;

static uint64_t dummy_seed(const lt_loader *loader, const char *name, int64_t part) {
    return XXH3_64bits_withSeed(name, strlen(name), loader->seed + lt_mix64((uint64_t)part));
}

/* Writes `rows` rows from `first` on to the device, as `dtype`. */
static void write_rows(lt_loader *loader, const source *from, int first, int rows, void *to, lt_dtype dtype) {
    lt_stored_matrix part = from->matrix;
    size_t columns = (size_t)part.columns.count;
    if (!loader->weights) { /* the seed advances by one for every four elements */
        lt_device_kernels(loader->device)
            ->fill_random((lt_exec){.device = loader->device}, to, dtype, (size_t)rows * columns,
                          from->seed + (size_t)first * columns / 4, 0, from->deviation);
        return;
    }
    part.rows.first += first;
    part.rows.count = rows;
    upload(loader, &part, to, dtype);
    part.columns.first = 0;
    lt_stored_tensor read = {.data = lt_stored_row(&part, 0),
                             .bytes = (size_t)rows * (size_t)part.columns.total * lt_dtype_bytes(part.dtype)};
    if (read.bytes >= LT_MIB / 4)
        lt_weights_evict(loader->weights, &read);
}

static lt_weight shape_of(const source *from) {
    return (lt_weight){NULL, from->matrix.dtype, from->matrix.rows.count, from->matrix.columns.count};
}

/* A band of rows at a time, so that the wide matrix is never on the device whole. */
static lt_weight quantize(lt_loader *loader, const source *from) {
    lt_weight band = shape_of(from), weight = {NULL, LT_E4M3, band.rows, band.columns};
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

static bool find_matrix(lt_loader *loader, lt_matrix_request request, const char *name,
                        lt_stored_matrix *matrix) {
    int rows = request.rows.total, columns = request.columns.total;
    const int64_t flat[] = {rows, columns}, stacked[] = {request.stack, request.stack_rows, columns};
    lt_stored_tensor tensor, scales;
    if (!find(loader, name, request.stack ? 3 : 2, request.stack ? stacked : flat, &tensor))
        return false;
    matrix->dtype = tensor.dtype;
    matrix->data =
        (const char *)tensor.data + request.first_row * columns * (int64_t)lt_dtype_bytes(tensor.dtype);
    if (tensor.dtype != LT_E4M3)
        return true;
    if (request.stack) {
        lt_error_set(
            &loader->failure, LATENS_UNSUPPORTED, "",
            "%s: tensor %s stacks its experts in FP8, which is not supported; use the bf16 checkpoint "
            "with --quantization fp8",
            tensor.path, name);
        return false;
    }
    tensor_name scales_name = scales_of(name);
    const int64_t blocks[] = {lt_ceil_div(rows, LT_BLOCK), lt_ceil_div(columns, LT_BLOCK)};
    if (!find(loader, scales_name.text, 2, blocks, &scales))
        return false;
    matrix->scales = scales.data;
    matrix->scale_dtype = scales.dtype;
    return true;
}

static lt_weight copy_matrix(lt_loader *loader, const source *from, lt_dtype dtype) {
    lt_weight weight = shape_of(from);
    weight.dtype = dtype;
    void *to = place(loader, &loader->tensors, lt_weight_bytes(weight));
    if (to)
        write_rows(loader, from, 0, weight.rows, to, dtype);
    weight.data = to;
    return weight;
}

/* A part that cuts blocks of scales cannot be FP8. It gets the values that it would have had, in a wide type.
 */
static lt_weight widen(lt_loader *loader, source from) {
    float *scales = NULL;
    loader->widened++;
    if (loader->weights && loader->device && !from.matrix.scales) {
        from.matrix.scales = scales = lt_stored_find_scales(&from.matrix);
        from.matrix.scale_dtype = LT_F32;
        if (!scales)
            (void)LT_FAIL_MEMORY(&loader->failure);
    }
    lt_weight weight = copy_matrix(loader, &from, loader->widened_dtype);
    free(scales);
    return weight;
}

static lt_weight place_matrix(lt_loader *loader, lt_precision precision, const source *from) {
    const lt_stored_matrix *matrix = &from->matrix;
    lt_weight weight = shape_of(from);
    bool stored_in_fp8 = matrix->dtype == LT_E4M3;
    bool in_fp8 = precision == LT_ANY_PRECISION && (stored_in_fp8 || loader->quantize);
    if (in_fp8 && !lt_stored_keeps_blocks(matrix))
        return widen(loader, *from);
    if (in_fp8 && !stored_in_fp8)
        return quantize(loader, from);
    if (in_fp8)
        weight.scales = copy_as_fp32(loader, &loader->scales, lt_stored_scales(matrix));
    else if (stored_in_fp8)
        weight.dtype = loader->widened_dtype;
    else if (precision != LT_AS_STORED && loader->target.dtype == LT_BF16)
        weight.dtype = LT_BF16;

    bool in_place = loader->weights && loader->target.kind == LT_DEVICE_CPU &&
                    weight.dtype == matrix->dtype && lt_stored_is_contiguous(matrix);
    loader->bytes += in_place ? lt_weight_bytes(weight) : 0;
    if (!in_place)
        weight.data = copy_matrix(loader, from, weight.dtype).data;
    else if (loader->device) /* a pass that only checks yields no data, here as on a GPU */
        weight.data = lt_stored_row(matrix, 0);
    return weight;
}

lt_weight lt_load_matrix(lt_loader *loader, lt_matrix_request request, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    tensor_name full = name_of(loader, name, arguments);
    va_end(arguments);
    int64_t start = (request.first_row + request.rows.first) * request.columns.total + request.columns.first;
    source from = {.matrix = {NULL, loader->assumed_dtype, request.rows, request.columns},
                   .seed = dummy_seed(loader, full.text, start),
                   .deviation = (request.gain > 0 ? request.gain : 1) / sqrtf((float)request.columns.total)};
    if (loader->weights && !find_matrix(loader, request, full.text, &from.matrix))
        return shape_of(&from);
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

const float *lt_load_vector(lt_loader *loader, lt_share elements, float mean, float deviation,
                            const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    tensor_name full = name_of(loader, name, arguments);
    va_end(arguments);
    lt_stored_tensor tensor;
    if (loader->weights)
        return find_vector(loader, full.text, elements.total, &tensor)
                   ? copy_as_fp32(loader, &loader->tensors,
                                  (lt_stored_matrix){tensor.data, tensor.dtype, elements, lt_whole(1)})
                   : NULL;
    float *to = place(loader, &loader->tensors, (size_t)elements.count * sizeof *to);
    if (to)
        lt_device_kernels(loader->device)
            ->fill_random((lt_exec){.device = loader->device}, to, LT_F32, (size_t)elements.count,
                          dummy_seed(loader, full.text, elements.first), mean, deviation);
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

lt_projection lt_load_projection(lt_loader *loader, lt_share rows, lt_share columns, bool bias,
                                 const char *name) {
    lt_projection projection = {
        lt_load_matrix(loader, (lt_matrix_request){rows, columns}, "%s.weight", name)};
    const float *loaded = bias ? lt_load_vector(loader, rows, 0, 0.1f, "%s.bias", name) : NULL;
    projection.bias = columns.first + columns.idle ? NULL : loaded;
    return projection;
}

lt_norm lt_load_norm(lt_loader *loader, int width, float epsilon, const char *name) {
    return (lt_norm){lt_load_vector(loader, lt_whole(width), 1, 0.1f, "%s.weight", name), epsilon};
}

const float *lt_load_values(lt_loader *loader, const float *values, int count) {
    lt_stored_matrix matrix = {values, LT_F32, lt_whole(1), lt_whole(count)};
    return count ? copy_as_fp32(loader, &loader->tensors, matrix) : NULL;
}
