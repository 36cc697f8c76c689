/* The scratch that operations may use. The memory plan is made without the device, so these are promises
 * that hold for every kernel of a back end: a kernel that could use more works in tiles. None decreases as
 * `tokens` grows. */
#ifndef LT_KERNELS_SCRATCH_H
#define LT_KERNELS_SCRATCH_H

#include "kernels/backend.h"

static inline const lt_scratch_sizes *lt_scratch_of(lt_target target) {
    return &lt_target_backend(target)->scratch;
}

/* Scratch bytes of any operation that is not listed below. */
static inline size_t lt_base_scratch(lt_target target) {
    return lt_scratch_of(target)->base(target);
}

/* `columns` is the width of the input. Also for absorb and expand_values, with the width of one head's. */
static inline size_t lt_linear_scratch(lt_target target, int tokens, int columns) {
    return lt_scratch_of(target)->linear(target, tokens, columns);
}

static inline size_t lt_route_scratch(lt_target target, int tokens, int hidden, int experts) {
    return lt_linear_scratch(target, tokens, hidden) +
           lt_device_align((size_t)tokens * (size_t)experts * sizeof(float));
}

static inline size_t lt_feed_forward_scratch(lt_target target, int tokens, int hidden, int shared_width,
                                             int expert_width, int experts, int chosen) {
    return lt_scratch_of(target)->feed_forward(target, tokens, hidden, shared_width, expert_width, experts,
                                               chosen);
}

static inline size_t lt_kda_scratch(lt_target target, int tokens, int sequences, int heads, int head_dim) {
    (void)sequences;
    return lt_scratch_of(target)->kda(target, tokens, heads, head_dim);
}

/* A GPU samples this many rows at a time. */
enum { LT_GPU_SAMPLE_ROWS = 128 };

static inline size_t lt_sample_scratch(lt_target target, int count, int vocab) {
    return lt_scratch_of(target)->sample(target, count, vocab);
}

/* For the attention back ends, and for index_scores, top_k and compact, whatever the number of tokens. */
static inline size_t lt_attention_scratch(lt_target target) {
    return lt_scratch_of(target)->attention(target);
}

#endif
