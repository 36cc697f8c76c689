/* GEMMs on the bf16 tensor cores of sm_80 and later, one tile for each block.
 *
 * Weights are the 16-row operand of the instruction and tokens the 8-row one, so few tokens waste little.
 * Both stream through a ring of stages in shared memory. Tiles for few tokens are short and deep, and their
 * warps split the columns: that gives even a small weight enough blocks, each with most of its bytes in
 * flight at once. A block fills its ring with weights before it waits for the kernel that computes its input.
 *
 * Weights in e4m3 stay so in the ring. They are dequantised in registers, which is exact, and their scales
 * multiply the sums in fp32. Grouped weights stay so too, and get their scales as they are dequantised. */
#ifndef LT_KERNELS_CUDA_GEMM_MMA_CUH
#define LT_KERNELS_CUDA_GEMM_MMA_CUH

#include "kernels/cuda/cache_policy.cuh"
#include "kernels/cuda/gemm/dequantize.cuh"
#include "kernels/cuda/vec8.cuh"

#include <type_traits>

enum { WARPS = 8, THREADS = WARPS * LT_WARP };

/* One operand's rows in a stage, made of 16-byte pieces. An XOR spreads the rows over the banks, for readers
 * that take SPREAD neighbouring pieces of each. With FOLDED, they take every fourth of sixteen. */
template <int COLUMNS, int BITS_, int SPREAD, bool FOLDED = false> struct stage_rows {
    static constexpr int BITS = BITS_, ROW_BYTES = COLUMNS * BITS / 8, PIECES = ROW_BYTES / 16;
    static_assert(PIECES >= 8 || PIECES == SPREAD, "the XOR stays within a row");

    LT_DEVICE unsigned swizzle(unsigned row, unsigned piece = 0) {
        return FOLDED ? row % 2 + piece / 8 % 2 * 2 : row * SPREAD % LT_MIN(PIECES, 8);
    }

    LT_DEVICE unsigned offset(unsigned row, unsigned piece) {
        return row * ROW_BYTES + (piece ^ swizzle(row, piece)) * 16;
    }
};

/* A stage holds COLUMNS columns of the tile. The warps form a ROW_WARPS x TOKEN_WARPS x COLUMN_WARPS grid.
 * Tilings for LT_INT4 also take LT_E2M1, and those for LT_INT8 take LT_E4M3_CODE. */
template <lt_dtype WEIGHTS_, int ROWS_, int TOKENS_, int COLUMNS_, int STAGES_, int ROW_WARPS_,
          int TOKEN_WARPS_>
struct tiling {
    static constexpr lt_dtype WEIGHTS = WEIGHTS_;
    static constexpr bool FP8 = WEIGHTS == LT_E4M3, GROUPED = WEIGHTS == LT_INT8 || WEIGHTS == LT_INT4;
    static constexpr int ROWS = ROWS_, TOKENS = TOKENS_, COLUMNS = COLUMNS_, STAGES = STAGES_;
    static constexpr int ROW_WARPS = ROW_WARPS_, TOKEN_WARPS = TOKEN_WARPS_;
    static constexpr int COLUMN_WARPS = WARPS / ROW_WARPS / TOKEN_WARPS,
                         SLICE_COLUMNS = COLUMNS / COLUMN_WARPS;
    static constexpr int ROW_FRAGMENTS = ROWS / ROW_WARPS / 16, TOKEN_FRAGMENTS = TOKENS / TOKEN_WARPS / 8;
    static constexpr int SUM_PITCH = ROWS + 4;
    using tile_scales = lt_tile_group_scales<ROWS, GROUPED ? COLUMNS : LT_MAX_GROUP>;
    static constexpr int SCALE_BYTES =
        GROUPED ? (ROWS * tile_scales::PITCH + 127) / 128 * 128 : 0; /* in a stage */
    static constexpr bool FUSES_NORM = TOKENS == 8 && (!GROUPED || ROWS == 16);
    /* That a multiprocessor should hold, which bounds registers. With FP8 a thread has two sets of sums. */
    static constexpr int BLOCKS = TOKENS <= 16 ? 4 : FP8 && ROW_FRAGMENTS * TOKEN_FRAGMENTS > 8 ? 1 : 2;
    using weight_rows = std::conditional_t<WEIGHTS == LT_INT4, stage_rows<COLUMNS, 4, 4>,
                                           stage_rows<COLUMNS, WEIGHTS == LT_BF16 ? 16 : 8, 1>>;
    using input_rows = stage_rows<COLUMNS, 16, FP8 ? 2 : 1, GROUPED>;
};

