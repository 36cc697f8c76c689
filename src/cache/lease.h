/* A lease: what one running request holds of the cache, in every group.
 *
 *     lt_cache_match -> lt_lease_open -> (reserve -> schedule -> the step -> commit) ... -> lt_lease_close
 *
 * Its *committed* positions are in the tree. It writes only to blocks that it was given fresh, and only past
 * what is committed. In group 0 it has a page for its whole prompt from the start, and its whole committed
 * pages are the tree's own. In a window it gets blocks a step at a time, and lets go of those behind. */
#ifndef LT_CACHE_LEASE_H
#define LT_CACHE_LEASE_H

#include "cache/cache.h"
#include "cache/changes.h"

/* What a lease holds in a group of rows. */
typedef struct lt_leased_rows {
    lt_block_table table;
    int32_t sent; /* the runner's page tables agree with `table` up to this block */
    /* After a hit that ends within a block: that block, to be copied before the first step. Otherwise -1. */
    int32_t copy_source;
} lt_leased_rows;

typedef struct lt_state {
    int32_t slot;     /* the state's block, or -1 */
    int32_t position; /* the tokens that it covers; -1 until a step is scheduled to write it */
} lt_state;

enum { LT_MAX_SPECULATIVE_STATES = 17, LT_MAX_SCRATCH_STATES = 2 };

/* Slots for the states after draft tokens. A `position` here only tells whether a step has used the slot. */
typedef struct lt_speculative_states {
    int count;
    lt_state states[LT_MAX_SPECULATIVE_STATES];
} lt_speculative_states;

/* What a lease holds in the group of states. Each step reads `current` and writes `spare`, and the two then
 * trade places. `after_current` and `after_spare` hold the states after each draft token of the same steps.
 * When draft tokens are accepted, the last one's state replaces the step's own. */
typedef struct lt_leased_states {
    lt_state current, spare;
    lt_speculative_states after_current, after_spare;
    bool unverified; /* the step that writes `current` is in flight, and has draft tokens */
    bool restored;   /* the pool is to write `current`, whose pages the runner has not been told */
} lt_leased_states;

typedef union lt_leased_group {
    lt_leased_rows rows;
    lt_leased_states states;
} lt_leased_group;

/* A checkpoint that a lease means to commit. With states, it gets a slot when its position is scheduled. */
typedef struct lt_pending_checkpoint {
    lt_state state;
    lt_checkpoint_kind kind;
} lt_pending_checkpoint;

/* The positions from `first` to `end` - 1, whose rows in the windows are missing or inexact. */
typedef struct lt_window_gap {
    int32_t first, end;
} lt_window_gap;

typedef struct lt_lease {
    /* The node at which the lease's committed tokens end. NULL when the lease commits nothing: prefix caching
     * is off, or the tree was cleared. */
    lt_node *node;
    int32_t hit;                               /* the tokens that the tree had when it was opened */
    bool scheduled;                            /* the lease has been in a step */
    LT_VEC(lt_pending_checkpoint) checkpoints; /* by position */
    LT_VEC(lt_window_gap) gaps;                /* by position; short prefill leaves them */
    lt_leased_group groups[LT_MAX_CACHE_GROUPS];
} lt_lease;

/* Opening and closing. */

/* The pages that opening a lease of `length` positions would take from lt_cache_available. */
int32_t lt_lease_cost(const lt_cache *cache, const lt_match *match, int32_t length);

/* Opens a lease that has committed match->resume tokens, is about to compute `length`, and may grow to
 * `max_length`. If the cache has no room, *opened is false and there is nothing to close. */
latens_status lt_lease_open(lt_cache *cache, lt_lease *lease, const lt_match *match, int32_t length,
                            int32_t max_length, bool *opened, latens_error *error);

/* Moves a newly opened lease forward to `position`, which becomes a checkpoint. The pool fills the blocks up
 * to there in the lease's first step. If the cache has no room, *opened is false and the lease is closed. */
latens_status lt_lease_skip_to(lt_cache *cache, lt_lease *lease, int32_t position, bool *opened,
                               latens_error *error);

/* Releases the lease's blocks, and leaves a checkpoint at its end. The checkpoints from `turn_start` on
 * supersede those of the conversation's earlier turns. */
void lt_lease_close(lt_cache *cache, lt_lease *lease, int32_t turn_start);

