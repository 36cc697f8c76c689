/* The operands of attention over FP8 rows.
 *
 * In the transposed products the cache's rows are the `a` operand, which may come from registers. So they go
 * from the stage straight to the tensor cores, as fp16: one instruction converts a pair exactly. Their scales
 * are applied to the scores and the weights instead. Queries and weights are brought into the range of fp16
 * by powers of two, so rows may have any magnitude. */
#ifndef LT_KERNELS_CUDA_SM90_FP8_OPERANDS_CUH
#define LT_KERNELS_CUDA_SM90_FP8_OPERANDS_CUH

#include "kernels/cuda/sm90/fp8_loader.cuh"
#include "kernels/cuda/sm90/transposed.cuh"

/* Weights, and the ratios of a row's scales, are 2^this larger than their nominal values of 2^8 and 1 at
 * most, to use the top of the range of fp16. */
constexpr int BOOST = 7;

#define REGISTER_WGMMA(type)                                                                          \
    if constexpr (count == 8)                                                                         \
        asm volatile(                                                                                 \
            "{ .reg .pred p; setp.ne.b32 p, %8, 0; wgmma.mma_async.sync.aligned.m64n16k16.f32." type  \
            " {%0, %1, %2, %3, %4, %5, %6, %7}, {%9, %10, %11, %12}, %13, p, 1, 1, 0; }"              \
            : LT_SUMS_4(0), LT_SUMS_4(4)                                                              \
            : "r"((int)accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));              \
    else                                                                                              \
        asm volatile(                                                                                 \
            "{ .reg .pred p; setp.ne.b32 p, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." type \
            " {" LT_OPERANDS_32 "}, {%33, %34, %35, %36}, %37, p, 1, 1, 0; }"                         \
            : LT_SUMS_32                                                                              \
            : "r"((int)accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

/* sums[64][n] = a * b, plus sums if `accumulate`, for b stored as [n][16], in fp16 or bf16. */
template <bool bf16, int count>
LT_DEVICE void multiply(float (&sums)[count], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    static_assert(count == 8 || count == 32);
    if constexpr (bf16) {
        REGISTER_WGMMA("bf16.bf16");
    } else {
        REGISTER_WGMMA("f16.f16");
    }
}

/* Four e4m3 as two pairs of fp16. */
LT_DEVICE void dequantize_word(uint32_t bytes, uint32_t &low, uint32_t &high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(low), "=r"(high)
        : "r"(bytes));
}

LT_DEVICE uint32_t pack_f16(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

LT_DEVICE uint32_t multiply_f16(uint32_t a, uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

/* The low or the high fp16 of a pair, twice. A multiplication selects that at no cost. */
LT_DEVICE uint32_t repeat_half(uint32_t pair, bool high) {
    if (high)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    else
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
}

LT_DEVICE float power_of_two(int exponent) {
    return __int_as_float((exponent + 127) << 23);
}

/* Keeps the compiler from preparing operands after lt_wgmma_begin. */
template <int count> LT_DEVICE void pin_operands(uint32_t (&operands)[count][4]) {
#pragma unroll
    for (int i = 0; i < 4 * count; i++)
        asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

/* Queries. */

/* A warpgroup's queries, as the `b` operand of the scores. */
template <int ROWS> struct query_operand {
    char slabs[SLABS][ROWS * LT_LINE_BYTES];
    float2 factors[ROWS]; /* from the products with a query's latent and rotated columns to its score */
    lt_visible visible[ROWS];
};

/* Sixteen columns of a query. */
struct query_step {
    uint4 halves[2];

    __device__ uint32_t largest_bits(uint32_t largest) const {
#pragma unroll
        for (uint4 half : halves)
#pragma unroll
            for (uint32_t pair : {half.x, half.y, half.z, half.w})
                asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair));
        return largest & 0x7fff7fff;
    }

    /* A lane's word of a key holds four neighbouring columns, where an operand has two and, eight further,
     * two more. So the query's columns are permuted to match. */
    __device__ void store(uint32_t to, float factor) const {
        auto convert = [=](uint32_t pair) {
            float2 values = lt_unpack_bf16(lt_scale_bf16_pair(pair, factor));
            return pack_f16(values.x, values.y);
        };
        store_vector(
            to, {convert(halves[0].x), convert(halves[0].z), convert(halves[1].x), convert(halves[1].z)});
        store_vector(to ^ 16, {convert(halves[0].y), convert(halves[0].w), convert(halves[1].y),
                               convert(halves[1].w)});
    }

    static __device__ void store_vector(uint32_t to, uint4 vector) {
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(vector.x), "r"(vector.y),
                     "r"(vector.z), "r"(vector.w)
                     : "memory");
    }
};

/* The exponent that takes the largest of eight lanes' pairs of bf16 to between 2^14 and 2^15. */
LT_DEVICE int exponent_to_fit(uint32_t largest) {
    largest = max(largest >> 16, largest & 0xffff);
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
        largest = max(largest, __shfl_xor_sync(LT_ALL_LANES, largest, distance));
    return min(14 + 127 - (int)(largest >> 7), 100);
}

/* Turns a stage of queries into the rows of `space` from `first` on. Eight lanes share a query. */
template <typename Shared, int ROWS>
LT_DEVICE void take_queries(const fp8_call &call, const char *stage, query_operand<ROWS> &space, int first) {
    constexpr int STEPS = LATENT / 16 / 8, SLAB_BYTES = sizeof space.slabs[0];
    int lane = threadIdx.x % 8;
#pragma unroll 1
    for (int row = first + threadIdx.x % LT_WARPGROUP / 8; row < first + Shared::STAGE_ROWS;
         row += LT_WARPGROUP / 8) {
        const staged_query &from = ((const staged_query *)stage)[row - first];
        const query_step *steps = (const query_step *)from.vectors;
        uint32_t line = lt_shared_address(space.slabs) + row * LT_LINE_BYTES;
        uint32_t to = lt_swizzle(line + lane % 4 * 32), largest = 0;
        query_step latent[STEPS];
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            largest = (latent[i] = steps[8 * i + lane]).largest_bits(largest);
        int exponent = exponent_to_fit(largest), rope_exponent = 0;
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            latent[i].store(to + (2 * i + lane / 4) * SLAB_BYTES, power_of_two(exponent));
        if constexpr (Shared::DS_MLA) { /* its rotated columns are bf16 */
            query_step::store_vector(lt_swizzle(line + 16 * lane) + (SLABS - 1) * SLAB_BYTES,
                                     from.vectors[LATENT / VECTOR + lane]);
        } else {
            query_step rope = steps[LATENT / 16 + lane % 4];
            rope_exponent = exponent_to_fit(rope.largest_bits(0));
            if (lane < 4)
                rope.store(to + (SLABS - 1) * SLAB_BYTES, power_of_two(rope_exponent));
        }
        if (lane == 0) {
            space.factors[row] = {call.scale * power_of_two(-exponent),
                                  call.scale * power_of_two(-rope_exponent)};
            lt_visible visible = call.lists ? lt_visible{0, INT32_MAX} : from.visible;
            space.visible[row] = {max(visible.first, call.first_rows ? from.first_row : 0), visible.end};
        }
    }
    lt_fence_async();
}

/* Keys. A lane scores two of each tile: lt_own_row() and the eighth after. */

template <bool DS_MLA> struct key_tile {
    typedef staged_row<DS_MLA> row;
    const char *rows;

    /* Scale `which` of the lane's first or second key. Unless DS_MLA, they are the latent's and the rotated
     * columns'. */
    __device__ float scale(const fp8_call &call, int key, int which) const {
        if (!DS_MLA && call.cache.format == LT_ROWS_FP8)
            return call.cache.scales.keys;
        return ((const float *)(rows + (lt_own_row() + 8 * key) * row::PITCH + row::SCALES_AT))[which];
    }

    /* 64 columns of the warp's 16 keys, as stored. Only bf16 columns fill all the words. */
    __device__ void fetch(uint32_t (&words)[4][4], int slab) const {
        uint32_t from = lt_shared_address(rows) + lt_addressed_row() * row::PITCH + lt_addressed_byte();
        bool bf16 = DS_MLA && slab == SLABS - 1;
#pragma unroll
        for (int i = 0; i < (bf16 ? 4 : slab < SLABS ? 2 : 0); i++)
            lt_load_matrices(words[i], from + (bf16 ? row::ROPE_AT : slab * LT_LINE_COLUMNS) + 32 * i);
    }

    static __device__ void convert(uint32_t (&operands)[4][4], const uint32_t (&words)[4][4], int slab) {
        if (DS_MLA && slab == SLABS - 1) {
            memcpy(operands, words, sizeof words);
            return;
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            dequantize_word(words[i / 4][i % 4], operands[i / 2][i % 2], operands[i / 2][2 + i % 2]);
    }

    /* Starts the products of a converted slab with the queries. */
    template <int COUNT>
    static __device__ void multiply_slab(float (&products)[COUNT], const uint32_t (&operands)[4][4],
                                         const query_operand<2 * COUNT> &queries, int slab, bool accumulate) {
        uint64_t slabs = lt_matrix(lt_shared_address(queries.slabs), LT_ATOM_BYTES);
        lt_wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint64_t b = lt_matrix_at(slabs, slab * sizeof queries.slabs[0] + 32 * step);
            if (DS_MLA && slab == SLABS - 1)
                multiply<true>(products, operands[step], b, step || accumulate);
            else
                multiply<false>(products, operands[step], b, step || accumulate);
        }
        lt_wgmma_commit();
    }
};

/* Sets the scores that a row does not see to -inf. The tile starts at `position`. */
template <int COUNT>
LT_DEVICE void mask_scores(float (&scores)[COUNT], const query_operand<2 * COUNT> &queries, int position) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        lt_visible seen = queries.visible[warpgroup_head(head_of(i))];
        int key = position + lt_own_row() + i / 2 % 2 * 8;
        if (key < seen.first || key >= seen.end)
            scores[i] = -INFINITY;
    }
}

