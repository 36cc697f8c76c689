/* One warp's products of 16 rows of weights with *runs* of up to eight tokens.
 *
 * The warp has two *slots* to itself in shared memory, each for one *step* of columns. Loads into registers
 * would each need room in the L1 cache, of which the neighbouring kernels' shared memory leaves too little to
 * keep the memory busy. */
#ifndef LT_KERNELS_CUDA_MOE_WARP_DOT_CUH
#define LT_KERNELS_CUDA_MOE_WARP_DOT_CUH

#include "kernels/cuda/cache_policy.cuh"
#include "kernels/cuda/moe/formats.cuh"
#include "kernels/cuda/moe/gemv.h"
#include "kernels/cuda/ranking.cuh"

enum { ROWS = 16, RUN_TOKENS = LT_GEMV_RUN_TOKENS, SLOTS = 2 };

/* How steps are multiplied. A step has LINES lines of each row, or half as much in four bits. If EXACT,
 * weights become bf16 as in sm90/experts/; otherwise FP8's scales are applied to sums, which is cheaper. */
template <int LINES_, bool EXACT_> struct step_style {
    static constexpr int LINES = LINES_, ROW_BYTES = LINES * LT_LINE_BYTES;
    static constexpr bool EXACT = EXACT_;
};

/* A slot has a step's codes, the scales of each strip, NVFP4's scale for the matrix, and then the tokens. */
struct slot_layout {
    int blocks, strip_bytes, scales, matrix_scale, inputs, input_pitch;

    constexpr __host__ __device__ slot_layout(weight_format format, int lines)
        : blocks(lines * step_blocks(format)), strip_bytes(group_bytes(format) / LT_WARPGROUP_WARPS),
          scales(lines * step_code_bytes(format) / LT_WARPGROUP_WARPS),
          matrix_scale(scales + (format > FP8 ? 2 * blocks * strip_bytes : 0)),
          inputs(matrix_scale + NVFP4_TAIL_BYTES),
          input_pitch(blocks * LT_LINE_BYTES + (format == FP8 ? 32 : 16)) /* against bank conflicts */ {}

    constexpr int bytes(int tokens) const {
        return (inputs + tokens * input_pitch + LT_LINE_BYTES - 1) & -LT_LINE_BYTES;
    }
};

/* A matrix of the first expert, or of the shared one, and the rows that it multiplies. */
struct product {
    const char *codes, *scales, *inputs;
    unsigned code_bytes, scale_bytes, input_pitch; /* the first two are of an expert */
    int column_blocks, steps, group_shift;
    weight_format format;
};

struct __align__(4) run {
    uint8_t count;
    uint16_t expert;
    uint16_t rows[RUN_TOKENS]; /* of the product's inputs */
};

/* Eight consecutive rows. A tiled format takes all of a warp's rows from the upper eight on. */
struct eight_rows {
    const product &of;
    int first;
};

/* Copies a step's weights to a slot. `blocks` is how many the step has. */
template <weight_format FORMAT, typename Style, bool TILED = (FORMAT > FP8)> struct weight_copier;

/* The 16-byte pieces of a row are permuted by the row's number, as in lt_swizzle. */
template <weight_format FORMAT, typename Style> struct weight_copier<FORMAT, Style, false> {
    static constexpr unsigned BLOCK_BYTES = LT_LINE_BYTES / step_blocks(FORMAT),
                              PIECES = Style::ROW_BYTES / 16;
    const char *codes[2],
        *scales; /* lane 2i + 1 has the lower rows' scale for line i, and lane 2i the upper's */
    unsigned lane = threadIdx.x % LT_WARP, code_bytes, scale_bytes, pitch;

    __device__ __forceinline__ weight_copier(eight_rows upper, eight_rows lower)
        : code_bytes(upper.of.code_bytes), scale_bytes(upper.of.scale_bytes),
          pitch(upper.of.column_blocks * BLOCK_BYTES) {
        unsigned own = (upper.first + lane / PIECES) * pitch + lane % PIECES * 16;
        codes[0] = upper.of.codes + own,
        codes[1] = lower.of.codes + own + (lower.first - upper.first) * pitch;
        scales = (lane % 2 ? lower.of.scales : upper.of.scales) +
                 (upper.first / LT_BLOCK * ((upper.of.column_blocks + 1) / 2) + lane / 2) * sizeof(float);
    }

    __device__ __forceinline__ void operator()(uint32_t slot, unsigned expert, unsigned step,
                                               unsigned blocks) const {
        size_t offset = (size_t)expert * code_bytes + step * Style::ROW_BYTES;
        uint32_t to = slot + lane / PIECES * Style::ROW_BYTES + (lane % PIECES ^ lane / PIECES) * 16;
        bool present = lane % PIECES * 16 < blocks * BLOCK_BYTES;
#pragma unroll
        for (unsigned i = 0; i < ROWS; i += LT_WARP / PIECES)
            if (present)
                lt_stream_async((to + i * Style::ROW_BYTES) ^ i % 8 * 16,
                                codes[i / 8] + offset + (size_t)(i % 8) * pitch);
        if (FORMAT == FP8 && lane / 2 * 2 < blocks)
            lt_copy_word_async(slot + slot_layout(FORMAT, Style::LINES).scales + lane * sizeof(float),
                               scales + (size_t)expert * scale_bytes + Style::LINES * step * sizeof(float));
    }
};

