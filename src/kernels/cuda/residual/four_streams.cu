/* Hyper-connections over four streams, in two launches. The first updates a slice of every stream, and leaves
 * that slice's part of each token's sums: the product with each row of the weight, and the sum of squares.
 * The second adds up the parts, makes the gains and mixes the input. With delayed mixing the first does that.
 *
 * A decode's time is the latency of these kernels, fetching their instructions included, so it has a short
 * first kernel of its own. A prompt's time is that of moving its streams. */
#include "kernels/cuda/residual/four_streams.h"

#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/vec8.cuh"

enum {
    FOUR = 4,
    WARPS = 8,
    THREADS = WARPS * LT_WARP,
    MOST_ROWS = (2 + FOUR) * FOUR, /* of the weight */
    SQUARES = MOST_ROWS,           /* follows the products among a token's sums */
    FEW_TOKENS = 32,
    NARROW_SLICE = THREADS / FOUR, /* columns, for few tokens */
    SLICE = 128
};

struct partial_sums {
    float *data; /* [tokens][slices][LT_WARP] */
    int slices;

    __device__ float *of(int token, int slice) const {
        return data + ((int64_t)token * slices + slice) * LT_WARP;
    }
};

/* An update is five rows of four gains: with which the block's output, and then each stream, goes to each
 * stream. This many of them are in `write_gains`. */
LT_DEVICE int stored_gain_rows(const lt_hyper_connection_args &args) {
    return args.first || args.written ? 0 : args.mixer.sinkhorn_iterations ? 1 + FOUR : 1;
}

/* The others pass on what there is to pass on. */
LT_DEVICE float unstored_gain(int row, int stream) {
    return row == 0 || row == 1 + stream;
}

LT_DEVICE float *stream_at(const lt_hyper_connection_args &args, int token, int stream, int column) {
    return (float *)args.streams.data + token * args.streams.stride + stream * args.width + column;
}

LT_DEVICE float *element_of(const lt_rows &rows, int token, int column) {
    return (float *)rows.data + token * rows.stride + column;
}

/* Few tokens. */

/* Lane i gets the sum of the warp's terms[i]. */
template <int HALF = LT_WARP / 2> LT_DEVICE float sum_across_lanes(float (&terms)[LT_WARP]) {
    bool upper = threadIdx.x & HALF;
#pragma unroll
    for (int i = 0; i < HALF; i++)
        terms[i] = (upper ? terms[HALF + i] : terms[i]) +
                   __shfl_xor_sync(LT_ALL_LANES, upper ? terms[i] : terms[HALF + i], HALF);
    if constexpr (HALF > 1)
        return sum_across_lanes<HALF / 2>(terms);
    else
        return terms[0];
}

/* Updates the thread's element of a token's streams, and returns it. Lane 8s + c has stream s. */
LT_DEVICE float update_element(const lt_hyper_connection_args &args, int token, int stream, int column) {
    float *own = stream_at(args, token, stream, column),
          *output = element_of(args.block_output, token, column);
    const float *stored = lt_write_gains_of(args, token) + stream;
    float before = args.first ? 0 : *own, added = args.written ? 0 : *output, gains[1 + FOUR];
    float read_gain = args.earlier_read_gains ? args.earlier_read_gains[token * FOUR + stream] : 0;
#pragma unroll
    for (int row = 0; row <= FOUR; row++)
        gains[row] = row < stored_gain_rows(args) ? stored[row * FOUR] : unstored_gain(row, stream);
    float value = gains[0] * added;
#pragma unroll
    for (int from = 0; from < FOUR; from++)
        value += gains[1 + from] * __shfl_sync(LT_ALL_LANES, before, from * 8 + threadIdx.x % 8);
    float input = read_gain * value;
    input += __shfl_xor_sync(LT_ALL_LANES, input, 8);
    input += __shfl_xor_sync(LT_ALL_LANES, input, 16);
    *own = value;
    if (stream == 0)
        *output = 0;
    if (stream == 0 && args.earlier_read_gains)
        *element_of(args.block_input, token, column) = input;
    return value;
}

