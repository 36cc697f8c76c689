/* What the kernels of joint attention share: which calls they take, and reading rows in runs of 16 columns.
 */
#ifndef LT_KERNELS_CUDA_ATTENTION_JOINT_ROWS_CUH
#define LT_KERNELS_CUDA_ATTENTION_JOINT_ROWS_CUH

#include "kernels/cuda/narrow.cuh"
#include "kernels/cuda/transpose.cuh"
#include "kernels/inputs.h"
#include "kernels/joint_attention.h"

enum { WIDTH = LT_DS_LATENT, RUN = 16, TILE = 16 /* rows */ };

/* A head's largest score may lag by this power of two, which spares most tiles their rescaling. */
constexpr float SLACK = 8, LOG2_E = 1.44269504f;

/* Calls visit(window's format, compressed format), with both as constants, if they are V4's, V4.1's or bf16
 * and the call suits the kernels. Returns whether it did. */
template <lt_row_format FORMAT> struct lt_format_constant { static constexpr lt_row_format value = FORMAT; };

template <typename Visit> static bool lt_with_joint_formats(const lt_attend_joint_args &args, Visit visit) {
    const lt_attend_paged_args &whole = args.window;
    auto has = [](const lt_paged_rows &cache, lt_row_format format) {
        return !cache.data || (cache.format == format && (format != LT_ROWS_PLAIN || cache.dtype == LT_BF16));
    };
    auto tries = [&](auto window, auto compressed) {
        bool suits = has(whole.cache, window.value) && has(args.compressed, compressed.value);
        if (suits)
            visit(window, compressed);
        return suits;
    };
    return whole.shape.key_dim == WIDTH && whole.queries.dtype == LT_BF16 && lt_rows_aligned(whole.queries) &&
           lt_rows_aligned(whole.output) && args.rope_dim <= LT_DS_ROPE && args.rope_dim % 4 == 0 &&
           (tries(lt_format_constant<LT_ROWS_PLAIN>(), lt_format_constant<LT_ROWS_PLAIN>()) ||
            tries(lt_format_constant<LT_ROWS_MXFP8>(), lt_format_constant<LT_ROWS_NVFP4>()) ||
            tries(lt_format_constant<LT_ROWS_MXFP8_ROPE>(), lt_format_constant<LT_ROWS_MXFP8_ROPE>()));
}

LT_DEVICE lt_visible lt_window_rows(const lt_attend_joint_args &args, int token) {
    const lt_attend_paged_args &whole = args.window;
    return whole.cache.data ? lt_rows_seen(&whole.options, whole.batch.visible, token) : lt_visible{};
}

/* Where a sequence's entries begin, in the page tables of either cache. */
LT_DEVICE int64_t lt_table_start(const lt_attention_batch &batch, int sequence) {
    return (int64_t)batch.batch_slots[sequence] * batch.table_stride;
}

LT_DEVICE int lt_page_shift(const lt_paged_rows &cache) {
    return __ffs(cache.page_size) - 1;
}

/* In units of log 2. Without sinks, one that weighs nothing. */
LT_DEVICE float lt_sink_of(const lt_attend_joint_args &args, int head) {
    return args.sinks && head < args.window.shape.heads ? args.sinks[head] * LOG2_E : -INFINITY;
}

/* What a head's sums are multiplied by, if their weights add up to `total` and a score of `top` has weight 1.
 */
LT_DEVICE float lt_final_share(float top, float total, float sink) {
    return total == 0 ? 0 : __fdividef(1, total + lt_fast_exp2(sink - top));
}

/* The same cache, for the compiler to know its layout. */
template <lt_row_format FORMAT> LT_DEVICE lt_paged_rows lt_with_constant_format(lt_paged_rows cache) {
    cache.format = FORMAT;
    cache.width = WIDTH;
    cache.dtype = FORMAT == LT_ROWS_PLAIN ? LT_BF16 : LT_E4M3;
    return cache;
}

/* A run as it is stored. All zero, it stands for zeros. */
struct lt_stored_run {
    uint4 vectors[2]; /* bf16; or the codes, and then the scale */

    LT_DEVICE bool is_in_bf16(lt_row_format format, int column) {
        return format == LT_ROWS_PLAIN || (format == LT_ROWS_MXFP8_ROPE && column >= WIDTH - LT_DS_ROPE);
    }

