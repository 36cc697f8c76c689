/* Hyper-connections, and HY V4's gate on attention. */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/residual/four_streams.h"
#include "kernels/cuda/vec8.cuh"
#include "kernels/streams.h"

enum { WARPS = 8, THREADS = WARPS * LT_WARP };

/* x is the token, y a run of WARPS heads. */
static __global__ void __launch_bounds__(THREADS) gate_heads(lt_gate_heads_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int64_t token = blockIdx.x;
    int head = blockIdx.y * WARPS + threadIdx.x / LT_WARP, width = args.head_dim;
    if (head >= args.heads)
        return;
    float kept = args.sinks ? lt_sigmoid(args.lse[token * args.heads + head] - args.sinks[head]) : 1;
    lt_rows row = lt_rows_at(args.rows, token, head * width),
            gate = lt_rows_at(args.gates, token, head * width);
    for (int column = threadIdx.x % LT_WARP * LT_VEC8; column < width; column += LT_WARP * LT_VEC8) {
        float values[LT_VEC8], gates[LT_VEC8];
        lt_vec8 fetched = lt_fetch_vec8(gate.data, gate.dtype, column, args.gates.data ? width : 0);
        lt_unpack_vec8(lt_fetch_vec8(row.data, row.dtype, column, width), row.dtype, values);
        lt_unpack_vec8(fetched, gate.dtype, gates);
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
            values[i] *= args.gates.data ? kept * lt_sigmoid(gates[i]) : kept;
        lt_store_vec8(row.data, row.dtype, column, width, values);
    }
}

void lt_cuda_gate_heads(lt_exec exec, const lt_gate_heads_args *args) {
    lt_launch(exec.device, gate_heads, {dim3(args->tokens, lt_blocks_for(args->heads, WARPS)), THREADS},
              *args);
}

/* Mixing takes two kernels, so that even one token's weights are read by many blocks. The first updates a
 * slice of every stream, for a warp's worth of tokens each, and leaves that slice's part of each token's
 * sums: the product with every row of the weight, and last the sum of squares. */

enum { SLICE = 128, LANE_COLUMNS = SLICE / LT_WARP, MIX_COLUMNS = 4 * THREADS };

struct partial_sums {
    float *data; /* [tokens][sums][slices] */
    int sums, slices;

    __device__ float *of(int token, int sum) const {
        return data + ((int64_t)token * sums + sum) * slices;
    }
};

LT_DEVICE int own_column(int i) {
    return blockIdx.y * SLICE + i * LT_WARP + threadIdx.x % LT_WARP;
}

/* A warp updates one token, and copies the result to `staged`. Returns the lane's sum of squares. */
LT_DEVICE float update_token(const lt_hyper_connection_args &args, int token, float (*staged)[SLICE]) {
    const float *gains = lt_write_gains_of(args, token);
    float *output = (float *)lt_row(args.block_output, token), squares = 0;
#pragma unroll 1
    for (int i = 0; i < LANE_COLUMNS; i++) {
        int column = own_column(i);
        bool inside = column < args.width;
        float added = inside && !args.written ? output[column] : 0, before[LT_MAX_STREAMS];
#pragma unroll
        for (int s = 0; s < LT_MAX_STREAMS; s++)
            before[s] = inside && s < args.count && !args.first
                            ? lt_read(args.streams, token, s * args.width + column)
                            : 0;
#pragma unroll 1
        for (int to = 0; to < args.count; to++) {
            float value = lt_updated_element(&args, gains, added, before, to);
            if (inside)
                lt_write(args.streams, token, to * args.width + column, value);
            value = args.streams.dtype == LT_F32 ? value : lt_from_bf16(lt_round_to_bf16(value).bits);
            staged[to][column % SLICE] = inside ? value : 0;
            squares += inside ? value * value : 0;
        }
        if (inside)
            output[column] = 0;
    }
    return squares;
}

/* x is a run of WARPS tokens, y the slice. After the update a warp takes a row of the weight. */
static __global__ void __launch_bounds__(THREADS)
    update_streams(lt_hyper_connection_args args, partial_sums partial) {
    __shared__ float staged[WARPS][LT_MAX_STREAMS][SLICE];
    const lt_weight &weight = args.mixer.weight;
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    int first = blockIdx.x * WARPS, tokens = min(args.tokens - first, WARPS);
    lt_let_next_start();
    lt_wait_for_inputs();
    if (warp < tokens) {
        float squares = lt_warp_sum(update_token(args, first + warp, staged[warp]));
        if (lane == 0)
            partial.of(first + warp, weight.rows)[blockIdx.y] = squares;
    }
    for (int row = warp, round = 0; round < weight.rows; row += WARPS, round += WARPS) {
        float weights[LT_MAX_STREAMS][LANE_COLUMNS];
#pragma unroll
        for (int s = 0; s < LT_MAX_STREAMS; s++)
#pragma unroll
            for (int i = 0; i < LANE_COLUMNS; i++)
                weights[s][i] = row < weight.rows && s < args.count && own_column(i) < args.width
                                    ? lt_read(weight.data, weight.dtype,
                                              (int64_t)row * weight.columns + s * args.width + own_column(i))
                                    : 0;
        __syncthreads();
        for (int t = 0; t < tokens && row < weight.rows; t++) {
            float dot = 0;
#pragma unroll
            for (int s = 0; s < LT_MAX_STREAMS && s < args.count; s++)
#pragma unroll
                for (int i = 0; i < LANE_COLUMNS; i++)
                    dot += weights[s][i] * staged[t][s][i * LT_WARP + lane];
            dot = lt_warp_sum(dot);
            if (lane == 0)
                partial.of(first + t, row)[blockIdx.y] = dot;
        }
    }
}

