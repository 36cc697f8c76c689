/* The FP8 and 4-bit formats of cache rows, whose layouts lt_row_format gives, and reading a row in any
 * format. */
#ifndef LT_KERNELS_ROWS_H
#define LT_KERNELS_ROWS_H

#include "kernels/tensor.h"

#include <math.h>

enum {
    LT_DS_LATENT = 512,
    LT_DS_ROPE = 64,
    LT_DS_TILE = 128, /* latent elements under one scale */
    LT_DS_SCALES_AT = LT_DS_LATENT,
    LT_DS_ROPE_AT = LT_DS_SCALES_AT + 4 * LT_DS_LATENT / LT_DS_TILE,
    LT_DS_ROW_BYTES = LT_DS_ROPE_AT + 2 * LT_DS_ROPE
};

/* The elements under each scale of an LT_ROWS_FP8_SCALED row. The last scale may have fewer. */
LT_INLINE int lt_scale_span(const lt_paged_rows *cache) {
    return cache->scale_span ? cache->scale_span : cache->width;
}

LT_INLINE bool lt_is_narrow(lt_row_format format) {
    return format >= LT_ROWS_MXFP8_ROPE;
}

LT_INLINE bool lt_has_four_bits(lt_row_format format) {
    return format >= LT_ROWS_NVFP4;
}

/* The elements under each scale of a narrow row. */
LT_INLINE int lt_narrow_group(lt_row_format format) {
    return format == LT_ROWS_MXFP8_ROPE ? 64 : format == LT_ROWS_NVFP4 ? 16 : 32;
}

/* The leading elements of a narrow row that are under scales. */
LT_INLINE int lt_narrow_codes(const lt_paged_rows *cache) {
    return cache->width - (cache->format == LT_ROWS_MXFP8_ROPE ? LT_DS_ROPE : 0);
}

/* The 32-bit words of scales that each row keeps behind its page's rows. A narrow row's are padded with
 * zeros. */
LT_INLINE int lt_row_scale_count(const lt_paged_rows *cache) {
    if (lt_is_narrow(cache->format))
        return (lt_narrow_codes(cache) / lt_narrow_group(cache->format) + 3) / 4;
    return cache->format == LT_ROWS_FP8_SCALED ? (cache->width - 1) / lt_scale_span(cache) + 1 : 0;
}

/* The bytes from one row of a page to the next. */
LT_INLINE int lt_row_pitch(const lt_paged_rows *cache) {
    return cache->format == LT_ROWS_FP8_DS_MLA   ? (int)LT_DS_ROW_BYTES
           : cache->format == LT_ROWS_MXFP8_ROPE ? cache->width + LT_DS_ROPE
           : lt_has_four_bits(cache->format)     ? cache->width / 2
                                                 : cache->width * (int)lt_dtype_bytes(cache->dtype);
}

/* What one token takes in a page. */
LT_INLINE int64_t lt_row_bytes(const lt_paged_rows *cache) {
    if (cache->format == LT_ROWS_PLAIN) /* the registry measures states so too, and they may be large */
        return cache->width * (int64_t)lt_dtype_bytes(cache->dtype);
    return lt_row_pitch(cache) + 4 * (int64_t)lt_row_scale_count(cache);
}

LT_INLINE void *lt_paged_row(const lt_paged_rows *cache, int64_t page, int64_t row) {
    return (char *)cache->data + page * cache->page_bytes + row * lt_row_pitch(cache);
}

/* A row's scales in LT_ROWS_FP8_SCALED. A page's rows must take a multiple of four bytes. */
LT_INLINE float *lt_row_scales(const lt_paged_rows *cache, int64_t page, int64_t row) {
    return (float *)lt_paged_row(cache, page, cache->page_size) + row * lt_row_scale_count(cache);
}

LT_INLINE uint8_t *lt_narrow_scales(const lt_paged_rows *cache, int64_t page, int64_t row) {
    return (uint8_t *)lt_row_scales(cache, page, row);
}

/* lt_row_scales without its division, for indexer keys, which have one scale each. */
LT_INLINE float *lt_key_scale_at(const lt_paged_rows *cache, int64_t page, int64_t row) {
    return (float *)lt_paged_row(cache, page, cache->page_size) + row;
}

