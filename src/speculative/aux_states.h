/* For drafters that read some of the target's layers, through one projection of them all joined. Each stage
 * holds the projection's columns for its own layers, and each tensor rank some of those. */
#ifndef LT_SPECULATIVE_AUX_STATES_H
#define LT_SPECULATIVE_AUX_STATES_H

#include "model/decoder.h"
#include "model/forward.h"

typedef struct lt_aux_layers {
    int count, depths[LT_MAX_AUX_STATES]; /* the target is read after this many layers; ascending */
    bool norms;                           /* each state has a norm of its own, fc_norm.N */
    /* Of a target with attention residuals: the mix that a layer reads, and not the running sum. */
    bool mixture;
    bool stream_means; /* it was trained on the mean of a target's residual streams */
} lt_aux_layers;

/* Reads a list of layers, in which `first` stands for the input of layer 0. */
latens_status lt_read_aux_layers(const json_object *config, const char *key, int first, lt_aux_layers *layers,
                                 latens_error *error);

/* Whether the model's target has those layers, and vectors of its width. */
latens_status lt_check_aux_layers(const lt_model *model, const lt_aux_layers *layers, latens_error *error);

/* Makes the request for this stage's states, projected by `projection`.weight. With that NULL they are not
 * projected, but joined from column `first_column` of the output on. */
void lt_add_aux_states(const lt_builder *builder, const lt_aux_layers *layers, const char *projection,
                       int first_column, lt_aux_request *request);

#endif
