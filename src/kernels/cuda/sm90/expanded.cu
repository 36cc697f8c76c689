/* Attention with expanded heads: keys of 128 + 64 columns, values of 128.
 *
 * An item is 128 queries of one head against their keys, or against one split of them. Blocks stay resident
 * and draw items from a counter, longest first. In each block one thread loads tiles of 128 keys, and two
 * warpgroups take 64 queries each. They take turns on the tensor cores, so that one's softmax overlaps the
 * other's products. */
#include "kernels/cuda/attention.h"
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/softmax.cuh"

#include <algorithm>

enum {
    NOPE = 128,
    ROPE = 64,
    KEY = NOPE + ROPE,
    VALUE = 128,
    TILE = 128,                         /* queries in an item, and keys in a tile */
    PANEL_BYTES = TILE * LT_LINE_BYTES, /* 64 columns of a tile: one copy */
    KEY_BYTES = KEY / LT_LINE_COLUMNS * PANEL_BYTES,
    VALUE_BYTES = VALUE / LT_LINE_COLUMNS * PANEL_BYTES,
    KEY_STAGES = 3, /* an item's queries pass through these too, on their way to registers */
    VALUE_STAGES = 2,
    ITEM_RING = 4, /* an item fills two key stages or more, so the loader is never this far ahead */
    WORKER_WARPS = 2 * LT_WARPGROUP_WARPS,
    THREADS = 3 * LT_WARPGROUP,
    TURN_BARRIER = 1, /* and the next */
    MAX_SPLITS = 16,
};

/* A stream is one split of one head's keys. A segment's items go section by section, where a section is as
 * many streams as the L2 cache holds, and within a section from the last queries to the first. */
struct planned_segment {
    lt_segment segment;
    int items_end; /* among the items of the call */
    int section_streams;
};

struct expanded_call {
    CUtensorMap queries, keys_values, rope_keys;
    const lt_visible *visible;
    lt_rows output; /* of split 0, from first_token on */
    float *lse;
    int first_token;
    int64_t split_bytes; /* from each split's output, and from its LSE, to the next's */
    unsigned *counter;
    float scale; /* times log2(e) */
    int heads, splits, items;
    planned_segment segments[LT_MAX_SEGMENTS];
};

/* Queries and keys are both cut into tiles from their end, so only the first tile is short. Its missing rows
 * come first, and are zeros. */
struct item {
    int tiles; /* 0 when there are no more items */
    int head, split;
    int token, tokens;
    int key_row, keys, position; /* the first key's row in the slice, the count, and the first's position */

    __device__ int missing_keys() const {
        return tiles * TILE - keys;
    }
};

struct expanded_shared {
    char keys[KEY_STAGES][KEY_BYTES];
    char values[VALUE_STAGES][VALUE_BYTES];
    char staging[WORKER_WARPS][32 * VALUE / 2]; /* for lt_store_row */
    lt_barrier keys_loaded[KEY_STAGES], keys_spent[KEY_STAGES];
    lt_barrier values_loaded[VALUE_STAGES], values_spent[VALUE_STAGES];
    item items[ITEM_RING];
};

struct rings {
    lt_ring<KEY_STAGES> keys;
    lt_ring<VALUE_STAGES> values;
};

/* The loader. */

/* An item that sees no key has one tile, all masked, so that its output is written like any other. */
LT_DEVICE item find_item(const expanded_call &call, unsigned index) {
    int at = 0;
    while (index >= call.segments[at].items_end)
        at++;
    index -= at ? call.segments[at - 1].items_end : 0;
    const lt_segment &segment = call.segments[at].segment;
    unsigned blocks = (segment.query_count + TILE - 1u) / TILE, streams = call.segments[at].section_streams;
    unsigned stream = index / (blocks * streams) * streams;
    index -= stream * blocks;
    streams = min(streams, call.heads * call.splits - stream);
    stream += index % streams;

    item found;
    int queries_end = segment.query_count - index / streams * TILE;
    found.tokens = min(queries_end, (int)TILE);
    found.token = segment.query_start + queries_end - found.tokens;
    found.head = stream % call.heads;
    found.split = stream / call.heads;
    int first = max(call.visible[found.token].first - segment.position, 0);
    int end = min(call.visible[found.token + found.tokens - 1].end - segment.position, segment.key_count);
    unsigned tiles = (max(end - first, 0) + TILE - 1u) / TILE;
    first = max(first, end - (int)(tiles * (found.split + 1) / call.splits) * TILE);
    end -= tiles * found.split / call.splits * TILE;
    found.key_row = segment.key_start + first;
    found.keys = max(end - first, 0);
    found.position = segment.position + first;
    found.tiles = max((found.keys + TILE - 1) / TILE, 1);
    return found;
}

