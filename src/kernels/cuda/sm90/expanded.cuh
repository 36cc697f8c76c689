/* Attention with expanded heads, after FlashAttention-3 (Shah et al.).
 *
 * An item is 128 queries of one head against their keys, or against one split of them. Blocks stay resident
 * and draw items from a counter, longest first. In each block one thread loads tiles of keys, and two
 * warpgroups take 64 queries each. They take turns on the tensor cores, so that one's softmax overlaps the
 * other's products.
 *
 * That reads about as much as the L2 cache can give. So with many queries, blocks are *paired*: a cluster of
 * two draws 256 queries, and each tile is copied to both at once. */
#ifndef LT_KERNELS_CUDA_SM90_EXPANDED_CUH
#define LT_KERNELS_CUDA_SM90_EXPANDED_CUH

#include "kernels/cuda/sm90/softmax.cuh"

enum {
    ROPE = 64,
    ITEM_QUERIES = 128,
    QUERY_PANEL_BYTES = ITEM_QUERIES * LT_LINE_BYTES, /* a panel is 64 columns of some rows: one copy */
    VALUE_STAGES = 2,
    PRODUCT_COLUMNS = 128, /* of values */
    ITEM_RING = 4,         /* the loader is never this far ahead */
    WORKER_WARPS = 2 * LT_WARPGROUP_WARPS,
    THREADS = 3 * LT_WARPGROUP,
    TURN_BARRIER = 1,  /* and the next */
    STORE_BARRIER = 3, /* and the next */
};

/* With values of 128 columns, the queries pass through a key stage on their way to registers. Wider sums
 * leave no registers for them, so they stay in shared memory, and the tiles are as large as still fit. */
template <int NOPE_, int VALUE_> struct head_shape {
    static constexpr int NOPE = NOPE_, VALUE = VALUE_, KEY = NOPE + ROPE;
    static constexpr bool QUERIES_IN_REGISTERS = VALUE == PRODUCT_COLUMNS;
    static constexpr int TILE = QUERIES_IN_REGISTERS ? ITEM_QUERIES : 80; /* keys */
    static constexpr int KEY_STAGES = QUERIES_IN_REGISTERS ? 3 : 2;
    static constexpr int KEY_PANELS = KEY / LT_LINE_COLUMNS, VALUE_PANELS = VALUE / LT_LINE_COLUMNS;
    static constexpr int PANEL_BYTES = TILE * LT_LINE_BYTES;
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
    float scale;              /* times log2(e) */
    int heads, splits, items; /* an item of a pair counts once */
    bool paired;
    planned_segment segments[LT_MAX_SEGMENTS];
};

/* Queries and keys are both cut into tiles from their end, so only the first tile is short. Its missing rows
 * come first, and are zeros. */
struct item {
    int tiles; /* 0 when there are no more items */
    int head, split;
    int token, tokens;
    int key_row, keys, position; /* the first key's row in the slice, the count, and the first's position */
    int missing_keys;
};

template <typename Head> struct expanded_shared {
    char keys[Head::KEY_STAGES][Head::KEY_PANELS][Head::PANEL_BYTES];
    char values[VALUE_STAGES][Head::VALUE_PANELS][Head::PANEL_BYTES];
    /* In the end each warp stages its output in its own rows of the first panel. */
    char queries[Head::QUERIES_IN_REGISTERS ? 1 : Head::KEY_PANELS][QUERY_PANEL_BYTES];
    lt_barrier keys_loaded[Head::KEY_STAGES], keys_spent[Head::KEY_STAGES];
    lt_barrier values_loaded[VALUE_STAGES], values_spent[VALUE_STAGES];
    lt_barrier queries_loaded, queries_spent;
    item items[ITEM_RING];
    lt_inbox drawn[ITEM_RING]; /* the first block of a pair sends the other its items' indices */
    int indices[ITEM_RING];
};

template <typename Head> struct rings {
    lt_ring<Head::KEY_STAGES> keys;
    lt_ring<VALUE_STAGES> values;
};

/* The loader. */

