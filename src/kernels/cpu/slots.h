/* Reading and writing cache rows as fp32, in every format. */
#ifndef LT_KERNELS_CPU_SLOTS_H
#define LT_KERNELS_CPU_SLOTS_H

#include "kernels/cpu/tile.h"

static inline int lt_page_of(const lt_paged_rows *cache, int slot) {
    return slot >> __builtin_ctz((unsigned)cache->page_size);
}

static inline int lt_row_in_page(const lt_paged_rows *cache, int slot) {
    return slot & (cache->page_size - 1);
}

static inline uint8_t *lt_row_of_slot(const lt_paged_rows *cache, int slot) {
    return lt_paged_row(cache, lt_page_of(cache, slot), lt_row_in_page(cache, slot));
}

static inline int32_t lt_slot_at(const lt_paged_rows *cache, const int32_t *page_table, int position) {
    return page_table[lt_page_of(cache, position)] * cache->page_size + lt_row_in_page(cache, position);
}

/* Reading and writing take `count` elements of the row, from `first`. A narrow row is only read whole. */
void lt_read_slot(float *to, const lt_paged_rows *cache, int slot, int first, int count)
    PER_VARIANT(lt_read_slot);
void lt_prefetch_slot(lt_prefetch_queue *queue, const lt_paged_rows *cache, int slot, int first, int count)
    PER_VARIANT(lt_prefetch_slot);

/* `values` is [cache->width]. Narrow rows are the compressor's to write. */
void lt_write_slot(const lt_paged_rows *cache, int slot, const float *values) PER_VARIANT(lt_write_slot);

#endif
