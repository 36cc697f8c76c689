/* The layout of rows and states in pages. */
#include "cache/registry.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static void add(lt_registry *registry, lt_cache_kind kind, lt_dtype dtype, int64_t elements) {
    int index, expected = (int)registry->entries.count;
    lt_split split = kind == LT_CACHE_ROWS ? LT_SPLIT_BY_TOKEN : LT_SPLIT_BY_HEAD;
    lt_cache_entry entry = {"test", expected, kind, dtype, elements, split};
    assert_int_equal(lt_registry_add(registry, entry, &index, NULL), LATENS_OK);
    assert_int_equal(index, expected);
}

static latens_status lay_out(const lt_registry *registry, int page_size, int ranks, lt_geometry *geometry) {
    return lt_geometry_make(registry, (lt_page_settings){.page_size = page_size, .row_ranks = ranks},
                            geometry, NULL);
}

/* Kimi-Linear: 7 layers with a latent of 576, and 20 with 32 heads of 128 x (128 + 9) floats. */
static void ranks_widen_pages_and_leave_states_alone(void **state) {
    (void)state;
    lt_registry registry = {0};
    for (int layer = 0; layer < 27; layer++) {
        if (layer % 4 == 3 || layer == 26)
            add(&registry, LT_CACHE_ROWS, LT_BF16, 576);
        else
            add(&registry, LT_CACHE_STATE, LT_F32, 561152);
    }
    for (int ranks = 1; ranks <= 8; ranks *= 2) {
        lt_geometry geometry;
        assert_int_equal(lay_out(&registry, 16, ranks, &geometry), LATENS_OK);
        assert_int_equal(geometry.page_tokens, 16 * ranks);
        assert_int_equal(geometry.token_bytes, 8064);
        assert_int_equal(geometry.page_bytes, 129024);
        assert_int_equal(geometry.state_bytes, 44892160);
        assert_int_equal(geometry.pages_per_state, 348);
    }
    lt_registry_free(&registry);
}

static void claim(char *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        assert_int_equal(bytes[i]++, 0);
}

/* Page 0 holds rows and the others one state, in reverse order. */
static void claim_every_entry(const lt_registry *registry, const lt_geometry *geometry) {
    char *pages = calloc((size_t)geometry->pages_per_state + 1, (size_t)geometry->page_bytes);
    int32_t slot_pages[64];
    assert_in_range(geometry->pages_per_state, 1, LT_COUNT(slot_pages));
    for (int i = 0; i < geometry->pages_per_state; i++)
        slot_pages[i] = geometry->pages_per_state - i;
    for (int i = 0; i < (int)registry->entries.count; i++) {
        const lt_cache_entry *entry = &registry->entries.items[i];
        int64_t bytes = entry->elements * (int64_t)lt_dtype_bytes(entry->dtype);
        if (entry->kind == LT_CACHE_ROWS) {
            lt_paged_rows rows = lt_registry_rows(registry, geometry, i, pages, 1);
            assert_int_equal(((char *)rows.data - pages) % 128, 0);
            assert_true((char *)rows.data + bytes * rows.page_size <= pages + rows.page_bytes);
            claim(lt_paged_row(&rows, 0, 0), bytes * rows.page_size);
            continue;
        }
        lt_paged_states states = lt_registry_states(registry, geometry, i, pages, slot_pages);
        assert_int_equal(states.offset % LT_STATE_GRAIN, 0);
        for (uint32_t at = 0; at < bytes; at += LT_STATE_GRAIN)
            claim((char *)lt_state_at(&states, 0, at), LT_MIN(LT_STATE_GRAIN, bytes - at));
    }
    free(pages);
}

static void odd_entries_are_aligned_and_never_overlap(void **state) {
    (void)state;
    lt_registry registry = {0};
    add(&registry, LT_CACHE_STATE, LT_F32, 1001);
    for (int round = 0; round < 3; round++) { /* at first there are no rows at all */
        for (int page_size = 1; page_size <= 256; page_size *= 4) {
            lt_geometry geometry;
            assert_int_equal(lay_out(&registry, page_size, 1, &geometry), LATENS_OK);
            assert_int_equal(geometry.page_bytes % 128, 0);
            assert_int_equal(geometry.page_payload % LT_STATE_GRAIN, 0);
            claim_every_entry(&registry, &geometry);
        }
        add(&registry, LT_CACHE_ROWS, round ? LT_F32 : LT_BF16, 37 + round);
        add(&registry, LT_CACHE_STATE, LT_F32, 3 + 700 * round);
    }
    lt_registry_free(&registry);
}