/* Weights. */

/* [tile of the latent][lane % 4][half of the keys]: for 8 keys, key_scales::boosted_ratios of that tile. */
typedef uint4 ratio_table[LATENT / LT_DS_TILE][4][2];

/* The scales of the latents of a lane's two keys, each as a ratio times a power of two. With DS_MLA a key has
 * one power for all its tiles, and lane l has the ratio of tile l % 4. */
template <bool DS_MLA> struct key_scales {
    int exponents[2];
    float ratios[2];

    __device__ key_scales(const fp8_call &call, key_tile<DS_MLA> tile) {
#pragma unroll
        for (int key = 0; key < 2; key++) {
            float scale = tile.scale(call, key, DS_MLA ? threadIdx.x % 4 : 0);
            float largest = DS_MLA ? lt_warp_max(fabsf(scale), 4) : fabsf(scale);
            exponents[key] = min(max(((__float_as_int(largest) + 0x7fffff) >> 23) - 127, -80), 100);
            ratios[key] = scale * power_of_two(-exponents[key]);
        }
    }

    __device__ uint32_t boosted_ratios() const {
        return pack_f16(ratios[0] * (1 << BOOST), ratios[1] * (1 << BOOST));
    }

    /* What is added to a key's scores, so that its weights take its power of two along. The bases follow
     * those sums, so the weights that matter are normal in fp16. `present` has a bit for each of the warp's
     * keys. */
    __device__ float bias(int key, uint32_t present) const {
        return present >> (threadIdx.x % LT_WARP / 4 + 8 * key) & 1 ? (float)exponents[key] : -INFINITY;
    }

    /* Turns biased scores into weights, and stores those as the `b` operand of the sums. */
    template <int COUNT>
    __device__ void store_weights(float (&scores)[COUNT], transposed_softmax<2 * COUNT> &softmax,
                                  char *weights, ratio_table &table) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scores[i] = lt_fast_exp2(scores[i] - (softmax.base[head_of(i)] - BOOST));
            softmax.total[head_of(i)] += scores[i] * power_of_two(-exponents[i / 2 % 2]);
            scores[i] *= DS_MLA ? 1 : ratios[i / 2 % 2];
        }
