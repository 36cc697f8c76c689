/* The allocator: who holds each block of each group. A block is free once nobody does. The blocks of group 0
 * are the pages themselves; a block of another group takes its pages from those, and holds them as the tree
 * would.
 *
 * The latest to be freed is the first to be reused, and fresh ones are given out in ascending order. Host
 * memory becomes resident when touched, so the cache and these tables cost only their peak use. */
#ifndef LT_CACHE_PAGES_H
#define LT_CACHE_PAGES_H

#include "base/status.h"
#include "cache/group.h"

typedef enum lt_holder { LT_HELD_BY_TREE, LT_HELD_BY_REQUEST } lt_holder;

typedef struct lt_holders {
    int32_t by[2];
} lt_holders;

/* The blocks of one group. */
typedef struct lt_block_ids {
    int32_t count;
    int32_t fresh;       /* ids from here on were never given out */
    lt_holders *holders; /* [count] */
    int32_t *freed;      /* a stack */
    int32_t freed_count;
    int pages_per_block;
    int32_t *pages; /* [count][pages_per_block]; NULL in group 0 */
} lt_block_ids;

typedef struct lt_pages {
    int32_t in_use; /* pages that some request holds, through a block of any group */
    int group_count;
    lt_block_ids groups[LT_MAX_CACHE_GROUPS];
} lt_pages;

latens_status lt_pages_init(lt_pages *memory, const lt_geometry *geometry, int32_t page_count,
                            latens_error *error);
void lt_pages_free(lt_pages *memory);

static inline int32_t lt_pages_total(const lt_pages *memory) {
    return memory->groups[0].count;
}

static inline int32_t lt_pages_unheld(const lt_pages *memory) {
    return lt_pages_total(memory) - memory->groups[0].fresh + memory->groups[0].freed_count;
}

static inline int32_t lt_holder_count(lt_holders holders) {
    return holders.by[LT_HELD_BY_TREE] + holders.by[LT_HELD_BY_REQUEST];
}

static inline bool lt_block_is_in_use(const lt_pages *memory, int group, int32_t block) {
    return memory->groups[group].holders[block].by[LT_HELD_BY_REQUEST] > 0;
}

/* The block's page number `piece`. */
static inline int32_t lt_block_page(const lt_pages *memory, int group, int32_t block, int piece) {
    const lt_block_ids *ids = &memory->groups[group];
    return group ? ids->pages[(int64_t)block * ids->pages_per_block + piece] : block;
}

/* Allocates a block, held by a request. The caller must have made sure that enough pages are unheld. */
int32_t lt_block_take(lt_pages *memory, int group);

static inline void lt_block_hold(lt_pages *memory, int group, int32_t block, lt_holder holder) {
    lt_block_ids *ids = &memory->groups[group];
    if (ids->holders[block].by[holder]++ == 0 && holder == LT_HELD_BY_REQUEST)
        memory->in_use += ids->pages_per_block;
}

/* For lt_block_drop: frees a block that nobody holds any more. */
void lt_block_free(lt_pages *memory, int group, int32_t block);

static inline void lt_block_drop(lt_pages *memory, int group, int32_t block, lt_holder holder) {
    lt_block_ids *ids = &memory->groups[group];
    if (--ids->holders[block].by[holder] == 0 && holder == LT_HELD_BY_REQUEST)
        memory->in_use -= ids->pages_per_block;
    if (!lt_holder_count(ids->holders[block]))
        lt_block_free(memory, group, block);
}

#endif
