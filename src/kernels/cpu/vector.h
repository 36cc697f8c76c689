/* The vector layer. A `vec` is LANES floats, and takes C's arithmetic and comparison operators. The header
 * of the instruction set being compiled supplies it, with these primitives:
 *
 *     vec_splat(x)          x in every lane
 *     vec_fma(a, b, c)      a * b + c
 *     vec_pin(x)            x, computed here: with all registers in use, reordering would spill some
 *     vec_max(a, b)         NaN where b is NaN, and either operand where only a is
 *     vec_sqrt(x)           of each lane
 *     vec_sum(x)            the sum of the lanes
 *     vec_load_bf16(from)   LANES elements, dequantised; likewise vec_load_f16
 *     vec_transpose(rows)   of a square of LANES vectors
 *
 * An `ivec` is LANES 32-bit integers. Comparisons give one, with -1 in the lanes where they hold and 0 in the
 * others. Its lanes can also hold two or four of `code_int`, the signed integer that the processor has a dot
 * product for:
 *
 *     vec_dot_codes(sum, a, b)   sum + the dot product of the codes in each lane; those of `a` are not -128
 *     vec_dot_bytes(sum, a, b)   the same for signed bytes of `b` and unsigned ones of `a`, which are below
 * 128 unless NARROW_PRODUCTS vec_load_bytes(from)       signed bytes, one to a lane vec_load_codes(from)
 * signed bytes, one to a code vec_load_nibbles(to, from, values) values[n] for each nibble n of 16 bytes, as
 * 32 codes. Taking the bytes as codes, the lowest nibble of each comes first, then the next of each, and so
 * on
 *
 * AVX-512 alone defines NARROW_PRODUCTS, and has the primitives below. A *pair* is two bf16 in one lane, and
 * needs a processor with an lt_bf16_unit.
 *
 *     vec_dot_pairs(sum, a, b)     sum + the dot product of the pairs in each lane
 *     vec_sum_each(vectors)        vec_sum of each of LANES vectors, one to a lane
 *     vec_round_both(a, b)         the lanes of `a` and then those of `b`, rounded to bf16
 *     vec_round_pairs(low, high)   pairs of their lanes, rounded to bf16
 *     vec_load_pairs(low, high)    pairs from two arrays of bf16
 *     vec_look_up(table, indices)  the lanes of `table` at the last four bits of each index
 *     vec_decode_nibble(packed, n, values)   values[nibble n] of each code of `packed`
 *
 * No load or store needs alignment. */
#ifndef LT_KERNELS_CPU_VECTOR_H
#define LT_KERNELS_CPU_VECTOR_H

#include LT_VECTOR_HEADER

#include <math.h>

/* Other instruction sets only declare the narrow primitives. Each use is under `if (NARROW_PRODUCTS ...)`. */
#ifndef NARROW_PRODUCTS
#define NARROW_PRODUCTS false
vec vec_dot_pairs(vec sum, vec a, vec b);
vec vec_round_pairs(vec low, vec high);
vec vec_look_up(vec table, ivec indices);
ivec vec_decode_nibble(ivec packed, int n, const void *values);
#endif

/* Follows the declaration of a name that files share, and gives it a symbol for each instruction set. */
#define PER_VARIANT(name) __asm__(#name "_" LT_VARIANT)

/* A function that is copied into each caller, so that its constant arguments shape its loops. Those over
 * arrays of vectors are UNROLLED, which lets the arrays live in registers. */
#define SPECIALIZED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { CACHE_LINE = 64 };

typedef uint32_t uvec __attribute__((vector_size(sizeof(vec))));

static inline vec vec_load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

static inline void vec_store(void *to, vec x) {
    memcpy(to, &x, sizeof x);
}

static inline vec vec_select(ivec mask, vec where_set, vec elsewhere) {
    return (vec)((mask & (ivec)where_set) | (~mask & (ivec)elsewhere));
}

static inline vec vec_abs(vec x) {
    return (vec)((ivec)x & INT32_MAX);
}

/* Adding this to a number below 2^22 leaves the nearest integer in the low bits. */
#define VEC_ROUNDER 0x1.8p23f

static inline vec vec_nearest(vec x) {
    return (x + VEC_ROUNDER) - VEC_ROUNDER;
}

typedef uint8_t byte_lanes __attribute__((vector_size(LANES)));

/* vec_load_e4m3 gives the values divided by this, which callers fold into their scale. */
#define E4M3_SHRINK 256.0f

