/* The indexer's scores for many queries of a sequence, on the tensor cores of sm_80. Each warp keeps 64 heads
 * of queries in registers. The block brings a tile of keys to shared memory as bf16, once for all its warps,
 * while the tile before is scored. If the group leaves warps over, they divide the tile. */
#include "kernels/cuda/indexer/head_sums.cuh"

enum {
    WARPS = 8,
    THREADS = WARPS * LT_WARP,
    COLUMNS = 64,
    STEPS = LT_INDEX_WIDTH / 16,
    PITCH = 2 * LT_INDEX_WIDTH + 16, /* spreads the banks */
    KEY_THREADS = THREADS / LT_INDEX_TILE,
};

struct key_tile {
    char keys[LT_INDEX_TILE][PITCH];
    float scales[LT_INDEX_TILE];
};

/* Positions past the split's end repeat its last key. Pages are looked up a tile ahead. */
template <lt_row_format FORMAT> struct key_copier {
    static constexpr bool FP8 = FORMAT == LT_ROWS_FP8_SCALED, FP4 = FORMAT == LT_ROWS_MXFP4;
    static constexpr int GROWTH = FP4 ? 4 : FP8 ? 2 : 1;                      /* from stored bytes to bf16 */
    static constexpr int VECTORS = LT_INDEX_WIDTH / 8 / GROWTH / KEY_THREADS; /* that a thread copies */

    const lt_paged_rows &cache;
    const lt_index_split &split;
    int position = min(split.first + (int)threadIdx.x / KEY_THREADS, split.end - 1), page = look_up();
    uint4 bytes[VECTORS];
    float scale;
    uint32_t scale_bytes;

    __device__ int look_up() const {
        return split.pages[position >> (__ffs(cache.page_size) - 1)];
    }

    static __device__ uint4 *own_row(key_tile &to) {
        return (uint4 *)to.keys[threadIdx.x / KEY_THREADS];
    }

    __device__ void start(key_tile &to) {
        int row = position & (cache.page_size - 1), own = threadIdx.x % KEY_THREADS;
        const uint4 *from = (const uint4 *)lt_paged_row(&cache, page, row) + own;
#pragma unroll
        for (int i = 0; i < VECTORS; i++)
            if constexpr (FP8 || FP4)
                bytes[i] = from[KEY_THREADS * i];
            else
                lt_copy_async(lt_shared_address(own_row(to) + KEY_THREADS * i + own), from + KEY_THREADS * i);
        scale = FP8 ? *lt_key_scale_at(&cache, page, row) : 1;
        scale_bytes = FP4 ? lt_key_scale_bytes(cache, page, row) : 0;
        position = min(position + LT_INDEX_TILE, split.end - 1);
        page = look_up();
    }

    __device__ void finish(key_tile &to) const {
#pragma unroll
        for (int i = 0; i < VECTORS && (FP8 || FP4); i++) {
            int vector = KEY_THREADS * i + threadIdx.x % KEY_THREADS;
            const uint32_t words[] = {bytes[i].x, bytes[i].y, bytes[i].z, bytes[i].w};
#pragma unroll
            for (int j = 0; j < GROWTH; j++)
                own_row(to)[GROWTH * vector + j] =
                    FP4 ? lt_dequantize_keys(words[j], scale_bytes >> 8 * vector)
                        : lt_dequantize_keys({words[2 * j % 4], words[2 * j % 4 + 1]});
        }
        to.scales[threadIdx.x / KEY_THREADS] = scale;
        lt_commit_copies();
    }
};

struct warp_queries {
    uint32_t operands[COLUMNS / 8][STEPS][2];
    float weights[COLUMNS / 4];

    /* Columns from `count` on repeat the last eight. */
    __device__ void load(const lt_index_work &work, int first, int count) {
        int lane = threadIdx.x % LT_WARP;
#pragma unroll
        for (int i = 0; i < COLUMNS / 8; i++) {
            int column = first + min(8 * i, count - 8);
            auto *from =
                (const uint32_t *)work.queries.data + (column + lane / 4) * (LT_INDEX_WIDTH / 2) + lane % 4;
#pragma unroll
            for (int j = 0; j < 2 * STEPS; j++)
                operands[i][j / 2][j % 2] = from[4 * j];
            weights[2 * i] = work.weights[column + lane % 4 * 2];
            weights[2 * i + 1] = work.weights[column + lane % 4 * 2 + 1];
        }
    }

