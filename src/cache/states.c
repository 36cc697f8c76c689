/* The kind of group that keeps only the latest state. Its blocks are called slots. A slot that the tree or a
 * checkpoint holds is never written again, so a state is shared without a copy. */
#include "cache/kinds.h"

static const lt_state NO_STATE = {.slot = -1, .position = -1};

void lt_drop_state(lt_cache *cache, lt_state *state) {
    if (state->slot >= 0)
        lt_block_drop(&cache->memory, lt_state_group(cache), state->slot, LT_HELD_BY_REQUEST);
    *state = NO_STATE;
}

static void drop_all(lt_cache *cache, lt_speculative_states *speculative) {
    while (speculative->count)
        lt_drop_state(cache, &speculative->states[--speculative->count]);
}

bool lt_drop_speculative_states(lt_cache *cache, lt_lease *lease) {
    lt_leased_states *states = &lease->groups[lt_state_group(cache)].states;
    if (!lt_state_group(cache))
        return false;
    bool any = states->after_spare.count || (states->after_current.count && !states->unverified);
    drop_all(cache, &states->after_spare);
    if (!states->unverified)
        drop_all(cache, &states->after_current);
    return any;
}

void lt_settle_state(lt_leased_states *states, int32_t end, int accepted, bool followed) {
    lt_state *left = followed ? &states->spare : &states->current;
    if (accepted) {
        lt_state *state = &(followed ? &states->after_spare : &states->after_current)->states[accepted - 1];
        lt_state before = *left;
        *left = *state;
        *state = before;
    }
    left->position = end;
    states->unverified &= followed;
}

static void swap_speculative(lt_leased_states *states) {
    lt_speculative_states after_spare = states->after_spare;
    states->after_spare = states->after_current;
    states->after_current = after_spare;
}

/* Allocates a state slot, evicting if need be. -1 if the cache has no room. */
static int32_t take_slot(lt_cache *cache, int group) {
    bool room = lt_eviction_make_room(&cache->eviction, cache->geometry.pages_per_state);
    return room ? lt_block_take(&cache->memory, group) : -1;
}

/* Gives the state a slot that nobody else reads. */
static bool reserve_private(lt_cache *cache, int group, lt_state *state) {
    if (state->slot < 0 || lt_holder_count(cache->memory.groups[group].holders[state->slot]) > 1) {
        lt_drop_state(cache, state);
        state->slot = take_slot(cache, group);
    }
    return state->slot >= 0;
}

static int32_t cost(const lt_cache *cache, int group, const lt_match *match, int32_t length) {
    (void)group, (void)match, (void)length;
    return 2 * cache->geometry.pages_per_state;
}

static bool open_states(lt_cache *cache, lt_lease *lease, int group, int32_t max_length) {
    (void)max_length;
    lt_leased_states *states = &lease->groups[group].states;
    *states = (lt_leased_states){.current = NO_STATE, .spare = NO_STATE};
    if (lease->hit) {
        int32_t slot = lt_block_at(lt_node_table(lease->node, group), lease->hit - 1);
        states->current = (lt_state){.slot = slot, .position = lease->hit};
        lt_block_hold(&cache->memory, group, slot, LT_HELD_BY_REQUEST);
    }
    return true;
}

/* The lease has just opened, so its only pending checkpoint is the one at `position`. */
static bool skip_to(lt_cache *cache, lt_lease *lease, int group, int32_t position) {
    lt_leased_states *states = &lease->groups[group].states;
    if (!reserve_private(cache, group, &states->current))
        return false;
    states->current.position = position;
    states->restored = true;
    lease->checkpoints.items[0].state = states->current;
    lt_block_hold(&cache->memory, group, states->current.slot, LT_HELD_BY_REQUEST);
    return true;
}

static bool reserve(lt_cache *cache, lt_lease *lease, int group, int32_t length, int speculative) {
    (void)length;
    lt_leased_states *states = &lease->groups[group].states;
    if (states->current.slot < 0)
        states->current.slot = take_slot(cache, group);
    if (!reserve_private(cache, group, &states->spare) || states->current.slot < 0)
        return false;
    lt_speculative_states *next = &states->after_spare;
    if (!states->unverified &&
        next->count < states->after_current.count) /* only overlapped steps need two sets */
        swap_speculative(states);
    for (int i = 0; i < speculative; i++) {
        if (i == next->count)
            next->states[next->count++] = NO_STATE;
        if (!reserve_private(cache, group, &next->states[i]))
            return false;
    }
    return true;
}

