/* The data that the scheduler's files share. Each calls only those listed before it:
 *
 *     pool.c       a request's dealings with the pool
 *     sequences.c  the life of the scheduler and of its requests, and the queues
 *     masks.c      the masks of a constrained request
 *     drafts.c     a request's draft tokens
 *     steps.c      writing a request's part of a step
 *     results.c    reading a step's results
 *     admission.c  the policy: who is admitted
 *     policy.c     the policy: who gets memory, and how a step's tokens are divided
 *     balancer.c   the policy: which of several schedulers gets a request */
#ifndef LT_SCHEDULER_SCHEDULER_STATE_H
#define LT_SCHEDULER_SCHEDULER_STATE_H

#include "cache/lease.h"
#include "scheduler/scheduler.h"
#include "speculative/ngram.h"

#define LT_PUSH(vec, ...)                   \
    do {                                    \
        if (!LT_VEC_PUSH(vec, __VA_ARGS__)) \
            return LT_FAIL_MEMORY(error);   \
    } while (0)

typedef enum lt_phase { LT_WAITING, LT_RUNNING, LT_ENDED, LT_PHASES } lt_phase;

/* A running request that is about to compute the first `position` tokens of a waiting one. */
typedef struct lt_leader {
    int32_t batch_slot;
    uint64_t arrival; /* tells it from the batch slot's later sequences */
    int32_t position; /* 0 if there is no leader */
} lt_leader;

struct lt_sequence {
    lt_phase phase;
    /* The prompt, then the tokens that completed steps generated. Borrowed if `capacity` is 0. */
    LT_VEC(int32_t) tokens;
    int32_t prompt_count, max_tokens;
    int32_t final_length; /* positions to compute in all: the last generated token is never read */
    int32_t scored;       /* prompt scores given so far; all of them if none is wanted */
    int32_t logprobs, prompt_logprobs;
    void *user;
    lt_matcher *matcher;
    const lt_token_filter *filter;

    /* Used while the request runs. */
    int32_t batch_slot;
    bool announced;    /* the runner has been sent its admission */
    int32_t scheduled; /* positions that were cached or have been put in steps */
    int32_t chunk;     /* tokens in the step being made, without its draft tokens */
    int32_t skipping;  /* of those, the last ones, which skip the late layers */
    int32_t draft_tokens;
    int32_t repeats; /* tokens of its hit that it has yet to compute again */
    int32_t awaited; /* the nearest position at which a waiting request would join it; 0 if none */
    int32_t scheduled_sequences[LT_MAX_STEPS_IN_FLIGHT]; /* its index in each step in flight, or -1 */

    int32_t offered; /* what it had committed when it last offered that to the pool */
    lt_prefetch prefetch;

    int32_t unverified;            /* draft tokens in its latest step, while that is in flight */
    int32_t proposed;              /* the tokens that the drafter proposed in its latest step */
    int32_t accepted, taken;       /* of the draft tokens of the step completed last */
    int32_t drafts[LT_MAX_DRAFTS]; /* the draft tokens that its next step verifies */
    lt_ngram ngram;
    bool has_lookup; /* for the step being made */
    int32_t lookup[1 + 2 * LT_MAX_DRAFTS];

    /* While the request waits: what its last lookup found, so that it is not looked up at every step. */
    lt_leader leader;
    int32_t pages_wanted, tokens_missing;

    int64_t priority;
    int64_t urgency; /* while it runs: the first priority among itself and the requests that await it */
    uint64_t arrival;
    int32_t stable_count, shared_count, cached_tokens;
    lt_parting parting;
    bool was_admitted, is_tentative;
    double first_scheduled;
    lt_salt salt;
    lt_sampling *sampling; /* only its first lt_sampling_bytes exist */
    lt_lease lease;        /* while it runs */
};

