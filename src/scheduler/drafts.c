/* Draft tokens ride behind a request's one known token, and nothing of them is kept until they have been
 * accepted: their rows lie past the committed end, and their states in speculative state slots. Drafting is
 * never worth a preemption, so a request that finds no memory for it does without.
 *
 * A request's next step need not wait for that verdict. It *continues* the step in flight: the device fills
 * in where it starts and what the drafter has proposed (kernels/inputs.h), and memory is reserved as if every
 * draft token in flight were accepted. Meanwhile `scheduled` counts as if none were. */
#include "scheduler/drafts.h"

/* Fills sequence->lookup with what an n-gram match says comes after the known tokens: for the step in flight
 * to generate, and then for the next to verify. */
static bool look_up(const lt_scheduler *scheduler, lt_sequence *sequence) {
    const lt_drafter_traits *drafter = &scheduler->drafter;
    int pending = lt_sequence_is_sampling(sequence) ? 1 + sequence->unverified : 0;
    return drafter->lookup_min &&
           lt_ngram_propose(&sequence->ngram, sequence->tokens.items, (int32_t)sequence->tokens.count,
                            drafter->lookup_min, drafter->lookup_max, sequence->lookup,
                            pending + scheduler->limits.drafts);
}

/* A step that continues takes all its draft tokens even near the end of the reply, where the device ignores
 * some, so that a batch keeps one shape. */
int32_t lt_sequence_take_draft_tokens(lt_scheduler *scheduler, lt_sequence *sequence, int32_t chosen,
                                      int32_t most) {
    int32_t known = sequence->scheduled + 1, proposed = LT_MIN(sequence->proposed, chosen);
    bool continues = lt_sequence_is_sampling(sequence);
    if (known <= sequence->prompt_count || lt_needs_logits(sequence->logprobs))
        return 0;
    bool found = (chosen || scheduler->draft_lengths.rule.adaptive) && look_up(scheduler, sequence);
    int32_t count = !found ? proposed : scheduler->limits.proposals ? scheduler->limits.drafts : chosen;
    count = LT_MIN(count, continues ? most : LT_MIN(most, sequence->final_length - known));
    if (count <= 0 || !lt_lease_reserve_speculative(&scheduler->cache, &sequence->lease,
                                                    lt_sequence_reach(sequence, 1 + count), count))
        return 0;
    if (found && !continues)
        memcpy(sequence->drafts, sequence->lookup, sizeof sequence->drafts);
    sequence->has_lookup = found;
    return sequence->draft_tokens = count;
}

int32_t lt_sequence_reserve_for_drafter(lt_scheduler *scheduler, lt_sequence *sequence, int32_t drafts,
                                        lt_lease_step *part) {
    const lt_drafter_traits *drafter = &scheduler->drafter;
    int32_t limit = LT_MIN(part->limit + LT_MAX(drafts, drafter->block_rows), sequence->final_length);
    if (!drafts || !lt_lease_reserve_speculative(&scheduler->cache, &sequence->lease, limit,
                                                 sequence->draft_tokens + drafter->scratch_states))
        return 0;
    part->limit = limit;
    part->scratch_count = drafter->scratch_states;
    return limit;
}

static latens_status emit_checks(const lt_sequence *sequence, const lt_scheduled_sequence *scheduled,
                                 lt_step *step, latens_error *error) {
    int32_t count = scheduled->draft_tokens;
    step->samples.items[step->samples.count - 1].sample.draft_tokens = count;
    for (int32_t i = 0; i < count; i++) {
        lt_sample_request check = {.batch_slot = sequence->batch_slot,
                                   .position = scheduled->end + i + 1,
                                   .given = -1,
                                   .top_count = sequence->logprobs,
                                   .draft_tokens = count,
                                   .drafted = i + 1,
                                   .input = scheduled->continues ? 0 : sequence->drafts[i]};
        LT_PUSH(&step->samples, (lt_step_sample){.token = (int32_t)step->tokens.count, .sample = check});
        LT_PUSH(&step->tokens, check.input);
    }
    return LATENS_OK;
}

latens_status lt_sequence_emit_draft_tokens(lt_sequence *sequence, lt_scheduled_sequence *scheduled,
                                            const lt_lease_step *part, lt_step *step, latens_error *error) {
    lt_step_sequence *entry = &step->sequences.items[step->sequences.count - 1];
    scheduled->draft_tokens = entry->draft_tokens = sequence->draft_tokens;
    scheduled->has_lookup = sequence->has_lookup;
    scheduled->proposed = entry->proposed = sequence->proposed;
    entry->looked_up = sequence->has_lookup && !scheduled->continues;
    entry->lookup = sequence->has_lookup && scheduled->continues ? (int32_t)step->lookup_tokens.count : -1;
    for (int32_t i = 0; entry->lookup >= 0 && i < 1 + sequence->unverified + sequence->draft_tokens; i++)
        LT_PUSH(&step->lookup_tokens, sequence->lookup[i]);
    LT_TRY(emit_checks(sequence, scheduled, step, error));
    sequence->unverified = sequence->draft_tokens;
    sequence->proposed = scheduled->draft_limit ? step->drafts : 0;
    sequence->draft_tokens = 0;
    sequence->has_lookup = false;
    if (!scheduled->draft_limit)
        return LATENS_OK;
    scheduled->plan = (int32_t)step->plans.count;
    LT_PUSH(&step->plans, (lt_draft_plan){.last_sample = (int32_t)step->samples.count - 1,
                                          .limit = scheduled->draft_limit,
                                          .scratch_slots = {part->scratch_slots[0], part->scratch_slots[1]}});
    return LATENS_OK;
}

