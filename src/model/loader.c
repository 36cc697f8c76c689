#include "model/loader.h"

#include "model/grouped_matrix.h"
#include "model/quantizer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum { GROUPED_BAND_ELEMENTS = 1 << 21 };

typedef struct tensor_name {
    char text[192];
} tensor_name;

static tensor_name name_of(const lt_loader *loader, const char *format, va_list arguments) {
    tensor_name name;
    size_t length = (size_t)snprintf(name.text, sizeof name.text, "%s%s", loader->root, loader->prefix);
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

/* What goes with NAME.weight is named by a suffix: in FP8 checkpoints, and in those of compressed-tensors. */
static const char FP8_SCALES[] = "_scale_inv", PACKED[] = "_packed", PACKED_SCALES[] = "_scale",
                  PACKED_SHAPE[] = "_shape";

static tensor_name suffixed(const char *name, const char *suffix) {
    tensor_name full;
    snprintf(full.text, sizeof full.text, "%.180s%.11s", name, suffix);
    return full;
}

void lt_loader_skip(lt_loader *loader, const char *name, ...) {
    va_list arguments;
    va_start(arguments, name);
    tensor_name full = name_of(loader, name, arguments);
    va_end(arguments);
    const char *const suffixes[] = {"", FP8_SCALES, PACKED, PACKED_SCALES, PACKED_SHAPE};
    for (size_t i = 0; i < LT_COUNT(suffixes) && loader->used; i++) {
        tensor_name part = suffixed(full.text, suffixes[i]);
        mark_used(loader, part.text);
    }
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

/* Drops rows that have been copied from resident memory. Small tensors share their pages with others. */
static void evict_rows(const lt_loader *loader, lt_stored_matrix matrix, int first, int rows) {
    matrix.columns.first = 0;
    lt_stored_tensor read = {.data = lt_stored_row(&matrix, first),
                             .bytes =
                                 (size_t)lt_array_bytes(matrix.dtype, (int64_t)rows * matrix.columns.total)};
    if (read.bytes >= LT_MIB / 16)
        lt_weights_evict(loader->weights, &read);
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
    evict_rows(loader, from->matrix, first, rows);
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

static bool find_packed(lt_loader *loader, const char *name, lt_stored_matrix *matrix) {
    tensor_name packed = suffixed(name, PACKED), scales_name = suffixed(name, PACKED_SCALES),
                shape = suffixed(name, PACKED_SHAPE);
    int rows = matrix->rows.total, columns = matrix->columns.total;
    lt_stored_tensor codes, scales;
    mark_used(loader, shape.text); /* it repeats what the config says */
    if (!find(loader, packed.text, 2, (const int64_t[]){rows, columns}, &codes) ||
        !find(loader, scales_name.text, 2, (const int64_t[]){rows, LT_ANY_SIZE}, &scales))
        return false;
    int64_t count = scales.shape[1], group = count && columns % count == 0 ? columns / count : 0;
    bool is_int4 = codes.dtype == LT_INT4 && scales.dtype <= LT_F16 && group && group % 2 == 0;
    bool is_mxfp4 = codes.dtype == LT_E2M1 && scales.dtype == LT_E8M0 && group == LT_MIN_GROUP;
    if (!is_int4 && !is_mxfp4) {
        lt_error_set(&loader->failure, LATENS_UNSUPPORTED, "",
                     "%s: tensor %s has %lld scales of %s for each row of %d elements of %s, which is "
                     "neither int4 in equal groups nor MXFP4",
                     scales.path, scales_name.text, (long long)count, lt_dtype_name(scales.dtype), columns,
                     lt_dtype_name(codes.dtype));
        return false;
    }
    *matrix = (lt_stored_matrix){codes.data,  codes.dtype,  matrix->rows, matrix->columns,
                                 scales.data, scales.dtype, (int)group};
    return true;
}

/* Without a checkpoint, the config tells which matrices it would have packed. */
static void assume_packed(const lt_loader *loader, const char *name, lt_stored_matrix *matrix) {
    const lt_packing *packing = lt_stored_format_packing(loader->format, name);
    if (!packing)
        return;
    int group = packing->group ? packing->group : matrix->columns.total;
    if (matrix->columns.total % group)
        return;
    matrix->dtype = packing->dtype;
    matrix->scale_dtype = packing->dtype == LT_E2M1 ? LT_E8M0 : LT_BF16;
    matrix->group = group;
}

static bool find_matrix(lt_loader *loader, lt_matrix_request request, const char *name,
                        lt_stored_matrix *matrix) {
    int rows = request.rows.total, columns = request.columns.total;
    const int64_t flat[] = {rows, columns}, stacked[] = {request.stack, request.stack_rows, columns};
    lt_stored_tensor tensor, scales;
    tensor_name packed = suffixed(name, PACKED);
    if (loader->format->rules.count && !request.stack && lt_weights_has(loader->weights, packed.text))
        return find_packed(loader, name, matrix);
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
    tensor_name scales_name = suffixed(name, FP8_SCALES);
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

/* Random codes under random scales, which is much quicker than quantising random values. */
static void fill_grouped(const lt_loader *loader, const source *from, lt_weight weight, void *data,
                         void *scales) {
    const lt_kernels *kernels = lt_device_kernels(loader->device);
    lt_exec exec = {.device = loader->device};
    float scale = from->deviation / lt_code_rms(weight.dtype);
    kernels->fill_random(exec, data, LT_INT8, lt_weight_bytes(weight), from->seed, 0, 0);
    if (weight.groups.dtype == LT_E8M0)
        loader->device->ops->fill(loader->device, scales, 127 + (int)lroundf(log2f(scale)),
                                  lt_scale_bytes(weight));
    else
        kernels->fill_random(exec, scales, LT_BF16, lt_scale_count(weight), ~from->seed, 0, scale);
}

/* The host converts a band of rows at a time, and forgets their source. */
static void convert_grouped(lt_loader *loader, const lt_grouped_matrix *matrix, lt_weight weight, char *data,
                            char *scales) {
    int rows = weight.rows;
    weight.rows = LT_MIN(rows, (int)lt_ceil_div(GROUPED_BAND_ELEMENTS, weight.columns));
    char *piece = malloc(lt_weight_bytes(weight) + lt_scale_bytes(weight));
    if (!piece) {
        (void)LT_FAIL_MEMORY(&loader->failure);
        return;
    }
    for (int first = 0; first < rows; first += weight.rows) {
        weight.rows = LT_MIN(weight.rows, rows - first);
        lt_grouped_band band = {first, weight.rows, weight.dtype, piece, piece + lt_weight_bytes(weight)};
        lt_grouped_convert(loader->host, matrix, band);
        evict_rows(loader, matrix->stored, 0,
                   first + weight.rows); /* a fault also maps the pages before it */
        loader->device->ops->upload(loader->device, data, band.data, lt_weight_bytes(weight));
        data += lt_weight_bytes(weight);
        if (scales) {
            loader->device->ops->upload(loader->device, scales, band.scales, lt_scale_bytes(weight));
            scales += lt_scale_bytes(weight);
        }
    }
    free(piece);
}

/* The CPU reads a packed matrix where it is mapped. */
static lt_weight map_grouped(lt_loader *loader, const lt_stored_matrix *stored, lt_weight weight) {
    loader->bytes += lt_weight_bytes(weight) + lt_scale_bytes(weight);
    if (!loader->device)
        return weight;
    int64_t first_scale = (int64_t)stored->rows.first * (weight.columns / stored->group);
    weight.data = lt_stored_row(stored, 0);
    weight.groups.scales = (const char *)stored->scales + lt_array_bytes(stored->scale_dtype, first_scale);
    return weight;
}

static lt_weight place_grouped(lt_loader *loader, const source *from, lt_grouped_matrix matrix,
                               bool may_stay) {
    const lt_stored_matrix *stored = &matrix.stored;
    int size = may_stay ? lt_grouped_part_size(&matrix) : 0;
    lt_weight weight = shape_of(from);
    weight.dtype = size ? matrix.dtype : loader->widened_dtype;
    weight.groups = size ? (lt_scale_groups){NULL, matrix.scale_dtype, size} : (lt_scale_groups){0};
    loader->widened += may_stay && !size;
    if (loader->weights && loader->target.kind == LT_DEVICE_CPU && size && size == stored->group &&
        lt_stored_is_contiguous(stored))
        return map_grouped(loader, stored, weight);
    char *data = place(loader, &loader->tensors, lt_weight_bytes(weight));
    char *scales = size ? place(loader, &loader->scales, lt_scale_bytes(weight)) : NULL;
    weight.data = data;
    weight.groups.scales = scales;
    if (data && loader->weights)
        convert_grouped(loader, &matrix, weight, data, scales);
    else if (data && size)
        fill_grouped(loader, from, weight, data, scales);
    else if (data)
        write_rows(loader, from, 0, weight.rows, data, weight.dtype);
    return weight;
}

static lt_weight place_ungrouped(lt_loader *loader, lt_precision precision, const source *from) {
    const lt_stored_matrix *matrix = &from->matrix;
    lt_weight weight = shape_of(from);
    bool stored_in_fp8 = matrix->dtype == LT_E4M3;
    bool makes_fp8 = loader->quantization == LT_TO_FP8 || (loader->format->fp8 && !loader->weights);
    bool in_fp8 = precision == LT_ANY_PRECISION && (stored_in_fp8 || makes_fp8);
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

static lt_weight place_matrix(lt_loader *loader, lt_matrix_request request, const source *from) {
    lt_precision precision = request.precision;
    lt_stored_matrix stored = from->matrix;
    if (lt_dtype_is_grouped(stored.dtype))
        return place_grouped(loader, from,
                             (lt_grouped_matrix){stored, stored.dtype, stored.scale_dtype, stored.group},
                             precision == LT_ANY_PRECISION);
    if (!lt_loader_makes_groups(loader) || precision > LT_INT8_OR_WIDER)
        return place_ungrouped(loader, precision, from);
    bool in_int4 = loader->quantization == LT_TO_INT4 && precision == LT_ANY_PRECISION && !request.bottleneck;
    lt_dtype dtype = in_int4 ? LT_INT4 : LT_INT8;
    int group = lt_quantizer_group(dtype, stored.columns.total);
    if (group && !request.has_odd_partner)
        return place_grouped(loader, from, (lt_grouped_matrix){stored, dtype, LT_BF16, group}, true);
    loader->unquantized++;
    return place_ungrouped(loader, precision, from);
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
    if (!loader->weights && request.precision == LT_ANY_PRECISION)
        assume_packed(loader, full.text, &from.matrix);
    if (loader->weights && !find_matrix(loader, request, full.text, &from.matrix))
        return shape_of(&from);
    size_t placed = loader->tensors.bytes;
    lt_weight weight = place_matrix(loader, request, &from);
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

static tensor_name full_name(const lt_loader *loader, const char *name) {
    tensor_name full;
    snprintf(full.text, sizeof full.text, "%s%s%s", loader->root, loader->prefix, name);
    return full;
}

int lt_stored_length(const lt_loader *loader, const char *name) {
    tensor_name full = full_name(loader, name);
    lt_stored_tensor tensor;
    if (!loader->weights || lt_weights_find(loader->weights, full.text, &tensor, NULL) != LATENS_OK)
        return 0;
    return (int)LT_MIN(element_count(&tensor), (size_t)INT32_MAX);
}

void lt_load_optional_scale(lt_loader *loader, const char *name, float *scale) {
    tensor_name full = full_name(loader, name);
    lt_stored_tensor tensor;
    if (!loader->weights || !lt_weights_has(loader->weights, full.text) ||
        !find_vector(loader, full.text, 1, &tensor))
        return;
    *scale = lt_load(tensor.data, tensor.dtype, 0);
    if (!(*scale > 0 && isfinite(*scale)))
        lt_error_set(&loader->failure, LATENS_INVALID, "", "%s: tensor %s must be a positive number",
                     tensor.path, full.text);
}

static lt_projection load_projection(lt_loader *loader, lt_matrix_request request, bool bias,
                                     const char *name) {
    lt_projection projection = {lt_load_matrix(loader, request, "%s.weight", name)};
    const float *loaded = bias ? lt_load_vector(loader, request.rows, 0, 0.1f, "%s.bias", name) : NULL;
    projection.bias = request.columns.first + request.columns.idle ? NULL : loaded;
    return projection;
}

lt_projection lt_load_projection(lt_loader *loader, lt_share rows, lt_share columns, bool bias,
                                 const char *name) {
    return load_projection(loader, (lt_matrix_request){rows, columns}, bias, name);
}

lt_projection lt_load_bottleneck(lt_loader *loader, lt_share rows, lt_share columns, bool bias,
                                 const char *name) {
    return load_projection(loader, (lt_matrix_request){rows, columns, .bottleneck = true}, bias, name);
}

lt_norm lt_load_norm(lt_loader *loader, int width, float epsilon, const char *name) {
    return (lt_norm){lt_load_vector(loader, lt_whole(width), 1, 0.1f, "%s.weight", name), epsilon};
}

const float *lt_load_values(lt_loader *loader, const float *values, int count) {
    lt_stored_matrix matrix = {values, LT_F32, lt_whole(1), lt_whole(count)};
    return count ? copy_as_fp32(loader, &loader->tensors, matrix) : NULL;
}
