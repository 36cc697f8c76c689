#include "attention/latent.h"

void lt_cache_update(lt_exec exec, const lt_attention_step *step, lt_head_transform transform,
                     lt_paged_rows cache, lt_rows rows) {
    step->kernels->cache_update(exec, &(lt_cache_update_args){
                                          .tokens = step->batch.tokens,
                                          .input = rows,
                                          .transform = lt_step_transform(step, transform, 0),
                                          .slots = step->slots,
                                          .cache = cache,
                                      });
}

void lt_attend_in_pages(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                        lt_attention_batch batch, lt_paged_rows cache, lt_rows queries, lt_rows output) {
    lt_head_batch own = {batch.tokens, layer->shape, queries, output}, all = lt_pool_heads(&exec, step, &own);
    step->backend->attend_paged(
        exec, &(lt_attend_paged_args){all.shape, layer->scale, batch, cache, all.queries, all.output, all.lse,
                                      lt_step_options(step, layer, step->limits.shard)});
    lt_return_heads(exec, step, &all, &own);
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
    return lt_pool_heads_scratch(limits, layer->shape, limits->tokens) + lt_attention_scratch(limits->target);
}
