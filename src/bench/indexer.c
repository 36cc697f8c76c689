/* latens bench indexer: times one layer's indexer on random inputs, beside the time to read its keys. */
#include "command/command.h"

#include "base/json.h"
#include "bench/kernel_bench.h"
#include "kernels/measure.h"

#include <inttypes.h>
#include <stdio.h>

enum { KEY_WIDTH = 128, FILL_TOKENS = 1 << 14, MAX_TOKENS = 1 << 16, MAX_KEYS = 1 << 28 };

typedef struct settings {
    const char *device, *kv_cache_dtype, *output_json;
    int64_t batch_size, input_len, context_len, max_model_len, heads, top_k, block_size, iterations;
} settings;

typedef struct indexer {
    const lt_kernels *kernels;
    lt_exec exec;
    lt_index_scores_args scoring;
    lt_top_k_args choice;
} indexer;

/* Times in seconds. */
typedef struct times {
    double scores, top_k, both;
} times;

static latens_status parse(cli_call *call, settings *s, latens_error *error) {
    *s = (settings){"auto",      "fp8",         .batch_size = 32, .input_len = 1,  .context_len = 131072,
                    .heads = 64, .top_k = 2048, .block_size = 64, .iterations = 15};
    const cli_flag flags[] = {
        {"batch-size", "N", "Sequences in the batch.", .integer = &s->batch_size, .min = 1,
         .max = MAX_TOKENS},
        {"input-len", "N", "Queries in each sequence; 1 is a decode.", .integer = &s->input_len, .min = 1,
         .max = MAX_TOKENS},
        {"context-len", "N", "Keys in each sequence, those of its queries included.",
         .integer = &s->context_len, .min = 1, .max = 1 << 24},
        {"max-model-len", "N", "The context that launches must allow for, if that is longer.",
         .integer = &s->max_model_len, .max = 1 << 24},
        {"heads", "N", "Heads of 128 elements.", .integer = &s->heads, .min = 1, .max = 256},
        {"top-k", "N", "Positions that each query keeps.", .integer = &s->top_k, .min = 1, .max = 1 << 16},
        {"block-size", "N", "Tokens in a page: a power of two.", .integer = &s->block_size, .min = 1,
         .max = 256},
        {"kv-cache-dtype", "TYPE", "fp8, or auto for the type of the activations.",
         .text = &s->kv_cache_dtype},
        {"num-iters", "N", "Runs, of which the median counts.", .integer = &s->iterations, .min = 1,
         .max = LT_MAX_REPLAYS},
        {"device", "NAME", "auto, cpu or cuda.", .text = &s->device},
        {"output-json", "FILE", "Also write the results to this file.", .text = &s->output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){.flags = flags, LT_COUNT(flags), false}, error));
    if (strcmp(s->kv_cache_dtype, "fp8") != 0 && strcmp(s->kv_cache_dtype, "auto") != 0)
        return LT_FAIL(error, LATENS_INVALID, "--kv-cache-dtype must be fp8 or auto");
    if (s->block_size & (s->block_size - 1))
        return LT_FAIL(error, LATENS_INVALID, "--block-size must be a power of two");
    if (s->input_len > s->context_len)
        return LT_FAIL(error, LATENS_INVALID, "--input-len must be at most --context-len");
    if (s->batch_size * s->input_len > MAX_TOKENS)
        return LT_FAIL(error, LATENS_INVALID, "--batch-size times --input-len must be at most %d",
                       MAX_TOKENS);
    if (s->batch_size * s->context_len > MAX_KEYS)
        return LT_FAIL(error, LATENS_INVALID, "--batch-size times --context-len must be at most %d",
                       MAX_KEYS);
    return LATENS_OK;
}

