#include "cache/registry.h"

#include <inttypes.h>
#include <stdlib.h>

/* Of each entry's rows within a page, and of pages. */
enum { ROW_ALIGNMENT = 128 };

latens_status lt_registry_add(lt_registry *registry, lt_cache_entry entry, int *index, latens_error *error) {
    if (entry.elements < 1 || entry.elements > INT32_MAX)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "layer %d's %s cache has %" PRId64 " elements; check the config", entry.layer,
                       entry.name, entry.elements);
    if (entry.kind == LT_CACHE_STATE && entry.split == LT_SPLIT_BY_TOKEN)
        return LT_FAIL(error, LATENS_INVALID, "layer %d's %s is a state, which ranks cannot split by token",
                       entry.layer, entry.name);
    if (!LT_VEC_PUSH(&registry->entries, entry))
        return LT_FAIL_MEMORY(error);
    *index = (int)registry->entries.count - 1;
    return LATENS_OK;
}

void lt_registry_free(lt_registry *registry) {
    free(registry->entries.items);
    *registry = (lt_registry){0};
}

bool lt_registry_has_states(const lt_registry *registry, size_t first) {
    for (size_t i = first; i < registry->entries.count; i++)
        if (registry->entries.items[i].kind == LT_CACHE_STATE)
            return true;
    return false;
}

static int64_t entry_bytes(const lt_cache_entry *entry) {
    return lt_row_bytes(entry->format, entry->dtype, entry->elements);
}

/* In a page or in a state. With a page size of 0, one token's. */
static int64_t room_of(const lt_cache_entry *entry, int page_size) {
    return entry->kind == LT_CACHE_STATE ? lt_round_up(entry_bytes(entry), LT_STATE_GRAIN)
           : page_size                   ? lt_round_up(entry_bytes(entry) * page_size, ROW_ALIGNMENT)
                                         : entry_bytes(entry);
}

static bool lie_together(const lt_cache_entry *a, const lt_cache_entry *b) {
    return a->kind == b->kind && a->stage == b->stage && !a->window == !b->window;
}

static int64_t most_in_a_stage(const lt_registry *registry, lt_cache_entry like, int page_size) {
    const lt_cache_entry *entries = registry->entries.items;
    size_t count = registry->entries.count;
    int64_t most = 0;
    for (like.stage = 0; count && like.stage <= entries[count - 1].stage; like.stage++) {
        int64_t bytes = 0;
        for (size_t i = 0; i < count; i++)
            bytes += lie_together(&entries[i], &like) ? room_of(&entries[i], page_size) : 0;
        most = LT_MAX(most, bytes);
    }
    return most;
}

lt_place lt_registry_place(const lt_registry *registry, const lt_geometry *geometry, int index) {
    const lt_cache_entry *own = &registry->entries.items[index];
    lt_place place = {own->window > 0};
    for (const lt_cache_entry *entry = registry->entries.items;; entry++) {
        int64_t room =
            lie_together(entry, own) ? room_of(entry, lt_group_page_size(geometry, place.group)) : 0;
        if (own->window && place.offset + room > geometry->page_bytes)
            place = (lt_place){place.group + 1};
        if (entry == own)
            return place;
        place.offset += room;
    }
}

/* Windowed entries that would leave most of a page empty get more tokens in it. */
static void lay_out_panes(const lt_registry *registry, lt_geometry *geometry) {
    static const lt_cache_entry windowed = {.kind = LT_CACHE_ROWS, .window = 1};
    const lt_cache_entry *entries = registry->entries.items;
    int window = 0, size = geometry->page_size;
    for (size_t i = 0; i < registry->entries.count; i++) {
        window = LT_MAX(window, entries[i].window);
        if (entries[i].window)
            geometry->page_bytes = LT_MAX(geometry->page_bytes, room_of(&entries[i], size));
    }
    if (!window)
        return;
    while (size * geometry->row_ranks <= window / 2 &&
           most_in_a_stage(registry, windowed, 2 * size) <= geometry->page_bytes)
        size *= 2;
    geometry->window = (lt_window){window, size * geometry->row_ranks};
    geometry->window_token_bytes = most_in_a_stage(registry, windowed, 0);
    geometry->pane_size = size;
    for (size_t i = 0; i < registry->entries.count; i++) {
        int group = lt_registry_place(registry, geometry, (int)i).group;
        geometry->pages_per_pane = LT_MAX(geometry->pages_per_pane, group);
    }
}

