/* A block table: consecutive blocks of one sequence in one group, which a lease or a tree node holds. */
#ifndef LT_CACHE_BLOCK_TABLE_H
#define LT_CACHE_BLOCK_TABLE_H

#include "base/containers.h"
#include "cache/pages.h"

typedef struct lt_block_table {
    int32_t first; /* the first block's number in the sequence */
    LT_VEC(int32_t) blocks;
} lt_block_table;

static inline int32_t lt_block_table_end(const lt_block_table *table) {
    return table->first + (int32_t)table->blocks.count;
}

static inline int32_t lt_block_at(const lt_block_table *table, int32_t number) {
    return table->blocks.items[number - table->first];
}

/* Whether a table that goes as far as `position` begins early enough to resume there. */
static inline bool lt_block_table_serves(const lt_block_table *table, const lt_cache_group *group,
                                         int32_t position) {
    return table->blocks.count && table->first <= lt_first_block(group, position);
}

/* The allocator and group of a table's blocks, and the kind of reference that the table holds on them. */
typedef struct lt_table_owner {
    lt_pages *memory;
    int group;
    lt_holder holder;
} lt_table_owner;

/* Adds to `table`, with a reference, the blocks numbered `first` to `end` - 1 that `from` has and `table`
 * lacks. The two ranges must touch, unless `table` is empty. Without memory `table` is left empty. */
void lt_block_table_fill(lt_block_table *table, lt_table_owner owner, const lt_block_table *from,
                         int32_t first, int32_t end);

/* Releases the blocks before number `first`. The table then begins there, even if it is empty. */
void lt_block_table_trim(lt_block_table *table, lt_table_owner owner, int32_t first);

/* Releases all blocks, the last one first, and frees the table. */
void lt_block_table_free(lt_block_table *table, lt_table_owner owner);

#endif
