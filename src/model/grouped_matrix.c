#include "model/grouped_matrix.h"

#include "device/cpu/cpu_device.h"
#include "model/quantizer.h"

enum { ELEMENTS_PER_TASK = 1 << 15 };

int lt_grouped_part_size(const lt_grouped_matrix *matrix) {
    lt_share columns = matrix->stored.columns;
    int cuts = matrix->group | columns.first | columns.count | columns.idle | LT_MAX_GROUP;
    int size = cuts & -cuts; /* the largest power of two that divides them all */
    return size >= LT_MIN_GROUP && matrix->scale_dtype != LT_F32 ? size : 0;
}

typedef struct conversion {
    const lt_grouped_matrix *matrix;
    lt_grouped_band band;
    int part_size, rows_per_task;
} conversion;

/* One group of the whole matrix. It points into the checkpoint, or at its own storage. */
typedef struct group {
    const void *codes, *scale;
    uint8_t own_codes[LT_MAX_GROUP];
    uint16_t own_scale;
} group;

static void read_group(const lt_grouped_matrix *matrix, int64_t row, int column, group *read) {
    const lt_stored_matrix *stored = &matrix->stored;
    if (stored->dtype == matrix->dtype) {
        int64_t element = row * stored->columns.total + column;
        read->codes = (const char *)stored->data + lt_array_bytes(matrix->dtype, element);
        read->scale =
            (const char *)stored->scales + lt_array_bytes(matrix->scale_dtype, element / matrix->group);
        return;
    }
    float values[LT_MAX_GROUP];
    lt_stored_read(stored, row, column, matrix->group, values);
    read->own_scale = lt_quantize_group(values, matrix->group, matrix->dtype, read->own_codes);
    read->codes = read->own_codes;
    read->scale = &read->own_scale;
}

/* Each of these writes elements `first` to `end` of a group, from element `at` of the band on. */
static void write_codes(const conversion *job, const group *from, int first, int end, int64_t at) {
    lt_dtype dtype = job->band.dtype;
    size_t scale_bytes = lt_dtype_bytes(job->matrix->scale_dtype);
    memcpy((char *)job->band.data + lt_array_bytes(dtype, at),
           (const char *)from->codes + lt_array_bytes(dtype, first),
           (size_t)lt_array_bytes(dtype, end - first));
    char *scale = (char *)job->band.scales + (size_t)(at / job->part_size) * scale_bytes;
    for (int i = first; i < end; i += job->part_size, scale += scale_bytes)
        memcpy(scale, from->scale, scale_bytes);
}

static void write_values(const conversion *job, const group *from, int first, int end, int64_t at) {
    float scale = lt_load(from->scale, job->matrix->scale_dtype, 0);
    for (int i = first; i < end; i++)
        lt_store(job->band.data, job->band.dtype, at++,
                 scale * lt_load_code(from->codes, job->matrix->dtype, i));
}

static void convert_row(const conversion *job, int64_t row) {
    const lt_grouped_matrix *matrix = job->matrix;
    lt_share columns = matrix->stored.columns;
    bool stays_grouped = job->band.dtype == matrix->dtype;
    int64_t start = row * columns.count;
    for (int done = 0; done < columns.count;) {
        int column = columns.first + done, first = column % matrix->group;
        int count = LT_MIN(matrix->group - first, columns.count - done);
        group read;
        read_group(matrix, matrix->stored.rows.first + job->band.first_row + row, column - first, &read);
        (stays_grouped ? write_codes : write_values)(job, &read, first, first + count, start + done);
        done += count;
    }
    if (stays_grouped) /* a scale of zero makes idle columns zero */
        memset((char *)job->band.scales + lt_array_bytes(matrix->scale_dtype, start / job->part_size), 0,
               (size_t)lt_array_bytes(matrix->scale_dtype, columns.idle / job->part_size));
    else
        memset((char *)job->band.data + lt_array_bytes(job->band.dtype, start), 0,
               (size_t)lt_array_bytes(job->band.dtype, columns.idle));
}

static void convert_rows(const void *shared, int task, int thread) {
    (void)thread;
    const conversion *job = shared;
    int first = task * job->rows_per_task, end = LT_MIN(first + job->rows_per_task, job->band.rows);
    for (int row = first; row < end; row++)
        convert_row(job, row);
}

void lt_grouped_convert(lt_device *host, const lt_grouped_matrix *matrix, lt_grouped_band band) {
    conversion job = {matrix, band, lt_grouped_part_size(matrix),
                      (int)lt_ceil_div(ELEMENTS_PER_TASK, matrix->stored.columns.count)};
    lt_cpu_run(host, (int)lt_ceil_div(band.rows, job.rows_per_task), convert_rows, &job);
}
