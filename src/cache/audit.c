/* Recounts from scratch what the cache manager keeps count of as it goes. */
#include "cache/kinds.h"

#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                      \
    do {                                                                                      \
        if (!(condition))                                                                     \
            return LT_FAIL(error, LATENS_INTERNAL, "the cache audit failed: %s", #condition); \
    } while (0)

typedef struct recount {
    const lt_cache *cache;
    lt_holders *holders[LT_MAX_CACHE_GROUPS]; /* of the blocks that were ever given out */
    int64_t nodes, tokens, pins;
} recount;

/* Counts one reference to a block; -1 is ignored. The tree may hold a page or a state only once. */
static latens_status count_block(recount *count, int group, int32_t block, lt_holder holder,
                                 latens_error *error) {
    const lt_pages *memory = &count->cache->memory;
    if (block < 0)
        return LATENS_OK;
    CHECK(block < memory->groups[group].fresh);
    lt_holders *holders = &count->holders[group][block];
    for (int piece = 0; group && piece < memory->groups[group].pages_per_block && !lt_holder_count(*holders);
         piece++)
        LT_TRY(count_block(count, 0, lt_block_page(memory, group, block, piece), LT_HELD_BY_TREE, error));
    holders->by[holder]++;
    CHECK(count->cache->geometry.groups[group].keeps == LT_KEEPS_WINDOW || holders->by[LT_HELD_BY_TREE] <= 1);
    return LATENS_OK;
}

static latens_status count_table(recount *count, int group, const lt_block_table *table, lt_holder holder,
                                 latens_error *error) {
    for (size_t i = 0; i < table->blocks.count; i++) {
        CHECK(table->blocks.items[i] >= 0);
        LT_TRY(count_block(count, group, table->blocks.items[i], holder, error));
    }
    return LATENS_OK;
}

/* The heap from which eviction must be able to reach the node. */
static const lt_heap *heap_for(const lt_cache *cache, const lt_node *node) {
    if (!node->parent)
        return NULL;
    if (!node->resident)
        return node->children.count ? NULL : &cache->eviction.ghosts;
    return lt_eviction_can_take_from(&cache->tree, node) ? &cache->eviction.residents : NULL;
}

static latens_status check_node(recount *count, const lt_node *node, latens_error *error) {
    const lt_tree *tree = &count->cache->tree;
    int32_t resident_children = 0, announced_children = 0;
    for (size_t i = 0; i < node->children.count; i++) {
        const lt_child *child = &node->children.items[i];
        CHECK(i == 0 || child[-1].token < child->token);
        CHECK(child->node->parent == node && child->node->start == node->end && child->node->end > node->end);
        resident_children += child->node->resident;
        announced_children += child->node->announced;
    }
    CHECK(resident_children == node->resident_children && announced_children == node->announced_children);
    CHECK(node->announced ==
          (tree->events && node->parent &&
           (announced_children || lt_tree_resume_point(tree, node, node->end) == node->end)));
    CHECK(node->resident || (!resident_children && !node->pins && !lt_eviction_can_take_from(tree, node)));
    for (int group = 1; group < tree->geometry->owner_count; group++) {
        const lt_cache_group *shape = &tree->geometry->groups[group];
        const lt_block_table *table = lt_node_table(node, group);
        if (!table->blocks.count)
            continue;
        CHECK(shape->keeps != LT_KEEPS_STATE || lt_node_has_checkpoint(node));
        CHECK(lt_node_surplus(tree, node, group) >= 0 &&
              lt_block_table_end(table) == lt_blocks_for(shape, node->end));
        LT_TRY(count_table(count, group, table, LT_HELD_BY_TREE, error));
    }
    CHECK(node->parent || node->children.count || node->pins);
    CHECK(node->link.heap == heap_for(count->cache, node));
    count->nodes++;
    count->tokens += node->end - node->start;
    count->pins += node->pins;
    int32_t page_end = node->resident ? lt_node_page_end(tree, node) : 0;
    for (int32_t number = node->start / tree->page_tokens; number < page_end; number++)
        LT_TRY(count_block(count, 0, *lt_node_page(tree, node, number), LT_HELD_BY_TREE, error));
    return LATENS_OK;
}

static latens_status count_states(recount *count, const lt_lease *lease, int group, latens_error *error) {
    const lt_leased_states *states = &lease->groups[group].states;
    for (size_t i = 0; i < lease->checkpoints.count; i++)
        LT_TRY(count_block(count, group, lease->checkpoints.items[i].state.slot, LT_HELD_BY_REQUEST, error));
    for (int i = 0; i < states->after_current.count; i++)
        LT_TRY(count_block(count, group, states->after_current.states[i].slot, LT_HELD_BY_REQUEST, error));
    for (int i = 0; i < states->after_spare.count; i++)
        LT_TRY(count_block(count, group, states->after_spare.states[i].slot, LT_HELD_BY_REQUEST, error));
    LT_TRY(count_block(count, group, states->current.slot, LT_HELD_BY_REQUEST, error));
    return count_block(count, group, states->spare.slot, LT_HELD_BY_REQUEST, error);
}

static latens_status check_lease(recount *count, const lt_lease *lease, latens_error *error) {
    const lt_tree *tree = &count->cache->tree;
    count->pins -= lease->node != NULL;
    for (const lt_node *node = lease->node; node; node = node->parent) {
        for (int32_t number = node->start / tree->page_tokens; number < node->end / tree->page_tokens;
             number++)
            CHECK(lt_block_at(&lease->groups[0].rows.table, number) == *lt_node_page(tree, node, number));
    }
    for (int group = 0; group < tree->geometry->owner_count; group++) {
        const lt_leased_rows *rows = &lease->groups[group].rows;
        if (tree->geometry->groups[group].keeps == LT_KEEPS_STATE) {
            LT_TRY(count_states(count, lease, group, error));
        } else {
            LT_TRY(count_table(count, group, &rows->table, LT_HELD_BY_REQUEST, error));
            LT_TRY(count_block(count, group, rows->copy_source, LT_HELD_BY_REQUEST, error));
        }
    }
    return LATENS_OK;
}

/* Adds the group's pages in use to *in_use, and overwrites `holders`. */
static latens_status check_ids(const lt_block_ids *ids, lt_holders *holders, int32_t *in_use,
                               latens_error *error) {
    int32_t unheld = 0;
    CHECK(ids->fresh <= ids->count);
    for (int32_t id = 0; id < ids->fresh; id++) {
        CHECK(memcmp(&holders[id], &ids->holders[id], sizeof *holders) == 0);
        *in_use += holders[id].by[LT_HELD_BY_REQUEST] ? ids->pages_per_block : 0;
        unheld += !lt_holder_count(holders[id]);
    }
    CHECK(unheld == ids->freed_count);
    for (int32_t i = 0; i < ids->freed_count; i++) {
        CHECK(!lt_holder_count(holders[ids->freed[i]]));
        holders[ids->freed[i]].by[LT_HELD_BY_TREE] = 1;
    }
    return LATENS_OK;
}

static latens_status check_all(recount *count, const lt_lease *const *leases, size_t lease_count,
                               latens_error *error) {
    const lt_tree *tree = &count->cache->tree;
    for (size_t i = 0; i < tree->roots.count; i++) {
        for (const lt_node *node = tree->roots.items[i]; node; node = lt_node_next(node))
            LT_TRY(check_node(count, node, error));
    }
    for (size_t i = 0; i < lease_count; i++)
        LT_TRY(check_lease(count, leases[i], error));
    CHECK(count->nodes == tree->node_count && count->tokens == tree->token_count && count->pins == 0);
    int32_t in_use = 0;
    for (int group = 0; group < tree->memory->group_count; group++)
        LT_TRY(check_ids(&tree->memory->groups[group], count->holders[group], &in_use, error));
    CHECK(in_use == tree->memory->in_use);
    return LATENS_OK;
}

latens_status lt_cache_audit(const lt_cache *cache, const lt_lease *const *leases, size_t lease_count,
                             latens_error *error) {
    recount count = {.cache = cache};
    bool allocated = true;
    for (size_t group = 0; group < LT_COUNT(count.holders); group++) {
        int32_t blocks = (int)group < cache->memory.group_count ? cache->memory.groups[group].fresh : 0;
        count.holders[group] = calloc((size_t)blocks + 1, sizeof(lt_holders));
        allocated &= count.holders[group] != NULL;
    }
    latens_status status = allocated ? check_all(&count, leases, lease_count, error) : LT_FAIL_MEMORY(error);
    for (size_t group = 0; group < LT_COUNT(count.holders); group++)
        free(count.holders[group]);
    return status;
}
