/* A drafter that runs on the device, after the target and on its last stage. It is a model like any other,
 * with registered caches, and may be fed the target's hidden vectors or, as in model/dspark.h, its layers.
 *
 * First it *observes* the step's tokens, guesses included, so that its caches hold what the target's do. Then
 * it *guesses*, in one pass or one for each token. Those write past the end of the sequence, where the next
 * step's observation writes again, from the target's own vectors, before anything is published. */
#ifndef LT_MODEL_DRAFTER_H
#define LT_MODEL_DRAFTER_H

#include "model/model.h"

/* One step. Arrays are on the device. */
typedef struct lt_draft_step {
    const lt_attention_backend *backend;
    const int32_t *counting; /* 0, 1, 2 ... up to the number of seats */
    /* For an MTP layer, as in lt_shift_hidden_args. */
    const int32_t *hidden_from, *hidden_to;
    lt_paged_states hidden_states;

    int sequences;
    const lt_draft_plan *plans;
    latens_logprobs *guesses; /* [drafts][sequences] */
} lt_draft_step;

/* lt_model_run, and then the drafter. */
void lt_run_and_draft(const lt_model *drafter, lt_exec exec, lt_forward forward, const lt_draft_step *step);
size_t lt_run_and_draft_scratch(const lt_model *drafter);

/* The weights that the drafter reads in a step on this rank, but for routed experts. */
uint64_t lt_draft_step_bytes(const lt_model *drafter);

#endif
