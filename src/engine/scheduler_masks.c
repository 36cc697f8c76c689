/* A constrained request's masks. Each depends on the token before it, so the host must have seen that token.
 * A step is therefore made with only room for its masks, and they are written while its layers run.
 *
 * The host knows the guesses as well, so every row that checks one gets its own mask. A guess that its mask
 * bars has probability zero and falls, whichever way guesses are verified. The rows after it go unused. */
#include "engine/scheduler_state.h"

latens_status lt_request_emit_masks(const lt_request *request, lt_part *part, lt_step *step,
                                    latens_error *error) {
    if (!request->matcher || !part->generates)
        return LATENS_OK;
    size_t words = lt_matcher_mask_words(request->matcher), first = step->masks.count / words;
    part->first_mask_word = step->masks.count;
    part->mask_words = (size_t)(1 + part->guesses) * words;
    if (!LT_VEC_RESERVE(&step->masks, step->masks.count + part->mask_words))
        return LT_FAIL_MEMORY(error);
    step->masks.count += part->mask_words;
    lt_step_draw *draws = step->draws.items + part->first_draw + part->draw_count - 1;
    for (int i = 0; i <= part->guesses; i++)
        draws[i].draw.mask = (int32_t)first + i + 1;
    return LATENS_OK;
}

/* In a pipeline no request is in two steps at once. */
bool lt_scheduler_can_write_masks(const lt_scheduler *scheduler) {
    return scheduler->limits.stages > 1 || scheduler->stats.steps - scheduler->steps_completed == 1;
}

typedef struct mask_job {
    const lt_part *parts;
    uint32_t *masks;
} mask_job;

/* Rows whose draw will be ignored allow every token. */
static void write_masks_of_part(const void *argument, int task, int thread) {
    (void)thread;
    const mask_job *job = argument;
    const lt_part *part = &job->parts[task];
    const lt_request *request = part->request;
    uint32_t *masks = job->masks + part->first_mask_word;
    size_t written = 0;
    if (part->mask_words && request)
        written = (size_t)lt_matcher_masks(request->matcher, request->drafts, part->guesses, masks) *
                  lt_matcher_mask_words(request->matcher);
    memset(masks + written, 0xff, (part->mask_words - written) * sizeof *masks);
}

void lt_scheduler_write_masks(const lt_scheduler *scheduler, lt_step *step, lt_thread_pool *threads) {
    const lt_flight *flight = &scheduler->flights[lt_lane_of(scheduler, scheduler->stats.steps - 1)];
    lt_thread_pool_run(threads, (int)flight->parts.count, write_masks_of_part,
                       &(mask_job){flight->parts.items, step->masks.items});
}
