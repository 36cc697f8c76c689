/* The shared memory of attention over the paged cache, and the warp that fills it. A ring of three stages
 * takes each split's queries and then its tiles:
 *
 *     loader --loaded--> QK warpgroup --weighed--> PV warpgroups --spent--> loader */
#ifndef LT_KERNELS_CUDA_SM90_PAGED_LOADER_CUH
#define LT_KERNELS_CUDA_SM90_PAGED_LOADER_CUH

#include "kernels/cuda/sm90/work_merge.cuh"

enum {
    BLOCK_ROWS = MAX_BLOCK_ROWS,
    THREADS = 3 * LT_WARPGROUP,
    STAGES = 3,
    ROW_BYTES = WIDTH * sizeof(lt_bf16),
    ROW_LINES = WIDTH / LT_LINE_COLUMNS,
    /* A tile is eight atom rows of 8 keys, and an atom row is nine atoms side by side. Once the tile is
     * scored, its weights replace the last of each nine, the rotated columns. */
    ATOM_ROWS = TILE_KEYS / LT_ATOM_ROWS,
    ATOM_ROW_BYTES = LT_ATOM_ROWS * ROW_BYTES,
    ROPE_OFFSET = LATENT / LT_LINE_COLUMNS * LT_ATOM_BYTES,
    STAGE_BYTES = ATOM_ROWS * ATOM_ROW_BYTES,
    /* A product takes 16 columns in a step. The QK warpgroup has registers for all but five steps of queries.
     */
    STEPS = WIDTH / 16,
    SHARED_STEPS = 5,
    REGISTER_STEPS = STEPS - SHARED_STEPS,
    SPLIT_RING = 3, /* a split fills two stages or more, so the loader is never this far ahead */
};

struct paged_call : work_plan {
    CUtensorMap queries, keys;
    int page_shift;
    int box_heads, box_atom_rows; /* what one copy moves: rows of queries, and atom rows of 8 keys */
    bool paired;                  /* clusters of two blocks share each copy of keys */
    bool rereads;                 /* other clusters read the same keys, so the L2 cache should keep them */
    float scale;                  /* times log2(e) */
    lt_paged_rows cache;
};

/* A place in a split's keys. The lanes of a warp hold the pages of the next four tiles, an atom row each. */
struct cursor {
    int position, end; /* of the next tile's first key, and after the split's last tile */
    int length;        /* of the sequence */
    int batch_slot;

    /* Counting from the next tile's first. */
    __device__ int own_atom_row() const {
        return (threadIdx.x - position / LT_ATOM_ROWS) % LT_WARP;
    }

    __device__ int own_position() const {
        return position + own_atom_row() * LT_ATOM_ROWS;
    }

    /* -1 if the atom row does not exist. */
    __device__ int own_page(const paged_call &call) const {
        const int32_t *table = call.batch.page_tables + (int64_t)batch_slot * call.batch.table_stride;
        return own_position() < min(end, length) ? table[own_position() >> call.page_shift] : -1;
    }
};

/* In shared memory, because the loader's warp is a PV warpgroup too and has no registers to spare. */
struct loader {
    share left;
    cursor keys;
    unsigned splits; /* how many it has begun */
    enum { QUERIES, KEYS, NOTHING } next;
};

struct paged_shared {
    union {
        char stages[STAGES][STAGE_BYTES];
        merge_space merge;
    };
    char queries[SHARED_STEPS][LT_PLAIN_MATRIX_BYTES];
    float factors[STAGES][BLOCK_ROWS]; /* for the sums so far, before a tile is added */
    lt_barrier loaded[STAGES], weighed[STAGES], spent[STAGES];
    lt_barrier inputs_ready; /* the kernel before has ended */
    lt_barrier copied;       /* the splits to merge */
    split splits[SPLIT_RING];
    loader load;
    merge_plan merging;
};
static_assert(sizeof(paged_shared) <= 227 * 1024, "the most that a block may have");

typedef lt_ring<STAGES> stage_ring;

LT_DEVICE uint32_t stage_address(const paged_shared &shared, int stage) {
    return lt_shared_address(shared.stages) + stage * STAGE_BYTES;
}

LT_DEVICE cursor keys_of(const paged_call &call, const split &own, const share &left) {
    return {own.position, own.position + own.tiles * TILE_KEYS, own.length,
            own.tiles ? call.batch.batch_slots[left.sequence] : 0};
}

/* Returns the lane's page. The split after the last has no tiles and no rows, and tells everyone to stop. */
LT_DEVICE int begin_split(const paged_call &call, paged_shared &shared, share left) {
    split own = take_split(call, &left);
    cursor keys = keys_of(call, own, left);
    int page = keys.own_page(call);
    __syncwarp();
    if (lt_elect()) {
        unsigned index = shared.load.splits;
        shared.splits[index % SPLIT_RING] = own;
        shared.load = {left, keys, index + 1, loader::QUERIES};
        shared.merging.opened |= own.tiles && own.kind == OPENS;
    }
    return page;
}

