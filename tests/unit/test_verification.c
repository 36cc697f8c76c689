/* Whatever the drafter draft tokens, replies have the target's distribution. Both are Markov chains over a
 * few tokens, so that distribution is a product of known numbers. */
#include "kernels/scratch.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { VOCAB = 3, DRAFTS = 3, LENGTH = 4, REPLIES = 81, TRIALS = 20000 };

/* With 80 degrees of freedom, chance exceeds this once in ten thousand times. */
static const double chi_square_bound = 135.8;

static const float target[VOCAB][VOCAB] = {{0.5f, 0.3f, 0.2f}, {0.15f, 0.25f, 0.6f}, {0.35f, 0.45f, 0.2f}};
static const float drafter[VOCAB][VOCAB] = {{0.2f, 0.3f, 0.5f}, {0.4f, 0.2f, 0.4f}, {0.3f, 0.65f, 0.05f}};

typedef enum rule { GREEDY_DRAFT_TOKENS, STANDARD, BLOCK, WRONG_DRAFT_PROBS } rule;

typedef struct bench {
    lt_exec exec;
    lt_sampling settings;
    float logits[DRAFTS + 1][VOCAB], probs[DRAFTS + 1][VOCAB], draft_probs[DRAFTS][VOCAB];
    lt_sample_request samples[DRAFTS + 1];
    latens_logprobs results[DRAFTS + 1];
    int32_t latest;
} bench;

static void set_logits(float *logits, const float *probabilities) {
    for (int i = 0; i < VOCAB; i++)
        logits[i] = logf(probabilities[i]);
}

/* One step after `reply[position - 1]`. Returns how many tokens it adds. */
static int step(bench *b, rule chosen, int32_t *reply, int position) {
    const lt_kernels *kernels = lt_cpu_kernels();
    uint16_t counts[VOCAB];
    lt_sample_args args = {
        1, VOCAB, {b->logits, LT_F32, VOCAB}, b->samples, &b->settings, counts, &b->latest, b->results};
    int32_t inputs[DRAFTS + 1] = {reply[position - 1]};
    args.greedy = chosen == GREEDY_DRAFT_TOKENS;
    for (int i = 0; i < DRAFTS; i++) {
        set_logits(b->logits[0], drafter[inputs[i]]);
        b->samples[0] = (lt_sample_request){0, position + i, -1, -1};
        args.draft = 1 + i;
        args.probs = (lt_rows){b->draft_probs[i], LT_F32, VOCAB};
        kernels->sample(b->exec, &args);
        inputs[i + 1] = b->results[0].token;
        b->draft_probs[i][0] *= chosen == WRONG_DRAFT_PROBS ? 1.25f : 1;
    }
    for (int i = 0; i <= DRAFTS; i++) {
        set_logits(b->logits[i], target[inputs[i]]);
        b->samples[i] = (lt_sample_request){0, position + i, -1, 0, DRAFTS, i, inputs[i]};
    }
    lt_verify_args verify = {
        args, {args.greedy ? NULL : b->draft_probs, LT_F32, VOCAB}, DRAFTS, chosen == BLOCK};
    verify.sampled.count = DRAFTS + 1;
    verify.sampled.draft = verify.sampled.greedy = false;
    verify.sampled.probs.data = b->probs;
    kernels->sample(b->exec, &verify.sampled);
    kernels->verify(b->exec, &verify);
    int added = 0;
    for (; added <= DRAFTS && b->results[added].token != LT_TOKEN_REJECTED; added++) {
        reply[position + added] = b->results[added].token;
        assert_float_equal(b->results[added].logprob, b->logits[added][b->results[added].token], 1e-5);
    }
    assert_int_equal(b->latest, reply[position + added - 1]);
    return added;
}

typedef struct outcome {
    double chi_square, tokens_in_first_step;
} outcome;

static outcome try_rule(bench *b, rule chosen) {
    int seen[REPLIES] = {0};
    outcome found = {0};
    for (int trial = 0; trial < TRIALS; trial++) {
        b->settings =
            (lt_sampling){.temperature = 1, .top_p = 1, .repetition_penalty = 1, .seed = (uint64_t)trial};
        int32_t reply[1 + LENGTH + DRAFTS] = {0};
        int position = 1 + step(b, chosen, reply, 1), number = 0;
        found.tokens_in_first_step += (position - 1.0) / TRIALS;
        while (position <= LENGTH)
            position += step(b, chosen, reply, position);
        for (int i = LENGTH; i >= 1; i--)
            number = number * VOCAB + reply[i];
        seen[number]++;
    }
    for (int number = 0; number < REPLIES; number++) {
        double expected = TRIALS;
        for (int i = 0, rest = number, last = 0; i < LENGTH; i++, last = rest % VOCAB, rest /= VOCAB)
            expected *= target[last][rest % VOCAB];
        found.chi_square += (seen[number] - expected) * (seen[number] - expected) / expected;
    }
    return found;
}

static void every_rule_keeps_the_distribution(void **state) {
    outcome greedy = try_rule(*state, GREEDY_DRAFT_TOKENS), standard = try_rule(*state, STANDARD),
            block = try_rule(*state, BLOCK);
    assert_true(greedy.chi_square < chi_square_bound);
    assert_true(standard.chi_square < chi_square_bound);
    assert_true(block.chi_square < chi_square_bound);
    assert_true(block.tokens_in_first_step > standard.tokens_in_first_step + 0.05);
}

static void a_broken_rule_is_caught(void **state) {
    assert_true(try_rule(*state, WRONG_DRAFT_PROBS).chi_square > chi_square_bound);
}

static int set_up(void **state) {
    bench *b = *state = calloc(1, sizeof *b);
    if (!b || lt_cpu_device_create(1, &b->exec.device, NULL) != LATENS_OK)
        return -1;
    b->exec.scratch_bytes = lt_sample_scratch(lt_target_of(b->exec.device, LT_F32), DRAFTS + 1, VOCAB);
    b->exec.scratch = b->exec.device->ops->allocate(b->exec.device, b->exec.scratch_bytes);
    return b->exec.scratch ? 0 : -1;
}

static int tear_down(void **state) {
    bench *b = *state;
    b->exec.device->ops->release(b->exec.device, b->exec.scratch, b->exec.scratch_bytes);
    b->exec.device->ops->destroy(b->exec.device);
    free(b);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_rule_keeps_the_distribution),
                                       cmocka_unit_test(a_broken_rule_is_caught)};
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
