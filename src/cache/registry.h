/* The registry: what every layer keeps between steps. The memory plan, the layout of pages, the prefix tree
 * and the metrics all derive from it, never from the model's config.
 *
 * Cache memory is one array of equal pages. A page holds either the rows of some tokens for one *group* of
 * entries, or a piece of one state. Group 0 is the entries without a window. The others fill as many groups
 * as they need, and one page of each of those makes a pane (window.h):
 *
 *     row page     | entry 0: page_size rows | entry 2: page_size rows | ... |
 *     pane         | entry 4: pane_size rows | entry 5: pane_size rows |   | entry 6: pane_size rows | ... |
 *     state slot   | entry 1 | entry 3 | ... |   cut into pages_per_state pieces of page_payload bytes
 *
 * So a page is copied or moved as one run of bytes, and memory passes between rows and states without
 * fragmenting. Every pipeline stage has the same pages and slots, sized for the stage that needs most, and
 * keeps its own entries in them. */
#ifndef LT_CACHE_REGISTRY_H
#define LT_CACHE_REGISTRY_H

#include "cache/window.h"
#include "kernels/rows.h"

typedef enum lt_cache_kind {
    LT_CACHE_ROWS, /* one row for each token */
    LT_CACHE_STATE /* one state for each sequence */
} lt_cache_kind;

/* How ranks share an entry. */
typedef enum lt_split { LT_SPLIT_NONE, LT_SPLIT_BY_TOKEN, LT_SPLIT_BY_HEAD } lt_split;

/* A row or a state that is split by head is several arrays of [heads][elements], end to end. Tensor rank r
 * has `own` heads from min(r / copies * own, total - own) on. All zero for other entries. */
typedef struct lt_head_split {
    int total, own, copies;
    int first_elements, later_elements; /* of a head, in the first array and in each of the others */
} lt_head_split;

typedef struct lt_cache_entry {
    const char *name; /* static, such as "latent"; the pool's keys depend on it */
    int layer;        /* in the whole model */
    lt_cache_kind kind;
    lt_dtype dtype;
    int64_t elements; /* in one row or one state; if it is split by head, in one rank's heads */
    lt_split split;
    lt_row_format format; /* of rows */
    lt_layer_scales scales;
    int stage; /* the pipeline stage that keeps it */
    lt_head_split heads;
    int window; /* unless 0, a token reads only the rows of this many positions, which end with its own */
} lt_cache_entry;

typedef struct lt_registry {
    LT_VEC(lt_cache_entry) entries;
} lt_registry;

/* *index names the entry from then on. Stages come in order. */
latens_status lt_registry_add(lt_registry *registry, lt_cache_entry entry, int *index, latens_error *error);
void lt_registry_free(lt_registry *registry);

/* Among the entries from `first` on. */
bool lt_registry_has_states(const lt_registry *registry, size_t first);

/* The registry laid out in pages, as one rank sees it. */
typedef struct lt_geometry {
    int page_size;   /* rows that a rank keeps in a page */
    int row_ranks;   /* ranks that share out the rows by token; states are never split that way */
    int page_tokens; /* consecutive positions that a page covers: page_size * row_ranks */
    int64_t page_bytes;
    int64_t token_bytes; /* one token's rows in group 0, on the rank that keeps them */
    int64_t state_bytes; /* 0 for a model without states */
    uint32_t page_payload;
    int pages_per_state;
    /* Of the windowed entries, or all 0. */
    lt_window window; /* the widest, at least */
    int64_t window_token_bytes;
    int pane_size, pages_per_pane;
} lt_geometry;

static inline int lt_group_count(const lt_geometry *geometry) {
    return 1 + geometry->pages_per_pane;
}

/* The rows that a rank keeps in a page of the group. */
static inline int lt_group_page_size(const lt_geometry *geometry, int group) {
    return group ? geometry->pane_size : geometry->page_size;
}

latens_status lt_geometry_make(const lt_registry *registry, int page_size, int row_ranks,
                               lt_geometry *geometry, latens_error *error);

typedef struct lt_place {
    int group;
    int64_t offset; /* within a page of that group, or within a state */
} lt_place;

lt_place lt_registry_place(const lt_registry *registry, const lt_geometry *geometry, int index);

/* The views of entry `index` in the cache memory at `pages`. */
lt_paged_rows lt_registry_rows(const lt_registry *registry, const lt_geometry *geometry, int index,
                               void *pages, int page_count);
lt_paged_states lt_registry_states(const lt_registry *registry, const lt_geometry *geometry, int index,
                                   void *pages, const int32_t *slot_pages);

#endif
