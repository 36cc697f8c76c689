/* What hits, to the token. The simulator checks every row and state that a hit reads. */
#include "simulator.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { STATE_PAGES = 4 };

/* Runs a prompt that is only read, and gives its cached tokens. */
static int32_t read_prompt(simulator *sim, sim_text text) {
    return sim_run(sim, (sim_prompt){.tokens = text.tokens, .count = text.count})->cached;
}

static void shared_prefixes_of_every_length_hit_exactly(void **state) {
    (void)state;
    const int page_sizes[] = {1, 16, 64, 256};
    for (size_t i = 0; i < LT_COUNT(page_sizes); i++) {
        int pages = 4 * page_sizes[i];
        simulator *sim = sim_create((sim_config){.page_size = page_sizes[i], .pages = 8192, .tokens = 2048});
        read_prompt(sim, sim_text_of(0, 0, 1, pages + 300));
        for (int shared = 0; shared <= pages; shared++)
            assert_int_equal(read_prompt(sim, sim_text_of(1, shared, 2 + shared, 300)), shared);
        sim_destroy(sim);
    }
}

static void a_resend_computes_one_token(void **state) {
    (void)state;
    for (int variant = 0; variant < 8; variant++) {
        int ranks = 1 << variant % 4;
        simulator *sim =
            sim_create((sim_config){.row_ranks = ranks, .pages_per_state = variant / 4, .pages = 1024});
        for (int length = 1, text = 1; length <= 48 * ranks + 1; length++) {
            if ((length + 1) % (16 * ranks) > 2)
                continue;
            assert_int_equal(read_prompt(sim, sim_text_of(0, 0, ++text, length)), 0);
            int64_t before = sim->tokens_computed;
            assert_int_equal(read_prompt(sim, sim_text_of(0, 0, text, length)), length - 1);
            assert_int_equal(sim->tokens_computed - before, 1);
        }
        sim_destroy(sim);
    }
}

/* Whether the reply ends at its limit, or by itself with a step run past the end. */
static void the_next_turn_hits_all_but_the_last_generated_token(void **state) {
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        simulator *sim = sim_create((sim_config){.pages_per_state = variant % 2 * STATE_PAGES});
        sim_text text = sim_text_of(0, 0, 1, 50);
        for (int turn = 0, expected = 0; turn < 20; turn++) {
            int reply = 1 + turn;
            sim_prompt prompt = {text.tokens, text.count, .max_tokens = reply + variant / 2 * 9,
                                 .stop_after = reply};
            const sim_request *request = sim_run(sim, prompt);
            assert_int_equal(request->cached, expected);
            assert_int_equal(request->generated, reply);
            text.count += reply;
            memcpy(text.tokens, request->prompt.tokens, sizeof(int32_t) * text.count);
            expected = text.count - 1;
            text.tokens[text.count++] = 77;
        }
        sim_destroy(sim);
    }
}

static void a_rewritten_generation_prefix_resumes_before_it(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages_per_state = STATE_PAGES});
    sim_text first = sim_text_of(1, 93, 2, 5);
    sim_run(sim, (sim_prompt){first.tokens, first.count, .stable_count = 93, .max_tokens = 10});
    assert_int_equal(sim->completed, 10); /* checkpoints add no step */
    assert_int_equal(read_prompt(sim, sim_text_of(1, 93, 3, 40)), 93);
    sim_destroy(sim);
}

static void a_third_request_resumes_where_two_parted(void **state) {
    (void)state;
    for (int ranks = 1; ranks <= 8; ranks *= 2) {
        simulator *sim = sim_create((sim_config){.row_ranks = ranks, .pages_per_state = STATE_PAGES});
        const int forks[] = {1, 16 * ranks, 16 * ranks + 1, 900};
        for (int i = 0; i < (int)LT_COUNT(forks); i++) {
            uint64_t no_state = sim_stats(sim).missed_no_state;
            assert_int_equal(read_prompt(sim, sim_text_of(10 + i, forks[i], 1, 70)), 0);
            assert_int_equal(read_prompt(sim, sim_text_of(10 + i, forks[i], 2, 70)), 0);
            assert_int_equal(read_prompt(sim, sim_text_of(10 + i, forks[i], 3, 70)), forks[i]);
            assert_int_equal(sim_stats(sim).missed_no_state - no_state, forks[i]);
        }
        sim_destroy(sim);
    }
}

