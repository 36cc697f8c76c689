/* What leaves the cache when memory is short.
 *
 * Suppose that the waits between uses of a prefix are exponential with mean T, and that the chance of its
 * coming back at all grows with the number of times that it has been used. What a byte spent on it is
 * expected to save is then proportional to
 *
 *     uses * (tokens saved per byte) * exp(-(now - last use) / T)
 *
 * The logarithm ranks in the same order, and does not change as time passes, so it can key a heap:
 *
 *     last use + T * ln(uses * tokens saved per byte)
 *
 * T is measured as requests come, and counts outlive eviction in the tree's ghosts. */
#ifndef LT_CACHE_EVICTION_H
#define LT_CACHE_EVICTION_H

#include "cache/tree.h"

typedef struct lt_eviction {
    lt_tree *tree;
    int64_t clock;      /* counts admitted requests */
    lt_heap residents;  /* leaves that are not pinned, and other nodes for their checkpoints */
    lt_heap ghosts;     /* those without children */
    double mean_wait;   /* T, in ticks of the clock */
    double wait_tokens; /* the reused tokens that it is the mean over */
} lt_eviction;

/* A request has come through the node. */
void lt_eviction_use(lt_eviction *eviction, lt_node *node);

/* Files the node under its present worth. Call it after any change to a node; it frees a root that nothing
 * needs any more. */
void lt_eviction_update(lt_eviction *eviction, lt_node *node);

/* Evicts until that many pages are unheld. False if they cannot be had. */
bool lt_eviction_make_room(lt_eviction *eviction, int32_t pages);

#endif
