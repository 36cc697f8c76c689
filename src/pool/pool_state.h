/* What pool.c, pool_restore.c and pool_save.c share. */
#ifndef LT_POOL_POOL_STATE_H
#define LT_POOL_POOL_STATE_H

#include "pool/pool.h"

/* A page, a pane or a slot that is held until a step has the order to save it. */
typedef struct lt_held {
    void (*drop)(lt_pages *memory, int32_t id, lt_holder holder);
    int32_t id;
} lt_held;

struct lt_pool {
    lt_pool_settings settings;
    lt_cache *cache;
    lt_shelf shelf;
    lt_pool_orders orders;
    LT_VEC(lt_shelved *) savings; /* by the next step */
    LT_VEC(lt_held) held;
    double next_deadline;
    latens_stats stats;
};

/* Makes the chain cover the whole chunks of the first `count` tokens. It has its root. */
bool lt_claim_extend_chain(lt_claim *claim, const int32_t *tokens, int32_t count);

/* Both order the moves between a parcel's frames and the device, all or none. Rows are those of positions
 * `start` to `end`, and in windowed layers as far as the lease has panes. */
bool lt_pool_order_rows(lt_pool *pool, const lt_shelved *item, const lt_lease *lease, int32_t start,
                        int32_t end, bool restores);
bool lt_pool_order_state(lt_pool *pool, const lt_shelved *item, int32_t slot, bool restores);

/* It pins the parcel until the report. */
bool lt_pool_order_errand(lt_pool *pool, lt_shelved *item, bool loads, double seconds);

#endif
