/* The pool keeps prefixes beyond the device's cache: in host blocks of host memory, and behind those in a
 * store.
 *
 *     pages  <-- copies -->  host blocks  <-- transfers -->  store
 *
 * This is its policy. Like the scheduler, which drives it on rank 0, it touches no tensor: it writes a batch
 * of copies and transfers for the next step, and hears from the I/O workers. A request has a *prefetch* on
 * it, whose calls come in this order: prepare ... -> reach -> restore -> offer ... -> close.
 *
 * Whatever goes wrong, memory included, only loses a hit or a save. */
#ifndef LT_POOL_POOL_H
#define LT_POOL_POOL_H

#include "cache/lease.h"
#include "latens/engine.h"
#include "pool/announcer.h"
#include "pool/io_workers.h"

#include <math.h>

typedef struct lt_pool lt_pool;

typedef struct lt_pool_settings {
    lt_host_block_geometry host_blocks;
    bool retains;              /* as in lt_host_cache */
    lt_io_workers *io_workers; /* NULL without a store */
    bool loads, saves;         /* from and to the store */
    double timeout;
    int engine;   /* its data-parallel engine; all engines share the I/O workers of rank 0 */
    lt_key model; /* the first key of every chain */
} lt_pool_settings;

/* Call lt_pool_destroy whether or not this succeeds, and only after every prefetch is closed. */
latens_status lt_pool_create(const lt_pool_settings *settings, lt_cache *cache, lt_pool **pool,
                             latens_error *error);
void lt_pool_destroy(lt_pool *pool);

/* Processes the reports that the I/O workers have for this pool. */
void lt_pool_listen(lt_pool *pool);

/* Moves the queued copies and transfers into a step's batch, which must be empty. Call it last when making a
 * step: the pages that the batch saves may be reused from the next step on. */
void lt_pool_take_batch(lt_pool *pool, lt_transfer_batch *batch);

/* When the first waiting prefetch or deferred save gives up, on the clock of lt_now; infinite if none waits.
 */
double lt_pool_next_deadline(const lt_pool *pool);

/* Fills the fields whose names begin with `pool`. */
void lt_pool_stats(const lt_pool *pool, latens_stats *stats);

typedef enum lt_prefetch_phase {
    LT_UNASKED,
    LT_ASKING,
    LT_ANSWERED,
    LT_FINDING_ROOM,
    LT_FETCHING,
    LT_SETTLED
} lt_prefetch_phase;

/* One request's progress through the pool. Ready for use when zeroed. */
typedef struct lt_prefetch {
    LT_VEC(lt_key) chain;
    lt_hashed_prefix hashed; /* for KV events */
    lt_prefetch_phase phase;
    double deadline, spent; /* the timeout's end and used part; queueing behind others does not count */
    double since;           /* when its present wait began */
    lt_store_lookup *store_lookup;
    int32_t from;                   /* the position up to which it relies on the device's cache */
    lt_pool_hit store_hit;          /* the store's answer */
    int32_t host_reach;             /* the host cache's resume point when the store was asked */
    LT_VEC(lt_host_entry *) pinned; /* being loaded, or about to be restored */
    int32_t stored, offered;        /* where the whole chunks end that the store has, and that were offered */
} lt_prefetch;

/* What a request asks of the pool. The device's cache has its first `from` tokens, and a hit may cover
 * `limit`. `tokens` has at least `limit` + 1 items. */
typedef struct lt_query {
    lt_salt salt;
    const int32_t *tokens;
    int32_t from, limit;
} lt_query;

/* Loads what the store has of the prefix into host blocks. Call it again until it returns true. If the device
 * has since evicted what the prefetch relied on, the store is asked again. All waits of one prefetch together
 * take at most the timeout. */
bool lt_prefetch_prepare(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query);

/* A cheap test that returns false while lt_prefetch_prepare is sure to return false. */
bool lt_prefetch_may_be_ready(lt_pool *pool, const lt_prefetch *prefetch);

/* The resume point that host memory offers now, and at least query->from. This starts no load and pins
 * nothing, so one prefetch may be tried on several pools. */
int32_t lt_prefetch_peek(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query);

/* The resume point that host memory offers, and at least query->from. The host blocks for it stay pinned
 * until lt_prefetch_unpin. */
int32_t lt_prefetch_reach(lt_pool *pool, lt_prefetch *prefetch, const lt_query *query);

/* Queues the copies that take the lease from its hit in the tree to `end`. False without memory. */
bool lt_prefetch_restore(lt_pool *pool, lt_prefetch *prefetch, lt_lease *lease, int32_t end);

/* Unpins the prefetch's host blocks. */
void lt_prefetch_unpin(lt_pool *pool, lt_prefetch *prefetch);

/* Saves the whole chunks of group 0 that the lease has committed. Unless `point` is 0, it also saves what it
 * takes to resume at that committed position, if the cache still has it. Whole chunks that find no host block
 * are offered again by the next call; a resume point's are deferred, and outlast the lease. */
void lt_prefetch_offer(lt_pool *pool, lt_prefetch *prefetch, const lt_lease *lease, const int32_t *tokens,
                       int32_t point);

void lt_prefetch_close(lt_pool *pool, lt_prefetch *prefetch);

#endif
