/* Joint attention over rows of 512, on tensor cores. No two queries share their rows, and a tensor rank has
 * few heads, so a block takes one query and the products are transposed: 16 rows by 8 heads.
 *
 * Each of four warps has a quarter of the columns. It reads them straight into registers, dequantises them
 * once, and uses them first as keys and then, transposed, as values. Only partial scores go through shared
 * memory. With few queries, several blocks split a query's rows and a second kernel merges their results. */
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/joint_rows.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * LT_WARP,
    TILE = 16,                        /* rows */
    SET_HEADS = 8,                    /* of one product */
    RUNS = WIDTH / WARPS / (4 * RUN), /* that a lane has in each of two rows */
    PAIRS = RUNS * RUN / 2,           /* registers for a lane's part of a row. */
    MAX_SPLITS = LT_WARP
};

LT_DEVICE int run_column(int run, int quad_lane = threadIdx.x % 4) {
    return (threadIdx.x / LT_WARP * RUNS + run) * 4 * RUN + quad_lane * RUN;
}

LT_DEVICE uint32_t transpose(uint32_t matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

/* Rows. */

/* A query's rows, as tiles: those of its window, and then the compressed ones. */
struct query_rows {
    lt_visible window, compressed; /* the second counts entries if there is a list */
    const int32_t *window_pages, *compressed_pages, *list;
    int window_tiles, tiles;
};

LT_DEVICE int tiles_in(lt_visible rows) {
    return (max(rows.end - rows.first, 0) + TILE - 1) / TILE;
}

/* Finds a token's rows, and waits for the kernel's inputs as late as it can. */
LT_DEVICE query_rows find_rows(const lt_attend_joint_args &args, int token) {
    const lt_attention_batch &batch = args.window.batch;
    int64_t table = lt_table_start(batch, lt_sequence_of_token(batch.query_starts, batch.sequences, token));
    query_rows rows = {lt_window_rows(args, token)};
    rows.window_pages = batch.page_tables + table;
    rows.compressed_pages = args.page_tables + table;
    if (args.visible)
        rows.compressed = args.visible[token];
    lt_wait_for_inputs();
    if (args.slots) {
        rows.list = args.slots + (int64_t)token * args.k;
        rows.compressed = {0, args.counts[token]};
    }
    rows.window_tiles = tiles_in(rows.window);
    rows.tiles = rows.window_tiles + tiles_in(rows.compressed);
    return rows;
}

LT_DEVICE const lt_paged_rows &cache_of(const lt_attend_joint_args &args, const query_rows &rows, int tile) {
    return tile < rows.window_tiles ? args.window.cache : args.compressed;
}

/* Lane 4g + c has rows g and g + 8 of a tile. One that is absent has the slot of the last row. */
struct tile_slots {
    int slots[2];
    bool present[2];
};

LT_DEVICE tile_slots find_slots(const lt_attend_joint_args &args, const query_rows &rows, int tile) {
    bool in_window = tile < rows.window_tiles;
    lt_visible range = in_window ? rows.window : rows.compressed;
    const int32_t *table = in_window ? rows.window_pages : rows.list ? rows.list : rows.compressed_pages;
    int shift = in_window || !rows.list ? lt_page_shift(cache_of(args, rows, tile)) : 0;
    tile_slots found;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = range.first + (tile - (in_window ? 0 : rows.window_tiles)) * TILE + 8 * half +
                  threadIdx.x % LT_WARP / 4;
        found.present[half] = row < range.end;
        row = min(row, range.end - 1);
        found.slots[half] = table[row >> shift] << shift | (row & ((1 << shift) - 1));
    }
    return found;
}

LT_DEVICE bool is_in_bf16(lt_row_format format, int run) {
    static_assert(4 * RUN == LT_DS_ROPE);
    return format == LT_ROWS_PLAIN ||
           (format == LT_ROWS_MXFP8_ROPE && run == RUNS - 1 && threadIdx.x >= THREADS - LT_WARP);
}

template <lt_row_format FORMAT>
LT_DEVICE void fetch(const lt_paged_rows &cache, const tile_slots &tile, lt_stored_run (&runs)[2][RUNS]) {
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++)
        runs[i / RUNS][i % RUNS].fetch<FORMAT>(cache, tile.slots[i / RUNS], run_column(i % RUNS),
                                               is_in_bf16(FORMAT, i % RUNS));
}

