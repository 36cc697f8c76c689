/* Element types, and their conversions to and from float. */
#ifndef LT_BASE_DTYPE_H
#define LT_BASE_DTYPE_H

#include "base/util.h"

#include <string.h>

/* LT_E4M3 is the 8-bit float with no infinity, whose largest value is 448. */
typedef enum lt_dtype { LT_F32, LT_BF16, LT_F16, LT_E4M3 } lt_dtype;

#define LT_E4M3_MAX 448.0f

LT_INLINE size_t lt_dtype_bytes(lt_dtype dtype) {
    return dtype == LT_F32 ? 4 : dtype == LT_E4M3 ? 1 : 2;
}

static inline const char *lt_dtype_name(lt_dtype dtype) {
    static const char *const names[] = {"float32", "bfloat16", "float16", "float8_e4m3fn"};
    return names[dtype];
}

LT_INLINE float lt_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LT_INLINE uint32_t lt_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LT_INLINE float lt_from_bf16(uint16_t bits) {
    return lt_float_from_bits((uint32_t)bits << 16);
}

/* Rounds to nearest, ties to even. NaN stays NaN. */
LT_INLINE uint16_t lt_to_bf16(float value) {
    uint32_t bits = lt_float_bits(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u)
        return 0x7fff;
    return (uint16_t)((bits + 0x7fffu + ((bits >> 16) & 1)) >> 16);
}

LT_INLINE float lt_from_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000u) << 16, rest = bits & 0x7fffu;
    if (rest >= 0x7c00u)
        return lt_float_from_bits(sign | 0x7f800000u | rest << 13);
    /* Scaling by 2^112 moves the exponent's bias from 15 to 127, and normalises subnormals. */
    return lt_float_from_bits(sign | lt_float_bits(lt_float_from_bits(rest << 13) * 0x1p112f));
}

LT_INLINE float lt_from_e4m3(uint8_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x80u) << 24, rest = bits & 0x7fu;
    float magnitude = rest < 8 ? (float)rest * 0x1p-9f : lt_float_from_bits((rest << 20) + (120u << 23));
    return lt_float_from_bits(sign | (rest == 0x7f ? 0x7fc00000u : lt_float_bits(magnitude)));
}

/* Rounds to nearest, ties to even, and saturates. NaN stays NaN. */
LT_INLINE uint8_t lt_to_e4m3(float value) {
    uint32_t sign = lt_float_bits(value) >> 24 & 0x80u, bits = lt_float_bits(value) & 0x7fffffffu;
    if (bits > 0x7f800000u)
        return 0x7f;
    if (bits >= lt_float_bits(LT_E4M3_MAX))
        return (uint8_t)(sign | 0x7e);
    if (bits < lt_float_bits(0x1p-6f)) /* adding 2^14 leaves a last place of 2^-9, the subnormal step */
        return (uint8_t)(sign | (lt_float_bits(lt_float_from_bits(bits) + 0x1p14f) & 0xf));
    return (uint8_t)(sign | (bits - (120u << 23) + 0x7ffffu + (bits >> 20 & 1)) >> 20);
}

/* Element `index` of an array, of any alignment. */
static inline float lt_load(const void *data, lt_dtype dtype, int64_t index) {
    if (dtype == LT_E4M3)
        return lt_from_e4m3(((const uint8_t *)data)[index]);
    if (dtype == LT_F32) {
        float value;
        memcpy(&value, (const char *)data + index * 4, sizeof value);
        return value;
    }
    uint16_t bits;
    memcpy(&bits, (const char *)data + index * 2, sizeof bits);
    return dtype == LT_BF16 ? lt_from_bf16(bits) : lt_from_f16(bits);
}

/* LT_F16 is a type of stored weights only, and is never written. */
static inline void lt_store(void *data, lt_dtype dtype, int64_t index, float value) {
    if (dtype == LT_F32)
        ((float *)data)[index] = value;
    else if (dtype == LT_E4M3)
        ((uint8_t *)data)[index] = lt_to_e4m3(value);
    else
        ((uint16_t *)data)[index] = lt_to_bf16(value);
}

#endif
