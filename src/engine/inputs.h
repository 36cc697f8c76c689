/* A step's arrays as the kernels read them: one block, written on the host and uploaded whole. */
#ifndef LT_ENGINE_INPUTS_H
#define LT_ENGINE_INPUTS_H

#include "cache/registry.h"
#include "engine/step.h"

/* Where each array lies depends on the counts alone, so a graph finds its inputs where they were when
 * it was captured. */
typedef struct lt_inputs {
    int32_t *slots;                                                  /* [groups][tokens] */
    int32_t *ids, *positions, *save_slots, *hidden_from, *hidden_to; /* [tokens] */
    lt_visible *visible;
    int32_t *query_starts, *lengths, *seats, *resume_slots; /* [sequences] */
    lt_draft_plan *plans;
    int32_t *draw_tokens; /* [draws] */
    lt_draw *draws;
    /* In the rows of this rank's shard, not in positions. */
    lt_visible *own_visible;
    int32_t *own_lengths;
} lt_inputs;

size_t lt_inputs_bytes(const lt_geometry *geometry, size_t tokens, size_t sequences, size_t draws);
lt_inputs lt_inputs_at(void *block, const lt_geometry *geometry, const lt_step *step);

/* What a rank knows beyond the step. */
typedef struct lt_inputs_context {
    const int32_t *page_tables;
    const lt_step_limits *limits;
    const lt_geometry *geometry;
    lt_shard shard;
    /* Where no state keeps an MTP layer's hidden vectors, each seat has this many slots for those of its
     * latest positions. Otherwise 0. */
    int hidden_slots;
} lt_inputs_context;

void lt_inputs_write(const lt_inputs *inputs, const lt_step *step, const lt_inputs_context *context);

#endif
