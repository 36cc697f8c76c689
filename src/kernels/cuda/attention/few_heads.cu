/* Absorbed MLA for 16 rows of queries on the tensor cores of sm_80, over cache rows of any format.
 *
 * Rows are copied to shared memory as they are stored. Each of four warps takes a quarter of the columns,
 * which is one tile of an fp8_ds_mla row, so its scale applies to the warp's scores and weights. The warps
 * add up their scores through shared memory, and that is a tile's only barrier: by then each has its values
 * in registers, so the stage is free again.
 *
 * FP8 becomes bf16 in registers, by moving its bits alone. That leaves it 2^120 times too small. Half of this
 * factor goes into the other operand, and half into the result. */
#include "kernels/cuda/attention/e4m3.cuh"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/plan.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * LT_WARP,
    ROWS = 16,
    TILE = 16, /* keys */
    ROW_THREADS = THREADS / TILE,
    WIDTH = LT_DS_LATENT + LT_DS_ROPE,
    WARP_COLUMNS = LT_DS_LATENT / WARPS,
    STEPS = WARP_COLUMNS / 16, /* and one more for the warp's rotated columns */
    RESIDENT_BLOCKS = 3,
};

constexpr float HALF_FACTOR = 0x1p60f;

/* A row in a stage. An odd number of 16-byte vectors keeps ldmatrix free of bank conflicts. */
template <int LATENT_BYTES_, int ROPE_BYTES_> struct row_layout {
    static constexpr int LATENT_BYTES = LATENT_BYTES_, ROPE_BYTES = ROPE_BYTES_; /* of an element */
    static constexpr bool FP8 = LATENT_BYTES == 1, DS_MLA = FP8 && ROPE_BYTES == 2;
    static constexpr int STORED_BYTES = DS_MLA ? (int)LT_DS_ROW_BYTES : WIDTH * LATENT_BYTES;
    static constexpr int ROPE_AT = DS_MLA ? (int)LT_DS_ROPE_AT : LT_DS_LATENT * LATENT_BYTES;
    static constexpr int SCALES_AT = DS_MLA ? (int)LT_DS_SCALES_AT : WIDTH;
    static constexpr int PITCH = STORED_BYTES | 16, STAGES = FP8 ? 3 : 2;
};

/* Two blocks fit the 100 KiB of sm_86. */
template <typename Row> struct shared_memory {
    char stages[Row::STAGES][TILE][Row::PITCH];
    float biases[Row::STAGES][TILE]; /* -inf for a key that does not exist, and otherwise 0 */
    float4 scores[2][WARPS][TILE / 8][LT_WARP];
};

/* Copies tile after tile, and reads the table one ahead. Keys that do not exist become zeros, since NaN would
 * survive a weight of zero. */
template <typename Row> struct tile_copier {
    const lt_attention_problem &problem;
    const lt_block_work &work;
    int position = work.first + threadIdx.x / ROW_THREADS;
    int entry = lt_table_entry(problem, work, position);

    __device__ void copy_next(shared_memory<Row> &shared, int stage) {
        int key = threadIdx.x / ROW_THREADS, own = threadIdx.x % ROW_THREADS * 16;
        bool present = entry >= 0;
        lt_key_place place = lt_place_key(problem, work, position, max(entry, 0));
        const char *page = (const char *)problem.cache.data + place.page * problem.cache.page_bytes;
        const char *from = page + place.row * Row::STORED_BYTES + own;
        uint32_t to = lt_shared_address(shared.stages[stage][key]) + own;
#pragma unroll
        for (int at = 0; at < Row::STORED_BYTES; at += 16 * ROW_THREADS)
            if (at + 16 * ROW_THREADS <= Row::STORED_BYTES || at + own < Row::STORED_BYTES)
                lt_copy_async(to + at, from + at, present);
        if (Row::FP8 && !Row::DS_MLA && !own && problem.cache.format == LT_ROWS_FP8_SCALED)
            lt_copy_small_async<8>(to + Row::SCALES_AT,
                                   (const float2 *)(page + problem.cache.page_size * WIDTH) + place.row,
                                   present);
        if (!own)
            shared.biases[stage][key] = present ? 0 : -INFINITY;
        lt_commit_copies();
        position += TILE;
        entry = lt_table_entry(problem, work, position);
    }
};

/* One warp's columns of all the block's rows. With FP8, a lane has four neighbours of every 16 columns, in
 * queries and outputs alike. */
