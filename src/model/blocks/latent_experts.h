/* Kimi K3's routed experts work in a narrower space than the hidden vector's:
 *
 *     output = shared(h) + W_up norm(routed(W_down h)) */
#ifndef LT_MODEL_BLOCKS_LATENT_EXPERTS_H
#define LT_MODEL_BLOCKS_LATENT_EXPERTS_H

#include "model/blocks/block.h"

/* Tensor ranks share out the rows of both projections. */
typedef struct lt_latent_experts {
    lt_weight down, up;
    int part;      /* of `down`, as for lt_project_gathered */
    int first_row; /* of `up` */
    lt_norm norm;
} lt_latent_experts;

/* Adds to the scratch that `block` needs already, and returns the width of `latents`. */
int lt_load_latent_experts(const lt_builder *builder, lt_block *block, lt_latent_experts *space);

/* Runs the routed part of `args`. */
void lt_run_latent_experts(const lt_block *block, const lt_latent_experts *space, const lt_pass *pass,
                           lt_exec exec, lt_feed_forward_args args, lt_rows latents);

#endif
