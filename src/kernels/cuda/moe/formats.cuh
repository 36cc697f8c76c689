/* The formats of weights that the experts' kernels read, and how each becomes bf16 in registers.
 *
 * Weights are handled in *blocks* of 64 rows by 64 columns, which a warpgroup multiplies in four wgmmas. bf16
 * and FP8 under square scales stay row-major. Grouped weights are *tiled* at load, so that a step of a row
 * block is one run of bytes. A block has a *plane* for every four bits of a code, and a thread finds its
 * share of a plane in one load:
 *
 *     codes     [row block][column block][plane][thread of the warpgroup]: four words, in the order of the
 * wgmmas scales    [row block][group][warp][g = lane / 4]: the scales of rows g and g + 8
 *
 * Codes are not converted but moved into the fields of a bf16, as gemm/dequantize.cuh explains. So all but
 * bf16 weights come out LT_DEQUANTIZED_GAIN times too small. */
#ifndef LT_KERNELS_CUDA_MOE_FORMATS_CUH
#define LT_KERNELS_CUDA_MOE_FORMATS_CUH

#include "kernels/cuda/gemm/dequantize.cuh"

#include <type_traits>

enum weight_format {
    BF16,
    FP8,
    INT4,
    INT4_WITH_ZERO_POINTS,
    MXFP4,
    NVFP4,
    INT8,
    MXFP8,
    FP8_BF16_SCALES,
    FP8_FP32_SCALES
};

enum { BLOCK_ROWS = 64, BLOCK_COLUMNS = 64, PLANE_BYTES = BLOCK_ROWS * BLOCK_COLUMNS / 2 };

enum { STRIP_SHIFT = 5, STRIP_COLUMNS = 1 << STRIP_SHIFT }; /* dequantised at a time: two wgmmas */

LT_INLINE weight_format format_of(lt_weight weight) {
    if (weight.dtype == LT_INT4)
        return lt_has_zero_points(weight) ? INT4_WITH_ZERO_POINTS : INT4;
    if (weight.dtype == LT_E4M3_CODE)
        return weight.groups.dtype == LT_E8M0  ? MXFP8
               : weight.groups.dtype == LT_F32 ? FP8_FP32_SCALES
                                               : FP8_BF16_SCALES;
    return weight.dtype == LT_INT8   ? INT8
           : weight.dtype == LT_BF16 ? BF16
           : weight.dtype == LT_E4M3 ? FP8
           : lt_is_nvfp4(weight)     ? NVFP4
                                     : MXFP4;
}

/* log2 of the columns in a tiled weight's group. */
static inline int group_shift_of(lt_weight weight) {
    return weight.tiled ? __builtin_ctz(LT_MAX(weight.groups.size, LT_MIN_GROUP)) : 0;
}

/* Returns work(format), where the argument's `value` is a constant. */
template <typename Work> LT_DEVICE auto with_format(weight_format format, Work work) {
    using std::integral_constant;
    return format == INT4              ? work(integral_constant<weight_format, INT4>())
           : format == FP8             ? work(integral_constant<weight_format, FP8>())
           : format == BF16            ? work(integral_constant<weight_format, BF16>())
           : format == MXFP4           ? work(integral_constant<weight_format, MXFP4>())
           : format == NVFP4           ? work(integral_constant<weight_format, NVFP4>())
           : format == INT8            ? work(integral_constant<weight_format, INT8>())
           : format == FP8_BF16_SCALES ? work(integral_constant<weight_format, FP8_BF16_SCALES>())
           : format == FP8_FP32_SCALES ? work(integral_constant<weight_format, FP8_FP32_SCALES>())
           : format == MXFP8           ? work(integral_constant<weight_format, MXFP8>())
                                       : work(integral_constant<weight_format, INT4_WITH_ZERO_POINTS>());
}

/* What sums are multiplied by. */
constexpr __host__ __device__ float gain_of(weight_format format) {
    return format == BF16 ? 1 : LT_DEQUANTIZED_GAIN;
}

