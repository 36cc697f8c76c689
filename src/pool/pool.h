/* The pool keeps prefixes beyond the device's cache: in frames of host memory, and behind those in a store.
 *
 *     pages  <-- moves -->  frames  <-- errands -->  store
 *
 * This is its policy. Like the scheduler, which drives it on rank 0, it touches no tensor: it writes orders
 * for the next step, and hears from the couriers. A request has a *claim* on it:
 *
 *     lt_claim_prepare ... -> lt_claim_reach -> lt_claim_restore -> lt_claim_offer ... -> lt_claim_close
 *
 * Whatever goes wrong, memory included, only loses a hit or a save. */
#ifndef LT_POOL_POOL_H
#define LT_POOL_POOL_H

#include "cache/cache.h"
#include "latens/engine.h"
#include "pool/couriers.h"
#include "pool/shelf.h"

#include <math.h>

typedef struct lt_pool lt_pool;

typedef struct lt_pool_settings {
    lt_geometry geometry;
    lt_frame_geometry frames;
    bool retains;          /* as in lt_shelf */
    lt_couriers *couriers; /* NULL without a store */
    bool loads, saves;     /* from and to the store */
    double timeout;
    lt_key model; /* the first key of every chain */
} lt_pool_settings;

/* Destroy it whether or not this succeeds, and after every claim. */
latens_status lt_pool_create(const lt_pool_settings *settings, lt_cache *cache, lt_pool **pool,
                             latens_error *error);
void lt_pool_destroy(lt_pool *pool);

/* Takes in the couriers' reports. */
void lt_pool_listen(lt_pool *pool);

/* Hands the orders so far to a step, whose own must be empty. Call it when all else of the step is settled:
 * the pages that it saves are free again from the next one on. */
void lt_pool_give_orders(lt_pool *pool, lt_pool_orders *orders);

/* When the first waiting claim gives up, on the clock of lt_now; infinite if none waits. */
double lt_pool_next_deadline(const lt_pool *pool);

/* Fills the fields whose names begin with `pool`. */
void lt_pool_stats(const lt_pool *pool, latens_stats *stats);

typedef enum lt_claim_phase {
    LT_UNASKED,
    LT_ASKING,
    LT_ANSWERED,
    LT_FINDING_ROOM,
    LT_FETCHING,
    LT_SETTLED
} lt_claim_phase;

/* Ready when zeroed. */
typedef struct lt_claim {
    LT_VEC(lt_key) chain;
    lt_claim_phase phase;
    double deadline, spent; /* of the timeout, which leaves out the time spent behind other requests */
    lt_inquiry *inquiry;
    int32_t from;                    /* up to here it counts on the device */
    int32_t store_reach, host_reach; /* when it asked */
    LT_VEC(lt_shelved *) pinned;     /* being loaded, or about to be restored */
    int32_t stored, offered;         /* whole chunks, as positions */
} lt_claim;

/* A request's tokens, of which a hit may cover `limit`, and the device has `from`. There is one more than
 * that. */
typedef struct lt_wish {
    lt_salt salt;
    const int32_t *tokens;
    int32_t from, limit;
} lt_wish;

/* Brings what the store has into frames. Call it until it is true. If the device has since lost what the
 * claim counted on, the store is asked again. All of its waits together take the timeout at most. */
bool lt_claim_prepare(lt_pool *pool, lt_claim *claim, const lt_wish *wish);

/* The same, for free, while the couriers are at work: false if lt_claim_prepare is sure to be. */
bool lt_claim_may_be_ready(lt_pool *pool, const lt_claim *claim);

/* How far the frames take the request, which is at least `from`. They stay until lt_claim_restore. */
int32_t lt_claim_reach(lt_pool *pool, lt_claim *claim, const lt_wish *wish);

/* Orders them into the lease's pages from `from` to `end`, and into its state. False without memory. */
bool lt_claim_restore(lt_pool *pool, lt_claim *claim, const lt_lease *lease, int32_t from, int32_t end);

/* Lets go of the frames. */
void lt_claim_unpin(lt_pool *pool, lt_claim *claim);

/* Saves the whole chunks that the lease has published, and with `mark` above 0 what it takes to resume there.
 */
void lt_claim_offer(lt_pool *pool, lt_claim *claim, const lt_lease *lease, const int32_t *tokens,
                    int32_t mark);

void lt_claim_close(lt_pool *pool, lt_claim *claim);

#endif
