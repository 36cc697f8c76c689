/* Element types, and their conversions to and from float. */
#ifndef LT_BASE_DTYPE_H
#define LT_BASE_DTYPE_H

#include "base/util.h"

#include <string.h>

typedef enum lt_dtype { LT_F32, LT_BF16, LT_F16 } lt_dtype;

LT_INLINE size_t lt_dtype_bytes(lt_dtype dtype) {
    return dtype == LT_F32 ? 4 : 2;
}

static inline const char *lt_dtype_name(lt_dtype dtype) {
    return dtype == LT_F32 ? "float32" : dtype == LT_BF16 ? "bfloat16" : "float16";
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

/* Element `index` of an array, of any alignment. */
static inline float lt_load(const void *data, lt_dtype dtype, int64_t index) {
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
    else
        ((uint16_t *)data)[index] = lt_to_bf16(value);
}

#endif