static void long_prompts_have_periodic_checkpoints(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages_per_state = STATE_PAGES, .retention_interval = 300});
    read_prompt(sim, sim_text_of(0, 0, 1, 2000));
    assert_int_equal(read_prompt(sim, sim_text_of(1, 1499, 2, 10)), 1200);
    assert_int_equal(read_prompt(sim, sim_text_of(1, 1800, 3, 10)), 1800);
    sim_destroy(sim);
}

static void requests_that_arrive_together_compute_their_prefix_once(void **state) {
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        simulator *sim = sim_create((sim_config){.pages_per_state = variant % 2 * STATE_PAGES});
        bool copies = variant / 2;
        for (int i = 0; i < 8; i++) {
            sim_text text = sim_text_of(1, 900, copies ? 2 : 2 + i, 21);
            sim_add(sim, (sim_prompt){text.tokens, text.count, .max_tokens = 1});
        }
        sim_drain(sim);
        int shared = copies ? 920 : 900;
        for (int i = 0; i < 8; i++)
            assert_int_equal(sim->requests.items[i]->cached, i ? shared : 0);
        assert_int_equal(sim->tokens_computed, shared + 8 * (921 - shared));
        sim_destroy(sim);
    }
}

static void a_running_request_shares_its_reply(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){0});
    sim_text text = sim_text_of(0, 0, 1, 20);
    const sim_request *running = sim_add(sim, (sim_prompt){text.tokens, text.count, .max_tokens = 500});
    while (running->generated < 30)
        sim_advance(sim);
    assert_int_equal(
        sim_run(sim, (sim_prompt){running->prompt.tokens, 46, .max_tokens = 9, .seed = 1})->cached, 45);
    sim_destroy(sim);
}

static void salts_isolate(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){0});
    sim_text text = sim_text_of(0, 0, 1, 100);
    for (int round = 0; round < 2; round++) {
        for (int salt = 0; salt < 12; salt++)
            sim_add(sim, (sim_prompt){text.tokens, text.count, .salt = salt});
        sim_drain(sim);
    }
    for (int i = 0; i < 24; i++)
        assert_int_equal(sim->requests.items[i]->cached, i < 12 ? 0 : 99);
    sim_destroy(sim);
}

static void a_reset_forgets_running_requests_too(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages_per_state = STATE_PAGES});
    sim_text text = sim_text_of(0, 0, 1, 1000);
    const sim_request *running = sim_add(sim, (sim_prompt){text.tokens, text.count, .max_tokens = 20});
    sim_advance(sim);
    lt_scheduler_reset_prefix_cache(sim->scheduler);
    sim_drain(sim);
    assert_int_equal(running->generated, 20);
    assert_int_equal(read_prompt(sim, text), 0);
    assert_int_equal(read_prompt(sim, text), 999);
    sim_destroy(sim);
}

/* Eviction. */

static void eviction_takes_no_more_than_it_needs(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages = 100, .max_length = 1600});
    read_prompt(sim, sim_text_of(0, 0, 1, 80 * 16));
    read_prompt(sim, sim_text_of(0, 0, 2, 30 * 16));
    assert_int_equal(read_prompt(sim, sim_text_of(1, 80 * 16, 3, 5)), 70 * 16);
    latens_stats stats = sim_stats(sim);
    assert_int_equal(stats.missed_evicted, 10 * 16);
    assert_int_equal(stats.missed_unseen, 110 * 16 + 5);
    sim_destroy(sim);
}

/* Between its uses comes half as much again as the cache holds, so LRU would never hit. */
static void a_prefix_that_keeps_coming_back_outlasts_a_scan(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages = 80, .max_length = 1024});
    for (int round = 0, text = 2; round < 12; round++) {
        int32_t cached = read_prompt(sim, sim_text_of(0, 0, 1, 160));
        if (round >= 4)
            assert_int_equal(cached, 159);
        for (int i = 0; i < 12; i++)
            read_prompt(sim, sim_text_of(0, 0, text++, 160));
    }
    sim_destroy(sim);
}

static void what_was_popular_gives_way(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages = 45, .max_length = 512});
    for (int round = 0; round < 200; round++) {
        for (int i = 0; i < 4; i++) {
            int32_t cached = read_prompt(sim, sim_text_of(0, 0, 1 + round / 100 * 4 + i, 160));
            if (round % 100 >= 10)
                assert_int_equal(cached, 159);
        }
    }
    sim_destroy(sim);
}

/* A long conversation leaves many more states than fit, beside an older prompt that nobody touches. */
static void superseded_checkpoints_go_first(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages_per_state = 10, .pages = 200});
    read_prompt(sim, sim_text_of(0, 0, 1, 300));
    for (int turn = 1; turn <= 30; turn++)
        assert_int_equal(read_prompt(sim, sim_text_of(0, 0, 2, 40 * turn)), 40 * (turn - 1));
    assert_int_equal(read_prompt(sim, sim_text_of(0, 0, 1, 300)), 299);
    sim_destroy(sim);
}

