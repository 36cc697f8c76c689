/* A constrained request's masks. Each depends on the token before it, so the host must have seen that token.
 * It knows the guesses as well, so every row that checks one gets its own mask. A guess that its mask bars
 * has probability zero and falls, whichever way guesses are verified. The rows after it go unused, and stay
 * in the step without masks so that it keeps the shape of its graph. */
#include "engine/scheduler_state.h"

bool lt_scheduler_awaits_token(const lt_scheduler *scheduler) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    for (size_t i = 0; i < running->count && scheduler->limits.stages <= 1; i++)
        if (running->items[i]->matcher &&
            running->items[i]->scheduled >= (int32_t)running->items[i]->tokens.count)
            return true;
    return false;
}

latens_status lt_request_emit_masks(const lt_request *request, const lt_part *part, lt_step *step,
                                    latens_error *error) {
    if (!request->matcher || !part->generates)
        return LATENS_OK;
    size_t words = lt_matcher_mask_words(request->matcher), first = step->masks.count / words;
    if (!LT_VEC_RESERVE(&step->masks, step->masks.count + (size_t)(1 + part->guesses) * words))
        return LT_FAIL_MEMORY(error);
    int count = lt_matcher_masks(request->matcher, request->drafts, part->guesses,
                                 step->masks.items + step->masks.count);
    step->masks.count += (size_t)count * words;
    lt_step_draw *draws = step->draws.items + part->first_draw + part->draw_count - 1;
    for (int i = 0; i < count; i++)
        draws[i].draw.mask = (int32_t)first + i + 1;
    return LATENS_OK;
}