/* A step's columns are a line of each row, or half of one in four bits. */
constexpr __host__ __device__ int step_blocks(weight_format format) {
    return format == BF16 ? 1 : 2;
}

/* Of a tiled block. */
constexpr __host__ __device__ int planes_of(weight_format format) {
    return format < INT8 ? 1 : 2;
}

/* Bytes of a row block's codes in a stage. */
constexpr __host__ __device__ int step_code_bytes(weight_format format) {
    return format <= FP8 ? BLOCK_ROWS * LT_LINE_BYTES : 2 * planes_of(format) * PLANE_BYTES;
}

/* Bytes of one group of a tiled row block. Two of NVFP4's groups count as one. */
constexpr __host__ __device__ int group_bytes(weight_format format) {
    return BLOCK_ROWS * (format == MXFP4 || format == MXFP8                             ? 1
                         : format == INT4_WITH_ZERO_POINTS || format == FP8_FP32_SCALES ? 4
                                                                                        : 2);
}

constexpr __host__ __device__ int step_scale_bytes(weight_format format) {
    return format == BF16 ? 0 : format == FP8 ? 4 : 2 * BLOCK_COLUMNS / LT_MIN_GROUP * group_bytes(format);
}

/* The bits that an e2m1 takes in its half of a word, as pair `pair` of four. The first three are a shift away
 * from their fields in a bf16, and the last takes what is left. */
LT_INLINE uint32_t place_e2m1(uint32_t code, int pair) {
    uint32_t sign = code >> 3, magnitude = code & 7;
    return pair < 3 ? (sign << 15 | magnitude << 6) >> 3 * pair
                    : sign << 14 | (magnitude & 4) << 11 | (magnitude & 3) << 10;
}

/* One half of `pair`, twice. The instruction that takes it does this for free. */
LT_DEVICE uint32_t broadcast(uint32_t pair, int half) {
    if (half)
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(pair));
    else
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(pair));
    return pair;
}

/* A thread's share of one block. read() takes a row block's codes and scales in a stage, and which of
 * the step's blocks it is. dequantize() gives the `a` operands of a strip's two wgmmas: registers 0 and 2 of
 * each have row g, and 1 and 3 row g + 8. */
template <weight_format FORMAT> struct block_reader;

template <> struct block_reader<BF16> {
    uint32_t address;

    __device__ __forceinline__ void read(const char *codes, const char *, int, int) {
        unsigned thread = threadIdx.x % LT_WARPGROUP, row = thread / LT_WARP * 16 + thread % 16;
        address = lt_shared_address(codes) + lt_swizzle(row * LT_LINE_BYTES + thread / 16 % 2 * 16);
    }

    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
#pragma unroll
        for (int k = 0; k < 2; k++)
            lt_load_matrices(a[k], address ^ (2 * strip + k) * 32);
    }
};

/* Each half of `pair` is an e4m3 code with its sign extended. */
LT_DEVICE uint32_t e4m3_fields(uint32_t pair) {
    return pair << 4 & 0x87f087f0u;
}

/* An fp32 scale is applied as the sum of two bf16, so that a weight is rounded only once. */
struct e4m3_scale {
    uint32_t high, low;

    e4m3_scale() = default;
    __device__ __forceinline__ explicit e4m3_scale(float scale) {
        scale *= 0x1p120f / LT_DEQUANTIZED_GAIN;
        high = lt_pack_bf16(scale, scale);
        float rest = scale - lt_unpack_bf16(high).x;
        low = lt_pack_bf16(rest, rest);
    }

    __device__ __forceinline__ uint32_t operator()(uint32_t pair) const {
        uint32_t bits = e4m3_fields(pair);
        return lt_fma_pairs(bits, high, lt_multiply_pairs(bits, low));
    }
};