template <typename Row> struct warp_columns {
    uint32_t queries[STEPS + 1][4];
    uint32_t values[STEPS * Row::LATENT_BYTES / 2][4];
    float sums[WARP_COLUMNS / 2] = {};
    float scales[4]; /* of the latents of the lane's keys */
    lt_softmax softmax;
    lt_visible seen[2];

    static __device__ int lane() {
        return threadIdx.x % LT_WARP;
    }
    static __device__ int warp() {
        return threadIdx.x / LT_WARP;
    }

    /* Among the lane's four keys, that of its score i, and that key's place in the tile. */
    static __device__ constexpr int key_of(int i) {
        return i / 4 * 2 + i % 2;
    }
    static __device__ int tile_key(int key) {
        return key / 2 * 8 + lane() % 4 * 2 + key % 2;
    }

    __device__ void begin(const lt_attention_problem &problem, const lt_block_work &work, int half) {
        int row = min(lane() / 4 + 8 * half, work.rows.count - 1);
        const lt_bf16 *query =
            (const lt_bf16 *)lt_row(problem.queries, work.rows.token(row)) + work.rows.head(row) * WIDTH;
#pragma unroll
        for (int step = 0; step <= STEPS; step++) {
            auto *from = (const uint32_t *)(query + (step < STEPS ? warp() * WARP_COLUMNS + 16 * step
                                                                  : LT_DS_LATENT + 16 * warp()));
            uint2 pairs;
            if ((step < STEPS ? Row::LATENT_BYTES : Row::ROPE_BYTES) == 1) {
                pairs = ((const uint2 *)from)[lane() % 4];
                pairs = {lt_scale_bf16_pair(pairs.x, HALF_FACTOR), lt_scale_bf16_pair(pairs.y, HALF_FACTOR)};
            } else {
                pairs = {from[lane() % 4], from[4 + lane() % 4]};
            }
            queries[step][half] = pairs.x;
            queries[step][2 + half] = pairs.y;
        }
        seen[half] = lt_row_visible(problem, work, row);
    }

    static __device__ float scale_of(const lt_paged_rows &cache, const char *tile, int key, int which) {
        if (!Row::DS_MLA && cache.format == LT_ROWS_FP8)
            return cache.scales.keys * HALF_FACTOR;
        return ((const float *)(tile + tile_key(key) * Row::PITCH + Row::SCALES_AT))[which] * HALF_FACTOR;
    }

    /* `words` is 32 bytes of keys 0 to 7, and the same of keys 8 to 15, in turns of 16 bytes. Returns the
     * lt_e4m3_nan_marks of those that it used. */
    template <int BYTES>
    __device__ uint32_t multiply(float (&products)[2][4], const uint32_t (&words)[4], int step, int steps) {
        uint32_t marks = 0;
#pragma unroll
        for (int i = 0; i < 2 * steps; i++) {
            if constexpr (BYTES == 1) {
                marks |= lt_e4m3_nan_marks(words[i]);
                lt_mma(products[i % 2], queries[step + i / 2], lt_shrunk_e4m3_pair<0, 1>(words[i]),
                       lt_shrunk_e4m3_pair<2, 3>(words[i]));
            } else {
                lt_mma(products[i], queries[step], words[i], words[2 + i]);
            }
        }
        return marks;
    }

    /* Leaves the warp's part of the scores in `to`, and takes all else that it needs from the tile. */
    __device__ void score(const lt_paged_rows &cache, const char *tile, const float *biases,
                          float4 (&to)[TILE / 8][LT_WARP]) {
        constexpr int LOAD_STEPS = 2 / Row::LATENT_BYTES;
        uint32_t row = lt_shared_address(tile) + lane() % 16 * Row::PITCH, second = lane() / 16 * 16;
        uint32_t latent = row + warp() * WARP_COLUMNS * Row::LATENT_BYTES + second, words[4], marks = 0;
        float products[2][4] = {}, rotated[2][4] = {};
#pragma unroll
        for (int load = 0; load < STEPS / LOAD_STEPS; load++) {
            lt_load_matrices(words, latent + 32 * load);
            lt_load_matrices_transposed(values[load], latent + 32 * load);
            marks |= multiply<Row::LATENT_BYTES>(products, words, load * LOAD_STEPS, LOAD_STEPS);
        }
        lt_load_matrices(words, row + Row::ROPE_AT + warp() * 16 * Row::ROPE_BYTES + second);
        marks |= multiply<Row::ROPE_BYTES>(rotated, words, STEPS, 1);
        bool nan = Row::FP8 && __any_sync(LT_ALL_LANES, marks & 0x80808080);
        float parts[TILE / 2];
#pragma unroll
        for (int i = 0; i < TILE / 2; i++) {
            int key = key_of(i);
            scales[key] = Row::FP8 ? scale_of(cache, tile, key, Row::DS_MLA ? warp() : 0) : 1;
            float rope_scale = Row::ROPE_BYTES == 1 ? scale_of(cache, tile, key, 1) : 1;
            parts[i] = fmaf(products[i / 4][i % 4], scales[key],
                            fmaf(rotated[i / 4][i % 4], rope_scale, nan ? NAN : biases[tile_key(key)]));
        }
        to[0][lane()] = {parts[0], parts[1], parts[2], parts[3]};
        to[1][lane()] = {parts[4], parts[5], parts[6], parts[7]};
    }

    /* Every warp adds the parts in the same order, so that all get the same weights. */
    __device__ void add_values(const float4 (&parts)[WARPS][TILE / 8][LT_WARP], int position, float scale) {
        float scores[TILE / 2], factors[2];
#pragma unroll
        for (int i = 0; i < WARPS * TILE / 2; i++) {
            float4 four = parts[i / 8][i / 4 % 2][lane()];
            float part = ((const float *)&four)[i % 4];
            scores[i % 8] = i < 8 ? part : scores[i % 8] + part;
        }
        lt_mask(scores, seen, position);
        if (softmax.weigh(scores, scale, factors))
            lt_scale_rows(sums, factors);
#pragma unroll
        for (int i = 0; i < TILE / 2; i++)
            scores[i] *= scales[key_of(i)];
        uint32_t weights[4];
        lt_pack_weights(weights, scores, 0);
        auto &products = (float(&)[2 * STEPS][4]) sums;
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++) {
            const uint32_t *words = Row::FP8 ? values[i / 4] + i / 2 % 2 * 2 : values[i / 2] + i % 2 * 2;
            if (!Row::FP8)
                lt_mma(products[i], weights, words[0], words[1]);
            else if (i % 2)
                lt_mma(products[i], weights, lt_shrunk_e4m3_pair<1, 3>(words[0]),
                       lt_shrunk_e4m3_pair<1, 3>(words[1]));
            else
                lt_mma(products[i], weights, lt_shrunk_e4m3_pair<0, 2>(words[0]),
                       lt_shrunk_e4m3_pair<0, 2>(words[1]));
        }
    }

    __device__ void finish(const lt_attention_problem &problem, const lt_attention_plan &plan,
                           const lt_block_work &work, int half) {
        auto [inverse, lse] = softmax.finish(half);
        int row = lane() / 4 + 8 * half;
        if (row >= work.rows.count)
            return;
        lt_row_result result = lt_block_result(problem, plan, work, row);
        if (threadIdx.x % 4 == 0 && warp() == 0 && result.lse)
            *result.lse = lse;
        float factor = inverse * (Row::FP8 ? HALF_FACTOR : 1);
        int own = warp() * WARP_COLUMNS + lane() % 4 * (Row::FP8 ? 4 : 2);
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++) {
            const float *first = sums + 2 * half + (Row::FP8 ? i / 2 * 8 + i % 2 : 4 * i);
            float2 pair = {first[0] * factor, first[Row::FP8 ? 4 : 1] * factor};
            int column = own + (Row::FP8 ? i / 2 * 16 + i % 2 * 2 : 8 * i);
            if (result.output.dtype == LT_F32)
                *(float2 *)((float *)result.output.data + column) = pair;
            else
                *(uint32_t *)((lt_bf16 *)result.output.data + column) = lt_pack_bf16(pair.x, pair.y);
        }
    }
};

