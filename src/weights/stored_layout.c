#include "weights/stored_layout.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* A tensor of codes, MODULE.`codes`, and the scales that go with it. */
typedef struct layout {
    const char *codes, *type; /* as safetensors names it */
    lt_dtype dtype;
    lt_packing packing;
    const char *scales;
} layout;

static const layout LAYOUTS[] = {
    {"weight", "F8_E4M3", LT_E4M3_CODE, LT_PACKED_AS_KERNELS, "weight_scale_inv"},
    {"weight", "F8_E4M3", LT_E4M3_CODE, LT_PACKED_AS_KERNELS, "weight_scale"},
    {"weight", "F8_E4M3", LT_E4M3_CODE, LT_PACKED_AS_KERNELS, "scale"},
    {"weight", "U8", LT_E2M1, LT_PACKED_AS_KERNELS, "weight_scale"}, /* ModelOpt and Quark */
    {"weight", "I8", LT_INT8, LT_PACKED_AS_KERNELS,
     "weight_scale"},                                         /* compressed-tensors, with 8 or 4 bits */
    {"weight", "I8", LT_E2M1, LT_PACKED_AS_KERNELS, "scale"}, /* DeepSeek */
    {"weight", "I8", LT_INT4, LT_PACKED_SIGN_FLIPPED, "weight_scale_inv"}, /* W4AFP8 */
    {"weight_packed", "I32", LT_INT4, LT_PACKED_AS_KERNELS, "weight_scale"},
    {"weight_packed", "I32", LT_INT8, LT_PACKED_SIGN_FLIPPED, "weight_scale"},
    {"weight_packed", "U8", LT_E2M1, LT_PACKED_AS_KERNELS, "weight_scale"},
    {"qweight", "I32", LT_INT4, LT_PACKED_AWQ, "scales"},
    {"qweight", "I32", LT_INT4, LT_PACKED_GPTQ, "scales"},
    {"qweight", "I32", LT_INT8, LT_PACKED_GPTQ, "scales"},
};

typedef struct module_search {
    lt_tensor_search in;
    const char *name;
    int length;     /* of the module's name and its dot */
    char part[256]; /* the name of the tensor that was last looked for */
} module_search;

static module_search search_of(lt_tensor_search in, const char *name) {
    const char *dot = strrchr(name, '.');
    return (module_search){.in = in, .name = name, .length = dot ? (int)(dot + 1 - name) : 0};
}

static bool has_part(module_search *search, const char *part, lt_stored_tensor *tensor) {
    snprintf(search->part, sizeof search->part, "%.*s%s", search->length, search->name, part);
    return lt_weights_find_any(search->in.weights, search->part, tensor);
}

static latens_status take_part(module_search *search, const char *part, lt_stored_tensor *tensor,
                               latens_error *error) {
    if (!has_part(search, part, tensor))
        return lt_weights_find(search->in.weights, search->part, tensor, error);
    lt_weights_mark(search->in.weights, search->part, search->in.used);
    return LATENS_OK;
}

bool lt_is_narrow_matrix(const lt_weights *weights, const char *name) {
    module_search search = search_of((lt_tensor_search){.weights = weights}, name);
    lt_stored_tensor tensor;
    for (size_t i = 0; i < LT_COUNT(LAYOUTS) && strcmp(name + search.length, "weight") == 0; i++)
        if ((!i || strcmp(LAYOUTS[i].codes, LAYOUTS[i - 1].codes) != 0) &&
            has_part(&search, LAYOUTS[i].codes, &tensor))
            return !lt_is_one_of(tensor.type, "F32|BF16|F16") || i;
    return false;
}

/* Only whole words count, so the shape of a matrix that would need a partial one matches no tensor. */
static void shape_of_codes(const layout *l, const lt_stored_matrix *matrix, int64_t shape[2]) {
    int per_entry = (strcmp(l->type, "I32") == 0 ? 4 : 1) * (l->dtype >= LT_INT4 ? 2 : 1);
    int rows = matrix->rows.total, columns = matrix->columns.total;
    int packed = l->packing == LT_PACKED_AWQ ? rows : columns,
        entries = packed % per_entry ? 0 : packed / per_entry;
    shape[0] = l->packing == LT_PACKED_AWQ ? columns : l->packing == LT_PACKED_GPTQ ? entries : rows;
    shape[1] = l->packing == LT_PACKED_GPTQ ? rows : entries;
}

