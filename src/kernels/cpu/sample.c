/* Sampling, one row to a task. Nothing is sorted: top-k and top-p each become a floor under the logits. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/select.h"

typedef struct sample_job {
    const lt_sample_args *args;
    float *buffers; /* [threads][2][vocab] */
} sample_job;

/* One row on its way to a token. */
typedef struct candidates {
    int vocab;
    float *logits; /* after biases and penalties */
    float *probs;
    float top, floor; /* tokens below the floor are out */
} candidates;

static void adjust(candidates *c, const lt_sampling *settings, const uint16_t *counts,
                   const lt_sample_request *sample) {
    for (int i = 0; i < settings->bias_count; i++)
        c->logits[settings->biases[i].token] += settings->biases[i].bias;
    if (lt_has_penalties(settings))
        for (int token = 0; token < c->vocab; token++)
            if (counts[token] || sample->drafted)
                c->logits[token] =
                    lt_penalize(settings, c->logits[token], lt_count_at(sample, counts, token));
    for (int i = 0; sample->position < settings->barred_until && i < settings->barred_count; i++)
        c->logits[settings->barred[i]] = -INFINITY;
}

/* Most words are full or empty. */
static void apply_mask(candidates *c, const uint32_t *mask) {
    for (int first = 0; first < c->vocab; first += 32) {
        uint32_t word = mask[first / 32];
        for (int i = 0; word != UINT32_MAX && i < LT_MIN(32, c->vocab - first); i++)
            c->logits[first + i] = word >> i & 1 ? c->logits[first + i] : -INFINITY;
    }
}

/* Raises the floor as far as keeps `wanted` of the probabilities, or that many tokens if there are none. */
static void raise_floor(candidates *c, const float *probs, double wanted) {
    c->floor = fmaxf(c->floor, lt_rank_score(lt_find_cut(c->logits, probs, c->vocab, &wanted)));
}

static void keep_top_p(candidates *c, float p, float temperature) {
    lt_exponentiate(c->probs, c->logits, c->vocab, c->top, temperature);
    double total = 0;
    for (int token = 0; token < c->vocab; token++)
        if (c->logits[token] >= c->floor)
            total += c->probs[token];
    raise_floor(c, c->probs, p * total);
}

/* At least lt_gumbel_noise, without its logarithms. The noise is below -ln(uniform), and a uniform whose bits
 * start with n zeros is above 2^-(n + 1). */
static float noise_bound(uint64_t bits) {
    return 0.7f * (float)(__builtin_clzll(bits | (uint64_t)1 << 31) + 1);
}

/* Whether none of the SCREENED tokens from `first` can reach a score. Most such blocks cannot, and the
 * compiler hashes them in vectors. */
enum { SCREENED = 64 };

static bool all_fall_short(const candidates *c, int first, float temperature, uint64_t stream, float score) {
    float largest = lt_largest(c->logits + first, SCREENED);
    if (largest < c->floor)
        return true;
    uint64_t least = UINT64_MAX;
    for (uint64_t i = 0; i < SCREENED; i++) {
        uint64_t bits = lt_mix64(stream + (uint64_t)first + i);
        least = LT_MIN(least, bits);
    }
    return (largest - c->top) / temperature + noise_bound(least) < score;
}

static int sample_token(const candidates *c, float temperature, uint64_t stream) {
    int best = 0;
    float best_score = -INFINITY;
    for (int token = 0; token < c->vocab; token++) {
        while (token % SCREENED == 0 && token + SCREENED < c->vocab &&
               all_fall_short(c, token, temperature, stream, best_score))
            token += SCREENED;
        if (c->logits[token] < c->floor)
            continue;
        float score = (c->logits[token] - c->top) / temperature;
        if (score + noise_bound(lt_mix64(stream + (uint64_t)token)) < best_score)
            continue;
        score += lt_gumbel_noise(stream, token);
        if (score > best_score) {
            best_score = score;
            best = token;
        }
    }
    return best;
}