    /* `keys` is the lane's address for lt_load_matrices. */
    __device__ void multiply(float (&dots)[COLUMNS / 2], uint32_t keys) const {
#pragma unroll
        for (float &dot : dots)
            dot = 0;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t a[4];
            lt_load_matrices(a, keys + 32 * step);
#pragma unroll
            for (int i = 0; i < COLUMNS / 8; i++)
                lt_mma(((float(&)[COLUMNS / 8][4]) dots)[i], a, operands[i][step][0], operands[i][step][1]);
        }
    }
};

template <lt_row_format FORMAT, int HEADS>
static __global__ void __launch_bounds__(THREADS, 1)
    score_prompt(const __grid_constant__ lt_index_work work) {
    constexpr int TOKENS = COLUMNS / HEADS;
    extern __shared__ uint4 memory[];
    auto *tiles = (key_tile *)memory;
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP, own_key = lane % 2 * 8 + lane / 4;
    lt_let_next_start();
    lt_wait_for_inputs();
    lt_for_each_split(work, [&](const lt_index_split &split) {
        int sets = (split.tokens + TOKENS - 1) / TOKENS, parts = WARPS / sets, part = warp / sets;
        int token = warp % sets * TOKENS, tokens = min(split.tokens - token, TOKENS);
        float *scores = (float *)lt_row(work.scores, split.token + token);
        key_copier<FORMAT> copier = {work.keys, split};
        warp_queries queries;
        __syncthreads();
        copier.start(tiles[0]);
        queries.load(work, (split.token + token) * HEADS, tokens * HEADS);
        copier.finish(tiles[0]);
        for (int start = split.first, turn = 0; start < split.end; start += LT_INDEX_TILE, turn ^= 1) {
            const key_tile &tile = tiles[turn];
            float dots[2][COLUMNS / 2];
            auto multiply = [&](int i, int key) {
                queries.multiply(dots[i % 2], lt_shared_address(tile.keys[key + lane % 16]) + lane / 16 * 16);
            };
            auto write = [&](int i, int key) {
                int position = start + key + own_key;
                lt_write_scores<HEADS, COLUMNS>(scores + position, work.scores.stride,
                                                position < split.end ? tokens : 0, tile.scales[key + own_key],
                                                dots[i % 2], queries.weights);
            };
            lt_wait_for_copies<0>();
            __syncthreads();
            copier.start(tiles[turn ^ 1]);
            if (parts == 1 && part == 0) { /* sums over heads go beside the next keys' products */
                multiply(0, 0);
#pragma unroll
                for (int i = 0; i < LT_INDEX_TILE / 16; i++) {
                    if (i + 1 < LT_INDEX_TILE / 16)
                        multiply(i + 1, 16 * (i + 1));
                    write(i, 16 * i);
                    if (i == 3)
                        copier.finish(tiles[turn ^ 1]);
                }
                continue;
            }
#pragma unroll 1
            for (int key = part < parts ? 16 * part : LT_INDEX_TILE; key < LT_INDEX_TILE; key += 16 * parts) {
                multiply(0, key);
                write(0, key);
            }
            copier.finish(tiles[turn ^ 1]);
        }
        lt_wait_for_copies<0>();
    });
}

template <int HEADS> static void launch(lt_device *device, const lt_index_work &work) {
    lt_launch(device,
              work.keys.format == LT_ROWS_PLAIN   ? score_prompt<LT_ROWS_PLAIN, HEADS>
              : work.keys.format == LT_ROWS_MXFP4 ? score_prompt<LT_ROWS_MXFP4, HEADS>
                                                  : score_prompt<LT_ROWS_FP8_SCALED, HEADS>,
              {(unsigned)work.blocks, THREADS, 2 * sizeof(key_tile)}, work);
}

/* With fewer queries, reading the keys takes longer than the products, and one tile in flight is too little.
 */
lt_index_kernel lt_index_prompt_kernel(const lt_device *device, const lt_index_scores_args &args) {
    int heads = args.heads > COLUMNS / 2 ? COLUMNS : COLUMNS / 2;
    if (device->batch_invariant || !lt_index_fits_bf16(args) || args.heads > COLUMNS ||
        args.batch.max_queries * heads <= 2 * COLUMNS)
        return {};
    return {LT_BF16, heads, WARPS * COLUMNS / heads, device->processors,
            heads == COLUMNS ? launch<COLUMNS> : launch<COLUMNS / 2>};
}
