/* Engram. */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vec8.cuh"
#include "kernels/engram.h"

/* Reading the host's memory takes long and few threads, so a few blocks do it beside the layers' kernels. */
enum { THREADS = 256, WARPS = THREADS / LT_WARP, MOST_FETCHING_BLOCKS = 64 };

/* A warp fetches a row at a time. */
static __global__ void __launch_bounds__(THREADS)
    engram_rows(const __grid_constant__ lt_engram_rows_args args) {
    lt_wait_for_inputs();
    const lt_engram &engram = args.engram;
    int lane = threadIdx.x % LT_WARP;
    for (int row = blockIdx.x * WARPS + threadIdx.x / LT_WARP; row < args.tokens * engram.tables;
         row += gridDim.x * WARPS) {
        int t = row / engram.tables, table = row % engram.tables;
        int s = lt_sequence_of_token(args.batch.query_starts, args.sequences, t);
        if (table == 0 && lane == 0)
            lt_save_engram_state(&args, s, t);
        int64_t start = lt_engram_row_start(&args, s, t, table);
        lt_rows to = lt_rows_at(args.output, t, table * engram.width);
        for (int column = lane * LT_VEC8; column < engram.width; column += LT_WARP * LT_VEC8) {
            uint64_t codes = *(const uint64_t *)(engram.codes + start + column);
            float scale = lt_from_e8m0(engram.scales[(start + column) / LT_ENGRAM_GROUP]), values[LT_VEC8];
#pragma unroll
            for (int i = 0; i < LT_VEC8; i++)
                values[i] = lt_from_e4m3((uint8_t)(codes >> 8 * i)) * scale;
            lt_store_vec8(to.data, to.dtype, column, engram.width, values);
        }
    }
}

/* It runs on the second stream, so neither it nor the next launch may overlap what that stream did before. */
void lt_cuda_engram_rows(lt_exec exec, const lt_engram_rows_args *args) {
    unsigned blocks = LT_MIN(lt_blocks_for(args->tokens * args->engram.tables, WARPS), MOST_FETCHING_BLOCKS);
    lt_cuda(exec.device)->next_launch_waits = true;
    lt_launch_batch_writer(exec.device, engram_rows, {blocks, THREADS}, *args);
}

enum { GATE_THREADS = 640 };

LT_DEVICE void load_vec8(const void *row, lt_dtype dtype, int column, int width, float (&values)[LT_VEC8]) {
    lt_unpack_vec8(lt_fetch_vec8(row, dtype, column, width), dtype, values);
}

/* x is the token and y the stream. */
static __global__ void __launch_bounds__(GATE_THREADS)
    engram_gate(const __grid_constant__ lt_engram_gate_args args) {
    constexpr int SPAN = GATE_THREADS * LT_VEC8;
    int first = blockIdx.y * args.width, width = args.width, own = threadIdx.x * LT_VEC8;
    lt_rows stream = lt_rows_at(args.streams, blockIdx.x, first);
    const float *projected = (const float *)lt_row(args.projected, blockIdx.x);
    lt_let_next_start();
    lt_prefetch_to_l2(args.query_gains + first + min(own, width - 1));
    lt_prefetch_to_l2(args.key_gains + first + min(own, width - 1));
    lt_wait_for_inputs();
    float dot = 0, stream_squares = 0, key_squares = 0, values[LT_VEC8], others[LT_VEC8];
    for (int column = own; column < width; column += SPAN) {
        float query_gains[LT_VEC8], key_gains[LT_VEC8];
        load_vec8(stream.data, stream.dtype, column, width, values);
        load_vec8(projected + first, LT_F32, column, width, others);
        load_vec8(args.query_gains + first, LT_F32, column, width, query_gains);
        load_vec8(args.key_gains + first, LT_F32, column, width, key_gains);
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++) {
            dot += values[i] * query_gains[i] * key_gains[i] * others[i];
            stream_squares += values[i] * values[i];
            key_squares += others[i] * others[i];
        }
    }
    float share =
        lt_engram_share(&args, lt_block_sum(dot), lt_block_sum(stream_squares), lt_block_sum(key_squares));
    for (int column = own; column < width; column += SPAN) {
        load_vec8(stream.data, stream.dtype, column, width, values);
        load_vec8(projected + args.count * width, LT_F32, column, width, others);
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
            values[i] += share * others[i];
        lt_store_vec8(stream.data, stream.dtype, column, width, values);
    }
}

void lt_cuda_engram_gate(lt_exec exec, const lt_engram_gate_args *args) {
    lt_launch(exec.device, engram_gate, {dim3(args->tokens, args->count), GATE_THREADS}, *args);
}
