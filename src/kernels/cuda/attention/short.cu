/* Absorbed MLA over few keys, where the time is that of one chain of instructions and not of the bytes.
 *
 * A cluster has 16 heads of one token, and its blocks take tiles of 32 keys in turn. In a block each warp has
 * a slab of 64 latent columns, for both products, so no warp has more than 36 of them to issue for a tile:
 *
 *     the slabs' products -> a thread adds those of two keys, and weighs them -> the slabs' weighted sums
 *
 * In the end the blocks send their results to each other's shared memory, and each merges some heads. */
#include "kernels/cuda/attention/short.h"

#include "kernels/cuda/attention/batch.cuh"
#include "kernels/cuda/attention/e4m3.cuh"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/cluster.cuh"

enum {
    LATENT = LT_DS_LATENT,
    WIDTH = LATENT + LT_DS_ROPE,
    HEADS = 16,
    KEYS = 32,
    WARPS = LATENT / LT_LINE_COLUMNS,
    THREADS = WARPS * LT_WARP,
    KEY_LANES = THREADS / KEYS,
    HEAD_LANES = THREADS / HEADS,
    SCALES = LATENT / LT_DS_TILE,
    MAX_STAGES = 2,
    LOOKED_UP = 2 * MAX_STAGES, /* tiles */
    /* A warp's products take the place of its slab of the queries. Those of the rotated columns follow. */
    ROPE_PRODUCTS_AT = WIDTH * sizeof(lt_bf16),
    QUERY_PITCH = ROPE_PRODUCTS_AT + LT_LINE_BYTES + 16
};

/* FP8 numbers become bf16 2^120 times too small. Queries and weights make up for half of that each. */
constexpr float FP8_BOOST = 0x1p60f;

struct short_call {
    lt_attention_batch batch;
    const int32_t *first_rows;
    lt_paged_rows cache;
    lt_rows queries, output;
    float *lse;
    float scale; /* times log2(e) */
    int heads, page_shift, row_bytes, stages;
};

/* A row in a stage. LT_ROWS_FP8 stands for LT_ROWS_FP8_SCALED too. An odd number of 16-byte vectors keeps
 * ldmatrix free of bank conflicts. */
template <lt_row_format format> struct staged_row {
    static constexpr bool FP8 = format != LT_ROWS_PLAIN, DS_MLA = format == LT_ROWS_FP8_DS_MLA;
    static constexpr int BYTES = DS_MLA ? (int)LT_DS_ROW_BYTES : FP8 ? (int)WIDTH : 2 * WIDTH;
    static constexpr int SLAB_BYTES = FP8 ? (int)LT_LINE_COLUMNS : LT_LINE_BYTES;
    static constexpr int ROPE_AT = DS_MLA ? (int)LT_DS_ROPE_AT : WARPS * SLAB_BYTES;
    static constexpr int SCALES_AT = DS_MLA ? (int)LT_DS_SCALES_AT : BYTES;
    static constexpr int PITCH = BYTES | 16, STAGE_BYTES = KEYS * PITCH;
    static constexpr float BOOST = FP8 ? FP8_BOOST : 1;
};

/* Products and weights are in the order in which lanes hold them: pair 4c + j is keys 8j + 2c and the next.
 */
struct short_shared {
    union {
        char queries[HEADS][QUERY_PITCH];
        uint4 results[HEADS][LATENT / 8]; /* to merge: [own head][block] */
    };
    uint32_t weights[SCALES][HEADS][KEYS / 2]; /* times each of the keys' scales */
    float fades[HEADS], lses[HEADS];
    alignas(16) const char *rows[LOOKED_UP][KEYS]; /* in the cache, or NULL */
    int scales_at[LOOKED_UP][KEYS];                /* from there, in LT_ROWS_FP8_SCALED */
    lt_inbox inbox;
    alignas(16) char stages[];
};
static_assert(sizeof(short_shared) + MAX_STAGES * staged_row<LT_ROWS_PLAIN>::STAGE_BYTES <= 99 << 10,
              "the most that a block may have on any GPU");

/* Loading. */

/* The keys of the block's token. A warp looks up a tile. */
struct key_list {
    const int32_t *table;
    int first, end;

