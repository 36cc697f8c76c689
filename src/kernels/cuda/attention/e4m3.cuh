/* Reading FP8 cache rows without an instruction that converts them. */
#ifndef LT_KERNELS_CUDA_ATTENTION_E4M3_CUH
#define LT_KERNELS_CUDA_ATTENTION_E4M3_CUH

#include "kernels/cuda/common.cuh"

/* Two bytes of a word of e4m3 as a pair of bf16, 2^120 times too small. NaN is taken for 480. */
template <int first, int second> LT_DEVICE uint32_t lt_shrunk_e4m3_pair(uint32_t bytes) {
    uint32_t halves; /* each a byte with its sign extended */
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(bytes), "n"(0x8080 + 0x11 * first + 0x1100 * second));
    return halves << 4 & 0x87f087f0u;
}

/* Has a bit of 0x80808080 set if a byte is NaN: only then does adding 1 change its top bit. */
LT_DEVICE uint32_t lt_e4m3_nan_marks(uint32_t bytes) {
    return (bytes + 0x01010101) ^ bytes;
}

/* Scales a pair of bf16 by a factor that bf16 holds. */
LT_DEVICE uint32_t lt_scale_bf16_pair(uint32_t pair, float factor) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(lt_pack_bf16(factor, factor)), "r"(0x80008000u));
    return pair;
}

/* Copies 4 or 8 bytes, such as a row's scales, or writes as many zeros without reading `from`. */
template <int bytes> LT_DEVICE void lt_copy_small_async(uint32_t to, const void *from, bool present) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(bytes),
                 "r"(present ? bytes : 0)
                 : "memory");
}

#endif
