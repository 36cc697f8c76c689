/* The shared memory of attention over FP8 rows, and the warpgroup that fills it. Rows are copied as they are
 * stored, whether a page table or a list names them. A ring of stages takes each split's queries, and then
 * its tiles. */
#ifndef LT_KERNELS_CUDA_SM90_FP8_LOADER_CUH
#define LT_KERNELS_CUDA_SM90_FP8_LOADER_CUH

#include "kernels/cuda/attention/e4m3.cuh"
#include "kernels/cuda/sm90/work_merge.cuh"

enum {
    MAX_STAGES = 4,
    WARP_KEYS = TILE_KEYS / LT_WARPGROUP_WARPS,
    SLABS = WIDTH / LT_LINE_COLUMNS, /* a slab is 64 columns of every query */
};

struct fp8_call : work_plan {
    lt_rows queries;
    lt_paged_rows cache;
    int page_shift, stages;
    bool rereads; /* other blocks read the same keys, so the L2 cache should keep them */
    bool lists;   /* the batch's page tables are lists of slots, and its lengths their counts */
    float scale;  /* times log2(e) */
};

/* A row in a stage. An odd number of 16-byte vectors keeps ldmatrix free of bank conflicts. */
template <bool DS_MLA> struct staged_row {
    static constexpr int STORED_BYTES = DS_MLA ? (int)LT_DS_ROW_BYTES : WIDTH;
    static constexpr int ROPE_AT = DS_MLA ? (int)LT_DS_ROPE_AT : LATENT;
    static constexpr int SCALES_AT = DS_MLA ? (int)LT_DS_SCALES_AT : WIDTH;
    static constexpr int PITCH = STORED_BYTES | 16;
};

struct staged_query {
    uint4 vectors[WIDTH / VECTOR];
    lt_visible visible;
    int32_t first_row;
};

/* `Space` is what the attending warpgroups keep. It also gives their number, the ROWS of a block, the
 * STAGE_ROWS queries in a stage, and the SPENDERS whose arrivals free a stage. Only call.stages of the stages
 * exist. */
template <bool DS_MLA_, typename Space_> struct fp8_shared {
    typedef Space_ Space;
    static constexpr bool DS_MLA = DS_MLA_;
    static constexpr int STAGE_ROWS = Space::STAGE_ROWS;
    typedef staged_row<DS_MLA> row;
    static_assert(STAGE_ROWS * sizeof(staged_query) <= TILE_KEYS * row::PITCH);

    lt_barrier loaded[MAX_STAGES], spent[MAX_STAGES], copied;
    lt_barrier weighed[2], summed[2];                 /* within a wide block */
    split splits[MAX_STAGES];                         /* with a stage of queries */
    uint32_t present[MAX_STAGES][LT_WARPGROUP_WARPS]; /* with a tile: a bit for each key that exists */
    merge_plan merging;
    Space space; /* the merge takes the place of this and of the stages */
    char stages[MAX_STAGES][TILE_KEYS * row::PITCH];
};

struct stage_ring {
    int index = 0, parity = 0;

    __device__ void advance(const fp8_call &call) {
        if (++index == call.stages) {
            index = 0;
            parity ^= 1;
        }
    }
};

/* The keys of a split. Both halves of a loading warp look after the same 16 keys of each tile. */
struct key_cursor {
    const int32_t *table;
    int position, end; /* of the lane's next key, and of the keys that exist */

    __device__ key_cursor(const fp8_call &call, const split &own, int sequence) {
        int batch_slot = call.lists ? sequence : call.batch.batch_slots[sequence];
        table = call.batch.page_tables + (int64_t)batch_slot * call.batch.table_stride;
        position = own.position + threadIdx.x % LT_WARPGROUP / LT_WARP * WARP_KEYS + threadIdx.x % WARP_KEYS;
        end = min(own.position + own.tiles * TILE_KEYS, own.length);
    }

    /* The page or the slot of the lane's key, `ahead` tiles on. Negative if there is no key. */
    __device__ int entry(const fp8_call &call, int ahead) const {
        int at = position + ahead * TILE_KEYS;
        return at < end ? table[call.lists ? at : at >> call.page_shift] : -1;
    }

    __device__ const char *page(const fp8_call &call, int entry) const {
        unsigned index = max(entry, 0) >> (call.lists ? call.page_shift : 0);
        return (const char *)call.cache.data + (uint64_t)index * call.cache.page_bytes;
    }

    __device__ unsigned row(const fp8_call &call, int entry, int ahead = 0) const {
        return (call.lists ? entry : position + ahead * TILE_KEYS) & (call.cache.page_size - 1);
    }
};

/* A thread's copies arrive by themselves. The warp's plain stores need an arrival of their own. */
template <typename Shared> LT_DEVICE void hand_over(const fp8_call &call, Shared &shared, stage_ring &ring) {
    lt_arrive_after_copies(&shared.loaded[ring.index]);
    if (threadIdx.x % LT_WARP == 0)
        lt_arrive(&shared.loaded[ring.index]);
    ring.advance(call);
}

