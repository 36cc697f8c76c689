/* latens bench scheduler: the host's time for a long lookup and for a step of many decodes, each at two
 * sizes.
 *
 * Ten engines take turns at the smaller size. Both sizes then walk the same amount of memory, so their ratio
 * shows the algorithm's growth rather than the processor's caches. */
#include "bench/simulated_engine.h"
#include "command/command.h"

#include <stdio.h>
#include <stdlib.h>

enum { LOOKUPS = 9, DECODE_STEPS = 128, DECODE_PROMPT = 1024, GROWTH = 10, STEP_TOKENS = 8192 };

typedef struct bench {
    lt_geometry geometry;
    int size; /* a prompt's tokens, or a step's decodes */
    simulated_engine engine;
    int32_t *tokens;
} bench;

/* Unlike the wall clock, this leaves out the time that other programs take, which a long lookup would
 * include. */
static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static latens_status set_up(bench *b, int batch_slots, int max_length, latens_error *error) {
    b->tokens = malloc((size_t)max_length * sizeof *b->tokens);
    if (!b->tokens)
        return LT_FAIL_MEMORY(error);
    for (int i = 0; i < max_length; i++)
        b->tokens[i] = (int32_t)(lt_mix64((uint64_t)i) >> 48);
    int64_t pages = 4 * lt_pages_needed(&b->geometry, max_length) * batch_slots;
    lt_step_limits limits = {.batch_slots = batch_slots,
                             .tokens = LT_MAX(STEP_TOKENS, 2 * batch_slots),
                             .max_length = max_length,
                             .pages = (int)LT_MIN(pages, INT32_MAX)};
    return simulated_engine_init(&b->engine, (lt_scheduler_config){b->geometry, limits, true, -1}, error);
}

static latens_status add_request(bench *b, int32_t count, int32_t max_tokens, latens_error *error) {
    lt_sequence_spec spec = {.prompt = b->tokens, .prompt_count = count, .max_tokens = max_tokens};
    return simulated_engine_add(&b->engine, spec, error);
}

static latens_status drain(bench *b, latens_error *error) {
    while (b->engine.unfinished)
        LT_TRY(simulated_engine_advance(&b->engine, error));
    return LATENS_OK;
}

static latens_status prepare_lookup(bench *b, latens_error *error) {
    LT_TRY(set_up(b, 1, b->size + 1, error));
    LT_TRY(add_request(b, b->size, 1, error));
    return drain(b, error);
}

/* Admitting a cached prompt: comparing its tokens, taking hold of its pages and writing its page table. */
static latens_status time_lookup(bench *b, double *seconds, latens_error *error) {
    uint64_t hits = simulated_engine_stats(&b->engine).prefix_hits;
    LT_TRY(add_request(b, b->size, 1, error));
    double start = thread_seconds();
    LT_TRY(simulated_engine_schedule(&b->engine, error));
    *seconds = thread_seconds() - start;
    if (simulated_engine_stats(&b->engine).prefix_hits - hits != (uint64_t)b->size - 1)
        return LT_FAIL(error, LATENS_INTERNAL, "a lookup missed the prompt that was just cached");
    return drain(b, error);
}

static latens_status prepare_decodes(bench *b, latens_error *error) {
    int max_tokens = DECODE_STEPS + 2 * DECODE_PROMPT; /* none ends while others prefill */
    LT_TRY(set_up(b, b->size, DECODE_PROMPT + max_tokens, error));
    for (int i = 0; i < b->size; i++) {
        b->tokens[0] = i;
        LT_TRY(add_request(b, DECODE_PROMPT, max_tokens, error));
    }
    do
        LT_TRY(simulated_engine_advance(&b->engine, error));
    while (b->engine.step.tokens.count > (size_t)b->size);
    return LATENS_OK;
}

/* Scheduling one step and completing one. */
static latens_status time_decodes(bench *b, double *seconds, latens_error *error) {
    double start = lt_now();
    LT_TRY(simulated_engine_advance(&b->engine, error));
    *seconds = lt_now() - start;
    if (b->engine.step.sequences.count != (size_t)b->size)
        return LT_FAIL(error, LATENS_INTERNAL, "a timed step did not decode every request");
    return LATENS_OK;
}

