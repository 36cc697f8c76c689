/* vec8s of rows that are known to be aligned, for kernels whose time is the length of their code. */
#ifndef LT_KERNELS_CUDA_SM90_ALIGNED_VEC8_CUH
#define LT_KERNELS_CUDA_SM90_ALIGNED_VEC8_CUH

#include "kernels/cuda/sm90/hopper.cuh"
#include "kernels/cuda/sm90/rounding.cuh"
#include "kernels/cuda/vec8.cuh"

LT_DEVICE uint2 pack_e4m3_vec8(const float (&values)[LT_VEC8]) {
    auto pair = [&](int i) -> uint32_t { return lt_pack_e4m3(values[i], values[i + 1]); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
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
