/* The engine through its public header, on a small hybrid model with dummy weights. */
#include "latens/engine.h"
#include "scratch_folder.h"

#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { VOCAB = 200, REPLY = 12, CROWD = 6 };

static const char config[] =
    "{\"model_type\": \"kimi_linear\", \"vocab_size\": 200, \"hidden_size\": 48, \"intermediate_size\": 40,"
    " \"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"kv_lora_rank\": 32, \"qk_nope_head_dim\": 8,"
    " \"qk_rope_head_dim\": 8, \"v_head_dim\": 8, \"num_experts\": 4, \"num_experts_per_token\": 2,"
    " \"moe_intermediate_size\": 16, \"model_max_length\": 4096, \"linear_attn_config\":"
    " {\"kda_layers\": [1], \"full_attn_layers\": [2], \"num_heads\": 1, \"head_dim\": 32}}";

static const int32_t prompt[] = {5, 9, 120, 33, 7, 199, 0, 42, 42, 17};

/* `more` is pairs of name and value, ended by NULL. */
static latens_engine *start(void **state, const char *const *more) {
    static const char *const always[] = {
        "device",        "cpu",  "load-format",           "dummy", "dtype", "float32", "threads", "2",
        "poison-memory", "true", "kv-cache-memory-bytes", "1M",    NULL};
    latens_options *options;
    latens_engine *engine;
    latens_error error = {0};
    scratch_write_text(*state, "config.json", config);
    assert_int_equal(latens_options_create(NULL, &options, NULL), LATENS_OK);
    for (int list = 0; list < 2; list++)
        for (const char *const *pair = list ? more : always; pair && *pair; pair += 2)
            assert_int_equal(latens_options_set(options, pair[0], pair[1], NULL), LATENS_OK);
    latens_engine_create(*state, options, &engine, &error);
    assert_string_equal(error.message, "");
    latens_options_destroy(options);
    return engine;
}

typedef struct reply {
    int32_t tokens[REPLY];
    size_t count;
    latens_finish finish;
} reply;

/* Sampled with penalties, so that every part of a batch slot's state matters. */
static latens_request seeded_request(latens_engine *engine, reply *into, uint64_t seed) {
    latens_request request;
    latens_request_init(engine, &request, sizeof request);
    request.user = into;
    request.prompt = prompt;
    request.prompt_count = sizeof prompt / sizeof *prompt;
    request.max_tokens = REPLY;
    request.top_k = 8;
    request.frequency_penalty = 2;
    request.repetition_penalty = 3;
    request.has_seed = true;
    request.seed = seed;
    return request;
}

static void submit(latens_engine *engine, latens_request request) {
    assert_int_equal(latens_engine_submit(engine, &request, NULL, NULL), LATENS_OK);
}

static void collect(latens_engine *engine, int requests) {
    while (requests) {
        latens_output *output = latens_engine_next(engine, -1);
        reply *into = output->user;
        assert_int_equal(into->finish, LATENS_FINISH_NONE);
        for (size_t i = 0; i < output->token_count && into->count < REPLY; i++)
            into->tokens[into->count++] = output->tokens[i];
        into->finish = output->finish;
        requests -= output->finish != LATENS_FINISH_NONE;
        latens_output_destroy(output);
    }
}

static latens_stats stats_of(latens_engine *engine) {
    latens_stats stats = {.size = sizeof stats};
    latens_engine_stats(engine, &stats);
    return stats;
}

static void two_engines_agree_whatever_their_batches_and_memory(void **state) {
    latens_engine *roomy = start(state, NULL);
    latens_engine *tight =
        start(state, (const char *[]){"block-size", "4", "max-num-batched-tokens", "7",
                                      "kv-cache-memory-bytes", "40K", "max-model-len", "24", NULL});
    reply alone[CROWD] = {0}, together[CROWD] = {0};
    for (int i = 0; i < CROWD; i++)
        submit(tight, seeded_request(tight, &together[i], (uint64_t)i));
    for (int i = 0; i < CROWD; i++) {
        submit(roomy, seeded_request(roomy, &alone[i], (uint64_t)i));
        collect(roomy, 1);
    }
    collect(tight, CROWD);
    for (int i = 0; i < CROWD; i++) {
        assert_int_equal(together[i].finish, LATENS_FINISH_LENGTH);
        assert_memory_equal(together[i].tokens, alone[i].tokens, sizeof alone[i].tokens);
    }
    assert_memory_not_equal(alone[0].tokens, alone[1].tokens, sizeof alone[0].tokens);
    assert_int_equal(stats_of(tight).pages_in_use, 0);
    latens_engine_destroy(roomy);
    latens_engine_destroy(tight);
}

