/* How sparse attention is divided among blocks, and what a block's warpgroups share.
 *
 * A work tile is one token's list, for as many heads as a block takes. Blocks take work tiles in turn. Those
 * left over after the last full round are split, so that they too fill the GPU. An item is a work tile, or a
 * split of one:
 *
 *     block 0   | work tile 0 | work tile 4 | work tile 8, split 0 |
 *     block 1   | work tile 1 | work tile 5 | work tile 9, split 0 |
 *     block 2   | work tile 2 | work tile 6 | work tile 8, split 1 |
 *     block 3   | work tile 3 | work tile 7 | work tile 9, split 1 |
 *
 * So far nothing depends on the counts. A block reads its item's count and takes an equal share of it. */
#ifndef LT_KERNELS_CUDA_SM90_SPARSE_PLAN_CUH
#define LT_KERNELS_CUDA_SM90_SPARSE_PLAN_CUH

#include "kernels/cuda/sm90/softmax.cuh"
#include "kernels/cuda/sm90/sparse_copy.cuh"

enum {
    LATENT = LT_DS_LATENT,
    WIDTH = LT_DS_LATENT + LT_DS_ROPE,
    TILE_KEYS = 64,
    WIDE_HEADS = 64, /* a narrow block has 16 or 32 */
    MAX_SPLITS = 32,
    STAGES = 2,
    /* Queries and tiles of keys lie in shared memory as slabs: 64 columns of every row. */
    SLABS = WIDTH / LT_LINE_COLUMNS,
    LATENT_SLABS = LATENT / LT_LINE_COLUMNS,
    SLAB_BYTES = TILE_KEYS * LT_LINE_BYTES,
    QK_WARPGROUP_BARRIER = 1,
    PV_WARPGROUP_WARPS = 2 * LT_WARPGROUP_WARPS,
};

/* Tiles hold FP8 rows times this. sparse_rows.cuh gives the reason. */
constexpr float FP8_SHRINK = 0x1p-56f;

struct sparse_call {
    CUtensorMap queries;
    lt_attend_sparse_args args;
    lt_bf16_pages copy;
    float score_scale;  /* from products with a tile's rows to powers of two */
    float output_scale; /* from a tile's rows to true values */
    int page_shift;
    unsigned block_heads, whole_work_tiles, items;
    lt_divisor token_work_tiles; /* for each token */
    lt_divisor split_work_tiles, splits;
    lt_bf16 *split_outputs; /* [splits][split_work_tiles][block_heads][LATENT], each normalised */
    float *split_lse;       /* [splits][split_work_tiles][block_heads] */
};

struct work_tile {
    int token, first_head, heads;
};

LT_DEVICE work_tile work_tile_at(const sparse_call &call, unsigned index) {
    int token = call.token_work_tiles.divide(index);
    int first_head = (index - token * call.token_work_tiles.value) * call.block_heads;
    return {token, first_head, min(call.args.shape.heads - first_head, (int)call.block_heads)};
}

LT_DEVICE int split_of(const sparse_call &call, unsigned item) {
    return item < call.whole_work_tiles ? 0 : call.split_work_tiles.divide(item - call.whole_work_tiles);
}

LT_DEVICE work_tile work_tile_of(const sparse_call &call, unsigned item) {
    return work_tile_at(call, item - split_of(call, item) * call.split_work_tiles.value);
}

/* An empty list has one tile, all masked, so that its output is written like any other. */
LT_DEVICE unsigned tiles_for(int count) {
    return max((count + TILE_KEYS - 1u) / TILE_KEYS, 1u);
}

/* The tiles of each split but the last. A short list leaves some splits without any. */
LT_DEVICE unsigned split_tiles(const sparse_call &call, int count) {
    return call.splits.divide(tiles_for(count) - 1) + 1;
}

/* What is left of an item's list. */
struct list_share {
    const int32_t *slots;
    int entries; /* before the count, though they may belong to later splits */
    int tiles;

    /* The slot of a key of the next tile, or -1. */
    __device__ int slot(int key) const {
        return key < entries ? __ldca(slots + key) : -1;
    }

    __device__ void advance() {
        slots += TILE_KEYS;
        entries -= TILE_KEYS;
        tiles--;
    }
};

/* Walks the block's items. The lanes of a warp read the counts of 32 at once. */
struct item_walk {
    unsigned item = blockIdx.x, round = 0;
    int counts = 0;

    /* Called by whole warps, once for each item. A share without tiles ends the block's work. */
    __device__ list_share share(const sparse_call &call) {
        if (item >= call.items)
            return {};
        if (unsigned later = item + threadIdx.x % LT_WARP * gridDim.x;
            round % LT_WARP == 0 && later < call.items)
            counts = call.args.counts[work_tile_of(call, later).token];
        int count = __shfl_sync(LT_ALL_LANES, counts, round % LT_WARP);
        int each = item < call.whole_work_tiles ? tiles_for(count) : split_tiles(call, count);
        int first = split_of(call, item) * each;
        return {call.args.slots + (int64_t)work_tile_of(call, item).token * call.args.k + first * TILE_KEYS,
                count - first * TILE_KEYS, max(0, min(each, (int)tiles_for(count) - first))};
    }

