/* The scheduler turns requests into steps. It touches no tensor and takes no lock: one thread drives it.
 *
 *     lt_scheduler_add ...
 *     lt_scheduler_schedule -> run the step -> lt_scheduler_complete -> lt_scheduler_finish ...
 *
 * A step is *in flight* from schedule until complete, and others may be scheduled meanwhile, up to
 * lt_steps_in_flight. An error from either call means that host memory ran out; the scheduler can then only
 * be destroyed. */
#ifndef LT_SCHEDULER_SCHEDULER_H
#define LT_SCHEDULER_SCHEDULER_H

#include "base/thread_pool.h"
#include "cache/registry.h"
#include "pool/pool.h"
#include "sampling/token_filter.h"
#include "scheduler/step.h"
#include "speculative/draft_length.h"
#include "text/grammar/matcher.h"

typedef struct lt_scheduler lt_scheduler;
typedef struct lt_sequence lt_sequence;

/* What the scheduler knows of a drafter. One that runs on the device returns its draft tokens with a step's
 * results. */
typedef struct lt_drafter_traits {
    int lookup_min, lookup_max; /* unless 0, draft tokens are looked up in the request's own tokens */
    int scratch_states;         /* the result of lt_registry_scratch_states */
    int repeated_tokens; /* of a hit, that are computed again for hidden vectors that no checkpoint keeps */
    int block_rows;      /* that it writes past a sequence's end, however few draft tokens it makes */
    lt_draft_length_rule lengths;
} lt_drafter_traits;

typedef struct lt_scheduler_config {
    lt_geometry geometry;
    lt_step_limits limits; /* with lt_table_length and lt_slot_count */
    bool prefix_caching;
    int retention_interval; /* tokens between periodic checkpoints; 0: none; -1: the default */
    int late_reach;         /* as in lt_cache_settings */
    lt_drafter_traits drafter;
    const lt_pool_settings *pool; /* or NULL */
    lt_events *events;            /* or NULL; it must outlive the scheduler */
} lt_scheduler_config;

latens_status lt_scheduler_create(const lt_scheduler_config *config, lt_scheduler **scheduler,
                                  latens_error *error);

/* Frees unfinished requests too. */
void lt_scheduler_destroy(lt_scheduler *scheduler);

/* The fields mean what they do in latens_request. */
typedef struct lt_sequence_spec {
    void *user;
    const int32_t *prompt;
    int32_t prompt_count, stable_count;
    const char *salt;
    size_t salt_length;
    int32_t max_tokens; /* at least 0; with the prompt, at most limits.max_length */
    const lt_sampling *sampling;
    int32_t logprobs, prompt_logprobs;
    lt_matcher *matcher; /* or NULL. It is borrowed, and its owner gives it each token as it comes. */
    const lt_token_filter *filter; /* or NULL; borrowed */
    bool lends_prompt;    /* `prompt` outlives the sequence, which copies it only when it generates */
    int64_t priority;     /* lower goes first */
    int32_t shared_count; /* leading tokens that an open request has too; lt_balancer_route sets it */
    bool
        is_tentative; /* a beam, whose prompt has run: it counts as no prompt, and the pool gets none of it */
} lt_sequence_spec;

/* Queues a copy of the request. However it ends, the caller frees it with one call of lt_scheduler_finish. */
latens_status lt_scheduler_add(lt_scheduler *scheduler, const lt_sequence_spec *spec, lt_sequence **sequence,
                               latens_error *error);

/* Ends and frees the request, in any state. What its completed steps computed stays cached, and its part of
 * the steps in flight is ignored. To keep the state at the end of a reply, call this before scheduling
 * again. */
void lt_scheduler_finish(lt_scheduler *scheduler, lt_sequence *sequence);

/* Overwrites `step`, which the scheduler does not look at again. An empty step is not in flight: neither run
 * nor complete it. That happens only while another is in flight, while requests wait for the pool, or when no
 * request has work left. */