/* Shared memory is the weights' ring, that of their scales, and the inputs'. A normalised input has a stage
 * for every step. */
struct ring_layout {
    int scale_offset, input_offset; /* bytes */
    int token_rows;                 /* in a stage: no tile has more tokens */
};

/* One thread's share in filling a ring whose stages have up to ROWS rows, laid out as R. */
template <typename R, int ROWS, int STAGES> struct ring_filler {
    static constexpr int ROWS_PER_COPY = THREADS / R::PIECES; /* when each thread copies one piece */
    static constexpr int COPIES = (ROWS + ROWS_PER_COPY - 1) / ROWS_PER_COPY;
    const char *sources[COPIES];
    uint32_t ring;
    int stage_bytes, rows, source_bytes;
    uint64_t policy;

    template <typename Source>
    __device__ ring_filler(uint32_t ring, int capacity, int rows, int columns, bool read_once, Source source)
        : ring(ring), stage_bytes(capacity * R::ROW_BYTES), rows(rows),
          source_bytes((unsigned)columns * R::BITS / 8), policy(lt_cache_policy(read_once)) {
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            sources[i] = has(i) ? (const char *)source(row(i)) : NULL;
    }

    LT_DEVICE unsigned row(int copy) {
        __builtin_assume(threadIdx.x < THREADS);
        return threadIdx.x / R::PIECES + copy * ROWS_PER_COPY;
    }

    __device__ __forceinline__ bool has(int copy) const {
        return row(copy) < rows;
    }

    __device__ __forceinline__ void fill(unsigned step) const {
        if (step * R::ROW_BYTES >= source_bytes)
            return;
        unsigned own = threadIdx.x % R::PIECES * 16, byte = step * R::ROW_BYTES + own;
        uint32_t first = ring + step % STAGES * stage_bytes + own;
        bool present = byte < source_bytes;
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            if (has(i))
                lt_copy_with_policy(first + row(i) * R::ROW_BYTES, R::swizzle(row(i), own / 16) * 16,
                                    sources[i] + (present ? byte : 0), present, policy);
    }
};

/* A warp's scales in each step, fetched a step ahead: x for the first eight rows of each of its fragments,
 * and y for the others. */
template <typename T> struct block_scale_reader {
    static_assert(!T::FP8 || LT_BLOCK % T::SLICE_COLUMNS == 0, "a slice lies within a block");
    static_assert(T::ROW_WARPS > 1 || T::ROWS == 16, "only a tile's one fragment may span both its halves");
    const float *upper, *lower;
    unsigned column, last_column;
    float2 ahead = {};

    __device__ block_scale_reader(const lt_tile &tile, char *, int first_row, int slice)
        : upper(lt_tile_scales(tile, T::ROWS, first_row >= T::ROWS / 2)),
          lower(T::ROWS == 16 ? lt_tile_scales(tile, T::ROWS, true) : upper),
          column(slice * T::SLICE_COLUMNS), last_column(tile.part->weight.columns - 1) {
        next();
    }

    __device__ __forceinline__ void fill(unsigned) const {} /* they need no ring */

    __device__ __forceinline__ float2 next() {
        float2 scales = ahead;
        unsigned block = min(column, last_column) / LT_BLOCK;
        if (T::FP8)
            ahead = {__ldg(upper + block), __ldg(lower + block)};
        column += T::COLUMNS;
        return scales;
    }
};

