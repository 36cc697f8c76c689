/* From a pass's hidden states to tokens: the state that the device keeps for each batch slot, the masks of
 * constrained requests, and the verification of draft tokens. kernels/sampling.h and kernels/drafting.h have
 * the rules. All ranks of the last stage sample, and sample the same tokens. */
#ifndef LT_SAMPLING_SAMPLER_H
#define LT_SAMPLING_SAMPLER_H

#include "model/forward.h"

/* How draft tokens are sampled and verified. */
typedef struct lt_verification {
    int tokens;     /* the most of a sequence in a step; 0 without drafting */
    bool at_random; /* a drafter samples as its request does, and not greedily */
    /* As in lt_verify_args. */
    bool by_block, synthetic;
    float acceptance[LT_MAX_DRAFTS];
} lt_verification;

/* The arrays are on the device, and as in lt_sample_args. */
typedef struct lt_sampler {
    int vocab;
    lt_verification verification;
    lt_sampling *settings;
    uint16_t *counts;
    int32_t *latest;
    uint32_t *masks;
    lt_rows draft_probs; /* as in lt_verify_args */
} lt_sampler;

lt_sampler lt_sampler_take(lt_workspace *workspace, const lt_model *model,
                           const lt_verification *verification);

/* The scratch that lt_sample_step needs. */
size_t lt_sampler_scratch(const lt_sampler *sampler, const lt_model *model);

/* Fills `counts`, which is [vocab] on the host, for a request with these tokens so far. */
void lt_count_history(const lt_sampler *sampler, const int32_t *tokens, int count, int prompt_count,
                      uint16_t *counts);

typedef struct lt_sample_batch {
    int count;
    const lt_sample_request *requests;
    const lt_sample_request *host_requests; /* NULL if none checks a draft token */
    latens_logprobs *results;
    const int32_t *copied_rows; /* on the host, in order: the requests whose logits go to `copies` */
    int copied_count;
    float *copies; /* [copied_count][vocab] */
} lt_sample_batch;

/* Samples the target's tokens, and verifies the draft tokens among them. */
void lt_sample_step(const lt_sampler *sampler, const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                    lt_final_states states, const lt_sample_batch *batch);

/* Samples draft token number `index`, from 0, for each of the batch's requests. */
void lt_sample_draft_tokens(const lt_sampler *sampler, const lt_runtime *runtime, lt_exec exec,
                            lt_rows logits, const lt_sample_batch *batch, int index);

#endif