/* The whole block turns the first `rows` of a token's sums into gains, with eight lanes for each. */
LT_DEVICE void find_gains(const lt_hyper_connection_args &args, const partial_sums &partial, int token,
                          int rows, float *gains) {
    enum { LANES = 8 };
    const lt_hyper_connection &mixer = args.mixer;
    for (int first = 0; first + (int)threadIdx.x / LT_WARP * (LT_WARP / LANES) < rows;
         first += THREADS / LANES) {
        int row = min(first + (int)threadIdx.x / LANES, rows - 1);
        float dot = 0, squares = 0;
#pragma unroll 8
        for (int slice = threadIdx.x % LANES; slice < partial.slices; slice += LANES) {
            dot += partial.of(token, row)[slice];
            squares += partial.of(token, mixer.weight.rows)[slice];
        }
        float scale = rsqrtf(lt_warp_sum(squares, LANES) / mixer.weight.columns + mixer.norm_epsilon);
        gains[row] = lt_stream_gain(&mixer, args.count, row, lt_warp_sum(dot, LANES) * scale);
    }
    __syncthreads();
}

/* A warp makes C, with a lane for each line. */
LT_DEVICE void sinkhorn(const lt_hyper_connection &mixer, int count, float *c) {
    for (int step = 0; step < 2 * mixer.sinkhorn_iterations; step++) {
        if (threadIdx.x < count)
            lt_sinkhorn_step(c, count, mixer.floor, step, threadIdx.x);
        __syncwarp();
    }
}

LT_DEVICE void store_gains(const lt_hyper_connection_args &args, int token, float *gains) {
    int lane = threadIdx.x, count = args.count, rows = args.mixer.weight.rows;
    if (args.later_read_gains && lane < count)
        args.later_read_gains[(int64_t)token * count + lane] = gains[lane];
    if (rows > 2 * count)
        sinkhorn(args.mixer, count, gains + 2 * count);
    __syncwarp();
    for (int row = count + lane; row < rows; row += LT_WARP)
        lt_write_gains_of(args, token)[row - count] = gains[row];
}

/* x is the token. Along y, the first block leaves the gains for later calls, and each other one makes
 * MIX_COLUMNS of the input. */
static __global__ void __launch_bounds__(THREADS)
    read_streams(const __grid_constant__ lt_hyper_connection_args args, partial_sums partial) {
    enum { OWN = MIX_COLUMNS / THREADS };
    __shared__ float gains[LT_MAX_MIXES];
    lt_let_next_start();
    lt_wait_for_inputs();
    int token = blockIdx.x, rows = args.mixer.weight.rows,
        first = (blockIdx.y - 1) * MIX_COLUMNS + threadIdx.x;
    if (blockIdx.y == 0) {
        find_gains(args, partial, token, rows, gains);
        if (threadIdx.x < LT_WARP)
            store_gains(args, token, gains);
        return;
    }
    float values[LT_MAX_STREAMS][OWN], sums[OWN] = {};
#pragma unroll
    for (int s = 0; s < LT_MAX_STREAMS && s < args.count; s++)
#pragma unroll
        for (int i = 0; i < OWN; i++)
            values[s][i] =
                lt_read(args.streams, token, s * args.width + min(first + i * THREADS, args.width - 1));
    find_gains(args, partial, token, min(rows, args.count), gains);
#pragma unroll
    for (int s = 0; s < LT_MAX_STREAMS && s < args.count; s++)
#pragma unroll
        for (int i = 0; i < OWN; i++)
            sums[i] += lt_read_gain(&args, token, s, gains[s]) * values[s][i];
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (first + i * THREADS < args.width)
            lt_write(args.block_input, token, first + i * THREADS, sums[i]);
}

static void mix_any_streams(lt_exec exec, const lt_hyper_connection_args &args, partial_sums partial) {
    lt_launch(exec.device, update_streams, {dim3(lt_blocks_for(args.tokens, WARPS), partial.slices), THREADS},
              args, partial);
    lt_launch(exec.device, read_streams,
              {dim3(args.tokens, 1 + lt_blocks_for(args.width, MIX_COLUMNS)), THREADS}, args, partial);
}

void lt_cuda_hyper_connection(lt_exec exec, const lt_hyper_connection_args *args) {
    if (lt_mix_four_streams(exec, *args))
        return;
    partial_sums partial = {(float *)exec.scratch, args->mixer.weight.rows + 1,
                            (int)lt_blocks_for(args->width, SLICE)};
    int64_t room = exec.scratch_bytes / sizeof(float) / partial.sums / partial.slices;
    for (int64_t done = 0; done < args->tokens; done += room)
        mix_any_streams(exec, lt_some_tokens(*args, done, room), partial);
}
