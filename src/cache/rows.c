/* The two kinds of group that keep rows. They differ in where the tree has their blocks, and in that a window
 * leaves blocks behind. */
#include "cache/kinds.h"

static lt_table_owner owner_of(lt_cache *cache, int group) {
    return (lt_table_owner){.memory = &cache->memory, .group = group, .holder = LT_HELD_BY_REQUEST};
}

/* The blocks that a newly opened lease holds, counting the partial block that it copies. */
static int32_t opening_blocks(const lt_cache_group *shape, int32_t hit, int32_t length) {
    return lt_blocks_for(shape, lt_opening_length(shape, hit, length)) - lt_first_block(shape, hit) +
           (hit % shape->block_tokens != 0);
}

static bool make_table(const lt_cache_group *shape, lt_leased_rows *rows, int32_t max_length) {
    *rows = (lt_leased_rows){.copy_source = -1};
    return LT_VEC_RESERVE(&rows->table.blocks, lt_blocks_for(shape, max_length));
}

static void hold_copy_source(lt_cache *cache, lt_lease *lease, int group, int32_t block) {
    lease->groups[group].rows.copy_source = block;
    lt_block_hold(&cache->memory, group, block, LT_HELD_BY_REQUEST);
}

static void drop_copy_source(lt_cache *cache, lt_lease *lease, int group) {
    lt_leased_rows *rows = &lease->groups[group].rows;
    if (rows->copy_source >= 0)
        lt_block_drop(&cache->memory, group, rows->copy_source, LT_HELD_BY_REQUEST);
    rows->copy_source = -1;
}

static bool reserve(lt_cache *cache, lt_lease *lease, int group, int32_t length, int speculative) {
    (void)speculative; /* rows that are taken back are simply written again */
    const lt_cache_group *shape = &cache->geometry.groups[group];
    lt_block_table *table = &lease->groups[group].rows.table;
    if (length <= lt_block_table_end(table) * shape->block_tokens)
        return true;
    int32_t missing = lt_blocks_for(shape, length) - lt_block_table_end(table);
    if (!lt_eviction_make_room(&cache->eviction, (int64_t)missing * shape->pages_per_block))
        return false;
    while (missing--)
        table->blocks.items[table->blocks.count++] = lt_block_take(&cache->memory, group);
    return true;
}

/* Appends the page table entries of group `listed` for the lease's blocks `first` to `end` - 1. */
static bool list_pages(const lt_cache *cache, const lt_block_table *table, const lt_cache_group *listed,
                       int32_t first, int32_t end, const lt_lease_step *step, lt_cache_changes *changes) {
    size_t count = (size_t)(end - first) * (size_t)listed->pages_per_block;
    if (!LT_VEC_RESERVE(&changes->pages, changes->pages.count + count))
        return false;
    lt_table_change *change = changes->pages.items + changes->pages.count;
    changes->pages.count += count;
    for (int piece = 0; piece < listed->pages_per_block; piece++) {
        int32_t start = step->table_start + (listed->first_table + piece) * step->table_stride;
        for (int32_t number = first; number < end; number++)
            *change++ = (lt_table_change){
                .index = start + number,
                .value = lt_block_page(&cache->memory, listed->owner, lt_block_at(table, number), piece)};
    }
    return true;
}

static bool copy_partial_block(const lt_cache *cache, const lt_lease *lease, int group,
                               lt_cache_changes *changes) {
    const lt_cache_group *shape = &cache->geometry.groups[group];
    const lt_leased_rows *rows = &lease->groups[group].rows;
    int32_t own = lt_block_at(&rows->table, lease->hit / shape->block_tokens);
    for (int piece = 0; piece < shape->pages_per_block; piece++) {
        lt_page_copy copy = {.from = lt_block_page(&cache->memory, group, rows->copy_source, piece),
                             .to = lt_block_page(&cache->memory, group, own, piece)};
        if (!LT_VEC_PUSH(&changes->copies, copy))
            return false;
    }
    return true;
}

/* Page table entries behind a window stay as they were, since no kernel looks them up. */
static bool schedule(lt_cache *cache, lt_lease *lease, int group, lt_lease_step *step,
                     lt_cache_changes *changes) {
    const lt_geometry *geometry = &cache->geometry;
    const lt_cache_group *shape = &geometry->groups[group];
    lt_leased_rows *rows = &lease->groups[group].rows;
    if (!lease->scheduled && rows->copy_source >= 0 && !copy_partial_block(cache, lease, group, changes))
        return false;
    if (step->limit <= rows->sent * shape->block_tokens)
        return true;
    int32_t first = LT_MAX(rows->sent, rows->table.first);
    rows->sent = lt_blocks_for(shape, step->limit);
    for (const lt_cache_group *listed = shape; listed < geometry->groups + geometry->group_count; listed++)
        if (listed->owner == group &&
            !list_pages(cache, &rows->table, listed, first, rows->sent, step, changes))
            return false;
    return true;
}

static lt_block_table current_blocks(lt_lease *lease, int group) {
    return lease->groups[group].rows.table;
}

static void release(lt_cache *cache, lt_lease *lease, int group) {
    lt_block_table_free(&lease->groups[group].rows.table, owner_of(cache, group));
    drop_copy_source(cache, lease, group);
}

/* All rows: the pages are spread over the path to the hit. */