    __device__ int position(int tile) const {
        return first + (tile * gridDim.x + blockIdx.x) * KEYS + threadIdx.x % KEYS;
    }

    /* The page of the lane's key in one of the block's tiles. Negative if there is no key. */
    __device__ int page(const short_call &call, int tile) const {
        return position(tile) < end ? table[position(tile) >> call.page_shift] : -1;
    }

    template <typename Row>
    __device__ void note(const short_call &call, short_shared &shared, int tile, int page) const {
        int row = position(tile) & (call.cache.page_size - 1), key = threadIdx.x % KEYS;
        const char *from =
            (const char *)call.cache.data + (int64_t)page * call.cache.page_bytes + row * call.row_bytes;
        shared.rows[tile % LOOKED_UP][key] = page >= 0 ? from : NULL;
        if (Row::FP8 && !Row::DS_MLA)
            shared.scales_at[tile % LOOKED_UP][key] =
                (call.cache.page_size - row) * call.row_bytes + row * (call.row_bytes > LATENT ? 8 : 4);
    }
};

/* Called by the whole block. A token that lies after the last sequence has no table. */
LT_DEVICE key_list find_keys(const short_call &call, int token) {
    const lt_attention_batch &batch = call.batch;
    int sequence = lt_sequence_by_block(batch, token);
    if (sequence == batch.sequences)
        return {};
    lt_visible seen = batch.visible[token];
    return {lt_pages_of(batch, sequence), max(seen.first, call.first_rows ? call.first_rows[token] : 0),
            seen.end};
}

/* Keys that do not exist become zeros, since NaN would survive a weight of zero. */
template <typename Row> LT_DEVICE void load_tile(const short_call &call, short_shared &shared, int tile) {
    int key = threadIdx.x / KEY_LANES, lane = threadIdx.x % KEY_LANES;
    const char *row = shared.rows[tile % LOOKED_UP][key], *from = row ? row : (const char *)call.cache.data;
    uint32_t to =
        lt_shared_address(shared.stages) + (tile & (call.stages - 1)) * Row::STAGE_BYTES + key * Row::PITCH;
#pragma unroll
    for (int byte = 0; byte < Row::BYTES; byte += LT_LINE_BYTES)
        if (byte + LT_LINE_BYTES <= Row::BYTES || byte + 16 * lane < Row::BYTES)
            lt_copy_async(to + 16 * lane + byte, from + 16 * lane + byte,
                          row && (Row::DS_MLA || byte < Row::ROPE_AT || byte < call.row_bytes));
    if (Row::FP8 && !Row::DS_MLA && lane < 2 && call.cache.format == LT_ROWS_FP8_SCALED)
        lt_copy_small_async<4>(to + Row::SCALES_AT + 4 * lane,
                               from + shared.scales_at[tile % LOOKED_UP][key] + 4 * lane,
                               row && (lane == 0 || call.row_bytes > LATENT));
}

/* The kernel before may yet write the rows, but the L2 cache stays coherent. */
LT_DEVICE void prefetch_tiles(const short_call &call, const short_shared &shared) {
#pragma unroll 1
    for (int tile = 0; tile < call.stages; tile++)
        if (const char *row = shared.rows[tile][threadIdx.x / KEY_LANES])
#pragma unroll 1
            for (int byte = threadIdx.x % KEY_LANES * LT_LINE_BYTES; byte < call.row_bytes;
                 byte += KEY_LANES * LT_LINE_BYTES)
                lt_prefetch_to_l2(row + byte);
}

/* Heads from `heads` on, and rotated columns that the cache lacks, become zeros. */
LT_DEVICE void load_queries(short_shared &shared, const char *queries, int width, int heads) {
    int head = threadIdx.x / HEAD_LANES, own = threadIdx.x % HEAD_LANES * 16;
    uint32_t to = lt_shared_address(shared.queries[head]) + own;
    const char *from = queries + (head < heads ? head : 0) * width * sizeof(lt_bf16) + own;
#pragma unroll
    for (int byte = 0; byte < 2 * LATENT; byte += HEAD_LANES * 16)
        lt_copy_async(to + byte, from + byte, head < heads);
    if (own < LT_LINE_BYTES)
        lt_copy_async(to + 2 * LATENT, from + 2 * LATENT, head < heads && width > LATENT);
}