static latens_status check_splits(const lt_registry *registry, int row_ranks, latens_error *error) {
    for (size_t i = 0; i < registry->entries.count && row_ranks > 1; i++) {
        const lt_cache_entry *entry = &registry->entries.items[i];
        if (entry->kind == LT_CACHE_ROWS && entry->split == LT_SPLIT_NONE)
            return LT_FAIL(error, LATENS_UNSUPPORTED,
                           "layer %d's %s cache cannot be split by token; use one context-parallel rank",
                           entry->layer, entry->name);
    }
    return LATENS_OK;
}

latens_status lt_geometry_make(const lt_registry *registry, int page_size, int row_ranks,
                               lt_geometry *geometry, latens_error *error) {
    if (page_size < 1 || (page_size & (page_size - 1)))
        return LT_FAIL_PARAM(error, LATENS_INVALID, "block-size",
                             "--block-size must be a power of two, not %d", page_size);
    if (row_ranks < 1 || (int64_t)page_size * row_ranks > 1 << 20)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "block-size",
                             "a page cannot cover %d tokens on each of %d ranks; lower --block-size",
                             page_size, row_ranks);
    LT_TRY(check_splits(registry, row_ranks, error));
    static const lt_cache_entry rows = {.kind = LT_CACHE_ROWS}, states = {.kind = LT_CACHE_STATE};
    *geometry = (lt_geometry){.page_size = page_size,
                              .row_ranks = row_ranks,
                              .page_tokens = page_size * row_ranks,
                              .page_bytes = most_in_a_stage(registry, rows, page_size),
                              .token_bytes = most_in_a_stage(registry, rows, 0),
                              .state_bytes = most_in_a_stage(registry, states, 0)};
    if (geometry->state_bytes)
        geometry->page_bytes = LT_MAX(geometry->page_bytes, LT_STATE_GRAIN);
    lay_out_panes(registry, geometry);
    if (!geometry->state_bytes)
        return geometry->page_bytes ? LATENS_OK : LT_FAIL(error, LATENS_INVALID, "the model has no cache");
    if (geometry->state_bytes > UINT32_MAX)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "a recurrent state of %" PRId64 " bytes is over the 4 GiB limit",
                       geometry->state_bytes);
    geometry->page_payload =
        (uint32_t)LT_MIN(geometry->page_bytes / LT_STATE_GRAIN * LT_STATE_GRAIN, geometry->state_bytes);
    geometry->pages_per_state = (int)lt_ceil_div(geometry->state_bytes, geometry->page_payload);
    return LATENS_OK;
}

lt_paged_rows lt_registry_rows(const lt_registry *registry, const lt_geometry *geometry, int index,
                               void *pages, int page_count) {
    const lt_cache_entry *entry = &registry->entries.items[index];
    lt_place place = lt_registry_place(registry, geometry, index);
    return (lt_paged_rows){.data = (char *)pages + place.offset,
                           .dtype = entry->dtype,
                           .width = (int)entry->elements,
                           .page_size = lt_group_page_size(geometry, place.group),
                           .page_count = page_count,
                           .page_bytes = geometry->page_bytes,
                           .format = entry->format,
                           .scales = entry->scales};
}

lt_paged_states lt_registry_states(const lt_registry *registry, const lt_geometry *geometry, int index,
                                   void *pages, const int32_t *slot_pages) {
    int64_t offset = lt_registry_place(registry, geometry, index).offset;
    return (lt_paged_states){.data = pages,
                             .page_bytes = geometry->page_bytes,
                             .page_payload = geometry->page_payload,
                             .offset = (uint32_t)offset,
                             .slot_pages = slot_pages,
                             .pages_per_slot = geometry->pages_per_state};
}