/* x is the slice, and the blocks along y take turns at the tokens. */
template <typename Weight>
static __global__ void __launch_bounds__(THREADS, 4)
    update_few(const __grid_constant__ lt_hyper_connection_args args, partial_sums partial) {
    __shared__ float warp_sums[2][WARPS][LT_WARP];
    const lt_weight &weight = args.mixer.weight;
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP, stream = lane / 8;
    int column = blockIdx.x * NARROW_SLICE + warp * 8 + lane % 8;
    lt_let_next_start();
    const Weight *own_weights = (const Weight *)weight.data + stream * args.width + column;
    float weights[MOST_ROWS];
#pragma unroll
    for (int row = 0; row < MOST_ROWS; row++) {
        uint32_t bits = row < weight.rows ? own_weights[row * weight.columns] : 0;
        weights[row] = __uint_as_float(bits << (32 - 8 * sizeof(Weight)));
    }
    lt_wait_for_inputs();
#pragma unroll 1
    for (int token = blockIdx.y, turn = 0; token < args.tokens; token += gridDim.y, turn ^= 1) {
        float value = update_element(args, token, stream, column), terms[LT_WARP] = {};
#pragma unroll
        for (int row = 0; row < MOST_ROWS; row++)
            terms[row] = weights[row] * value;
        terms[SQUARES] = value * value;
        warp_sums[turn][warp][lane] = sum_across_lanes(terms);
        __syncthreads();
        if (warp)
            continue;
        float sum = 0;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            sum += warp_sums[turn][w][lane];
        partial.of(token, blockIdx.x)[lane] = sum;
    }
}

/* Many tokens. The products run on tensor cores. A warp has 16 columns of each stream, and keeps their
 * weights while it goes through tiles of tokens. Lane 4g + c has four columns of tokens g and g + 8. */

enum { TILE_TOKENS = 16, WARP_COLUMNS = SLICE / WARPS, READ_GAINS = 1 + FOUR };

struct four_floats {
    float4 vector;

    __device__ float &operator[](int i) {
        return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
    }
};

/* A tile is copied here while the block works on the tile before. */
struct tile_memory {
    four_floats sources[2][1 + FOUR][THREADS]; /* each thread's own, in the order of the gains' rows */
    four_floats gains[2][TILE_TOKENS][READ_GAINS + 1]; /* of alternate tiles */
    float warp_sums[WARPS][TILE_TOKENS][SQUARES + 1];
};

LT_DEVICE int own_token(int first, int half) {
    return first + 8 * half + threadIdx.x % LT_WARP / 4;
}

LT_DEVICE void copy_tile(const lt_hyper_connection_args &args, int first, int column, int turn,
                         tile_memory &shared) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int token = min(own_token(first, half), args.tokens - 1);
        bool exists = own_token(first, half) < args.tokens;
        lt_copy_async(lt_shared_address(&shared.sources[half][0][threadIdx.x]),
                      element_of(args.block_output, token, column), exists && !args.written);
#pragma unroll
        for (int s = 0; s < FOUR; s++)
            lt_copy_async(lt_shared_address(&shared.sources[half][1 + s][threadIdx.x]),
                          stream_at(args, token, s, column), exists && !args.first);
    }
    int t = threadIdx.x % TILE_TOKENS, row = threadIdx.x / TILE_TOKENS,
        token = min(first + t, args.tokens - 1);
    if (row < stored_gain_rows(args) || (row == READ_GAINS && args.earlier_read_gains))
        lt_copy_async(lt_shared_address(&shared.gains[turn][t][row]),
                      row == READ_GAINS ? args.earlier_read_gains + token * FOUR
                                        : lt_write_gains_of(args, token) + row * FOUR);
    else if (row <= READ_GAINS)
        shared.gains[turn][t][row] = {
            {unstored_gain(row, 0), unstored_gain(row, 1), unstored_gain(row, 2), unstored_gain(row, 3)}};
    lt_commit_copies();
}

LT_DEVICE void mix_sources(const tile_memory &shared, int half, const four_floats *gains,
                           four_floats (&values)[FOUR]) {
#pragma unroll
    for (int from = 0; from <= FOUR; from++) {
        four_floats row = gains[from], source = shared.sources[half][from][threadIdx.x];
#pragma unroll
        for (int i = 0; i < FOUR * 4; i++)
            values[i / 4][i % 4] += row[i / 4] * source[i % 4];
    }
}

