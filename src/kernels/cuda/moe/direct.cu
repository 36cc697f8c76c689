/* The experts' GEMMs for tiled and FP8 weights, on the tensor cores of sm_80 and later.
 *
 * A warp has two *fragments* of 16 rows and all of a run's tokens, so no weight is dequantised twice, and
 * each lane copies the codes that it will multiply. A stage of the ring has one block of columns. It has
 * lines only for the run's own tokens, so short runs keep more weights in flight. A CTA works through a
 * *span* of tiles, and its ring runs ahead from one tile into the next. */
#include "kernels/cuda/moe/direct.h"
#include "kernels/cuda/moe/formats.cuh"

enum { FRAGMENT_ROWS = 16, WARP_ROWS = 2 * FRAGMENT_ROWS, FEWEST_STAGES = 2, MOST_STAGES = 8 };

/* The tensor cores take time by the token, so they work on a run's tokens in groups of GROUP. The ring must
 * hold FEWEST_STAGES in eight bits. */
template <int TOKENS_, int WARPS_, int RING_KIB> struct shape {
    static constexpr int TOKENS = TOKENS_, WARPS = WARPS_, RING_BYTES = RING_KIB * 1024;
    static constexpr int THREADS = WARPS * LT_WARP, ROWS = WARPS * WARP_ROWS, GROUP = LT_MIN(TOKENS, 32);
};

/* A CTA's work. With `up`, a warp's fragments are the same rows of the gate and of up. */
template <typename S> struct span {
    lt_tile tile; /* the first */
    int tiles, blocks;
    const int *targets;

    __device__ __forceinline__ int row(int index, int fragment) const {
        int own = index * S::ROWS + threadIdx.x / LT_WARP * WARP_ROWS;
        return tile.first_row + (tile.part->up ? own / 2 : own + fragment * FRAGMENT_ROWS);
    }
};

/* A stage has the tokens' lines, the codes, and then the scales. Two warps' fragments lie as a tiled block's
 * do, with a group for each strip. In FP8, codes take two planes: one for rows g, and one
 * for rows g + 8. */
struct stage_layout {
    int codes, scales, end;

    __device__ stage_layout(weight_format format, int lines, int warps)
        : codes(lines * LT_LINE_BYTES), scales(codes + warps / 2 * code_bytes(format)),
          end(scales + warps * scale_bytes(format)) {}

    /* Of a strip. */
    static constexpr __device__ int scale_bytes(weight_format format) {
        return format == FP8 ? 64 : group_bytes(format);
    }

    static constexpr __device__ int code_bytes(weight_format format) {
        return (format == FP8 ? 2 : planes_of(format)) * PLANE_BYTES;
    }

    __device__ __forceinline__ int own_codes(weight_format format) const {
        return codes + threadIdx.x / (2 * LT_WARP) * code_bytes(format);
    }

    __device__ __forceinline__ int own_scales(weight_format format) const {
        return scales + threadIdx.x / (2 * LT_WARP) * 2 * scale_bytes(format);
    }

    /* Which of the block's 128 threads a lane stands for, in a fragment. */
    LT_DEVICE unsigned place(int fragment) {
        return (threadIdx.x / LT_WARP % 2 * 2 + fragment) * LT_WARP + threadIdx.x % LT_WARP;
    }
};

/* As lt_copy_async. The rest of the line, which the next stage takes in FP8, comes to the L2 cache with it.
 */