static void windowed_layers_fill_groups_of_their_own(void **state) {
    (void)state;
    const struct {
        int full, windowed, window, pages_per_window_block, window_block_size;
    } cases[] = {
        {2, 10, 512, 5, 16}, {2, 3, 512, 2, 16}, {0, 3, 512, 3, 16}, {9, 2, 512, 1, 64}, {9, 1, 40, 1, 32}};
    for (size_t c = 0; c < LT_COUNT(cases); c++) {
        lt_registry registry = {0};
        int layers = cases[c].full + cases[c].windowed;
        for (int layer = 0; layer < layers; layer++) {
            add(&registry, LT_CACHE_ROWS, LT_BF16, 64);
            registry.entries.items[layer].window =
                (layer + 1) % layers < cases[c].windowed ? cases[c].window : 0;
        }
        lt_geometry geometry;
        assert_int_equal(lay_out(&registry, 16, 1, &geometry), LATENS_OK);
        assert_int_equal(geometry.token_bytes, 128 * cases[c].full);
        assert_int_equal(geometry.window_token_bytes, 128 * cases[c].windowed);
        assert_int_equal(geometry.groups[1].pages_per_block, cases[c].pages_per_window_block);
        assert_int_equal(geometry.groups[1].page_size, cases[c].window_block_size);
        char *pages = calloc((size_t)geometry.table_count, (size_t)geometry.page_bytes);
        for (int layer = 0; layer < layers; layer++) {
            lt_place place = lt_registry_place(&registry, &geometry, layer);
            lt_paged_rows rows = lt_registry_rows(&registry, &geometry, layer, pages, 1);
            assert_int_equal(place.group > 0, registry.entries.items[layer].window > 0);
            assert_true(place.offset + (int64_t)128 * rows.page_size <= geometry.page_bytes);
            claim(lt_paged_row(&rows, place.table, 0), (int64_t)128 * rows.page_size);
        }
        free(pages);
        lt_registry_free(&registry);
    }
}

/* DeepSeek-V4-Flash: every layer has a window of 128 rows of 584 bytes. 21 layers keep a row and an index key
 * for every 4 tokens, and 20 a row for every 128. Their compressors keep their last inputs. */
static void compressed_rows_share_pages_of_256_tokens(void **state) {
    (void)state;
    lt_registry registry = {0};
    for (int layer = 0, index; layer < 43; layer++) {
        int ratio = layer < 2 ? 0 : layer % 2 ? 128 : 4;
        lt_cache_entry entries[] = {{.elements = 584, .window = 128},
                                    {.elements = 584, .tokens_per_row = ratio},
                                    {.elements = ratio == 4 ? 10240 : 4096, .window = ratio == 4 ? 8 : 128},
                                    {.elements = 68, .tokens_per_row = ratio}};
        for (int i = 0; i < (ratio == 4 ? 4 : ratio ? 3 : 1); i++) {
            entries[i].dtype = LT_E4M3;
            assert_int_equal(lt_registry_add(&registry, entries[i], &index, NULL), LATENS_OK);
        }
    }
    lt_geometry geometry;
    assert_int_equal(lay_out(&registry, 64, 1, &geometry), LATENS_OK);
    assert_int_equal(geometry.page_tokens, 256);
    assert_in_range(geometry.token_bytes, 3514, 3515);
    assert_int_equal(geometry.owner_count, 3);
    char *pages = calloc((size_t)geometry.table_count, (size_t)geometry.page_bytes);
    for (int i = 0; i < (int)registry.entries.count; i++) {
        const lt_cache_entry *entry = &registry.entries.items[i];
        lt_place place = lt_registry_place(&registry, &geometry, i);
        lt_paged_rows rows = lt_registry_rows(&registry, &geometry, i, pages, 1);
        assert_int_equal(lt_table_group(&geometry, place.table)->tokens_per_row, entry->tokens_per_row);
        assert_int_equal(rows.page_size, entry->tokens_per_row == 128 ? 2 : 64);
        assert_true(place.offset + entry->elements * rows.page_size <= geometry.page_bytes);
        claim(lt_paged_row(&rows, entry->window ? place.table : 0, 0), entry->elements * rows.page_size);
    }
    free(pages);
    lt_registry_free(&registry);
}

static void impossible_layouts_are_refused(void **state) {
    (void)state;
    lt_registry registry = {0};
    lt_geometry geometry;
    assert_int_equal(lay_out(&registry, 16, 1, &geometry), LATENS_INVALID);
    add(&registry, LT_CACHE_ROWS, LT_BF16, 576);
    assert_int_equal(lay_out(&registry, 24, 1, &geometry), LATENS_INVALID);
    assert_int_equal(lay_out(&registry, 16, 0, &geometry), LATENS_INVALID);
    registry.entries.items[0].split = LT_SPLIT_NONE;
    assert_int_equal(lay_out(&registry, 16, 2, &geometry), LATENS_UNSUPPORTED);
    add(&registry, LT_CACHE_STATE, LT_F32, 1 << 30);
    assert_int_equal(lay_out(&registry, 16, 1, &geometry), LATENS_UNSUPPORTED);
    lt_registry_free(&registry);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_widen_pages_and_leave_states_alone),
        cmocka_unit_test(odd_entries_are_aligned_and_never_overlap),
        cmocka_unit_test(windowed_layers_fill_groups_of_their_own),
        cmocka_unit_test(compressed_rows_share_pages_of_256_tokens),
        cmocka_unit_test(impossible_layouts_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
