/* Sparse attention for 16 or 32 heads a block. A product of wgmma has 64 rows, so here everything is
 * transposed: keys and latent columns are the rows, and the heads are the columns. One warpgroup does it all.
 *
 * Element i of a thread's results is in row (i / 2) % 2 of its two, and belongs to its head head_of(i). */
#ifndef LT_KERNELS_CUDA_SM90_SPARSE_NARROW_CUH
#define LT_KERNELS_CUDA_SM90_SPARSE_NARROW_CUH

#include "kernels/cuda/sm90/sparse_plan.cuh"

#define LT_OPERANDS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LT_OPERANDS_16 LT_OPERANDS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"

/* sums[64][n] = a * b, plus sums if `accumulate`, for b stored as [n][16]. `a` is stored as [64][16], or as
 * [16][64] if `transposed`. */
template <bool transposed, int count>
LT_DEVICE void narrow_wgmma(float (&sums)[count], uint64_t a, uint64_t b, bool accumulate) {
    static_assert(count == 8 || count == 16);
    if constexpr (count == 8)
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %8, 0; wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
            "{" LT_OPERANDS_8 "}, %9, %10, p, 1, 1, %11, 0; }"
            : LT_SUMS_4(0), LT_SUMS_4(4)
            : "r"((int)accumulate), "l"(a), "l"(b), "n"((int)transposed));
    else
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %16, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
            "{" LT_OPERANDS_16 "}, %17, %18, p, 1, 1, %19, 0; }"
            : LT_SUMS_16(0)
            : "r"((int)accumulate), "l"(a), "l"(b), "n"((int)transposed));
}

LT_DEVICE constexpr int head_of(int element) {
    return element / 4 * 2 + element % 2;
}

/* Among the block's heads, this thread's head `own`. */
LT_DEVICE int block_head(int own) {
    return own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2;
}

/* Stores results as bf16, with a line for each head. `place(head, byte)` is an address in such a line. */
template <int count, typename Place>
LT_DEVICE void store_by_heads(const float (&results)[count], Place place) {
    int lane = threadIdx.x % LT_WARP, row = threadIdx.x / LT_WARP * 16 + (lane & 8);
#pragma unroll
    for (int step = 0; step < count / 8; step++) {
        uint32_t packed[4];
        lt_pack_weights(packed, results, step);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         place(16 * step + lane / 16 * 8 + lane % 8, row * sizeof(lt_bf16))),
                     "r"(packed[0]), "r"(packed[1]), "r"(packed[2]), "r"(packed[3])
                     : "memory");
    }
}

/* A barrier of the warpgroup that tells whether any thread's `condition` holds. */
LT_DEVICE bool warpgroup_any(bool condition) {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"((int)condition), "n"((int)QK_WARPGROUP_BARRIER), "n"((int)LT_WARPGROUP)
                 : "memory");
    return any;
}

/* Combines each head's values over the warpgroup. Another barrier must come before the next call. */
template <int heads, typename Combine>
LT_DEVICE void reduce_by_heads(sparse_shared<heads> &shared, float (&values)[heads / 4], Combine combine) {
#pragma unroll
    for (int own = 0; own < heads / 4; own++) {
#pragma unroll
        for (int distance = 4; distance < LT_WARP; distance *= 2)
            values[own] = combine(values[own], __shfl_xor_sync(LT_ALL_LANES, values[own], distance));
        if (threadIdx.x % LT_WARP < 4)
            shared.exchange[threadIdx.x / LT_WARP][block_head(own)] = values[own];
    }
    lt_named_sync(QK_WARPGROUP_BARRIER, LT_WARPGROUP);
#pragma unroll
    for (int own = 0; own < heads / 4; own++) {
        int head = block_head(own);
        values[own] = combine(combine(shared.exchange[0][head], shared.exchange[1][head]),
                              combine(shared.exchange[2][head], shared.exchange[3][head]));
    }
}

