/* A back end may do all of joint attention in one call. Otherwise it is put together from the usual ones. */
#include "attention/joint.h"

#include "attention/latent.h"
#include "kernels/joint_attention.h"

static int longest_length(const lt_attention_step *step, const lt_joint_context *context) {
    if (lt_is_decode(step, step->batch.max_queries)) /* a graph may hold it */
        return step->batch.table_stride * context->compressed.page_size;
    int longest = 0;
    for (int s = 0; s < step->batch.sequences; s++)
        longest = LT_MAX(longest, step->host_lengths[s]);
    return longest / context->tokens_per_row;
}

static lt_attend_joint_args joint_args(const lt_attention_step *step, const lt_attention_layer *layer,
                                       const lt_joint_context *context, const lt_head_batch *heads) {
    lt_attend_joint_args args = {.window = {.shape = heads->shape,
                                            .scale = layer->scale,
                                            .batch = step->batch,
                                            .cache = context->window,
                                            .queries = heads->queries,
                                            .output = heads->output,
                                            .lse = heads->lse,
                                            .options = lt_step_options(step, layer, step->limits.shard),
                                            .may_round = step->limits.may_round},
                                 .compressed = context->compressed,
                                 .tokens_per_row = context->tokens_per_row};
    if (!lt_is_decode(step, step->batch.max_queries)) {
        args.host_query_starts = step->host_query_starts;
        args.host_lengths = step->host_lengths;
    }
    if (!context->compressed.data)
        return args;
    args.visible = context->compressed_step->batch.visible;
    args.page_tables = context->compressed_step->batch.page_tables;
    args.most_rows = context->selected ? step->selection.k : longest_length(step, context);
    if (context->selected) {
        args.k = step->selection.k;
        args.slots = step->selection.slots;
        args.counts = step->selection.counts;
    }
    return args;
}

static bool attend_at_once(lt_exec exec, const lt_attention_step *step, const lt_attend_joint_args *args) {
    return step->backend->attend_joint && step->backend->attend_joint(exec, args);
}

static void attend_and_merge(lt_exec exec, const lt_attention_step *step, const lt_joint_context *context,
                             const lt_attend_joint_args *args) {
    const lt_attend_paged_args *whole = &args->window;
    if (!args->compressed.data) {
        step->backend->attend_paged(exec, whole);
        return;
    }
    lt_attention_shape shape = whole->shape;
    int tokens = whole->batch.tokens;
    lt_attend_paged_args parts[2] = {*whole, *whole}, *compressed = &parts[1];
    for (int i = 0; i < 2; i++) {
        parts[i].output = lt_take_rows(&exec, tokens, shape.heads * shape.value_dim, whole->output.dtype);
        parts[i].lse = lt_take_rows(&exec, tokens, shape.heads, LT_F32).data;
    }
    compressed->batch = context->compressed_step->batch;
    compressed->cache = args->compressed;
    compressed->options = (lt_attention_options){.shard = step->limits.shard};
    step->backend->attend_paged(exec, &parts[0]);
    if (args->slots)
        step->backend->attend_sparse(exec, &(lt_attend_sparse_args){.shape = shape,
                                                                    .scale = whole->scale,
                                                                    .tokens = tokens,
                                                                    .k = args->k,
                                                                    .slots = args->slots,
                                                                    .counts = args->counts,
                                                                    .cache = args->compressed,
                                                                    .queries = whole->queries,
                                                                    .output = compressed->output,
                                                                    .lse = compressed->lse,
                                                                    .may_round = whole->may_round});
    else
        step->backend->attend_paged(exec, compressed);
    step->backend->merge(
        exec, &(lt_merge_args){.tokens = tokens,
                               .heads = shape.heads,
                               .value_dim = shape.value_dim,
                               .count = 2,
                               .part = parts[0].output,
                               .part_lse = parts[0].lse,
                               .part_bytes = (char *)parts[1].output.data - (char *)parts[0].output.data,
                               .output = whole->output,
                               .lse = whole->lse});
}

void lt_attend_joint(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                     const lt_joint_context *context, lt_rows queries, lt_rows output) {
    int tokens = step->batch.tokens;
    lt_head_transform transform = lt_step_transform(step, layer->query_transform, 0);
    lt_head_batch own = {.tokens = tokens, .shape = layer->shape, .queries = queries, .output = output};
    lt_attend_joint_args args = joint_args(step, layer, context, &own);
    args.sinks = layer->sinks;
    args.query_epsilon = transform.norm.weight ? transform.norm.epsilon : 0;
    args.rope_dim = transform.rope_dim;
    args.rotations = transform.rotations;
    if (!step->peers && attend_at_once(exec, step, &args))
        return;

    own.lse = lt_take_rows(&exec, tokens, layer->shape.heads, LT_F32).data;
    step->kernels->transform(exec,
                             &(lt_transform_args){.tokens = tokens, .rows = queries, .transform = transform});
    lt_head_batch all = lt_gather_queries(&exec, step, &own);
    args = joint_args(step, layer, context, &all);
    if (!attend_at_once(exec, step, &args))
        attend_and_merge(exec, step, context, &args);
    lt_return_heads(exec, step, &all, &own);
    step->kernels->gate_heads(exec, &(lt_gate_heads_args){.tokens = tokens,
                                                          .heads = layer->shape.heads,
                                                          .head_dim = layer->shape.value_dim,
                                                          .rows = output,
                                                          .sinks = layer->sinks,
                                                          .lse = own.lse});
    transform.norm = (lt_norm){0};
    transform.rotations = context->inverse_rotations;
    step->kernels->transform(exec,
                             &(lt_transform_args){.tokens = tokens, .rows = output, .transform = transform});
}

bool lt_attend_without_window(lt_exec exec, const lt_attention_step *step, float scale, lt_paged_rows cache,
                              const lt_head_batch *heads, bool selected) {
    /* Only a whole step goes this way, so a token's bits would depend on the size of its step. */
    if (heads->shape.key_dim != heads->shape.value_dim || heads->tokens != step->batch.tokens ||
        exec.device->batch_invariant)
        return false;
    lt_joint_context context = {
        .compressed = cache, .compressed_step = step, .tokens_per_row = 1, .selected = selected};
    lt_attend_joint_args args = joint_args(step, &(lt_attention_layer){.scale = scale}, &context, heads);
    return attend_at_once(exec, step, &args);
}

size_t lt_attend_joint_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer) {
    int tokens = limits->tokens, heads = layer->shape.heads * limits->shard.ranks;
    size_t lse = lt_rows_bytes(tokens, heads, LT_F32);
    size_t part = lt_rows_bytes(tokens, heads * layer->shape.value_dim, limits->target.dtype) + lse;
    return lse + lt_gather_queries_scratch(limits, layer->shape, tokens) + 2 * part +
           lt_attention_scratch(limits->target);
}
