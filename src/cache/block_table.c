#include "cache/block_table.h"

#include <stdlib.h>
#include <string.h>

static void hold_blocks(lt_block_table *table, lt_table_owner owner, const lt_block_table *from,
                        int32_t first, int32_t end) {
    for (int32_t number = first; number < end; number++) {
        table->blocks.items[number - table->first] = lt_block_at(from, number);
        lt_block_hold(owner.memory, owner.group, lt_block_at(from, number), owner.holder);
    }
}

void lt_block_table_fill(lt_block_table *table, lt_table_owner owner, const lt_block_table *from,
                         int32_t first, int32_t end) {
    first = LT_MAX(first, from->first);
    if (!table->blocks.count)
        table->first = first;
    int32_t old_first = table->first, old_end = lt_block_table_end(table);
    first = LT_MIN(first, old_first);
    end = LT_MAX(LT_MIN(end, lt_block_table_end(from)), old_end);
    if (!LT_VEC_RESERVE(&table->blocks, (size_t)(end - first))) {
        lt_block_table_free(table, owner);
        return;
    }
    int32_t *blocks = table->blocks.items;
    if (first < old_first)
        memmove(blocks + (old_first - first), blocks, table->blocks.count * sizeof *blocks);
    table->first = first;
    table->blocks.count = (size_t)(end - first);
    hold_blocks(table, owner, from, first, old_first);
    hold_blocks(table, owner, from, old_end, end);
}

void lt_block_table_trim(lt_block_table *table, lt_table_owner owner, int32_t first) {
    if (first <= table->first)
        return;
    int32_t *blocks = table->blocks.items;
    size_t dropped = LT_MIN((size_t)(first - table->first), table->blocks.count);
    for (size_t i = 0; i < dropped; i++)
        lt_block_drop(owner.memory, owner.group, blocks[i], owner.holder);
    table->first = first;
    table->blocks.count -= dropped;
    if (table->blocks.count)
        memmove(blocks, blocks + dropped, table->blocks.count * sizeof *blocks);
}

void lt_block_table_free(lt_block_table *table, lt_table_owner owner) {
    for (size_t i = table->blocks.count; i-- > 0;)
        lt_block_drop(owner.memory, owner.group, table->blocks.items[i], owner.holder);
    free(table->blocks.items);
    *table = (lt_block_table){0};
}
