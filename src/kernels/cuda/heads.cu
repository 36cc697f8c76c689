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

/* Writes the rotated part of a head, which begins at `start` and whose element i is element(i). */
template <typename Element>
LT_DEVICE void rotate(const lt_head_transform &transform, int token, int start, Element element, lt_rows to) {
    int pairs = transform.rope_dim / 2;
    const float *rotation = transform.rotations + (int64_t)token * transform.rope_dim;
    for (int i = threadIdx.x % LT_WARP; i < pairs; i += LT_WARP) {
        float cosine = rotation[i], sine = rotation[pairs + i];
        int a = start + (transform.rope_interleaved ? 2 * i : i);
        int b = a + (transform.rope_interleaved ? 1 : pairs);
        float x = element(a), y = element(b);
        lt_write(to, 0, a, x * cosine - y * sine);
        lt_write(to, 0, b, y * cosine + x * sine);
    }
}

/* The same for the end of a head whose inverse RMS is `scale`. */
LT_DEVICE void rotate(const lt_head_transform &transform, int token, lt_rows from, lt_rows to, float scale) {
    auto normalized = [&](int i) {
        float x = lt_read(from, 0, i);
        return transform.norm.weight && i < transform.norm_dim ? x * scale * transform.norm.weight[i] : x;
    };
    rotate(transform, token, transform.head_dim - transform.rope_dim, normalized, to);
}

/* Any transform, an element at a time: an indexer's heads are short. */
LT_DEVICE void transform_indexer_head(const lt_head_transform &transform, int token, lt_rows from,
                                      lt_rows to) {
    int lane = threadIdx.x % LT_WARP, dim = transform.norm.weight ? transform.norm_dim : 0;
    float mean = 0, squares = 0;
    for (int i = lane; i < dim && transform.norm_bias; i += LT_WARP)
        mean += lt_read(from, 0, i);
    mean = dim ? lt_warp_sum(mean) / dim : 0;
    for (int i = lane; i < dim; i += LT_WARP)
        squares += (lt_read(from, 0, i) - mean) * (lt_read(from, 0, i) - mean);
    float scale = dim ? rsqrtf(lt_warp_sum(squares) / dim + transform.norm.epsilon) : 1;
    auto normalized = [&](int i) {
        float x = lt_read(from, 0, i);
        if (i >= dim)
            return x;
        return (x - mean) * scale * transform.norm.weight[i] +
               (transform.norm_bias ? transform.norm_bias[i] : 0);
    };
    int start = transform.rope_first ? 0 : transform.head_dim - transform.rope_dim;
    __syncwarp();
    for (int i = lane; i < (to.data == from.data ? dim : transform.head_dim); i += LT_WARP)
        if (i < start || i >= start + transform.rope_dim)
            lt_write(to, 0, i, normalized(i));
    rotate(transform, token, start, normalized, to);
}