/* The sequences' pages are interleaved. `numbers` becomes 0, 1, 2 and so on, FILL_TOKENS of them at least. */
static latens_status make_batch(cli_kernel_bench *bench, const settings *s, lt_arena *arena,
                                lt_attention_batch *batch, const int32_t **numbers, latens_error *error) {
    int count = (int)s->batch_size, queries = (int)s->input_len, length = (int)s->context_len;
    *batch = (lt_attention_batch){count * queries, count, queries,
                                  .table_stride = (int)lt_ceil_div(length, s->block_size)};
    size_t sequences = (size_t)count, pages = sequences * (size_t)batch->table_stride;
    int32_t *starts = lt_arena_alloc(arena, 2 * sequences + 1 + pages + MAX_TOKENS, sizeof *starts);
    lt_visible *visible = lt_arena_alloc(arena, (size_t)batch->tokens, sizeof *visible);
    if (!starts || !visible)
        return LT_FAIL(error, LATENS_NO_MEMORY, "no room to describe the batch; choose a smaller one");
    int32_t *lengths = starts + count + 1, *tables = lengths + count, *rising = tables + pages;
    for (int i = 0; i < count; i++) {
        starts[i + 1] = starts[i] + queries;
        lengths[i] = length;
    }
    for (int t = 0; t < batch->tokens; t++)
        visible[t] = (lt_visible){0, length - queries + t % queries + 1};
    for (int i = 0; i < (int)pages; i++)
        tables[i] = i % batch->table_stride * count + i / batch->table_stride;
    for (int i = 0; i < MAX_TOKENS; i++)
        rising[i] = i;
    batch->query_starts = cli_kernel_bench_copy(bench, starts, (sequences + 1) * sizeof *starts);
    batch->lengths = cli_kernel_bench_copy(bench, lengths, sequences * sizeof *lengths);
    batch->visible = cli_kernel_bench_copy(bench, visible, (size_t)batch->tokens * sizeof *visible);
    batch->page_tables = cli_kernel_bench_copy(bench, tables, pages * sizeof *tables);
    batch->batch_slots = *numbers = cli_kernel_bench_copy(bench, rising, MAX_TOKENS * sizeof *rising);
    return LATENS_OK;
}

static lt_rows random_rows(cli_kernel_bench *bench, lt_dtype dtype, int64_t rows, int64_t width) {
    return (lt_rows){cli_kernel_bench_random(bench, dtype, (size_t)(rows * width), 0, 1), dtype, width};
}

static void make_buffers(cli_kernel_bench *bench, const settings *s, indexer *x) {
    lt_index_scores_args *scoring = &x->scoring;
    int tokens = scoring->tokens = scoring->batch.tokens;
    bool fp8 = strcmp(s->kv_cache_dtype, "fp8") == 0;
    lt_paged_rows *keys = &scoring->keys;
    *keys = (lt_paged_rows){.dtype = fp8 ? LT_E4M3 : bench->target.dtype,
                            .width = KEY_WIDTH,
                            .page_size = (int)s->block_size,
                            .page_count = scoring->batch.sequences * scoring->batch.table_stride,
                            .format = fp8 ? LT_ROWS_FP8_SCALED : LT_ROWS_PLAIN};
    keys->page_bytes = lt_round_up(keys->page_size * lt_row_bytes(keys), 128);
    keys->data = cli_kernel_bench_allocate(bench, (size_t)(keys->page_count * keys->page_bytes));
    scoring->heads = (int)s->heads;
    scoring->queries = random_rows(bench, bench->target.dtype, tokens, s->heads * KEY_WIDTH);
    scoring->weights = random_rows(bench, LT_F32, tokens, s->heads);
    scoring->scores =
        random_rows(bench, LT_F32, tokens, lt_round_up(LT_MAX(s->context_len, s->max_model_len), 256));
    x->choice =
        (lt_top_k_args){tokens, (int)s->top_k, scoring->batch.visible, scoring->scores,
                        cli_kernel_bench_allocate(bench, (size_t)(tokens * s->top_k) * sizeof(int32_t))};
    x->exec.scratch_bytes = lt_attention_scratch(bench->target);
    x->exec.scratch = cli_kernel_bench_allocate(bench, x->exec.scratch_bytes);
}

/* All keys differ, since ties would change the work of top-k. */
static void fill_keys(const indexer *x, lt_rows staging, const int32_t *slots) {
    const lt_paged_rows *keys = &x->scoring.keys;
    for (int page = 0; page < keys->page_count; page += FILL_TOKENS / keys->page_size) {
        lt_cache_update_args update = {.input = staging, .slots = slots, .cache = *keys};
        update.tokens = LT_MIN((keys->page_count - page) * keys->page_size, FILL_TOKENS);
        update.cache.data = lt_paged_row(keys, page, 0);
        x->kernels->fill_random(x->exec, staging.data, staging.dtype, (size_t)update.tokens * KEY_WIDTH,
                                lt_mix64(~(uint64_t)page), 0, 1);
        x->kernels->cache_update(x->exec, &update);
    }
}

