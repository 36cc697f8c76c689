/* The indexer's scores on sm_90, for FP8 and bf16 keys. Keys are the rows of a product and a group's heads
 * its columns, so a thread sums most of a score by itself, with the heads' weights in its registers.
 *
 * One warp streams tiles of keys through shared memory, and two or four warpgroups consume them. A group is
 * dealt out to those in sets. If there are enough consumers, two share a set and take half the tile each.
 * Summing the heads takes longer than an FP8 product, so it takes four to keep the tensor cores busy. */
#include "kernels/cuda/indexer/head_sums.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

enum {
    HALF_TILE = LT_INDEX_TILE / 2,
    NARROW = 64,    /* columns of a set when decoding */
    WIDE = 128,     /* of a set otherwise */
    FIRST_TURN = 1, /* named barriers */
    BUFFER_BYTES = 224 << 10,
    MAX_STAGES = 8
};

template <bool FP8, int COLUMNS> constexpr int CONSUMERS_OF = FP8 &&COLUMNS == WIDE ? 4 : 2;

/* Wide sets leave no registers or shared memory for a block's own plan. */
template <int COLUMNS, typename Score>
LT_DEVICE void for_each_split(const lt_index_work &work, lt_index_splits splits, Score score) {
    if constexpr (COLUMNS == NARROW)
        splits.for_each(score);
    else
        lt_for_each_split(work, score);
}

/* Operands are stored line by line: the first 128 bytes of every row, and for bf16 then the second. */
template <bool FP8, int COLUMNS> struct shared_memory {
    static constexpr int LINES = FP8 ? 1 : 2, SCALES = FP8 ? LT_INDEX_TILE : 4;
    static constexpr int CONSUMERS = CONSUMERS_OF<FP8, COLUMNS>;
    typedef char query_set[LINES][COLUMNS][LT_LINE_BYTES];
    typedef char key_tile[LINES][LT_INDEX_TILE][LT_LINE_BYTES];
    static constexpr int ROOM = (BUFFER_BYTES - 2 * CONSUMERS * sizeof(query_set)) / sizeof(key_tile) - FP8;
    static constexpr int STAGES = LT_MIN(ROOM, MAX_STAGES);

    query_set queries[2][CONSUMERS]; /* the next split's arrive while this one's are in use */
    key_tile keys[STAGES];
    float weights[2][CONSUMERS * COLUMNS];
    float scales[STAGES][SCALES];
    lt_barrier queries_full[2], queries_empty[2], keys_full[STAGES], keys_empty[STAGES];
};

struct tensor_maps {
    CUtensorMap queries, keys;
};

template <bool FP8, int COLUMNS>
LT_DEVICE void load_queries(shared_memory<FP8, COLUMNS> &shared, const lt_index_work &work,
                            const tensor_maps &maps, const lt_index_split &split, int buffer) {
    int first = split.token * work.heads, columns = split.tokens * work.heads,
        sets = (columns + COLUMNS - 1) / COLUMNS;
    lt_barrier *full = &shared.queries_full[buffer];
    lt_arrive_expecting(full, sets * sizeof shared.queries[0][0] + columns * sizeof(float));
    for (int set = 0; set < sets; set++)
        for (int line = 0; line < shared.LINES; line++)
            lt_load_box(lt_shared_address(shared.queries[buffer][set][line]), &maps.queries, full,
                        line * LT_LINE_COLUMNS, first + set * COLUMNS, 0);
    lt_load_bytes(lt_shared_address(shared.weights[buffer]), work.weights + first, columns * sizeof(float),
                  full);
}

/* A run is the part of a tile that lies in one page. */
LT_INLINE int run_keys(const lt_paged_rows &keys) {
    return LT_MIN(keys.page_size, (int)LT_INDEX_TILE);
}

