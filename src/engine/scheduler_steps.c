/* Writing a request's part of a step, and reading its results. */
#include "engine/scheduler_state.h"

#include <stdlib.h>

static latens_status emit_seating(lt_request *request, lt_step *step, latens_error *error) {
    LT_PUSH(&step->seatings, (lt_seating){.seat = request->seat, .prompt_count = request->prompt_count});
    lt_seating *seating = &step->seatings.items[step->seatings.count - 1];
    seating->sampling = calloc(1, sizeof *seating->sampling);
    if (!seating->sampling)
        return LT_FAIL_MEMORY(error);
    memcpy(seating->sampling, request->sampling, lt_sampling_bytes(request->sampling));
    if (lt_has_penalties(seating->sampling)) {
        size_t bytes = request->tokens.count * sizeof *seating->history;
        seating->history = malloc(bytes);
        if (!seating->history)
            return LT_FAIL_MEMORY(error);
        memcpy(seating->history, request->tokens.items, bytes);
        seating->history_count = (int32_t)request->tokens.count;
    }
    request->seated = true;
    if (request->first_scheduled == 0)
        request->first_scheduled = lt_now();
    return LATENS_OK;
}

/* Entries behind the window stay as they were, since no kernel looks them up. */
static latens_status emit_panes(const lt_scheduler *scheduler, lt_request *request, int32_t end,
                                lt_step *step, latens_error *error) {
    const lt_bundles *panes = &scheduler->cache.memory.panes;
    lt_window window = scheduler->cache.tree.window;
    lt_lease *lease = &request->lease;
    int32_t *sent = &lease->panes_sent;
    for (*sent = LT_MAX(*sent, lease->stretch.first); *sent < lt_window_end(window, end); ++*sent) {
        const int32_t *pages = lt_bundle_pages(panes, lt_stretch_pane(&lease->stretch, *sent));
        for (int i = 0; i < panes->size; i++) {
            int32_t table = (int32_t)lt_page_table_at(&scheduler->limits, 1 + i, request->seat);
            LT_PUSH(&step->page_changes, (lt_table_change){table + *sent, pages[i]});
        }
    }
    for (int i = 0; i < panes->size && !request->seated && lease->source_pane >= 0; i++) {
        int32_t own = lt_stretch_pane(&lease->stretch, request->resumed / window.pane_tokens);
        LT_PUSH(&step->copies, (lt_page_copy){lt_bundle_pages(panes, lease->source_pane)[i],
                                              lt_bundle_pages(panes, own)[i]});
    }
    return LATENS_OK;
}

static latens_status emit_pages(const lt_scheduler *scheduler, lt_request *request, int32_t end,
                                lt_step *step, latens_error *error) {
    lt_lease *lease = &request->lease;
    int page_tokens = scheduler->cache.tree.page_tokens;
    int32_t table = (int32_t)lt_page_table_at(&scheduler->limits, 0, request->seat);
    for (; lease->pages_sent * page_tokens < end; lease->pages_sent++)
        LT_PUSH(&step->page_changes,
                (lt_table_change){table + lease->pages_sent, lease->pages.items[lease->pages_sent]});
    if (!request->seated && lease->copy_source >= 0)
        LT_PUSH(&step->copies,
                (lt_page_copy){lease->copy_source, lease->pages.items[request->resumed / page_tokens]});
    return lt_cache_has_window(&scheduler->cache) ? emit_panes(scheduler, request, end, step, error)
                                                  : LATENS_OK;
}

latens_status lt_emit_slot_pages(const lt_pages *memory, int32_t slot, lt_step *step, latens_error *error) {
    const int32_t *pages = lt_bundle_pages(&memory->slots, slot);
    for (int piece = 0; piece < memory->slots.size; piece++)
        LT_PUSH(&step->slot_changes, (lt_table_change){slot * memory->slots.size + piece, pages[piece]});
    return LATENS_OK;
}

