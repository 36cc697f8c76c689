#include "kernels/ref/ref.h"

enum { MAX_KEY_DIM = 512 };

static const int32_t *page_table_of(const lt_attention_batch *batch, int token) {
    int s = 0;
    while (batch->query_starts[s + 1] <= token)
        s++;
    return batch->page_tables + (int64_t)batch->batch_slots[s] * batch->table_stride;
}

/* One head's query, as it meets the keys. */
static void read_query(const lt_index_scores_args *args, int t, int head, float *query) {
    int dim = args->keys.width;
    for (int i = 0; i < dim; i++)
        query[i] = lt_ref_get(args->queries, t, (int64_t)head * dim + i);
    float scale = lt_key_scale(lt_ref_largest_magnitude(query, dim));
    for (int i = 0; i < dim && args->keys.format == LT_ROWS_FP8_SCALED; i++)
        query[i] = lt_from_e4m3(lt_to_e4m3(query[i] / scale)) * scale;
}

void lt_ref_index_scores(lt_exec exec, const lt_index_scores_args *args) {
    (void)exec;
    const lt_paged_rows *keys = &args->keys;
    for (int t = args->first_token; t < args->first_token + args->tokens; t++) {
        const int32_t *pages = page_table_of(&args->batch, t);
        float *scores = lt_row(args->scores, t - args->first_token), query[MAX_KEY_DIM] = {0};
        for (int head = 0; head < args->heads; head++) {
            read_query(args, t, head, query);
            for (int p = args->batch.visible[t].first; p < args->batch.visible[t].end; p++) {
                double dot = 0;
                for (int i = 0; i < keys->width; i++)
                    dot += (double)query[i] *
                           lt_row_element(keys, pages[p / keys->page_size], p % keys->page_size, i);
                scores[p] =
                    (float)((head ? scores[p] : 0) + lt_ref_get(args->weights, t, head) * fmax(dot, 0));
            }
        }
    }
}

static int count_above(const float *scores, lt_visible visible, uint32_t rank) {
    int count = 0;
    for (int p = visible.first; p < visible.end; p++)
        count += lt_score_rank(scores[p]) > rank;
    return count;
}

void lt_ref_top_k(lt_exec exec, const lt_top_k_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++) {
        const float *scores = lt_row(args->scores, t);
        lt_visible visible = args->visible[t];
        uint32_t cut = 0; /* becomes the lowest rank with fewer than k above it */
        for (uint32_t high = UINT32_MAX; cut < high;) {
            uint32_t middle = cut + (high - cut) / 2;
            if (count_above(scores, visible, middle) < args->k)
                high = middle;
            else
                cut = middle + 1;
        }
        int32_t *positions = args->positions + (int64_t)t * args->k;
        int count = 0, ties = args->k - count_above(scores, visible, cut);
        for (int p = visible.first; p < visible.end; p++)
            if (lt_score_rank(scores[p]) > cut || (lt_score_rank(scores[p]) == cut && ties-- > 0))
                positions[count++] = p;
        while (count < args->k)
            positions[count++] = -1;
        lt_make_slots(args, t);
    }
}

void lt_ref_compact(lt_exec exec, const lt_compact_args *args) {
    (void)exec;
    for (int t = 0; t < args->batch.tokens; t++) {
        const int32_t *pages = page_table_of(&args->batch, t);
        int64_t list = (int64_t)t * args->k;
        args->counts[t] = 0;
        for (int i = 0; i < args->k; i++) {
            int row = lt_shard_row(args->shard, args->positions[list + i]);
            if (row >= 0)
                args->slots[list + args->counts[t]++] =
                    pages[row / args->page_size] * args->page_size + row % args->page_size;
        }
    }
}
