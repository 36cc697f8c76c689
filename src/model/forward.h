/* A forward pass: a batch, a view of the caches, activations, and the outputs that are wanted. It ends at
 * hidden states, from which lt_model_logits goes on. */
#ifndef LT_MODEL_FORWARD_H
#define LT_MODEL_FORWARD_H

#include "model/pass.h"

enum { LT_MAX_AUX_STATES = 32 };

/* An auxiliary hidden state is the model's residual stream, or the mean of several, before one of its blocks.
 */
typedef struct lt_aux_state {
    int block;
    bool block_input; /* it is that block's `input`, and not the `residual` */
    lt_norm norm;     /* or none */
    /* This rank's columns of its projection, which start at `first_column`. Without a projection, the state
     * goes to that column of the output as it is. */
    lt_weight projection;
    int first_column;
} lt_aux_state;

/* This stage's auxiliary hidden states. Their projections add up as the pass goes, so one vector for each
 * token goes down the pipeline however many there are. Tensor ranks end with their own parts of the sum. */
typedef struct lt_aux_request {
    int count;
    lt_aux_state states[LT_MAX_AUX_STATES];
} lt_aux_request;

typedef struct lt_wanted_outputs {
    bool caches_only; /* nothing that no cache depends on */
    /* The tokens whose logits will be asked for. Others may be dropped after the last cache. */
    int sample_count;
    const int32_t *sample_tokens;
    /* Unless it is absent, gets every token's last hidden vector, of lt_hidden_width: after the final norm,
     * or `before_norm`. */
    lt_rows hidden;
    bool before_norm;
    const lt_aux_request *aux; /* or NULL */
    lt_rows aux_output;        /* fp32 */
    /* For short prefill, the leading tokens that the late layers run on; or NULL. The outputs of other tokens
     * are then only those of the earlier layers. */
    const lt_batch *late_batch;
} lt_wanted_outputs;

/* Takes a pass's activations from the scratch, at most lt_activations_bytes. */
lt_activations lt_activations_take(const lt_model *model, lt_exec *exec, int tokens);
size_t lt_activations_bytes(const lt_model *model);

/* Chooses a back end for each of the model's attention layers: the fastest, unless `name` gives one. */
latens_status lt_model_choose_attention(const lt_model *model, const lt_device *device, const char *name,
                                        lt_cache_view *caches, latens_error *error);

/* Up to this length of context an indexer selects every position, so the model's sparse layers can attend as
 * dense ones, on the back ends chosen for them. 0 if they cannot, or if it has none. */
int lt_model_dense_length(const lt_model *model, const lt_device *device, const lt_cache_view *caches);

/* Queues this rank's part of a pass. Only the last stage has outputs. */
void lt_model_forward(const lt_model *model, const lt_runtime *runtime, lt_exec exec, const lt_batch *batch,
                      const lt_cache_view *caches, const lt_activations *activations,
                      const lt_wanted_outputs *wanted);

/* Only writes every attention layer's rows, all from `activations->input`, which is normalised already. */
void lt_model_store_rows(const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                         const lt_batch *batch, const lt_cache_view *caches,
                         const lt_activations *activations);

/* The scratch that lt_model_forward and lt_model_store_rows need beside the activations. */
size_t lt_forward_scratch(const lt_model *model);

/* Hidden vectors for the head: that of sample i is in row select[i], or i if `select` is NULL. */
typedef struct lt_final_states {
    lt_rows rows;
    const int32_t *select;
    lt_norm norm; /* that they have yet to go through, or none */
} lt_final_states;

/* Where lt_model_forward with these arguments leaves the wanted samples' vectors. */
lt_final_states lt_model_final_states(const lt_model *model, const lt_batch *batch,
                                      const lt_activations *activations, const lt_wanted_outputs *wanted);

/* The fp32 logits of `count` samples from `first` on, at most lt_logits_at_once. They are taken from the
 * scratch, and all tensor ranks get them whole. */
lt_rows lt_model_logits(const lt_model *model, const lt_runtime *runtime, lt_exec *exec,
                        lt_final_states states, int first, int count);
int lt_logits_at_once(const lt_model *model);

/* Tries to do `sample`, for the samples from `first` on, with the head's screen. False if it is still to
 * be done. Its `logits` are set to scratch. */
bool lt_model_sample_screened(const lt_model *model, const lt_runtime *runtime, lt_exec exec,
                              lt_final_states states, int first, lt_sample_args *sample);

/* The scratch for lt_model_logits, and for an operation on the logits that needs `then` bytes. */
size_t lt_logits_scratch(const lt_model *model, size_t then);

#endif
