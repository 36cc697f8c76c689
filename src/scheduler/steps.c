#include "scheduler/steps.h"

#include "cache/short_prefill.h"
#include "scheduler/drafts.h"
#include "scheduler/masks.h"
#include "scheduler/pool.h"

#include <stdlib.h>

static latens_status emit_admission(lt_sequence *sequence, lt_step *step, latens_error *error) {
    LT_PUSH(&step->admissions,
            (lt_admission){.batch_slot = sequence->batch_slot, .prompt_count = sequence->prompt_count});
    lt_admission *admission = &step->admissions.items[step->admissions.count - 1];
    admission->sampling = calloc(1, sizeof *admission->sampling);
    if (!admission->sampling)
        return LT_FAIL_MEMORY(error);
    memcpy(admission->sampling, sequence->sampling, lt_sampling_bytes(sequence->sampling));
    if (lt_has_penalties(admission->sampling)) {
        size_t bytes = sequence->tokens.count * sizeof *admission->history;
        admission->history = malloc(bytes);
        if (!admission->history)
            return LT_FAIL_MEMORY(error);
        memcpy(admission->history, sequence->tokens.items, bytes);
        admission->history_count = (int32_t)sequence->tokens.count;
    }
    sequence->announced = true;
    if (sequence->first_scheduled == 0)
        sequence->first_scheduled = lt_now();
    return LATENS_OK;
}

static latens_status emit_sample(lt_step_sample sample, lt_step *step, latens_error *error) {
    if (lt_needs_logits(sample.sample.top_count)) {
        LT_PUSH(&step->logit_rows, (int32_t)step->samples.count);
        sample.sample.top_count = 0;
    }
    LT_PUSH(&step->samples, sample);
    return LATENS_OK;
}

/* The token at position p is the step's number `offset + p`. */
static latens_status emit_samples(const lt_sequence *sequence, int32_t offset,
                                  lt_scheduled_sequence *scheduled, lt_step *step, latens_error *error) {
    const int32_t *tokens = sequence->tokens.items;
    int32_t scores_end = LT_MIN(scheduled->end, sequence->prompt_count - 1);
    scheduled->first_sample = (int32_t)step->samples.count;
    scheduled->first_logit_row = (int32_t)step->logit_rows.count;
    for (int32_t at = LT_MAX(sequence->scheduled, sequence->scored); at < scores_end; at++) {
        lt_sample_request score = {sequence->batch_slot, at + 1, tokens[at + 1], sequence->prompt_logprobs};
        LT_TRY(emit_sample((lt_step_sample){offset + at, score}, step, error));
        scheduled->score_count++;
    }
    if (!scheduled->score_count || scores_end < scheduled->end) {
        /* Where no token is wanted, the logits still tell whether the chunk's rows are fit to be shared. */
        lt_sample_request last = {sequence->batch_slot, scheduled->end,
                                  .given = scheduled->generates ? -1 : 0,
                                  .top_count = scheduled->generates ? sequence->logprobs : -1};
        LT_TRY(emit_sample((lt_step_sample){offset + scheduled->end - 1, last}, step, error));
    }
    scheduled->sample_count = (int32_t)step->samples.count - scheduled->first_sample;
    return LATENS_OK;
}

latens_status lt_sequence_emit(lt_scheduler *scheduler, lt_sequence *sequence, lt_step *step,
                               latens_error *error) {
    int32_t start = sequence->scheduled, offset = (int32_t)step->tokens.count - start;
    lt_scheduled_sequence scheduled = {.sequence = sequence, .end = start + sequence->chunk};
    scheduled.generates = sequence->max_tokens > 0 && scheduled.end >= (int32_t)sequence->tokens.count;
    scheduled.continues =
        lt_sequence_is_sampling(sequence) && (sequence->unverified || sequence->draft_tokens);
    int32_t count = sequence->chunk + sequence->draft_tokens, limit = lt_sequence_reach(sequence, count);
    bool restarts = !start || (sequence->repeats && !sequence->announced);
    lt_lease_step part = {.start = start,
                          .end = scheduled.end,
                          .draft_tokens = sequence->draft_tokens,
                          .continues = scheduled.continues,
                          .limit = limit,
                          .first_token = (int32_t)step->tokens.count,
                          .table_start =
                              (int32_t)lt_page_table_at(&scheduler->limits, 0, sequence->batch_slot),
                          .table_stride = (int32_t)lt_page_table_at(&scheduler->limits, 1, 0)};
    if (scheduled.generates)
        scheduled.draft_limit = lt_sequence_reserve_for_drafter(scheduler, sequence, step->drafts, &part);
    if (!sequence->announced) {
        LT_TRY(lt_sequence_restore(scheduler, sequence, error));
        LT_TRY(emit_admission(sequence, step, error));
    }
    LT_TRY(lt_lease_schedule(&scheduler->cache, &sequence->lease, &part, &step->cache, error));
    int32_t late_start = lt_late_window_start(&scheduler->cache, &sequence->lease, start);
    LT_PUSH(&step->sequences, (lt_step_sequence){.batch_slot = sequence->batch_slot,
                                                 .start = start + sequence->unverified,
                                                 .count = count,
                                                 .first_token = part.first_token,
                                                 .limit = limit,
                                                 .resume_slot = part.resume_slot,
                                                 .repeats = LT_MIN(sequence->repeats, sequence->chunk),
                                                 .skipping = sequence->skipping,
                                                 .late_start = late_start,
                                                 .restarts = restarts,
                                                 .continues = scheduled.continues});
    if (sequence->skipping)
        LT_TRY(lt_lease_skip_late_layers(&scheduler->cache, &sequence->lease,
                                         (lt_window_gap){scheduled.end - sequence->skipping, scheduled.end},
                                         error));
    sequence->skipping = 0;
    for (int32_t at = start; at < scheduled.end; at++)
        LT_PUSH(&step->tokens,
                at < (int32_t)sequence->tokens.count ? sequence->tokens.items[at] : ~sequence->batch_slot);
    LT_TRY(emit_samples(sequence, offset, &scheduled, step, error));
    if (scheduler->limits.drafts)
        LT_TRY(lt_sequence_emit_draft_tokens(sequence, &scheduled, &part, step, error));
    step->sequences.items[step->sequences.count - 1].last_sample = (int32_t)step->samples.count - 1;
    LT_TRY(lt_sequence_emit_masks(sequence, &scheduled, step, error));

    size_t step_buffer = lt_step_buffer_of(scheduler, scheduler->stats.steps);
    lt_in_flight_step *pending_step = &scheduler->pending_steps[step_buffer];
    LT_PUSH(&pending_step->scheduled_sequences, scheduled);
    pending_step->samples = (int32_t)step->samples.count;
    pending_step->plans = (int32_t)step->plans.count;
    pending_step->drafts = step->drafts;
    sequence->scheduled_sequences[step_buffer] = (int32_t)pending_step->scheduled_sequences.count - 1;
    sequence->repeats -= LT_MIN(sequence->repeats, sequence->chunk);
    sequence->scheduled = scheduled.end;
    return LATENS_OK;
}
