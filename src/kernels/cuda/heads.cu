/* Operations on attention heads: normalising, rotating, storing, and folding MLA's key projection into
 * queries. A warp transforms one head of one token. */
#include "kernels/cuda/octets.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/product.cuh"

enum { WARPS = 4, THREADS = WARPS * LT_WARP };

/* Two octets for each lane hold a latent of 512. */
typedef lt_normalizer<LT_WARP, 2> head_normalizer;

static __global__ void rotations(lt_rotations_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    float *row = args.output + (int64_t)blockIdx.x * 2 * args.pairs;
    for (int i = threadIdx.x; i < args.pairs; i += LT_WARP) {
        float sine, cosine;
        sincosf((float)args.positions[blockIdx.x] * args.frequencies[i], &sine, &cosine);
        row[i] = cosine * args.scale;
        row[args.pairs + i] = sine * args.scale;
    }
}

void lt_cuda_rotations(lt_exec exec, const lt_rotations_args *args) {
    lt_launch(exec.device, rotations, {(unsigned)args->tokens, LT_WARP}, *args);
}

/* Writes the rotated part of a head whose inverse RMS is `scale`. */
LT_DEVICE void rotate(const lt_head_transform &transform, int token, lt_rows from, lt_rows to, float scale) {
    int pairs = transform.rope_dim / 2, start = transform.head_dim - transform.rope_dim;
    const float *rotation = transform.rotations + (int64_t)token * transform.rope_dim;
    auto normalized = [&](int i) {
        float x = lt_read(from, 0, i);
        return transform.norm.weight && i < transform.norm_dim ? x * scale * transform.norm.weight[i] : x;
    };
    for (int i = threadIdx.x % LT_WARP; i < pairs; i += LT_WARP) {
        float cosine = rotation[i], sine = rotation[pairs + i];
        int a = start + (transform.rope_interleaved ? 2 * i : i);
        int b = a + (transform.rope_interleaved ? 1 : pairs);
        float x = normalized(a), y = normalized(b);
        lt_write(to, 0, a, x * cosine - y * sine);
        lt_write(to, 0, b, y * cosine + x * sine);
    }
}

/* `to` may be `from`. */
LT_DEVICE void transform_head(const lt_head_transform &transform, const head_normalizer &normalizer,
                              int token, lt_rows from, lt_rows to) {
    int rope_start = transform.head_dim - transform.rope_dim;
    float scale = 1;
    if (transform.norm.weight)
        scale = normalizer.run(from, [&](int column, const float(&values)[LT_OCTET]) {
            lt_store_octet(to.data, to.dtype, column, min(rope_start, transform.norm_dim), values);
        });
    if (to.data != from.data)
        lt_copy_elements(to, from, normalizer.width, rope_start, threadIdx.x % LT_WARP, LT_WARP);
    __syncwarp();
    rotate(transform, token, from, to, scale);
}

/* In the grids below, x is the token and y a run of WARPS heads. */
LT_DEVICE int own_head() {
    return blockIdx.y * WARPS + threadIdx.x / LT_WARP;
}

static lt_grid head_grid(int tokens, int heads) {
    return {dim3(tokens, lt_blocks_for(heads, WARPS)), THREADS};
}

static __global__ void transform(lt_transform_args args) {
    lt_let_next_start();
    head_normalizer normalizer(args.transform.norm, args.transform.norm_dim);
    lt_wait_for_inputs();
    lt_rows head = lt_rows_at(args.rows, blockIdx.x, own_head() * args.transform.head_dim);
    if (own_head() < args.transform.heads)
        transform_head(args.transform, normalizer, blockIdx.x, head, head);
}

void lt_cuda_transform(lt_exec exec, const lt_transform_args *args) {
    lt_launch(exec.device, transform, head_grid(args->tokens, args->transform.heads), *args);
}

/* The warp after the last head's copies the rest of the row. */
static __global__ void cache_update(lt_cache_update_args args) {
    lt_let_next_start();
    head_normalizer normalizer(args.transform.norm, args.transform.norm_dim);
    lt_wait_for_inputs();
    const lt_paged_rows &cache = args.cache;
    int token = blockIdx.x, slot = args.slots[token], first = own_head() * args.transform.head_dim;
    if (slot < 0)
        return;
    lt_rows from = lt_rows_at(args.input, token, 0);
    lt_rows to = {lt_paged_row(&cache, slot / cache.page_size, slot % cache.page_size), cache.dtype, 0};
    if (own_head() < args.transform.heads)
        transform_head(args.transform, normalizer, token, lt_rows_at(from, 0, first),
                       lt_rows_at(to, 0, first));
    else if (own_head() == args.transform.heads)
        lt_copy_elements(to, from, first, cache.width, threadIdx.x % LT_WARP, LT_WARP);
}

void lt_cuda_cache_update(lt_exec exec, const lt_cache_update_args *args) {
    lt_launch(exec.device, cache_update, head_grid(args->tokens, args->transform.heads + 1), *args);
}

/* Absorbing. The key projection is used transposed: its rows are summed over. */

enum { ABSORB_TOKENS = 16, ABSORB_COLUMNS = WARPS * 16, ABSORB_MAX_NOPE = 256 };

LT_INLINE int absorbed_width(const lt_absorb_args &args) {
    return args.up.weight.columns + args.transform.head_dim - args.up.nope_dim;
}