/* The short prompts are the newer, but their states save a hundredth as much. */
static void checkpoints_that_save_little_go_first(void **state) {
    (void)state;
    simulator *sim = sim_create((sim_config){.pages_per_state = 20, .pages = 200});
    read_prompt(sim, sim_text_of(0, 0, 1, 1000));
    for (int text = 2; text < 5; text++)
        read_prompt(sim, sim_text_of(0, 0, text, 10));
    assert_int_equal(read_prompt(sim, sim_text_of(0, 0, 1, 1000)), 999);
    sim_destroy(sim);
}

/* Windows. The rows of 2,000 tokens take 125 pages, and would take 500 more in the windowed layers. */

static simulator *windowed(int pages) {
    return sim_create((sim_config){
        .window = 64, .pages_per_window_block = 4, .pages = pages, .tokens = 48, .retention_interval = 1000});
}

static void a_request_lets_go_of_blocks_behind_its_window(void **state) {
    (void)state;
    simulator *sim = windowed(4096);
    sim_text text = sim_text_of(0, 0, 1, 1600);
    sim_add(sim, (sim_prompt){text.tokens, text.count, .max_tokens = 400});
    uint64_t most = 0;
    while (sim_advance(sim))
        most = LT_MAX(most, sim_stats(sim).pages_in_use);
    assert_in_range(most, 125, 125 + 4 * 6);
    sim_destroy(sim);
}

static void with_room_a_windowed_model_hits_anywhere(void **state) {
    (void)state;
    simulator *sim = windowed(4096);
    read_prompt(sim, sim_text_of(0, 0, 1, 2000));
    for (int shared = 1999; shared > 0; shared -= 37)
        assert_int_equal(read_prompt(sim, sim_text_of(1, shared, 2 + shared, 9)), shared);
    sim_destroy(sim);
}

static void without_room_a_windowed_model_hits_at_its_checkpoints(void **state) {
    (void)state;
    simulator *sim = windowed(300);
    sim_text text = sim_text_of(0, 0, 1, 1800);
    const sim_request *first =
        sim_run(sim, (sim_prompt){text.tokens, text.count, .stable_count = 1500, .max_tokens = 100});
    read_prompt(sim, sim_text_of(0, 0, 2, 600)); /* whose window blocks replace the surplus */
    assert_int_equal(read_prompt(sim, sim_text_of(1, 1500, 3, 5)), 1500);
    assert_int_equal(read_prompt(sim, text), 1799);
    assert_int_equal(sim_run(sim, (sim_prompt){first->prompt.tokens, 1900})->cached, 1899);
    assert_int_equal(read_prompt(sim, sim_text_of(1, 1300, 4, 5)), 1000);
    assert_int_equal(read_prompt(sim, sim_text_of(1, 1300, 5, 5)), 1300);
    assert_int_equal(sim_stats(sim).missed_no_state, 300);
    assert_int_equal(sim_stats(sim).missed_evicted, 0);
    sim_destroy(sim);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shared_prefixes_of_every_length_hit_exactly),
        cmocka_unit_test(a_resend_computes_one_token),
        cmocka_unit_test(the_next_turn_hits_all_but_the_last_generated_token),
        cmocka_unit_test(a_rewritten_generation_prefix_resumes_before_it),
        cmocka_unit_test(a_third_request_resumes_where_two_parted),
        cmocka_unit_test(long_prompts_have_periodic_checkpoints),
        cmocka_unit_test(requests_that_arrive_together_compute_their_prefix_once),
        cmocka_unit_test(a_running_request_shares_its_reply),
        cmocka_unit_test(salts_isolate),
        cmocka_unit_test(a_reset_forgets_running_requests_too),
        cmocka_unit_test(eviction_takes_no_more_than_it_needs),
        cmocka_unit_test(a_prefix_that_keeps_coming_back_outlasts_a_scan),
        cmocka_unit_test(what_was_popular_gives_way),
        cmocka_unit_test(superseded_checkpoints_go_first),
        cmocka_unit_test(checkpoints_that_save_little_go_first),
        cmocka_unit_test(a_request_lets_go_of_blocks_behind_its_window),
        cmocka_unit_test(with_room_a_windowed_model_hits_anywhere),
        cmocka_unit_test(without_room_a_windowed_model_hits_at_its_checkpoints),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