/* Loads 64 columns of `rows` rows, at most TILE, to the end of a panel: see describe_rows. */
LT_DEVICE void load_panel(char *to, const CUtensorMap *map, lt_barrier *loaded, int column, int row,
                          int rows) {
    lt_load_box(lt_shared_address(to), map, loaded, column, rows - TILE, row);
}

LT_DEVICE void load_queries(const expanded_call &call, expanded_shared &shared, int stage, const item &own) {
    lt_barrier *loaded = &shared.keys_loaded[stage];
    lt_arrive_expecting(loaded, KEY_BYTES);
    for (int panel = 0; panel < KEY / LT_LINE_COLUMNS; panel++)
        load_panel(shared.keys[stage] + panel * PANEL_BYTES, &call.queries, loaded,
                   own.head * KEY + panel * LT_LINE_COLUMNS, own.token, own.tokens);
}

LT_DEVICE void load_tile(const expanded_call &call, expanded_shared &shared, rings &ring, int column, int row,
                         int rows) {
    char *to = shared.keys[ring.keys.index];
    lt_barrier *loaded = &shared.keys_loaded[ring.keys.index];
    lt_wait(&shared.keys_spent[ring.keys.index], ring.keys.parity ^ 1);
    lt_arrive_expecting(loaded, KEY_BYTES);
    load_panel(to, &call.keys_values, loaded, column, row, rows);
    load_panel(to + PANEL_BYTES, &call.keys_values, loaded, column + LT_LINE_COLUMNS, row, rows);
    load_panel(to + 2 * PANEL_BYTES, &call.rope_keys, loaded, 0, row, rows);
    ring.keys.advance();

    to = shared.values[ring.values.index];
    loaded = &shared.values_loaded[ring.values.index];
    lt_wait(&shared.values_spent[ring.values.index], ring.values.parity ^ 1);
    lt_arrive_expecting(loaded, VALUE_BYTES);
    load_panel(to, &call.keys_values, loaded, column + NOPE, row, rows);
    load_panel(to + PANEL_BYTES, &call.keys_values, loaded, column + NOPE + LT_LINE_COLUMNS, row, rows);
    ring.values.advance();
}

/* Every item is followed by one draw, so the last draw wraps the counter to zero. */
LT_DEVICE void run_loader(const expanded_call &call, expanded_shared &shared) {
    rings ring;
    unsigned index = blockIdx.x;
    for (unsigned count = 0;; count++) {
        item own = index < call.items ? find_item(call, index) : item{};
        lt_wait(&shared.keys_spent[ring.keys.index], ring.keys.parity ^ 1);
        shared.items[count % ITEM_RING] = own;
        if (!own.tiles)
            return lt_arrive(&shared.keys_loaded[ring.keys.index]);
        load_queries(call, shared, ring.keys.index, own);
        ring.keys.advance();
#pragma unroll 1
        for (int key = -own.missing_keys(); key < own.keys; key += TILE)
            load_tile(call, shared, ring, own.head * (NOPE + VALUE), own.key_row + max(key, 0),
                      TILE + min(key, 0));
        index = gridDim.x + atomicInc(call.counter, call.items - 1);
    }
}

/* The workers. */

LT_DEVICE void wait_for_turn(int group) {
    lt_named_sync(TURN_BARRIER + group, 2 * LT_WARPGROUP);
}

LT_DEVICE void end_turn(int group) {
    lt_named_arrive(TURN_BARRIER + (group ^ 1), 2 * LT_WARPGROUP);
}

