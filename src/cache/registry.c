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

/* The room that the entries before `end`, of the stage and kind of `like`, take in a page or in a state. With
 * a page size of 0, that of one token's rows. */
static int64_t bytes_before(const lt_registry *registry, size_t end, const lt_cache_entry *like,
                            int page_size) {
    int64_t bytes = 0;
    for (const lt_cache_entry *entry = registry->entries.items; entry < registry->entries.items + end;
         entry++) {
        if (entry->kind != like->kind || entry->stage != like->stage)
            continue;
        bytes += entry->kind == LT_CACHE_STATE ? lt_round_up(entry_bytes(entry), LT_STATE_GRAIN)
                 : page_size                   ? lt_round_up(entry_bytes(entry) * page_size, ROW_ALIGNMENT)
                                               : entry_bytes(entry);
    }
    return bytes;
}

static int64_t most_in_a_stage(const lt_registry *registry, lt_cache_kind kind, int page_size) {
    size_t count = registry->entries.count;
    int64_t most = 0;
    for (int stage = 0; count && stage <= registry->entries.items[count - 1].stage; stage++) {
        int64_t bytes =
            bytes_before(registry, count, &(lt_cache_entry){.kind = kind, .stage = stage}, page_size);
        most = LT_MAX(most, bytes);
    }
    return most;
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
    *geometry = (lt_geometry){.page_size = page_size,
                              .row_ranks = row_ranks,
                              .page_tokens = page_size * row_ranks,
                              .page_bytes = most_in_a_stage(registry, LT_CACHE_ROWS, page_size),
                              .token_bytes = most_in_a_stage(registry, LT_CACHE_ROWS, 0),
                              .state_bytes = most_in_a_stage(registry, LT_CACHE_STATE, 0)};
    if (!geometry->state_bytes)
        return geometry->page_bytes ? LATENS_OK : LT_FAIL(error, LATENS_INVALID, "the model has no cache");
    if (geometry->state_bytes > UINT32_MAX)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "a recurrent state of %" PRId64 " bytes is over the 4 GiB limit",
                       geometry->state_bytes);
    geometry->page_bytes = LT_MAX(geometry->page_bytes, LT_STATE_GRAIN);
    geometry->page_payload =
        (uint32_t)LT_MIN(geometry->page_bytes / LT_STATE_GRAIN * LT_STATE_GRAIN, geometry->state_bytes);
    geometry->pages_per_state = (int)lt_ceil_div(geometry->state_bytes, geometry->page_payload);
    return LATENS_OK;
}

int64_t lt_registry_offset(const lt_registry *registry, const lt_geometry *geometry, int index) {
    return bytes_before(registry, (size_t)index, &registry->entries.items[index], geometry->page_size);
}

lt_paged_rows lt_registry_rows(const lt_registry *registry, const lt_geometry *geometry, int index,
                               void *pages, int page_count) {
    const lt_cache_entry *entry = &registry->entries.items[index];
    int64_t offset = lt_registry_offset(registry, geometry, index);
    return (lt_paged_rows){.data = (char *)pages + offset,
                           .dtype = entry->dtype,
                           .width = (int)entry->elements,
                           .page_size = geometry->page_size,
                           .page_count = page_count,
                           .page_bytes = geometry->page_bytes,
                           .format = entry->format,
                           .scales = entry->scales};
}

lt_paged_states lt_registry_states(const lt_registry *registry, const lt_geometry *geometry, int index,
                                   void *pages, const int32_t *slot_pages) {
    int64_t offset = lt_registry_offset(registry, geometry, index);
    return (lt_paged_states){.data = pages,
                             .page_bytes = geometry->page_bytes,
                             .page_payload = geometry->page_payload,
                             .offset = (uint32_t)offset,
                             .slot_pages = slot_pages,
                             .pages_per_slot = geometry->pages_per_state};
}
