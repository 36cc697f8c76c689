/* Converting a weight to e4m3 while it loads. */
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/operations.h"

enum { ROWS_AT_ONCE = 8, THREAD_ROWS = LT_BLOCK / ROWS_AT_ONCE };

/* A block of threads converts a block of the weight. Like every kernel that writes weights, it never lets the
 * next start early, and publishes its writes before it ends. */
static __global__ void __launch_bounds__(LT_BLOCK *ROWS_AT_ONCE)
    quantize(lt_weight from, uint8_t *data, float *scales) {
    __shared__ unsigned largest_bits; /* magnitudes order like their bits */
    if (threadIdx.x == 0 && threadIdx.y == 0)
        largest_bits = 0;
    __syncthreads();
    lt_wait_for_inputs();
    int column = blockIdx.x * LT_BLOCK + threadIdx.x, top = blockIdx.y * LT_BLOCK + threadIdx.y * THREAD_ROWS;
    int rows = column < from.columns ? from.rows - top : 0;
    int64_t first = (int64_t)top * from.columns + column;
    float values[THREAD_ROWS], largest = 0;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        values[i] = i < rows ? lt_read(from.data, from.dtype, first + i * from.columns) : 0;
        largest = fmaxf(largest, fabsf(values[i]));
    }
    atomicMax(&largest_bits, __float_as_uint(largest));
    __syncthreads();

    float scale = lt_block_scale(__uint_as_float(largest_bits));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++)
        if (i < rows)
            data[first + i * from.columns] = lt_to_e4m3(values[i] / scale);
    if (threadIdx.x == 0 && threadIdx.y == 0)
        scales[blockIdx.y * gridDim.x + blockIdx.x] = scale;
    __threadfence();
}

void lt_cuda_quantize(lt_exec exec, lt_weight from, uint8_t *data, float *scales) {
    dim3 blocks(lt_blocks_for(from.columns, LT_BLOCK), lt_blocks_for(from.rows, LT_BLOCK));
    lt_launch(exec.device, quantize, {blocks, {LT_BLOCK, ROWS_AT_ONCE}}, from, data, scales);
}