/* Writes what follows the latent in one head of the output. */
LT_DEVICE void absorb_tail(const lt_absorb_args &args, int token, int head) {
    int head_dim = args.transform.head_dim, nope = args.up.nope_dim;
    lt_rows from = lt_rows_at(args.input, token, head * head_dim);
    lt_rows to = lt_rows_at(args.output, token, (head + 1) * absorbed_width(args) - head_dim);
    lt_copy_elements(to, from, nope, head_dim - args.transform.rope_dim, threadIdx.x % LT_WARP, LT_WARP);
    rotate(args.transform, token, from, to, 1);
}

static __global__ void absorb_tails(lt_absorb_args args) {
    lt_wait_for_inputs();
    if (own_head() < args.up.heads)
        absorb_tail(args, blockIdx.x, own_head());
}

/* Copies `rows` rows of `width` bf16 into shared memory. An octet of padding after each spreads the banks. */
LT_DEVICE void stage_rows(uint32_t to, const lt_bf16 *from, int64_t stride, int rows, int width) {
    int octets = width / LT_OCTET;
    for (int i = threadIdx.x; i < rows * octets; i += THREADS)
        lt_copy_async(to + (i + i / octets) * 16, from + i / octets * stride + i % octets * LT_OCTET);
}

/* x is a run of tokens, y the head, and z a run of latent columns; the last z does the tails instead. A warp
 * computes 16 tokens by 16 columns. */
static __global__ void __launch_bounds__(THREADS) absorb(lt_absorb_args args) {
    extern __shared__ uint4 staged[];
    lt_let_next_start();
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP, head = blockIdx.y;
    int first_token = blockIdx.x * ABSORB_TOKENS, tokens = min(args.tokens - first_token, ABSORB_TOKENS);
    int nope = args.up.nope_dim, latent = args.up.weight.columns, first_column = blockIdx.z * ABSORB_COLUMNS;
    if (first_column == latent) {
        lt_wait_for_inputs();
        for (int t = warp; t < tokens; t += WARPS)
            absorb_tail(args, first_token + t, head);
        return;
    }
    int weight_pitch = 2 * (ABSORB_COLUMNS + LT_OCTET), query_pitch = 2 * (nope + LT_OCTET);
    uint32_t weights = lt_shared_address(staged), queries = weights + nope * weight_pitch;
    int64_t first_weight = (int64_t)head * (nope + args.up.value_dim) * latent + first_column;
    stage_rows(weights, (const lt_bf16 *)args.up.weight.data + first_weight, latent, nope, ABSORB_COLUMNS);
    lt_wait_for_inputs();
    stage_rows(queries, (const lt_bf16 *)lt_row(args.input, first_token) + head * args.transform.head_dim,
               args.input.stride, tokens, nope);
    lt_commit_copies();
    lt_wait_for_copies<0>();
    __syncthreads();

    float sums[2][4] = {};
#pragma unroll 4
    for (int k = 0; k < nope; k += 16) {
        uint32_t a[4], b[4];
        lt_load_matrices(a, queries + min(lane % 16, tokens - 1) * query_pitch + 2 * k + lane / 16 * 16);
        lt_load_matrices_transposed(b, weights + (k + lane % 16) * weight_pitch + warp * 32 + lane / 16 * 16);
        lt_mma(sums[0], a, b[0], b[1]);
        lt_mma(sums[1], a, b[2], b[3]);
    }
    int column = head * absorbed_width(args) + first_column + warp * 16 + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int t = lane / 4 + i % 2 * 8;
        if (t < tokens)
            *(uint32_t *)lt_rows_at(args.output, first_token + t, column + i / 2 * 8).data =
                lt_pack_bf16(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
    }
}

static bool absorb_suits_tensor_cores(const lt_absorb_args &args) {
    const lt_weight &weight = args.up.weight;
    return weight.dtype == LT_BF16 && args.input.dtype == LT_BF16 && args.output.dtype == LT_BF16 &&
           (uintptr_t)weight.data % 16 == 0 && lt_rows_aligned(args.input) && lt_rows_aligned(args.output) &&
           weight.columns % ABSORB_COLUMNS == 0 && args.up.nope_dim % 16 == 0 &&
           args.up.nope_dim <= ABSORB_MAX_NOPE && args.transform.head_dim % LT_OCTET == 0;
}

void lt_cuda_absorb(lt_exec exec, const lt_absorb_args *args) {
    const lt_up_projection &up = args->up;
    int latent = up.weight.columns;
    if (absorb_suits_tensor_cores(*args)) {
        dim3 blocks(lt_blocks_for(args->tokens, ABSORB_TOKENS), up.heads, latent / ABSORB_COLUMNS + 1);
        size_t elements =
            up.nope_dim * (ABSORB_COLUMNS + LT_OCTET) + ABSORB_TOKENS * (up.nope_dim + LT_OCTET);
        lt_launch(exec.device, absorb, {blocks, THREADS, elements * sizeof(lt_bf16)}, *args);
        return;
    }
    lt_product product = {args->tokens};
    lt_product_part &part = lt_add_part(product, {up.weight.data, up.weight.dtype, latent, up.nope_dim},
                                        args->input, args->output);
    part.transposed = true;
    part.groups = up.heads;
    part.weight_step = (int64_t)(up.nope_dim + up.value_dim) * latent;
    part.input_step = args->transform.head_dim;
    part.output_step = absorbed_width(*args);
    lt_multiply(exec.device, lt_choose_product_kernel(exec.device, product), product);
    lt_launch(exec.device, absorb_tails, head_grid(args->tokens, up.heads), *args);
}
