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
    /* A tile is eight bands of 8 keys, and a band is nine atoms side by side. Once the tile is scored, its
     * weights replace the last of each nine, the rotated columns. */
    BANDS = TILE_KEYS / LT_ATOM_ROWS,
    BAND_BYTES = LT_ATOM_ROWS * ROW_BYTES,
    ROPE_OFFSET = LATENT / LT_LINE_COLUMNS * LT_ATOM_BYTES,
    STAGE_BYTES = BANDS * BAND_BYTES,
    /* A product takes 16 columns in a step. The scorer has registers for all but five steps of queries. */
    STEPS = WIDTH / 16,
    REGISTER_STEPS = STEPS - 5,
    PIECE_RING = 4, /* a piece fills two stages or more, so the loader is never this far ahead */
};

struct paged_shared {
    union {
        char stages[STAGES][STAGE_BYTES];
        merge_space merge;
    };
    char queries[STEPS - REGISTER_STEPS][LT_PLAIN_MATRIX_BYTES];
    float factors[STAGES][BLOCK_ROWS]; /* for the sums so far, before a tile is added */
    lt_barrier loaded[STAGES], weighed[STAGES], spent[STAGES], parts_copied;
    piece pieces[PIECE_RING];
    split_units splits;
    share left;
    unsigned loading;           /* the number of the loader's piece */
    volatile bool inputs_ready; /* the kernel before has ended */
};

typedef lt_ring<STAGES> stage_ring;

LT_DEVICE uint32_t stage_address(const paged_shared &shared, int stage) {
    return lt_shared_address(shared.stages) + stage * STAGE_BYTES;
}

/* The lanes hold the pages of the next four tiles, one band each. */
struct loader {
    enum { QUERIES, KEYS, NOTHING } next;
    int position, end; /* of the next tile's first key, and after the piece's last tile */
    int length;
    const int32_t *page_table;
    int page; /* or -1 if the band does not exist */

    /* Counting from the next tile's first. */
    __device__ int own_band() const {
        return (threadIdx.x - position / LT_ATOM_ROWS) % LT_WARP;
    }

    __device__ int own_position() const {
        return position + own_band() * LT_ATOM_ROWS;
    }

    __device__ void look_up_page(const paged_call &call) {
        page = own_position() < min(end, length) ? page_table[own_position() >> call.page_shift] : -1;
    }

    __device__ void begin_piece(const paged_call &call, paged_shared &shared, share left, unsigned number) {
        piece own = take_piece(call, &left);
        int sequence = own.tiles ? left.sequence : 0;
        next = QUERIES;
        position = lt_uniform(own.position);
        end = lt_uniform(own.position + own.tiles * TILE_KEYS);
        length = lt_uniform(call.batch.lengths[sequence]);
        page_table = call.batch.page_tables + (int64_t)call.batch.seats[sequence] * call.batch.table_stride;
        look_up_page(call);
        if (lt_elect()) {
            shared.pieces[number % PIECE_RING] = own;
            shared.splits.opened |= own.tiles && own.kind == OPENS;
            shared.left = left;
            shared.loading = number;
        }
        __syncwarp();
    }

    /* The piece after the last has no rows, and tells the others to stop. */
    __device__ void load_queries(const paged_call &call, paged_shared &shared, int stage) const {
        const piece &own = shared.pieces[shared.loading % PIECE_RING];
        if (lt_elect())
            lt_arrive_expecting(&shared.loaded[stage], own.rows * ROW_BYTES);
#pragma unroll 1
        for (int row = threadIdx.x % LT_WARP * call.box_heads; row < own.rows;
             row += LT_WARP * call.box_heads) {
            unsigned token = (unsigned)(own.first_row + row) / call.heads;
            lt_load_box(stage_address(shared, stage) + row * ROW_BYTES, &call.queries, &shared.loaded[stage],
                        0, 0, own.first_row + row - token * call.heads, token);
        }
    }

    /* A sequence's last tile comes band by band through a window, which leaves zeros in place of the rows
     * past the end. Other tiles come in boxes as large as the pages allow. A pair takes turns. */
    __device__ void load_keys(const paged_call &call, paged_shared &shared, int stage) const {
        bool whole = position + TILE_KEYS <= length;
        int band = own_band(), bands = whole ? call.box_bands : 1;
        int rows = max(0, min(length - own_position(), (int)LT_ATOM_ROWS));
        int row = own_position() & (call.cache.page_size - 1);
        const CUtensorMap *map = whole ? &call.boxes : &call.windows;
        const int at[5] = {0, LT_ATOM_ROWS - rows, 0, whole ? row / LT_ATOM_ROWS : row + rows, page};
        uint32_t to = stage_address(shared, stage) + band * BAND_BYTES;
        if (lt_elect())
            lt_arrive_expecting(&shared.loaded[stage], STAGE_BYTES);
        if (band >= BANDS || band & (bands - 1))
            return;
        if (!call.paired)
            lt_stream_box(to, map, &shared.loaded[stage], at);
        else if ((band & bands) == blockIdx.x % 2 * bands)
            lt_stream_box_to_pair(to, map, &shared.loaded[stage], at);
    }

    /* Fills a free stage with whatever comes next. */
    __device__ void fill(const paged_call &call, paged_shared &shared, int stage) {
        if (next == KEYS) {
            load_keys(call, shared, stage);
            position += TILE_KEYS;
            if (position == end)
                begin_piece(call, shared, shared.left, shared.loading + 1);
            else if (own_band() >= LT_WARP - BANDS)
                look_up_page(call);
        } else if (next == QUERIES) {
            load_queries(call, shared, stage);
            next = position < end ? KEYS : NOTHING;
        }
        __syncwarp();
    }

    /* While the kernel before still runs, asks for the first tiles. It may yet write them, but the L2 cache
     * stays coherent with that. The blocks of a team share the work. */
    __device__ void prefetch(const paged_call &call, const paged_shared &shared) const {
        if (const piece &own = shared.pieces[0]; own.rows)
            lt_prefetch_to_l2(call.batch.visible + (unsigned)own.first_row / call.heads);
#pragma unroll 1
        for (int tile = 0; tile < LT_WARP / BANDS && !__any_sync(LT_ALL_LANES, shared.inputs_ready); tile++)
            if (own_band() / BANDS == tile && own_band() % call.team_size == blockIdx.x && page >= 0)
                lt_prefetch_bytes(
                    lt_paged_row(&call.cache, page, own_position() & (call.cache.page_size - 1)), BAND_BYTES);
    }

    /* Planning overlaps the kernel before. The summers act only on what is loaded after the wait. */
    __device__ void start(const paged_call &call, paged_shared &shared) {
        split_units splits;
        share own = find_share(call, &splits);
        if (lt_elect())
            shared.splits = splits;
        begin_piece(call, shared, own, 0);
        prefetch(call, shared);
        lt_wait_for_inputs();
#pragma unroll 1
        for (int stage = 0; stage < STAGES; stage++)
            fill(call, shared, stage);
    }
};

#endif
