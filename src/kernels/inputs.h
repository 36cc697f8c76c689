/* The inputs of a forward pass are built on the device, for the target and for a drafter alike. A step that
 * is scheduled while the one before still runs cannot say where a sequence starts, because that depends on
 * how many draft tokens are accepted. So each batch slot's progress stays on the device:
 *
 *     prepare_batch -> target -> sample, verify -> (prepare_batch -> drafter) ... -> record_progress
 *           ^----------------------------------------------------------------------------'
 *
 * The inline functions here are the definitions of both kernels. */
#ifndef LT_KERNELS_INPUTS_H
#define LT_KERNELS_INPUTS_H

#include "kernels/drafting.h"

/* What a batch slot's latest step has left for the next. */
typedef struct lt_slot_progress {
    int32_t position;   /* of the latest token, which has yet to be computed */
    int32_t state_slot; /* the recurrent state before that token */
    int32_t generated_count, generated[1 + LT_MAX_DRAFTS];
    int32_t drafts[LT_MAX_DRAFTS];
} lt_slot_progress;

/* `count` consecutive tokens of one request, which follow the `start` that its caches already hold. */
typedef struct lt_step_sequence {
    int32_t batch_slot, start, count;
    int32_t first_token, last_sample; /* among the step's */
    int32_t limit;                    /* its pages end at this position; later tokens write no rows */
    int32_t resume_slot;              /* the state after `start` tokens, or -1 */
    int32_t repeats;                  /* this many leading tokens have their rows already */
    int32_t draft_tokens;             /* of the tokens, the last ones */
    /* For short prefill: its last tokens that skip the late layers, and the position at which the windows of
     * those layers are cut. */
    int32_t skipping, late_start;
    bool restarts;  /* no hidden vector is kept for the token before `start` */
    bool looked_up; /* the draft tokens are not the drafter's */

    /* If it `continues` a step in flight, its start, resume slot and draft tokens are the batch slot's, and
     * `start` is only the latest that it can be. The drafter has made `proposed` of those. */
    bool continues;
    int32_t proposed;
    /* Unless -1, an n-gram match predicts that step's tokens and what follows them, from this index of the
     * step's lookup tokens. If it is right about the first, the draft tokens are the second. */
    int32_t lookup;
} lt_step_sequence;

/* Row j of a compressor has the `size` positions from shift + j * size on, where an MTP layer's rows begin at
 * `shift`. It lies in the cache row that stands for its last position. With a shift that row is read before
 * its own last position has come, and a prefix hit may lack it. So every pass writes it again, from the
 * state. */
typedef struct lt_pool_layout {
    int size, shift; /* the size is a power of two */
} lt_pool_layout;

LT_INLINE int lt_first_pool_row(lt_pool_layout pools) {
    return (pools.shift + pools.size - 1) / pools.size;
}

/* The rows that are complete before position `end`. */
LT_INLINE int lt_whole_pools(lt_pool_layout pools, int end) {
    return LT_MAX(end - pools.shift, 0) / pools.size;
}

/* The shard's rows that a query sees, if it sees the positions before `end`. */
LT_INLINE lt_visible lt_visible_rows(lt_shard shard, lt_pool_layout pools, int end) {
    int count = lt_whole_pools(pools, end);
    int first = count ? lt_first_pool_row(pools) : pools.size > 1 ? 0 : end;
    lt_visible rows = {lt_shard_length(shard, first), lt_shard_length(shard, first + count)};
    return rows;
}