static int choose(candidates *c, const lt_sample_args *args, int row) {
    const lt_sample_request *sample = &args->samples[row];
    const lt_sampling *settings = &args->settings[sample->batch_slot];
    float temperature = lt_temperature(args, sample), *probs = lt_probs_of(args, row);
    c->top = lt_largest(c->logits, c->vocab);
    if (temperature == 0 || !isfinite(c->top)) {
        int32_t best = 0;
        lt_find_largest(c->logits, c->vocab, 1, &best);
        return lt_only_choice(best, probs, c->vocab);
    }
    c->floor = settings->min_p > 0 ? c->top + temperature * logf(settings->min_p) : -INFINITY;
    if (settings->top_k > 0)
        raise_floor(c, NULL, settings->top_k);
    if (settings->top_p < 1)
        keep_top_p(c, settings->top_p, temperature);
    if (probs) {
        lt_exponentiate(probs, c->logits, c->vocab, c->top, temperature);
        for (int token = 0; token < c->vocab; token++)
            probs[token] = c->logits[token] < c->floor ? 0 : probs[token];
    }
    return sample_token(c, temperature, lt_noise_stream(settings->seed, sample->position, args->draft));
}

static int sample_batch_slot(const lt_sample_args *args, int row, float *buffer) {
    const lt_sample_request *sample = &args->samples[row];
    candidates c = {.vocab = args->vocab, .logits = buffer, .probs = buffer + args->vocab};
    memcpy(c.logits, lt_row(args->logits, row), (size_t)c.vocab * sizeof *c.logits);
    adjust(&c, &args->settings[sample->batch_slot], args->counts + (int64_t)sample->batch_slot * args->vocab,
           sample);
    if (sample->mask)
        apply_mask(&c, lt_mask_of(args, sample));
    return choose(&c, args, row);
}

static void report(const lt_sample_args *args, int row, float top, float *buffer) {
    const lt_sample_request *sample = &args->samples[row];
    const float *logits = lt_row(args->logits, row);
    latens_logprobs *result = &args->results[row];
    double log_sum = top + log(lt_exponentiate(buffer, logits, args->vocab, top, 1));
    result->logprob = (float)(logits[result->token] - log_sum);
    result->top_count = lt_find_largest(logits, args->vocab, sample->top_count, result->top_tokens);
    for (int i = 0; i < result->top_count; i++)
        result->top_logprobs[i] = (float)(logits[result->top_tokens[i]] - log_sum);
    lt_report_chosen(args, row, (float)log_sum);
    int32_t rank = sample->given >= 0;
    for (int i = 0; sample->given >= 0 && i < args->vocab; i++)
        rank += lt_outranks(logits, i, sample->given);
    result->rank = rank;
}

static void sample_row(const void *shared, int row, int thread) {
    const sample_job *job = shared;
    const lt_sample_args *args = job->args;
    const lt_sample_request *sample = &args->samples[row];
    const float *logits = lt_row(args->logits, row);
    float *buffer = job->buffers + (int64_t)thread * 2 * args->vocab, top = lt_largest(logits, args->vocab);
    latens_logprobs *result = &args->results[row];
    *result = (latens_logprobs){.token = LT_TOKEN_NOT_FINITE};
    if (isfinite(top)) {
        result->token = sample->given < 0 ? sample_batch_slot(args, row, buffer) : sample->given;
        if (sample->top_count >= 0)
            report(args, row, top, buffer);
    } else {
        lt_only_choice(LT_TOKEN_NOT_FINITE, lt_probs_of(args, row), args->vocab);
    }
    if (lt_sample_is_final(args, sample))
        lt_commit_token(args, sample->batch_slot, result->token);
}

void lt_cpu_sample(lt_exec exec, const lt_sample_args *args) {
    sample_job job = {args, lt_take_floats(&exec, (int64_t)exec.device->processors * 2 * args->vocab)};
    lt_cpu_run(exec.device, args->count, sample_row, &job);
}