/* An item that sees no key has one tile, all masked, so that its output is written like any other. */
template <int TILE> LT_DEVICE item find_item(const expanded_call &call, unsigned index) {
    int at = 0;
    while (index >= call.segments[at].items_end)
        at++;
    index -= at ? call.segments[at - 1].items_end : 0;
    const lt_segment &segment = call.segments[at].segment;
    int span = ITEM_QUERIES << call.paired;
    unsigned blocks = (segment.query_count + span - 1u) / span, streams = call.segments[at].section_streams;
    unsigned stream = index / (blocks * streams) * streams;
    index -= stream * blocks;
    streams = min(streams, call.heads * call.splits - stream);
    stream += index % streams;

    item found;
    int queries_end = segment.query_count - index / streams * span;
    int own_end = queries_end - (call.paired && blockIdx.x % 2 ? ITEM_QUERIES : 0);
    found.tokens = max(min(own_end, (int)ITEM_QUERIES), 0);
    found.token = segment.query_start + max(own_end - ITEM_QUERIES, 0);
    found.head = stream % call.heads;
    found.split = stream / call.heads;
    const lt_visible *visible = call.visible + segment.query_start;
    int first = max(visible[max(queries_end - span, 0)].first - segment.position, 0);
    int end = min(visible[queries_end - 1].end - segment.position, segment.key_count);
    unsigned tiles = (max(end - first, 0) + TILE - 1u) / TILE;
    first = max(first, end - (int)(tiles * (found.split + 1) / call.splits) * TILE);
    end -= tiles * found.split / call.splits * TILE;
    found.key_row = segment.key_start + first;
    found.keys = max(end - first, 0);
    found.position = segment.position + first;
    found.tiles = max((found.keys + TILE - 1) / TILE, 1);
    found.missing_keys = found.tiles * TILE - found.keys;
    return found;
}

/* Loads 64 columns of `rows` rows to the end of a panel: see describe_rows. */
template <int bytes>
LT_DEVICE void load_panel(char (&to)[bytes], const CUtensorMap *map, lt_barrier *loaded, int column, int row,
                          int rows) {
    lt_load_box(lt_shared_address(to), map, loaded, column, rows - bytes / LT_LINE_BYTES, row);
}

/* The blocks of a pair take turns to load a panel for both. */
template <int bytes>
LT_DEVICE void load_key_panel(const expanded_call &call, int turn, char (&to)[bytes], const CUtensorMap *map,
                              lt_barrier *loaded, int column, int row, int rows) {
    if (!call.paired)
        load_panel(to, map, loaded, column, row, rows);
    else if (turn % 2 == blockIdx.x % 2)
        asm volatile(LT_LOAD_BOX(3) ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(
                         lt_shared_address(to)),
                     "l"(map), "r"(lt_shared_address(loaded)), "r"(column), "r"(rows - bytes / LT_LINE_BYTES),
                     "r"(row), "h"((uint16_t)3)
                     : "memory");
}

template <int panels>
LT_DEVICE void load_queries(const expanded_call &call, char (&to)[panels][QUERY_PANEL_BYTES],
                            lt_barrier *loaded, const item &own) {
    lt_arrive_expecting(loaded, sizeof to);
    for (int panel = 0; panel < panels; panel++)
        load_panel(to[panel], &call.queries, loaded, (own.head * panels + panel) * LT_LINE_COLUMNS, own.token,
                   own.tokens);
}

/* `key` is the tile's first, counted from the item's. */
template <typename Head>
LT_DEVICE void load_keys(const expanded_call &call, expanded_shared<Head> &shared, rings<Head> &ring,
                         const item &own, int key) {
    auto &to = shared.keys[ring.keys.index];
    lt_barrier *loaded = &shared.keys_loaded[ring.keys.index];
    int column = own.head * (Head::NOPE + Head::VALUE);
    int row = own.key_row + max(key, 0), rows = Head::TILE + min(key, 0);
    lt_wait(&shared.keys_spent[ring.keys.index], ring.keys.parity ^ 1);
    lt_arrive_expecting(loaded, sizeof to);
    for (int panel = 0; panel < Head::KEY_PANELS - 1; panel++)
        load_key_panel(call, panel, to[panel], &call.keys_values, loaded, column + panel * LT_LINE_COLUMNS,
                       row, rows);
    load_key_panel(call, Head::KEY_PANELS - 1, to[Head::KEY_PANELS - 1], &call.rope_keys, loaded, 0, row,
                   rows);
    ring.keys.advance();
}

