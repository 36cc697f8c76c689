/* Sparse attention for 64 heads a block. One warpgroup scores each tile and takes the softmax, and two each
 * multiply the weights by half of the latents:
 *
 *     loader --loaded--> QK warpgroup --weighed--> PV warpgroups --spent--> loader */
#ifndef LT_KERNELS_CUDA_SM90_SPARSE_WIDE_CUH
#define LT_KERNELS_CUDA_SM90_SPARSE_WIDE_CUH

#include "kernels/cuda/sm90/sparse_plan.cuh"

enum { PV_WARPGROUP_COLUMNS = LATENT / 2 };

/* `exchange[stage]` holds what the sums so far are multiplied by before that stage's tile is added. */
typedef sparse_shared<WIDE_HEADS> wide_shared;

/* Lane i has the slots of keys i and 32 + i. */
LT_DEVICE void mask_skipped(float (&scores)[TILE_KEYS / 2], const int (&slots)[2]) {
    if (__all_sync(LT_ALL_LANES, (slots[0] | slots[1]) >= 0))
        return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned skipped = __ballot_sync(LT_ALL_LANES, slots[half] < 0) >> threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++)
            if (skipped >> (i / 4 * 8 + i % 2) & 1)
                scores[half * TILE_KEYS / 4 + i] = -INFINITY;
    }
}

/* Dividing the last tile's weights and factors by the total leaves the PV warpgroups with the finished
 * output. */
LT_DEVICE void normalise(const results &to, const lt_softmax &softmax, float (&weights)[TILE_KEYS / 2],
                         float (&factors)[2]) {
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float2 finish = softmax.finish(half);
        inverses[half] = finish.x;
        factors[half] *= finish.x;
        if (int head = lt_own_row() + 8 * half; to.lse && head < to.heads && threadIdx.x % 4 == 0)
            to.lse[head] = finish.y;
    }
    lt_scale_rows(weights, inverses);
}

LT_DEVICE void score_item(const sparse_call &call, wide_shared &shared, stage_ring &ring, unsigned item,
                          list_share left) {
    lt_softmax softmax;
    results to = results_of(call, item);
    for (; left.tiles; left.advance(), ring.advance()) {
        float scores[TILE_KEYS / 2], factors[2];
        start_scores(shared, ring, [&](uint64_t queries, uint64_t keys, bool accumulate) {
            lt_wgmma<LT_B_N_BY_K>(scores, queries, keys, accumulate);
        });
        int slots[2] = {left.slot(threadIdx.x % LT_WARP), left.slot(threadIdx.x % LT_WARP + LT_WARP)};
        lt_wgmma_wait<0>();
        lt_pin(scores);
        mask_skipped(scores, slots);
        softmax.weigh(scores, call.score_scale, factors);
        if (left.tiles == 1)
            normalise(to, softmax, scores, factors);
        lt_named_sync(QK_WARPGROUP_BARRIER,
                      LT_WARPGROUP); /* no warp still reads the rotated columns or queries */
        lt_store_weights(weights_address(shared, ring.index) + lt_addressed_row() * LT_LINE_BYTES, scores,
                         shared.exchange[ring.index], factors);
        arrive_as_warp(&shared.weighed[ring.index]);
        prefetch_next_item(call, item, left);
    }
}

LT_DEVICE void add_tile(wide_shared &shared, stage_ring ring, int half,
                        float (&sums)[PV_WARPGROUP_COLUMNS / 2], bool first) {
    lt_wait(&shared.weighed[ring.index], ring.parity);
    const float *own = &shared.exchange[ring.index][lt_own_row()];
    float factors[2] = {own[0], own[8]};
    if (!first && __any_sync(LT_ALL_LANES, factors[0] != 1 || factors[1] != 1))
        lt_scale_rows(sums, factors);
    uint64_t weights = lt_matrix(weights_address(shared, ring.index), LT_ATOM_BYTES);
    uint64_t values = lt_matrix(lt_shared_address(shared.stages[ring.index][half * LATENT_SLABS / 2]),
                                LT_ATOM_BYTES, SLAB_BYTES);
    lt_pin(sums);
    lt_wgmma_begin();
    /* Two products a step, because no instruction may name more registers than a thread starts with. */
    auto &quarters = (float(&)[2][PV_WARPGROUP_COLUMNS / 4]) sums;
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; step++)
#pragma unroll
        for (int i = 0; i < 2; i++)
            lt_wgmma<LT_B_K_BY_N>(quarters[i], lt_matrix_at(weights, 32 * step),
                                  lt_matrix_at(values, 2 * i * SLAB_BYTES + 2 * LT_ATOM_BYTES * step), true);
    lt_wgmma_commit();
    lt_wgmma_wait<0>();
    lt_pin(sums);
    arrive_as_warp(&shared.spent[ring.index]);
}

LT_DEVICE void store_sums(wide_shared &shared, const results &to, int half,
                          const float (&sums)[PV_WARPGROUP_COLUMNS / 2], float factor) {
    constexpr int LINES = PV_WARPGROUP_COLUMNS / LT_LINE_COLUMNS;
    auto &lines = (const float(&)[LINES][LT_LINE_COLUMNS / 2]) sums;
    char *staging = shared.staging[threadIdx.x / LT_WARP % PV_WARPGROUP_WARPS];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        int head = lt_own_row() + 8 * row;
#pragma unroll
        for (int line = 0; line < LINES; line++)
            lt_store_row(to.output + head * LATENT + half * PV_WARPGROUP_COLUMNS + line * LT_LINE_COLUMNS,
                         lines[line], row, factor, head < to.heads, staging);
    }
}

LT_DEVICE void run_pv_warpgroup(const sparse_call &call, wide_shared &shared, int half) {
    stage_ring ring;
    for (item_walk walk; int tiles = walk.share(call).tiles; walk.advance()) {
        float sums[PV_WARPGROUP_COLUMNS / 2] = {};
        results to = results_of(call, walk.item);
        for (int tile = 0; tile < tiles; tile++, ring.advance()) {
            add_tile(shared, ring, half, sums, tile == 0);
        }
        store_sums(shared, to, half, sums, call.output_scale);
    }
}

#endif
