#include "kernels/measure.h"

#include <stdlib.h>
#include <time.h>

enum { PASSES = 10, REST_NANOSECONDS = 100000000 };

/* Events, and a buffer of random bf16 values that is followed by a checksum. */
typedef struct stopwatch {
    lt_device *device;
    lt_event *start, *end;
    char *buffer, *staging;
    size_t bytes;
    double times[LT_MAX_REPLAYS]; /* sorted */
} stopwatch;

static latens_status stopwatch_open(stopwatch *watch, lt_device *device, size_t bytes, latens_error *error) {
    *watch = (stopwatch){.device = device, .bytes = bytes};
    watch->start = device->ops->create_event(device);
    watch->end = device->ops->create_event(device);
    watch->buffer = device->ops->allocate(device, bytes + LT_DEVICE_ALIGNMENT);
    if (!watch->start || !watch->end || !watch->buffer)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s has no room for a measurement", device->name);
    lt_device_kernels(device)->fill_random((lt_exec){.device = device}, watch->buffer, LT_BF16,
                                           (bytes + LT_DEVICE_ALIGNMENT) / 2, 0, 0, 1);
    return LATENS_OK;
}

static void stopwatch_close(stopwatch *watch) {
    lt_device *device = watch->device;
    if (watch->start)
        device->ops->destroy_event(device, watch->start);
    if (watch->end)
        device->ops->destroy_event(device, watch->end);
    device->ops->release(device, watch->buffer, watch->bytes + LT_DEVICE_ALIGNMENT);
}

static void read_buffer(void *argument) {
    const stopwatch *watch = argument;
    lt_device_kernels(watch->device)
        ->read_through((lt_exec){.device = watch->device}, watch->buffer, watch->bytes,
                       (uint32_t *)(watch->buffer + watch->bytes));
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static latens_status time_replays(stopwatch *watch, void (*queue)(void *), void *work, bool flush,
                                  int replays, latens_error *error) {
    lt_device *device = watch->device;
    lt_graph *graph = NULL;
    if (device->ops->begin_graph) {
        device->ops->begin_graph(device);
        queue(work);
        LT_TRY(device->ops->end_graph(device, &graph, error));
        device->ops->launch_graph(device, graph); /* the first launch also uploads it */
    }
    latens_status status = LATENS_OK;
    for (int i = 0; i < replays && status == LATENS_OK; i++) {
        if (flush)
            read_buffer(watch);
        device->ops->record(device, watch->start);
        if (graph)
            device->ops->launch_graph(device, graph);
        else
            queue(work);
        device->ops->record(device, watch->end);
        status = device->ops->wait(device, watch->end, error);
        watch->times[i] =
            status == LATENS_OK ? device->ops->seconds_between(device, watch->start, watch->end) : 0;
    }
    if (graph)
        device->ops->destroy_graph(device, graph);
    qsort(watch->times, (size_t)replays, sizeof *watch->times, compare_times);
    return status;
}

latens_status lt_measure_cold(lt_device *device, void (*queue)(void *work), void *work, int replays,
                              double *seconds, latens_error *error) {
    stopwatch watch;
    if (device->kind == LT_DEVICE_CUDA)
        nanosleep(&(struct timespec){.tv_nsec = REST_NANOSECONDS}, NULL);
    latens_status status = stopwatch_open(&watch, device, 512 * LT_MIB, error);
    if (status == LATENS_OK)
        status = time_replays(&watch, queue, work, true, replays, error);
    *seconds = (watch.times[(replays - 1) / 2] + watch.times[replays / 2]) / 2;
    stopwatch_close(&watch);
    return status;
}

static void upload_buffer(void *argument) {
    const stopwatch *watch = argument;
    watch->device->ops->upload(watch->device, watch->buffer, watch->staging, watch->bytes);
}

latens_status lt_measure_upload_rate(lt_device *device, double *rate, latens_error *error) {
    stopwatch watch;
    latens_status status = stopwatch_open(&watch, device, 256 * LT_MIB, error);
    watch.staging = device->ops->allocate_staging(device, watch.bytes);
    if (!watch.staging)
        status = LT_FAIL_MEMORY(error);
    if (status == LATENS_OK) {
        memset(watch.staging, 1, watch.bytes);
        status = time_replays(&watch, upload_buffer, &watch, false, PASSES, error);
    }
    if (status == LATENS_OK)
        *rate = (double)watch.bytes / watch.times[0];
    device->ops->release_staging(device, watch.staging, watch.bytes);
    stopwatch_close(&watch);
    return status;
}

latens_status lt_measure_read_bandwidth(lt_device *device, double *bandwidth, latens_error *error) {
    stopwatch watch;
    latens_status status =
        stopwatch_open(&watch, device, device->kind == LT_DEVICE_CUDA ? 4 * LT_GIB : LT_GIB, error);
    if (status == LATENS_OK)
        status = time_replays(&watch, read_buffer, &watch, false, PASSES, error);
    if (status == LATENS_OK)
        *bandwidth = (double)watch.bytes / watch.times[0];
    stopwatch_close(&watch);
    return status;
}

typedef struct product {
    lt_exec exec;
    lt_linear_args args;
} product;

static void multiply(void *argument) {
    const product *p = argument;
    lt_device_kernels(p->exec.device)->linear(p->exec, &p->args);
}

latens_status lt_measure_product_rate(lt_device *device, lt_target target, double *rate,
                                      latens_error *error) {
    int size = device->kind == LT_DEVICE_CUDA && target.dtype == LT_BF16 ? 8192 : 1024;
    size_t bytes = 3 * lt_rows_bytes(size, size, target.dtype) + lt_linear_scratch(target, size, size);
    stopwatch watch;
    latens_status status = stopwatch_open(&watch, device, lt_device_align(bytes), error);
    if (status == LATENS_OK) {
        product p = {{device, watch.buffer, watch.bytes},
                     {.tokens = size, .dtype = target.dtype, .count = 1}};
        p.args.input = lt_take_rows(&p.exec, size, size, target.dtype);
        p.args.projections[0].weight =
            (lt_weight){lt_take_rows(&p.exec, size, size, LT_BF16).data, LT_BF16, size, size};
        p.args.projections[0].output = lt_take_rows(&p.exec, size, size, target.dtype);
        status = time_replays(&watch, multiply, &p, false, PASSES, error);
    }
    if (status == LATENS_OK)
        *rate = 2.0 * size * size * size / watch.times[0];
    stopwatch_close(&watch);
    return status;
}