/* Counts draft tokens for the statistics, leaving out padding and those past the end of the reply. */
static void count_run(lt_scheduler *scheduler, const lt_scheduled_sequence *scheduled, int32_t accepted) {
    latens_stats *stats = &scheduler->stats;
    int32_t drafted = scheduled->has_lookup ? scheduled->draft_tokens
                                            : LT_MIN(scheduled->draft_tokens, scheduled->proposed);
    drafted = LT_MIN(drafted, scheduled->sequence->final_length - scheduled->end);
    accepted = LT_MIN(accepted, drafted);
    for (int32_t i = 0; i < accepted; i++)
        stats->drafts_accepted_at[i]++;
    stats->drafts += drafted > 0;
    stats->draft_tokens += (uint64_t)drafted;
    stats->draft_tokens_accepted += (uint64_t)accepted;
    if (!scheduled->has_lookup)
        lt_draft_lengths_count(&scheduler->draft_lengths, drafted, accepted);
}

/* The request's part of the step after the one that is being completed, or NULL. */
static lt_scheduled_sequence *next_part(const lt_scheduler *scheduler, const lt_sequence *sequence) {
    size_t step_buffer = lt_step_buffer_of(scheduler, scheduler->steps_completed);
    int32_t index = sequence->scheduled_sequences[step_buffer];
    return index < 0 ? NULL : &scheduler->pending_steps[step_buffer].scheduled_sequences.items[index];
}

/* Repeats on the host what lt_resolve_sequence has done on the device, since the next step's masks need that
 * step's draft tokens. */
static void settle_lookup(lt_sequence *sequence, lt_scheduled_sequence *next,
                          const latens_logprobs *generated) {
    int32_t count = 1 + sequence->accepted;
    for (int32_t i = 0; i < count; i++)
        next->has_lookup &= generated[i].token == sequence->lookup[i];
    if (next->has_lookup)
        memcpy(sequence->drafts, sequence->lookup + count, sizeof sequence->drafts);
}

void lt_sequence_read_draft_tokens(lt_scheduler *scheduler, const lt_in_flight_step *pending_step,
                                   const lt_scheduled_sequence *scheduled, const latens_logprobs *results) {
    lt_sequence *sequence = scheduled->sequence;
    const latens_logprobs *checks = results + scheduled->first_sample + scheduled->sample_count;
    sequence->accepted = sequence->taken = 0;
    while (sequence->accepted < scheduled->draft_tokens &&
           checks[sequence->accepted].token != LT_TOKEN_REJECTED)
        sequence->accepted++;
    count_run(scheduler, scheduled, sequence->accepted);

    const latens_logprobs *proposals = results + pending_step->samples + scheduled->plan;
    for (int64_t i = 0; i < scheduler->limits.drafts; i++)
        sequence->drafts[i] = scheduled->draft_limit && i < pending_step->drafts
                                  ? LT_MAX(proposals[i * pending_step->plans].token, 0)
                                  : 0;
    lt_scheduled_sequence *next = next_part(scheduler, sequence);
    if (!next)
        sequence->unverified = 0;
    else if (next->has_lookup)
        settle_lookup(sequence, next, checks - 1);
}

int32_t lt_step_even_drafts(const lt_step *step) {
    size_t sequences = step->sequences.count;
    if (!sequences || step->pool.copies.count || step->plans.count != (step->drafts ? sequences : 0))
        return -1;
    for (size_t s = 0; s < sequences; s++)
        if (step->sequences.items[s].draft_tokens != step->drafts ||
            step->sequences.items[s].count != 1 + step->drafts)
            return -1;
    return step->drafts;
}

void lt_scheduler_time_step(lt_scheduler *scheduler, double seconds) {
    const lt_in_flight_step *oldest =
        &scheduler->pending_steps[lt_step_buffer_of(scheduler, scheduler->steps_completed)];
    if (scheduler->limits.proposals && oldest->even_drafts >= 0 && seconds > 0)
        lt_draft_lengths_time(&scheduler->draft_lengths, (int)oldest->scheduled_sequences.count,
                              oldest->even_drafts, seconds);
}
