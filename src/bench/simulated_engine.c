#include "bench/simulated_engine.h"

#include "engine/plan.h"

#include <stdlib.h>

static latens_status default_registry(lt_registry *registry, latens_error *error) {
    enum { LAYERS = 61, ROW = 576 };
    int index;
    for (int layer = 0; layer < LAYERS; layer++) {
        lt_cache_entry latent = {"latent", layer, LT_CACHE_ROWS, LT_BF16, ROW, LT_SPLIT_BY_TOKEN};
        LT_TRY(lt_registry_add(registry, latent, &index, error));
    }
    return LATENS_OK;
}

latens_status simulated_engine_geometry(const char *model, const latens_options *options, int page_size,
                                        int row_ranks, int head_ranks, lt_scheduler_config *config,
                                        latens_error *error) {
    if (!model && options && options->draft.method)
        return LT_FAIL(error, LATENS_INVALID, "--speculative-config needs --model");
    lt_registry registry = {0};
    latens_status status = model ? lt_model_registry(model, options, &registry, config, error)
                                 : default_registry(&registry, error);
    for (size_t i = 0; i < registry.entries.count; i++) {
        lt_cache_entry *entry = &registry.entries.items[i];
        if (entry->split == LT_SPLIT_BY_HEAD)
            entry->elements = lt_ceil_div(entry->elements, head_ranks);
    }
    if (status == LATENS_OK)
        status =
            lt_geometry_make(&registry, (lt_page_settings){.page_size = page_size, .row_ranks = row_ranks},
                             &config->geometry, error);
    lt_registry_free(&registry);
    return status;
}

latens_status simulated_engine_init(simulated_engine *engine, lt_scheduler_config config,
                                    latens_error *error) {
    lt_step_limits *limits = &config.limits;
    config.drafter.lengths.adaptive = false; /* steps take no time here */
    limits->pages_per_batch_slot = lt_table_length(&config.geometry, limits->max_length);
    limits->slots = lt_slot_count(&config.geometry, limits->pages);
    *engine =
        (simulated_engine){.results = calloc((size_t)limits->batch_slots * (size_t)(1 + 2 * limits->drafts),
                                             sizeof *engine->results),
                           .requests = calloc((size_t)limits->batch_slots, sizeof *engine->requests),
                           .batch_slots = limits->batch_slots,
                           .most_in_flight = lt_steps_in_flight(limits)};
    if (!engine->results || !engine->requests)
        return LT_FAIL_MEMORY(error);
    return lt_scheduler_create(&config, &engine->scheduler, error);
}

void simulated_engine_free(simulated_engine *engine) {
    lt_scheduler_destroy(engine->scheduler);
    lt_step_free(&engine->step);
    free(engine->results);
    free(engine->requests);
}

latens_status simulated_engine_add(simulated_engine *engine, lt_sequence_spec spec, latens_error *error) {
    static const lt_sampling greedy = {.repetition_penalty = 1};
    lt_sequence **place = engine->requests;
    while (*place)
        place++;
    spec.user = place;
    spec.sampling = &greedy;
    spec.logprobs = spec.prompt_logprobs = -1;
    LT_TRY(lt_scheduler_add(engine->scheduler, &spec, place, error));
    engine->newest = (int)(place - engine->requests);
    engine->unfinished++;
    return LATENS_OK;
}

latens_status simulated_engine_schedule(simulated_engine *engine, latens_error *error) {
    for (; engine->in_flight < engine->most_in_flight; engine->in_flight++) {
        LT_TRY(lt_scheduler_schedule(engine->scheduler, &engine->step, error));
        if (!engine->step.sequences.count)
            break;
    }
    return LATENS_OK;
}

latens_status simulated_engine_advance(simulated_engine *engine, latens_error *error) {
    LT_TRY(simulated_engine_schedule(engine, error));
    lt_sequence_update *updates;
    size_t count;
    LT_TRY(lt_scheduler_complete(engine->scheduler, engine->results, &updates, &count, error));
    engine->in_flight--;
    for (size_t i = 0; i < count; i++) {
        lt_sequence **place = updates[i].user;
        while (updates[i].more)
            LT_TRY(lt_scheduler_accept(engine->scheduler, *place, &updates[i], error));
        if (updates[i].at_length) {
            lt_scheduler_finish(engine->scheduler, *place);
            *place = NULL;
            engine->unfinished--;
        }
    }
    return LATENS_OK;
}

latens_stats simulated_engine_stats(const simulated_engine *engine) {
    latens_stats stats = {.size = sizeof stats};
    lt_scheduler_stats(engine->scheduler, &stats);
    return stats;
}
