#include "cache/cache.h"

#include <stdlib.h>

static const lt_state NO_STATE = {.slot = -1, .position = -1};

latens_status lt_cache_init(lt_cache *cache, const lt_geometry *geometry, int32_t pages, bool enabled,
                            latens_error *error) {
    *cache = (lt_cache){
        .enabled = enabled,
        .tree = {.memory = &cache->memory, .page_tokens = geometry->page_tokens, .window = geometry->window},
        .eviction = {.tree = &cache->tree}};
    return lt_pages_init(&cache->memory, pages, geometry->pages_per_state, geometry->pages_per_pane, error);
}

void lt_cache_free(lt_cache *cache) {
    lt_tree_clear(&cache->tree);
    lt_pages_free(&cache->memory);
}

static int32_t pages_for(const lt_cache *cache, int32_t length) {
    return (length + cache->tree.page_tokens - 1) / cache->tree.page_tokens;
}

/* Looking up. */

lt_match lt_cache_match(const lt_cache *cache, lt_salt salt, const int32_t *tokens, int32_t count) {
    lt_match match = {.salt = salt};
    lt_node *node = lt_tree_root(&cache->tree, salt);
    if (!node)
        return match;
    while (match.seen == node->end && match.seen < count) {
        lt_node *child = lt_node_child(node, tokens[match.seen]);
        if (!child)
            break;
        node = child;
        match.seen = lt_node_match(node, tokens, count);
        if (node->resident)
            match.rows = match.seen;
    }
    match.resume = lt_tree_resume_point(&cache->tree, node, match.rows);
    while (node->parent && node->start >= match.resume)
        node = node->parent;
    match.node = node;
    return match;
}

/* A lease starts with the panes of a whole window, so that requests are admitted by what they will need. */
static int32_t opening_length(const lt_cache *cache, int32_t resume, int32_t length) {
    return LT_MIN(length, LT_MAX(resume + 1, cache->tree.window.tokens));
}

static int32_t panes_wanted(const lt_cache *cache, const lt_match *match, int32_t length) {
    lt_window window = cache->tree.window;
    int32_t first = lt_window_first(window, match->resume), whole = match->resume / window.pane_tokens;
    int32_t count = lt_window_end(window, opening_length(cache, match->resume, length)) - first +
                    (match->resume % window.pane_tokens != 0);
    for (int32_t number = first; match->node && number < whole; number++)
        count -= lt_is_in_use(&cache->memory.panes.ids, lt_stretch_pane(&match->node->stretch, number));
    return count;
}

int32_t lt_lease_cost(const lt_cache *cache, const lt_match *match, int32_t length) {
    const lt_pages *memory = &cache->memory;
    int page_tokens = cache->tree.page_tokens;
    int32_t cost = pages_for(cache, length) + (match->resume % page_tokens != 0) + 2 * memory->slots.size;
    for (const lt_node *node = match->node; node && node->parent; node = node->parent) {
        int32_t first = node->start / page_tokens, end = LT_MIN(node->end, match->resume) / page_tokens;
        const int32_t *pages = lt_node_page(&cache->tree, node, first);
        for (int32_t i = 0; i < end - first; i++)
            cost -= lt_is_in_use(&memory->pages, pages[i]);
    }
    return cost + (lt_cache_has_window(cache) ? panes_wanted(cache, match, length) * memory->panes.size : 0);
}

/* Holding memory. */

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

static void drop_state(lt_cache *cache, lt_state *state) {
    if (state->slot >= 0)
        lt_slot_drop(&cache->memory, state->slot, LT_HELD_BY_REQUEST);
    *state = NO_STATE;
}

static void drop_source_pane(lt_cache *cache, lt_lease *lease) {
    if (lease->source_pane >= 0)
        lt_pane_drop(&cache->memory, lease->source_pane, LT_HELD_BY_REQUEST);
    lease->source_pane = -1;
}

static void drop_copy_source(lt_cache *cache, lt_lease *lease) {
    drop_source_pane(cache, lease);
    if (lease->copy_source >= 0)
        lt_page_drop(&cache->memory, lease->copy_source, LT_HELD_BY_REQUEST);
    lease->copy_source = -1;
}

static void drop_trials(lt_cache *cache, lt_lease *lease) {
    while (lease->trial_count)
        drop_state(cache, &lease->trials[--lease->trial_count]);
}

static void release(lt_cache *cache, lt_lease *lease) {
    while (lease->pages.count)
        lt_page_drop(&cache->memory, lease->pages.items[--lease->pages.count], LT_HELD_BY_REQUEST);
    drop_copy_source(cache, lease);
    lt_stretch_free(&lease->stretch, &cache->memory, LT_HELD_BY_REQUEST);
    drop_state(cache, &lease->state);
    drop_state(cache, &lease->spare);
    drop_trials(cache, lease);
    for (size_t i = 0; i < lease->marks.count; i++)
        drop_state(cache, &lease->marks.items[i].state);
    if (lease->node)
        unpin(cache, lease->node);
    free(lease->pages.items);
    free(lease->marks.items);
    *lease = (lt_lease){0};
}

