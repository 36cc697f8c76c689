/* Absorbed MLA over lists of slots. docs/internals/sparse-kernels.md has the reasoning. */
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/sparse_narrow.cuh"
#include "kernels/cuda/sm90/sparse_rows.cuh"
#include "kernels/cuda/sm90/sparse_wide.cuh"

/* The QK warpgroup comes first in a block, then the loader, and then any PV warpgroups. */
template <int heads> struct block_shape {
    static constexpr bool WIDE = heads == WIDE_HEADS;
    static constexpr int LOADERS = (WIDE ? 1 : 2) * LT_WARPGROUP, PV_WARPGROUPS = WIDE ? 2 * LT_WARPGROUP : 0;
    static constexpr int THREADS = LT_WARPGROUP + LOADERS + PV_WARPGROUPS;
};

/* Work that needs no input, unless pages are being copied, and so overlaps the kernel before. */
template <int heads> LT_DEVICE void prepare(const sparse_call &call, sparse_shared<heads> &shared) {
    typedef block_shape<heads> shape;
    if (threadIdx.x == 0) {
        if (call.copy.capacity)
            lt_wait_for_inputs();
        int loaders = loaded_format(call) == LT_ROWS_PLAIN ? shape::LOADERS : shape::LOADERS / LT_WARP;
        lt_barrier_init(&shared.queries_loaded, 1);
        for (int stage = 0; stage < STAGES; stage++) {
            lt_barrier_init(&shared.loaded[stage], loaders);
            lt_barrier_init(&shared.weighed[stage], LT_WARPGROUP_WARPS);
            lt_barrier_init(&shared.spent[stage],
                            shape::WIDE ? shape::PV_WARPGROUPS / LT_WARP : LT_WARPGROUP_WARPS);
        }
        lt_publish_barriers();
        lt_prefetch_map(&call.queries);
    }
    if (lt_warp_index() == 1)
        prefetch_item(call, blockIdx.x);
    __syncthreads();
}

template <int heads> LT_DEVICE void run_qk_warpgroup(const sparse_call &call, sparse_shared<heads> &shared) {
    stage_ring ring;
    for (item_walk walk; walk.item < call.items; walk.advance()) {
        load_queries(call, shared, walk.item);
        list_share share = walk.share(call);
        lt_wait(&shared.queries_loaded, walk.round % 2);
        if (!share.tiles)
            return;
        score_item(call, shared, ring, walk.item, share);
    }
}

/* Grid: at most one block for each multiprocessor. */
template <int heads>
static __global__ __launch_bounds__(block_shape<heads>::THREADS,
                                    1) void attend_sparse(const __grid_constant__ sparse_call call) {
    extern __shared__ __align__(LT_ATOM_BYTES) char shared_memory[];
    sparse_shared<heads> &shared = *(sparse_shared<heads> *)shared_memory;
    typedef block_shape<heads> shape;
    int warpgroup = lt_warp_index() / LT_WARPGROUP_WARPS;
    prepare(call, shared);
    lt_wait_for_inputs();
    lt_let_next_start(); /* only now, because merge_splits reads the counts before it waits */
    if constexpr (shape::WIDE) {
        if (warpgroup == 0) {
            lt_give_registers<64>();
            run_qk_warpgroup(call, shared);
        } else if (warpgroup == 1) {
            run_loader<shape::LOADERS>(call, shared);
        } else {
            lt_take_registers<160>();
            run_pv_warpgroup(call, shared, warpgroup - 2);
        }
    } else if (warpgroup == 0) {
        lt_take_registers<232>();
        run_qk_warpgroup(call, shared);
    } else {
        lt_give_registers<136>();
        run_loader<shape::LOADERS>(call, shared);
    }
}

/* Merging. Whatever the number of splits, a thread loads 32 pairs of columns at once. */

enum { MERGE_THREADS = 256, MERGE_PAIRS = 32, ROW_PAIRS = LATENT / 2 };