template <bool FP8, int COLUMNS>
LT_DEVICE void load_run(shared_memory<FP8, COLUMNS> &shared, const lt_paged_rows &keys,
                        const tensor_maps &maps, int stage, int page, int position) {
    int row = position & (keys.page_size - 1), place = position % LT_INDEX_TILE;
    for (int line = 0; line < shared.LINES; line++)
        lt_load_box(lt_shared_address(shared.keys[stage][line][place]), &maps.keys, &shared.keys_full[stage],
                    line * LT_LINE_COLUMNS, row, page);
    if constexpr (FP8)
        lt_load_bytes(lt_shared_address(&shared.scales[stage][place]), lt_key_scale_at(&keys, page, row),
                      run_keys(keys) * sizeof(float), &shared.keys_full[stage]);
}

/* Each lane looks after every 32nd run, and looks its page up one lap ahead. */
template <bool FP8, int COLUMNS>
LT_DEVICE void produce(shared_memory<FP8, COLUMNS> &shared, const lt_index_work &work,
                       const tensor_maps &maps, lt_index_splits splits) {
    constexpr int KEY_BYTES = FP8 ? LT_INDEX_WIDTH + sizeof(float) : LT_INDEX_WIDTH * sizeof(lt_bf16);
    int lane = threadIdx.x, run = run_keys(work.keys), page_shift = __ffs(work.keys.page_size) - 1;
    lt_ring<2> buffer;
    lt_ring<shared_memory<FP8, COLUMNS>::STAGES> stage;
    for_each_split<COLUMNS>(work, splits, [&](const lt_index_split &split) {
        auto page_at = [&](int position) { return split.pages[min(position, split.end - 1) >> page_shift]; };
        int position = split.first + lane * run, next_page = page_at(position);
        lt_wait(&shared.queries_empty[buffer.index], buffer.parity ^ 1);
        if (lane == 0)
            load_queries(shared, work, maps, split, buffer.index);
        buffer.advance();
        for (int tile = split.first; tile < split.end; position += LT_WARP * run) {
            int page = next_page, lap_end = min(tile + LT_WARP * run, split.end);
            next_page = page_at(position + LT_WARP * run);
            for (; tile < lap_end; tile += LT_INDEX_TILE, stage.advance()) {
                int keys = min((split.end - tile + run - 1) & -run, LT_INDEX_TILE);
                lt_wait(&shared.keys_empty[stage.index], stage.parity ^ 1);
                if (lane == 0)
                    lt_arrive_expecting(&shared.keys_full[stage.index], keys * KEY_BYTES);
                __syncwarp();
                if (position >= tile && position < tile + keys)
                    load_run(shared, work.keys, maps, stage.index, page, position);
            }
        }
    });
}

/* Starts dots = half a tile of keys times a set of queries. */
template <bool FP8, int COLUMNS>
LT_DEVICE void multiply(float (&dots)[COLUMNS / 2], const void *keys, const void *queries) {
    constexpr int STEP_BYTES = 32, STEPS = LT_LINE_BYTES / STEP_BYTES;
    uint64_t a = lt_matrix(lt_shared_address(keys), LT_ATOM_BYTES);
    uint64_t b = lt_matrix(lt_shared_address(queries), LT_ATOM_BYTES);
    lt_wgmma_begin();
#pragma unroll
    for (int i = 0; i < STEPS * shared_memory<FP8, COLUMNS>::LINES; i++) {
        uint64_t a_step = lt_matrix_at(a, i / STEPS * LT_INDEX_TILE * LT_LINE_BYTES + i % STEPS * STEP_BYTES);
        uint64_t b_step = lt_matrix_at(b, i / STEPS * COLUMNS * LT_LINE_BYTES + i % STEPS * STEP_BYTES);
        if constexpr (FP8)
            lt_wgmma_e4m3(dots, a_step, b_step, i > 0);
        else
            lt_wgmma<LT_B_N_BY_K>(dots, a_step, b_step, i > 0);
    }
    lt_wgmma_commit();
}

LT_DEVICE void release(lt_barrier *barrier) {
    __syncwarp();
    if (threadIdx.x % LT_WARP == 0)
        lt_arrive(barrier);
}