template <weight_format FORMAT, typename Style> struct weight_copier<FORMAT, Style, true> {
    static constexpr unsigned PLANES = planes_of(FORMAT), BLOCKS = slot_layout(FORMAT, Style::LINES).blocks,
                              STRIP_BYTES = slot_layout(FORMAT, Style::LINES).strip_bytes;
    const char *codes, *scales;
    unsigned lane = threadIdx.x % LT_WARP, code_bytes, scale_bytes, strip_shift, tail;

    __device__ __forceinline__ weight_copier(eight_rows upper, eight_rows)
        : code_bytes(upper.of.code_bytes), scale_bytes(upper.of.scale_bytes),
          strip_shift(upper.of.group_shift - STRIP_SHIFT) {
        const product &of = upper.of;
        unsigned before = upper.first / BLOCK_ROWS * of.column_blocks, warp = upper.first % BLOCK_ROWS / ROWS;
        unsigned own = (2 * before >> strip_shift) * group_bytes(FORMAT) + warp * STRIP_BYTES + lane % 4 * 16;
        codes = of.codes + (before * PLANES * PLANE_BYTES + (warp * LT_WARP + lane) * 16);
        scales = of.scales + own, tail = scale_bytes - NVFP4_TAIL_BYTES - own;
    }

    __device__ __forceinline__ void operator()(uint32_t slot, unsigned expert, unsigned step,
                                               unsigned blocks) const {
        const char *from = codes + (size_t)expert * code_bytes + step * BLOCKS * PLANES * PLANE_BYTES;
#pragma unroll
        for (unsigned i = 0; i < BLOCKS * PLANES; i++)
            if (i < PLANES || i / PLANES < blocks)
                lt_stream_async(slot + (i * LT_WARP + lane) * 16, from + i * PLANE_BYTES);
        const char *of_expert = scales + (size_t)expert * scale_bytes;
        unsigned strip = lane / 4, group = (2 * BLOCKS * step + strip) >> strip_shift;
        if (strip < 2 * blocks && lane % 4 * 16 < STRIP_BYTES)
            lt_stream_async(slot + slot_layout(FORMAT, Style::LINES).scales + strip * STRIP_BYTES +
                                lane % 4 * 16,
                            of_expert + group * group_bytes(FORMAT));
        if (FORMAT == NVFP4 && lane == 0)
            lt_copy_async(slot + slot_layout(FORMAT, Style::LINES).matrix_scale, of_expert + tail);
    }
};

