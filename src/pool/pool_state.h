/* What pool.c, pool_restore.c and pool_save.c share. */
#ifndef LT_POOL_POOL_STATE_H
#define LT_POOL_POOL_STATE_H

#include "pool/pool.h"

/* A parcel that the next step saves, and the slot or the pages that are held until then. */
typedef struct lt_saving {
    lt_shelved *item;
    int32_t slot;
    size_t first_move, move_count;
} lt_saving;

struct lt_pool {
    lt_pool_settings settings;
    lt_cache *cache;
    lt_shelf shelf;
    lt_pool_orders orders;
    LT_VEC(lt_saving) savings;
    double next_deadline;
    latens_stats stats;
};

/* Makes the chain cover the whole chunks of the first `count` tokens. It has its root. */
bool lt_claim_extend_chain(lt_claim *claim, const int32_t *tokens, int32_t count);

/* Orders the moves between a parcel's frames and `pages`: a sequence's, for positions `start` to `end`, or a
 * slot's. It orders all or nothing. */
bool lt_pool_order_moves(lt_pool *pool, const lt_shelved *item, const int32_t *pages, int32_t start,
                         int32_t end, bool restores);

/* It pins the parcel until the report. */
bool lt_pool_order_errand(lt_pool *pool, lt_shelved *item, bool loads, double seconds);

#endif