/* One request's part of a step in flight. */
typedef struct lt_scheduled_sequence {
    lt_sequence *sequence; /* NULL once the request has stopped running */
    int32_t end;           /* the position after its last token */
    int32_t first_sample, sample_count, first_logit_row;
    int32_t score_count;  /* the first samples are the prompt's scores */
    bool generates;       /* the last sample is a new token */
    int32_t draft_tokens; /* tokens after `end`, and samples after `sample_count` */
    int32_t draft_limit;  /* of its lt_draft_plan; 0 without one */
    int32_t plan;
    bool continues;   /* as in lt_step_sequence; until it completes, `end` is the earliest that it can be */
    bool has_lookup;  /* its draft tokens are an n-gram match's, unless the step before proves that wrong */
    int32_t proposed; /* otherwise at most this many are the drafter's */
    size_t first_mask_word, mask_words; /* of the step's masks */
    int64_t mask_nanoseconds;           /* in the step's first reply to a request: spent on all of them */
    bool lacks_masks;
} lt_scheduled_sequence;

typedef struct lt_in_flight_step {
    LT_VEC(lt_scheduled_sequence) scheduled_sequences;
    int32_t samples, plans, drafts;
    int32_t even_drafts; /* lt_step_even_drafts */
} lt_in_flight_step;

/* Requests in the order of lt_sequence_precedes. Every queue has capacity for all requests, so moving one
 * between queues cannot fail. */
typedef LT_VEC(lt_sequence *) lt_queue;

struct lt_scheduler {
    lt_step_limits limits;

    lt_drafter_traits drafter;
    lt_draft_lengths draft_lengths;
    lt_cache cache;
    lt_pool *pool; /* or NULL */
    lt_queue queues[LT_PHASES];
    lt_queue prefills, drafting;  /* scratch, with room for every batch slot */
    lt_sequence **slot_sequences; /* [batch slots] */
    uint64_t arrivals;
    int32_t logit_rows_left; /* in the step being made */

    lt_in_flight_step pending_steps[LT_MAX_STEPS_IN_FLIGHT]; /* by step buffer */
    uint64_t steps_completed;                                /* stats.steps counts those scheduled */
    lt_sequence_update *updates;                             /* [batch slots] */
    latens_stats stats;
};

/* Where step number `step` is kept while it is in flight. */
static inline size_t lt_step_buffer_of(const lt_scheduler *scheduler, uint64_t step) {
    return step % (uint64_t)lt_steps_in_flight(&scheduler->limits);
}

/* The position from which the request's logits are wanted, so that no hit may pass it. */
static inline int32_t lt_sequence_hit_limit(const lt_sequence *sequence) {
    return sequence->scored < sequence->prompt_count - 1 ? sequence->scored
                                                         : (int32_t)sequence->tokens.count - 1;
}

/* Whether `count` alternatives are more than a sample's result holds, so that the host needs its logits. */
static inline bool lt_needs_logits(int32_t count) {
    return count > LATENS_MAX_LOGPROBS;
}

/* Whether request `a` goes before `b`: by priority, and then by arrival. */
static inline bool lt_sequence_precedes(const lt_sequence *a, const lt_sequence *b) {
    return a->priority != b->priority ? a->priority < b->priority : a->arrival < b->arrival;
}

/* Whether a step in flight is sampling the request's next token. */
static inline bool lt_sequence_is_sampling(const lt_sequence *sequence) {
    return sequence->scheduled >= (int32_t)sequence->tokens.count;
}

/* The furthest that the request's rows go after `count` more tokens. */
static inline int32_t lt_sequence_reach(const lt_sequence *sequence, int32_t count) {
    return LT_MIN(sequence->scheduled + sequence->unverified + count, sequence->final_length);
}

/* The tokens that the request could compute now: 1 if a step in flight is sampling the next. */
static inline int32_t lt_sequence_tokens_ready(const lt_sequence *sequence) {
    if (sequence->scheduled >= sequence->final_length)
        return 0;
    return LT_MAX((int32_t)sequence->tokens.count - sequence->scheduled, 1);
}

/* The pages that admission leaves free: a block of each group for each running request. Without them one
 * would soon be preempted. */
static inline int32_t lt_pages_kept_back(const lt_scheduler *scheduler) {
    return (int32_t)scheduler->queues[LT_RUNNING].count * lt_pages_to_grow(&scheduler->cache.geometry);
}

#endif
