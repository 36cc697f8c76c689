/* Times dense attention, over randomly placed pages. */
#include "bench/attention.h"

typedef struct workload {
    attention_fixture *fixture;
    bool prefill;
    int tokens, rows, pages;    /* of one call */
    lt_attend_paged_args paged; /* of call 0, whose inputs the other calls' follow */
    lt_attend_expanded_args expanded;
    lt_key_range slice;
    lt_rows gathered;
} workload;

/* `rows` rows for each call. */
static lt_rows random_rows(const workload *w, int64_t rows, int width) {
    return fixture_random_rows(w->fixture, w->fixture->calls * rows, width, w->fixture->bench->target.dtype);
}

static void count_work(workload *w) {
    const attention_shape *shape = w->fixture->shape;
    lt_attention_batch *batch = &w->paged.batch;
    double pairs = 0;
    for (int s = 0; s < shape->batch; s++) {
        int length = attention_shape_length(shape, s), queries = attention_shape_queries(shape, s);
        int pages = (int)lt_ceil_div(length, w->paged.cache.page_size);
        if (w->prefill)
            w->slice.segments[w->slice.count++] = (lt_segment){s, w->tokens, queries, w->rows, length, 0};
        w->tokens += queries;
        w->rows += length;
        w->pages += pages;
        batch->table_stride = LT_MAX(batch->table_stride, pages);
        batch->max_queries = LT_MAX(batch->max_queries, queries);
        pairs += queries * (length - (queries - 1) / 2.0);
    }
    double pair_width =
        w->prefill ? shape->nope_dim + BENCH_ROPE + shape->value_dim : BENCH_ROW + BENCH_LATENT;
    double element = (double)lt_dtype_bytes(w->fixture->bench->target.dtype);
    double row_bytes = w->prefill
                           ? element * (shape->heads * (shape->nope_dim + shape->value_dim) + BENCH_ROPE)
                           : (double)lt_row_bytes(&w->paged.cache);
    fixture_set_work(w->fixture, w->rows * row_bytes + element * w->tokens * shape->heads * pair_width,
                     2 * pairs * shape->heads * pair_width);
}

static void make_batch(workload *w) {
    const attention_shape *shape = w->fixture->shape;
    lt_attention_batch *batch = &w->paged.batch;
    size_t count = (size_t)shape->batch,
           table_size = (size_t)w->fixture->calls * count * (size_t)batch->table_stride;
    int32_t *starts = fixture_host_array(w->fixture, 3 * count + 1, sizeof *starts);
    int32_t *tables = fixture_host_array(w->fixture, table_size, sizeof *tables);
    int32_t *order =
        fixture_host_array(w->fixture, (size_t)w->fixture->calls * (size_t)w->pages, sizeof *order);
    lt_visible *visible = fixture_host_array(w->fixture, (size_t)w->tokens, sizeof *visible);
    if (w->fixture->failed)
        return;
    int32_t *lengths = starts + count + 1, *batch_slots = lengths + count;
    for (int s = 0; s < shape->batch; s++) {
        batch_slots[s] = s;
        lengths[s] = attention_shape_length(shape, s);
        starts[s + 1] = starts[s] + attention_shape_queries(shape, s);
        for (int t = starts[s]; t < starts[s + 1]; t++)
            visible[t].end = lengths[s] - (starts[s + 1] - 1 - t);
    }
    for (int i = 0; i < w->fixture->calls * w->pages; i++) {
        uint64_t other = lt_mix64((uint64_t)i) % (uint64_t)(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (size_t table = 0; table < (size_t)w->fixture->calls * count; table++)
        for (int page = 0; page * w->paged.cache.page_size < lengths[table % count]; page++)
            tables[table * (size_t)batch->table_stride + (size_t)page] = *order++;
    batch->tokens = w->tokens;
    batch->sequences = shape->batch;
    batch->query_starts = fixture_upload(w->fixture, starts, count + 1, sizeof *starts);
    batch->lengths = fixture_upload(w->fixture, lengths, count, sizeof *lengths);
    batch->batch_slots = fixture_upload(w->fixture, batch_slots, count, sizeof *batch_slots);
    batch->visible = fixture_upload(w->fixture, visible, (size_t)w->tokens, sizeof *visible);
    batch->page_tables = fixture_upload(w->fixture, tables, table_size, sizeof *tables);
}

static void make_inputs(workload *w) {
    const attention_shape *shape = w->fixture->shape;
    int heads = shape->heads;
    lt_paged_rows *cache = &w->paged.cache;
    make_batch(w);
    cache->page_count = w->fixture->calls * w->pages;
    fixture_fill_cache(w->fixture, cache, (size_t)cache->page_count);
    if (!w->prefill) {
        w->paged.queries = random_rows(w, w->tokens, heads * BENCH_ROW);
        w->paged.output = random_rows(w, w->tokens, heads * BENCH_LATENT);
        w->paged.lse = fixture_random_rows(w->fixture, w->tokens, heads, LT_F32).data;
        return;
    }
    w->gathered = random_rows(w, w->rows, BENCH_ROW);
    w->expanded = (lt_attend_expanded_args){heads,
                                            shape->nope_dim,
                                            BENCH_ROPE,
                                            shape->value_dim,
                                            w->paged.scale,
                                            &w->slice,
                                            .visible = w->paged.batch.visible};
    w->expanded.queries = random_rows(w, w->tokens, heads * (shape->nope_dim + BENCH_ROPE));
    w->expanded.keys_values = random_rows(w, w->rows, heads * (shape->nope_dim + shape->value_dim));
    w->expanded.output = random_rows(w, w->tokens, heads * shape->value_dim);
}

static void queue_call(const workload *w, int64_t call) {
    lt_attend_paged_args paged = w->paged;
    paged.batch.page_tables += call * paged.batch.sequences * paged.batch.table_stride;
    if (!w->prefill) {
        paged.queries = lt_rows_at(paged.queries, call * w->tokens, 0);
        paged.output = lt_rows_at(paged.output, call * w->tokens, 0);
        w->fixture->backend->attend_paged(w->fixture->exec, &paged);
        return;
    }
    lt_attend_expanded_args args = w->expanded;
    lt_rows rows = lt_rows_at(w->gathered, call * w->rows, 0);
    args.queries = lt_rows_at(args.queries, call * w->tokens, 0);
    args.output = lt_rows_at(args.output, call * w->tokens, 0);
    args.keys_values = lt_rows_at(args.keys_values, call * w->rows, 0);
    args.rope_keys = lt_rows_at(rows, 0, BENCH_LATENT);
    if (w->fixture->shape->paged)
        w->fixture->backend->gather(w->fixture->exec,
                                    &(lt_gather_args){&w->slice, paged.batch.page_tables,
                                                      paged.batch.table_stride, paged.cache, rows});
    w->fixture->backend->attend_expanded(w->fixture->exec, &args);
}

static void queue_calls(void *argument) {
    const workload *w = argument;
    for (int call = 0; call < w->fixture->calls; call++)
        queue_call(w, call);
}

latens_status time_dense_attention(attention_fixture *fixture, latens_error *error) {
    workload w = {.fixture = fixture,
                  .prefill = fixture->shape->suite == DENSE_PREFILL,
                  .paged = {fixture->absorbed, fixture->scale, .cache = fixture->cache}};
    count_work(&w);
    make_inputs(&w);
    return fixture_measure(fixture, queue_calls, &w, error);
}
