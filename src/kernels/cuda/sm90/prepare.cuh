/* Normalising a GEMM's input and rounding it to e4m3: the steps that prepare.cu and split_gemm.cuh share, so
 * that both give the same bits.
 *
 * A *team* of eight lanes has LT_BLOCK columns of a token, and each lane a vec8 in either half of them.
 *
 * While operand rows cost no time, a token has two that are *paired*: its rounded values, and what the
 * rounding left over. Under a power of two they hold all eight bits of a bf16. */
#ifndef LT_KERNELS_CUDA_SM90_PREPARE_CUH
#define LT_KERNELS_CUDA_SM90_PREPARE_CUH

#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/sm90/row_store.cuh"

enum { TEAM_LANES = 8, HALF_BLOCK = LT_BLOCK / 2, MAX_NORMALIZED_COLUMNS = 16384 };

template <typename T> LT_DEVICE T &shared_at(uint32_t address) {
    return *(T *)__cvta_shared_to_generic(address);
}

/* A lane's columns as they are stored. */
struct stored_columns {
    lt_vec8 halves[2];

    /* `from` is at the lane's first column, and `left` columns exist from there on. */
    __device__ __forceinline__ void fetch(const void *from, bool fp32, int left) {
        halves[0] = fetch_aligned(from, fp32, 0, left > 0);
        halves[1] = fetch_aligned(from, fp32, HALF_BLOCK, left > HALF_BLOCK);
    }
};

struct rounded_columns {
    uint2 rounded[2], left_over[2];
    float scale;
};

/* Whole warps call the methods. */
struct lane_values {
    float halves[2][LT_VEC8];

    __device__ __forceinline__ void unpack(const stored_columns &stored, bool fp32) {
        unpack_aligned(stored.halves[0], fp32, halves[0]);
        unpack_aligned(stored.halves[1], fp32, halves[1]);
    }

    __device__ __forceinline__ float team_squares() const {
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < 2 * LT_VEC8; i++)
            sums[i % 2] = __fmaf_rn(halves[i % 2][i / 2], halves[i % 2][i / 2], sums[i % 2]);
        return lt_warp_sum(sums[0] + sums[1], TEAM_LANES);
    }

    __device__ __forceinline__ void normalize(float scale, const stored_columns &gains) {
        apply_norm(halves[0], scale, gains.halves[0]);
        apply_norm(halves[1], scale, gains.halves[1]);
    }

    template <bool PAIRED> __device__ __forceinline__ rounded_columns round() const {
        float largest =
            lt_warp_max(fmaxf(largest_magnitude(halves[0]), largest_magnitude(halves[1])), TEAM_LANES);
        rounded_columns result;
        result.scale = PAIRED ? lt_round_up_to_power_of_two(fmaxf(largest * (1.0f / LT_E4M3_MAX), 1e-33f))
                              : lt_block_scale(largest);
        float inverse = PAIRED ? inverse_power_of_two(result.scale) : 1 / result.scale;
        uint32_t words[2][4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *four = halves[i / 2] + i % 2 * 4;
            if (PAIRED)
                asm("{ .reg .b32 w<2>, r<2>; .reg .b16 a<2>, b<2>;"
                    "cvt.rn.f16x2.f32 w0, %3, %2; cvt.rn.f16x2.f32 w1, %5, %4;"
                    "cvt.rn.satfinite.e4m3x2.f16x2 a0, w0; cvt.rn.satfinite.e4m3x2.f16x2 a1, w1;"
                    "cvt.rn.f16x2.e4m3x2 r0, a0; cvt.rn.f16x2.e4m3x2 r1, a1;"
                    "sub.f16x2 w0, w0, r0; sub.f16x2 w1, w1, r1;"
                    "cvt.rn.satfinite.e4m3x2.f16x2 b0, w0; cvt.rn.satfinite.e4m3x2.f16x2 b1, w1;"
                    "mov.b32 %0, {a0, a1}; mov.b32 %1, {b0, b1}; }"
                    : "=r"(words[0][i]), "=r"(words[1][i])
                    : "f"(four[0] * inverse), "f"(four[1] * inverse), "f"(four[2] * inverse),
                      "f"(four[3] * inverse));
            else
                words[0][i] = lt_pack_e4m3(four[0] * inverse, four[1] * inverse) |
                              (uint32_t)lt_pack_e4m3(four[2] * inverse, four[3] * inverse) << 16;
        }
        memcpy(result.rounded, words[0], sizeof words[0]);
        memcpy(result.left_over, words[1], sizeof words[1]);
        return result;
    }
};

/* A token's team_squares are padded with zeros to a multiple of this. */
enum { SQUARES_AT_ONCE = 4 * TEAM_LANES };

/* A token's inverse RMS. `squares` is the address of the lane's first four. */
LT_DEVICE float inverse_rms(uint32_t squares, int blocks, float inverse_columns, float epsilon) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < MAX_NORMALIZED_COLUMNS / LT_BLOCK && first < blocks;
         first += SQUARES_AT_ONCE) {
        float4 four = shared_at<float4>(squares + first * sizeof(float));
        sum += (four.x + four.y) + (four.z + four.w);
    }
    return rsqrtf(__fmaf_rn(lt_warp_sum(sum, TEAM_LANES), inverse_columns, epsilon));
}

/* One pass over an aligned input, whose columns are a multiple of 8, and with a norm at most
 * MAX_NORMALIZED_COLUMNS. Spare blocks store cache rows. */
struct prepare_args {
    int tokens, columns;
    lt_rows input;
    lt_norm norm;
    /* In bf16 and in e4m3; either may be absent. If paired, each block of `rounded` is followed by what was
     * left over. */
    lt_rows wide, rounded;
    int wide_columns, rounded_columns; /* zeros follow the input's, within its last block */
    bool paired;
    float *scales;                      /* of `rounded` */
    int64_t token_scales, block_scales; /* from one token's scale to the next, and from one block's */
    row_stores stores;
};

void lt_prepare_input(lt_device *device, const prepare_args &args);

#endif