LT_DEVICE void await_tile(int stages) {
    if (stages == 1)
        lt_wait_for_copies<0>();
    else
        lt_wait_for_copies<MAX_STAGES - 1>();
    __syncthreads();
}

/* Attending. */

/* 64 columns of the queries, as operands. A lane's word of an FP8 key holds four neighbouring columns, where
 * an operand has two and, eight further, two more. So the queries' columns are permuted to match. */
template <bool FP8> struct query_slab {
    uint32_t steps[4][4];

    __device__ void take(const short_shared &shared, int slab) {
        int lane = threadIdx.x % LT_WARP;
#pragma unroll
        for (int step = 0; step < 4; step++) {
            int byte = slab * LT_LINE_BYTES + 32 * step;
            if constexpr (FP8) {
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    uint2 pairs = ((const uint2 *)&shared.queries[lane / 4 + 8 * half][byte])[lane % 4];
                    steps[step][half] = lt_scale_bf16_pair(pairs.x, FP8_BOOST);
                    steps[step][2 + half] = lt_scale_bf16_pair(pairs.y, FP8_BOOST);
                }
            } else {
                lt_load_matrices(steps[step],
                                 lt_shared_address(&shared.queries[lane % 16][byte + (lane & 16)]));
            }
        }
        __syncwarp();
    }

    /* With runs of eight keys. Lane 8m + r gives the address of vector m of the first run's key r. A NaN
     * among FP8 keys would spoil all the token's results, so it is not traced to its key. */
    template <int RUNS> __device__ void multiply(float (&products)[RUNS][4], uint32_t keys, int pitch) const {
        uint32_t words[RUNS][2][4], marks = 0;
#pragma unroll
        for (int i = 0; i < RUNS * (FP8 ? 1 : 2); i++)
            lt_load_matrices(words[i % RUNS][i / RUNS], keys + i % RUNS * 8 * pitch + i / RUNS * 64);
        memset(products, 0, sizeof products);
#pragma unroll
        for (int step = 0; step < 4; step++)
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                if constexpr (FP8) {
                    uint32_t word = words[run][0][step];
                    marks |= lt_e4m3_nan_marks(word);
                    lt_mma(products[run], steps[step], lt_shrunk_e4m3_pair<0, 1>(word),
                           lt_shrunk_e4m3_pair<2, 3>(word));
                } else {
                    const uint32_t *pairs = words[run][step / 2] + step % 2 * 2;
                    lt_mma(products[run], steps[step], pairs[0], pairs[1]);
                }
        if (FP8 && __any_sync(LT_ALL_LANES, marks & 0x80808080))
            memset(products, 0xff, sizeof products);
    }
};

template <typename Row>
LT_DEVICE void score_tile(short_shared &shared, uint32_t tile, const query_slab<Row::FP8> &queries) {
    int lane = threadIdx.x % LT_WARP, warp = lt_warp_index();
    uint32_t keys = tile + lane % 8 * Row::PITCH + lane / 8 * 16;
    char *to = &shared.queries[lane / 4][lane % 4 * 32];
    float products[KEYS / 8][4], rotated[1][4];
    query_slab<Row::FP8 && !Row::DS_MLA> rope;
    rope.take(shared, WARPS);
    rope.multiply(rotated, keys + warp % 4 * 8 * Row::PITCH + Row::ROPE_AT, Row::PITCH);
    queries.multiply(products, keys + warp * Row::SLAB_BYTES, Row::PITCH);
#pragma unroll
    for (int i = 0; i < 4; i += 2, to += 8 * QUERY_PITCH) {
        if (warp < 4)
            *(float2 *)(to + ROPE_PRODUCTS_AT + 8 * warp) = {rotated[0][i], rotated[0][i + 1]};
#pragma unroll
        for (int j = 0; j < KEYS / 8; j += 2)
            *(float4 *)(to + warp * LT_LINE_BYTES + 8 * j) = {products[j][i], products[j][i + 1],
                                                              products[j + 1][i], products[j + 1][i + 1]};
    }
}

