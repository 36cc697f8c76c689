#include "cache/group.h"

lt_geometry lt_geometry_of_rows(int page_size, int row_ranks) {
    return (lt_geometry){.page_size = page_size,
                         .row_ranks = row_ranks,
                         .page_tokens = page_size * row_ranks,
                         .group_count = 1,
                         .owner_count = 1,
                         .table_count = 1,
                         .groups = {{.keeps = LT_KEEPS_ALL,
                                     .tokens_per_row = 1,
                                     .window = INT32_MAX,
                                     .alignment = 1,
                                     .block_tokens = page_size * row_ranks,
                                     .pages_per_block = 1,
                                     .page_size = page_size}}};
}

bool lt_geometry_can_step_back(const lt_geometry *geometry) {
    return lt_can_step_back(&geometry->groups[geometry->owner_count - 1]);
}

int lt_widest_window(const lt_geometry *geometry) {
    int window = 0;
    for (int g = 0; g < geometry->owner_count; g++)
        if (geometry->groups[g].keeps == LT_KEEPS_WINDOW)
            window = LT_MAX(window, geometry->groups[g].window);
    return window;
}

const lt_cache_group *lt_table_group(const lt_geometry *geometry, int table) {
    const lt_cache_group *group = geometry->groups;
    while (table >= group->first_table + lt_tables_of(group))
        group++;
    return group;
}

int lt_table_length(const lt_geometry *geometry, int length) {
    int64_t most = 0;
    for (int g = 0; g < geometry->owner_count; g++)
        if (lt_tables_of(&geometry->groups[g]))
            most = LT_MAX(most, lt_ceil_div(length, geometry->groups[g].block_tokens));
    return (int)most;
}

int lt_slot_count(const lt_geometry *geometry, int pages) {
    return geometry->pages_per_state ? pages / geometry->pages_per_state : 0;
}

int lt_most_pages(const lt_geometry *geometry) {
    int tokens = 1;
    for (int g = 0; g < geometry->owner_count; g++)
        tokens = LT_MAX(tokens, geometry->groups[g].block_tokens);
    return INT32_MAX / tokens;
}

/* One window and a block would do; the second window lets a prompt be read in chunks of a useful size. A step
 * reads one state and writes another. */
int64_t lt_pages_needed(const lt_geometry *geometry, int64_t length) {
    int64_t pages = 0;
    for (int g = 0; g < geometry->owner_count; g++) {
        const lt_cache_group *group = &geometry->groups[g];
        int64_t held = LT_MIN(length, (int64_t)lt_most_needed(group) + group->window + group->block_tokens);
        int64_t blocks = group->keeps == LT_KEEPS_STATE ? 2 : lt_ceil_div(held, group->block_tokens);
        pages += blocks * group->pages_per_block;
    }
    return pages;
}

int32_t lt_pages_to_grow(const lt_geometry *geometry) {
    int32_t pages = 0;
    for (int g = 0; g < geometry->owner_count; g++)
        pages += lt_tables_of(&geometry->groups[g]);
    return pages;
}
