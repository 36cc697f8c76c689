/* What timing dense and sparse attention have in common: the back end, the memory and the clock. */
#include "cli/bench_attention.h"

#include "attention/attention.h"
#include "kernels/measure.h"

enum { MAX_CALLS = 32 };

latens_status trial_open(attention_trial *trial, const attention_bench *bench, const attention_shape *shape,
                         latens_error *error) {
    bool fp8 = shape->suite == SPARSE_DECODE || shape->suite == SPARSE_MIXED;
    lt_paged_rows cache = {.dtype = fp8 ? LT_E4M3 : bench->target.dtype,
                           .width = BENCH_ROW,
                           .page_size = bench->page_size,
                           .format = fp8 ? LT_ROWS_FP8_DS_MLA : LT_ROWS_PLAIN};
    cache.page_bytes = cache.page_size * lt_row_bytes(cache.format, cache.dtype, cache.width);
    cache.page_bytes = lt_ceil_div(cache.page_bytes, 128) * 128;
    *trial = (attention_trial){.bench = bench,
                               .shape = shape,
                               .exec = {bench->device, NULL, lt_attention_scratch(bench->target)},
                               .absorbed = {shape->heads, 1, BENCH_ROW, BENCH_LATENT, 0},
                               .scale = 1 / sqrtf(BENCH_NOPE + BENCH_ROPE),
                               .cache = cache};
    trial->exec.scratch = trial_allocate(trial, trial->exec.scratch_bytes);
    lt_attention_layer layer = {.shape = trial->absorbed,
                                .up = {.nope_dim = BENCH_NOPE, .value_dim = BENCH_VALUE},
                                .sparse = shape->top_k > 0};
    return lt_attention_choose(bench->device, bench->backend_name, &layer, bench->target.dtype, cache,
                               &trial->backend, error);
}

void trial_close(attention_trial *trial) {
    lt_device *device = trial->exec.device;
    for (int i = 0; i < trial->allocation_count; i++)
        device->ops->release(device, trial->allocations[i].memory, trial->allocations[i].bytes);
    lt_arena_free(&trial->arena);
}

void trial_set_work(attention_trial *trial, double bytes, double operations) {
    trial->bytes = bytes;
    trial->operations = operations;
    /* Enough calls to hide the clock, within a few gigabytes and some milliseconds. */
    double scale = trial->bench->target.kind == LT_DEVICE_CUDA ? 1 : 1e-3;
    trial->calls = (int)fmax(1, fmin(MAX_CALLS, scale * fmin(8e9 / bytes, 4e12 / operations)));
    uint64_t free_bytes, total_bytes;
    trial->exec.device->ops->memory(trial->exec.device, &free_bytes, &total_bytes);
    trial->failed = trial->failed || 1.5 * bytes * trial->calls > (double)free_bytes;
}

void *trial_host_array(attention_trial *trial, size_t count, size_t item_bytes) {
    void *memory = trial->failed ? NULL : lt_arena_alloc(&trial->arena, count, item_bytes);
    trial->failed = !memory;
    return memory;
}

void *trial_allocate(attention_trial *trial, size_t bytes) {
    lt_device *device = trial->exec.device;
    void *memory = trial->failed ? NULL : device->ops->allocate(device, bytes);
    trial->failed = !memory;
    trial->allocations[trial->allocation_count].memory = memory;
    trial->allocations[trial->allocation_count++].bytes = bytes;
    return memory;
}

void *trial_upload(attention_trial *trial, const void *values, size_t count, size_t item_bytes) {
    void *memory = trial_allocate(trial, count * item_bytes);
    if (memory)
        trial->exec.device->ops->upload(trial->exec.device, memory, values, count * item_bytes);
    return memory;
}

lt_rows trial_random_rows(attention_trial *trial, int64_t rows, int width, lt_dtype dtype) {
    size_t count = (size_t)rows * (size_t)width;
    void *memory = trial_allocate(trial, count * lt_dtype_bytes(dtype));
    if (memory)
        lt_device_kernels(trial->exec.device)
            ->fill_random(trial->exec, memory, dtype, count, (uint64_t)trial->allocation_count << 40, 0, 1);
    return (lt_rows){memory, dtype, width};
}

latens_status trial_measure(attention_trial *trial, void (*queue)(void *work), void *work,
                            latens_error *error) {
    if (trial->failed)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s has no room for this shape", trial->exec.device->name);
    LT_TRY(lt_measure_cold(trial->exec.device, queue, work, trial->bench->replays, &trial->seconds, error));
    trial->seconds /= trial->calls;
    return LATENS_OK;
}
