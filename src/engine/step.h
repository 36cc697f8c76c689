/* The step descriptor: plain data that says all that one forward pass does. The scheduler writes it and the
 * runner reads it; they share nothing else.
 *
 * The runner keeps three tables from step to step, and a descriptor carries only their changes: the pages of
 * each seat in each group of rows, the pages of each state slot, and each seat's sampling state. It applies
 * the parts in the order of the fields below, and steps in the order that they were made. So a page or a slot
 * that one step frees may be given out by the next, even while the first is still running. */
#ifndef LT_ENGINE_STEP_H
#define LT_ENGINE_STEP_H

#include "base/containers.h"
#include "comm/layout.h"
#include "kernels/kernels.h"
#include "pool/orders.h"

/* A request takes a seat, for the first time or after preemption. The step owns copies of both arrays. */
typedef struct lt_seating {
    int32_t seat;
    lt_sampling *sampling;
    /* With penalties, all of its tokens so far, of which `prompt_count` are the prompt; otherwise NULL. */
    int32_t *history;
    int32_t history_count, prompt_count;
} lt_seating;

typedef struct lt_page_copy {
    int32_t from, to;
} lt_page_copy;

/* `count` consecutive tokens of one request, which follow the `start` that its caches already hold. */
typedef struct lt_step_sequence {
    int32_t seat, start, count;
    int32_t resume_slot; /* the state after `start` tokens; -1 at the start, and without states */
    bool repeats;    /* the first token has its rows already, and is computed only for its hidden vector */
    int32_t guesses; /* of the tokens, the last ones */
} lt_step_sequence;

/* The state after the step's token number `token` goes to `slot`. With states, each sequence's last token
 * has one of these; any other is a snapshot. No slot is both resumed from and saved to in one step. */
typedef struct lt_state_save {
    int32_t token, slot;
} lt_state_save;

/* The logits after the step's token number `token` are wanted. */
typedef struct lt_step_draw {
    int32_t token;
    lt_draw draw;
} lt_step_draw;

typedef struct lt_step {
    LT_VEC(lt_seating) seatings;
    LT_VEC(lt_table_change) page_changes; /* index: lt_page_table_at + page number in the sequence */
    LT_VEC(lt_table_change) slot_changes; /* index: slot * pages_per_state + piece */
    LT_VEC(lt_page_copy) copies;
    lt_pool_orders pool;

    LT_VEC(lt_step_sequence) sequences; /* those with fewer tokens first */
    LT_VEC(int32_t) tokens;             /* sequence by sequence; ~seat is the seat's latest drawn token */
    LT_VEC(lt_state_save) saves;
    LT_VEC(lt_step_draw) draws;  /* by token number; the result is one latens_logprobs for each */
    LT_VEC(lt_draft_plan) plans; /* the drafter's results follow those, as [drafts][plans] */

    /* As in lt_sample_args; only draws that choose a token have one. They are written after the step has been
     * submitted, and reach other ranks in a message of their own. */
    LT_VEC(uint32_t) masks;
} lt_step;

/* All arrays but the seatings and the masks. */
#define LT_STEP_PLAIN_ARRAYS(X) \
    X(page_changes)             \
    X(slot_changes)             \
    X(copies)                   \
    X(pool.moves) X(pool.errands) X(pool.frames) X(sequences) X(tokens) X(saves) X(draws) X(plans)

/* The sizes of the runner's tables and of the largest step, on which it and the scheduler agree. */
typedef struct lt_step_limits {
    int seats, tokens;
    int max_length, pages_per_seat; /* one request's */
    int pages, slots;
    int stages; /* of the pipeline; 0 means 1 */
    int drafts; /* the most guesses of a sequence in a step */
} lt_step_limits;

static inline int64_t lt_page_table_at(const lt_step_limits *limits, int group, int seat) {
    return ((int64_t)group * limits->seats + seat) * limits->pages_per_seat;
}

enum { LT_MAX_STEPS_IN_FLIGHT = LT_MAX_STAGES };

/* Every stage of a pipeline has a step of its own. Otherwise one is prepared while another runs, unless there
 * are guesses: what comes next then depends on how many stand. */
static inline int lt_steps_in_flight(const lt_step_limits *limits) {
    return LT_MAX(limits->stages, limits->drafts ? 1 : 2);
}

static inline size_t lt_step_result_count(const lt_step *step, const lt_step_limits *limits) {
    return step->draws.count + step->plans.count * (size_t)limits->drafts;
}

static inline bool lt_step_has_masks(const lt_step *step) {
    for (size_t i = 0; i < step->draws.count; i++)
        if (step->draws.items[i].draw.mask)
            return true;
    return false;
}

/* A step may have no sequence, and only do the pool's work. */
static inline bool lt_step_is_empty(const lt_step *step) {
    return !step->sequences.count && !step->pool.moves.count && !step->pool.errands.count;
}

/* Empties the step, keeping its capacity. */
void lt_step_clear(lt_step *step);
void lt_step_free(lt_step *step);

#endif
