/* Arithmetic and time helpers, usable from C and CUDA. */
#ifndef LT_BASE_UTIL_H
#define LT_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Marks an inline function that CUDA kernels call too. */
#ifdef __CUDACC__
#define LT_INLINE static inline __host__ __device__
#else
#define LT_INLINE static inline
#endif

#ifdef __cplusplus
#define LT_BEGIN_C extern "C" {
#define LT_END_C }
#else
#define LT_BEGIN_C
#define LT_END_C
#endif

#define LT_QUOTE(text) #text
#define LT_STRING(macro) LT_QUOTE(macro)
#define LT_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LT_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LT_MAX(a, b) ((a) > (b) ? (a) : (b))
#define LT_MIB ((size_t)1 << 20)
#define LT_GIB ((size_t)1 << 30)

LT_INLINE int64_t lt_ceil_div(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

LT_INLINE int64_t lt_round_up(int64_t value, int64_t multiple) {
    return lt_ceil_div(value, multiple) * multiple;
}

/* Sets of small numbers, as bits in 32-bit words. */
LT_INLINE size_t lt_bit_words(int64_t bits) {
    return (size_t)lt_ceil_div(bits, 32);
}

LT_INLINE bool lt_has_bit(const uint32_t *words, int32_t bit) {
    return words[bit >> 5] >> (bit & 31) & 1;
}

LT_INLINE void lt_set_bit(uint32_t *words, int32_t bit) {
    words[bit >> 5] |= 1u << (bit & 31);
}

/* The SplitMix64 finaliser: a bijection that turns counters into random bits. */
LT_INLINE uint64_t lt_mix64(uint64_t x) {
    x += 0x9e3779b97f4a7c15u;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
}

static inline struct timespec lt_timespec_of(double seconds) {
    struct timespec time = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    return time;
}

/* Seconds on the monotonic clock. */
static inline double lt_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
