#include "kernels/cpu/arrays.h"

SPECIALIZED void widen(float *to, const void *from, lt_dtype dtype, int count) {
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i <= count - LANES; i += LANES)
        vec_store(to + i, vec_load_as(from, dtype, i));
    for (; i < count; i++)
        to[i] = lt_load(from, dtype, i);
}

void lt_widen(float *to, const void *from, lt_dtype dtype, int count) {
    if (dtype == LT_BF16)
        widen(to, from, LT_BF16, count);
    else if (dtype == LT_F16)
        widen(to, from, LT_F16, count);
    else
        widen(to, from, LT_F32, count);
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
        widen(to, from, LT_F32, count);
        return;
    }
    int i = 0;
    for (; i <= count - LANES; i += LANES)
        store_bf16((uint16_t *)to + i, vec_load(from + i));
    for (; i < count; i++)
        lt_store(to, dtype, i, from[i]);
}

void lt_scale(float *to, const float *from, int count, float scale, const float *gains) {
    for (int i = 0; i < count; i += LANES) {
        vec x = vec_load_up_to(from + i, count - i) * scale;
        vec_store_up_to(to + i, gains ? x * vec_load_up_to(gains + i, count - i) : x, count - i);
    }
}

float lt_dot(const float *a, const float *b, int count) {
    vec sum = {0};
    for (int i = 0; i < count; i += LANES)
        sum = vec_fma(vec_load_up_to(a + i, count - i), vec_load_up_to(b + i, count - i), sum);
    return vec_sum(sum);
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
    float top = -INFINITY;
    for (int lane = 0; lane < LANES; lane++)
        top = LT_MAX(top, tops[lane]);
    for (; i < count; i++)
        if (x[i] > top || isnan(x[i]))
            top = x[i];
    return top;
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

static bool outranks(float a, float b) {
    return a > b || (isnan(b) && !isnan(a));
}

/* Passes over the vectors, from element i, that hold nothing above `bar`. */
static int skip_vectors(const float *x, int i, int count, float bar) {
    while (count - i > LANES && !vec_any(~(vec_load(x + i) <= vec_splat(bar))))
        i += LANES;
    return i;
}

/* An insertion sort that keeps only the front. */
int lt_find_largest(const float *x, int count, int wanted, int32_t *indices) {
    int found = 0;
    for (int i = 0; i < count && wanted > 0; i++) {
        if (found == wanted) {
            i = skip_vectors(x, i, count, x[indices[found - 1]]);
            if (!outranks(x[i], x[indices[found - 1]]))
                continue;
        }
        found += found < wanted;
        int place = found - 1;
        for (; place > 0 && outranks(x[i], x[indices[place - 1]]); place--)
            indices[place] = indices[place - 1];
        indices[place] = i;
    }
    return found;
}