template <> struct block_reader<FP8> {
    const char *codes;
    uint32_t offset;
    e4m3_scale scaled;

    __device__ __forceinline__ void read(const char *row_block, const char *scales, int block, int) {
        codes = row_block;
        unsigned thread = threadIdx.x % LT_WARPGROUP, row = thread / LT_WARP * 16 + thread % LT_WARP / 4;
        offset = lt_swizzle(row * LT_LINE_BYTES) ^ block * BLOCK_COLUMNS;
        scaled = e4m3_scale(*(const float *)scales);
    }

    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
        uint32_t selectors = 0x9180 + threadIdx.x % 4 * 0x2222; /* two bytes, with their signs extended */
        auto pair = [&](uint32_t first, uint32_t second) {
            return scaled(lt_select_bytes(first, second, selectors));
        };
#pragma unroll
        for (int k = 0; k < 2; k++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint4 row = *(const uint4 *)(codes + half * LT_ATOM_BYTES + (offset ^ (2 * strip + k) * 16));
                a[k][half] = pair(row.x, row.y);
                a[k][half + 2] = pair(row.z, row.w);
            }
    }
};

/* What the tiled formats share. A thread's scales of one group make a `Two`. */
template <typename Two, int PLANES = 1> struct tiled_block {
    uint32_t words[4 * PLANES];
    Two scales[2]; /* by strip */

    /* `thread` is the place in a warpgroup, or among the THREADS whose shares the stage has. */
    template <int THREADS = LT_WARPGROUP>
    __device__ __forceinline__ void read(const char *codes, const char *all_scales, int block,
                                         int group_shift, unsigned thread = threadIdx.x % LT_WARPGROUP) {
#pragma unroll
        for (int plane = 0; plane < PLANES; plane++) {
            uint4 four = ((const uint4 *)codes)[(block * PLANES + plane) * THREADS + thread];
            memcpy(words + 4 * plane, &four, sizeof four);
        }
#pragma unroll
        for (int strip = 0; strip < 2; strip++) {
            unsigned group = (block * BLOCK_COLUMNS + strip * STRIP_COLUMNS) >> group_shift;
            scales[strip] = ((const Two *)all_scales)[group * (THREADS / 4) + thread / 4];
        }
    }
};

/* Pair j is in nibbles j and j + 4. Those of row g + 8 stay where their bytes have them, 16 times too large.
 */
LT_DEVICE uint32_t int4_pair(uint32_t word, int pair) {
    return word >> pair / 2 * 8 & 0x000f000fu << pair % 2 * 4;
}

template <> struct block_reader<INT4> : tiled_block<uint32_t> {
    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
        uint32_t factors = lt_multiply_pairs(scales[strip], lt_powers_of_two(109, 105));
        uint32_t offsets = lt_multiply_pairs(scales[strip], lt_powers_of_two(-21, -21) | 0x80008000u);
#pragma unroll
        for (int k = 0; k < 2; k++)
#pragma unroll
            for (int j = 0; j < 4; j++)
                a[k][j] = lt_fma_pairs(int4_pair(words[2 * strip + k], j), broadcast(factors, j % 2),
                                       broadcast(offsets, j % 2));
    }
};

/* Tiling leaves the two rows' scales in x, and in y what to add for their zero points. */
template <> struct block_reader<INT4_WITH_ZERO_POINTS> : tiled_block<uint2> {
    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
#pragma unroll
        for (int k = 0; k < 2; k++)
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int power = 109 - j % 2 * 4;
                uint32_t codes =
                    lt_fma_pairs(int4_pair(words[2 * strip + k], j), lt_powers_of_two(power, power),
                                 broadcast(scales[strip].y, j % 2));
                a[k][j] = lt_multiply_pairs(codes, broadcast(scales[strip].x, j % 2));
            }
    }
};

/* The inverse of place_e2m1, for both halves of a word. */
LT_DEVICE uint32_t e2m1_pair(uint32_t word, int pair) {
    return pair < 3 ? word << 3 * pair & 0x81c081c0u
                    : (word << 1 & 0x80008000u) | (word >> 5 & 0x01000100u) | (word >> 4 & 0x00c000c0u);
}

/* Two E8M0 scales as bf16. */
LT_DEVICE uint32_t e8m0_pair(uint16_t two) {
    return lt_select_bytes(two, 0, 0x4140) << 7;
}