template <typename Head>
LT_DEVICE void load_values(const expanded_call &call, expanded_shared<Head> &shared, rings<Head> &ring,
                           const item &own, int key) {
    auto &to = shared.values[ring.values.index];
    lt_barrier *loaded = &shared.values_loaded[ring.values.index];
    int column = own.head * (Head::NOPE + Head::VALUE) + Head::NOPE;
    lt_wait(&shared.values_spent[ring.values.index], ring.values.parity ^ 1);
    lt_arrive_expecting(loaded, sizeof to);
    for (int panel = 0; panel < Head::VALUE_PANELS; panel++)
        load_key_panel(call, panel, to[panel], &call.keys_values, loaded, column + panel * LT_LINE_COLUMNS,
                       own.key_row + max(key, 0), Head::TILE + min(key, 0));
    ring.values.advance();
}

/* Every item is followed by one draw, so the last draw wraps the counter to zero. */
template <typename Head>
LT_DEVICE unsigned draw(const expanded_call &call, expanded_shared<Head> &shared, unsigned count) {
    lt_inbox &inbox = shared.drawn[count % ITEM_RING];
    if (call.paired && blockIdx.x % 2) {
        inbox.expect(sizeof(int));
        inbox.receive(count / ITEM_RING);
        return shared.indices[count % ITEM_RING];
    }
    int index = (gridDim.x >> call.paired) + atomicInc(call.counter, call.items - 1);
    if (call.paired)
        inbox.send(1, &shared.indices[count % ITEM_RING], index);
    return index;
}

/* An item's first key stage announces it. Keys go a tile ahead of values, in the order of their use. */
template <typename Head> LT_DEVICE void run_loader(const expanded_call &call, expanded_shared<Head> &shared) {
    rings<Head> ring;
    unsigned index = blockIdx.x >> call.paired;
    for (unsigned count = 0;; count++) {
        item own = index < call.items ? find_item<Head::TILE>(call, index) : item{};
        lt_wait(&shared.keys_spent[ring.keys.index], ring.keys.parity ^ 1);
        shared.items[count % ITEM_RING] = own;
        if (!own.tiles)
            return lt_arrive(&shared.keys_loaded[ring.keys.index]);
        if constexpr (Head::QUERIES_IN_REGISTERS) {
            load_queries(call, shared.keys[ring.keys.index], &shared.keys_loaded[ring.keys.index], own);
            ring.keys.advance();
        }
        load_keys(call, shared, ring, own, -own.missing_keys);
        if constexpr (!Head::QUERIES_IN_REGISTERS) {
            lt_wait(&shared.queries_spent, count % 2 ^ 1);
            load_queries(call, shared.queries, &shared.queries_loaded, own);
        }
#pragma unroll 1
        for (int key = -own.missing_keys; key < own.keys; key += Head::TILE) {
            if (key + Head::TILE < own.keys)
                load_keys(call, shared, ring, own, key + Head::TILE);
            load_values(call, shared, ring, own, key);
        }
        index = draw(call, shared, count);
    }
}

/* The workers. */

LT_DEVICE void wait_for_turn(int group) {
    lt_named_sync(TURN_BARRIER + group, 2 * LT_WARPGROUP);
}

LT_DEVICE void end_turn(int group) {
    lt_named_arrive(TURN_BARRIER + (group ^ 1), 2 * LT_WARPGROUP);
}

template <int stages>
LT_DEVICE void release(lt_barrier (&spent)[stages], lt_ring<stages> &ring, bool paired) {
    if (lt_elect()) {
        lt_arrive(&spent[ring.index]);
        if (paired)
            lt_arrive_at_rank(&spent[ring.index], blockIdx.x % 2 ^ 1);
    }
    ring.advance();
}

/* The offset of the 16 columns of `step` in a row of panels. */
LT_DEVICE int step_offset(int step, int panel_bytes) {
    return step / 4 * panel_bytes + step % 4 * 32;
}

/* lt_wgmma for 80 keys. */
LT_DEVICE void multiply_keys(float (&sums)[40], uint64_t a, uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %40, 0; wgmma.mma_async.sync.aligned.m64n80k16.f32.bf16.bf16 "
        "{" LT_OPERANDS_32 ", %32, %33, %34, %35, %36, %37, %38, %39}, %41, %42, p, 1, 1, 0, 0; }"
        : LT_SUMS_32, LT_SUMS_4(32), LT_SUMS_4(36)
        : "r"((int)accumulate), "l"(a), "l"(b));
}