/* Returns the sum of the squares of the values. */
LT_DEVICE float store_streams(const lt_hyper_connection_args &args, int token, int column,
                              four_floats read_gains, four_floats (&values)[FOUR]) {
    four_floats input = {};
    float squares = 0;
#pragma unroll
    for (int s = 0; s < FOUR; s++) {
        *(four_floats *)stream_at(args, token, s, column) = values[s];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            squares += values[s][i] * values[s][i];
            input[i] += read_gains[s] * values[s][i];
        }
    }
    *(four_floats *)element_of(args.block_output, token, column) = {};
    if (args.earlier_read_gains)
        *(four_floats *)element_of(args.block_input, token, column) = input;
    return squares;
}

/* Tensor cores read the first 11 bits of an operand. With what that leaves out as a second operand, three
 * products are as good as one in fp32. */
LT_DEVICE void add_product(float (&sums)[4], const float (&a)[4], float b0, float b1) {
    auto part = [](float x, bool low) {
        return __float_as_uint(low ? x - __uint_as_float(__float_as_uint(x) & 0xffffe000u) : x);
    };
#pragma unroll
    for (int term = 0; term < 3; term++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
            "{%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(part(a[0], term == 0)), "r"(part(a[1], term == 0)), "r"(part(a[2], term == 0)),
              "r"(part(a[3], term == 0)), "r"(part(b0, term == 1)), "r"(part(b1, term == 1)));
}

struct warp_weights {
    four_floats rows[MOST_ROWS / 8][FOUR] = {};

    __device__ warp_weights(const lt_weight &weight, int width, int column) {
#pragma unroll
        for (int i = 0; i < MOST_ROWS / 8 * FOUR; i++) {
            int row = i / FOUR * 8 + threadIdx.x % LT_WARP / 4;
            int index = row * weight.columns + i % FOUR * width + column;
            if (row < weight.rows && weight.dtype == LT_F32) {
                rows[i / FOUR][i % FOUR] = *(const four_floats *)((const float *)weight.data + index);
            } else if (row < weight.rows) {
                uint2 words = *(const uint2 *)((const lt_bf16 *)weight.data + index);
                float2 low = lt_unpack_bf16(words.x), high = lt_unpack_bf16(words.y);
                rows[i / FOUR][i % FOUR] = {{low.x, low.y, high.x, high.y}};
            }
        }
    }

    /* Settling the weights keeps their low parts from taking registers for the whole loop. */
    __device__ void multiply(four_floats (&values)[2][FOUR], float (&sums)[MOST_ROWS / 8][4]) {
#pragma unroll
        for (int i = 0; i < 4 * FOUR; i += 2) {
            four_floats &upper = values[0][i / 4], &lower = values[1][i / 4];
#pragma unroll
            for (int run = 0; run < MOST_ROWS / 8; run++) {
                float &even = rows[run][i / 4][i % 4], &odd = rows[run][i / 4][i % 4 + 1];
                lt_settle(even, odd);
                add_product(sums[run], {upper[i % 4], lower[i % 4], upper[i % 4 + 1], lower[i % 4 + 1]}, even,
                            odd);
            }
        }
    }
};

/* x is the slice, and the blocks along y take turns at the tiles. */
static __global__ void __launch_bounds__(THREADS, 2)
    update_tiles(const __grid_constant__ lt_hyper_connection_args args, partial_sums partial) {
    extern __shared__ uint4 memory[];
    auto &shared = *(tile_memory *)memory;
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP, step = gridDim.y * TILE_TOKENS;
    int column = blockIdx.x * SLICE + warp * WARP_COLUMNS + lane % 4 * 4;
    lt_let_next_start();
    warp_weights weights(args.mixer.weight, args.width, column);
    lt_wait_for_inputs();
    copy_tile(args, blockIdx.y * TILE_TOKENS, column, 0, shared);
    for (int first = blockIdx.y * TILE_TOKENS, turn = 0; first < args.tokens; first += step, turn ^= 1) {
        four_floats values[2][FOUR] = {};
        float sums[MOST_ROWS / 8][4] = {};
        lt_wait_for_copies<0>();
        __syncthreads();
#pragma unroll
        for (int half = 0; half < 2; half++)
            mix_sources(shared, half, shared.gains[turn][own_token(0, half)], values[half]);
        if (first + step < args.tokens)
            copy_tile(args, first + step, column, turn ^ 1, shared);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int t = own_token(0, half);
            float squares =
                first + t < args.tokens
                    ? store_streams(args, first + t, column, shared.gains[turn][t][READ_GAINS], values[half])
                    : 0;
            shared.warp_sums[warp][t][SQUARES] = lt_warp_sum(squares, 4);
        }
        weights.multiply(values, sums);
#pragma unroll
        for (int i = 0; i < MOST_ROWS / 2; i++)
            shared.warp_sums[warp][own_token(0, i / 2 % 2)][i / 4 * 8 + lane % 4 * 2 + i % 2] =
                sums[i / 4][i % 4];
        __syncthreads();
        for (int t = warp; t < min(TILE_TOKENS, args.tokens - first); t += WARPS) {
            float sum = 0;
#pragma unroll
            for (int w = 0; w < WARPS; w++)
                sum += shared.warp_sums[w][t][min(lane, SQUARES)];
            partial.of(first + t, blockIdx.x)[lane] = sum;
        }
    }
}

