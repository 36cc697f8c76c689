#include "kernels/cpu/slots.h"

#include "kernels/cpu/arrays.h"

/* Where the elements that share element i's scale end. */
static int scale_end(const lt_paged_rows *cache, int i) {
    if (cache->format == LT_ROWS_FP8_DS_MLA)
        return (i / LT_DS_TILE + 1) * LT_DS_TILE;
    if (cache->format == LT_ROWS_FP8_SCALED)
        return (i / lt_scale_span(cache) + 1) * lt_scale_span(cache);
    return cache->format == LT_ROWS_FP8 && i < cache->scales.values_from ? cache->scales.values_from
                                                                         : cache->width;
}

/* Element i's scale, in the two formats that store it. */
static float *stored_scale(const lt_paged_rows *cache, int slot, int i) {
    if (cache->format == LT_ROWS_FP8_DS_MLA)
        return (float *)(lt_row_of_slot(cache, slot) + LT_DS_SCALES_AT) + i / LT_DS_TILE;
    return lt_row_scales(cache, lt_page_of(cache, slot), lt_row_in_page(cache, slot)) +
           i / lt_scale_span(cache);
}

static float scale_of(const lt_paged_rows *cache, int slot, int i) {
    return cache->format == LT_ROWS_FP8 ? lt_layer_scale(cache, i) : *stored_scale(cache, slot, i);
}

static bool is_bf16_rope(const lt_paged_rows *cache, int i) {
    return cache->format == LT_ROWS_FP8_DS_MLA && i >= LT_DS_LATENT;
}

static void read_narrow_slot(float *to, const lt_paged_rows *cache, int slot) {
    static const float e2m1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const uint8_t *row = lt_row_of_slot(cache, slot);
    const uint8_t *scales = lt_narrow_scales(cache, lt_page_of(cache, slot), lt_row_in_page(cache, slot));
    int coded = lt_narrow_codes(cache), group = lt_narrow_group(cache->format);
    for (int first = 0; first < coded; first += group) {
        float scale = lt_narrow_scale(cache->format, *scales++);
        if (!lt_has_four_bits(cache->format)) {
            lt_dequantize_e4m3(to + first, row + first, group, scale);
            continue;
        }
        for (int i = first; i < first + group; i += 2) {
            to[i] = e2m1[row[i / 2] & 15] * scale;
            to[i + 1] = e2m1[row[i / 2] >> 4] * scale;
        }
    }
    lt_dequantize(to + coded, row + lt_row_pitch(cache) - 2 * (int64_t)(cache->width - coded), LT_BF16,
                  cache->width - coded);
}

void lt_read_slot(float *to, const lt_paged_rows *cache, int slot, int first, int count) {
    const uint8_t *row = lt_row_of_slot(cache, slot);
    if (lt_is_narrow(cache->format)) {
        if (count) /* every reader takes whole rows */
            read_narrow_slot(to, cache, slot);
        return;
    }
    if (cache->format == LT_ROWS_PLAIN) {
        lt_dequantize(to, row + first * lt_dtype_bytes(cache->dtype), cache->dtype, count);
        return;
    }
    for (int i = first, end; i < first + count; i = end) {
        end = LT_MIN(scale_end(cache, i), first + count);
        if (is_bf16_rope(cache, i))
            lt_dequantize(to + i - first, (const uint16_t *)(row + LT_DS_ROPE_AT) + i - LT_DS_LATENT, LT_BF16,
                          end - i);
        else
            lt_dequantize_e4m3(to + i - first, row + i, end - i, scale_of(cache, slot, i));
    }
}

void lt_prefetch_slot(lt_prefetch_queue *queue, const lt_paged_rows *cache, int slot, int first, int count) {
    const char *row = (const char *)lt_row_of_slot(cache, slot);
    int64_t element = (int64_t)lt_dtype_bytes(cache->dtype);
    if (cache->format == LT_ROWS_FP8_DS_MLA || lt_is_narrow(cache->format))
        lt_prefetch_add(queue, row, lt_row_pitch(cache));
    else
        lt_prefetch_add(queue, row + first * element, count * element);
}

void lt_write_slot(const lt_paged_rows *cache, int slot, const float *values) {
    uint8_t *row = lt_row_of_slot(cache, slot);
    if (cache->format == LT_ROWS_PLAIN) {
        lt_narrow(row, cache->dtype, values, cache->width);
        return;
    }
    for (int i = 0, count; i < cache->width; i += count) {
        count = LT_MIN(scale_end(cache, i), cache->width) - i;
        if (is_bf16_rope(cache, i)) {
            lt_narrow(row + LT_DS_ROPE_AT, LT_BF16, values + i, count);
            continue;
        }
        if (cache->format != LT_ROWS_FP8) {
            float largest = lt_largest_magnitude(values + i, count);
            *stored_scale(cache, slot, i) =
                cache->format == LT_ROWS_FP8_SCALED ? lt_key_scale(largest) : lt_ds_tile_scale(largest);
        }
        lt_narrow_e4m3(row + i, values + i, count, scale_of(cache, slot, i));
    }
}
