#include "weights/grouped_matrix.h"

#include "weights/quantizer.h"

lt_grouped_matrix lt_grouped_as_stored(lt_stored_matrix stored) {
    lt_dtype scale_dtype = stored.groups.zero_points ? LT_F32 : stored.scale_dtype;
    return (lt_grouped_matrix){stored, stored.dtype, scale_dtype, stored.groups.columns};
}

int lt_grouped_part_size(const lt_grouped_matrix *matrix) {
    lt_weight_shard columns = matrix->stored.columns;
    bool is_nvfp4 = matrix->scale_dtype == LT_E4M3;
    int cuts = (is_nvfp4 ? 0 : matrix->group) | columns.first | columns.count | columns.idle | LT_MAX_GROUP;
    int size = cuts & -cuts; /* the largest power of two that divides them all */
    return size < LT_MIN_GROUP ? 0 : is_nvfp4 ? LT_NVFP4_GROUP : size;
}

typedef struct conversion {
    const lt_grouped_matrix *matrix;
    lt_grouped_band band;
    int part_size;
    int64_t first_row; /* of the band, in the whole matrix */
} conversion;

static void *element_at(const conversion *job, int64_t index) {
    return (char *)job->band.data + lt_array_bytes(job->band.dtype, index);
}

static void *scale_at(const conversion *job, int64_t index) {
    return (char *)job->band.scales + lt_array_bytes(job->matrix->scale_dtype, index / job->part_size);
}

/* Each of these writes `count` elements that lie in one group, from column `at` of the band's `row` on. */
typedef void run_writer(const conversion *job, int64_t row, int at, int count);

static void write_values(const conversion *job, int64_t index, const float *values, int count) {
    for (int i = 0; i < count; i++)
        lt_store(job->band.data, job->band.dtype, index + i, values[i]);
}

static void dequantize_run(const conversion *job, int64_t row, int at, int count) {
    const lt_stored_matrix *stored = &job->matrix->stored;
    float values[LT_MAX_GROUP];
    lt_stored_dequantize(stored, job->first_row + row, stored->columns.first + at, count, values);
    write_values(job, row * stored->columns.count + at, values, count);
}

static void write_scales(const conversion *job, int64_t index, const void *scale, int count) {
    for (int i = 0; i < count; i += job->part_size)
        memcpy(scale_at(job, index + i), scale, lt_dtype_bytes(job->matrix->scale_dtype));
}

static void repack_run(const conversion *job, int64_t row, int at, int count) {
    const lt_stored_matrix *stored = &job->matrix->stored;
    int64_t index = row * stored->columns.count + at, whole_row = job->first_row + row;
    int column = stored->columns.first + at;
    lt_stored_codes(stored, whole_row, column, count, element_at(job, index));
    const void *scale = lt_stored_scale(stored, whole_row, column);
    uint32_t with_zero_point;
    if (stored->dtype == LT_INT4 && job->matrix->scale_dtype == LT_F32) { /* see lt_take_zero_point */
        with_zero_point = (lt_float_bits(lt_load(scale, stored->scale_dtype, 0)) & ~15u) |
                          (uint32_t)lt_stored_zero_point(stored, whole_row, column);
        scale = &with_zero_point;
    }
    write_scales(job, index, scale, count);
}

static void quantize_run(const conversion *job, int64_t row, int at, int count) {
    const lt_grouped_matrix *matrix = job->matrix;
    int64_t index = row * matrix->stored.columns.count + at;
    int column = matrix->stored.columns.first + at, first = column % matrix->group;
    float values[LT_MAX_GROUP];
    uint8_t codes[LT_MAX_GROUP];
    lt_stored_read(&matrix->stored, job->first_row + row, column - first, matrix->group, values);
    uint16_t scale = lt_quantize_group(values, matrix->group, matrix->dtype, codes);
    if (job->band.dtype == matrix->dtype) {
        memcpy(element_at(job, index), codes + lt_array_bytes(matrix->dtype, first),
               (size_t)lt_array_bytes(matrix->dtype, count));
        write_scales(job, index, &scale, count);
        return;
    }
    for (int i = 0; i < count; i++)
        values[i] = lt_from_bf16(scale) * lt_load_code(codes, matrix->dtype, first + i);
    write_values(job, index, values, count);
}

/* A transposed matrix is read down its rows, a few columns at a time, so that each cache line is fetched
 * once. */
static void write_runs(const conversion *job, run_writer *write) {
    const lt_stored_matrix *stored = &job->matrix->stored;
    int group = job->matrix->group, rows_at_once = lt_stored_is_transposed(stored) ? job->band.rows : 1;
    for (int first = 0; first < job->band.rows; first += rows_at_once)
        for (int at = 0, count; at < stored->columns.count; at += count) {
            count = LT_MIN(group - (stored->columns.first + at) % group, stored->columns.count - at);
            count = LT_MIN(count, LT_MAX_GROUP);
            for (int row = first; row < first + rows_at_once; row++)
                write(job, row, at, count);
        }
}

/* Copies the band's part of an array that has an element for every `span` columns. */
static void copy_rows(const conversion *job, const void *from, lt_dtype dtype, int span, char *to) {
    const lt_stored_matrix *stored = &job->matrix->stored;
    size_t pitch = (size_t)lt_array_bytes(dtype, lt_ceil_div(stored->columns.total, span));
    size_t bytes = (size_t)lt_array_bytes(dtype, stored->columns.count / span), rows = (size_t)job->band.rows;
    const char *first = (const char *)from + (size_t)job->first_row * pitch +
                        lt_array_bytes(dtype, stored->columns.first / span);
    if (bytes == pitch)
        memcpy(to, first, rows * bytes);
    for (size_t row = 0; bytes < pitch && row < rows; row++)
        memcpy(to + row * bytes, first + row * pitch, bytes);
}

static bool is_stored_as_kernels_take_it(const conversion *job) {
    const lt_stored_matrix *stored = &job->matrix->stored;
    return stored->groups.packing == LT_PACKED_AS_KERNELS && stored->groups.rows == 1 &&
           stored->groups.columns == job->part_size &&
           !(stored->dtype == LT_INT4 && job->matrix->scale_dtype == LT_F32);
}

void lt_grouped_convert(const lt_grouped_matrix *matrix, lt_grouped_band band) {
    const lt_stored_matrix *stored = &matrix->stored;
    conversion job = {matrix, band, lt_grouped_part_size(matrix), stored->rows.first + band.first_row};
    bool stays_grouped = band.dtype == matrix->dtype;
    if (stored->dtype != matrix->dtype) {
        write_runs(&job, quantize_run);
    } else if (stays_grouped && is_stored_as_kernels_take_it(&job)) {
        copy_rows(&job, stored->data, stored->dtype, 1, band.data);
        copy_rows(&job, stored->scales, matrix->scale_dtype, matrix->group, band.scales);
    } else {
        write_runs(&job, stays_grouped ? repack_run : dequantize_run);
    }
    int idle = stored->columns.idle;
    for (int64_t row = 0; idle && row < band.rows; row++)
        if (stays_grouped) /* a scale of zero makes idle columns zero */
            memset(scale_at(&job, row * stored->columns.count), 0,
                   (size_t)lt_array_bytes(matrix->scale_dtype, idle / job.part_size));
        else
            memset(element_at(&job, row * stored->columns.count), 0,
                   (size_t)lt_array_bytes(band.dtype, idle));
}