static void hold_window(lt_cache *cache, lt_lease *lease) {
    lt_window window = cache->tree.window;
    const lt_node *last = lease->node;
    int32_t whole = last->end / window.pane_tokens;
    lt_stretch_fill(&lease->stretch, &last->stretch, lt_window_first(window, last->end), whole,
                    &cache->memory, LT_HELD_BY_REQUEST);
    if (last->end % window.pane_tokens) {
        lease->source_pane = lt_stretch_pane(&last->stretch, whole);
        lt_pane_hold(&cache->memory, lease->source_pane, LT_HELD_BY_REQUEST);
    }
}

/* Takes hold of all that the tree has for the tokens up to the lease's node. */
static void hold_prefix(lt_cache *cache, lt_lease *lease) {
    const lt_tree *tree = &cache->tree;
    const lt_node *last = lease->node;
    lease->pages.count = (size_t)(last->end / tree->page_tokens);
    for (const lt_node *node = last; node->parent; node = node->parent) {
        int32_t first = node->start / tree->page_tokens, end = node->end / tree->page_tokens;
        const int32_t *pages = lt_node_page(tree, node, first);
        for (int32_t number = first; number < end; number++) {
            lease->pages.items[number] = *pages;
            lt_page_hold(&cache->memory, *pages++, LT_HELD_BY_REQUEST);
        }
    }
    if (last->end % tree->page_tokens) {
        lease->copy_source = lt_tree_partial_page(tree, last);
        lt_page_hold(&cache->memory, lease->copy_source, LT_HELD_BY_REQUEST);
    }
    if (last->checkpoint.slot >= 0) {
        lease->state = (lt_state){last->checkpoint.slot, last->end};
        lt_slot_hold(&cache->memory, lease->state.slot, LT_HELD_BY_REQUEST);
    }
    if (last->stretch.panes.count)
        hold_window(cache, lease);
}

static void count_hit(lt_cache *cache, lt_node *last) {
    lt_eviction *eviction = &cache->eviction;
    eviction->clock++;
    for (lt_node *node = last; node->parent; node = node->parent)
        lt_eviction_use_rows(eviction, node);
    if (lt_node_has_checkpoint(last))
        lt_eviction_use_checkpoint(eviction, last);
    else if (last->stretch.panes.count)
        lt_eviction_keep_checkpoint(eviction, last, LT_CHECKPOINT_FORK);
}

static bool reserve_pages(lt_cache *cache, lt_lease *lease, int32_t length) {
    if (length <= (int32_t)lease->pages.count * cache->tree.page_tokens)
        return true;
    int32_t missing = pages_for(cache, length) - (int32_t)lease->pages.count;
    if (!lt_eviction_make_room(&cache->eviction, missing))
        return false;
    while (missing--)
        lease->pages.items[lease->pages.count++] = lt_page_take(&cache->memory);
    return true;
}

int32_t lt_lease_reserve_panes(lt_cache *cache, lt_lease *lease, int32_t length, int32_t spare) {
    if (!lt_cache_has_window(cache))
        return length;
    lt_stretch *stretch = &lease->stretch;
    int32_t size = cache->memory.panes.size, affordable = (lt_cache_available(cache) - spare) / size;
    int32_t missing = LT_MIN(lt_window_end(cache->tree.window, length) - lt_stretch_end(stretch), affordable);
    if (missing > 0 && lt_eviction_make_room(&cache->eviction, missing * size)) {
        while (missing--)
            stretch->panes.items[stretch->panes.count++] = lt_pane_take(&cache->memory);
    }
    return LT_MIN(length, lt_stretch_end(stretch) * cache->tree.window.pane_tokens);
}

static bool reserve_rows(lt_cache *cache, lt_lease *lease, int32_t length) {
    return reserve_pages(cache, lease, length) && lt_lease_reserve_panes(cache, lease, length, 0) == length;
}

void lt_lease_slide(lt_cache *cache, lt_lease *lease, int32_t position) {
    if (lt_cache_has_window(cache))
        lt_stretch_trim(&lease->stretch, lt_window_first(cache->tree.window, position), &cache->memory,
                        LT_HELD_BY_REQUEST);
}

