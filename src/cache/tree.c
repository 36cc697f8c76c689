#include "cache/tree.h"

#include "base/util.h"
#include "cache/tree_events.h"

#include <stdlib.h>
#include <string.h>

int lt_salt_compare(lt_salt a, lt_salt b) {
    if (a.length != b.length)
        return a.length < b.length ? -1 : 1;
    return a.length ? memcmp(a.bytes, b.bytes, a.length) : 0;
}

int32_t lt_common_prefix(const int32_t *a, const int32_t *b, int32_t count) {
    enum { STRIDE = 256 };
    int32_t same = 0;
    while (count - same >= STRIDE && memcmp(a + same, b + same, STRIDE * sizeof *a) == 0)
        same += STRIDE;
    while (same < count && a[same] == b[same])
        same++;
    return same;
}

static const int32_t *tokens_of(const lt_node *node) {
    return node->run->tokens.items + (node->start - node->run->start);
}

static int group_count(const lt_tree *tree) {
    return tree->geometry->owner_count;
}

static lt_table_owner owner_of(const lt_tree *tree, int group) {
    return (lt_table_owner){.memory = tree->memory, .group = group, .holder = LT_HELD_BY_TREE};
}

lt_salt lt_root_salt(const lt_tree *tree, const lt_node *root) {
    return (lt_salt){(const char *)lt_node_table(root, group_count(tree)), root->salt_length};
}

/* Where the root or the child is in its sorted array, or would go. */

