/* Choosing experts. For few tokens one launch normalises, scores and chooses: several blocks share a token's
 * experts, and the last collects their logits and chooses. Many tokens take a product and a launch for each
 * other part. */
#include "kernels/cuda/octets.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/product.cuh"
#include "kernels/cuda/ranking.cuh"

enum { WARPS = 8, THREADS = WARPS * LT_WARP, EXPERTS_PER_BLOCK = 4, FUSED_TOKENS = 32 };

/* Keys of experts and groups. An expert that is taken, or outside the best groups, is CLOSED. */
enum : uint32_t { CLOSED = 0, NOT_A_NUMBER = 1 };

/* One warp's working memory. */
struct candidates {
    float *scores;               /* [experts]; logits at first */
    uint32_t *keys, *group_keys; /* [experts], [groups] */
};

static size_t candidates_bytes(const lt_router &router) {
    return 3 * sizeof(float) * router.weight.rows;
}

LT_DEVICE uint32_t key_of(float rank) {
    return isnan(rank) ? NOT_A_NUMBER : lt_key_of(rank);
}

/* The best of keys[first] to keys[end - 1] that ranks below `bound`. */
LT_DEVICE lt_ranked best_below(const uint32_t *keys, int first, int end, lt_ranked bound) {
    lt_ranked best = 0;
    for (int i = first + threadIdx.x % LT_WARP; i < end; i += LT_WARP) {
        lt_ranked ranked = lt_rank(keys[i], i);
        best = ranked < bound ? max(best, ranked) : best;
    }
    return lt_warp_best(best);
}

LT_DEVICE void score_experts(const lt_router &router, const candidates &own) {
    int experts = router.weight.rows, lane = threadIdx.x % LT_WARP;
    float largest = -INFINITY, sum = 0;
    if (!router.sigmoid) {
        for (int e = lane; e < experts; e += LT_WARP)
            largest = fmaxf(largest, own.scores[e]);
        largest = lt_warp_max(largest);
        for (int e = lane; e < experts; e += LT_WARP)
            sum += own.scores[e] = expf(own.scores[e] - largest);
        sum = lt_warp_sum(sum);
    }
    for (int e = lane; e < experts; e += LT_WARP) {
        float score = router.sigmoid ? lt_sigmoid(own.scores[e]) : own.scores[e] / sum;
        own.scores[e] = score;
        own.keys[e] = key_of(score + (router.bias ? router.bias[e] : 0));
    }
    __syncwarp();
}

LT_DEVICE void close_groups(const lt_router &router, const candidates &own) {
    int size = router.weight.rows / router.groups, lane = threadIdx.x % LT_WARP;
    for (int group = 0; group < router.groups; group++) {
        lt_ranked vote = ~0ull;
        float rank = 0;
        for (int i = 0; i < router.group_votes; i++) {
            vote = best_below(own.keys, group * size, (group + 1) * size, vote);
            rank += lt_ranked_value(vote); /* NOT_A_NUMBER turns back into a NaN */
        }
        if (lane == 0)
            own.group_keys[group] = key_of(rank);
    }
    __syncwarp();
    lt_ranked last_kept = ~0ull;
    for (int i = 0; i < router.chosen_groups; i++)
        last_kept = best_below(own.group_keys, 0, router.groups, last_kept);
    for (int e = lane; e < router.weight.rows; e += LT_WARP)
        if (lt_rank(own.group_keys[e / size], e / size) < last_kept)
            own.keys[e] = CLOSED;
    __syncwarp();
}

LT_DEVICE candidates warp_candidates(int warp, int experts) {
    extern __shared__ float memories[];
    float *memory = memories + warp * 3 * experts;
    return {memory, (uint32_t *)memory + experts, (uint32_t *)memory + 2 * experts};
}

/* Run by one warp, whose lane j ends up with choice j. */
LT_DEVICE void choose(const lt_route_args &args, const candidates &own, int token) {
    const lt_router &router = args.router;
    int experts = router.weight.rows, lane = threadIdx.x % LT_WARP;
    score_experts(router, own);
    if (router.groups > 1)
        close_groups(router, own);

    lt_ranked choice = ~0ull;
    int id = 0;
    for (int j = 0; j < router.chosen; j++) {
        choice = best_below(own.keys, 0, experts, choice);
        id = lane == j ? lt_ranked_index(choice) : id;
    }
    float score = lane < router.chosen ? own.scores[id] : 0;
    if (router.renormalize)
        score /= lt_warp_sum(score) + 1e-20f;
    if (lane < router.chosen) {
        args.ids[(int64_t)token * router.chosen + lane] = id;
        args.shares[(int64_t)token * router.chosen + lane] = score * router.scale;
    }
}

static __global__ void __launch_bounds__(THREADS) choose_for_each(lt_route_args args, const float *logits) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int warp = threadIdx.x / LT_WARP, token = blockIdx.x * WARPS + warp, experts = args.router.weight.rows;
    if (token >= args.tokens)
        return;
    candidates own = warp_candidates(warp, experts);
    for (int e = threadIdx.x % LT_WARP; e < experts; e += LT_WARP)
        own.scores[e] = logits[(int64_t)token * experts + e];
    choose(args, own, token);
}