template <bool FP8, int HEADS, int COLUMNS>
LT_DEVICE void consume(shared_memory<FP8, COLUMNS> &shared, const lt_index_work &work, lt_index_splits splits,
                       int warp) {
    constexpr int TOKENS = COLUMNS / HEADS, CONSUMERS = CONSUMERS_OF<FP8, COLUMNS>;
    constexpr bool TURNS = CONSUMERS == 2; /* on the tensor cores; more consumers queue up by themselves */
    int lane = threadIdx.x % LT_WARP, consumer = warp / LT_WARPGROUP_WARPS;
    int own_key = warp % LT_WARPGROUP_WARPS * 16 + lane % 2 * 8 + lane / 4;
    lt_ring<2> buffer;
    lt_ring<shared_memory<FP8, COLUMNS>::STAGES> stage;
    if (TURNS && consumer == 1)
        lt_named_arrive(FIRST_TURN, CONSUMERS * LT_WARPGROUP);
    for_each_split<COLUMNS>(work, splits, [&](const lt_index_split &split) {
        bool dealt = lt_uniform(split.tokens) > TOKENS * CONSUMERS / 2;
        int set = dealt ? consumer : consumer / 2, tokens = min(split.tokens - set * TOKENS, TOKENS);
        int first = lt_uniform(split.first), end = lt_uniform(split.end);
        float *scores = (float *)lt_row(work.scores, split.token + set * TOKENS), weights[COLUMNS / 4];
        lt_wait(&shared.queries_full[buffer.index], buffer.parity);
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++)
            weights[i] = shared.weights[buffer.index][set * COLUMNS + i / 2 * 8 + lane % 4 * 2 + i % 2];
        for (int tile = first; tile < end; tile += LT_INDEX_TILE, stage.advance()) {
            lt_wait(&shared.keys_full[stage.index], stage.parity);
#pragma unroll 1
            for (int half = dealt ? 0 : consumer % 2, last = dealt ? 1 : half; half <= last; half++) {
                float dots[COLUMNS / 2];
                int key = half * HALF_TILE + own_key;
                if (TURNS)
                    lt_named_sync(FIRST_TURN + consumer, CONSUMERS * LT_WARPGROUP);
                multiply<FP8, COLUMNS>(dots, shared.keys[stage.index][0][half * HALF_TILE],
                                       shared.queries[buffer.index][set]);
                if (TURNS)
                    lt_named_arrive(FIRST_TURN + 1 - consumer, CONSUMERS * LT_WARPGROUP);
                float scale = FP8 ? shared.scales[stage.index][key] : 1;
                lt_wgmma_wait<0>();
                lt_pin(dots);
                if (half == last)
                    release(&shared.keys_empty[stage.index]);
                lt_write_scores<HEADS, COLUMNS>(scores + tile + key, work.scores.stride,
                                                tile + key < end ? tokens : 0, scale, dots, weights);
            }
        }
        release(&shared.queries_empty[buffer.index]);
        buffer.advance();
    });
    if (TURNS && consumer == 0)
        lt_named_sync(FIRST_TURN, CONSUMERS * LT_WARPGROUP);
}

/* Narrow sets take half of the registers, so that the kernels before and after can overlap this one. */
template <bool FP8, int HEADS, int COLUMNS>
static __global__ void __launch_bounds__((1 + CONSUMERS_OF<FP8, COLUMNS>)*LT_WARPGROUP,
                                         COLUMNS == NARROW ? 2 : 1)
    score(const __grid_constant__ lt_index_work work, const __grid_constant__ tensor_maps maps) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    auto &shared = *(shared_memory<FP8, COLUMNS> *)memory;
    constexpr int CONSUMERS = CONSUMERS_OF<FP8, COLUMNS>, CONSUMER_WARPS = CONSUMERS * LT_WARPGROUP_WARPS;
    if (threadIdx.x < shared.STAGES) {
        lt_barrier_init(&shared.keys_full[threadIdx.x], 1);
        lt_barrier_init(&shared.keys_empty[threadIdx.x], CONSUMER_WARPS);
    }
    if (threadIdx.x < 2) {
        lt_barrier_init(&shared.queries_full[threadIdx.x], 1);
        lt_barrier_init(&shared.queries_empty[threadIdx.x], CONSUMER_WARPS);
        lt_prefetch_map(threadIdx.x ? &maps.keys : &maps.queries);
    }
    lt_publish_barriers();
    __syncthreads();
    lt_let_next_start();
    lt_index_splits splits = {};
    if constexpr (COLUMNS == NARROW)
        splits = lt_await_splits(work);
    else
        lt_wait_for_inputs();
    int warp = lt_warp_index();
    if (warp < LT_WARPGROUP_WARPS) {
        lt_give_registers<COLUMNS == NARROW ? 48 : CONSUMERS == 2 ? 40 : 32>();
        if (warp == 0)
            produce(shared, work, maps, splits);
    } else {
        lt_take_registers<COLUMNS == NARROW ? 96 : CONSUMERS == 2 ? 232 : 112>();
        consume<FP8, HEADS>(shared, work, splits, warp - LT_WARPGROUP_WARPS);
    }
}