/* Which of the item's queries one of this thread's two rows has. Negative if none. */
LT_DEVICE int own_query(const item &own, int group, int half) {
    return ITEM_QUERIES / 2 * group + lt_own_row() + 8 * half - (ITEM_QUERIES - own.tokens);
}

/* One warpgroup's registers while it works on an item. */
template <typename Head> struct worker {
    static constexpr int KEY = Head::KEY, TILE = Head::TILE, PRODUCTS = Head::VALUE / PRODUCT_COLUMNS;
    typedef ::expanded_shared<Head> expanded_shared;
    typedef ::rings<Head> rings;

    bool paired;
    uint32_t queries[KEY / 16][4]; /* if they are in registers */
    float scores[TILE / 2];
    uint32_t weights[TILE / 16][4];
    float sums[Head::VALUE / 2] = {};
    lt_softmax softmax;
    lt_visible seen[2]; /* counted from the start of the item's first tile */

    __device__ auto &product_sums(int product) {
        return ((float(&)[PRODUCTS][PRODUCT_COLUMNS / 2]) sums)[product];
    }

    __device__ void find_bounds(const expanded_call &call, const item &own, int group) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            lt_visible visible = call.visible[own.token + max(own_query(own, group, half), 0)];
            seen[half] = {max(visible.first - own.position, 0) + own.missing_keys,
                          min(visible.end - own.position, own.keys) + own.missing_keys};
        }
    }

    __device__ void take_queries(expanded_shared &shared, rings &ring, int group) {
        uint32_t from = lt_shared_address(shared.keys[ring.keys.index]) +
                        (ITEM_QUERIES / 2 * group + lt_addressed_row()) * LT_LINE_BYTES + lt_addressed_byte();
#pragma unroll
        for (int step = 0; step < KEY / 16; step++)
            lt_load_matrices(queries[step], lt_swizzle(from + step_offset(step, QUERY_PANEL_BYTES)));
        __syncwarp();
        release(shared.keys_spent, ring.keys, paired);
    }

    __device__ void start_scores(expanded_shared &shared, const rings &ring, int group) {
        uint64_t keys = lt_matrix(lt_shared_address(shared.keys[ring.keys.index]), LT_ATOM_BYTES);
        uint64_t own =
            lt_matrix(lt_shared_address(shared.queries) + group * QUERY_PANEL_BYTES / 2, LT_ATOM_BYTES);
        lt_wgmma_begin();
#pragma unroll
        for (int step = 0; step < KEY / 16; step++) {
            uint64_t b = lt_matrix_at(keys, step_offset(step, Head::PANEL_BYTES));
            if constexpr (Head::QUERIES_IN_REGISTERS)
                lt_wgmma<LT_B_N_BY_K>(scores, queries[step], b, step);
            else
                multiply_keys(scores, lt_matrix_at(own, step_offset(step, QUERY_PANEL_BYTES)), b, step);
        }
        lt_wgmma_commit();
    }

    __device__ void start_sums(expanded_shared &shared, const rings &ring) {
        uint64_t values =
            lt_matrix(lt_shared_address(shared.values[ring.values.index]), LT_ATOM_BYTES, Head::PANEL_BYTES);
        lt_wait(&shared.values_loaded[ring.values.index], ring.values.parity);
        lt_wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE / 16; step++)
