/* The two warpgroups that each multiply a tile's weights by half of its latents, and write the output. Their
 * last warp is also the loader. */
#ifndef LT_KERNELS_CUDA_SM90_PAGED_PV_CUH
#define LT_KERNELS_CUDA_SM90_PAGED_PV_CUH

#include "kernels/cuda/sm90/paged_loader.cuh"

enum {
    PV_WARPGROUP_WARPS = 2 * LT_WARPGROUP_WARPS,
    LOADER_WARP = PV_WARPGROUP_WARPS - 1,
    PV_WARPGROUP_COLUMNS = LATENT / 2,
    PV_WARPGROUP_LINES = PV_WARPGROUP_COLUMNS / LT_LINE_COLUMNS,
    PV_WARPGROUP_BYTES = PV_WARPGROUP_LINES * LT_ATOM_BYTES, /* of an atom row */
    PV_WARPGROUP_BARRIER = 2,
};

/* Rows past a sequence's end may hold NaN, which a weight of zero would not remove. The QK warpgroup may be
 * reading them meanwhile, but it masks their scores. */
LT_DEVICE void clear_past_end(paged_shared &shared, int stage, int warp, const split &own) {
    unsigned keys = lt_uniform(own.length - own.position - (own.tiles - 1) * TILE_KEYS);
    if (keys >= TILE_KEYS)
        return;
    int lane = threadIdx.x % LT_WARP, line = warp / LT_WARPGROUP_WARPS * PV_WARPGROUP_LINES + lane / 8;
    char *column = shared.stages[stage] + line * LT_ATOM_BYTES + lane % 8 * sizeof(uint4);
#pragma unroll 1
    for (unsigned key = keys + warp % LT_WARPGROUP_WARPS; key < TILE_KEYS; key += LT_WARPGROUP_WARPS)
        *(uint4 *)(column + key / LT_ATOM_ROWS * ATOM_ROW_BYTES + key % LT_ATOM_ROWS * LT_LINE_BYTES) = {};
    lt_fence_async();
    lt_named_sync(PV_WARPGROUP_BARRIER, PV_WARPGROUP_WARPS * LT_WARP);
}

LT_DEVICE void add_tile(paged_shared &shared, int stage, int half, float (&sums)[PV_WARPGROUP_COLUMNS / 2],
                        bool first) {
    float factors[2] = {shared.factors[stage][lt_own_row()], shared.factors[stage][lt_own_row() + 8]};
    if (!first && __any_sync(LT_ALL_LANES, factors[0] != 1 || factors[1] != 1))
        lt_scale_rows(sums, factors);
    uint32_t tile = stage_address(shared, stage);
    uint64_t weights = lt_matrix(tile + ROPE_OFFSET, ATOM_ROW_BYTES);
    uint64_t values = lt_matrix(tile + half * PV_WARPGROUP_BYTES, ATOM_ROW_BYTES, LT_ATOM_BYTES);
    lt_pin(sums);
    lt_wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; step++)
        lt_wgmma<LT_B_K_BY_N>(sums, lt_matrix_at(weights, 32 * step),
                              lt_matrix_at(values, 2 * ATOM_ROW_BYTES * step), true);
    lt_wgmma_commit();
    lt_wgmma_wait<0>();
    lt_pin(sums);
}

/* Each warp stages its rows in the latents that its warpgroup has just used. */
LT_DEVICE void store_split(const paged_call &call, paged_shared &shared, int stage, int warp,
                           const split &own, const float (&sums)[PV_WARPGROUP_COLUMNS / 2]) {
    int half = warp / LT_WARPGROUP_WARPS, first_row = warp % LT_WARPGROUP_WARPS * 16;
    char *staging =
        shared.stages[stage] + first_row / LT_ATOM_ROWS * ATOM_ROW_BYTES + half * PV_WARPGROUP_BYTES;
    lt_named_sync(PV_WARPGROUP_BARRIER, PV_WARPGROUP_WARPS * LT_WARP);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (first_row + 8 * i >= own.rows)
            break;
        int row = lt_own_row() + 8 * i;
        lt_bf16 *output = own.kind == WHOLE ? output_row(call, own.first_row + row)
                                            : call.partials[block_index()][own.kind].output[row];
        lt_store_row(output + half * PV_WARPGROUP_COLUMNS, sums, i, 1, row < own.rows,
                     staging + i * ATOM_ROW_BYTES);
    }
    lt_fence_async();
    __syncwarp();
}

/* The loader waits here even with nothing left to load, so no block ends while its pair may signal it. */
LT_DEVICE void recycle_stage(const paged_call &call, paged_shared &shared, const stage_ring &ring, int warp,
                             int *page) {
    lt_barrier *spent = &shared.spent[ring.index];
    if (lt_elect()) {
        lt_arrive(spent);
        if (call.paired)
            lt_arrive_at_rank(spent, blockIdx.x % 2 ^ 1);
    }
    if (warp == LOADER_WARP) {
        lt_wait(spent, ring.parity);
        fill_stage(call, shared, ring.index, page);
    }
}

/* Step 0 of a split is its queries, which only the QK warpgroup reads. */
LT_DEVICE void run_pv_warpgroup(const paged_call &call, paged_shared &shared, int warp, int page) {
    stage_ring ring;
    for (unsigned index = 0;; index++) {
        const split &own = shared.splits[index % SPLIT_RING];
        lt_wait(&shared.loaded[ring.index], ring.parity);
        int tiles = lt_uniform(own.tiles);
        if (!tiles)
            return;
        float sums[PV_WARPGROUP_COLUMNS / 2] = {};
#pragma unroll 1
        for (int step = 0; step <= tiles; step++, ring.advance()) {
            lt_wait(&shared.loaded[ring.index], ring.parity);
            if (step == tiles)
                clear_past_end(shared, ring.index, warp, own);
            lt_wait(&shared.weighed[ring.index], ring.parity);
            if (step)
                add_tile(shared, ring.index, warp / LT_WARPGROUP_WARPS, sums, step == 1);
            if (step == tiles)
                store_split(call, shared, ring.index, warp, own, sums);
            recycle_stage(call, shared, ring, warp, &page);
        }
    }
}

#endif
