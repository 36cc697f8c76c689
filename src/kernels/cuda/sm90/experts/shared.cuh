/* The shared memory of Hopper's feed-forward kernel, and how a CTA prepares it. */
#ifndef LT_KERNELS_CUDA_SM90_EXPERTS_SHARED_CUH
#define LT_KERNELS_CUDA_SM90_EXPERTS_SHARED_CUH

#include "kernels/cuda/sm90/experts/plan.cuh"

/* The first warpgroup's warps have a role each, and the other two warpgroups are the consumers. */
enum { WEIGHTS_WARP, SIGNAL_WARP, FIRST_INPUT_WARP, INPUT_WARPS = 2, THREADS = 3 * LT_WARPGROUP };
enum { MAX_STAGES = 12, QUEUE_ITEMS = 8 };

/* Up to here each CTA sorts the pairs for itself, which spares a launch. */
enum { SELF_SORTED_TOKENS = 256, SELF_SORTED_PAIRS = 2048 };

/* The static part. The dynamic part has the ring's stages and then, if the CTA sorts, what that gives. */
struct control {
    lt_barrier full[MAX_STAGES], empty[MAX_STAGES]; /* of stages */
    /* Of work items: described, worked through, and signalled to other CTAs. */
    lt_barrier queued[QUEUE_ITEMS], done[QUEUE_ITEMS], retired[QUEUE_ITEMS];
    work_item queue[QUEUE_ITEMS];
    plan made;
    lt_sorted_pairs sorted;
};

/* A stage has the inputs of each block of the step, then the codes of each row block, then their scales. */
struct stage_layout {
    int input_bytes, codes, scales, end;

    __host__ __device__ stage_layout(weight_format format, int run_length)
        : input_bytes(run_length * LT_LINE_BYTES), codes(step_blocks(format) * input_bytes),
          scales(codes + TILE_BLOCKS * step_code_bytes(format)),
          end(scales + TILE_BLOCKS * step_scale_bytes(format)) {}
};

/* A place in the ring, whose length depends on the launch. */
struct ring_place {
    int index = 0, parity = 0;

    __device__ __forceinline__ void advance(const layer &job) {
        if (++index == job.stages)
            index = 0, parity ^= 1;
    }

    __device__ __forceinline__ char *stage(const layer &job) const {
        extern __shared__ __align__(LT_ATOM_BYTES) char stages[];
        return stages + index * job.stage_bytes;
    }
};

/* Calls work(item) for each item that the weights' warp queues. The whole warp calls this. */
template <typename Work> LT_DEVICE void for_each_item(control &shared, Work work) {
    for (lt_ring<QUEUE_ITEMS> place;; place.advance()) {
        lt_wait(&shared.queued[place.index], place.parity);
        const work_item &item = shared.queue[place.index];
        if (lt_uniform(item.kind) == FINISHED)
            return;
        work(item);
        __syncwarp();
        if (threadIdx.x % LT_WARP == 0)
            lt_arrive(&shared.done[place.index]);
    }
}

LT_DEVICE void init_barriers(control &shared) {
    if (threadIdx.x < MAX_STAGES) {
        lt_barrier_init(&shared.full[threadIdx.x], INPUT_WARPS * LT_WARP + 1);
        lt_barrier_init(&shared.empty[threadIdx.x], CONSUMER_WARPS);
    }
    if (threadIdx.x < QUEUE_ITEMS) {
        lt_barrier_init(&shared.queued[threadIdx.x], 1);
        lt_barrier_init(&shared.done[threadIdx.x], CONSUMER_WARPS + INPUT_WARPS);
        lt_barrier_init(&shared.retired[threadIdx.x], 1);
    }
    lt_publish_barriers();
}

LT_INLINE size_t sorted_bytes(const lt_routing &routing) {
    return routing.run_count * sizeof(lt_expert_run) + 2 * routing.pairs * sizeof(int32_t);
}

/* Sorting in a CTA. Every CTA must find the same order, so a pair's place among its expert's is counted from
 * a bitmap of the expert's tokens. The bitmaps borrow the ring. */
