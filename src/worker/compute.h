/* The kernels of one step: the target's pass, sampling, and the drafter. */
#ifndef LT_WORKER_COMPUTE_H
#define LT_WORKER_COMPUTE_H

#include "worker/graphs.h"
#include "worker/inputs.h"
#include "worker/memory.h"

/* A step with masks is queued in these two parts, so that the masks can be uploaded in between. */
enum { LT_STEP_LAYERS = 1, LT_STEP_SAMPLING = 2 };

typedef struct lt_step_work {
    const lt_worker_config *config;
    const lt_worker_memory *memory;
    const lt_runtime *runtime;
    const lt_step *step;
    lt_inputs host;                         /* the step's inputs, which have been uploaded */
    int dense_length, drafter_dense_length; /* from lt_model_dense_length */
    lt_shared_prefixes prefixes;
} lt_step_work;

void lt_queue_step(const lt_step_work *work, int parts);

/* Whether a graph can hold the step's parts, and under which key. */
bool lt_step_graph_key(const lt_step_work *work, int parts, lt_graph_key *key);

#endif
