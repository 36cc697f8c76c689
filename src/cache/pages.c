#include "cache/pages.h"

#include <stdlib.h>

static bool ids_init(lt_ids *ids, int32_t count) {
    *ids = (lt_ids){.count = count,
                    .holders = calloc((size_t)count + 1, sizeof *ids->holders),
                    .freed = calloc((size_t)count + 1, sizeof *ids->freed)};
    return ids->holders && ids->freed;
}

static void hold(lt_ids *ids, int32_t id, lt_holder holder) {
    ids->in_use += holder == LT_HELD_BY_REQUEST && ids->holders[id] < LT_HELD_BY_REQUEST;
    ids->holders[id] += holder;
}

static int32_t take(lt_ids *ids, lt_holder holder) {
    int32_t id = ids->freed_count ? ids->freed[--ids->freed_count] : ids->fresh++;
    hold(ids, id, holder);
    return id;
}

/* True if that frees it. */
static bool drop(lt_ids *ids, int32_t id, lt_holder holder) {
    ids->holders[id] -= holder;
    ids->in_use -= holder == LT_HELD_BY_REQUEST && ids->holders[id] < LT_HELD_BY_REQUEST;
    if (ids->holders[id])
        return false;
    ids->freed[ids->freed_count++] = id;
    return true;
}

latens_status lt_pages_init(lt_pages *memory, int32_t page_count, int pages_per_state, latens_error *error) {
    int32_t slot_count = pages_per_state ? page_count / pages_per_state : 0;
    *memory = (lt_pages){.pages_per_state = pages_per_state,
                         .slot_pages = calloc((size_t)slot_count * pages_per_state + 1, sizeof(int32_t))};
    if (memory->slot_pages && ids_init(&memory->pages, page_count) && ids_init(&memory->slots, slot_count))
        return LATENS_OK;
    lt_pages_free(memory);
    return LT_FAIL_MEMORY(error);
}

void lt_pages_free(lt_pages *memory) {
    free(memory->pages.holders);
    free(memory->pages.freed);
    free(memory->slots.holders);
    free(memory->slots.freed);
    free(memory->slot_pages);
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
    int32_t slot = take(&memory->slots, LT_HELD_BY_REQUEST);
    int32_t *pieces = lt_slot_pages(memory, slot);
    for (int i = 0; i < memory->pages_per_state; i++)
        pieces[i] = take(&memory->pages, LT_HELD_BY_TREE);
    return slot;
}

void lt_slot_hold(lt_pages *memory, int32_t slot, lt_holder holder) {
    hold(&memory->slots, slot, holder);
}

void lt_slot_drop(lt_pages *memory, int32_t slot, lt_holder holder) {
    if (!drop(&memory->slots, slot, holder))
        return;
    const int32_t *pieces = lt_slot_pages(memory, slot);
    for (int i = memory->pages_per_state - 1; i >= 0; i--)
        drop(&memory->pages, pieces[i], LT_HELD_BY_TREE);
}
