/* Times sparse attention. Each query names distinct positions of a context, in random order. */
#include "cli/bench_attention.h"

/* The pool is 5.5 GB on a GPU. Quantising is slow, so a cache repeats the values of its first rows. */
enum { GPU_POOL_ROWS = 1 << 23, CPU_POOL_ROWS = 1 << 18, DISTINCT_ROWS = 1 << 15 };

typedef struct workload {
    attention_trial *trial;
    int context;
    int pages;                    /* that the timed rank has of a context */
    int call_pages;               /* from one call's pages to the next's: 0 if they share the pool */
    lt_attend_sparse_args attend; /* of call 0, whose inputs the other calls' follow */
    lt_compact_args compact;      /* without positions unless it is timed too */
} workload;

static void count_work(workload *w) {
    attention_trial *trial = w->trial;
    const attention_shape *shape = trial->shape;
    const lt_paged_rows *cache = &trial->cache;
    double entries = (double)w->attend.tokens * shape->top_k, owned = entries / shape->ranks;
    double elements = shape->heads * (BENCH_ROW + BENCH_LATENT); /* of a token's queries and outputs */
    double rows = fmin(owned, (double)w->pages * cache->page_size);
    trial_set_work(trial,
                   rows * (double)lt_row_bytes(cache->format, cache->dtype, cache->width) +
                       entries * sizeof(int32_t) +
                       w->attend.tokens * elements * (double)lt_dtype_bytes(trial->bench->target.dtype),
                   2 * owned * elements);
}

static int32_t *ascending(attention_trial *trial, int count) {
    int32_t *values = trial_host_array(trial, (size_t)count, sizeof *values);
    for (int i = 0; values && i < count; i++)
        values[i] = i;
    return values;
}

static int32_t *upload_ascending(attention_trial *trial, int count) {
    return trial_upload(trial, ascending(trial, count), (size_t)count, sizeof(int32_t));
}

static int32_t *upload_equal(attention_trial *trial, int count, int32_t value) {
    int32_t *values = trial_host_array(trial, (size_t)count, sizeof *values);
    for (int i = 0; values && i < count; i++)
        values[i] = value;
    return trial_upload(trial, values, (size_t)count, sizeof *values);
}

static void make_cache(workload *w) {
    attention_trial *trial = w->trial;
    lt_device *device = trial->exec.device;
    lt_paged_rows *cache = &w->attend.cache;
    cache->page_count = w->pages;
    size_t page_bytes = (size_t)cache->page_bytes;
    size_t bytes = ((size_t)w->pages + (size_t)(trial->calls - 1) * (size_t)w->call_pages) * page_bytes;
    cache->data = trial_allocate(trial, bytes);
    int pages = LT_MIN(w->pages, (int)lt_ceil_div(DISTINCT_ROWS, cache->page_size));
    lt_cache_update_args update = {.tokens = pages * cache->page_size, .cache = *cache};
    update.input = trial_random_rows(trial, update.tokens, BENCH_ROW, trial->bench->target.dtype);
    update.transform = (lt_head_transform){.heads = 1, .head_dim = BENCH_ROW};
    update.slots = upload_ascending(trial, update.tokens);
    if (trial->failed)
        return;
    lt_device_kernels(device)->cache_update(trial->exec, &update);
    for (size_t filled = (size_t)pages * page_bytes; filled < bytes; filled *= 2)
        device->ops->copy(device, (char *)cache->data + filled, cache->data, LT_MIN(filled, bytes - filled));
}

