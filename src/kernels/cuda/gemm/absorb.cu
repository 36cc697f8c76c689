/* Folding MLA's key projection into queries. The projection is used transposed: its rows are summed over. */
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vec8.cuh"

enum { WARPS = 4, THREADS = WARPS * LT_WARP, FRAGMENT = 16, MAX_NOPE = 256 };

LT_INLINE int absorbed_width(const lt_absorb_args &args) {
    return args.up.weight.columns + args.transform.head_dim - args.up.nope_dim;
}

/* Writes the *tail*, all that follows the latent, of head blockIdx.y for a FRAGMENT of tokens. */
template <bool BF16> LT_DEVICE void write_tails(const lt_absorb_args &args, int first_token) {
    constexpr int LANES = THREADS / FRAGMENT, IN_FLIGHT = 4;
    const lt_head_transform &transform = args.transform;
    int token = first_token + threadIdx.x / LANES, lane = threadIdx.x % LANES, pairs = transform.rope_dim / 2;
    int start = transform.head_dim - transform.rope_dim, spacing = transform.rope_interleaved ? 2 : 1;
    int partner = transform.rope_interleaved ? 1 : pairs;
    lt_rows from = lt_rows_at(args.input, token, blockIdx.y * transform.head_dim);
    lt_rows to = lt_rows_at(args.output, token, (blockIdx.y + 1) * absorbed_width(args) - transform.head_dim);
    if (BF16)
        from.dtype = to.dtype = LT_BF16;
    const float *rotation = transform.rotations + (int64_t)token * transform.rope_dim;
    lt_wait_for_inputs();
    if (token >= args.tokens)
        return;
#pragma unroll 1
    for (int first = lane; first < pairs; first += IN_FLIGHT * LANES) {
        float4 loaded[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            int pair = min(first + i * LANES, pairs - 1), at = start + spacing * pair;
            loaded[i] = {lt_read(from, 0, at), lt_read(from, 0, at + partner), rotation[pair],
                         rotation[pairs + pair]};
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT && first + i * LANES < pairs; i++) {
            auto [x, y, cosine, sine] = loaded[i];
            int at = start + spacing * (first + i * LANES);
            lt_write(to, 0, at, x * cosine - y * sine);
            lt_write(to, 0, at + partner, y * cosine + x * sine);
        }
    }
    lt_copy_elements(to, from, args.up.nope_dim, start, lane, LANES);
}

static __global__ void __launch_bounds__(THREADS) tails(lt_absorb_args args) {
    write_tails<false>(args, blockIdx.x * FRAGMENT);
}

/* Rows in shared memory have a vec8 of padding each, which spreads them over the banks. */
LT_INLINE int pitch_of(int width) {
    return 2 * (width + LT_VEC8);
}

/* Copies `rows` rows of `width` bf16, at most MAX_NOPE, into shared memory, eight threads to a row. */
LT_DEVICE void stage_rows(uint32_t to, const lt_bf16 *from, int64_t stride, int rows, int width) {
#pragma unroll 1
    for (int row = threadIdx.x / 8, own = threadIdx.x % 8 * LT_VEC8; row < rows; row += THREADS / 8)
#pragma unroll
        for (int column = 0; column < MAX_NOPE; column += 8 * LT_VEC8)
            if (own + column < width)
                lt_copy_async(to + row * pitch_of(width) + 2 * (own + column),
                              from + row * stride + own + column);
}

/* A warp computes DOWN fragments of tokens by ACROSS fragments of columns. x is a run of tokens, y the head,
 * and z a run of latent columns; the last DOWN values of z write tails instead. */