template <> struct block_reader<MXFP4> : tiled_block<uint16_t> {
    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
        uint32_t factors = lt_multiply_pairs(e8m0_pair(scales[strip]), lt_powers_of_two(102, 102));
#pragma unroll
        for (int k = 0; k < 2; k++)
#pragma unroll
            for (int j = 0; j < 4; j++)
                a[k][j] = lt_multiply_pairs(e2m1_pair(words[2 * strip + k], j), broadcast(factors, j % 2));
    }
};

/* A row's half of the word has the scales of the strip's two groups. */
template <> struct block_reader<NVFP4> : tiled_block<uint32_t> {
    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
#pragma unroll
        for (int k = 0; k < 2; k++) {
            uint32_t bits = (k ? scales[strip] >> 4 : scales[strip] << 4) & 0x07f007f0u;
            uint32_t factors = lt_multiply_pairs(lt_multiply_pairs(bits, lt_powers_of_two(120, 120)),
                                                 lt_powers_of_two(102, 102));
#pragma unroll
            for (int j = 0; j < 4; j++)
                a[k][j] = lt_multiply_pairs(e2m1_pair(words[2 * strip + k], j), broadcast(factors, j % 2));
        }
    }
};

/* In eight bits a plane is a strip, and a word has a pair of row g and then one of row g + 8. An int8 is
 * stored plus 128. */
template <> struct block_reader<INT8> : tiled_block<uint32_t, 2> {
    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
        uint32_t factors = lt_multiply_pairs(scales[strip], lt_powers_of_two(109, 109));
        uint32_t offsets = lt_multiply_pairs(scales[strip], lt_powers_of_two(-17, -17) | 0x80008000u);
#pragma unroll
        for (int i = 0; i < 8; i++)
            a[i / 4][i % 4] =
                lt_fma_pairs(lt_select_bytes(words[4 * strip + i / 2], 0, i % 2 ? 0x4342 : 0x4140),
                             broadcast(factors, i % 2), broadcast(offsets, i % 2));
    }
};

/* Tiling leaves fp32 scales rounded to bf16 in x, and in y what that lost, times 2^96. */
template <typename Two> struct tiled_e4m3_block : tiled_block<Two, 2> {
    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
        uint32_t parts[2] = {};
        memcpy(parts, &this->scales[strip], sizeof(Two));
        uint32_t high =
            lt_multiply_pairs(sizeof(Two) == 2 ? e8m0_pair(parts[0]) : parts[0], lt_powers_of_two(96, 96));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t bits =
                e4m3_fields(lt_select_bytes(this->words[4 * strip + i / 2], 0, i % 2 ? 0xb3a2 : 0x9180));
            uint32_t rest = sizeof(Two) == 8 ? lt_multiply_pairs(bits, broadcast(parts[1], i % 2)) : 0;
            a[i / 4][i % 4] = lt_fma_pairs(bits, broadcast(high, i % 2), rest);
        }
    }
};

template <> struct block_reader<MXFP8> : tiled_e4m3_block<uint16_t> {};
template <> struct block_reader<FP8_BF16_SCALES> : tiled_e4m3_block<uint32_t> {};
template <> struct block_reader<FP8_FP32_SCALES> : tiled_e4m3_block<uint2> {};

/* NVFP4's scale for the whole matrix follows the expert's other scales. */
enum { NVFP4_TAIL_BYTES = 16 };

LT_DEVICE float nvfp4_matrix_scale(const char *scales, unsigned scale_bytes, int expert) {
    return *(const float *)(scales + (size_t)(expert + 1) * scale_bytes - NVFP4_TAIL_BYTES);
}

/* lt_wait_for_copies for a count from FEWEST to MOST. */
template <int FEWEST, int MOST> LT_DEVICE void wait_for_copies(int pending) {
    if constexpr (MOST > FEWEST)
        if (pending < MOST)
            return wait_for_copies<FEWEST, MOST - 1>(pending);
    lt_wait_for_copies<MOST>();
}

#endif
