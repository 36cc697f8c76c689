/* The indexer's scores on the tensor cores of sm_80. A warp reads 32 keys straight into registers, as the
 * rows of a product whose columns are a group's heads. A lane's 8 neighbouring elements are not the ones that
 * lt_mma expects of it, which is harmless because queries are read in the same order. */
#include "kernels/cuda/index_scores.cuh"

enum {
    WARP_KEYS = 32,
    LANE_KEYS = WARP_KEYS / 8,
    THREADS = LT_INDEX_TILE / WARP_KEYS * LT_WARP,
    RUNS = LT_INDEX_WIDTH / 32, /* of 32 elements, 8 for each lane of a quad */
    MAX_COLUMNS = 128,
    QUERY_PIECES = LT_INDEX_WIDTH / 8, /* of 16 bytes */
    QUERY_PITCH = QUERY_PIECES + 4,    /* spreads the banks */
    BLOCKS = 4                         /* for each multiprocessor */
};

/* Lane 4g + c has its part of keys g, g + 8, g + 16 and g + 24, in bf16. */
struct lane_keys {
    uint4 elements[LANE_KEYS][RUNS];
    float scales[LANE_KEYS];
};

LT_DEVICE uint4 widen(uint2 bytes) {
    return {lt_widen_e4m3_pair(bytes.x, 0), lt_widen_e4m3_pair(bytes.x, 1), lt_widen_e4m3_pair(bytes.y, 0),
            lt_widen_e4m3_pair(bytes.y, 1)};
}

/* Positions past the piece's end repeat its last key. */
template <bool FP8>
LT_DEVICE void load_keys(lane_keys &keys, const lt_paged_rows &cache, const lt_index_piece &piece,
                         int first) {
    int lane = threadIdx.x % LT_WARP, page_shift = __ffs(cache.page_size) - 1;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        int position = min(first + 8 * i + lane / 4, piece.end - 1);
        int page = piece.pages[position >> page_shift], row = position & (cache.page_size - 1);
        const void *key = lt_paged_row(&cache, page, row);
        keys.scales[i] = FP8 ? *lt_key_scale_at(&cache, page, row) : 1;
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            keys.elements[i][run] = FP8 ? widen(((const uint2 *)key)[4 * run + lane % 4])
                                        : ((const uint4 *)key)[4 * run + lane % 4];
    }
}

/* Adds 8 heads to the lane's part of each key's score. */
LT_DEVICE void add_heads(float (&scores)[LANE_KEYS], const lane_keys &keys, const uint4 *queries,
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
LT_DEVICE void score_token(float *to, const lane_keys &keys, const uint4 *queries, const float *weights,
                           int heads) {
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
    to[lane % 4 * 8 + lane / 4] = own;
}

template <bool FP8>
static __global__ void __launch_bounds__(THREADS, BLOCKS) score(const __grid_constant__ lt_index_work work) {
    extern __shared__ uint4 queries[];
    __shared__ __align__(8) float weights[MAX_COLUMNS];
    lt_let_next_start();
    lt_wait_for_inputs();
    lt_for_each_piece(work, [&](const lt_index_piece &piece) {
        int first_column = piece.token * work.heads, columns = piece.tokens * work.heads;
        const uint4 *from = (const uint4 *)lt_row(work.queries, first_column);
        __syncthreads();
        for (int i = threadIdx.x; i < columns * QUERY_PIECES; i += THREADS)
            lt_copy_async(lt_shared_address(&queries[i / QUERY_PIECES * QUERY_PITCH + i % QUERY_PIECES]),
                          from + i);
        lt_commit_copies();
        for (int i = threadIdx.x; i < columns; i += THREADS)
            weights[i] = work.weights[first_column + i];
        lt_wait_for_copies<0>();
        __syncthreads();
        for (int p = piece.first + threadIdx.x / LT_WARP * WARP_KEYS; p < piece.end; p += LT_INDEX_TILE) {
            lane_keys keys;
            load_keys<FP8>(keys, work.keys, piece, p);
            for (int t = 0; t < piece.tokens; t++)
                score_token((float *)lt_row(work.scores, piece.token + t) + p, keys,
                            queries + t * work.heads * QUERY_PITCH, weights + t * work.heads, work.heads);
        }
    });
}

static void launch(lt_device *device, const lt_index_work &work) {
    size_t shared_bytes = (size_t)work.group * work.heads * QUERY_PITCH * sizeof(uint4);
    lt_launch(device, work.keys.dtype == LT_E4M3 ? score<true> : score<false>,
              {(unsigned)work.blocks, THREADS, shared_bytes}, work);
}

/* Queries that meet FP8 keys are e4m3 whatever their type was, and bf16 holds those exactly. */
lt_index_kernel lt_index_mma_kernel(const lt_device *device, const lt_index_scores_args &args) {
    bool exact =
        args.keys.format == LT_ROWS_FP8_KEYS || (args.keys.dtype == LT_BF16 && args.queries.dtype == LT_BF16);
    if (!exact || args.keys.width != LT_INDEX_WIDTH || args.heads > MAX_COLUMNS)
        return {};
    int heads = (int)lt_round_up(args.heads, 8);
    int group = LT_MAX(LT_MIN(MAX_COLUMNS / heads, args.batch.max_queries), 1);
    return {LT_BF16, heads, group, 3 * BLOCKS * device->processors, launch};
}