/* Eight lanes copy a query. Those past the split's rows become zeros. */
template <typename Shared>
LT_DEVICE void load_queries(const fp8_call &call, Shared &shared, int stage, const split &own, int first) {
    int lane = threadIdx.x % 8;
    if (threadIdx.x % LT_WARPGROUP == 0)
        shared.splits[stage] = own;
#pragma unroll 1
    for (int row = threadIdx.x % LT_WARPGROUP / 8; row < Shared::STAGE_ROWS; row += LT_WARPGROUP / 8) {
        bool present = first + row < own.rows;
        unsigned at = present ? own.first_row + first + row : 0, token = at / call.heads;
        const lt_bf16 *from = (const lt_bf16 *)call.queries.data + token * call.queries.stride +
                              (at - token * call.heads) * WIDTH;
        staged_query *to = (staged_query *)shared.stages[stage] + row;
#pragma unroll
        for (int vector = 0; vector < WIDTH / VECTOR; vector += 8)
            lt_copy_async(lt_shared_address(&to->vectors[vector + lane]), from + (vector + lane) * VECTOR,
                          present);
        if (lane < 2 && !call.lists)
            lt_copy_small_async<4>(lt_shared_address(&to->visible.first + lane),
                                   &call.batch.visible[token].first + lane, present);
        if (lane == 2 && call.first_rows)
            lt_copy_small_async<4>(lt_shared_address(&to->first_row), call.first_rows + token, present);
    }
}

/* lt_copy_async from a page that is read whole, so the L2 cache may fetch ahead. */
LT_DEVICE void copy_from_page(uint32_t to, const void *from, bool present, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(present ? 16 : 0), "l"(policy)
                 : "memory");
}

/* The whole warp copies each latent, so that few sectors are fetched twice. Keys that do not exist become
 * zeros, since NaN would survive a weight of zero. */
template <bool LISTS, typename Shared>
LT_DEVICE void load_tile(const fp8_call &call, Shared &shared, int stage, const key_cursor &keys, int entry) {
    typedef typename Shared::row row;
    constexpr int ROPE_LANES = (Shared::DS_MLA ? 2 * ROPE : ROPE) / 16;
    int lane = threadIdx.x % LT_WARP, warp = threadIdx.x % LT_WARPGROUP / LT_WARP;
    const char *page = keys.page(call, entry), *own = page + keys.row(call, entry) * row::STORED_BYTES;
    uint32_t present = __ballot_sync(LT_ALL_LANES, entry >= 0);
    uint32_t to = lt_shared_address(shared.stages[stage]) + warp * WARP_KEYS * row::PITCH;
    uint64_t policy = lt_evict_first();
    if (call.rereads)
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    auto copy = [&](int key, int byte) {
        const char *from = (const char *)__shfl_sync(LT_ALL_LANES, (uint64_t)own, key);
        if constexpr (LISTS)
            lt_copy_async(to + key * row::PITCH + byte, from + byte, present >> key & 1);
        else
            copy_from_page(to + key * row::PITCH + byte, from + byte, present >> key & 1, policy);
    };
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key++)
        copy(key, 16 * lane);
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += LT_WARP / ROPE_LANES)
        copy(key + lane / ROPE_LANES, row::ROPE_AT + 16 * (lane % ROPE_LANES));
    to += lane * row::PITCH + row::SCALES_AT;
    if (Shared::DS_MLA && lane < WARP_KEYS)
        lt_copy_async(to, own + row::SCALES_AT, entry >= 0);
    else if (!Shared::DS_MLA && lane < WARP_KEYS && call.cache.format == LT_ROWS_FP8_SCALED)
        lt_copy_small_async<8>(
            to, page + call.cache.page_size * WIDTH + keys.row(call, entry) * sizeof(float2), entry >= 0);
    if (lane == 0)
        shared.present[stage][warp] = present;
}

/* While the kernel before still runs, asks for the first two tiles. That kernel may yet write them, but the
 * L2 cache stays coherent. */
template <typename Shared> LT_DEVICE void prefetch_share(const fp8_call &call, share left) {
    constexpr int BYTES = Shared::row::STORED_BYTES;
    split own = take_split(call, &left);
    if (!own.tiles || blockIdx.x)
        return;
    key_cursor keys(call, own, left.sequence);
    int ahead = threadIdx.x % LT_WARP / WARP_KEYS, entry = keys.entry(call, ahead);
    const char *row = keys.page(call, entry) + keys.row(call, entry, ahead) * BYTES;
#pragma unroll
    for (int byte = 0; byte < BYTES && entry >= 0; byte += LT_LINE_BYTES)
        lt_prefetch_to_l2(row + byte);
}

/* Only the loader waits for the kernel before: the others act on what it loads. A split without tiles tells
 * them to stop. */
template <typename Shared> LT_DEVICE void run_loader(const fp8_call &call, Shared &shared, share left) {
    stage_ring ring;
    bool opened = false;
    for (split own; (own = take_split(call, &left)).tiles;) {
        opened |= own.kind == OPENS;
        if (!own.rows)
            continue;
        key_cursor keys(call, own, left.sequence);
        int entry = keys.entry(call, 0);
        lt_wait_for_inputs();
#pragma unroll 1
        for (int first = 0; first < Shared::Space::ROWS; first += Shared::STAGE_ROWS) {
            lt_wait(&shared.spent[ring.index], ring.parity ^ 1);
            load_queries(call, shared, ring.index, own, first);
            hand_over(call, shared, ring);
        }
#pragma unroll 1
        for (int tile = 0; tile < own.tiles; tile++, keys.position += TILE_KEYS) {
            int next = keys.entry(call, 1);
            lt_wait(&shared.spent[ring.index], ring.parity ^ 1);
            if (call.lists)
                load_tile<true>(call, shared, ring.index, keys, entry);
            else
                load_tile<false>(call, shared, ring.index, keys, entry);
            hand_over(call, shared, ring);
            entry = next;
        }
    }
    lt_wait_for_inputs();
    lt_wait(&shared.spent[ring.index], ring.parity ^ 1);
    if (threadIdx.x % LT_WARPGROUP == 0) {
        shared.splits[ring.index].tiles = 0;
        shared.merging.opened = opened;
    }
    hand_over(call, shared, ring);
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

#endif