/* A warp takes four strips at a time. With g = lane / 4, a lane dequantises strip lane % 4 of
 * rows g and g + 8 of each fragment, so it needs no other lane's scales. */
enum { WARP_COLUMNS = 4 * LT_STRIP };

LT_DEVICE uint4 &shared_piece(uint32_t address) {
    return *(uint4 *)__cvta_shared_to_generic(address);
}

/* A lane's strip of one row. */
template <lt_dtype CODES, bool ZERO_POINTS> struct code_strip {
    static constexpr int PIECES = CODES >= LT_INT4 ? 1 : 2, SCALES = CODES == LT_E2M1 ? 2 : 1;
    uint32_t words[4 * PIECES];
    lt_dequantizer<CODES, ZERO_POINTS> dequantizers[SCALES];

    /* scale(column) is the scale of a column of the strip, and piece(i) the address of piece i. */
    template <typename Scale, typename Piece> __device__ __forceinline__ void load(Scale scale, Piece piece) {
#pragma unroll
        for (int i = 0; i < SCALES; i++)
            dequantizers[i] = lt_dequantizer<CODES, ZERO_POINTS>(scale(i * LT_STRIP / SCALES));
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            uint4 four = shared_piece(piece(i));
            memcpy(words + 4 * i, &four, sizeof four);
        }
    }

    /* Columns 2i and 2i + 1. */
    __device__ __forceinline__ uint32_t pair(int i) const {
        auto &dequantize = dequantizers[2 * i * SCALES / LT_STRIP];
        if (CODES == LT_INT8)
            return dequantize(lt_select_bytes(words[i / 2] ^ 0x80808080u, 0, i % 2 ? 0x4342 : 0x4140));
        if (CODES == LT_E4M3_CODE)
            return dequantize(lt_select_bytes(words[i / 2], 0, i % 2 ? 0xb3a2 : 0x9180));
        uint32_t first = words[i / 4] & 0x0f0f0f0fu, second = words[i / 4] & 0xf0f0f0f0u;
        return dequantize(
            lt_select_bytes(first, CODES == LT_E2M1 ? second >> 4 : second, 0x8480 + i % 4 * 0x0101));
    }
};

/* The ring of grouped weights' scales: a thread's share in filling it, and a lane's in reading it. */
template <typename T> struct group_scale_reader {
    static_assert(!T::GROUPED || T::SLICE_COLUMNS % WARP_COLUMNS == 0,
                  "a slice has a strip for each of four lanes");
    static constexpr int ROW_LANES = THREADS / T::ROWS, PITCH = T::tile_scales::PITCH;
    typename T::tile_scales of_tile;
    char *ring;
    const char *source; /* the row that this thread helps to copy */
    unsigned lane_row, skew;
    lt_dtype codes;

    __device__ group_scale_reader(const lt_tile &tile, char *ring, int first_row, int)
        : of_tile(tile), ring(ring), source(of_tile.rows(threadIdx.x / ROW_LANES)),
          lane_row(first_row + threadIdx.x % LT_WARP / 4), skew(of_tile.skew(lane_row)),
          codes(tile.part->weight.dtype) {}

    __device__ __forceinline__ char *row(unsigned step, unsigned i) const {
        return ring + step % T::STAGES * T::SCALE_BYTES + i * PITCH;
    }

    __device__ __forceinline__ void fill(unsigned step) const {
        if (step * T::COLUMNS <= of_tile.last_column)
            of_tile.template copy<ROW_LANES>(lt_shared_address(row(step, threadIdx.x / ROW_LANES)), source,
                                             step);
    }

    /* For a column of the stage, in the lane's ith row. */
    template <lt_dtype CODES, bool ZERO_POINTS = false>
    __device__ __forceinline__ float read(unsigned step, unsigned column, int i) const {
        return of_tile.template unpack<CODES, ZERO_POINTS>(row(step, lane_row) +
                                                           of_tile.place(skew, step, column) + 8 * i * PITCH);
    }
};