template <int DOWN, int ACROSS>
static __global__ void __launch_bounds__(THREADS) absorb(lt_absorb_args args) {
    constexpr int TOKENS = DOWN * FRAGMENT, COLUMNS = WARPS * ACROSS * FRAGMENT;
    extern __shared__ __align__(16) char staged[];
    lt_let_next_start();
    int lane = threadIdx.x % LT_WARP, head = blockIdx.y, nope = args.up.nope_dim,
        latent = args.up.weight.columns;
    int first_token = blockIdx.x * TOKENS, tokens = min(args.tokens - first_token, TOKENS);
    int first_column = blockIdx.z * COLUMNS, own_column = threadIdx.x / LT_WARP * ACROSS * FRAGMENT;
    if (first_column >= latent)
        return write_tails<true>(args, first_token + (gridDim.z - 1 - blockIdx.z) * FRAGMENT);
    uint32_t weights = lt_shared_address(staged), queries = weights + nope * pitch_of(COLUMNS);
    int64_t first_weight = (int64_t)head * (nope + args.up.value_dim) * latent + first_column;
    stage_rows(weights, (const lt_bf16 *)args.up.weight.data + first_weight, latent, nope, COLUMNS);
    const lt_bf16 *input =
        (const lt_bf16 *)args.input.data + first_token * args.input.stride + head * args.transform.head_dim;
    lt_bf16 *output = (lt_bf16 *)args.output.data + first_token * args.output.stride +
                      head * absorbed_width(args) + first_column;
    lt_wait_for_inputs();
    stage_rows(queries, input, args.input.stride, tokens, nope);
    lt_commit_copies();
    lt_wait_for_copies<0>();
    __syncthreads();

    float sums[DOWN][2 * ACROSS][4] = {};
#pragma unroll 4
    for (int k = 0; k < nope; k += FRAGMENT) {
        uint32_t a[4], b[ACROSS][4];
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
            lt_load_matrices_transposed(b[j], weights + (k + lane % 16) * pitch_of(COLUMNS) +
                                                  2 * (own_column + j * FRAGMENT) + lane / 16 * 16);
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
            lt_load_matrices(a, queries + min(i * FRAGMENT + lane % 16, tokens - 1) * pitch_of(nope) + 2 * k +
                                    lane / 16 * 16);
#pragma unroll
            for (int j = 0; j < 2 * ACROSS; j++)
                lt_mma(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
    }

    auto write = [&](auto place) {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++)
#pragma unroll
            for (int j = 0; j < 2 * ACROSS; j++)
                if (8 * i + lane / 4 < tokens)
                    *(uint32_t *)place(8 * i + lane / 4, own_column + 8 * j + lane % 4 * 2) =
                        lt_pack_bf16(sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]);
    };
    auto in_output = [&](int token, int column) { return output + token * args.output.stride + column; };
    auto in_stage = [&](int token, int column) { return staged + token * pitch_of(COLUMNS) + 2 * column; };
    if (DOWN == 1)
        return write(in_output);

    /* Many results take the weights' place first, so that they leave in whole lines. */
    constexpr int VEC8S = COLUMNS / LT_VEC8;
    __syncthreads();
    write(in_stage);
    __syncthreads();
    for (int token = threadIdx.x / VEC8S, column = threadIdx.x % VEC8S * LT_VEC8; token < tokens;
         token += THREADS / VEC8S)
        *(uint4 *)in_output(token, column) = *(const uint4 *)in_stage(token, column);
}

static bool suits_tensor_cores(const lt_absorb_args &args) {
    const lt_weight &weight = args.up.weight;
    return weight.dtype == LT_BF16 && args.input.dtype == LT_BF16 && args.output.dtype == LT_BF16 &&
           (uintptr_t)weight.data % 16 == 0 && lt_rows_aligned(args.input) && lt_rows_aligned(args.output) &&
           args.up.nope_dim % FRAGMENT == 0 && args.up.nope_dim <= MAX_NOPE &&
           args.transform.head_dim % LT_VEC8 == 0;
}

/* False if the tiles do not divide the latent, or are fewer than `fewest`. */
template <int DOWN, int ACROSS>
static bool launch(lt_device *device, const lt_absorb_args &args, unsigned fewest) {
    constexpr int TOKENS = DOWN * FRAGMENT, COLUMNS = WARPS * ACROSS * FRAGMENT;
    int nope = args.up.nope_dim, latent = args.up.weight.columns;
    dim3 tiles(lt_blocks_for(args.tokens, TOKENS), args.up.heads, latent / COLUMNS);
    size_t shared_bytes = LT_MAX(nope, TOKENS) * pitch_of(COLUMNS) + TOKENS * pitch_of(nope);
    if (latent % COLUMNS || tiles.x * tiles.y * tiles.z < fewest)
        return false;
    lt_launch(device, absorb<DOWN, ACROSS>, {dim3(tiles.x, tiles.y, tiles.z + DOWN), THREADS, shared_bytes},
              args);
    return true;
}

void lt_cuda_absorb(lt_exec exec, const lt_absorb_args *args) {
    const lt_up_projection &up = args->up;
    int latent = up.weight.columns;
    bool many = args->tokens > 2 * FRAGMENT;
    if (suits_tensor_cores(*args) &&
        ((many && launch<4, 2>(exec.device, *args, exec.device->processors / 2)) ||
         launch<1, 1>(exec.device, *args, 0)))
        return;
    lt_gemm gemm = {args->tokens};
    lt_gemm_part &part =
        lt_add_part(gemm, {up.weight.data, up.weight.dtype, latent, up.nope_dim}, args->input, args->output);
    part.transposed = true;
    part.groups = up.heads;
    part.weight_step = (int64_t)(up.nope_dim + up.value_dim) * latent;
    part.input_step = args->transform.head_dim;
    part.output_step = absorbed_width(*args);
    lt_multiply(exec.device, lt_choose_gemm_kernel(exec.device, gemm), gemm);
    lt_launch(exec.device, tails, {dim3(lt_blocks_for(args->tokens, FRAGMENT), up.heads), THREADS}, *args);
}
