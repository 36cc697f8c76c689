/* The prefix tree: a radix tree over tokens, with one root for each salt.
 *
 *                                  [6,11) -- [11,13)*          * has a checkpoint at its end
 *     root -- [0,4)* -- [4,6) -- <
 *                                  [6,9)* -- (9,20)            ( ) a ghost
 *
 * A *resident* node has rows in the cache. A *ghost* was evicted and keeps only its tokens and its record of
 * use, so that a prefix that returns is known. Ghosts lie below residents. A *leaf* is a resident without
 * resident children.
 *
 * Nodes end anywhere, and a page has one owner: the node that holds the page's last position. A leaf also
 * owns the page that it ends within, its *tail*. With pages of 4 tokens, [4,6) above owns none, since each
 * child has its own copy of positions 4 and 5.
 *
 * That is how group 0 is kept. In each other group a resident may hold a block table, whose blocks others may
 * hold too. The table goes up to the node's end, and back at least as far as resuming there takes, also into
 * its ancestors' positions. So a node says by itself where a hit can resume within it. Blocks before those
 * that its end needs are its *surplus*. */
#ifndef LT_CACHE_TREE_H
#define LT_CACHE_TREE_H

#include "cache/block_table.h"
#include "cache/events.h"
#include "cache/heap.h"

typedef struct lt_usage {
    int64_t last; /* on the eviction clock */
    int32_t count;
} lt_usage;

/* Why a checkpoint is kept, from the weakest reason to the strongest. */
typedef enum lt_checkpoint_kind {
    LT_CHECKPOINT_SUPERSEDED, /* it was a turn's, and its conversation has moved on */
    LT_CHECKPOINT_TURN,       /* a resend or the next turn will resume here */
    LT_CHECKPOINT_PERIODIC,
    LT_CHECKPOINT_FORK /* requests have parted here */
} lt_checkpoint_kind;

/* A reason to keep the block tables that it takes to resume at a node's end. */
typedef struct lt_checkpoint {
    lt_checkpoint_kind kind;
    lt_usage usage; /* by requests that resumed here, not those that passed by */
} lt_checkpoint;

/* The tokens and page numbers of a chain of nodes, which can therefore split and merge without copying. */
typedef struct lt_token_run {
    int32_t start;
    LT_VEC(int32_t) tokens;
    LT_VEC(int32_t) pages;   /* from the one that holds `start` */
    LT_VEC(uint64_t) hashes; /* of the announced KV event blocks, from the one that holds `start` */
} lt_token_run;

typedef struct lt_child {
    int32_t token; /* its first */
    struct lt_node *node;
} lt_child;

typedef struct lt_node {
    lt_heap_link link; /* first, so that a link converts to its node */
    struct lt_node *parent;
    LT_VEC(lt_child) children; /* by token */
    lt_token_run *run;
    int32_t start, end;       /* positions; both 0 for a root */
    bool resident, announced; /* see tree_events.h */
    int32_t resident_children, announced_children;
    int32_t pins; /* requests whose committed tokens end here */
    lt_usage usage;
    lt_checkpoint checkpoint;
    size_t salt_length;      /* of a root, whose salt follows its tables */
    lt_block_table tables[]; /* by group, from group 1 on: see lt_node_table */
} lt_node;

typedef struct lt_tree {
    lt_pages *memory;
    const lt_geometry *geometry;
    int page_tokens;
    lt_events *events;       /* or NULL */
    LT_VEC(lt_node *) roots; /* by salt */
    int64_t node_count, token_count;
} lt_tree;

int lt_salt_compare(lt_salt a, lt_salt b);

/* How many leading tokens agree, of `count`. */
int32_t lt_common_prefix(const int32_t *a, const int32_t *b, int32_t count);

/* Reading. */

/* The tokens that fit if the cache holds rows alone. */
static inline int64_t lt_tree_capacity(const lt_tree *tree) {
    return (int64_t)lt_pages_total(tree->memory) * tree->page_tokens;
}

static inline bool lt_node_is_leaf(const lt_node *node) {
    return node->resident && !node->resident_children;
}

static inline bool lt_node_has_checkpoint(const lt_node *node) {
    return node->checkpoint.usage.count > 0;
}