template <typename T>
using scale_reader = std::conditional_t<T::GROUPED, group_scale_reader<T>, block_scale_reader<T>>;

/* One warp's part of the tile. */
template <typename T> struct warp_sums {
    using fragments = float[T::ROW_FRAGMENTS][T::TOKEN_FRAGMENTS][4];
    fragments sums = {};
    unsigned lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    int first_row = warp % T::ROW_WARPS * T::ROW_FRAGMENTS * 16;
    int first_token = warp / T::ROW_WARPS % T::TOKEN_WARPS * T::TOKEN_FRAGMENTS * 8;
    int slice = warp / (T::ROW_WARPS * T::TOKEN_WARPS); /* of a stage's columns */

    /* Tokens past `count` read the last one's row. A token's sums depend on no other's. */
    __device__ __forceinline__ void add(uint32_t weights, uint32_t inputs, int count, unsigned,
                                        block_scale_reader<T> &reader) {
        float2 scales = reader.next();
        if (first_token >= count)
            return;
        fragments unscaled = {};
#pragma unroll
        for (int k = 0; k < T::SLICE_COLUMNS; k += 32) {
            if constexpr (T::FP8)
                add_e4m3(unscaled, weights, inputs, count, slice * T::SLICE_COLUMNS + k);
            else
                add_bf16(weights, inputs, count, slice * T::SLICE_COLUMNS + k);
        }
        if constexpr (T::FP8)
            add_scaled(unscaled, scales);
    }

    __device__ __forceinline__ void add(uint32_t weights, uint32_t inputs, int count, unsigned step,
                                        const group_scale_reader<T> &scales) {
        if (first_token >= count || step * T::COLUMNS + slice * T::SLICE_COLUMNS > scales.of_tile.last_column)
            return;
        constexpr bool NIBBLES = T::WEIGHTS == LT_INT4;
        if (scales.codes != T::WEIGHTS)
            add_grouped<NIBBLES ? LT_E2M1 : LT_E4M3_CODE>(weights, inputs, count, step, scales);
        else if (NIBBLES && scales.of_tile.dtype == LT_F32)
            add_grouped<T::WEIGHTS, NIBBLES>(weights, inputs, count, step, scales);
        else
            add_grouped<T::WEIGHTS>(weights, inputs, count, step, scales);
    }

    __device__ __forceinline__ void add_scaled(const fragments &unscaled, float2 scales) {
#pragma unroll
        for (int r = 0; r < T::ROW_FRAGMENTS; r++)
#pragma unroll
            for (int t = 0; t < T::TOKEN_FRAGMENTS; t++)
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[r][t][i] += unscaled[r][t][i] * (i < 2 ? scales.x : scales.y);
    }

    /* Pieces `piece` and `piece` + 1 of the 16 rows of fragment r. */
    __device__ __forceinline__ void load_weights(uint32_t (&to)[4], uint32_t weights, int r,
                                                 int piece) const {
        lt_load_matrices(to, weights + (first_row + 16 * r) * T::weight_rows::ROW_BYTES +
                                 T::weight_rows::offset(lane % 16, piece + lane / 16));
    }

    /* These two add 32 columns. */
    __device__ __forceinline__ void add_bf16(uint32_t weights, uint32_t inputs, int count, unsigned column) {
        uint32_t a[4], b[T::TOKEN_FRAGMENTS][4];
#pragma unroll
        for (int t = 0; t < T::TOKEN_FRAGMENTS; t++)
            lt_load_matrices(b[t],
                             inputs + T::input_rows::offset(min(first_token + 8 * t + lane % 8, count - 1),
                                                            column / 8 + lane / 8));
#pragma unroll
        for (int half = 0; half < 4; half += 2)
#pragma unroll
            for (int r = 0; r < T::ROW_FRAGMENTS; r++) {
                load_weights(a, weights, r, column / 8 + half);
#pragma unroll
                for (int t = 0; t < T::TOKEN_FRAGMENTS; t++)
                    lt_mma(sums[r][t], a, b[t][half], b[t][half + 1]);
            }
    }

    /* A lane gets four neighbouring bytes of a row, where lt_mma expects two pairs that lie eight columns
     * apart. A sum does not care, as long as the lane takes the same four columns of the input. */
    __device__ __forceinline__ void add_e4m3(fragments &to, uint32_t weights, uint32_t inputs, int count,
                                             unsigned column) {
        using R = typename T::input_rows;
        uint32_t bytes[T::ROW_FRAGMENTS][4];
#pragma unroll
        for (int r = 0; r < T::ROW_FRAGMENTS; r++)
            load_weights(bytes[r], weights, r, column / 16);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t a[T::ROW_FRAGMENTS][4];
#pragma unroll
            for (int i = 0; i < 4 * T::ROW_FRAGMENTS; i++)
                a[i / 4][i % 4] = lt_dequantize_e4m3_pair(bytes[i / 4][2 * half + i % 2], i / 2 % 2);
            uint32_t own = inputs + ((2 * column + 32 * half + lane % 4 * 8) ^ R::swizzle(lane / 4) * 16);
#pragma unroll
            for (int t = 0; t < T::TOKEN_FRAGMENTS; t++) {
                unsigned token = min(first_token + 8 * t + lane / 4, count - 1);
                uint2 b = *(const uint2 *)__cvta_shared_to_generic(own + token * R::ROW_BYTES);
#pragma unroll
                for (int r = 0; r < T::ROW_FRAGMENTS; r++)
                    lt_mma(to[r][t], a[r], b.x, b.y);
            }
        }
    }

    /* As with e4m3, a lane takes the same columns of the weights and of the input: here its strip. */
    template <lt_dtype CODES, bool ZERO_POINTS = false>
    __device__ __forceinline__ void add_grouped(uint32_t weights, uint32_t inputs, int count, unsigned step,
                                                const group_scale_reader<T> &scales) {
#pragma unroll
        for (int pass = 0; pass < T::SLICE_COLUMNS / WARP_COLUMNS; pass++) {
            unsigned strip = (slice * T::SLICE_COLUMNS + pass * WARP_COLUMNS) / LT_STRIP + lane % 4;
            code_strip<CODES, ZERO_POINTS> strips[2 * T::ROW_FRAGMENTS];
#pragma unroll
            for (int i = 0; i < 2 * T::ROW_FRAGMENTS; i++)
                strips[i].load(
                    [&](int column) {
                        return scales.template read<CODES, ZERO_POINTS>(step, strip * LT_STRIP + column, i);
                    },
                    [&](int piece) {
                        return weights + (first_row + 8 * i) * T::weight_rows::ROW_BYTES +
                               T::weight_rows::offset(lane / 4,
                                                      strip * code_strip<CODES, ZERO_POINTS>::PIECES + piece);
                    });
#pragma unroll
            for (int vec8 = 0; vec8 < LT_STRIP_VEC8S; vec8++)
                add_vec8s(strips, vec8, inputs, count, strip * LT_STRIP_VEC8S);
        }
    }

    template <typename Strips>
    __device__ __forceinline__ void add_vec8s(const Strips &strips, int vec8, uint32_t inputs, int count,
                                              unsigned first_piece) {
        uint4 b[T::TOKEN_FRAGMENTS];
#pragma unroll
        for (int t = 0; t < T::TOKEN_FRAGMENTS; t++)
            b[t] = shared_piece(
                inputs + (T::input_rows::offset(min(first_token + 8 * t + lane / 4, count - 1), first_piece) ^
                          16 * vec8));
#pragma unroll
        for (int r = 0; r < T::ROW_FRAGMENTS; r++) {
            const auto &upper = strips[2 * r], &lower = strips[2 * r + 1];
#pragma unroll
            for (int i = 4 * vec8; i < 4 * vec8 + 4; i += 2) {
                uint32_t a[] = {upper.pair(i), lower.pair(i), upper.pair(i + 1), lower.pair(i + 1)};
#pragma unroll
                for (int t = 0; t < T::TOKEN_FRAGMENTS; t++)
                    lt_mma(sums[r][t], a, i % 4 ? b[t].z : b[t].x, i % 4 ? b[t].w : b[t].y);
            }
        }
    }

    /* `to` is [COLUMN_WARPS][count][SUM_PITCH]. */
    __device__ __forceinline__ void store(float *to, int count) const {
#pragma unroll
        for (int r = 0; r < T::ROW_FRAGMENTS; r++)
#pragma unroll
            for (int t = 0; t < T::TOKEN_FRAGMENTS; t++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    int token = first_token + 8 * t + lane % 4 * 2 + i % 2;
                    int row = first_row + 16 * r + lane / 4 + i / 2 * 8;
                    if (token < count)
                        to[(slice * count + token) * T::SUM_PITCH + row] = sums[r][t][i];
                }
    }
};

