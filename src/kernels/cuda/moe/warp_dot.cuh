/* One warp's dot products of 16 rows of weights with one token.
 *
 * The warp has a ring of *steps* to itself in shared memory. Loads into registers would each need room in the
 * L1 cache, of which the neighbouring kernels' shared memory leaves too little to keep the memory busy. */
#ifndef LT_KERNELS_CUDA_MOE_WARP_DOT_CUH
#define LT_KERNELS_CUDA_MOE_WARP_DOT_CUH

#include "kernels/cuda/cache_policy.cuh"
#include "kernels/cuda/moe/formats.cuh"

enum { ROWS = 16, FEWEST_SLOTS = 2, MOST_SLOTS = 6 };

/* A matrix of the first expert, or of the shared one. */
struct matrix {
    const char *codes, *scales;
    unsigned code_bytes, scale_bytes; /* of an expert */
    int column_blocks, steps, group_shift;
};

/* Eight consecutive rows. Tiled formats take all of a warp's rows from the upper eight on. */
struct eight_rows {
    const matrix &of;
    int first;
};

/* A step of an expert's rows, and the row of inputs that it meets. */
struct step_place {
    int expert, step;
    const lt_bf16 *input;
};

/* A slot of the ring has a step's codes, then its inputs, and then its scales. */
struct slot_layout {
    int inputs, scales, end;

    constexpr __host__ __device__ explicit slot_layout(weight_format format)
        : inputs(step_code_bytes(format) / LT_WARPGROUP_WARPS),
          scales(inputs + step_blocks(format) * LT_LINE_BYTES),
          end((scales + step_scale_bytes(format) / LT_WARPGROUP_WARPS + LT_LINE_BYTES - 1) & -LT_LINE_BYTES) {
    }
};

/* Copies and multiplies steps. `whole` is false if a step lacks its second block, whose inputs are then zero.
 * Every column of an mma has the one token, so add() leaves row g in sums[0] and row g + 8 in sums[2]. */
template <weight_format FORMAT, bool TILED = (FORMAT > FP8)> struct step_reader;

/* A slot has a group of scales for each strip. */
template <weight_format FORMAT> struct step_reader<FORMAT, true> {
    static constexpr int PLANES = planes_of(FORMAT), GROUP_BYTES = group_bytes(FORMAT) / LT_WARPGROUP_WARPS;
    const matrix &of;
    const char *codes, *scales;

    __device__ __forceinline__ step_reader(eight_rows upper, eight_rows) : of(upper.of) {
        unsigned lane = threadIdx.x % LT_WARP, before = upper.first / BLOCK_ROWS * of.column_blocks;
        unsigned warp = upper.first % BLOCK_ROWS / ROWS;
        codes = of.codes + before * PLANES * PLANE_BYTES + (warp * LT_WARP + lane) * 16;
        scales = of.scales + (before * BLOCK_COLUMNS >> of.group_shift) * group_bytes(FORMAT) +
                 warp * GROUP_BYTES + lane % 4 * 16;
    }

    __device__ __forceinline__ void copy(uint32_t slot, step_place at, bool whole) const {
        unsigned lane = threadIdx.x % LT_WARP, strip = lane / 4;
        const char *from = codes + (size_t)at.expert * of.code_bytes + at.step * step_code_bytes(FORMAT);
#pragma unroll
        for (int plane = 0; plane < 2 * PLANES; plane++)
            lt_stream_async(slot + (plane * LT_WARP + lane) * 16, from + plane * PLANE_BYTES,
                            whole || plane < PLANES);
        unsigned group = (4 * at.step + (whole ? strip : strip % 2)) * STRIP_COLUMNS >> of.group_shift;
        if (strip < 4 && lane % 4 * 16 < GROUP_BYTES)
            lt_stream_async(slot + slot_layout(FORMAT).scales + strip * GROUP_BYTES + lane % 4 * 16,
                            scales + (size_t)at.expert * of.scale_bytes + group * group_bytes(FORMAT));
    }

    LT_DEVICE void add(float (&sums)[2][4], const char *slot) {
        constexpr slot_layout layout(FORMAT);
        unsigned lane = threadIdx.x % LT_WARP;
#pragma unroll
        for (int block = 0; block < 2; block++) {
            block_reader<FORMAT> reader;
            reader.template read<LT_WARP>(slot, slot + layout.scales, block, STRIP_SHIFT, lane);
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                uint32_t a[2][4], b[4];
                lt_load_matrices(b, lt_shared_address(slot + layout.inputs) + (2 * block + strip) * 64 +
                                        lane / 8 * 16);
                reader.dequantize(a, strip);
                lt_mma(sums[0], a[0], b[0], b[1]);
                lt_mma(sums[1], a[1], b[2], b[3]);
            }
        }
    }
};

/* Row-major formats have a line of each row in a slot, with the halves of odd lines swapped. A lane takes 16
 * bytes of rows g and g + 8 at a time, and the inputs of the same columns. */
