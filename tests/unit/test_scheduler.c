/* The scheduling policy: fairness, preemption, cancellation and failure. */
#include "simulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { STATE_PAGES = 4, LONG_PROMPT = 100000 };

static sim_request *add_text(simulator *sim, sim_text text, int32_t max_tokens) {
    return sim_add(sim, (sim_prompt){text.tokens, text.count, .max_tokens = max_tokens});
}

/* The prompt starts as sim_text_of's text does. */
static sim_request *add_long_prompt(simulator *sim, int text) {
    int32_t *tokens = malloc(LONG_PROMPT * sizeof *tokens);
    assert_non_null(tokens);
    for (int i = 0; i < LONG_PROMPT; i++)
        tokens[i] = sim_token(text, i);
    sim_request *request = sim_add(sim, (sim_prompt){tokens, LONG_PROMPT, .max_tokens = 2});
    free(tokens);
    return request;
}

/* Steps from now until its first token. */
static int64_t await_first_token(simulator *sim, const sim_request *request) {
    int64_t start = sim->completed;
    while (!request->generated)
        assert_true(sim_advance(sim));
    return sim->completed - start;
}

/* The cache has room for four of the long prompts. Those that wait must not evict the conversation. */
static void a_cached_turn_passes_long_cold_prompts(void **state) {
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        simulator *sim = sim_create((sim_config){.pages_per_state = variant % 2 * STATE_PAGES,
                                                 .pages = 4 * LONG_PROMPT / 16 + 60,
                                                 .tokens = 2048,
                                                 .max_length = LONG_PROMPT + 2});
        add_text(sim, sim_text_of(0, 0, 1, 1500), 0);
        sim_drain(sim);
        for (int i = 0; i < (variant / 2 ? 6 : 1); i++)
            add_long_prompt(sim, 10 + i);
        sim_advance(sim);
        sim_request *turn = add_text(sim, sim_text_of(1, 1500, 2, 50), 1);
        assert_int_equal(await_first_token(sim, turn), 2); /* the step in flight, and its own */
        assert_int_equal(turn->cached, 1500);
        sim_destroy(sim);
    }
}

static void a_short_prompt_does_not_wait_for_a_leader_that_is_held_up(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages = 1 << 17, .max_length = LONG_PROMPT + 2});
    add_long_prompt(sim, 1);
    add_long_prompt(sim, 2);
    sim_request *follower = add_text(sim, sim_text_of(2, 100, 3, 20), 1);
    assert_in_range(await_first_token(sim, follower), 1, 4);
    assert_int_equal(follower->cached, 100);
    sim_destroy(sim);
}

static void a_long_prompt_gets_half_of_every_step(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.tokens = 200, .batch_slots = 64});
    const sim_request *longest = add_text(sim, sim_text_of(0, 0, 1, 2000), 1);
    for (int text = 2; !longest->generated; sim_advance(sim)) {
        assert_in_range(sim->completed, 0, 2000 / 100);
        for (int i = 0; i < 4; i++)
            add_text(sim, sim_text_of(0, 0, text++, 60), 1);
    }
    sim_destroy(sim);
}

static void short_requests_cannot_keep_a_large_one_out(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages = 100, .max_length = 1600});
    add_text(sim, sim_text_of(0, 0, 1, 300), 20);
    const sim_request *large = add_text(sim, sim_text_of(0, 0, 2, 1590), 1);
    for (int text = 3; !large->generated; sim_advance(sim)) {
        assert_in_range(sim->completed, 0, 60);
        add_text(sim, sim_text_of(0, 0, text++, 10), 10);
    }
    assert_true(sim->requests.items[2]->generated == 10);
    sim_destroy(sim);
}

static sim_request *add_with_priority(simulator *sim, sim_text text, int32_t max_tokens, int priority) {
    return sim_add(sim,
                   (sim_prompt){text.tokens, text.count, .max_tokens = max_tokens, .priority = priority});
}