/* Waits for the input, then writes all of it, normalised, as consecutive stages. */
template <typename T> LT_DEVICE void normalize_inputs(const lt_gemm &gemm, char *stages) {
    const lt_gemm_part &part = gemm.parts[0];
    int columns = part.weight.columns, padded = (columns + T::COLUMNS - 1) / T::COLUMNS * T::COLUMNS;
    lt_normalizer<THREADS, 1> normalizer(gemm.norm, columns);
    lt_wait_for_inputs();
    for (int token = 0; token < gemm.tokens; token++) {
        auto place = [&](int column) -> uint4 & {
            return *(uint4 *)(stages + column / T::COLUMNS * gemm.tokens * T::input_rows::ROW_BYTES +
                              T::input_rows::offset(token, column % T::COLUMNS / LT_VEC8));
        };
        for (int column = columns + threadIdx.x * LT_VEC8; column < padded; column += THREADS * LT_VEC8)
            place(column) = {};
        normalizer.run(lt_rows_at(part.input, token, 0), [&](int column, const float(&values)[LT_VEC8]) {
            place(column) = lt_pack_vec8(values);
        });
    }
}

template <typename T>
static __global__ void __launch_bounds__(THREADS, T::BLOCKS)
    multiply(const __grid_constant__ lt_gemm gemm, ring_layout layout) {
    extern __shared__ __align__(128) char rings[];
    __shared__ int targets[T::TOKENS];
    bool unsettled = gemm.routing.pairs && !gemm.routing.settled;
    if (!unsettled)
        lt_let_next_start();
    lt_tile tile = lt_locate_tile(gemm, blockIdx.x, T::ROWS);
    if (unsettled && tile.part->pairs_per_input)
        lt_wait_for_inputs();
    lt_find_tokens(gemm, tile, T::TOKENS);
    if (!tile.count) {
        lt_wait_for_inputs();
        return;
    }

    int columns = tile.part->weight.columns;
    bool read_once = tile.part->pairs_per_input || gemm.tokens <= T::TOKENS;
    lt_tile_rows<T::ROWS> rows = lt_tile_weights<T::ROWS>(tile, T::WEIGHTS);
    ring_filler<typename T::weight_rows, T::ROWS, T::STAGES> weights(lt_shared_address(rings), T::ROWS,
                                                                     T::ROWS, columns, read_once, rows);

#pragma unroll
    for (int step = 0; step < T::STAGES; step++)
        weights.fill(step);
    warp_sums<T> own;
    scale_reader<T> scales(tile, rings + layout.scale_offset, own.first_row, own.slice);
#pragma unroll
    for (int step = 0; step < T::STAGES; step++)
        scales.fill(step);
    if (threadIdx.x < tile.count)
        targets[threadIdx.x] = lt_tile_target(gemm, tile, threadIdx.x);
    __syncthreads();
    bool normalized = T::FUSES_NORM && gemm.norm.weight;
    ring_filler<typename T::input_rows, T::TOKENS, T::STAGES> inputs(
        weights.ring + layout.input_offset, layout.token_rows, normalized ? 0 : tile.count, columns, false,
        [&](int i) { return lt_tile_input(tile, targets[i]).data; });
    if (normalized)
        normalize_inputs<T>(gemm, rings + layout.input_offset);
    else
        lt_wait_for_inputs();
    if (unsettled)
        lt_let_next_start();
#pragma unroll
    for (int step = 0; step < T::STAGES; step++) {
        inputs.fill(step);
        lt_commit_copies();
    }

    for (unsigned step = 0; step * T::COLUMNS < columns; step++) {
        unsigned stage = step % T::STAGES;
        lt_wait_for_copies<T::STAGES - 1>();
        __syncthreads();
        own.add(weights.ring + stage * weights.stage_bytes,
                inputs.ring + (normalized ? step : stage) * inputs.stage_bytes, tile.count, step, scales);
        __syncthreads();
        weights.fill(step + T::STAGES);
        scales.fill(step + T::STAGES);
        inputs.fill(step + T::STAGES);
        lt_commit_copies();
    }

    float *sums = (float *)rings;
    own.store(sums, tile.count);
    __syncthreads();
    lt_write_tile<T::ROWS>(gemm, tile, targets, [&](int i, int row) {
        float sum = 0;
#pragma unroll
        for (int slice = 0; slice < T::COLUMN_WARPS; slice++)
            sum += sums[(slice * tile.count + i) * T::SUM_PITCH + row];
        return T::GROUPED ? sum * LT_DEQUANTIZED_GAIN * lt_tile_matrix_scale(tile, row >= T::ROWS / 2) : sum;
    });
}

