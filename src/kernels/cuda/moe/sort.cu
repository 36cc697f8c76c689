#include "kernels/cuda/moe/sort.cuh"

enum { SORT_THREADS = LT_MAX_EXPERTS };

/* Calls visit(pair, expert) for the thread's pairs, with -1 for another GPU's expert. Loads are issued in
 * batches, since none can pass the atomics of an earlier visit. */
template <typename Visit> LT_DEVICE void for_each_pair(const lt_routing &routing, Visit visit) {
    constexpr int IN_FLIGHT = 8;
    for (int first = threadIdx.x; first < routing.pairs; first += IN_FLIGHT * SORT_THREADS) {
        int experts[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            experts[i] = first + i * SORT_THREADS < routing.pairs
                             ? lt_expert_of(routing, first + i * SORT_THREADS)
                             : -1;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * SORT_THREADS < routing.pairs)
                visit(first + i * SORT_THREADS, experts[i]);
    }
}

/* A counting sort, where thread e stands for expert e. Every block counts all pairs, and then places those of
 * its share of the experts; the blocks are a power of two. The order among an expert's pairs varies from call
 * to call, and no result depends on it. */
static __global__ void __launch_bounds__(SORT_THREADS)
    sort_pairs(lt_routing routing, int run_length, uint64_t *experts_read) {
    __shared__ int next_places[LT_MAX_EXPERTS];
    lt_let_next_start();
    const lt_sorted_pairs &sorted = routing.sorted;
    int expert = threadIdx.x;
    next_places[expert] = 0;
    __syncthreads();
    lt_wait_for_inputs();
    for_each_pair(routing, [&](int, int chosen) {
        if (chosen >= 0)
            atomicAdd(&next_places[chosen], 1);
    });
    __syncthreads();

    auto owns = [](int e) { return (e & (gridDim.x - 1)) == blockIdx.x; };
    int count = next_places[expert], pairs, runs;
    int first = next_places[expert] = lt_block_sum_before(count, pairs);
    int first_run = lt_block_sum_before(lt_runs_for(count, run_length), runs);
    if (owns(expert))
        lt_write_runs(sorted.runs + first_run, expert, first, count, run_length);
    for (int run = runs + threadIdx.x; run < routing.run_count && blockIdx.x == 0; run += SORT_THREADS)
        sorted.runs[run] = {};
    int distinct = __syncthreads_count(count);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        *sorted.run_total = runs;
        if (experts_read)
            atomicAdd((unsigned long long *)experts_read, distinct);
    }
    for_each_pair(routing, [&](int pair, int chosen) {
        if (!owns(chosen))
            return;
        int place = sorted.places[pair] = chosen < 0 ? -1 : atomicAdd(&next_places[chosen], 1);
        if (place >= 0)
            sorted.order[place] = pair;
    });
}

void lt_sort_pairs(lt_exec &exec, lt_routing &routing, int tokens, int run_length, uint64_t *experts_read) {
    routing.run_count = lt_most_runs(routing, tokens, run_length);
    routing.sorted = {.order = (int32_t *)lt_scratch_take(&exec, routing.pairs * sizeof(int32_t)),
                      .places = (int32_t *)lt_scratch_take(&exec, routing.pairs * sizeof(int32_t)),
                      .runs =
                          (lt_expert_run *)lt_scratch_take(&exec, routing.run_count * sizeof(lt_expert_run)),
                      .run_total = (int *)lt_scratch_take(&exec, sizeof(int))};
    /* Scattered stores are slow from one multiprocessor. */
    unsigned blocks = routing.pairs > 2 * SORT_THREADS ? 32 : 1;
    lt_launch(exec.device, sort_pairs, {blocks, SORT_THREADS}, routing, run_length, experts_read);
}
