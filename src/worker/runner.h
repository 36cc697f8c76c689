/* The runner carries out steps on the device: it sends what they change, launches their kernels or a graph of
 * them, and fetches their results. It knows nothing of requests. */
#ifndef LT_WORKER_RUNNER_H
#define LT_WORKER_RUNNER_H

#include "pool/host_blocks.h"
#include "worker/memory.h"

typedef struct lt_runner lt_runner;

typedef struct lt_runner_options {
    const char *attention_backend, *draft_attention_backend; /* NULL: the fastest for each layer */
    int graphs;                                              /* the most to keep; 0 launches every kernel */
    bool poison_memory;
    const char *trace_dir;      /* or NULL */
    struct lt_profile *profile; /* zeroed, to time every operation; or NULL */
} lt_runner_options;

/* The model and the drafter need not be loaded until the first step, and must outlive the runner. */
latens_status lt_runner_create(lt_device *device, lt_groups groups, const lt_worker_config *config,
                               const lt_runner_options *options, lt_runner **runner, latens_error *error);
void lt_runner_destroy(lt_runner *runner);

/* Lets steps copy to and from host blocks, which must outlive the runner. */
latens_status lt_runner_use_host_blocks(lt_runner *runner, const lt_host_blocks *host_blocks,
                                        latens_error *error);

/* Call this with data parallelism, once the models are loaded. Every later step runs together with the other
 * engines' steps. */
latens_status lt_runner_join_engines(lt_runner *runner, latens_error *error);

/* The attention back ends of the target's layers, such as "hopper" or "hopper+cuda". */
const char *lt_runner_backend_name(const lt_runner *runner);
/* As lt_attention_stand_in, for the first layer that has one; NULL too if the back end was forced. */
const char *lt_runner_stand_in(const lt_runner *runner);

/* `wait` returns once the step's masks have been written. */
typedef struct lt_mask_gate {
    void (*wait)(void *argument);
    void *argument;
} lt_mask_gate;

/* Steps take turns in lt_steps_in_flight step buffers, and a step buffer is used again only after
 * lt_runner_wait. One thread may launch while another waits. On the CPU, launching runs the whole step. A
 * step with masks passes the gate once, as late as it can. */
latens_status lt_runner_launch(lt_runner *runner, int step_buffer_index, const lt_step *step,
                               lt_mask_gate gate, latens_error *error);

/* The result, which only the last stage has, lasts until the step buffer's next launch. */
latens_status lt_runner_wait(lt_runner *runner, int step_buffer_index, const lt_step_result **result,
                             latens_error *error);

#endif
