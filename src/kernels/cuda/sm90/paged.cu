/* Absorbed MLA over the paged cache, in one launch: planning, attention and merge.
 *
 * A block has three warpgroups. The scorer keeps the block's 64 queries in registers, multiplies them by each
 * tile of keys and takes the softmax. Two summers each multiply the weights by half of the tile's latents.
 * One warp of the summers is also the loader. */
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/paged_loader.cuh"

enum {
    SUMMER_WARPS = 2 * LT_WARPGROUP_WARPS,
    SUMMER_COLUMNS = LATENT / 2,
    LOADER_WARP = SUMMER_WARPS - 1,
    PREFETCHING_WARP = 0, /* these two have other jobs before their first tile */
    MERGE_PLANNING_WARP = 1,
    SCORER_BARRIER = 1,
    SUMMER_BARRIER = 2,
};

/* The scorer. */

typedef uint32_t query_registers[REGISTER_STEPS][4];

LT_DEVICE void hand_over(paged_shared &shared, int stage) {
    if (lt_elect())
        lt_arrive(&shared.weighed[stage]);
}

/* A warp without rows multiplies zeros, which draw the least power. Other spare rows repeat the last. */
LT_DEVICE void take_queries(paged_shared &shared, int stage, int rows, query_registers &queries) {
    uint32_t rest[STEPS - REGISTER_STEPS][4];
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
    for (int step = 0; step < STEPS - REGISTER_STEPS; step++)
        lt_store_plain_matrix(lt_shared_address(shared.queries[step]), rest[step]);
    lt_fence_async();
    lt_named_sync(SCORER_BARRIER, LT_WARPGROUP);
}

LT_DEVICE void start_scores(paged_shared &shared, int stage, const query_registers &queries,
                            float (&scores)[TILE_KEYS / 2]) {
    uint64_t keys = lt_matrix(stage_address(shared, stage), BAND_BYTES);
    auto keys_at = [=](int step) { return lt_matrix_at(keys, step / 4 * LT_ATOM_BYTES + step % 4 * 32); };
    lt_wgmma_begin();
#pragma unroll
    for (int step = REGISTER_STEPS; step < STEPS; step++)
        lt_wgmma<LT_B_N_BY_K>(scores,
                              lt_plain_matrix(lt_shared_address(shared.queries[step - REGISTER_STEPS])),
                              keys_at(step), step > REGISTER_STEPS);
#pragma unroll
    for (int step = 0; step < REGISTER_STEPS; step++)
        lt_wgmma<LT_B_N_BY_K>(scores, queries[step], keys_at(step), true);
    lt_wgmma_commit();
}

LT_DEVICE void store_weights(paged_shared &shared, int stage, const float (&weights)[TILE_KEYS / 2],
                             const float (&factors)[2]) {
    int row = lt_addressed_row();
    uint32_t to = lt_swizzle(stage_address(shared, stage) + ROPE_OFFSET + row / LT_ATOM_ROWS * BAND_BYTES +
                             row % LT_ATOM_ROWS * LT_LINE_BYTES + lt_addressed_byte());
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; step++) {
        uint32_t packed[4];
        lt_pack_weights(packed, weights, step);
        lt_store_matrices(to ^ 32 * step, packed);
    }
    if (threadIdx.x % 4 == 0) {
        shared.factors[stage][lt_own_row()] = factors[0];
        shared.factors[stage][lt_own_row() + 8] = factors[1];
    }
    lt_fence_async();
    __syncwarp();
}

/* Dividing the last tile's weights and factors by the total leaves the summers with the finished output. */
LT_DEVICE void normalise(const lt_softmax &softmax, float (&weights)[TILE_KEYS / 2], float (&factors)[2],
                         float (&lse)[2]) {
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float2 finish = softmax.finish(half);
        factors[half] *= inverses[half] = finish.x;
        lse[half] = finish.y;
    }
    lt_scale_rows(weights, inverses);
}

/* Where the LSEs of a piece's rows go, or NULL. */
LT_DEVICE float *lse_of(const paged_call &call, const piece &own) {
    if (own.kind != WHOLE)
        return call.partials[block_index()][own.kind].lse;
    return call.lse ? call.lse + own.first_row : nullptr;
}

/* Weights are held back until the next tile's scores are under way. The summers then have the tensor cores
 * during the next softmax, instead of competing first and leaving them idle afterwards. */
