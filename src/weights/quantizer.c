/* The loops are shaped for the compiler to vectorise without reordering any sum of floats. */
#include "weights/quantizer.h"

#include <math.h>

enum { LANES = 4 };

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

static int16_t clamp_to_int4(int16_t code) {
    code = (int16_t)LT_MAX(code, -8);
    return (int16_t)LT_MIN(code, 7);
}

/* Each speculative state puts the extreme value near -8, the longer end of the range. For the codes q that
 * result, the best scale is x.q / q.q, which leaves a squared error of x.x - (x.q)^2 / q.q. The search runs
 * in 16-bit fixed point, which any processor does eight at a time: x is in 4,096ths of the extreme, and
 * targets in 2,048ths. */
static float best_int4_scale(const float *values, float extreme) {
    int16_t x[LT_MIN_GROUP];
    float inverse = 4096 / extreme, best_gain = 0, best_scale = 0;
    for (int i = 0; i < LT_MIN_GROUP; i++)
        x[i] = (int16_t)(values[i] * inverse);
    for (int16_t target = -7 * 2048; target > -9 * 2048; target -= 2048 / 4) {
        int32_t products = 0, squares = 0;
        for (int i = 0; i < LT_MIN_GROUP; i++) {
            int16_t in_128ths = (int16_t)(x[i] * target >> 16);
            int16_t code = clamp_to_int4((int16_t)((int16_t)(in_128ths + 64) >> 7));
            products += x[i] * code;
            squares += code * code;
        }
        float scale = (float)products / (float)squares, gain = scale * (float)products;
        best_scale = gain > best_gain ? scale : best_scale;
        best_gain = LT_MAX(gain, best_gain);
    }
    return best_scale / inverse;
}

static uint16_t quantize_int4(const float *values, float extreme, uint8_t *codes) {
    uint16_t scale = lt_to_bf16(best_int4_scale(values, extreme));
    float inverse = 1 / lt_from_bf16(scale);
    int16_t stored[LT_MIN_GROUP];
    for (int i = 0; i < LT_MIN_GROUP; i++)
        stored[i] = (int16_t)(clamp_to_int4((int16_t)nearest_integer(values[i] * inverse)) + 8);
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