typedef struct workload {
    const char *name, *unit;
    latens_status (*prepare)(bench *b, latens_error *error);
    latens_status (*time)(bench *b, double *seconds, latens_error *error);
    int rounds;
} workload;

static const workload LOOKUP = {"lookup", "tokens", prepare_lookup, time_lookup, LOOKUPS};
static const workload STEP = {"step", "decodes", prepare_decodes, time_decodes, DECODE_STEPS};

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static latens_status median_seconds(const workload *work, bench *benches, int count, double *median,
                                    latens_error *error) {
    double samples[GROWTH * DECODE_STEPS];
    int total = work->rounds * count;
    for (int i = 0; i < count; i++)
        LT_TRY(work->prepare(&benches[i], error));
    for (int i = 0; i < total; i++)
        LT_TRY(work->time(&benches[i % count], &samples[i], error));
    qsort(samples, (size_t)total, sizeof *samples, by_value);
    *median = samples[total / 2];
    return LATENS_OK;
}

static latens_status measure(const workload *work, const lt_geometry *geometry, int size, int engines,
                             lt_buffer *json, latens_error *error) {
    bench benches[GROWTH];
    for (int i = 0; i < engines; i++)
        benches[i] = (bench){.geometry = *geometry, .size = size};
    double seconds = 0;
    latens_status status = median_seconds(work, benches, engines, &seconds, error);
    for (int i = 0; i < engines; i++) {
        simulated_engine_free(&benches[i].engine);
        free(benches[i].tokens);
    }
    LT_TRY(status);
    printf("%-6s of %9d %-8s%10.1f us %8.2f ns each\n", work->name, size, work->unit, seconds * 1e6,
           seconds * 1e9 / size);
    lt_buffer_printf(json, "%c\n  {\"name\": \"%s\", \"size\": %d, \"seconds\": %.9g}",
                     json->length ? ',' : '[', work->name, size, seconds);
    return LATENS_OK;
}

static latens_status measure_all(const lt_geometry *geometry, int prompt_tokens, int decodes, lt_buffer *json,
                                 latens_error *error) {
    LT_TRY(measure(&LOOKUP, geometry, prompt_tokens, GROWTH, json, error));
    LT_TRY(measure(&LOOKUP, geometry, prompt_tokens * GROWTH, 1, json, error));
    LT_TRY(measure(&STEP, geometry, decodes, GROWTH, json, error));
    LT_TRY(measure(&STEP, geometry, decodes * GROWTH, 1, json, error));
    lt_buffer_puts(json, "\n]\n");
    return LATENS_OK;
}

latens_status cli_bench_scheduler(cli_call *call, latens_error *error) {
    const char *model = NULL, *output_json = NULL;
    int64_t prompt_tokens = 1000000, decodes = 256, page_size = 16;
    const cli_flag flags[] = {
        {"model", "MODEL",
         "Take the caches' geometry from this model's config. By default there are only rows.",
         .text = &model},
        {"input-len", "N", "Tokens in the prompt that is looked up; ten times as many are timed too.",
         .integer = &prompt_tokens, .min = 1, .max = 1e7},
        {"batch-size", "N", "Decodes in a step; ten times as many are timed too.", .integer = &decodes,
         .min = 1, .max = 4096},
        {"block-size", "N", "Tokens in a page.", .integer = &page_size, .min = 1, .max = 1024},
        {"output-json", "FILE", "Also write the times to this file.", .text = &output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){.flags = flags, .flag_count = LT_COUNT(flags)}, error));

    lt_scheduler_config config = {0};
    LT_TRY(simulated_engine_geometry(model, call->options, (int)page_size, 1, 1, &config, error));
    lt_buffer json = {0};
    latens_status status = measure_all(&config.geometry, (int)prompt_tokens, (int)decodes, &json, error);
    if (status == LATENS_OK && output_json)
        status = cli_write_file(output_json, &json, error);
    lt_buffer_free(&json);
    return status;
}
