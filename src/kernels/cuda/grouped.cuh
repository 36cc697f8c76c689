/* Grouped weights on their way to the tensor cores: codes and a scale become bf16, each rounded once.
 *
 * No code is converted. A whole number u below 256, taken as the bits of a bf16, is u * 2^-133, since
 * subnormals and the first binade have the same spacing. So with codes stored as u = code + zero,
 *
 *     code * scale = fma(bits, scale * 2^133, -zero * scale),
 *
 * where both constants are exact, and one instruction does two elements. An e2m1 moved into the fields of a
 * bf16 is likewise its value times 2^-126. The first constant would overflow, so all weights come out
 * LT_WIDENED_GAIN times too small, and sums must be multiplied by it. Scales can be 2^-100 to 2^18. */
#ifndef LT_KERNELS_CUDA_GROUPED_CUH
#define LT_KERNELS_CUDA_GROUPED_CUH

#include "kernels/cuda/product.cuh"

constexpr float LT_WIDENED_GAIN = 0x1p24f;

/* A thread widens a *strip* of columns, which lies within one group. */
enum { LT_STRIP = LT_MIN_GROUP, LT_STRIP_OCTETS = LT_STRIP / 8 };

/* Selectors are nibbles. Those from 8 on give a byte's sign bit, eight times. */
LT_DEVICE uint32_t lt_select_bytes(uint32_t first, uint32_t second, uint32_t selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selectors));
    return first;
}

/* Widens pairs of codes that have one scale. An fp16 scale is first rounded to bf16. */
template <lt_dtype CODES> struct lt_widener {
    uint32_t factors, offsets; /* two bf16 each */

    lt_widener() = default;
    __device__ __forceinline__ explicit lt_widener(float scale) {
        float factor = scale * (CODES == LT_E2M1 ? 0x1p102f : 0x1p109f);
        float offset = scale * ((CODES == LT_INT8 ? -128 : -8) / LT_WIDENED_GAIN);
        factors = lt_pack_bf16(factor, CODES == LT_INT4 ? factor / 16 : factor);
        offsets = CODES == LT_E2M1 ? 0 : lt_pack_bf16(offset, offset);
    }

    /* Each half of `pair` has a code in its low bits, and zeros above. An int8 comes plus 128. The second
     * int4 comes four bits higher, where its byte has it. */
    __device__ __forceinline__ uint32_t operator()(uint32_t pair) const {
        if (CODES == LT_E2M1) /* one copy of the code goes where its magnitude belongs, and one to the sign */
            pair = pair * 0x1040 & 0x81c081c0u;
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(offsets));
        return pair;
    }
};

/* The scales of a tile's ROWS weight rows, for a kernel that takes COLUMNS columns a step.
 *
 * They travel through its ring like the codes. A row's scales may start anywhere in a word, and copies move
 * aligned words, so they keep that *skew* in a stage. */
template <int ROWS, int COLUMNS> struct lt_tile_group_scales {
    static_assert(COLUMNS % LT_MAX_GROUP == 0, "a step has whole groups");
    static constexpr int PITCH = COLUMNS / LT_MIN_GROUP * 2 + 4; /* of rows in a stage, in bytes */
    lt_dtype dtype;
    unsigned group_shift, last_column;
    lt_tile_rows<ROWS> rows;

    __device__ explicit lt_tile_group_scales(const lt_tile &tile)
        : dtype(tile.part->weight.groups.dtype), group_shift(shift_for(tile.part->weight.groups.size)),
          last_column(tile.part->weight.columns - 1),
          rows(tile, tile.part->weight.groups.scales, tile.part->up_scales, offset(last_column + 1),
               (uint64_t)offset(last_column + 1) * tile.part->weight.rows) {}

    LT_DEVICE unsigned shift_for(int group_size) {
        return __ffs(group_size) - 1;
    }

    /* In bytes, from the start of a row. */
    __device__ __forceinline__ unsigned offset(unsigned column) const {
        return column >> group_shift << (dtype != LT_E8M0);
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

    template <lt_dtype CODES> __device__ __forceinline__ float unpack(const char *scale) const {
        if (CODES == LT_E2M1)
            return lt_from_e8m0(*scale);
        uint16_t bits = *(const uint16_t *)scale;
        return dtype == LT_F16 ? lt_widen_f16(bits) : lt_from_bf16(bits);
    }
};

#endif
