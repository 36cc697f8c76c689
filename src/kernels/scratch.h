/* The scratch that operations may use. The memory plan is made without the device, so these are promises
 * that hold for every kernel of a kind of device: a kernel that could use more works in tiles. None
 * decreases as `tokens` grows. */
#ifndef LT_KERNELS_SCRATCH_H
#define LT_KERNELS_SCRATCH_H

#include "kernels/attention.h"
#include "kernels/kernels.h"

LT_BEGIN_C

typedef struct lt_target {
    lt_device_kind kind;
    int threads;    /* on the CPU */
    lt_dtype dtype; /* of activations */
} lt_target;

/* `dtype` is that of the caches. The CPU keeps activations in fp32 whatever it is. */
static inline lt_target lt_target_of(const lt_device *device, lt_dtype dtype) {
    lt_target target = {device->kind, device->processors, device->kind == LT_DEVICE_CPU ? LT_F32 : dtype};
    return target;
}

/* For any operation that is not listed below. */
size_t lt_base_scratch(lt_target target);

/* `columns` is the width of the input. Also for absorb and expand_values, with the width of one head's. */
size_t lt_linear_scratch(lt_target target, int tokens, int columns);
size_t lt_route_scratch(lt_target target, int tokens, int hidden, int experts);
size_t lt_feed_forward_scratch(lt_target target, int tokens, int hidden, int shared_width, int expert_width,
                               int experts, int chosen);
size_t lt_kda_scratch(lt_target target, int tokens, int sequences, int heads, int head_dim);

/* A GPU samples this many rows at a time. */
enum { LT_GPU_SAMPLE_ROWS = 128 };
size_t lt_sample_scratch(lt_target target, int count, int vocab);

/* For the back ends, and for index_scores, top_k and compact, whatever the number of tokens. */
size_t lt_attention_scratch(lt_target target);

LT_END_C
#endif
