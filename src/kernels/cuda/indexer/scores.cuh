/* What the indexer's scoring kernels share.
 *
 * Lengths are known on the device only, so a first kernel plans. It joins neighbouring queries of a sequence
 * into groups, which meet each key together, lays all groups' tiles of keys end to end, and cuts that line
 * into one equal share for each block. It also rounds the queries, and pads their heads with zeros. With few
 * tokens, each scoring block instead finds its own share while the kernel before still runs. */
#ifndef LT_KERNELS_CUDA_INDEXER_SCORES_CUH
#define LT_KERNELS_CUDA_INDEXER_SCORES_CUH

#include "kernels/cuda/attention/batch.cuh"
#include "kernels/cuda/narrow.cuh"
#include "kernels/sparse.h"

enum {
    LT_INDEX_TILE = 128 /* keys */,
    LT_INDEX_WIDTH = 128 /* of the keys that tensor cores take */,
    LT_INDEX_FEW_TOKENS = LT_WARP
};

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
    int2 *shares; /* [blocks]: the first split, and the one after the last; NULL if blocks find their own */
    lt_index_split *splits;
    lt_attention_batch batch;
    int first_token; /* of the batch */
};

/* A scoring kernel, and the work that it wants. */
struct lt_index_kernel {
    lt_dtype query_dtype;
    int heads, group, blocks;
    void (*launch)(lt_device *device, const lt_index_work &work);
    bool plans_few; /* it calls lt_await_splits */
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

/* Planning. Costs are in tiles of a group that is at most half full. */

enum { LT_INDEX_FULL_TILE_COST = 2, LT_INDEX_START_COST = 2 };

LT_DEVICE int lt_tile_cost(const lt_index_work &work, const lt_index_split &group) {
    return 2 * group.tokens > work.group ? LT_INDEX_FULL_TILE_COST : 1;
}

LT_DEVICE int lt_group_cost(const lt_index_work &work, const lt_index_split &group) {
    int tiles = (group.end - group.first + LT_INDEX_TILE - 1) / LT_INDEX_TILE;
    return tiles ? LT_INDEX_START_COST + tiles * lt_tile_cost(work, group) : 0;
}

/* The group that `token` leads, with all the keys that any member sees. Other tokens get one without keys. */
LT_DEVICE lt_index_split lt_group_led_by(const lt_index_work &work, int token) {
    if (token >= work.tokens)
        return {};
    const lt_attention_batch &batch = work.batch;
    int sequence = lt_sequence_of(batch, work.first_token + token);
    int start = max(batch.query_starts[sequence] - work.first_token, 0);
    int stop = min(batch.query_starts[sequence + 1] - work.first_token, work.tokens);
    if ((token - start) % work.group)
        return {};
    int tokens = min(stop - token, work.group);
    const lt_visible *visible = batch.visible + work.first_token + token;
    return {token, tokens, visible[0].first / LT_INDEX_TILE * LT_INDEX_TILE, visible[tokens - 1].end,
            lt_pages_of(batch, sequence)};
}

/* The keys of a group that `quota` pays for after `spent`. They may be none. */
LT_DEVICE lt_index_split lt_part_of_group(const lt_index_work &work, const lt_index_split &group, int spent,
                                          int quota) {
    auto position_after = [&](int cost) {
        int64_t tiles = max(cost - LT_INDEX_START_COST, 0) / lt_tile_cost(work, group);
        return (int)min(group.first + tiles * LT_INDEX_TILE, (int64_t)group.end);
    };
    return {group.token, group.tokens, position_after(spent), position_after(spent + quota), group.pages};
}

/* A block's share. */
struct lt_index_splits {
    const lt_index_split *first, *end;

    template <typename Score> __device__ void for_each(Score score) const {
        for (const lt_index_split *split = first; split < end; split++)
            score(lt_index_split(*split));
    }
};

/* For a kernel that leaves all planning to the first. */
template <typename Score> LT_DEVICE void lt_for_each_split(const lt_index_work &work, Score score) {
    int2 share = work.shares[blockIdx.x];
    for (int i = share.x; i < share.y; i++)
        score(lt_index_split(work.splits[i]));
}

/* Asks for a split's first keys, as many as the L2 cache surely has room for. The kernel before may yet write
 * them, but that cache stays coherent. */
LT_DEVICE void lt_prefetch_keys(const lt_index_work &work, const lt_index_split &split) {
    constexpr int ALL_BLOCKS_BYTES = 16 << 20;
    const lt_paged_rows &keys = work.keys;
    int run = min(keys.page_size, 64), pitch = lt_row_pitch(&keys),
        scale_bytes = keys.format == LT_ROWS_PLAIN ? 0 : 4;
    int position = split.first + threadIdx.x * run;
    if (run < 4 || position >= min(split.end, split.first + ALL_BLOCKS_BYTES / work.blocks / pitch))
        return;
    int page = split.pages[position >> (__ffs(keys.page_size) - 1)], row = position & (keys.page_size - 1);
    lt_prefetch_bytes(lt_paged_row(&keys, page, row), run * pitch);
    if (scale_bytes)
        lt_prefetch_bytes(lt_key_scale_at(&keys, page, row), run * scale_bytes);
}

/* The whole block calls this in place of lt_wait_for_inputs. */
LT_DEVICE lt_index_splits lt_await_splits(const lt_index_work &work) {
    __shared__ lt_index_split own[LT_INDEX_FEW_TOKENS];
    if (work.shares) {
        lt_wait_for_inputs();
        int2 share = work.shares[blockIdx.x];
        return {work.splits + share.x, work.splits + share.y};
    }
    bool has_keys = false;
    if (threadIdx.x < LT_WARP) {
        lt_index_split group = lt_group_led_by(work, threadIdx.x);
        int cost = lt_group_cost(work, group), before = 0;
        for (int token = 0; token < work.tokens; token++) {
            int other = __shfl_sync(LT_ALL_LANES, cost, token);
            before += token < threadIdx.x ? other : 0;
        }
        int quota = (__reduce_add_sync(LT_ALL_LANES, cost) + work.blocks - 1) / work.blocks;
        lt_index_split split = lt_part_of_group(work, group, blockIdx.x * quota - before, quota);
        has_keys = split.first < split.end;
        unsigned earlier = __ballot_sync(LT_ALL_LANES, has_keys) & ((1u << threadIdx.x) - 1);
        if (has_keys)
            own[__popc(earlier)] = split;
    }
    int count = __syncthreads_count(has_keys);
    if (count)
        lt_prefetch_keys(work, own[0]);
    lt_wait_for_inputs();
    return {own, own + count};
}

#endif