/* Lane i gives split i's LSE and gets its weight. Returns the LSE of the whole. */
LT_DEVICE float weigh_splits(float lse, float *weight) {
    float base = lt_warp_max(fmaxf(lse, LT_NO_SCORE)), own = __expf(lse - base), total = lt_warp_sum(own);
    *weight = total == 0 ? 0 : __fdividef(own, total);
    return base + __logf(total);
}

/* Merges up to `most` splits. Grid: (groups of heads, split work tiles). */
template <int most>
static __global__ __launch_bounds__(MERGE_THREADS,
                                    2) void merge_splits(const __grid_constant__ sparse_call call) {
    constexpr int PAIRS = MERGE_PAIRS / most, ROW_WARPS = ROW_PAIRS / PAIRS / LT_WARP;
    int lane = threadIdx.x % LT_WARP, warp = (blockIdx.x * MERGE_THREADS + threadIdx.x) / LT_WARP;
    int head = warp / ROW_WARPS, first = warp % ROW_WARPS * PAIRS * LT_WARP + lane;
    work_tile own = work_tile_at(call, call.whole_work_tiles + blockIdx.y);
    results to = final_results(call, own);
    int count = call.args.counts[own.token];
    int splits = (tiles_for(count) - 1) / split_tiles(call, count) + 1;
    unsigned row = blockIdx.y * call.block_heads + head,
             split_rows = call.split_work_tiles.value * call.block_heads;
    lt_let_next_start();
    lt_wait_for_inputs();
    if (head >= own.heads)
        return;
    float lse = lane < splits ? __ldcg(call.split_lse + lane * split_rows + row) : -INFINITY, weight;
    uint32_t pairs[most][PAIRS];
#pragma unroll
    for (int split = 0; split < most; split++) {
        const uint32_t *from =
            (const uint32_t *)call.split_outputs + (split * split_rows + row) * ROW_PAIRS + first;
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            pairs[split][i] = split < splits ? __ldcg(from + i * LT_WARP) : 0;
    }
    lse = weigh_splits(lse, &weight);
    if (to.lse && first == 0)
        to.lse[head] = lse;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        float2 sum = {};
#pragma unroll
        for (int split = 0; split < most; split++) {
            float2 pair = lt_unpack_bf16(pairs[split][i]);
            float factor = __shfl_sync(LT_ALL_LANES, weight, split);
            sum = {sum.x + factor * pair.x, sum.y + factor * pair.y};
        }
        ((uint32_t *)to.output)[head * ROW_PAIRS + first + i * LT_WARP] = lt_pack_bf16(sum.x, sum.y);
    }
}

/* Launching. */

/* A wide block is the faster for each head, but takes longer to fetch its queries and to write its output.
 * So narrow blocks also serve many heads, while none of them gets more than a few tiles. */
static int choose_block_heads(const lt_device *device, const lt_attend_sparse_args &args) {
    auto suits = [&](int heads, int most_tiles) {
        int64_t tiles = args.tokens * lt_ceil_div(args.shape.heads, heads) * lt_ceil_div(args.k, TILE_KEYS);
        return args.shape.heads <= heads ||
               (!device->batch_invariant && tiles <= most_tiles * device->processors);
    };
    return suits(16, 1) ? 16 : suits(32, 4) ? 32 : WIDE_HEADS;
}

static void divide_work(const lt_device *device, sparse_call *call) {
    const lt_attend_sparse_args &args = call->args;
    unsigned processors = device->processors;
    call->block_heads = choose_block_heads(device, args);
    call->token_work_tiles = lt_divisor_of(lt_blocks_for(args.shape.heads, call->block_heads));
    unsigned work_tiles = args.tokens * call->token_work_tiles.value, left_over = work_tiles % processors;
    unsigned most = LT_MIN(lt_blocks_for(args.k, TILE_KEYS), MAX_SPLITS);
    call->splits =
        lt_divisor_of(left_over && !device->batch_invariant ? LT_MIN(processors / left_over, most) : 1);
    call->split_work_tiles = lt_divisor_of(call->splits.value > 1 ? left_over : 0);
    call->whole_work_tiles = work_tiles - call->split_work_tiles.value;
    call->items = call->whole_work_tiles + call->split_work_tiles.value * call->splits.value;
}