LT_DEVICE void copy_codes(uint32_t to, const char *from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/* Copies a lane's codes, stage after stage. The first 16 lanes also copy the scales: by fragment, by strip,
 * and in up to four pieces. */
template <typename S> struct weight_copier {
    const char *codes[2], *scales;
    int tile = 0, block = 0, group_shift;

    /* Rows past the weight's end repeat earlier ones. */
    __device__ __forceinline__ weight_copier(const span<S> &work, weight_format format) {
        const lt_gemm_part &part = *work.tile.part;
        const lt_weight &weight = part.weight;
        unsigned lane = threadIdx.x % LT_WARP, columns = weight.columns;
        group_shift = __ffs(max(weight.groups.size, LT_MIN_GROUP)) - 1;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            unsigned row = min(work.row(tile, i), weight.rows - FRAGMENT_ROWS), within = row % BLOCK_ROWS;
            bool up = i && part.up;
            codes[i] = (const char *)(up ? part.up : weight.data) +
                       work.tile.group * lt_weight_bytes(weight) +
                       (format == FP8
                            ? (row + lane / 4) * columns + lane % 4 * 16
                            : (row - within) * (columns / 2 * planes_of(format)) + (2 * within + lane) * 16);
            unsigned group = row / BLOCK_ROWS * (columns >> group_shift), piece = lane % 4 * 16;
            if (lane / 8 % 2 == i && format == FP8)
                scales = (const char *)lt_tile_scales(row_tile(work, row), 0, up);
            else if (lane / 8 % 2 == i)
                scales = (const char *)(up ? part.up_scales : weight.groups.scales) +
                         work.tile.group * lt_scale_bytes(weight) +
                         (group * BLOCK_ROWS + within) * (group_bytes(format) / BLOCK_ROWS) + piece;
        }
    }

    LT_DEVICE lt_tile row_tile(const span<S> &work, int row) {
        return {.part = work.tile.part, .first_row = row, .group = work.tile.group};
    }

    __device__ __forceinline__ void copy(const span<S> &work, weight_format format, stage_layout layout,
                                         uint32_t stage) {
        if (tile == work.tiles)
            return;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t to = stage + layout.own_codes(format) + layout.place(i) * 16;
            copy_codes(to, codes[i]);
            if (format == FP8)
                copy_codes(to + PLANE_BYTES, codes[i] + 8 * work.blocks * BLOCK_COLUMNS);
            else if (planes_of(format) == 2)
                copy_codes(to + PLANE_BYTES, codes[i] + PLANE_BYTES);
            codes[i] += format == FP8 ? BLOCK_COLUMNS : layout.code_bytes(format);
        }
        unsigned lane = threadIdx.x % LT_WARP, strip = lane / 4 % 2, bytes = layout.scale_bytes(format);
        uint32_t to = stage + layout.own_scales(format) + strip * bytes +
                      layout.place(lane / 8 % 2) / LT_WARP * (bytes / 4) + lane % 4 * 16;
        if (format == FP8 && lane < 16 && lane % 8 == 0)
            lt_copy_word_async(to, scales + block / 2 * sizeof(float));
        if (format != FP8 && lane < 16 && lane % 4 * 16 < bytes / 4)
            lt_copy_async(to, scales + ((2 * block + strip) * STRIP_COLUMNS >> group_shift) * bytes);
        if (++block == work.blocks)
            next_tile(work, format);
    }

    __device__ __forceinline__ void next_tile(const span<S> &work, weight_format format) {
        block = 0;
        int rows = work.row(++tile, 0) < work.tile.part->weight.rows ? S::ROWS : 0;
#pragma unroll
        for (const char *&own : codes)
            own += work.blocks * (format == FP8 ? (rows - 1) * BLOCK_COLUMNS
                                                : (rows / BLOCK_ROWS - 1) * stage_layout::code_bytes(format));
        scales += format == FP8 ? rows / LT_BLOCK * ((work.blocks + 1) / 2) * (int)sizeof(float)
                                : rows / BLOCK_ROWS * (work.blocks * BLOCK_COLUMNS >> group_shift) *
                                      group_bytes(format);
    }
};

/* Eight threads copy a token's line. Lines past the run's tokens hold anything, and their sums are dropped.
 */
