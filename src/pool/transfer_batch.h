/* What rank 0's pool asks of every rank, as part of a step. */
#ifndef LT_POOL_TRANSFER_BATCH_H
#define LT_POOL_TRANSFER_BATCH_H

#include "pool/keys.h"

/* A copy between one page and one host block. Restores are made first, and before the layer that reads them;
 * saves end with the step. */
typedef struct lt_host_copy {
    int32_t host_block, page;
    int32_t start, count; /* in the units of lt_chunk_units */
    int16_t table;        /* as in lt_sub_buffer */
    bool restores;
} lt_host_copy;

/* A transfer between host blocks and the store. A rank starts it once its own part of the step has ended. */
typedef struct lt_transfer {
    lt_chunk chunk;
    int32_t first_host_block; /* an index into the batch's `host_blocks` */
    bool loads;
    float seconds; /* the transfer's timeout */
} lt_transfer;

typedef struct lt_transfer_batch {
    LT_VEC(lt_host_copy) copies;
    LT_VEC(lt_transfer) transfers;
    LT_VEC(int32_t) host_blocks;
} lt_transfer_batch;

#endif