latens_status lt_lease_open(lt_cache *cache, lt_lease *lease, const lt_match *match, int32_t length,
                            int32_t max_length, bool *opened, latens_error *error) {
    *lease = (lt_lease){.copy_source = -1, .source_pane = -1, .state = NO_STATE, .spare = NO_STATE};
    *opened = false;
    size_t most = (size_t)pages_for(cache, max_length); /* panes are no smaller */
    if (!LT_VEC_RESERVE(&lease->pages, most) ||
        (lt_cache_has_window(cache) && !LT_VEC_RESERVE(&lease->stretch.panes, most))) {
        release(cache, lease);
        return LT_FAIL_MEMORY(error);
    }
    if (cache->enabled) {
        lt_node *node = match->node ? lt_tree_split(&cache->tree, match->node, match->resume)
                                    : lt_tree_add_root(&cache->tree, match->salt);
        if (!node) {
            release(cache, lease);
            return LT_FAIL_MEMORY(error);
        }
        pin(cache, lease, node);
        hold_prefix(cache, lease);
        count_hit(cache, node);
    }
    *opened = reserve_pages(cache, lease, length) &&
              lt_lease_reserve(cache, lease, opening_length(cache, match->resume, length));
    if (!*opened)
        release(cache, lease);
    return LATENS_OK;
}

int32_t lt_cache_take_slot(lt_cache *cache) {
    bool room = lt_eviction_make_room(&cache->eviction, cache->memory.slots.size);
    return room ? lt_slot_take(&cache->memory) : -1;
}

/* Makes it a slot that nobody else reads. */
static bool reserve_private_slot(lt_cache *cache, lt_state *state) {
    if (state->slot < 0 || lt_holder_count(cache->memory.slots.ids.holders[state->slot]) > 1) {
        drop_state(cache, state);
        state->slot = lt_cache_take_slot(cache);
    }
    return state->slot >= 0;
}

static bool reserve(lt_cache *cache, lt_lease *lease, int32_t length) {
    if (!reserve_rows(cache, lease, length))
        return false;
    if (!lt_cache_has_states(cache))
        return true;
    if (lease->state.slot < 0)
        lease->state.slot = lt_cache_take_slot(cache);
    return reserve_private_slot(cache, &lease->spare) && lease->state.slot >= 0;
}

bool lt_lease_reserve(lt_cache *cache, lt_lease *lease, int32_t length) {
    if (reserve(cache, lease, length))
        return true;
    if (!lease->trial_count)
        return false;
    drop_trials(cache, lease);
    return reserve(cache, lease, length);
}

bool lt_lease_reserve_trials(lt_cache *cache, lt_lease *lease, int32_t length, int count) {
    for (int i = 0; i < count && lt_cache_has_states(cache); i++) {
        if (i == lease->trial_count)
            lease->trials[lease->trial_count++] = NO_STATE;
        if (!reserve_private_slot(cache, &lease->trials[i]))
            return false;
    }
    return reserve_rows(cache, lease, length);
}

void lt_lease_accept_trial(const lt_cache *cache, lt_lease *lease, int index) {
    if (!lt_cache_has_states(cache))
        return;
    lt_state accepted = {lease->trials[index].slot, lease->state.position + 1};
    lease->trials[index] = lease->spare;
    lease->spare = lease->state;
    lease->state = accepted;
}

/* Checkpoints. */

latens_status lt_lease_mark(const lt_cache *cache, lt_lease *lease, int32_t position, lt_checkpoint_kind kind,
                            latens_error *error) {
    if (!lt_cache_has_checkpoints(cache) || !lease->node || position <= lease->node->end)
        return LATENS_OK;
    size_t index = lease->marks.count;
    while (index && lease->marks.items[index - 1].state.position >= position)
        index--;
    if (index < lease->marks.count && lease->marks.items[index].state.position == position) {
        lease->marks.items[index].kind = LT_MAX(lease->marks.items[index].kind, kind);
        return LATENS_OK;
    }
    if (!LT_VEC_RESERVE(&lease->marks, lease->marks.count + 1))
        return LT_FAIL_MEMORY(error);
    LT_VEC_INSERT(&lease->marks, index, (lt_mark){{.slot = -1, .position = position}, kind});
    return LATENS_OK;
}

latens_status lt_lease_skip_to(lt_cache *cache, lt_lease *lease, int32_t position, bool *opened,
                               latens_error *error) {
    bool has_states = lt_cache_has_states(cache);
    lt_lease_slide(cache, lease, position);
    if (lease->source_pane >= 0 && lease->stretch.first > lease->node->end / cache->tree.window.pane_tokens)
        drop_source_pane(cache, lease);
    *opened = reserve_rows(cache, lease, position + 1) &&
              (!has_states || reserve_private_slot(cache, &lease->state));
    latens_status status =
        *opened ? lt_lease_mark(cache, lease, position, LT_CHECKPOINT_TURN, error) : LATENS_OK;
    if (!*opened || status != LATENS_OK) {
        release(cache, lease);
        return status;
    }
    if (!has_states)
        return LATENS_OK;
    lease->state.position = position;
    lease->marks.items[0].state = lease->state;
    lt_slot_hold(&cache->memory, lease->state.slot, LT_HELD_BY_REQUEST);
    return LATENS_OK;
}

