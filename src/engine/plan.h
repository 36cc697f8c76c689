/* From a model's name and the options to everything that is fixed before memory is allocated. */
#ifndef LT_ENGINE_PLAN_H
#define LT_ENGINE_PLAN_H

#include "checkpoint/hub.h"
#include "engine/options.h"
#include "engine/step.h"
#include "model/model.h"

typedef struct lt_blueprint {
    char *folder;
    json_object *config;
    lt_weights *weights; /* NULL unless they were asked for */
    lt_device *device;   /* NULL when planning for a device that is not here */
    lt_model *model;     /* described, not loaded */
    lt_geometry geometry;
    lt_step_limits limits;
    latens_plan plan;
} lt_blueprint;

/* `device_bytes` is as in latens_plan_memory. Free the blueprint whether or not this succeeds. */
latens_status lt_blueprint_make(const char *model, const latens_options *options, lt_hub_files files,
                                uint64_t device_bytes, lt_blueprint *blueprint, latens_error *error);
void lt_blueprint_free(lt_blueprint *blueprint);

/* The device that the options choose. */
latens_status lt_device_open(const latens_options *options, lt_device **device, latens_error *error);

/* The caches that a model would register, from its config alone. The caller frees the registry. */
latens_status lt_model_registry(const char *model, const latens_options *options, lt_registry *registry,
                                latens_error *error);

/* Copies one of the public structs that begin with their size, as far as both sides know it. */
void lt_copy_sized(void *to, const void *from);

#endif
