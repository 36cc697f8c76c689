#include "weights/upload_queue.h"

#include "base/containers.h"
#include "device/cpu/cpu_device.h"
#include "kernels/backend.h"
#include "weights/finite.h"

#include <stdlib.h>

/* In bytes read or written, whichever are more. Two batches are all that is resident of the checkpoint. */
enum { BAND_BYTES = 1 << 19, CPU_BATCH_BYTES = 16 << 20, GPU_BATCH_BYTES = 120 << 20 };
/* A fault maps the pages around it too, up to this far. */
enum { FAULT_REACH = 2 << 20 };
enum { ELEMENTS, SCALES, PLANES };

/* What a thread writes of a band's elements, or of its scales. */
typedef struct plane {
    char *on_device, *on_host;
    size_t bytes;
} plane;

typedef struct band {
    lt_grouped_matrix matrix;
    int first_row, rows;
    lt_dtype dtype;
    plane planes[PLANES];
    const void *non_finite; /* from lt_stored_find_non_finite, once the band is converted */
} band;

typedef struct staging_buffer {
    char *memory;
    size_t bytes;
    lt_event *sent;
} staging_buffer;

typedef struct address_range {
    uintptr_t first, end;
} address_range;

struct lt_upload_queue {
    lt_device *device, *host;
    const lt_weights *weights;
    LT_VEC(band) bands;
    size_t batch_bytes;
    staging_buffer buffers[2];
    unsigned batches;
    address_range resident; /* what the last batch read of the checkpoint, until it is evicted */
};

latens_status lt_upload_queue_create(lt_device *device, const lt_weights *weights, lt_upload_queue **queue,
                                     latens_error *error) {
    lt_upload_queue *made = *queue = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    made->device = made->host = device;
    made->weights = weights;
    if (lt_device_backend(device)->uses_host_memory)
        return LATENS_OK;
    made->host = NULL;
    for (size_t i = 0; i < LT_COUNT(made->buffers); i++)
        if (!(made->buffers[i].sent = device->ops->create_event(device)))
            return LT_FAIL_MEMORY(error);
    return lt_cpu_device_create(0, &made->host, error);
}

void lt_upload_queue_destroy(lt_upload_queue *queue) {
    if (!queue)
        return;
    lt_device *device = queue->device;
    for (size_t i = 0; i < LT_COUNT(queue->buffers) && queue->buffers[i].sent; i++) {
        device->ops->wait(device, queue->buffers[i].sent, NULL);
        device->ops->release_staging(device, queue->buffers[i].memory, queue->buffers[i].bytes);
        device->ops->destroy_event(device, queue->buffers[i].sent);
    }
    if (queue->host && queue->host != device)
        queue->host->ops->destroy(queue->host);
    free(queue->bands.items);
    free(queue);
}

/* The check comes second, and finds the band in the processor's cache. */
static void convert_band(band *own) {
    lt_grouped_band to = {.first_row = own->first_row,
                          .rows = own->rows,
                          .dtype = own->dtype,
                          .data = own->planes[ELEMENTS].on_host,
                          .scales = own->planes[SCALES].on_host};
    if (own->matrix.group)
        lt_grouped_convert(&own->matrix, to);
    else
        lt_stored_convert(&own->matrix.stored, to.first_row, to.rows, to.data, to.dtype);
    own->non_finite = lt_stored_find_non_finite(&own->matrix.stored, to.first_row, to.rows);
}

/* Plane `index` of the batch. All elements come before all scales, as they do on the device. */
static plane *plane_at(const lt_upload_queue *queue, size_t index) {
    return &queue->bands.items[index % queue->bands.count].planes[index / queue->bands.count];
}

/* Lays the batch out in `buffer`. Planes keep their alignment, so neighbours on the device stay neighbours. A
 * failure of the device sticks to it, and is reported later. */
static bool stage(lt_upload_queue *queue, staging_buffer *buffer) {
    enum { ALIGNMENT = 16 };
    lt_device *device = queue->device;
    size_t planes = PLANES * queue->bands.count, bytes = 0;
    for (size_t i = 0; i < planes; i++)
        bytes += plane_at(queue, i)->bytes + ALIGNMENT;
    device->ops->wait(device, buffer->sent, NULL);
    if (bytes > buffer->bytes) {
        device->ops->release_staging(device, buffer->memory, buffer->bytes);
        for (buffer->bytes = LT_MIB; buffer->bytes < bytes;)
            buffer->bytes *= 2;
        buffer->memory = device->ops->allocate_staging(device, buffer->bytes);
    }
    if (!buffer->memory)
        return false;
    char *next = buffer->memory;
    for (size_t i = 0; i < planes; i++) {
        plane *own = plane_at(queue, i);
        own->on_host = next + ((uintptr_t)own->on_device - (uintptr_t)next) % ALIGNMENT;
        next = own->bytes ? own->on_host + own->bytes : next;
    }
    return true;
}

