/* The loops over LANES and TRIALS are shaped for the compiler to vectorise without reordering any sum. */
#include "model/quantizer.h"

#include <math.h>

enum { LANES = 8, TRIALS = 8 };

/* Below this a group counts as zeros, and the inverse of its scale stays finite. */
static const float NEGLIGIBLE = 1e-30f;

int lt_quantizer_group(lt_dtype dtype, int columns) {
    for (int size = dtype == LT_INT8 ? LT_MAX_GROUP : LT_MIN_GROUP; size >= LT_MIN_GROUP; size /= 2)
        if (columns % size == 0)
            return size;
    return 0;
}

/* The value of the largest magnitude, with its sign; NaN unless all are finite. */
static float extreme_of(const float *values, int count) {
    float high[LANES] = {0}, low[LANES] = {0}, poison[LANES] = {0};
    for (const float *x = values; x < values + count; x += LANES)
        for (int i = 0; i < LANES; i++) {
            high[i] = LT_MAX(high[i], x[i]);
            low[i] = LT_MIN(low[i], x[i]);
            poison[i] += x[i] * 0;
        }
    for (int i = 1; i < LANES; i++) {
        high[0] = LT_MAX(high[0], high[i]);
        low[0] = LT_MIN(low[0], low[i]);
        poison[0] += poison[i];
    }
    return (high[0] > -low[0] ? high[0] : low[0]) + poison[0];
}

/* Adding 1.5 * 2^23 leaves no bits for a fraction. */
static float nearest_integer(float x) {
    return (x + 0x1.8p23f) - 0x1.8p23f;
}

static float nearest_int4(float x) {
    float code = nearest_integer(x);
    code = code > -8 ? code : -8;
    return code < 7 ? code : 7;
}

/* Each trial puts the extreme value near -8, the longer end of the range. For the codes q that result, the
 * best scale is x.q / q.q, which leaves a squared error of x.x - (x.q)^2 / q.q. */
static float best_int4_scale(const float *values, float extreme) {
    static const float targets[TRIALS] = {-7.0f, -7.3f, -7.55f, -7.8f, -8.0f, -8.25f, -8.5f, -8.8f};
    float products[TRIALS] = {0}, squares[TRIALS] = {0}, inverse = 1 / extreme;
    for (int i = 0; i < LT_MIN_GROUP; i++) {
        float x = values[i] * inverse;
        for (int t = 0; t < TRIALS; t++) {
            float code = nearest_int4(x * targets[t]);
            products[t] += x * code;
            squares[t] += code * code;
        }
    }
    int best = 0;
    float gains[TRIALS];
    for (int t = 0; t < TRIALS; t++)
        gains[t] = products[t] * products[t] / squares[t];
    for (int t = 1; t < TRIALS; t++)
        best = gains[t] > gains[best] ? t : best;
    return products[best] / squares[best] * extreme;
}

static uint16_t quantize_int4(const float *values, float extreme, uint8_t *codes) {
    uint16_t scale = lt_to_bf16(best_int4_scale(values, extreme));
    float inverse = 1 / lt_from_bf16(scale);
    int stored[LT_MIN_GROUP];
    for (int i = 0; i < LT_MIN_GROUP; i++)
        stored[i] = (int)nearest_int4(values[i] * inverse) + 8;
    for (size_t i = 0; i < LT_MIN_GROUP / 2; i++)
        codes[i] = (uint8_t)(stored[2 * i] | stored[2 * i + 1] << 4);
    return scale;
}

/* The scale is rounded up, so no code passes 127. */
static uint16_t quantize_int8(const float *values, int count, float extreme, int8_t *restrict codes) {
    uint16_t scale = (uint16_t)((lt_float_bits(fabsf(extreme) / 127) + 0xffff) >> 16);
    float inverse = 1 / lt_from_bf16(scale);
    for (int first = 0; first < count; first += LT_MIN_GROUP)
        for (int i = 0; i < LT_MIN_GROUP; i++)
            codes[first + i] = (int8_t)nearest_integer(values[first + i] * inverse);
    return scale;
}

uint16_t lt_quantize_group(const float *values, int count, lt_dtype dtype, uint8_t *codes) {
    float extreme = extreme_of(values, count);
    if (!(fabsf(extreme) > NEGLIGIBLE)) {
        memset(codes, 0, (size_t)lt_array_bytes(dtype, count));
        return lt_to_bf16(extreme * 0);
    }
    return dtype == LT_INT8 ? quantize_int8(values, count, extreme, (int8_t *)codes)
                            : quantize_int4(values, extreme, codes);
}
