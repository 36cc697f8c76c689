/* Cache groups. Entries of the registry that live and die together form a group, and the group is the unit of
 * the allocator, the prefix tree, leases and the pool. A group's memory comes in *blocks* of whole pages, and
 * block n of a sequence covers the positions from n * block_tokens on. To resume at position p takes:
 *
 *     positions        0                                p - window         p
 *     all rows         |###|###|###|###|###|###|###|###|###|###|###|###|##.|
 *     a window                                      |#######|#######|#####.|
 *     a state                                                            |#|
 *
 * A state is thus a window of one token, whose block n holds the state after n + 1 tokens.
 *
 * Row j of a group stands for the tokens from j * tokens_per_row on, and is written by the last of them. The
 * tokens of an unfinished row are its layer's to keep, in a window or a state. */
#ifndef LT_CACHE_GROUP_H
#define LT_CACHE_GROUP_H

#include "base/util.h"

typedef enum lt_keeps { LT_KEEPS_ALL, LT_KEEPS_WINDOW, LT_KEEPS_STATE } lt_keeps;

enum { LT_MAX_CACHE_GROUPS = 8, LT_MAX_TOKENS_PER_ROW = 256 };

typedef struct lt_cache_group {
    lt_keeps keeps;
    int tokens_per_row;
    int window;    /* the positions before p that resuming at p reads; INT32_MAX for all of them */
    int alignment; /* a window is kept from a multiple of this on */
    int block_tokens, pages_per_block;
    int owner;         /* the group in whose blocks it lies: see lt_geometry */
    int page_size;     /* rows that a rank keeps in a page; 0 for a state */
    int first_table;   /* a group of rows has a page table for each page of a block */
    int64_t row_bytes; /* of all the group's entries, on the pipeline stage that has most; 0 without any */
} lt_cache_group;

/* The first position that the group needs to resume at `position`. The result never falls as `position`
 * grows. */
static inline int32_t lt_first_needed(const lt_cache_group *group, int32_t position) {
    return position <= group->window ? 0 : (position - group->window) / group->alignment * group->alignment;
}

/* The most positions before a resume point that the group needs. */
static inline int32_t lt_most_needed(const lt_cache_group *group) {
    return group->window + (group->alignment - 1);
}

/* The number of the first block that the group needs to resume at `position`. */
static inline int32_t lt_first_block(const lt_cache_group *group, int32_t position) {
    return lt_first_needed(group, position) / group->block_tokens;
}

/* The number of blocks that cover `length` positions. */
static inline int32_t lt_blocks_for(const lt_cache_group *group, int32_t length) {
    return (length + group->block_tokens - 1) / group->block_tokens;
}

/* Whether what the group has after n tokens includes what it had after fewer. A state is overwritten. */
static inline bool lt_can_step_back(const lt_cache_group *group) {
    return group->keeps != LT_KEEPS_STATE;
}

static inline int lt_tables_of(const lt_cache_group *group) {
    return group->page_size ? group->pages_per_block : 0;
}

/* The registry laid out in pages. All ranks have the same.
 *
 * Group 0 keeps all rows, and exists even without entries; its blocks are single pages. The windows follow,
 * and then the state. These *own* their blocks. Last come the other groups that keep all rows, with more
 * tokens to a row: they live exactly as long as group 0, so they lie in its pages. */
typedef struct lt_geometry {
    int page_size;   /* rows of group 0 that a rank keeps in a page */
    int row_ranks;   /* ranks that share out the rows by token; states are never split that way */
    int page_tokens; /* consecutive positions that a page of group 0 covers */
    int64_t page_bytes;
    int64_t token_bytes;        /* what a token adds for good, on the rank that keeps it */
    int64_t window_token_bytes; /* what it adds while it is within the windows */
    int64_t state_bytes;
    uint32_t page_payload; /* bytes of a state in one page */
    int pages_per_state;
    int group_count, owner_count, table_count;
    lt_cache_group groups[LT_MAX_CACHE_GROUPS];
} lt_geometry;

/* The geometry of a cache whose user lays out the pages, and keeps all rows. */
lt_geometry lt_geometry_of_rows(int page_size, int row_ranks);

/* Whether lt_can_step_back holds for every group. */
bool lt_geometry_can_step_back(const lt_geometry *geometry);

/* The largest window of any group, in tokens; 0 without windows. */
int lt_widest_window(const lt_geometry *geometry);

/* The group whose pages the page table lists. */
const lt_cache_group *lt_table_group(const lt_geometry *geometry, int table);

/* The entries that a page table needs for a sequence of `length` tokens. */
int lt_table_length(const lt_geometry *geometry, int length);

/* The state slots that `pages` could hold. */
int lt_slot_count(const lt_geometry *geometry, int pages);

/* The most pages with which rows and positions can still be numbered in 32 bits. */
int lt_most_pages(const lt_geometry *geometry);

/* The pages with which one sequence of `length` tokens, prompt plus output, is sure to finish. */
int64_t lt_pages_needed(const lt_geometry *geometry, int64_t length);

/* The pages of one more block in each group of rows. */
int32_t lt_pages_to_grow(const lt_geometry *geometry);

/* A tier is a place where prefixes are kept: the tree, a running request, host memory or a store. Its reach
 * function returns the last position, up to `limit`, at which the tier can resume one group. `limit` never
 * grows from call to call. */
typedef int32_t lt_group_reach(void *tier, int group, int32_t limit);

/* The resume point: the last position after `least`, and up to `limit`, at which the tier can resume every
 * group. `least` if there is none. */
static inline int32_t lt_resume_point(const lt_geometry *geometry, lt_group_reach *reach, void *tier,
                                      int32_t least, int32_t limit) {
    for (int group = 0, agreed = 0; agreed < geometry->owner_count && limit > least;) {
        int32_t position = reach(tier, group, limit);
        agreed = position == limit ? agreed + 1 : 1;
        limit = position;
        group = group + 1 < geometry->owner_count ? group + 1 : 0;
    }
    return LT_MAX(limit, least);
}

#endif