static size_t root_index(const lt_tree *tree, lt_salt salt) {
    size_t low = 0, high = tree->roots.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (lt_salt_compare(lt_root_salt(tree, tree->roots.items[middle]), salt) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static size_t child_index(const lt_node *node, int32_t token) {
    size_t low = 0, high = node->children.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (node->children.items[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static size_t index_in_parent(const lt_node *node) {
    return child_index(node->parent, *tokens_of(node));
}

lt_node *lt_tree_root(const lt_tree *tree, lt_salt salt) {
    size_t i = root_index(tree, salt);
    bool found =
        i < tree->roots.count && lt_salt_compare(lt_root_salt(tree, tree->roots.items[i]), salt) == 0;
    return found ? tree->roots.items[i] : NULL;
}

lt_node *lt_node_child(const lt_node *node, int32_t token) {
    size_t i = child_index(node, token);
    bool found = i < node->children.count && node->children.items[i].token == token;
    return found ? node->children.items[i].node : NULL;
}

int32_t lt_node_match(const lt_node *node, const int32_t *tokens, int32_t count) {
    int32_t length = LT_MIN(node->end, count) - node->start;
    return node->start + lt_common_prefix(tokens_of(node), tokens + node->start, length);
}

bool lt_node_has_blocks(const lt_tree *tree, const lt_node *node) {
    for (int group = 1; group < group_count(tree); group++)
        if (lt_node_table(node, group)->blocks.count)
            return true;
    return false;
}

/* The path from the root to `node`, which moves up as positions are ruled out. */
typedef struct path {
    const lt_tree *tree;
    const lt_node *node;
} path;

static int32_t reach_on_path(void *tier, int group, int32_t limit) {
    path *on = tier;
    for (; on->node; on->node = on->node->parent) {
        const lt_node *node = on->node;
        int32_t position = LT_MIN(node->end, limit);
        if (group ? position > node->start &&
                        lt_block_table_serves(lt_node_table(node, group), &on->tree->geometry->groups[group],
                                              position)
                  : node->resident)
            return position;
    }
    return 0;
}

int32_t lt_tree_resume_point(const lt_tree *tree, const lt_node *node, int32_t limit) {
    return lt_resume_point(tree->geometry, reach_on_path, &(path){tree, node}, 0, limit);
}

int32_t lt_tree_partial_page(const lt_tree *tree, const lt_node *node) {
    int32_t number = node->end / tree->page_tokens;
    while (lt_node_page_end(tree, node) == number) {
        const lt_child *child = node->children.items;
        while (!child->node->resident)
            child++;
        node = child->node;
    }
    return *lt_node_page(tree, node, number);
}

lt_node *lt_node_next(const lt_node *node) {
    if (node->children.count)
        return node->children.items[0].node;
    for (; node->parent; node = node->parent) {
        size_t sibling = index_in_parent(node) + 1;
        if (sibling < node->parent->children.count)
            return node->parent->children.items[sibling].node;
    }
    return NULL;
}

/* KV events. */

static bool resumes_at_end(const lt_tree *tree, const lt_node *node) {
    for (int group = 1; group < group_count(tree); group++)
        if (!lt_node_table(node, group)->blocks.count)
            return false;
    return node->resident;
}

/* Announces or withdraws blocks after a change to what the node holds. */
static void update_events(lt_tree *tree, lt_node *node) {
    if (!tree->events)
        return;
    if (resumes_at_end(tree, node))
        lt_announce_node(tree, node);
    for (; node->announced && !node->announced_children && !resumes_at_end(tree, node); node = node->parent)
        lt_withdraw_node(tree, node);
}

/* Runs. */

static size_t run_pages(const lt_tree *tree, const lt_token_run *run, int32_t end) {
    return (size_t)(lt_ceil_div(end, tree->page_tokens) - run->start / tree->page_tokens);
}

static int32_t run_end(const lt_token_run *run) {
    return run->start + (int32_t)run->tokens.count;
}

static bool run_append(lt_tree *tree, lt_token_run *run, const int32_t *tokens, int32_t end) {
    int32_t from = run_end(run);
    size_t pages = run_pages(tree, run, end);
    if (!LT_VEC_RESERVE(&run->tokens, (size_t)(end - run->start)) || !LT_VEC_RESERVE(&run->pages, pages) ||
        (tree->events && !LT_VEC_RESERVE(&run->hashes, (end - run->start) / tree->events->block_size + 2)))
        return false;
    for (int32_t position = from; position < end; position++)
        run->tokens.items[run->tokens.count++] = tokens[position];
    run->pages.count = pages;
    tree->token_count += end - from;
    return true;
}

/* A long prompt's first tokens often outlive the rest, and must not keep its memory. */
#define SHRINK(vec, needed)                                                                                 \
    do {                                                                                                    \
        void *smaller =                                                                                     \
            (needed) < (vec)->capacity / 4 ? realloc((vec)->items, (needed) * sizeof *(vec)->items) : NULL; \
        if (smaller) {                                                                                      \
            (vec)->items = smaller;                                                                         \
            (vec)->capacity = (needed);                                                                     \
        }                                                                                                   \
    } while (0)

/* Cuts the run off at position `end`, and frees it if nothing is left. */
static void run_cut(lt_tree *tree, lt_token_run *run, int32_t end) {
    tree->token_count -= run_end(run) - end;
    if (end == run->start) {
        free(run->tokens.items);
        free(run->pages.items);
        free(run->hashes.items);
        free(run);
        return;
    }
    run->tokens.count = (size_t)(end - run->start);
    run->pages.count = run_pages(tree, run, end);
    SHRINK(&run->tokens, run->tokens.count);
    SHRINK(&run->pages, run->pages.count);
    if (tree->events)
        SHRINK(&run->hashes, run->tokens.count / (size_t)tree->events->block_size + 2);
}

/* Structure. */

static lt_node *new_node(lt_tree *tree, size_t salt_length) {
    size_t tables = (size_t)(group_count(tree) - 1) * sizeof(lt_block_table);
    lt_node *node = calloc(1, sizeof *node + tables + salt_length);
    tree->node_count += node != NULL;
    return node;
}

static void free_tables(lt_tree *tree, lt_node *node) {
    node->checkpoint = (lt_checkpoint){0};
    for (int group = 1; group < group_count(tree); group++)
        lt_block_table_free(lt_node_table(node, group), owner_of(tree, group));
}

static void free_node(lt_tree *tree, lt_node *node) {
    lt_heap_remove(&node->link);
    free_tables(tree, node);
    free(node->children.items);
    free(node);
    tree->node_count--;
}

lt_node *lt_tree_add_root(lt_tree *tree, lt_salt salt) {
    lt_node *root = LT_VEC_RESERVE(&tree->roots, tree->roots.count + 1) ? new_node(tree, salt.length) : NULL;
    if (!root)
        return NULL;
    root->resident = true;
    root->salt_length = salt.length;
    if (salt.length)
        memcpy(lt_node_table(root, group_count(tree)), salt.bytes, salt.length);
    size_t index = root_index(tree, salt);
    LT_VEC_INSERT(&tree->roots, index, root);
    return root;
}

/* The parent's run if it ends with the parent, and otherwise a new one. */
static lt_token_run *run_for_child(lt_tree *tree, const lt_node *parent, const int32_t *tokens, int32_t end) {
    if (parent->run && run_end(parent->run) == parent->end)
        return run_append(tree, parent->run, tokens, end) ? parent->run : NULL;
    lt_token_run *run = calloc(1, sizeof *run);
    if (!run)
        return NULL;
    run->start = parent->end;
    if (run_append(tree, run, tokens, end))
        return run;
    run_cut(tree, run, run->start);
    return NULL;
}

lt_node *lt_tree_add_ghost(lt_tree *tree, lt_node *parent, const int32_t *tokens, int32_t end) {
    lt_node *node = LT_VEC_RESERVE(&parent->children, parent->children.count + 1) ? new_node(tree, 0) : NULL;
    if (!node)
        return NULL;
    node->run = run_for_child(tree, parent, tokens, end);
    if (!node->run) {
        free_node(tree, node);
        return NULL;
    }
    node->parent = parent;
    node->start = parent->end;
    node->end = end;
    size_t index = index_in_parent(node);
    LT_VEC_INSERT(&parent->children, index, (lt_child){tokens[node->start], node});
    return node;
}

/* The first block that a hit within the node could need. */
static int32_t first_useful_block(const lt_tree *tree, const lt_node *node, int group) {
    return lt_first_block(&tree->geometry->groups[group], node->start + 1);
}

void lt_tree_take_blocks(lt_tree *tree, lt_node *node, int group, const lt_block_table *from) {
    const lt_cache_group *shape = &tree->geometry->groups[group];
    if (lt_block_table_serves(from, shape, node->end))
        lt_block_table_fill(lt_node_table(node, group), owner_of(tree, group), from,
                            first_useful_block(tree, node, group), lt_blocks_for(shape, node->end));
    update_events(tree, node);
}

void lt_tree_trim_blocks(lt_tree *tree, lt_node *node, int group, int32_t count) {
    lt_block_table *table = lt_node_table(node, group);
    lt_block_table_trim(table, owner_of(tree, group), table->first + count);
}

lt_node *lt_tree_split(lt_tree *tree, lt_node *node, int32_t position) {
    if (position == node->end)
        return node;
    lt_node *upper = new_node(tree, 0);
    if (!upper)
        return NULL;
    if (!LT_VEC_PUSH(&upper->children, (lt_child){tokens_of(node)[position - node->start], node})) {
        free_node(tree, upper);
        return NULL;
    }
    node->parent->children.items[index_in_parent(node)].node = upper;
    upper->parent = node->parent;
    upper->run = node->run;
    upper->start = node->start;
    upper->end = position;
    upper->resident = node->resident;
    upper->resident_children = node->resident;
    upper->announced = node->announced;
    upper->announced_children = node->announced;
    upper->usage = node->usage;
    node->parent = upper;
    node->start = position;
    for (int group = 1; group < group_count(tree); group++) {
        lt_block_table *table = lt_node_table(node, group);
        lt_tree_take_blocks(tree, upper, group, table);
        lt_block_table_trim(table, owner_of(tree, group), first_useful_block(tree, node, group));
    }
    return upper;
}

void lt_tree_merge_down(lt_tree *tree, lt_node *node) {
    if (node->children.count != 1 || node->pins || lt_node_has_checkpoint(node))
        return;
    lt_node *child = node->children.items[0].node;
    if (child->run != node->run || child->resident != node->resident ||
        child->usage.count != node->usage.count || child->announced != node->announced)
        return;
    node->parent->children.items[index_in_parent(node)].node = child;
    child->parent = node->parent;
    child->start = node->start;
    child->usage.last = LT_MAX(child->usage.last, node->usage.last);
    for (int group = 1; group < group_count(tree); group++) {
        /* The node's last block may lack the child's first rows, so the child must have that one itself. */
        lt_block_table *upper = lt_node_table(node, group), *lower = lt_node_table(child, group);
        if (upper->blocks.count && lower->blocks.count &&
            lower->first <= node->end / tree->geometry->groups[group].block_tokens)
            lt_block_table_fill(lower, owner_of(tree, group), upper, 0, 0);
    }
    free_node(tree, node);
}

void lt_tree_remove(lt_tree *tree, lt_node *node) {
    size_t index = node->parent ? index_in_parent(node) : root_index(tree, lt_root_salt(tree, node));
    if (node->parent) {
        LT_VEC_REMOVE(&node->parent->children, index);
        run_cut(tree, node->run, node->start);
    } else {
        LT_VEC_REMOVE(&tree->roots, index);
    }
    free_node(tree, node);
}

/* Ownership of pages. */

static bool has_tail(const lt_tree *tree, const lt_node *node) {
    return !node->resident_children && node->end % tree->page_tokens != 0;
}

/* A leaf takes a sequence's pages, from number `first` on. */
static void hold_pages(lt_tree *tree, const lt_node *leaf, const int32_t *pages, int32_t first) {
    int32_t *owned = lt_node_page(tree, leaf, first), end = lt_node_page_end(tree, leaf);
    for (int32_t number = first; number < end; number++) {
        *owned++ = pages[number];
        lt_block_hold(tree->memory, 0, pages[number], LT_HELD_BY_TREE);
    }
}

bool lt_tree_extend(lt_tree *tree, lt_node *node, const int32_t *tokens, const int32_t *pages, int32_t end) {
    if (!run_append(tree, node->run, tokens, end))
        return false;
    int32_t first_new = lt_node_page_end(tree, node);
    int32_t old_end = node->end;
    node->end = end;
    if (end > first_new * tree->page_tokens)
        hold_pages(tree, node, pages, first_new);
    if (node->announced)
        lt_announce_growth(tree, node, old_end);
    return true;
}

void lt_tree_revive(lt_tree *tree, lt_node *node, const int32_t *pages) {
    lt_node *parent = node->parent;
    int32_t first = node->start / tree->page_tokens;
    if (has_tail(tree, parent)) /* the node's first page has the same rows */
        lt_block_drop(tree->memory, 0, *lt_node_page(tree, parent, first), LT_HELD_BY_TREE);
    parent->resident_children++;
    node->resident = true;
    hold_pages(tree, node, pages, first);
    update_events(tree, node);
}

void lt_tree_drop_checkpoint(lt_tree *tree, lt_node *node) {
    free_tables(tree, node);
    update_events(tree, node);
}

void lt_tree_evict(lt_tree *tree, lt_node *leaf) {
    lt_node *parent = leaf->parent;
    int32_t first = leaf->start / tree->page_tokens;
    leaf->resident = false;
    lt_tree_drop_checkpoint(tree, leaf);
    parent->resident_children--;
    parent->usage.last = LT_MAX(parent->usage.last, leaf->usage.last);
    if (has_tail(tree, parent)) { /* the leaf's first page begins with the parent's last rows */
        *lt_node_page(tree, parent, first) = *lt_node_page(tree, leaf, first);
        first++;
    }
    for (int32_t number = lt_node_page_end(tree, leaf) - 1; number >= first; number--)
        lt_block_drop(tree->memory, 0, *lt_node_page(tree, leaf, number), LT_HELD_BY_TREE);
}

void lt_tree_clear(lt_tree *tree) {
    lt_events *events = tree->events;
    if (events && !events->has_other_media) {
        lt_events_cleared(events);
        tree->events = NULL; /* AllBlocksCleared covers every node */
    }
    while (tree->roots.count) {
        lt_node *node = tree->roots.items[tree->roots.count - 1];
        while (node) {
            while (node->children.count)
                node = node->children.items[node->children.count - 1].node;
            lt_node *parent = node->parent;
            if (parent && node->resident)
                lt_tree_evict(tree, node);
            lt_tree_remove(tree, node);
            node = parent;
        }
    }
    free(tree->roots.items);
    tree->roots.items = NULL;
    tree->roots.capacity = 0;
    tree->events = events;
}
