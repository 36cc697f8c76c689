/* The shared memory of attention over the paged cache, and the warp that fills it. A ring of three stages
 * takes each piece's queries and then its tiles:
 *
 *     loader --loaded--> scorer --weighed--> summers --spent--> loader */
#ifndef LT_KERNELS_CUDA_SM90_PAGED_LOADER_CUH
#define LT_KERNELS_CUDA_SM90_PAGED_LOADER_CUH

#include "kernels/cuda/sm90/paged_merge.cuh"

enum {
    STAGES = 3,
    ROW_BYTES = WIDTH * sizeof(lt_bf16),
    ROW_LINES = WIDTH / LT_LINE_COLUMNS,
    /* A tile is eight bands of 8 keys, and a band is nine atoms side by side. Once the tile is scored, its
     * weights replace the last of each nine, the rotated columns. */
    BANDS = TILE_KEYS / LT_ATOM_ROWS,
    BAND_BYTES = LT_ATOM_ROWS * ROW_BYTES,
    ROPE_OFFSET = LATENT / LT_LINE_COLUMNS * LT_ATOM_BYTES,
    STAGE_BYTES = BANDS * BAND_BYTES,
    /* A product takes 16 columns in a step. The scorer has registers for all but five steps of queries. */
    STEPS = WIDTH / 16,
    SHARED_STEPS = 5,
    REGISTER_STEPS = STEPS - SHARED_STEPS,
    PIECE_RING = 3, /* a piece fills two stages or more, so the loader is never this far ahead */
};

/* A place in a piece's keys. The lanes of a warp hold the pages of the next four tiles, a band each. */
struct cursor {
    int position, end; /* of the next tile's first key, and after the piece's last tile */
    int length;        /* of the sequence */
    int seat;

    /* Counting from the next tile's first. */
    __device__ int own_band() const {
        return (threadIdx.x - position / LT_ATOM_ROWS) % LT_WARP;
    }

    __device__ int own_position() const {
        return position + own_band() * LT_ATOM_ROWS;
    }

    /* -1 if the band does not exist. */
    __device__ int own_page(const paged_call &call) const {
        const int32_t *table = call.batch.page_tables + (int64_t)seat * call.batch.table_stride;
        return own_position() < min(end, length) ? table[own_position() >> call.page_shift] : -1;
    }
};

/* In shared memory, because the loader's warp is a summer too and has no registers to spare. */
struct loader {
    share left;
    cursor keys;
    unsigned pieces; /* how many it has begun */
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
    lt_barrier copied;       /* the parts to merge */
    piece pieces[PIECE_RING];
    loader load;
    split_units splits;
};
static_assert(sizeof(paged_shared) <= 227 * 1024, "the most that a block may have");

typedef lt_ring<STAGES> stage_ring;

LT_DEVICE uint32_t stage_address(const paged_shared &shared, int stage) {
    return lt_shared_address(shared.stages) + stage * STAGE_BYTES;
}

LT_DEVICE cursor keys_of(const paged_call &call, const piece &own, const share &left) {
    return {own.position, own.position + own.tiles * TILE_KEYS, own.length,
            own.tiles ? call.batch.seats[left.sequence] : 0};
}

/* Returns the lane's page. The piece after the last has no tiles and no rows, and tells everyone to stop. */
LT_DEVICE int begin_piece(const paged_call &call, paged_shared &shared, share left) {
    piece own = take_piece(call, &left);
    cursor keys = keys_of(call, own, left);
    int page = keys.own_page(call);
    __syncwarp();
    if (lt_elect()) {
        unsigned index = shared.load.pieces;
        shared.pieces[index % PIECE_RING] = own;
        shared.load = {left, keys, index + 1, loader::QUERIES};
        shared.splits.opened |= own.tiles && own.kind == OPENS;
    }
    return page;
}

/* Only the loader waits for the kernel before, here at the last moment. The others act on what it loads. */
LT_DEVICE void load_queries(const paged_call &call, paged_shared &shared, int stage, const piece &own) {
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

/* A tile comes in boxes as large as the pages allow, and page -1 gives zeros. A pair takes turns. */
LT_DEVICE void load_keys(const paged_call &call, paged_shared &shared, int stage, const cursor &keys,
                         int page) {
    int band = keys.own_band(), bands = call.box_bands;
    const int at[5] = {0, 0, 0, (keys.own_position() & (call.cache.page_size - 1)) / LT_ATOM_ROWS, page};
    uint32_t to = stage_address(shared, stage) + band * BAND_BYTES;
    if (lt_elect())
        lt_arrive_expecting(&shared.loaded[stage], STAGE_BYTES);
    if (band >= BANDS || band & (bands - 1))
        return;
    if (!call.paired)
        lt_stream_box(to, &call.keys, &shared.loaded[stage], at);
    else if ((band & bands) == blockIdx.x % 2 * bands)
        lt_stream_box_to_pair(to, &call.keys, &shared.loaded[stage], at);
}

/* Fills a free stage with whatever comes next. `page` is the lane's, as the cursor has it. */
LT_DEVICE void fill_stage(const paged_call &call, paged_shared &shared, int stage, int *page) {
    loader &load = shared.load;
    __syncwarp();
    cursor keys = load.keys;
    int next = lt_uniform(load.next);
    __syncwarp();
    if (next == loader::QUERIES) {
        load_queries(call, shared, stage, shared.pieces[(load.pieces - 1) % PIECE_RING]);
        if (lt_elect())
            load.next = keys.position < keys.end ? loader::KEYS : loader::NOTHING;
    } else if (next == loader::KEYS) {
        load_keys(call, shared, stage, keys, *page);
        keys.position += TILE_KEYS;
        if (lt_elect())
            load.keys.position = keys.position;
        if (lt_uniform(keys.position == keys.end))
            *page = begin_piece(call, shared, load.left);
        else if (keys.own_band() >= LT_WARP - BANDS)
            *page = keys.own_page(call);
    }
}

/* Returns the lane's page. */
LT_DEVICE int start_loading(const paged_call &call, paged_shared &shared, const share &own) {
    int page = begin_piece(call, shared, own);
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
 * but the L2 cache stays coherent. The blocks of a team share the work. */
LT_DEVICE void prefetch_share(const paged_call &call, paged_shared &shared, share left) {
    piece own = take_piece(call, &left);
    if (own.rows)
        lt_prefetch_to_l2(call.batch.visible + (unsigned)own.first_row / call.heads);
    cursor keys = keys_of(call, own, left);
    int page = keys.own_page(call), row = keys.own_position() & (call.cache.page_size - 1);
    int band = keys.own_band();
#pragma unroll 1
    for (int tile = 0; tile < LT_WARP / BANDS; tile++) {
        if (__any_sync(LT_ALL_LANES, lt_phase_ended(&shared.inputs_ready, 0)))
            return;
        if (band / BANDS == tile && band % call.team_size == blockIdx.x && page >= 0)
            lt_prefetch_bytes(lt_paged_row(&call.cache, page, row), BAND_BYTES);
    }
}

#endif