#pragma unroll
            for (int product = 0; product < PRODUCTS; product++)
                lt_wgmma<LT_B_K_BY_N>(
                    product_sums(product), weights[step],
                    lt_matrix_at(values, 2 * (product * Head::PANEL_BYTES + step * LT_ATOM_BYTES)), true);
        lt_wgmma_commit();
    }

    __device__ void finish_sums(expanded_shared &shared, rings &ring) {
        lt_wgmma_wait<0>();
        lt_pin(sums);
        release(shared.values_spent, ring.values, paired);
    }

    /* With `summing`, the tile before is added to the sums while this one's softmax runs. */
    template <bool summing>
    __device__ void weigh_tile(expanded_shared &shared, rings &ring, int group, int key, float scale) {
        lt_wait(&shared.keys_loaded[ring.keys.index], ring.keys.parity);
        wait_for_turn(group);
        start_scores(shared, ring, group);
        if (summing)
            start_sums(shared, ring);
        end_turn(group);
        lt_wgmma_wait<summing>();
        lt_pin(scores);
        release(shared.keys_spent, ring.keys, paired);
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

    __device__ void store(const expanded_call &call, expanded_shared &shared, const item &own, int group) {
        int64_t split_offset = own.split * call.split_bytes;
        char *staging = shared.queries[0] + threadIdx.x / LT_WARP * 16 * LT_LINE_BYTES;
        if (!Head::QUERIES_IN_REGISTERS)
            lt_named_sync(STORE_BARRIER + group, LT_WARPGROUP); /* no warp still reads the queries */
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int query = own_query(own, group, half);
            int64_t row = own.token + query - call.first_token;
            char *to = (char *)lt_rows_at(call.output, row, own.head * Head::VALUE).data + split_offset;
            auto [inverse, lse] = softmax.finish(half);
            if (call.output.dtype == LT_F32) {
                lt_store_row((float *)to, sums, half, inverse, query >= 0);
            } else {
#pragma unroll
                for (int product = 0; product < PRODUCTS; product++)
                    lt_store_row((lt_bf16 *)to + product * PRODUCT_COLUMNS, product_sums(product), half,
                                 inverse, query >= 0, staging);
            }
            if (call.lse && query >= 0 && threadIdx.x % 4 == 0)
                call.lse[split_offset / sizeof(float) + row * call.heads + own.head] = lse;
        }
        if (!Head::QUERIES_IN_REGISTERS) {
            lt_fence_async();
            __syncwarp();
            if (lt_elect())
                lt_arrive(&shared.queries_spent);
        }
    }
};

template <typename Head>
LT_DEVICE void run_worker(const expanded_call &call, expanded_shared<Head> &shared, int group) {
    rings<Head> ring;
    if (group == 1)
        end_turn(group);
    for (unsigned count = 0;; count++) {
        const item &own = shared.items[count % ITEM_RING];
        lt_wait(&shared.keys_loaded[ring.keys.index], ring.keys.parity);
        int tiles = lt_uniform(own.tiles);
        if (!tiles)
            break;
        worker<Head> self;
        self.paired = call.paired;
        self.find_bounds(call, own, group);
        if constexpr (Head::QUERIES_IN_REGISTERS)
            self.take_queries(shared, ring, group);
        else
            lt_wait(&shared.queries_loaded, count % 2);
        self.template weigh_tile<false>(shared, ring, group, 0, call.scale);
        for (int key = Head::TILE; key < tiles * Head::TILE; key += Head::TILE)
            self.template weigh_tile<true>(shared, ring, group, key, call.scale);
        self.start_sums(shared, ring);
        self.finish_sums(shared, ring);
        self.store(call, shared, own, group);
    }
    if (group == 0)
        wait_for_turn(group);
    if (call.paired) { /* no block ends while the other may signal it */
        lt_cluster_arrive();
        lt_cluster_wait();
    }
}

template <typename Head>
static __global__ void __launch_bounds__(THREADS, 1)
    attend_expanded(const __grid_constant__ expanded_call call) {
    extern __shared__ __align__(LT_ATOM_BYTES) char shared_memory[];
    expanded_shared<Head> &shared = *(expanded_shared<Head> *)shared_memory;
    static_assert(sizeof shared <= 227 * 1024, "the most that a block may have");
    int warp = lt_warp_index();
    lt_let_next_start();
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < Head::KEY_STAGES; stage++) {
            lt_barrier_init(&shared.keys_loaded[stage], 1);
            lt_barrier_init(&shared.keys_spent[stage], WORKER_WARPS << call.paired);
        }
        for (int stage = 0; stage < VALUE_STAGES; stage++) {
            lt_barrier_init(&shared.values_loaded[stage], 1);
            lt_barrier_init(&shared.values_spent[stage], WORKER_WARPS << call.paired);
        }
        lt_barrier_init(&shared.queries_loaded, 1);
        lt_barrier_init(&shared.queries_spent, WORKER_WARPS);
        for (lt_inbox &inbox : shared.drawn)
            inbox.init();
        lt_publish_barriers();
    }
    __syncthreads();
    if (call.paired) {
        lt_cluster_arrive();
        lt_cluster_wait();
    }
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

#endif
