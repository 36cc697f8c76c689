/* A warpgroup that attends to tiles of FP8 rows by itself, for 16 rows of queries. */
#ifndef LT_KERNELS_CUDA_SM90_FP8_NARROW_CUH
#define LT_KERNELS_CUDA_SM90_FP8_NARROW_CUH

#include "kernels/cuda/sm90/fp8_operands.cuh"

enum { NARROW_ROWS = 16, NARROW_BARRIER = 1 };

struct __align__(LT_ATOM_BYTES) narrow_space {
    static constexpr int ROWS = NARROW_ROWS, STAGE_ROWS = ROWS, WARPGROUPS = 1, SPENDERS = LT_WARPGROUP_WARPS;
    char weights[ROWS * LT_LINE_BYTES];
    query_operand<ROWS> queries;
    ratio_table ratios;
    float exchange[LT_WARPGROUP_WARPS][ROWS];
};

/* One split's attention so far. */
template <bool DS_MLA> struct narrow_attention : transposed_sums<NARROW_ROWS> {
    narrow_space &space;

    __device__ explicit narrow_attention(narrow_space &space) : space(space) {}

    /* In powers of two. Each slab is converted while the one before is multiplied. Products start afresh
     * wherever the scale changes. */
    __device__ void score(const fp8_call &call, key_tile<DS_MLA> tile, float (&scores)[COUNT]) const {
        constexpr int SCALE_SLABS = (DS_MLA ? (int)LT_DS_TILE : LATENT) / LT_LINE_COLUMNS;
        float products[COUNT];
        uint32_t words[4][4];
        tile.fetch(words, 0);
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
            uint32_t operands[4][4];
            tile.convert(operands, words, slab);
            pin_operands(operands);
            tile.fetch(words, slab + 1);
            if (slab && slab % SCALE_SLABS == 0) {
                int which = slab / SCALE_SLABS - 1;
                float scales[2] = {tile.scale(call, 0, which), tile.scale(call, 1, which)};
                lt_wgmma_wait<0>();
                lt_pin(products);
#pragma unroll
                for (int i = 0; i < COUNT; i++)
                    scores[i] = which ? fmaf(products[i], scales[i / 2 % 2], scores[i])
                                      : products[i] * scales[i / 2 % 2];
                lt_pin(scores);
            }
            tile.multiply_slab(products, operands, space.queries, slab, slab % SCALE_SLABS);
            lt_wgmma_wait<1>();
        }
        float scales[2] = {DS_MLA ? 1 : tile.scale(call, 0, 1), DS_MLA ? 1 : tile.scale(call, 1, 1)};
        lt_wgmma_wait<0>();
        lt_pin(products);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float2 factors = space.queries.factors[warpgroup_head(head_of(i))];
            scores[i] = fmaf(scores[i], factors.x, products[i] * scales[i / 2 % 2] * factors.y);
        }
    }

    __device__ void weigh(const fp8_call &call, key_tile<DS_MLA> tile, uint32_t present,
                          float (&scores)[COUNT]) {
        key_scales<DS_MLA> scales(call, tile);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            scores[i] += scales.bias(i / 2 % 2, present);
        follow(space.exchange, NARROW_BARRIER, scores, [&](const auto &fades) { scale_sums(fades); });
        scales.store_weights(scores, *this, space.weights, space.ratios);
        lt_named_sync(NARROW_BARRIER, LT_WARPGROUP);
    }

    /* Warp w sums columns 128 w to 128 w + 127, which are one tile of an fp8_ds_mla row. A round is two
     * products over half of the keys. */
    __device__ void add_tile(const char *tile, lt_barrier *spent) {
        constexpr int PITCH = staged_row<DS_MLA>::PITCH, ROUNDS = PRODUCTS;
        int lane = threadIdx.x % LT_WARP, warp = threadIdx.x % LT_WARPGROUP / LT_WARP;
        uint32_t from = lt_shared_address(tile) + lane * PITCH + warp * LT_DS_TILE;
        uint64_t weights = lt_matrix(lt_shared_address(space.weights), LT_ATOM_BYTES);
        uint32_t words[2][4];
        auto fetch = [&](int round) {
#pragma unroll
            for (int which = 0; which < 2 && round < ROUNDS; which++)
                lt_load_matrices_transposed(words[which],
                                            from + round / 4 * 32 * PITCH + round % 4 * 32 + 16 * which);
        };
        uint4 ratios = {};
        fetch(0);
        pin_sums();
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            if (DS_MLA && round % 4 == 0)
                ratios = space.ratios[warp][lane % 4][round / 4];
            uint32_t operands[4][4]; /* [step of 16 keys][which product] */
            convert_values<DS_MLA>(operands[0], operands[2], words[0], ratios);
            convert_values<DS_MLA>(operands[1], operands[3], words[1], ratios);
            pin_operands(operands);
            fetch(round + 1);
            lt_wgmma_begin();
#pragma unroll
            for (int i = 0; i < 4; i++)
                multiply<false>(sums[round % 4 * 2 + i % 2], operands[i],
                                lt_matrix_at(weights, round / 4 * 64 + i / 2 * 32), true);
            lt_wgmma_commit();
            lt_wgmma_wait<1>();
        }
        if (lt_elect())
            lt_arrive(spent);
        lt_wgmma_wait<0>();
        pin_sums();
    }

    __device__ void store(const fp8_call &call, const split &own) {
        float inverses[OWN_HEADS];
        finish(space.exchange, NARROW_BARRIER, lse_of(call, own), own.rows, BOOST, inverses);
        int column = threadIdx.x % LT_WARPGROUP / LT_WARP * LT_DS_TILE + threadIdx.x % LT_WARP / 4 * 2;
#pragma unroll
        for (int head = 0; head < OWN_HEADS; head++) {
            int i = head / 2 * 4 + head % 2;
            if (warpgroup_head(head) >= own.rows)
                continue;
            lt_bf16 *to = output_of(call, own, warpgroup_head(head)) + column;
            float factor = inverses[head] * OUTPUT_FACTOR<DS_MLA>;
#pragma unroll
            for (int product = 0; product < PRODUCTS; product++)
                __stcg((uint32_t *)(to + 16 * product),
                       lt_pack_bf16(sums[product][i] * factor, sums[product][i + 2] * factor));
        }
    }
};

