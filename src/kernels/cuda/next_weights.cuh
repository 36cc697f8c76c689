/* Fetching lt_exec.next_weights into the L2 cache. */
#ifndef LT_KERNELS_CUDA_NEXT_WEIGHTS_CUH
#define LT_KERNELS_CUDA_NEXT_WEIGHTS_CUH

#include "kernels/cuda/common.cuh"

/* The front of the list, up to `most` bytes, in ranges that the copy engine can take. */
static inline lt_next_weights lt_weights_to_fetch(const lt_exec &exec, size_t most) {
    lt_next_weights front = {};
    for (int i = 0; exec.next_weights && i < exec.next_weights->count; i++) {
        auto range = exec.next_weights->ranges[i];
        range.bytes = LT_MIN(range.bytes, most) / 16 * 16;
        if (range.bytes && (uintptr_t)range.data % 16 == 0)
            front.ranges[front.count++] = range;
        most -= range.bytes;
    }
    return front;
}

/* One thread in each of `blocks` calls this. */
LT_DEVICE void lt_fetch_next_weights(const lt_next_weights &next, unsigned block, unsigned blocks) {
    constexpr unsigned CHUNK = 8192;
#pragma unroll 1
    for (int i = 0; i < next.count; i++) {
        unsigned bytes = (unsigned)next.ranges[i].bytes;
#pragma unroll 1
        for (unsigned at = block * CHUNK; at < bytes; at += blocks * CHUNK)
            lt_prefetch_bytes((const char *)next.ranges[i].data + at, min(CHUNK, bytes - at));
    }
}

#endif
