#include "kernels/ref/ref.h"

static float largest(const float *logits, int vocab) {
    float best = -INFINITY;
    for (int i = 0; i < vocab; i++)
        if (logits[i] > best || isnan(logits[i]))
            best = logits[i];
    return best;
}

/* The largest logit below `bound`, or -infinity. */
static float next_below(const float *logits, int vocab, float bound) {
    float best = -INFINITY;
    for (int i = 0; i < vocab; i++)
        if (logits[i] < bound && logits[i] > best)
            best = logits[i];
    return best;
}

static void list_likeliest(const float *logits, int vocab, double log_sum, int count,
                           latens_logprobs *result) {
    result->top_count = LT_MIN(count, vocab);
    int n = 0;
    float level = INFINITY;
    while (n < result->top_count) {
        level = next_below(logits, vocab, level);
        for (int i = 0; i < vocab && n < result->top_count; i++)
            if (logits[i] == level) {
                result->top_tokens[n] = i;
                result->top_logprobs[n++] = (float)(level - log_sum);
            }
    }
}

/* The logit that sampling sees. Computed on demand, since the model's own is reported. */
typedef struct adjusted {
    const float *logits;
    const lt_sampling *settings;
    const uint16_t *counts;
    const lt_sample_request *sample;
    int vocab;
    const uint32_t *mask;
} adjusted;

static float adjusted_logit(const adjusted *row, int token) {
    const lt_sampling *settings = row->settings;
    if (row->mask && !lt_has_bit(row->mask, token))
        return -INFINITY;
    float logit = row->logits[token];
    for (int i = 0; i < settings->bias_count; i++)
        if (settings->biases[i].token == token)
            logit += settings->biases[i].bias;
    for (int i = 0; row->sample->position < settings->barred_until && i < settings->barred_count; i++)
        if (settings->barred[i] == token)
            return -INFINITY;
    return lt_has_penalties(settings)
               ? lt_penalize(settings, logit, lt_count_at(row->sample, row->counts, token))
               : logit;
}

/* The sum, over the tokens whose logit is at least `floor`, of 1 or of their weight relative to `top`. */
static double prob_from(const adjusted *row, float top, float floor, bool weighted) {
    double sum = 0;
    for (int i = 0; i < row->vocab; i++) {
        float logit = adjusted_logit(row, i);
        if (logit >= floor)
            sum += weighted ? exp(((double)logit - top) / row->settings->temperature) : 1;
    }
    return sum;
}

/* Maps floats to integers in the same order, and back. */
static uint32_t ordered(float x) {
    return lt_float_bits(x) ^ (signbit(x) ? 0xffffffffu : 0x80000000u);
}

static float unordered(uint32_t key) {
    return lt_float_from_bits(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu));
}

/* The highest floor, no lower than the given one, that keeps `wanted` of the probability. */
static float raise_floor(const adjusted *row, float top, float floor, bool weighted, double wanted) {
    uint32_t low = ordered(floor), high = ordered(top);
    while (low < high) {
        uint32_t middle = high - (high - low) / 2;
        if (prob_from(row, top, unordered(middle), weighted) >= wanted)
            low = middle;
        else
            high = middle - 1;
    }
    return unordered(low);
}

static int choose(const adjusted *row, const lt_sample_args *args, float *probs) {
    const lt_sampling *settings = row->settings;
    int best = 0;
    float top = -INFINITY;
    for (int i = 0; i < row->vocab; i++)
        if (adjusted_logit(row, i) > top)
            top = adjusted_logit(row, best = i);
    if (lt_temperature(args, row->sample) == 0 || !isfinite(top))
        return lt_only_choice(best, probs, row->vocab);

    float floor = settings->min_p > 0 ? top + settings->temperature * logf(settings->min_p) : -INFINITY;
    if (settings->top_k > 0)
        floor = raise_floor(row, top, floor, false, settings->top_k);
    if (settings->top_p < 1)
        floor = raise_floor(row, top, floor, true, settings->top_p * prob_from(row, top, floor, true));

    uint64_t stream = lt_noise_stream(settings->seed, row->sample->position, args->draft);
    float best_score = -INFINITY;
    for (int i = 0; i < row->vocab; i++) {
        float logit = adjusted_logit(row, i);
        float score = (logit - top) / settings->temperature + lt_gumbel_noise(stream, i);
        if (probs)
            probs[i] = logit >= floor ? expf((logit - top) / settings->temperature) : 0;
        if (logit >= floor && score > best_score) {
            best_score = score;
            best = i;
        }
    }
    return best;
}

static void sample_one(const lt_sample_args *args, int row) {
    const lt_sample_request *sample = &args->samples[row];
    const float *logits = lt_row(args->logits, row);
    latens_logprobs *result = &args->results[row];
    float top = largest(logits, args->vocab), *probs = lt_probs_of(args, row);
    adjusted candidates = {logits,
                           &args->settings[sample->batch_slot],
                           args->counts + (int64_t)sample->batch_slot * args->vocab,
                           sample,
                           args->vocab,
                           lt_mask_of(args, sample)};
    *result =
        (latens_logprobs){.token = !isfinite(top) ? lt_only_choice(LT_TOKEN_NOT_FINITE, probs, args->vocab)
                                   : sample->given < 0 ? choose(&candidates, args, probs)
                                                       : sample->given};
    if (lt_sample_is_final(args, sample))
        lt_commit_token(args, sample->batch_slot, result->token);
    if (sample->top_count < 0 || !isfinite(top))
        return;
    double sum = 0;
    for (int i = 0; i < args->vocab; i++)
        sum += exp((double)logits[i] - top);
    result->logprob = (float)(logits[result->token] - (top + log(sum)));
    list_likeliest(logits, args->vocab, top + log(sum), sample->top_count, result);
    lt_report_chosen(args, row, (float)(top + log(sum)));
    result->rank = sample->given >= 0;
    for (int i = 0; sample->given >= 0 && i < args->vocab; i++)
        result->rank += lt_outranks(logits, i, sample->given);
}

void lt_ref_sample(lt_exec exec, const lt_sample_args *args) {
    (void)exec;
    for (int i = 0; i < args->count; i++)
        sample_one(args, i);
}
