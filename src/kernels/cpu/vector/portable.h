/* The primitives of kernels/cpu/vector.h for any little-endian processor. On x86-64 they become SSE2. */
#ifndef LT_KERNELS_CPU_VECTOR_PORTABLE_H
#define LT_KERNELS_CPU_VECTOR_PORTABLE_H

#include "base/dtype.h"

enum { LANES = 4 };
typedef float vec __attribute__((vector_size(16)));
typedef int32_t ivec __attribute__((vector_size(16)));
typedef int16_t code_int;
typedef code_int code_lanes __attribute__((vector_size(16)));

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

static inline vec vec_sqrt(vec x) {
    return (vec){__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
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

/* Codes are multiplied as floats, which every processor has in vectors, and which hold these sums exactly. */
static inline ivec vec_dot_codes(ivec sum, ivec a, ivec b) {
    typedef uint32_t bits __attribute__((vector_size(16)));
    vec low = __builtin_convertvector((ivec)((bits)a << 16) >> 16, vec) *
              __builtin_convertvector((ivec)((bits)b << 16) >> 16, vec);
    vec high = __builtin_convertvector(a >> 16, vec) * __builtin_convertvector(b >> 16, vec);
    return sum + __builtin_convertvector(low + high, ivec);
}

static inline ivec vec_dot_bytes(ivec sum, ivec a, ivec b) {
    typedef uint16_t halves __attribute__((vector_size(16)));
    typedef uint32_t bits __attribute__((vector_size(16)));
    code_lanes pairs = ((code_lanes)a & 0xff) * ((code_lanes)((halves)b << 8) >> 8) +
                       ((code_lanes)a >> 8) * ((code_lanes)b >> 8);
    return sum + ((ivec)((bits)pairs << 16) >> 16) + ((ivec)pairs >> 16);
}

static inline ivec vec_load_bytes(const void *from) {
    const int8_t *bytes = from;
    return (ivec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

static inline ivec vec_load_codes(const void *from) {
    int8_t bytes __attribute__((vector_size(8)));
    memcpy(&bytes, from, sizeof bytes);
    return (ivec) __builtin_convertvector(bytes, code_lanes);
}

static inline void vec_load_nibbles(ivec to[4], const void *from, const void *values) {
    uint16_t packed[8];
    code_int codes[4][8];
    memcpy(packed, from, sizeof packed);
    for (int nibble = 0; nibble < 4; nibble++)
        for (int i = 0; i < 8; i++)
            codes[nibble][i] = (code_int)((const int8_t *)values)[packed[i] >> 4 * nibble & 15];
    memcpy(to, codes, sizeof codes);
}

#endif
