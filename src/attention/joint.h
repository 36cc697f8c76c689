/* Attention over a window and over compressed rows in one softmax (kernels/joint_attention.h). */
#ifndef LT_ATTENTION_JOINT_H
#define LT_ATTENTION_JOINT_H

#include "attention/sharded.h"

typedef struct lt_joint_context {
    lt_paged_rows window;
    lt_paged_rows compressed;                 /* without data if the layer has none */
    const lt_attention_step *compressed_step; /* with that cache's page tables and bounds */
    int tokens_per_row;
    bool selected;                  /* a query sees the step's selection, and not all of those rows */
    const float *inverse_rotations; /* as the step's rotations, for the opposite angles */
} lt_joint_context;

/* `step` is the window's, and the layer has sinks. Its query transform has gains of 1, if it has a norm.
 * `queries` may be overwritten. They and `output` are [tokens][heads][dim]. */
void lt_attend_joint(lt_exec exec, const lt_attention_step *step, const lt_attention_layer *layer,
                     const lt_joint_context *context, lt_rows queries, lt_rows output);
/* Latent attention without rotated columns is joint attention without a window: over the step's selection, or
 * over all that a query sees. False, with nothing queued, unless the back end takes it so. */
bool lt_attend_without_window(lt_exec exec, const lt_attention_step *step, float scale, lt_paged_rows cache,
                              const lt_head_batch *heads, bool selected);

size_t lt_attend_joint_scratch(const lt_attention_limits *limits, const lt_attention_layer *layer);

#endif
