/* A constrained request's masks. Each depends on the token before it, so the host must have seen that token.
 * A step is therefore made with only room for its masks, and they are written while its layers run.
 *
 * The host knows the draft tokens as well, so every row that checks one gets its own mask. A draft token that
 * its mask bars has probability zero and is rejected, whichever way draft tokens are verified. The rows after
 * it go unused.
 *
 * The matcher bounds the work for one reply, but a request may have thousands. Once its replies have had
 * their time in a step, the others are preempted, which drops their samples, and they come back in a later
 * step. */
#include "scheduler/masks.h"

#include "scheduler/sequences.h"

enum { REQUEST_NANOSECONDS = 25000000 }; /* of each thread, in one step */

latens_status lt_sequence_emit_masks(const lt_sequence *sequence, lt_scheduled_sequence *scheduled,
                                     lt_step *step, latens_error *error) {
    if (!(sequence->matcher || sequence->filter) || !scheduled->generates)
        return LATENS_OK;
    size_t words = sequence->filter ? sequence->filter->mask_words : lt_matcher_mask_words(sequence->matcher);
    size_t first = step->masks.count / words;
    scheduled->first_mask_word = step->masks.count;
    scheduled->mask_words = (size_t)(1 + scheduled->draft_tokens) * words;
    if (!LT_VEC_RESERVE(&step->masks, step->masks.count + scheduled->mask_words))
        return LT_FAIL_MEMORY(error);
    step->masks.count += scheduled->mask_words;
    lt_step_sample *samples = step->samples.items + scheduled->first_sample + scheduled->sample_count - 1;
    for (int i = 0; i <= scheduled->draft_tokens; i++)
        samples[i].sample.mask = (int32_t)first + i + 1;
    return LATENS_OK;
}

/* Masks wait for the step before theirs. In a pipeline they need not, since no request is in two steps at
 * once. */
bool lt_scheduler_can_write_masks(const lt_scheduler *scheduler) {
    return scheduler->limits.stages > 1 || scheduler->stats.steps - scheduler->steps_completed == 1;
}

typedef struct mask_job {
    lt_scheduled_sequence *scheduled_sequences;
    uint32_t *masks;
    int64_t nanoseconds; /* for each request */
} mask_job;

/* Processor time, which a busy machine does not inflate. */
static int64_t thread_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static const latens_constraint *constraint_of(const lt_scheduled_sequence *scheduled) {
    const lt_sequence *sequence = scheduled->sequence;
    return scheduled->mask_words && sequence && sequence->matcher ? lt_matcher_constraint(sequence->matcher)
                                                                  : NULL;
}

/* Rows whose sample will be ignored allow every token. */
static void write_masks_of_sequence(const void *argument, int task, int thread) {
    (void)thread;
    const mask_job *job = argument;
    lt_scheduled_sequence *scheduled = &job->scheduled_sequences[task], *first = job->scheduled_sequences;
    const lt_sequence *sequence = scheduled->sequence;
    const latens_constraint *constraint = constraint_of(scheduled);
    uint32_t *masks = job->masks + scheduled->first_mask_word;
    size_t written = 0;
    while (constraint && constraint_of(first) != constraint)
        first++;
    scheduled->lacks_masks = constraint && first != scheduled &&
                             __atomic_load_n(&first->mask_nanoseconds, __ATOMIC_RELAXED) > job->nanoseconds;
    if (constraint && !scheduled->lacks_masks) {
        int64_t start = thread_nanoseconds();
        written =
            (size_t)lt_matcher_masks(sequence->matcher, sequence->drafts, scheduled->draft_tokens, masks) *
            lt_matcher_mask_words(sequence->matcher);
        __atomic_fetch_add(&first->mask_nanoseconds, thread_nanoseconds() - start, __ATOMIC_RELAXED);
    }
    memset(masks + written, 0xff, (scheduled->mask_words - written) * sizeof *masks);
    if (scheduled->mask_words && sequence && sequence->filter)
        lt_token_filter_apply(sequence->filter, sequence->tokens.items + sequence->prompt_count,
                              sequence->tokens.count - (size_t)sequence->prompt_count, sequence->drafts,
                              (size_t)scheduled->draft_tokens, masks);
}

void lt_scheduler_write_masks(lt_scheduler *scheduler, lt_step *step, lt_thread_pool *threads) {
    lt_in_flight_step *pending =
        &scheduler->pending_steps[lt_step_buffer_of(scheduler, scheduler->stats.steps - 1)];
    mask_job job = {.scheduled_sequences = pending->scheduled_sequences.items,
                    .masks = step->masks.items,
                    .nanoseconds = (int64_t)REQUEST_NANOSECONDS * lt_thread_pool_size(threads)};
    lt_thread_pool_run(threads, (int)pending->scheduled_sequences.count, write_masks_of_sequence, &job);
    for (size_t i = 0; i < pending->scheduled_sequences.count; i++) {
        if (!job.scheduled_sequences[i].lacks_masks)
            continue;
        lt_sequence_stop(scheduler, job.scheduled_sequences[i].sequence, LT_WAITING);
        scheduler->stats.preemptions++;
    }
}
