#include "cache/kinds.h"
#include "cache/short_prefill.h"

#include <stdlib.h>

static const lt_group_kind *kind_of(const lt_cache *cache, int group) {
    static const lt_group_kind *const kinds[] = {[LT_KEEPS_ALL] = &lt_all_rows_kind,
                                                 [LT_KEEPS_WINDOW] = &lt_window_kind,
                                                 [LT_KEEPS_STATE] = &lt_state_kind};
    return kinds[cache->geometry.groups[group].keeps];
}

static int group_count(const lt_cache *cache) {
    return cache->geometry.owner_count;
}

/* The number of groups that keep rows. They come before the group of states. */
static int row_group_count(const lt_cache *cache) {
    return group_count(cache) - (lt_state_group(cache) > 0);
}

static bool has_checkpoints(const lt_cache *cache) {
    return group_count(cache) > 1;
}

/* Opening. */

int32_t lt_lease_cost(const lt_cache *cache, const lt_match *match, int32_t length) {
    int32_t cost = 0;
    for (int group = 0; group < group_count(cache); group++)
        cost += kind_of(cache, group)->cost(cache, group, match, length);
    return cost;
}

static void pin(lt_cache *cache, lt_lease *lease, lt_node *node) {
    lease->node = node;
    node->pins++;
    lt_eviction_update(&cache->eviction, node);
}

static void unpin(lt_cache *cache, lt_node *node) {
    bool is_root = !node->parent;
    node->pins--;
    lt_eviction_update(&cache->eviction, node);
    if (!is_root)
        lt_tree_merge_down(&cache->tree, node);
}

static void release(lt_cache *cache, lt_lease *lease) {
    for (int group = 0; group < group_count(cache); group++)
        kind_of(cache, group)->release(cache, lease, group);
    if (lease->node)
        unpin(cache, lease->node);
    free(lease->checkpoints.items);
    free(lease->gaps.items);
    *lease = (lt_lease){0};
}

static void count_hit(lt_cache *cache, lt_node *last) {
    lt_eviction *eviction = &cache->eviction;
    eviction->clock++;
    for (lt_node *node = last; node->parent; node = node->parent)
        lt_eviction_use_rows(eviction, node);
    if (lt_node_has_checkpoint(last))
        lt_eviction_use_checkpoint(eviction, last);
    else if (lt_node_has_blocks(&cache->tree, last))
        lt_eviction_keep_checkpoint(eviction, last, LT_CHECKPOINT_FORK);
}

latens_status lt_lease_open(lt_cache *cache, lt_lease *lease, const lt_match *match, int32_t length,
                            int32_t max_length, bool *opened, latens_error *error) {
    *lease = (lt_lease){.hit = match->resume};
    *opened = false;
    if (cache->settings.enabled) {
        lt_node *node = match->node ? lt_tree_split(&cache->tree, match->node, match->resume)
                                    : lt_tree_add_root(&cache->tree, match->salt);
        if (!node)
            return LT_FAIL_MEMORY(error);
        pin(cache, lease, node);
    }
    bool held = true;
    for (int group = 0; group < group_count(cache); group++)
        held &= kind_of(cache, group)->open(cache, lease, group, max_length);
    if (held && lease->node)
        count_hit(cache, lease->node);
    *opened = held;
    for (int group = 0; group < group_count(cache) && *opened; group++) {
        int32_t opening = lt_opening_length(&cache->geometry.groups[group], lease->hit, length);
        *opened = kind_of(cache, group)->reserve(cache, lease, group, opening, 0);
    }
    if (!*opened)
        release(cache, lease);
    return held ? LATENS_OK : LT_FAIL_MEMORY(error);
}

latens_status lt_lease_skip_to(lt_cache *cache, lt_lease *lease, int32_t position, bool *opened,
                               latens_error *error) {
    latens_status status = lt_lease_request_checkpoint(cache, lease, position, LT_CHECKPOINT_TURN, error);
    *opened = status == LATENS_OK;
    for (int group = 0; group < group_count(cache) && *opened; group++)
        *opened = kind_of(cache, group)->skip_to(cache, lease, group, position);
    if (!*opened)
        release(cache, lease);
    return status;
}

