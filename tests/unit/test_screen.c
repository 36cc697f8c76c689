/* With a head's screen, every CPU table chooses the tokens that it does from all logits. */
#include "kernels/cpu/dispatch.h"
#include "kernels/scratch.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

/* No size is a multiple of a vector's lanes where it need not be. */
enum { VOCAB = 8203, PITCH = VOCAB + 5, WIDTH = 160, GROUP = 32, TOKENS = LT_SCREEN_TOKENS, THREADS = 3 };
enum { SCRATCH_BYTES = 16 << 20, MASK_WORDS = (VOCAB + 31) / 32 };

/* What a call of `sample` changes. */
typedef struct outcome {
    latens_logprobs results[TOKENS];
    int32_t latest[TOKENS];
    uint16_t counts[TOKENS][VOCAB];
} outcome;

typedef struct fixture {
    const lt_cpu_variant *table;
    lt_exec exec;
    uint64_t draws;
    lt_screen screen;
    float weights[VOCAB][WIDTH], stored[VOCAB * WIDTH], scales[VOCAB * WIDTH / GROUP];
    float input[TOKENS][WIDTH], logits[TOKENS][PITCH], bounds[TOKENS][PITCH];
    lt_sampling settings[TOKENS];
    lt_sample_request requests[TOKENS];
    uint32_t masks[2][MASK_WORDS];
    outcome before, whole, screened;
} fixture;

static uint64_t draw(fixture *f) {
    return lt_mix64(++f->draws);
}

static float normal(fixture *f) {
    float sum = 0;
    for (uint64_t bits = draw(f), i = 0; i < 4; i++, bits >>= 16)
        sum += (float)(bits & 0xffff) / 0x1p16f - 0.5f;
    return sum * sqrtf(3);
}

/* As in real heads: a large mean row, some large columns, and rows that repeat, so that logits tie. */
static void draw_weights(fixture *f) {
    for (int row = 0; row < VOCAB; row++)
        for (int i = 0; i < WIDTH; i++)
            f->weights[row][i] = row % 4 == 3 ? f->weights[row - 1][i]
                                              : (float)(i % 7 - 3) / 4 + normal(f) * (i % 50 ? 0.2f : 0.8f);
}

static void draw_input(fixture *f) {
    for (int t = 0; t < TOKENS; t++)
        for (int i = 0; i < WIDTH; i++)
            f->input[t][i] = normal(f) * (i == 17 ? 8 : 1);
}

static void make_screen(fixture *f, lt_dtype dtype) {
    const float *values = f->weights[0];
    for (int first = 0; first < VOCAB * WIDTH; first += GROUP) {
        float largest = 0;
        for (int i = first; i < first + GROUP; i++)
            largest = fmaxf(largest, fabsf(values[i]));
        f->scales[first / GROUP] = largest / 127;
        for (int i = first; i < first + GROUP; i++)
            if (dtype == LT_INT8)
                ((int8_t *)f->stored)[i] = (int8_t)lroundf(values[i] / largest * 127);
            else
                lt_store(f->stored, dtype, i, values[i]);
    }
    f->screen.head = (lt_weight){.data = f->stored, .dtype = dtype, .rows = VOCAB, .columns = WIDTH};
    if (dtype == LT_INT8)
        f->screen.head.groups = (lt_scale_groups){f->scales, LT_F32, GROUP};
    memset(f->screen.memory, 0xff, lt_screen_bytes(f->screen.head));
    f->table->screen.make(f->exec.device, f->screen);
}

static void ask_for(fixture *f, lt_sampling settings) {
    settings.top_p = settings.top_p > 0 ? settings.top_p : 1;
    settings.repetition_penalty = settings.repetition_penalty > 0 ? settings.repetition_penalty : 1;
    for (int t = 0; t < TOKENS; t++) {
        f->settings[t] = settings;
        f->settings[t].seed = draw(f);
        f->requests[t] = (lt_sample_request){.batch_slot = TOKENS - 1 - t, .given = -1, .top_count = -1};
    }
}

