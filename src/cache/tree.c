#include "cache/tree.h"

#include "base/util.h"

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

static lt_salt salt_of(const lt_node *root) {
    return (lt_salt){root->salt, root->salt_length};
}

/* Where the root or the child is in its sorted array, or would go. */

static size_t root_index(const lt_tree *tree, lt_salt salt) {
    size_t low = 0, high = tree->roots.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (lt_salt_compare(salt_of(tree->roots.items[middle]), salt) < 0)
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
    bool found = i < tree->roots.count && lt_salt_compare(salt_of(tree->roots.items[i]), salt) == 0;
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

static bool can_resume(const lt_tree *tree, const lt_node *node, int32_t position) {
    if (tree->memory->slots.size && (node->checkpoint.slot < 0 || position < node->end))
        return false;
    if (tree->window.tokens)
        return position > node->start && lt_stretch_serves(&node->stretch, tree->window, position);
    return node->resident;
}

int32_t lt_tree_resume_point(const lt_tree *tree, const lt_node *node, int32_t limit) {
    for (; node; node = node->parent) {
        if (can_resume(tree, node, LT_MIN(node->end, limit)))
            return LT_MIN(node->end, limit);
    }
    return 0;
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

/* Runs. */

static size_t run_pages(const lt_tree *tree, const lt_run *run, int32_t end) {
    return (size_t)(lt_ceil_div(end, tree->page_tokens) - run->start / tree->page_tokens);
}

static int32_t run_end(const lt_run *run) {
    return run->start + (int32_t)run->tokens.count;
}

static bool run_append(lt_tree *tree, lt_run *run, const int32_t *tokens, int32_t end) {
    int32_t from = run_end(run);
    size_t pages = run_pages(tree, run, end);
    if (!LT_VEC_RESERVE(&run->tokens, (size_t)(end - run->start)) || !LT_VEC_RESERVE(&run->pages, pages))
        return false;
    for (int32_t position = from; position < end; position++)
        run->tokens.items[run->tokens.count++] = tokens[position];
    run->pages.count = pages;
    tree->token_count += end - from;
    return true;
}

/* A long prompt's first tokens often outlive the rest, and must not keep its memory. */
static void shrink(int32_t **items, size_t *capacity, size_t count) {
    int32_t *smaller = count < *capacity / 4 ? realloc(*items, count * sizeof **items) : NULL;
    if (smaller) {
        *items = smaller;
        *capacity = count;
    }
}

/* Frees the run if that leaves nothing. */
static void run_cut(lt_tree *tree, lt_run *run, int32_t end) {
    tree->token_count -= run_end(run) - end;
    if (end == run->start) {
        free(run->tokens.items);
        free(run->pages.items);
        free(run);
        return;
    }
    run->tokens.count = (size_t)(end - run->start);
    run->pages.count = run_pages(tree, run, end);
    shrink(&run->tokens.items, &run->tokens.capacity, run->tokens.count);
    shrink(&run->pages.items, &run->pages.capacity, run->pages.count);
}

/* Structure. */

static lt_node *new_node(lt_tree *tree, size_t salt_length) {
    lt_node *node = calloc(1, sizeof *node + salt_length);
    if (node) {
        node->checkpoint.slot = -1;
        tree->node_count++;
    }
    return node;
}

static void free_node(lt_tree *tree, lt_node *node) {
    lt_heap_remove(&node->link);
    lt_stretch_free(&node->stretch, tree->memory, LT_HELD_BY_TREE);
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
        memcpy(root->salt, salt.bytes, salt.length);
    size_t index = root_index(tree, salt);
    LT_VEC_INSERT(&tree->roots, index, root);
    return root;
}

/* The parent's run if it ends with the parent, and otherwise a new one. */
static lt_run *run_for_child(lt_tree *tree, const lt_node *parent, const int32_t *tokens, int32_t end) {
    if (parent->run && run_end(parent->run) == parent->end)
        return run_append(tree, parent->run, tokens, end) ? parent->run : NULL;
    lt_run *run = calloc(1, sizeof *run);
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

/* The first pane that a hit within the node could need. */
static int32_t first_useful_pane(const lt_tree *tree, const lt_node *node) {
    return lt_window_first(tree->window, node->start + 1);
}

void lt_tree_take_panes(lt_tree *tree, lt_node *node, const lt_stretch *from) {
    if (lt_stretch_serves(from, tree->window, node->end))
        lt_stretch_fill(&node->stretch, from, first_useful_pane(tree, node),
                        lt_window_end(tree->window, node->end), tree->memory, LT_HELD_BY_TREE);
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
    upper->usage = node->usage;
    node->parent = upper;
    node->start = position;
    if (node->stretch.panes.count) {
        lt_tree_take_panes(tree, upper, &node->stretch);
        lt_stretch_trim(&node->stretch, first_useful_pane(tree, node), tree->memory, LT_HELD_BY_TREE);
    }
    return upper;
}

void lt_tree_merge_down(lt_tree *tree, lt_node *node) {
    if (node->children.count != 1 || node->pins || lt_node_has_checkpoint(node))
        return;
    lt_node *child = node->children.items[0].node;
    if (child->run != node->run || child->resident != node->resident ||
        child->usage.count != node->usage.count)
        return;
    node->parent->children.items[index_in_parent(node)].node = child;
    child->parent = node->parent;
    child->start = node->start;
    child->usage.last = LT_MAX(child->usage.last, node->usage.last);
    /* The node's last pane may lack the child's first rows, so the child must have that one itself. */
    if (node->stretch.panes.count && child->stretch.panes.count &&
        child->stretch.first <= node->end / tree->window.pane_tokens)
        lt_stretch_fill(&child->stretch, &node->stretch, 0, 0, tree->memory, LT_HELD_BY_TREE);
    free_node(tree, node);
}

void lt_tree_remove(lt_tree *tree, lt_node *node) {
    size_t index = node->parent ? index_in_parent(node) : root_index(tree, salt_of(node));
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
        lt_page_hold(tree->memory, pages[number], LT_HELD_BY_TREE);
    }
}

bool lt_tree_extend(lt_tree *tree, lt_node *node, const int32_t *tokens, const int32_t *pages, int32_t end) {
    if (!run_append(tree, node->run, tokens, end))
        return false;
    int32_t first_new = lt_node_page_end(tree, node);
    node->end = end;
    if (end > first_new * tree->page_tokens)
        hold_pages(tree, node, pages, first_new);
    return true;
}

void lt_tree_revive(lt_tree *tree, lt_node *node, const int32_t *pages) {
    lt_node *parent = node->parent;
    int32_t first = node->start / tree->page_tokens;
    if (has_tail(tree, parent)) /* the node's first page has the same rows */
        lt_page_drop(tree->memory, *lt_node_page(tree, parent, first), LT_HELD_BY_TREE);
    parent->resident_children++;
    node->resident = true;
    hold_pages(tree, node, pages, first);
}

void lt_tree_drop_checkpoint(lt_tree *tree, lt_node *node) {
    if (node->checkpoint.slot >= 0)
        lt_slot_drop(tree->memory, node->checkpoint.slot, LT_HELD_BY_TREE);
    node->checkpoint = (lt_checkpoint){.slot = -1};
    lt_stretch_free(&node->stretch, tree->memory, LT_HELD_BY_TREE);
}

void lt_tree_evict(lt_tree *tree, lt_node *leaf) {
    lt_node *parent = leaf->parent;
    int32_t first = leaf->start / tree->page_tokens;
    lt_tree_drop_checkpoint(tree, leaf);
    leaf->resident = false;
    parent->resident_children--;
    parent->usage.last = LT_MAX(parent->usage.last, leaf->usage.last);
    if (has_tail(tree, parent)) { /* the leaf's first page begins with the parent's last rows */
        *lt_node_page(tree, parent, first) = *lt_node_page(tree, leaf, first);
        first++;
    }
    for (int32_t number = lt_node_page_end(tree, leaf) - 1; number >= first; number--)
        lt_page_drop(tree->memory, *lt_node_page(tree, leaf, number), LT_HELD_BY_TREE);
}

void lt_tree_clear(lt_tree *tree) {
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
}