static latens_status mark_intervals(const lt_scheduler *scheduler, lt_request *request, latens_error *error) {
    int32_t start = request->scheduled, end = start + request->chunk;
    int64_t interval = scheduler->retention_interval;
    for (int64_t at = interval ? lt_round_up(start + 1, interval) : INT64_MAX; at <= end; at += interval)
        LT_TRY(lt_lease_mark(&scheduler->cache, &request->lease, (int32_t)at, LT_CHECKPOINT_PERIODIC, error));
    return LATENS_OK;
}

/* The token at position p is the step's number `offset + p`. A snapshot that finds no room is left out. */
static latens_status emit_saves(lt_scheduler *scheduler, lt_request *request, int32_t offset, lt_step *step,
                                latens_error *error) {
    lt_cache *cache = &scheduler->cache;
    lt_lease *lease = &request->lease;
    int32_t start = request->scheduled, end = start + request->chunk;
    for (size_t i = 0; i < lease->marks.count && lease->node; i++) {
        lt_state *snapshot = &lease->marks.items[i].state;
        if (snapshot->position == end) {
            snapshot->slot = lease->spare.slot;
            lt_slot_hold(&cache->memory, snapshot->slot, LT_HELD_BY_REQUEST);
        } else if (snapshot->position > start && snapshot->position < end) {
            snapshot->slot = lt_cache_take_slot(cache);
            if (snapshot->slot < 0)
                continue;
            LT_TRY(lt_emit_slot_pages(&cache->memory, snapshot->slot, step, error));
            LT_PUSH(&step->saves, (lt_state_save){offset + snapshot->position - 1, snapshot->slot});
        }
    }

    lt_state written = {lease->spare.slot, end};
    if (lease->spare.position < 0)
        LT_TRY(lt_emit_slot_pages(&cache->memory, written.slot, step, error));
    LT_PUSH(&step->saves, (lt_state_save){offset + end - 1, written.slot});
    lease->spare = lease->state;
    lease->state = written;
    return LATENS_OK;
}

static latens_status emit_draws(const lt_request *request, int32_t offset, lt_part *part, lt_step *step,
                                latens_error *error) {
    const int32_t *tokens = request->tokens.items;
    int32_t scores_end = LT_MIN(part->end, request->prompt_count - 1);
    part->first_draw = (int32_t)step->draws.count;
    for (int32_t at = LT_MAX(request->scheduled, request->scored); at < scores_end; at++) {
        lt_draw score = {request->seat, at + 1, tokens[at + 1], request->prompt_logprobs};
        LT_PUSH(&step->draws, (lt_step_draw){offset + at, score});
        part->score_count++;
    }
    if (!part->score_count || scores_end < part->end) {
        /* Where no token is wanted, the logits still tell whether the chunk's rows are fit to be shared. */
        lt_draw last = {request->seat, part->end, .given = part->generates ? -1 : 0,
                        .top_count = part->generates ? request->logprobs : -1};
        LT_PUSH(&step->draws, (lt_step_draw){offset + part->end - 1, last});
    }
    part->draw_count = (int32_t)step->draws.count - part->first_draw;
    return LATENS_OK;
}

