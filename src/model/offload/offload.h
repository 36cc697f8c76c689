/* Routed experts that stay in host memory, whole layers at a time (--cpu-offload-gb).
 *
 *   host_experts.c       few tokens: the host's threads compute them, beside the device's shared experts
 *   expert_stream.c      many tokens: they cross the bus in chunks, ahead of the device that computes them
 *   expert_cache.c       spare device memory holds copies of each layer's most used ones
 *   offloaded_experts.c  their memory, and the choice between the first two ways
 *   loading.c            which layers a model's loader puts there, by way of host_weights.c
 *
 * All of this is for the thread that queues the device's work. */
#ifndef LT_MODEL_OFFLOAD_OFFLOAD_H
#define LT_MODEL_OFFLOAD_OFFLOAD_H

#include "kernels/backend.h"

typedef struct lt_offload lt_offload;
typedef struct lt_offloaded_layer lt_offloaded_layer;

/* Ready when zeroed. */
typedef struct lt_offload_sizes {
    uint64_t routed_bytes;            /* of all layers' experts, wherever they are */
    uint64_t host_bytes;              /* of the offloaded layers' */
    size_t tensor_bytes, scale_bytes; /* the two parts of their allocation, with padding */
    uint64_t buffer_bytes;            /* device memory that offloading any of the layers takes */
    uint64_t cache_bytes;             /* further device memory, which the memory plan can spare */
    size_t chunk_bytes;               /* the largest chunk of a stream */
} lt_offload_sizes;

/* Counts a layer of experts, given its call without tokens. */
void lt_offload_count_layer(lt_offload_sizes *sizes, const lt_feed_forward_args *experts, bool on_host);

static inline uint64_t lt_offload_device_bytes(const lt_offload_sizes *sizes) {
    return sizes->host_bytes ? sizes->buffer_bytes + sizes->cache_bytes : 0;
}

typedef struct lt_offload_config {
    lt_offload_sizes sizes;
    lt_dtype dtype; /* of the device's activations */
    int threads;    /* on the host */
    int max_tokens; /* of a call */
} lt_offload_config;

/* Allocates all memory. The caller then fills lt_offload_memory, adds the layers in the order in which they
 * run, and starts it. `device` must outlive it. *offload is set, and to be destroyed, even on failure. */
latens_status lt_offload_create(lt_device *device, const lt_offload_config *config, lt_offload **offload,
                                latens_error *error);
void lt_offload_destroy(lt_offload *offload);

lt_device *lt_offload_host(const lt_offload *offload);
char *lt_offload_memory(const lt_offload *offload);

/* `experts` is a call without tokens, whose MLPs lie back to back in lt_offload_memory and outlive the
 * offload. All layers have the same input width and `chosen`. NULL if memory ran out. */
lt_offloaded_layer *lt_offload_add_layer(lt_offload *offload, const lt_feed_forward_args *experts);

/* Fills the caches, and times the host and the bus to learn from how many tokens on streaming is faster. */
latens_status lt_offload_start(lt_offload *offload, const latens_observer *observer, latens_error *error);

/* Calls of up to this many tokens never stream, so only such steps may be captured in graphs. */
enum { LT_OFFLOAD_GRAPH_TOKENS = 16 };

/* Call before each step, outside any graph. It wakes the host's threads, and updates the caches. */
void lt_offload_begin_step(lt_offload *offload);

/* kernels->feed_forward, for routed experts that are those of `layer` unless that is NULL. */
void lt_run_experts(const lt_kernels *kernels, lt_exec exec, lt_offloaded_layer *layer,
                    const lt_feed_forward_args *args);

#endif
