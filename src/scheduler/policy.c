/* The scheduling policy. Each step is made in three passes. Requests are ordered by priority, and "older"
 * means earlier in that order.
 *
 * 1. Memory. Running requests, oldest first, reserve what their next token needs. One that cannot preempts
 *    the youngest; if it is the youngest itself, or has draft tokens in flight, it sits the step out. So
 *    the oldest always finishes.
 * 2. Admission, unless memory ran short: see admission.c.
 * 3. Tokens. Every decode gets one. Half of the rest goes to the oldest prefill, so that none starves.
 *    What remains goes to those with the least to do, so that a short turn never waits for a long one.
 *    Draft tokens come before prefills, but leave them half. Groups that keep a window get their blocks only
 *    now, and a chunk is as short as that makes it.
 *
 * In a pipeline the first stage cannot see what the last has sampled, so a decode waits for its step to
 * complete. A step then takes only its share of the decodes, which keeps every stage busy. */
#include "cache/short_prefill.h"
#include "scheduler/admission.h"
#include "scheduler/drafts.h"
#include "scheduler/sequences.h"
#include "scheduler/steps.h"

#include <stdlib.h>

/* Pass 1: memory. */

/* Sets each running request's `chunk` to what it is ready and has memory for. False if memory ran short. */
static bool reserve_for_running(lt_scheduler *scheduler) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    bool plenty = true;
    for (size_t i = 0; i < running->count; i++) {
        lt_sequence *sequence = running->items[i];
        sequence->awaited = 0;
        sequence->urgency = sequence->priority;
        bool waits = lt_sequence_is_sampling(sequence) && scheduler->limits.stages > 1;
        sequence->chunk = waits ? 0 : lt_sequence_tokens_ready(sequence);
        while (sequence->chunk &&
               !lt_lease_reserve(&scheduler->cache, &sequence->lease, lt_sequence_reach(sequence, 1))) {
            plenty = false;
            lt_sequence *youngest = running->items[running->count - 1];
            if (youngest == sequence || sequence->unverified) {
                sequence->chunk = 0;
            } else {
                lt_sequence_stop(scheduler, youngest, LT_WAITING);
                scheduler->stats.preemptions++;
            }
        }
    }
    return plenty;
}

/* Pass 3: tokens. */

/* The tokens by which prefills are ordered. A request that others wait for counts only those up to the shared
 * prefix's end. */
static int32_t work_left(const lt_sequence *sequence) {
    return sequence->awaited ? sequence->awaited - sequence->scheduled : lt_sequence_tokens_ready(sequence);
}

