/* What the kernels of joint attention share: which calls they take, and reading rows in runs of 16 columns.
 */
#ifndef LT_KERNELS_CUDA_ATTENTION_JOINT_ROWS_CUH
#define LT_KERNELS_CUDA_ATTENTION_JOINT_ROWS_CUH

#include "kernels/cuda/narrow.cuh"
#include "kernels/inputs.h"
#include "kernels/joint_attention.h"

enum { WIDTH = LT_DS_LATENT, RUN = 16 };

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

/* A run as it is stored. All zero, it stands for zeros. */
struct lt_stored_run {
    uint4 vectors[2]; /* bf16; or the codes, and then the scale */

    LT_DEVICE bool is_in_bf16(lt_row_format format, int column) {
        return format == LT_ROWS_PLAIN || (format == LT_ROWS_MXFP8_ROPE && column >= WIDTH - LT_DS_ROPE);
    }

    template <lt_row_format FORMAT>
    __device__ __forceinline__ void fetch(lt_paged_rows cache, int slot, int column, bool in_bf16) {
        cache.format = FORMAT;
        cache.width = WIDTH;
        cache.dtype = FORMAT == LT_ROWS_PLAIN ? LT_BF16 : LT_E4M3;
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

/* Turns eight columns of a query if `turns`, and pairs them as rows are. Adds their squares to `squares`. */
LT_DEVICE uint4 lt_prepare_query(const lt_attend_joint_args &args, int token, int column, bool turns,
                                 uint4 stored, float &squares) {
    float2 a = lt_unpack_bf16(stored.x), b = lt_unpack_bf16(stored.y), c = lt_unpack_bf16(stored.z),
           d = lt_unpack_bf16(stored.w);
    float4 low = {a.x, a.y, b.x, b.y}, high = {c.x, c.y, d.x, d.y};
    squares +=
        (a.x * a.x + a.y * a.y + b.x * b.x + b.y * b.y) + (c.x * c.x + c.y * c.y + d.x * d.x + d.y * d.y);
    if (turns) {
        low = lt_rotation(args, token, column).turn(low, 1);
        high = lt_rotation(args, token, column + 4).turn(high, 1);
    }
    return {lt_pack_bf16(low.x, high.x), lt_pack_bf16(low.y, high.y), lt_pack_bf16(low.z, high.z),
            lt_pack_bf16(low.w, high.w)};
}

/* What a head's dot products are multiplied by, for scores in units of log 2. */
LT_DEVICE float lt_score_scale(const lt_attend_joint_args &args, float query_squares) {
    float norm = args.query_epsilon ? rsqrtf(query_squares / WIDTH + args.query_epsilon) : 1;
    return args.window.scale * LOG2_E * norm;
}

#endif
