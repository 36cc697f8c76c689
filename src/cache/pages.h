/* Who holds each page, each state slot and each pane of window.h. It is free once nobody does.
 *
 * The latest to be freed is the first to be reused, and fresh ones are given out in ascending order. Host
 * memory becomes resident when touched, so the cache and these tables cost only their peak use. */
#ifndef LT_CACHE_PAGES_H
#define LT_CACHE_PAGES_H

#include "base/status.h"

/* A slot or a pane holds its pages as the tree would. */
typedef enum lt_holder { LT_HELD_BY_TREE, LT_HELD_BY_REQUEST } lt_holder;

typedef struct lt_holders {
    int32_t by[2];
} lt_holders;

typedef struct lt_ids {
    int32_t count;
    int32_t fresh;       /* ids from here on were never given out */
    int32_t in_use;      /* held by some request */
    lt_holders *holders; /* [count] */
    int32_t *freed;      /* a stack */
    int32_t freed_count;
} lt_ids;

static inline bool lt_is_in_use(const lt_ids *ids, int32_t id) {
    return ids->holders[id].by[LT_HELD_BY_REQUEST] > 0;
}

static inline int32_t lt_holder_count(lt_holders holders) {
    return holders.by[LT_HELD_BY_TREE] + holders.by[LT_HELD_BY_REQUEST];
}

/* Slots and panes are bundles of pages. */
typedef struct lt_bundles {
    lt_ids ids;
    int size;       /* 0 for a model without any */
    int32_t *pages; /* [ids.count][size] */
} lt_bundles;

static inline int32_t *lt_bundle_pages(const lt_bundles *bundles, int32_t id) {
    return bundles->pages + (int64_t)id * bundles->size;
}

typedef struct lt_pages {
    lt_ids pages;
    lt_bundles slots, panes;
} lt_pages;

latens_status lt_pages_init(lt_pages *memory, int32_t page_count, int pages_per_state, int pages_per_pane,
                            latens_error *error);
void lt_pages_free(lt_pages *memory);

static inline int32_t lt_pages_unheld(const lt_pages *memory) {
    return memory->pages.count - memory->pages.fresh + memory->pages.freed_count;
}

/* What requests hold, in any form. */
static inline int32_t lt_pages_in_use(const lt_pages *memory) {
    return memory->pages.in_use + memory->slots.ids.in_use * memory->slots.size +
           memory->panes.ids.in_use * memory->panes.size;
}

/* These give it to a request. The caller has seen to it that enough pages are unheld. */
int32_t lt_page_take(lt_pages *memory);
int32_t lt_slot_take(lt_pages *memory);
int32_t lt_pane_take(lt_pages *memory);

void lt_page_hold(lt_pages *memory, int32_t page, lt_holder holder);
void lt_page_drop(lt_pages *memory, int32_t page, lt_holder holder);
void lt_slot_hold(lt_pages *memory, int32_t slot, lt_holder holder);
void lt_slot_drop(lt_pages *memory, int32_t slot, lt_holder holder);
void lt_pane_hold(lt_pages *memory, int32_t pane, lt_holder holder);
void lt_pane_drop(lt_pages *memory, int32_t pane, lt_holder holder);

#endif