/* Only the loader waits for the kernel before, here at the last moment. The others act on what it loads. */
LT_DEVICE void load_queries(const paged_call &call, paged_shared &shared, int stage, const split &own) {
    if (lt_elect())
        lt_arrive_expecting(&shared.loaded[stage], own.rows * ROW_BYTES);
#pragma unroll 1
    for (int row = threadIdx.x % LT_WARP * call.box_heads; row < own.rows; row += LT_WARP * call.box_heads) {
        unsigned token = (unsigned)(own.first_row + row) / call.heads;
        lt_wait_for_inputs();
        lt_load_box(stage_address(shared, stage) + row * ROW_BYTES, &call.queries, &shared.loaded[stage], 0,
                    0, own.first_row + row - token * call.heads, token);
    }
    lt_wait_for_inputs(); /* in lanes without a box too */
}

/* A pair's copy goes to `to` and `barrier` in both blocks. */
LT_DEVICE void load_key_box(const paged_call &call, uint32_t to, lt_barrier *barrier, int atom_row,
                            int page) {
    uint64_t policy = lt_evict_first();
    if (call.rereads)
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    if (call.paired)
        asm volatile(LT_LOAD_BOX(5) ".multicast::cluster.L2::cache_hint"
                                    " [%0], [%1, {%3, %3, %3, %4, %5}], [%2], %7, %6;" ::"r"(to),
                     "l"(&call.keys), "r"(lt_shared_address(barrier)), "r"(0), "r"(atom_row), "r"(page),
                     "l"(policy), "h"((uint16_t)3)
                     : "memory");
    else
        asm volatile(LT_LOAD_BOX(5) ".L2::cache_hint [%0], [%1, {%3, %3, %3, %4, %5}], [%2], %6;" ::"r"(to),
                     "l"(&call.keys), "r"(lt_shared_address(barrier)), "r"(0), "r"(atom_row), "r"(page),
                     "l"(policy)
                     : "memory");
}

/* A tile comes in boxes as large as the pages allow, and page -1 gives zeros. A pair takes turns. */
LT_DEVICE void load_keys(const paged_call &call, paged_shared &shared, int stage, const cursor &keys,
                         int page) {
    int atom_row = keys.own_atom_row(), atom_rows = call.box_atom_rows;
    int in_page = (keys.own_position() & (call.cache.page_size - 1)) / LT_ATOM_ROWS;
    uint32_t to = stage_address(shared, stage) + atom_row * ATOM_ROW_BYTES;
    if (lt_elect())
        lt_arrive_expecting(&shared.loaded[stage], STAGE_BYTES);
    if (atom_row >= ATOM_ROWS || atom_row & (atom_rows - 1))
        return;
    if (!call.paired || (atom_row & atom_rows) == blockIdx.x % 2 * atom_rows)
        load_key_box(call, to, &shared.loaded[stage], in_page, page);
}

/* Fills a free stage with whatever comes next. `page` is the lane's, as the cursor has it. */
LT_DEVICE void fill_stage(const paged_call &call, paged_shared &shared, int stage, int *page) {
    loader &load = shared.load;
    __syncwarp();
    cursor keys = load.keys;
    int next = lt_uniform(load.next);
    __syncwarp();
    if (next == loader::QUERIES) {
        load_queries(call, shared, stage, shared.splits[(load.splits - 1) % SPLIT_RING]);
        if (lt_elect())
            load.next = keys.position < keys.end ? loader::KEYS : loader::NOTHING;
    } else if (next == loader::KEYS) {
        load_keys(call, shared, stage, keys, *page);
        keys.position += TILE_KEYS;
        if (lt_elect())
            load.keys.position = keys.position;
        if (lt_uniform(keys.position == keys.end))
            *page = begin_split(call, shared, load.left);
        else if (keys.own_atom_row() >= LT_WARP - ATOM_ROWS)
            *page = keys.own_page(call);
    }
}

/* Returns the lane's page. */
LT_DEVICE int start_loading(const paged_call &call, paged_shared &shared, const share &own) {
    int page = begin_split(call, shared, own);
    if (call.paired)
        lt_cluster_wait(); /* the pair's barriers exist */
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) {
        fill_stage(call, shared, stage, &page);
        if (stage == 0 && lt_elect())
            lt_arrive(&shared.inputs_ready);
    }
    return page;
}

/* While the kernel before still runs, another warp asks for the first tiles. That kernel may yet write them,
 * but the L2 cache stays coherent. The blocks of a CTA group share the work. */
LT_DEVICE void prefetch_share(const paged_call &call, paged_shared &shared, share left) {
    split own = take_split(call, &left);
    if (own.rows)
        lt_prefetch_to_l2(call.batch.visible + (unsigned)own.first_row / call.heads);
    cursor keys = keys_of(call, own, left);
    int page = keys.own_page(call), row = keys.own_position() & (call.cache.page_size - 1);
    int atom_row = keys.own_atom_row();
#pragma unroll 1
    for (int tile = 0; tile < LT_WARP / ATOM_ROWS; tile++) {
        if (__any_sync(LT_ALL_LANES, lt_phase_ended(&shared.inputs_ready, 0)))
            return;
        if (atom_row / ATOM_ROWS == tile && atom_row % call.group_size == blockIdx.x && page >= 0)
            lt_prefetch_bytes(lt_paged_row(&call.cache, page, row), ATOM_ROW_BYTES);
    }
}

#endif
