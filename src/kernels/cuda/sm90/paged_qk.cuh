/* The warpgroup that keeps a block's 64 queries in registers, multiplies them by each tile of keys, and takes
 * the softmax. */
#ifndef LT_KERNELS_CUDA_SM90_PAGED_QK_CUH
#define LT_KERNELS_CUDA_SM90_PAGED_QK_CUH

#include "kernels/cuda/sm90/paged_loader.cuh"

enum { QK_WARPGROUP_BARRIER = 1 };

typedef uint32_t query_registers[REGISTER_STEPS][4];

/* A warp without rows multiplies zeros, which draw the least power. Other spare rows repeat the last. */
LT_DEVICE void take_queries(paged_shared &shared, int stage, int rows, query_registers &queries) {
    uint32_t rest[SHARED_STEPS][4];
    uint32_t from =
        stage_address(shared, stage) + min(lt_addressed_row(), rows - 1) * ROW_BYTES + lt_addressed_byte();
    if (lt_warp_index() % LT_WARPGROUP_WARPS * 16 < rows) {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            lt_load_matrices(step < REGISTER_STEPS ? queries[step] : rest[step - REGISTER_STEPS],
                             lt_swizzle(from + 32 * step));
    } else {
        memset(queries, 0, sizeof queries);
        memset(rest, 0, sizeof rest);
    }
#pragma unroll
    for (int step = 0; step < SHARED_STEPS; step++)
        lt_store_plain_matrix(lt_shared_address(shared.queries[step]), rest[step]);
    lt_fence_async();
    lt_named_sync(QK_WARPGROUP_BARRIER, LT_WARPGROUP);
}

LT_DEVICE void start_scores(paged_shared &shared, int stage, const query_registers &queries,
                            float (&scores)[TILE_KEYS / 2]) {
    uint64_t keys = lt_matrix(stage_address(shared, stage), ATOM_ROW_BYTES);
    auto keys_at = [=](int step) { return lt_matrix_at(keys, step / 4 * LT_ATOM_BYTES + step % 4 * 32); };
    auto queries_at = [&](int i) { return lt_plain_matrix(lt_shared_address(shared.queries[i])); };
    lt_wgmma_begin();
#pragma unroll
    for (int i = 0; i < SHARED_STEPS; i++)
        lt_wgmma<LT_B_N_BY_K>(scores, queries_at(i), keys_at(REGISTER_STEPS + i), i > 0);
#pragma unroll
    for (int step = 0; step < REGISTER_STEPS; step++)
        lt_wgmma<LT_B_N_BY_K>(scores, queries[step], keys_at(step), true);
    lt_wgmma_commit();
}

/* Where the weights of row lt_addressed_row() go: in place of a key's rotated columns. */
LT_DEVICE uint32_t weights_line(const paged_shared &shared, int stage) {
    int row = lt_addressed_row();
    return stage_address(shared, stage) + ROPE_OFFSET + row / LT_ATOM_ROWS * ATOM_ROW_BYTES +
           row % LT_ATOM_ROWS * LT_LINE_BYTES;
}

/* Dividing the weights and factors of a row's last tile by its total leaves the PV warpgroups with the
 * finished output. That is the last tile that the row sees, so its rounding does not depend on later queries.
 */
LT_DEVICE void normalise(const lt_softmax &softmax, float (&weights)[TILE_KEYS / 2], float (&factors)[2],
                         const bool (&ends)[2], float (&lse)[2]) {
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float2 finish = softmax.finish(half);
        factors[half] *= inverses[half] = ends[half] ? finish.x : 1;
        lse[half] = finish.y;
    }
    lt_scale_rows(weights, inverses);
}

/* Spare rows see what the last one does, so that no stale key counts for them either. */
LT_DEVICE lt_visible seen_by(const paged_call &call, const split &own, int row) {
    unsigned token = (unsigned)(own.first_row + min(row, own.rows - 1)) / call.heads;
    lt_visible seen = own.rows ? call.batch.visible[token] : lt_visible{};
    if (own.rows && call.first_rows)
        seen.first = max(seen.first, call.first_rows[token]);
    return seen;
}

LT_DEVICE void store_lse(const paged_call &call, const split &own, const float (&lse)[2]) {
    int half = threadIdx.x % 4, row = lt_own_row() + 8 * half;
    if (half >= 2 || row >= own.rows)
        return;
    float value = half ? lse[1] : lse[0];
    if (own.kind != WHOLE)
        call.partials[block_index()][own.kind].lse[row] = value;
    else if (call.lse)
        call.lse[own.first_row + row] = value;
}

/* Weights are held back until the next tile's scores are under way. The PV warpgroups then have the tensor
 * cores during the next softmax, instead of competing first and leaving them idle afterwards. */
LT_DEVICE void score_split(const paged_call &call, paged_shared &shared, stage_ring &ring, unsigned index) {
    const split &own = shared.splits[index % SPLIT_RING];
    const lt_visible seen[2] = {seen_by(call, own, lt_own_row()), seen_by(call, own, lt_own_row() + 8)};
    query_registers queries;
    take_queries(shared, ring.index, own.rows, queries);
    lt_arrive(&shared.weighed[ring.index]);
    ring.advance();

    lt_softmax softmax;
    float lse[2] = {-INFINITY, -INFINITY};
    int position = lt_uniform(own.position);
    int held = -1; /* the stage whose weights are stored but not handed over */
    for (int tiles = lt_uniform(own.tiles); tiles; tiles--, position += TILE_KEYS) {
        if (held >= 0 && !__all_sync(LT_ALL_LANES, lt_phase_ended(&shared.loaded[ring.index], ring.parity))) {
            lt_arrive(&shared.weighed[held]); /* the next tile is late */
            held = -1;
        }
        lt_wait(&shared.loaded[ring.index], ring.parity);
        float scores[TILE_KEYS / 2], factors[2];
        start_scores(shared, ring.index, queries, scores);
        if (held >= 0)
            lt_arrive(&shared.weighed[held]);
        lt_wgmma_wait<0>();
        lt_pin(scores);
        lt_mask(scores, seen, position);
        softmax.weigh(scores, call.scale, factors);
        auto ends_here = [&](int end) {
            return end > position && (tiles == 1 || end <= position + TILE_KEYS);
        };
        const bool ends[2] = {ends_here(seen[0].end), ends_here(seen[1].end)};
        if (__any_sync(LT_ALL_LANES, ends[0] || ends[1]))
            normalise(softmax, scores, factors, ends, lse);
        lt_named_sync(QK_WARPGROUP_BARRIER, LT_WARPGROUP); /* no warp still reads the rotated columns */
        lt_store_weights(weights_line(shared, ring.index), scores, shared.factors[ring.index], factors);
        held = ring.index;
        ring.advance();
    }
    store_lse(call, own, lse);
    lt_arrive(&shared.weighed[held]);
}

LT_DEVICE void run_qk_warpgroup(const paged_call &call, paged_shared &shared) {
    stage_ring ring;
    for (unsigned index = 0;; index++) {
        lt_wait(&shared.loaded[ring.index], ring.parity);
        if (!lt_uniform(shared.splits[index % SPLIT_RING].tiles))
            return;
        score_split(call, shared, ring, index);
    }
}

#endif
