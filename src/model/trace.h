/* A trace keeps what each block of a forward pass chose and added, so that a reference can check the pass
 * block by block. A pass only queues copies into it, so the kernels and the graphs are those that run without
 * it. */
#ifndef LT_MODEL_TRACE_H
#define LT_MODEL_TRACE_H

#include "model/model.h"

/* Each array has a row for each token. Rows that the pass did not make are filled with 0xff. */
typedef struct lt_block_trace {
    float *residual;         /* after the block */
    int32_t *experts;        /* the router's choices */
    int32_t *slots, *counts; /* the selection that the block's own indexer made, as in lt_selection */
} lt_block_trace;

typedef struct lt_trace {
    int32_t *ids, *positions;
    float *residual;                                     /* before the first block */
    int residual_stride, chosen_experts, selected_slots; /* the elements in a row of those arrays */
    lt_block_trace blocks[LT_MAX_BLOCKS];
} lt_trace;

#endif
