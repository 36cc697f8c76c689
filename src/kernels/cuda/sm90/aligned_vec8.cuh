/* vec8s of rows that are known to be aligned, for kernels whose time is the length of their code. */
#ifndef LT_KERNELS_CUDA_SM90_ALIGNED_VEC8_CUH
#define LT_KERNELS_CUDA_SM90_ALIGNED_VEC8_CUH

#include "kernels/cuda/sm90/hopper.cuh"
#include "kernels/cuda/sm90/rounding.cuh"
#include "kernels/cuda/vec8.cuh"

/* Two e4m3 as two fp16, which is exact. */
LT_DEVICE uint32_t e4m3_pair_as_f16(uint16_t pair) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return halves;
}

/* Rounds to e4m3, and leaves in `values` what that left over. */
LT_DEVICE uint2 take_e4m3(float (&values)[LT_VEC8]) {
    uint32_t pairs[LT_VEC8 / 2];
#pragma unroll
    for (int i = 0; i < LT_VEC8 / 2; i++) {
        uint16_t pair = lt_pack_e4m3(values[2 * i], values[2 * i + 1]);
        uint32_t halves = e4m3_pair_as_f16(pair);
        values[2 * i] -= lt_dequantize_f16((uint16_t)halves);
        values[2 * i + 1] -= lt_dequantize_f16((uint16_t)(halves >> 16));
        pairs[i] = pair;
    }
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

/* Eight aligned elements of a row in bf16 or fp32, or zeros. */
LT_DEVICE lt_vec8 fetch_aligned(const void *row, bool fp32, int column, bool present) {
    const uint4 *from = (const uint4 *)((const char *)row + column * (fp32 ? 4 : 2));
    lt_vec8 vec8 = {};
    if (present)
        vec8.low = from[0];
    if (present && fp32)
        vec8.high = from[1];
    return vec8;
}

LT_DEVICE void unpack_aligned(const lt_vec8 &vec8, bool fp32, float (&values)[LT_VEC8]) {
    if (fp32)
        lt_unpack_vec8(vec8, LT_F32, values);
    else
        lt_unpack_vec8(vec8, LT_BF16, values);
}

LT_DEVICE float sum_of_squares(const float (&values)[LT_VEC8]) {
    float sum = 0;
#pragma unroll
    for (float value : values)
        sum += value * value;
    return sum;
}

LT_DEVICE float largest_magnitude(const float (&values)[LT_VEC8]) {
    float largest = 0;
#pragma unroll
    for (float value : values)
        largest = fmaxf(largest, fabsf(value));
    return largest;
}

LT_DEVICE void multiply_vec8(float (&values)[LT_VEC8], float factor) {
#pragma unroll
    for (float &value : values)
        value *= factor;
}

LT_DEVICE float inverse_power_of_two(float power) {
    return __uint_as_float(0x7f000000u - __float_as_uint(power));
}

LT_DEVICE void apply_norm(float (&values)[LT_VEC8], float scale, const lt_vec8 &gains) {
    float factors[LT_VEC8];
    lt_unpack_vec8(gains, LT_F32, factors);
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++)
        values[i] = values[i] * scale * factors[i];
}

#endif