LT_DEVICE void score_piece(const paged_call &call, paged_shared &shared, stage_ring &ring, unsigned index) {
    const piece &own = shared.pieces[index % PIECE_RING];
    lt_visible seen[2] = {};
#pragma unroll
    for (int half = 0; half < 2 && own.rows; half++)
        seen[half] =
            call.batch
                .visible[(unsigned)(own.first_row + min(lt_own_row() + 8 * half, own.rows - 1)) / call.heads];
    query_registers queries;
    take_queries(shared, ring.index, own.rows, queries);
    hand_over(shared, ring.index);
    ring.advance();

    lt_softmax softmax;
    float last_lse[2];
    int held = -1, position = lt_uniform(own.position);
    for (int tiles = lt_uniform(own.tiles); tiles; tiles--, position += TILE_KEYS) {
        if (held >= 0 && !__all_sync(LT_ALL_LANES, lt_phase_ended(&shared.loaded[ring.index], ring.parity))) {
            hand_over(shared, held);
            held = -1;
        }
        lt_wait(&shared.loaded[ring.index], ring.parity);
        float scores[TILE_KEYS / 2], factors[2];
        start_scores(shared, ring.index, queries, scores);
        if (held >= 0)
            hand_over(shared, held);
        lt_wgmma_wait<0>();
        lt_pin(scores);
        lt_mask(scores, seen, position);
        softmax.weigh(scores, call.scale, factors);
        if (tiles == 1)
            normalise(softmax, scores, factors, last_lse);
        lt_named_sync(SCORER_BARRIER, LT_WARPGROUP); /* no warp still reads the rotated columns */
        store_weights(shared, ring.index, scores, factors);
        held = ring.index;
        ring.advance();
    }
    int half = threadIdx.x % 4, row = lt_own_row() + 8 * half;
    if (float *lse = lse_of(call, own); lse && half < 2 && row < own.rows)
        lse[row] = half ? last_lse[1] : last_lse[0];
    __syncwarp();
    hand_over(shared, held);
}

LT_DEVICE void run_scorer(const paged_call &call, paged_shared &shared) {
    stage_ring ring;
    for (unsigned index = 0;; index++) {
        lt_wait(&shared.loaded[ring.index], ring.parity);
        if (!lt_uniform(shared.pieces[index % PIECE_RING].tiles))
            return;
        score_piece(call, shared, ring, index);
    }
}

/* The summers. */

/* Rows past a sequence's end may hold NaN, which a weight of zero would not remove. The scorer may be reading
 * them meanwhile, but it masks their scores. */
LT_DEVICE void clear_past_end(paged_shared &shared, int stage, int warp, const piece &own) {
    unsigned keys = lt_uniform(own.length - own.position - (own.tiles - 1) * TILE_KEYS);
    if (keys >= TILE_KEYS)
        return;
    int lane = threadIdx.x % LT_WARP, line = warp / LT_WARPGROUP_WARPS * 4 + lane / 8;
    char *column = shared.stages[stage] + line * LT_ATOM_BYTES + lane % 8 * sizeof(uint4);
#pragma unroll 1
    for (unsigned key = keys + warp % LT_WARPGROUP_WARPS; key < TILE_KEYS; key += LT_WARPGROUP_WARPS)
        *(uint4 *)(column + key / LT_ATOM_ROWS * BAND_BYTES + key % LT_ATOM_ROWS * LT_LINE_BYTES) = {};
    lt_fence_async();
    lt_named_sync(SUMMER_BARRIER, SUMMER_WARPS * LT_WARP);
}

LT_DEVICE void add_tile(paged_shared &shared, int stage, int half, float (&sums)[SUMMER_COLUMNS / 2],
                        bool first) {
    float factors[2] = {shared.factors[stage][lt_own_row()], shared.factors[stage][lt_own_row() + 8]};
    if (!first && __any_sync(LT_ALL_LANES, factors[0] != 1 || factors[1] != 1))
        lt_scale_rows(sums, factors);
    uint32_t tile = stage_address(shared, stage);
    uint64_t weights = lt_matrix(tile + ROPE_OFFSET, BAND_BYTES);
    uint64_t values = lt_matrix(tile + half * (ROPE_OFFSET / 2), BAND_BYTES, LT_ATOM_BYTES);
    lt_pin(sums);
    lt_wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; step++)
        lt_wgmma<LT_B_K_BY_N>(sums, lt_matrix_at(weights, 32 * step),
                              lt_matrix_at(values, 2 * BAND_BYTES * step), true);
    lt_wgmma_commit();
    lt_wgmma_wait<0>();
    lt_pin(sums);
}