template <weight_format FORMAT> struct step_reader<FORMAT, false> {
    const matrix &of;
    const char *codes[2], *scales; /* the scales of the upper rows in lane 0, and of the lower in lane 1 */
    unsigned pitch;

    __device__ __forceinline__ step_reader(eight_rows upper, eight_rows lower)
        : of(upper.of), pitch(of.column_blocks * LT_LINE_BYTES / step_blocks(FORMAT)) {
        unsigned lane = threadIdx.x % LT_WARP;
        codes[0] = upper.of.codes + (upper.first + lane / 8) * pitch + lane % 8 * 16;
        codes[1] = lower.of.codes + (lower.first + lane / 8) * pitch + lane % 8 * 16;
        scales =
            (lane ? lower.of.scales : upper.of.scales) + upper.first / LT_BLOCK * of.steps * sizeof(float);
    }

    __device__ __forceinline__ void copy(uint32_t slot, step_place at, bool whole) const {
        unsigned lane = threadIdx.x % LT_WARP;
        size_t offset = (size_t)at.expert * of.code_bytes + at.step * LT_LINE_BYTES;
#pragma unroll
        for (int i = 0; i < 4; i++)
            lt_stream_async(slot + (i * LT_WARP + (lane ^ (lane / 2 & 4))) * 16,
                            codes[i / 2] + offset + i % 2 * 4 * pitch, whole || lane % 8 < 4);
        if (FORMAT == FP8 && lane < 2)
            lt_copy_word_async(slot + slot_layout(FORMAT).scales + lane * sizeof(float),
                               scales + (size_t)at.expert * of.scale_bytes + at.step * sizeof(float));
    }

    LT_DEVICE void add(float (&sums)[2][4], const char *slot) {
        constexpr slot_layout layout(FORMAT);
        unsigned g = threadIdx.x % LT_WARP / 4, c = threadIdx.x % 4;
        const uint4 *lines = (const uint4 *)slot + 8 * g, *inputs = (const uint4 *)(slot + layout.inputs);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            unsigned piece = 4 * half + c;
            uint4 upper = lines[piece ^ g % 2 * 4], lower = lines[64 + (piece ^ g % 2 * 4)];
            if constexpr (FORMAT == BF16) {
                uint4 b = inputs[piece];
                lt_mma(sums[half], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
                lt_mma(sums[half], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
            } else {
                const uint4 b[2] = {inputs[2 * piece], inputs[2 * piece + 1]};
                float unscaled[4] = {};
#pragma unroll
                for (int k = 0; k < 4; k++) {
                    uint32_t above = (&upper.x)[k], below = (&lower.x)[k];
                    lt_mma(unscaled,
                           {lt_dequantize_e4m3_pair(above, 0), lt_dequantize_e4m3_pair(below, 0),
                            lt_dequantize_e4m3_pair(above, 1), lt_dequantize_e4m3_pair(below, 1)},
                           (&b[k / 2].x)[k % 2 * 2], (&b[k / 2].x)[k % 2 * 2 + 1]);
                }
                float2 scales = *(const float2 *)(slot + layout.scales);
                sums[half][0] += unscaled[0] * scales.x, sums[half][2] += unscaled[2] * scales.y;
            }
        }
    }
};

/* A warp's share of some steps: `first`, and then every `stride`th below `end`. */
struct step_range {
    int first, stride, end;
};

/* The dot products of rows g and g + 8 over the steps, where locate(index) gives a step_place. They lack
 * NVFP4's scale for the matrix. Unless the caller has `waited` for its inputs, this does, once the ring is
 * full of weights. Each of the CTA's warps has `ring_bytes` of the dynamic shared memory. */
template <weight_format FORMAT, typename Locate>
LT_DEVICE float2 warp_dot(eight_rows upper, eight_rows lower, step_range steps, Locate locate, int ring_bytes,
                          bool waited) {
    extern __shared__ __align__(LT_LINE_BYTES) char rings[];
    constexpr slot_layout layout(FORMAT);
    const char *ring = rings + lt_warp_index() * ring_bytes;
    step_reader<FORMAT> reader(upper, lower);
    int slots = min(ring_bytes / layout.end, MOST_SLOTS);
    auto copy = [&](int slot, int index, bool weights, bool inputs) __attribute__((always_inline)) {
        if (index < steps.end) {
            step_place at = locate(index);
            uint32_t to = lt_shared_address(ring) + slot * layout.end, lane = threadIdx.x % LT_WARP;
            bool whole = FORMAT == BF16 || 2 * at.step + 1 < upper.of.column_blocks;
            if (weights)
                reader.copy(to, at, whole);
            if (inputs && lane < 8 * step_blocks(FORMAT))
                lt_copy_async(to + layout.inputs + lane * 16,
                              at.input + at.step * step_blocks(FORMAT) * BLOCK_COLUMNS + lane * 8,
                              whole || lane < 8);
        }
        if (inputs)
            lt_commit_copies();
    };
#pragma unroll 1
    for (int slot = 0; slot < slots; slot++)
        copy(slot, steps.first + slot * steps.stride, true, waited);
    if (!waited) {
        lt_wait_for_inputs();
        lt_let_next_start();
#pragma unroll 1
        for (int slot = 0; slot < slots; slot++)
            copy(slot, steps.first + slot * steps.stride, false, true);
    }
    float sums[2][4] = {};
#pragma unroll 1
    for (int index = steps.first, slot = 0; index < steps.end; index += steps.stride) {
        wait_for_copies<FEWEST_SLOTS - 1, MOST_SLOTS - 1>(slots - 1);
        __syncwarp();
        reader.add(sums, ring + slot * layout.end);
        __syncwarp();
        copy(slot, index + slots * steps.stride, true, true);
        slot = slot + 1 == slots ? 0 : slot + 1;
    }
    float gain = FORMAT > FP8 ? LT_DEQUANTIZED_GAIN : 1;
    return {(sums[0][0] + sums[1][0]) * gain, (sums[0][2] + sums[1][2]) * gain};
}

#endif
