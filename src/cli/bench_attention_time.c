/* Times one shape: a replay is up to 32 calls on disjoint random inputs with randomly placed pages, as one
 * graph where the device has them. Caches are flushed before each replay, and the median counts. */
#include "cli/bench_attention.h"

#include "attention/attention.h"
#include "kernels/measure.h"

#include <stdlib.h>

enum { MAX_CALLS = 32, MAX_ALLOCATIONS = 16, ROW = BENCH_LATENT + BENCH_ROPE };

typedef struct workload {
    const attention_bench *bench;
    const attention_shape *shape;
    const lt_attention_backend *backend;
    int calls, tokens, rows, pages; /* all but the first are for one call */
    lt_exec exec;
    lt_attend_paged_args paged; /* of call 0, whose inputs the other calls' follow */
    lt_attend_expanded_args expanded;
    lt_slice slice;
    lt_rows gathered;

    struct {
        void *memory;
        size_t bytes;
    } allocations[MAX_ALLOCATIONS];
    int allocation_count;
    lt_arena arena;
    bool failed;
} workload;

static void *allocate(workload *w, size_t bytes) {
    lt_device *device = w->bench->device;
    void *memory = w->failed ? NULL : device->ops->allocate(device, bytes);
    w->failed = !memory;
    w->allocations[w->allocation_count].memory = memory;
    w->allocations[w->allocation_count++].bytes = bytes;
    return memory;
}

static const void *upload(workload *w, const void *values, size_t count, size_t item_bytes) {
    void *memory = allocate(w, count * item_bytes);
    if (memory)
        w->bench->device->ops->upload(w->bench->device, memory, values, count * item_bytes);
    return memory;
}

/* `rows` rows for each call. */
static lt_rows random_rows(workload *w, int64_t rows, int width, lt_dtype dtype) {
    size_t count = (size_t)w->calls * (size_t)rows * (size_t)width;
    void *memory = allocate(w, count * lt_dtype_bytes(dtype));
    if (memory)
        lt_device_kernels(w->exec.device)
            ->fill_random(w->exec, memory, dtype, count, (uint64_t)w->allocation_count << 40, 0, 1);
    return (lt_rows){memory, dtype, width};
}

static void count_work(workload *w, attention_timing *timing) {
    const attention_shape *shape = w->shape;
    lt_attention_batch *batch = &w->paged.batch;
    double pairs = 0;
    for (int s = 0; s < shape->batch; s++) {
        int length = attention_shape_length(shape, s), queries = attention_shape_queries(shape, s);
        int pages = (int)lt_ceil_div(length, w->bench->page_size);
        if (shape->prefill)
            w->slice.segments[w->slice.count++] = (lt_segment){s, w->tokens, queries, w->rows, length, 0};
        w->tokens += queries;
        w->rows += length;
        w->pages += pages;
        batch->table_stride = LT_MAX(batch->table_stride, pages);
        batch->max_queries = LT_MAX(batch->max_queries, queries);
        pairs += queries * (length - (queries - 1) / 2.0);
    }
    double pair_width = shape->prefill ? BENCH_NOPE + BENCH_ROPE + BENCH_VALUE : ROW + BENCH_LATENT;
    double row_width = shape->prefill ? shape->heads * (BENCH_NOPE + BENCH_VALUE) + BENCH_ROPE : ROW;
    lt_dtype dtype = w->bench->target.dtype;
    timing->operations = 2 * pairs * shape->heads * pair_width;
    timing->bytes =
        w->rows * row_width * (double)lt_dtype_bytes(shape->prefill ? dtype : w->bench->cache_dtype) +
        (double)w->tokens * shape->heads * pair_width * (double)lt_dtype_bytes(dtype);
    /* Enough calls to hide the clock, within a few gigabytes and some milliseconds. */
    double scale = w->bench->target.kind == LT_DEVICE_CUDA ? 1 : 1e-3;
    w->calls = (int)fmax(1, fmin(MAX_CALLS, scale * fmin(8e9 / timing->bytes, 4e12 / timing->operations)));
    timing->calls = w->calls;
}