template <typename Row>
static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attend_few_heads(const lt_attention_problem problem, const lt_attention_plan plan) {
    extern __shared__ float4 memory[];
    auto &shared = *(shared_memory<Row> *)memory;
    __shared__ lt_block_work kept; /* for what the loop has no registers for */
    lt_let_next_start();
    lt_wait_for_inputs();
    lt_block_work work;
    if (!lt_find_work(problem, plan, TILE, &work))
        return;
    if (threadIdx.x == 0)
        kept = work;
    tile_copier<Row> copier = {problem, work};
    warp_columns<Row> own;
#pragma unroll 1
    for (int stage = 0; stage < Row::STAGES; stage++)
        copier.copy_next(shared, stage);
    own.begin(problem, work, 0);
    own.begin(problem, work, 1);
    lt_wait_for_copies<Row::STAGES - 1>();
    __syncthreads();
    for (int position = work.first, stage = 0, turn = 0; position < work.end; position += TILE, turn ^= 1) {
        own.score(problem.cache, shared.stages[stage][0], shared.biases[stage],
                  shared.scores[turn][own.warp()]);
        lt_wait_for_copies<Row::STAGES - 2>();
        __syncthreads();
        copier.copy_next(shared, stage);
        own.add_values(shared.scores[turn], position, problem.scale * LT_LOG2_E);
        stage = stage + 1 == Row::STAGES ? 0 : stage + 1;
    }
    own.finish(problem, plan, kept, 0);
    own.finish(problem, plan, kept, 1);
    lt_wait_for_copies<0>();
}

template <int... bytes> static lt_attention_launch launch_of() {
    using Row = row_layout<bytes...>;
    return {attend_few_heads<Row>, THREADS, ROWS, 4 * TILE, RESIDENT_BLOCKS, sizeof(shared_memory<Row>)};
}

lt_attention_launch lt_few_heads_attention(const lt_attention_problem &problem) {
    const lt_paged_rows &cache = problem.cache;
    if (problem.key_dim != WIDTH || cache.width != WIDTH || problem.value_dim != LT_DS_LATENT ||
        problem.options.soft_cap || problem.options.slopes ||
        (cache.format == LT_ROWS_FP8_SCALED && cache.scale_span != LT_DS_LATENT))
        return {};
    return cache.format == LT_ROWS_PLAIN        ? launch_of<2, 2>()
           : cache.format == LT_ROWS_FP8_DS_MLA ? launch_of<1, 2>()
                                                : launch_of<1, 1>();
}
