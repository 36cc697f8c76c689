#include "kernels/cuda/common.cuh"
#include "kernels/validation.h"

enum { THREADS = 256, WARPS = THREADS / LT_WARP };

/* A block has one sequence. Each checks all the starts for itself, which saves a launch. */
static __global__ void __launch_bounds__(THREADS) sanitize_batch(const lt_sanitize_batch_args args) {
    __shared__ int rows;
    lt_let_next_start();
    lt_wait_for_inputs();
    if (threadIdx.x == 0)
        rows = INT32_MAX;
    bool sound = __syncthreads_and(lt_starts_are_sound(&args, threadIdx.x, THREADS));
    atomicMin(&rows, lt_rows_in_pages(&args, sound, blockIdx.x, threadIdx.x, THREADS));
    __syncthreads();
    lt_write_sanitized(&args, sound, blockIdx.x, rows, threadIdx.x, THREADS);
}

static __global__ void __launch_bounds__(THREADS) sanitize_lists(const lt_sanitize_lists_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    lt_sanitize_list(&args, blockIdx.x, threadIdx.x, THREADS);
}

static __global__ void __launch_bounds__(THREADS) join_rows(const lt_join_rows_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int t = blockIdx.x, front = args.front_width;
    for (int i = threadIdx.x; i < front + args.back_width; i += THREADS)
        lt_write(args.output, t, i, i < front ? lt_read(args.front, t, i) : lt_read(args.back, t, i - front));
    if (threadIdx.x == 0)
        lt_sanitize_slot(&args, t);
}

/* A warp has one head of one token. */
static __global__ void __launch_bounds__(THREADS) deliver(const lt_deliver_args args) {
    lt_wait_for_inputs();
    int64_t pair = (int64_t)blockIdx.x * WARPS + threadIdx.x / LT_WARP;
    int64_t t = pair / args.heads, first = pair % args.heads * args.value_dim;
    if (t >= args.tokens)
        return;
    float share = lt_share_beside_sink(&args, pair);
    if (share != 1 || args.output.data != args.result.data)
        for (int64_t i = first + threadIdx.x % LT_WARP; i < first + args.value_dim; i += LT_WARP)
            lt_write(args.output, t, i, share * lt_read(args.result, t, i));
    __syncwarp();
    if (threadIdx.x % LT_WARP == 0)
        lt_deliver_lse(&args, pair);
}

static void launch_sanitize_batch(lt_device *device, const lt_sanitize_batch_args *args) {
    lt_launch_batch_writer(device, sanitize_batch, {(unsigned)args->sequences, THREADS}, *args);
}

static void launch_sanitize_lists(lt_device *device, const lt_sanitize_lists_args *args) {
    lt_launch(device, sanitize_lists, {(unsigned)args->tokens, THREADS}, *args);
}

static void launch_join_rows(lt_device *device, const lt_join_rows_args *args) {
    lt_launch(device, join_rows, {(unsigned)args->tokens, THREADS}, *args);
}

static void launch_deliver(lt_device *device, const lt_deliver_args *args) {
    lt_launch(device, deliver, {lt_blocks_for((int64_t)args->tokens * args->heads, WARPS), THREADS}, *args);
}

const lt_validation *lt_cuda_validation(void) {
    static const lt_validation table = {launch_sanitize_batch, launch_sanitize_lists, launch_join_rows,
                                        launch_deliver};
    return &table;
}
