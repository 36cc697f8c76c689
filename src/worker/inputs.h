/* The inputs of a step that the host knows: one block, written there and uploaded whole. The kernel of
 * kernels/inputs.h builds the other inputs from it. */
#ifndef LT_WORKER_INPUTS_H
#define LT_WORKER_INPUTS_H

#include "attention/prefixes.h"
#include "scheduler/step.h"

typedef struct lt_input_counts {
    size_t tokens, sequences, samples, lookup_tokens;
} lt_input_counts;

/* Where each array lies depends on the first three counts alone, so a graph finds its inputs where they were
 * when it was captured. */
typedef struct lt_inputs {
    int32_t *ids, *save_slots;   /* [tokens] */
    lt_step_sequence *sequences; /* [sequences] */
    lt_draft_plan *plans;
    int32_t *sample_tokens; /* [samples] */
    lt_sample_request *samples;
    /* [sequences], for lt_attention_step. The length of a sequence that continues a step in flight is a
     * bound. */
    int32_t *query_starts, *lengths, *batch_slots;
    lt_prefix_arrays prefixes;
    int32_t *lookup_tokens;
} lt_inputs;

lt_input_counts lt_input_counts_of(const lt_step *step);
lt_input_counts lt_largest_input_counts(const lt_step_limits *limits);

lt_inputs lt_inputs_take(lt_workspace *workspace, lt_input_counts counts);
size_t lt_inputs_bytes(lt_input_counts counts);

void lt_inputs_write(const lt_inputs *inputs, const lt_step *step);

#endif