latens_status lt_request_emit(lt_scheduler *scheduler, lt_request *request, lt_step *step,
                              latens_error *error) {
    int32_t start = request->scheduled, offset = (int32_t)step->tokens.count - start;
    lt_part part = {.request = request, .end = start + request->chunk};
    part.generates = request->max_tokens > 0 && part.end >= (int32_t)request->tokens.count;
    int32_t end = part.end + request->guesses;
    part.draft_limit = part.generates ? lt_request_reserve_for_drafter(scheduler, request, end) : 0;
    LT_TRY(emit_pages(scheduler, request, LT_MAX(end, part.draft_limit), step, error));
    LT_TRY(lt_request_emit_restore(scheduler, request, step, error));
    if (!request->seated)
        LT_TRY(emit_seating(request, step, error));
    int32_t resume_slot = start ? request->lease.state.slot : -1;
    LT_PUSH(&step->sequences, (lt_step_sequence){request->seat, start, end - start, resume_slot,
                                                 request->repeats, request->guesses});
    for (int32_t at = start; at < part.end; at++)
        LT_PUSH(&step->tokens,
                at < (int32_t)request->tokens.count ? request->tokens.items[at] : ~request->seat);
    if (lt_cache_has_checkpoints(&scheduler->cache))
        LT_TRY(mark_intervals(scheduler, request, error));
    if (lt_cache_has_states(&scheduler->cache))
        LT_TRY(emit_saves(scheduler, request, offset, step, error));
    LT_TRY(emit_draws(request, offset, &part, step, error));
    LT_TRY(lt_request_emit_guesses(scheduler, request, &part, step, error));
    LT_TRY(lt_request_emit_masks(request, &part, step, error));

    size_t lane = lt_lane_of(scheduler, scheduler->stats.steps);
    lt_flight *flight = &scheduler->flights[lane];
    LT_PUSH(&flight->parts, part);
    flight->draws = (int32_t)step->draws.count;
    flight->plans = (int32_t)step->plans.count;
    request->parts[lane] = (int32_t)flight->parts.count - 1;
    request->repeats = false;
    request->scheduled = part.end;
    return LATENS_OK;
}

latens_status lt_request_take_token(lt_scheduler *scheduler, lt_request *request,
                                    const latens_logprobs *result, lt_request_update *update,
                                    latens_error *error) {
    int32_t token = result->token;
    update->token = result;
    update->at_length = (int32_t)request->tokens.count == request->final_length;
    update->more = request->taken < request->accepted;
    LT_PUSH(&request->tokens, token);
    scheduler->stats.generated_tokens++;
    const lt_node *node = request->lease.node;
    if (node && node->children.count && !lt_node_child(node, token)) /* the reply parts from an earlier one */
        lt_lease_keep_state(&scheduler->cache, &request->lease, LT_CHECKPOINT_FORK);
    return LATENS_OK;
}

static latens_status complete_part(lt_scheduler *scheduler, const lt_part *part,
                                   const latens_logprobs *results, lt_request_update *update,
                                   latens_error *error) {
    lt_request *request = part->request;
    *update = (lt_request_update){.user = request->user};
    for (int32_t i = 0; i < part->draw_count; i++)
        update->not_finite |= results[i].token == LT_TOKEN_NOT_FINITE;
    if (update->not_finite)
        return LATENS_OK;
    LT_TRY(lt_lease_publish(&scheduler->cache, &request->lease, request->tokens.items, part->end, error));
    lt_request_offer(scheduler, request, false);
    lt_lease_slide(&scheduler->cache, &request->lease, part->end);
    update->scores = part->score_count ? results : NULL;
    update->score_count = part->score_count;
    request->scored += part->score_count;
    update->at_length = part->end == request->final_length;
    return part->generates
               ? lt_request_take_token(scheduler, request, &results[part->draw_count - 1], update, error)
               : LATENS_OK;
}

latens_status lt_scheduler_complete(lt_scheduler *scheduler, const latens_logprobs *results,
                                    lt_request_update **updates, size_t *update_count, latens_error *error) {
    *updates = scheduler->updates;
    *update_count = 0;
    if (scheduler->steps_completed == scheduler->stats.steps)
        return LT_FAIL(error, LATENS_INTERNAL, "no step is in flight");
    size_t lane = lt_lane_of(scheduler, scheduler->steps_completed++);
    lt_flight *flight = &scheduler->flights[lane];
    for (size_t i = 0; i < flight->parts.count; i++) {
        const lt_part *part = &flight->parts.items[i];
        lt_request *request = part->request;
        if (!request)
            continue;
        lt_request_update *update = &scheduler->updates[*update_count];
        request->parts[lane] = -1;
        if (scheduler->limits.drafts)
            lt_request_read_guesses(scheduler, flight, part, results);
        LT_TRY(complete_part(scheduler, part, results + part->first_draw, update, error));
        bool ended = update->at_length || update->not_finite;
        if (ended)
            lt_request_stop(scheduler, request, LT_ENDED);
        *update_count += ended || update->token || update->score_count;
    }
    flight->parts.count = 0;
    return LATENS_OK;
}
