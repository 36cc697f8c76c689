/* Online softmax over the results of lt_wgmma: a warpgroup's rows, and storing its weights and outputs. */
#ifndef LT_KERNELS_CUDA_SM90_SOFTMAX_CUH
#define LT_KERNELS_CUDA_SM90_SOFTMAX_CUH

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

/* Divides with one multiplication, exactly while the product of the two numbers is below 2^31. */
struct lt_divisor {
    unsigned value, inverse;

    __device__ unsigned divide(unsigned number) const {
        return __umulhi(2 * number, inverse);
    }
};

static inline lt_divisor lt_divisor_of(unsigned value) {
    return {value, value ? (1u << 31) / value + 1 : 0};
}

/* Among the 64 rows of its warpgroup, the first of this thread's two. */
LT_DEVICE int lt_own_row() {
    return threadIdx.x % LT_WARPGROUP / LT_WARP * 16 + threadIdx.x % LT_WARP / 4;
}

/* The row of the 64 whose address this thread gives to lt_load_matrices or lt_store_matrices for 16 columns
 * of an `a` operand, and the offset in that row. */
LT_DEVICE int lt_addressed_row() {
    return threadIdx.x % LT_WARPGROUP / LT_WARP * 16 + threadIdx.x % 16;
}

LT_DEVICE int lt_addressed_byte() {
    return threadIdx.x & 16;
}

/* Stores 64 columns of weights as an operand in shared memory, and for each row the factor that `weigh` gave.
 * `line` is the unpermuted address of row lt_addressed_row(). */
LT_DEVICE void lt_store_weights(uint32_t line, const float (&weights)[LT_LINE_COLUMNS / 2],
                                float *row_factors, const float (&factors)[2]) {
    uint32_t to = lt_swizzle(line + lt_addressed_byte());
#pragma unroll
    for (int step = 0; step < LT_LINE_COLUMNS / 16; step++) {
        uint32_t packed[4];
        lt_pack_weights(packed, weights, step);
        lt_store_matrices(to ^ 32 * step, packed);
    }
    if (threadIdx.x % 4 == 0) {
        row_factors[lt_own_row()] = factors[0];
        row_factors[lt_own_row() + 8] = factors[1];
    }
    lt_fence_async();
}

/* Writes one of this thread's rows, times `factor`, to `to` if `wanted`. The whole warp calls this. The rows
 * pass through `staging`, 32 * count bytes of the warp's own, so that eight lanes write a cache line. */
template <int count>
LT_DEVICE void lt_store_row(lt_bf16 *to, const float (&sums)[count], int row, float factor, bool wanted,
                            char *staging) {
    constexpr int VECTORS = count / 4; /* of 16 bytes in a row; permuted against bank conflicts */
    int lane = threadIdx.x % LT_WARP;
    auto place = [=](int line, int vector) { return (uint4 *)staging + line * VECTORS + (vector ^ line); };
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector += 4) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int at = 4 * (vector + i) + 2 * row;
            pairs[i] = lt_pack_bf16(sums[at] * factor, sums[at + 1] * factor);
        }
        lt_store_matrices(lt_shared_address(place(lane % 8, vector % 8 + lane / 8) + vector / 8 * 8), pairs);
    }
    __syncwarp();
#pragma unroll
    for (int line : {lane / 8, lane / 8 + 4}) {
        auto *line_to = (uint4 *)__shfl_sync(LT_ALL_LANES, wanted ? (uint64_t)to : 0, 4 * line);
#pragma unroll
        for (int vector = 0; vector < VECTORS && line_to; vector += 8)
            __stcg(line_to + vector + lane % 8, place(line, lane % 8)[vector]);
    }
    __syncwarp();
}

template <int count>
LT_DEVICE void lt_store_row(float *to, const float (&sums)[count], int row, float factor, bool wanted) {
    if (!wanted)
        return;
#pragma unroll
    for (int run = 0; run < count / 4; run++) {
        int at = 4 * run + 2 * row;
        ((float2 *)to)[4 * run + threadIdx.x % 4] = {sums[at] * factor, sums[at + 1] * factor};
    }
}

#endif
