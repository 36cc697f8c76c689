/* The definition of sampling samples from the distribution that its settings describe. */
#include "kernels/kernels.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { VOCAB = 6, SAMPLES = 20000 };

static const double probabilities[VOCAB] = {0.05, 0.4, 0.1, 0.25, 0.15, 0.05};

/* Pearson's statistic against `weights`, in which 0 means never. */
static double chi_squared(lt_sampling settings, uint16_t count_of_1, const double *weights) {
    int seen[VOCAB] = {0};
    for (int i = 0; i < SAMPLES; i++) {
        float logits[VOCAB];
        uint16_t counts[VOCAB] = {0, count_of_1};
        int32_t latest;
        latens_logprobs result;
        for (int token = 0; token < VOCAB; token++)
            logits[token] = (float)log(probabilities[token]);
        settings.seed = (uint64_t)i / 100;
        lt_sample_request sample = {.position = i % 100, .given = -1};
        lt_reference_kernels()->sample(
            (lt_exec){0},
            &(lt_sample_args){
                1, VOCAB, {logits, LT_F32, VOCAB}, &sample, &settings, counts, &latest, &result});
        assert_float_equal(result.logprob, log(probabilities[result.token]), 1e-6);
        seen[result.token]++;
    }
    double total = 0, statistic = 0;
    for (int token = 0; token < VOCAB; token++)
        total += weights[token];
    for (int token = 0; token < VOCAB; token++) {
        double expected = SAMPLES * weights[token] / total;
        statistic += pow(seen[token] - expected, 2) / fmax(expected, 1e-9);
    }
    return statistic;
}

static void samples_follow_the_settings(void **state) {
    (void)state;
    const double limit = 25.7; /* passed by chance once in 10,000, with five degrees of freedom */
    const lt_sampling plain = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    lt_sampling s = plain;
    assert_true(chi_squared(s, 0, probabilities) < limit);
    s.temperature = 1.1f; /* the test notices a small error */
    assert_true(chi_squared(s, 0, probabilities) > limit);
    s.temperature = 0.5f;
    assert_true(chi_squared(s, 0, (double[]){25, 1600, 100, 625, 225, 25}) < limit);

    s = plain;
    s.top_k = 4;
    assert_true(chi_squared(s, 0, (double[]){0, 40, 10, 25, 15, 0}) < limit);
    s.top_p = 0.7f; /* of what top-k left: 65 of 90 is enough */
    assert_true(chi_squared(s, 0, (double[]){0, 40, 0, 25, 0, 0}) < limit);
    s = plain;
    s.min_p = 0.3f;
    assert_true(chi_squared(s, 0, (double[]){0, 40, 0, 25, 15, 0}) < limit);

    s = plain;
    s.repetition_penalty = 2;
    s.frequency_penalty = logf(2);
    s.bias_count = 1;
    s.biases[0] = (latens_logit_bias){5, logf(3)};
    assert_true(chi_squared(s, 2, (double[]){5, 40 * 0.4 / 4, 10, 25, 15, 15}) < limit);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(samples_follow_the_settings)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