/* Each warp stages its rows in the latents that its warpgroup has just used. */
LT_DEVICE void store_piece(const paged_call &call, paged_shared &shared, int stage, int warp,
                           const piece &own, const float (&sums)[SUMMER_COLUMNS / 2]) {
    int half = warp / LT_WARPGROUP_WARPS, first_row = warp % LT_WARPGROUP_WARPS * 16;
    char *staging = shared.stages[stage] + first_row / LT_ATOM_ROWS * BAND_BYTES + half * (ROPE_OFFSET / 2);
    lt_named_sync(SUMMER_BARRIER, SUMMER_WARPS * LT_WARP);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (first_row + 8 * i >= own.rows)
            break;
        int row = lt_own_row() + 8 * i;
        lt_bf16 *output = own.kind == WHOLE ? output_row(call, own.first_row + row)
                                            : call.partials[block_index()][own.kind].output[row];
        lt_store_row(output + half * SUMMER_COLUMNS, sums, i, 1, row < own.rows, staging + i * BAND_BYTES);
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

/* Step 0 of a piece is its queries, which only the scorer reads. */
LT_DEVICE void run_summer(const paged_call &call, paged_shared &shared, int warp, int page) {
    stage_ring ring;
    for (unsigned index = 0;; index++) {
        const piece &own = shared.pieces[index % PIECE_RING];
        lt_wait(&shared.loaded[ring.index], ring.parity);
        int tiles = lt_uniform(own.tiles);
        if (!tiles)
            return;
        float sums[SUMMER_COLUMNS / 2] = {};
#pragma unroll 1
        for (int step = 0; step <= tiles; step++, ring.advance()) {
            lt_wait(&shared.loaded[ring.index], ring.parity);
            if (step == tiles)
                clear_past_end(shared, ring.index, warp, own);
            lt_wait(&shared.weighed[ring.index], ring.parity);
            if (step)
                add_tile(shared, ring.index, warp / LT_WARPGROUP_WARPS, sums, step == 1);
            if (step == tiles)
                store_piece(call, shared, ring.index, warp, own, sums);
            recycle_stage(call, shared, ring, warp, &page);
        }
    }
}

/* The block. */

LT_DEVICE void init_barriers(const paged_call &call, paged_shared &shared) {
    shared.inputs_ready = shared.splits.opened = false;
    shared.load.pieces = 0;
    for (int stage = 0; stage < STAGES; stage++) {
        lt_barrier_init(&shared.loaded[stage], 1);
        lt_barrier_init(&shared.weighed[stage], LT_WARPGROUP_WARPS);
        lt_barrier_init(&shared.spent[stage], call.paired ? 2 * SUMMER_WARPS : SUMMER_WARPS);
    }
    lt_barrier_init(&shared.copied, 1);
    lt_publish_barriers();
}

/* Planning is a chain of dependent reads, so the scorer fetches them all at once. */
LT_DEVICE void warm_caches(const paged_call &call) {
    if (int sequence = threadIdx.x % LT_WARPGROUP * 8; sequence < call.batch.sequences)
        for (const int32_t *array : {call.batch.seats, call.batch.lengths, call.batch.query_starts})
            asm volatile("prefetch.global.L1 [%0];" ::"l"(array + sequence));
    if (threadIdx.x == THREADS - 1) {
        lt_prefetch_map(&call.queries);
        lt_prefetch_map(&call.keys);
    }
}

/* Grid: (team_size, teams). */
static __global__ __launch_bounds__(THREADS, 1) void attend_paged(const __grid_constant__ paged_call call) {
    extern __shared__ __align__(LT_ATOM_BYTES) paged_shared shared_memory[];
    paged_shared &shared = *shared_memory;
    int warp = lt_warp_index();
    lt_let_next_start();
    share own = {};
    if (warp == LOADER_WARP || warp == PREFETCHING_WARP || warp == MERGE_PLANNING_WARP)
        own = find_share(call);
    else if (warp >= SUMMER_WARPS)
        warm_caches(call);
    else if (threadIdx.x == 2 * LT_WARP)
        init_barriers(call, shared);
    __syncthreads();
    if (call.paired)
        lt_cluster_arrive();
    if (warp < SUMMER_WARPS) {
        lt_give_registers<160>();
        if (warp == PREFETCHING_WARP)
            prefetch_share(call, shared, own);
        if (warp == MERGE_PLANNING_WARP)
            plan_merge(call, own, &shared.splits);
        run_summer(call, shared, warp, warp == LOADER_WARP ? start_loading(call, shared, own) : 0);
    } else {
        lt_take_registers<184>();
        run_scorer(call, shared);
        lt_give_registers<160>();
    }
    __syncthreads();
    merge_splits(call, shared.splits, shared.merge, &shared.copied);
}

/* Launching. */

/* Rows arrive back to back, each as nine swizzled lines. */
static bool describe_queries(lt_device *device, const lt_attend_paged_args *args, paged_call *call) {
    lt_cuda_tensor tensor = {
        args->queries.data,
        4,
        {LT_LINE_COLUMNS, ROW_LINES, (uint64_t)call->heads, (uint64_t)args->batch.tokens},
        {LT_LINE_BYTES, ROW_BYTES, args->queries.stride * sizeof(lt_bf16)},
        {LT_LINE_COLUMNS, ROW_LINES, (uint32_t)call->box_heads, 1},
        CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, &call->queries);
}

/* The dimensions are column in a line, row in a band, line, band in the page, and page. */
static bool describe_keys(lt_device *device, paged_call *call) {
    const lt_paged_rows &cache = call->cache;
    uint64_t bands = cache.page_size / LT_ATOM_ROWS, pages = cache.page_count;
    lt_cuda_tensor tensor = {cache.data,
                             5,
                             {LT_LINE_COLUMNS, LT_ATOM_ROWS, ROW_LINES, bands, pages},
                             {ROW_BYTES, LT_LINE_BYTES, BAND_BYTES, (uint64_t)cache.page_bytes},
                             {LT_LINE_COLUMNS, LT_ATOM_ROWS, ROW_LINES, (uint32_t)call->box_bands, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, &call->keys);
}

/* Larger teams read the cache fewer times, but idle on sequences with few rows. Reading a tile from memory
 * takes a little over twice as long as one block's arithmetic on it. The host knows the longest sequence's
 * queries and the others' mean. */
static int choose_team_size(const lt_attention_batch *batch, int heads, int processors) {
    int longest = LT_MIN(batch->max_queries, batch->tokens), others = batch->sequences - 1;
    int64_t typical = others ? lt_ceil_div(batch->tokens - longest, others) : 0;
    int best = 1;
    double best_cost = INFINITY;
    for (int size = 1; size <= LT_MIN(MAX_TEAM_SIZE, processors); size++) {
        int64_t units = lt_ceil_div((int64_t)longest * heads, size * BLOCK_ROWS) +
                        others * lt_ceil_div(typical * heads, size * BLOCK_ROWS);
        double cost = (double)units * LT_MAX(size, 2.1);
        if (cost < best_cost)
            best = size, best_cost = cost;
    }
    return best;
}

void lt_hopper_attend_paged(lt_exec exec, const lt_attend_paged_args *args) {
    lt_device *device = exec.device;
    if (!args->batch.tokens)
        return;
    paged_call call = {};
    static_assert(sizeof(paged_shared) <= 227 * 1024);
    call.batch = args->batch;
    call.output = args->output;
    call.lse = args->lse;
    call.scale = args->scale * LT_LOG2_E;
    call.heads = args->shape.heads;
    call.page_shift = __builtin_ctz(args->cache.page_size);
    call.box_heads = 1 << __builtin_ctz(call.heads | BLOCK_ROWS);
    call.team_size = choose_team_size(&args->batch, call.heads, device->processors);
    call.teams = LT_MIN(device->processors / call.team_size, MAX_TEAMS);
    call.paired = call.team_size % 2 == 0;
    call.cache = args->cache;
    call.box_bands = LT_MIN(args->cache.page_size / LT_ATOM_ROWS, call.paired ? BANDS / 2 : BANDS);
    bool many_rows = (int64_t)args->batch.max_queries * call.heads > BLOCK_ROWS / 2;
    call.piece_cost = many_rows ? 3 : 2;
    call.merge_cost = many_rows ? 4 : 1;
    call.partials = (partial(*)[2])exec.scratch;
    call.counters = lt_cuda(device)->counters;
    if (!describe_queries(device, args, &call) || !describe_keys(device, &call))
        return;
    lt_grid grid = {dim3(call.team_size, call.teams), THREADS, sizeof(paged_shared), call.paired ? 2u : 1u};
    lt_launch(device, attend_paged, grid, call);
}
