#include "caches.h"

#include "kernels/ref/ref.h"

#include <stdlib.h>

const char *format_name(lt_row_format format) {
    static const char *const names[] = {"plain",          "fp8",   "fp8_ds_mla", "fp8 scaled",
                                        "mxfp8 and rope", "mxfp8", "nvfp4",      "mxfp4"};
    return names[format];
}

lt_paged_rows describe_cache(const rig *r, lt_attention_shape shape, lt_row_format format, lt_dtype plain,
                             int page_size) {
    int width = shape.value_offset ? 2 * shape.value_offset : shape.key_dim;
    return (lt_paged_rows){.dtype = format == LT_ROWS_PLAIN ? rig_cache_dtype(r, plain) : LT_E4M3,
                           .width = width,
                           .page_size = page_size,
                           .format = format,
                           .scales = {0.37f, 0.021f, shape.value_offset ? shape.value_offset : width},
                           .scale_span = shape.value_dim};
}

lt_attention_needs needs_of(const rig *r, lt_attention_shape shape, const lt_paged_rows *cache) {
    int expanded = shape.value_offset ? 0 : shape.value_dim / 4;
    return (lt_attention_needs){.shape = shape,
                                .nope_dim = expanded,
                                .expanded_value_dim = expanded,
                                .dtype = r->dtype,
                                .cache_dtype = cache->dtype,
                                .page_size = cache->page_size,
                                .cache_format = cache->format};
}

void make_pages(rig *r, lt_paged_rows *cache, int count, bool far_pages) {
    size_t row_bytes = (size_t)lt_row_bytes(cache);
    size_t kept = lt_device_align(row_bytes * (size_t)cache->page_size + 1) + 128;
    cache->page_count = count;
    cache->page_bytes = (int64_t)(kept + (far_pages ? lt_device_align(5 * LT_GIB / (size_t)count) : 0));
    cache->data = rig_pages(r, count, kept, (size_t)cache->page_bytes);
}

void store_row(rig *r, const lt_paged_rows *cache, int page, int row, const float *values) {
    lt_paged_rows host = *cache;
    host.data = rig_host(r, lt_paged_row(cache, page, 0));
    lt_ref_store_row(&host, 0, row, values);
}

void random_row(rig *r, const lt_paged_rows *cache, float *values) {
    for (int first = 0; first < cache->width; first += LT_DS_TILE)
        rig_randomize(r, values + first, LT_F32, (size_t)LT_MIN(cache->width - first, LT_DS_TILE), 0,
                      0.25f * (float)(1 + rig_random(r, 6)));
}

void fill_rows(rig *r, const lt_paged_rows *cache, int page, int rows) {
    if (cache->format == LT_ROWS_PLAIN) {
        rig_randomize(r, rig_host(r, lt_paged_row(cache, page, 0)), cache->dtype,
                      (size_t)rows * (size_t)cache->width, 0, 1);
        return;
    }
    for (int row = 0; row < rows; row++) {
        float values[MAX_ROW_WIDTH];
        random_row(r, cache, values);
        store_row(r, cache, page, row, values);
    }
}

lt_paged_states rig_states(rig *r, size_t bytes, int payload_grains, int slots) {
    lt_paged_states states = {.page_payload = (uint32_t)payload_grains * LT_STATE_GRAIN,
                              .offset = 3 * LT_STATE_GRAIN};
    states.page_bytes = states.page_payload + 128;
    states.pages_per_slot = (int)lt_ceil_div((int64_t)(states.offset + bytes), states.page_payload);
    int pages = slots * states.pages_per_slot;
    states.data = rig_pages(r, pages + 1, (size_t)states.page_bytes, (size_t)states.page_bytes);
    int32_t *order = rig_permutation(r, pages + 1);
    states.slot_pages = rig_copy(r, order, (size_t)pages * sizeof *order);
    free(order);
    return states;
}
