#include "cache/eviction.h"

#include "base/util.h"

#include <math.h>

/* The tree remembers this many times the tokens that the cache can hold, and T follows the workload over the
 * same span. A token takes 4 bytes of host memory, and a node as much as NODE_TOKENS. */
enum { HISTORY_FACTOR = 16, MAX_GHOST_TOKENS = 32 << 20, NODE_TOKENS = 64 };

/* Tallies fade more slowly, since a use is counted well before the reuse that answers it. */
enum { TALLY_HISTORIES = 8 };

static int64_t history_tokens(const lt_tree *tree) {
    int64_t capacity = lt_tree_capacity(tree);
    return LT_MIN(capacity * HISTORY_FACTOR, capacity + MAX_GHOST_TOKENS);
}

/* The memory of one checkpoint, in tokens' rows. */
static double checkpoint_tokens(const lt_tree *tree) {
    double pages = 0;
    for (int g = 1; g < tree->geometry->owner_count; g++) {
        const lt_cache_group *group = &tree->geometry->groups[g];
        pages += (double)lt_blocks_for(group, lt_most_needed(group)) * group->pages_per_block;
    }
    return pages * tree->page_tokens;
}

/* Measuring. */

/* The class of a use count. Small counts have a class each, and larger ones share one for each power of two.
 * */
static int use_class(int32_t uses) {
    return uses < 8 ? uses : LT_MIN(5 + ilogb(uses), LT_USE_CLASSES - 1);
}

static void tally_use(const lt_eviction *eviction, lt_tally *tally, double tokens) {
    tally->used += tokens;
    if (tally->used > TALLY_HISTORIES * (double)history_tokens(eviction->tree))
        *tally = (lt_tally){tally->used / 2, tally->reused / 2};
}

/* Until there is evidence, Laplace's rule of succession holds: odds of n to 1 after n uses. */
static double odds(const lt_eviction *eviction, lt_tally tally, int32_t uses) {
    double prior = (double)history_tokens(eviction->tree) / 1024 / (uses + 1.0);
    return (tally.reused + prior * uses) / (fmax(tally.used - tally.reused, 0) + prior);
}

static void count_use(const lt_eviction *eviction, lt_usage *usage) {
    *usage = (lt_usage){eviction->clock, usage->count + (usage->count < INT32_MAX)};
}

void lt_eviction_use_rows(lt_eviction *eviction, lt_node *node) {
    double tokens = node->end - node->start, wait = (double)(eviction->clock - node->usage.last);
    if (node->usage.count) {
        eviction->rows[use_class(node->usage.count)].reused += tokens;
        eviction->wait_tokens = fmin(eviction->wait_tokens + tokens, (double)history_tokens(eviction->tree));
        eviction->mean_wait += (wait - eviction->mean_wait) * tokens / eviction->wait_tokens;
    }
    count_use(eviction, &node->usage);
    tally_use(eviction, &eviction->rows[use_class(node->usage.count)], tokens);
}

void lt_eviction_grow_rows(lt_eviction *eviction, int32_t tokens) {
    tally_use(eviction, &eviction->rows[use_class(1)], tokens);
}

void lt_eviction_keep_checkpoint(lt_eviction *eviction, lt_node *node, lt_checkpoint_kind kind) {
    lt_checkpoint *checkpoint = &node->checkpoint;
    checkpoint->kind = LT_MAX(checkpoint->kind, kind);
    count_use(eviction, &checkpoint->usage);
    tally_use(eviction, &eviction->checkpoints[checkpoint->kind], checkpoint_tokens(eviction->tree));
    lt_eviction_update(eviction, node);
}

void lt_eviction_use_checkpoint(lt_eviction *eviction, lt_node *node) {
    eviction->checkpoints[node->checkpoint.kind].reused += checkpoint_tokens(eviction->tree);
    /* The request that wrote it and the next turn make two uses. A third shows that sequences fork here. */
    bool forks = node->checkpoint.usage.count >= 2;
    lt_eviction_keep_checkpoint(eviction, node, forks ? LT_CHECKPOINT_FORK : LT_CHECKPOINT_TURN);
}

/* Ranking. */

/* `yield` is the tokens saved for each token's worth of memory: 1 for rows that need no state. */
static double rank(const lt_eviction *eviction, lt_usage usage, lt_tally tally, double yield) {
    return (double)usage.last +
           fmax(eviction->mean_wait, 1) * log(odds(eviction, tally, usage.count) * yield);
}

static double rank_rows(const lt_eviction *eviction, const lt_node *node, double yield) {
    return rank(eviction, node->usage, eviction->rows[use_class(node->usage.count)], yield);
}

static bool can_lose_rows(const lt_node *node) {
    return lt_node_is_leaf(node) && !node->pins;
}

bool lt_eviction_can_take_from(const lt_tree *tree, const lt_node *node) {
    return can_lose_rows(node) || lt_node_has_checkpoint(node) || lt_node_has_blocks(tree, node);
}

static bool has_surplus(const lt_tree *tree, const lt_node *node) {
    for (int group = 1; group < tree->geometry->owner_count; group++)
        if (lt_node_surplus(tree, node, group))
            return true;
    return false;
}

