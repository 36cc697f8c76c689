/* latens bench scheduler: the host's time for a long lookup and for a step of many decodes, each at two
 * sizes. */
#include "cli/cli.h"
#include "cli/weightless.h"

#include <stdio.h>
#include <stdlib.h>

enum { LOOKUPS = 9, DECODE_STEPS = 512, DECODE_PROMPT = 1024, GROWTH = 10, STEP_TOKENS = 8192 };

typedef struct bench {
    lt_geometry geometry;
    int size; /* a prompt's tokens, or a step's decodes */
    weightless engine;
    int32_t *tokens;
} bench;

static latens_status set_up(bench *b, int seats, int max_length, latens_error *error) {
    b->tokens = malloc((size_t)max_length * sizeof *b->tokens);
    if (!b->tokens)
        return LT_FAIL_MEMORY(error);
    for (int i = 0; i < max_length; i++)
        b->tokens[i] = (int32_t)(lt_mix64((uint64_t)i) >> 48);
    int64_t pages = 4 * lt_scheduler_pages_needed(&b->geometry, max_length) * seats;
    lt_step_limits limits = {.seats = seats,
                             .tokens = LT_MAX(STEP_TOKENS, 2 * seats),
                             .max_length = max_length,
                             .pages = (int)LT_MIN(pages, INT32_MAX)};
    return weightless_init(&b->engine, (lt_scheduler_config){b->geometry, limits, true, -1}, error);
}

/* A cached prompt's whole stay: it is copied in, looked up, given its page table, and released. */
static latens_status time_lookup(bench *b, double *seconds, latens_error *error) {
    LT_TRY(set_up(b, 1, b->size + 1, error));
    *seconds = 0;
    for (int round = -1; round < LOOKUPS; round++) { /* the first fills the cache */
        double start = lt_now();
        LT_TRY(weightless_add(&b->engine, b->tokens, b->size, 0, 1, error));
        while (b->engine.unfinished)
            LT_TRY(weightless_advance(&b->engine, error));
        *seconds += round < 0 ? 0 : (lt_now() - start) / LOOKUPS;
    }
    if (weightless_stats(&b->engine).prefix_hits != (uint64_t)LOOKUPS * (uint64_t)(b->size - 1))
        return LT_FAIL(error, LATENS_INTERNAL, "a lookup missed the prompt that was just cached");
    return LATENS_OK;
}

/* Scheduling one step and completing it. */
static latens_status time_decodes(bench *b, double *seconds, latens_error *error) {
    int max_tokens =
        DECODE_STEPS + DECODE_PROMPT + LT_STEPS_IN_FLIGHT * 2; /* none ends while others prefill */
    LT_TRY(set_up(b, b->size, DECODE_PROMPT + max_tokens, error));
    for (int i = 0; i < b->size; i++) {
        b->tokens[0] = i;
        LT_TRY(weightless_add(&b->engine, b->tokens, DECODE_PROMPT, 0, max_tokens, error));
    }
    do
        LT_TRY(weightless_advance(&b->engine, error));
    while (b->engine.step.tokens.count > (size_t)b->size);
    double start = lt_now();
    for (int i = 0; i < DECODE_STEPS; i++)
        LT_TRY(weightless_advance(&b->engine, error));
    *seconds = (lt_now() - start) / DECODE_STEPS;
    if (b->engine.step.sequences.count != (size_t)b->size)
        return LT_FAIL(error, LATENS_INTERNAL, "a timed step did not decode every request");
    return LATENS_OK;
}

static latens_status measure_all(const lt_geometry *geometry, int prompt_tokens, int decodes, lt_buffer *json,
                                 latens_error *error) {
    const struct {
        const char *name, *unit;
        latens_status (*time)(bench *b, double *seconds, latens_error *error);
        int size;
    } cases[] = {{"lookup", "tokens", time_lookup, prompt_tokens},
                 {"lookup", "tokens", time_lookup, prompt_tokens * GROWTH},
                 {"step", "decodes", time_decodes, decodes},
                 {"step", "decodes", time_decodes, decodes * GROWTH}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        bench b = {.geometry = *geometry, .size = cases[i].size};
        double seconds = 0;
        latens_status status = cases[i].time(&b, &seconds, error);
        weightless_free(&b.engine);
        free(b.tokens);
        LT_TRY(status);
        printf("%-6s of %9d %-8s%10.1f us %8.2f ns each\n", cases[i].name, b.size, cases[i].unit,
               seconds * 1e6, seconds * 1e9 / b.size);
        lt_buffer_printf(json, "%c\n  {\"name\": \"%s\", \"size\": %d, \"seconds\": %.9g}", i ? ',' : '[',
                         cases[i].name, b.size, seconds);
    }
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

    lt_geometry geometry;
    LT_TRY(weightless_geometry(model, call->options, (int)page_size, 1, 1, &geometry, error));
    lt_buffer json = {0};
    latens_status status = measure_all(&geometry, (int)prompt_tokens, (int)decodes, &json, error);
    if (status == LATENS_OK && output_json)
        status = cli_write_file(output_json, &json, error);
    lt_buffer_free(&json);
    return status;
}
