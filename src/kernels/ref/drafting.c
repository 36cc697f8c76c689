#include "kernels/ref/ref.h"

/* The target's and the drafter's distributions at one draft token. */
typedef struct contest {
    const float *p, *q;
    double p_sum, q_sum;
    int vocab;
} contest;

static double sum_of(const float *probs, int vocab) {
    double sum = 0;
    for (int token = 0; token < vocab; token++)
        sum += probs[token];
    return sum;
}

static double excess(const contest *c, double weight, int token) {
    return LT_MAX(weight * c->p[token] / c->p_sum - c->q[token] / c->q_sum, 0);
}

static double passing_chance(const contest *c, double weight) {
    double prob = 0;
    for (int token = 0; token < c->vocab; token++)
        prob += excess(c, weight, token);
    return weight < 1 ? prob / (prob + 1 - weight) : 1;
}

/* `otherwise` is for when rounding has left no excess. */
static int sample_from_excess(const contest *c, double weight, uint64_t stream, int otherwise) {
    double best_score = -INFINITY;
    for (int token = 0; token < c->vocab; token++) {
        double prob = excess(c, weight, token);
        double score = prob > 0 ? log(prob) + lt_gumbel_noise(stream, token) : -INFINITY;
        if (score > best_score) {
            best_score = score;
            otherwise = token;
        }
    }
    return otherwise;
}

/* Says how many of the first `count` draft tokens stand. If not all, it replaces the next token. */
static int judge_random_draft_tokens(const lt_verify_args *args, int first, int count) {
    const lt_sample_args *sampled = &args->sampled;
    const lt_sample_request *samples = sampled->samples + first;
    const lt_sampling *settings = &sampled->settings[samples->batch_slot];
    contest contests[LT_MAX_DRAFTS];
    double weights[LT_MAX_DRAFTS + 1] = {1};
    for (int i = 0; i < count; i++) {
        contest *c = &contests[i];
        *c = (contest){lt_row(sampled->probs, first + i),
                       lt_row(args->draft_probs, (int64_t)samples->batch_slot * args->drafts + i),
                       .vocab = sampled->vocab};
        c->p_sum = sum_of(c->p, c->vocab);
        c->q_sum = sum_of(c->q, c->vocab);
        int draft_token = samples[i + 1].input;
        double ratio = c->p[draft_token] / c->p_sum / (c->q[draft_token] / c->q_sum);
        weights[i + 1] = fmin(args->by_block ? weights[i] * ratio : ratio, 1);
    }
    int accepted = args->by_block ? count : 0;
    if (args->by_block) {
        while (accepted && lt_verdict_uniform(settings, samples, accepted - 1) >=
                               (accepted == count ? weights[count]
                                                  : passing_chance(&contests[accepted], weights[accepted])))
            accepted--;
    } else {
        while (accepted < count && lt_verdict_uniform(settings, samples, accepted) < weights[accepted + 1])
            accepted++;
    }
    if (accepted < count) {
        uint64_t stream = lt_noise_stream(settings->seed, samples[accepted].position, 0);
        lt_replace_token(sampled, first + accepted,
                         sample_from_excess(&contests[accepted], args->by_block ? weights[accepted] : 1,
                                            stream, sampled->results[first + accepted].token));
    }
    return accepted;
}

void lt_ref_verify(lt_exec exec, const lt_verify_args *args) {
    (void)exec;
    const lt_sample_args *sampled = &args->sampled;
    for (int first = 0; first < sampled->count; first += 1 + sampled->samples[first].draft_tokens) {
        const lt_sample_request *samples = sampled->samples + first;
        if (!samples->draft_tokens)
            continue;
        bool random = lt_draft_tokens_are_random(args, samples);
        int accepted = lt_count_possible_draft_tokens(args, first, random);
        lt_settle_run(sampled, first, random ? judge_random_draft_tokens(args, first, accepted) : accepted);
    }
}

void lt_ref_shift_hidden(lt_exec exec, const lt_shift_hidden_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        for (int i = 0; i < args->width; i++)
            ((float *)lt_row(args->shifted, t))[i] = lt_shifted_element(args, t, i);
    for (int t = 0; t < args->tokens; t++)
        for (int i = 0; i < args->width && args->to[t] >= 0; i++)
            *lt_state_at(&args->states, args->to[t], i * sizeof(float)) = lt_ref_get(args->hidden, t, i);
}

void lt_ref_expand_logits(lt_exec exec, const lt_expand_logits_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        for (int token = 0; token < args->vocab; token++)
            lt_expand_logit(args, t, token);
}

void lt_ref_prepare_batch(lt_exec exec, const lt_prepare_batch_args *args) {
    (void)exec;
    for (int s = 0; s < args->sequences; s++) {
        lt_step_sequence sequence = lt_resolve_sequence(args, s);
        for (int i = 0; i < sequence.count; i++) {
            lt_prepare_token(args, &sequence, s, i);
            for (int group = 0; group < args->tables.group_count; group++)
                lt_prepare_token_rows(args, &sequence, s, i, group);
        }
    }
}

void lt_ref_record_progress(lt_exec exec, const lt_step_arrays *step) {
    (void)exec;
    for (int s = 0; s < step->sequence_count; s++)
        lt_record_progress(step, s);
}
