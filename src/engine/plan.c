#include "engine/plan.h"

static latens_options quietly(const latens_options *options) {
    latens_options quiet = *options;
    quiet.observer = (latens_observer){0};
    return quiet;
}

static latens_status plan_model(lt_engine_config *engine_config, const latens_options *options,
                                latens_error *error) {
    LT_TRY(lt_engine_config_describe(engine_config, options, error));
    return lt_engine_config_measure(engine_config, options, error);
}

latens_status lt_engine_config_make(lt_engine_config *engine_config, const char *model,
                                    const latens_options *options, lt_hub_files files, latens_error *error) {
    LT_TRY(lt_engine_config_read(model, options, LT_HUB_CONFIG, engine_config, error));
    if (!engine_config->plan.device_bytes) {
        uint64_t free_bytes, total;
        engine_config->device->ops->memory(engine_config->device, &free_bytes, &total);
        engine_config->plan.device_bytes = total / (uint64_t)engine_config->sharers;
    }
    if (files == LT_HUB_WEIGHTS) { /* a model that cannot run here is refused before its download */
        latens_options quiet = quietly(options);
        LT_TRY(plan_model(engine_config, &quiet, error));
        LT_TRY(lt_engine_config_fit(engine_config, &quiet, engine_config->limits.pages, error));
    }
    if (files != LT_HUB_CONFIG)
        LT_TRY(lt_engine_config_read(model, options, files, engine_config, error));
    return plan_model(engine_config, options, error);
}

/* The first rank of a stage has the most weights, and the fullest stage limits all. */
static latens_status plan_all_stages(lt_engine_config *b, const char *model, const latens_options *options,
                                     latens_error *error) {
    LT_TRY(lt_options_layout(options, &b->layout, error));
    if (!b->plan.device_bytes || options->device == LT_CHOOSE_CPU)
        LT_TRY(lt_device_open(options, &b->device, error));
    b->sharers = b->device && lt_device_backend(b->device)->uses_host_memory ? lt_job_ranks(b->layout) : 1;
    LT_TRY(lt_engine_config_make(b, model, options, LT_HUB_CONFIG, error));
    int pages = b->limits.pages;
    latens_options quiet = quietly(options);
    for (int stage = b->layout.stages - 1; stage >= 0 && b->layout.stages > 1; stage--) {
        b->layout.rank = stage * b->layout.tensor;
        LT_TRY(plan_model(b, &quiet, error));
        pages = LT_MIN(pages, b->limits.pages);
    }
    return lt_engine_config_fit(b, options, pages, error);
}

latens_status lt_plan_memory(const char *model, const latens_options *options, uint64_t device_bytes,
                             latens_plan *plan, latens_error *error) {
    lt_engine_config engine_config = {.plan.device_bytes = device_bytes};
    latens_status status = plan_all_stages(&engine_config, model, options, error);
    if (status == LATENS_OK)
        *plan = engine_config.plan;
    lt_engine_config_free(&engine_config);
    return status;
}

static latens_status describe_config(lt_engine_config *engine_config, const char *model,
                                     const latens_options *options, latens_error *error) {
    latens_options quiet = quietly(options);
    LT_TRY(lt_engine_config_read(model, options, LT_HUB_CONFIG, engine_config, error));
    return lt_engine_config_describe(engine_config, &quiet, error);
}

latens_status lt_plan_step(const char *model, const latens_options *options, lt_decode_batch batch,
                           const lt_hardware_figures *hardware, lt_step_estimate *estimate,
                           latens_error *error) {
    lt_engine_config engine_config = {0};
    LT_TRY(lt_options_layout(options, &engine_config.layout, error));
    int stages = engine_config.layout.stages;
    engine_config.layout.stages = 1;
    latens_status status = describe_config(&engine_config, model, options, error);
    if (status == LATENS_OK)
        *estimate = lt_estimate_step(engine_config.model, stages, batch, hardware);
    lt_engine_config_free(&engine_config);
    return status;
}

latens_status lt_check_before_launch(const char *model, const latens_options *options, latens_error *error) {
    lt_engine_config engine_config = {0};
    LT_TRY(lt_pool_options_check(options, error));
    LT_TRY(lt_options_layout(options, &engine_config.layout, error));
    latens_status status = describe_config(&engine_config, model, options, error);
    if (status == LATENS_OK)
        status = lt_engine_config_read(model, options, lt_files_to_run(options), &engine_config, error);
    lt_engine_config_free(&engine_config);
    return status;
}

latens_status lt_model_registry(const char *model, const latens_options *options, lt_registry *registry,
                                lt_scheduler_config *scheduler, latens_error *error) {
    lt_engine_config engine_config = {.layout = LT_ONE_RANK};
    latens_status status = describe_config(&engine_config, model, options, error);
    if (status == LATENS_OK) {
        lt_model *last =
            engine_config.drafter ? lt_drafter_last_model(engine_config.drafter) : engine_config.model;
        scheduler->drafter = lt_engine_config_drafter(&engine_config, options);
        scheduler->late_reach = lt_engine_config_late_reach(&engine_config, options);
        *registry = last->registry;
        last->registry = (lt_registry){0};
    }
    lt_engine_config_free(&engine_config);
    return status;
}
