/* The compressor, and the rounding of indexer queries. In the first a thread has one element of a row. */
#include "kernels/compressor.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vec8.cuh"

enum { MAX_WIDTH = LT_MAX_COMPRESSED_WIDTH, THREADS = 128 };

/* Whole warps call this. Threads outside the rotated part pass a rotation by nothing. */
LT_DEVICE float turn(float value, float cosine, float sine) {
    float partner = __shfl_xor_sync(LT_ALL_LANES, value, 1);
    return value * cosine + (threadIdx.x % 2 ? partner : -partner) * sine;
}

/* The whole block calls this, for each aligned run of `width` threads. */
LT_DEVICE float hadamard(float value, int width) {
    __shared__ float exchange[MAX_WIDTH];
    for (int distance = 1; distance < width; distance *= 2) {
        float other = __shfl_xor_sync(LT_ALL_LANES, value, distance % LT_WARP);
        if (distance >= LT_WARP) {
            __syncthreads();
            exchange[threadIdx.x] = value;
            __syncthreads();
            other = exchange[threadIdx.x ^ distance];
        }
        value = threadIdx.x & distance ? other - value : value + other;
    }
    return value * (1 / sqrtf((float)width));
}

/* Among each aligned run of `span` threads, a power of two. The whole block calls this. */
LT_DEVICE float largest_magnitude(float value, int span) {
    __shared__ float of_warps[MAX_WIDTH / LT_WARP];
    if (span < LT_WARP)
        return lt_warp_max(fabsf(value), LT_WARP / 2);
    float largest = __uint_as_float(__reduce_max_sync(LT_ALL_LANES, __float_as_uint(fmaxf(fabsf(value), 0))));
    if (span == LT_WARP)
        return largest;
    of_warps[threadIdx.x / LT_WARP] = largest;
    __syncthreads();
    for (int first = threadIdx.x & -span, i = first; i < min(first + span, (int)blockDim.x); i += LT_WARP)
        largest = fmaxf(largest, of_warps[i / LT_WARP]);
    return largest;
}

LT_DEVICE void store_narrow(const lt_paged_rows &cache, int page, int row, float value) {
    int i = threadIdx.x, group = lt_narrow_group(cache.format), coded = lt_narrow_codes(&cache);
    uint8_t *bytes = (uint8_t *)lt_paged_row(&cache, page, row),
            *scales = lt_narrow_scales(&cache, page, row);
    uint8_t scale = lt_narrow_scale_byte(cache.format, largest_magnitude(value, group));
    float scaled = value / lt_narrow_scale(cache.format, scale);
    unsigned code = lt_to_e2m1(scaled), next_code = __shfl_xor_sync(LT_ALL_LANES, code, 1);
    if (i >= coded / group && i < lt_row_scale_count(&cache) * 4)
        scales[i] = 0;
    if (i >= coded) {
        if (i < cache.width)
            lt_write(bytes + coded, LT_BF16, i - coded, value);
        return;
    }
    if (i % group == 0)
        scales[i / group] = scale;
    if (!lt_has_four_bits(cache.format))
        bytes[i] = lt_to_e4m3(scaled);
    else if (i % 2 == 0)
        bytes[i / 2] = (uint8_t)(code | next_code << 4);
}

/* The whole block calls this. Threads past the row's end have zeros. */
LT_DEVICE void store(const lt_paged_rows &cache, int page, int row, float value) {
    if (lt_is_narrow(cache.format))
        return store_narrow(cache, page, row, value);
    void *to = lt_paged_row(&cache, page, row);
    bool exists = threadIdx.x < cache.width;
    if (cache.format == LT_ROWS_PLAIN) {
        if (exists)
            lt_write(to, cache.dtype, threadIdx.x, value);
        return;
    }
    float scale = lt_key_scale(largest_magnitude(value, MAX_WIDTH));
    if (exists)
        ((uint8_t *)to)[threadIdx.x] = lt_to_e4m3(value / scale);
    if (threadIdx.x == 0)
        *lt_key_scale_at(&cache, page, row) = scale;
}

/* x is the token and y the part. */
static __global__ void __launch_bounds__(MAX_WIDTH) compress(const __grid_constant__ lt_compress_args args) {
    const lt_compress_part &part = args.parts[blockIdx.y];
    const lt_compressor &compressor = part.compressor;
    int t = blockIdx.x, i = threadIdx.x, width = part.cache.width, turned = i - (width - compressor.rope_dim);
    lt_let_next_start();
    int s = lt_sequence_of_token(args.batch.query_starts, args.sequences, t);
    int32_t slot = lt_compressed_slot(&args, &part, s, t);
    bool exists = i < width, saves = lt_saves_compressor_state(&args, &part, t);
    float gain = exists && compressor.norm.weight ? compressor.norm.weight[i] : 0, sine = 0, cosine = 1;
    if (exists && turned >= 0 && slot >= 0)
        sincosf((float)(args.batch.positions[t] & -compressor.pools.size) *
                    compressor.frequencies[turned / 2],
                &sine, &cosine);
    lt_wait_for_inputs();
    float value = exists && (slot >= 0 || saves) ? lt_compress_channel(&args.batch, &part, s, t, i) : 0;
    if (slot < 0)
        return;
    if (compressor.norm.weight)
        value = value * rsqrtf(lt_block_sum(value * value) / width + compressor.norm.epsilon) * gain;
    if (part.normalized.data && exists) {
        lt_write(part.normalized, t, i, value);
        value = part.normalized.dtype == LT_F32 ? value : lt_from_bf16(lt_round_to_bf16(value).bits);
    }
    if (compressor.rope_dim)
        value = turn(value, cosine, sine);
    if (compressor.hadamard)
        value = hadamard(value, width);
    store(part.cache, slot / part.cache.page_size, slot % part.cache.page_size, value);
}

