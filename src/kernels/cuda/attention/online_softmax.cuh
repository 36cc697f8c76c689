/* Online softmax over the results of tensor cores. A thread has part of two rows, 8 apart: element i of its
 * array is in row (i / 2) % 2. The four lanes of a quad share both rows. */
#ifndef LT_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH
#define LT_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH

#include "kernels/attention.h"
#include "kernels/cuda/common.cuh"

constexpr float LT_LOG2_E = 1.4426950408889634f, LT_LN_2 = 0.6931471805599453f;

/* Below any score, yet finite, so that subtracting it from a masked score gives -inf rather than NaN. */
constexpr float LT_NO_SCORE = -1e30f;

/* Normalises a sum of weights. An empty sum gives an output of zero. */
LT_DEVICE float lt_inverse_or_zero(float total) {
    return total == 0 ? 0 : __fdividef(1, total);
}

/* Sets the scores that a row does not see to -inf, whatever they were. Column 0 is at `position`. */
template <int count>
LT_DEVICE void lt_mask(float (&scores)[count], const lt_visible (&seen)[2], int position) {
    if (max(seen[0].first, seen[1].first) <= position &&
        min(seen[0].end, seen[1].end) - position >= 2 * count)
        return;
    position += threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < count; i++) {
        int column = i / 4 * 8 + i % 2, row = i / 2 % 2;
        if (column < seen[row].first - position || column >= seen[row].end - position)
            scores[i] = -INFINITY;
    }
}

/* Scores count in powers of two here. A weight is 2^(score - base). */
struct lt_softmax {
    float base[2] = {LT_NO_SCORE, LT_NO_SCORE};
    float total[2] = {0, 0}; /* of this thread's weights */

    /* Turns products into weights. The base follows the largest score only once that is 8 ahead, which
     * seldom happens after the first tile. If it does in this warp, the result is true and earlier sums must
     * be multiplied by `factors`. `scale` is positive. */
    template <int count> __device__ bool weigh(float (&scores)[count], float scale, float (&factors)[2]) {
        float most[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < count; i++)
            most[i % 4] = fmaxf(most[i % 4], scores[i]);
        float largest[2] = {fmaxf(most[0], most[1]) * scale, fmaxf(most[2], most[3]) * scale};
        bool moved = __any_sync(LT_ALL_LANES, largest[0] > base[0] + 8 || largest[1] > base[1] + 8);
        factors[0] = factors[1] = 1;
        if (moved) {
#pragma unroll
            for (int row = 0; row < 2; row++) {
                /* No row's base may follow another row's scores, or its rounding would depend on the batch.
                 */
                float top = lt_warp_max(largest[row], 4), next = top > base[row] + 8 ? top : base[row];
                factors[row] = lt_fast_exp2(base[row] - next);
                total[row] *= factors[row];
                base[row] = next;
            }
        }
#pragma unroll
        for (int i = 0; i < count; i++) {
            scores[i] = lt_fast_exp2(fmaf(scores[i], scale, -base[i / 2 % 2]));
            total[i / 2 % 2] += scores[i];
        }
        return moved;
    }

    /* The factor that normalises a row's sums, and its natural-log LSE. */
    __device__ float2 finish(int row) const {
        float sum = lt_warp_sum(total[row], 4);
        return {lt_inverse_or_zero(sum), (base[row] + __log2f(sum)) * LT_LN_2};
    }
};

template <int count> LT_DEVICE void lt_scale_rows(float (&sums)[count], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < count; i++)
        sums[i] *= factors[i / 2 % 2];
}

/* Columns 16 * step to 16 * step + 15 of the weights, as an `a` operand. */
template <int count>
LT_DEVICE void lt_pack_weights(uint32_t (&a)[4], const float (&weights)[count], int step) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        a[i] = lt_pack_bf16(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
}

#endif
