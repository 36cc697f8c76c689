/* What each kind of group does for a lease. lease.c asks every group that owns blocks the same questions. */
#ifndef LT_CACHE_KINDS_H
#define LT_CACHE_KINDS_H

#include "cache/lease.h"

/* The operations of one kind of group. `group` is an index into the geometry's groups. */
typedef struct lt_group_kind {
    /* The group's part of lt_lease_cost. */
    int32_t (*cost)(const lt_cache *cache, int group, const lt_match *match, int32_t length);
    /* Takes references to the group's blocks at the lease's node, if there is a node. False without host
     * memory, after which `release` can still be called. */
    bool (*open)(lt_cache *cache, lt_lease *lease, int group, int32_t max_length);
    /* Allocates the blocks that the pool fills to resume at `position`. False if the cache has no room. */
    bool (*skip_to)(lt_cache *cache, lt_lease *lease, int group, int32_t position);
    /* Allocates the blocks for a step that ends at `length` and has `speculative` tokens. False without room.
     * */
    bool (*reserve)(lt_cache *cache, lt_lease *lease, int group, int32_t length, int speculative);
    /* The group's part of lt_lease_schedule. False without host memory. */
    bool (*schedule)(lt_cache *cache, lt_lease *lease, int group, lt_lease_step *step,
                     lt_cache_changes *changes);
    /* Releases the blocks that are not needed after the committed `position`. NULL if none ever is. */
    void (*slide)(lt_cache *cache, lt_lease *lease, int group, int32_t position);
    /* The lt_group_reach of a running lease, for scheduled positions. NULL if the group resumes anywhere. */
    int32_t (*coming_reach)(const lt_lease *lease, int32_t limit);
    lt_block_table (*current_blocks)(lt_lease *lease, int group);
    void (*release)(lt_cache *cache, lt_lease *lease, int group);
} lt_group_kind;

extern const lt_group_kind lt_all_rows_kind, lt_window_kind, lt_state_kind;

/* rows.c */

/* The positions that a new lease reserves in the group: at least a whole window, so that requests are
 * admitted by the memory that they will need. */
static inline int32_t lt_opening_length(const lt_cache_group *group, int32_t hit, int32_t length) {
    return LT_MIN(length, LT_MAX(hit + 1, lt_most_needed(group)));
}

/* Swaps the lease's pages of group 0 for the node's, which hold the same rows, so that they are kept once. */
void lt_adopt_pages(lt_cache *cache, lt_lease *lease, const lt_node *node);

/* states.c */

/* The index of the group of states, or 0 if there is none. */
static inline int lt_state_group(const lt_cache *cache) {
    return cache->geometry.pages_per_state ? cache->geometry.owner_count - 1 : 0;
}

/* Releases the state's slot, if it has one, and marks the state as empty. */
void lt_drop_state(lt_cache *cache, lt_state *state);

/* Frees the lease's speculative states, but for those of a step in flight. False if there were none. */
bool lt_drop_speculative_states(lt_cache *cache, lt_lease *lease);

/* For lt_lease_commit_run: makes the state after the `accepted` draft tokens the one that the step leaves. */
void lt_settle_state(lt_leased_states *states, int32_t end, int accepted, bool followed);

#endif
