/* In DeepSeek-V4's first layers, a table gives each token's experts. */
#ifndef LT_MODEL_BLOCKS_HASH_ROUTING_H
#define LT_MODEL_BLOCKS_HASH_ROUTING_H

#include "model/blocks/block.h"

/* The layer's table, as lt_router.fixed. */
const int32_t *lt_load_fixed_experts(const lt_builder *builder);

#endif
