/* Latent attention over each query's selection. No two queries share their rows, so it always takes the
 * absorbed form, a tile of queries at a time. */
#include "attention/latent.h"

static size_t tile_bytes(lt_target target, lt_attention_shape shape, int tokens) {
    return lt_rows_bytes(tokens, shape.heads * shape.key_dim, target.dtype) +
           lt_rows_bytes(tokens, shape.heads * shape.value_dim, target.dtype) +
           lt_rows_bytes(tokens, shape.heads, LT_F32);
}

static int tile_tokens(lt_target target, lt_attention_shape shape, int max_tokens) {
    size_t budget = (target.kind == LT_DEVICE_CUDA ? 512 : 16) * LT_MIB;
    return (int)LT_MIN(LT_MAX(budget / tile_bytes(target, shape, 1), 1), (size_t)max_tokens);
}

void lt_attend_sparse(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                      lt_paged_rows cache, lt_rows queries, lt_rows output) {
    lt_attention_shape shape = layer->shape;
    const lt_selection *selection = &step->selection;
    int tile = tile_tokens(step->target, shape, step->batch.tokens);
    lt_attend_sparse_args args = {.shape = shape, .scale = layer->scale, .k = selection->k, .cache = cache};
    args.queries = lt_take_rows(&exec, tile, shape.heads * shape.key_dim, step->target.dtype);
    args.output = lt_take_rows(&exec, tile, shape.heads * shape.value_dim, step->target.dtype);
    args.lse = layer->sinks ? lt_take_rows(&exec, tile, shape.heads, LT_F32).data : NULL;

    for (int first = 0; first < step->batch.tokens; first += tile) {
        lt_rows heads = lt_rows_at(output, first, 0);
        args.tokens = LT_MIN(tile, step->batch.tokens - first);
        args.slots = selection->slots + (int64_t)first * selection->k;
        args.counts = selection->counts + first;
        step->kernels->absorb(exec, &(lt_absorb_args){args.tokens, lt_rows_at(queries, first, 0),
                                                      lt_step_transform(step, layer->query_transform, first),
                                                      layer->up, args.queries});
        step->backend->attend_sparse(exec, &args);
        step->kernels->expand_values(exec,
                                     &(lt_expand_values_args){args.tokens, args.output, layer->up, heads});
        if (layer->sinks) /* once, after the back end's last merge */
            step->kernels->gate_heads(exec,
                                      &(lt_gate_heads_args){args.tokens, shape.heads, layer->up.value_dim,
                                                            heads, layer->sinks, args.lse});
    }
}

size_t lt_attend_sparse_scratch(lt_target target, const lt_attention_layer *layer, int max_tokens) {
    int tile = tile_tokens(target, layer->shape, max_tokens);
    size_t linear =
        lt_linear_scratch(target, tile, LT_MAX(layer->shape.value_dim, layer->query_transform.head_dim));
    return tile_bytes(target, layer->shape, tile) + LT_MAX(linear, lt_attention_scratch(target));
}
