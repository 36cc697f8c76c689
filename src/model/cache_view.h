/* The cache memory, as a forward pass sees it. A block reaches all of it by its own entry in the registry. */
#ifndef LT_MODEL_CACHE_VIEW_H
#define LT_MODEL_CACHE_VIEW_H

#include "cache/registry.h"
#include "kernels/inputs.h"

typedef struct lt_cache_view {
    const lt_registry *registry;
    lt_geometry geometry;
    void *pages;
    int page_count;
    lt_page_tables tables;
    const int32_t *slot_pages;
    const lt_attention_backend **backends; /* by entry: the one that attends to it, if any does */
    lt_event *const *restored; /* by entry: the pool is still writing it until then; NULL if it writes none */
} lt_cache_view;

static inline lt_paged_rows lt_view_rows(const lt_cache_view *view, int entry) {
    return lt_registry_rows(view->registry, &view->geometry, entry, view->pages, view->page_count);
}

static inline lt_paged_states lt_view_states(const lt_cache_view *view, int entry) {
    return lt_registry_states(view->registry, &view->geometry, entry, view->pages, view->slot_pages);
}

/* The index of the entry's page table, which is also that of its array of slots in a batch. */
static inline int lt_view_group(const lt_cache_view *view, int entry) {
    return lt_registry_place(view->registry, &view->geometry, entry).table;
}

/* Makes later kernels wait until the pool has restored this entry and all entries before it. */
static inline void lt_view_await(const lt_cache_view *view, lt_device *device, int entry) {
    if (view->restored)
        device->ops->await(device, view->restored[entry]);
}

#endif
