/* From chosen pools to their positions. */
#include "kernels/compressor.h"
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/operations.h"

enum { THREADS = 128 };

static __global__ void __launch_bounds__(THREADS) expand_pools(const lt_expand_pools_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int entry = blockIdx.y * THREADS + threadIdx.x;
    if (entry < lt_expanded_length(&args))
        lt_expand_pool_entry(&args, blockIdx.x, entry);
}

void lt_cuda_expand_pools(lt_exec exec, const lt_expand_pools_args *args) {
    dim3 blocks((unsigned)args->tokens, lt_blocks_for(lt_expanded_length(args), THREADS));
    lt_launch(exec.device, expand_pools, {blocks, THREADS}, *args);
}