/* Of each tile of a key's latent, and of its rotated columns. */
template <typename Row> struct key_scales {
    float latent[SCALES] = {1, 1, 1, 1}, rope = 1;

    __device__ key_scales(const short_call &call, const char *row) {
        if constexpr (Row::DS_MLA) {
            *(float4 *)latent = *(const float4 *)(row + Row::SCALES_AT);
            rope = 1 / FP8_BOOST;
        } else if constexpr (Row::FP8) {
            float2 both = {call.cache.scales.keys, call.cache.scales.keys};
            if (call.cache.format == LT_ROWS_FP8_SCALED)
                both = *(const float2 *)(row + Row::SCALES_AT);
            *(float4 *)latent = {both.x, both.x, both.x, both.x};
            rope = both.y;
        }
    }
};

/* The softmax of one head, which 16 lanes share. Scores count in powers of two. */
struct head_softmax {
    float base = LT_NO_SCORE, total = 0;

    /* The last tile's weights and fade are divided by the total, which leaves the sums finished. */
    template <typename Row>
    __device__ void weigh(const short_call &call, short_shared &shared, int tile, bool last) {
        int head = threadIdx.x / HEAD_LANES, pair = threadIdx.x % HEAD_LANES,
            key = pair % 4 * 8 + pair / 4 * 2;
        const char *row = shared.stages + (tile & (call.stages - 1)) * Row::STAGE_BYTES + key * Row::PITCH;
        const float2 *products = (const float2 *)shared.queries[head] + pair;
        key_scales<Row> first(call, row), second(call, row + Row::PITCH);
        ulonglong2 present = *(const ulonglong2 *)&shared.rows[tile % LOOKED_UP][key];
        float2 scores = products[ROPE_PRODUCTS_AT / sizeof(float2)];
        scores = {scores.x * first.rope, scores.y * second.rope};
#pragma unroll
        for (int i = 0; i < SCALES; i++) {
            float2 left = products[2 * i * HEAD_LANES], right = products[(2 * i + 1) * HEAD_LANES];
            scores = {fmaf(left.x + right.x, first.latent[i], scores.x),
                      fmaf(left.y + right.y, second.latent[i], scores.y)};
        }
        float scale = call.scale * Row::BOOST;
        scores = {present.x ? scores.x * scale : -INFINITY, present.y ? scores.y * scale : -INFINITY};
        float top = lt_warp_max(fmaxf(base, fmaxf(scores.x, scores.y)), HEAD_LANES);
        float fade = lt_fast_exp2(base - top), inverse = 1;
        float2 weights = {lt_fast_exp2(scores.x - top), lt_fast_exp2(scores.y - top)};
        base = top;
        total = fmaf(total, fade, weights.x + weights.y);
        if (last) {
            total = lt_warp_sum(total, HEAD_LANES);
            inverse = lt_inverse_or_zero(total);
        }
        weights = {weights.x * (inverse * Row::BOOST), weights.y * (inverse * Row::BOOST)};
#pragma unroll
        for (int i = 0; i < (Row::DS_MLA ? (int)SCALES : 1); i++)
            shared.weights[i][head][pair] =
                lt_pack_bf16(weights.x * first.latent[i], weights.y * second.latent[i]);
        if (pair == 0)
            shared.fades[head] = fade * inverse;
    }

    __device__ float lse() const {
        return base + __log2f(total);
    }
};

/* A warp's slab of the weighted sums. With FP8 rows, sums[2m] has the even ones of 16 columns, and the next
 * the odd ones. */