/* Gains and the input. */

/* The whole block calls this. Each lane gets its row's element of m, as in lt_hyper_connection. */
LT_DEVICE float add_up_slices(const lt_hyper_connection &mixer, const partial_sums &partial, int token) {
    enum { AT_ONCE = 10 };
    __shared__ float warp_sums[WARPS][LT_WARP];
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    float sum = 0;
#pragma unroll 1
    for (int first = warp; first < partial.slices; first += AT_ONCE * WARPS) {
        const float *own = partial.of(token, first) + lane;
#pragma unroll
        for (int i = 0; i < AT_ONCE * WARPS; i += WARPS)
            sum += first + i < partial.slices ? own[i * LT_WARP] : 0;
    }
    warp_sums[warp][lane] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++)
        sum += warp_sums[w][lane];
    float squares = __shfl_sync(LT_ALL_LANES, sum, SQUARES);
    return sum * rsqrtf(__fdividef(squares, mixer.weight.columns) + mixer.norm_epsilon);
}

/* Lanes 8 to 23 have the logits of C, and lane 0 stores it. After the first two steps it is quicker for every
 * lane to have all of C. */
LT_DEVICE void sinkhorn(const lt_hyper_connection &mixer, float logit, float4 *to) {
    logit = __shfl_sync(LT_ALL_LANES, logit, 2 * FOUR + threadIdx.x % (FOUR * FOUR));
    float power = expf(logit - lt_warp_max(logit, FOUR));
    float own = __fdividef(power, lt_warp_sum(power, FOUR)) + mixer.floor;
    float pair = own + __shfl_xor_sync(LT_ALL_LANES, own, FOUR), x[FOUR * FOUR];
    own = __fdividef(own, pair + __shfl_xor_sync(LT_ALL_LANES, pair, 2 * FOUR) + mixer.floor);
#pragma unroll
    for (int i = 0; i < FOUR * FOUR; i++)
        x[i] = __shfl_sync(LT_ALL_LANES, own, i);
#pragma unroll 1
    for (int iteration = 1; iteration < mixer.sinkhorn_iterations; iteration++)
#pragma unroll
        for (int line = 0; line < 2 * FOUR; line++) {
            int first = line < FOUR ? line * FOUR : line - FOUR, stride = line < FOUR ? 1 : FOUR;
            float sum = (x[first] + x[first + stride]) +
                        (x[first + 2 * stride] + (x[first + 3 * stride] + mixer.floor));
            asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sum));
#pragma unroll
            for (int i = 0; i < FOUR; i++)
                x[first + i * stride] *= sum;
        }
#pragma unroll
    for (int row = 0; row < FOUR && threadIdx.x == 0; row++)
        to[row] = {x[FOUR * row], x[FOUR * row + 1], x[FOUR * row + 2], x[FOUR * row + 3]};
}

/* The first warp calls this, with a lane for each row of the weight. */
LT_DEVICE void store_gains(const lt_hyper_connection_args &args, int token, float gain) {
    int row = threadIdx.x, rows = args.mixer.weight.rows;
    float *write_gains = lt_write_gains_of(args, token);
    if (row < min(rows, FOUR) && args.later_read_gains)
        args.later_read_gains[token * FOUR + row] = gain;
    if (row >= FOUR && row < min(rows, 2 * FOUR))
        write_gains[row - FOUR] = gain;
    if (rows > 2 * FOUR)
        sinkhorn(args.mixer, gain, (float4 *)write_gains + 1);
}