    template <lt_row_format FORMAT>
    __device__ __forceinline__ void fetch(lt_paged_rows cache, int slot, int column, bool in_bf16) {
        cache = lt_with_constant_format<FORMAT>(cache);
        int page = slot >> lt_page_shift(cache), row = slot & (cache.page_size - 1);
        const char *bytes = (const char *)lt_paged_row(&cache, page, row);
        int coded = FORMAT == LT_ROWS_PLAIN ? 0 : lt_narrow_codes(&cache);
        if (FORMAT == LT_ROWS_NVFP4) {
            uint2 words = *(const uint2 *)(bytes + column / 2);
            vectors[0].x = words.x, vectors[0].y = words.y;
        } else {
            bytes += in_bf16 ? 2 * column - coded : column;
            vectors[0] = *(const uint4 *)bytes;
        }
        if (in_bf16)
            vectors[1] = ((const uint4 *)bytes)[1];
        else
            vectors[1].x = lt_narrow_scales(&cache, page, row)[(unsigned)column / lt_narrow_group(FORMAT)];
    }

    LT_DEVICE uint32_t word_of(const uint4 &vector, int i) {
        return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
    }

    /* bf16 holds every format's values exactly. The RUN / 2 words pair columns i and i + 4 of each eight. */
    __device__ __forceinline__ void dequantize(lt_row_format format, bool in_bf16, uint32_t *pairs) const {
        if (in_bf16) {
#pragma unroll
            for (int i = 0; i < RUN / 2; i++)
                pairs[i] = __byte_perm(word_of(vectors[i / 4], i % 4 / 2),
                                       word_of(vectors[i / 4], 2 + i % 4 / 2), i % 2 ? 0x7632 : 0x5410);
        } else if (format == LT_ROWS_NVFP4) {
            uint32_t scale = lt_dequantize_e4m3_pair(vectors[1].x * 0x0101, 0);
#pragma unroll
            for (int i = 0; i < RUN / 2; i++)
                pairs[i] = lt_scale_e2m1_pair(word_of(vectors[0], i / 4), i % 4, scale);
        } else {
#pragma unroll
            for (int i = 0; i < RUN / 2; i++) { /* as lt_dequantize_e4m3_pair, but from two words */
                uint32_t halves =
                    lt_select_bytes(word_of(vectors[0], i / 4 * 2), word_of(vectors[0], i / 4 * 2 + 1),
                                    0xc480 + 0x1111 * (i % 4));
                uint32_t codes = lt_multiply_pairs(halves << 4 & 0x87f087f0u, lt_powers_of_two(120, 120));
                pairs[i] = lt_multiply_pairs(codes, lt_e8m0_twice(vectors[1].x));
            }
        }
    }
};

/* How four columns of a token's heads turn. */
struct lt_rotation {
    float2 cosines = {1, 1}, sines = {};

    __device__ lt_rotation(const lt_attend_joint_args &args, int token, int column) {
        int pair = (column - (WIDTH - args.rope_dim)) >> 1;
        if (pair < 0)
            return;
        const float *own = args.rotations + (int64_t)token * args.rope_dim + pair;
        cosines = *(const float2 *)own;
        sines = *(const float2 *)(own + args.rope_dim / 2);
    }

    /* A `direction` of -1 turns them back. */
    __device__ float4 turn(float4 v, float direction) const {
        float first = direction * sines.x, second = direction * sines.y;
        return {v.x * cosines.x - v.y * first, v.y * cosines.x + v.x * first, v.z * cosines.y - v.w * second,
                v.w * cosines.y + v.z * second};
    }
};

/* Turns a run of a query if `turns`, and pairs its columns as a row's. Returns the sum of its squares. */
LT_DEVICE float lt_prepare_query(const lt_attend_joint_args &args, int token, int column, bool turns,
                                 const uint4 (&stored)[2], uint32_t *pairs) {
    float4 fours[4];
    float squares[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 a = lt_unpack_bf16(i % 2 ? stored[i / 2].z : stored[i / 2].x);
        float2 b = lt_unpack_bf16(i % 2 ? stored[i / 2].w : stored[i / 2].y);
        fours[i] = {a.x, a.y, b.x, b.y};
        squares[i] = a.x * a.x + a.y * a.y + b.x * b.x + b.y * b.y;
    }
    if (turns) {
        const lt_rotation rotations[] = {{args, token, column},
                                         {args, token, column + 4},
                                         {args, token, column + 8},
                                         {args, token, column + 12}};
#pragma unroll
        for (int i = 0; i < 4; i++)
            fours[i] = rotations[i].turn(fours[i], 1);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float4 low = fours[2 * i], high = fours[2 * i + 1];
        pairs[4 * i] = lt_pack_bf16(low.x, high.x), pairs[4 * i + 1] = lt_pack_bf16(low.y, high.y);
        pairs[4 * i + 2] = lt_pack_bf16(low.z, high.z), pairs[4 * i + 3] = lt_pack_bf16(low.w, high.w);
    }
    return (squares[0] + squares[1]) + (squares[2] + squares[3]);
}

/* What a head's dot products are multiplied by, for scores in units of log 2. */
LT_DEVICE float lt_score_scale(const lt_attend_joint_args &args, float query_squares) {
    float norm = args.query_epsilon ? rsqrtf(query_squares / WIDTH + args.query_epsilon) : 1;
    return args.window.scale * LOG2_E * norm;
}