template <lt_row_format FORMAT>
LT_DEVICE void dequantize(const lt_stored_run (&runs)[2][RUNS], uint32_t (&pairs)[2][PAIRS]) {
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++)
        runs[i % 2][i / 2].dequantize(FORMAT, is_in_bf16(FORMAT, i / 2), &pairs[i % 2][i / 2 * RUN / 2]);
}

/* Queries and results. */

/* Only the last run can turn. Returns the sum of the squares of the warp's columns. */
LT_DEVICE float load_query(const lt_attend_joint_args &args, int token, int head, uint32_t (&pairs)[PAIRS]) {
    const lt_attend_paged_args &whole = args.window;
    const uint4 *query = (const uint4 *)((const lt_bf16 *)whole.queries.data + token * whole.queries.stride +
                                         min(head, whole.shape.heads - 1) * WIDTH);
    uint4 vec8s[PAIRS / 4];
#pragma unroll
    for (int i = 0; i < PAIRS / 4; i++)
        vec8s[i] = query[run_column(i / 2) / 8 + i % 2];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < PAIRS / 4; i++) {
        uint4 words = lt_prepare_query(args, token, run_column(i / 2) + i % 2 * 8, i / 2 == RUNS - 1,
                                       vec8s[i], squares);
        pairs[4 * i] = words.x, pairs[4 * i + 1] = words.y, pairs[4 * i + 2] = words.z,
                  pairs[4 * i + 3] = words.w;
    }
    return lt_warp_sum(squares, 4);
}

/* The whole block calls this for one head, with four columns each. Of `weights`, y is the sum of the weights
 * of the rows in `sums`, and a score of x, in units of log 2, has weight 1. */
LT_DEVICE void finish(const lt_attend_joint_args &args, int token, int head, const lt_rotation &rotation,
                      float sink, float4 sums, float2 weights) {
    const lt_attend_paged_args &whole = args.window;
    if (whole.lse && threadIdx.x == 0)
        whole.lse[(int64_t)token * whole.shape.heads + head] =
            (weights.x + __log2f(weights.y)) * (1 / LOG2_E);
    float share = lt_final_share(weights.x, weights.y, sink);
    sums = rotation.turn(sums, -1);
    uint2 *to = (uint2 *)((lt_bf16 *)whole.output.data + token * whole.output.stride + head * WIDTH);
    to[threadIdx.x] = {lt_pack_bf16(sums.x * share, sums.y * share),
                       lt_pack_bf16(sums.z * share, sums.w * share)};
}

struct partial_results {
    float4 *sums;    /* [tokens][heads][splits][THREADS] */
    float2 *weights; /* [tokens][heads][splits]: the top and the total */
};

/* x is the token and y the head. */
static __global__ void __launch_bounds__(THREADS)
    merge_splits(const __grid_constant__ lt_attend_joint_args args, partial_results partial, int splits) {
    lt_let_next_start();
    float sink = lt_sink_of(args, blockIdx.y);
    lt_wait_for_inputs();
    lt_rotation rotation(args, blockIdx.x, 4 * threadIdx.x);
    int lane = threadIdx.x % LT_WARP, first = (blockIdx.x * gridDim.y + blockIdx.y) * splits;
    float2 own = lane < splits ? partial.weights[first + lane] : float2{-INFINITY, 0};
    float4 parts[MAX_SPLITS], sums = {};
#pragma unroll
    for (int split = 0; split < MAX_SPLITS; split++)
        parts[split] = split < splits ? partial.sums[(first + split) * THREADS + threadIdx.x] : float4{};
    float top = lt_warp_max(own.x), weight = own.y == 0 ? 0 : exp2f(own.x - top);
#pragma unroll
    for (int split = 0; split < MAX_SPLITS; split++) {
        float share = __shfl_sync(LT_ALL_LANES, weight, split);
        sums = {sums.x + share * parts[split].x, sums.y + share * parts[split].y,
                sums.z + share * parts[split].z, sums.w + share * parts[split].w};
    }
    finish(args, blockIdx.x, blockIdx.y, rotation, sink, sums, {top, lt_warp_sum(weight * own.y)});
}

