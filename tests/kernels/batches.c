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
    int32_t starts[MAX_SEQUENCES + 1] = {0}, lengths[MAX_SEQUENCES], batch_slots[MAX_SEQUENCES];
    for (int s = 0; s < count; s++) {
        starts[s + 1] = batch->tokens += sequences[s].queries;
        lengths[s] = sequences[s].length;
        batch_slots[s] = count - 1 - s;
        batch->max_queries = LT_MAX(batch->max_queries, sequences[s].queries);
    }
    batch->sequences = count;
    batch->query_starts = rig_copy(r, starts, (size_t)(count + 1) * sizeof *starts);
    batch->lengths = rig_copy(r, lengths, (size_t)count * sizeof *lengths);
    batch->batch_slots = rig_copy(r, batch_slots, (size_t)count * sizeof *batch_slots);
    batch->visible = make_visible(r, sequences, count, batch->tokens, window);
}

bool accepts_variant(rig *r, lt_attention_needs needs, variant v) {
    needs.window = v.window > 0;
    needs.soft_cap = v.soft_cap > 0;
    needs.alibi = v.alibi;
    return rig_accepts(r, &needs);
}

/* The slopes of the ALiBi paper, from 1/2 down to 1/256. */
static const float *make_slopes(rig *r, int heads) {
    const float *device = rig_vector(r, (size_t)heads, 0, 1);
    float *slopes = rig_host(r, device);
    for (int h = 0; h < heads; h++)
        slopes[h] = exp2f(-1 - 7 * (float)h / (float)LT_MAX(heads - 1, 1));
    return device;
}

lt_attention_options make_options(rig *r, variant v, int heads, const sequence *sequences, int count,
                                  const lt_visible *visible) {
    lt_attention_options options = {v.window, v.soft_cap, v.alibi ? make_slopes(r, heads) : NULL};
    if (!v.window && !v.alibi && !v.non_causal)
        return options;
    size_t tokens = 0;
    for (int s = 0; s < count; s++)
        tokens += (size_t)sequences[s].queries;
    options.positions = rig_memory(r, tokens * sizeof *options.positions);
    options.shard = shard_of(v);
    int32_t *position = rig_host(r, options.positions);
    lt_visible *seen = rig_host(r, visible);
    for (const sequence *s = sequences; s < sequences + count; s++)
        for (int end = s->length - s->queries + 1; end <= s->length; end++) {
            *position++ = LT_MAX(end - 1, 0);
            seen++->end = lt_shard_length(options.shard, v.non_causal ? s->length : LT_MAX(end, 0));
        }
    return options;
}

void forget_behind_window(rig *r, const lt_attend_paged_args *args) {
    const lt_attention_batch *batch = &args->batch;
    const lt_paged_rows *cache = &args->cache;
    const int32_t *starts = rig_host(r, batch->query_starts), *batch_slots = rig_host(r, batch->batch_slots);
    const int32_t *positions = rig_host(r, args->options.positions);
    size_t row_bytes = (size_t)lt_row_bytes(cache) - sizeof(float) * (size_t)lt_row_scale_count(cache);
    for (int s = 0; s < batch->sequences; s++) {
        if (starts[s] == starts[s + 1])
            continue;
        int32_t *table = rig_host(r, batch->page_tables + (int64_t)batch_slots[s] * batch->table_stride);
        int behind =
            lt_shard_length(args->options.shard,
                            positions[starts[s]] - LT_MIN(args->options.window - 1, positions[starts[s]]));
        for (int row = 0; row < behind; row++)
            memset(rig_host(r, lt_paged_row(cache, table[row / cache->page_size], row % cache->page_size)),
                   0xff, row_bytes);
        for (int page = 0; page < behind / cache->page_size; page++)
            table[page] = page % 2 ? -1 : INT32_MAX / cache->page_size;
    }
}
