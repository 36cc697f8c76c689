/* The tokens of one forward pass. Arrays are on the device unless their names say otherwise. */
#ifndef LT_MODEL_BATCH_H
#define LT_MODEL_BATCH_H

#include "attention/prefixes.h"
#include "kernels/inputs.h"

typedef struct lt_batch {
    int tokens, sequences;
    int max_queries; /* no sequence has more tokens */
    lt_batch_arrays arrays;
    /* As in lt_attention_step. They are NULL in a draft pass, where the host knows no length. */
    const int32_t *host_query_starts, *host_lengths, *host_batch_slots;
    lt_shared_prefixes prefixes; /* in the page tables of group 0 */
    int key_splits;              /* as in lt_attention_step */
    int likely_length;           /* as in lt_attention_batch */
} lt_batch;

/* Room for the arrays of a batch, whose rows are in `groups` groups. */
lt_batch_arrays lt_batch_arrays_take(lt_workspace *workspace, int tokens, int sequences, int groups);

#endif