static double worth(const lt_eviction *eviction, const lt_node *node) {
    const lt_tree *tree = eviction->tree;
    const lt_checkpoint *checkpoint = &node->checkpoint;
    if (has_surplus(tree, node))
        return (double)node->usage.last - 0x1p52;
    /* Without this node, or its checkpoint, a hit falls back to the resume point before it. */
    double saved = node->end - lt_tree_resume_point(tree, node->parent, node->start);
    if (can_lose_rows(node)) {
        bool resumable = lt_tree_resume_point(tree, node, node->end) == node->end;
        return resumable ? rank_rows(eviction, node, saved / (saved + checkpoint_tokens(tree))) : -INFINITY;
    }
    if (node->pins && !lt_node_has_checkpoint(node)) /* a running request usually holds the same blocks */
        return INFINITY;
    if (checkpoint->kind == LT_CHECKPOINT_SUPERSEDED)
        return -INFINITY;
    return rank(eviction, checkpoint->usage, eviction->checkpoints[checkpoint->kind],
                saved / checkpoint_tokens(tree));
}

void lt_eviction_update(lt_eviction *eviction, lt_node *node) {
    lt_heap_remove(&node->link);
    if (!node->parent) {
        if (!node->children.count && !node->pins)
            lt_tree_remove(eviction->tree, node);
    } else if (lt_eviction_can_take_from(eviction->tree, node)) {
        lt_heap_insert(&eviction->residents, &node->link, worth(eviction, node));
    } else if (!node->resident && !node->children.count) {
        lt_heap_insert(&eviction->ghosts, &node->link, rank_rows(eviction, node, 1));
    }
}

/* Evicting. */

static void forget_ghosts(lt_eviction *eviction) {
    lt_tree *tree = eviction->tree;
    while (eviction->ghosts.least &&
           tree->token_count + tree->node_count * NODE_TOKENS > history_tokens(tree)) {
        lt_node *ghost = (lt_node *)eviction->ghosts.least, *parent = ghost->parent;
        lt_tree_remove(tree, ghost);
        if (!parent->resident || !parent->parent)
            lt_eviction_update(eviction, parent);
    }
}

/* Takes the leaf's last `pages` if a hit could resume before them, and otherwise all of it. */
static void evict_rows(lt_eviction *eviction, lt_node *leaf, int32_t pages) {
    lt_tree *tree = eviction->tree;
    int32_t cut = LT_MAX(lt_node_page_end(tree, leaf) - pages, 0) * tree->page_tokens;
    if (lt_tree_resume_point(tree, leaf, cut) > leaf->start)
        lt_tree_split(tree, leaf, cut); /* if the host has no memory for that, the whole leaf goes */
    lt_tree_evict(tree, leaf);
    lt_eviction_update(eviction, leaf->parent);
    lt_eviction_update(eviction, leaf);
    lt_tree_merge_down(tree, leaf);
}

/* A hit needs every group, so surplus blocks go in the order of the last position that each serves. */
static void evict_surplus(lt_eviction *eviction, lt_node *node, int32_t pages) {
    lt_tree *tree = eviction->tree;
    const lt_geometry *geometry = tree->geometry;
    int32_t dropped[LT_MAX_CACHE_GROUPS] = {0};
    while (pages > 0) {
        int next = 0;
        int64_t earliest = INT64_MAX;
        for (int g = 1; g < geometry->owner_count; g++) {
            const lt_cache_group *group = &geometry->groups[g];
            int64_t number = lt_node_table(node, g)->first + dropped[g];
            int64_t served = (number + 1) * group->block_tokens + group->window;
            if (dropped[g] < lt_node_surplus(tree, node, g) && served < earliest) {
                next = g;
                earliest = served;
            }
        }
        if (!next)
            break;
        dropped[next]++;
        pages -= geometry->groups[next].pages_per_block;
    }
    for (int group = 1; group < geometry->owner_count; group++)
        lt_tree_trim_blocks(tree, node, group, dropped[group]);
    lt_eviction_update(eviction, node);
}

bool lt_eviction_make_room(lt_eviction *eviction, int64_t pages) {
    const lt_pages *memory = eviction->tree->memory;
    if (pages > lt_pages_total(memory) - memory->in_use)
        return false;
    while (lt_pages_unheld(memory) < pages && eviction->residents.least) {
        lt_node *node = (lt_node *)eviction->residents.least;
        if (worth(eviction, node) > node->link.key) { /* worth rises when an earlier checkpoint goes */
            lt_eviction_update(eviction, node);
        } else if (has_surplus(eviction->tree, node)) {
            evict_surplus(eviction, node, (int32_t)pages - lt_pages_unheld(memory));
        } else if (can_lose_rows(node)) {
            evict_rows(eviction, node, (int32_t)pages - lt_pages_unheld(memory));
            forget_ghosts(eviction);
        } else {
            lt_tree_drop_checkpoint(eviction->tree, node);
            lt_eviction_update(eviction, node);
        }
    }
    return lt_pages_unheld(memory) >= pages;
}
