/* The indexer's scores on the tensor cores of sm_80. A warp reads 16 or 32 keys straight into registers, as
 * the rows of a product whose columns are a group's heads. A lane's 8 neighbouring elements are not the ones
 * that lt_mma expects of it, which is harmless because queries are read in the same order. */
#include "kernels/cuda/indexer/scores.cuh"

enum {
    RUNS = LT_INDEX_WIDTH / 32, /* of 32 elements, 8 for each lane of a quad */
    MAX_COLUMNS = 128,
    QUERY_VECTORS = LT_INDEX_WIDTH / 8, /* of 16 bytes */
    QUERY_PITCH = QUERY_VECTORS + 4,    /* spreads the banks */
};

/* A warp has 8 keys for each of its lanes' keys. Two end a tile sooner, and four read the queries less often.
 */
template <int LANE_KEYS> constexpr int THREADS_OF = LT_INDEX_TILE / (8 * LANE_KEYS) * LT_WARP;
template <int LANE_KEYS> constexpr int BLOCKS_OF = LANE_KEYS == 4 ? 4 : 3; /* for each multiprocessor */

/* Lane 4g + c has its part of keys g, g + 8 and so on, in bf16. */
template <int LANE_KEYS> struct lane_keys {
    uint4 elements[LANE_KEYS][RUNS];
    float scales[LANE_KEYS];
};

/* Positions past the split's end repeat its last key. */
template <lt_row_format FORMAT, int LANE_KEYS>
LT_DEVICE void load_keys(lane_keys<LANE_KEYS> &keys, const lt_paged_rows &cache, const lt_index_split &split,
                         int first) {
    int lane = threadIdx.x % LT_WARP, page_shift = __ffs(cache.page_size) - 1;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        int position = min(first + 8 * i + lane / 4, split.end - 1);
        int page = split.pages[position >> page_shift], row = position & (cache.page_size - 1);
        const void *key = lt_paged_row(&cache, page, row);
        constexpr bool FP8 = FORMAT == LT_ROWS_FP8_SCALED, FP4 = FORMAT == LT_ROWS_MXFP4;
        uint32_t scale_bytes = FP4 ? lt_key_scale_bytes(cache, page, row) : 0;
        keys.scales[i] = FP8 ? *lt_key_scale_at(&cache, page, row) : 1;
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            keys.elements[i][run] =
                FP4 ? lt_dequantize_keys(((const uint32_t *)key)[4 * run + lane % 4], scale_bytes >> 8 * run)
                : FP8 ? lt_dequantize_keys(((const uint2 *)key)[4 * run + lane % 4])
                      : ((const uint4 *)key)[4 * run + lane % 4];
    }
}

/* Adds 8 heads to the lane's part of each key's score. */
template <int LANE_KEYS>
LT_DEVICE void add_heads(float (&scores)[LANE_KEYS], const lane_keys<LANE_KEYS> &keys, const uint4 *queries,
                         const float *weights) {
    int lane = threadIdx.x % LT_WARP;
    float dots[LANE_KEYS / 2][4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        uint4 query = queries[lane / 4 * QUERY_PITCH + 4 * run + lane % 4];
#pragma unroll
        for (int i = 0; i < LANE_KEYS / 2; i++) {
            const uint4 &upper = keys.elements[2 * i][run], &lower = keys.elements[2 * i + 1][run];
            lt_mma(dots[i], {upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
            lt_mma(dots[i], {upper.z, lower.z, upper.w, lower.w}, query.z, query.w);
        }
    }
    float2 weight = ((const float2 *)weights)[lane % 4];
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        scores[i] += weight.x * fmaxf(dots[i / 2][i % 2 * 2], 0);
        scores[i] += weight.y * fmaxf(dots[i / 2][i % 2 * 2 + 1], 0);
    }
}

/* `to` is the score of the warp's first key. */
template <int LANE_KEYS>
LT_DEVICE void score_token(float *to, const lane_keys<LANE_KEYS> &keys, const uint4 *queries,
                           const float *weights, int heads) {
    int lane = threadIdx.x % LT_WARP;
    float scores[LANE_KEYS] = {}, own = 0;
#pragma unroll 2
    for (int head = 0; head < heads; head += 8)
        add_heads(scores, keys, queries + head * QUERY_PITCH, weights + head);
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        float score = lt_warp_sum(scores[i], 4) * keys.scales[i];
        own = lane % 4 == i ? score : own;
    }
    if (lane % 4 < LANE_KEYS)
        to[lane % 4 * 8 + lane / 4] = own;
}

