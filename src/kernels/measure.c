#include "kernels/measure.h"

#include "kernels/kernels.h"

enum { PASSES = 10 };

static latens_status time_passes(lt_device *device, char *buffer, size_t bytes, lt_event *start,
                                 lt_event *end, double *bandwidth, latens_error *error) {
    const lt_kernels *kernels = lt_device_kernels(device);
    lt_exec exec = {.device = device};
    uint32_t *checksum = (uint32_t *)(buffer + bytes);
    kernels->fill_random(exec, buffer, LT_BF16, bytes / 2 + sizeof *checksum, 0, 0, 1);
    *bandwidth = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        device->ops->record(device, start);
        kernels->read_through(exec, buffer, bytes, checksum);
        device->ops->record(device, end);
        LT_TRY(device->ops->wait(device, end, error));
        *bandwidth = fmax(*bandwidth, (double)bytes / device->ops->seconds_between(device, start, end));
    }
    return LATENS_OK;
}

latens_status lt_measure_read_bandwidth(lt_device *device, double *bandwidth, latens_error *error) {
    const lt_device_ops *ops = device->ops;
    size_t bytes = device->kind == LT_DEVICE_CUDA ? 2 * LT_GIB : LT_GIB;
    char *buffer = ops->allocate(device, bytes + LT_DEVICE_ALIGNMENT);
    lt_event *start = ops->create_event(device), *end = ops->create_event(device);
    latens_status status = buffer && start && end
                               ? time_passes(device, buffer, bytes, start, end, bandwidth, error)
                               : LT_FAIL(error, LATENS_NO_MEMORY, "no room to measure the read bandwidth");
    if (start)
        ops->destroy_event(device, start);
    if (end)
        ops->destroy_event(device, end);
    ops->release(device, buffer, bytes + LT_DEVICE_ALIGNMENT);
    return status;
}
