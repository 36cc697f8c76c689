#include "engine/estimate.h"

#include <math.h>

/* With these, v32-rank of bench/model_shapes.py comes within 10% of an H100's steps at a short context. */
static const double LAYER_SECONDS = 35e-6;   /* that a layer's launches take, however little they read */
static const double WEIGHT_SHARE = 0.85;     /* of the memory's rate */
static const double CACHE_SHARE = 0.85;      /* likewise */
static const double ATTENTION_RATE = 600e12; /* operations a second */

typedef struct link {
    double latency, rate;
} link;

/* For a group whose ranks lie among this many consecutive ones. */
static link link_among(const lt_hardware_figures *hardware, int ranks, bool may_use_peers) {
    if (ranks > hardware->machine_gpus)
        return (link){2 * hardware->library_latency, hardware->network_rate};
    bool peers = may_use_peers && hardware->uses_peer_memory;
    return (link){peers ? hardware->link_latency : hardware->library_latency, hardware->link_rate};
}

static double traffic_seconds(lt_traffic traffic, link way, double calls_factor, double bytes_factor) {
    return calls_factor * traffic.calls * way.latency + bytes_factor * traffic.bytes / way.rate;
}

/* A sum goes in one shot or in two, whichever is quicker. */
static double collective_seconds(const lt_traffic *traffic, lt_layout layout, int stages,
                                 const lt_hardware_figures *hardware) {
    int tensor = layout.tensor, job = layout.engines * stages * tensor;
    link tensors = link_among(hardware, tensor, true);
    return fmin(traffic_seconds(traffic[LT_TENSOR_SUMS], tensors, 1, tensor - 1),
                traffic_seconds(traffic[LT_TENSOR_SUMS], tensors, 2, 2.0 * (tensor - 1) / tensor)) +
           traffic_seconds(traffic[LT_TENSOR_GATHERS], tensors, 1, 1) +
           traffic_seconds(traffic[LT_CONTEXT_EXCHANGES], link_among(hardware, layout.context, true), 1, 1) +
           traffic_seconds(traffic[LT_EXPERT_EXCHANGES], link_among(hardware, job, false), 1, 1) +
           (stages - 1) * link_among(hardware, stages * tensor, false).latency;
}

/* In a pipeline each step has a share of the batch, and a token passes through every stage. */
lt_step_estimate lt_estimate_step(const lt_model *model, int stages, lt_decode_batch batch,
                                  const lt_hardware_figures *hardware) {
    lt_layout layout = model->settings.layout;
    lt_decode_work work = lt_decode_work_of(model, (int)lt_ceil_div(batch.sequences, stages), batch.context);
    double cache_rate = CACHE_SHARE * hardware->memory_rate;
    double beyond_reading = work.attention_operations / ATTENTION_RATE - work.attention_bytes / cache_rate;
    return (lt_step_estimate){.launches = work.layers * LAYER_SECONDS,
                              .weights = (work.dense_bytes + work.expert_bytes) /
                                         (WEIGHT_SHARE * hardware->memory_rate),
                              .caches = work.cache_bytes / cache_rate + fmax(beyond_reading, 0),
                              .collectives = collective_seconds(work.traffic, layout, stages, hardware)};
}
