/* DeepSeek Sparse Attention: an indexer scores every visible position for each query, the best k are kept,
 * and attention reads those rows alone. All of it stays on the device.
 *
 *     index_scores -> top_k -> compact -> attend_sparse (kernels/attention.h) */
#ifndef LT_KERNELS_SPARSE_H
#define LT_KERNELS_SPARSE_H

#include "kernels/attention.h"

/* scores[t][p] = the sum over heads of weights[t][h] * max(queries[t][h] . keys[p], 0), for each position p
 * that query t sees. Other scores may be overwritten with anything. Against LT_ROWS_FP8_SCALED, each head's
 * query is first rounded to that format too, as in DeepSeek's own kernels. */
typedef struct lt_index_scores_args {
    lt_attention_batch batch;
    int first_token, tokens; /* the part of the batch to score: row 0 of `scores` is first_token's */
    int heads;
    lt_rows queries; /* [batch.tokens][heads][keys.width] */
    lt_rows weights; /* fp32 [batch.tokens][heads] */
    lt_paged_rows keys;
    lt_rows scores; /* fp32; the stride is a multiple of 256, and no length exceeds it */
} lt_index_scores_args;

/* Orders scores as integers: -0 equals +0, and NaN is below all else. */
LT_INLINE uint32_t lt_score_rank(float score) {
    uint32_t bits = lt_float_bits(score + 0.0f);
    return score != score ? 0 : bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

/* The k best positions that each query sees, exactly; of equals, the lower. They come in rising order,
 * followed by -1 if there are fewer. */
typedef struct lt_top_k_args {
    int tokens, k;
    const lt_visible *visible; /* [tokens], read as a batch's arrays are */
    lt_rows scores;            /* as above */
    int32_t *positions;        /* [tokens][k] */
    /* Unless `counts` is NULL, the positions then become slots where they are, as `compact` would make them
     * on a rank that has all rows. The -1s stay. */
    struct {
        lt_attention_batch batch;
        int first_token, page_size; /* row 0 is that token of the batch */
        int32_t *counts;            /* [tokens] */
    } slots;
} lt_top_k_args;

/* That last step, for row t. */
LT_INLINE void lt_make_slots(const lt_top_k_args *args, int t) {
    const lt_attention_batch *batch = &args->slots.batch;
    int s = 0, count = 0, size = args->slots.page_size;
    if (!args->slots.counts)
        return;
    while (batch->query_starts[s + 1] <= args->slots.first_token + t)
        s++;
    const int32_t *pages = batch->page_tables + (int64_t)batch->batch_slots[s] * batch->table_stride;
    for (int32_t *list = args->positions + (int64_t)t * args->k; count < args->k && list[count] >= 0; count++)
        list[count] = pages[list[count] / size] * size + list[count] % size;
    args->slots.counts[t] = count;
}

/* Turns the positions that the shard owns into slots, and packs them at the front in the same order. Slots
 * past a token's count are left as they were. */
typedef struct lt_compact_args {
    lt_attention_batch batch;
    int k, page_size;
    lt_shard shard;
    const int32_t *positions; /* [tokens][k] */
    int32_t *slots;           /* [tokens][k] */
    int32_t *counts;          /* [tokens] */
} lt_compact_args;

#endif
