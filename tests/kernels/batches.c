#include "batches.h"

#include <stdlib.h>

int list_sequences(const sequence listed[LISTED], int crowd, sequence *sequences) {
    int count = 0;
    for (; count < LISTED && listed[count].length >= 0; count++)
        sequences[count] = listed[count];
    for (int i = 0; i < crowd; i++)
        sequences[count++] = (sequence){1, 1 + i * 37 % 97};
    return count;
}

void make_cache(rig *r, const sequence *sequences, int count, bool far_pages, lt_paged_rows *cache,
                lt_attention_batch *batch) {
    int page_count = 2;
    for (int s = 0; s < count; s++) {
        int pages = (int)lt_ceil_div(sequences[s].length, cache->page_size);
        page_count += pages;
        batch->table_stride = LT_MAX(batch->table_stride, pages + 1);
    }
    make_pages(r, cache, page_count, far_pages);

    size_t table_bytes = (size_t)count * (size_t)batch->table_stride * sizeof(int32_t);
    batch->page_tables = rig_memory(r, table_bytes);
    int32_t *tables = memset(rig_host(r, batch->page_tables), 0x7f, table_bytes);
    int32_t *order = rig_permutation(r, cache->page_count - 1), *next = order;
    for (int s = 0; s < count; s++) {
        int32_t *table = tables + (int64_t)(count - 1 - s) * batch->table_stride;
        for (int first = 0; first < sequences[s].length; first += cache->page_size) {
            int rows = LT_MIN(cache->page_size, sequences[s].length - first);
            *table = 1 + *next++;
            fill_rows(r, cache, *table++, rows);
        }
    }
    free(order);
}

const lt_visible *make_visible(rig *r, const sequence *sequences, int count, int tokens, int window) {
    const lt_visible *device = rig_memory(r, (size_t)tokens * sizeof *device);
    lt_visible *visible = rig_host(r, device);
    for (int s = 0; s < count; s++)
        for (int q = 0; q < sequences[s].queries; q++) {
            int end = LT_MAX(sequences[s].length - sequences[s].queries + q + 1, 0);
            *visible++ = (lt_visible){window ? LT_MAX(end - window, 0) : 0, end};
        }
    return device;
}

void make_batch(rig *r, const sequence *sequences, int count, int window, lt_attention_batch *batch) {
    int32_t starts[MAX_SEQUENCES + 1] = {0}, lengths[MAX_SEQUENCES], seats[MAX_SEQUENCES];
    for (int s = 0; s < count; s++) {
        starts[s + 1] = batch->tokens += sequences[s].queries;
        lengths[s] = sequences[s].length;
        seats[s] = count - 1 - s;
        batch->max_queries = LT_MAX(batch->max_queries, sequences[s].queries);
    }
    batch->sequences = count;
    batch->query_starts = rig_copy(r, starts, (size_t)(count + 1) * sizeof *starts);
    batch->lengths = rig_copy(r, lengths, (size_t)count * sizeof *lengths);
    batch->seats = rig_copy(r, seats, (size_t)count * sizeof *seats);
    batch->visible = make_visible(r, sequences, count, batch->tokens, window);
}
