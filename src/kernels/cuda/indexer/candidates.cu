/* Candidates. In both kernels x is the token, and the blocks along y take turns at its row of scores. */
#include "kernels/candidates.h"
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/operations.h"

enum { THREADS = 256, RESIDENT_BLOCKS = 8, MOST_STAGED = 4096 };

static lt_grid grid_for(const lt_device *device, int tokens, int64_t longest) {
    unsigned to_fill = lt_blocks_for(RESIDENT_BLOCKS * device->processors, LT_MAX(tokens, 1));
    return {dim3(tokens, LT_MAX(LT_MIN(to_fill, lt_blocks_for(longest, THREADS)), 1)), THREADS};
}

static __global__ void __launch_bounds__(THREADS)
    block_scores(const __grid_constant__ lt_block_scores_args args) {
    lt_wait_for_inputs();
    int t = blockIdx.x, own = blockIdx.y * THREADS + threadIdx.x, blocks = lt_visible_blocks(&args, t);
    if (own == 0)
        args.visible_blocks[t] = {0, blocks};
    for (int block = own; block < blocks; block += gridDim.y * THREADS)
        lt_score_block(&args, t, block);
}

void lt_cuda_block_scores(lt_exec exec, const lt_block_scores_args *args) {
    lt_launch_batch_writer(exec.device, block_scores,
                           grid_for(exec.device, args->tokens, args->block_scores.stride), *args);
}

static __global__ void __launch_bounds__(THREADS)
    keep_candidates(const __grid_constant__ lt_keep_candidates_args args) {
    __shared__ int32_t staged[MOST_STAGED]; /* a search in global memory would take a dozen trips there */
    lt_let_next_start();
    int t = blockIdx.x, first = args.visible[t].first + blockIdx.y * THREADS, end = args.visible[t].end;
    lt_keep_candidates_args own = args;
    own.candidates += (int64_t)t * args.k;
    own.scores = lt_rows_at(args.scores, t, 0);
    lt_wait_for_inputs();
    if (first < end && args.k <= MOST_STAGED) {
#pragma unroll 8
        for (int i = threadIdx.x; i < args.k; i += THREADS)
            staged[i] = own.candidates[i];
        own.candidates = staged;
        __syncthreads();
    }
    for (int row = first + threadIdx.x; row < end; row += gridDim.y * THREADS)
        lt_keep_if_candidate(&own, 0, row);
}

void lt_cuda_keep_candidates(lt_exec exec, const lt_keep_candidates_args *args) {
    lt_launch(exec.device, keep_candidates, grid_for(exec.device, args->tokens, args->scores.stride), *args);
}