template <int stages> LT_DEVICE void release(lt_barrier (&spent)[stages], lt_ring<stages> &ring) {
    if (lt_elect())
        lt_arrive(&spent[ring.index]);
    ring.advance();
}

/* The offset of the 16 columns of `step` in a key stage. */
LT_DEVICE int step_offset(int step) {
    return step / 4 * PANEL_BYTES + step % 4 * 32;
}

/* Which of the item's queries one of this thread's two rows has. Negative if none. */
LT_DEVICE int own_query(const item &own, int group, int half) {
    return TILE / 2 * group + lt_own_row() + 8 * half - (TILE - own.tokens);
}

/* One warpgroup's registers while it works on an item. */
struct worker {
    uint32_t queries[KEY / 16][4];
    float scores[TILE / 2];
    uint32_t weights[TILE / 16][4];
    float sums[VALUE / 2] = {};
    lt_softmax softmax;
    lt_visible seen[2]; /* counted from the start of the item's first tile */

    __device__ void take_queries(const expanded_call &call, expanded_shared &shared, rings &ring,
                                 const item &own, int group) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            lt_visible visible = call.visible[own.token + max(own_query(own, group, half), 0)];
            seen[half] = {max(visible.first - own.position, 0) + own.missing_keys(),
                          min(visible.end - own.position, own.keys) + own.missing_keys()};
        }
        uint32_t from = lt_shared_address(shared.keys[ring.keys.index]) +
                        (TILE / 2 * group + lt_addressed_row()) * LT_LINE_BYTES + lt_addressed_byte();
#pragma unroll
        for (int step = 0; step < KEY / 16; step++)
            lt_load_matrices(queries[step], lt_swizzle(from + step_offset(step)));
        __syncwarp();
        release(shared.keys_spent, ring.keys);
    }

    __device__ void start_scores(expanded_shared &shared, const rings &ring) {
        uint64_t keys = lt_matrix(lt_shared_address(shared.keys[ring.keys.index]), LT_ATOM_BYTES);
        lt_wgmma_begin();
#pragma unroll
        for (int step = 0; step < KEY / 16; step++)
            lt_wgmma<LT_B_N_BY_K>(scores, queries[step], lt_matrix_at(keys, step_offset(step)), step);
        lt_wgmma_commit();
    }

    __device__ void start_sums(expanded_shared &shared, const rings &ring) {
        uint64_t values =
            lt_matrix(lt_shared_address(shared.values[ring.values.index]), LT_ATOM_BYTES, PANEL_BYTES);
        lt_wait(&shared.values_loaded[ring.values.index], ring.values.parity);
        lt_wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE / 16; step++)
            lt_wgmma<LT_B_K_BY_N>(sums, weights[step], lt_matrix_at(values, step * 2 * LT_ATOM_BYTES), true);
        lt_wgmma_commit();
    }

    __device__ void finish_sums(expanded_shared &shared, rings &ring) {
        lt_wgmma_wait<0>();
        lt_pin(sums);
        release(shared.values_spent, ring.values);
    }

    /* With `summing`, the tile before is added to the sums while this one's softmax runs. */
    template <bool summing>
    __device__ void weigh_tile(expanded_shared &shared, rings &ring, int group, int key, float scale) {
        lt_wait(&shared.keys_loaded[ring.keys.index], ring.keys.parity);
        wait_for_turn(group);
        start_scores(shared, ring);
        if (summing)
            start_sums(shared, ring);
        end_turn(group);
        lt_wgmma_wait<summing>();
        lt_pin(scores);
        release(shared.keys_spent, ring.keys);
        lt_mask(scores, seen, key);
        float factors[2];
        bool moved = softmax.weigh(scores, scale, factors);
        if (summing) {
            lt_pin(scores);
            finish_sums(shared, ring);
            if (moved)
                lt_scale_rows(sums, factors);
        }
#pragma unroll
        for (int step = 0; step < TILE / 16; step++)
            lt_pack_weights(weights[step], scores, step);
        lt_pin(sums);
    }

    __device__ void store(const expanded_call &call, expanded_shared &shared, const item &own,
                          int group) const {
        int64_t split_offset = own.split * call.split_bytes;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int query = own_query(own, group, half);
            int64_t row = own.token + query - call.first_token;
            char *to = (char *)lt_rows_at(call.output, row, own.head * VALUE).data + split_offset;
            auto [inverse, lse] = softmax.finish(half);
            if (call.output.dtype == LT_F32)
                lt_store_row((float *)to, sums, half, inverse, query >= 0);
            else
                lt_store_row((lt_bf16 *)to, sums, half, inverse, query >= 0,
                             shared.staging[threadIdx.x / LT_WARP]);
            if (call.lse && query >= 0 && threadIdx.x % 4 == 0)
                call.lse[split_offset / sizeof(float) + row * call.heads + own.head] = lse;
        }
    }
};