template <typename Row> struct slab_sums {
    float sums[8][4] = {};

    __device__ void add_tile(const short_shared &shared, uint32_t tile) {
        int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP, g = lane / 4;
        const auto &weights = shared.weights[Row::DS_MLA ? warp / 2 : 0];
        uint4 upper = ((const uint4 *)weights[g])[lane % 4],
              lower = ((const uint4 *)weights[g + 8])[lane % 4];
        const uint32_t a[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
        const float fades[2] = {shared.fades[g], shared.fades[g + 8]};
#pragma unroll
        for (auto &own : sums)
            lt_scale_rows(own, fades);
#pragma unroll
        for (int m = 0; m < Row::SLAB_BYTES / 16; m++) {
            uint32_t words[4];
            lt_load_matrices_transposed(words, tile + lane * Row::PITCH + warp * Row::SLAB_BYTES + 16 * m);
#pragma unroll
            for (int step = 0; step < 2; step++) {
                uint32_t b0 = words[2 * step], b1 = words[2 * step + 1];
                if constexpr (Row::FP8) {
                    lt_mma(sums[2 * m], a[step], lt_shrunk_e4m3_pair<0, 2>(b0),
                           lt_shrunk_e4m3_pair<0, 2>(b1));
                    lt_mma(sums[2 * m + 1], a[step], lt_shrunk_e4m3_pair<1, 3>(b0),
                           lt_shrunk_e4m3_pair<1, 3>(b1));
                } else {
                    lt_mma(sums[m], a[step], b0, b1);
                }
            }
        }
    }

    /* One of the lane's eight pairs of columns, for its first or second head. */
    __device__ uint32_t word(int index, int half) const {
        float first = Row::FP8 ? sums[index & ~1][2 * half + index % 2] : sums[index][2 * half];
        float second = Row::FP8 ? sums[index | 1][2 * half + index % 2] : sums[index][2 * half + 1];
        return lt_pack_bf16(first * Row::BOOST, second * Row::BOOST);
    }

    /* Which pair of the slab that is, in the lanes with lane % 4 = c. */
    LT_DEVICE int pair_of(int index, int c) {
        return Row::FP8 ? index / 2 * 8 + 2 * c + index % 2 : 4 * index + c;
    }
};

/* Finishing. */

/* Where the results of the cluster's heads go. */
struct results {
    uint32_t *output; /* [heads][LATENT / 2] */
    float *lse;       /* or NULL */
    int heads;
};

template <typename Row> LT_DEVICE void store(const results &to, const slab_sums<Row> &slab, float lse) {
    int lane = threadIdx.x % LT_WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int head = lane / 4 + 8 * half;
        uint32_t *output =
            to.output + (head * (LATENT / 2) + (int)threadIdx.x - lane + slab.pair_of(0, lane % 4));
#pragma unroll
        for (int index = 0; index < 8 && head < to.heads; index++)
            output[slab.pair_of(index, 0)] = slab.word(index, half);
    }
    if (to.lse && threadIdx.x % HEAD_LANES == 0 && threadIdx.x / HEAD_LANES < to.heads)
        to.lse[threadIdx.x / HEAD_LANES] = lse * LT_LN_2;
}

/* Block b merges heads b, b + blocks and so on. */
template <typename Row>
LT_DEVICE void send(short_shared &shared, int heads, const slab_sums<Row> &slab, float lse) {
    int lane = threadIdx.x % LT_WARP, last = gridDim.x - 1;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int head = lane / 4 + 8 * half;
        uint4 *to = &shared.results[(head & ~last) + blockIdx.x][threadIdx.x / LT_WARP * 8 + lane % 4];
#pragma unroll
        for (int index = 0; index < 8 && head < heads; index += 4)
            shared.inbox.send(head & last, to + index,
                              uint4{slab.word(index, half), slab.word(index + 1, half),
                                    slab.word(index + 2, half), slab.word(index + 3, half)});
    }
    if (int head = threadIdx.x / HEAD_LANES; threadIdx.x % HEAD_LANES == 0 && head < heads)
        shared.inbox.send(head & last, &shared.lses[(head & ~last) + blockIdx.x], __float_as_int(lse));
}

