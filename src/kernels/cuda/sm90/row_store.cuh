/* A cache update that can ride in the spare blocks of another launch. It takes rows of one head, such as
 * latents and indexer keys, and makes one trip to memory: a warpgroup has a row, and each thread eight
 * columns. */
#ifndef LT_KERNELS_CUDA_SM90_ROW_STORE_CUH
#define LT_KERNELS_CUDA_SM90_ROW_STORE_CUH

#include "kernels/cuda/sm90/aligned_vec8.cuh"

enum { STORE_COLUMNS = LT_WARPGROUP * LT_VEC8 };

struct store_memory {
    float row[STORE_COLUMNS], sums[2][LT_WARPGROUP_WARPS], tile_largest[STORE_COLUMNS / LT_DS_TILE];
};

static bool suits_row_store(const lt_cache_update_args &args) {
    const lt_head_transform &transform = args.transform;
    const lt_paged_rows &cache = args.cache;
    return transform.heads == 1 && transform.head_dim == cache.width && cache.width <= STORE_COLUMNS &&
           (cache.scale_span % LT_DS_TILE == 0 || cache.scale_span >= cache.width) && cache.width % 16 == 0 &&
           transform.norm_dim % LT_VEC8 == 0 && transform.rope_dim % 16 == 0 && cache.dtype != LT_F32 &&
           args.input.dtype == LT_BF16 && lt_rows_aligned(args.input) &&
           ((uintptr_t)transform.norm.weight | (uintptr_t)transform.norm_bias) % 16 == 0 &&
           (cache.format != LT_ROWS_FP8 || cache.scales.values_from >= cache.width);
}

LT_DEVICE void sync_warpgroup() {
    lt_named_sync(1 + threadIdx.x / LT_WARPGROUP, LT_WARPGROUP);
}

LT_DEVICE int store_column() {
    return threadIdx.x % LT_WARPGROUP * LT_VEC8;
}

LT_DEVICE float warpgroup_sum(float value, float (&sums)[LT_WARPGROUP_WARPS]) {
    value = lt_warp_sum(value);
    if (threadIdx.x % LT_WARP == 0)
        sums[threadIdx.x % LT_WARPGROUP / LT_WARP] = value;
    sync_warpgroup();
    return sums[0] + sums[1] + sums[2] + sums[3];
}

LT_DEVICE void write_row(const lt_paged_rows &cache, int slot, float (&values)[LT_VEC8],
                         store_memory &memory) {
    int column = store_column(), page = slot >> __ffs(cache.page_size) - 1, row = slot & cache.page_size - 1;
    char *bytes = (char *)lt_paged_row(&cache, page, row);
    if (cache.format == LT_ROWS_PLAIN) {
        if (column < cache.width)
            *(uint4 *)(bytes + 2 * column) = lt_pack_vec8(values);
        return;
    }
    float largest = lt_warp_max(largest_magnitude(values), LT_DS_TILE / LT_VEC8);
    bool tiled = cache.format == LT_ROWS_FP8_DS_MLA, own_scale = cache.format == LT_ROWS_FP8_SCALED;
    int span = lt_scale_span(&cache), scale_index = own_scale ? column / span : 0;
    if (own_scale) {
        memory.tile_largest[column / LT_DS_TILE] = largest;
        sync_warpgroup();
#pragma unroll 1
        for (int at = scale_index * span; at < min((scale_index + 1) * span, cache.width); at += LT_DS_TILE)
            largest = fmaxf(largest, memory.tile_largest[at / LT_DS_TILE]);
    }
    if (column >= cache.width)
        return;
    if (tiled && column >= LT_DS_LATENT) {
        *(uint4 *)(bytes + LT_DS_ROPE_AT + 2 * (column - LT_DS_LATENT)) = lt_pack_vec8(values);
        return;
    }
    float scale = tiled ? lt_ds_tile_scale(largest) : own_scale ? lt_key_scale(largest) : cache.scales.keys;
    if (tiled || own_scale) {
        multiply_vec8(values, inverse_power_of_two(scale));
    } else {
#pragma unroll
        for (float &value : values)
            value /= scale;
    }
    *(uint2 *)(bytes + column) = pack_e4m3_vec8(values);
    if (tiled && column % LT_DS_TILE == 0)
        ((float *)(bytes + LT_DS_SCALES_AT))[column / LT_DS_TILE] = scale;
    if (own_scale && column == scale_index * span)
        lt_row_scales(&cache, page, row)[scale_index] = scale;
}

