/* From a model's name and the options to everything that is fixed before memory is allocated. */
#ifndef LT_ENGINE_PLAN_H
#define LT_ENGINE_PLAN_H

#include "checkpoint/hub.h"
#include "engine/options.h"
#include "engine/scheduler.h"
#include "model/model.h"

typedef struct lt_checkpoint_files {
    char *folder;
    json_object *config;
    lt_weights *weights; /* NULL unless they were asked for */
} lt_checkpoint_files;

typedef struct lt_blueprint {
    /* The caller sets these. */
    lt_layout layout;
    lt_device *device; /* becomes the blueprint's; NULL for a GPU that is not here */
    int sharers;       /* ranks that use the device's memory */
    latens_plan plan;  /* only `device_bytes`, and 0 asks the device */

    lt_checkpoint_files files, draft_files; /* the second for a draft model only */
    lt_model *model, *drafter;              /* described, not loaded; NULL if none runs on the device */
    lt_geometry geometry;
    lt_step_limits limits;
} lt_blueprint;

static inline lt_hub_files lt_files_to_run(const latens_options *options) {
    return options->dummy_weights ? LT_HUB_TEXT : LT_HUB_WEIGHTS;
}

/* Goes as far as `limits.pages`, the most that this rank has room for. Free the blueprint whether or not this
 * succeeds. */
latens_status lt_blueprint_make(lt_blueprint *blueprint, const char *model, const latens_options *options,
                                lt_hub_files files, latens_error *error);

/* The caches of the model and its drafter. */
static inline const lt_registry *lt_blueprint_registry(const lt_blueprint *blueprint) {
    return &(blueprint->drafter ? blueprint->drafter : blueprint->model)->registry;
}

lt_drafter_traits lt_blueprint_drafter(const lt_blueprint *blueprint, const latens_options *options);

/* Settles the limits and the plan for the number of pages that all ranks have room for. */
latens_status lt_blueprint_fit(lt_blueprint *blueprint, const latens_options *options, int pages,
                               latens_error *error);
void lt_blueprint_free(lt_blueprint *blueprint);

/* The device that the options choose. */
latens_status lt_device_open(const latens_options *options, lt_device **device, latens_error *error);

/* The caches that a model and its drafter would register, from its config alone. The caller frees the
 * registry. */
latens_status lt_model_registry(const char *model, const latens_options *options, lt_registry *registry,
                                lt_drafter_traits *drafter, latens_error *error);

/* Refuses a model that the options' ranks cannot divide, and otherwise downloads it. */
latens_status lt_check_before_launch(const char *model, const latens_options *options, latens_error *error);

/* Copies one of the public structs that begin with their size, as far as both sides know it. */
void lt_copy_sized(void *to, const void *from);

#endif