    __device__ void advance() {
        item += gridDim.x;
        round++;
    }
};

struct results {
    lt_bf16 *output; /* [heads][LATENT] */
    float *lse;      /* [heads], or NULL */
    int heads;
};

LT_DEVICE results final_results(const sparse_call &call, work_tile of) {
    const lt_attend_sparse_args &args = call.args;
    return {(lt_bf16 *)args.output.data + of.token * args.output.stride + of.first_head * LATENT,
            args.lse ? args.lse + (int64_t)of.token * args.shape.heads + of.first_head : NULL, of.heads};
}

LT_DEVICE results results_of(const sparse_call &call, unsigned item) {
    work_tile own = work_tile_of(call, item);
    if (item < call.whole_work_tiles)
        return final_results(call, own);
    unsigned row = (item - call.whole_work_tiles) * call.block_heads;
    return {call.split_outputs + row * LATENT, call.split_lse + row, own.heads};
}

/* A block's shared memory. */

template <int heads> struct sparse_shared {
    char stages[STAGES][SLABS][SLAB_BYTES];
    char queries[SLABS][heads * LT_LINE_BYTES];
    char staging[PV_WARPGROUP_WARPS][LT_ATOM_BYTES]; /* for a wide block's output */
    float exchange[LT_WARPGROUP_WARPS][heads];       /* between the warps that attend */
    lt_barrier queries_loaded, loaded[STAGES], weighed[STAGES], spent[STAGES];
};

typedef lt_ring<STAGES> stage_ring;

/* Once a tile is scored, its weights replace its last slab, the rotated columns: [heads][TILE_KEYS]. */
template <int heads> LT_DEVICE uint32_t weights_address(const sparse_shared<heads> &shared, int stage) {
    return lt_shared_address(shared.stages[stage][LATENT_SLABS]);
}

/* Brings the start of an item into the L2 cache. Called by one warp. */
LT_DEVICE void prefetch_item(const sparse_call &call, unsigned item) {
    if (item >= call.items || split_of(call, item))
        return;
    const lt_attend_sparse_args &args = call.args;
    work_tile own = work_tile_of(call, item);
    int entries = item < call.whole_work_tiles ? min(args.k, 4 * TILE_KEYS) : args.k;
    lt_prefetch_to_l2(args.counts + own.token);
    for (int entry = threadIdx.x % LT_WARP * 16; entry < entries; entry += LT_WARP * 16)
        lt_prefetch_to_l2(args.slots + (int64_t)own.token * args.k + entry);
    if (lt_elect())
        lt_prefetch_bytes((const lt_bf16 *)args.queries.data + own.token * args.queries.stride +
                              own.first_head * WIDTH,
                          own.heads * WIDTH * sizeof(lt_bf16));
}

/* The scoring warpgroup calls this after each tile. */
LT_DEVICE void prefetch_next_item(const sparse_call &call, unsigned item, const list_share &left) {
    if (left.tiles == 3 && lt_warp_index() == 1)
        prefetch_item(call, item + gridDim.x);
}

/* The scoring warpgroup calls this once it has done with the queries before. Spare heads are zeros. */
template <int heads>
LT_DEVICE void load_queries(const sparse_call &call, sparse_shared<heads> &shared, unsigned item) {
    if (lt_warp_index() != 0 || !lt_elect())
        return;
    work_tile own = work_tile_of(call, item);
    lt_arrive_expecting(&shared.queries_loaded, sizeof shared.queries);
    lt_load_box(lt_shared_address(shared.queries), &call.queries, &shared.queries_loaded, 0, own.first_head,
                0, own.token);
}

/* Calls multiply(queries, keys, accumulate) for every 16 columns of a tile, once it is there. The
 * fence is here and not in the loader, where it would wait for the next tile's loads. */
template <int heads, typename Multiply>
LT_DEVICE void start_scores(sparse_shared<heads> &shared, stage_ring ring, Multiply multiply) {
    uint64_t queries = lt_matrix(lt_shared_address(shared.queries), LT_ATOM_BYTES);
    uint64_t keys = lt_matrix(lt_shared_address(shared.stages[ring.index]), LT_ATOM_BYTES);
    lt_wait(&shared.loaded[ring.index], ring.parity);
    lt_fence_async();
    lt_wgmma_begin();
#pragma unroll
    for (int step = 0; step < WIDTH / 16; step++)
        multiply(lt_matrix_at(queries, step / 4 * sizeof shared.queries[0] + step % 4 * 32),
                 lt_matrix_at(keys, step / 4 * SLAB_BYTES + step % 4 * 32), step > 0);
    lt_wgmma_commit();
}

LT_DEVICE void arrive_as_warp(lt_barrier *barrier) {
    __syncwarp();
    if (lt_elect())
        lt_arrive(barrier);
}

#endif
