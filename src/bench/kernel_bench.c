#include "bench/kernel_bench.h"

#include "engine/plan.h"
#include "kernels/measure.h"

#include <stdlib.h>

enum { RUNS = 15 };

static const size_t FLUSH_BYTES = 512 * LT_MIB;

static latens_status create_device(const char *name, lt_device **device, latens_error *error) {
    latens_options *options;
    LT_TRY(latens_options_create(NULL, &options, error));
    latens_status status = latens_options_set(options, "device", name, error);
    if (status == LATENS_OK)
        status = lt_device_open(options, device, error);
    latens_options_destroy(options);
    return status;
}

latens_status cli_kernel_bench_open(cli_kernel_bench *bench, const char *device, latens_error *error) {
    LT_TRY(create_device(device, &bench->device, error));
    bench->kernels = lt_device_kernels(bench->device);
    bench->target = lt_target_of(bench->device, LT_BF16);
    return lt_measure_read_bandwidth(bench->device, &bench->bandwidth, error);
}

void cli_kernel_bench_clear(cli_kernel_bench *bench) {
    while (bench->allocations.count) {
        cli_allocation last = bench->allocations.items[--bench->allocations.count];
        bench->device->ops->release(bench->device, last.memory, last.bytes);
    }
    bench->out_of_memory = false;
}

void cli_kernel_bench_close(cli_kernel_bench *bench) {
    if (!bench->device)
        return;
    cli_kernel_bench_clear(bench);
    free(bench->allocations.items);
    bench->device->ops->destroy(bench->device);
}

/* The CPU would grant memory that it does not have, so this asks what is free first. */
void *cli_kernel_bench_allocate(cli_kernel_bench *bench, size_t bytes) {
    lt_device *device = bench->device;
    uint64_t free_bytes, total_bytes;
    device->ops->memory(device, &free_bytes, &total_bytes);
    void *memory = bench->out_of_memory || bytes > free_bytes ? NULL : device->ops->allocate(device, bytes);
    if (memory && LT_VEC_PUSH(&bench->allocations, (cli_allocation){memory, bytes})) {
        device->ops->fill(device, memory, 1, bytes);
        return memory;
    }
    device->ops->release(device, memory, bytes);
    bench->out_of_memory = true;
    return NULL;
}

void *cli_kernel_bench_copy(cli_kernel_bench *bench, const void *values, size_t bytes) {
    void *memory = cli_kernel_bench_allocate(bench, bytes);
    if (memory)
        bench->device->ops->upload(bench->device, memory, values, bytes);
    return memory;
}

void *cli_kernel_bench_random(cli_kernel_bench *bench, lt_dtype dtype, size_t count, float mean,
                              float deviation) {
    void *memory = cli_kernel_bench_allocate(bench, count * lt_dtype_bytes(dtype));
    if (memory)
        bench->kernels->fill_random((lt_exec){.device = bench->device}, memory, dtype, count,
                                    lt_mix64(bench->allocations.count), mean, deviation);
    return memory;
}

typedef struct timer {
    void (*work)(void *context);
    void *context;
    char *flush; /* FLUSH_BYTES, then a checksum */
    lt_event *start, *end;
    lt_graph *graph; /* or NULL */
} timer;

static int compare_seconds(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static latens_status time_runs(const cli_kernel_bench *bench, timer *t, double *median, latens_error *error) {
    lt_device *device = bench->device;
    const lt_device_ops *ops = device->ops;
    t->work(t->context);
    if (ops->begin_graph) {
        ops->begin_graph(device);
        t->work(t->context);
        LT_TRY(ops->end_graph(device, &t->graph, error));
    }
    double seconds[RUNS];
    for (int run = 0; run < RUNS; run++) {
        bench->kernels->read_through((lt_exec){.device = device}, t->flush, FLUSH_BYTES,
                                     (uint32_t *)(t->flush + FLUSH_BYTES));
        ops->record(device, t->start);
        if (t->graph)
            ops->launch_graph(device, t->graph);
        else
            t->work(t->context);
        ops->record(device, t->end);
        LT_TRY(ops->wait(device, t->end, error));
        seconds[run] = ops->seconds_between(device, t->start, t->end);
    }
    qsort(seconds, RUNS, sizeof *seconds, compare_seconds);
    *median = seconds[RUNS / 2];
    return LATENS_OK;
}

latens_status cli_kernel_bench_time(cli_kernel_bench *bench, void (*work)(void *context), void *context,
                                    double *seconds, latens_error *error) {
    lt_device *device = bench->device;
    const lt_device_ops *ops = device->ops;
    timer t = {.work = work, .context = context};
    t.flush = cli_kernel_bench_allocate(bench, FLUSH_BYTES + sizeof(uint32_t));
    t.start = ops->create_event(device);
    t.end = ops->create_event(device);
    latens_status status = t.flush && t.start && t.end
                               ? time_runs(bench, &t, seconds, error)
                               : LT_FAIL(error, LATENS_NO_MEMORY,
                                         "%s has no room for this shape; choose a smaller one", device->name);
    if (t.graph)
        ops->destroy_graph(device, t.graph);
    if (t.start)
        ops->destroy_event(device, t.start);
    if (t.end)
        ops->destroy_event(device, t.end);
    return status;
}