static void queue_scores(void *work) {
    const indexer *x = work;
    x->kernels->index_scores(x->exec, &x->scoring);
}

static void queue_top_k(void *work) {
    const indexer *x = work;
    x->kernels->top_k(x->exec, &x->choice);
}

static void queue_both(void *work) {
    queue_scores(work);
    queue_top_k(work);
}

static latens_status report(const cli_kernel_bench *bench, const settings *s, const lt_paged_rows *keys,
                            times t, latens_error *error) {
    const char *device = bench->device->name;
    double bytes = (double)(s->batch_size * s->context_len * lt_row_bytes(keys));
    double pairs =
        (double)(s->batch_size * s->input_len) * (double)(2 * s->context_len - s->input_len + 1) / 2;
    double read = bytes / bench->bandwidth, rate = pairs * (double)s->heads * 2 * KEY_WIDTH / t.scores;
    printf("%s: %" PRId64 " x %" PRId64 " queries of %" PRId64 " heads keep %" PRId64 " of %" PRId64
           " keys in %s\n",
           device, s->batch_size, s->input_len, s->heads, s->top_k, s->context_len,
           lt_dtype_name(keys->dtype));
    printf("Scores %.1f us (%.4g TFLOP/s), top-k %.1f us, together %.1f us\n", t.scores * 1e6, rate / 1e12,
           t.top_k * 1e6, t.both * 1e6);
    printf("That is %.2f times the %.1f us of reading %.1f MB of keys at %.1f GB/s\n", t.both / read,
           read * 1e6, bytes / 1e6, bench->bandwidth / 1e9);
    if (!s->output_json)
        return LATENS_OK;
    lt_buffer json = {0};
    lt_buffer_puts(&json, "{\n  \"device\": ");
    lt_json_append_string(&json, device, strlen(device));
    lt_buffer_printf(
        &json,
        ",\n  \"microseconds\": %.9g,\n  \"scores_microseconds\": %.9g,\n"
        "  \"top_k_microseconds\": %.9g,\n  \"read_microseconds\": %.9g,\n  \"key_bytes\": %.0f\n}\n",
        t.both * 1e6, t.scores * 1e6, t.top_k * 1e6, read * 1e6, bytes);
    latens_status status = cli_write_file(s->output_json, &json, error);
    lt_buffer_free(&json);
    return status;
}

static latens_status run(cli_kernel_bench *bench, const settings *s, lt_arena *arena, latens_error *error) {
    LT_TRY(cli_kernel_bench_open(bench, s->device, error));
    indexer x = {.kernels = bench->kernels, .exec = {.device = bench->device}};
    const int32_t *numbers = NULL;
    LT_TRY(make_batch(bench, s, arena, &x.scoring.batch, &numbers, error));
    make_buffers(bench, s, &x);
    lt_rows staging = random_rows(bench, bench->target.dtype, FILL_TOKENS, KEY_WIDTH);
    if (bench->out_of_memory)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s has no room for this shape; choose a smaller one",
                       bench->device->name);
    fill_keys(&x, staging, numbers);
    times t;
    int replays = (int)s->iterations;
    LT_TRY(lt_measure_cold(bench->device, queue_scores, &x, replays, &t.scores, error));
    LT_TRY(lt_measure_cold(bench->device, queue_top_k, &x, replays, &t.top_k, error));
    LT_TRY(lt_measure_cold(bench->device, queue_both, &x, replays, &t.both, error));
    return report(bench, s, &x.scoring.keys, t, error);
}

latens_status cli_bench_indexer(cli_call *call, latens_error *error) {
    settings s;
    LT_TRY(parse(call, &s, error));
    cli_kernel_bench bench = {0};
    latens_status status = run(&bench, &s, &call->arena, error);
    cli_kernel_bench_close(&bench);
    return status;
}
