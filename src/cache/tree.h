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
 * Panes have no one owner. A resident may hold a stretch of them that goes up to its end, and reaches back at
 * least a window from there, also into its ancestors' positions. So it says by itself where a hit can resume
 * within it. What it holds beyond that window is its *surplus*. */
#ifndef LT_CACHE_TREE_H
#define LT_CACHE_TREE_H

#include "cache/heap.h"
#include "cache/window.h"

/* The text of a salt. */
typedef struct lt_salt {
    const char *bytes;
    size_t length;
} lt_salt;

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

/* What it takes, besides the rows, to resume at a node's end: a state, the last window's panes, or both. */
typedef struct lt_checkpoint {
    int32_t slot; /* -1 without a state */
    lt_checkpoint_kind kind;
    lt_usage usage; /* by requests that resumed here, not those that passed by */
} lt_checkpoint;

/* The tokens and page numbers of a chain of nodes, which can therefore split and merge without copying. */
typedef struct lt_run {
    int32_t start;
    LT_VEC(int32_t) tokens;
    LT_VEC(int32_t) pages; /* from the one that holds `start` */
} lt_run;

typedef struct lt_child {
    int32_t token; /* its first */
    struct lt_node *node;
} lt_child;

typedef struct lt_node {
    lt_heap_link link; /* first, so that a link converts to its node */
    struct lt_node *parent;
    LT_VEC(lt_child) children; /* by token */
    lt_run *run;
    int32_t start, end; /* positions; both 0 for a root */
    bool resident;
    int32_t resident_children;
    int32_t pins; /* requests whose published tokens end here */
    lt_usage usage;
    lt_checkpoint checkpoint;
    lt_stretch stretch;
    size_t salt_length; /* of a root */
    char salt[];
} lt_node;

typedef struct lt_tree {
    lt_pages *memory;
    int page_tokens;
    lt_window window;
    LT_VEC(lt_node *) roots; /* by salt */
    int64_t node_count, token_count;
} lt_tree;

int lt_salt_compare(lt_salt a, lt_salt b);

/* How many leading tokens agree, of `count`. */
int32_t lt_common_prefix(const int32_t *a, const int32_t *b, int32_t count);

/* Reading. */

/* The tokens that fit if the cache holds rows alone. */
static inline int64_t lt_tree_capacity(const lt_tree *tree) {
    return (int64_t)tree->memory->pages.count * tree->page_tokens;
}

static inline bool lt_node_is_leaf(const lt_node *node) {
    return node->resident && !node->resident_children;
}

static inline bool lt_node_has_checkpoint(const lt_node *node) {
    return node->checkpoint.usage.count > 0;
}

/* In panes. */
static inline int32_t lt_node_surplus(const lt_tree *tree, const lt_node *node) {
    return node->stretch.panes.count ? lt_window_first(tree->window, node->end) - node->stretch.first : 0;
}

/* Where the node records the page with this number in the sequence. */
static inline int32_t *lt_node_page(const lt_tree *tree, const lt_node *node, int32_t number) {
    return &node->run->pages.items[number - node->run->start / tree->page_tokens];
}

/* A resident owns the pages numbered from start / page_tokens up to, but without, this one. */
static inline int32_t lt_node_page_end(const lt_tree *tree, const lt_node *node) {
    return (node->end + (node->resident_children ? 0 : tree->page_tokens - 1)) / tree->page_tokens;
}

/* Both are NULL if there is none. */
lt_node *lt_tree_root(const lt_tree *tree, lt_salt salt);
lt_node *lt_node_child(const lt_node *node, int32_t token);

/* The position at which the node and tokens[node->start..count) part, or one of them ends. */
int32_t lt_node_match(const lt_node *node, const int32_t *tokens, int32_t count);

/* The resume point: the last position, up to `limit` on the path that ends with `node`, at which every cache
 * can resume. Rows can at any resident position, states only at checkpoints, and windowed rows where a node
 * has the panes. */
int32_t lt_tree_resume_point(const lt_tree *tree, const lt_node *node, int32_t limit);

/* A page that has the rows of a resident's last, partial page. */
int32_t lt_tree_partial_page(const lt_tree *tree, const lt_node *node);

/* Visits every node of a root, parents first; NULL after the last. */
lt_node *lt_node_next(const lt_node *node);

/* Changing. A function that gives a node gives NULL, and changes nothing, when memory runs out. */

lt_node *lt_tree_add_root(lt_tree *tree, lt_salt salt);

/* A ghost for tokens[parent->end..end), with which no child of `parent` starts. */
lt_node *lt_tree_add_ghost(lt_tree *tree, lt_node *parent, const int32_t *tokens, int32_t end);

/* Lengthens a resident that has no children and no checkpoint. `pages` is the table of the sequence that
 * wrote it. */
bool lt_tree_extend(lt_tree *tree, lt_node *node, const int32_t *tokens, const int32_t *pages, int32_t end);

/* The node that ends at `position`, which lies within `node` or at its end. `node` keeps the later part. */
lt_node *lt_tree_split(lt_tree *tree, lt_node *node, int32_t position);

/* If nothing tells the node from its only child, the child takes its tokens and it is freed. */
void lt_tree_merge_down(lt_tree *tree, lt_node *node);

/* Makes a resident of a ghost whose parent is one. `pages` is a whole sequence's table. */
void lt_tree_revive(lt_tree *tree, lt_node *node, const int32_t *pages);

/* Gives a resident the panes that it lacks and has a use for, from a sequence that has passed its end. */
void lt_tree_take_panes(lt_tree *tree, lt_node *node, const lt_stretch *from);

/* Makes a ghost of a leaf. */
void lt_tree_evict(lt_tree *tree, lt_node *leaf);

/* And all of its panes. */
void lt_tree_drop_checkpoint(lt_tree *tree, lt_node *node);

/* Frees a ghost or a root that has no children. */
void lt_tree_remove(lt_tree *tree, lt_node *node);

/* Frees every node, pinned or not. */
void lt_tree_clear(lt_tree *tree);

#endif
