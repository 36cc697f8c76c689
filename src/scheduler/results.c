/* Reading a step's results. */
#include "scheduler/drafts.h"
#include "scheduler/pool.h"
#include "scheduler/sequences.h"

#include <stdlib.h>

/* Copies a borrowed prompt into memory that the sequence owns, with room for a short reply. */
static latens_status own_tokens(lt_sequence *sequence, latens_error *error) {
    size_t count = sequence->tokens.count, capacity = count + 1024;
    if (sequence->tokens.capacity)
        return LATENS_OK;
    int32_t *copy = malloc(capacity * sizeof *copy);
    if (!copy)
        return LT_FAIL_MEMORY(error);
    sequence->tokens.items = memcpy(copy, sequence->tokens.items, count * sizeof *copy);
    sequence->tokens.capacity = capacity;
    return LATENS_OK;
}

/* Appends a generated token, and says so in `update`. */
static latens_status take_token(lt_scheduler *scheduler, lt_sequence *sequence, const latens_logprobs *result,
                                lt_sequence_update *update, latens_error *error) {
    int32_t token = result->token;
    update->token = result;
    update->at_length = (int32_t)sequence->tokens.count == sequence->final_length;
    update->more = sequence->taken < sequence->accepted;
    LT_TRY(own_tokens(sequence, error));
    LT_PUSH(&sequence->tokens, token);
    scheduler->stats.generated_tokens++;
    const lt_node *node = sequence->lease.node;
    if (node && node->children.count && !lt_node_child(node, token)) /* the reply parts from an earlier one */
        lt_lease_keep_checkpoint(&scheduler->cache, &sequence->lease, LT_CHECKPOINT_FORK);
    return LATENS_OK;
}

/* Commits a request's newest token: the known one of its run, or the draft token number `taken`, from 1. */
static latens_status commit_newest(lt_scheduler *scheduler, lt_sequence *sequence, latens_error *error) {
    int32_t end = (int32_t)sequence->tokens.count;
    return lt_lease_commit_run(&scheduler->cache, &sequence->lease, sequence->tokens.items, end,
                               sequence->taken, sequence->scheduled > end, error);
}

static latens_status complete_part(lt_scheduler *scheduler, const lt_scheduled_sequence *scheduled,
                                   const latens_logprobs *results, lt_sequence_update *update,
                                   latens_error *error) {
    lt_sequence *sequence = scheduled->sequence;
    *update = (lt_sequence_update){.user = sequence->user};
    for (int32_t i = 0; i < scheduled->sample_count; i++)
        update->not_finite |= results[i].token == LT_TOKEN_NOT_FINITE;
    if (update->not_finite)
        return LATENS_OK;
    LT_TRY(scheduler->limits.drafts && scheduled->generates
               ? commit_newest(scheduler, sequence, error)
               : lt_lease_commit(&scheduler->cache, &sequence->lease, sequence->tokens.items, scheduled->end,
                                 error));
    lt_sequence_offer(scheduler, sequence, false);
    update->scores = scheduled->score_count ? results : NULL;
    update->score_count = scheduled->score_count;
    sequence->scored += scheduled->score_count;
    update->at_length = scheduled->end == sequence->final_length;
    return scheduled->generates
               ? take_token(scheduler, sequence, &results[scheduled->sample_count - 1], update, error)
               : LATENS_OK;
}

static void find_logits(const lt_scheduler *scheduler, const lt_in_flight_step *step,
                        const lt_scheduled_sequence *scheduled, const latens_logprobs *results,
                        lt_sequence_update *update) {
    int64_t vocab = scheduler->limits.vocab;
    const float *row = (const float *)(results + step->samples + (int64_t)step->plans * step->drafts) +
                       scheduled->first_logit_row * vocab;
    if (update->scores && lt_needs_logits(scheduled->sequence->prompt_logprobs)) {
        update->score_logits = row;
        row += update->score_count * vocab;
    }
    if (update->token && lt_needs_logits(scheduled->sequence->logprobs))
        update->token_logits = row;
}

latens_status lt_scheduler_complete(lt_scheduler *scheduler, const latens_logprobs *results,
                                    lt_sequence_update **updates, size_t *update_count, latens_error *error) {
    *updates = scheduler->updates;
    *update_count = 0;
    if (scheduler->steps_completed == scheduler->stats.steps)
        return LT_FAIL(error, LATENS_INTERNAL, "no step is in flight");
    size_t step_buffer = lt_step_buffer_of(scheduler, scheduler->steps_completed++);
    lt_in_flight_step *pending_step = &scheduler->pending_steps[step_buffer];
    for (size_t i = 0; i < pending_step->scheduled_sequences.count; i++) {
        lt_scheduled_sequence *scheduled = &pending_step->scheduled_sequences.items[i];
        lt_sequence *sequence = scheduled->sequence;
        if (!sequence)
            continue;
        lt_sequence_update *update = &scheduler->updates[*update_count];
        sequence->scheduled_sequences[step_buffer] = -1;
        if (scheduled->continues)
            scheduled->end = (int32_t)sequence->tokens.count;
        if (scheduler->limits.drafts && scheduled->generates)
            lt_sequence_read_draft_tokens(scheduler, pending_step, scheduled, results);
        LT_TRY(complete_part(scheduler, scheduled, results + scheduled->first_sample, update, error));
        find_logits(scheduler, pending_step, scheduled, results, update);
        bool ended = update->at_length || update->not_finite;
        if (ended)
            lt_sequence_stop(scheduler, sequence, LT_ENDED);
        *update_count += ended || update->token || update->score_count;
    }
    pending_step->scheduled_sequences.count = 0;
    return LATENS_OK;
}

latens_status lt_scheduler_accept(lt_scheduler *scheduler, lt_sequence *sequence, lt_sequence_update *update,
                                  latens_error *error) {
    const latens_logprobs *result = update->token + 1;
    *update =
        (lt_sequence_update){.user = sequence->user, .not_finite = result->token == LT_TOKEN_NOT_FINITE};
    if (!update->not_finite) {
        sequence->scheduled++;
        sequence->taken++;
        LT_TRY(commit_newest(scheduler, sequence, error));
        lt_sequence_offer(scheduler, sequence, false);
        LT_TRY(take_token(scheduler, sequence, result, update, error));
    }
    if (update->at_length || update->not_finite)
        lt_sequence_stop(scheduler, sequence, LT_ENDED);
    return LATENS_OK;
}
