/* The threads that talk to the store, so that a slow store never holds up a step. Every rank has a loader and
 * a saver, which work through the same transfers in the same order as their peers on the other ranks. Rank 0
 * has a third thread for store lookups, and receives every report. The first rank of each other data-parallel
 * engine sends it that engine's reports. */
#ifndef LT_POOL_IO_WORKERS_H
#define LT_POOL_IO_WORKERS_H

#include "comm/world.h"
#include "pool/host_blocks.h"
#include "pool/search.h"
#include "pool/transfer_batch.h"

typedef struct lt_io_workers lt_io_workers;

typedef struct lt_io_worker_settings {
    const char *url;
    const lt_host_blocks *host_blocks;
    const lt_key *cache_keys; /* by entry of the registry; it is copied */
    lt_world *world;          /* NULL for a single rank */
    latens_observer observer;
    double timeout; /* seconds */
} lt_io_worker_settings;

/* All ranks call this together. Destroy the workers whether or not it succeeds; that waits for the work that
 * they have been given. */
latens_status lt_io_workers_create(const lt_io_worker_settings *settings, lt_io_workers **io_workers,
                                   latens_error *error);
void lt_io_workers_destroy(lt_io_workers *io_workers);

latens_status lt_io_workers_dispatch(lt_io_workers *io_workers, const lt_transfer_batch *batch,
                                     latens_error *error);

/* Asks what the store has of a sequence. */
typedef struct lt_store_lookup {
    int32_t *tokens; /* a copy that the lookup owns, as is `chain` */
    lt_key *chain;
    lt_search_range range;
    double deadline;
    void *asker; /* for the caller; the workers do not read it */
    /* The answer. */
    lt_pool_hit hit;
    int32_t stored; /* the position up to which the store seems to have every chunk of group 0 */
    double answered;
} lt_store_lookup;

/* A *stalled* store has let a call run into its timeout. Nobody should wait for it until a probe, which the
 * lookup worker then repeats, finds it back. The probe reads a value of `chunk`, which may be NULL. */
void lt_io_workers_report_stall(lt_io_workers *io_workers, const lt_chunk *chunk);
bool lt_io_workers_store_is_stalled(const lt_io_workers *io_workers);

/* Queues a lookup, which the workers own until it comes back in a report. False without memory. */
bool lt_io_workers_look_up(lt_io_workers *io_workers, int engine, lt_store_lookup *store_lookup);
void lt_store_lookup_destroy(lt_store_lookup *store_lookup);

typedef struct lt_report {
    lt_store_lookup *store_lookup; /* NULL if the report is of `transfer` */
    lt_transfer transfer;
    bool done;      /* the transfer succeeded on every rank */
    bool failed;    /* the store returned an error on some rank */
    bool timed_out; /* it failed on some rank after waiting for most of the timeout */
    uint64_t bytes;
    int engine;
} lt_report;

/* Takes the oldest report for a data-parallel engine, without waiting. False if there is none. */
bool lt_io_workers_take_report(lt_io_workers *io_workers, int engine, lt_report *report);

/* Sets a function that is called after each report, on the reporting thread. */
void lt_io_workers_set_waker(lt_io_workers *io_workers, void (*wake)(void *user), void *user);

#endif
