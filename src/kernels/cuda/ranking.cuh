/* Floats as unsigned keys in the same order, so that integer instructions can rank them. */
#ifndef LT_KERNELS_CUDA_RANKING_CUH
#define LT_KERNELS_CUDA_RANKING_CUH

#include "kernels/cuda/common.cuh"

/* Makes the compiler finish computing these here, and keep them. It would otherwise move their arithmetic
 * down to its use, past a wait in which it is free. */
LT_DEVICE void lt_settle() {}

template <typename First, typename... Rest> LT_DEVICE void lt_settle(First &first, Rest &...rest) {
    if constexpr (sizeof first == sizeof(uint64_t))
        asm volatile("" : "+l"(first));
    else
        asm volatile("" : "+r"(reinterpret_cast<uint32_t &>(first)));
    lt_settle(rest...);
}

/* Both zeros have one key. That of -infinity is above 1, and a NaN's lies beyond an infinity's. */
LT_DEVICE uint32_t lt_key_of(float value) {
    uint32_t bits = __float_as_uint(__fadd_rn(value, 0));
    return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

LT_DEVICE float lt_value_of(uint32_t key) {
    return __uint_as_float(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu));
}

/* A key with its index. Of equal keys the lower index ranks higher, and 0 ranks below everything. */
typedef unsigned long long lt_ranked;

LT_DEVICE lt_ranked lt_rank(uint32_t key, int index) {
    return (lt_ranked)key << 32 | (uint32_t)~index;
}

LT_DEVICE int lt_ranked_index(lt_ranked ranked) {
    return (int)~(uint32_t)ranked;
}

LT_DEVICE float lt_ranked_value(lt_ranked ranked) {
    return lt_value_of((uint32_t)(ranked >> 32));
}

LT_DEVICE lt_ranked lt_warp_best(lt_ranked own) {
    uint32_t key = (uint32_t)(own >> 32), best = __reduce_max_sync(LT_ALL_LANES, key);
    return (lt_ranked)best << 32 | __reduce_max_sync(LT_ALL_LANES, key == best ? (uint32_t)own : 0);
}

LT_DEVICE lt_ranked lt_block_best(lt_ranked own) {
    __shared__ lt_ranked best[LT_WARP];
    unsigned lane = threadIdx.x % LT_WARP;
    own = lt_warp_best(own);
    __syncthreads();
    if (lane == 0)
        best[threadIdx.x / LT_WARP] = own;
    __syncthreads();
    return lt_warp_best(lane < blockDim.x / LT_WARP ? best[lane] : 0);
}

#endif
