/* Calling the kernel of a case, and comparing what it leaves. */
#include "run.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum { TIMED_CALLS = 5, SHOWN_DIFFERENCES = 4 };

static size_t host_bytes(const rig_buffer *buffer) {
    return (size_t)buffer->rows * buffer->row_bytes;
}

/* Moves a buffer, guard bands included, between the device and a host copy that starts at `host`. */
static void transfer(lt_device *device, const rig_buffer *buffer, char *host, bool upload) {
    bool dense = buffer->pitch == buffer->row_bytes;
    int pieces = dense ? 1 : buffer->rows;
    for (int i = -1; i <= pieces; i++) {
        size_t bytes = dense ? host_bytes(buffer) : buffer->row_bytes;
        char *address = buffer->device + (size_t)LT_MAX(i, 0) * buffer->pitch;
        if (i < 0 || i == pieces) {
            bytes = RIG_GUARD_BYTES;
            address = i < 0 ? buffer->allocation : buffer->device + (size_t)buffer->rows * buffer->pitch;
        }
        if (bytes && upload)
            device->ops->upload(device, address, host, bytes);
        else if (bytes)
            device->ops->download(device, host, address, bytes);
        host += bytes;
    }
}

static void upload_inputs(const rig *r) {
    rig_run *run = r->run;
    for (size_t i = 0; i < run->buffers.count; i++) {
        rig_buffer *buffer = &run->buffers.items[i];
        if (!buffer->saved) {
            size_t bytes = host_bytes(buffer) + (size_t)2 * RIG_GUARD_BYTES;
            buffer->saved = memcpy(rig_need(malloc(bytes)), buffer->host - RIG_GUARD_BYTES, bytes);
        }
        transfer(run->device, buffer, buffer->saved, true);
    }
    if (r->exec.scratch_bytes)
        run->device->ops->fill(run->device, r->exec.scratch, 0xff, r->exec.scratch_bytes);
}

/* Returns a hash of all that is meant to be repeatable. */
static uint64_t download_results(rig_run *run) {
    uint64_t hash = 0;
    if (run->failure.status || run->device->ops->synchronize(run->device, &run->failure))
        return 0;
    for (size_t i = 0; i < run->buffers.count; i++) {
        rig_buffer *buffer = &run->buffers.items[i];
        transfer(run->device, buffer, buffer->host - RIG_GUARD_BYTES, false);
        if (buffer->tolerance >= 0)
            hash = XXH3_64bits_withSeed(buffer->host, host_bytes(buffer), hash);
    }
    run->device->ops->synchronize(run->device, &run->failure);
    return hash;
}

static void start_clock(rig_run *run) {
    uint32_t *checksum = (uint32_t *)((char *)run->flush + run->flush_bytes);
    lt_device_kernels(run->device)
        ->read_through((lt_exec){.device = run->device}, run->flush, run->flush_bytes, checksum);
    run->device->ops->record(run->device, run->start);
}

static void stop_clock(rig_run *run) {
    const lt_device_ops *ops = run->device->ops;
    ops->record(run->device, run->end);
    if (ops->wait(run->device, run->end, &run->failure) == LATENS_OK) {
        double seconds = ops->seconds_between(run->device, run->start, run->end);
        run->seconds = run->seconds > 0 ? fmin(run->seconds, seconds) : seconds;
    }
}

static void replay_graph(const rig *r) {
    lt_device *device = r->run->device;
    lt_graph *graph;
    if (device->ops->end_graph(device, &graph, &r->run->failure) != LATENS_OK)
        return;
    upload_inputs(r);
    device->ops->launch_graph(device, graph);
    device->ops->synchronize(device, &r->run->failure);
    device->ops->destroy_graph(device, graph);
}

