/* What leaves the cache when memory is short.
 *
 * Suppose that a prefix comes back with certain odds, and if so after an exponential wait with mean T. The
 * odds that it will still come then fall by exp(-age / T), and a byte spent on it is worth
 *
 *     odds * exp(-(now - last use) / T) * (tokens saved per byte)
 *
 * The logarithm ranks in the same order, and does not change as time passes, so it can key a heap:
 *
 *     last use + T * ln(odds * tokens saved per byte)
 *
 * T and the odds are measured as requests come. Rows have odds for each number of uses so far, which the
 * tree's ghosts remember after eviction; checkpoints have odds for each kind. Where the number of uses
 * predicts nothing, the odds come out equal and this is LRU.
 *
 * Surplus blocks serve only a request that parts where none has before. They go first, the oldest node's
 * foremost. */
#ifndef LT_CACHE_EVICTION_H
#define LT_CACHE_EVICTION_H

#include "cache/tree.h"

/* Recent tokens that were used while in one class, and how many of them were then used again. */
typedef struct lt_tally {
    double used, reused;
} lt_tally;

enum { LT_USE_CLASSES = 16 };

typedef struct lt_eviction {
    lt_tree *tree;
    lt_heap residents; /* leaves that are not pinned, and other nodes for their block tables */
    lt_heap ghosts;    /* ghosts without children */

    int64_t clock;      /* counts admitted requests */
    double mean_wait;   /* T, in ticks of the clock */
    double wait_tokens; /* the reused tokens over which `mean_wait` is the mean */
    lt_tally rows[LT_USE_CLASSES], checkpoints[LT_CHECKPOINT_FORK + 1];
} lt_eviction;

/* Records that a request has hit, or computed, the node's rows. */
void lt_eviction_use_rows(lt_eviction *eviction, lt_node *node);

/* Records that a request has added tokens to a node that it alone has used. */
void lt_eviction_grow_rows(lt_eviction *eviction, int32_t tokens);

/* Records that a request has written the node's checkpoint, and calls lt_eviction_update. */
void lt_eviction_keep_checkpoint(lt_eviction *eviction, lt_node *node, lt_checkpoint_kind kind);

/* Records that a request has resumed from the node's checkpoint, and calls lt_eviction_update. */
void lt_eviction_use_checkpoint(lt_eviction *eviction, lt_node *node);

/* Whether the node belongs among the `residents`. */
bool lt_eviction_can_take_from(const lt_tree *tree, const lt_node *node);

/* Puts the node in its heap under its present worth. Call it after any change to a node. It frees a root that
 * nothing needs any more. */
void lt_eviction_update(lt_eviction *eviction, lt_node *node);

/* Evicts until that many pages are unheld. False if they cannot be had. */
bool lt_eviction_make_room(lt_eviction *eviction, int64_t pages);

#endif
