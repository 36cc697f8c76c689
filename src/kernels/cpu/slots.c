#include "kernels/cpu/slots.h"

#include "kernels/cpu/arrays.h"

static uint8_t *row_of(const lt_paged_rows *cache, int slot) {
    return lt_paged_row(cache, lt_page_of(cache, slot), lt_row_in_page(cache, slot));
}

/* Where the elements that share element i's scale end. */
static int scale_end(const lt_paged_rows *cache, int i) {
    if (cache->format == LT_ROWS_FP8_DS_MLA)
        return (i / LT_DS_TILE + 1) * LT_DS_TILE;
    return cache->format == LT_ROWS_FP8 && i < cache->scales.values_from ? cache->scales.values_from
                                                                         : cache->width;
}

/* Element i's scale, in the two formats that store it. */
static float *stored_scale(const lt_paged_rows *cache, int slot, int i) {
    if (cache->format == LT_ROWS_FP8_DS_MLA)
        return (float *)(row_of(cache, slot) + LT_DS_SCALES_AT) + i / LT_DS_TILE;
    return lt_key_scale_at(cache, lt_page_of(cache, slot), lt_row_in_page(cache, slot));
}

static float scale_of(const lt_paged_rows *cache, int slot, int i) {
    return cache->format == LT_ROWS_FP8 ? lt_layer_scale(cache, i) : *stored_scale(cache, slot, i);
}

static bool is_bf16_rope(const lt_paged_rows *cache, int i) {
    return cache->format == LT_ROWS_FP8_DS_MLA && i >= LT_DS_LATENT;
}

void lt_read_slot(float *to, const lt_paged_rows *cache, int slot, int first, int count) {
    const uint8_t *row = row_of(cache, slot);
    if (cache->format == LT_ROWS_PLAIN) {
        lt_widen(to, row + first * lt_dtype_bytes(cache->dtype), cache->dtype, count);
        return;
    }
    for (int i = first, end; i < first + count; i = end) {
        end = LT_MIN(scale_end(cache, i), first + count);
        if (is_bf16_rope(cache, i))
            lt_widen(to + i - first, (const uint16_t *)(row + LT_DS_ROPE_AT) + i - LT_DS_LATENT, LT_BF16,
                     end - i);
        else
            lt_widen_e4m3(to + i - first, row + i, end - i, scale_of(cache, slot, i));
    }
}

void lt_prefetch_slot(lt_prefetch_queue *queue, const lt_paged_rows *cache, int slot, int first, int count) {
    const char *row = (const char *)row_of(cache, slot);
    int64_t element = (int64_t)lt_dtype_bytes(cache->dtype);
    if (cache->format == LT_ROWS_FP8_DS_MLA)
        lt_prefetch_add(queue, row, LT_DS_ROW_BYTES);
    else
        lt_prefetch_add(queue, row + first * element, count * element);
}

void lt_write_slot(const lt_paged_rows *cache, int slot, const float *values) {
    uint8_t *row = row_of(cache, slot);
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
                cache->format == LT_ROWS_FP8_KEYS ? lt_key_scale(largest) : lt_ds_tile_scale(largest);
        }
        lt_narrow_e4m3(row + i, values + i, count, scale_of(cache, slot, i));
    }
}
