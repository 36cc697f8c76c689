/* Grouped weights on their way to the tensor cores: codes and a scale become bf16, each rounded once.
 *
 * No code is converted. A whole number u below 256, taken as the bits of a bf16, is u * 2^-133, since
 * subnormals and the first binade have the same spacing. So with codes stored as u = code + zero,
 *
 *     code * scale = fma(bits, scale * 2^133, -zero * scale),
 *
 * where both constants are exact, and one instruction does two elements. An e2m1 moved into the fields of a
 * bf16 is likewise its value times 2^-126. The first constant would overflow, so all weights come out
 * LT_DEQUANTIZED_GAIN times too small, and sums must be multiplied by it. Scales can be 2^-100 to 2^18. */
#ifndef LT_KERNELS_CUDA_GEMM_DEQUANTIZE_CUH
#define LT_KERNELS_CUDA_GEMM_DEQUANTIZE_CUH

#include "kernels/cuda/gemm/gemm.cuh"

constexpr float LT_DEQUANTIZED_GAIN = 0x1p24f;

/* A thread dequantises a *strip* of columns, which lies within one group, or in NVFP4 has two. */
enum { LT_STRIP = LT_MIN_GROUP, LT_STRIP_VEC8S = LT_STRIP / 8 };

/* Selectors are nibbles. Those from 8 on give a byte's sign bit, eight times. */
LT_DEVICE uint32_t lt_select_bytes(uint32_t first, uint32_t second, uint32_t selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selectors));
    return first;
}

LT_DEVICE uint32_t lt_fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

LT_DEVICE uint32_t lt_multiply_pairs(uint32_t a, uint32_t b) {
    return lt_fma_pairs(a, b, 0x80008000u);
}

/* Two bf16 in a word. */
constexpr __host__ __device__ uint32_t lt_powers_of_two(int low, int high) {
    return (uint32_t)(127 + low) << 7 | (uint32_t)(127 + high) << 23;
}

/* Dequantises pairs of codes that have one scale, which is first rounded to bf16. A zero point times the
 * scale would not be exact, so it is taken off first. An e4m3 needs no offset, and `offsets` has what the
 * rounding took from the scale. */
template <lt_dtype CODES, bool ZERO_POINTS = false> struct lt_dequantizer {
    uint32_t factors, offsets; /* two bf16 each */

    lt_dequantizer() = default;
    __device__ __forceinline__ explicit lt_dequantizer(float scale) {
        float factor = scale * (CODES == LT_E2M1 ? 0x1p102f : CODES == LT_E4M3_CODE ? 0x1p96f : 0x1p109f);
        float offset = scale * ((CODES == LT_INT8 ? -128 : -8) / LT_DEQUANTIZED_GAIN);
        if (ZERO_POINTS) {
            offset = (float)lt_take_zero_point(&scale) / -LT_DEQUANTIZED_GAIN;
            factor = scale;
        }
        factors = lt_pack_bf16(factor, CODES == LT_INT4 && !ZERO_POINTS ? factor / 16 : factor);
        if (CODES == LT_E4M3_CODE)
            offset = factor - lt_unpack_bf16(factors).x;
        offsets = CODES == LT_E2M1 ? 0 : lt_pack_bf16(offset, offset);
    }

    /* Each half of `pair` has a code in its low bits, and zeros above, or an e4m3's sign. An int8 comes plus
     * 128. The second int4 comes four bits higher, where its byte has it. */
    __device__ __forceinline__ uint32_t operator()(uint32_t pair) const {
        if (ZERO_POINTS)
            return lt_multiply_pairs(lt_fma_pairs(pair, lt_powers_of_two(109, 105), offsets), factors);
        if (CODES == LT_E2M1) /* one copy of the code goes where its magnitude belongs, and one to the sign */
            pair = pair * 0x1040 & 0x81c081c0u;
        if (CODES == LT_E4M3_CODE)
            pair = pair << 4 & 0x87f087f0u;
        return lt_fma_pairs(pair, factors,
                            CODES == LT_E4M3_CODE ? lt_multiply_pairs(pair, offsets) : offsets);
    }
};

