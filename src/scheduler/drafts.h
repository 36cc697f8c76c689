/* A request's draft tokens. */
#ifndef LT_SCHEDULER_DRAFTS_H
#define LT_SCHEDULER_DRAFTS_H

#include "scheduler/scheduler_state.h"

/* Sets and returns the number of draft tokens that a decoding request verifies in the step being made. That
 * is at most `most`, and at most `chosen` if they are the drafter's. */
int32_t lt_sequence_take_draft_tokens(lt_scheduler *scheduler, lt_sequence *sequence, int32_t chosen,
                                      int32_t most);

/* Reserves the rows and states that the drafter writes to propose `drafts` tokens, and adds them to `part`.
 * part->limit must so far be the end of the part's draft tokens. Returns the limit of the draft plan, or 0
 * for no plan. */
int32_t lt_sequence_reserve_for_drafter(lt_scheduler *scheduler, lt_sequence *sequence, int32_t drafts,
                                        lt_lease_step *part);

/* Appends the draft tokens and the plan to the part that has just been written. */
latens_status lt_sequence_emit_draft_tokens(lt_sequence *sequence, lt_scheduled_sequence *scheduled,
                                            const lt_lease_step *part, lt_step *step, latens_error *error);

/* Counts the request's accepted draft tokens, and keeps the drafter's new ones. `results` are the whole
 * step's. */
void lt_sequence_read_draft_tokens(lt_scheduler *scheduler, const lt_in_flight_step *pending_step,
                                   const lt_scheduled_sequence *scheduled, const latens_logprobs *results);

/* The number of draft tokens that every request of the step verifies and also has proposed; -1 unless all
 * requests are decodes with the same number. */
int32_t lt_step_even_drafts(const lt_step *step);

#endif