struct self_sort {
    const layer &job;
    unsigned *bitmaps; /* [words][experts] */
    int *firsts;       /* [experts] */
    int words, experts;

    /* Precedes the wait for inputs, and a barrier of the CTA follows. */
    __device__ __forceinline__ explicit self_sort(const layer &job)
        : job(job), bitmaps((unsigned *)ring_place().stage(job)), words((job.tokens + 31) / 32),
          experts(job.routing.sorted.order ? 0 : job.routing.experts) {
        firsts = (int *)bitmaps + words * experts;
        for (int i = threadIdx.x; i < words * experts; i += THREADS)
            bitmaps[i] = 0;
    }

    __device__ __forceinline__ int tokens_before(int expert, int token) const {
        int count = 0;
        for (int word = 0; word * 32 < token; word++)
            count += __popc(bitmaps[word * experts + expert] & __funnelshift_lc(~0u, 0, token - word * 32));
        return count;
    }

    /* Returns the number of runs. A barrier of the CTA follows. */
    __device__ __forceinline__ int run(lt_sorted_pairs &sorted) const {
        constexpr int HELD = (SELF_SORTED_PAIRS + THREADS - 1) / THREADS;
        const lt_routing &routing = job.routing;
        sorted.runs = (lt_expert_run *)ring_place{job.stages}.stage(job);
        sorted.order = (int32_t *)(sorted.runs + routing.run_count);
        sorted.places = sorted.order + routing.pairs;
        int chosen[HELD];
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            int pair = threadIdx.x + i * THREADS;
            chosen[i] = pair < routing.pairs ? lt_expert_of(routing, pair) : -1;
        }
        auto token_of = [&](int i) { return (threadIdx.x + i * THREADS) / job.chosen; };
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (chosen[i] >= 0)
                atomicOr(&bitmaps[token_of(i) / 32 * experts + chosen[i]], 1u << token_of(i) % 32);
        __syncthreads();

        int2 done = {}; /* pairs and runs */
        int distinct = 0;
        for (int first = 0; first < experts; first += THREADS) {
            int expert = first + threadIdx.x,
                count = expert < experts ? tokens_before(expert, job.tokens) : 0;
            int total, before = lt_block_sum_before(count | lt_runs_for(count, job.run_length) << 16, total);
            int first_pair = done.x + (before & 0xffff);
            lt_write_runs(sorted.runs + done.y + (before >> 16), expert, first_pair, count, job.run_length);
            if (count)
                firsts[expert] = first_pair;
            distinct += __syncthreads_count(count);
            done = {done.x + (total & 0xffff), done.y + (total >> 16)};
        }
        if (job.experts_read && blockIdx.x == 0 && threadIdx.x == THREADS - 1)
            atomicAdd((unsigned long long *)job.experts_read, distinct);
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            int pair = threadIdx.x + i * THREADS;
            if (pair >= routing.pairs)
                break;
            int place = chosen[i] < 0 ? -1 : firsts[chosen[i]] + tokens_before(chosen[i], token_of(i));
            sorted.places[pair] = place;
            if (place >= 0)
                sorted.order[place] = pair;
        }
        lt_fence_async(); /* bulk copies overwrite the bitmaps */
        return done.y;
    }
};

/* Run by one warp, whose first four lanes cut a gemm each. */
LT_DEVICE void make_plan(const layer &job, plan &made, int routed_runs) {
    unsigned lane = threadIdx.x % LT_WARP;
    const int runs[2] = {job.shared_runs, routed_runs};
    if (lane < 4) {
        phase kind = (phase)(lane / 2);
        int own_runs = made.runs[lane % 2] = lane % 2 ? routed_runs : job.shared_runs;
        made.cuts[kind][lane % 2] =
            cut_gemm(job, kind, job.gemms[kind][lane % 2], own_runs, target_cost(job, kind, runs, gridDim.x));
    }
    __syncwarp();
    if (lane == 0)
        finish_plan(job, made, gridDim.x);
}

#endif
