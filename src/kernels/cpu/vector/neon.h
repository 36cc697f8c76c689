/* The primitives of kernels/cpu/vector.h for 64-bit Arm, with or without the dot-product extension. */
#ifndef LT_KERNELS_CPU_VECTOR_NEON_H
#define LT_KERNELS_CPU_VECTOR_NEON_H

#include "base/dtype.h"

#include <arm_neon.h>

enum { LANES = 4 };
typedef float32x4_t vec;
typedef int32_t ivec __attribute__((vector_size(16)));
typedef int8_t code_int;

static inline vec vec_splat(float x) {
    return vdupq_n_f32(x);
}

static inline vec vec_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

static inline vec vec_pin(vec x) {
    return x;
}

static inline vec vec_max(vec a, vec b) {
    return vmaxq_f32(a, b);
}

static inline vec vec_sqrt(vec x) {
    return vsqrtq_f32(x);
}

static inline float vec_sum(vec x) {
    return vaddvq_f32(x);
}

static inline vec vec_load_bf16(const void *from) {
    return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16));
}

static inline vec vec_load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

static inline void vec_transpose(vec rows[LANES]) {
    float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(even.val[0], odd.val[0]);
    rows[1] = vzip2q_f32(even.val[0], odd.val[0]);
    rows[2] = vzip1q_f32(even.val[1], odd.val[1]);
    rows[3] = vzip2q_f32(even.val[1], odd.val[1]);
}

static inline ivec vec_dot_codes(ivec sum, ivec a, ivec b) {
    int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
#ifdef __ARM_FEATURE_DOTPROD
    return (ivec)vdotq_s32((int32x4_t)sum, x, y);
#else
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return (ivec)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}

static inline ivec vec_dot_bytes(ivec sum, ivec a, ivec b) {
    return vec_dot_codes(sum, a, b);
}

static inline ivec vec_load_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (ivec)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

static inline ivec vec_load_codes(const void *from) {
    return (ivec)vld1q_s8(from);
}

static inline void vec_load_nibbles(ivec to[2], const void *from, const void *values) {
    uint8x16_t bytes = vld1q_u8(from);
    to[0] = (ivec)vqtbl1q_s8(vld1q_s8(values), vandq_u8(bytes, vdupq_n_u8(15)));
    to[1] = (ivec)vqtbl1q_s8(vld1q_s8(values), vshrq_n_u8(bytes, 4));
}

#endif