/* The softmax and the sums of eight heads, of which lane 4g + c has 2c and 2c + 1. */
struct head_set {
    uint32_t query[PAIRS]; /* of head g */
    float scales[2], tops[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    float sums[PAIRS / 2][4] = {};

    __device__ float4 score(const uint32_t (&rows)[2][PAIRS]) const {
        float dots[2][4] = {};
#pragma unroll
        for (int j = 0; j < PAIRS; j += 2)
            lt_mma(dots[j / 2 % 2], {rows[0][j], rows[1][j], rows[0][j + 1], rows[1][j + 1]}, query[j],
                   query[j + 1]);
        return {dots[0][0] + dots[1][0], dots[0][1] + dots[1][1], dots[0][2] + dots[1][2],
                dots[0][3] + dots[1][3]};
    }

    __device__ void raise_top(int i, float top) {
#pragma unroll
        for (int distance = 4; distance < LT_WARP; distance *= 2)
            top = fmaxf(top, __shfl_xor_sync(LT_ALL_LANES, top, distance));
        float fade = top > tops[i] ? lt_fast_exp2(tops[i] - top) : 1;
        tops[i] = fmaxf(tops[i], top);
        totals[i] *= fade;
#pragma unroll
        for (auto &four : sums) {
            four[i] *= fade;
            four[2 + i] *= fade;
        }
    }

    /* From each warp's part of the dot products to the weights, as the second operand of a product. */
    __device__ uint2 weigh(const float4 (&parts)[WARPS][LT_WARP], const bool (&present)[2]) {
        float scores[4] = {};
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            float4 part = parts[warp][threadIdx.x % LT_WARP];
            scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            scores[i] = present[i / 2] ? scores[i] * scales[i % 2] : -INFINITY;
        float even = fmaxf(scores[0], scores[2]), odd = fmaxf(scores[1], scores[3]);
        if (__any_sync(LT_ALL_LANES, even > tops[0] + SLACK || odd > tops[1] + SLACK)) {
            raise_top(0, even);
            raise_top(1, odd);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            totals[i % 2] += scores[i] = lt_fast_exp2(scores[i] - tops[i % 2]);
        return {transpose(lt_pack_bf16(scores[0], scores[1])), transpose(lt_pack_bf16(scores[2], scores[3]))};
    }

    /* The padding spreads the heads over the banks. */
    __device__ void store(float (*outputs)[WIDTH + 4], float2 *weights) {
        int g = threadIdx.x % LT_WARP / 4, c = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 2; i++) {
#pragma unroll
            for (int distance = 4; distance < LT_WARP; distance *= 2)
                totals[i] += __shfl_xor_sync(LT_ALL_LANES, totals[i], distance);
            if (threadIdx.x < 4)
                weights[2 * c + i] = {tops[i], totals[i]};
#pragma unroll
            for (int j = 0; j < PAIRS; j++)
                outputs[2 * c + i][run_column(2 * j / RUN, g / 2) + j % (RUN / 2) / 4 * 8 + j % 4 +
                                   g % 2 * 4] = sums[j / 2][j % 2 * 2 + i];
        }
    }
};

/* x is the token, y a run of heads and z the split. */
template <lt_row_format WINDOW, lt_row_format COMPRESSED, int SETS>
static __global__ void __launch_bounds__(THREADS, 4 - SETS)
    attend(const __grid_constant__ lt_attend_joint_args args, partial_results partial) {
    constexpr int HEADS = SETS * SET_HEADS;
    __shared__ float4 dots[2][SETS][WARPS][LT_WARP];
    __shared__ __align__(16) float outputs[HEADS][WIDTH + 4];
    __shared__ float2 weights[HEADS];
    __shared__ float squares[HEADS][WARPS];
    lt_let_next_start();
    int token = blockIdx.x, first_head = blockIdx.y * HEADS, lane = threadIdx.x % LT_WARP,
        warp = threadIdx.x / LT_WARP;
    float sinks = lt_sink_of(args, first_head + lane);
    query_rows rows = find_rows(args, token);
    int tile = rows.tiles * blockIdx.z / gridDim.z, end = rows.tiles * (blockIdx.z + 1) / gridDim.z;
    tile_slots slots = {}, next_slots = {};
    if (tile < end) {
        slots = find_slots(args, rows, tile);
        next_slots = find_slots(args, rows, min(tile + 1, end - 1));
    }
    lt_stored_run stored[2][RUNS] = {};
    auto fetch_tile = [&](int number) {
        if (WINDOW == COMPRESSED || number < rows.window_tiles)
            fetch<WINDOW>(cache_of(args, rows, number), slots, stored);
        else
            fetch<COMPRESSED>(args.compressed, slots, stored);
    };

    head_set sets[SETS];
#pragma unroll
    for (int s = 0; s < SETS; s++) {
        int head = s * SET_HEADS + lane / 4;
        float sum = load_query(args, token, first_head + head, sets[s].query);
        if (lane % 4 == 0)
            squares[head][warp] = sum;
    }
    if (tile < end)
        fetch_tile(tile);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * SETS; i++) {
        const float *sums = squares[i / 2 * SET_HEADS + lane % 4 * 2 + i % 2];
        sets[i / 2].scales[i % 2] = lt_score_scale(args, sums[0] + sums[1] + sums[2] + sums[3]);
    }