/* Blocks take no more shared memory than they use, which leaves room for the next kernel's to start. */
template <typename T> static void launch(lt_device *device, const lt_gemm &gemm) {
    int steps = 0;
    for (int p = 0; p < gemm.part_count; p++)
        steps = LT_MAX(steps, (int)lt_ceil_div(gemm.parts[p].weight.columns, T::COLUMNS));
    int stages = LT_MIN(steps, T::STAGES);
    int weight_bytes = stages * T::ROWS * T::weight_rows::ROW_BYTES;
    ring_layout layout = {weight_bytes, weight_bytes + stages * T::SCALE_BYTES,
                          LT_MIN(gemm.tokens, T::TOKENS)};
    size_t input_bytes = (gemm.norm.weight ? steps : stages) * layout.token_rows * T::input_rows::ROW_BYTES;
    size_t sum_bytes = T::COLUMN_WARPS * layout.token_rows * T::SUM_PITCH * sizeof(float);
    lt_launch(device, multiply<T>,
              {gemm.tile_count, THREADS, LT_MAX(layout.input_offset + input_bytes, sum_bytes)}, gemm, layout);
}

/* No tiling may need more than 96 KiB, which every GPU from sm_80 on can give a block. */
template <typename T> static lt_gemm_kernel kernel_for() {
    return {T::ROWS, T::TOKENS, launch<T>};
}

/* A taller tile reads the input less often, if there are enough of them to go round. */
template <typename Tall, typename Short>
static lt_gemm_kernel tall_or_short(const lt_device *device, const lt_gemm &gemm) {
    bool enough = 2 * lt_count_tiles(gemm, kernel_for<Tall>()) >= 3 * (unsigned)device->processors;
    return enough ? kernel_for<Tall>() : kernel_for<Short>();
}

#endif
