/* The primitives of kernels/cpu/vector.h for AVX-512 with BW, DQ, VL and VNNI. */
#ifndef LT_KERNELS_CPU_VECTOR_AVX512_H
#define LT_KERNELS_CPU_VECTOR_AVX512_H

#include "base/dtype.h"

#include <immintrin.h>

enum { LANES = 16 };
typedef float vec __attribute__((vector_size(64)));
typedef int32_t ivec __attribute__((vector_size(64)));
typedef int16_t code_int;

static inline vec vec_splat(float x) {
    return _mm512_set1_ps(x);
}

static inline vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

static inline vec vec_pin(vec x) {
    return x;
}

static inline vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

static inline vec vec_sqrt(vec x) {
    return _mm512_sqrt_ps(x);
}

static inline float vec_sum(vec x) {
    return _mm512_reduce_add_ps(x);
}

static inline vec vec_load_bf16(const void *from) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

static inline vec vec_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

/* e4m3 is converted by way of half precision, as avx2.h explains. */
#define VEC_HAS_E4M3
static inline vec vec_load_e4m3(const void *from) {
    __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    __m256i flip = _mm256_add_epi16(bits, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000);
    return _mm512_cvtph_ps(bits ^ flip);
}

/* Interleaving the upper half of the rows with the lower rotates the bits of an element's index by one. Four
 * times swaps its row and its lane. */
static inline void vec_transpose(vec rows[LANES]) {
    const ivec front = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, back = front + LANES / 2;
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            mixed[i] =
                _mm512_permutex2var_ps(rows[i / 2], (__m512i)(i % 2 ? back : front), rows[i / 2 + LANES / 2]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}

/* With the intrinsic, GCC 12 copies every sum of a loop to another register and back. */
static inline ivec vec_dot_codes(ivec sum, ivec a, ivec b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

static inline ivec vec_dot_bytes(ivec sum, ivec a, ivec b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

static inline ivec vec_load_bytes(const void *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

static inline ivec vec_load_codes(const void *from) {
    return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
}

/* The look-up of codes takes five bits, so the 16 values come twice. */
static inline __m512i table_of_codes(const void *values) {
    return _mm512_cvtepi8_epi16(_mm256_broadcastsi128_si256(_mm_loadu_si128(values)));
}

/* Each quarter of the register shifts one nibble down. */
static inline void vec_load_nibbles(ivec to[1], const void *from, const void *values) {
    const ivec shifts = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
    __m512i nibbles = _mm512_srlv_epi32(_mm512_broadcast_i32x4(_mm_loadu_si128(from)), (__m512i)shifts);
    to[0] = (ivec)_mm512_permutexvar_epi16(nibbles, table_of_codes(values));
}

/* The bf16 instructions are spelt out, so that the compiler never uses them on a processor without. */
#define NARROW_PRODUCTS true

static inline vec vec_dot_pairs(vec sum, vec a, vec b) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* Each step adds neighbouring lanes, which packs two vectors into one. */
static inline vec vec_sum_each(const vec vectors[LANES]) {
    const ivec even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    vec sums[2 * LANES - 1]; /* a tree, with its leaves first */
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        sums[i] = vectors[i];
#pragma GCC unroll 16
    for (int64_t i = 0; i < LANES - 1; i++)
        sums[LANES + i] = _mm512_permutex2var_ps(sums[2 * i], (__m512i)even, sums[2 * i + 1]) +
                          _mm512_permutex2var_ps(sums[2 * i], (__m512i)(even + 1), sums[2 * i + 1]);
    return sums[2 * LANES - 2];
}

static inline vec vec_round_both(vec a, vec b) {
    __asm__ volatile("vcvtne2ps2bf16 %0, %1, %0" : "+v"(a) : "v"(b));
    return a;
}

/* Joins element i of `low` and element `offset` + i of `high`, both of 16 bits, in lane i. */
static inline vec interleave_halves(__m512i low, __m512i high, int offset) {
    const ivec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vec)_mm512_permutex2var_epi16(low, (__m512i)(lanes | (lanes + 2 * LANES + offset) << 16), high);
}

static inline vec vec_round_pairs(vec low, vec high) {
    __m512i both = (__m512i)vec_round_both(low, high);
    return interleave_halves(both, both, LANES);
}

static inline vec vec_load_pairs(const void *low, const void *high) {
    return interleave_halves(_mm512_castsi256_si512(_mm256_loadu_si256(low)),
                             _mm512_castsi256_si512(_mm256_loadu_si256(high)), 0);
}

static inline vec vec_look_up(vec table, ivec indices) {
    return _mm512_permutexvar_ps((__m512i)indices, table);
}

static inline ivec vec_decode_nibble(ivec packed, int n, const void *values) {
    return (ivec)_mm512_permutexvar_epi16((__m512i)(packed >> 4 * n), table_of_codes(values));
}

#endif
