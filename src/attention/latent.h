/* Latent attention (MLA), dense and sparse. */
#ifndef LT_ATTENTION_LATENT_H
#define LT_ATTENTION_LATENT_H

#include "attention/sharded.h"

/* Attends to the rows of all ranks where they lie. `batch` is the step's, or its leading sequences. */
void lt_attend_in_pages(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                        lt_attention_batch batch, lt_paged_rows cache, lt_rows queries, lt_rows output);
/* Scratch bytes of the absorbed form, besides the back end's own. */
size_t lt_attend_in_pages_scratch(const lt_attention_limits *limits, lt_attention_shape shape, int tokens);

/* The back end's attend_paged, in step->key_splits splits. `shape` has the heads of all ranks. */
void lt_attend_in_key_splits(lt_exec exec, const lt_attention_step *step, const lt_attend_paged_args *args);
size_t lt_key_splits_scratch(const lt_attention_limits *limits, lt_attention_shape shape);

void lt_attend_latent(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                      lt_paged_rows cache, lt_rows queries, lt_rows output);
size_t lt_attend_latent_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer);

void lt_attend_sparse(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                      lt_paged_rows cache, lt_rows queries, lt_rows output);
size_t lt_attend_sparse_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer);

/* `transform` for the step's tokens from `first` on. */
static inline lt_head_transform lt_step_transform(const lt_attention_step *step, lt_head_transform transform,
                                                  int first) {
    if (transform.rope_dim)
        transform.rotations = step->rotations + (int64_t)first * transform.rope_dim;
    return transform;
}

/* The layer's options for the step's tokens, over rows that are those of `shard`. */
static inline lt_attention_options lt_step_options(const lt_attention_step *step,
                                                   const lt_attention_layer *layer, lt_shard shard) {
    lt_attention_options options = layer->options;
    options.positions = step->positions;
    options.shard = shard;
    return options;
}

#endif
