/* The primitives of kernels/cpu/vector.h for any little-endian processor. On x86-64 they become SSE2. */
#ifndef LT_KERNELS_CPU_VECTOR_PORTABLE_H
#define LT_KERNELS_CPU_VECTOR_PORTABLE_H

#include "base/dtype.h"

enum { LANES = 4 };
typedef float vec __attribute__((vector_size(16)));

static inline vec vec_splat(float x) {
    return (vec){x, x, x, x};
}

static inline vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

static inline vec vec_pin(vec x) {
    return x;
}

static inline vec vec_max(vec a, vec b) {
    for (int lane = 0; lane < LANES; lane++)
        b[lane] = LT_MAX(a[lane], b[lane]);
    return b;
}

static inline float vec_sum(vec x) {
    return (x[0] + x[2]) + (x[1] + x[3]);
}

static inline vec vec_load_bf16(const void *from) {
    typedef uint16_t narrow __attribute__((vector_size(8)));
    typedef uint32_t wide __attribute__((vector_size(16)));
    narrow bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)(__builtin_convertvector(bits, wide) << 16);
}

static inline vec vec_load_f16(const void *from) {
    return (vec){lt_load(from, LT_F16, 0), lt_load(from, LT_F16, 1), lt_load(from, LT_F16, 2),
                 lt_load(from, LT_F16, 3)};
}

static inline void vec_transpose(vec rows[LANES]) {
    vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
#pragma GCC unroll 4
    for (int i = 0; i < LANES; i++)
        rows[i] = (vec){a[i], b[i], c[i], d[i]};
}

#endif
