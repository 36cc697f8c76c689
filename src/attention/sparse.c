/* Latent attention over each query's selection. No two queries share their rows, so it always takes the
 * absorbed form, a tile of queries at a time. */
#include "attention/joint.h"
#include "attention/latent.h"

static size_t tile_bytes(const lt_attention_limits *limits, lt_attention_shape shape, int tokens) {
    return lt_rows_bytes(tokens, shape.heads * shape.key_dim, limits->target.dtype) +
           lt_rows_bytes(tokens, shape.heads * shape.value_dim, limits->target.dtype) +
           lt_rows_bytes(tokens, shape.heads, LT_F32) + lt_gather_queries_scratch(limits, shape, tokens);
}

static int tile_tokens(const lt_attention_limits *limits, lt_attention_shape shape, int tokens) {
    size_t budget = lt_scratch_of(limits->target)->sparse_query_bytes;
    return (int)LT_MIN(LT_MAX(budget / tile_bytes(limits, shape, 1), 1), (size_t)tokens);
}

static void attend_tile(lt_exec exec, const lt_attention_step *step, float scale, lt_paged_rows cache,
                        const lt_head_batch *own, int first) {
    const lt_selection *selection = &step->selection;
    lt_head_batch all = lt_gather_queries(&exec, step, own);
    if (!lt_attend_without_window(exec, step, scale, cache, &all, true))
        step->backend->attend_sparse(
            exec, &(lt_attend_sparse_args){all.shape, scale, all.tokens, selection->k,
                                           selection->slots + (int64_t)first * selection->k,
                                           selection->counts + first, cache, all.queries, all.output, all.lse,
                                           step->limits.may_round});
    lt_return_heads(exec, step, &all, own);
}

void lt_attend_sparse(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                      lt_paged_rows cache, lt_rows queries, lt_rows output) {
    lt_attention_shape shape = layer->shape;
    lt_dtype dtype = step->limits.target.dtype;
    int most = tile_tokens(&step->limits, shape, step->batch.tokens);
    lt_head_batch tile = {.shape = shape};
    tile.queries = lt_take_rows(&exec, most, shape.heads * shape.key_dim, dtype);
    tile.output = lt_take_rows(&exec, most, shape.heads * shape.value_dim, dtype);
    tile.lse = layer->sinks ? lt_take_rows(&exec, most, shape.heads, LT_F32).data : NULL;

    for (int first = 0; first < step->batch.tokens; first += most) {
        lt_rows heads = lt_rows_at(output, first, 0);
        tile.tokens = LT_MIN(most, step->batch.tokens - first);
        step->kernels->absorb(exec, &(lt_absorb_args){tile.tokens, lt_rows_at(queries, first, 0),
                                                      lt_step_transform(step, layer->query_transform, first),
                                                      layer->up, tile.queries});
        attend_tile(exec, step, layer->scale, cache, &tile, first);
        step->kernels->expand_values(exec,
                                     &(lt_expand_values_args){tile.tokens, tile.output, layer->up, heads});
        if (layer->sinks) /* once, after the last merge */
            step->kernels->gate_heads(exec,
                                      &(lt_gate_heads_args){tile.tokens, shape.heads, layer->up.value_dim,
                                                            heads, layer->sinks, tile.lse});
    }
}

size_t lt_attend_sparse_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer) {
    int tile = tile_tokens(limits, layer->shape, limits->tokens);
    size_t linear = lt_linear_scratch(limits->target, tile,
                                      LT_MAX(layer->shape.value_dim, layer->query_transform.head_dim));
    return tile_bytes(limits, layer->shape, tile) + LT_MAX(linear, lt_attention_scratch(limits->target));
}
