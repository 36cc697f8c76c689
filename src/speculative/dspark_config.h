/* What a DSpark drafter's config says beyond a decoder's. */
#ifndef LT_SPECULATIVE_DSPARK_CONFIG_H
#define LT_SPECULATIVE_DSPARK_CONFIG_H

#include "speculative/aux_states.h"

#define LT_DSPARK_ARCHITECTURES "Qwen3DSparkModel|DSparkDraftModel|K3DSparkModel"

/* The modules that trainers call by different names. */
typedef struct lt_dspark_names {
    const char *projection, *context_norm, *final_norm;
    const char *layers, *markov_embedding, *markov_head;
    char first[24],
        last[24]; /* begin the names of the first two above, and of the others that no layer has */
} lt_dspark_names;

typedef struct lt_dspark_spec {
    lt_aux_layers aux;
    int target_layers; /* 0 if the config does not say */
    int mask_token;
    int window;         /* of every layer, or 0 */
    bool causal;        /* within the block */
    bool anchor_drafts; /* the first draft token is the newest token's own output, and not the first mask's */
    int markov_rank;    /* 0 without a Markov head */
    lt_dspark_names names;
} lt_dspark_spec;

/* Fills the drafter's model's spec too. */
latens_status lt_dspark_spec_read(const json_object *config, lt_model *model, lt_dspark_spec *dspark,
                                  latens_error *error);

#endif
