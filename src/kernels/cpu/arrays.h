/* Operations on one array of any length, on the calling thread. */
#ifndef LT_KERNELS_CPU_ARRAYS_H
#define LT_KERNELS_CPU_ARRAYS_H

#include "kernels/cpu/vector.h"
#include "kernels/tensor.h"

/* Conversions to and from fp32. lt_narrow rounds as lt_store does. */
void lt_widen(float *to, const void *from, lt_dtype dtype, int count) PER_VARIANT(lt_widen);
void lt_narrow(void *to, lt_dtype dtype, const float *from, int count) PER_VARIANT(lt_narrow);

/* to = from * scale * gains. `gains` may be NULL, and `to` may be `from`. */
void lt_scale(float *to, const float *from, int count, float scale, const float *gains) PER_VARIANT(lt_scale);

float lt_dot(const float *a, const float *b, int count) PER_VARIANT(lt_dot);

static inline float lt_inverse_rms(const float *x, int count, float epsilon) {
    return 1 / sqrtf(lt_dot(x, x, count) / (float)count + epsilon);
}

static inline void lt_normalize(float *to, const float *from, int count, lt_norm norm) {
    lt_scale(to, from, count, lt_inverse_rms(from, count, norm.epsilon), norm.weight);
}

/* NaN if any element is. */
float lt_largest(const float *x, int count) PER_VARIANT(lt_largest);

/* to = exp((from - top) / temperature), where no element exceeds `top`. Returns their sum. */
double lt_exponentiate(float *to, const float *from, int count, float top, float temperature)
    PER_VARIANT(lt_exponentiate);

/* The indices of the `wanted` largest elements, best first: the lowest of equals, and NaN last. Returns how
 * many there are, which is fewer only if `count` is. */
int lt_find_largest(const float *x, int count, int wanted, int32_t *indices) PER_VARIANT(lt_find_largest);

#endif
