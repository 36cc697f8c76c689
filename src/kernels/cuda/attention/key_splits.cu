#include "kernels/cuda/common.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/key_splits.h"

enum { THREADS = 256 };

/* A block has a split. */
static __global__ void __launch_bounds__(THREADS) split_keys(const lt_split_keys_args args) {
    lt_wait_for_inputs();
    lt_cut_split(&args, blockIdx.x, threadIdx.x, THREADS);
    __syncthreads();
    lt_join_split(&args, blockIdx.x, threadIdx.x, THREADS);
}

void lt_cuda_split_keys(lt_exec exec, const lt_split_keys_args *args) {
    lt_launch_batch_writer(exec.device, split_keys, {(unsigned)args->splits, THREADS}, *args);
}
