#include "cache/pages.h"

#include <stdlib.h>

latens_status lt_pages_init(lt_pages *memory, const lt_geometry *geometry, int32_t page_count,
                            latens_error *error) {
    *memory = (lt_pages){.group_count = geometry->owner_count};
    for (int group = 0; group < memory->group_count; group++) {
        int size = geometry->groups[group].pages_per_block;
        size_t count = (size_t)(page_count / size);
        lt_block_ids *ids = &memory->groups[group];
        *ids = (lt_block_ids){.count = (int32_t)count,
                              .holders = calloc(count + 1, sizeof *ids->holders),
                              .freed = calloc(count + 1, sizeof *ids->freed),
                              .pages_per_block = size,
                              .pages = group ? calloc(count * (size_t)size + 1, sizeof *ids->pages) : NULL};
        if (!ids->holders || !ids->freed || (group && !ids->pages)) {
            lt_pages_free(memory);
            return LT_FAIL_MEMORY(error);
        }
    }
    return LATENS_OK;
}

void lt_pages_free(lt_pages *memory) {
    for (int group = 0; group < memory->group_count; group++) {
        free(memory->groups[group].holders);
        free(memory->groups[group].freed);
        free(memory->groups[group].pages);
    }
    *memory = (lt_pages){0};
}

static int32_t take(lt_pages *memory, int group, lt_holder holder) {
    lt_block_ids *ids = &memory->groups[group];
    int32_t block = ids->freed_count ? ids->freed[--ids->freed_count] : ids->fresh++;
    lt_block_hold(memory, group, block, holder);
    return block;
}

int32_t lt_block_take(lt_pages *memory, int group) {
    const lt_block_ids *ids = &memory->groups[group];
    int32_t block = take(memory, group, LT_HELD_BY_REQUEST);
    for (int piece = 0; group && piece < ids->pages_per_block; piece++)
        ids->pages[(int64_t)block * ids->pages_per_block + piece] = take(memory, 0, LT_HELD_BY_TREE);
    return block;
}

void lt_block_free(lt_pages *memory, int group, int32_t block) {
    lt_block_ids *ids = &memory->groups[group], *pages = &memory->groups[0];
    ids->freed[ids->freed_count++] = block;
    for (int piece = ids->pages_per_block - 1; group && piece >= 0; piece--) {
        int32_t page = lt_block_page(memory, group, block, piece);
        pages->holders[page].by[LT_HELD_BY_TREE] = 0;
        pages->freed[pages->freed_count++] = page;
    }
}