/* Logits travel between blocks as keys, in the device's counters. No key is zero, so each is its own flag and
 * needs no fence. */

/* Sums each of the block's dot products, and posts those of the `count` experts that exist. */
LT_DEVICE void post_logits(const float (&dots)[EXPERTS_PER_BLOCK], volatile unsigned *mailboxes, int count) {
    __shared__ float warp_dots[EXPERTS_PER_BLOCK][WARPS];
#pragma unroll
    for (int e = 0; e < EXPERTS_PER_BLOCK; e++) {
        float sum = lt_warp_sum(dots[e]);
        if (threadIdx.x % LT_WARP == 0)
            warp_dots[e][threadIdx.x / LT_WARP] = sum;
    }
    __syncthreads();
    if (threadIdx.x < min(count, EXPERTS_PER_BLOCK)) {
        float sum = 0;
        for (int warp = 0; warp < WARPS; warp++)
            sum += warp_dots[threadIdx.x][warp];
        mailboxes[threadIdx.x] = lt_key_of(sum);
    }
}

/* At most FUSED_TOKENS blocks wait here, so the others always find room to run. */
LT_DEVICE void collect_logits(volatile unsigned *mailboxes, float *logits, int experts) {
    for (int e = threadIdx.x; e < experts; e += THREADS) {
        unsigned key;
        do
            key = mailboxes[e];
        while (!key);
        mailboxes[e] = 0;
        logits[e] = lt_value_of(key);
    }
    __syncthreads();
}

/* x is a run of experts and y the token. */
static __global__ void __launch_bounds__(THREADS) route(lt_route_args args, unsigned *counters) {
    lt_let_next_start();
    const lt_weight &weight = args.router.weight;
    int token = blockIdx.y, first_expert = blockIdx.x * EXPERTS_PER_BLOCK;
    lt_normalizer<THREADS, 1> normalizer(args.norm, weight.columns);
    float weights[EXPERTS_PER_BLOCK][LT_OCTET];
    auto fetch_weights = [&](int column) {
        lt_rows rows = {(void *)weight.data, weight.dtype, weight.columns};
        lt_octet octets[EXPERTS_PER_BLOCK];
#pragma unroll
        for (int e = 0; e < EXPERTS_PER_BLOCK; e++)
            octets[e] = lt_fetch_octet(lt_row(rows, min(first_expert + e, weight.rows - 1)), weight.dtype,
                                       column, weight.columns);
#pragma unroll
        for (int e = 0; e < EXPERTS_PER_BLOCK; e++)
            lt_unpack_octet(octets[e], weight.dtype, weights[e]);
    };
    fetch_weights(normalizer.first);
    lt_wait_for_inputs();

    float dots[EXPERTS_PER_BLOCK] = {};
    normalizer.run(lt_rows_at(args.input, token, 0), [&](int column, float(&values)[LT_OCTET]) {
        if (blockIdx.x == 0)
            lt_store_octet(lt_row(args.hidden, token), args.hidden.dtype, column, weight.columns, values);
        if (args.hidden.dtype == LT_BF16)
            lt_unpack_octet({lt_pack_octet(values)}, LT_BF16, values);
        if (column != normalizer.first)
            fetch_weights(column);
#pragma unroll
        for (int e = 0; e < EXPERTS_PER_BLOCK; e++)
#pragma unroll
            for (int i = 0; i < LT_OCTET; i++)
                dots[e] += weights[e][i] * values[i];
    });
    static_assert(FUSED_TOKENS * LT_MAX_EXPERTS <= LT_CUDA_COUNTERS, "a mailbox for each logit");
    unsigned *mailboxes = counters + token * weight.rows;
    post_logits(dots, mailboxes + first_expert, weight.rows - first_expert);
    if (blockIdx.x < gridDim.x - 1)
        return;
    candidates own = warp_candidates(0, weight.rows);
    collect_logits(mailboxes, own.scores, weight.rows);
    if (threadIdx.x < LT_WARP)
        choose(args, own, token);
}

void lt_cuda_route(lt_exec exec, const lt_route_args *args) {
    const lt_weight &weight = args->router.weight;
    if (args->tokens <= FUSED_TOKENS) {
        dim3 blocks(lt_blocks_for(weight.rows, EXPERTS_PER_BLOCK), args->tokens);
        lt_launch(exec.device, route, {blocks, THREADS, candidates_bytes(args->router)}, *args,
                  lt_cuda(exec.device)->counters);
        return;
    }
    lt_rms_norm_args norm = {args->tokens, weight.columns, args->input, NULL, args->norm, args->hidden};
    lt_cuda_rms_norm(exec, &norm);
    float *logits = (float *)exec.scratch;
    lt_product product = {args->tokens};
    lt_add_part(product, weight, args->hidden, {logits, LT_F32, weight.rows});
    lt_multiply(exec.device, lt_choose_product_kernel(exec.device, product), product);
    lt_launch(exec.device, choose_for_each,
              {lt_blocks_for(args->tokens, WARPS), THREADS, WARPS * candidates_bytes(args->router)}, *args,
              logits);
}
