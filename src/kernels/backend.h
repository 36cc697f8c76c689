/* All that differs between kinds of device, as one object for each. Code outside device/ and kernels/ reads
 * these fields, and never asks for a device's kind.
 *
 * A build without CUDA has that back end too, without its kernels, so that it can plan memory for a GPU. */
#ifndef LT_KERNELS_BACKEND_H
#define LT_KERNELS_BACKEND_H

#include "kernels/attention.h"
#include "kernels/kernels.h"
#include "kernels/offload.h"
#include "kernels/peers.h"
#include "kernels/validation.h"

LT_BEGIN_C

/* What a model is planned for. */
typedef struct lt_target {
    lt_device_kind kind;
    int threads;          /* on the CPU */
    lt_dtype dtype;       /* of activations */
    bool batch_invariant; /* as in lt_device */
} lt_target;

/* kernels/scratch.h says what each of these promises. */
typedef struct lt_scratch_sizes {
    size_t (*base)(lt_target target);
    size_t (*linear)(lt_target target, int tokens, int columns);
    size_t (*feed_forward)(lt_target target, int tokens, int hidden, int shared_width, int expert_width,
                           int experts, int chosen);
    size_t (*kda)(lt_target target, int tokens, int heads, int head_dim);
    size_t (*sample)(lt_target target, int count, int vocab);
    size_t (*attention)(lt_target target);

    /* Operations that could use any amount work in tiles of at most these sizes. */
    size_t expanded_context_bytes, sparse_query_bytes, index_score_bytes;
    int logit_rows;
} lt_scratch_sizes;

enum { LT_MAX_ATTENTION_BACKENDS = 4 };

typedef struct lt_backend {
    const char *name; /* as --device spells it */
    lt_device_kind kind;

    const lt_kernels *(*kernels)(void);
    const lt_validation *(*validation)(void);
    const lt_peer_kernels *(*peer_kernels)(void); /* NULL if devices cannot write to each other */
    const lt_offload_kernels *(*offload)(void);
    /* Fastest first, and then NULL. */
    const lt_attention_backend *(*attention[LT_MAX_ATTENTION_BACKENDS])(void);
    lt_scratch_sizes scratch;

    /* The device's memory is the host's. Collectives need no library of
     * the device's, all ranks of a machine and other programs share the memory, and an allocation succeeds
     * beyond what is free. */
    bool uses_host_memory;
    bool has_bf16_activations; /* otherwise they are fp32, whatever the caches' type */
    size_t page_alignment;     /* in bytes, of a cache and its pages; 0 for that of their elements */
    uint64_t driver_bytes;     /* of device memory, for the driver's context and our code */
    /* The most captured graphs to keep, and the device memory that each takes for a block of the model. */
    int graphs;
    uint64_t graph_block_bytes;

    /* Decodes attend to a shared prefix together only if that saves reading this many rows in a layer. */
    int least_saved_rows;
    /* From this many tokens in a step on, tensor ranks share out the work that each would otherwise repeat:
     * the projections and routing, and the indexer's scoring. */
    int least_sharded_tokens, least_sharded_queries;

    /* The defaults of --max-num-batched-tokens, --max-num-seqs and --block-size. */
    int step_tokens, batch_slots, page_size;
} lt_backend;

const lt_backend *lt_cpu_backend(void);
const lt_backend *lt_cuda_backend(void);

const lt_backend *lt_device_backend(const lt_device *device);
const lt_backend *lt_target_backend(lt_target target);

static inline const lt_kernels *lt_device_kernels(const lt_device *device) {
    return lt_device_backend(device)->kernels();
}

/* `dtype` is that of the caches. With `device` NULL, the target is a GPU that is not here. */
lt_target lt_target_of(const lt_device *device, lt_dtype dtype);

/* The attention back end of this name, for whatever device; NULL if this build has none. */
const lt_attention_backend *lt_attention_backend_named(const char *name);

LT_END_C
#endif
