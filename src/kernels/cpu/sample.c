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
    float *masses;
    float top, floor; /* tokens below the floor are out */
} candidates;

static void adjust(candidates *c, const lt_sampling *settings, const uint16_t *counts, const lt_draw *draw) {
    for (int i = 0; i < settings->bias_count; i++)
        c->logits[settings->biases[i].token] += settings->biases[i].bias;
    if (lt_has_penalties(settings))
        for (int token = 0; token < c->vocab; token++)
            if (counts[token] || draw->guessed)
                c->logits[token] = lt_penalize(settings, c->logits[token], lt_count_at(draw, counts, token));
    for (int i = 0; draw->position < settings->barred_until && i < settings->barred_count; i++)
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

/* Raises the floor as far as keeps `wanted` of the masses, or that many tokens if there are none. */
static void raise_floor(candidates *c, const float *masses, double wanted) {
    c->floor = fmaxf(c->floor, lt_rank_score(lt_find_cut(c->logits, masses, c->vocab, &wanted)));
}

static void keep_top_p(candidates *c, float p, float temperature) {
    lt_exponentiate(c->masses, c->logits, c->vocab, c->top, temperature);
    double total = 0;
    for (int token = 0; token < c->vocab; token++)
        if (c->logits[token] >= c->floor)
            total += c->masses[token];
    raise_floor(c, c->masses, p * total);
}

/* At least lt_gumbel_noise, without its logarithms. The noise is below -ln(uniform), and a uniform whose bits
 * start with n zeros is above 2^-(n + 1). */
static float noise_bound(uint64_t stream, int32_t token) {
    uint64_t bits = lt_mix64(stream + (uint64_t)token) | (uint64_t)1 << 31;
    return 0.7f * (float)(__builtin_clzll(bits) + 1);
}

static int draw_token(const candidates *c, float temperature, uint64_t stream) {
    int best = 0;
    float best_score = -INFINITY;
    for (int token = 0; token < c->vocab; token++) {
        if (c->logits[token] < c->floor)
            continue;
        float score = (c->logits[token] - c->top) / temperature;
        if (score + noise_bound(stream, token) < best_score)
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
    const lt_draw *draw = &args->draws[row];
    const lt_sampling *settings = &args->settings[draw->seat];
    float temperature = lt_temperature(args, draw), *masses = lt_masses_of(args, row);
    c->top = lt_largest(c->logits, c->vocab);
    if (temperature == 0 || !isfinite(c->top)) {
        int32_t best = 0;
        lt_find_largest(c->logits, c->vocab, 1, &best);
        return lt_only_choice(best, masses, c->vocab);
    }
    c->floor = settings->min_p > 0 ? c->top + temperature * logf(settings->min_p) : -INFINITY;
    if (settings->top_k > 0)
        raise_floor(c, NULL, settings->top_k);
    if (settings->top_p < 1)
        keep_top_p(c, settings->top_p, temperature);
    if (masses) {
        lt_exponentiate(masses, c->logits, c->vocab, c->top, temperature);
        for (int token = 0; token < c->vocab; token++)
            masses[token] = c->logits[token] < c->floor ? 0 : masses[token];
    }
    return draw_token(c, temperature, lt_noise_stream(settings->seed, draw->position, args->draft));
}

static int sample_seat(const lt_sample_args *args, int row, float *buffer) {
    const lt_draw *draw = &args->draws[row];
    candidates c = {.vocab = args->vocab, .logits = buffer, .masses = buffer + args->vocab};
    memcpy(c.logits, lt_row(args->logits, row), (size_t)c.vocab * sizeof *c.logits);
    adjust(&c, &args->settings[draw->seat], args->counts + (int64_t)draw->seat * args->vocab, draw);
    if (draw->mask)
        apply_mask(&c, lt_mask_of(args, draw));
    return choose(&c, args, row);
}

static void report(const float *logits, int vocab, float top, int top_count, float *buffer,
                   latens_logprobs *result) {
    double log_sum = top + log(lt_exponentiate(buffer, logits, vocab, top, 1));
    result->logprob = (float)(logits[result->token] - log_sum);
    result->top_count = lt_find_largest(logits, vocab, top_count, result->top_tokens);
    for (int i = 0; i < result->top_count; i++)
        result->top_logprobs[i] = (float)(logits[result->top_tokens[i]] - log_sum);
}

static void sample_row(const void *shared, int row, int thread) {
    const sample_job *job = shared;
    const lt_sample_args *args = job->args;
    const lt_draw *draw = &args->draws[row];
    const float *logits = lt_row(args->logits, row);
    float *buffer = job->buffers + (int64_t)thread * 2 * args->vocab, top = lt_largest(logits, args->vocab);
    latens_logprobs *result = &args->results[row];
    *result = (latens_logprobs){.token = LT_TOKEN_NOT_FINITE};
    if (isfinite(top)) {
        result->token = draw->given < 0 ? sample_seat(args, row, buffer) : draw->given;
        if (draw->top_count >= 0)
            report(logits, args->vocab, top, draw->top_count, buffer, result);
    } else {
        lt_only_choice(LT_TOKEN_NOT_FINITE, lt_masses_of(args, row), args->vocab);
    }
    if (lt_draw_is_final(args, draw))
        lt_commit_token(args, draw->seat, result->token);
}

void lt_cpu_sample(lt_exec exec, const lt_sample_args *args) {
    sample_job job = {args, lt_take_floats(&exec, (int64_t)exec.device->processors * 2 * args->vocab)};
    lt_cpu_run(exec.device, args->count, sample_row, &job);
}
