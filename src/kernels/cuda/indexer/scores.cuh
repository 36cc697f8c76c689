/* What the indexer's scoring kernels share.
 *
 * Lengths are known on the device only, so a first kernel plans. It joins neighbouring queries of a sequence
 * into groups, which meet each key together, lays all groups' tiles of keys end to end, and cuts that line
 * into one equal share for each block. It also rounds the queries, and pads their heads with zeros. */
#ifndef LT_KERNELS_CUDA_INDEXER_SCORES_CUH
#define LT_KERNELS_CUDA_INDEXER_SCORES_CUH

#include "kernels/cuda/narrow.cuh"
#include "kernels/sparse.h"

enum { LT_INDEX_TILE = 128 /* keys */, LT_INDEX_WIDTH = 128 /* of the keys that tensor cores take */ };

/* A group of queries and a run of their keys. `first` is a multiple of LT_INDEX_TILE. */
struct lt_index_split {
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
    int2 *shares; /* [blocks]: the first split, and the one after the last */
    lt_index_split *splits;
};

/* A scoring kernel, and the work that it wants. */
struct lt_index_kernel {
    lt_dtype query_dtype;
    int heads, group, blocks;
    void (*launch)(lt_device *device, const lt_index_work &work);
};

/* The scoring kernels. One that does not suit the arguments has no `launch`. */
lt_index_kernel lt_index_wgmma_kernel(const lt_device *device, const lt_index_scores_args &args);
lt_index_kernel lt_index_prompt_kernel(const lt_device *device, const lt_index_scores_args &args);
lt_index_kernel lt_index_mma_kernel(const lt_device *device, const lt_index_scores_args &args);

/* Whether products in bf16 are exact. Queries that meet FP8 keys are e4m3 whatever their type was. */
static inline bool lt_index_fits_bf16(const lt_index_scores_args &args) {
    return args.keys.width == LT_INDEX_WIDTH &&
           (args.keys.format == LT_ROWS_FP8_SCALED ||
            ((args.keys.dtype == LT_BF16 || args.keys.format == LT_ROWS_MXFP4) &&
             args.queries.dtype == LT_BF16));
}

/* Eight e4m3 as bf16. */
LT_DEVICE uint4 lt_dequantize_keys(uint2 bytes) {
    return {lt_dequantize_e4m3_pair(bytes.x, 0), lt_dequantize_e4m3_pair(bytes.x, 1),
            lt_dequantize_e4m3_pair(bytes.y, 0), lt_dequantize_e4m3_pair(bytes.y, 1)};
}

/* Eight e2m1 under an e8m0 scale. */
LT_DEVICE uint4 lt_dequantize_keys(uint32_t codes, uint32_t scale_byte) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = lt_scale_e2m1_pair(codes, i, lt_e8m0_twice(scale_byte & 0xff));
    return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410),
            __byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)};
}

/* The four scales of an MXFP4 key. */
LT_DEVICE uint32_t lt_key_scale_bytes(const lt_paged_rows &cache, int page, int row) {
    return ((const uint32_t *)lt_paged_row(&cache, page, cache.page_size))[row];
}

template <typename Score> LT_DEVICE void lt_for_each_split(const lt_index_work &work, Score score) {
    int2 share = work.shares[blockIdx.x];
    for (int i = share.x; i < share.y; i++)
        score(lt_index_split(work.splits[i]));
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
    return batch.page_tables + (int64_t)batch.batch_slots[sequence] * batch.table_stride;
}

#endif
