/* Puts the routed experts of a model's first layers in host memory, until they reach its `offload_bytes`. */
#ifndef LT_MODEL_OFFLOAD_LOADING_H
#define LT_MODEL_OFFLOAD_LOADING_H

#include "model/blocks/block.h"

/* A layer's routed experts are loaded between these two calls. If they are to be offloaded, the loader fills
 * host memory meanwhile. `experts` is their call without tokens. The result is NULL for experts on the
 * device, and in the loader's first pass. */
void lt_begin_routed_experts(const lt_builder *builder);
lt_offloaded_layer *lt_end_routed_experts(const lt_builder *builder, const lt_feed_forward_args *experts);

#endif
