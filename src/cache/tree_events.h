/* The tree's KV events, which only a tree with `events` may ask for. A node is *announced* while a hit can
 * resume at its end or at a descendant's. Its blocks are those whose last token it holds. */
#ifndef LT_CACHE_TREE_EVENTS_H
#define LT_CACHE_TREE_EVENTS_H

#include "cache/tree.h"

/* Announces the node's blocks, after those of its ancestors that are not announced yet. */
void lt_announce_node(lt_tree *tree, lt_node *node);

/* Announces what an announced node has gained since it ended at `old_end`. */
void lt_announce_growth(lt_tree *tree, const lt_node *node, int32_t old_end);

/* Withdraws an announced node that has no announced children. */
void lt_withdraw_node(lt_tree *tree, lt_node *node);

#endif
