/* Asynchronous copies that tell the L2 cache whether their source will be read again. */
#ifndef LT_KERNELS_CUDA_CACHE_POLICY_CUH
#define LT_KERNELS_CUDA_CACHE_POLICY_CUH

#include "kernels/cuda/common.cuh"

LT_DEVICE uint64_t lt_cache_policy(bool read_once) {
    uint64_t policy;
    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

/* lt_copy_async to `line` ^ `swizzle`. The XOR must come last: if ptxas 13.0 can fold an addition into the
 * address of a copy with a policy, it emits an illegal instruction. */
LT_DEVICE void lt_copy_with_policy(uint32_t line, uint32_t swizzle, const void *from, bool present,
                                   uint64_t policy) {
    asm volatile("{ .reg .b32 to; xor.b32 to, %0, %1;"
                 "cp.async.cg.shared.global.L2::cache_hint [to], [%2], 16, %3, %4; }" ::"r"(line),
                 "r"(swizzle), "l"(from), "r"(present ? 16 : 0), "l"(policy)
                 : "memory");
}

/* lt_copy_async of what is read once, in a one-dimensional block. The XOR is with threadIdx.y, a zero that
 * ptxas cannot fold. */
LT_DEVICE void lt_stream_async(uint32_t to, const void *from, bool present = true) {
    lt_copy_with_policy(to, threadIdx.y, from, present, lt_cache_policy(true));
}

#endif