/* How many of a layout's four conditions the tensors meet: the codes' name, their type, their shape, and
 * scales. */
enum { NAMED = 1, TYPED, SHAPED, SCALED };

static int fit_of(module_search *search, const layout *l, const lt_stored_matrix *matrix) {
    lt_stored_tensor tensor;
    int64_t shape[2];
    if (!has_part(search, l->codes, &tensor))
        return 0;
    if (strcmp(tensor.type, l->type) != 0)
        return NAMED;
    shape_of_codes(l, matrix, shape);
    if (lt_stored_check_shape(&tensor, 2, shape, NULL) != LATENS_OK)
        return TYPED;
    return has_part(search, l->scales, &tensor) ? SCALED : SHAPED;
}

/* The layout that fits best, so that an error is about what the checkpoint's makers meant. */
static const layout *choose_layout(module_search *search, const lt_stored_matrix *matrix) {
    const layout *best = LAYOUTS;
    int best_fit = 0;
    for (size_t i = 0; i < LT_COUNT(LAYOUTS) && best_fit < SCALED; i++) {
        int fit = fit_of(search, &LAYOUTS[i], matrix);
        best = fit > best_fit ? &LAYOUTS[i] : best;
        best_fit = LT_MAX(fit, best_fit);
    }
    return best;
}

/* How many of `total` elements each of `count` scales covers, or 0. The last may cover fewer only if the
 * config names the size, or it is that of FP8's blocks. */
static int span_of(int total, int64_t count, int named, bool may_be_block) {
    if (named && lt_ceil_div(total, named) == count)
        return named;
    if (may_be_block && lt_ceil_div(total, LT_BLOCK) == count)
        return LT_BLOCK;
    return count > 0 && total % count == 0 ? (int)(total / count) : 0;
}

static bool suits_codes(const lt_stored_matrix *matrix) {
    lt_stored_groups groups = matrix->groups;
    if (!groups.rows || !groups.columns || (groups.rows > 1 && groups.packing >= LT_PACKED_GPTQ))
        return false;
    bool is_whole = groups.rows >= matrix->rows.total && groups.columns >= matrix->columns.total;
    if (groups.rows > 1 && groups.rows != groups.columns && !is_whole) /* blocks are square */
        return false;
    if (matrix->dtype == LT_E2M1)
        return matrix->scale_dtype == LT_E8M0
                   ? groups.columns == LT_MIN_GROUP
                   : matrix->scale_dtype == LT_E4M3 && groups.columns == LT_NVFP4_GROUP;
    return matrix->scale_dtype <= LT_F16 || (matrix->dtype == LT_E4M3_CODE && matrix->scale_dtype == LT_E8M0);
}

/* Scales are a scalar, one for each row, [rows][groups], or ModelOpt's [rows][1][groups][1]. */
static latens_status read_scales(const lt_stored_tensor *scales, const lt_scheme *scheme,
                                 lt_stored_matrix *matrix, latens_error *error) {
    bool is_bytes = strcmp(scales->type, "U8") == 0, is_fp8 = matrix->dtype == LT_E4M3_CODE;
    int64_t first = scales->rank ? scales->shape[0] : 1, second = 1;
    for (int i = 1; i < scales->rank; i++)
        second *= scales->shape[i];
    bool is_transposed = lt_stored_is_transposed(matrix);
    int64_t rows = is_transposed ? second : first, columns = is_transposed ? first : second;
    matrix->scales = scales->data;
    matrix->scale_dtype = is_bytes ? LT_E8M0 : scales->dtype;
    bool is_block = is_fp8 && (!scheme || scheme->dtype == LT_E4M3);
    matrix->groups.rows = span_of(matrix->rows.total, rows, scheme ? scheme->block_rows : 0, is_block);
    matrix->groups.columns = span_of(matrix->columns.total, columns, scheme ? scheme->group : 0, is_block);
    if ((is_bytes || lt_is_one_of(scales->type, "F32|BF16|F16|F8_E4M3|F8_E8M0")) && suits_codes(matrix))
        return LATENS_OK;
    return LT_FAIL(error, LATENS_INVALID,
                   "%s: tensor %s has %" PRId64 " by %" PRId64
                   " scales of %s, which do not suit %d by %d codes of %s",
                   scales->path, scales->name, rows, columns, scales->type, matrix->rows.total,
                   matrix->columns.total, lt_dtype_name(matrix->dtype));
}

