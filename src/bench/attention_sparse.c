/* Times sparse attention. Each query names distinct positions of a context, in random order. */
#include "bench/attention.h"

/* The pool is 5.5 GB on a GPU. */
enum { GPU_POOL_ROWS = 1 << 23, CPU_POOL_ROWS = 1 << 18 };

typedef struct workload {
    attention_fixture *fixture;
    int context;
    int pages;                    /* that the timed rank has of a context */
    int call_pages;               /* from one call's pages to the next's: 0 if they share the pool */
    lt_attend_sparse_args attend; /* of call 0, whose inputs the other calls' follow */
    lt_compact_args compact;      /* without positions unless it is timed too */
} workload;

static void count_work(workload *w) {
    attention_fixture *fixture = w->fixture;
    const attention_shape *shape = fixture->shape;
    const lt_paged_rows *cache = &fixture->cache;
    double entries = (double)w->attend.tokens * shape->top_k, owned = entries / shape->ranks;
    double elements = shape->heads * (BENCH_ROW + BENCH_LATENT); /* of a token's queries and outputs */
    double rows = fmin(owned, (double)w->pages * cache->page_size);
    fixture_set_work(fixture,
                     rows * (double)lt_row_bytes(cache) + entries * sizeof(int32_t) +
                         w->attend.tokens * elements * (double)lt_dtype_bytes(fixture->bench->target.dtype),
                     2 * owned * elements);
}

static int32_t *upload_equal(attention_fixture *fixture, int count, int32_t value) {
    int32_t *values = fixture_host_array(fixture, (size_t)count, sizeof *values);
    for (int i = 0; values && i < count; i++)
        values[i] = value;
    return fixture_upload(fixture, values, (size_t)count, sizeof *values);
}

/* [calls][tokens][k] positions, or if `as_slots` their slots on the timed rank. */
static int32_t *make_lists(const workload *w, bool as_slots) {
    size_t k = (size_t)w->attend.k, count = (size_t)w->fixture->calls * (size_t)w->attend.tokens * k;
    int32_t *deck = fixture_ascending(w->fixture, w->context);
    int32_t *lists = fixture_host_array(w->fixture, count, sizeof *lists);
    for (size_t list = 0; lists && list < count; list += k) {
        for (size_t i = 0; i < k; i++) {
            size_t sampled = i + ((lt_mix64(list + i) >> 32) * ((size_t)w->context - i) >> 32);
            int32_t position = deck[sampled];
            deck[sampled] = deck[i];
            deck[i] = position;
            lists[list + i] = as_slots ? lt_shard_row(w->compact.shard, position) : position;
        }
    }
    return fixture_upload(w->fixture, lists, count, sizeof *lists);
}

/* Each token is a sequence, and they all have the one page table. */
static void make_compaction(workload *w) {
    lt_compact_args *compact = &w->compact;
    int tokens = w->attend.tokens;
    compact->batch = (lt_attention_batch){tokens, tokens, .max_queries = 1, .table_stride = w->pages};
    compact->batch.query_starts = fixture_upload_ascending(w->fixture, tokens + 1);
    compact->batch.batch_slots = upload_equal(w->fixture, tokens, 0);
    compact->batch.page_tables = fixture_upload_ascending(w->fixture, w->pages);
    compact->k = w->attend.k;
    compact->page_size = w->attend.cache.page_size;
    compact->positions = make_lists(w, false);
    compact->slots = fixture_allocate(w->fixture, (size_t)tokens * (size_t)compact->k * sizeof(int32_t));
    w->attend.slots = compact->slots;
}

static void make_inputs(workload *w) {
    attention_fixture *fixture = w->fixture;
    const attention_shape *shape = fixture->shape;
    lt_dtype dtype = fixture->bench->target.dtype;
    int tokens = fixture->calls * w->attend.tokens;
    w->attend.cache.page_count = w->pages;
    fixture_fill_cache(fixture, &w->attend.cache,
                       (size_t)w->pages + (size_t)(fixture->calls - 1) * (size_t)w->call_pages);
    w->attend.queries = fixture_random_rows(fixture, tokens, shape->heads * BENCH_ROW, dtype);
    w->attend.output = fixture_random_rows(fixture, tokens, shape->heads * BENCH_LATENT, dtype);
    w->attend.lse = fixture_random_rows(fixture, w->attend.tokens, shape->heads, LT_F32).data;
    w->attend.counts = w->compact.counts = upload_equal(fixture, tokens, shape->top_k);
    if (shape->ranks > 1 && !shape->masked)
        make_compaction(w);
    else
        w->attend.slots = make_lists(w, true);
}

static void queue_call(const workload *w, int64_t call) {
    lt_exec exec = w->fixture->exec;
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
    w->fixture->backend->attend_sparse(exec, &attend);
}

static void queue_calls(void *argument) {
    const workload *w = argument;
    for (int call = 0; call < w->fixture->calls; call++)
        queue_call(w, call);
}

latens_status time_sparse_attention(attention_fixture *fixture, latens_error *error) {
    const attention_shape *shape = fixture->shape;
    int pool_rows =
        lt_target_backend(fixture->bench->target)->uses_host_memory ? CPU_POOL_ROWS : GPU_POOL_ROWS;
    workload w = {.fixture = fixture,
                  .context = shape->context ? shape->context : pool_rows,
                  .attend = {fixture->absorbed, fixture->scale, shape->batch * shape->queries, shape->top_k,
                             .cache = fixture->cache},
                  .compact.shard = {0, shape->ranks, 1}};
    w.pages = (int)lt_ceil_div(w.context, (int64_t)shape->ranks * fixture->cache.page_size);
    w.call_pages = shape->context ? w.pages : 0;
    count_work(&w);
    make_inputs(&w);
    return fixture_measure(fixture, queue_calls, &w, error);
}