static int32_t cost_of_all(const lt_cache *cache, int group, const lt_match *match, int32_t length) {
    int page_tokens = cache->tree.page_tokens;
    int32_t cost = opening_blocks(&cache->geometry.groups[group], match->resume, length);
    for (const lt_node *node = match->node; node && node->parent; node = node->parent) {
        int32_t first = node->start / page_tokens, end = LT_MIN(node->end, match->resume) / page_tokens;
        const int32_t *pages = lt_node_page(&cache->tree, node, first);
        for (int32_t i = 0; i < end - first; i++)
            cost -= lt_block_is_in_use(&cache->memory, 0, pages[i]);
    }
    return cost;
}

static bool open_all(lt_cache *cache, lt_lease *lease, int group, int32_t max_length) {
    const lt_tree *tree = &cache->tree;
    lt_block_table *table = &lease->groups[group].rows.table;
    if (!make_table(&cache->geometry.groups[group], &lease->groups[group].rows, max_length))
        return false;
    table->blocks.count = (size_t)(lease->hit / tree->page_tokens);
    for (const lt_node *node = lease->node; node && node->parent; node = node->parent) {
        int32_t first = node->start / tree->page_tokens, end = node->end / tree->page_tokens;
        const int32_t *pages = lt_node_page(tree, node, first);
        for (int32_t number = first; number < end; number++) {
            table->blocks.items[number] = *pages;
            lt_block_hold(&cache->memory, 0, *pages++, LT_HELD_BY_REQUEST);
        }
    }
    if (lease->hit % tree->page_tokens)
        hold_copy_source(cache, lease, group, lt_tree_partial_page(tree, lease->node));
    return true;
}

static bool skip_all(lt_cache *cache, lt_lease *lease, int group, int32_t position) {
    return reserve(cache, lease, group, position + 1, 0);
}

static void slide_all(lt_cache *cache, lt_lease *lease, int group, int32_t position) {
    (void)position;
    drop_copy_source(cache, lease, group);
}

void lt_adopt_pages(lt_cache *cache, lt_lease *lease, const lt_node *node) {
    lt_leased_rows *rows = &lease->groups[0].rows;
    int32_t first = node->start / cache->tree.page_tokens, end = node->end / cache->tree.page_tokens;
    for (int32_t number = first; number < end; number++) {
        int32_t *page = &rows->table.blocks.items[number];
        lt_block_drop(&cache->memory, 0, *page, LT_HELD_BY_REQUEST);
        *page = *lt_node_page(&cache->tree, node, number);
        lt_block_hold(&cache->memory, 0, *page, LT_HELD_BY_REQUEST);
        rows->sent = LT_MIN(rows->sent, number);
    }
}

const lt_group_kind lt_all_rows_kind = {.cost = cost_of_all,
                                        .open = open_all,
                                        .skip_to = skip_all,
                                        .reserve = reserve,
                                        .schedule = schedule,
                                        .slide = slide_all,
                                        .current_blocks = current_blocks,
                                        .release = release};

/* A window: the node of the hit has all of its blocks. */

static int32_t cost_of_window(const lt_cache *cache, int group, const lt_match *match, int32_t length) {
    const lt_cache_group *shape = &cache->geometry.groups[group];
    int32_t blocks = opening_blocks(shape, match->resume, length),
            whole = match->resume / shape->block_tokens;
    for (int32_t number = lt_first_block(shape, match->resume); number < whole; number++)
        blocks -=
            lt_block_is_in_use(&cache->memory, group, lt_block_at(lt_node_table(match->node, group), number));
    return blocks * shape->pages_per_block;
}

static bool open_window(lt_cache *cache, lt_lease *lease, int group, int32_t max_length) {
    const lt_cache_group *shape = &cache->geometry.groups[group];
    lt_leased_rows *rows = &lease->groups[group].rows;
    if (!make_table(shape, rows, max_length))
        return false;
    if (!lease->hit)
        return true;
    const lt_block_table *kept = lt_node_table(lease->node, group);
    int32_t whole = lease->hit / shape->block_tokens;
    lt_block_table_fill(&rows->table, owner_of(cache, group), kept, lt_first_block(shape, lease->hit), whole);
    if (lease->hit % shape->block_tokens)
        hold_copy_source(cache, lease, group, lt_block_at(kept, whole));
    return true;
}

static void trim_window(lt_cache *cache, lt_lease *lease, int group, int32_t position) {
    lt_block_table_trim(&lease->groups[group].rows.table, owner_of(cache, group),
                        lt_first_block(&cache->geometry.groups[group], position));
}

static bool skip_window(lt_cache *cache, lt_lease *lease, int group, int32_t position) {
    trim_window(cache, lease, group, position);
    if (lease->groups[group].rows.table.first > lease->hit / cache->geometry.groups[group].block_tokens)
        drop_copy_source(cache, lease, group);
    return reserve(cache, lease, group, position + 1, 0);
}

static void slide_window(lt_cache *cache, lt_lease *lease, int group, int32_t position) {
    drop_copy_source(cache, lease, group);
    trim_window(cache, lease, group, position);
}

const lt_group_kind lt_window_kind = {.cost = cost_of_window,
                                      .open = open_window,
                                      .skip_to = skip_window,
                                      .reserve = reserve,
                                      .schedule = schedule,
                                      .slide = slide_window,
                                      .current_blocks = current_blocks,
                                      .release = release};
