/* A rank's device memory beside the weights: the cache, and a workspace with all that lasts from step to step
 * and the scratch. Both are allocated at load. */
#ifndef LT_WORKER_MEMORY_H
#define LT_WORKER_MEMORY_H

#include "scheduler/step.h"
#include "speculative/drafter.h"

/* What a rank runs, and how large its steps get. */
typedef struct lt_worker_config {
    const lt_model *model;
    const lt_drafter *drafter; /* NULL if none runs on a device */
    lt_verification verification;
    lt_geometry geometry;
    lt_step_limits limits;
} lt_worker_config;

typedef struct lt_step_result {
    uint64_t experts_read;  /* by all steps so far */
    double seconds;         /* on the device, from the step's first kernel to its last */
    double capture_seconds; /* the part of `seconds` in which the device waited for captures */
    int64_t captures;       /* of graphs */
    latens_logprobs samples[];
} lt_step_result;

static inline size_t lt_result_bytes(const lt_step_limits *limits, size_t samples, size_t logit_rows) {
    return sizeof(lt_step_result) + samples * sizeof(latens_logprobs) +
           logit_rows * (size_t)limits->vocab * sizeof(float);
}

static inline size_t lt_step_result_bytes(const lt_step_limits *limits, const lt_step *step) {
    return lt_result_bytes(limits, lt_step_result_count(step), step->logit_rows.count);
}

static inline size_t lt_largest_result_bytes(const lt_step_limits *limits) {
    return lt_result_bytes(limits,
                           (size_t)limits->tokens + (size_t)limits->batch_slots * (size_t)limits->drafts,
                           (size_t)limits->logit_rows);
}

enum { LT_TABLE_CHANGES_AT_ONCE = 1 << 16 };

typedef struct lt_worker_memory {
    lt_workspace workspace;
    lt_exec exec;
    char *inputs;                      /* for the step's lt_inputs */
    lt_batch_arrays batch, late_batch; /* the second only for a model with late layers */
    lt_step_result *result;
    lt_table_change *changes; /* [LT_TABLE_CHANGES_AT_ONCE] */
    lt_slot_progress *progress;
    lt_sampler sampler;
    lt_cache_view caches;
    lt_paged_states hidden_slots; /* as in lt_draft_step */
    int hidden_slot_count;        /* of each batch slot */
} lt_worker_memory;

/* The drafter, if this rank runs it. */
static inline const lt_drafter *lt_local_drafter(const lt_worker_config *config) {
    return lt_layout_is_last_stage(config->model->settings.layout) ? config->drafter : NULL;
}

/* The width of the rows that the target's pass fills for the drafter on this rank, or 0. */
int lt_target_state_width(const lt_worker_config *config);

size_t lt_workspace_bytes(const lt_worker_config *config);

/* The size of the tensor group's buffer, which lies outside the workspace. */
size_t lt_group_buffer_bytes(const lt_worker_config *config);

/* With `poison`, fills the cache and the workspace with NaN. Free the memory whether or not this succeeds. */
latens_status lt_worker_memory_init(lt_worker_memory *memory, lt_device *device,
                                    const lt_worker_config *config, bool poison, latens_error *error);
void lt_worker_memory_free(lt_worker_memory *memory);

#endif
