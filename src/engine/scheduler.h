/* The scheduler turns requests into steps. It touches no tensor and takes no lock: one thread drives it.
 *
 *     lt_scheduler_add ...
 *     lt_scheduler_schedule -> run the step -> lt_scheduler_complete -> lt_scheduler_finish ...
 *
 * A step is *in flight* from schedule until complete, and others may be scheduled meanwhile, up to
 * lt_steps_in_flight. An error from
 * either call means that host memory ran out; the scheduler can then only be destroyed. */
#ifndef LT_ENGINE_SCHEDULER_H
#define LT_ENGINE_SCHEDULER_H

#include "base/thread_pool.h"
#include "cache/registry.h"
#include "engine/step.h"
#include "pool/pool.h"
#include "text/grammar/matcher.h"

typedef struct lt_scheduler lt_scheduler;
typedef struct lt_request lt_request;

/* What the scheduler knows of a drafter. One that runs on the device returns its guesses with a step's
 * results. */
typedef struct lt_drafter_traits {
    int lookup_min, lookup_max; /* unless 0, guesses are looked up in the request's own tokens */
    bool has_states;
    /* It is fed hidden vectors, and no checkpoint keeps them. A hit's last token is then computed again. */
    bool repeats_token;
    int spare_rows; /* that it writes past a sequence's end, beyond one for each guess */
} lt_drafter_traits;

typedef struct lt_scheduler_config {
    lt_geometry geometry;
    lt_step_limits limits; /* with states, `slots` is pages / pages_per_state */
    bool prefix_caching;
    int retention_interval; /* tokens between periodic checkpoints; 0: none; -1: the default */
    lt_drafter_traits drafter;
    const lt_pool_settings *pool; /* or NULL */
} lt_scheduler_config;

/* The pages with which one request of `length` tokens, prompt plus output, is sure to finish. */
int64_t lt_scheduler_pages_needed(const lt_geometry *geometry, int64_t length);

latens_status lt_scheduler_create(const lt_scheduler_config *config, lt_scheduler **scheduler,
                                  latens_error *error);

/* Frees unfinished requests too. */
void lt_scheduler_destroy(lt_scheduler *scheduler);

/* The fields mean what they do in latens_request. */
typedef struct lt_request_spec {
    void *user;
    const int32_t *prompt;
    int32_t prompt_count, stable_count;
    const char *salt;
    size_t salt_length;
    int32_t max_tokens; /* at least 0; with the prompt, at most limits.max_length */
    const lt_sampling *sampling;
    int32_t logprobs, prompt_logprobs;
    lt_matcher *matcher; /* or NULL. It is borrowed, and its owner gives it each token as it comes. */
} lt_request_spec;

/* Queues a copy. Every request, however it ends, is given back by one call of lt_scheduler_finish. */
latens_status lt_scheduler_add(lt_scheduler *scheduler, const lt_request_spec *spec, lt_request **request,
                               latens_error *error);

/* Ends and frees the request, in any state. What its completed steps computed stays cached, and its part of
 * the steps in flight is ignored. To keep the state at the end of a reply, call this before scheduling
 * again. */
void lt_scheduler_finish(lt_scheduler *scheduler, lt_request *request);

/* Overwrites `step`, which the scheduler does not look at again. An empty step is not in flight: neither run
 * nor complete it. That happens only while another is in flight, while requests wait for the pool, or when no
 * request has work left. */
latens_status lt_scheduler_schedule(lt_scheduler *scheduler, lt_step *step, latens_error *error);

/* A step with masks has only room for them at first. Write them as soon as that can be done, which is when
 * the tokens before them are known, and before scheduling again. */
bool lt_scheduler_can_write_masks(const lt_scheduler *scheduler);
void lt_scheduler_write_masks(const lt_scheduler *scheduler, lt_step *step, lt_thread_pool *threads);

/* After an empty step: schedule again by then, on the clock of lt_now, or when the pool's couriers report.
 * Infinite if no request waits for them. */
double lt_scheduler_next_deadline(const lt_scheduler *scheduler);

/* What one step did for one request. The pointers are into the step's results. */
typedef struct lt_request_update {
    void *user;
    /* The next of the prompt's prompt_count - 1 scores, in order, each given once. */
    const latens_logprobs *scores;
    int32_t score_count;
    const latens_logprobs *token; /* newly generated, or NULL */
    bool more;                    /* it had been guessed, so another follows: see lt_scheduler_accept */
    /* After either of these the request is scheduled no more, and only awaits lt_scheduler_finish. */
    bool at_length;  /* it has its max_tokens */
    bool not_finite; /* the step gave it NaN, and so neither scores nor a token */
} lt_request_update;

/* Takes the results of the oldest step in flight, lt_step_result_count of them. The updates, at most one for
 * a request, last until the next call of this function.
 *
 * Every sequence's last token has a draw, if only a `given` one with top_count -1, whose result must be
 * LT_TOKEN_NOT_FINITE when the logits are not finite. Rows and states enter the prefix cache only after that
 * check, so no request ever reads another's NaN. */
latens_status lt_scheduler_complete(lt_scheduler *scheduler, const latens_logprobs *results,
                                    lt_request_update **updates, size_t *update_count, latens_error *error);

/* Turns an update that has `more` into the next. Before scheduling again, take all or finish the request: the
 * cache then ends where the reply does, also in the middle of a run of guesses. */
latens_status lt_scheduler_accept(lt_scheduler *scheduler, lt_request *request, lt_request_update *update,
                                  latens_error *error);

/* The prompt tokens found in the cache when the request was first admitted; 0 until then. */
int32_t lt_request_cached_tokens(const lt_request *request);

/* The lt_now() at which it was first put in a step; 0 until then. */
double lt_request_first_scheduled(const lt_request *request);

/* Fills every field but `size` and `experts_read`. */
void lt_scheduler_stats(const lt_scheduler *scheduler, latens_stats *stats);

/* Forgets every cached prefix. Running requests go on, and add nothing more to the cache. */
void lt_scheduler_reset_prefix_cache(lt_scheduler *scheduler);

/* Recounts who holds every page and slot, and checks the prefix tree. A fault is LATENS_INTERNAL. It takes
 * time in proportion to the memory in use. */
latens_status lt_scheduler_audit(const lt_scheduler *scheduler, latens_error *error);

#endif