/* Waits for inputs. */
LT_DEVICE void store_row(const lt_cache_update_args &args, int token, store_memory &memory) {
    const lt_head_transform &transform = args.transform;
    int column = store_column(), pairs = transform.rope_dim / 2;
    int at = column - (transform.rope_first ? 0 : transform.head_dim - transform.rope_dim);
    bool normalized = transform.norm.weight && column < transform.norm_dim;
    bool rotated = at >= 0 && at < transform.rope_dim, interleaved = transform.rope_interleaved;
    lt_vec8 gains = fetch_aligned(transform.norm.weight, true, column, normalized);
    lt_vec8 bias = fetch_aligned(transform.norm_bias, true, column, normalized && transform.norm_bias);
    const float *rotation = transform.rotations + (int64_t)token * transform.rope_dim +
                            (interleaved  ? at / 2
                             : at < pairs ? at
                                          : at - pairs);
    lt_wait_for_inputs();
    int slot = args.slots[token];
    lt_vec8 stored = fetch_aligned(lt_row(args.input, token), false, column, column < transform.head_dim);
    float cosines[LT_VEC8], sines[LT_VEC8], values[LT_VEC8], biases[LT_VEC8];
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++) {
        cosines[i] = rotated ? rotation[interleaved ? i / 2 : i] : 0;
        sines[i] = rotated ? rotation[pairs + (interleaved ? i / 2 : i)] : 0;
    }
    lt_unpack_vec8(stored, LT_BF16, values);
    lt_unpack_vec8(bias, LT_F32, biases);

    if (transform.norm_bias) {
        float sum = 0;
#pragma unroll
        for (float value : values)
            sum += value;
        float mean = warpgroup_sum(normalized ? sum : 0, memory.sums[0]) / transform.norm_dim;
#pragma unroll
        for (float &value : values)
            value -= normalized ? mean : 0;
    }
    float squares = warpgroup_sum(normalized ? sum_of_squares(values) : 0, memory.sums[1]);
    if (normalized)
        apply_norm(values, rsqrtf(squares / transform.norm_dim + transform.norm.epsilon), gains);
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++)
        memory.row[column + i] = values[i] += biases[i];
    sync_warpgroup();
#pragma unroll
    for (int i = 0; i < LT_VEC8 && rotated; i++) {
        bool first = interleaved ? i % 2 == 0 : at < pairs;
        int distance = interleaved ? 1 : pairs;
        float other = memory.row[column + i + (first ? distance : -distance)];
        values[i] = values[i] * cosines[i] + (first ? -other : other) * sines[i];
    }
    if (slot >= 0)
        write_row(args.cache, slot, values, memory);
}

/* The updates of one launch, all of the same tokens. */
struct row_stores {
    int count, rows;
    lt_cache_update_args updates[LT_MAX_FUSED_UPDATES];
};

/* Describes the updates as row stores. False unless all of them can be. */
static bool make_row_stores(const lt_cache_update_args *updates, int count, row_stores &stores) {
    for (stores = {}; stores.count < count; stores.count++) {
        stores.updates[stores.count] = updates[stores.count];
        stores.rows += updates[stores.count].tokens;
        if (!suits_row_store(updates[stores.count]))
            return false;
    }
    return true;
}

/* The work of the `block`th of those that store. `memory` has a store_memory for each of its warpgroups. */
LT_DEVICE void store_rows(const row_stores &stores, int block, void *memory) {
    static_assert(LT_MAX_FUSED_UPDATES == 2);
    int group = threadIdx.x / LT_WARPGROUP, row = block * (blockDim.x / LT_WARPGROUP) + group;
    int tokens = stores.updates[0].tokens;
    if (row < stores.rows)
        store_row(stores.updates[row >= tokens], row >= tokens ? row - tokens : row,
                  ((store_memory *)memory)[group]);
}

#endif
