/* draft_driver MODEL MAX_TOKENS [OPTION VALUE]... -- PROMPT...
 *
 * Answers prompts, each a list of token ids with commas, one after the other. For every draft token that the
 * drafter makes it prints a line of JSON with the drafter's log-probabilities. */
#include "engine/rank.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct driver {
    lt_rank rank;
    lt_scheduler *scheduler;
    int prompt_number, generated;
} driver;

static void print_draft_tokens(const driver *d, const lt_sequence *request,
                               const latens_logprobs *draft_tokens, int count) {
    for (int i = 0; i < count; i++) {
        printf("{\"prompt\": %d, \"cached\": %d, \"generated\": %d, \"draft\": %d, \"top\": {",
               d->prompt_number, lt_sequence_cached_tokens(request), d->generated, i);
        for (int j = 0; j < draft_tokens[i].top_count; j++)
            printf("%s\"token_id:%d\": %f", j ? ", " : "", draft_tokens[i].top_tokens[j],
                   draft_tokens[i].top_logprobs[j]);
        puts("}}");
    }
}

static latens_status answer(driver *d, const lt_sequence_spec *spec, latens_error *error) {
    lt_sequence *request;
    LT_TRY(lt_scheduler_add(d->scheduler, spec, &request, error));
    for (d->generated = 0; d->generated < spec->max_tokens;) {
        lt_step *step = lt_step_queue_vacant(d->rank.step_queue);
        const lt_step_result *result;
        lt_sequence_update *update;
        size_t count;
        LT_TRY(lt_scheduler_schedule(d->scheduler, step, error));
        LT_TRY(lt_rank_submit(&d->rank, 0, step, error));
        LT_TRY(lt_rank_collect(&d->rank, 0, &result, error));
        LT_TRY(lt_scheduler_complete(d->scheduler, result->samples, &update, &count, error));
        for (d->generated += (int)count; count && update->more; d->generated++)
            LT_TRY(lt_scheduler_accept(d->scheduler, request, update, error));
        if (step->plans.count)
            print_draft_tokens(d, request, result->samples + step->samples.count, step->drafts);
    }
    lt_scheduler_finish(d->scheduler, request);
    return LATENS_OK;
}

static latens_status run(driver *d, latens_options *options, char **argv, latens_error *error) {
    static const lt_sampling greedy = {.repetition_penalty = 1};
    char **next = argv + 3;
    for (; strcmp(*next, "--") != 0; next += 2)
        LT_TRY(latens_options_set(options, next[0], next[1], error));
    if (latens_launched_rank() > 0)
        return latens_engine_follow(argv[1], options, error);
    const lt_engine_config *engine_config = &d->rank.engine_config;
    LT_TRY(lt_rank_plan(&d->rank, argv[1], options, error));
    lt_scheduler_config config = {.geometry = engine_config->geometry,
                                  .limits = engine_config->limits,
                                  .prefix_caching = true,
                                  .retention_interval = -1,
                                  .late_reach = lt_engine_config_late_reach(engine_config, options),
                                  .drafter = lt_engine_config_drafter(engine_config, options)};
    LT_TRY(lt_rank_load(&d->rank, options, lt_scheduler_create(&config, &d->scheduler, error), error));
    for (next++; *next; next++, d->prompt_number++) {
        int32_t prompt[2048];
        lt_sequence_spec spec = {.prompt = prompt,
                                 .max_tokens = (int32_t)strtol(argv[2], NULL, 10),
                                 .sampling = &greedy,
                                 .logprobs = 8,
                                 .prompt_logprobs = -1};
        for (char *text = *next; *text && spec.prompt_count < (int)LT_COUNT(prompt); text += *text == ',')
            prompt[spec.prompt_count++] = (int32_t)strtol(text, &text, 10);
        LT_TRY(answer(d, &spec, error));
    }
    return LATENS_OK;
}

int main(int argc, char **argv) {
    driver d = {0};
    latens_options *options;
    latens_error error;
    if (argc < 4 || latens_options_create(NULL, &options, NULL) != LATENS_OK)
        return EXIT_FAILURE;
    latens_status status = run(&d, options, argv, &error);
    if (status != LATENS_OK)
        fprintf(stderr, "%s\n", error.message);
    lt_rank_free(&d.rank, status != LATENS_OK);
    lt_scheduler_destroy(d.scheduler);
    latens_options_destroy(options);
    return status != LATENS_OK;
}
