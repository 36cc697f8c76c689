#include "kernels/cpu/arrays.h"

SPECIALIZED void dequantize(float *to, const void *from, lt_dtype dtype, int count) {
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i <= count - LANES; i += LANES)
        vec_store(to + i, vec_load_as(from, dtype, i));
    for (; i < count; i++)
        to[i] = lt_load(from, dtype, i);
}

void lt_dequantize(float *to, const void *from, lt_dtype dtype, int count) {
    if (dtype == LT_BF16)
        dequantize(to, from, LT_BF16, count);
    else if (dtype == LT_F16)
        dequantize(to, from, LT_F16, count);
    else
        dequantize(to, from, LT_F32, count);
}

/* lt_to_bf16 in every lane. */
static void store_bf16(uint16_t *to, vec x) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vec) / 2)));
    uvec bits = (uvec)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    uvec is_nan = (uvec)((ivec)(bits & 0x7fffffff) > 0x7f800000);
    halves narrowed = __builtin_convertvector((rounded & ~is_nan) | (0x7fff & is_nan), halves);
    memcpy(to, &narrowed, sizeof narrowed);
}

void lt_narrow(void *to, lt_dtype dtype, const float *from, int count) {
    if (dtype == LT_F32) {
        dequantize(to, from, LT_F32, count);
        return;
    }
    int i = 0;
    for (; i <= count - LANES; i += LANES)
        store_bf16((uint16_t *)to + i, vec_load(from + i));
    for (; i < count; i++)
        lt_store(to, dtype, i, from[i]);
}

void lt_dequantize_e4m3(float *to, const uint8_t *from, int count, float scale) {
    int i = 0;
    for (; i <= count - LANES; i += LANES)
        vec_store(to + i, vec_load_e4m3(from + i) * (scale * E4M3_SHRINK));
    for (; i < count; i++)
        to[i] = lt_from_e4m3(from[i]) * scale;
}

/* lt_to_e4m3 in every lane. */
static void store_e4m3(uint8_t *to, vec x) {
    vec magnitude = vec_abs(x);
    uvec bits = (uvec)magnitude, normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    vec code = vec_select(magnitude < 0x1p-6f, (vec)((uvec)(magnitude + 0x1p14f) & 0xf), (vec)normal);
    code = vec_select(magnitude >= LT_E4M3_MAX, (vec)((uvec){0} + 0x7e), code);
    code = vec_select(magnitude >= 0, (vec)((uvec)code | ((uvec)x >> 24 & 0x80)), (vec)((uvec){0} + 0x7f));
    byte_lanes narrowed = __builtin_convertvector((uvec)code, byte_lanes);
    memcpy(to, &narrowed, sizeof narrowed);
}

void lt_narrow_e4m3(uint8_t *to, const float *from, int count, float scale) {
    int i = 0;
    for (; i <= count - LANES; i += LANES)
        store_e4m3(to + i, vec_load(from + i) / scale);
    for (; i < count; i++)
        to[i] = lt_to_e4m3(from[i] / scale);
}

void lt_scale(float *to, const float *from, int count, float scale, const float *gains) {
    for (int i = 0; i < count; i += LANES) {
        vec x = vec_load_up_to(from + i, count - i) * scale;
        vec_store_up_to(to + i, gains ? x * vec_load_up_to(gains + i, count - i) : x, count - i);
    }
}

void lt_add_scaled(float *to, const float *from, int count, float scale) {
    for (int i = 0; i < count; i += LANES) {
        vec sum =
            vec_fma(vec_load_up_to(from + i, count - i), vec_splat(scale), vec_load_up_to(to + i, count - i));
        vec_store_up_to(to + i, sum, count - i);
    }
}

float lt_dot(const float *a, const float *b, int count) {
    vec sum = {0};
    for (int i = 0; i < count; i += LANES)
        sum = vec_fma(vec_load_up_to(a + i, count - i), vec_load_up_to(b + i, count - i), sum);
    return vec_sum(sum);
}

static float largest_lane(vec x) {
    float top = x[0];
    for (int lane = 1; lane < LANES; lane++)
        top = LT_MAX(top, x[lane]);
    return top;
}

float lt_largest(const float *x, int count) {
    vec tops = vec_splat(-INFINITY);
    ivec numbers = ~(ivec){0};
    int i = 0;
    for (; i <= count - LANES; i += LANES) {
        vec part = vec_load(x + i);
        tops = vec_max(tops, part);
        numbers &= part >= vec_splat(-INFINITY);
    }
    if (vec_any(~numbers))
        return NAN;
    float top = largest_lane(tops);
    for (; i < count; i++)
        if (x[i] > top || isnan(x[i]))
            top = x[i];
    return top;
}

float lt_largest_magnitude(const float *x, int count) {
    vec tops = {0};
    for (int i = 0; i < count; i += LANES) {
        vec magnitude = vec_abs(vec_load_up_to(x + i, count - i));
        tops = vec_select(magnitude > tops, magnitude, tops);
    }
    return largest_lane(tops);
}

double lt_exponentiate(float *to, const float *from, int count, float top, float temperature) {
    double sum = 0;
    for (int i = 0; i < count; i += LANES) {
        vec power = vec_exp((vec_load_up_to(from + i, count - i) - top) / temperature);
        vec_store_up_to(to + i, power, count - i);
        sum += vec_sum(vec_load_up_to(to + i, count - i));
    }
    return sum;
}
