#include "cache/registry.h"

#include <inttypes.h>
#include <stdlib.h>

/* The alignment, in bytes, of pages and of each entry's rows within a page. */
enum { ROW_ALIGNMENT = 128 };

latens_status lt_registry_add(lt_registry *registry, lt_cache_entry entry, int *index, latens_error *error) {
    if (entry.elements < 1 || entry.elements > INT32_MAX)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "layer %d's %s cache has %" PRId64 " elements; check the config", entry.layer,
                       entry.name, entry.elements);
    if (entry.kind == LT_CACHE_STATE && entry.split == LT_SPLIT_BY_TOKEN)
        return LT_FAIL(error, LATENS_INVALID, "layer %d's %s is a state, which ranks cannot split by token",
                       entry.layer, entry.name);
    entry.tokens_per_row = LT_MAX(entry.tokens_per_row, 1);
    if (LT_MAX_TOKENS_PER_ROW % entry.tokens_per_row)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "layer %d's %s cache has a row for every %d tokens, which does not divide %d",
                       entry.layer, entry.name, entry.tokens_per_row, LT_MAX_TOKENS_PER_ROW);
    if (!LT_VEC_PUSH(&registry->entries, entry))
        return LT_FAIL_MEMORY(error);
    *index = (int)registry->entries.count - 1;
    return LATENS_OK;
}

void lt_registry_free(lt_registry *registry) {
    free(registry->entries.items);
    *registry = (lt_registry){0};
}

int lt_registry_scratch_states(const lt_registry *registry, size_t first) {
    for (size_t i = first; i < registry->entries.count; i++)
        if (registry->entries.items[i].kind == LT_CACHE_STATE)
            return 2; /* a pass reads one and writes the other */
    return 0;
}

bool lt_registry_can_step_back(const lt_registry *registry) {
    return !lt_registry_scratch_states(registry, 0);
}

/* A view of the entry's rows that says only how they are stored. */
static lt_paged_rows row_layout(const lt_cache_entry *entry) {
    return (lt_paged_rows){.dtype = entry->dtype,
                           .width = (int)entry->elements,
                           .format = entry->format,
                           .scales = entry->scales,
                           .scale_span = entry->scale_span};
}

int64_t lt_entry_bytes(const lt_cache_entry *entry) {
    lt_paged_rows rows = row_layout(entry);
    return lt_row_bytes(&rows);
}

int64_t lt_entry_scale_bytes(const lt_cache_entry *entry) {
    lt_paged_rows rows = row_layout(entry);
    return lt_row_scale_count(&rows) * (int64_t)sizeof(float);
}

static lt_keeps keeps_of(const lt_cache_entry *entry) {
    return entry->kind == LT_CACHE_STATE ? LT_KEEPS_STATE : entry->window ? LT_KEEPS_WINDOW : LT_KEEPS_ALL;
}

/* Whether the entry lies in the group's blocks, as a member of it or not. */
static bool lies_in(const lt_cache_entry *entry, const lt_cache_group *group) {
    return keeps_of(entry) == group->keeps &&
           (group->keeps != LT_KEEPS_WINDOW ||
            (entry->window == group->window && entry->tokens_per_row == group->tokens_per_row));
}

static bool is_member(const lt_cache_entry *entry, const lt_cache_group *group) {
    return lies_in(entry, group) &&
           (group->keeps == LT_KEEPS_STATE || entry->tokens_per_row == group->tokens_per_row);
}

/* The index of the entry's group, or group_count if it has none yet. */
static int group_of(const lt_geometry *geometry, const lt_cache_entry *entry) {
    int group = 0;
    while (group < geometry->group_count && !is_member(entry, &geometry->groups[group]))
        group++;
    return group;
}

/* What the entry takes of a state, or of a page in which a rank keeps the rows of `tokens` positions. */
static int64_t room_of(const lt_cache_entry *entry, int tokens) {
    return entry->kind == LT_CACHE_STATE
               ? lt_round_up(lt_entry_bytes(entry), LT_STATE_GRAIN)
               : lt_round_up(lt_entry_bytes(entry) * tokens / entry->tokens_per_row, ROW_ALIGNMENT);
}

/* The largest sum, over one pipeline stage, of the bytes of the entries that `counts` picks. With `tokens` 0,
 * each entry counts one row, without padding. */
static int64_t most_in_a_stage(const lt_registry *registry, const lt_cache_group *group,
                               bool (*counts)(const lt_cache_entry *, const lt_cache_group *), int tokens) {
    const lt_cache_entry *entries = registry->entries.items;
    size_t count = registry->entries.count;
    int64_t most = 0;
    for (int stage = 0; count && stage <= entries[count - 1].stage; stage++) {
        int64_t bytes = 0;
        for (const lt_cache_entry *entry = entries; entry < entries + count; entry++)
            if (entry->stage == stage && counts(entry, group))
                bytes += tokens ? room_of(entry, tokens) : lt_entry_bytes(entry);
        most = LT_MAX(most, bytes);
    }
    return most;
}

