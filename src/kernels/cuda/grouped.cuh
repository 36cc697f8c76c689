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

LT_DEVICE uint32_t lt_fma_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

LT_DEVICE uint4 &lt_shared_piece(uint32_t address) {
    return *(uint4 *)__cvta_shared_to_generic(address);
}

template <lt_dtype CODES> struct lt_strip {
    static constexpr int PIECES = CODES == LT_INT8 ? 2 : 1; /* of 16 bytes */
    uint32_t words[4 * PIECES];
    uint32_t factors, offsets; /* two bf16 each */

    /* piece(i) is the address of piece i in shared memory. An fp16 scale is first rounded to bf16. */
    template <typename Piece> __device__ __forceinline__ void load(float scale, Piece piece) {
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            uint4 four = lt_shared_piece(piece(i));
            words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z,
                      words[4 * i + 3] = four.w;
        }
        float factor = scale * (CODES == LT_E2M1 ? 0x1p102f : 0x1p109f);
        float offset = CODES == LT_E2M1 ? 0 : scale * ((CODES == LT_INT8 ? -128 : -8) / LT_WIDENED_GAIN);
        /* The second int4 of a pair stays in the high half of its byte. */
        factors = lt_pack_bf16(factor, CODES == LT_INT4 ? factor / 16 : factor);
        offsets = lt_pack_bf16(offset, offset);
    }

    /* The bits of elements 2 * pair and 2 * pair + 1. */
    __device__ __forceinline__ uint32_t bits(int pair) const {
        if (CODES == LT_INT8)
            return lt_select_bytes(words[pair / 2] ^ 0x80808080u, 0, pair % 2 ? 0x4342 : 0x4140);
        uint32_t word = words[pair / 4], selectors = 0x8480 + pair % 4 * 0x0101;
        if (CODES == LT_INT4)
            return lt_select_bytes(word & 0x0f0f0f0fu, word & 0xf0f0f0f0u, selectors);
        /* The product has one copy of each code where its magnitude belongs, and one for its sign. */
        return lt_select_bytes(word & 0x0f0f0f0fu, word >> 4 & 0x0f0f0f0fu, selectors) * 0x1040 & 0x81c081c0u;
    }

    /* Elements 8 * octet and up. */
    __device__ __forceinline__ uint4 widen(int octet) const {
        auto pair = [&](int i) { return lt_fma_bf16_pairs(bits(4 * octet + i), factors, offsets); };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};

/* Where the scales of each of a tile's ROWS weight rows start. */
template <int ROWS> struct lt_tile_group_scales {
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

    /* Fetching is apart from unpacking, so that it can run ahead. */
    __device__ __forceinline__ uint32_t fetch(const char *scale) const {
        return dtype == LT_E8M0 ? __ldg((const uint8_t *)scale) : __ldg((const uint16_t *)scale);
    }

    /* Columns past the end repeat the last. */
    __device__ __forceinline__ uint32_t fetch(const char *row, unsigned column) const {
        return fetch(row + offset(min(column, last_column)));
    }

    template <lt_dtype CODES> __device__ __forceinline__ float unpack(uint32_t bits) const {
        if (CODES == LT_E2M1)
            return lt_from_e8m0(bits);
        return dtype == LT_F16 ? __half2float(__ushort_as_half(bits)) : lt_from_bf16(bits);
    }

    /* Brings all of them to the L2 cache. Called by threads 0 to TEAM - 1. */
    template <int TEAM> __device__ __forceinline__ void prefetch() const {
        constexpr int SECTOR = 32, LANES = TEAM > ROWS ? TEAM / ROWS : 1; /* for a row */
#pragma unroll 1
        for (unsigned row = threadIdx.x / LANES; row < ROWS; row += TEAM / LANES)
#pragma unroll 1
            for (unsigned byte = threadIdx.x % LANES * SECTOR; byte < rows.row_bytes; byte += LANES * SECTOR)
                lt_prefetch_to_l2(rows(row) + byte);
    }
};

#endif
