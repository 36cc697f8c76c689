/* The cache manager: lends pages and state slots to requests, and keeps what they compute for later ones.
 *
 *     lt_cache_match -> lt_lease_open -> (reserve -> a step -> publish) ... -> lt_lease_close
 *
 * A lease has a page for every position that it has computed or is about to. Its *published* positions are in
 * the tree, and their whole pages are the tree's own. It writes only to pages that it was given fresh, and
 * only past what is published. The same goes for its panes, but it has none behind its published window, and
 * gets the others a step at a time. */
#ifndef LT_CACHE_CACHE_H
#define LT_CACHE_CACHE_H

#include "cache/eviction.h"
#include "cache/registry.h"

/* Its parts point at each other, so it stays where it was initialised. */
typedef struct lt_cache {
    bool enabled; /* whether prefixes are kept */
    lt_pages memory;
    lt_tree tree;
    lt_eviction eviction;
} lt_cache;

latens_status lt_cache_init(lt_cache *cache, const lt_geometry *geometry, int32_t pages, bool enabled,
                            latens_error *error);
void lt_cache_free(lt_cache *cache);

static inline bool lt_cache_has_states(const lt_cache *cache) {
    return cache->memory.slots.size > 0;
}

static inline bool lt_cache_has_window(const lt_cache *cache) {
    return cache->tree.window.tokens > 0;
}

static inline bool lt_cache_has_checkpoints(const lt_cache *cache) {
    return lt_cache_has_states(cache) || lt_cache_has_window(cache);
}

/* The pages that are unheld or that eviction could free. */
static inline int32_t lt_cache_available(const lt_cache *cache) {
    return cache->memory.pages.count - lt_pages_in_use(&cache->memory);
}

/* How far the cache knows a sequence: resume <= rows <= seen. Good until the cache next changes. */
typedef struct lt_match {
    lt_salt salt;
    int32_t seen;   /* tokens that were ever computed, as far as the tree remembers */
    int32_t rows;   /* tokens whose rows are there */
    int32_t resume; /* the resume point */
    lt_node *node;  /* holds the token before it; the root or NULL if that is 0 */
} lt_match;

/* Looks up tokens[0..count). */
lt_match lt_cache_match(const lt_cache *cache, lt_salt salt, const int32_t *tokens, int32_t count);

/* A slot, and the number of tokens after which it has or will have the state. */
typedef struct lt_state {
    int32_t slot;     /* -1 if there is none */
    int32_t position; /* -1 until a step is to write it */
} lt_state;

/* A checkpoint that a lease means to publish. With states, it gets its slot when its position is scheduled.
 */
typedef struct lt_mark {
    lt_state state;
    lt_checkpoint_kind kind;
} lt_mark;

enum { LT_MAX_TRIALS = 17 };

typedef struct lt_lease {
    /* Where its published tokens end. NULL when it publishes nothing: prefixes are not kept, or the tree was
     * cleared. */
    lt_node *node;
    LT_VEC(int32_t) pages;
    int32_t pages_sent; /* the runner's table agrees with `pages` up to here */
    /* After a hit that ends within a page: that page, to be copied before the first step. Otherwise -1. */
    int32_t copy_source;
    lt_stretch stretch;
    int32_t panes_sent, source_pane; /* as for pages */
    /* Each step reads `state` and writes `spare`, and the two then trade places. */
    lt_state state, spare;
    LT_VEC(lt_mark) marks; /* by position */
    /* Slots for states that may not be kept. Their positions only tell whether a step has used them. */
    int trial_count;
    lt_state trials[LT_MAX_TRIALS];
} lt_lease;

/* How much opening a lease of `length` positions would take from lt_cache_available. */
int32_t lt_lease_cost(const lt_cache *cache, const lt_match *match, int32_t length);

/* Opens a lease that has published match->resume tokens, and has reserved `length`. If the cache has no room,
 * *opened is false and there is nothing to close. The lease's page table has room for `max_length`. */
latens_status lt_lease_open(lt_cache *cache, lt_lease *lease, const lt_match *match, int32_t length,
                            int32_t max_length, bool *opened, latens_error *error);

/* A newly opened lease goes on from `position`, further on, and its first step is given what it lacks for
 * that. The state then becomes a checkpoint. If the cache has no room, *opened is false and the lease is
 * closed. */
latens_status lt_lease_skip_to(lt_cache *cache, lt_lease *lease, int32_t position, bool *opened,
                               latens_error *error);

/* Gets what the next step writes to: pages for `length` positions, and a spare slot that nobody else reads.
 * False if the cache has no room. */
bool lt_lease_reserve(lt_cache *cache, lt_lease *lease, int32_t length);

/* How many of `length` positions the lease has panes for, once it has taken those that leave `spare` pages
 * available. */
int32_t lt_lease_reserve_panes(lt_cache *cache, lt_lease *lease, int32_t length, int32_t spare);

/* Lets go of the panes that it does not take to go on from `position`. */
void lt_lease_slide(lt_cache *cache, lt_lease *lease, int32_t position);

/* Gets pages for `length` positions and, with states, the first `count` trial slots. False if the cache has
 * no room. lt_lease_reserve takes the slots back when it has none. */
bool lt_lease_reserve_trials(lt_cache *cache, lt_lease *lease, int32_t length, int count);

/* The trial slot has the state one token past the lease's, and becomes it. Does nothing without states. */
void lt_lease_accept_trial(const lt_cache *cache, lt_lease *lease, int index);

/* Asks for a checkpoint at a position that is not scheduled yet, if the cache has any. */
latens_status lt_lease_mark(const lt_cache *cache, lt_lease *lease, int32_t position, lt_checkpoint_kind kind,
                            latens_error *error);

/* A slot for a snapshot, or -1 if the cache has no room. */
int32_t lt_cache_take_slot(lt_cache *cache);

/* The steps up to position `end` have run: their rows and their marked states enter the tree. */
latens_status lt_lease_publish(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
                               latens_error *error);

/* Makes a checkpoint at the published position, unless a step was scheduled to overwrite that state. */
void lt_lease_keep_state(lt_cache *cache, lt_lease *lease, lt_checkpoint_kind kind);

/* Its turn's checkpoints lie at `turn_start` and after, and supersede those of earlier turns. */
void lt_lease_close(lt_cache *cache, lt_lease *lease, int32_t turn_start);

/* Checks the tree, and that the pages and slots are held by it and these leases, and by nothing else. */
latens_status lt_cache_audit(const lt_cache *cache, const lt_lease *const *leases, size_t lease_count,
                             latens_error *error);

#endif
