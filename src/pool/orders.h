/* What rank 0's pool asks of every rank, as part of a step. */
#ifndef LT_POOL_ORDERS_H
#define LT_POOL_ORDERS_H

#include "pool/keys.h"

/* A copy between one page and one frame. Restores are made first, and before the layer that reads them; saves
 * end with the step. */
typedef struct lt_move {
    int32_t frame, page;
    int32_t start, count; /* positions; for a state, multiples of LT_STATE_GRAIN bytes within it */
    int16_t group;        /* of rows */
    bool is_state, restores;
} lt_move;

/* A transfer between frames and the store. A rank starts it once its own part of the step has ended. */
typedef struct lt_errand {
    lt_parcel parcel;
    int32_t first_frame; /* in `frames` */
    bool loads;
    float seconds; /* that it may take */
} lt_errand;

typedef struct lt_pool_orders {
    LT_VEC(lt_move) moves;
    LT_VEC(lt_errand) errands;
    LT_VEC(int32_t) frames;
} lt_pool_orders;

#endif
