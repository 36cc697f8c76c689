/* Sampling, one row to a task. Nothing is sorted: top-k and top-p each become a floor under the logits. */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/multiply.h"
#include "kernels/cpu/screen.h"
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

/* Biases and penalises the tokens from `first` to `end`. A larger logit stays at least as large. */
static void adjust(candidates *c, const lt_sample_args *args, int row, int first, int end) {
    const lt_sample_request *sample = &args->samples[row];
    const lt_sampling *settings = &args->settings[sample->batch_slot];
    const uint16_t *counts = args->counts + (int64_t)sample->batch_slot * args->vocab;
    for (const latens_logit_bias *b = settings->biases; b < settings->biases + settings->bias_count; b++)
        if (b->token >= first && b->token < end)
            c->logits[b->token] += b->bias;
    if (lt_has_penalties(settings))
        for (int token = first; token < end; token++)
            if (counts[token] || sample->drafted)
                c->logits[token] =
                    lt_penalize(settings, c->logits[token], lt_count_at(sample, counts, token));
}

/* Most words are full or empty. */
static void apply_mask(candidates *c, const uint32_t *mask) {
    for (int first = 0; first < c->vocab; first += 32) {
        uint32_t word = mask[first / 32];
        for (int i = 0; word != UINT32_MAX && i < LT_MIN(32, c->vocab - first); i++)
            c->logits[first + i] = word >> i & 1 ? c->logits[first + i] : -INFINITY;
    }
}

static void adjust_and_bar(candidates *c, const lt_sample_args *args, int row) {
    const lt_sample_request *sample = &args->samples[row];
    const lt_sampling *settings = &args->settings[sample->batch_slot];
    adjust(c, args, row, 0, c->vocab);
    for (int i = 0; sample->position < settings->barred_until && i < settings->barred_count; i++)
        c->logits[settings->barred[i]] = -INFINITY;
    if (sample->mask)
        apply_mask(c, lt_mask_of(args, sample));
}