static lt_sample_args sample_args(fixture *f, int count, float *logits, outcome *to) {
    *to = f->before;
    return (lt_sample_args){.count = count,
                            .vocab = VOCAB,
                            .logits = {logits, LT_F32, PITCH},
                            .samples = f->requests,
                            .settings = f->settings,
                            .counts = to->counts[0],
                            .latest = to->latest,
                            .results = to->results,
                            .masks = f->masks[0]};
}

/* Samples both ways, and returns whether the screen did. */
static bool compare(fixture *f, int count) {
    lt_rows input = {f->input, LT_F32, WIDTH};
    lt_sample_args whole = sample_args(f, count, f->logits[0], &f->whole);
    f->table->kernels.linear(f->exec, &(lt_linear_args){.tokens = count,
                                                        .dtype = LT_F32,
                                                        .input = input,
                                                        .count = 1,
                                                        .projections = {{f->screen.head, NULL, whole.logits}},
                                                        .may_round = true});
    f->table->kernels.sample(f->exec, &whole);
    bool done = f->table->screen.sample(
        f->exec,
        &(lt_screened_sample_args){f->screen, input, sample_args(f, count, f->bounds[0], &f->screened)});
    assert_memory_equal(&f->screened, done ? &f->whole : &f->before, sizeof(outcome));
    return done;
}

static int count_screened(fixture *f, lt_sampling settings, int calls, int count) {
    int screened = 0;
    for (int call = 0; call < calls; call++) {
        draw_input(f);
        ask_for(f, settings);
        screened += compare(f, count);
    }
    return screened;
}

static void on_every_table(void (*check)(fixture *)) {
    fixture *f = calloc(1, sizeof *f);
    assert_non_null(f);
    assert_int_equal(lt_cpu_device_create(THREADS, &f->exec.device, NULL), LATENS_OK);
    f->exec.scratch = aligned_alloc(LT_DEVICE_ALIGNMENT, f->exec.scratch_bytes = SCRATCH_BYTES);
    f->screen.memory = malloc(lt_screen_bytes((lt_weight){.rows = VOCAB, .columns = WIDTH}));
    for (int i = 0; (f->table = lt_cpu_variant_at(i)); i++) {
        f->draws = 0;
        draw_weights(f);
        check(f);
    }
    free(f->screen.memory);
    free(f->exec.scratch);
    f->exec.device->ops->destroy(f->exec.device);
    free(f);
}

/* A greedy call leaves a bound or the logit itself in every place. */
static void check_bounds(fixture *f, int count) {
    ask_for(f, (lt_sampling){0});
    assert_true(compare(f, count));
    for (int t = 0; t < count; t++) {
        int best = f->whole.results[t].token;
        assert_memory_equal(&f->bounds[t][best], &f->logits[t][best], sizeof(float));
        for (int row = 0; row < VOCAB; row++)
            assert_true(f->bounds[t][row] >= f->logits[t][row]);
    }
}

static void every_type_and_count(fixture *f) {
    static const lt_dtype types[] = {LT_BF16, LT_INT8, LT_F32};
    for (size_t i = 0; i < LT_COUNT(types); i++) {
        make_screen(f, types[i]);
        for (int count = 1; count <= (types[i] == LT_INT8 ? 4 : TOKENS); count++) {
            draw_input(f);
            check_bounds(f, count);
        }
    }
}

/* Rounding to the nearest would lower every small weight of row 2, and every small input of token 1. */
static void small_terms_beside_an_outlier(fixture *f) {
    for (int i = 0; i < WIDTH; i++) {
        float mean = (float)(i % 7 - 3) / 4;
        f->weights[2][i] = mean + (i == 1 ? 30 : -0.6f);
        f->weights[5][i] = mean + (i == 2 ? 0 : 30);
        f->input[0][i] = i == 1 ? 0 : 1;
        f->input[1][i] = i == 2 ? 270 : -1.2f;
    }
    make_screen(f, LT_BF16);
    check_bounds(f, 2);
}