LT_DEVICE void run_worker(const expanded_call &call, expanded_shared &shared, int group) {
    rings ring;
    if (group == 1)
        end_turn(group);
    for (unsigned count = 0;; count++) {
        const item &own = shared.items[count % ITEM_RING];
        lt_wait(&shared.keys_loaded[ring.keys.index], ring.keys.parity);
        int tiles = lt_uniform(own.tiles);
        if (!tiles)
            break;
        worker self;
        self.take_queries(call, shared, ring, own, group);
        self.weigh_tile<false>(shared, ring, group, 0, call.scale);
        for (int key = TILE; key < tiles * TILE; key += TILE)
            self.weigh_tile<true>(shared, ring, group, key, call.scale);
        self.start_sums(shared, ring);
        self.finish_sums(shared, ring);
        self.store(call, shared, own, group);
    }
    if (group == 0)
        wait_for_turn(group);
}

static __global__ void __launch_bounds__(THREADS, 1)
    attend_expanded(const __grid_constant__ expanded_call call) {
    extern __shared__ __align__(LT_ATOM_BYTES) expanded_shared shared_memory[];
    expanded_shared &shared = *shared_memory;
    int warp = lt_warp_index();
    lt_let_next_start();
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < KEY_STAGES; stage++) {
            lt_barrier_init(&shared.keys_loaded[stage], 1);
            lt_barrier_init(&shared.keys_spent[stage], WORKER_WARPS);
        }
        for (int stage = 0; stage < VALUE_STAGES; stage++) {
            lt_barrier_init(&shared.values_loaded[stage], 1);
            lt_barrier_init(&shared.values_spent[stage], WORKER_WARPS);
        }
        lt_publish_barriers();
    }
    __syncthreads();
    lt_wait_for_inputs();
    if (warp < WORKER_WARPS) {
        lt_take_registers<240>();
        run_worker(call, shared, warp / LT_WARPGROUP_WARPS);
    } else {
        lt_give_registers<24>();
        if (warp == WORKER_WARPS && lt_elect())
            run_loader(call, shared);
    }
}

/* Launching. */

/* The dimensions are column, row in a window of TILE, and the row at which the window starts. A box that ends
 * n rows into its window has zeros and then n rows of the array, never another sequence's rows. */
