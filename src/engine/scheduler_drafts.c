/* A request's guesses. They ride behind its one known token, and nothing of them is kept until they have been
 * accepted: their rows lie past the published end, and their states in trial slots. Guessing is never worth a
 * preemption, so a request that finds no memory for it does without. */
#include "engine/scheduler_state.h"

static bool drafts_on_device(const lt_scheduler *scheduler) {
    return scheduler->limits.drafts && !scheduler->drafter.lookup_min;
}

static int scratch_slots(const lt_scheduler *scheduler) {
    return scheduler->drafter.has_states ? 2 : 0;
}

int32_t lt_request_take_guesses(lt_scheduler *scheduler, lt_request *request, int32_t most) {
    const lt_drafter_traits *drafter = &scheduler->drafter;
    int32_t known = request->scheduled + 1;
    if (known != (int32_t)request->tokens.count || known <= request->prompt_count)
        return 0;
    if (drafter->lookup_min &&
        lt_lookup_guess(&request->lookup, request->tokens.items, known, drafter->lookup_min,
                        drafter->lookup_max, request->drafts, scheduler->limits.drafts))
        request->draft_count = scheduler->limits.drafts;
    int32_t count = LT_MIN(LT_MIN(request->draft_count, most), request->final_length - known);
    if (count && lt_lease_reserve_trials(&scheduler->cache, &request->lease, known + count, count))
        request->guesses = count;
    return request->guesses;
}

int32_t lt_request_reserve_for_drafter(lt_scheduler *scheduler, lt_request *request, int32_t end) {
    int32_t limit =
        LT_MIN(end + scheduler->limits.drafts + scheduler->drafter.spare_rows, request->final_length);
    bool reserved =
        drafts_on_device(scheduler) && lt_lease_reserve_trials(&scheduler->cache, &request->lease, limit,
                                                               request->guesses + scratch_slots(scheduler));
    return reserved ? limit : 0;
}

/* The trial's slot, which the runner then knows. */
static latens_status use_trial(const lt_scheduler *scheduler, lt_state *trial, lt_step *step, int32_t *slot,
                               latens_error *error) {
    if (trial->position < 0)
        LT_TRY(lt_emit_slot_pages(&scheduler->cache.memory, trial->slot, step, error));
    trial->position = 0;
    *slot = trial->slot;
    return LATENS_OK;
}

latens_status lt_request_emit_guesses(const lt_scheduler *scheduler, lt_request *request, lt_part *part,
                                      lt_step *step, latens_error *error) {
    lt_state *trials = request->lease.trials;
    int32_t count = part->guesses = request->guesses;
    if (count)
        step->draws.items[step->draws.count - 1].draw.guesses = count;
    for (int32_t i = 0; i < count; i++) {
        lt_state_save save = {(int32_t)step->tokens.count};
        lt_draw check = {request->seat, part->end + i + 1, -1, request->logprobs, count,
                         i + 1,         request->drafts[i]};
        LT_PUSH(&step->tokens, request->drafts[i]);
        LT_PUSH(&step->draws, (lt_step_draw){save.token, check});
        if (!lt_cache_has_states(&scheduler->cache))
            continue;
        LT_TRY(use_trial(scheduler, &trials[i], step, &save.slot, error));
        LT_PUSH(&step->saves, save);
    }
    request->guesses = request->draft_count = 0;
    if (!part->draft_limit)
        return LATENS_OK;
    lt_draft_plan plan = {(int32_t)step->draws.count - 1, part->draft_limit, {-1, -1}};
    for (int i = 0; i < scratch_slots(scheduler); i++)
        LT_TRY(use_trial(scheduler, &trials[count + i], step, &plan.scratch_slots[i], error));
    part->plan = (int32_t)step->plans.count;
    LT_PUSH(&step->plans, plan);
    return LATENS_OK;
}

void lt_request_read_guesses(lt_scheduler *scheduler, const lt_flight *flight, const lt_part *part,
                             const latens_logprobs *results) {
    lt_request *request = part->request;
    const latens_logprobs *checks = results + part->first_draw + part->draw_count;
    latens_stats *stats = &scheduler->stats;
    int32_t accepted = 0;
    for (; accepted < part->guesses && checks[accepted].token != LT_TOKEN_REJECTED; accepted++)
        stats->drafts_accepted_at[accepted]++;
    stats->drafts += part->guesses > 0;
    stats->draft_tokens += (uint64_t)part->guesses;
    stats->draft_tokens_accepted += (uint64_t)accepted;
    request->accepted = accepted;
    request->taken = 0;

    if (part->draft_limit)
        request->draft_count = LT_MIN(scheduler->limits.drafts, part->draft_limit - (part->end + accepted));
    for (int32_t i = 0; i < request->draft_count; i++)
        request->drafts[i] = LT_MAX(results[flight->draws + i * flight->plans + part->plan].token, 0);
}

latens_status lt_scheduler_accept(lt_scheduler *scheduler, lt_request *request, lt_request_update *update,
                                  latens_error *error) {
    lt_cache *cache = &scheduler->cache;
    const latens_logprobs *result = update->token + 1;
    *update = (lt_request_update){request->user, .not_finite = result->token == LT_TOKEN_NOT_FINITE};
    if (!update->not_finite) {
        int32_t end = ++request->scheduled, interval = scheduler->retention_interval;
        lt_lease_accept_trial(cache, &request->lease, request->taken++);
        LT_TRY(lt_lease_publish(cache, &request->lease, request->tokens.items, end, error));
        if (interval && end % interval == 0)
            lt_lease_keep_state(cache, &request->lease, LT_CHECKPOINT_PERIODIC);
        lt_request_offer(scheduler, request, false);
        lt_lease_slide(cache, &request->lease, end);
        LT_TRY(lt_request_take_token(scheduler, request, result, update, error));
    }
    if (update->at_length || update->not_finite)
        lt_request_stop(scheduler, request, LT_ENDED);
    return LATENS_OK;
}