/* What the sums of the first or second half of a tile are multiplied by, apart from LT_DEQUANTIZED_GAIN. */
LT_DEVICE float lt_tile_matrix_scale(const lt_tile &tile, bool second) {
    const lt_gemm_part &part = *tile.part;
    if (!lt_is_nvfp4(part.weight))
        return 1;
    const char *scales = (const char *)(second && part.up ? part.up_scales : part.weight.groups.scales);
    return *(const float *)(scales + tile.group * lt_scale_bytes(part.weight) +
                            lt_matrix_scale_offset(part.weight));
}

/* The scales of a tile's ROWS weight rows, for a kernel that takes COLUMNS columns a step.
 *
 * They travel through its ring like the codes. A row's scales may start anywhere in a word, and copies move
 * aligned words, so they keep that *skew* in a stage. */
template <int ROWS, int COLUMNS> struct lt_tile_group_scales {
    static_assert(COLUMNS % LT_MAX_GROUP == 0, "a step has whole groups");
    static constexpr int PITCH = COLUMNS / LT_MIN_GROUP * 4 + 4; /* of rows in a stage, in bytes */
    lt_dtype dtype;
    unsigned group_shift, byte_shift, last_column;
    lt_tile_rows<ROWS> rows;

    __device__ explicit lt_tile_group_scales(const lt_tile &tile)
        : dtype(tile.part->weight.groups.dtype), group_shift(shift_for(tile.part->weight.groups.size)),
          byte_shift((unsigned)lt_dtype_bytes(dtype) / 2), last_column(tile.part->weight.columns - 1),
          rows(tile, tile.part->weight.groups.scales, tile.part->up_scales, offset(last_column + 1),
               lt_scale_bytes(tile.part->weight)) {}

    LT_DEVICE unsigned shift_for(int group_size) {
        return __ffs(group_size) - 1;
    }

    /* In bytes, from the start of a row. */
    __device__ __forceinline__ unsigned offset(unsigned column) const {
        return column >> group_shift << byte_shift;
    }

    /* LANES neighbouring threads copy a step's part of the row that starts at `row`. */
    template <int LANES>
    __device__ __forceinline__ void copy(uint32_t to, const char *row, unsigned step) const {
        unsigned first = offset(step * COLUMNS), skew = (uintptr_t)(row + first) % 4;
        unsigned bytes = skew + min(offset(COLUMNS), rows.row_bytes - first);
#pragma unroll
        for (unsigned done = 0; done < PITCH; done += 4 * LANES) {
            unsigned byte = done + threadIdx.x % LANES * 4;
            if (byte < bytes)
                lt_copy_word_async(to + byte, row + first - skew + byte);
        }
    }

    /* That of the first step. Rows that lie a multiple of four apart have the same, as have a gate's and
     * up's. */
    __device__ __forceinline__ unsigned skew(unsigned row) const {
        return (uintptr_t)rows(row) % 4;
    }

    /* Where the scale of a step's `column` is, within its row of the stage. Columns past the weight's end,
     * which meet zeros, get the last. */
    __device__ __forceinline__ unsigned place(unsigned skew, unsigned step, unsigned column) const {
        return (skew + offset(step * COLUMNS)) % 4 + offset(min(column, last_column - step * COLUMNS));
    }

    template <lt_dtype CODES, bool ZERO_POINTS = false>
    __device__ __forceinline__ float unpack(const char *scale) const {
        if (CODES == LT_E2M1 && dtype == LT_E4M3)
            return __uint_as_float((*scale & 0x7f) << 20) * 0x1p120f;
        if (CODES == LT_E2M1 || (CODES == LT_E4M3_CODE && dtype == LT_E8M0))
            return lt_from_e8m0(*scale);
        if (ZERO_POINTS || (CODES != LT_INT4 && dtype == LT_F32))
            return *(const float *)scale;
        uint16_t bits = *(const uint16_t *)scale;
        return dtype == LT_F16 ? lt_dequantize_f16(bits) : lt_from_bf16(bits);
    }
};

#endif
