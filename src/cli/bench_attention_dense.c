/* Times dense attention, over randomly placed pages. */
#include "cli/bench_attention.h"

typedef struct workload {
    attention_trial *trial;
    bool prefill;
    int tokens, rows, pages;    /* of one call */
    lt_attend_paged_args paged; /* of call 0, whose inputs the other calls' follow */
    lt_attend_expanded_args expanded;
    lt_slice slice;
    lt_rows gathered;
} workload;

/* `rows` rows for each call. */
static lt_rows random_rows(const workload *w, int64_t rows, int width) {
    return trial_random_rows(w->trial, w->trial->calls * rows, width, w->trial->bench->target.dtype);
}

static void count_work(workload *w) {
    const attention_shape *shape = w->trial->shape;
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
    double pair_width = w->prefill ? BENCH_NOPE + BENCH_ROPE + BENCH_VALUE : BENCH_ROW + BENCH_LATENT;
    double row_width = w->prefill ? shape->heads * (BENCH_NOPE + BENCH_VALUE) + BENCH_ROPE : BENCH_ROW;
    double elements = w->rows * row_width + (double)w->tokens * shape->heads * pair_width;
    trial_set_work(w->trial, elements * (double)lt_dtype_bytes(w->trial->bench->target.dtype),
                   2 * pairs * shape->heads * pair_width);
}

static void make_batch(workload *w) {
    const attention_shape *shape = w->trial->shape;
    lt_attention_batch *batch = &w->paged.batch;
    size_t count = (size_t)shape->batch,
           table_size = (size_t)w->trial->calls * count * (size_t)batch->table_stride;
    int32_t *starts = trial_host_array(w->trial, 3 * count + 1, sizeof *starts);
    int32_t *tables = trial_host_array(w->trial, table_size, sizeof *tables);
    int32_t *order = trial_host_array(w->trial, (size_t)w->trial->calls * (size_t)w->pages, sizeof *order);
    lt_visible *visible = trial_host_array(w->trial, (size_t)w->tokens, sizeof *visible);
    if (w->trial->failed)
        return;
    int32_t *lengths = starts + count + 1, *seats = lengths + count;
    for (int s = 0; s < shape->batch; s++) {
        seats[s] = s;
        lengths[s] = attention_shape_length(shape, s);
        starts[s + 1] = starts[s] + attention_shape_queries(shape, s);
        for (int t = starts[s]; t < starts[s + 1]; t++)
            visible[t].end = lengths[s] - (starts[s + 1] - 1 - t);
    }
    for (int i = 0; i < w->trial->calls * w->pages; i++) {
        uint64_t other = lt_mix64((uint64_t)i) % (uint64_t)(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (size_t table = 0; table < (size_t)w->trial->calls * count; table++)
        for (int page = 0; page * w->paged.cache.page_size < lengths[table % count]; page++)
            tables[table * (size_t)batch->table_stride + (size_t)page] = *order++;
    batch->tokens = w->tokens;
    batch->sequences = shape->batch;
    batch->query_starts = trial_upload(w->trial, starts, count + 1, sizeof *starts);
    batch->lengths = trial_upload(w->trial, lengths, count, sizeof *lengths);
    batch->seats = trial_upload(w->trial, seats, count, sizeof *seats);
    batch->visible = trial_upload(w->trial, visible, (size_t)w->tokens, sizeof *visible);
    batch->page_tables = trial_upload(w->trial, tables, table_size, sizeof *tables);
}

static void make_inputs(workload *w) {
    int heads = w->trial->shape->heads;
    lt_paged_rows *cache = &w->paged.cache;
    make_batch(w);
    cache->page_count = w->trial->calls * w->pages;
    cache->data = random_rows(w, (int64_t)w->pages * cache->page_size, BENCH_ROW).data;
    if (!w->prefill) {
        w->paged.queries = random_rows(w, w->tokens, heads * BENCH_ROW);
        w->paged.output = random_rows(w, w->tokens, heads * BENCH_LATENT);
        w->paged.lse = trial_random_rows(w->trial, w->tokens, heads, LT_F32).data;
        return;
    }
    w->gathered = random_rows(w, w->rows, BENCH_ROW);
    w->expanded = (lt_attend_expanded_args){heads,
                                            BENCH_NOPE,
                                            BENCH_ROPE,
                                            BENCH_VALUE,
                                            w->paged.scale,
                                            &w->slice,
                                            .visible = w->paged.batch.visible};
    w->expanded.queries = random_rows(w, w->tokens, heads * (BENCH_NOPE + BENCH_ROPE));
    w->expanded.keys_values = random_rows(w, w->rows, heads * (BENCH_NOPE + BENCH_VALUE));
    w->expanded.output = random_rows(w, w->tokens, heads * BENCH_VALUE);
}

static void queue_call(const workload *w, int64_t call) {
    lt_attend_paged_args paged = w->paged;
    paged.batch.page_tables += call * paged.batch.sequences * paged.batch.table_stride;
    if (!w->prefill) {
        paged.queries = lt_rows_at(paged.queries, call * w->tokens, 0);
        paged.output = lt_rows_at(paged.output, call * w->tokens, 0);
        w->trial->backend->attend_paged(w->trial->exec, &paged);
        return;
    }
    lt_attend_expanded_args args = w->expanded;
    lt_rows rows = lt_rows_at(w->gathered, call * w->rows, 0);
    args.queries = lt_rows_at(args.queries, call * w->tokens, 0);
    args.output = lt_rows_at(args.output, call * w->tokens, 0);
    args.keys_values = lt_rows_at(args.keys_values, call * w->rows, 0);
    args.rope_keys = lt_rows_at(rows, 0, BENCH_LATENT);
    if (w->trial->shape->paged)
        w->trial->backend->gather(w->trial->exec,
                                  &(lt_gather_args){&w->slice, paged.batch.page_tables,
                                                    paged.batch.table_stride, paged.cache, rows});
    w->trial->backend->attend_expanded(w->trial->exec, &args);
}

static void queue_calls(void *argument) {
    const workload *w = argument;
    for (int call = 0; call < w->trial->calls; call++)
        queue_call(w, call);
}

latens_status time_dense_attention(attention_trial *trial, latens_error *error) {
    workload w = {.trial = trial,
                  .prefill = trial->shape->suite == DENSE_PREFILL,
                  .paged = {trial->absorbed, trial->scale, .cache = trial->cache}};
    count_work(&w);
    make_inputs(&w);
    return trial_measure(trial, queue_calls, &w, error);
}