/* The operands of the four mmas of one block of a slot. */
template <weight_format FORMAT, typename Style> struct block_operands {
    /* Moved into the fields of a bf16, a code is 2^120 times too small. Its inputs make up for half of that.
     */
    static constexpr bool SCALES_SUMS = FORMAT == FP8 && !Style::EXACT;
    static constexpr float GAIN = SCALES_SUMS ? 0x1p60f : gain_of(FORMAT);
    uint32_t a[2][2][4], b[2][4]; /* by strip */
    float2 scales;                /* of the upper rows and the lower */

    __device__ __forceinline__ void load(const char *slot, int block, unsigned slot_tokens) {
        constexpr slot_layout layout(FORMAT, Style::LINES);
        unsigned lane = threadIdx.x % LT_WARP;
        unsigned token = min(FORMAT == FP8 ? lane / 4 : lane % 8, slot_tokens - 1);
        const char *inputs = slot + layout.inputs + token * layout.input_pitch + block * LT_LINE_BYTES;
        /* Of row-major codes: two pieces of all rows, from piece `first` on. */
        auto load_pieces = [&](uint32_t(&matrices)[4], unsigned first) {
            uint32_t own =
                lt_shared_address(slot) + lane % ROWS * Style::ROW_BYTES + (lane / ROWS ^ lane % 8) * 16;
            lt_load_matrices(matrices, (own ^ first % 8 * 16) + first / 8 * LT_LINE_BYTES);
        };
        if constexpr (FORMAT == FP8) {
            /* A lane has four neighbouring columns of each 16. An mma's sum does not depend on their order.
             */
            scales = ((const float2 *)(slot + layout.scales))[block / 2];
            const e4m3_scale scaled[2] = {e4m3_scale(scales.x), e4m3_scale(scales.y)};
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                uint32_t codes[4];
                load_pieces(codes, 4 * block + 2 * strip);
#pragma unroll
                for (int k = 0; k < 2; k++) {
                    uint2 four = ((const uint2 *)inputs)[(2 * strip + k) * 4 + lane % 4];
                    if (SCALES_SUMS)
                        four = {lt_multiply_pairs(four.x, lt_powers_of_two(60, 60)),
                                lt_multiply_pairs(four.y, lt_powers_of_two(60, 60))};
                    b[strip][2 * k] = four.x, b[strip][2 * k + 1] = four.y;
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        uint32_t pair = lt_select_bytes(codes[2 * k + i % 2], 0, i / 2 ? 0xb3a2 : 0x9180);
                        a[strip][k][i] = SCALES_SUMS ? e4m3_fields(pair) : scaled[i % 2](pair);
                    }
                }
            }
        } else {
            block_reader<FORMAT> reader;
            if constexpr (FORMAT != BF16)
                reader.template read<LT_WARP>(slot, slot + layout.scales, block, STRIP_SHIFT, lane);
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                lt_load_matrices(b[strip], lt_shared_address(inputs) + strip * 64 + lane / 8 * 16);
                if constexpr (FORMAT == BF16) {
                    load_pieces(a[strip][0], 8 * block + 4 * strip);
                    load_pieces(a[strip][1], 8 * block + 4 * strip + 2);
                } else {
                    reader.dequantize(a[strip], strip);
                }
            }
        }
    }

    __device__ __forceinline__ void add_to(float (&sums)[4]) const {
        float unscaled[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++)
            lt_mma(SCALES_SUMS ? unscaled : sums, a[i / 2][i % 2], b[i / 2][i % 2 * 2],
                   b[i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int i = 0; SCALES_SUMS && i < 4; i++)
            sums[i] += unscaled[i] * (i / 2 ? scales.y : scales.x);
    }

    /* Keeps the compiler from putting off the work of load(). */
    __device__ __forceinline__ void pin() {
#pragma unroll
        for (int i = 0; i < 16; i++)
            asm volatile("" : "+r"(a[i / 8][i / 4 % 2][i % 4]));
    }
};

/* A warp's slots, which are `slot_bytes` each and have room for `slot_tokens`. */
struct warp_slots {
    char *first;
    int slot_bytes, slot_tokens;
};

