/* Element types, and their conversions to and from float. */
#ifndef LT_BASE_DTYPE_H
#define LT_BASE_DTYPE_H

#include "base/util.h"

#include <string.h>

typedef enum lt_dtype {
    LT_F32,
    LT_BF16,
    LT_F16,
    LT_E4M3, /* the 8-bit float with no infinity, whose largest value is 448 */
    LT_E8M0, /* a power of two, 2^(byte - 127): the scale of MXFP4 */
    /* The elements of grouped weights. With four bits, element 2b is the low half of byte b. */
    LT_INT8,      /* -128 to 127 */
    LT_E4M3_CODE, /* an LT_E4M3, under finer scales than those of square blocks */
    LT_INT4,      /* -8 to 7, stored plus 8 */
    LT_E2M1       /* MXFP4 and NVFP4: a sign bit, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6 */
} lt_dtype;

#define LT_E4M3_MAX 448.0f

LT_INLINE bool lt_dtype_is_grouped(lt_dtype dtype) {
    return dtype >= LT_INT8;
}

/* The size of an element, or of the byte that holds two. */
LT_INLINE size_t lt_dtype_bytes(lt_dtype dtype) {
    return dtype == LT_F32 ? 4 : dtype >= LT_E4M3 ? 1 : 2;
}

/* The size of `count` elements, which is even if they have four bits. */
LT_INLINE int64_t lt_array_bytes(lt_dtype dtype, int64_t count) {
    return dtype >= LT_INT4 ? count / 2 : count * (int64_t)lt_dtype_bytes(dtype);
}

static inline const char *lt_dtype_name(lt_dtype dtype) {
    static const char *const names[] = {"float32",
                                        "bfloat16",
                                        "float16",
                                        "float8_e4m3fn",
                                        "float8_e8m0fnu",
                                        "int8",
                                        "grouped float8_e4m3fn",
                                        "int4",
                                        "float4_e2m1fn"};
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

/* Byte 0, which stands for the subnormal 2^-127, reads as zero, and 255, which is NaN, as infinity. */
LT_INLINE float lt_from_e8m0(uint8_t bits) {
    return lt_float_from_bits((uint32_t)bits << 23);
}

LT_INLINE float lt_from_e2m1(unsigned bits) {
    float magnitude = 0.5f * (float)(0xc8643210u >> (bits & 7) * 4 & 15); /* a table of the doubled values */
    return bits & 8 ? -magnitude : magnitude;
}

/* Element `index` of an array of a grouped type, without its scale. */
LT_INLINE float lt_load_code(const void *data, lt_dtype dtype, int64_t index) {
    if (dtype == LT_INT8)
        return ((const int8_t *)data)[index];
    if (dtype == LT_E4M3_CODE)
        return lt_from_e4m3(((const uint8_t *)data)[index]);
    unsigned bits = ((const uint8_t *)data)[index / 2] >> index % 2 * 4 & 15u;
    return dtype == LT_INT4 ? (float)bits - 8 : lt_from_e2m1(bits);
}

/* Element `index` of an array, of any alignment. */
LT_INLINE float lt_load(const void *data, lt_dtype dtype, int64_t index) {
    if (lt_dtype_is_grouped(dtype))
        return lt_load_code(data, dtype, index);
    if (dtype == LT_E4M3)
        return lt_from_e4m3(((const uint8_t *)data)[index]);
    if (dtype == LT_E8M0)
        return lt_from_e8m0(((const uint8_t *)data)[index]);
    if (dtype == LT_F32) {
        float value;
        memcpy(&value, (const char *)data + index * 4, sizeof value);
        return value;
    }
    uint16_t bits;
    memcpy(&bits, (const char *)data + index * 2, sizeof bits);
    return dtype == LT_BF16 ? lt_from_bf16(bits) : lt_from_f16(bits);
}

/* Stores as LT_F32, LT_BF16 or LT_E4M3. The other types are those of stored weights. */
static inline void lt_store(void *data, lt_dtype dtype, int64_t index, float value) {
    if (dtype == LT_F32)
        ((float *)data)[index] = value;
    else if (dtype == LT_E4M3)
        ((uint8_t *)data)[index] = lt_to_e4m3(value);
    else
        ((uint16_t *)data)[index] = lt_to_bf16(value);
}

#endif