/* Appends the slot's pages to the changes of the runner's slot table. */
static bool list_pages(const lt_cache *cache, int group, int32_t slot, lt_cache_changes *changes) {
    int pieces = cache->geometry.pages_per_state;
    if (!LT_VEC_RESERVE(&changes->slots, changes->slots.count + (size_t)pieces))
        return false;
    for (int piece = 0; piece < pieces; piece++)
        changes->slots.items[changes->slots.count++] = (lt_table_change){
            .index = slot * pieces + piece, .value = lt_block_page(&cache->memory, group, slot, piece)};
    return true;
}

/* Has the step write the state after `position` tokens to the slot. */
static bool save(const lt_lease_step *step, int32_t position, int32_t slot, lt_cache_changes *changes) {
    return LT_VEC_PUSH(
        &changes->saves,
        (lt_state_save){.token = step->first_token + position - 1 - step->start, .slot = slot});
}

/* Gives slots to the checkpoints within the step. One that finds no room is left out. */
static bool schedule_checkpoints(lt_cache *cache, lt_lease *lease, int group, const lt_lease_step *step,
                                 lt_cache_changes *changes) {
    for (size_t i = 0; i < lease->checkpoints.count && lease->node; i++) {
        lt_state *snapshot = &lease->checkpoints.items[i].state;
        if (snapshot->position == step->end) {
            snapshot->slot = lease->groups[group].states.spare.slot;
            lt_block_hold(&cache->memory, group, snapshot->slot, LT_HELD_BY_REQUEST);
        } else if (snapshot->position > step->start && snapshot->position < step->end) {
            snapshot->slot = take_slot(cache, group);
            if (snapshot->slot >= 0 && !(list_pages(cache, group, snapshot->slot, changes) &&
                                         save(step, snapshot->position, snapshot->slot, changes)))
                return false;
        }
    }
    return true;
}

static bool schedule_speculative(const lt_cache *cache, lt_leased_states *states, int group,
                                 lt_lease_step *step, lt_cache_changes *changes) {
    for (int i = 0; i < step->draft_tokens + step->scratch_count; i++) {
        lt_state *state = &states->after_current.states[i];
        if (state->position < 0 && !list_pages(cache, group, state->slot, changes))
            return false;
        state->position = 0;
        if (i >= step->draft_tokens)
            step->scratch_slots[i - step->draft_tokens] = state->slot;
        else if (!save(step, step->end + i + 1, state->slot, changes))
            return false;
    }
    return true;
}

static bool schedule(lt_cache *cache, lt_lease *lease, int group, lt_lease_step *step,
                     lt_cache_changes *changes) {
    lt_leased_states *states = &lease->groups[group].states;
    lt_state written = {.slot = states->spare.slot, .position = step->continues ? INT32_MAX : step->end};
    step->resume_slot = step->start ? states->current.slot : -1;
    if ((states->restored && !list_pages(cache, group, states->current.slot, changes)) ||
        (states->spare.position < 0 && !list_pages(cache, group, written.slot, changes)) ||
        (!step->continues && !schedule_checkpoints(cache, lease, group, step, changes)) ||
        !save(step, step->end, written.slot, changes))
        return false;
    states->restored = false;
    states->spare = states->current;
    states->current = written;
    states->unverified = step->draft_tokens > 0;
    swap_speculative(states);
    return schedule_speculative(cache, states, group, step, changes);
}

static int32_t coming_reach(const lt_lease *lease, int32_t limit) {
    for (size_t i = lease->checkpoints.count; i-- > 0;) {
        lt_state state = lease->checkpoints.items[i].state;
        if (state.slot >= 0 && state.position <= limit)
            return state.position;
    }
    return 0;
}

static lt_block_table current_blocks(lt_lease *lease, int group) {
    lt_state *current = &lease->groups[group].states.current;
    return (lt_block_table){.first = current->position - 1, .blocks = {.items = &current->slot, .count = 1}};
}

static void release(lt_cache *cache, lt_lease *lease, int group) {
    lt_drop_state(cache, &lease->groups[group].states.current);
    lt_drop_state(cache, &lease->groups[group].states.spare);
    drop_all(cache, &lease->groups[group].states.after_current);
    drop_all(cache, &lease->groups[group].states.after_spare);
    for (size_t i = 0; i < lease->checkpoints.count; i++)
        lt_drop_state(cache, &lease->checkpoints.items[i].state);
}

const lt_group_kind lt_state_kind = {.cost = cost,
                                     .open = open_states,
                                     .skip_to = skip_to,
                                     .reserve = reserve,
                                     .schedule = schedule,
                                     .coming_reach = coming_reach,
                                     .current_blocks = current_blocks,
                                     .release = release};