LT_INLINE int lt_sequence_of_token(const int32_t *query_starts, int sequences, int token) {
    int low = 0, high = sequences - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (query_starts[middle] <= token)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

typedef struct lt_row_group {
    int32_t page_size;
    int32_t row_shift; /* a row stands for 1 << row_shift tokens, and the last of them writes it */
    bool is_window;
} lt_row_group;

typedef struct lt_page_tables {
    const int32_t *pages; /* [groups][batch slots][stride] */
    int stride, group_count;
    int64_t group_stride;
    const lt_row_group *groups;
    lt_shard shard;
} lt_page_tables;

/* What prepare_batch writes. Those marked * the host uploads for the target's pass. */
typedef struct lt_batch_arrays {
    int32_t *ids;            /* [tokens] *, where ~s stands for batch slot s's latest token */
    int32_t *save_slots;     /* [tokens] *, as in lt_kda_args */
    int32_t *positions;      /* [tokens] */
    int32_t *slots;          /* [groups][tokens] */
    lt_visible *visible;     /* [tokens], in positions */
    lt_visible *own_visible; /* [groups][tokens], in the rows of this rank's shard */
    /* [tokens]: where DeepSeek-V4's window ends. That is the token's position, or the last before a draft
     * block whose tokens all see each other. */
    int32_t *window_ends;
    int32_t *hidden_from, *hidden_to;    /* [tokens], as in lt_shift_hidden_args */
    int32_t *query_starts;               /* [sequences + 1] */
    int32_t *own_lengths;                /* [groups][sequences] */
    int32_t *batch_slots, *resume_slots; /* [sequences] */
    /* For a draft pass, [sequences]: the row of the hidden vector before the newest token, among the step's
     * tokens in pass 0 and among the previous pass's after that; and how to sample the next token. */
    int32_t *hidden_rows;
    lt_sample_request *draft_samples;
} lt_batch_arrays;

/* A step, as its kernels see it. */
typedef struct lt_step_arrays {
    int sequence_count, plan_count;
    int drafts; /* that the drafter makes for each plan */
    const lt_step_sequence *sequences;
    const lt_draft_plan *plans;
    const int32_t *lookup_tokens;
    lt_sample_request *samples; /* prepare_batch completes those of sequences that continue */
    const int32_t *sample_tokens, *save_slots;
    latens_logprobs *results;       /* of the samples */
    latens_logprobs *draft_results; /* [drafts][plan_count] */
    lt_slot_progress *progress;     /* [batch slots] */
    const int32_t *latest;          /* [batch slots] */
} lt_step_arrays;

/* What a planned sequence brings to a draft pass: its newest token, and then `masks` times `mask_token`. */
typedef struct lt_draft_block {
    int masks;
    int32_t mask_token;
    bool sees_ahead; /* each of those tokens sees them all */
} lt_draft_block;

typedef struct lt_prepare_batch_args {
    int sequences, tokens;
    lt_step_arrays step;
    lt_page_tables tables;
    int first_visible; /* the position at which the model's rows begin */
    /* Where no state keeps a drafter's hidden vectors, each batch slot has this many slots for those of its
     * latest positions. Otherwise 0. */
    int hidden_slots;
    bool late; /* the batch is for the late layers, and shares `ids` and `save_slots` with the whole one */

    /* A draft pass is for the plans from `first_plan` on, whose newest token is their draft token number
     * `pass`, from 1, or for 0 the target's. */
    bool drafts;
    int first_plan, pass;
    lt_draft_block block;
    lt_batch_arrays to;
} lt_prepare_batch_args;

/* The last sample of a run that verification has not rejected. */
LT_INLINE int lt_last_accepted(const lt_step_arrays *step, int last_sample) {
    while (step->results[last_sample].token == LT_TOKEN_REJECTED)
        last_sample--;
    return last_sample;
}

LT_INLINE int32_t lt_proposed_token(const lt_step_arrays *step, int plan, int index) {
    return LT_MAX(step->draft_results[(int64_t)index * step->plan_count + plan].token, 0);
}

LT_INLINE bool lt_lookup_holds(const int32_t *predicted, const int32_t *generated, int count) {
    for (int i = 0; i < count; i++)
        if (predicted[i] != generated[i])
            return false;
    return true;
}

/* Sequence s of the pass, with all that the host did not know filled in. */
LT_INLINE lt_step_sequence lt_resolve_sequence(const lt_prepare_batch_args *args, int s) {
    const lt_step_arrays *step = &args->step;
    if (args->drafts) {
        const lt_draft_plan *plan = &step->plans[args->first_plan + s];
        int last = lt_last_accepted(step, plan->last_sample), count = 1 + args->block.masks;
        lt_step_sequence sequence = {step->samples[last].batch_slot,
                                     step->samples[last].position + args->pass, count};
        sequence.first_token = s * count;
        sequence.last_sample = last;
        sequence.limit = plan->limit;
        sequence.resume_slot = args->pass ? plan->scratch_slots[(args->pass + 1) % 2]
                                          : step->save_slots[step->sample_tokens[last]];
        return sequence;
    }
    lt_step_sequence sequence = step->sequences[s];
    const lt_slot_progress *progress = &step->progress[sequence.batch_slot];
    sequence.count -= args->late ? sequence.skipping : 0;
    if (sequence.continues) {
        sequence.start = progress->position;
        sequence.resume_slot = progress->state_slot;
        sequence.looked_up =
            sequence.lookup >= 0 && lt_lookup_holds(step->lookup_tokens + sequence.lookup,
                                                    progress->generated, progress->generated_count);
    }
    return sequence;
}

/* The slot of a position's row in a group, or -1 if it completes none or another rank keeps it. */
LT_INLINE int32_t lt_token_slot(const lt_page_tables *tables, int group, int batch_slot, int position) {
    const int32_t *pages =
        tables->pages + group * tables->group_stride + (int64_t)batch_slot * tables->stride;
    int size = tables->groups[group].page_size, shift = tables->groups[group].row_shift;
    int row = (position + 1) & ((1 << shift) - 1) ? -1 : lt_shard_row(tables->shard, position >> shift);
    return row < 0 ? -1 : (int32_t)((int64_t)pages[row / size] * size + row % size);
}

/* Token i of a step's sequence, and the sample that checks the draft token after it. */
LT_INLINE void lt_prepare_target_token(const lt_prepare_batch_args *args, const lt_step_sequence *sequence,
                                       int i) {
    const lt_step_arrays *step = &args->step;
    const lt_batch_arrays *to = &args->to;
    const lt_slot_progress *progress = &step->progress[sequence->batch_slot];
    int t = sequence->first_token + i, position = sequence->start + i;
    int drafted = i - (sequence->count - 1 - sequence->draft_tokens); /* 0 for the last known token */
    if (sequence->continues && drafted > 0)
        to->ids[t] = sequence->looked_up
                         ? step->lookup_tokens[sequence->lookup + progress->generated_count + drafted - 1]
                     : drafted <= sequence->proposed ? progress->drafts[drafted - 1]
                                                     : 0;
    else if (to->ids[t] < 0)
        to->ids[t] = step->latest[sequence->batch_slot];
    if (drafted >= 0) {
        lt_sample_request *sample = &step->samples[sequence->last_sample - sequence->draft_tokens + drafted];
        bool pads = sequence->continues && !sequence->looked_up;
        sample->position = position + 1;
        sample->input = to->ids[t];
        sample->looked_up = sequence->looked_up;
        sample->padding = (int16_t)(pads ? LT_MAX(sequence->draft_tokens - sequence->proposed, 0) : 0);
    }

    /* The next step may start after any of the draft tokens, or before them. */
    int ring = args->hidden_slots, first_slot = sequence->batch_slot * ring;
    to->hidden_to[t] = !ring ? to->save_slots[t] : drafted >= 0 ? first_slot + position % ring : LT_NO_SLOT;
    to->hidden_from[t] = i                    ? (int)LT_FROM_PREVIOUS_TOKEN
                         : sequence->restarts ? (int)LT_NO_SLOT
                         : ring               ? first_slot + (position - 1) % ring
                                              : sequence->resume_slot;
}

/* Token i of a draft pass's sequence s. */
LT_INLINE void lt_prepare_draft_token(const lt_prepare_batch_args *args, const lt_step_sequence *sequence,
                                      int s, int i) {
    const lt_step_arrays *step = &args->step;
    const lt_batch_arrays *to = &args->to;
    int t = sequence->first_token + i, plan = args->first_plan + s, pass = args->pass;
    to->save_slots[t] = i + 1 < sequence->count ? -1 : step->plans[plan].scratch_slots[pass % 2];
    to->ids[t] = i      ? args->block.mask_token
                 : pass ? lt_proposed_token(step, plan, pass - 1)
                        : LT_MAX(step->results[sequence->last_sample].token, 0);
    if (i)
        return;
    lt_sample_request sample = {sequence->batch_slot, sequence->start + 1, -1,
                                step->samples[sequence->last_sample].top_count};
    to->draft_samples[s] = sample;
    to->hidden_rows[s] = pass ? s : step->sample_tokens[sequence->last_sample];
}

/* The position at which the rows that a sequence writes end. */
LT_INLINE int lt_written_end(const lt_step_sequence *sequence) {
    return LT_MIN(sequence->start + sequence->count, sequence->limit);
}

LT_INLINE int lt_seen_end(const lt_prepare_batch_args *args, const lt_step_sequence *sequence, int i) {
    int end = lt_written_end(sequence);
    return args->block.sees_ahead ? end : LT_MIN(sequence->start + i + 1, end);
}

/* What prepare_batch writes for token i of sequence s in one group of rows. */
LT_INLINE void lt_prepare_token_rows(const lt_prepare_batch_args *args, const lt_step_sequence *sequence,
                                     int s, int i, int group) {
    const lt_batch_arrays *to = &args->to;
    lt_shard shard = args->tables.shard;
    int position = sequence->start + i, end = lt_written_end(sequence);
    int64_t index = (int64_t)group * args->tokens + sequence->first_token + i;
    lt_pool_layout pools = {1 << args->tables.groups[group].row_shift, args->first_visible};
    lt_visible rows = lt_visible_rows(shard, pools, lt_seen_end(args, sequence, i));
    if (args->late && args->tables.groups[group].is_window)
        rows.first = LT_MAX(rows.first, lt_shard_length(shard, sequence->late_start));
    to->slots[index] = i >= sequence->repeats && position < end
                           ? lt_token_slot(&args->tables, group, sequence->batch_slot, position)
                           : -1;
    to->own_visible[index] = rows;
    if (!i)
        to->own_lengths[group * args->sequences + s] = lt_visible_rows(shard, pools, end).end;
}

/* All else that it writes for that token. Neither reads what another token, or the other, writes. */
LT_INLINE void lt_prepare_token(const lt_prepare_batch_args *args, const lt_step_sequence *sequence, int s,
                                int i) {
    const lt_batch_arrays *to = &args->to;
    int t = sequence->first_token + i, position = sequence->start + i;
    lt_visible seen;
    seen.end = lt_seen_end(args, sequence, i);
    seen.first = LT_MIN(args->first_visible, seen.end);
    to->positions[t] = position;
    to->visible[t] = seen;
    to->window_ends[t] = args->block.sees_ahead ? sequence->start - 1 : position;
    if (args->drafts)
        lt_prepare_draft_token(args, sequence, s, i);
    else if (!args->late)
        lt_prepare_target_token(args, sequence, i);
    if (i)
        return;
    if (s == 0)
        to->query_starts[0] = 0;
    to->query_starts[s + 1] = sequence->first_token + sequence->count;
    to->batch_slots[s] = sequence->batch_slot;
    to->resume_slots[s] = sequence->resume_slot;
}

/* All that record_progress writes for the step's sequence s, and for its plan s if there is one. */
LT_INLINE void lt_record_progress(const lt_step_arrays *step, int s) {
    const lt_step_sequence *sequence = &step->sequences[s];
    lt_slot_progress *progress = &step->progress[sequence->batch_slot];
    int first = sequence->last_sample - sequence->draft_tokens;
    int last = lt_last_accepted(step, sequence->last_sample);
    progress->position = step->samples[last].position;
    progress->state_slot = step->save_slots[step->sample_tokens[last]];
    progress->generated_count = last - first + 1;
    for (int row = first; row <= last; row++)
        progress->generated[row - first] = step->results[row].token;
    for (int i = 0; s < step->plan_count && i < step->drafts; i++)
        step->progress[step->samples[step->plans[s].last_sample].batch_slot].drafts[i] =
            lt_proposed_token(step, s, i);
}

#endif
