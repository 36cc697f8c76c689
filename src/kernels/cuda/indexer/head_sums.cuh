/* From a warp's products of 16 keys, as rows, with its queries' heads, as columns, to scores. `dots` is laid
 * out as tensor cores leave it, and `weights` has the lane's columns. */
#ifndef LT_KERNELS_CUDA_INDEXER_HEAD_SUMS_CUH
#define LT_KERNELS_CUDA_INDEXER_HEAD_SUMS_CUH

#include "kernels/cuda/indexer/scores.cuh"

/* Two lanes `distance` apart each have a part of two sums. The lower lane gets the first whole, the other the
 * second. */
LT_DEVICE float lt_trade(float first, float second, int distance) {
    bool upper = threadIdx.x & distance;
    return (upper ? second : first) + __shfl_xor_sync(LT_ALL_LANES, upper ? first : second, distance);
}

/* Half of a token's score for the lane's key: even lanes have the key of row g, odd lanes that of g + 8. */
template <int HEADS> LT_DEVICE float lt_sum_heads(const float *dots, const float *weights) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++) {
        float weight = weights[i / 4 * 2 + i % 2], dot = fmaxf(dots[i], 0);
        sums[i % 4] = i < 4 ? weight * dot : fmaf(weight, dot, sums[i % 4]);
    }
    return lt_trade(sums[0] + sums[1], sums[2] + sums[3], 1);
}

/* `to` is the first token's score for the lane's key. Lanes 0 and 1 of a quad write even tokens' scores. */
template <int HEADS, int COLUMNS>
LT_DEVICE void lt_write_scores(float *to, int64_t stride, int tokens, float scale,
                               const float (&dots)[COLUMNS / 2], const float (&weights)[COLUMNS / 4]) {
    constexpr int TOKENS = COLUMNS / HEADS;
#pragma unroll
    for (int t = 0; t < TOKENS; t += 2) {
        float even = lt_sum_heads<HEADS>(dots + t * HEADS / 2, weights + t * HEADS / 4), odd = 0;
        if constexpr (TOKENS > 1)
            odd = lt_sum_heads<HEADS>(dots + (t + 1) * HEADS / 2, weights + (t + 1) * HEADS / 4);
        float score = lt_trade(even, odd, 2) * scale;
        int token = t + threadIdx.x / 2 % 2;
        if (token < tokens)
            to[token * stride] = score;
    }
}

#endif
