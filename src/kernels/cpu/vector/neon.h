/* The primitives of kernels/cpu/vector.h for 64-bit Arm. */
#ifndef LT_KERNELS_CPU_VECTOR_NEON_H
#define LT_KERNELS_CPU_VECTOR_NEON_H

#include "base/dtype.h"

#include <arm_neon.h>

enum { LANES = 4 };
typedef float32x4_t vec;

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

#endif
