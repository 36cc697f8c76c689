#include "attention/prefixes.h"

#include <stdlib.h>

/* A shorter prefix saves less than it costs to start on it and to merge its result. */
enum { LEAST_PREFIX_ROWS = 128 };

typedef struct member {
    const int32_t *table;
    int pages; /* that hold only rows from before this step */
    int sequence, batch_slot;
    int common; /* pages with the member before */
    /* The best way to divide the members up to this one: the pages that it saves reading, and its last run's
     * first member and common pages. */
    int64_t saved;
    int run_start, run_pages;
} member;

struct lt_prefix_finder {
    lt_prefix_limits limits;
    int32_t *tables;
    member members[];
};

static size_t table_entries(const lt_prefix_limits *limits) {
    return (size_t)limits->batch_slots * (size_t)limits->table_stride;
}

lt_prefix_finder *lt_prefix_finder_create(const lt_prefix_limits *limits) {
    lt_prefix_finder *finder = malloc(sizeof *finder + (size_t)limits->batch_slots * sizeof(member));
    int32_t *tables = calloc(table_entries(limits), sizeof *tables);
    if (!finder || !tables) {
        free(finder);
        free(tables);
        return NULL;
    }
    *finder = (lt_prefix_finder){.limits = *limits, .tables = tables};
    return finder;
}

void lt_prefix_finder_destroy(lt_prefix_finder *finder) {
    if (finder)
        free(finder->tables);
    free(finder);
}

void lt_prefix_finder_change(lt_prefix_finder *finder, const lt_table_change *changes, size_t count) {
    for (size_t i = 0; i < count; i++)
        if ((size_t)changes[i].index < table_entries(&finder->limits))
            finder->tables[changes[i].index] = changes[i].value;
}

lt_prefix_arrays lt_prefix_arrays_take(lt_workspace *workspace, size_t tokens, size_t sequences) {
    lt_prefix_arrays arrays;
    LT_WORKSPACE_ARRAY(workspace, arrays.query_starts, sequences / 2 + 1);
    LT_WORKSPACE_ARRAY(workspace, arrays.lengths, sequences / 2);
    LT_WORKSPACE_ARRAY(workspace, arrays.batch_slots, sequences / 2);
    LT_WORKSPACE_ARRAY(workspace, arrays.visible, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.row_tokens, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.token_rows, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.first_rows, tokens);
    LT_WORKSPACE_ARRAY(workspace, arrays.shared_with_next, sequences);
    return arrays;
}

/* Any order will do in which tables with a common prefix are neighbours. */
static int compare_tables(const void *first, const void *second) {
    const member *a = first, *b = second;
    int order = memcmp(a->table, b->table, (size_t)LT_MIN(a->pages, b->pages) * sizeof *a->table);
    return order ? order : a->pages != b->pages ? a->pages - b->pages : a->sequence - b->sequence;
}

static int common_pages(const member *a, const member *b) {
    int most = LT_MIN(a->pages, b->pages), pages = 0;
    while (pages < most && a->table[pages] == b->table[pages])
        pages++;
    return pages;
}

/* Divides the members into the runs that save the most, and returns that in pages. A run of n saves n - 1
 * readings of what all its members have in common. So a long history that a few share wins over the system
 * prompt that they share with the rest, and the other way round. */
static int64_t choose_runs(member *members, int count, int least_pages) {
    for (int last = 0; last < count; last++) {
        member *m = &members[last];
        m->common = last ? common_pages(m - 1, m) : 0;
        m->saved = last ? m[-1].saved : 0;
        m->run_start = last;
        m->run_pages = 0;
        for (int first = last - 1, pages = m->common; pages >= least_pages;
             pages = LT_MIN(pages, members[first].common), first--) {
            int64_t saved = (first ? members[first - 1].saved : 0) + (int64_t)(last - first) * pages;
            if (saved > m->saved) {
                m->saved = saved;
                m->run_start = first;
                m->run_pages = pages;
            }
        }
    }
    return count ? members[count - 1].saved : 0;
}

static void write_decodes(const member *members, int count, int page_size, const int32_t *query_starts,
                          int tokens, const lt_prefix_arrays *to) {
    for (int t = 0; t < tokens; t++) {
        to->token_rows[t] = -1;
        to->first_rows[t] = to->row_tokens[t] = 0;
    }
    int rows = to->query_starts[0] = 0, prefixes = 0;
    for (int last = count - 1; last >= 0; last = members[last].run_start - 1) {
        int length = members[last].run_pages * page_size;
        if (!length)
            continue;
        for (const member *m = members + members[last].run_start; m <= members + last; m++)
            for (int t = query_starts[m->sequence]; t < query_starts[m->sequence + 1]; t++, rows++) {
                to->row_tokens[rows] = t;
                to->visible[rows] = (lt_visible){0, length};
                to->token_rows[t] = rows;
                to->first_rows[t] = length;
            }
        to->lengths[prefixes] = length;
        to->batch_slots[prefixes] = members[last].batch_slot;
        to->query_starts[++prefixes] = rows;
    }
    while (prefixes < count / 2) {
        to->lengths[prefixes] = to->batch_slots[prefixes] = 0;
        to->query_starts[++prefixes] = rows;
    }
}

/* Longer appends stay in the step's order, since the expanded form takes the queries of neighbours only. */
static void write_appends(const member *members, int count, int page_positions, int32_t *shared_with_next) {
    for (int last = count - 1; last >= 0; last = members[last].run_start - 1)
        for (int i = members[last].run_start; i < last; i++)
            shared_with_next[members[i].sequence] = members[last].run_pages * page_positions;
}

lt_shared_prefixes lt_find_prefixes(lt_prefix_finder *finder, int sequences, const int32_t *query_starts,
                                    const int32_t *lengths, const int32_t *batch_slots,
                                    const lt_prefix_arrays *to) {
    const lt_prefix_limits *limits = &finder->limits;
    int page_positions = limits->page_size * limits->ranks, decodes = 0;
    int least_pages = (int)lt_ceil_div(LEAST_PREFIX_ROWS, limits->page_size);
    for (int s = 0; s < sequences; s++) {
        int queries = query_starts[s + 1] - query_starts[s];
        int held =
            lengths[s] - queries - limits->drafts; /* even if a step in flight accepts no draft token */
        finder->members[s] =
            (member){.table = finder->tables + (int64_t)batch_slots[s] * limits->table_stride,
                     .pages = LT_MAX(held, 0) / page_positions,
                     .sequence = s,
                     .batch_slot = batch_slots[s]};
        decodes += queries <= 1 + limits->drafts;
        to->shared_with_next[s] = 0;
    }
    lt_shared_prefixes found = {.host_shared_with_next = to->shared_with_next};
    choose_runs(finder->members + decodes, sequences - decodes, least_pages);
    write_appends(finder->members + decodes, sequences - decodes, page_positions, to->shared_with_next);

    qsort(finder->members, (size_t)decodes, sizeof(member), compare_tables);
    if (choose_runs(finder->members, decodes, least_pages) * limits->page_size < limits->least_saved_rows)
        return found;
    write_decodes(finder->members, decodes, limits->page_size, query_starts, query_starts[sequences], to);
    found.tokens = query_starts[decodes];
    found.sequences = decodes;
    int longest = 0;
    for (int s = 0; s < sequences; s++)
        if (query_starts[s] < query_starts[s + 1])
            longest = LT_MAX(longest, lengths[s] / limits->ranks - to->first_rows[query_starts[s]]);
    found.likely_tail = lt_likely_length(longest);
    return found;
}
