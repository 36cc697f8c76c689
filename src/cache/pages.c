#include "cache/pages.h"

#include <stdlib.h>

static bool ids_init(lt_ids *ids, int32_t count) {
    *ids = (lt_ids){.count = count,
                    .holders = calloc((size_t)count + 1, sizeof *ids->holders),
                    .freed = calloc((size_t)count + 1, sizeof *ids->freed)};
    return ids->holders && ids->freed;
}

static void ids_free(lt_ids *ids) {
    free(ids->holders);
    free(ids->freed);
}

static void hold(lt_ids *ids, int32_t id, lt_holder holder) {
    ids->in_use += ids->holders[id].by[holder]++ == 0 && holder == LT_HELD_BY_REQUEST;
}

static int32_t take(lt_ids *ids, lt_holder holder) {
    int32_t id = ids->freed_count ? ids->freed[--ids->freed_count] : ids->fresh++;
    hold(ids, id, holder);
    return id;
}

/* True if that frees it. */
static bool drop(lt_ids *ids, int32_t id, lt_holder holder) {
    ids->in_use -= --ids->holders[id].by[holder] == 0 && holder == LT_HELD_BY_REQUEST;
    if (lt_holder_count(ids->holders[id]))
        return false;
    ids->freed[ids->freed_count++] = id;
    return true;
}

static bool bundles_init(lt_bundles *bundles, int32_t page_count, int size) {
    int32_t count = size ? page_count / size : 0;
    *bundles = (lt_bundles){.size = size, .pages = calloc((size_t)count * size + 1, sizeof(int32_t))};
    return bundles->pages && ids_init(&bundles->ids, count);
}

static int32_t take_bundle(lt_pages *memory, lt_bundles *bundles) {
    int32_t id = take(&bundles->ids, LT_HELD_BY_REQUEST);
    int32_t *pieces = lt_bundle_pages(bundles, id);
    for (int i = 0; i < bundles->size; i++)
        pieces[i] = take(&memory->pages, LT_HELD_BY_TREE);
    return id;
}

static void drop_bundle(lt_pages *memory, lt_bundles *bundles, int32_t id, lt_holder holder) {
    if (!drop(&bundles->ids, id, holder))
        return;
    const int32_t *pieces = lt_bundle_pages(bundles, id);
    for (int i = bundles->size - 1; i >= 0; i--)
        drop(&memory->pages, pieces[i], LT_HELD_BY_TREE);
}

latens_status lt_pages_init(lt_pages *memory, int32_t page_count, int pages_per_state, int pages_per_pane,
                            latens_error *error) {
    *memory = (lt_pages){0};
    if (ids_init(&memory->pages, page_count) && bundles_init(&memory->slots, page_count, pages_per_state) &&
        bundles_init(&memory->panes, page_count, pages_per_pane))
        return LATENS_OK;
    lt_pages_free(memory);
    return LT_FAIL_MEMORY(error);
}

void lt_pages_free(lt_pages *memory) {
    ids_free(&memory->pages);
    ids_free(&memory->slots.ids);
    ids_free(&memory->panes.ids);
    free(memory->slots.pages);
    free(memory->panes.pages);
    *memory = (lt_pages){0};
}

int32_t lt_page_take(lt_pages *memory) {
    return take(&memory->pages, LT_HELD_BY_REQUEST);
}

void lt_page_hold(lt_pages *memory, int32_t page, lt_holder holder) {
    hold(&memory->pages, page, holder);
}

void lt_page_drop(lt_pages *memory, int32_t page, lt_holder holder) {
    drop(&memory->pages, page, holder);
}

int32_t lt_slot_take(lt_pages *memory) {
    return take_bundle(memory, &memory->slots);
}

void lt_slot_hold(lt_pages *memory, int32_t slot, lt_holder holder) {
    hold(&memory->slots.ids, slot, holder);
}

void lt_slot_drop(lt_pages *memory, int32_t slot, lt_holder holder) {
    drop_bundle(memory, &memory->slots, slot, holder);
}

int32_t lt_pane_take(lt_pages *memory) {
    return take_bundle(memory, &memory->panes);
}

void lt_pane_hold(lt_pages *memory, int32_t pane, lt_holder holder) {
    hold(&memory->panes.ids, pane, holder);
}

void lt_pane_drop(lt_pages *memory, int32_t pane, lt_holder holder) {
    drop_bundle(memory, &memory->panes, pane, holder);
}