#pragma unroll
        for (int step = 0; step < COUNT / 8; step++) {
            uint32_t packed[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                packed[i] = pack_f16(scores[8 * step + 2 * i], scores[8 * step + 2 * i + 1]);
            store_by_heads(packed, step, [=](int head, int byte) {
                return lt_swizzle(lt_shared_address(weights) + head * LT_LINE_BYTES + byte);
            });
        }
        if constexpr (DS_MLA) {
            int key = lt_own_row();
            uint16_t *to = (uint16_t *)table[threadIdx.x % 4][key % 8 / 2] + key / 8 * 2 + key % 2;
            to[0] = (uint16_t)boosted_ratios();
            to[2] = (uint16_t)(boosted_ratios() >> 16);
        }
        lt_fence_async();
    }
};

/* Values. */

/* The factor from the sums to the output, once the totals have divided them. */
template <bool DS_MLA> constexpr float OUTPUT_FACTOR = DS_MLA ? 1.0f / (1 << BOOST) : 1;

/* `words` is 16 columns of 32 keys, from lt_load_matrices_transposed. They become the operands of two steps,
 * with the even columns in the warp's rows 0 to 7 and the odd ones below. */
template <bool DS_MLA>
LT_DEVICE void convert_values(uint32_t (&first)[4], uint32_t (&second)[4], const uint32_t (&words)[4],
                              uint4 four) {
    const uint32_t ratios[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int keys = 0; keys < 4; keys++) { /* in eights */
        uint32_t *pairs = (keys < 2 ? first : second) + keys % 2 * 2;
        dequantize_word(__byte_perm(words[keys], 0, 0x3120), pairs[0], pairs[1]);
        if constexpr (DS_MLA) {
            pairs[0] = multiply_f16(pairs[0], ratios[keys]);
            pairs[1] = multiply_f16(pairs[1], ratios[keys]);
        }
    }
}

/* Where a split's LSEs go, or NULL. */
LT_DEVICE float *lse_of(const fp8_call &call, const split &own) {
    if (own.kind != WHOLE)
        return call.partials[block_index()][own.kind].lse;
    return call.lse ? call.lse + own.first_row : NULL;
}

LT_DEVICE lt_bf16 *output_of(const fp8_call &call, const split &own, int row) {
    return own.kind == WHOLE ? output_row(call, own.first_row + row)
                             : call.partials[block_index()][own.kind].output[row];
}

#endif
