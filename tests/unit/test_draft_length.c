/* The choice of a step's draft tokens, against a model of what steps cost. */
#include "speculative/draft_length.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { MOST = 5, STEPS = 1500 };

typedef struct workload {
    int batch;
    double chance, length; /* that each draft token is accepted; or else the synthetic acceptance length */
} workload;

static double uniform(uint64_t *seed) {
    return (double)(lt_mix64(++*seed) >> 11) * 0x1p-53;
}

/* Tokens read more of 256 experts until they read all, and each draft pass costs a tenth of a small step. */
static double step_seconds(int batch, int verified, int proposed) {
    double tokens = batch * (1.0 + verified);
    return 2 + 12 * (1 - pow(1 - 8 / 256.0, tokens)) + 0.02 * tokens + proposed * (0.25 + 0.002 * batch);
}

static int accepted_of(workload w, int drafted, uint64_t *seed) {
    int accepted = 0;
    while (accepted < drafted && uniform(seed) < (w.length ? w.length - 1 - accepted : w.chance))
        accepted++;
    return accepted;
}

/* Tokens a second. As in the engine, a step is chosen before the last one's results have come. Steps grow
 * slower, and the clock is noisy. */
static double serve(lt_draft_lengths *lengths, workload w, int steps) {
    uint64_t seed = 1;
    double tokens = 0, seconds = 0;
    int verified = 0, proposed = lt_draft_lengths_choose(lengths, w.batch);
    for (int step = 0; step < steps; step++) {
        int next = lt_draft_lengths_choose(lengths, w.batch);
        double taken = step_seconds(w.batch, verified, proposed) * (1 + 0.5 * step / STEPS);
        double noise = 1 + 0.04 * uniform(&seed) + (uniform(&seed) < 0.01 ? 5 : 0);
        for (int request = 0; request < w.batch; request++) {
            int accepted = accepted_of(w, verified, &seed);
            lt_draft_lengths_count(lengths, verified, accepted);
            tokens += 1 + accepted;
        }
        if (verified == proposed)
            lt_draft_lengths_time(lengths, w.batch, verified, taken * noise);
        seconds += taken;
        verified = proposed;
        proposed = next;
    }
    return tokens / seconds;
}

static double best_fixed(workload w, int steps) {
    double best = 0;
    for (int tokens = 0; tokens <= MOST; tokens++) {
        lt_draft_lengths lengths;
        lt_draft_lengths_init(&lengths, &(lt_draft_length_rule){0}, tokens);
        best = fmax(best, serve(&lengths, w, steps));
    }
    return best;
}

/* One chooser serves all the workloads of a batch size in turn, so it must also notice that they change. */
static void the_adaptive_choice_is_near_the_best_fixed_one(void **state) {
    (void)state;
    static const workload kinds[] = {{.length = 1},   {.length = 3.5}, {.length = 2},
                                     {.chance = 0.9}, {.chance = 0.3}, {.chance = 0.7}};
    static const int batches[] = {1, 5, 32, 256};
    for (size_t b = 0; b < LT_COUNT(batches); b++) {
        lt_draft_lengths lengths;
        lt_draft_lengths_init(&lengths, &(lt_draft_length_rule){.adaptive = true}, MOST);
        for (size_t k = 0; k < LT_COUNT(kinds); k++) {
            workload w = kinds[k];
            w.batch = batches[b];
            double share = serve(&lengths, w, STEPS) / best_fixed(w, STEPS);
            if (share < 0.92)
                fail_msg("workload %zu at batch %d reaches %.3f of the best", k, w.batch, share);
        }
    }
}

/* Even a drafter that makes no tokens takes a few percent of a step, which leaves this much for trials. */
static void trials_cost_little_soon_after_the_start(void **state) {
    (void)state;
    static const double acceptance_lengths[] = {1, 2, 3.5};
    static const int batches[] = {1, 32, 256};
    for (size_t i = 0; i < LT_COUNT(acceptance_lengths); i++) {
        lt_draft_lengths lengths;
        lt_draft_lengths_init(&lengths, &(lt_draft_length_rule){.adaptive = true}, MOST);
        for (size_t b = 0; b < LT_COUNT(batches); b++) {
            workload w = {.batch = batches[b], .length = acceptance_lengths[i]};
            serve(&lengths, w, 36);
            double share = serve(&lengths, w, 72) / best_fixed(w, 72);
            if (share < 0.96)
                fail_msg("length %g at batch %d reaches %.3f of the best", w.length, w.batch, share);
        }
    }
}

static void ranges_hold_until_the_next_and_are_capped(void **state) {
    (void)state;
    lt_draft_length_rule rule = {.range_count = 3, .ranges = {{1, 2, 9}, {3, 4, 2}, {10, 20, 0}}};
    lt_draft_lengths lengths;
    lt_draft_lengths_init(&lengths, &rule, 3);
    static const int expected[][2] = {{1, 3}, {2, 3}, {3, 2}, {9, 2}, {10, 0}, {500, 0}};
    for (size_t i = 0; i < LT_COUNT(expected); i++)
        assert_int_equal(lt_draft_lengths_choose(&lengths, expected[i][0]), expected[i][1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_adaptive_choice_is_near_the_best_fixed_one),
                                       cmocka_unit_test(trials_cost_little_soon_after_the_start),
                                       cmocka_unit_test(ranges_hold_until_the_next_and_are_capped)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