static void a_cancelled_request_ends_once_and_frees_its_pages(void **state) {
    latens_engine *engine = start(state, NULL);
    reply cancelled = {0};
    latens_request request = seeded_request(engine, &cancelled, 1);
    request.max_tokens = -1;
    uint64_t id;
    assert_int_equal(latens_engine_submit(engine, &request, &id, NULL), LATENS_OK);
    struct pollfd outputs = {latens_engine_output_fd(engine), POLLIN, 0};
    assert_int_equal(poll(&outputs, 1, -1), 1);
    latens_engine_cancel(engine, id);
    collect(engine, 1);
    latens_engine_cancel(engine, id);
    assert_int_equal(cancelled.finish, LATENS_FINISH_CANCELLED);
    assert_null(latens_engine_next(engine, 5));
    assert_int_equal(poll(&outputs, 1, 0), 0);
    assert_int_equal(stats_of(engine).pages_in_use, 0);

    submit(engine, request); /* and one that is still running when the engine goes */
    latens_engine_destroy(engine);
}

static void a_caller_with_shorter_structs_is_refused(void **state) {
    latens_engine *engine = start(state, NULL);
    size_t size = offsetof(latens_request, min_tokens);
    latens_request *request = malloc(size); /* so that the sanitizer sees any access past it */
    latens_request_init(engine, request, size);
    latens_error error;
    assert_int_equal(latens_engine_submit(engine, request, NULL, &error), LATENS_INVALID);
    assert_string_equal(error.param, "request");
    free(request);

    latens_stats stats = {.size = offsetof(latens_stats, steps), .steps = 12345};
    assert_int_equal(latens_engine_stats(engine, &stats), LATENS_INVALID);
    assert_int_equal(stats.steps, 12345);
    latens_engine_destroy(engine);
}

static void a_batch_shares_every_step_or_is_refused_whole(void **state) {
    latens_engine *engine = start(state, NULL);
    reply replies[CROWD] = {0};
    latens_request requests[CROWD];
    uint64_t ids[CROWD];
    for (int i = 0; i < CROWD; i++) {
        requests[i] = seeded_request(engine, &replies[i], 1);
        requests[i].prompt = prompt + i; /* so that none waits for another's prefix */
        requests[i].prompt_count = 4;
        requests[i].ignore_eos = true;
    }
    requests[CROWD - 1].max_tokens = -5;
    assert_int_equal(latens_engine_submit_batch(engine, requests, CROWD, ids, NULL), LATENS_INVALID);
    requests[CROWD - 1].max_tokens = REPLY;
    assert_int_equal(latens_engine_submit_batch(engine, requests, CROWD, ids, NULL), LATENS_OK);
    collect(engine, CROWD);
    for (int i = 1; i < CROWD; i++)
        assert_true(ids[i] > ids[i - 1]);
    latens_stats stats = {.size = sizeof stats};
    assert_int_equal(latens_engine_stats(engine, &stats), LATENS_OK);
    assert_int_equal(stats.generated_tokens, CROWD * REPLY);
    assert_int_equal(stats.steps, REPLY);
    latens_engine_destroy(engine);
}

static void a_bad_request_names_its_field(void **state) {
    latens_engine *engine = start(state, NULL);
    const int32_t outside = VOCAB;
    const latens_logit_bias twice[] = {{1, 1}, {1, 2}};
    const char *const stop = "x", *const fields[] = {"prompt", "max_tokens", "logit_bias", "stop",
                                                     "stable_count"};
    latens_request requests[5];
    for (int i = 0; i < 5; i++)
        requests[i] = seeded_request(engine, NULL, 0);
    requests[0].prompt = &outside;
    requests[0].prompt_count = 1;
    requests[1].max_tokens = 4096;
    requests[2].logit_bias = twice;
    requests[2].logit_bias_count = 2;
    requests[3].stop = &stop; /* without a tokenizer */
    requests[3].stop_count = 1;
    requests[4].stable_count = 11;
    for (int i = 0; i < 5; i++) {
        latens_error error;
        assert_int_equal(latens_engine_submit(engine, &requests[i], NULL, &error), LATENS_INVALID);
        assert_string_equal(error.param, fields[i]);
    }
    assert_int_equal(latens_engine_health(engine, NULL), LATENS_OK);
    latens_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_FOLDER_TEST(two_engines_agree_whatever_their_batches_and_memory),
        SCRATCH_FOLDER_TEST(a_cancelled_request_ends_once_and_frees_its_pages),
        SCRATCH_FOLDER_TEST(a_caller_with_shorter_structs_is_refused),
        SCRATCH_FOLDER_TEST(a_batch_shares_every_step_or_is_refused_whole),
        SCRATCH_FOLDER_TEST(a_bad_request_names_its_field),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
