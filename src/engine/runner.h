/* The runner carries out steps on the device. It owns the cache memory and the workspace, both allocated at
 * load, and knows nothing of requests. */
#ifndef LT_ENGINE_RUNNER_H
#define LT_ENGINE_RUNNER_H

#include "engine/options.h"
#include "engine/step.h"
#include "model/model.h"
#include "pool/frames.h"

typedef struct lt_runner lt_runner;

/* The device memory that a runner takes beside the cache. */
size_t lt_runner_workspace_bytes(const lt_model *model, const lt_model *drafter, const lt_geometry *geometry,
                                 const lt_step_limits *limits);

/* The model, and the drafter unless that is NULL, need not be loaded until the first step, and must outlive
 * the runner. */
latens_status lt_runner_create(lt_device *device, lt_groups groups, const lt_model *model,
                               const lt_model *drafter, const lt_geometry *geometry,
                               const lt_step_limits *limits, const latens_options *options,
                               lt_runner **runner, latens_error *error);
void lt_runner_destroy(lt_runner *runner);

/* Lets steps have moves. The frames must outlive the runner. */
latens_status lt_runner_use_frames(lt_runner *runner, const lt_frames *frames, latens_error *error);

const char *lt_runner_backend_name(const lt_runner *runner);

/* `wait` returns once the step's masks have been written. */
typedef struct lt_mask_gate {
    void (*wait)(void *argument);
    void *argument;
} lt_mask_gate;

/* Steps take turns in lt_steps_in_flight lanes, and a lane is used again only after lt_runner_wait. One
 * thread may launch while another waits. On the CPU, launching runs the whole step. A step with masks
 * passes the gate once, as late as it can. */
latens_status lt_runner_launch(lt_runner *runner, int lane_index, const lt_step *step, lt_mask_gate gate,
                               latens_error *error);

typedef struct lt_step_result {
    uint64_t experts_read; /* by all steps so far */
    latens_logprobs draws[];
} lt_step_result;

static inline size_t lt_step_result_bytes(size_t count) {
    return sizeof(lt_step_result) + count * sizeof(latens_logprobs);
}

/* The result, which only the last stage has, lasts until the lane's next launch. */
latens_status lt_runner_wait(lt_runner *runner, int lane_index, const lt_step_result **result,
                             latens_error *error);

#endif