template <lt_row_format FORMAT, int LANE_KEYS>
static __global__ void __launch_bounds__(THREADS_OF<LANE_KEYS>, BLOCKS_OF<LANE_KEYS>)
    score(const __grid_constant__ lt_index_work work) {
    constexpr int THREADS = THREADS_OF<LANE_KEYS>;
    extern __shared__ uint4 queries[];
    __shared__ __align__(8) float weights[MAX_COLUMNS];
    lt_let_next_start();
    lt_await_splits(work).for_each([&](const lt_index_split &split) {
        int first_column = split.token * work.heads, columns = split.tokens * work.heads;
        const uint4 *from = (const uint4 *)lt_row(work.queries, first_column);
        __syncthreads();
        for (int i = threadIdx.x; i < columns * QUERY_VECTORS; i += THREADS)
            lt_copy_async(lt_shared_address(&queries[i / QUERY_VECTORS * QUERY_PITCH + i % QUERY_VECTORS]),
                          from + i);
        lt_commit_copies();
        float weight = threadIdx.x < columns ? work.weights[first_column + threadIdx.x] : 0;
        for (int tile = split.first; tile < split.end; tile += LT_INDEX_TILE) {
            int p = tile + threadIdx.x / LT_WARP * 8 * LANE_KEYS;
            lane_keys<LANE_KEYS> keys;
            load_keys<FORMAT>(keys, work.keys, split, p);
            if (tile == split.first) { /* the queries have travelled beside the first keys */
                if (threadIdx.x < columns)
                    weights[threadIdx.x] = weight;
                lt_wait_for_copies<0>();
                __syncthreads();
            }
            for (int t = 0; t < split.tokens && p < split.end; t++)
                score_token((float *)lt_row(work.scores, split.token + t) + p, keys,
                            queries + t * work.heads * QUERY_PITCH, weights + t * work.heads, work.heads);
        }
    });
}

template <int LANE_KEYS> static void launch(lt_device *device, const lt_index_work &work) {
    size_t shared_bytes = (size_t)work.group * work.heads * QUERY_PITCH * sizeof(uint4);
    lt_launch(device,
              work.keys.format == LT_ROWS_PLAIN   ? score<LT_ROWS_PLAIN, LANE_KEYS>
              : work.keys.format == LT_ROWS_MXFP4 ? score<LT_ROWS_MXFP4, LANE_KEYS>
                                                  : score<LT_ROWS_FP8_SCALED, LANE_KEYS>,
              {(unsigned)work.blocks, THREADS_OF<LANE_KEYS>, shared_bytes}, work);
}

lt_index_kernel lt_index_mma_kernel(const lt_device *device, const lt_index_scores_args &args) {
    if (!lt_index_fits_bf16(args) || args.heads > MAX_COLUMNS)
        return {};
    int heads = (int)lt_round_up(args.heads, 8);
    int group = LT_MAX(LT_MIN(MAX_COLUMNS / heads, args.batch.max_queries), 1);
    if (args.tokens <= 4)
        return {LT_BF16, heads, group, BLOCKS_OF<2> * device->processors, launch<2>, true};
    int waves = args.tokens <= LT_INDEX_FEW_TOKENS ? 1 : 3;
    return {LT_BF16, heads, group, waves * BLOCKS_OF<4> * device->processors, launch<4>, true};
}