static latens_status take_integers(module_search *search, const char *part, int rank, const int64_t *shape,
                                   lt_stored_tensor *tensor, latens_error *error) {
    LT_TRY(take_part(search, part, tensor, error));
    if (strcmp(tensor->type, "I32") != 0)
        return LT_FAIL(error, LATENS_INVALID, "%s: tensor %s is stored as %s, not I32", tensor->path,
                       tensor->name, tensor->type);
    return lt_stored_check_shape(tensor, rank, shape, error);
}

static latens_status read_zero_points(module_search *search, lt_stored_matrix *matrix, latens_error *error) {
    bool is_transposed = lt_stored_is_transposed(matrix);
    int64_t words = lt_ceil_div(matrix->rows.total, 8),
            groups = lt_ceil_div(matrix->columns.total, matrix->groups.columns);
    const int64_t shape[] = {is_transposed ? groups : words, is_transposed ? words : groups};
    lt_stored_tensor zero_points;
    LT_TRY(
        take_integers(search, is_transposed ? "qzeros" : "weight_zero_point", 2, shape, &zero_points, error));
    matrix->groups.zero_points = zero_points.data;
    matrix->groups.zero_point_offset = search->in.format->zero_point_offset;
    return LATENS_OK;
}

/* ModelOpt multiplies by it, and compressed-tensors divides. */
static latens_status read_matrix_scale(module_search *search, const layout *l, lt_stored_matrix *matrix,
                                       latens_error *error) {
    bool divides = strcmp(l->codes, "weight_packed") == 0;
    lt_stored_tensor tensor;
    LT_TRY(take_part(search, divides ? "weight_global_scale" : "weight_scale_2", &tensor, error));
    bool is_scalar =
        lt_is_one_of(tensor.type, "F32|BF16|F16") && tensor.bytes == lt_dtype_bytes(tensor.dtype);
    float stored = is_scalar ? lt_load(tensor.data, tensor.dtype, 0) : NAN;
    matrix->groups.matrix_scale = divides ? 1 / stored : stored;
    return isfinite(matrix->groups.matrix_scale) && stored >= 0
               ? LATENS_OK
               : LT_FAIL(error, LATENS_INVALID, "%s: tensor %s must be one positive number", tensor.path,
                         tensor.name);
}

static bool is_zeros(const lt_stored_tensor *tensor) {
    const char *bytes = tensor->data;
    return !tensor->bytes || (!bytes[0] && memcmp(bytes, bytes + 1, tensor->bytes - 1) == 0);
}

/* GPTQ's tools also save each column's group, zero points that are all the same, and a bias of zeros where
 * the model has none. */
static latens_status check_gptq_extras(module_search *search, const lt_stored_matrix *matrix,
                                       latens_error *error) {
    lt_stored_tensor tensor;
    if (has_part(search, "qzeros", &tensor))
        lt_weights_mark(search->in.weights, search->part, search->in.used);
    if (has_part(search, "bias", &tensor) && is_zeros(&tensor))
        lt_weights_mark(search->in.weights, search->part, search->in.used);
    if (!has_part(search, "g_idx", &tensor))
        return LATENS_OK;
    LT_TRY(take_integers(search, "g_idx", 1, (const int64_t[]){matrix->columns.total}, &tensor, error));
    for (int column = 0; column < matrix->columns.total; column++) {
        int32_t group;
        memcpy(&group, (const char *)tensor.data + (size_t)column * sizeof group, sizeof group);
        if (group != column / matrix->groups.columns)
            return LT_FAIL(error, LATENS_UNSUPPORTED,
                           "%s: tensor %s permutes the groups, which is not supported", tensor.path,
                           tensor.name);
    }
    return LATENS_OK;
}

