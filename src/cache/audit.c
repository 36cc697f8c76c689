/* Recounts from scratch what the cache manager keeps count of as it goes. */
#include "cache/cache.h"

#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                      \
    do {                                                                                      \
        if (!(condition))                                                                     \
            return LT_FAIL(error, LATENS_INTERNAL, "the cache audit failed: %s", #condition); \
    } while (0)

typedef struct recount {
    const lt_cache *cache;
    lt_holders *pages, *slots, *panes; /* for the ids that were ever given out */
    int64_t nodes, tokens, pins;
} recount;

static latens_status count_page(recount *count, int32_t page, lt_holder holder, latens_error *error) {
    CHECK(page >= 0 && page < count->cache->memory.pages.fresh);
    count->pages[page].by[holder]++;
    CHECK(count->pages[page].by[LT_HELD_BY_TREE] <= 1);
    return LATENS_OK;
}

/* -1 is none. */
static latens_status count_bundle(recount *count, const lt_bundles *bundles, int32_t id, lt_holder holder,
                                  latens_error *error) {
    if (id < 0)
        return LATENS_OK;
    CHECK(id < bundles->ids.fresh);
    lt_holders *holders = bundles == &count->cache->memory.slots ? &count->slots[id] : &count->panes[id];
    for (int i = 0; i < bundles->size && !lt_holder_count(*holders); i++)
        LT_TRY(count_page(count, lt_bundle_pages(bundles, id)[i], LT_HELD_BY_TREE, error));
    holders->by[holder]++;
    return LATENS_OK;
}

static latens_status count_slot(recount *count, int32_t slot, lt_holder holder, latens_error *error) {
    LT_TRY(count_bundle(count, &count->cache->memory.slots, slot, holder, error));
    CHECK(slot < 0 || count->slots[slot].by[LT_HELD_BY_TREE] <= 1);
    return LATENS_OK;
}

static latens_status count_stretch(recount *count, const lt_stretch *stretch, lt_holder holder,
                                   latens_error *error) {
    for (size_t i = 0; i < stretch->panes.count; i++)
        LT_TRY(count_bundle(count, &count->cache->memory.panes, stretch->panes.items[i], holder, error));
    return LATENS_OK;
}

/* The heap from which eviction must be able to reach the node. */
static const lt_heap *heap_for(const lt_cache *cache, const lt_node *node) {
    if (!node->parent)
        return NULL;
    if (!node->resident)
        return node->children.count ? NULL : &cache->eviction.ghosts;
    return lt_eviction_can_take_from(node) ? &cache->eviction.residents : NULL;
}

static latens_status check_node(recount *count, const lt_node *node, latens_error *error) {
    const lt_tree *tree = &count->cache->tree;
    int32_t resident_children = 0;
    for (size_t i = 0; i < node->children.count; i++) {
        const lt_child *child = &node->children.items[i];
        CHECK(i == 0 || child[-1].token < child->token);
        CHECK(child->node->parent == node && child->node->start == node->end && child->node->end > node->end);
        resident_children += child->node->resident;
    }
    CHECK(resident_children == node->resident_children);
    CHECK(node->resident || (!resident_children && !node->pins && !lt_eviction_can_take_from(node)));
    CHECK(node->checkpoint.slot < 0 || lt_node_has_checkpoint(node));
    CHECK(!node->stretch.panes.count ||
          (lt_node_surplus(tree, node) >= 0 &&
           lt_stretch_end(&node->stretch) == lt_window_end(tree->window, node->end)));
    LT_TRY(count_stretch(count, &node->stretch, LT_HELD_BY_TREE, error));
    CHECK(node->parent || node->children.count || node->pins);
    CHECK(node->link.heap == heap_for(count->cache, node));
    count->nodes++;
    count->tokens += node->end - node->start;
    count->pins += node->pins;
    int32_t page_end = node->resident ? lt_node_page_end(tree, node) : 0;
    for (int32_t number = node->start / tree->page_tokens; number < page_end; number++)
        LT_TRY(count_page(count, *lt_node_page(tree, node, number), LT_HELD_BY_TREE, error));
    return count_slot(count, node->checkpoint.slot, LT_HELD_BY_TREE, error);
}

static latens_status check_lease(recount *count, const lt_lease *lease, latens_error *error) {
    const lt_tree *tree = &count->cache->tree;
    count->pins -= lease->node != NULL;
    for (const lt_node *node = lease->node; node; node = node->parent) {
        for (int32_t number = node->start / tree->page_tokens; number < node->end / tree->page_tokens;
             number++)
            CHECK(lease->pages.items[number] == *lt_node_page(tree, node, number));
    }
    for (size_t i = 0; i < lease->pages.count; i++)
        LT_TRY(count_page(count, lease->pages.items[i], LT_HELD_BY_REQUEST, error));
    if (lease->copy_source >= 0)
        LT_TRY(count_page(count, lease->copy_source, LT_HELD_BY_REQUEST, error));
    LT_TRY(count_stretch(count, &lease->stretch, LT_HELD_BY_REQUEST, error));
    LT_TRY(count_bundle(count, &tree->memory->panes, lease->source_pane, LT_HELD_BY_REQUEST, error));
    for (size_t i = 0; i < lease->marks.count; i++)
        LT_TRY(count_slot(count, lease->marks.items[i].state.slot, LT_HELD_BY_REQUEST, error));
    for (int i = 0; i < lease->trial_count; i++)
        LT_TRY(count_slot(count, lease->trials[i].slot, LT_HELD_BY_REQUEST, error));
    LT_TRY(count_slot(count, lease->state.slot, LT_HELD_BY_REQUEST, error));
    return count_slot(count, lease->spare.slot, LT_HELD_BY_REQUEST, error);
}

/* Overwrites `holders`. */
static latens_status check_ids(const lt_ids *ids, lt_holders *holders, latens_error *error) {
    int32_t in_use = 0, unheld = 0;
    CHECK(ids->fresh <= ids->count);
    for (int32_t id = 0; id < ids->fresh; id++) {
        CHECK(memcmp(&holders[id], &ids->holders[id], sizeof *holders) == 0);
        in_use += lt_is_in_use(ids, id);
        unheld += !lt_holder_count(holders[id]);
    }
    CHECK(in_use == ids->in_use && unheld == ids->freed_count);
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
    LT_TRY(check_ids(&tree->memory->pages, count->pages, error));
    LT_TRY(check_ids(&tree->memory->panes.ids, count->panes, error));
    return check_ids(&tree->memory->slots.ids, count->slots, error);
}

latens_status lt_cache_audit(const lt_cache *cache, const lt_lease *const *leases, size_t lease_count,
                             latens_error *error) {
    const lt_pages *memory = &cache->memory;
    size_t pages = (size_t)memory->pages.fresh, slots = (size_t)memory->slots.ids.fresh;
    lt_holders *holders = calloc(pages + slots + (size_t)memory->panes.ids.fresh + 1, sizeof *holders);
    if (!holders)
        return LT_FAIL_MEMORY(error);
    recount count = {cache, holders, holders + pages, holders + pages + slots};
    latens_status status = check_all(&count, leases, lease_count, error);
    free(holders);
    return status;
}
