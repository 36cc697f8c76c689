/* Speculative decoding on the device. A step feeds the target a sequence's last token and some guesses at the
 * next ones, and draws after each:
 *
 *     input     t    g0   g1   g2
 *     sample    g0   g1   x    y         each row on its own
 *     verify    g0   g1   x    rejected
 *
 * The drafter then goes on from x, in one pass or in one for each new guess. How far verification came is
 * known only on the device, so the inputs of those passes are made there. */
#ifndef LT_KERNELS_DRAFTING_H
#define LT_KERNELS_DRAFTING_H

#include "kernels/sampling.h"
#include "kernels/sparse.h"

enum { LT_MAX_DRAFTS = 15 };

/* With p and q the target's and the drafter's distributions, guess g stands with probability min(1, p(g) /
 * q(g)), and the first that falls is replaced by a draw from max(p - q, 0) (Leviathan et al., 2023). Where
 * the guess was not drawn at random, that is the same as letting it stand if the target drew it too, and a
 * seeded request then gets the very tokens that it would without drafting.
 *
 * Block verification (Sun et al., arXiv 2403.10444) judges prefixes instead. With w[0] = 1 and w[i + 1] =
 * min(1, w[i] p(g) / q(g)), and z the mass of max(w[i] p - q, 0) in row i, the first i guesses pass with
 * probability z / (z + 1 - w[i]), and all of them with w[count]. The longest prefix that passes stands, and
 * the next token comes from that remainder.
 *
 * It rewrites the results of each run of guesses, and does to the seat what `sample` left undone. */
typedef struct lt_verify_args {
    lt_sample_args sampled; /* of whole runs */
    /* The masses of guess i of a seat are in row seat * drafts + i. Absent if guesses are not drawn at
     * random. */
    lt_rows draft_masses;
    int drafts;
    bool by_block;
} lt_verify_args;

/* In [0, 1), for guess `index` of the run whose first draw is `first`. */
LT_INLINE float lt_verdict_uniform(const lt_sampling *settings, const lt_draw *first, int index) {
    uint64_t stream = lt_noise_stream(settings->seed, first->position, -1 - index);
    return (float)(lt_mix64(stream) >> 40) * 0x1p-24f;
}

LT_INLINE bool lt_guesses_are_random(const lt_verify_args *args, const lt_draw *draw) {
    return args->draft_masses.data && lt_temperature(&args->sampled, draw) > 0;
}

/* Of the run that starts at row `first`: the guesses before the first row that is not finite, or, unless they
 * are `random`, that drew another token. */
LT_INLINE int lt_count_possible_guesses(const lt_sample_args *args, int first, bool random) {
    int row = first;
    while (row < first + args->draws[first].guesses && args->results[row].token != LT_TOKEN_NOT_FINITE &&
           (random || args->results[row].token == args->draws[row + 1].input))
        row++;
    return row - first;
}

/* Makes `token` the result of a row. */
LT_INLINE void lt_replace_token(const lt_sample_args *args, int row, int32_t token) {
    const float *logits = (const float *)lt_row(args->logits, row);
    latens_logprobs *result = &args->results[row];
    if (args->draws[row].top_count >= 0)
        result->logprob += logits[token] - logits[result->token];
    result->token = token;
}

/* The first `accepted` guesses of the run that starts at row `first` stand, and the next row has its token.
 */
LT_INLINE void lt_settle_run(const lt_sample_args *args, int first, int accepted) {
    const lt_draw *draws = args->draws + first;
    for (int i = 0; i <= draws->guesses; i++) {
        if (i < accepted)
            lt_replace_token(args, first + i, draws[i + 1].input);
        if (i <= accepted)
            lt_commit_token(args, draws->seat, args->results[first + i].token);
        else
            args->results[first + i].token = LT_TOKEN_REJECTED;
    }
}

/* An MTP layer's input at a token is the target's hidden vector of the token before. Between steps that waits
 * in a state slot. All rows are fp32. */
enum { LT_NO_SLOT = -1, LT_FROM_PREVIOUS_TOKEN = -2 };

typedef struct lt_shift_hidden_args {
    int tokens, width;
    lt_rows hidden, shifted;
    const int32_t *from; /* [tokens]: a slot, LT_FROM_PREVIOUS_TOKEN, or LT_NO_SLOT for zeros */
    const int32_t *to;   /* [tokens]: the slot that keeps the token's vector, or LT_NO_SLOT; written last */
    lt_paged_states states;
} lt_shift_hidden_args;

