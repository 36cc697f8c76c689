/* Operations on one array of any length, on the calling thread. */
#ifndef LT_KERNELS_CPU_ARRAYS_H
#define LT_KERNELS_CPU_ARRAYS_H

#include "kernels/cpu/vector.h"
#include "kernels/tensor.h"

/* Conversions between fp32 and the types that have no scale. lt_narrow rounds as lt_store does. */
void lt_dequantize(float *to, const void *from, lt_dtype dtype, int count) PER_VARIANT(lt_dequantize);
void lt_narrow(void *to, lt_dtype dtype, const float *from, int count) PER_VARIANT(lt_narrow);

/* to = from * scale, and to = e4m3(from / scale). */
void lt_dequantize_e4m3(float *to, const uint8_t *from, int count, float scale)
    PER_VARIANT(lt_dequantize_e4m3);
void lt_narrow_e4m3(uint8_t *to, const float *from, int count, float scale) PER_VARIANT(lt_narrow_e4m3);

/* to = from * scale * gains. `gains` may be NULL, and `to` may be `from`. */
void lt_scale(float *to, const float *from, int count, float scale, const float *gains) PER_VARIANT(lt_scale);

/* to += from * scale. */
void lt_add_scaled(float *to, const float *from, int count, float scale) PER_VARIANT(lt_add_scaled);

float lt_dot(const float *a, const float *b, int count) PER_VARIANT(lt_dot);

static inline float lt_inverse_rms(const float *x, int count, float epsilon) {
    return 1 / sqrtf(lt_dot(x, x, count) / (float)count + epsilon);
}

static inline void lt_normalize(float *to, const float *from, int count, lt_norm norm) {
    lt_scale(to, from, count, lt_inverse_rms(from, count, norm.epsilon), norm.weight);
}

static inline float lt_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* NaN if any element is. */
float lt_largest(const float *x, int count) PER_VARIANT(lt_largest);

/* NaN is ignored. */
float lt_largest_magnitude(const float *x, int count) PER_VARIANT(lt_largest_magnitude);

/* to = exp((from - top) / temperature), where no element exceeds `top`. Returns their sum. */
double lt_exponentiate(float *to, const float *from, int count, float top, float temperature)
    PER_VARIANT(lt_exponentiate);

#endif
