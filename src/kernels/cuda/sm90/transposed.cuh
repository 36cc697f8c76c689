/* Attention with both products transposed: keys and latent columns are the 64 rows of a wgmma, and the heads
 * are its columns. Few heads then need no padding, and the cache's rows may come from registers.
 *
 * Element i of a thread's results is in row (i / 2) % 2 of its two, and belongs to its head head_of(i). */
#ifndef LT_KERNELS_CUDA_SM90_TRANSPOSED_CUH
#define LT_KERNELS_CUDA_SM90_TRANSPOSED_CUH

#include "kernels/cuda/sm90/softmax.cuh"

LT_DEVICE constexpr int head_of(int element) {
    return element / 4 * 2 + element % 2;
}

/* Among the warpgroup's heads, this thread's head `own`. */
LT_DEVICE int warpgroup_head(int own) {
    return own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2;
}

/* Stores the results of 16 heads, packed in pairs, with a line for each head. `place(head, byte)` is an
 * address in such a line. */
template <typename Place> LT_DEVICE void store_by_heads(const uint32_t (&packed)[4], int step, Place place) {
    int lane = threadIdx.x % LT_WARP, row = threadIdx.x % LT_WARPGROUP / LT_WARP * 16 + (lane & 8);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     place(16 * step + lane / 16 * 8 + lane % 8, 2 * row)),
                 "r"(packed[0]), "r"(packed[1]), "r"(packed[2]), "r"(packed[3])
                 : "memory");
}

LT_DEVICE void lt_arrive_as_warp(lt_barrier *barrier) {
    __syncwarp();
    if (lt_elect())
        lt_arrive(barrier);
}

/* A barrier of the warpgroup that tells whether any thread's `condition` holds. */
LT_DEVICE bool warpgroup_any(int barrier, bool condition) {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"((int)condition), "r"(barrier), "n"((int)LT_WARPGROUP)
                 : "memory");
    return any;
}

/* Combines each head's values over the warpgroup. Another barrier must come before the next call. */
template <int heads, typename Combine>
LT_DEVICE void reduce_by_heads(float (&exchange)[LT_WARPGROUP_WARPS][heads], int barrier,
                               float (&values)[heads / 4], Combine combine) {
#pragma unroll
    for (int own = 0; own < heads / 4; own++) {
#pragma unroll
        for (int distance = 4; distance < LT_WARP; distance *= 2)
            values[own] = combine(values[own], __shfl_xor_sync(LT_ALL_LANES, values[own], distance));
        if (threadIdx.x % LT_WARP < 4)
            exchange[threadIdx.x % LT_WARPGROUP / LT_WARP][warpgroup_head(own)] = values[own];
    }
    lt_named_sync(barrier, LT_WARPGROUP);
#pragma unroll
    for (int own = 0; own < heads / 4; own++) {
        int head = warpgroup_head(own);
        values[own] = combine(combine(exchange[0][head], exchange[1][head]),
                              combine(exchange[2][head], exchange[3][head]));
    }
}

/* As in lt_softmax, a weight is 2^(score - base), and a base moves only once a score is 8 ahead of it. */
template <int heads> struct transposed_softmax {
    static constexpr int OWN_HEADS = heads / 4, COUNT = heads / 2;
    typedef float exchange_space[LT_WARPGROUP_WARPS][heads];
    float base[OWN_HEADS], total[OWN_HEADS] = {};

    __device__ transposed_softmax() {
#pragma unroll
        for (float &own : base)
            own = LT_NO_SCORE;
    }

    /* Raises the bases if these scores call for it, and then calls `fade` with the factors for the sums so
     * far. This is also a barrier of the warpgroup. */
    template <typename Fade>
    __device__ void follow(exchange_space &exchange, int barrier, const float (&scores)[COUNT], Fade fade) {
        float largest[OWN_HEADS], factors[OWN_HEADS], lead = 0;
#pragma unroll
        for (int own = 0; own < OWN_HEADS; own++) {
            int first = own / 2 * 4 + own % 2;
            largest[own] = fmaxf(scores[first], scores[first + 2]);
            lead = fmaxf(lead, largest[own] - base[own]);
        }
        if (!warpgroup_any(barrier, lead > 8))
            return;
        reduce_by_heads(exchange, barrier, largest, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
        for (int own = 0; own < OWN_HEADS; own++) {
            largest[own] = largest[own] - base[own] > 8 ? largest[own] : base[own];
            factors[own] = lt_fast_exp2(base[own] - largest[own]);
            total[own] *= factors[own];
            base[own] = largest[own];
        }
        fade(factors);
    }

    /* Gives the inverses of the totals, and writes the first `count` LSEs unless `lse` is NULL. The weights
     * were 2^boost times larger than the bases say. */
    __device__ void finish(exchange_space &exchange, int barrier, float *lse, int count, float boost,
                           float (&inverses)[OWN_HEADS]) {
        reduce_by_heads(exchange, barrier, total, [](float a, float b) { return a + b; });
#pragma unroll
        for (int own = 0; own < OWN_HEADS; own++) {
            inverses[own] = lt_inverse_or_zero(total[own]);
            if (lse && threadIdx.x % LT_WARPGROUP < 4 && warpgroup_head(own) < count)
                lse[warpgroup_head(own)] = (base[own] - boost + __log2f(total[own])) * LT_LN_2;
        }
    }
};

/* The weighted sums of whole latents, for a warpgroup that does it all. */
template <int heads> struct transposed_sums : transposed_softmax<heads> {
    static constexpr int COUNT = heads / 2, PRODUCTS = LT_DS_LATENT / 64;
    float sums[PRODUCTS][COUNT] = {};

    __device__ void pin_sums() {
#pragma unroll
        for (auto &product : sums)
            lt_pin(product);
    }

    __device__ void scale_sums(const float (&factors)[heads / 4]) {
#pragma unroll
        for (int i = 0; i < PRODUCTS * COUNT; i++)
            sums[i / COUNT][i % COUNT] *= factors[head_of(i % COUNT)];
    }
};

#endif