void lt_cuda_compress(lt_exec exec, const lt_compress_args *args) {
    int widest = 0;
    for (int p = 0; p < args->count; p++)
        widest = LT_MAX(widest, args->parts[p].cache.width);
    lt_launch(exec.device, compress,
              {dim3(args->tokens, args->count), (unsigned)lt_round_up(widest, LT_WARP)}, *args);
}

/* A warp has whole heads, and two lanes the elements under one scale. */
enum { QUERY_RUN = MAX_WIDTH / LT_WARP };

LT_DEVICE void hadamard(float (&values)[QUERY_RUN], int width) {
#pragma unroll
    for (int distance = 1; distance < QUERY_RUN; distance *= 2)
#pragma unroll
        for (int i = 0; i < QUERY_RUN; i++) {
            if (i & distance)
                continue;
            float low = values[i], high = values[i | distance];
            values[i] = low + high;
            values[i | distance] = low - high;
        }
#pragma unroll 1
    for (int distance = 1; distance * QUERY_RUN < width; distance *= 2)
#pragma unroll
        for (float &value : values)
            value =
                __shfl_xor_sync(LT_ALL_LANES, value, distance) + (threadIdx.x & distance ? -value : value);
    float scale = 1 / sqrtf((float)width);
#pragma unroll
    for (float &value : values)
        value *= scale;
}

/* Adding a power of two whose last bit is e2m1's step rounds to that step, ties to even. */
LT_DEVICE float round_to_e2m1(float value) {
    float size = fminf(fabsf(value), 6);
    float bias = __uint_as_float(max(__float_as_uint(size) & 0x7f800000u, 0x3f800000u) + (22 << 23));
    return copysignf(__fadd_rn(size, bias) - bias, value);
}

/* x is the token, and y a run of its elements. */
static __global__ void __launch_bounds__(THREADS) round_queries(const lt_round_queries_args args) {
    int t = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * QUERY_RUN,
        width = args.heads * args.dim;
    int first_pair = ((column & (args.dim - 1)) - (args.dim - args.rope_dim)) / 2;
    const float *rotation = args.rotations + (int64_t)t * args.rope_dim + first_pair;
    void *row = lt_row(args.rows, t);
    float values[QUERY_RUN], largest = 0;
    auto &vec8s = (float(&)[QUERY_RUN / LT_VEC8][LT_VEC8]) values;
    lt_let_next_start();
    lt_wait_for_inputs();
#pragma unroll
    for (int i = 0; i < QUERY_RUN / LT_VEC8; i++)
        lt_unpack_vec8(lt_fetch_vec8(row, args.rows.dtype, column + i * LT_VEC8, width), args.rows.dtype,
                       vec8s[i]);
#pragma unroll
    for (int i = 0; i < QUERY_RUN / 2; i++) {
        bool turns = first_pair + i >= 0;
        float cosine = turns ? rotation[i] : 1, sine = turns ? rotation[args.rope_dim / 2 + i] : 0;
        float even = values[2 * i], odd = values[2 * i + 1];
        values[2 * i] = even * cosine - odd * sine;
        values[2 * i + 1] = odd * cosine + even * sine;
    }
    if (args.hadamard)
        hadamard(values, args.dim);
#pragma unroll
    for (float value : values)
        largest = fmaxf(largest, fabsf(value));
    uint8_t scale = lt_narrow_scale_byte(LT_ROWS_MXFP4, lt_warp_max(largest, 2));
#pragma unroll
    for (float &value : values)
        value = round_to_e2m1(value * lt_from_e8m0((uint8_t)(254 - scale))) * lt_from_e8m0(scale);
#pragma unroll
    for (int i = 0; i < QUERY_RUN / LT_VEC8 && column < width; i++)
        lt_store_vec8(row, args.rows.dtype, column + i * LT_VEC8, width, vec8s[i]);
}

void lt_cuda_round_queries(lt_exec exec, const lt_round_queries_args *args) {
    lt_launch(exec.device, round_queries,
              {dim3(args->tokens, lt_blocks_for(args->heads * args->dim, THREADS * QUERY_RUN)), THREADS},
              *args);
}

static __global__ void __launch_bounds__(THREADS) expand_pools(const lt_expand_pools_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int entry = blockIdx.y * THREADS + threadIdx.x;
    if (entry < lt_expanded_length(&args))
        lt_expand_pool_entry(&args, blockIdx.x, entry);
}

void lt_cuda_expand_pools(lt_exec exec, const lt_expand_pools_args *args) {
    dim3 blocks((unsigned)args->tokens, lt_blocks_for(lt_expanded_length(args), THREADS));
    lt_launch(exec.device, expand_pools, {blocks, THREADS}, *args);
}
