/* The passes in which drafters propose. Only the device knows how far verification came, so it builds their
 * batches. */
#ifndef LT_SPECULATIVE_DRAFT_PASS_H
#define LT_SPECULATIVE_DRAFT_PASS_H

#include "speculative/drafter.h"

typedef struct lt_draft_pass {
    lt_prepare_batch_args
        inputs; /* set `pass`, and perhaps `first_visible`, before each lt_draft_pass_prepare */
    lt_batch batch;
} lt_draft_pass;

/* For `count` plans from `first` on. The arrays come from the scratch, at most lt_draft_pass_scratch. */
lt_draft_pass lt_draft_pass_take(const lt_draft_step *step, lt_exec *exec, int first, int count,
                                 lt_draft_block block);
size_t lt_draft_pass_scratch(const lt_model *model, int tokens);

void lt_draft_pass_prepare(const lt_draft_step *step, lt_exec exec, const lt_draft_pass *pass);

/* Samples the draft token that follows the pass's newest, from one row of logits for each of its sequences.
 */
void lt_draft_pass_sample(const lt_draft_step *step, lt_exec exec, const lt_draft_pass *pass, lt_rows logits);

#endif