/* A thread merges two pairs of columns from `splits` blocks. */
template <typename Row> LT_DEVICE void merge(const short_shared &shared, const results &to, int splits) {
    constexpr int HEAD_THREADS = LATENT / 4;
    int own = threadIdx.x % HEAD_THREADS, index = own / 8 % 2 * 4 + own % 2 * 2, c = own / 2 % 4;
    for (int first = threadIdx.x / HEAD_THREADS * gridDim.x; first + blockIdx.x < to.heads;
         first += THREADS / HEAD_THREADS * gridDim.x) {
        int lane = threadIdx.x % HEADS, head = first + blockIdx.x;
        float lse = lane < splits ? shared.lses[first + lane] : -INFINITY;
        float base = lt_warp_max(fmaxf(lse, LT_NO_SCORE), HEADS), own_weight = lt_fast_exp2(lse - base);
        float total = 0, sums[4] = {};
#pragma unroll 4
        for (int split = 0; split < (splits + 3 & -4); split++) {
            uint2 words = split < splits ? ((const uint2 *)shared.results[first + split])[own] : uint2{};
            float weight = __shfl_sync(LT_ALL_LANES, own_weight, split);
            float2 left = lt_unpack_bf16(words.x), right = lt_unpack_bf16(words.y);
            sums[0] += weight * left.x, sums[1] += weight * left.y;
            sums[2] += weight * right.x, sums[3] += weight * right.y;
            total += weight;
        }
        float inverse = lt_inverse_or_zero(total);
        uint32_t *output = to.output + head * (LATENT / 2) + own / 16 * LT_WARP;
#pragma unroll
        for (int i = 0; i < 2; i++)
            output[slab_sums<Row>::pair_of(index + i, c)] =
                lt_pack_bf16(sums[2 * i] * inverse, sums[2 * i + 1] * inverse);
        if (to.lse && own == 0)
            to.lse[head] = (base + __log2f(total)) * LT_LN_2;
    }
}

/* From here on the cluster's blocks may send their results to where the queries were. */
LT_DEVICE void open_inbox(short_shared &shared, int results) {
    if (threadIdx.x == 0)
        shared.inbox.expect(results * (sizeof shared.results[0] + sizeof(float)));
    __syncwarp();
    lt_cluster_arrive();
}

/* Grid: (the cluster's blocks, tokens, groups of heads). */
template <lt_row_format format>
static __global__ void __launch_bounds__(THREADS, 2) attend_short(const __grid_constant__ short_call call) {
    typedef staged_row<format> Row;
    extern __shared__ __align__(16) char shared_memory[];
    short_shared &shared = *(short_shared *)shared_memory;
    lt_let_next_start();
    int token = blockIdx.y, first_head = blockIdx.z * HEADS, width = call.cache.width;
    int warp = lt_warp_index(), block_shift = __ffs(gridDim.x) - 1, later_blocks = gridDim.x - 1 - blockIdx.x;
    if (threadIdx.x == 0 && gridDim.x > 1)
        shared.inbox.init();
    key_list keys = find_keys(call, token);
    if (!keys.table)
        return lt_wait_for_inputs();
    if (warp < call.stages)
        keys.note<Row>(call, shared, warp, keys.page(call, warp));
    __syncthreads();
    prefetch_tiles(call, shared);
    const char *queries = (const char *)call.queries.data +
                          (token * call.queries.stride + first_head * width) * sizeof(lt_bf16);
    results to = {
        (uint32_t *)((lt_bf16 *)call.output.data + token * call.output.stride + first_head * LATENT),
        call.lse ? call.lse + (int64_t)token * call.heads + first_head : NULL,
        min(call.heads - first_head, HEADS)};
    int all_tiles = max((keys.end - keys.first + KEYS - 1) / KEYS, 1), splits = min(all_tiles, gridDim.x);
    int tiles = (all_tiles + later_blocks) >> block_shift,
        own_heads = (to.heads + later_blocks) >> block_shift;
    if (!tiles && splits > 1)
        open_inbox(shared, splits * own_heads);
    lt_wait_for_inputs();
    if (tiles)
        load_queries(shared, queries, width, to.heads);
#pragma unroll 1
    for (int tile = 0; tile < call.stages; tile++) {
        if (tile < tiles)
            load_tile<Row>(call, shared, tile);
        lt_commit_copies();
    }

    query_slab<Row::FP8> own_queries;
    head_softmax softmax;
    slab_sums<Row> slab;
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++) {
        int next = tile + call.stages, page = next < tiles && warp == WARPS - 1 ? keys.page(call, next) : -1;
        uint32_t rows = lt_shared_address(shared.stages) + (tile & (call.stages - 1)) * Row::STAGE_BYTES;
        await_tile(call.stages);
        if (tile == 0)
            own_queries.take(shared, warp);
        score_tile<Row>(shared, rows, own_queries);
        __syncthreads();
        softmax.weigh<Row>(call, shared, tile, tile == tiles - 1);
        __syncthreads();
        if (tile == tiles - 1 && splits > 1)
            open_inbox(shared, splits * own_heads);
        slab.add_tile(shared, rows);
        if (next < tiles) {
            if (warp == WARPS - 1)
                keys.note<Row>(call, shared, next, page);
            __syncthreads();
            load_tile<Row>(call, shared, next);
        }
        lt_commit_copies();
    }

    if (splits > 1) {
        lt_cluster_wait();
        if (tiles)
            send(shared, to.heads, slab, softmax.lse());
        if (own_heads)
            shared.inbox.receive(0);
        merge<Row>(shared, to, splits);
    } else if (tiles) {
        store(to, slab, softmax.lse());
    }
}

