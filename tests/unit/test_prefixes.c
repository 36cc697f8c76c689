/* Which prefixes the sequences of a step read together. */
#include "attention/prefixes.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { SEQUENCES = 6, PAGES = 12, PAGE_SIZE = 128, MOST_TOKENS = 300 };

/* A letter is a page of an earlier step. */
typedef struct sequence {
    const char *pages;
    int queries;
    int prefix; /* the pages expected: of a decode's prefix, or in common with the next append */
} sequence;

static void check_decode(const lt_prefix_arrays *arrays, const sequence *sequences, int s, int token) {
    int row = arrays->token_rows[token], rows = sequences[s].prefix * PAGE_SIZE, prefix = 0;
    assert_int_equal(arrays->first_rows[token], rows);
    assert_int_equal(row >= 0, rows > 0);
    if (row < 0)
        return;
    while (arrays->query_starts[prefix + 1] <= row)
        prefix++;
    assert_int_equal(arrays->row_tokens[row], token);
    assert_int_equal(arrays->visible[row].end, rows);
    assert_int_equal(arrays->lengths[prefix], rows);
    assert_memory_equal(sequences[arrays->batch_slots[prefix]].pages, sequences[s].pages,
                        sequences[s].prefix);
}

static void check(const sequence sequences[SEQUENCES], int ranks, int drafts, int least_saved_pages) {
    static const int32_t batch_slots[SEQUENCES] = {0, 1, 2, 3, 4, 5};
    static _Alignas(LT_DEVICE_ALIGNMENT) char memory[16384];
    lt_prefix_finder *finder =
        lt_prefix_finder_create(&(lt_prefix_limits){.batch_slots = SEQUENCES,
                                                    .table_stride = PAGES,
                                                    .page_size = PAGE_SIZE,
                                                    .ranks = ranks,
                                                    .drafts = drafts,
                                                    .least_saved_rows = least_saved_pages * PAGE_SIZE});
    int32_t starts[SEQUENCES + 1] = {0}, lengths[SEQUENCES];
    bool decodes_share = false;
    for (int s = 0; s < SEQUENCES; s++) {
        int pages = (int)strlen(sequences[s].pages);
        for (int i = 0; i < pages; i++) /* all the later entries are equal, and stale */
            lt_prefix_finder_change(finder, &(lt_table_change){s * PAGES + i, sequences[s].pages[i]}, 1);
        starts[s + 1] = starts[s] + sequences[s].queries;
        lengths[s] = (pages + 1) * PAGE_SIZE * ranks - 1 + drafts + sequences[s].queries;
        decodes_share |= sequences[s].queries <= 1 + drafts && sequences[s].prefix;
    }
    lt_prefix_arrays arrays = lt_prefix_arrays_take(&(lt_workspace){memory}, MOST_TOKENS, SEQUENCES);
    lt_shared_prefixes found = lt_find_prefixes(finder, SEQUENCES, starts, lengths, batch_slots, &arrays);
    assert_int_equal(found.tokens > 0, decodes_share);
    for (int s = 0; s < SEQUENCES; s++) {
        bool decode = sequences[s].queries <= 1 + drafts;
        assert_int_equal(found.host_shared_with_next[s],
                         decode ? 0 : sequences[s].prefix * PAGE_SIZE * ranks);
        for (int token = starts[s]; decode && decodes_share && token < starts[s + 1]; token++)
            check_decode(&arrays, sequences, s, token);
    }
    lt_prefix_finder_destroy(finder);
}

static void long_histories_win_over_a_short_system_prompt(void **state) {
    (void)state;
    check((sequence[]){{"abcdefg", 1, 6},
                       {"aqrstu", 1, 6},
                       {"az", 1, 0},
                       {"abcdefh", 2, 6},
                       {"xy", 3, 0},
                       {"aqrstu", 3, 6}},
          1, 2, 1);
}

static void a_long_system_prompt_wins_over_short_histories(void **state) {
    (void)state;
    check(
        (sequence[]){
            {"abcdp", 1, 4}, {"abcdq", 1, 4}, {"abcd", 1, 4}, {"abcdp", 1, 4}, {"abcdq", 1, 4}, {"", 1, 0}},
        2, 0, 16);
}

static void decodes_share_nothing_that_saves_too_little(void **state) {
    (void)state;
    check((sequence[]){{"abc", 1, 0}, {"abc", 1, 0}, {"abd", 1, 0}, {"", 1, 0}, {"", 1, 0}, {"x", 1, 0}}, 1,
          0, 5);
}

static void neighbouring_appends_share_apart_from_decodes(void **state) {
    (void)state;
    check(
        (sequence[]){
            {"abc", 1, 0}, {"abcd", 9, 3}, {"abcd", 20, 3}, {"abce", 20, 0}, {"xy", 50, 2}, {"xyz", 90, 0}},
        4, 1, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(long_histories_win_over_a_short_system_prompt),
                                       cmocka_unit_test(a_long_system_prompt_wins_over_short_histories),
                                       cmocka_unit_test(decodes_share_nothing_that_saves_too_little),
                                       cmocka_unit_test(neighbouring_appends_share_apart_from_decodes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
