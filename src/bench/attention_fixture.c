/* What timing dense and sparse attention have in common: the back end, the memory and the clock. */
#include "bench/attention.h"

#include "attention/attention.h"
#include "kernels/measure.h"

enum { MAX_CALLS = 32, DISTINCT_ROWS = 1 << 15 };

latens_status fixture_open(attention_fixture *fixture, const attention_bench *bench,
                           const attention_shape *shape, latens_error *error) {
    bool fp8 = shape->format != LT_ROWS_PLAIN;
    lt_paged_rows cache = {.dtype = fp8 ? LT_E4M3 : bench->target.dtype,
                           .width = BENCH_ROW,
                           .page_size = bench->page_size,
                           .format = shape->format,
                           .scales = {.keys = 1, .values_from = BENCH_ROW},
                           .scale_span = BENCH_LATENT};
    cache.page_bytes = cache.page_size * lt_row_bytes(&cache);
    cache.page_bytes = lt_ceil_div(cache.page_bytes, 128) * 128;
    *fixture = (attention_fixture){.bench = bench,
                                   .shape = shape,
                                   .exec = {bench->device, NULL, lt_attention_scratch(bench->target)},
                                   .absorbed = {shape->heads, 1, BENCH_ROW, BENCH_LATENT, 0},
                                   .scale = 1 / sqrtf((float)(shape->nope_dim + BENCH_ROPE)),
                                   .cache = cache};
    fixture->exec.scratch = fixture_allocate(fixture, fixture->exec.scratch_bytes);
    lt_attention_layer layer = {.shape = fixture->absorbed,
                                .up = {.nope_dim = shape->nope_dim, .value_dim = shape->value_dim},
                                .sparse = shape->top_k > 0};
    return lt_attention_choose(bench->device, bench->backend_name, &layer, bench->target.dtype, cache,
                               &fixture->backend, error);
}

void fixture_close(attention_fixture *fixture) {
    lt_device *device = fixture->exec.device;
    for (int i = 0; i < fixture->allocation_count; i++)
        device->ops->release(device, fixture->allocations[i].memory, fixture->allocations[i].bytes);
    lt_arena_free(&fixture->arena);
}

void fixture_set_work(attention_fixture *fixture, double bytes, double operations) {
    fixture->bytes = bytes;
    fixture->operations = operations;
    /* Enough calls to hide the clock, within a few gigabytes and some milliseconds. */
    double scale = lt_target_backend(fixture->bench->target)->uses_host_memory ? 1e-3 : 1;
    fixture->calls = (int)fmax(1, fmin(MAX_CALLS, scale * fmin(8e9 / bytes, 4e12 / operations)));
    uint64_t free_bytes, total_bytes;
    fixture->exec.device->ops->memory(fixture->exec.device, &free_bytes, &total_bytes);
    fixture->failed = fixture->failed || 1.5 * bytes * fixture->calls > (double)free_bytes;
}

void *fixture_host_array(attention_fixture *fixture, size_t count, size_t item_bytes) {
    void *memory = fixture->failed ? NULL : lt_arena_alloc(&fixture->arena, count, item_bytes);
    fixture->failed = !memory;
    return memory;
}

void *fixture_allocate(attention_fixture *fixture, size_t bytes) {
    lt_device *device = fixture->exec.device;
    void *memory = fixture->failed ? NULL : device->ops->allocate(device, bytes);
    fixture->failed = !memory;
    fixture->allocations[fixture->allocation_count].memory = memory;
    fixture->allocations[fixture->allocation_count++].bytes = bytes;
    return memory;
}

void *fixture_upload(attention_fixture *fixture, const void *values, size_t count, size_t item_bytes) {
    void *memory = fixture_allocate(fixture, count * item_bytes);
    if (memory)
        fixture->exec.device->ops->upload(fixture->exec.device, memory, values, count * item_bytes);
    return memory;
}

lt_rows fixture_random_rows(attention_fixture *fixture, int64_t rows, int width, lt_dtype dtype) {
    size_t count = (size_t)rows * (size_t)width;
    void *memory = fixture_allocate(fixture, count * lt_dtype_bytes(dtype));
    if (memory)
        lt_device_kernels(fixture->exec.device)
            ->fill_random(fixture->exec, memory, dtype, count, (uint64_t)fixture->allocation_count << 40, 0,
                          1);
    return (lt_rows){memory, dtype, width};
}

int32_t *fixture_ascending(attention_fixture *fixture, int count) {
    int32_t *values = fixture_host_array(fixture, (size_t)count, sizeof *values);
    for (int i = 0; values && i < count; i++)
        values[i] = i;
    return values;
}

int32_t *fixture_upload_ascending(attention_fixture *fixture, int count) {
    return fixture_upload(fixture, fixture_ascending(fixture, count), (size_t)count, sizeof(int32_t));
}

/* Quantising is slow, so a cache repeats the values of its first rows. */
void fixture_fill_cache(attention_fixture *fixture, lt_paged_rows *cache, size_t pages) {
    lt_device *device = fixture->exec.device;
    size_t page_bytes = (size_t)cache->page_bytes, bytes = pages * page_bytes;
    cache->data = fixture_allocate(fixture, bytes);
    int distinct = (int)LT_MIN(cache->page_count, lt_ceil_div(DISTINCT_ROWS, cache->page_size));
    lt_cache_update_args update = {.tokens = distinct * cache->page_size, .cache = *cache};
    update.input = fixture_random_rows(fixture, update.tokens, BENCH_ROW, fixture->bench->target.dtype);
    update.transform = (lt_head_transform){.heads = 1, .head_dim = BENCH_ROW};
    update.slots = fixture_upload_ascending(fixture, update.tokens);
    if (fixture->failed)
        return;
    lt_device_kernels(device)->cache_update(fixture->exec, &update);
    for (size_t filled = (size_t)distinct * page_bytes; filled < bytes; filled *= 2)
        device->ops->copy(device, (char *)cache->data + filled, cache->data, LT_MIN(filled, bytes - filled));
}

latens_status fixture_measure(attention_fixture *fixture, void (*queue)(void *work), void *work,
                              latens_error *error) {
    if (fixture->failed)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s has no room for this shape", fixture->exec.device->name);
    LT_TRY(lt_measure_cold(fixture->exec.device, queue, work, fixture->bench->replays, &fixture->seconds,
                           error));
    fixture->seconds /= fixture->calls;
    return LATENS_OK;
}