template <bool DS_MLA>
LT_DEVICE void run_narrow_warpgroup(const fp8_call &call, fp8_shared<DS_MLA, narrow_space> &shared) {
    const query_operand<NARROW_ROWS> &queries = shared.space.queries;
    for (stage_ring ring;;) {
        lt_wait(&shared.loaded[ring.index], ring.parity);
        split own = shared.splits[ring.index];
        int tiles = lt_uniform(own.tiles);
        if (!tiles)
            return;
        take_queries<fp8_shared<DS_MLA, narrow_space>>(call, shared.stages[ring.index], shared.space.queries,
                                                       0);
        lt_arrive_as_warp(&shared.spent[ring.index]);
        ring.advance(call);
        lt_named_sync(NARROW_BARRIER, LT_WARPGROUP);
        lt_visible seen_by_all = {lt_uniform(queries.visible[own.rows - 1].first),
                                  lt_uniform(queries.visible[0].end)};
        narrow_attention<DS_MLA> attention(shared.space);
#pragma unroll 1
        for (int position = lt_uniform(own.position); tiles; tiles--, position += TILE_KEYS) {
            key_tile<DS_MLA> tile = {shared.stages[ring.index]};
            float scores[NARROW_ROWS / 2];
            lt_wait(&shared.loaded[ring.index], ring.parity);
            attention.score(call, tile, scores);
            if (position < seen_by_all.first || position > seen_by_all.end - TILE_KEYS)
                mask_scores(scores, queries, position);
            attention.weigh(call, tile, shared.present[ring.index][threadIdx.x % LT_WARPGROUP / LT_WARP],
                            scores);
            attention.add_tile(tile.rows, &shared.spent[ring.index]);
            ring.advance(call);
        }
        attention.store(call, own);
    }
}

#endif