static int tokens_on_a_rank(const lt_cache_group *group) {
    return group->page_size * group->tokens_per_row;
}

lt_place lt_registry_place(const lt_registry *registry, const lt_geometry *geometry, int index) {
    const lt_cache_entry *own = &registry->entries.items[index];
    lt_place place = {.group = group_of(geometry, own)};
    const lt_cache_group *group = &geometry->groups[place.group];
    place.table = group->first_table;
    for (const lt_cache_entry *entry = registry->entries.items;; entry++) {
        if (entry->stage != own->stage || !lies_in(entry, group))
            continue;
        int64_t room = room_of(entry, tokens_on_a_rank(group));
        if (group->keeps == LT_KEEPS_WINDOW && place.offset + room > geometry->page_bytes) {
            place.table++;
            place.offset = 0;
        }
        if (entry == own)
            return place;
        place.offset += room;
    }
}

/* Makes a group for each entry that keeps `keeps` and has none yet. */
static latens_status add_groups(const lt_registry *registry, lt_keeps keeps, lt_page_settings settings,
                                lt_geometry *geometry, latens_error *error) {
    for (size_t i = 0; i < registry->entries.count; i++) {
        const lt_cache_entry *entry = &registry->entries.items[i];
        if (keeps_of(entry) != keeps || group_of(geometry, entry) < geometry->group_count)
            continue;
        if (geometry->group_count == LT_MAX_CACHE_GROUPS)
            return LT_FAIL(error, LATENS_UNSUPPORTED,
                           "the layers' caches differ in their windows and compression in over %d ways",
                           LT_MAX_CACHE_GROUPS);
        lt_cache_group group = {.keeps = keeps,
                                .tokens_per_row = entry->tokens_per_row,
                                .alignment = 1,
                                .owner = geometry->group_count};
        if (keeps == LT_KEEPS_ALL) {
            group = geometry->groups[0];
            group.tokens_per_row = entry->tokens_per_row;
        } else if (keeps == LT_KEEPS_WINDOW) {
            group.window = entry->window;
            group.alignment = LT_MAX(settings.window_alignment, 1);
            group.page_size = settings.page_size;
        }
        geometry->groups[geometry->group_count++] = group;
    }
    return LATENS_OK;
}

/* The pages of group 0 have room for page_size of its rows, and for a turn of each rank in every group that
 * lies in them. */
static lt_geometry lay_out_first_group(const lt_registry *registry, lt_page_settings settings) {
    int finest = 0, coarsest = 1;
    for (size_t i = 0; i < registry->entries.count; i++) {
        const lt_cache_entry *entry = &registry->entries.items[i];
        if (keeps_of(entry) != LT_KEEPS_ALL)
            continue;
        finest = finest ? LT_MIN(finest, entry->tokens_per_row) : entry->tokens_per_row;
        coarsest = LT_MAX(coarsest, entry->tokens_per_row);
    }
    finest = LT_MAX(finest, 1);
    int tokens = LT_MAX(settings.page_size * finest, LT_MAX(settings.interleave, 1) * coarsest);
    lt_geometry geometry = lt_geometry_of_rows(tokens, settings.row_ranks);
    lt_cache_group *group = geometry.groups;
    group->tokens_per_row = finest;
    group->page_size = geometry.page_size = tokens / finest;
    geometry.page_bytes = most_in_a_stage(registry, group, lies_in, tokens);
    for (size_t i = 0; i < registry->entries.count; i++) { /* a page must fit each windowed entry */
        const lt_cache_entry *entry = &registry->entries.items[i];
        if (keeps_of(entry) == LT_KEEPS_WINDOW)
            geometry.page_bytes =
                LT_MAX(geometry.page_bytes, room_of(entry, settings.page_size * entry->tokens_per_row));
        if (keeps_of(entry) == LT_KEEPS_STATE)
            geometry.page_bytes = LT_MAX(geometry.page_bytes, LT_STATE_GRAIN);
    }
    return geometry;
}

/* A window whose entries would leave most of a page empty gets more tokens in it. */
static void lay_out_window(const lt_registry *registry, lt_geometry *geometry, lt_cache_group *group) {
    while (tokens_on_a_rank(group) * geometry->row_ranks <= group->window / 2 &&
           most_in_a_stage(registry, group, lies_in, 2 * tokens_on_a_rank(group)) <= geometry->page_bytes)
        group->page_size *= 2;
    group->block_tokens = tokens_on_a_rank(group) * geometry->row_ranks;
    for (size_t i = 0; i < registry->entries.count; i++) {
        if (!is_member(&registry->entries.items[i], group))
            continue;
        int page = lt_registry_place(registry, geometry, (int)i).table - group->first_table;
        group->pages_per_block = LT_MAX(group->pages_per_block, page + 1);
    }
    geometry->window_token_bytes += lt_ceil_div(group->row_bytes, group->tokens_per_row);
}

