/* From a model's name and the options to everything that is fixed before memory is allocated. */
#ifndef LT_ENGINE_PLAN_H
#define LT_ENGINE_PLAN_H

#include "engine/estimate.h"
#include "engine/memory_plan.h"

/* Reads and describes the models, and sets limits.pages to the most that this rank has room for. Free the
 * engine config whether or not this succeeds. */
latens_status lt_engine_config_make(lt_engine_config *engine_config, const char *model,
                                    const latens_options *options, lt_hub_files files, latens_error *error);

/* The caches that a model and its drafter would register, from its config alone, and what the scheduler knows
 * of the two. The caller frees the registry. */
latens_status lt_model_registry(const char *model, const latens_options *options, lt_registry *registry,
                                lt_scheduler_config *scheduler, latens_error *error);

/* Refuses a model that the options' ranks cannot divide, and otherwise downloads it. */
latens_status lt_check_before_launch(const char *model, const latens_options *options, latens_error *error);

/* Implements latens_plan_memory. */
latens_status lt_plan_memory(const char *model, const latens_options *options, uint64_t device_bytes,
                             latens_plan *plan, latens_error *error);

/* lt_estimate_step for the options' layout, from the model's config alone. */
latens_status lt_plan_step(const char *model, const latens_options *options, lt_decode_batch batch,
                           const lt_hardware_figures *hardware, lt_step_estimate *estimate,
                           latens_error *error);

#endif
