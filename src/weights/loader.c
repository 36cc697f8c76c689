#include "weights/loader.h"

#include "weights/quantizer.h"
#include "weights/stored_layout.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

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

static size_t first_from(const lt_weights *weights, const char *name) {
    size_t low = 0, high = lt_weights_count(weights);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(lt_weights_name(weights, middle), name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void lt_loader_skip(lt_loader *loader, const char *name, ...) {
    if (!loader->used)
        return;
    va_list arguments;
    va_start(arguments, name);
    tensor_name full = name_of(loader, name, arguments);
    va_end(arguments);
    lt_weights_mark(loader->weights, full.text, loader->used);
    char *dot = strrchr(full.text, '.');
    if (!dot || strcmp(dot, ".weight") != 0)
        return;
    dot[1] = '\0';
    size_t length = strlen(full.text);
    for (size_t i = first_from(loader->weights, full.text); i < lt_weights_count(loader->weights); i++) {
        const char *other = lt_weights_name(loader->weights, i);
        if (strncmp(other, full.text, length) != 0)
            break;
        loader->used[i] |= strcmp(other + length, "bias") != 0 || loader->format->declared;
    }
}

/* Finds a tensor of that shape, or with `shape` NULL of any. */
static bool find(lt_loader *loader, const char *name, int rank, const int64_t *shape,
                 lt_stored_tensor *tensor) {
    if (!lt_loader_ok(loader))
        return false;
    lt_weights_mark(loader->weights, name, loader->used);
    return LATENS_OK ==
           (shape ? lt_weights_require(loader->weights, name, rank, shape, tensor, &loader->failure)
                  : lt_weights_find(loader->weights, name, tensor, &loader->failure));
}

static size_t element_count(const lt_stored_tensor *tensor) {
    return tensor->bytes / lt_dtype_bytes(tensor->dtype);
}

static void upload(lt_loader *loader, lt_grouped_matrix matrix, lt_weight to) {
    if (lt_loader_ok(loader))
        lt_upload_queue_add(loader->uploads, matrix, to, &loader->failure);
}

static void upload_as(lt_loader *loader, lt_stored_matrix matrix, void *to, lt_dtype dtype) {
    upload(
        loader, (lt_grouped_matrix){.stored = matrix},
        (lt_weight){.data = to, .dtype = dtype, .rows = matrix.rows.count, .columns = matrix.columns.count});
}

void lt_loader_flush(lt_loader *loader) {
    if (loader->uploads)
        lt_upload_queue_flush(loader->uploads, lt_loader_ok(loader) ? &loader->failure : NULL);
}

static const float *copy_as_fp32(lt_loader *loader, lt_region *region, lt_stored_matrix matrix) {
    void *to =
        place(loader, region, (size_t)matrix.rows.count * (size_t)matrix.columns.count * sizeof(float));
    if (to)
        upload_as(loader, matrix, to, LT_F32);
    return to;
}

/* Where a matrix comes from: the checkpoint, or else a seed. */
typedef struct source {
    lt_stored_matrix matrix;
    uint64_t seed;
    float deviation;
    bool is_assumed_fp8; /* random values are to be made LT_E4M3, as the checkpoint's would be */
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
    upload_as(loader, part, to, dtype);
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
        lt_loader_flush(loader);
        lt_device_kernels(loader->device)->quantize((lt_exec){.device = loader->device}, band, data, scales);
        data += (int64_t)band.rows * band.columns;
        scales += lt_scale_count(band);
    }
    return weight;
}

static bool find_matrix(lt_loader *loader, lt_matrix_request request, const char *name,
                        lt_stored_matrix *matrix) {
    if (lt_loader_ok(loader) && !request.stack && lt_is_narrow_matrix(loader->weights, name))
        return lt_find_narrow_matrix((lt_tensor_search){loader->weights, loader->format, loader->used}, name,
                                     matrix, &loader->failure) == LATENS_OK;
    int rows = request.rows.total, columns = request.columns.total;
    const int64_t flat[] = {rows, columns}, stacked[] = {request.stack, request.stack_rows, columns};
    lt_stored_tensor tensor;
    if (!find(loader, name, request.stack ? 3 : 2, request.stack ? stacked : flat, &tensor))
        return false;
    matrix->dtype = tensor.dtype;
    matrix->data =
        (const char *)tensor.data + request.first_row * columns * (int64_t)lt_dtype_bytes(tensor.dtype);
    if (tensor.dtype > LT_F16)
        lt_error_set(&loader->failure, LATENS_UNSUPPORTED, "",
                     "%s: tensor %s %s FP8, which is not supported; use the bf16 checkpoint with "
                     "--quantization fp8",
                     tensor.path, name, request.stack ? "stacks its experts in" : "is in");
    return lt_loader_ok(loader);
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
static lt_weight dequantize(lt_loader *loader, source from) {
    float *scales = NULL;
    loader->dequantized++;
    if (loader->weights && loader->device && !from.matrix.scales) {
        from.matrix.scales = scales = lt_stored_find_scales(&from.matrix);
        from.matrix.scale_dtype = LT_F32;
        if (!scales)
            (void)LT_FAIL_MEMORY(&loader->failure);
    }
    lt_weight weight = copy_matrix(loader, &from, loader->dequantized_dtype);
    if (scales)
        lt_loader_flush(loader);
    free(scales);
    return weight;
}

/* Random codes under random scales, which is much quicker than quantising random values. */
static void fill_grouped(const lt_loader *loader, const source *from, lt_weight weight, void *data,
                         void *scales) {
    const lt_kernels *kernels = lt_device_kernels(loader->device);
    lt_exec exec = {.device = loader->device};
    float scale = from->deviation / lt_code_rms(weight.dtype);
    if (lt_has_zero_points(weight)) /* which are as random as the codes */
        scale /= sqrtf(2);
    kernels->fill_random(exec, data, weight.dtype, lt_weight_bytes(weight), from->seed, 0, 0);
    if (weight.groups.dtype <= LT_BF16)
        kernels->fill_random(exec, scales, weight.groups.dtype, lt_scale_count(weight), ~from->seed, 0,
                             scale);
    else
        loader->device->ops->fill(loader->device, scales,
                                  lt_is_nvfp4(weight) ? lt_to_e4m3(1) : 127 + (int)lroundf(log2f(scale)),
                                  lt_scale_count(weight));
}

static lt_weight place_grouped(lt_loader *loader, const source *from, lt_grouped_matrix matrix,
                               bool may_stay) {
    int size = may_stay ? lt_grouped_part_size(&matrix) : 0;
    lt_weight weight = shape_of(from);
    weight.dtype = size ? matrix.dtype : loader->dequantized_dtype;
    weight.groups = size ? (lt_scale_groups){NULL, matrix.scale_dtype, size} : (lt_scale_groups){0};
    loader->dequantized += may_stay && !size;
    char *data = place(loader, &loader->tensors, lt_weight_bytes(weight));
    char *scales = size ? place(loader, &loader->scales, lt_scale_bytes(weight)) : NULL;
    weight.data = data;
    weight.groups.scales = scales;
    if (data && loader->weights)
        upload(loader, matrix, weight);
    else if (data && size)
        fill_grouped(loader, from, weight, data, scales);
    else if (data)
        write_rows(loader, from, 0, weight.rows, data, weight.dtype);
    if (data && lt_is_nvfp4(weight)) {
        float scale =
            loader->weights ? matrix.stored.groups.matrix_scale : from->deviation / lt_code_rms(LT_E2M1);
        loader->device->ops->upload(loader->device, scales + lt_matrix_scale_offset(weight), &scale,
                                    sizeof scale);
    }
    return weight;
}

static lt_weight place_ungrouped(lt_loader *loader, lt_precision precision, source from) {
    lt_stored_matrix *matrix = &from.matrix;
    lt_weight weight = shape_of(&from);
    bool stored_in_fp8 = matrix->dtype == LT_E4M3;
    bool makes_fp8 = loader->quantization == LT_TO_FP8 || from.is_assumed_fp8;
    bool in_fp8 = precision == LT_ANY_PRECISION && (stored_in_fp8 || makes_fp8);
    matrix->becomes_fp8 = in_fp8 && !stored_in_fp8;
    if (in_fp8 && !lt_stored_keeps_blocks(matrix))
        return dequantize(loader, from);
    if (matrix->becomes_fp8)
        return quantize(loader, &from);
    if (in_fp8)
        weight.scales = copy_as_fp32(loader, &loader->scales, lt_stored_scales(matrix));
    else if (stored_in_fp8)
        weight.dtype = loader->dequantized_dtype;
    else if (precision != LT_AS_STORED && loader->target.dtype == LT_BF16)
        weight.dtype = LT_BF16;
    weight.data = copy_matrix(loader, &from, weight.dtype).data;
    return weight;
}

/* The grouped type that --quantization gives a matrix, or LT_F32 for none. */
static lt_dtype wanted_type(const lt_loader *loader, lt_matrix_request request) {
    if (!lt_loader_makes_groups(loader) || request.precision > LT_INT8_OR_WIDER)
        return LT_F32;
    bool in_int4 =
        loader->quantization == LT_TO_INT4 && request.precision == LT_ANY_PRECISION && !request.bottleneck;
    return in_int4 ? LT_INT4 : LT_INT8;
}

static lt_weight place_matrix(lt_loader *loader, lt_matrix_request request, const source *from) {
    lt_stored_matrix stored = from->matrix;
    lt_dtype wanted = wanted_type(loader, request);
    bool is_grouped = lt_dtype_is_grouped(stored.dtype),
         converts = is_grouped ? wanted == LT_INT4 && stored.dtype < LT_INT4 : wanted != LT_F32;
    int group = converts && !request.has_odd_partner ? lt_quantizer_group(wanted, stored.columns.total) : 0;
    if (group)
        return place_grouped(loader, from, (lt_grouped_matrix){stored, wanted, LT_BF16, group}, true);
    loader->unquantized += converts;
    if (!is_grouped)
        return place_ungrouped(loader, request.precision, *from);
    bool may_stay = request.precision == LT_ANY_PRECISION;
    loader->dequantized += may_stay && request.has_odd_partner;
    return place_grouped(loader, from, lt_grouped_as_stored(stored), may_stay && !request.has_odd_partner);
}

/* Without a checkpoint, the config tells which matrices it would have narrow. */
static void assume_format(const lt_loader *loader, const char *name, bool is_stacked, source *from) {
    const lt_scheme *scheme = lt_stored_format_scheme(loader->format, name);
    from->is_assumed_fp8 = is_stacked ? loader->format->fp8 : scheme && scheme->dtype == LT_E4M3;
    if (scheme && !from->is_assumed_fp8)
        lt_assume_narrow_matrix(scheme, &from->matrix);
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
        assume_format(loader, full.text, request.stack, &from);
    if (loader->weights && !find_matrix(loader, request, full.text, &from.matrix))
        return shape_of(&from);
    size_t placed = loader->tensors.bytes;
    lt_weight weight = place_matrix(loader, request, &from);
    if (loader->tensors.bytes > placed)
        lt_progress(loader->observer, "Loading weights", loader->bytes, loader->total_bytes);
    return weight;
}

void lt_loader_tile_mlps(lt_loader *loader, lt_mlp *mlps, int count) {
    const lt_kernels *kernels = loader->device ? lt_device_kernels(loader->device) : NULL;
    if (!kernels || !kernels->tile_mlps || loader->target.dtype != LT_BF16)
        return;
    lt_loader_flush(loader);
    lt_exec exec = {
        .device = loader->device, .scratch = loader->band.memory, .scratch_bytes = loader->band.bytes};
    if (lt_loader_ok(loader))
        kernels->tile_mlps(exec, mlps, count);
}

lt_screen lt_load_screen(lt_loader *loader, lt_weight head) {
    lt_loader_flush(loader);
    lt_screen screen = {head, place(loader, &loader->tensors, lt_screen_bytes(head))};
    if (screen.memory)
        lt_target_screen_kernels(loader->target)->make(loader->device, screen);
    return screen;
}

static bool find_vector(lt_loader *loader, const char *name, int count, lt_stored_tensor *tensor) {
    if (!find(loader, name, 0, NULL, tensor))
        return false;
    if (element_count(tensor) != (size_t)count || tensor->dtype > LT_F16)
        lt_error_set(&loader->failure, LATENS_INVALID, "",
                     "%s: tensor %s has %zu elements of %s, but the config asks for %d of 16 bits or more",
                     tensor->path, name, element_count(tensor), lt_dtype_name(tensor->dtype), count);
    return lt_loader_ok(loader);
}

const float *lt_load_vector(lt_loader *loader, lt_weight_shard elements, float mean, float deviation,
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

lt_projection lt_load_projection(lt_loader *loader, lt_weight_shard rows, lt_weight_shard columns, bool bias,
                                 const char *name) {
    return load_projection(loader, (lt_matrix_request){rows, columns}, bias, name);
}

lt_projection lt_load_bottleneck(lt_loader *loader, lt_weight_shard rows, lt_weight_shard columns, bool bias,
                                 const char *name) {
    return load_projection(loader, (lt_matrix_request){rows, columns, .bottleneck = true}, bias, name);
}

lt_norm lt_load_norm(lt_loader *loader, int width, float epsilon, const char *name) {
    return (lt_norm){lt_load_vector(loader, lt_whole(width), 1, 0.1f, "%s.weight", name), epsilon};
}

lt_norm lt_load_scaled_norm(lt_loader *loader, int width, float epsilon, float scale, const char *name) {
    char weight[96];
    snprintf(weight, sizeof weight, "%s.weight", name);
    tensor_name full = full_name(loader, weight);
    lt_stored_tensor tensor;
    if (scale == 0 || !loader->weights || !find_vector(loader, full.text, width, &tensor))
        return lt_load_norm(loader, width, epsilon, name);
    float *values = calloc((size_t)width, sizeof *values);
    if (!values)
        (void)LT_FAIL_MEMORY(&loader->failure);
    for (int i = 0; values && i < width; i++)
        values[i] = scale * lt_load(tensor.data, tensor.dtype, i);
    lt_norm norm = {.weight = lt_load_values(loader, values, width), .epsilon = epsilon};
    free(values);
    return norm;
}

const float *lt_load_values(lt_loader *loader, const float *values, int count) {
    lt_stored_matrix matrix = {values, LT_F32, lt_whole(1), lt_whole(count)};
    const float *copy = count ? copy_as_fp32(loader, &loader->tensors, matrix) : NULL;
    lt_loader_flush(loader);
    return copy;
}

const int32_t *lt_load_integers(lt_loader *loader, const int32_t *values, int count) {
    int32_t *to = place(loader, &loader->tensors, (size_t)count * sizeof *to);
    if (to)
        loader->device->ops->upload(loader->device, to, values, (size_t)count * sizeof *to);
    return to;
}