/* y counts tokens from the last, whose streams are still in the L2 cache. Along x, the first block leaves the
 * gains for later calls, and each thread of the others makes four columns of the input. */
static __global__ void __launch_bounds__(THREADS)
    read_streams(const __grid_constant__ lt_hyper_connection_args args, partial_sums partial) {
    __shared__ float bias[MOST_ROWS], scales[3];
    lt_hyper_connection mixer = args.mixer;
    int token = args.tokens - 1 - blockIdx.y, rows = mixer.weight.rows;
    int column = 4 * ((blockIdx.x - 1) * THREADS + threadIdx.x);
    bool mixes = blockIdx.x && column < args.width;
    lt_let_next_start();
    if (threadIdx.x < rows) {
        int part = min(threadIdx.x / FOUR, 2);
        bias[threadIdx.x] = mixer.bias[threadIdx.x];
        scales[part] = mixer.gains[part];
    }
    mixer.bias = bias, mixer.gains = scales;
    lt_wait_for_inputs();
    four_floats values[FOUR] = {}, input = {};
#pragma unroll
    for (int s = 0; s < FOUR && mixes; s++)
        values[s] = *(const four_floats *)stream_at(args, token, s, column);
    float m = add_up_slices(mixer, partial, token);
    float gain = rows ? lt_stream_gain(&mixer, FOUR, min((int)threadIdx.x % LT_WARP, rows - 1), m) : 0;
    if (blockIdx.x == 0 && threadIdx.x < LT_WARP)
        return store_gains(args, token, gain);
#pragma unroll
    for (int s = 0; s < FOUR; s++) {
        float read_gain = lt_read_gain(&args, token, s, __shfl_sync(LT_ALL_LANES, gain, s));
#pragma unroll
        for (int i = 0; i < 4; i++)
            input[i] += read_gain * values[s][i];
    }
    if (mixes)
        *(four_floats *)element_of(args.block_input, token, column) = input;
}

static size_t partial_bytes(int width, int slice) {
    return (size_t)(width / slice) * LT_WARP * sizeof(float);
}

int lt_four_streams_at_once(lt_exec exec, const lt_hyper_connection_args &args) {
    uintptr_t addresses =
        (uintptr_t)args.mixer.weight.data | (uintptr_t)args.write_gains | (uintptr_t)args.earlier_read_gains;
    bool suits = args.count == FOUR && args.width % SLICE == 0 && args.mixer.weight.dtype != LT_F16 &&
                 lt_rows_aligned(args.streams) && lt_rows_aligned(args.block_output) &&
                 lt_rows_aligned(args.block_input) && addresses % 16 == 0 &&
                 exec.scratch_bytes >= FEW_TOKENS * partial_bytes(args.width, NARROW_SLICE);
    return suits ? (int)LT_MIN(exec.scratch_bytes / partial_bytes(args.width, SLICE), (size_t)UINT16_MAX) : 0;
}

void lt_mix_four_streams(lt_exec exec, const lt_hyper_connection_args &args) {
    bool few = args.tokens <= FEW_TOKENS && !exec.device->batch_invariant;
    partial_sums partial = {(float *)exec.scratch, args.width / (few ? NARROW_SLICE : SLICE)};
    unsigned resident = LT_MAX((few ? 4 : 2) * exec.device->processors / partial.slices, 1);
    dim3 blocks(partial.slices, LT_MIN(lt_blocks_for(args.tokens, few ? 1 : TILE_TOKENS), resident));
    if (few)
        lt_launch(exec.device,
                  args.mixer.weight.dtype == LT_F32 ? update_few<uint32_t> : update_few<uint16_t>,
                  {blocks, THREADS}, args, partial);
    else
        lt_launch(exec.device, update_tiles, {blocks, THREADS, sizeof(tile_memory)}, args, partial);
    unsigned mixing_blocks = args.earlier_read_gains ? 0 : lt_blocks_for(args.width, 4 * THREADS);
    if (mixing_blocks || args.mixer.weight.rows)
        lt_launch(exec.device, read_streams, {dim3(1 + mixing_blocks, args.tokens), THREADS}, args, partial);
}