bool rig_repeat(rig *r) {
    rig_run *run = r->run;
    bool has_graphs = run->device->ops->begin_graph;
    switch (run->calls++) {
    case 0:
        upload_inputs(r);
        return true;
    case 1:
        run->first_hash = download_results(run);
        if (run->is_definition || run->failure.status)
            return false;
        if (has_graphs)
            run->device->ops->begin_graph(run->device);
        else
            upload_inputs(r);
        return true;
    case 2:
        if (has_graphs)
            replay_graph(r);
        if (download_results(run) != run->first_hash && !run->failure.status)
            lt_error_set(&run->failure, LATENS_INTERNAL, "", "two equal calls gave different bits");
        break;
    default:
        stop_clock(run);
    }
    if (!run->flush || run->bytes == 0 || run->failure.status || run->calls > 2 + TIMED_CALLS)
        return false;
    start_clock(run);
    return true;
}

static double finite_rms(const char *row, lt_dtype dtype, int64_t count) {
    double squares = 0, finite = 0;
    for (int64_t i = 0; i < count; i++) {
        double x = lt_load(row, dtype, i);
        squares += isfinite(x) ? x * x : 0;
        finite += isfinite(x);
    }
    return sqrt(squares / fmax(finite, 1));
}

/* Adds the row's differences to *wrong. Bit equality is judged two bytes at a time. */
static void compare_row(const rig_buffer *buffer, size_t index, int row, const char *expected, long *wrong) {
    const char *actual = buffer->host + (size_t)row * buffer->row_bytes;
    if (memcmp(actual, expected, buffer->row_bytes) == 0)
        return;
    lt_dtype dtype = buffer->tolerance > 0 ? buffer->dtype : LT_BF16;
    int64_t count = (int64_t)(buffer->row_bytes / lt_dtype_bytes(dtype));
    double rms = buffer->tolerance > 0 ? finite_rms(expected, dtype, count) : 0;
    for (int64_t i = 0; i < count; i++) {
        float a = lt_load(actual, dtype, i), e = lt_load(expected, dtype, i);
        if (lt_float_bits(a) == lt_float_bits(e))
            continue;
        if (buffer->tolerance == 0) {
            if (++*wrong <= SHOWN_DIFFERENCES)
                printf("    buffer %zu, row %d, byte %ld: 0x%04x, not 0x%04x\n", index, row, (long)i * 2,
                       lt_float_bits(a) >> 16, lt_float_bits(e) >> 16);
            continue;
        }
        bool close =
            isfinite(e) ? fabsf(a - e) <= buffer->tolerance * (fabsf(e) + rms) : isnan(e) && isnan(a);
        if (!close && ++*wrong <= SHOWN_DIFFERENCES)
            printf("    buffer %zu, row %d, column %ld: %g, not %g\n", index, row, (long)i, a, e);
    }
}

static bool guard_is_whole(const char *guard) {
    return guard[0] == (char)0xff && memcmp(guard, guard + 1, RIG_GUARD_BYTES - 1) == 0;
}

bool rig_run_matches(const rig_run *run, const rig_run *definition) {
    if (run->failure.status) {
        printf("    %s\n", run->failure.message);
        return false;
    }
    bool matches = true;
    for (size_t i = 0; i < run->buffers.count; i++) {
        const rig_buffer *buffer = &run->buffers.items[i], *expected = &definition->buffers.items[i];
        long wrong = 0, wrong_rows = 0;
        if (!guard_is_whole(buffer->host - RIG_GUARD_BYTES) ||
            !guard_is_whole(buffer->host + host_bytes(buffer))) {
            printf("    buffer %zu: written outside its bounds\n", i);
            matches = false;
        }
        for (int row = 0; buffer->tolerance >= 0 && row < buffer->rows; row++) {
            long before = wrong;
            size_t expected_row = (size_t)(buffer->periodic ? row % RIG_PERIOD : row);
            compare_row(buffer, i, row, expected->host + expected_row * buffer->row_bytes, &wrong);
            wrong_rows += wrong > before;
        }
        if (wrong)
            printf("    buffer %zu: %ld differences in %ld of %d rows\n", i, wrong, wrong_rows, buffer->rows);
        matches = matches && !wrong;
    }
    return matches;
}
