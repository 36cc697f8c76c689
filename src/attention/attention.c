#include "attention/joint.h"
#include "attention/latent.h"

lt_cache_update_args lt_cache_update_of(const lt_attention_step *step, lt_head_transform transform,
                                        lt_paged_rows cache, lt_rows rows) {
    return (lt_cache_update_args){.tokens = step->batch.tokens,
                                  .input = rows,
                                  .transform = lt_step_transform(step, transform, 0),
                                  .slots = step->slots,
                                  .cache = cache};
}

void lt_cache_update(lt_exec exec, const lt_attention_step *step, lt_head_transform transform,
                     lt_paged_rows cache, lt_rows rows) {
    lt_cache_update_args update = lt_cache_update_of(step, transform, cache, rows);
    step->kernels->cache_update(exec, &update);
}

/* Beside the decodes there is room for some short appends, which have no prefix. */
static int most_tokens_with_prefixes(const lt_attention_limits *limits) {
    return LT_MIN(limits->tokens, 2 * limits->sequences * (1 + limits->drafts));
}

/* A sequence with this many heads and queries is bound by arithmetic, and gains nothing by sharing. */
enum { ROWS_WORTH_A_READ = 128 };

static bool shares_prefixes(const lt_attention_step *step, const lt_attend_paged_args *args) {
    const lt_shared_prefixes *prefixes = &step->prefixes;
    int group = args->shape.heads / args->shape.kv_heads;
    return prefixes->tokens && !args->options.window && !args->options.slopes &&
           args->batch.tokens <= most_tokens_with_prefixes(&step->limits) &&
           group * prefixes->tokens < ROWS_WORTH_A_READ * prefixes->sequences;
}

static void attend_with_prefixes(lt_exec exec, const lt_attention_step *step,
                                 const lt_attend_paged_args *args) {
    const lt_prefix_arrays *arrays = &step->prefixes.arrays;
    lt_attention_shape shape = args->shape;
    lt_dtype dtype = args->queries.dtype;
    int tokens = args->batch.tokens, rows = step->prefixes.tokens;
    lt_attend_paged_args parts[2] = {*args, *args}, *tails = &parts[0], *prefixes = &parts[1];
    for (int i = 0; i < 2; i++) {
        parts[i].output = lt_take_rows(&exec, tokens, shape.heads * shape.value_dim, dtype);
        parts[i].lse = lt_take_rows(&exec, tokens, shape.heads, LT_F32).data;
    }
    tails->options.first_rows = arrays->first_rows;
    tails->batch.likely_length = step->prefixes.likely_tail;
    prefixes->queries = lt_take_rows(&exec, rows, shape.heads * shape.key_dim, dtype);
    prefixes->batch = (lt_attention_batch){.tokens = rows,
                                           .sequences = step->prefixes.sequences / 2,
                                           .max_queries = rows,
                                           .query_starts = arrays->query_starts,
                                           .lengths = arrays->lengths,
                                           .visible = arrays->visible,
                                           .batch_slots = arrays->batch_slots,
                                           .page_tables = args->batch.page_tables,
                                           .table_stride = args->batch.table_stride};
    step->kernels->rms_norm(exec, &(lt_rms_norm_args){.tokens = rows, /* without a norm, a gather */
                                                      .width = shape.heads * shape.key_dim,
                                                      .input = args->queries,
                                                      .select = arrays->row_tokens,
                                                      .output = prefixes->queries});
    step->backend->attend_paged(exec, prefixes);
    step->backend->attend_paged(exec, tails);
    step->backend->merge(
        exec, &(lt_merge_args){.tokens = tokens,
                               .heads = shape.heads,
                               .value_dim = shape.value_dim,
                               .count = 2,
                               .part = tails->output,
                               .part_lse = tails->lse,
                               .part_bytes = (char *)prefixes->output.data - (char *)tails->output.data,
                               .output = args->output,
                               .lse = args->lse,
                               .later_rows = arrays->token_rows});
}

void lt_attend_in_pages(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                        lt_attention_batch batch, lt_paged_rows cache, lt_rows queries, lt_rows output) {
    lt_head_batch own = {batch.tokens, layer->shape, queries, output},
                  all = lt_gather_queries(&exec, step, &own);
    lt_attend_paged_args args = {.shape = all.shape,
                                 .scale = layer->scale,
                                 .batch = batch,
                                 .cache = cache,
                                 .queries = all.queries,
                                 .output = all.output,
                                 .lse = all.lse,
                                 .options = lt_step_options(step, layer, step->limits.shard),
                                 .may_round = step->limits.may_round};
    bool is_short = step->selection.k; /* a sparse model attends densely only to what it would select */
    if (step->key_splits > 1 && !args.options.window && !args.options.slopes)
        lt_attend_in_key_splits(exec, step, &args);
    else if (!step->key_splits && shares_prefixes(step, &args))
        attend_with_prefixes(exec, step, &args);
    else if (!is_short || !lt_attend_without_window(exec, step, layer->scale, cache, &all, false))
        step->backend->attend_paged(exec, &args);
    lt_return_heads(exec, step, &all, &own);
}

size_t lt_attend_in_pages_scratch(const lt_attention_limits *limits, lt_attention_shape shape, int tokens) {
    int rows = LT_MIN(tokens, most_tokens_with_prefixes(limits)), heads = shape.heads * limits->shard.ranks;
    lt_dtype dtype = limits->target.dtype;
    size_t part = lt_rows_bytes(rows, heads * shape.value_dim, dtype) + lt_rows_bytes(rows, heads, LT_F32);
    size_t prefixes = 2 * part + lt_rows_bytes(rows, heads * shape.key_dim, dtype);
    size_t gathered = lt_gather_queries_scratch(limits, shape, tokens);
    shape.heads = heads;
    if (limits->target.batch_invariant)
        return gathered + lt_key_splits_scratch(limits, shape);
    return gathered + (heads / shape.kv_heads < ROWS_WORTH_A_READ ? prefixes : 0);
}

void lt_attend(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
               lt_paged_rows cache, lt_rows queries, lt_rows output) {
    if (layer->up.heads) {
        (layer->sparse ? lt_attend_sparse : lt_attend_latent)(exec, step, layer, cache, queries, output);
        return;
    }
    lt_transform_args transform = {step->batch.tokens, queries,
                                   lt_step_transform(step, layer->query_transform, 0)};
    step->kernels->transform(exec, &transform);
    lt_attend_in_pages(exec, step, layer, step->batch, cache, queries, output);
}

size_t lt_attend_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer) {
    if (layer->up.heads)
        return (layer->sparse ? lt_attend_sparse_scratch : lt_attend_latent_scratch)(limits, layer);
    return lt_attend_in_pages_scratch(limits, layer->shape, limits->tokens) +
           lt_attention_scratch(limits->target);
}