/* One item's attention so far. As in lt_softmax, a weight is 2^(score - base), and the bases seldom move. */
template <int heads> struct narrow_attention {
    static constexpr int OWN_HEADS = heads / 4, COUNT = heads / 2;
    float sums[LATENT_SLABS][COUNT] = {};
    float base[OWN_HEADS], total[OWN_HEADS] = {};

    __device__ narrow_attention() {
#pragma unroll
        for (float &own : base)
            own = LT_NO_SCORE;
    }

    __device__ void scale_sums(const float (&factors)[OWN_HEADS]) {
#pragma unroll
        for (int i = 0; i < LATENT_SLABS * COUNT; i++)
            sums[i / COUNT][i % COUNT] *= factors[head_of(i % COUNT)];
    }

    __device__ void move_bases(sparse_shared<heads> &shared, const float (&scores)[COUNT]) {
        float largest[OWN_HEADS], factors[OWN_HEADS];
#pragma unroll
        for (int own = 0; own < OWN_HEADS; own++) {
            int first = own / 2 * 4 + own % 2;
            largest[own] = fmaxf(base[own], fmaxf(scores[first], scores[first + 2]));
        }
        reduce_by_heads(shared, largest, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
        for (int own = 0; own < OWN_HEADS; own++) {
            factors[own] = lt_fast_exp2(base[own] - largest[own]);
            total[own] *= factors[own];
            base[own] = largest[own];
        }
        scale_sums(factors);
    }

    /* Turns products into weights. On return no warp still reads the tile's rotated columns. */
    __device__ void weigh(sparse_shared<heads> &shared, float (&scores)[COUNT], float scale,
                          const int (&slots)[2]) {
        bool ahead = false;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scores[i] = slots[i / 2 % 2] < 0 ? -INFINITY : scores[i] * scale;
            ahead |= scores[i] > base[head_of(i)] + 8;
        }
        if (warpgroup_any(ahead))
            move_bases(shared, scores);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scores[i] = lt_fast_exp2(scores[i] - base[head_of(i)]);
            total[head_of(i)] += scores[i];
        }
    }

    __device__ void pin_sums() {
#pragma unroll
        for (auto &slab : sums)
            lt_pin(slab);
    }

    __device__ void add_tile(sparse_shared<heads> &shared, int stage, const float (&weights)[COUNT]) {
        uint32_t at = weights_address(shared, stage);
        store_by_heads(weights,
                       [=](int head, int byte) { return lt_swizzle(at + head * LT_LINE_BYTES + byte); });
        lt_fence_async();
        lt_named_sync(QK_WARPGROUP_BARRIER, LT_WARPGROUP);
        uint64_t values = lt_matrix(lt_shared_address(shared.stages[stage]), LT_ATOM_BYTES, SLAB_BYTES);
        pin_sums();
        lt_wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16; step++)
#pragma unroll
            for (int slab = 0; slab < LATENT_SLABS; slab++)
                narrow_wgmma<true>(sums[slab],
                                   lt_matrix_at(values, slab * SLAB_BYTES + 2 * LT_ATOM_BYTES * step),
                                   lt_matrix_at(lt_matrix(at, LT_ATOM_BYTES), 32 * step), true);
        lt_wgmma_commit();
        lt_wgmma_wait<0>();
        pin_sums();
    }

    __device__ void normalise(sparse_shared<heads> &shared, const results &to, float scale) {
        reduce_by_heads(shared, total, [](float a, float b) { return a + b; });
        float factors[OWN_HEADS];
#pragma unroll
        for (int own = 0; own < OWN_HEADS; own++) {
            factors[own] = total[own] == 0 ? 0 : __fdividef(scale, total[own]);
            if (to.lse && threadIdx.x < 4 && block_head(own) < to.heads)
                to.lse[block_head(own)] = (base[own] + __log2f(total[own])) * LT_LN_2;
        }
        scale_sums(factors);
    }

    /* The output is transposed where the queries were, in lines that are padded to differ in their banks. */
    __device__ void store(sparse_shared<heads> &shared, const results &to) const {
        constexpr int LINE_VECTORS = LATENT * sizeof(lt_bf16) / sizeof(uint4);
        auto lines = (uint4(*)[LINE_VECTORS + 1]) shared.queries;
#pragma unroll
        for (int slab = 0; slab < LATENT_SLABS; slab++)
            store_by_heads(sums[slab], [=](int head, int byte) {
                return lt_shared_address(lines[head]) + slab * LT_LINE_BYTES + byte;
            });
        lt_named_sync(QK_WARPGROUP_BARRIER, LT_WARPGROUP);
#pragma unroll 8
        for (unsigned vector = threadIdx.x; vector < heads * LINE_VECTORS; vector += LT_WARPGROUP)
            if (vector < to.heads * LINE_VECTORS)
                ((uint4 *)to.output)[vector] = lines[vector / LINE_VECTORS][vector % LINE_VECTORS];
        lt_fence_async();
        lt_named_sync(QK_WARPGROUP_BARRIER, LT_WARPGROUP);
    }
};

/* Called by the block's first warpgroup. */
template <int heads>
LT_DEVICE void score_item(const sparse_call &call, sparse_shared<heads> &shared, stage_ring &ring,
                          unsigned item, list_share left) {
    narrow_attention<heads> attention;
    results to = results_of(call, item);
    for (; left.tiles; left.advance(), ring.advance()) {
        float scores[heads / 2];
        start_scores(shared, ring, [&](uint64_t queries, uint64_t keys, bool accumulate) {
            narrow_wgmma<false>(scores, keys, queries, accumulate);
        });
        int slots[2] = {left.slot(lt_own_row()), left.slot(lt_own_row() + 8)};
        lt_wgmma_wait<0>();
        lt_pin(scores);
        attention.weigh(shared, scores, call.score_scale, slots);
        attention.add_tile(shared, ring.index, scores);
        arrive_as_warp(&shared.spent[ring.index]);
        prefetch_next_item(call, item, left);
    }
    attention.normalise(shared, to, call.output_scale);
    attention.store(shared, to);
}

#endif