static void make_batch(workload *w) {
    const attention_shape *shape = w->shape;
    lt_attention_batch *batch = &w->paged.batch;
    size_t count = (size_t)shape->batch, table_size = (size_t)w->calls * count * (size_t)batch->table_stride;
    int32_t *starts = lt_arena_alloc(&w->arena, 3 * count + 1, sizeof *starts);
    int32_t *tables = lt_arena_alloc(&w->arena, table_size, sizeof *tables);
    int32_t *order = lt_arena_alloc(&w->arena, (size_t)w->calls * (size_t)w->pages, sizeof *order);
    lt_visible *visible = lt_arena_alloc(&w->arena, (size_t)w->tokens, sizeof *visible);
    w->failed = w->failed || !starts || !tables || !order || !visible;
    if (w->failed)
        return;
    int32_t *lengths = starts + count + 1, *seats = lengths + count;
    for (int s = 0; s < shape->batch; s++) {
        seats[s] = s;
        lengths[s] = attention_shape_length(shape, s);
        starts[s + 1] = starts[s] + attention_shape_queries(shape, s);
        for (int t = starts[s]; t < starts[s + 1]; t++)
            visible[t].end = lengths[s] - (starts[s + 1] - 1 - t);
    }
    for (int i = 0; i < w->calls * w->pages; i++) {
        uint64_t other = lt_mix64((uint64_t)i) % (uint64_t)(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (size_t table = 0; table < (size_t)w->calls * count; table++)
        for (int page = 0; page * w->bench->page_size < lengths[table % count]; page++)
            tables[table * (size_t)batch->table_stride + (size_t)page] = *order++;
    batch->tokens = w->tokens;
    batch->sequences = shape->batch;
    batch->query_starts = upload(w, starts, count + 1, sizeof *starts);
    batch->lengths = upload(w, lengths, count, sizeof *lengths);
    batch->seats = upload(w, seats, count, sizeof *seats);
    batch->visible = upload(w, visible, (size_t)w->tokens, sizeof *visible);
    batch->page_tables = upload(w, tables, table_size, sizeof *tables);
}

static void make_inputs(workload *w) {
    int heads = w->shape->heads;
    lt_dtype dtype = w->bench->target.dtype;
    lt_paged_rows *cache = &w->paged.cache;
    w->exec.scratch_bytes = lt_attention_scratch(w->bench->target);
    w->exec.scratch = allocate(w, w->exec.scratch_bytes);
    make_batch(w);
    cache->page_count = w->calls * w->pages;
    cache->data = random_rows(w, (int64_t)w->pages * cache->page_size, ROW, cache->dtype).data;
    if (!w->shape->prefill) {
        w->paged.queries = random_rows(w, w->tokens, heads * ROW, dtype);
        w->paged.output = random_rows(w, w->tokens, heads * BENCH_LATENT, dtype);
        w->paged.lse = random_rows(w, w->tokens, heads, LT_F32).data;
        return;
    }
    w->gathered = random_rows(w, w->rows, ROW, dtype);
    w->expanded = (lt_attend_expanded_args){heads,
                                            BENCH_NOPE,
                                            BENCH_ROPE,
                                            BENCH_VALUE,
                                            w->paged.scale,
                                            &w->slice,
                                            .visible = w->paged.batch.visible};
    w->expanded.queries = random_rows(w, w->tokens, heads * (BENCH_NOPE + BENCH_ROPE), dtype);
    w->expanded.keys_values = random_rows(w, w->rows, heads * (BENCH_NOPE + BENCH_VALUE), dtype);
    w->expanded.output = random_rows(w, w->tokens, heads * BENCH_VALUE, dtype);
}

static void queue_call(const workload *w, int64_t call) {
    lt_attend_paged_args paged = w->paged;
    paged.batch.page_tables += call * paged.batch.sequences * paged.batch.table_stride;
    if (!w->shape->prefill) {
        paged.queries = lt_rows_at(paged.queries, call * w->tokens, 0);
        paged.output = lt_rows_at(paged.output, call * w->tokens, 0);
        w->backend->attend_paged(w->exec, &paged);
        return;
    }
    lt_attend_expanded_args args = w->expanded;
    lt_rows rows = lt_rows_at(w->gathered, call * w->rows, 0);
    args.queries = lt_rows_at(args.queries, call * w->tokens, 0);
    args.output = lt_rows_at(args.output, call * w->tokens, 0);
    args.keys_values = lt_rows_at(args.keys_values, call * w->rows, 0);
    args.rope_keys = lt_rows_at(rows, 0, BENCH_LATENT);
    if (w->shape->paged)
        w->backend->gather(w->exec, &(lt_gather_args){&w->slice, paged.batch.page_tables,
                                                      paged.batch.table_stride, paged.cache, rows});
    w->backend->attend_expanded(w->exec, &args);
}

static void queue_calls(void *argument) {
    const workload *w = argument;
    for (int call = 0; call < w->calls; call++)
        queue_call(w, call);
}

static latens_status time_workload(workload *w, attention_timing *timing, latens_error *error) {
    const attention_bench *bench = w->bench;
    w->paged.shape = (lt_attention_shape){w->shape->heads, 1, ROW, BENCH_LATENT, 0};
    w->paged.scale = 1 / sqrtf(BENCH_NOPE + BENCH_ROPE);
    w->paged.cache =
        (lt_paged_rows){.dtype = bench->cache_dtype, .width = ROW, .page_size = bench->page_size};
    w->paged.cache.page_bytes = (int64_t)bench->page_size * ROW * (int64_t)lt_dtype_bytes(bench->cache_dtype);
    lt_attention_layer layer = {.shape = w->paged.shape,
                                .up = {.nope_dim = BENCH_NOPE, .value_dim = BENCH_VALUE}};
    LT_TRY(lt_attention_choose(bench->device, bench->backend_name, &layer, bench->target.dtype,
                               w->paged.cache, &w->backend, error));
    timing->backend = w->backend->name;
    count_work(w, timing);
    uint64_t free_bytes, total_bytes;
    bench->device->ops->memory(bench->device, &free_bytes, &total_bytes);
    w->failed = 1.5 * timing->bytes * w->calls > (double)free_bytes;
    make_inputs(w);
    if (w->failed)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s has no room for this shape", bench->device->name);
    LT_TRY(lt_measure_cold(bench->device, queue_calls, w, bench->replays, &timing->seconds, error));
    timing->seconds /= w->calls;
    return LATENS_OK;
}

latens_status attention_time(const attention_bench *bench, const attention_shape *shape,
                             attention_timing *timing, latens_error *error) {
    workload w = {.bench = bench, .shape = shape, .exec.device = bench->device};
    latens_status status = time_workload(&w, timing, error);
    for (int i = 0; i < w.allocation_count; i++)
        bench->device->ops->release(bench->device, w.allocations[i].memory, w.allocations[i].bytes);
    lt_arena_free(&w.arena);
    return status;
}