/* Reserving. */

/* Allocates the blocks that a step ending at `length` writes to. False if the cache has no room. */
bool lt_lease_reserve(lt_cache *cache, lt_lease *lease, int32_t length);

/* Extends a reservation of `reserved` positions toward `length`, while `spare` pages stay available. Returns
 * the positions that are then reserved. */
int32_t lt_lease_reserve_up_to(lt_cache *cache, lt_lease *lease, int32_t reserved, int32_t length,
                               int32_t spare);

/* As lt_lease_reserve, and with states for `count` tokens that may be rejected. lt_lease_reserve frees those
 * states when it is short of room. */
bool lt_lease_reserve_speculative(lt_cache *cache, lt_lease *lease, int32_t length, int count);

/* Steps. */

/* One lease's part of a step. */
typedef struct lt_lease_step {
    int32_t start, end;   /* the positions of its known tokens */
    int32_t draft_tokens; /* that follow the known tokens */
    bool continues;       /* the positions may be later, by the accepted drafts of the step in flight */
    int32_t limit;        /* rows may be written up to this position, by a drafter too */
    int32_t first_token;  /* the number in the step of the token at `start` */
    int32_t table_start;  /* the index of the first entry of its page table 0 */
    int32_t table_stride; /* from there to its page table 1 */
    int scratch_count;    /* states for a drafter; reserved as speculative, after those of the draft tokens */

    /* Set by lt_lease_schedule; -1 without states. */
    int32_t resume_slot; /* the state after `start` tokens, unless that is 0 */
    int32_t scratch_slots[LT_MAX_SCRATCH_STATES];
} lt_lease_step;

/* Appends the page table changes, copies and state saves of the lease's part of a step to `changes`. Its
 * blocks must have been reserved. */
latens_status lt_lease_schedule(lt_cache *cache, lt_lease *lease, lt_lease_step *step,
                                lt_cache_changes *changes, latens_error *error);

/* Call when the steps up to position `end` have run. Their rows and checkpoints enter the tree, and the lease
 * releases the blocks that it no longer needs. */
latens_status lt_lease_commit(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
                              latens_error *error);

/* lt_lease_commit for a step that verified draft tokens; call it once for each token that stays. tokens[end -
 * 1] is the step's known token if `accepted` is 0, and otherwise its draft token number `accepted`.
 * `followed` says that the lease's next step is in flight already. */
latens_status lt_lease_commit_run(lt_cache *cache, lt_lease *lease, const int32_t *tokens, int32_t end,
                                  int accepted, bool followed, latens_error *error);

/* Checkpoints. Where every position is a resume point there are none, and asking for one does nothing. */

/* Asks for a checkpoint at a position that is not scheduled yet. */
latens_status lt_lease_request_checkpoint(const lt_cache *cache, lt_lease *lease, int32_t position,
                                          lt_checkpoint_kind kind, latens_error *error);

/* Makes a checkpoint at the committed position, unless a step was scheduled to overwrite its state. */
void lt_lease_keep_checkpoint(lt_cache *cache, lt_lease *lease, lt_checkpoint_kind kind);

/* The resume point, up to `limit`, that the tree will have once the lease has committed its `scheduled`
 * positions. Any later position counts as a resume point, since a checkpoint can still be requested there. */
int32_t lt_lease_coming_resume_point(const lt_cache *cache, const lt_lease *lease, int32_t scheduled,
                                     int32_t limit);

/* The last position after `after`, and before `before`, at which a periodic or a fork's checkpoint has been
 * made and never used; 0 if there is none. */
int32_t lt_lease_new_checkpoint(const lt_lease *lease, int32_t after, int32_t before);

/* Views for the pool, good until the cache next changes. */

/* The blocks of a group that it takes to resume at a committed position; NULL if they are not kept. */
const lt_block_table *lt_lease_committed_blocks(const lt_cache *cache, const lt_lease *lease, int group,
                                                int32_t position);

/* The blocks of a group that the lease's next step goes on from. */
lt_block_table lt_lease_current_blocks(const lt_cache *cache, lt_lease *lease, int group);

/* Checks the tree, and that all blocks are held by it and these leases, and by nothing else. */
latens_status lt_cache_audit(const lt_cache *cache, const lt_lease *const *leases, size_t lease_count,
                             latens_error *error);

#endif
