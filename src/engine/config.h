/* What an engine is made from: the checkpoints' files, the device, and the models as they describe
 * themselves. */
#ifndef LT_ENGINE_CONFIG_H
#define LT_ENGINE_CONFIG_H

#include "checkpoint/hub.h"
#include "engine/options.h"
#include "scheduler/scheduler.h"
#include "worker/memory.h"

typedef struct lt_checkpoint_files {
    char *folder;
    json_object *config;
    lt_weights *weights; /* NULL unless they were asked for */
} lt_checkpoint_files;

typedef struct lt_engine_config {
    /* The caller sets these. */
    lt_layout layout;
    lt_device *device; /* the config owns it; NULL when planning for a GPU that is not here */
    int sharers;       /* ranks that use the device's memory */
    latens_plan plan;  /* only `device_bytes`, and 0 asks the device */

    lt_checkpoint_files files, draft_files; /* `draft_files` only with a draft model */
    lt_model *model;                        /* described, not loaded */
    lt_drafter *drafter;                    /* described, not loaded; NULL if no drafter runs on the device */
    lt_verification verification;
    int logit_rows; /* as in lt_step_limits */
    lt_geometry geometry;
    lt_step_limits limits;
} lt_engine_config;

static inline lt_hub_files lt_files_to_run(const latens_options *options) {
    return options->dummy_weights ? LT_HUB_TEXT : LT_HUB_WEIGHTS;
}

/* The device that the options choose. */
latens_status lt_device_open(const latens_options *options, lt_device **device, latens_error *error);

/* Opens the files of the model and of its drafter, downloading those that are `wanted`. */
latens_status lt_engine_config_read(const char *model, const latens_options *options, lt_hub_files wanted,
                                    lt_engine_config *engine_config, latens_error *error);

/* Describes the model and the drafter from those files, for this rank. */
latens_status lt_engine_config_describe(lt_engine_config *config, const latens_options *options,
                                        latens_error *error);
/* As in lt_cache_settings. */
int lt_engine_config_late_reach(const lt_engine_config *engine_config, const latens_options *options);

void lt_engine_config_free(lt_engine_config *engine_config);

/* The caches of the model and its drafter. */
static inline const lt_registry *lt_engine_config_registry(const lt_engine_config *engine_config) {
    const lt_drafter *drafter = engine_config->drafter;
    return &(drafter ? lt_drafter_last_model(drafter) : engine_config->model)->registry;
}

lt_drafter_traits lt_engine_config_drafter(const lt_engine_config *engine_config,
                                           const latens_options *options);

static inline lt_worker_config lt_engine_config_worker(const lt_engine_config *engine_config) {
    return (lt_worker_config){.model = engine_config->model,
                              .drafter = engine_config->drafter,
                              .verification = engine_config->verification,
                              .geometry = engine_config->geometry,
                              .limits = engine_config->limits};
}

#endif