/* Only the config tells 4-bit codes in bytes from 8-bit ones, so the first row must bear it out. */
static latens_status narrow_to_4_bits(const lt_stored_tensor *codes, lt_stored_matrix *matrix,
                                      latens_error *error) {
    const int8_t *row = codes->data;
    for (int i = 0; i < matrix->columns.total; i++)
        if (row[i] < -8 || row[i] > 7)
            return LT_FAIL(error, LATENS_INVALID, "%s: tensor %s has codes of 8 bits, but the config says 4",
                           codes->path, codes->name);
    if (matrix->columns.total % 2 == 0) {
        matrix->dtype = LT_INT4;
        matrix->groups.packing = LT_PACKED_IN_BYTES;
    }
    return LATENS_OK;
}

static latens_status take_codes(module_search *search, const layout *l, lt_stored_matrix *matrix,
                                lt_stored_tensor *codes, latens_error *error) {
    int64_t shape[2];
    shape_of_codes(l, matrix, shape);
    LT_TRY(take_part(search, l->codes, codes, error));
    if (strcmp(codes->type, l->type) != 0)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "%s: tensor %s is stored as %s, which no supported format does", codes->path,
                       codes->name, codes->type);
    LT_TRY(lt_stored_check_shape(codes, 2, shape, error));
    matrix->data = codes->data;
    matrix->dtype = l->dtype;
    matrix->groups = (lt_stored_groups){.packing = l->packing, .matrix_scale = 1};
    return LATENS_OK;
}

latens_status lt_find_narrow_matrix(lt_tensor_search in, const char *name, lt_stored_matrix *matrix,
                                    latens_error *error) {
    module_search search = search_of(in, name);
    const layout *l = choose_layout(&search, matrix);
    const lt_scheme *scheme = lt_stored_format_scheme(in.format, name);
    lt_stored_tensor codes, scales, shape;
    LT_TRY(take_codes(&search, l, matrix, &codes, error));
    if (!scheme && (l->packing >= LT_PACKED_GPTQ || (!in.format->declared && l->dtype != LT_E4M3_CODE)))
        return LT_FAIL(
            error, LATENS_INVALID, "%s: tensor %s is quantised, but config.json %s", codes.path, codes.name,
            in.format->declared ? "leaves it out of its quantization_config" : "has no quantization_config");
    if (l->dtype == LT_INT8 && l->packing == LT_PACKED_AS_KERNELS && scheme && scheme->dtype == LT_INT4)
        LT_TRY(narrow_to_4_bits(&codes, matrix, error));
    LT_TRY(take_part(&search, l->scales, &scales, error));
    LT_TRY(read_scales(&scales, scheme, matrix, error));
    if (has_part(&search, "weight_shape", &shape)) /* it repeats what the config says */
        lt_weights_mark(in.weights, search.part, in.used);
    if (matrix->dtype == LT_E4M3_CODE && matrix->groups.rows == LT_BLOCK &&
        matrix->groups.columns == LT_BLOCK) {
        matrix->dtype = LT_E4M3;
        matrix->groups = (lt_stored_groups){0};
    }
    if (matrix->dtype == LT_INT4 && scheme && scheme->has_zero_points)
        LT_TRY(read_zero_points(&search, matrix, error));
    if (matrix->scale_dtype == LT_E4M3)
        LT_TRY(read_matrix_scale(&search, l, matrix, error));
    return l->packing == LT_PACKED_GPTQ && in.used ? check_gptq_extras(&search, matrix, error) : LATENS_OK;
}

void lt_assume_narrow_matrix(const lt_scheme *scheme, lt_stored_matrix *matrix) {
    matrix->dtype = scheme->dtype;
    matrix->scale_dtype = scheme->has_zero_points         ? LT_F32
                          : scheme->scale_dtype == LT_F16 ? LT_BF16
                                                          : scheme->scale_dtype;
    matrix->groups =
        (lt_stored_groups){.columns = scheme->group ? scheme->group : matrix->columns.total, .rows = 1};
}

bool lt_is_activation_scale(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot &&
           lt_is_one_of(dot + 1,
                        "input_scale|input_global_scale|input_zero_point|output_scale|q_scale|prob_scale");
}