static bool describe_rows(lt_device *device, lt_rows array, int rows, int columns, CUtensorMap *map) {
    uint64_t row_bytes = array.stride * sizeof(lt_bf16);
    lt_cuda_tensor tensor = {array.data,
                             3,
                             {(uint64_t)columns, TILE, (uint64_t)LT_MAX(rows, 1)},
                             {row_bytes, row_bytes},
                             {LT_LINE_COLUMNS, TILE, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, map);
}

static int items_per_split(const lt_segment &segment, int heads) {
    return (int)lt_ceil_div(segment.query_count, TILE) * heads;
}

/* Splitting pays when the items are too few to keep every block busy to the end. Times are estimated in
 * tiles: starting and finishing an item costs about two, and writing and merging its partial result one. */
static int choose_splits(const lt_slice *slice, int heads, int blocks, int most) {
    int64_t items = 0, tiles = 0, longest = 0;
    for (int i = 0; i < slice->count; i++) {
        int64_t own_items = items_per_split(slice->segments[i], heads);
        int64_t own_tiles = own_items ? lt_ceil_div(slice->segments[i].key_count, TILE) : 0;
        items += own_items;
        tiles += own_items * own_tiles;
        longest = LT_MAX(longest, own_tiles);
    }
    int best = 1;
    double best_time = INFINITY;
    for (int splits = 1; splits <= most; splits++) {
        double overhead = splits > 1 ? 3 : 2, longest_item = (double)longest / splits + overhead;
        double mean = ((double)tiles + (double)items * splits * overhead) / blocks;
        double time = ceil(mean / longest_item) * longest_item + (splits > 1 ? 2 : 0);
        if (time < best_time)
            best = splits, best_time = time;
        if (mean > 3 * longest_item && splits == 1)
            break;
    }
    return best;
}

static void plan_segments(const lt_slice *slice, expanded_call *call) {
    const int64_t cache_bytes = 32 * LT_MIB;
    for (int i = 0; i < slice->count; i++)
        call->segments[i].segment = slice->segments[i];
    std::sort(call->segments, call->segments + slice->count,
              [](const planned_segment &a, const planned_segment &b) {
                  return a.segment.key_count > b.segment.key_count;
              });
    for (int i = 0; i < slice->count; i++) {
        planned_segment *planned = &call->segments[i];
        int64_t bytes = (int64_t)planned->segment.key_count * call->heads * (NOPE + VALUE) * sizeof(lt_bf16);
        int64_t sections = LT_MAX(lt_ceil_div(bytes, cache_bytes), 1);
        planned->section_streams = (int)lt_ceil_div(call->heads * call->splits, sections);
        call->items += items_per_split(planned->segment, call->heads) * call->splits;
        planned->items_end = call->items;
    }
}

/* Sends the call's results to scratch memory, and returns the merge that takes them on to their place. */
static lt_merge_args divert_to_scratch(lt_exec exec, int tokens, expanded_call *call) {
    lt_merge_args merge = {tokens, call->heads, VALUE, call->splits};
    merge.output = call->output;
    merge.lse = call->lse;
    merge.part = call->output = {exec.scratch, LT_F32, (int64_t)call->heads * VALUE};
    merge.part_lse = call->lse = (float *)lt_row(merge.part, tokens);
    merge.part_bytes = call->split_bytes;
    return merge;
}

void lt_hopper_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args) {
    lt_device *device = exec.device;
    const lt_slice *slice = args->slice;
    if (!slice->count)
        return;
    const lt_segment &last = slice->segments[slice->count - 1];
    int heads = args->heads, key_rows = last.key_start + last.key_count;
    int first = slice->segments[0].query_start, tokens = last.query_start + last.query_count - first;
    if (!tokens)
        return;

    expanded_call call = {};
    call.visible = args->visible;
    call.output = lt_rows_at(args->output, first, 0);
    call.lse = args->lse ? args->lse + (int64_t)first * heads : nullptr;
    call.first_token = first;
    call.split_bytes = lt_round_up((int64_t)tokens * heads * (VALUE + 1) * sizeof(float), LT_LINE_BYTES);
    call.counter = lt_cuda(device)->counters;
    call.scale = args->scale * LT_LOG2_E;
    call.heads = heads;
    int fitting = (int)LT_MIN(exec.scratch_bytes / call.split_bytes, (size_t)MAX_SPLITS);
    call.splits = choose_splits(slice, heads, device->processors, fitting);
    plan_segments(slice, &call);
    if (!describe_rows(device, args->queries, first + tokens, heads * KEY, &call.queries) ||
        !describe_rows(device, args->keys_values, key_rows, heads * (NOPE + VALUE), &call.keys_values) ||
        !describe_rows(device, args->rope_keys, key_rows, ROPE, &call.rope_keys))
        return;
    lt_merge_args merge = call.splits > 1 ? divert_to_scratch(exec, tokens, &call) : lt_merge_args{};
    unsigned blocks = LT_MIN(call.items, device->processors);
    lt_launch(device, attend_expanded, {blocks, THREADS, sizeof(expanded_shared)}, call);
    if (call.splits > 1)
        lt_cuda_merge(exec, &merge);
}
