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

void lt_attend(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
               lt_paged_rows cache, lt_rows queries, lt_rows output) {
    if (layer->up.heads) {
        (layer->sparse ? lt_attend_sparse : lt_attend_latent)(exec, step, layer, cache, queries, output);
        return;
    }
    lt_transform_args transform = {step->batch.tokens, queries,
                                   lt_step_transform(step, layer->query_transform, 0)};
    step->kernels->transform(exec, &transform);
    step->backend->attend_paged(exec, &(lt_attend_paged_args){
                                          .shape = layer->shape,
                                          .scale = layer->scale,
                                          .batch = step->batch,
                                          .cache = cache,
                                          .queries = queries,
                                          .output = output,
                                      });
}

size_t lt_attend_scratch(lt_target target, const lt_attention_layer *layer, int max_tokens) {
    if (layer->sparse)
        return lt_attend_sparse_scratch(target, layer, max_tokens);
    return layer->up.heads ? lt_attend_latent_scratch(target, layer, max_tokens)
                           : lt_attention_scratch(target);
}