/* The maps count pairs of bytes, whatever the elements are. */
template <bool FP8, int HEADS, int COLUMNS> static void launch(lt_device *device, const lt_index_work &work) {
    const lt_paged_rows &cache = work.keys;
    uint64_t row_bytes = LT_INDEX_WIDTH * lt_dtype_bytes(cache.dtype), rows = work.tokens * HEADS;
    lt_cuda_tensor queries = {work.queries.data,
                              3,
                              {row_bytes / 2, rows, 1},
                              {row_bytes, rows * row_bytes},
                              {LT_LINE_COLUMNS, COLUMNS, 1},
                              CU_TENSOR_MAP_SWIZZLE_128B};
    lt_cuda_tensor keys = {cache.data,
                           3,
                           {row_bytes / 2, (uint64_t)cache.page_size, (uint64_t)cache.page_count},
                           {row_bytes, (uint64_t)cache.page_bytes},
                           {LT_LINE_COLUMNS, (uint32_t)run_keys(cache), 1},
                           CU_TENSOR_MAP_SWIZZLE_128B};
    tensor_maps maps;
    if (lt_cuda_tensor_map(device, &queries, &maps.queries) && lt_cuda_tensor_map(device, &keys, &maps.keys))
        lt_launch(device, score<FP8, HEADS, COLUMNS>,
                  {(unsigned)work.blocks, (1 + CONSUMERS_OF<FP8, COLUMNS>)*LT_WARPGROUP,
                   sizeof(shared_memory<FP8, COLUMNS>)},
                  work, maps);
}

template <bool FP8, int HEADS> static lt_index_kernel kernel_for(const lt_device *device, int max_queries) {
    constexpr int NARROW_GROUP = CONSUMERS_OF<FP8, NARROW> * NARROW / HEADS;
    constexpr int WIDE_GROUP = CONSUMERS_OF<FP8, WIDE> * WIDE / HEADS;
    bool narrow = max_queries <= NARROW_GROUP;
    return {FP8 ? LT_E4M3 : LT_BF16,
            HEADS,
            narrow ? NARROW_GROUP : WIDE_GROUP,
            device->processors,
            narrow ? launch<FP8, HEADS, NARROW> : launch<FP8, HEADS, WIDE>,
            narrow};
}

lt_index_kernel lt_index_wgmma_kernel(const lt_device *device, const lt_index_scores_args &args) {
    if (device->compute_capability != 90 || args.queries.dtype != LT_BF16 || args.heads > 64 ||
        args.keys.width != LT_INDEX_WIDTH || args.keys.page_size < LT_ATOM_ROWS)
        return {};
    int queries = args.batch.max_queries;
    if (args.keys.format == LT_ROWS_FP8_SCALED)
        return args.heads > 32 ? kernel_for<true, 64>(device, queries)
                               : kernel_for<true, 32>(device, queries);
    if (args.keys.dtype == LT_BF16)
        return args.heads > 32 ? kernel_for<false, 64>(device, queries)
                               : kernel_for<false, 32>(device, queries);
    return {};
}