/* The node's block table in a group other than 0. */
static inline lt_block_table *lt_node_table(const lt_node *node, int group) {
    return (lt_block_table *)&node->tables[group - 1];
}

/* Whether any of the node's block tables has a block. */
bool lt_node_has_blocks(const lt_tree *tree, const lt_node *node);

/* The node's surplus blocks in a group other than 0. */
static inline int32_t lt_node_surplus(const lt_tree *tree, const lt_node *node, int group) {
    const lt_block_table *table = lt_node_table(node, group);
    return table->blocks.count ? lt_first_block(&tree->geometry->groups[group], node->end) - table->first : 0;
}

lt_salt lt_root_salt(const lt_tree *tree, const lt_node *root);

/* Where the node records the page with this number in the sequence. */
static inline int32_t *lt_node_page(const lt_tree *tree, const lt_node *node, int32_t number) {
    return &node->run->pages.items[number - node->run->start / tree->page_tokens];
}

/* One past the last page that a resident owns, by number in the sequence. Its first is start / page_tokens.
 * */
static inline int32_t lt_node_page_end(const lt_tree *tree, const lt_node *node) {
    return (node->end + (node->resident_children ? 0 : tree->page_tokens - 1)) / tree->page_tokens;
}

/* The root of that salt, or NULL. */
lt_node *lt_tree_root(const lt_tree *tree, lt_salt salt);

/* The child that starts with the token, or NULL. */
lt_node *lt_node_child(const lt_node *node, int32_t token);

/* The position at which the node and tokens[node->start..count) part, or one of them ends. */
int32_t lt_node_match(const lt_node *node, const int32_t *tokens, int32_t count);

/* The tree's resume point, up to `limit`, on the path that ends with `node`. */
int32_t lt_tree_resume_point(const lt_tree *tree, const lt_node *node, int32_t limit);

/* A page that has the rows of a resident's last, partial page. */
int32_t lt_tree_partial_page(const lt_tree *tree, const lt_node *node);

/* The node after this one in a pre-order walk of its root's tree; NULL after the last. */
lt_node *lt_node_next(const lt_node *node);

/* Changing. A function that gives a node gives NULL, and changes nothing, when memory runs out. */

lt_node *lt_tree_add_root(lt_tree *tree, lt_salt salt);

/* Adds a ghost for tokens[parent->end..end). No child of `parent` may start with the same token. */
lt_node *lt_tree_add_ghost(lt_tree *tree, lt_node *parent, const int32_t *tokens, int32_t end);

/* Lengthens a resident that has no children and no checkpoint. `pages` is the table of the sequence that
 * wrote it. */
bool lt_tree_extend(lt_tree *tree, lt_node *node, const int32_t *tokens, const int32_t *pages, int32_t end);

/* Splits `node` at `position`, and returns the node that ends there. `node` keeps the later part, and is
 * itself returned if `position` is its end. */
lt_node *lt_tree_split(lt_tree *tree, lt_node *node, int32_t position);

/* Merges the node into its only child, and frees it, unless something distinguishes the two. */
void lt_tree_merge_down(lt_tree *tree, lt_node *node);

/* Turns a ghost whose parent is resident into a resident. `pages` is a whole sequence's page table. */
void lt_tree_revive(lt_tree *tree, lt_node *node, const int32_t *pages);

/* Shares with a resident the blocks of a group that it lacks and can use. `from` is the block table of a
 * sequence that has passed the node's end. */
void lt_tree_take_blocks(lt_tree *tree, lt_node *node, int group, const lt_block_table *from);

/* Releases the node's first `count` blocks in a group. */
void lt_tree_trim_blocks(lt_tree *tree, lt_node *node, int group, int32_t count);

/* Releases a leaf's memory, and leaves it in the tree as a ghost. */
void lt_tree_evict(lt_tree *tree, lt_node *leaf);

/* Ends the node's checkpoint, if it has one, and empties its block tables. */
void lt_tree_drop_checkpoint(lt_tree *tree, lt_node *node);

/* Frees a ghost or a root that has no children. */
void lt_tree_remove(lt_tree *tree, lt_node *node);

/* Frees every node, pinned or not. */
void lt_tree_clear(lt_tree *tree);

#endif