latens_status lt_scheduler_schedule(lt_scheduler *scheduler, lt_step *step, latens_error *error);

/* A step with masks at first has only room for them. Returns whether they can be written now, which is when
 * the tokens before them are known. */
bool lt_scheduler_can_write_masks(const lt_scheduler *scheduler);

/* Writes the masks of the step scheduled last. Call it as soon as they can be written, and before scheduling
 * again. */
void lt_scheduler_write_masks(lt_scheduler *scheduler, lt_step *step, lt_thread_pool *threads);

/* After an empty step, schedule again by this time, on the clock of lt_now, or when the pool's I/O workers
 * report. Infinite if no request waits for them. */
double lt_scheduler_next_deadline(const lt_scheduler *scheduler);

/* What one step did for one request. The pointers are into the step's results. */
typedef struct lt_sequence_update {
    void *user;
    /* The next of the prompt's prompt_count - 1 scores, in order, each given once. */
    const latens_logprobs *scores;
    int32_t score_count;
    const latens_logprobs *token; /* newly generated, or NULL */
    /* For a request that wants more than LATENS_MAX_LOGPROBS alternatives, its results have none, and these
     * are their logits: [score_count][vocab] and [vocab]. Otherwise NULL. */
    const float *score_logits, *token_logits;
    bool more; /* `token` matched its draft, so another follows: see lt_scheduler_accept */
    /* After either of these the request is scheduled no more, and only awaits lt_scheduler_finish. */
    bool at_length;  /* it has its max_tokens */
    bool not_finite; /* the step gave it NaN, and so neither scores nor a token */
} lt_sequence_update;

/* Records how long the oldest step in flight took; 0 if the time is not typical of such steps. Call it before
 * lt_scheduler_complete. */
void lt_scheduler_time_step(lt_scheduler *scheduler, double seconds);

/* Takes the results of the oldest step in flight, lt_step_result_count of them and its rows of logits. The
 * updates, at most one for a request, last until the next call of this function.
 *
 * Every sequence's last token has a sample, if only a `given` one with top_count -1, whose result must be
 * LT_TOKEN_NOT_FINITE when the logits are not finite. Rows and states enter the prefix cache only after that
 * check, so no request ever reads another's NaN. */
latens_status lt_scheduler_complete(lt_scheduler *scheduler, const latens_logprobs *results,
                                    lt_sequence_update **updates, size_t *update_count, latens_error *error);

/* Replaces an update that has `more` with the one for the request's next token. Before scheduling again, take
 * all its tokens or finish the request. The cache then ends where the reply does, also within a run of draft
 * tokens. */
latens_status lt_scheduler_accept(lt_scheduler *scheduler, lt_sequence *sequence, lt_sequence_update *update,
                                  latens_error *error);

/* The prompt tokens found in the cache when the request was first admitted; 0 until then. */
int32_t lt_sequence_cached_tokens(const lt_sequence *sequence);

/* Where a prompt parted from a cached sequence on admission, and how many more tokens that sequence had;
 * zeros if it did not. */
typedef struct lt_parting {
    int32_t position, tokens_beyond;
} lt_parting;

lt_parting lt_sequence_parting(const lt_sequence *sequence);

/* The lt_now() at which the request was first put in a step; 0 until then. */
double lt_sequence_first_scheduled(const lt_sequence *sequence);

/* Fills every field but `size`. What only the device knows is 0. */
void lt_scheduler_stats(const lt_scheduler *scheduler, latens_stats *stats);

/* Adds every count of `part` to `sum`. */
void lt_add_stats(latens_stats *sum, const latens_stats *part);

/* Forgets every cached prefix. Running requests go on, and add nothing more to the cache. */
void lt_scheduler_reset_prefix_cache(lt_scheduler *scheduler);

/* Recounts who holds every page and slot, and checks the prefix tree. A fault is LATENS_INTERNAL. It takes
 * time in proportion to the memory in use. */
latens_status lt_scheduler_audit(const lt_scheduler *scheduler, latens_error *error);

#endif