/* Launching. */

/* A cluster grows while each block has a tile and a multiprocessor. A tile takes about 1.5 microseconds, and
 * the kernels for long contexts start and end 6 more slowly. */
template <lt_row_format format> static bool launch(lt_device *device, short_call call) {
    constexpr int STAGE_BYTES = staged_row<format>::STAGE_BYTES, MOST_TILES = 4;
    int64_t groups = lt_ceil_div(call.heads, HEADS), clusters = call.batch.tokens * groups;
    int tiles = (int)lt_ceil_div(call.batch.likely_length, KEYS);
    int blocks = 1, most = LT_MIN(lt_allow_clusters(device, attend_short<format>), tiles);
    while (blocks < most && 2 * blocks * clusters <= device->processors)
        blocks *= 2;
    int each = (int)lt_ceil_div(tiles, blocks);
    if (each * lt_ceil_div(clusters, device->processors) > MOST_TILES)
        return false;
    call.stages = LT_MIN(each, MAX_STAGES);
    lt_launch(device, attend_short<format>,
              {dim3(blocks, call.batch.tokens, (unsigned)groups), THREADS,
               offsetof(short_shared, stages) + call.stages * STAGE_BYTES, (unsigned)blocks},
              call);
    return true;
}

static bool takes_rows(const lt_paged_rows &cache) {
    if (((uintptr_t)cache.data | cache.page_bytes) % 16)
        return false;
    if (cache.format == LT_ROWS_FP8_SCALED)
        return lt_scale_span(&cache) == LATENT;
    return cache.format == LT_ROWS_PLAIN ? cache.dtype == LT_BF16 : !lt_is_narrow(cache.format);
}

bool lt_attend_short(lt_exec exec, const lt_attend_paged_args &args) {
    const lt_attention_shape &shape = args.shape;
    const lt_attention_options &options = args.options;
    const lt_paged_rows &cache = args.cache;
    bool latent = shape.kv_heads == 1 && shape.value_offset == 0 && shape.value_dim == LATENT &&
                  (shape.key_dim == WIDTH || shape.key_dim == LATENT) && cache.width == shape.key_dim;
    if (!args.batch.likely_length || exec.device->batch_invariant || !latent || options.window ||
        options.soft_cap || options.slopes || !takes_rows(cache) || args.queries.dtype != LT_BF16 ||
        !lt_rows_aligned(args.queries) || !lt_rows_aligned(args.output))
        return false;
    short_call call = {args.batch, options.first_rows, cache, args.queries, args.output, args.lse};
    call.scale = args.scale * LT_LOG2_E;
    call.heads = shape.heads;
    call.page_shift = __builtin_ctz(cache.page_size);
    call.row_bytes = lt_row_pitch(&cache);
    return (cache.format == LT_ROWS_PLAIN        ? launch<LT_ROWS_PLAIN>
            : cache.format == LT_ROWS_FP8_DS_MLA ? launch<LT_ROWS_FP8_DS_MLA>
                                                 : launch<LT_ROWS_FP8>)(exec.device, call);
}