static void send(lt_upload_queue *queue, staging_buffer *buffer) {
    lt_device *device = queue->device;
    plane run = *plane_at(queue, 0);
    for (size_t i = 1; i < PLANES * queue->bands.count; i++) {
        const plane *next = plane_at(queue, i);
        if (next->bytes && next->on_device != run.on_device + run.bytes) {
            device->ops->upload(device, run.on_device, run.on_host, run.bytes);
            run = (plane){.on_device = next->on_device, .on_host = next->on_host};
        }
        run.bytes += next->bytes;
    }
    device->ops->upload(device, run.on_device, run.on_host, run.bytes);
    device->ops->record(device, buffer->sent);
}

/* One eviction for the batch costs far less than one for each tensor, since each interrupts all threads. */
static address_range range_read(const lt_upload_queue *queue) {
    uintptr_t first = UINTPTR_MAX, end = 0;
    for (size_t i = 0; i < queue->bands.count; i++) {
        const band *read = &queue->bands.items[i];
        const lt_stored_matrix *stored = &read->matrix.stored;
        first = LT_MIN(first, (uintptr_t)lt_stored_row(stored, read->first_row));
        end = LT_MAX(end, (uintptr_t)lt_stored_row(stored, read->first_row + read->rows - 1));
        if (stored->scales) {
            first = LT_MIN(first, (uintptr_t)stored->scales);
            end = LT_MAX(end, (uintptr_t)stored->scales);
        }
    }
    return (address_range){first - LT_MIN(first, (uintptr_t)FAULT_REACH), end + FAULT_REACH};
}

static void evict(const lt_upload_queue *queue) {
    if (queue->weights && queue->resident.end)
        lt_weights_evict_range(queue->weights, queue->resident.first, queue->resident.end);
}

/* Evicting a batch takes half as long as copying one on all threads, so the first task does it meanwhile. */
static void run_task(const void *context, int index, int thread) {
    (void)thread;
    const lt_upload_queue *queue = context;
    if (index)
        convert_band(&queue->bands.items[index - 1]);
    else
        evict(queue);
}

static latens_status check_finite(const lt_upload_queue *queue, latens_error *error) {
    for (size_t i = 0; i < queue->bands.count; i++)
        if (queue->bands.items[i].non_finite)
            return lt_fail_non_finite(queue->weights, queue->bands.items[i].non_finite, error);
    return LATENS_OK;
}

static latens_status run_batch(lt_upload_queue *queue, latens_error *error) {
    staging_buffer *buffer = queue->host != queue->device ? &queue->buffers[queue->batches++ % 2] : NULL;
    bool ready = !buffer || stage(queue, buffer);
    if (ready)
        lt_cpu_run(queue->host, (int)queue->bands.count + 1, run_task, queue);
    if (ready && buffer)
        send(queue, buffer);
    latens_status status = ready ? check_finite(queue, error) : LT_FAIL_MEMORY(error);
    queue->resident = range_read(queue);
    queue->bands.count = queue->batch_bytes = 0;
    return status;
}

latens_status lt_upload_queue_flush(lt_upload_queue *queue, latens_error *error) {
    latens_status status = queue->bands.count ? run_batch(queue, error) : LATENS_OK;
    evict(queue);
    queue->resident = (address_range){0};
    return status;
}

static plane plane_of(const void *rows, size_t row_bytes, const band *part) {
    char *first = row_bytes ? (char *)rows + (size_t)part->first_row * row_bytes : NULL;
    return (plane){.on_device = first, .on_host = first, .bytes = (size_t)part->rows * row_bytes};
}

latens_status lt_upload_queue_add(lt_upload_queue *queue, lt_grouped_matrix matrix, lt_weight to,
                                  latens_error *error) {
    size_t element_bytes = (size_t)lt_array_bytes(to.dtype, to.columns);
    size_t scale_bytes =
        to.groups.size ? (size_t)lt_array_bytes(to.groups.dtype, to.columns / to.groups.size) : 0;
    size_t row_bytes = LT_MAX(element_bytes + scale_bytes,
                              (size_t)lt_array_bytes(matrix.stored.dtype, matrix.stored.columns.total));
    size_t most = queue->host == queue->device ? CPU_BATCH_BYTES : GPU_BATCH_BYTES;
    band next = {.matrix = matrix, .dtype = to.dtype};
    for (; element_bytes && next.first_row < to.rows; next.first_row += next.rows) {
        next.rows = LT_MIN(to.rows - next.first_row, (int)LT_MAX(BAND_BYTES / row_bytes, 1));
        next.planes[ELEMENTS] = plane_of(to.data, element_bytes, &next);
        next.planes[SCALES] = plane_of(to.groups.scales, scale_bytes, &next);
        queue->batch_bytes += (size_t)next.rows * row_bytes;
        if (!LT_VEC_PUSH(&queue->bands, next))
            return LT_FAIL_MEMORY(error);
        if (queue->batch_bytes >= most)
            LT_TRY(run_batch(queue, error));
    }
    return LATENS_OK;
}