static latens_status lay_out_state(const lt_registry *registry, lt_geometry *geometry, lt_cache_group *group,
                                   latens_error *error) {
    geometry->state_bytes = group->row_bytes = most_in_a_stage(registry, group, lies_in, 1);
    if (geometry->state_bytes > UINT32_MAX)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "a recurrent state of %" PRId64 " bytes is over the 4 GiB limit",
                       geometry->state_bytes);
    geometry->page_payload =
        (uint32_t)LT_MIN(geometry->page_bytes / LT_STATE_GRAIN * LT_STATE_GRAIN, geometry->state_bytes);
    geometry->pages_per_state = (int)lt_ceil_div(geometry->state_bytes, LT_MAX(geometry->page_payload, 1));
    group->pages_per_block = geometry->pages_per_state;
    group->tokens_per_row = group->window = group->block_tokens = 1;
    return LATENS_OK;
}

static latens_status lay_out_groups(const lt_registry *registry, lt_geometry *geometry, latens_error *error) {
    geometry->table_count = 0;
    for (int g = 0; g < geometry->group_count; g++) {
        lt_cache_group *group = &geometry->groups[g];
        group->first_table = geometry->table_count;
        group->row_bytes = most_in_a_stage(registry, group, is_member, 0);
        if (group->keeps == LT_KEEPS_WINDOW) {
            lay_out_window(registry, geometry, group);
        } else if (group->keeps == LT_KEEPS_STATE) {
            LT_TRY(lay_out_state(registry, geometry, group, error));
        } else {
            group->page_size = geometry->page_tokens / geometry->row_ranks / group->tokens_per_row;
            geometry->token_bytes += lt_ceil_div(group->row_bytes, group->tokens_per_row);
        }
        geometry->table_count += lt_tables_of(group);
    }
    return LATENS_OK;
}

static latens_status check_splits(const lt_registry *registry, int row_ranks, latens_error *error) {
    for (size_t i = 0; i < registry->entries.count && row_ranks > 1; i++) {
        const lt_cache_entry *entry = &registry->entries.items[i];
        if (entry->kind == LT_CACHE_ROWS && entry->split == LT_SPLIT_NONE)
            return LT_FAIL(error, LATENS_UNSUPPORTED,
                           "layer %d's %s cache cannot be split by token; use one context-parallel rank",
                           entry->layer, entry->name);
    }
    return LATENS_OK;
}

static latens_status check_scale_alignment(const lt_registry *registry, int page_size, latens_error *error) {
    for (size_t i = 0; i < registry->entries.count; i++)
        if (registry->entries.items[i].format == LT_ROWS_FP8_SCALED &&
            registry->entries.items[i].elements * page_size % 4)
            return LT_FAIL_PARAM(
                error, LATENS_INVALID, "block-size",
                "these FP8 rows need a --block-size of 4 or more, which aligns their scales");
    return LATENS_OK;
}

latens_status lt_geometry_make(const lt_registry *registry, lt_page_settings settings, lt_geometry *geometry,
                               latens_error *error) {
    int page_size = settings.page_size, row_ranks = settings.row_ranks;
    if (page_size < 1 || (page_size & (page_size - 1)))
        return LT_FAIL_PARAM(error, LATENS_INVALID, "block-size",
                             "--block-size must be a power of two, not %d", page_size);
    if (row_ranks < 1 || (int64_t)page_size * row_ranks > 1 << 20)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "block-size",
                             "a page cannot cover %d tokens on each of %d ranks; lower --block-size",
                             page_size, row_ranks);
    if (!registry->entries.count)
        return LT_FAIL(error, LATENS_INVALID, "the model has no cache");
    LT_TRY(check_splits(registry, row_ranks, error));
    LT_TRY(check_scale_alignment(registry, page_size, error));
    *geometry = lay_out_first_group(registry, settings);
    LT_TRY(add_groups(registry, LT_KEEPS_WINDOW, settings, geometry, error));
    LT_TRY(add_groups(registry, LT_KEEPS_STATE, settings, geometry, error));
    geometry->owner_count = geometry->group_count;
    LT_TRY(add_groups(registry, LT_KEEPS_ALL, settings, geometry, error));
    return lay_out_groups(registry, geometry, error);
}

lt_paged_rows lt_registry_rows(const lt_registry *registry, const lt_geometry *geometry, int index,
                               void *pages, int page_count) {
    const lt_cache_entry *entry = &registry->entries.items[index];
    lt_place place = lt_registry_place(registry, geometry, index);
    lt_paged_rows rows = row_layout(entry);
    rows.data = (char *)pages + place.offset;
    rows.page_size = geometry->groups[place.group].page_size;
    rows.page_count = page_count;
    rows.page_bytes = geometry->page_bytes;
    return rows;
}

lt_paged_states lt_registry_states(const lt_registry *registry, const lt_geometry *geometry, int index,
                                   void *pages, const int32_t *slot_pages) {
    int64_t offset = lt_registry_place(registry, geometry, index).offset;
    return (lt_paged_states){.data = pages,
                             .page_bytes = geometry->page_bytes,
                             .page_payload = geometry->page_payload,
                             .offset = (uint32_t)offset,
                             .slot_pages = slot_pages,
                             .pages_per_slot = geometry->pages_per_state};
}
