/* What the indexer's scoring kernels share.
 *
 * Lengths are known on the device only, so a first kernel plans. It joins neighbouring queries of a sequence
 * into groups, which meet each key together, lays all groups' tiles of keys end to end, and cuts that line
 * into one equal share for each block. It also rounds the queries, and pads their heads with zeros. */
#ifndef LT_KERNELS_CUDA_INDEX_SCORES_CUH
#define LT_KERNELS_CUDA_INDEX_SCORES_CUH

#include "kernels/cuda/common.cuh"
#include "kernels/sparse.h"

enum { LT_INDEX_TILE = 128 /* keys */, LT_INDEX_WIDTH = 128 /* of the keys that tensor cores take */ };

/* A group of queries and a run of their keys. `first` is a multiple of LT_INDEX_TILE. */
struct lt_index_piece {
    int token, tokens;
    int first, end;
    const int32_t *pages;
};

struct lt_index_work {
    int tokens, heads; /* with the padding */
    int group;         /* the most queries in one */
    lt_rows queries;   /* [tokens * heads][keys.width], without gaps */
    float *weights;    /* [tokens][heads], times the scales of FP8 queries */
    lt_paged_rows keys;
    lt_rows scores;
    int blocks;
    int2 *shares; /* [blocks]: the first piece, and the one after the last */
    lt_index_piece *pieces;
};

/* A scoring kernel, and the work that it wants. */
struct lt_index_kernel {
    lt_dtype query_dtype;
    int heads, group, blocks;
    void (*launch)(lt_device *device, const lt_index_work &work);
};

/* Each has no `launch` if it does not suit. */
lt_index_kernel lt_index_wgmma_kernel(const lt_device *device, const lt_index_scores_args &args);
lt_index_kernel lt_index_mma_kernel(const lt_device *device, const lt_index_scores_args &args);

template <typename Score> LT_DEVICE void lt_for_each_piece(const lt_index_work &work, Score score) {
    int2 share = work.shares[blockIdx.x];
    for (int i = share.x; i < share.y; i++)
        score(lt_index_piece(work.pieces[i]));
}

/* The last index of a rising array whose element is at most `value`, as the first one is. */
LT_DEVICE int lt_last_not_above(const int32_t *rising, int count, int value) {
    int low = 0;
    while (count > 1) {
        int half = count / 2;
        low += rising[low + half] <= value ? half : 0;
        count -= half;
    }
    return low;
}

LT_DEVICE int lt_sequence_of(const lt_attention_batch &batch, int token) {
    return lt_last_not_above(batch.query_starts, batch.sequences, token);
}

LT_DEVICE const int32_t *lt_pages_of(const lt_attention_batch &batch, int sequence) {
    return batch.page_tables + (int64_t)batch.seats[sequence] * batch.table_stride;
}

#endif
