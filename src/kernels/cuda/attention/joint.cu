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
    SET_HEADS = 8,                    /* of one product */
    RUNS = WIDTH / WARPS / (4 * RUN), /* that a lane has in each of two rows */
    PAIRS = RUNS * RUN / 2,           /* registers for a lane's part of a row. */
    MAX_SPLITS = LT_WARP
};

LT_DEVICE int run_column(int run, int quad_lane = threadIdx.x % 4) {
    return (threadIdx.x / LT_WARP * RUNS + run) * 4 * RUN + quad_lane * RUN;
}

/* Rows. */

LT_DEVICE bool is_in_bf16(lt_row_format format, int run) {
    static_assert(4 * RUN == LT_DS_ROPE);
    return format == LT_ROWS_PLAIN ||
           (format == LT_ROWS_MXFP8_ROPE && run == RUNS - 1 && threadIdx.x >= THREADS - LT_WARP);
}

template <lt_row_format FORMAT>
LT_DEVICE void fetch(const lt_paged_rows &cache, const lt_tile_slots &tile, lt_stored_run (&runs)[2][RUNS]) {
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
    uint4 stored[RUNS][2];
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++)
        stored[i / 2][i % 2] = query[run_column(i / 2) / 8 + i % 2];
    float squares = 0;
#pragma unroll
    for (int run = 0; run < RUNS; run++)
        squares += lt_prepare_query(args, token, run_column(run), run == RUNS - 1, stored[run],
                                    pairs + run * RUN / 2);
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

    /* From each warp's part of the dot products to the weights, as the second operand of a product. */
    __device__ uint2 weigh(const float4 (&parts)[WARPS][LT_WARP], const bool (&present)[2]) {
        float scores[4] = {};
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            float4 part = parts[warp][threadIdx.x % LT_WARP];
            scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
        }
        return lt_weigh_tile(scores, present, scales, tops, totals, sums);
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
    lt_query_rows rows(args, token);
    lt_wait_for_inputs();
    if (args.slots)
        rows.take_list(args, token);
    int tile = rows.tiles * blockIdx.z / gridDim.z, end = rows.tiles * (blockIdx.z + 1) / gridDim.z;
    lt_tile_slots slots = {}, next_slots = {};
    if (tile < end) {
        slots = rows.slots_of(args, tile);
        next_slots = rows.slots_of(args, min(tile + 1, end - 1));
    }
    lt_stored_run stored[2][RUNS] = {};
    auto fetch_tile = [&](int number) {
        if (WINDOW == COMPRESSED || number < rows.window_tiles)
            fetch<WINDOW>(rows.cache_of(args, number), slots, stored);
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
            next_slots = rows.slots_of(args, min(tile + 2, end - 1));
        }
#pragma unroll
        for (int s = 0; s < SETS; s++)
            dots[tile % 2][s][warp][lane] = lt_score_tile(pairs, sets[s].query);
        __syncthreads();
        uint2 shares[SETS];
#pragma unroll
        for (int s = 0; s < SETS; s++)
            shares[s] = sets[s].weigh(dots[tile % 2][s], present);
#pragma unroll
        for (int j = 0; j < PAIRS; j += 2) {
            uint32_t values[4] = {lt_transpose(pairs[0][j]), lt_transpose(pairs[0][j + 1]),
                                  lt_transpose(pairs[1][j]), lt_transpose(pairs[1][j + 1])};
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