static bool describe_queries(lt_device *device, sparse_call *call) {
    const lt_attend_sparse_args &args = call->args;
    lt_cuda_tensor tensor = {args.queries.data,
                             4,
                             {LT_LINE_COLUMNS, (uint64_t)args.shape.heads, SLABS, (uint64_t)args.tokens},
                             {WIDTH * sizeof(lt_bf16), LT_LINE_BYTES, args.queries.stride * sizeof(lt_bf16)},
                             {LT_LINE_COLUMNS, call->block_heads, SLABS, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, &call->queries);
}

template <int heads> static void launch_attention(lt_device *device, const sparse_call &call) {
    unsigned blocks = LT_MIN(call.items, (unsigned)device->processors);
    lt_launch(device, attend_sparse<heads>,
              {blocks, block_shape<heads>::THREADS, sizeof(sparse_shared<heads>)}, call);
}

template <int most> static void launch_merge(lt_device *device, const sparse_call &call) {
    unsigned blocks = call.block_heads * ROW_PAIRS * most / (MERGE_THREADS * MERGE_PAIRS);
    lt_launch(device, merge_splits<most>, {dim3(blocks, call.split_work_tiles.value), MERGE_THREADS}, call);
}

static void launch(lt_device *device, const sparse_call &call) {
    if (call.block_heads == 16)
        launch_attention<16>(device, call);
    else if (call.block_heads == 32)
        launch_attention<32>(device, call);
    else
        launch_attention<WIDE_HEADS>(device, call);

    if (call.splits.value <= 4)
        launch_merge<4>(device, call);
    else if (call.splits.value <= 8)
        launch_merge<8>(device, call);
    else if (call.splits.value <= 16)
        launch_merge<16>(device, call);
    else
        launch_merge<MAX_SPLITS>(device, call);
}

static float output_scale_for(const lt_paged_rows &cache) {
    if (cache.format == LT_ROWS_PLAIN)
        return 1;
    return (cache.format == LT_ROWS_FP8 ? cache.scales.keys : 1) / FP8_SHRINK;
}

/* Whether the time saved on the tiles would be well above that of the largest copy. */
static bool copy_pays(const sparse_call &call) {
    constexpr int64_t LEAST_TILES = 10000;
    const lt_attend_sparse_args &args = call.args;
    int64_t tiles = (int64_t)args.tokens * call.token_work_tiles.value * lt_ceil_div(args.k, TILE_KEYS);
    return args.cache.format != LT_ROWS_PLAIN && call.block_heads == WIDE_HEADS && tiles >= LEAST_TILES;
}

void lt_hopper_attend_sparse(lt_exec exec, const lt_attend_sparse_args *args) {
    if (!args->tokens)
        return;
    sparse_call call = {};
    call.args = *args;
    call.output_scale = output_scale_for(args->cache);
    call.score_scale = args->scale * LT_LOG2_E * call.output_scale;
    call.page_shift = __builtin_ctz(args->cache.page_size);
    divide_work(exec.device, &call);
    size_t split_rows = (size_t)(call.items - call.whole_work_tiles) * call.block_heads;
    call.split_outputs = (lt_bf16 *)lt_scratch_take(&exec, split_rows * LATENT * sizeof(lt_bf16));
    call.split_lse = (float *)lt_scratch_take(&exec, split_rows * sizeof(float));
    if (copy_pays(call) && !exec.device->batch_invariant)
        call.copy = lt_copy_listed_pages(exec, *args, 1 / call.output_scale);
    if (describe_queries(exec.device, &call))
        launch(exec.device, call);
}
