/* The FP8 formats of cache rows, whose layouts lt_row_format gives, and reading a row in any format. */
#ifndef LT_KERNELS_ROWS_H
#define LT_KERNELS_ROWS_H

#include "kernels/tensor.h"

enum {
    LT_DS_LATENT = 512,
    LT_DS_ROPE = 64,
    LT_DS_TILE = 128, /* latent elements under one scale */
    LT_DS_SCALES_AT = LT_DS_LATENT,
    LT_DS_ROPE_AT = LT_DS_SCALES_AT + 4 * LT_DS_LATENT / LT_DS_TILE,
    LT_DS_ROW_BYTES = LT_DS_ROPE_AT + 2 * LT_DS_ROPE
};

/* What one token takes in a page. */
LT_INLINE int64_t lt_row_bytes(lt_row_format format, lt_dtype dtype, int64_t width) {
    if (format == LT_ROWS_FP8_DS_MLA)
        return LT_DS_ROW_BYTES;
    return width * (int64_t)lt_dtype_bytes(dtype) + (format == LT_ROWS_FP8_KEYS ? 4 : 0);
}

LT_INLINE void *lt_paged_row(const lt_paged_rows *cache, int64_t page, int64_t row) {
    int64_t pitch = cache->format == LT_ROWS_FP8_DS_MLA
                        ? (int64_t)LT_DS_ROW_BYTES
                        : cache->width * (int64_t)lt_dtype_bytes(cache->dtype);
    return (char *)cache->data + page * cache->page_bytes + row * pitch;
}

/* A row's scale in LT_ROWS_FP8_KEYS. */
LT_INLINE float *lt_key_scale_at(const lt_paged_rows *cache, int64_t page, int64_t row) {
    return (float *)lt_paged_row(cache, page, cache->page_size) + row;
}

LT_INLINE float lt_round_up_to_power_of_two(float x) {
    return lt_float_from_bits((lt_float_bits(x) + 0x7fffffu) & 0x7f800000u);
}

/* The scales that vLLM writes for a tile or a key whose largest magnitude is `largest`. Readers take any. */
LT_INLINE float lt_ds_tile_scale(float largest) {
    float scale = largest / LT_E4M3_MAX;
    return lt_round_up_to_power_of_two(scale > 1e-4f ? scale : 1e-4f);
}

LT_INLINE float lt_key_scale(float largest) {
    return lt_round_up_to_power_of_two((largest > 1e-4f ? largest : 1e-4f) / LT_E4M3_MAX);
}

/* The scale of element i in LT_ROWS_FP8. */
LT_INLINE float lt_layer_scale(const lt_paged_rows *cache, int i) {
    return i < cache->scales.values_from ? cache->scales.keys : cache->scales.values;
}

/* The value of element i of a row. This defines the formats; kernels read whole runs at once. */
LT_INLINE float lt_row_element(const lt_paged_rows *cache, int64_t page, int64_t row, int i) {
    const uint8_t *bytes = (const uint8_t *)lt_paged_row(cache, page, row);
    switch (cache->format) {
    case LT_ROWS_FP8:
        return lt_from_e4m3(bytes[i]) * lt_layer_scale(cache, i);
    case LT_ROWS_FP8_KEYS:
        return lt_from_e4m3(bytes[i]) * *lt_key_scale_at(cache, page, row);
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