/* Reserving. */

bool lt_lease_reserve_speculative(lt_cache *cache, lt_lease *lease, int32_t length, int count) {
    for (int group = 0; group < group_count(cache); group++)
        if (!kind_of(cache, group)->reserve(cache, lease, group, length, count))
            return false;
    return true;
}

bool lt_lease_reserve(lt_cache *cache, lt_lease *lease, int32_t length) {
    return lt_lease_reserve_speculative(cache, lease, length, 0) ||
           (lt_drop_speculative_states(cache, lease) &&
            lt_lease_reserve_speculative(cache, lease, length, 0));
}

static int64_t pages_missing(const lt_cache *cache, const lt_lease *lease, int32_t length) {
    int64_t pages = 0;
    for (int group = 0; group < row_group_count(cache); group++) {
        const lt_cache_group *shape = &cache->geometry.groups[group];
        int64_t blocks = lt_blocks_for(shape, length) - lt_block_table_end(&lease->groups[group].rows.table);
        pages += LT_MAX(blocks, 0) * shape->pages_per_block;
    }
    return pages;
}

/* All groups go equally far, or one could take the pages that another needs to catch up. */
int32_t lt_lease_reserve_up_to(lt_cache *cache, lt_lease *lease, int32_t reserved, int32_t length,
                               int32_t spare) {
    int64_t affordable = LT_MAX(lt_cache_available(cache) - spare, 0);
    int32_t fits = pages_missing(cache, lease, length) <= affordable ? length : reserved;
    while (fits < length) {
        int32_t middle = fits + (length - fits + 1) / 2;
        if (pages_missing(cache, lease, middle) <= affordable)
            fits = middle;
        else
            length = middle - 1;
    }
    if (lt_eviction_make_room(&cache->eviction, pages_missing(cache, lease, fits)) &&
        lt_lease_reserve_speculative(cache, lease, fits, 0))
        return fits;
    for (int group = 0; group < row_group_count(cache); group++)
        fits = LT_MIN(fits, lt_block_table_end(&lease->groups[group].rows.table) *
                                cache->geometry.groups[group].block_tokens);
    return fits;
}

/* Checkpoints. */

latens_status lt_lease_request_checkpoint(const lt_cache *cache, lt_lease *lease, int32_t position,
                                          lt_checkpoint_kind kind, latens_error *error) {
    if (!has_checkpoints(cache) || !lease->node || position <= lease->node->end)
        return LATENS_OK;
    size_t index = lease->checkpoints.count;
    while (index && lease->checkpoints.items[index - 1].state.position >= position)
        index--;
    if (index < lease->checkpoints.count && lease->checkpoints.items[index].state.position == position) {
        lease->checkpoints.items[index].kind = LT_MAX(lease->checkpoints.items[index].kind, kind);
        return LATENS_OK;
    }
    if (!LT_VEC_RESERVE(&lease->checkpoints, lease->checkpoints.count + 1))
        return LT_FAIL_MEMORY(error);
    LT_VEC_INSERT(&lease->checkpoints, index,
                  (lt_pending_checkpoint){.state = {.slot = -1, .position = position}, .kind = kind});
    return LATENS_OK;
}

/* Records a checkpoint at the node's end. `slot` holds the state there, or is -1 without states. The node
 * must have its window blocks already. */
static void add_checkpoint(lt_cache *cache, lt_node *node, int32_t slot, lt_checkpoint_kind kind) {
    lt_block_table state = {.first = node->end - 1, .blocks = {.items = &slot, .count = 1}};
    if (slot >= 0)
        lt_tree_take_blocks(&cache->tree, node, lt_state_group(cache), &state);
    lt_eviction_keep_checkpoint(&cache->eviction, node, kind);
}

void lt_lease_keep_checkpoint(lt_cache *cache, lt_lease *lease, lt_checkpoint_kind kind) {
    lt_node *node = lease->node;
    if (!node || (lt_node_has_checkpoint(node) && node->checkpoint.kind >= kind) ||
        !lt_windows_are_exact(cache, lease, node->end))
        return;
    if (lt_state_group(cache)) {
        const lt_leased_states *states = &lease->groups[lt_state_group(cache)].states;
        lt_state state = states->current.position == node->end ? states->current : states->spare;
        if (state.position == node->end)
            add_checkpoint(cache, node, state.slot, kind);
    } else if (lt_node_has_blocks(&cache->tree, node)) {
        add_checkpoint(cache, node, -1, kind);
    }
}

