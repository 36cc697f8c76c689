/* A bf16 copy of the FP8 pages that a call's lists name. The queries of a prompt read each row hundreds of
 * times, and with 64 heads a block it is the dequantising that holds the tensor cores back. Only the device
 * learns how many pages are named. If the scratch cannot hold them, attention reads the cache itself. */
#ifndef LT_KERNELS_CUDA_SM90_SPARSE_COPY_CUH
#define LT_KERNELS_CUDA_SM90_SPARSE_COPY_CUH

#include "kernels/attention.h"
#include "kernels/cuda/common.cuh"

struct lt_bf16_pages {
    int capacity;    /* in pages; 0 if the call makes no copy */
    int32_t *count;  /* of the named pages */
    int32_t *places; /* [cache.page_count]: where a named page is in the copy */
    int32_t *pages;  /* [capacity]: the inverse */
    lt_bf16 *rows;   /* [capacity][page_size][576] */

    /* Valid once the kernels of lt_copy_listed_pages have ended. */
    __device__ bool complete() const {
        return capacity && __ldcg(count) <= capacity;
    }
};

/* Queues the copy, with every element times `factor`, in all of `exec`'s scratch. */
lt_bf16_pages lt_copy_listed_pages(lt_exec exec, const lt_attend_sparse_args &args, float factor);

#endif