static int compare(int64_t a_key, int64_t b_key, const lt_sequence *a, const lt_sequence *b) {
    return a_key != b_key ? (a_key > b_key) - (a_key < b_key)
                          : (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

static int by_work_left(const void *left, const void *right) {
    const lt_sequence *a = *(lt_sequence *const *)left, *b = *(lt_sequence *const *)right;
    return a->urgency != b->urgency ? compare(a->urgency, b->urgency, a, b)
                                    : compare(work_left(a), work_left(b), a, b);
}

static int by_size(const void *left, const void *right) {
    const lt_sequence *a = *(lt_sequence *const *)left, *b = *(lt_sequence *const *)right;
    return compare(a->chunk + a->draft_tokens, b->chunk + b->draft_tokens, a, b);
}

/* Shortens the positions from `start` to `end` to what the step's rows of logits allow, and takes those rows.
 * Returns the new end. */
static int32_t take_logit_rows(lt_scheduler *scheduler, const lt_sequence *sequence, int32_t start,
                               int32_t end) {
    int32_t first = lt_needs_logits(sequence->logprobs) ? (int32_t)sequence->tokens.count - 1 : end;
    if (lt_needs_logits(sequence->prompt_logprobs) && start < sequence->prompt_count - 1)
        first = LT_MIN(first, sequence->scored);
    first = LT_MAX(first, start);
    end = LT_MIN(end, first + scheduler->logit_rows_left);
    scheduler->logit_rows_left -= LT_MAX(end - first, 0);
    return end;
}

/* Adds up to `tokens` to the request's chunk, and says how many. */
static int32_t grant(lt_scheduler *scheduler, lt_sequence *sequence, int32_t tokens) {
    int32_t start = sequence->scheduled + sequence->chunk;
    int32_t end = start + LT_MIN(tokens, lt_sequence_tokens_ready(sequence) - sequence->chunk);
    end = take_logit_rows(scheduler, sequence, start, end);
    int32_t granted = lt_lease_reserve_up_to(&scheduler->cache, &sequence->lease, start, end,
                                             lt_pages_kept_back(scheduler)) -
                      start;
    sequence->chunk += granted;
    return granted;
}

static void divide_among_prefills(lt_scheduler *scheduler, int32_t budget) {
    lt_queue *prefills = &scheduler->prefills;
    budget -= grant(scheduler, prefills->items[0], (budget + 1) / 2);
    qsort(prefills->items, prefills->count, sizeof *prefills->items, by_work_left);
    for (size_t i = 0; i < prefills->count; i++)
        budget -= grant(scheduler, prefills->items[i], budget);
}

/* The late layers run on a step's leading tokens, so only its last request can skip them. That one has to
 * stay the longest, and keeps `least` tokens. */
static void plan_short_prefill(const lt_scheduler *scheduler, lt_sequence *sequence, int32_t least) {
    int32_t start = sequence->scheduled;
    lt_window_gap run = lt_skippable_tokens(&scheduler->cache, &sequence->lease, start,
                                            start + sequence->chunk, lt_sequence_hit_limit(sequence) + 1);
    if (run.first < run.end && run.end - start >= least) {
        sequence->chunk = run.end - start;
        sequence->skipping = run.end - run.first;
    }
}

static latens_status fill_step(lt_scheduler *scheduler, lt_step *step, latens_error *error) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    lt_queue *prefills = &scheduler->prefills, *drafting = &scheduler->drafting;
    int64_t share = lt_ceil_div((int64_t)running->count, LT_MAX(scheduler->limits.stages, 1));
    int32_t budget = scheduler->limits.tokens;
    prefills->count = drafting->count = 0;
    scheduler->logit_rows_left = scheduler->limits.logit_rows;
    for (size_t i = 0; i < running->count; i++) {
        lt_sequence *sequence = running->items[i];
        int32_t at = sequence->scheduled;
        if (sequence->chunk > 1) {
            sequence->chunk = 0;
            prefills->items[prefills->count++] = sequence;
        } else if (sequence->chunk && take_logit_rows(scheduler, sequence, at, at + 1) > at && share-- > 0) {
            budget--;
            if (scheduler->limits.drafts)
                drafting->items[drafting->count++] = sequence;
            else
                LT_TRY(lt_sequence_emit(scheduler, sequence, step, error));
        }
    }
    int32_t for_prefills = prefills->count ? (budget + 1) / 2 : 0;
    int batch = (int)(drafting->count + prefills->count);
    int32_t chosen =
        scheduler->limits.drafts && batch ? lt_draft_lengths_choose(&scheduler->draft_lengths, batch) : 0;
    step->drafts = LT_MIN(chosen, scheduler->limits.proposals);
    for (size_t i = 0; i < drafting->count; i++)
        budget -= lt_sequence_take_draft_tokens(scheduler, drafting->items[i], chosen, budget - for_prefills);
    if (prefills->count)
        divide_among_prefills(scheduler, budget);

    lt_queue *rest = drafting;
    for (size_t i = 0; i < prefills->count; i++)
        if (prefills->items[i]->chunk)
            rest->items[rest->count++] = prefills->items[i];
    qsort(rest->items, rest->count, sizeof *rest->items, by_size);
    for (size_t i = 0; i < rest->count; i++) {
        if (i + 1 == rest->count && scheduler->cache.settings.late_reach)
            plan_short_prefill(scheduler, rest->items[i],
                               i ? step->sequences.items[step->sequences.count - 1].count : 1);
        LT_TRY(lt_sequence_emit(scheduler, rest->items[i], step, error));
    }
    return LATENS_OK;
}

static latens_status make_step(lt_scheduler *scheduler, lt_step *step, latens_error *error) {
    if (scheduler->pool)
        lt_pool_listen(scheduler->pool);
    if (reserve_for_running(scheduler))
        LT_TRY(lt_admit_waiting(scheduler, error));
    LT_TRY(fill_step(scheduler, step, error));
    if (scheduler->pool)
        lt_pool_take_batch(scheduler->pool, &step->pool);
    return LATENS_OK;
}

static void count_tokens(latens_stats *stats, size_t tokens) {
    size_t bucket = 0;
    while (tokens > (size_t)1 << bucket && bucket + 1 < LT_COUNT(stats->steps_by_tokens))
        bucket++;
    stats->steps_by_tokens[bucket] += tokens > 0;
    stats->step_tokens += tokens;
}

latens_status lt_scheduler_schedule(lt_scheduler *scheduler, lt_step *step, latens_error *error) {
    lt_step_clear(step);
    uint64_t in_flight = scheduler->stats.steps - scheduler->steps_completed;
    if (in_flight == (uint64_t)lt_steps_in_flight(&scheduler->limits))
        return LATENS_OK;
    LT_TRY(make_step(scheduler, step, error));
    bool has_work = scheduler->queues[LT_RUNNING].count || scheduler->queues[LT_WAITING].count;
    if (has_work && lt_step_is_empty(step) && !in_flight && isinf(lt_scheduler_next_deadline(scheduler))) {
        /* One request needs the whole cache, even the page that the tree keeps at the end of its prefix. */
        lt_scheduler_reset_prefix_cache(scheduler);
        LT_TRY(make_step(scheduler, step, error));
    }
    if (scheduler->limits.proposals)
        scheduler->pending_steps[lt_step_buffer_of(scheduler, scheduler->stats.steps)].even_drafts =
            lt_step_even_drafts(step);
    scheduler->stats.steps += !lt_step_is_empty(step);
    count_tokens(&scheduler->stats, step->tokens.count);
    return LATENS_OK;
}
