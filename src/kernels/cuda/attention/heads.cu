/* Operations on attention heads: normalising, rotating and storing. A warp transforms one head of one token.
 */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sm90/dense.h"
#include "kernels/cuda/vec8.cuh"

enum { WARPS = 4, THREADS = WARPS * LT_WARP };

/* Two vec8s for each lane hold a latent of 512. */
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

/* Normalises and rotates the end of a head whose inverse RMS is `scale`. */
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
        scale = normalizer.run(from, [&](int column, const float(&values)[LT_VEC8]) {
            lt_store_vec8(to.data, to.dtype, column, min(rope_start, transform.norm_dim), values);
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

/* A transform that only rotates aligned bf16, as for the queries of MLA and of an indexer. A thread has eight
 * pairs. */
static __global__ void rotate_vec8s(lt_transform_args args) {
    lt_let_next_start();
    const lt_head_transform &transform = args.transform;
    int pairs = transform.rope_dim / 2, index = (blockIdx.y * THREADS + threadIdx.x) * LT_VEC8;
    int head = index / pairs, first = index % pairs;
    bool interleaved = transform.rope_interleaved;
    int start =
        head * transform.head_dim + (transform.rope_first ? 0 : transform.head_dim - transform.rope_dim);
    uint4 *low = (uint4 *)lt_rows_at(args.rows, blockIdx.x, start + (first << interleaved)).data;
    uint4 *high = low + (interleaved ? 1 : pairs / LT_VEC8);
    const float *rotation = transform.rotations + (int64_t)blockIdx.x * transform.rope_dim;
    lt_wait_for_inputs();
    if (head >= transform.heads)
        return;
    float values[2][LT_VEC8], cosines[LT_VEC8], sines[LT_VEC8];
    lt_unpack_vec8({*low}, LT_BF16, values[0]);
    lt_unpack_vec8({*high}, LT_BF16, values[1]);
    lt_unpack_vec8(lt_fetch_vec8(rotation, LT_F32, first, pairs), LT_F32, cosines);
    lt_unpack_vec8(lt_fetch_vec8(rotation + pairs, LT_F32, first, pairs), LT_F32, sines);
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++) {
        auto turn = [&](float &x, float &y) {
            float turned = x * cosines[i] - y * sines[i];
            y = y * cosines[i] + x * sines[i];
            x = turned;
        };
        if (interleaved)
            turn(values[i / 4][i % 4 * 2], values[i / 4][i % 4 * 2 + 1]);
        else
            turn(values[0][i], values[1][i]);
    }
    *low = lt_pack_vec8(values[0]);
    *high = lt_pack_vec8(values[1]);
}

void lt_cuda_transform(lt_exec exec, const lt_transform_args *args) {
    const lt_head_transform &head = args->transform;
    if (!head.norm.weight && head.rope_dim % (2 * LT_VEC8) == 0 && head.head_dim % LT_VEC8 == 0 &&
        args->rows.dtype == LT_BF16 && lt_rows_aligned(args->rows)) {
        dim3 blocks(args->tokens, lt_blocks_for(head.heads * head.rope_dim / 2, THREADS * LT_VEC8));
        lt_launch(exec.device, rotate_vec8s, {blocks, THREADS}, *args);
        return;
    }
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
    if (cache.format == LT_ROWS_FP8) {
        for (int i = threadIdx.x; i < cache.width; i += THREADS)
            bytes[i] = lt_to_e4m3(values[i] / lt_layer_scale(&cache, i));
        return;
    }
    for (int span = lt_scale_span(&cache), first = 0, index = 0; first < cache.width;
         first += span, index++) {
        int end = min(first + span, cache.width);
        float scale = lt_key_scale(largest_magnitude(values + first, end - first));
        for (int i = first + threadIdx.x; i < end; i += THREADS)
            bytes[i] = lt_to_e4m3(values[i] / scale);
        if (threadIdx.x == 0)
            lt_row_scales(&cache, page, row)[index] = scale;
    }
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
    if (lt_hopper_cache_update(exec, args))
        return;
    if (args->cache.format == LT_ROWS_PLAIN)
        lt_launch(exec.device, cache_update, head_grid(args->tokens, args->transform.heads + 1), *args);
    else
        lt_launch(exec.device, cache_update_fp8,
                  {(unsigned)args->tokens, THREADS, args->cache.width * sizeof(float)}, *args);
}
