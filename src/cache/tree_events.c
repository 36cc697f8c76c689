#include "cache/tree_events.h"

static const lt_node *holder_of(const lt_node *node, int32_t position) {
    while (node->start > position && node->parent)
        node = node->parent;
    return node;
}

/* Where the hash of a block that the node holds is kept. */
static uint64_t *hash_at(const lt_tree *tree, const lt_node *node, int32_t block) {
    return &node->run->hashes.items[block - node->run->start / tree->events->block_size];
}

static void announce_blocks(lt_tree *tree, const lt_node *node, int32_t first, int32_t count,
                            const int32_t *tokens) {
    lt_event_blocks blocks = {
        .first = first, .count = count, .tokens = tokens, .hashes = hash_at(tree, node, first)};
    if (first)
        blocks.parent = *hash_at(tree, holder_of(node, first * tree->events->block_size - 1), first - 1);
    else
        blocks.salt = lt_root_salt(tree, holder_of(node, 0)->parent);
    lt_hash_blocks(tree->events, &blocks);
    lt_events_stored(tree->events, LT_ON_DEVICE, &blocks);
}

void lt_announce_growth(lt_tree *tree, const lt_node *node, int32_t old_end) {
    int size = tree->events->block_size;
    int32_t first = old_end / size, end = node->end / size;
    const lt_token_run *run = node->run;
    if (first < end && first * size < run->start) { /* the block begins in other runs */
        int32_t tokens[LT_MAX_EVENT_BLOCK];
        const lt_node *holder = node;
        for (int32_t i = size - 1; i >= 0; i--) {
            holder = holder_of(holder, first * size + i);
            tokens[i] = holder->run->tokens.items[first * size + i - holder->run->start];
        }
        announce_blocks(tree, node, first++, 1, tokens);
    }
    if (first < end)
        announce_blocks(tree, node, first, end - first, run->tokens.items + (first * size - run->start));
}

/* Parent links are reversed on the way up and restored on the way down, so no stack is needed. */
void lt_announce_node(lt_tree *tree, lt_node *node) {
    lt_node *below = NULL;
    while (node->parent && !node->announced) {
        lt_node *parent = node->parent;
        node->parent = below;
        below = node;
        node = parent;
    }
    while (below) {
        lt_node *next = below->parent;
        below->parent = node;
        node->announced_children++;
        below->announced = true;
        lt_announce_growth(tree, below, below->start);
        node = below;
        below = next;
    }
}

void lt_withdraw_node(lt_tree *tree, lt_node *node) {
    int32_t first = node->start / tree->events->block_size, end = node->end / tree->events->block_size;
    lt_events_removed(tree->events, LT_ON_DEVICE, hash_at(tree, node, first), end - first);
    node->announced = false;
    node->parent->announced_children--;
}