static void add_checkpoint(lt_cache *cache, lt_node *node, int32_t slot, lt_checkpoint_kind kind) {
    lt_checkpoint *checkpoint = &node->checkpoint;
    if (checkpoint->slot < 0 && slot >= 0) {
        checkpoint->slot = slot;
        lt_slot_hold(&cache->memory, slot, LT_HELD_BY_TREE);
    }
    lt_eviction_keep_checkpoint(&cache->eviction, node, kind);
}

void lt_lease_keep_state(lt_cache *cache, lt_lease *lease, lt_checkpoint_kind kind) {
    lt_node *node = lease->node;
    if (!node)
        return;
    const lt_state *state = lease->state.position == node->end ? &lease->state : &lease->spare;
    bool can_resume =
        lt_cache_has_states(cache) ? state->position == node->end : node->stretch.panes.count > 0;
    if (can_resume && (!lt_node_has_checkpoint(node) || node->checkpoint.kind < kind))
        add_checkpoint(cache, node, state->slot, kind);
}

static void supersede_earlier_turns(lt_cache *cache, lt_node *last, int32_t turn_start) {
    if (lt_tree_resume_point(&cache->tree, last, last->end) < turn_start)
        return; /* this turn left none to replace them */
    for (lt_node *node = last; node; node = node->parent) {
        if (node->end < turn_start && node->checkpoint.kind == LT_CHECKPOINT_TURN) {
            node->checkpoint.kind = LT_CHECKPOINT_SUPERSEDED;
            lt_eviction_update(&cache->eviction, node);
        }
    }
}

void lt_lease_close(lt_cache *cache, lt_lease *lease, int32_t turn_start) {
    if (lease->node) {
        lt_lease_keep_state(cache, lease, LT_CHECKPOINT_TURN);
        supersede_earlier_turns(cache, lease->node, turn_start);
        lease->node->usage.last = cache->eviction.clock;
    }
    release(cache, lease);
}

/* Publishing. */

/* The lease computed rows that the tree has already: it reads the tree's from now on, and frees its own. */
static void adopt_pages(lt_cache *cache, lt_lease *lease, const lt_node *node) {
    int32_t first = node->start / cache->tree.page_tokens, end = node->end / cache->tree.page_tokens;
    for (int32_t number = first; number < end; number++) {
        lt_page_drop(&cache->memory, lease->pages.items[number], LT_HELD_BY_REQUEST);
        lease->pages.items[number] = *lt_node_page(&cache->tree, node, number);
        lt_page_hold(&cache->memory, lease->pages.items[number], LT_HELD_BY_REQUEST);
        lease->pages_sent = LT_MIN(lease->pages_sent, number);
    }
}

/* Whether the lease alone has ever used its node, which can then simply grow. */
static bool can_extend(const lt_node *node) {
    return node->usage.count == 1 && !node->children.count && !lt_node_has_checkpoint(node);
}

static latens_status extend(lt_cache *cache, const lt_lease *lease, const int32_t *tokens, int32_t end,
                            latens_error *error) {
    lt_eviction_grow_rows(&cache->eviction, end - lease->node->end);
    if (!lt_tree_extend(&cache->tree, lease->node, tokens, lease->pages.items, end))
        return LT_FAIL_MEMORY(error);
    if (lt_cache_has_window(cache)) {
        lt_tree_take_panes(&cache->tree, lease->node, &lease->stretch);
        lt_eviction_update(&cache->eviction, lease->node);
    }
    return LATENS_OK;
}

static latens_status publish_rows(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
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
            adopt_pages(cache, lease, next);
        else
            lt_tree_revive(tree, next, lease->pages.items);
        lt_tree_take_panes(tree, next, &lease->stretch);
        lt_eviction_use_rows(&cache->eviction, next);
        pin(cache, lease, next);
        unpin(cache, node);
    }
    return LATENS_OK;
}

latens_status lt_lease_publish(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
                               latens_error *error) {
    drop_copy_source(cache, lease);
    while (lease->marks.count && lease->marks.items[0].state.position <= end) {
        lt_mark *mark = &lease->marks.items[0];
        if (lease->node && (mark->state.slot >= 0 || !lt_cache_has_states(cache))) {
            LT_TRY(publish_rows(cache, lease, tokens, mark->state.position, error));
            add_checkpoint(cache, lease->node, mark->state.slot, mark->kind);
        }
        drop_state(cache, &mark->state);
        LT_VEC_REMOVE(&lease->marks, 0);
    }
    return lease->node ? publish_rows(cache, lease, tokens, end, error) : LATENS_OK;
}