#ifndef VEC_HAS_E4M3
static inline vec vec_load_e4m3(const void *from) {
    byte_lanes bytes;
    memcpy(&bytes, from, sizeof bytes);
    ivec bits = __builtin_convertvector(bytes, ivec), rest = bits & 0x7f;
    vec magnitude = vec_select(rest < 8, __builtin_convertvector(rest, vec) * 0x1p-17f,
                               (vec)((rest << 20) + (112 << 23)));
    return (vec)((uvec)magnitude | (uvec)(bits & 0x80) << 24 | (uvec)(rest == 0x7f));
}
#endif

/* Loads a vector from element `index` of an array. */
SPECIALIZED vec vec_load_as(const void *data, lt_dtype dtype, int64_t index) {
    const char *from = (const char *)data + index * (int64_t)lt_dtype_bytes(dtype);
    if (dtype == LT_E4M3)
        return vec_load_e4m3(from);
    return dtype == LT_BF16 ? vec_load_bf16(from) : dtype == LT_F16 ? vec_load_f16(from) : vec_load(from);
}

/* For loops over arrays of any length: `left` elements remain. Lanes past them load as zero. */
static inline vec vec_load_up_to(const float *from, int left) {
    if (__builtin_expect(left >= LANES, 1))
        return vec_load(from);
    vec x = {0};
    for (int lane = 0; lane < left; lane++)
        x[lane] = from[lane];
    return x;
}

static inline void vec_store_up_to(float *to, vec x, int left) {
    if (__builtin_expect(left >= LANES, 1))
        vec_store(to, x);
    else
        for (int lane = 0; lane < left; lane++)
            to[lane] = x[lane];
}

static inline bool vec_any(ivec mask) {
    return vec_sum((vec)(mask & (ivec)vec_splat(1))) != 0;
}

/* The polynomial with these coefficients, highest power first. */
SPECIALIZED vec vec_polynomial(vec x, const float *coefficients, int count) {
    vec sum = vec_splat(coefficients[0]);
    UNROLLED
    for (int i = 1; i < count; i++)
        sum = vec_fma(sum, x, vec_splat(coefficients[i]));
    return sum;
}

/* e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. It is zero below e^-80, which keeps slow subnormal
 * numbers out of the products that follow. NaN stays NaN. A `rough` one is for rounding to bf16: it takes
 * half the time, and is off by up to 0.01%. */
SPECIALIZED vec vec_exp_as(vec x, bool rough) {
    static const float taylor[] = {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    static const float fitted[] = {0.1651790f, 0.5041314f, 1.0001960f, 1};
    /* Adding this leaves n + 127, a float's biased exponent, in the low bits. */
    const vec rounder = vec_splat(0x1.8p23f + 127);
    vec biased = vec_fma(x, vec_splat((float)M_LOG2E), rounder), n = biased - rounder;
    /* ln(2) comes in two parts, the first so short that its product with n is exact. */
    vec r = rough ? vec_fma(n, vec_splat(-(float)M_LN2), x)
                  : vec_fma(n, vec_splat(-0x1.7f7d1cp-20f), vec_fma(n, vec_splat(-0x1.62e4p-1f), x));
    vec power =
        rough ? vec_polynomial(r, fitted, LT_COUNT(fitted)) : vec_polynomial(r, taylor, LT_COUNT(taylor));
    return (vec)((ivec)(power * (vec)((uvec)biased << 23)) & ~(x < vec_splat(-80)));
}

static inline vec vec_exp(vec x) {
    return vec_exp_as(x, false);
}

static inline vec vec_exp_minus_abs(vec x) {
    return vec_exp(-vec_abs(x));
}

static inline vec vec_sigmoid(vec x) {
    vec small = vec_exp_minus_abs(x);
    return vec_select(x < vec_splat(0), small, vec_splat(1)) / (1 + small);
}

static inline vec vec_silu(vec x) {
    return x * vec_sigmoid(x);
}

/* (1 - e^-2x) / (1 + e^-2x) for x >= 0. Near zero that cancels, and the series takes over. */
static inline vec vec_tanh(vec x) {
    static const float series[] = {62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
    vec small = vec_exp_minus_abs(2 * x), size = (1 - small) / (1 + small);
    return vec_select(vec_abs(x) < vec_splat(0.3f), x * vec_polynomial(x * x, series, LT_COUNT(series)),
                      vec_select(x < vec_splat(0), -size, size));
}

/* ln(1 + e^x) = max(x, 0) + ln(1 + y) for y = e^-|x|, and ln(1 + y) = 2 atanh(y / (2 + y)). */
static inline vec vec_softplus(vec x) {
    static const float series[] = {2 / 15.f, 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2};
    vec y = vec_exp_minus_abs(x), z = y / (2 + y);
    return vec_fma(z, vec_polynomial(z * z, series, LT_COUNT(series)), vec_max(vec_splat(0), x));
}

#endif
