/* Finding a token's sequence in an lt_attention_batch. */
#ifndef LT_KERNELS_CUDA_ATTENTION_BATCH_CUH
#define LT_KERNELS_CUDA_ATTENTION_BATCH_CUH

#include "kernels/attention.h"
#include "kernels/cuda/common.cuh"

/* Called by the whole block, which needs one trip to memory where a search needs several. The result is
 * batch.sequences for a token after the last sequence. */
LT_DEVICE int lt_sequence_by_block(const lt_attention_batch &batch, int token) {
    int sequence = 0;
#pragma unroll 1
    for (int own = threadIdx.x; own - threadIdx.x < batch.sequences; own += blockDim.x)
        sequence += __syncthreads_count(own < batch.sequences && batch.query_starts[own + 1] <= token);
    return sequence;
}

LT_DEVICE const int32_t *lt_pages_of(const lt_attention_batch &batch, int sequence) {
    return batch.page_tables + (int64_t)batch.batch_slots[sequence] * batch.table_stride;
}

#endif
