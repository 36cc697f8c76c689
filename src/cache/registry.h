/* The registry: what every layer keeps between steps. The memory plan, the layout of pages, the prefix tree
 * and the metrics all derive from it, never from the model's config.
 *
 * Cache memory is one array of equal pages. A page holds the rows of some tokens for some entries, or a piece
 * of one state. The entries of a group (group.h) fill as many pages as they need, and those make a block:
 *
 *     all rows     | entry 0: its rows of page_tokens positions | entry 2: the same | ... |
 *     a window     | entry 4: its rows of block_tokens positions | entry 5 |   | entry 6 | ... |
 *     a state      | entry 1 | entry 3 | ... |   cut into pages_per_state pieces of page_payload bytes
 *
 * So a page is copied or moved as one run of bytes, and memory passes between groups without fragmenting.
 * Every pipeline stage has the same blocks, sized for the stage that needs most, and keeps its own entries in
 * them. */
#ifndef LT_CACHE_REGISTRY_H
#define LT_CACHE_REGISTRY_H

#include "base/containers.h"
#include "cache/group.h"
#include "kernels/rows.h"

typedef enum lt_cache_kind {
    LT_CACHE_ROWS, /* one row for every tokens_per_row tokens */
    LT_CACHE_STATE /* one state for each sequence */
} lt_cache_kind;

/* How ranks share an entry. Rows that are split by token are dealt out by their number. */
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
    int scale_span; /* as in lt_paged_rows */
    int stage;      /* the pipeline stage that keeps it */
    lt_head_split heads;
    int window; /* unless 0, a token reads only the rows of this many positions, which end with its own */
    int tokens_per_row; /* a power of two up to LT_MAX_TOKENS_PER_ROW; 0 is registered as 1 */
} lt_cache_entry;

/* The bytes of one row, or one state, of the entry on this rank. */
int64_t lt_entry_bytes(const lt_cache_entry *entry);

/* The part of lt_entry_bytes that is a row's own scales. */
int64_t lt_entry_scale_bytes(const lt_cache_entry *entry);

typedef struct lt_registry {
    LT_VEC(lt_cache_entry) entries;
} lt_registry;

/* Appends the entry, and sets *index to its number. Add the entries in the order of their pipeline stages. */
latens_status lt_registry_add(lt_registry *registry, lt_cache_entry entry, int *index, latens_error *error);
void lt_registry_free(lt_registry *registry);

/* Whether every entry can take a token back, as lt_can_step_back says of a group. */
bool lt_registry_can_step_back(const lt_registry *registry);

/* The scratch states that a drafter needs to run the entries from `first` on ahead of a sequence. */
int lt_registry_scratch_states(const lt_registry *registry, size_t first);

typedef struct lt_page_settings {
    int page_size;        /* the fewest rows of group 0, or of a window, that a rank keeps in a page */
    int row_ranks;        /* context-parallel ranks */
    int interleave;       /* consecutive rows that one of them keeps; 0 means 1 */
    int window_alignment; /* as in lt_cache_group; 0 means 1 */
} lt_page_settings;

latens_status lt_geometry_make(const lt_registry *registry, lt_page_settings settings, lt_geometry *geometry,
                               latens_error *error);

typedef struct lt_place {
    int group;
    int table;      /* of rows: the page table that lists the entry's pages */
    int64_t offset; /* within one of those pages, or within a state */
} lt_place;

lt_place lt_registry_place(const lt_registry *registry, const lt_geometry *geometry, int index);

/* The views of entry `index` in the cache memory at `pages`. */
lt_paged_rows lt_registry_rows(const lt_registry *registry, const lt_geometry *geometry, int index,
                               void *pages, int page_count);
lt_paged_states lt_registry_states(const lt_registry *registry, const lt_geometry *geometry, int index,
                                   void *pages, const int32_t *slot_pages);

#endif
