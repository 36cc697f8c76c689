/* The primitives of kernels/cpu/vector.h for AVX2 with FMA and F16C. */
#ifndef LT_KERNELS_CPU_VECTOR_AVX2_H
#define LT_KERNELS_CPU_VECTOR_AVX2_H

#include "base/dtype.h"

#include <immintrin.h>

enum { LANES = 8 };
typedef float vec __attribute__((vector_size(32)));
typedef int32_t ivec __attribute__((vector_size(32)));
typedef int16_t code_int;

static inline vec vec_splat(float x) {
    return _mm256_set1_ps(x);
}

static inline vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

static inline vec vec_pin(vec x) {
    __asm__ volatile("" : "+x"(x));
    return x;
}

static inline vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

static inline vec vec_sqrt(vec x) {
    return _mm256_sqrt_ps(x);
}

static inline float vec_sum(vec x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

/* The broadcast is part of the load, so this costs the vector units one shuffle. Dequantising and shifting
 * would cost two operations. */
static inline vec vec_load_bf16(const void *from) {
    const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, /* low half */
                                             -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), spread);
}

static inline vec vec_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

/* An e4m3 number's bits, moved up by seven, are the half-precision number 256 times smaller, subnormals
 * included. Sign extension leaves a copy of the sign in the exponent's top bit. That must become 0, or 1 for
 * NaN, whose seven ones carry into it. */
#define VEC_HAS_E4M3
static inline vec vec_load_e4m3(const void *from) {
    __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    __m128i flip = _mm_add_epi16(bits, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000);
    return _mm256_cvtph_ps(bits ^ flip);
}

static inline void vec_transpose(vec rows[LANES]) {
    vec quads[LANES];
#pragma GCC unroll 2
    for (int i = 0; i < LANES; i += 4) {
        vec low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]),
            low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
        vec high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]),
            high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
        quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
        quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
        quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
        quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

/* The add is spelt out for the reason of vec_pin, except where the compiler can drop it. */
static inline ivec vec_dot_codes(ivec sum, ivec a, ivec b) {
    ivec products = (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    if (__builtin_constant_p(sum[0]))
        return sum + products;
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
}

static inline ivec vec_dot_bytes(ivec sum, ivec a, ivec b) {
    return vec_dot_codes(sum, (ivec)_mm256_maddubs_epi16((__m256i)a, (__m256i)b), (ivec)_mm256_set1_epi16(1));
}

static inline ivec vec_load_bytes(const void *from) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

static inline ivec vec_load_codes(const void *from) {
    return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

/* One half of the register looks up the bytes' low nibbles, and the other their high ones. */
static inline void vec_load_nibbles(ivec to[2], const void *from, const void *values) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
    __m256i nibbles =
        _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) & _mm256_set1_epi8(15);
    __m256i bytes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(values)), nibbles);
    to[0] = (ivec)_mm256_maddubs_epi16(_mm256_set1_epi16(1), bytes);
    to[1] = (ivec)_mm256_srai_epi16(bytes, 8);
}

#endif