/* For the kernels that read a query's rows straight into registers, and multiply 16 rows by 8 heads. */

/* Lane 4g + c has rows g and g + 8 of a tile. One that is absent has the slot of the last row. */
struct lt_tile_slots {
    int slots[2];
    bool present[2];
};

/* A query's rows, as tiles: those of its window, and then the compressed ones. */
struct lt_query_rows {
    lt_visible window, compressed; /* the second counts entries if there is a list */
    const int32_t *window_pages, *compressed_pages, *list = nullptr;
    int window_tiles, tiles;

    LT_DEVICE int tiles_in(lt_visible rows) {
        return (max(rows.end - rows.first, 0) + TILE - 1) / TILE;
    }

    /* Reads only the batch, and so may precede the wait. */
    __device__ lt_query_rows(const lt_attend_joint_args &args, int token) {
        const lt_attention_batch &batch = args.window.batch;
        int64_t table =
            lt_table_start(batch, lt_sequence_of_token(batch.query_starts, batch.sequences, token));
        window = lt_window_rows(args, token);
        compressed = args.visible ? args.visible[token] : lt_visible{};
        window_pages = batch.page_tables + table, compressed_pages = args.page_tables + table;
        window_tiles = tiles_in(window), tiles = window_tiles + tiles_in(compressed);
    }

    __device__ void take_list(const lt_attend_joint_args &args, int token) {
        list = args.slots + (int64_t)token * args.k;
        compressed = {0, args.counts[token]};
        tiles = window_tiles + tiles_in(compressed);
    }

    __device__ const lt_paged_rows &cache_of(const lt_attend_joint_args &args, int tile) const {
        return tile < window_tiles ? args.window.cache : args.compressed;
    }

    __device__ __forceinline__ lt_tile_slots slots_of(const lt_attend_joint_args &args, int tile) const {
        bool in_window = tile < window_tiles;
        int first = in_window ? window.first : compressed.first - window_tiles * TILE;
        int end = in_window ? window.end : compressed.end;
        const int32_t *table = in_window ? window_pages : list ? list : compressed_pages;
        int shift = in_window || !list ? lt_page_shift(cache_of(args, tile)) : 0;
        lt_tile_slots found;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = first + tile * TILE + 8 * half + threadIdx.x % LT_WARP / 4;
            found.present[half] = row < end;
            row = min(row, end - 1);
            found.slots[half] = table[row >> shift] << shift | (row & ((1 << shift) - 1));
        }
        return found;
    }
};

/* The warp's part of the dot products, as lt_mma leaves them. Lane 4g + c has the query of head g. */
template <int PAIRS>
LT_DEVICE float4 lt_score_tile(const uint32_t (&rows)[2][PAIRS], const uint32_t (&query)[PAIRS]) {
    float dots[2][4] = {};
#pragma unroll
    for (int j = 0; j < PAIRS; j += 2)
        lt_mma(dots[j / 2 % 2], {rows[0][j], rows[1][j], rows[0][j + 1], rows[1][j + 1]}, query[j],
               query[j + 1]);
    return {dots[0][0] + dots[1][0], dots[0][1] + dots[1][1], dots[0][2] + dots[1][2],
            dots[0][3] + dots[1][3]};
}

/* A step of the softmax of the lane's two heads, from whole dot products to weights as the second operand of
 * a product. The totals are the lane's. */
template <int COUNT>
LT_DEVICE uint2 lt_weigh_tile(float (&scores)[4], const bool (&present)[2], const float (&scales)[2],
                              float (&tops)[2], float (&totals)[2], float (&sums)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        scores[i] = present[i / 2] ? scores[i] * scales[i % 2] : -INFINITY;
    float largest[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (__any_sync(LT_ALL_LANES, largest[0] > tops[0] + SLACK || largest[1] > tops[1] + SLACK)) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
#pragma unroll
            for (int distance = 4; distance < LT_WARP; distance *= 2)
                largest[i] = fmaxf(largest[i], __shfl_xor_sync(LT_ALL_LANES, largest[i], distance));
            float fade = largest[i] > tops[i] ? lt_fast_exp2(tops[i] - largest[i]) : 1;
            tops[i] = fmaxf(tops[i], largest[i]);
            totals[i] *= fade;
#pragma unroll
            for (auto &four : sums)
                four[i] *= fade, four[2 + i] *= fade;
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        totals[i % 2] += scores[i] = lt_fast_exp2(scores[i] - tops[i % 2]);
    return {lt_transpose(lt_pack_bf16(scores[0], scores[1])),
            lt_transpose(lt_pack_bf16(scores[2], scores[3]))};
}

#endif