static void lower_priorities_are_admitted_first(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.batch_slots = 1});
    const int priorities[] = {5, -1, 5, 0}, places[] = {2, 0, 3, 1};
    for (int i = 0; i < 4; i++)
        add_with_priority(sim, sim_text_of(0, 0, 1 + i, 10), 1, priorities[i]);
    sim_drain(sim);
    for (int i = 0; i < 4; i++)
        assert_int_equal(sim->requests.items[i]->first_token_step, 1 + places[i]);
    sim_destroy(sim);
}

/* It shares its first 300 tokens with the last of several prompts that are being read. */
static void an_urgent_prompt_is_read_first_and_hurries_its_leader(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.tokens = 100});
    for (int text = 1; text <= 9; text++)
        add_with_priority(sim, sim_text_of(0, 0, text, text < 9 ? 200 : 900), 1, 1);
    sim_advance(sim);
    const sim_request *urgent = add_with_priority(sim, sim_text_of(9, 300, 10, 400), 1, 0);
    assert_in_range(await_first_token(sim, urgent), 1, 1 + 300 / 50 + 1 + 400 / 100);
    assert_int_equal(urgent->cached, 300);
    sim_destroy(sim);
}

static void the_last_priority_is_preempted(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages = 30, .max_length = 400});
    const sim_request *older = add_with_priority(sim, sim_text_of(0, 0, 1, 60), 300, 1);
    sim_advance(sim);
    const sim_request *urgent = add_with_priority(sim, sim_text_of(0, 0, 2, 60), 300, 0);
    while (urgent->handle)
        sim_advance(sim);
    assert_true(sim_stats(sim).preemptions > 0 && older->generated < 300);
    sim_destroy(sim);
}

static void decodes_go_on_during_a_prefill(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.tokens = 64});
    const sim_request *decoding = add_text(sim, sim_text_of(0, 0, 1, 10), 100);
    sim_advance(sim);
    add_text(sim, sim_text_of(0, 0, 2, 2000), 1);
    sim_drain(sim);
    assert_int_equal(decoding->generated, 100);
    assert_int_equal(sim->completed, 100);
    assert_int_equal(sim->tokens_computed, 109 + 2000); /* nothing past max_tokens */
    sim_destroy(sim);
}

static void preempted_requests_finish_and_score_their_prompt_once(void **state) {
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        sim_config config = {.pages_per_state = variant % 2, .pages = 30, .tokens = 16, .max_length = 400};
        config.no_prefix_caching = variant / 2;
        simulator *sim = sim_create(config);
        for (int i = 0; i < 6; i++) {
            sim_text text = sim_text_of(0, 0, 1 + i, 60);
            sim_add(sim, (sim_prompt){text.tokens, text.count, .max_tokens = 300, .scored = true});
        }
        sim_drain(sim);
        for (int i = 0; i < 6; i++)
            assert_true(sim->requests.items[i]->generated == 300 && sim->requests.items[i]->scores == 59);
        latens_stats stats = sim_stats(sim);
        assert_true(stats.preemptions > 0);
        assert_int_equal(stats.prompt_tokens, 6 * 60);
        assert_int_equal(stats.generated_tokens, 6 * 300);
        sim_destroy(sim);
    }
}

static void the_longest_request_fits_the_fewest_pages_after_any_hit(void **state) {
    (void)state;
    for (int states = 0; states <= STATE_PAGES; states += STATE_PAGES) {
        lt_geometry geometry = sim_geometry((sim_config){.pages_per_state = states});
        int pages = (int)lt_pages_needed(&geometry, 64);
        simulator *sim =
            sim_create((sim_config){.pages_per_state = states, .pages = pages, .max_length = 64});
        for (int length = 1; length < 64; length++) {
            const sim_request *request = add_text(sim, sim_text_of(0, 0, 1, length), 64 - length);
            sim_drain(sim);
            assert_int_equal(request->generated, 64 - length);
        }
        sim_destroy(sim);
    }
}