/* Leads a warp through its steps. A Cursor has exists(), advance(), its `step` and its own_run(). */
template <weight_format FORMAT, typename Style, typename Cursor> struct step_stream {
    static constexpr int BLOCKS = slot_layout(FORMAT, Style::LINES).blocks;
    weight_copier<FORMAT, Style> copy_weights;
    warp_slots slots;
    const char *inputs;
    unsigned input_pitch;
    int column_blocks, offset = 0; /* of the slot that is next */
    Cursor loading;

    __device__ __forceinline__ step_stream(eight_rows upper, eight_rows lower, warp_slots slots, Cursor first)
        : copy_weights(upper, lower), slots(slots), inputs(upper.of.inputs + threadIdx.x % LT_WARP * 16),
          input_pitch(upper.of.input_pitch), column_blocks(upper.of.column_blocks), loading(first) {
        lt_settle(copy_weights.scales, inputs, input_pitch, column_blocks);
    }

    /* Unless the caller has `waited` for its inputs, this does, once the slots are full of weights. */
    __device__ __forceinline__ void start(bool waited) {
        Cursor first = loading;
#pragma unroll 1
        for (int i = 0; i < SLOTS; i++)
            load(true, waited);
        if (waited)
            return;
        lt_wait_for_inputs();
        lt_let_next_start();
        loading = first;
#pragma unroll 1
        for (int i = 0; i < SLOTS; i++)
            load(false, true);
    }

    __device__ __forceinline__ int blocks_of(int step) const {
        return min(column_blocks - step * BLOCKS, BLOCKS);
    }

    __device__ __forceinline__ void load(bool with_weights, bool with_inputs) {
        constexpr slot_layout layout(FORMAT, Style::LINES);
        if (loading.exists()) {
            const run &own = loading.own_run();
            unsigned blocks = blocks_of(loading.step), piece = threadIdx.x % LT_WARP * 16, count = own.count;
            uint32_t slot = lt_shared_address(slots.first) + offset;
            if (with_weights)
                copy_weights(slot, own.expert, loading.step, blocks);
            auto copy_token = [&](unsigned i) {
                if (piece < blocks * LT_LINE_BYTES)
                    lt_copy_async(slot + layout.inputs + i * layout.input_pitch + piece,
                                  inputs +
                                      (own.rows[i] * input_pitch + loading.step * BLOCKS * LT_LINE_BYTES));
            };
            if (with_inputs) {
                copy_token(0);
#pragma unroll 1
                for (unsigned i = 1; i < count; i++)
                    copy_token(i);
            }
            loading.advance();
        }
        if (with_inputs)
            lt_commit_copies();
        offset ^= slots.slot_bytes;
    }

    __device__ __forceinline__ const char *next_slot() const {
        lt_wait_for_copies<SLOTS - 1>();
        __syncwarp();
        return slots.first + offset;
    }

    /* Refills the slot, and returns what its sums are to be multiplied by. */
    __device__ __forceinline__ float release(const char *slot) {
        float scale =
            FORMAT == NVFP4 ? *(const float *)(slot + slot_layout(FORMAT, Style::LINES).matrix_scale) : 1;
        __syncwarp();
        load(true, true);
        return scale * block_operands<FORMAT, Style>::GAIN;
    }

    /* Adds the next step, which is number `step`, to sums that are laid out as in lt_mma. Returns as release.
     */
    __device__ __forceinline__ float add(float (&sums)[4], int step) {
        const char *slot = next_slot();
        block_operands<FORMAT, Style> operands;
        int blocks = blocks_of(step);
        if (blocks == BLOCKS) {
#pragma unroll
            for (int block = 0; block < BLOCKS; block++)
                operands.load(slot, block, slots.slot_tokens), operands.add_to(sums);
        } else {
#pragma unroll 1
            for (int block = 0; block < blocks; block++)
                operands.load(slot, block, slots.slot_tokens), operands.add_to(sums);
        }
        return release(slot);
    }

    /* The same for sums that another warp has yet to finish: all else is done before receive(sums). */
    template <typename Receive>
    __device__ __forceinline__ float add_in_relay(float (&sums)[4], int step, Receive receive) {
        const char *slot = next_slot();
        block_operands<FORMAT, Style> operands[BLOCKS];
#pragma unroll
        for (int block = 0; block < BLOCKS; block++)
            operands[block].load(slot, block, slots.slot_tokens), operands[block].pin();
        float gain = release(slot);
        receive(sums);
#pragma unroll
        for (int block = 0; block < BLOCKS; block++)
            if (block == 0 || block < blocks_of(step))
                operands[block].add_to(sums);
        return gain;
    }
};

/* Writes a warp's sums for each of `count` tokens to the ROWS floats at sums_of(token). */
template <typename SumsOf>
LT_DEVICE void write_sums(const float (&sums)[4], float gain, unsigned count, SumsOf sums_of) {
    unsigned lane = threadIdx.x % LT_WARP;
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (lane % 4 * 2 + i < count) {
            float *to = sums_of(lane % 4 * 2 + i) + lane / 4;
            to[0] = sums[i] * gain, to[8] = sums[i + 2] * gain;
        }
}

#endif
