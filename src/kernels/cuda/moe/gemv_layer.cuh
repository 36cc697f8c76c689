/* What the two kernels of gemv.cu share. */
#ifndef LT_KERNELS_CUDA_MOE_GEMV_LAYER_CUH
#define LT_KERNELS_CUDA_MOE_GEMV_LAYER_CUH

#include "kernels/cuda/moe/warp_dot.cuh"

#include <initializer_list>

/* The most warps of a multiprocessor that its registers allow, and of a CTA. */
enum { RESIDENT_WARPS = 32, MAX_WARPS = 16, RELAY_WARPS = 8 };

/* Shorter steps cost more instructions. But more warps can share them, and a relay keeps one in registers. */
using fast_steps = step_style<2, false>;
using short_steps = step_style<1, false>;
using exact_steps = step_style<2, true>;
using relay_steps = step_style<1, true>;

enum { SHARED, ROUTED };
enum { GATE, UP, DOWN };

struct layer {
    product products[3][2]; /* by matrix and part. An absent part has no steps. */
    float limits[2];        /* infinite for none */
    int tokens, chosen, shared_runs;
    int run_lengths[2]; /* the routed experts' is a power of two */
    lt_routing routing;
    const float *topk_weights;
    uint64_t *experts_read;
    lt_rows output;
    lt_situ situ;
    bool batch_invariant, prefetches_shared, short_down_steps;
    lt_next_weights next_weights;
};

LT_DEVICE char *dynamic_shared() {
    extern __shared__ __align__(LT_LINE_BYTES) char memory[];
    return memory;
}

/* Run by RUN_TOKENS threads. */
LT_DEVICE void make_shared_run(const layer &job, int index, run &made) {
    int first = index * job.run_lengths[SHARED], own = threadIdx.x % RUN_TOKENS;
    made.rows[own] = first + own;
    if (own == 0)
        made.expert = 0, made.count = min(job.run_lengths[SHARED], job.tokens - first);
}

static int lines_of(const layer &job, int matrix) {
    if (matrix == DOWN && job.short_down_steps)
        return short_steps::LINES;
    return !job.batch_invariant ? fast_steps::LINES
           : matrix == DOWN     ? exact_steps::LINES
                                : relay_steps::LINES;
}

static int slot_bytes_of(const layer &job, int matrix, int part) {
    const product &of = job.products[matrix][part];
    return of.steps ? slot_layout(of.format, lines_of(job, matrix)).bytes(job.run_lengths[part]) : 0;
}

/* The dynamic shared memory that a CTA may have, if a multiprocessor is to hold `resident`. */
static int room_for(lt_device *device, int resident) {
    constexpr int SYSTEM_BYTES = 1024, STATIC_BYTES = 128;
    return ((lt_cuda(device)->max_shared_bytes + SYSTEM_BYTES) / resident & -LT_LINE_BYTES) - SYSTEM_BYTES -
           STATIC_BYTES;
}

#endif
