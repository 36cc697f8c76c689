/* Choosing one token's experts from its logits, in a block that has a thread for each expert.
 *
 * This lies on the path of every layer, and lasts as long as one warp takes over its instructions. Taking the
 * best expert again and again would be a long chain of reductions. Instead the block finds a bound that few
 * experts reach, and each of those *finalists* is compared with all the others at once. */
#ifndef LT_KERNELS_CUDA_MOE_CHOOSE_CUH
#define LT_KERNELS_CUDA_MOE_CHOOSE_CUH

#include "kernels/cuda/ranking.cuh"
#include "kernels/kernels.h"

/* The block's shared memory. */
struct lt_choice {
    lt_ranked finalists[LT_MAX_EXPERTS];
    float scores[LT_MAX_EXPERTS];
    uint32_t keys[LT_MAX_EXPERTS], group_keys[LT_MAX_EXPERTS];
    uint32_t leaders[LT_MAX_CHOSEN_EXPERTS]; /* i is the best key among the experts i modulo `chosen` */
    int ids[LT_MAX_CHOSEN_EXPERTS], finalist_count;
};

/* Construction reads only weights, and so may precede the wait for inputs. */
struct lt_expert_chooser {
    /* Keys of experts and groups. An expert outside the best groups is closed. */
    enum : uint32_t { CLOSED = 0, NOT_A_NUMBER = 1 };

    const lt_router &router;
    lt_choice &choice;
    unsigned lane = threadIdx.x % LT_WARP, leader, group_size;
    bool exists;
    float bias;

    __device__ lt_expert_chooser(const lt_router &router, lt_choice &choice)
        : router(router), choice(choice), leader(threadIdx.x % router.chosen),
          group_size(router.weight.rows / router.groups), exists(threadIdx.x < router.weight.rows),
          bias(exists && router.bias ? router.bias[threadIdx.x] : 0) {
        if (threadIdx.x < LT_MAX_CHOSEN_EXPERTS) {
            choice.leaders[threadIdx.x] = threadIdx.x < router.chosen ? CLOSED : ~0u;
            choice.finalist_count = 0;
        }
        lt_settle(leader, group_size, bias);
        __syncthreads();
    }

    LT_DEVICE uint32_t key_of(float rank) {
        return isnan(rank) ? NOT_A_NUMBER : lt_key_of(rank);
    }

    __device__ __forceinline__ float softmax(float logit) const {
        float largest = lt_ranked_value(lt_block_best(lt_rank(exists ? key_of(logit) : CLOSED, 0)));
        float power = exists ? expf(logit - largest) : 0;
        return power / lt_block_sum(power);
    }

    /* Whether the thread's expert is in one of the best groups, if each warp has one group. */
    __device__ __forceinline__ bool in_best_warps(uint32_t key) const {
        float rank = 0;
#pragma unroll 1
        for (int i = 0; i < router.group_votes; i++) {
            uint32_t vote = __reduce_max_sync(LT_ALL_LANES, key);
            rank += lt_value_of(vote); /* NOT_A_NUMBER turns back into a NaN */
            key = lane + 1 == __ffs(__ballot_sync(LT_ALL_LANES, key == vote)) ? CLOSED : key;
        }
        unsigned group = threadIdx.x / LT_WARP;
        uint32_t own = choice.group_keys[group] = key_of(rank);
        __syncthreads();
        bool above = lane < router.groups && lt_rank(choice.group_keys[lane], lane) > lt_rank(own, group);
        return __popc(__ballot_sync(LT_ALL_LANES, above)) < router.chosen_groups;
    }

    /* The same for groups of any size. */
    __device__ __forceinline__ bool in_best_groups(uint32_t key) const {
        choice.keys[threadIdx.x] = key;
        __syncthreads();
#pragma unroll 1
        for (int group = threadIdx.x / LT_WARP; group < router.groups; group += blockDim.x / LT_WARP) {
            lt_ranked vote = ~0ull;
            float rank = 0;
#pragma unroll 1
            for (int i = 0; i < router.group_votes; i++) {
                lt_ranked best = 0;
#pragma unroll 1
                for (int e = group * group_size + lane; e < (group + 1) * group_size; e += LT_WARP) {
                    lt_ranked ranked = lt_rank(choice.keys[e], e);
                    best = ranked < vote ? max(best, ranked) : best;
                }
                vote = lt_warp_best(best);
                rank += lt_ranked_value(vote);
            }
            choice.group_keys[group] = key_of(rank);
        }
        __syncthreads();
        int own = exists ? threadIdx.x / group_size : 0, above = 0;
#pragma unroll 1
        for (int group = 0; group < router.groups; group++)
            above += lt_rank(choice.group_keys[group], group) > lt_rank(choice.group_keys[own], own);
        return above < router.chosen_groups;
    }

    /* The bound is the lowest leader's key. All leaders reach it, so there are enough finalists. */
    __device__ __forceinline__ void list_finalists(uint32_t key) const {
        if (exists)
            atomicMax(&choice.leaders[leader], key);
        __syncthreads();
        if (key >= __reduce_min_sync(LT_ALL_LANES, choice.leaders[lane]) && exists)
            choice.finalists[atomicAdd(&choice.finalist_count, 1)] = lt_rank(key, threadIdx.x);
        __syncthreads();
    }

    /* A warp places a finalist. */
    __device__ __forceinline__ void order_finalists() const {
        unsigned count = choice.finalist_count;
        lt_ranked first = lane < count ? choice.finalists[lane] : 0;
#pragma unroll 1
        for (unsigned i = threadIdx.x / LT_WARP; i < count; i += blockDim.x / LT_WARP) {
            lt_ranked own = choice.finalists[i];
            int above = __popc(__ballot_sync(LT_ALL_LANES, first > own));
#pragma unroll 1
            for (unsigned other = LT_WARP + lane; other - lane < count && above < router.chosen;
                 other += LT_WARP)
                above += __popc(__ballot_sync(LT_ALL_LANES, other < count && choice.finalists[other] > own));
            if (above < router.chosen)
                choice.ids[above] = lt_ranked_index(own);
        }
        __syncthreads();
    }

    /* `logit` is that of the thread's expert, if it exists. `ids` and `weights` are the token's, and so is
     * `token_id`, which only a router with fixed experts reads. */
    __device__ __forceinline__ void choose(float logit, const int32_t *token_id, int32_t *ids,
                                           float *weights) const {
        float score = router.sqrt_softplus ? lt_sqrt_softplus(logit)
                      : router.sigmoid     ? __fdividef(1, 1 + __expf(-logit))
                                           : softmax(logit);
        uint32_t key = key_of(score + bias);
        choice.scores[threadIdx.x] = score;
        if (router.groups > 1 && !(group_size == LT_WARP ? in_best_warps(key) : in_best_groups(key)))
            key = CLOSED;
        if (router.fixed) {
            __syncthreads();
        } else {
            list_finalists(key);
            order_finalists();
        }
        if (threadIdx.x >= LT_WARP)
            return;
        bool chosen = lane < router.chosen;
        unsigned entry = !chosen        ? 0
                         : router.fixed ? router.fixed[(int64_t)*token_id * router.chosen + lane]
                                        : LT_MAX_EXPERTS + choice.ids[lane];
        int id = entry % LT_MAX_EXPERTS;
        score = chosen ? choice.scores[id] * (float)(entry / LT_MAX_EXPERTS) : 0;
        if (router.renormalize)
            score = __fdividef(score, lt_warp_sum(score) + 1e-20f);
        if (chosen)
            ids[lane] = id, weights[lane] = score * router.scale;
    }
};

#endif
