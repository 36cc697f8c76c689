#include "cache/short_prefill.h"

/* A skip ends a chunk early. It is worth the further step if it is one part in this many of the reach. */
enum { WORTHWHILE_PARTS = 4 };

static bool is_window(const lt_cache *cache, int group) {
    return cache->geometry.groups[group].keeps == LT_KEEPS_WINDOW;
}

/* Where the tail for a resume point, or for the token at that position, begins. */
static int32_t tail_start(const lt_cache *cache, int32_t position) {
    int32_t first = position;
    for (int group = 1; group < cache->geometry.owner_count; group++) {
        const lt_cache_group *shape = &cache->geometry.groups[group];
        if (is_window(cache, group))
            first = LT_MIN(first, lt_first_block(shape, position) * shape->block_tokens);
    }
    return first - cache->settings.late_reach;
}

/* A tail goes on to where a block of every window ends. */
static int32_t tail_end(const lt_cache *cache, int32_t position) {
    for (int32_t before = -1; before != position;) {
        before = position;
        for (int group = 1; group < cache->geometry.owner_count; group++)
            if (is_window(cache, group))
                position = (int32_t)lt_round_up(position, cache->geometry.groups[group].block_tokens);
    }
    return position;
}

/* The first checkpoint after `position`, or else the last token. */
static int32_t next_point(const lt_cache *cache, const lt_lease *lease, int32_t position, int32_t length) {
    int64_t point = length - 1, interval = lease->node ? cache->settings.retention_interval : 0;
    if (interval)
        point = LT_MIN(point, (position / interval + 1) * interval);
    for (size_t i = 0; i < lease->checkpoints.count; i++)
        if (lease->checkpoints.items[i].state.position > position)
            return (int32_t)LT_MIN(point, lease->checkpoints.items[i].state.position);
    return (int32_t)point;
}

/* The end of the latest tokens that skipped the late layers, or 0. */
static int32_t skipped_end(const lt_cache *cache, const lt_lease *lease) {
    return lease->gaps.count ? lease->gaps.items[lease->gaps.count - 1].end - cache->settings.late_reach : 0;
}

lt_window_gap lt_skippable_tokens(const lt_cache *cache, const lt_lease *lease, int32_t start, int32_t end,
                                  int32_t length) {
    int32_t reach = cache->settings.late_reach, skipped = skipped_end(cache, lease);
    for (int32_t first = start == skipped ? start : tail_end(cache, start); reach && first < end;) {
        int32_t point = next_point(cache, lease, first, length), tail = tail_start(cache, point);
        if (tail - first > (first && first == skipped ? 0 : reach / WORTHWHILE_PARTS))
            return (lt_window_gap){first, LT_MIN(tail, end)};
        first = point == length - 1 ? end : tail_end(cache, point);
    }
    return (lt_window_gap){end, end};
}

latens_status lt_lease_skip_late_layers(const lt_cache *cache, lt_lease *lease, lt_window_gap tokens,
                                        latens_error *error) {
    tokens.end += cache->settings.late_reach;
    if (lease->gaps.count && lease->gaps.items[lease->gaps.count - 1].end >= tokens.first)
        tokens.first = lease->gaps.items[--lease->gaps.count].first;
    return LT_VEC_PUSH(&lease->gaps, tokens) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

int32_t lt_late_window_start(const lt_cache *cache, const lt_lease *lease, int32_t start) {
    int32_t first = skipped_end(cache, lease);
    return first && start - first < lt_widest_window(&cache->geometry) ? first : 0;
}

/* The first block after the last gap that begins before the end of the blocks up to `position`. */
static int32_t first_exact_block(const lt_cache_group *shape, const lt_lease *lease, int32_t position) {
    for (size_t i = lease->gaps.count; i-- > 0;)
        if (lease->gaps.items[i].first / shape->block_tokens < lt_blocks_for(shape, position))
            return lt_blocks_for(shape, lease->gaps.items[i].end);
    return 0;
}

bool lt_windows_are_exact(const lt_cache *cache, const lt_lease *lease, int32_t position) {
    for (int group = 1; group < cache->geometry.owner_count && lease->gaps.count; group++) {
        const lt_cache_group *shape = &cache->geometry.groups[group];
        if (is_window(cache, group) &&
            first_exact_block(shape, lease, position) > lt_first_block(shape, position))
            return false;
    }
    return true;
}

lt_block_table lt_exact_blocks(const lt_cache *cache, const lt_lease *lease, int group, int32_t position) {
    lt_block_table table = lease->groups[group].rows.table;
    int32_t first = first_exact_block(&cache->geometry.groups[group], lease, position);
    int32_t inexact = LT_MIN(LT_MAX(first - table.first, 0), (int32_t)table.blocks.count);
    table.first += inexact;
    table.blocks.items += inexact;
    table.blocks.count -= (size_t)inexact;
    return table;
}
