/* The compressor, in a launch of its own. */
#include "kernels/cuda/indexer/compressor.cuh"
#include "kernels/cuda/operations.h"

/* x is the token and y the part. */
static __global__ void __launch_bounds__(LT_COMPRESSOR_THREADS, 8)
    compress(const __grid_constant__ lt_compress_args args) {
    __shared__ lt_compressor_memory memory;
    lt_let_next_start();
    lt_compress_token(args, args.parts[blockIdx.y], blockIdx.x, memory, 0);
}

void lt_cuda_compress(lt_exec exec, const lt_compress_args *args) {
    lt_launch(exec.device, compress, {dim3(args->tokens, args->count), LT_COMPRESSOR_THREADS}, *args);
}