static void every_setting(fixture *f) {
    static const lt_sampling settings[] = {{.temperature = 1},
                                           {.temperature = 0.3f},
                                           {.temperature = 5},
                                           {.temperature = 2, .top_k = 5},
                                           {.temperature = 2, .top_k = 8, .top_p = 0.6f, .min_p = 0.1f},
                                           {.temperature = 1.5f, .min_p = 0.3f}};
    make_screen(f, LT_INT8);
    for (size_t i = 0; i < LT_COUNT(settings); i++)
        assert_in_range(count_screened(f, settings[i], 10, 4), 8, 10);
    /* A token outside the top-p needs all logits. */
    assert_in_range(count_screened(f, (lt_sampling){.temperature = 0.6f, .top_p = 0.8f}, 100, 1), 50, 95);
}

static void penalties_biases_and_masks(fixture *f) {
    make_screen(f, LT_BF16);
    for (int token = 0; token < VOCAB; token++) {
        f->masks[0][token / 32] |= (uint32_t)(draw(f) % 3 == 0) << token % 32;
        f->before.counts[token % TOKENS][token] = (uint16_t)(draw(f) % 3);
    }
    f->masks[1][7] = 0x11;
    for (int call = 0; call < 24; call++) {
        lt_sampling settings = {.temperature = (float)(call % 2),
                                .top_k = call % 3 ? 0 : 4,
                                .repetition_penalty = call % 4 < 2 ? 1.3f : 0.9f,
                                .frequency_penalty = -1,
                                .presence_penalty = 0.5f,
                                .bias_count = 100,
                                .barred_count = LT_MAX_BARRED_TOKENS,
                                .barred_until = 1};
        for (int i = 0; i < settings.bias_count; i++) {
            settings.biases[i] = (latens_logit_bias){80 * i + call, 6 * normal(f)};
            settings.barred[i % LT_MAX_BARRED_TOKENS] = 160 * (i % 50) + call;
        }
        draw_input(f);
        ask_for(f, settings);
        for (int t = 0; t < TOKENS; t++) {
            f->requests[t].mask = t % 3;
            f->requests[t].position = t % 2;
        }
        assert_true(compare(f, TOKENS));
    }
}

static void what_needs_all_logits(fixture *f) {
    const lt_sampling greedy = {0};
    make_screen(f, LT_BF16);
    draw_input(f);
    for (int reason = 0; reason < 5; reason++) {
        ask_for(f, (lt_sampling){.temperature = 1, .top_k = reason == 0 ? 1000 : 0});
        f->requests[1].top_count = reason == 1 ? 0 : -1;
        f->requests[1].given = reason == 2 ? 5 : -1;
        f->input[1][9] = reason == 3 ? NAN : reason == 4 ? -INFINITY : 1;
        assert_false(compare(f, 2));
        assert_int_equal(count_screened(f, greedy, 1, 1), 1);
    }

    memset(f->input, 0, sizeof f->input); /* all logits tie */
    for (int call = 0; call < 4; call++)
        assert_false(compare(f, 1));
    assert_int_equal(count_screened(f, greedy, 3, 1), 0); /* it backs off */
    assert_int_equal(count_screened(f, greedy, 3, 1), 3);

    f->weights[VOCAB - 2][3] = NAN;
    make_screen(f, LT_BF16);
    assert_false(compare(f, 1));
    assert_int_equal(f->whole.results[0].token, LT_TOKEN_NOT_FINITE);
}

#define TEST(name)                          \
    static void test_##name(void **state) { \
        (void)state;                        \
        on_every_table(name);               \
    }
TEST(every_type_and_count)
TEST(small_terms_beside_an_outlier)
TEST(every_setting)
TEST(penalties_biases_and_masks)
TEST(what_needs_all_logits)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_type_and_count), cmocka_unit_test(test_small_terms_beside_an_outlier),
        cmocka_unit_test(test_every_setting), cmocka_unit_test(test_penalties_biases_and_masks),
        cmocka_unit_test(test_what_needs_all_logits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
