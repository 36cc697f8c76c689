/* An estimate of a decode step's time on GPUs, for comparing layouts. Bytes come from the model's
 * description, kernels' shares of the hardware's rates from measurements on one H100, and the links' figures
 * from the caller. */
#ifndef LT_ENGINE_ESTIMATE_H
#define LT_ENGINE_ESTIMATE_H

#include "model/decode_work.h"

/* Rates are a GPU's, in bytes a second and in one direction. */
typedef struct lt_hardware_figures {
    double memory_rate;
    double link_rate, link_latency; /* of peer memory, within a machine */
    double library_latency;         /* of an NCCL call within a machine; twice that between machines */
    double network_rate;
    int machine_gpus;
    bool uses_peer_memory;
} lt_hardware_figures;

typedef struct lt_decode_batch {
    int sequences, context; /* on all engines together, and the tokens of each */
} lt_decode_batch;

/* The seconds from one of a sequence's tokens to the next, without drafting. */
typedef struct lt_step_estimate {
    double launches, weights, caches, collectives;
} lt_step_estimate;

static inline double lt_estimated_seconds(const lt_step_estimate *estimate) {
    return estimate->launches + estimate->weights + estimate->caches + estimate->collectives;
}

/* `model` is described as one stage of a layout that has `stages`. */
lt_step_estimate lt_estimate_step(const lt_model *model, int stages, lt_decode_batch batch,
                                  const lt_hardware_figures *hardware);

#endif
