/* Attention over splits of the keys that no batch can move (kernels/key_splits.h). Every split has its own
 * copy of the queries and its own results, so queries go through in tiles. */
#include "attention/latent.h"

#include "kernels/key_splits.h"

/* A row is one token in one split. */
static size_t row_bytes(lt_dtype dtype, lt_attention_shape shape) {
    return lt_rows_bytes(1, shape.heads * shape.key_dim, dtype) +
           lt_rows_bytes(1, shape.heads * shape.value_dim, dtype) + lt_rows_bytes(1, shape.heads, LT_F32);
}

static int most_rows(const lt_attention_limits *limits, lt_attention_shape shape) {
    size_t rows = lt_scratch_of(limits->target)->sparse_query_bytes / row_bytes(limits->target.dtype, shape);
    return (int)LT_MIN(LT_MAX(rows, LT_MAX_KEY_SPLITS), (size_t)limits->tokens * LT_MAX_KEY_SPLITS);
}

static int32_t *take_integers(lt_exec *exec, int count) {
    return lt_take_rows(exec, 1, count, LT_F32).data;
}

static void attend_tile(lt_exec exec, const lt_attention_step *step, const lt_attend_paged_args *args,
                        int first, int tokens) {
    lt_attention_shape shape = args->shape;
    lt_dtype dtype = args->queries.dtype;
    int splits = step->key_splits, rows = splits * tokens, sequences = splits * args->batch.sequences;
    lt_split_keys_args cut = {.batch = args->batch, .first_token = first, .tokens = tokens, .splits = splits};
    cut.page_size = step->prefixes.tokens ? args->cache.page_size : 0;
    cut.query_starts = take_integers(&exec, sequences + 1);
    cut.lengths = take_integers(&exec, sequences);
    cut.batch_slots = take_integers(&exec, sequences);
    cut.first_rows = take_integers(&exec, rows);
    cut.visible = (lt_visible *)take_integers(&exec, 2 * rows);
    step->kernels->split_keys(exec, &cut);

    lt_attend_paged_args parts = *args;
    parts.options.first_rows = cut.first_rows;
    parts.batch.tokens = rows;
    parts.batch.sequences = sequences;
    parts.batch.max_queries = cut.page_size ? tokens : LT_MIN(args->batch.max_queries, tokens);
    parts.batch.query_starts = cut.query_starts;
    parts.batch.lengths = cut.lengths;
    parts.batch.visible = cut.visible;
    parts.batch.batch_slots = cut.batch_slots;
    parts.queries = lt_take_rows(&exec, rows, shape.heads * shape.key_dim, dtype);
    parts.output = lt_take_rows(&exec, rows, shape.heads * shape.value_dim, dtype);
    parts.lse = lt_take_rows(&exec, rows, shape.heads, LT_F32).data;
    int64_t size = (int64_t)lt_dtype_bytes(dtype), pitch = parts.queries.stride * size;
    step->kernels->regroup(
        exec, &(lt_regroup_args){.outer = splits,
                                 .inner = tokens,
                                 .run_bytes = (int64_t)shape.heads * shape.key_dim * size,
                                 .from = {lt_row(args->queries, first), 0, args->queries.stride * size},
                                 .to = {parts.queries.data, tokens * pitch, pitch}});
    step->backend->attend_paged(exec, &parts);
    step->backend->merge(
        exec, &(lt_merge_args){.tokens = tokens,
                               .heads = shape.heads,
                               .value_dim = shape.value_dim,
                               .count = splits,
                               .part = parts.output,
                               .part_lse = parts.lse,
                               .part_bytes = tokens * parts.output.stride * size,
                               .lse_bytes = (int64_t)tokens * shape.heads * (int64_t)sizeof(float),
                               .output = lt_rows_at(args->output, first, 0),
                               .lse = args->lse ? args->lse + (int64_t)first * shape.heads : NULL});
}

void lt_attend_in_key_splits(lt_exec exec, const lt_attention_step *step, const lt_attend_paged_args *args) {
    int tile = most_rows(&step->limits, args->shape) / step->key_splits;
    for (int first = 0; first < args->batch.tokens; first += tile)
        attend_tile(exec, step, args, first, LT_MIN(tile, args->batch.tokens - first));
}

size_t lt_key_splits_scratch(const lt_attention_limits *limits, lt_attention_shape shape) {
    int rows = most_rows(limits, shape), sequences = limits->sequences * LT_MAX_KEY_SPLITS + 1;
    return (size_t)rows * row_bytes(limits->target.dtype, shape) + 3 * lt_rows_bytes(1, rows, LT_F32) +
           3 * lt_rows_bytes(1, sequences, LT_F32);
}
