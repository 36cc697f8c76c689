/* The threads that talk to the store, so that a slow one never holds up a step. Every rank has one that loads
 * and one that saves, and they work through the same errands in the same order as their peers. Rank 0 has a
 * third, for inquiries, and hears how everything ended. */
#ifndef LT_POOL_COURIERS_H
#define LT_POOL_COURIERS_H

#include "comm/world.h"
#include "pool/frames.h"
#include "pool/orders.h"

typedef struct lt_couriers lt_couriers;

typedef struct lt_courier_settings {
    const char *url;
    const lt_frames *frames;
    const lt_key *cache_keys; /* by entry of the registry; it is copied */
    lt_world *world;          /* NULL for a single rank */
    latens_observer observer;
} lt_courier_settings;

/* All ranks call this together. Destroy them whether or not it succeeds; that waits for what they have been
 * given.
 */
latens_status lt_couriers_create(const lt_courier_settings *settings, lt_couriers **couriers,
                                 latens_error *error);
void lt_couriers_destroy(lt_couriers *couriers);

latens_status lt_couriers_dispatch(lt_couriers *couriers, const lt_pool_orders *orders, latens_error *error);

/* What does the store have of a sequence? */
typedef struct lt_inquiry {
    int32_t *tokens; /* its own copies */
    lt_key *chain;
    int32_t from, limit; /* as in lt_search */
    double deadline;
    void *asker; /* the caller's */
    /* The answer. */
    int32_t reach;  /* its resume point */
    int32_t stored; /* where its whole chunks seem to end, counted from 0 */
    double answered;
} lt_inquiry;

/* It is theirs until it comes back in a report. False without memory. */
bool lt_couriers_inquire(lt_couriers *couriers, lt_inquiry *inquiry);
void lt_inquiry_destroy(lt_inquiry *inquiry);

typedef struct lt_report {
    lt_inquiry *inquiry; /* or else it is an errand's */
    lt_errand errand;
    bool done;   /* on every rank */
    bool failed; /* the store itself, for some rank */
    uint64_t bytes;
} lt_report;

/* False if there is none now. */
bool lt_couriers_take_report(lt_couriers *couriers, lt_report *report);

/* From now on `wake` is called, on their threads, after each report. */
void lt_couriers_set_alarm(lt_couriers *couriers, void (*wake)(void *user), void *user);

#endif