template <typename S> struct input_copier {
    static constexpr int AT_ONCE = S::THREADS / 8, COPIES = S::TOKENS / AT_ONCE;
    const char *rows[COPIES];
    int block = 0, left;

    __device__ __forceinline__ explicit input_copier(const span<S> &work) : left(work.tiles * work.blocks) {
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            int token = min((int)threadIdx.x / 8 + i * AT_ONCE, work.tile.count - 1);
            rows[i] = (const char *)lt_tile_input(work.tile, work.targets[token]).data + threadIdx.x % 8 * 16;
        }
    }

    __device__ __forceinline__ void copy(const span<S> &work, uint32_t stage) {
        int count = left-- > 0 ? work.tile.count - (int)threadIdx.x / 8 : 0;
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            if (i * AT_ONCE < count)
                lt_copy_async(stage + lt_swizzle(threadIdx.x * 16) + i * S::THREADS * 16,
                              rows[i] + block * LT_LINE_BYTES);
        block = block + 1 == work.blocks ? 0 : block + 1;
    }
};

/* A lane's share of a fragment in a stage. */
template <weight_format FORMAT> struct fragment : block_reader<FORMAT> {
    __device__ __forceinline__ fragment(const char *codes, const char *scales, unsigned place) {
        this->read(codes, scales, 0, STRIP_SHIFT, place);
    }

    /* The `b` operands that meet a strip, from the lines of eight tokens. */
    LT_DEVICE void load_inputs(uint32_t (&b)[4], uint32_t lines, int strip) {
        unsigned lane = threadIdx.x % LT_WARP;
        lt_load_matrices(b, lines + (lt_swizzle(lane % 8 * LT_LINE_BYTES + lane / 8 * 16) ^ strip * 64));
    }
};

/* FP8 is row-major, and a lane takes 16 neighbouring columns of rows g and g + 8. A sum does not care, as
 * long as the lane takes the same columns of the input. */
template <> struct fragment<FP8> {
    uint4 codes[2];
    e4m3_scale scaled;

    __device__ __forceinline__ fragment(const char *all, const char *scales, unsigned place)
        : codes{((const uint4 *)all)[place], ((const uint4 *)(all + PLANE_BYTES))[place]},
          scaled(*(const float *)(scales + place / LT_WARP * (stage_layout::scale_bytes(FP8) / 4))) {}

    __device__ __forceinline__ void dequantize(uint32_t (&a)[2][4], int strip) const {
#pragma unroll
        for (int i = 0; i < 8; i++)
            a[i / 4][i % 4] =
                scaled(lt_select_bytes((&codes[i % 2].x)[2 * strip + i / 4], 0, i / 2 % 2 ? 0xb3a2 : 0x9180));
    }

    LT_DEVICE void load_inputs(uint32_t (&b)[4], uint32_t lines, int strip) {
        uint32_t own = lines + (lt_swizzle(threadIdx.x % LT_WARP * 32) ^ strip * 16);
        uint4 eight = *(const uint4 *)__cvta_shared_to_generic(own);
        b[0] = eight.x, b[1] = eight.y, b[2] = eight.z, b[3] = eight.w;
    }
};

/* A warp's sums: by eight tokens, then by fragment as lt_mma lays it out. */
template <typename S> using warp_sums = float[S::TOKENS / 8][2][4];