/* `to` may be `from`. */
LT_DEVICE void transform_head(const lt_head_transform &transform, const head_normalizer &normalizer,
                              int token, lt_rows from, lt_rows to) {
    if (transform.norm_bias || transform.rope_first) {
        transform_indexer_head(transform, token, from, to);
        return;
    }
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

/* Storing a head takes several loads that each wait for the last. Asking for their lines at once makes that
 * one trip to memory. */
LT_DEVICE void prefetch_head(const lt_head_transform &transform, int token, lt_rows head) {
    size_t byte = threadIdx.x % LT_WARP * 64;
    if (byte < transform.head_dim * lt_dtype_bytes(head.dtype))
        asm volatile("prefetch.global.L1 [%0];" ::"l"((char *)head.data + byte));
    if (byte < transform.rope_dim * sizeof(float))
        asm volatile("prefetch.global.L1 [%0];" ::"l"(
            (char *)(transform.rotations + (int64_t)token * transform.rope_dim) + byte));
}

/* The warp after the last head's copies the rest of the row. */
static __global__ void cache_update(lt_cache_update_args args) {
    lt_let_next_start();
    head_normalizer normalizer(args.transform.norm, args.transform.norm_dim);
    lt_wait_for_inputs();
    const lt_paged_rows &cache = args.cache;
    int token = blockIdx.x, slot = args.slots[token], first = own_head() * args.transform.head_dim;
    lt_rows from = lt_rows_at(args.input, token, 0);
    if (own_head() < args.transform.heads)
        prefetch_head(args.transform, token, lt_rows_at(from, 0, first));
    if (slot < 0)
        return;
    lt_rows to = {lt_paged_row(&cache, slot / cache.page_size, slot % cache.page_size), cache.dtype, 0};
    if (own_head() < args.transform.heads)
        transform_head(args.transform, normalizer, token, lt_rows_at(from, 0, first),
                       lt_rows_at(to, 0, first));
    else if (own_head() == args.transform.heads)
        lt_copy_elements(to, from, first, cache.width, threadIdx.x % LT_WARP, LT_WARP);
}

LT_DEVICE float largest_magnitude(const float *values, int count) {
    float largest = 0;
    for (int i = threadIdx.x % LT_WARP; i < count; i += LT_WARP)
        largest = fmaxf(largest, fabsf(values[i]));
    return lt_warp_max(largest);
}

/* A block stores one row. */
LT_DEVICE void store_fp8_row(const lt_paged_rows &cache, int page, int row, const float *values) {
    static_assert(WARPS * LT_DS_TILE == LT_DS_LATENT, "a warp has one tile");
    uint8_t *bytes = (uint8_t *)lt_paged_row(&cache, page, row);
    if (cache.format == LT_ROWS_FP8_DS_MLA) {
        int tile = threadIdx.x / LT_WARP, first = tile * LT_DS_TILE;
        float scale = lt_ds_tile_scale(largest_magnitude(values + first, LT_DS_TILE));
        for (int i = first + threadIdx.x % LT_WARP; i < first + LT_DS_TILE; i += LT_WARP)
            bytes[i] = lt_to_e4m3(values[i] / scale);
        if (threadIdx.x % LT_WARP == 0)
            ((float *)(bytes + LT_DS_SCALES_AT))[tile] = scale;
        if (threadIdx.x < LT_DS_ROPE)
            lt_write(bytes + LT_DS_ROPE_AT, LT_BF16, threadIdx.x, values[LT_DS_LATENT + threadIdx.x]);
        return;
    }
    bool own_scale = cache.format == LT_ROWS_FP8_KEYS;
    float scale = own_scale ? lt_key_scale(largest_magnitude(values, cache.width)) : 0;
    for (int i = threadIdx.x; i < cache.width; i += THREADS)
        bytes[i] = lt_to_e4m3(values[i] / (own_scale ? scale : lt_layer_scale(&cache, i)));
    if (own_scale && threadIdx.x == 0)
        *lt_key_scale_at(&cache, page, row) = scale;
}

/* Scales depend on the transformed row, so a block first builds all of it in shared memory. */
static __global__ void cache_update_fp8(lt_cache_update_args args) {
    extern __shared__ uint4 staged[];
    lt_let_next_start();
    head_normalizer normalizer(args.transform.norm, args.transform.norm_dim);
    lt_wait_for_inputs();
    const lt_paged_rows &cache = args.cache;
    int token = blockIdx.x, slot = args.slots[token], head_dim = args.transform.head_dim;
    if (slot < 0)
        return;
    lt_rows from = lt_rows_at(args.input, token, 0), to = {staged, LT_F32, 0};
    for (int head = own_head(); head < args.transform.heads; head += WARPS)
        transform_head(args.transform, normalizer, token, lt_rows_at(from, 0, head * head_dim),
                       lt_rows_at(to, 0, head * head_dim));
    lt_copy_elements(to, from, args.transform.heads * head_dim, cache.width, threadIdx.x, THREADS);
    __syncthreads();
    store_fp8_row(cache, slot / cache.page_size, slot % cache.page_size, (const float *)staged);
}

void lt_cuda_cache_update(lt_exec exec, const lt_cache_update_args *args) {
    if (args->cache.format == LT_ROWS_PLAIN)
        lt_launch(exec.device, cache_update, head_grid(args->tokens, args->transform.heads + 1), *args);
    else
        lt_launch(exec.device, cache_update_fp8,
                  {(unsigned)args->tokens, THREADS, args->cache.width * sizeof(float)}, *args);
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