/* [calls][tokens][k] positions, or if `as_slots` their slots on the timed rank. */
static int32_t *make_lists(const workload *w, bool as_slots) {
    size_t k = (size_t)w->attend.k, count = (size_t)w->trial->calls * (size_t)w->attend.tokens * k;
    int32_t *deck = ascending(w->trial, w->context);
    int32_t *lists = trial_host_array(w->trial, count, sizeof *lists);
    for (size_t list = 0; lists && list < count; list += k) {
        for (size_t i = 0; i < k; i++) {
            size_t drawn = i + ((lt_mix64(list + i) >> 32) * ((size_t)w->context - i) >> 32);
            int32_t position = deck[drawn];
            deck[drawn] = deck[i];
            deck[i] = position;
            lists[list + i] = as_slots ? lt_shard_row(w->compact.shard, position) : position;
        }
    }
    return trial_upload(w->trial, lists, count, sizeof *lists);
}

/* Each token is a sequence, and they all have the one page table. */
static void make_compaction(workload *w) {
    lt_compact_args *compact = &w->compact;
    int tokens = w->attend.tokens;
    compact->batch = (lt_attention_batch){tokens, tokens, .max_queries = 1, .table_stride = w->pages};
    compact->batch.query_starts = upload_ascending(w->trial, tokens + 1);
    compact->batch.seats = upload_equal(w->trial, tokens, 0);
    compact->batch.page_tables = upload_ascending(w->trial, w->pages);
    compact->k = w->attend.k;
    compact->page_size = w->attend.cache.page_size;
    compact->positions = make_lists(w, false);
    compact->slots = trial_allocate(w->trial, (size_t)tokens * (size_t)compact->k * sizeof(int32_t));
    w->attend.slots = compact->slots;
}

static void make_inputs(workload *w) {
    attention_trial *trial = w->trial;
    const attention_shape *shape = trial->shape;
    lt_dtype dtype = trial->bench->target.dtype;
    int tokens = trial->calls * w->attend.tokens;
    make_cache(w);
    w->attend.queries = trial_random_rows(trial, tokens, shape->heads * BENCH_ROW, dtype);
    w->attend.output = trial_random_rows(trial, tokens, shape->heads * BENCH_LATENT, dtype);
    w->attend.lse = trial_random_rows(trial, w->attend.tokens, shape->heads, LT_F32).data;
    w->attend.counts = w->compact.counts = upload_equal(trial, tokens, shape->top_k);
    if (shape->ranks > 1 && !shape->masked)
        make_compaction(w);
    else
        w->attend.slots = make_lists(w, true);
}

static void queue_call(const workload *w, int64_t call) {
    lt_exec exec = w->trial->exec;
    lt_attend_sparse_args attend = w->attend;
    int64_t token = call * attend.tokens;
    if (w->compact.positions) {
        lt_compact_args compact = w->compact;
        compact.positions += token * compact.k;
        lt_device_kernels(exec.device)->compact(exec, &compact);
    } else {
        attend.slots += token * attend.k;
        attend.counts += token;
    }
    attend.cache.data = lt_paged_row(&attend.cache, call * w->call_pages, 0);
    attend.queries = lt_rows_at(attend.queries, token, 0);
    attend.output = lt_rows_at(attend.output, token, 0);
    w->trial->backend->attend_sparse(exec, &attend);
}

static void queue_calls(void *argument) {
    const workload *w = argument;
    for (int call = 0; call < w->trial->calls; call++)
        queue_call(w, call);
}

latens_status time_sparse_attention(attention_trial *trial, latens_error *error) {
    const attention_shape *shape = trial->shape;
    int pool_rows = trial->bench->target.kind == LT_DEVICE_CUDA ? GPU_POOL_ROWS : CPU_POOL_ROWS;
    workload w = {.trial = trial,
                  .context = shape->context ? shape->context : pool_rows,
                  .attend = {trial->absorbed, trial->scale, shape->batch * shape->queries, shape->top_k,
                             .cache = trial->cache},
                  .compact.shard = {0, shape->ranks, 1}};
    w.pages = (int)lt_ceil_div(w.context, (int64_t)shape->ranks * trial->cache.page_size);
    w.call_pages = shape->context ? w.pages : 0;
    count_work(&w);
    make_inputs(&w);
    return trial_measure(trial, queue_calls, &w, error);
}