/* Cancelled while waiting, following, prefilling and decoding, with one step in flight or two. */
static void cancelling_in_any_state_leaks_nothing(void **state) {
    (void)state;
    simulator *sim =
        sim_create((sim_config){.pages_per_state = 2, .pages = 200, .batch_slots = 2, .tokens = 32});
    for (int round = 0; round < 1000; round++) {
        sim_request *requests[3];
        for (int i = 0; i < 3; i++)
            requests[i] = add_text(sim, sim_text_of(10 + round, 50, 1 + i, 20), 30);
        for (int i = 0; i < round % 11; i++)
            sim_advance(sim);
        if (round % 2)
            sim_schedule(sim);
        for (int i = 0; i < 3; i++)
            sim_finish(sim, requests[(round + i) % 3]);
        assert_int_equal(sim_stats(sim).pages_in_use, 0);
        sim_audit(sim);
    }
    sim_destroy(sim);
}

/* The NaN in the second chunk spoils all of that chunk's rows, which the other request was waiting for. */
static void nan_fails_one_request_and_is_never_shared(void **state) {
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        simulator *sim =
            sim_create((sim_config){.pages_per_state = variant % 2 * STATE_PAGES, .tokens = 100});
        sim_text bad = sim_text_of(1, 180, 2, 200);
        bad.tokens[190] = SIM_POISON;
        const sim_request *failing = add_text(sim, bad, variant / 2 * 5);
        const sim_request *innocent = add_text(sim, sim_text_of(1, 180, 3, 30), 5);
        sim_drain(sim);
        assert_true(failing->failed && failing->generated == 0);
        assert_true(!innocent->failed && innocent->generated == 5);
        assert_int_equal(innocent->cached, variant % 2 ? 0 : 100);
        sim_destroy(sim);
    }
}

static void memory_is_reused_before_fresh_pages_are_touched(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages_per_state = STATE_PAGES, .no_prefix_caching = true});
    for (int text = 1; text < 20; text++) {
        add_text(sim, sim_text_of(0, 0, text, 100), 61);
        sim_drain(sim);
    }
    for (int page = 0; page < 100; page++)
        assert_int_equal(sim->writers[page] != 0, page < 10 + 2 * STATE_PAGES);
    sim_destroy(sim);
}

static void impossible_requests_and_limits_are_refused(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.max_length = 100});
    const int32_t tokens[101] = {0};
    const lt_sampling sampling = {0};
    const int cases[][3] = {{0, 0, 1},   {101, 0, 0}, {50, 0, 51},
                            {50, 0, -1}, {50, 51, 1}, {50, 0, INT32_MAX}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        lt_sequence_spec spec = {
            NULL, tokens, cases[i][0], cases[i][1], .max_tokens = cases[i][2], .sampling = &sampling};
        lt_sequence *request;
        assert_int_equal(lt_scheduler_add(sim->scheduler, &spec, &request, NULL), LATENS_INVALID);
    }
    lt_scheduler_config config = sim->config;
    config.limits.pages = 6;
    lt_scheduler *scheduler;
    assert_int_equal(lt_scheduler_create(&config, &scheduler, NULL), LATENS_INVALID);
    sim_destroy(sim);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cached_turn_passes_long_cold_prompts),
        cmocka_unit_test(a_short_prompt_does_not_wait_for_a_leader_that_is_held_up),
        cmocka_unit_test(a_long_prompt_gets_half_of_every_step),
        cmocka_unit_test(short_requests_cannot_keep_a_large_one_out),
        cmocka_unit_test(lower_priorities_are_admitted_first),
        cmocka_unit_test(an_urgent_prompt_is_read_first_and_hurries_its_leader),
        cmocka_unit_test(the_last_priority_is_preempted),
        cmocka_unit_test(decodes_go_on_during_a_prefill),
        cmocka_unit_test(preempted_requests_finish_and_score_their_prompt_once),
        cmocka_unit_test(the_longest_request_fits_the_fewest_pages_after_any_hit),
        cmocka_unit_test(cancelling_in_any_state_leaks_nothing),
        cmocka_unit_test(nan_fails_one_request_and_is_never_shared),
        cmocka_unit_test(memory_is_reused_before_fresh_pages_are_touched),
        cmocka_unit_test(impossible_requests_and_limits_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