typedef struct coming_tier {
    const lt_cache *cache;
    const lt_lease *lease;
    int32_t scheduled;
} coming_tier;

static int32_t coming_reach(void *tier, int group, int32_t limit) {
    const coming_tier *coming = tier;
    const lt_group_kind *kind = kind_of(coming->cache, group);
    for (size_t gap = coming->lease->gaps.count;
         !lt_windows_are_exact(coming->cache, coming->lease, limit);) {
        gap--;
        limit = LT_MIN(limit, coming->lease->gaps.items[gap].first);
    }
    return limit > coming->scheduled || !kind->coming_reach ? limit
                                                            : kind->coming_reach(coming->lease, limit);
}

int32_t lt_lease_coming_resume_point(const lt_cache *cache, const lt_lease *lease, int32_t scheduled,
                                     int32_t limit) {
    return lt_resume_point(&cache->geometry, coming_reach, &(coming_tier){cache, lease, scheduled}, 0, limit);
}

int32_t lt_lease_new_checkpoint(const lt_lease *lease, int32_t after, int32_t before) {
    for (const lt_node *node = lease->node; node && node->end > after; node = node->parent)
        if (node->end < before && node->checkpoint.usage.count == 1 &&
            node->checkpoint.kind >= LT_CHECKPOINT_PERIODIC)
            return node->end;
    return 0;
}

static void supersede_earlier_turns(lt_cache *cache, lt_node *last, int32_t turn_start) {
    if (lt_tree_resume_point(&cache->tree, last, last->end) < turn_start)
        return; /* this turn has left no checkpoint to replace the earlier ones */
    for (lt_node *node = last; node; node = node->parent) {
        if (node->end < turn_start && node->checkpoint.kind == LT_CHECKPOINT_TURN) {
            node->checkpoint.kind = LT_CHECKPOINT_SUPERSEDED;
            lt_eviction_update(&cache->eviction, node);
        }
    }
}

void lt_lease_close(lt_cache *cache, lt_lease *lease, int32_t turn_start) {
    if (lease->node) {
        lt_lease_keep_checkpoint(cache, lease, LT_CHECKPOINT_TURN);
        supersede_earlier_turns(cache, lease->node, turn_start);
        lease->node->usage.last = cache->eviction.clock;
    }
    release(cache, lease);
}

/* Steps. */

latens_status lt_lease_schedule(lt_cache *cache, lt_lease *lease, lt_lease_step *step,
                                lt_cache_changes *changes, latens_error *error) {
    int interval = has_checkpoints(cache) && !step->continues ? cache->settings.retention_interval : 0;
    for (int64_t at = interval ? ((int64_t)(step->start / interval) + 1) * interval : INT64_MAX;
         at <= step->end; at += interval)
        LT_TRY(lt_lease_request_checkpoint(cache, lease, (int32_t)at, LT_CHECKPOINT_PERIODIC, error));
    step->resume_slot = -1;
    for (int i = 0; i < LT_MAX_SCRATCH_STATES; i++)
        step->scratch_slots[i] = -1;
    for (int group = 0; group < group_count(cache); group++)
        if (!kind_of(cache, group)->schedule(cache, lease, group, step, changes))
            return LT_FAIL_MEMORY(error);
    lease->scheduled = true;
    return LATENS_OK;
}

/* Gives the node the lease's exact blocks of every window. A node that has `grown` into a gap or over one
 * loses those that it had, since its blocks must reach its end. */
static void share_windows(lt_cache *cache, const lt_lease *lease, lt_node *node, bool grown) {
    for (int group = 1; group < row_group_count(cache); group++) {
        lt_block_table exact = lt_exact_blocks(cache, lease, group, node->end);
        const lt_block_table *own = lt_node_table(node, group);
        if (grown && lease->gaps.count &&
            (exact.first > lt_block_table_end(own) ||
             !lt_block_table_serves(&exact, &cache->geometry.groups[group], node->end)))
            lt_tree_trim_blocks(&cache->tree, node, group, (int32_t)own->blocks.count);
        lt_tree_take_blocks(&cache->tree, node, group, &exact);
    }
}

