/* The step descriptor: plain data that says all that one forward pass does. The scheduler writes it and the
 * runner reads it; they share nothing else.
 *
 * The runner keeps three tables from step to step, and a descriptor carries only their changes: the pages of
 * each batch slot in each page table, the pages of each state slot, and each batch slot's sampling state.
 * It applies the parts in the order of the fields below, and steps in the order that they were made. So a
 * page or a slot that one step frees may be given out by the next, even while the first is still running. */
#ifndef LT_SCHEDULER_STEP_H
#define LT_SCHEDULER_STEP_H

#include "base/containers.h"
#include "cache/changes.h"
#include "comm/layout.h"
#include "kernels/kernels.h"
#include "pool/transfer_batch.h"

/* A request takes a batch slot, for the first time or after preemption. The step owns copies of both arrays.
 */
typedef struct lt_admission {
    int32_t batch_slot;
    lt_sampling *sampling;
    /* With penalties, all of its tokens so far, of which `prompt_count` are the prompt; otherwise NULL. */
    int32_t *history;
    int32_t history_count, prompt_count;
} lt_admission;

/* The logits after the step's token number `token` are wanted. */
typedef struct lt_step_sample {
    int32_t token;
    lt_sample_request sample;
} lt_step_sample;

typedef struct lt_step {
    LT_VEC(lt_admission) admissions;
    lt_cache_changes cache; /* a page table starts at lt_page_table_at */
    lt_transfer_batch pool;

    LT_VEC(lt_step_sequence) sequences; /* those with fewer tokens first */
    LT_VEC(int32_t) tokens; /* sequence by sequence; ~batch slot is the batch slot's latest sampled token */
    LT_VEC(lt_step_sample) samples; /* by token number; the result is one latens_logprobs for each */
    LT_VEC(lt_draft_plan) plans;    /* the drafter's results follow those, as [drafts][plans] */
    int32_t drafts;                 /* that the drafter makes for each plan */
    LT_VEC(int32_t) lookup_tokens;
    LT_VEC(int32_t) logit_rows; /* samples, in order, whose logits follow all results, as fp32 [vocab] */

    /* As in lt_sample_args; only samples that choose a token have one. They are written after the step has
     * been submitted, and reach other ranks in a message of their own. */
    LT_VEC(uint32_t) masks;
} lt_step;

/* All arrays but the admissions and the masks. */
#define LT_STEP_PLAIN_ARRAYS(X) \
    X(cache.pages)              \
    X(cache.slots)              \
    X(cache.copies)             \
    X(cache.saves)              \
    X(pool.copies)              \
    X(pool.transfers)           \
    X(pool.host_blocks) X(sequences) X(tokens) X(samples) X(plans) X(lookup_tokens) X(logit_rows)

/* The sizes of the runner's tables and of the largest step, on which it and the scheduler agree. */
typedef struct lt_step_limits {
    int batch_slots, tokens;
    int max_length, pages_per_batch_slot; /* one request's */
    int pages, slots;
    int stages;            /* of the pipeline; 0 means 1 */
    int drafts;            /* the most draft tokens of a sequence in a step */
    int proposals;         /* the most of those that a drafter makes on the device */
    int logit_rows, vocab; /* the most of a step's `logit_rows`, and their length */
} lt_step_limits;

static inline int64_t lt_page_table_at(const lt_step_limits *limits, int table, int batch_slot) {
    return ((int64_t)table * limits->batch_slots + batch_slot) * limits->pages_per_batch_slot;
}

enum { LT_MAX_STEPS_IN_FLIGHT = LT_MAX_STAGES };

/* Every stage of a pipeline has a step of its own. Otherwise one is prepared while another runs, unless all
 * draft tokens come from the host, which must see a step's tokens first. */
static inline int lt_steps_in_flight(const lt_step_limits *limits) {
    return LT_MAX(limits->stages, limits->drafts && !limits->proposals ? 1 : 2);
}

static inline size_t lt_step_result_count(const lt_step *step) {
    return step->samples.count + step->plans.count * (size_t)step->drafts;
}

static inline bool lt_step_has_masks(const lt_step *step) {
    for (size_t i = 0; i < step->samples.count; i++)
        if (step->samples.items[i].sample.mask)
            return true;
    return false;
}

/* A step may have no sequence, and only do the pool's work. */
static inline bool lt_step_is_empty(const lt_step *step) {
    return !step->sequences.count && !step->pool.copies.count && !step->pool.transfers.count;
}

/* Empties the step, keeping its capacity. */
void lt_step_clear(lt_step *step);
void lt_step_free(lt_step *step);

#endif