static void keep_min_p(candidates *c, float p, float temperature) {
    c->floor = p > 0 ? c->top + temperature * logf(p) : -INFINITY;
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

/* Whether none of the SKIPPED tokens from `first` can reach a score. Most such blocks cannot, and the
 * compiler hashes them in vectors. */
enum { SKIPPED = 64 };

static bool all_fall_short(const candidates *c, int first, float temperature, uint64_t stream, float score) {
    float largest = lt_largest(c->logits + first, SKIPPED);
    if (largest < c->floor)
        return true;
    uint64_t least = UINT64_MAX;
    for (uint64_t i = 0; i < SKIPPED; i++) {
        uint64_t bits = lt_mix64(stream + (uint64_t)first + i);
        least = LT_MIN(least, bits);
    }
    return (largest - c->top) / temperature + noise_bound(least) < score;
}

static float score_of(const candidates *c, int token, float temperature, uint64_t stream) {
    return c->logits[token] < c->floor
               ? -INFINITY
               : (c->logits[token] - c->top) / temperature + lt_gumbel_noise(stream, token);
}

/* The first token from `token` on with more than this score, or the vocabulary's size. */
static int next_above(const candidates *c, int token, float temperature, uint64_t stream, float score) {
    for (; token < c->vocab; token++) {
        while (token % SKIPPED == 0 && token + SKIPPED < c->vocab &&
               all_fall_short(c, token, temperature, stream, score))
            token += SKIPPED;
        if (c->logits[token] >= c->floor &&
            (c->logits[token] - c->top) / temperature + noise_bound(lt_mix64(stream + (uint64_t)token)) >=
                score &&
            score_of(c, token, temperature, stream) > score)
            break;
    }
    return token;
}

static int sample_token(const candidates *c, float temperature, uint64_t stream) {
    int best = 0;
    float best_score = -INFINITY;
    for (int token = 0; (token = next_above(c, token, temperature, stream, best_score)) < c->vocab; token++) {
        best_score = score_of(c, token, temperature, stream);
        best = token;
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
    keep_min_p(c, settings->min_p, temperature);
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
    candidates c = {.vocab = args->vocab, .logits = buffer, .probs = buffer + args->vocab};
    memcpy(c.logits, lt_row(args->logits, row), (size_t)c.vocab * sizeof *c.logits);
    adjust_and_bar(&c, args, row);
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

static float *take_buffers(lt_exec *exec, int vocab) {
    return lt_take_floats(exec, (int64_t)exec->device->processors * 2 * vocab);
}

void lt_cpu_sample(lt_exec exec, const lt_sample_args *args) {
    sample_job job = {args, take_buffers(&exec, args->vocab)};
    lt_cpu_run(exec.device, args->count, sample_row, &job);
}

/* With a screen, the logits start as upper bounds. Those that could matter are *refined*: computed from the
 * head. */

enum {
    UNDECIDED = -1,
    MOST_SCREENED_TOP_K = 256,
    SPARE_TOKENS = 15,
    REFINED_SHARE = 32, /* refining one row in this many takes about as long as the screen saves */
    LONGEST_BACKOFF = 64,
};

/* Top-p refines tokens down to e to the minus this of the sampled one's probability. */
static const float TOP_P_REACH = 2;

typedef struct screened_job {
    const lt_screened_sample_args *args;
    lt_panels input;
    float *buffers; /* [threads][2][vocab] */
    int32_t *tokens;
} screened_job;

typedef struct screened_row {
    candidates c;
    const lt_screened_sample_args *args;
    int row;
    lt_panels input;
    bool *refined; /* [vocab] */
    int budget;    /* of rows; negative once the whole head is needed */
} screened_row;

static void refine(screened_row *r, int token) {
    float *logit = &r->c.logits[token];
    if (r->refined[token] || *logit == -INFINITY)
        return;
    r->refined[token] = true;
    lt_multiply(lt_weight_rows(&r->args->screen.head, token, 1), &r->input,
                &(lt_panels){.data = logit, .tokens = 1, .lanes = 1});
    r->budget = isfinite(*logit) ? r->budget - 1 : -1;
    adjust(&r->c, &r->args->sample, r->row, token, token + 1);
}

static void refine_down_to(screened_row *r, float least) {
    for (int first = 0; first < r->c.vocab && r->budget >= 0; first += SKIPPED) {
        int end = LT_MIN(first + SKIPPED, r->c.vocab);
        if (lt_largest(r->c.logits + first, end - first) < least)
            continue;
        for (int token = first; token < end; token++)
            if (r->c.logits[token] >= least)
                refine(r, token);
    }
}

/* Afterwards the `count` largest logits are refined, with all that tie with them. The largest bounds give a
 * first idea of those, and a few spare ones a much better one. */
static void refine_largest(screened_row *r, int count) {
    int32_t tokens[MOST_SCREENED_TOP_K + SPARE_TOKENS];
    float logits[MOST_SCREENED_TOP_K + SPARE_TOKENS];
    int found = lt_find_largest(r->c.logits, r->c.vocab, count + SPARE_TOKENS, tokens);
    for (int i = 0; i < found; i++) {
        refine(r, tokens[i]);
        logits[i] = r->c.logits[tokens[i]];
    }
    refine_down_to(r, logits[tokens[lt_find_largest(logits, found, count, tokens) - 1]]);
}

/* sample_token, which refines a token before it takes the lead. The likeliest one's score is the first bar.
 */
static int sample_refining(screened_row *r, int likeliest, float temperature, uint64_t stream) {
    const candidates *c = &r->c;
    int best = likeliest;
    float best_score = nextafterf(score_of(c, best, temperature, stream), -INFINITY);
    for (int token = 0;
         r->budget >= 0 && (token = next_above(c, token, temperature, stream, best_score)) < c->vocab;
         token++) {
        refine(r, token);
        float score = score_of(c, token, temperature, stream);
        best = score > best_score ? token : best;
        best_score = fmaxf(score, best_score);
    }
    return best;
}

/* Leaving out tokens below this one lowers the total, so top-p can only keep fewer than it would of all. */
static bool surely_in_top_p(screened_row *r, int token, float p, float temperature) {
    candidates *c = &r->c;
    if (p >= 1 || c->logits[token] == c->top)
        return true;
    refine_down_to(r, c->logits[token] - TOP_P_REACH * temperature);
    for (int i = 0; i < c->vocab; i++)
        c->logits[i] = r->refined[i] ? c->logits[i] : -INFINITY;
    keep_top_p(c, p, temperature);
    return c->logits[token] >= c->floor;
}

/* The best of all tokens is also the best of any part that has it, so top-p need only be checked. */
static int choose_refining(screened_row *r) {
    candidates *c = &r->c;
    const lt_sample_args *args = &r->args->sample;
    const lt_sample_request *sample = &args->samples[r->row];
    const lt_sampling *settings = &args->settings[sample->batch_slot];
    float temperature = lt_temperature(args, sample);
    refine_largest(r, temperature > 0 ? LT_MAX(settings->top_k, 1) : 1);
    int32_t likeliest = 0;
    lt_find_largest(c->logits, c->vocab, 1, &likeliest);
    c->top = c->logits[likeliest];
    if (temperature == 0 || !isfinite(c->top))
        return likeliest;
    if (settings->top_k > 0)
        return choose(c, args, r->row);
    keep_min_p(c, settings->min_p, temperature);
    int token = sample_refining(r, likeliest, temperature,
                                lt_noise_stream(settings->seed, sample->position, args->draft));
    return surely_in_top_p(r, token, settings->top_p, temperature) ? token : UNDECIDED;
}

static void sample_screened_row(const void *shared, int row, int thread) {
    const screened_job *job = shared;
    const lt_sample_args *args = &job->args->sample;
    float *buffer = job->buffers + (int64_t)thread * 2 * args->vocab;
    screened_row r = {.c = {.vocab = args->vocab, .logits = lt_row(args->logits, row), .probs = buffer},
                      .args = job->args,
                      .row = row,
                      .input = lt_panels_part(&job->input, row, 1),
                      .refined = memset(buffer + args->vocab, 0, (size_t)args->vocab * sizeof(bool)),
                      .budget = args->vocab / REFINED_SHARE};
    job->tokens[row] = UNDECIDED;
    if (!isfinite(lt_largest(r.c.logits, args->vocab)))
        return;
    adjust_and_bar(&r.c, args, row);
    int token = choose_refining(&r);
    job->tokens[row] = r.budget < 0 ? UNDECIDED : token;
}

static bool wants_only_tokens(const lt_sample_args *args) {
    for (const lt_sample_request *sample = args->samples; sample < args->samples + args->count; sample++)
        if (sample->given >= 0 || sample->top_count >= 0 ||
            args->settings[sample->batch_slot].top_k > MOST_SCREENED_TOP_K)
            return false;
    return true;
}

/* `exec` is what the input leaves of the scratch. */
static bool find_tokens(lt_exec exec, screened_job *job) {
    const lt_screened_sample_args *args = job->args;
    int count = args->sample.count;
    lt_scaled_row rows[LT_SCREEN_TOKENS];
    lt_list_rows(args->input, count, rows);
    lt_pack(&job->input, args->screen.head.columns, rows, NULL);
    lt_round_input(&job->input, &args->screen.head);
    lt_bound_logits(exec, args->screen, args->input, &job->input, args->sample.logits);
    job->buffers = take_buffers(&exec, args->sample.vocab);
    lt_cpu_run(exec.device, count, sample_screened_row, job);
    for (int row = 0; row < count; row++)
        if (job->tokens[row] == UNDECIDED)
            return false;
    return true;
}

bool lt_cpu_sample_screened(lt_exec exec, const lt_screened_sample_args *args) {
    const lt_sample_args *sample = &args->sample;
    if (sample->count > LT_SCREEN_TOKENS || !wants_only_tokens(sample))
        return false;
    int32_t tokens[LT_SCREEN_TOKENS];
    screened_job job = {.args = args, .tokens = tokens};
    job.input = lt_take_input(&exec, sample->count, &args->screen.head, LT_16_BIT_INPUT);
    if (job.input.lanes > 1) /* one row alone would be summed in another order */
        return false;
    lt_screen_backoff *backoff = args->screen.memory;
    if (backoff->calls_left) {
        backoff->calls_left--;
        return false;
    }
    if (!find_tokens(exec, &job)) {
        backoff->calls_left = backoff->next_calls;
        backoff->next_calls = LT_MIN(2 * backoff->next_calls + 1, LONGEST_BACKOFF);
        return false;
    }
    backoff->next_calls = 0;
    for (int row = 0; row < sample->count; row++) {
        sample->results[row] = (latens_logprobs){.token = tokens[row]};
        if (lt_sample_is_final(sample, &sample->samples[row]))
            lt_commit_token(sample, sample->samples[row].batch_slot, tokens[row]);
    }
    return true;
}