LT_INLINE float lt_shifted_element(const lt_shift_hidden_args *args, int t, int i) {
    if (args->from[t] == LT_FROM_PREVIOUS_TOKEN)
        return ((const float *)lt_row(args->hidden, t - 1))[i];
    return args->from[t] == LT_NO_SLOT ? 0 : *lt_state_at(&args->states, args->from[t], i * sizeof(float));
}

/* A sequence for which the drafter is to guess. */
typedef struct lt_draft_plan {
    int32_t last_draw;        /* its last in the step */
    int32_t limit;            /* its pages end at this position; guesses made from there on are not used */
    int32_t scratch_slots[2]; /* for a drafter with states */
} lt_draft_plan;

/* What a planned sequence brings to one pass: its newest token, and then `masks` times `mask_token`. */
typedef struct lt_draft_block {
    int masks;
    int32_t mask_token;
    bool causal; /* otherwise each of those tokens sees them all */
} lt_draft_block;

typedef struct lt_draft_inputs {
    int32_t *ids, *positions, *slots; /* [sequences][1 + masks] */
    lt_visible *visible;
    int32_t *query_starts;                                /* [sequences + 1] */
    int32_t *lengths, *seats, *resume_slots, *save_slots; /* [sequences] */
    int32_t *hidden_rows; /* of the step's tokens in pass 0, and of the previous pass's after that */
    lt_draw *draws;       /* of the token after the newest */
} lt_draft_inputs;

typedef struct lt_prepare_draft_args {
    int sequences, pass;
    const lt_draft_plan *plans;
    /* The step's. */
    const lt_draw *draws;
    const int32_t *draw_tokens, *save_slots;
    const latens_logprobs *results;
    const int32_t *page_tables;
    int table_stride, page_size;
    lt_shard shard;

    const latens_logprobs *guesses; /* [sequences]: the previous pass's */
    int first_visible;              /* the position at which the drafter's rows begin */
    lt_draft_block block;
    lt_draft_inputs inputs;
} lt_prepare_draft_args;

/* Sequence s's block, which starts with `token` at position `start`. */
LT_INLINE void lt_prepare_block(const lt_prepare_draft_args *args, int s, int seat, int start,
                                int32_t token) {
    const lt_draft_inputs *to = &args->inputs;
    const int32_t *pages = args->page_tables + (int64_t)seat * args->table_stride;
    int count = 1 + args->block.masks, end = LT_MIN(start + count, args->plans[s].limit);
    for (int t = s * count, position = start; position < start + count; t++, position++) {
        int row = position < end ? lt_shard_row(args->shard, position) : -1;
        to->ids[t] = position == start ? token : args->block.mask_token;
        to->positions[t] = position;
        to->slots[t] = row < 0 ? -1 : pages[row / args->page_size] * args->page_size + row % args->page_size;
        to->visible[t].first = lt_shard_length(args->shard, args->first_visible);
        to->visible[t].end =
            lt_shard_length(args->shard, args->block.causal ? LT_MIN(position + 1, end) : end);
    }
    if (s == 0)
        to->query_starts[0] = 0;
    to->query_starts[s + 1] = (s + 1) * count;
    to->lengths[s] = lt_shard_length(args->shard, end);
    to->seats[s] = seat;
}

/* The definition, for sequence s. */
LT_INLINE void lt_prepare_draft(const lt_prepare_draft_args *args, int s) {
    const lt_draft_plan *plan = &args->plans[s];
    const lt_draft_inputs *to = &args->inputs;
    int last = plan->last_draw, pass = args->pass;
    while (args->results[last].token == LT_TOKEN_REJECTED)
        last--;
    lt_draw draw = args->draws[last];
    int position = draw.position + pass, token = pass ? args->guesses[s].token : args->results[last].token;

    lt_prepare_block(args, s, draw.seat, position, LT_MAX(token, 0));
    to->resume_slots[s] =
        pass ? plan->scratch_slots[(pass + 1) % 2] : args->save_slots[args->draw_tokens[last]];
    to->save_slots[s] = plan->scratch_slots[pass % 2];
    to->hidden_rows[s] = pass ? s : args->draw_tokens[last];
    lt_draw guess = {draw.seat, position + 1, -1, draw.top_count};
    to->draws[s] = guess;
}

#endif
