/* What a DSpark drafter (arXiv 2607.05147) has beyond a decoder. With h_j the target's residual stream at its
 * j-th tap, and x_k the guess before guess k (the newest token, for the first):
 *
 *     context   = norm(sum of W_j h_j)      every layer makes the token's cache row from this
 *     logits_k  = head(decoder([newest token, mask, mask ...])_k) + W_2 W_1[x_k]
 *
 * So a row depends on its own prefix alone, and a hit loses nothing. The sum grows as the target runs: each
 * stage holds the W_j of its own layers, each tensor rank some of their columns, and one vector a token goes
 * down the pipeline however many taps there are. */
#ifndef LT_MODEL_DSPARK_H
#define LT_MODEL_DSPARK_H

#include "model/blocks/block.h"

/* Whether the drafter suits its target. */
latens_status lt_dspark_check(const lt_model *drafter, latens_error *error);

/* This stage's taps, and on the last stage the rest. */
void lt_add_taps(const lt_builder *builder);
void lt_add_dspark_ends(const lt_builder *builder);

/* Called by the target before its block number `block`, and after the last. */
void lt_tap(const lt_forward *forward, lt_exec exec, int block);
size_t lt_tap_scratch(const lt_model *target);

/* Writes the rows of the step's tokens, once the target has run. */
void lt_observe_context(const lt_model *drafter, lt_exec exec, lt_forward forward);

/* logits[t] += W_2 W_1[ids[t]], for the forward's tokens. */
void lt_add_markov_bias(const lt_model *drafter, const lt_forward *forward, lt_exec exec, lt_rows logits);
size_t lt_markov_scratch(const lt_model *drafter);

/* The tokens of a sequence in the drafter's pass. */
static inline int lt_dspark_block_length(const lt_model *drafter) {
    return drafter->settings.drafting.tokens + !drafter->spec.dspark.anchor_guesses;
}

#endif