    for (; tile < end; tile++) {
        uint32_t pairs[2][PAIRS];
        bool present[2] = {slots.present[0], slots.present[1]};
        if (WINDOW == COMPRESSED || tile < rows.window_tiles)
            dequantize<WINDOW>(stored, pairs);
        else
            dequantize<COMPRESSED>(stored, pairs);
        slots = next_slots;
        if (tile + 1 < end) {
            fetch_tile(tile + 1);
            next_slots = find_slots(args, rows, min(tile + 2, end - 1));
        }
#pragma unroll
        for (int s = 0; s < SETS; s++)
            dots[tile % 2][s][warp][lane] = sets[s].score(pairs);
        __syncthreads();
        uint2 shares[SETS];
#pragma unroll
        for (int s = 0; s < SETS; s++)
            shares[s] = sets[s].weigh(dots[tile % 2][s], present);
#pragma unroll
        for (int j = 0; j < PAIRS; j += 2) {
            uint32_t values[4] = {transpose(pairs[0][j]), transpose(pairs[0][j + 1]), transpose(pairs[1][j]),
                                  transpose(pairs[1][j + 1])};
#pragma unroll
            for (int s = 0; s < SETS; s++)
                lt_mma(sets[s].sums[j / 2], values, shares[s].x, shares[s].y);
        }
    }

    lt_rotation rotation(args, token, 4 * threadIdx.x);
#pragma unroll
    for (int s = 0; s < SETS; s++)
        sets[s].store(outputs + s * SET_HEADS, weights + s * SET_HEADS);
    __syncthreads();
    int heads = args.window.shape.heads;
#pragma unroll 1
    for (int head = 0; head < min(HEADS, heads - first_head); head++) {
        float4 sums = ((const float4 *)outputs[head])[threadIdx.x];
        if (gridDim.z == 1) {
            finish(args, token, first_head + head, rotation, __shfl_sync(LT_ALL_LANES, sinks, head), sums,
                   weights[head]);
            continue;
        }
        int index = (token * heads + first_head + head) * gridDim.z + blockIdx.z;
        partial.sums[index * THREADS + threadIdx.x] = sums;
        if (threadIdx.x == 0)
            partial.weights[index] = weights[head];
    }
}

typedef void joint_kernel(lt_attend_joint_args, partial_results);

bool lt_cuda_attend_joint(lt_exec exec, const lt_attend_joint_args *args) {
    const lt_attend_paged_args &whole = args->window;
    int tokens = whole.batch.tokens, heads = whole.shape.heads, processors = exec.device->processors;
    int sets = heads > SET_HEADS && tokens * heads > processors ? 2 : 1;
    joint_kernel *kernel = NULL;
    if (!lt_with_joint_formats(*args, [&](auto window, auto compressed) {
            kernel = sets == 1 ? attend<window.value, compressed.value, 1>
                               : attend<window.value, compressed.value, 2>;
        }))
        return false;
    unsigned head_runs = lt_blocks_for(heads, sets * SET_HEADS);
    int64_t to_fill = (4 - sets) * processors / LT_MAX(tokens * head_runs, 1u);
    int64_t fitting = exec.scratch_bytes / 2 / ((size_t)LT_MAX(tokens, 1) * heads * THREADS * sizeof(float4));
    int64_t most_tiles = lt_ceil_div(whole.options.window, TILE) + lt_ceil_div(args->most_rows, TILE);
    int64_t most_splits =
        exec.device->batch_invariant ? 1 : LT_MIN((most_tiles + 1) / 2, (int64_t)MAX_SPLITS);
    int splits = (int)LT_MAX(LT_MIN(LT_MIN(to_fill, fitting), most_splits), 1);
    partial_results partial = {};
    if (splits > 1) {
        partial.sums =
            (float4 *)lt_scratch_take(&exec, (size_t)tokens * heads * splits * THREADS * sizeof(float4));
        partial.weights = (float2 *)exec.scratch;
    }
    lt_launch(exec.device, kernel, {dim3(tokens, head_runs, splits), THREADS}, *args, partial);
    if (splits > 1)
        lt_launch(exec.device, merge_splits, {dim3(tokens, heads), THREADS}, *args, partial, splits);
    return true;
}
