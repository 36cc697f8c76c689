/* Sorting a layer's (token, choice) pairs by expert. */
#ifndef LT_KERNELS_CUDA_MOE_SORT_CUH
#define LT_KERNELS_CUDA_MOE_SORT_CUH

#include "kernels/cuda/common.cuh"
#include "kernels/kernels.h"

/* Some of an expert's pairs: entries `first` and up of the order. A run that is not needed has count 0. */
struct __align__(8) lt_expert_run {
    int first;
    int16_t expert, count;
};

struct lt_sorted_pairs {
    int32_t *order;  /* the pairs of the GPU's own experts, by expert */
    int32_t *places; /* [pairs]: each one's entry in the order, or -1 */
    lt_expert_run *runs;
    int *run_total; /* how many runs are needed; they come first */
};

struct lt_routing {
    int pairs, run_count;
    const int32_t *ids; /* [pairs] */
    /* The GPU has the weights of `experts` ids, from `first_expert` on. Other pairs are in no run. */
    int first_expert, experts;
    int mean_pairs;         /* of an expert */
    lt_sorted_pairs sorted; /* without an order, a GEMM makes each pair its own run */
    /* Whether all this may be read before the wait for inputs. That holds right after another GEMM with
     * the same routing, which lets its successor start only once its own wait is over. */
    bool settled;
};

static inline lt_routing lt_routing_of(const lt_feed_forward_args &args) {
    int pairs = args.tokens * args.chosen, choices = LT_MAX(args.router_experts, args.expert_count);
    return {.pairs = pairs,
            .run_count = pairs,
            .ids = args.ids,
            .first_expert = args.first_expert,
            .experts = pairs ? args.expert_count : 0,
            .mean_pairs = pairs ? pairs / choices : 0};
}

static inline float lt_limit_or_none(float limit) {
    return limit > 0 ? limit : INFINITY;
}

/* An expert's first run may have a single pair, and each further run needs `run_length` more. */
static inline int lt_most_runs(const lt_routing &routing, int tokens, int run_length) {
    int first_runs = LT_MIN(routing.experts, routing.pairs);
    return first_runs + (tokens > run_length ? (routing.pairs - first_runs) / run_length : 0);
}

/* Sets the routing's run_count and sorted pairs, which it takes from the scratch. `experts_read` is as in
 * lt_feed_forward_args. */
void lt_sort_pairs(lt_exec &exec, lt_routing &routing, int tokens, int run_length, uint64_t *experts_read);

/* The expert that a pair visits, counted from first_expert, or -1. */
LT_DEVICE int lt_expert_of(const lt_routing &routing, int pair) {
    unsigned expert = __ldcg(routing.ids + pair) - routing.first_expert;
    return expert < routing.experts ? (int)expert : -1;
}

/* `run_length` is a power of two. */
LT_DEVICE int lt_runs_for(int pairs, int run_length) {
    return (pairs + run_length - 1) >> (__ffs(run_length) - 1);
}

/* Cuts an expert's `count` pairs into the fewest runs. They are equally long, in eights, but for the last. */
LT_DEVICE void lt_write_runs(lt_expert_run *runs, int expert, int first, int count, int run_length) {
    for (int left = lt_runs_for(count, run_length); left; left--) {
        int length = left == 1 ? count : min((count + 8 * left - 1) / (8 * left) * 8, run_length);
        *runs++ = {first, (int16_t)expert, (int16_t)length};
        first += length, count -= length;
    }
}

#endif
