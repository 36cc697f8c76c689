/* Drafters that make one token in each pass: a draft model, MTP layers and EAGLE-3.
 *
 * The last two are *shifted*. Their input at a token is its embedding and the hidden vector of the token
 * before: the target's for the drafter's model 0, and model j - 1's for model j. So the row that the papers
 * give position i lies in slot i + j + 1 and depends on no later token, and model j never sees slots 0 to j.
 *
 * Draft token j is model j's. The last model makes all that remain, from its own hidden vectors. */
#ifndef LT_SPECULATIVE_SEQUENTIAL_H
#define LT_SPECULATIVE_SEQUENTIAL_H

#include "model/decoder.h"
#include "speculative/drafter.h"

typedef struct lt_sequential_style {
    bool hands_on_before_norm; /* the hidden vector for the next pass skips the final norm */
    const int32_t *head_rows;  /* as in lt_expand_logits_args; NULL if the head has every token */
} lt_sequential_style;

/* Sets the needs of a drafter whose models are described. `own_head` is for lt_draft_pass_bytes. */
void lt_describe_sequential(lt_drafter *drafter, bool shifted, bool own_head);

/* Called by the first block of a shifted model. A hit on recurrent states cannot recompute the token before
 * it, so in such models checkpoints also keep that token's hidden vector. */
void lt_register_hidden_vector(const lt_builder *builder);

/* The front of `step->target_states` has the vectors for model 0. */
void lt_observe_sequential(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step);

void lt_propose_sequential(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step);
void lt_propose_in_style(const lt_drafter *drafter, lt_exec exec, const lt_draft_step *step,
                         lt_sequential_style style);

#endif
