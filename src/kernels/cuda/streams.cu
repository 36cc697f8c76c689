/* HY V4's residual streams and its gate on attention. */
#include "kernels/cuda/octets.cuh"
#include "kernels/cuda/operations.h"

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
    for (int column = threadIdx.x % LT_WARP * LT_OCTET; column < width; column += LT_WARP * LT_OCTET) {
        float values[LT_OCTET], gates[LT_OCTET];
        lt_octet fetched = lt_fetch_octet(gate.data, gate.dtype, column, args.gates.data ? width : 0);
        lt_unpack_octet(lt_fetch_octet(row.data, row.dtype, column, width), row.dtype, values);
        lt_unpack_octet(fetched, gate.dtype, gates);
#pragma unroll
        for (int i = 0; i < LT_OCTET; i++)
            values[i] *= args.gates.data ? kept * lt_sigmoid(gates[i]) : kept;
        lt_store_octet(row.data, row.dtype, column, width, values);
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
LT_DEVICE float update_token(const lt_mix_streams_args &args, int token, float (*staged)[SLICE]) {
    float *streams = (float *)lt_row(args.streams, token),
          *output = (float *)lt_row(args.block_output, token);
    float added[LANE_COLUMNS], values[LT_MAX_STREAMS][LANE_COLUMNS], gains[LT_MAX_STREAMS], squares = 0;
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++)
        added[i] = own_column(i) < args.width ? output[own_column(i)] : 0;
#pragma unroll
    for (int s = 0; s < LT_MAX_STREAMS; s++) {
        bool read = s < args.count && !args.first;
        gains[s] = read ? args.write_gains[(int64_t)token * args.count + s] : 1;
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++)
            values[s][i] = read && own_column(i) < args.width ? streams[s * args.width + own_column(i)] : 0;
    }
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++) {
        bool inside = own_column(i) < args.width;
#pragma unroll
        for (int s = 0; s < LT_MAX_STREAMS && s < args.count; s++) {
            float value = inside ? values[s][i] + gains[s] * added[i] : 0;
            staged[s][own_column(i) % SLICE] = value;
            squares += value * value;
            if (inside)
                streams[s * args.width + own_column(i)] = value;
        }
        if (inside)
            output[own_column(i)] = 0;
    }
    return squares;
}

/* x is a run of WARPS tokens, y the slice. After the update a warp takes a row of the weight. */
static __global__ void __launch_bounds__(THREADS)
    update_streams(lt_mix_streams_args args, partial_sums partial) {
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

LT_DEVICE float whole_sum(const partial_sums &partial, int token, int sum) {
    float own = 0;
    for (int slice = threadIdx.x % LT_WARP; slice < partial.slices; slice += LT_WARP)
        own += partial.of(token, sum)[slice];
    return lt_warp_sum(own);
}

/* x is the token, y a run of MIX_COLUMNS. */
static __global__ void __launch_bounds__(THREADS)
    read_streams(lt_mix_streams_args args, partial_sums partial) {
    __shared__ float read_gains[LT_MAX_STREAMS];
    lt_let_next_start();
    lt_wait_for_inputs();
    const lt_stream_mixer &mixer = args.mixer;
    int token = blockIdx.x, rows = mixer.weight.rows;
    for (int row = threadIdx.x / LT_WARP; row < rows; row += WARPS) {
        float scale = rsqrtf(whole_sum(partial, token, rows) / mixer.weight.columns + mixer.norm_epsilon);
        float gate = lt_sigmoid(whole_sum(partial, token, row) * scale * mixer.gains[row / args.count] +
                                mixer.bias[row]);
        if (threadIdx.x % LT_WARP)
            continue;
        if (row < args.count)
            read_gains[row] = gate + mixer.floor;
        else if (blockIdx.y == 0)
            args.write_gains[(int64_t)(token - 1) * args.count + row] = mixer.magnitude * gate + mixer.floor;
    }
    __syncthreads();
    const float *streams = (const float *)lt_row(args.streams, token);
    float sums[MIX_COLUMNS / THREADS] = {};
    int first = blockIdx.y * MIX_COLUMNS + threadIdx.x;
#pragma unroll 4
    for (int s = 0; s < args.count; s++)
#pragma unroll
        for (int i = 0; i < MIX_COLUMNS / THREADS; i++)
            sums[i] += read_gains[s] * streams[s * args.width + min(first + i * THREADS, args.width - 1)];
#pragma unroll
    for (int i = 0; i < MIX_COLUMNS / THREADS; i++)
        if (first + i * THREADS < args.width)
            ((float *)lt_row(args.block_input, token))[first + i * THREADS] = sums[i];
}

void lt_cuda_mix_streams(lt_exec exec, const lt_mix_streams_args *args) {
    partial_sums partial = {(float *)exec.scratch, args->mixer.weight.rows + 1,
                            (int)lt_blocks_for(args->width, SLICE)};
    int64_t room = exec.scratch_bytes / sizeof(float) / partial.sums / partial.slices;
    for (int64_t done = 0; done < args->tokens; done += room) {
        lt_mix_streams_args part = *args;
        part.tokens = (int)LT_MIN(room, args->tokens - done);
        part.streams = lt_rows_at(args->streams, done, 0);
        part.block_output = lt_rows_at(args->block_output, done, 0);
        part.block_input = lt_rows_at(args->block_input, done, 0);
        part.write_gains += done * args->count;
        lt_launch(exec.device, update_streams,
                  {dim3(lt_blocks_for(part.tokens, WARPS), partial.slices), THREADS}, part, partial);
        lt_launch(exec.device, read_streams,
                  {dim3(part.tokens, lt_blocks_for(args->width, MIX_COLUMNS)), THREADS}, part, partial);
    }
}