/* Whether the lease alone has ever used its node, which can then simply grow. */
static bool can_extend(const lt_node *node) {
    return node->usage.count == 1 && !node->children.count && !lt_node_has_checkpoint(node);
}

static latens_status extend(lt_cache *cache, const lt_lease *lease, const int32_t *tokens, int32_t end,
                            latens_error *error) {
    lt_eviction_grow_rows(&cache->eviction, end - lease->node->end);
    if (!lt_tree_extend(&cache->tree, lease->node, tokens, lease->groups[0].rows.table.blocks.items, end))
        return LT_FAIL_MEMORY(error);
    if (row_group_count(cache) > 1) {
        share_windows(cache, lease, lease->node, true);
        lt_eviction_update(&cache->eviction, lease->node);
    }
    return LATENS_OK;
}

static latens_status commit_rows(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
                                 latens_error *error) {
    lt_tree *tree = &cache->tree;
    while (lease->node->end < end) {
        lt_node *node = lease->node;
        if (can_extend(node))
            return extend(cache, lease, tokens, end, error);
        lt_node *next = lt_node_child(node, tokens[node->end]);
        next = next ? lt_tree_split(tree, next, lt_node_match(next, tokens, end))
                    : lt_tree_add_ghost(tree, node, tokens, end);
        if (!next)
            return LT_FAIL_MEMORY(error);
        if (next->resident)
            lt_adopt_pages(cache, lease, next);
        else
            lt_tree_revive(tree, next, lease->groups[0].rows.table.blocks.items);
        share_windows(cache, lease, next, false);
        lt_eviction_use_rows(&cache->eviction, next);
        pin(cache, lease, next);
        unpin(cache, node);
    }
    return LATENS_OK;
}

latens_status lt_lease_commit(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
                              latens_error *error) {
    while (lease->checkpoints.count && lease->checkpoints.items[0].state.position <= end) {
        lt_pending_checkpoint *pending = &lease->checkpoints.items[0];
        if (lease->node && (pending->state.slot >= 0 || !lt_state_group(cache)) &&
            lt_windows_are_exact(cache, lease, pending->state.position)) {
            LT_TRY(commit_rows(cache, lease, tokens, pending->state.position, error));
            add_checkpoint(cache, lease->node, pending->state.slot, pending->kind);
        }
        lt_drop_state(cache, &pending->state);
        LT_VEC_REMOVE(&lease->checkpoints, 0);
    }
    if (lease->node)
        LT_TRY(commit_rows(cache, lease, tokens, end, error));
    for (int group = 0; group < group_count(cache); group++)
        if (kind_of(cache, group)->slide)
            kind_of(cache, group)->slide(cache, lease, group, end);
    return LATENS_OK;
}

latens_status lt_lease_commit_run(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
                                  int accepted, bool followed, latens_error *error) {
    int interval = cache->settings.retention_interval;
    if (lt_state_group(cache))
        lt_settle_state(&lease->groups[lt_state_group(cache)].states, end, accepted, followed);
    LT_TRY(lt_lease_commit(cache, lease, tokens, end, error));
    if (interval && end % interval == 0)
        lt_lease_keep_checkpoint(cache, lease, LT_CHECKPOINT_PERIODIC);
    return LATENS_OK;
}

/* Views. */

const lt_block_table *lt_lease_committed_blocks(const lt_cache *cache, const lt_lease *lease, int group,
                                                int32_t position) {
    if (!group)
        return &lease->groups[0].rows.table;
    const lt_node *node = lease->node;
    while (node->start >= position)
        node = node->parent;
    const lt_block_table *table = lt_node_table(node, group);
    return lt_block_table_serves(table, &cache->geometry.groups[group], position) ? table : NULL;
}

lt_block_table lt_lease_current_blocks(const lt_cache *cache, lt_lease *lease, int group) {
    return kind_of(cache, group)->current_blocks(lease, group);
}
