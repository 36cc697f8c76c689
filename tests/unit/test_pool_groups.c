/* Every kind of cache group through the real pool. The simulator checks each row and state that comes back.
 */
#include "scratch_folder.h"
#include "simulator.h"

#include <glob.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

static const sim_config MODELS[] = {
    {.tokens_per_row = 0},
    {.tokens_per_row = 4},
    {.window = 40, .pages_per_window_block = 3},
    {.window = 600, .tokens_per_row = 128, .compressed_window = 8},
    {.pages_per_state = 3},
    {.tokens_per_row = 4, .window = 40, .pages_per_window_block = 3, .pages_per_state = 3}};

static int32_t read_prompt(simulator *sim, const int32_t *tokens, int32_t count) {
    lt_scheduler_reset_prefix_cache(sim->scheduler);
    return sim_run(sim, (sim_prompt){.tokens = tokens, .count = count, .max_tokens = 3, .seed = 1})->cached;
}

static void another_engine_resumes_from_the_store(void **folder) {
    for (int m = 0; m < (int)LT_COUNT(MODELS); m++) {
        char url[512];
        snprintf(url, sizeof url, "file://%s/%d", (const char *)*folder, m);
        sim_config config = MODELS[m];
        config.host_blocks = 200;
        config.store = url;
        config.retention_interval = 700;
        simulator *sim = sim_create(config);
        sim_text text = sim_text_of(0, 0, 1, 1282), fork = sim_text_of(1, 900, 2, 10);
        sim_prompt prompt = {.tokens = text.tokens, .count = 1282, .stable_count = 1270, .max_tokens = 31};
        memcpy(text.tokens, sim_run(sim, prompt)->prompt.tokens, (1282 + 31) * sizeof *text.tokens);
        sim_destroy(sim);

        config.page_size = 64;
        sim = sim_create(config);
        assert_int_equal(read_prompt(sim, text.tokens, 1282), 1281);
        assert_int_equal(read_prompt(sim, text.tokens, 1282 + 40), 1282 + 30);
        assert_int_equal(read_prompt(sim, text.tokens, 1275), 1270);
        bool anywhere = !config.window && !config.pages_per_state;
        assert_int_equal(read_prompt(sim, fork.tokens, fork.count), anywhere ? 768 : 700);
        sim_destroy(sim);
    }
}

static void a_window_is_saved_only_before_resume_points(void **folder) {
    char url[512], pattern[512];
    snprintf(url, sizeof url, "file://%s", (const char *)*folder);
    snprintf(pattern, sizeof pattern, "%s/*/*.kv", (const char *)*folder);
    simulator *sim = sim_create((sim_config){.window = 40, .host_blocks = 200, .store = url});
    sim_text text = sim_text_of(0, 0, 1, 7 * LT_CHUNK + 10);
    sim_run(sim, (sim_prompt){.tokens = text.tokens, .count = text.count});
    sim_destroy(sim);
    glob_t values;
    assert_int_equal(glob(pattern, 0, NULL, &values), 0);
    /* Both layers have a partial chunk before the last token and one after it. */
    assert_int_equal(values.gl_pathc, (7 + 2) + (1 + 2));
    globfree(&values);
}

/* The prompt is read in one step, and has more chunks than the host blocks can stage. */
static void a_finished_request_is_saved_whole_through_few_host_blocks(void **folder) {
    for (int m = 0; m < (int)LT_COUNT(MODELS); m++) {
        char url[512];
        snprintf(url, sizeof url, "file://%s/%d", (const char *)*folder, m);
        sim_config config = MODELS[m];
        config.store = url;
        config.tokens = 2048;
        config.host_blocks = m < 2 ? 1 : 4;
        sim_text text = sim_text_of(0, 0, 1, 2000);
        simulator *sim = sim_create(config);
        read_prompt(sim, text.tokens, text.count);
        sim_destroy(sim);
        config.host_blocks = 200;
        sim = sim_create(config);
        assert_int_equal(read_prompt(sim, text.tokens, text.count), 1999);
        sim_destroy(sim);
    }
}

static int below(uint64_t *random, int bound) {
    return (int)(lt_mix64(++*random) % (uint64_t)bound);
}

/* Next turns, resends and forks of earlier requests, several at once, on a device that holds about two. */
static uint64_t run_traffic(sim_config config, uint64_t seed) {
    uint64_t random = lt_mix64(seed);
    config.page_size = 1 << 2 * below(&random, 4);
    config.max_length = 1400;
    config.event_block_size = seed % 2 ? 16 : 0;
    config.tokens = 50 + below(&random, 600);
    config.retention_interval = below(&random, 2) * 300;
    config.drafts = below(&random, 2) * 3;
    config.drafter.repeated_tokens = config.drafts && !config.pages_per_state;
    config.host_blocks = 12 << below(&random, 6);
    lt_geometry geometry = sim_geometry(config);
    config.pages = (int)lt_pages_needed(&geometry, config.max_length) * (1 + below(&random, 2));
    simulator *sim = sim_create(config);
    for (int i = 0; i < 24; i++) {
        sim_text text = sim_text_of(0, 0, 1 + i, 1 + below(&random, 700));
        if (i && below(&random, 5)) {
            const sim_request *old = sim->requests.items[below(&random, i)];
            const int ends[] = {old->prompt.count, old->prompt.count + old->generated,
                                below(&random, old->prompt.count)};
            int shared = ends[below(&random, 3)];
            text = sim_text_of(0, shared, 1 + i, below(&random, 2) ? !shared : 1 + below(&random, 300));
            memcpy(text.tokens, old->prompt.tokens, (size_t)shared * sizeof *text.tokens);
        }
        sim_add(sim, (sim_prompt){.tokens = text.tokens,
                                  .count = LT_MIN(text.count, 1380),
                                  .max_tokens = below(&random, 20)});
        for (int steps = below(&random, 30); steps > 0; steps--)
            sim_advance(sim);
        if (below(&random, 6) == 0)
            lt_scheduler_reset_prefix_cache(sim->scheduler);
    }
    sim_drain(sim);
    latens_stats stats = sim_stats(sim);
    assert_int_equal(stats.running + stats.waiting, 0);
    sim_destroy(sim);
    return stats.pool_host_hits;
}

static void random_traffic_restores_what_it_saved(void **state) {
    (void)state;
    for (size_t m = 0; m < LT_COUNT(MODELS); m++) {
        uint64_t hits = 0;
        for (uint64_t seed = 0; seed < 40; seed++)
            hits += run_traffic(MODELS[m], seed);
        assert_true(hits > 20000);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_FOLDER_TEST(another_engine_resumes_from_the_store),
        SCRATCH_FOLDER_TEST(a_window_is_saved_only_before_resume_points),
        SCRATCH_FOLDER_TEST(a_finished_request_is_saved_whole_through_few_host_blocks),
        cmocka_unit_test(random_traffic_restores_what_it_saved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