LT_INLINE float lt_round_up_to_power_of_two(float x) {
    return lt_float_from_bits((lt_float_bits(x) + 0x7fffffu) & 0x7f800000u);
}

/* The scale of elements whose largest magnitude is `largest`: the least power of two that makes them fit. The
 * floor keeps the product of two scales a normal number. Readers take any scale. */
LT_INLINE float lt_key_scale(float largest) {
    return lt_round_up_to_power_of_two((largest > 0x1p-50f ? largest : 0x1p-50f) / LT_E4M3_MAX);
}

/* The scale of an fp8_ds_mla tile. vLLM never goes below 2^-13, and gets the same bytes here, except for
 * tiles so small that its floor would round their elements away. */
LT_INLINE float lt_ds_tile_scale(float largest) {
    float scale = lt_key_scale(largest);
    return scale > 0x1p-13f || (largest > 0 && largest < 0x1p-9f) ? scale : 0x1p-13f;
}

/* The publisher's scale for a group of a narrow row whose largest magnitude is `largest`. */
LT_INLINE uint8_t lt_narrow_scale_byte(lt_row_format format, float largest) {
    if (format == LT_ROWS_NVFP4)
        return lt_to_e4m3(fmaxf(largest, 6 * 0x1p-9f) / 6);
    float least =
        format == LT_ROWS_MXFP4 ? fmaxf(largest, 6 * 0x1p-126f) / 6 : fmaxf(largest, 1e-4f) / LT_E4M3_MAX;
    return (uint8_t)(lt_float_bits(lt_round_up_to_power_of_two(least)) >> 23);
}

LT_INLINE float lt_narrow_scale(lt_row_format format, uint8_t byte) {
    return format == LT_ROWS_NVFP4 ? lt_from_e4m3(byte) : lt_from_e8m0(byte);
}

/* Rounds to nearest, ties to even, and saturates. */
LT_INLINE unsigned lt_to_e2m1(float value) {
    float x = fabsf(value);
    int code = (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5);
    return (unsigned)code | lt_float_bits(value) >> 31 << 3;
}

LT_INLINE float lt_narrow_element(const lt_paged_rows *cache, int64_t page, int64_t row, int i) {
    const uint8_t *bytes = (const uint8_t *)lt_paged_row(cache, page, row);
    int coded = lt_narrow_codes(cache);
    if (i >= coded)
        return lt_from_bf16(((const uint16_t *)(bytes + coded))[i - coded]);
    float code = lt_has_four_bits(cache->format) ? lt_load_code(bytes, LT_E2M1, i) : lt_from_e4m3(bytes[i]);
    return code * lt_narrow_scale(cache->format,
                                  lt_narrow_scales(cache, page, row)[i / lt_narrow_group(cache->format)]);
}

/* The scale of element i in LT_ROWS_FP8. */
LT_INLINE float lt_layer_scale(const lt_paged_rows *cache, int i) {
    return i < cache->scales.values_from ? cache->scales.keys : cache->scales.values;
}

/* The value of element i of a row. This defines the formats; kernels read whole runs at once. */
LT_INLINE float lt_row_element(const lt_paged_rows *cache, int64_t page, int64_t row, int i) {
    if (lt_is_narrow(cache->format))
        return lt_narrow_element(cache, page, row, i);
    const uint8_t *bytes = (const uint8_t *)lt_paged_row(cache, page, row);
    switch (cache->format) {
    case LT_ROWS_FP8:
        return lt_from_e4m3(bytes[i]) * lt_layer_scale(cache, i);
    case LT_ROWS_FP8_SCALED:
        return lt_from_e4m3(bytes[i]) * lt_row_scales(cache, page, row)[i / lt_scale_span(cache)];
    case LT_ROWS_FP8_DS_MLA:
        if (i < LT_DS_LATENT)
            return lt_from_e4m3(bytes[i]) * ((const float *)(bytes + LT_DS_SCALES_AT))[i / LT_DS_TILE];
        return lt_from_bf16(((const uint16_t *)(bytes + LT_DS_ROPE_AT))[i - LT_DS_LATENT]);
    default:
        return cache->dtype == LT_F32 ? ((const float *)bytes)[i]
                                      : lt_from_bf16(((const uint16_t *)bytes)[i]);
    }
}

#endif
