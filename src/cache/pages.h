/* Who holds each page and each state slot. Either is free once nobody does.
 *
 * The latest to be freed is the first to be reused, and fresh ones are given out in ascending order. Host
 * memory becomes resident when touched, so the cache and these tables cost only their peak use. */
#ifndef LT_CACHE_PAGES_H
#define LT_CACHE_PAGES_H

#include "base/status.h"

/* The values add up in one counter: the prefix tree holds a thing at most once, and any number of requests
 * may. A slot holds its pages as the tree would. */
typedef enum lt_holder { LT_HELD_BY_TREE = 1, LT_HELD_BY_REQUEST = 2 } lt_holder;

typedef struct lt_ids {
    int32_t count;
    int32_t fresh;     /* ids from here on were never given out */
    int32_t in_use;    /* held by some request */
    uint32_t *holders; /* [count] */
    int32_t *freed;    /* a stack */
    int32_t freed_count;
} lt_ids;

typedef struct lt_pages {
    lt_ids pages, slots;
    int pages_per_state; /* 0 for a model without states */
    int32_t *slot_pages; /* [slots][pages_per_state] */
} lt_pages;

latens_status lt_pages_init(lt_pages *memory, int32_t page_count, int pages_per_state, latens_error *error);
void lt_pages_free(lt_pages *memory);

static inline int32_t lt_pages_unheld(const lt_pages *memory) {
    return memory->pages.count - memory->pages.fresh + memory->pages.freed_count;
}

/* What requests hold, as rows or as states. */
static inline int32_t lt_pages_in_use(const lt_pages *memory) {
    return memory->pages.in_use + memory->slots.in_use * memory->pages_per_state;
}

static inline int32_t *lt_slot_pages(const lt_pages *memory, int32_t slot) {
    return memory->slot_pages + (int64_t)slot * memory->pages_per_state;
}

/* Both give it to a request. The caller has seen to it that enough pages are unheld. */
int32_t lt_page_take(lt_pages *memory);
int32_t lt_slot_take(lt_pages *memory);

void lt_page_hold(lt_pages *memory, int32_t page, lt_holder holder);
void lt_page_drop(lt_pages *memory, int32_t page, lt_holder holder);
void lt_slot_hold(lt_pages *memory, int32_t slot, lt_holder holder);
void lt_slot_drop(lt_pages *memory, int32_t slot, lt_holder holder);

#endif