template <typename S, weight_format FORMAT>
LT_DEVICE void add_block(warp_sums<S> &sums, const char *stage, stage_layout layout, int count) {
    uint32_t a[2][2][2][4]; /* by strip and fragment */
#pragma unroll
    for (int i = 0; i < 2; i++) {
        fragment<FORMAT> own(stage + layout.own_codes(FORMAT), stage + layout.own_scales(FORMAT),
                             layout.place(i));
        own.dequantize(a[0][i], 0);
        own.dequantize(a[1][i], 1);
    }
#pragma unroll
    for (int first = 0; first < S::TOKENS; first += S::GROUP) {
        if (first && first >= count)
            break;
#pragma unroll
        for (int j = 0; j < 2 * S::GROUP / 8; j++) {
            int strip = j / (S::GROUP / 8), t = first / 8 + j % (S::GROUP / 8);
            uint32_t b[4];
            fragment<FORMAT>::load_inputs(b, lt_shared_address(stage) + t * LT_ATOM_BYTES, strip);
#pragma unroll
            for (int i = 0; i < 4; i++)
                lt_mma(sums[t][i % 2], a[strip][i % 2][i / 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
        }
    }
}

/* An 8 x 8 matrix of bf16, as lt_load_matrices leaves one. */
LT_DEVICE uint32_t transpose(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* Writes the sums of a fragment and eight tokens. Four lanes fill a token's sector. */
template <typename S>
LT_DEVICE void write_bf16(const span<S> &work, int first_token, int row, const float *sums) {
    unsigned lane = threadIdx.x % LT_WARP;
    int token = first_token + lane / 4;
    uint32_t upper = transpose(lt_pack_bf16(sums[0], sums[1])),
             lower = transpose(lt_pack_bf16(sums[2], sums[3]));
    uint32_t other = __shfl_xor_sync(LT_ALL_LANES, lane % 2 ? upper : lower, 1);
    const lt_gemm_part &part = *work.tile.part;
    if (token < work.tile.count && row < part.weight.rows)
        *(uint2 *)((lt_bf16 *)part.output.data + work.targets[token] * part.output.stride + row +
                   lane % 2 * 8 + lane / 2 % 2 * 4) = lane % 2 ? uint2{other, lower} : uint2{upper, other};
}

template <typename S>
LT_DEVICE void add_to_fp32(const span<S> &work, int first_token, int row, const float *sums) {
    const lt_gemm_part &part = *work.tile.part;
    int token = first_token + threadIdx.x % 4 * 2;
    float *to = (float *)part.output.data + token * part.output.stride + row + threadIdx.x % LT_WARP / 4;
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (token + i % 2 < work.tile.count && row < part.weight.rows) /* the only writer */
            atomicAdd(to + i % 2 * part.output.stride + i / 2 * 8, sums[i]);
}

/* Activating and accumulating follow long sums, so their loop stays rolled, and the sums move up. */
template <typename S>
LT_DEVICE void write_tile(const span<S> &work, int tile, warp_sums<S> &sums, bool accumulate) {
    const lt_gemm_part &part = *work.tile.part;
    if (!part.up && !accumulate) {
#pragma unroll
        for (int i = 0; i < S::TOKENS / 4; i++)
            if (i / 2 * 8 < work.tile.count)
                write_bf16(work, i / 2 * 8, work.row(tile, i % 2), sums[i / 2][i % 2]);
        return;
    }
#pragma unroll 1
    for (int first = 0; first < work.tile.count; first += 8) {
        float eight[8];
        memcpy(eight, sums[0], sizeof eight);
        if (part.up) {
            lt_activate<4>(part.limit, part.situ, eight);
            write_bf16(work, first, work.row(tile, 0), eight);
        } else {
            add_to_fp32(work, first, work.row(tile, 0), eight);
            add_to_fp32(work, first, work.row(tile, 1), eight + 4);
        }
#pragma unroll
        for (int i = 0; i < S::TOKENS - 8; i++)
            sums[i / 8][i / 4 % 2][i % 4] = sums[i / 8 + 1][i / 4 % 2][i % 4];
    }
}

/* The GEMM's row_tiles count spans of `tiles`. */
template <typename S>
static __global__ void __launch_bounds__(S::THREADS, 1)
    multiply(const __grid_constant__ lt_gemm gemm, int tiles, int ring_bytes) {
    extern __shared__ __align__(LT_LINE_BYTES) char ring[];
    __shared__ int targets[S::TOKENS];
    if (gemm.routing.pairs && !gemm.routing.settled)
        lt_wait_for_inputs();
    lt_let_next_start();
    span<S> work = {.tile = lt_locate_tile(gemm, blockIdx.x, tiles * S::ROWS), .targets = targets};
    lt_find_tokens(gemm, work.tile, S::TOKENS);
    if (!work.tile.count)
        return lt_wait_for_inputs();
    const lt_weight &weight = work.tile.part->weight;
    work.tiles = min(tiles, (weight.rows - work.tile.first_row + S::ROWS - 1) / S::ROWS);
    work.blocks = weight.columns / BLOCK_COLUMNS;
    if (threadIdx.x < work.tile.count)
        targets[threadIdx.x] = lt_tile_target(gemm, work.tile, threadIdx.x);
    weight_format format = format_of(weight);
    stage_layout layout(format, (work.tile.count + S::GROUP - 1) / S::GROUP * S::GROUP, S::WARPS);
    int stages = min(ring_bytes / layout.end, MOST_STAGES), filled = (stages - 1) * layout.end;
    weight_copier<S> weights(work, format);
#pragma unroll 1
    for (int stage = 0; stage < filled; stage += layout.end)
        weights.copy(work, format, layout, lt_shared_address(ring) + stage);
    float gains[2] = {LT_DEQUANTIZED_GAIN * lt_tile_matrix_scale(work.tile, false),
                      LT_DEQUANTIZED_GAIN * lt_tile_matrix_scale(work.tile, true)};
    __syncthreads();
    input_copier<S> inputs(work);
    lt_wait_for_inputs();
#pragma unroll 1
    for (int stage = 0; stage < filled; stage += layout.end) {
        inputs.copy(work, lt_shared_address(ring) + stage);
        lt_commit_copies();
    }

    int current = 0, last = filled;
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; tile++) {
        warp_sums<S> sums = {};
        with_format(
            format, [&](auto own) __attribute__((always_inline)) {
                if constexpr (own.value != BF16) {
#pragma unroll 1
                    for (int block = 0; block < work.blocks; block++) {
                        wait_for_copies<FEWEST_STAGES - 2, MOST_STAGES - 2>(stages - 2);
                        __syncthreads();
                        weights.copy(work, own.value, layout, lt_shared_address(ring) + filled);
                        inputs.copy(work, lt_shared_address(ring) + filled);
                        lt_commit_copies();
                        add_block<S, own.value>(sums, ring + current, layout, work.tile.count);
                        filled = current;
                        current = current == last ? 0 : current + layout.end;
                    }
                }
            });
#pragma unroll
        for (int i = 0; i < S::TOKENS; i++)
            sums[i / 8][i / 4 % 2][i % 4] *= gains[i / 4 % 2];
        write_tile(work, tile, sums, gemm.accumulate);
    }
}

/* A CTA waits for several trips to memory before its first sum. So short tiles are joined into spans of
 * about SPAN_COLUMNS, as long as there remain a few waves of CTAs. */
template <typename S> static void launch(lt_device *device, const lt_gemm &given) {
    constexpr int SPAN_COLUMNS = 2048, WAVES = 6;
    lt_gemm gemm = given;
    const lt_gemm_part &last = gemm.parts[gemm.part_count - 1];
    int most =
        LT_MIN(SPAN_COLUMNS / last.weight.columns, (int)gemm.tile_count / (WAVES * device->processors));
    int spans = last.up || gemm.accumulate ? 0 : (int)lt_ceil_div(last.row_tiles, LT_MAX(most, 1));
    int tiles = spans ? (int)lt_ceil_div(last.row_tiles, spans) : 1;
    gemm.tile_count = 0;
    for (int p = 0; p < gemm.part_count; p++) {
        gemm.parts[p].row_tiles = (int)lt_ceil_div(gemm.parts[p].row_tiles, tiles);
        gemm.tile_count += gemm.parts[p].row_tiles * gemm.parts[p].token_tiles;
    }
    int ring_bytes = LT_MIN(S::RING_BYTES, lt_cuda(device)->max_shared_bytes - S::TOKENS * (int)sizeof(int));
    lt_launch(device, multiply<S>, {gemm.tile_count, S::THREADS, (size_t)ring_bytes}, gemm, tiles,
              ring_bytes);
}

template <typename S> static lt_gemm_kernel kernel_for() {
    return {.rows = S::ROWS, .tokens = S::TOKENS, .launch = launch<S>};
}

/* Small rings let several CTAs share a multiprocessor, which gains more than further stages would. */
lt_gemm_kernel lt_direct_gemm_kernel(int tokens) {
    return tokens <= 14   ? kernel_for<shape<16, 4, 32>>()
           : tokens <= 32 ? kernel_for<shape<32, 4, 38>>()
                          : kernel_for<shape<128, 8, 160>>();
}
