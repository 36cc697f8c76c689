/* The loader of sparse attention: it gathers listed rows into tiles of bf16. Eight lanes share a row. Rows
 * that are skipped, or past the count, become zeros.
 *
 * FP8 rows pass through registers. Moving an e4m3 number's seven low bits to the same distance from the point
 * in a bf16 gives 2^-120 times its value, subnormals included, and one multiplication then applies the scale.
 * A factor of scale * 2^120 would overflow for scales from 256 up, so tiles stay FP8_SHRINK too small. */
#ifndef LT_KERNELS_CUDA_SM90_SPARSE_ROWS_CUH
#define LT_KERNELS_CUDA_SM90_SPARSE_ROWS_CUH

#include "kernels/cuda/sm90/sparse_plan.cuh"

enum { ROW_LANES = 8, ROW_TILES = LATENT / LT_DS_TILE };

constexpr float FP8_FACTOR = FP8_SHRINK * 0x1p120f;

/* Stands for a skipped row. */
static __device__ const uint4 zero_row[WIDTH * sizeof(lt_bf16) / sizeof(uint4)] = {};

template <lt_row_format format>
constexpr int ROW_BYTES = format == LT_ROWS_PLAIN ? 2 * WIDTH
                          : format == LT_ROWS_FP8 ? (int)WIDTH
                                                  : LT_DS_ROW_BYTES;

template <lt_row_format format> LT_DEVICE const char *row_address(const sparse_call &call, int slot) {
    const lt_paged_rows &cache = call.args.cache;
    if (format == LT_ROWS_PLAIN && call.copy.capacity && slot >= 0) {
        int page = __ldca(call.copy.places + (slot >> call.page_shift));
        return (const char *)(call.copy.rows +
                              (page << call.page_shift | (slot & (cache.page_size - 1))) * WIDTH);
    }
    const char *row = (const char *)cache.data +
                      (uint64_t)((unsigned)slot >> call.page_shift) * cache.page_bytes +
                      (unsigned)(slot & (cache.page_size - 1)) * ROW_BYTES<format>;
    return slot < 0 ? (const char *)zero_row : row;
}

/* A thread has part of `rows` rows of each tile, evenly spaced. */
template <int rows> struct loader_rows {
    static constexpr int KEY_STEP = TILE_KEYS / rows;

    static __device__ int key(int row) {
        return threadIdx.x / ROW_LANES % KEY_STEP + row * KEY_STEP;
    }

    /* Where a vector of 16 bytes of the first row goes. Vectors 8 and up are in the next slab. */
    static __device__ uint32_t place(uint32_t stage, int vector) {
        return lt_swizzle(stage + vector / 8 * SLAB_BYTES + key(0) * LT_LINE_BYTES + vector % 8 * 16);
    }

    /* A lane looks up just one of its rows, and has the others' addresses from its neighbours. */
    static __device__ int looked_up_key() {
        return key(threadIdx.x % rows);
    }

    static __device__ const char *address(const char *looked_up, int row) {
        return (const char *)__shfl_sync(LT_ALL_LANES, (uint64_t)looked_up, row, rows);
    }
};

/* Walks the tiles of all the block's items, for one key of each. Slots are read a tile ahead. */
struct slot_reader {
    int key, slot, tiles_read = 0;
    item_walk walk;
    list_share left = {};

    __device__ slot_reader(const sparse_call &call, int key) : key(key) {
        read(call);
    }

    /* Past the last tile, all keys are skipped. */
    __device__ void read(const sparse_call &call) {
        slot = -1;
        if (!left.tiles) {
            left = walk.share(call);
            walk.advance();
            if (!left.tiles)
                return;
        }
        slot = left.slot(key);
        left.advance();
        tiles_read++;
    }

    template <lt_row_format format> __device__ const char *next_row(const sparse_call &call) {
        const char *row = row_address<format>(call, slot);
        read(call);
        return row;
    }
};

/* bf16 rows. Each thread's copies arrive at the barrier by themselves. */
template <int rows, int heads>
LT_DEVICE void load_plain_tiles(const sparse_call &call, sparse_shared<heads> &shared) {
    typedef loader_rows<rows> own;
    slot_reader reader(call, own::looked_up_key());
    int lane = threadIdx.x % ROW_LANES;
    stage_ring ring;
    for (int tile = 0; tile < reader.tiles_read; tile++, ring.advance()) {
        const char *looked_up = reader.next_row<LT_ROWS_PLAIN>(call);
        uint32_t to = own::place(lt_shared_address(shared.stages[ring.index]), lane);
        lt_wait(&shared.spent[ring.index], ring.parity ^ 1);
#pragma unroll
        for (int row = 0; row < rows; row++) {
            const char *from = own::address(looked_up, row);
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                lt_copy_async(to + slab * SLAB_BYTES + row * own::KEY_STEP * LT_LINE_BYTES,
                              from + slab * LT_LINE_BYTES + lane * 16, from != (const char *)zero_row);
        }
        lt_arrive_after_copies(&shared.loaded[ring.index]);
    }
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

/* FP8 rows. */

LT_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

LT_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

/* A factor that bf16 holds exactly, as it does any power of two. */
struct short_factor {
    uint32_t pair;

    __device__ explicit short_factor(float factor) : pair(lt_pack_bf16(factor, factor)) {}
    __device__ uint32_t times(uint32_t values) const {
        return multiply_pairs(values, pair);
    }
};

/* Any other, as the sum of two. */
struct long_factor {
    short_factor high, low;

    __device__ explicit long_factor(float factor) : high(factor), low(factor - lt_unpack_bf16(high.pair).x) {}
    __device__ uint32_t times(uint32_t values) const {
        return multiply_add_pairs(values, high.pair, low.times(values));
    }
};

/* Selectors of prmt that dequantise two bytes to 16 bits each, with their signs. */
enum : uint32_t { LOW_BYTES = 0x9180, HIGH_BYTES = 0xb3a2, OF_SECOND_WORD = 0x4444 };

/* Two of eight e4m3 numbers as bf16, 2^120 times too small. */
LT_DEVICE uint32_t dequantize_pair(uint32_t first, uint32_t second, uint32_t selector) {
    uint32_t dequantized;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(dequantized) : "r"(first), "r"(second), "r"(selector));
    return dequantized << 4 & 0x87f087f0;
}

/* The first eight of 16 numbers if `which` is 0, and the others if it is OF_SECOND_WORD. */
LT_DEVICE uint4 dequantize_vector(uint4 bytes, uint32_t which) {
    return {dequantize_pair(bytes.x, bytes.z, LOW_BYTES | which),
            dequantize_pair(bytes.x, bytes.z, HIGH_BYTES | which),
            dequantize_pair(bytes.y, bytes.w, LOW_BYTES | which),
            dequantize_pair(bytes.y, bytes.w, HIGH_BYTES | which)};
}

/* Adding 1 to a byte changes its top bit only if it is NaN, which dequantize_pair would take for 480. */
LT_DEVICE uint32_t nan_marks(uint32_t bytes) {
    return (bytes + 0x01010101) ^ bytes;
}

template <typename Factor> LT_DEVICE void store_scaled(uint32_t to, uint4 vector, Factor factor) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(factor.times(vector.x)),
                 "r"(factor.times(vector.y)), "r"(factor.times(vector.z)), "r"(factor.times(vector.w))
                 : "memory");
}

/* One lane's share of a row. */
template <lt_row_format format> struct fp8_row {
    static constexpr bool SCALED = format == LT_ROWS_FP8_DS_MLA;
    uint4 latent[ROW_TILES], rope;
    float scale; /* of tile lane % 4 */

    __device__ void load(const char *row) {
        int lane = threadIdx.x % ROW_LANES;
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++)
            latent[tile] = __ldca((const uint4 *)(row + tile * LT_DS_TILE) + lane);
        if (SCALED) {
            scale = __ldca((const float *)(row + LT_DS_SCALES_AT) + lane % ROW_TILES);
            rope = __ldca((const uint4 *)(row + LT_DS_ROPE_AT) + lane);
        } else {
            uint2 bytes = __ldca((const uint2 *)(row + LATENT) + lane);
            rope = {bytes.x, bytes.y};
        }
    }

    /* Lanes 4 to 7 store their second vector first, which keeps the eight in different banks. */
    template <typename Factor> __device__ void store_latent(uint32_t to, uint32_t other) const {
        uint32_t first = threadIdx.x & 4 ? OF_SECOND_WORD : 0;
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
            Factor factor(SCALED ? __shfl_sync(LT_ALL_LANES, scale * FP8_FACTOR, tile, ROW_TILES)
                                 : FP8_FACTOR);
            store_scaled(to + 2 * tile * SLAB_BYTES, dequantize_vector(latent[tile], first), factor);
            store_scaled(other + 2 * tile * SLAB_BYTES,
                         dequantize_vector(latent[tile], first ^ OF_SECOND_WORD), factor);
        }
    }

    __device__ bool has_nan() const {
        uint32_t marks = SCALED ? 0 : nan_marks(rope.x) | nan_marks(rope.y);
#pragma unroll
        for (uint4 bytes : latent)
            marks |= nan_marks(bytes.x) | nan_marks(bytes.y) | nan_marks(bytes.z) | nan_marks(bytes.w);
        return marks & 0x80808080;
    }

    /* A NaN anywhere in the row reaches its scores through these columns. */
    __device__ void store_rope(uint32_t to) const {
        short_factor factor(has_nan() ? NAN : SCALED ? FP8_SHRINK : FP8_FACTOR);
        store_scaled(to, SCALED ? rope : dequantize_vector(rope, 0), factor);
    }

    /* `down` bytes below the places of the thread's first row. */
    __device__ void store(uint32_t latent_place, uint32_t rope_place, int down) const {
        if (SCALED && __any_sync(LT_ALL_LANES, __float_as_uint(scale) & 0xffff))
            store_latent<long_factor>(latent_place + down, (latent_place ^ 16) + down);
        else
            store_latent<short_factor>(latent_place + down, (latent_place ^ 16) + down);
        store_rope(rope_place + down);
    }
};

/* The lanes that have looked up the same row share its lines. */
template <lt_row_format format, int rows> LT_DEVICE void prefetch_row(const sparse_call &call, int slot) {
    constexpr int BYTES = ROW_BYTES<format>, SHARERS = ROW_LANES / rows,
                  MOST_LINES = BYTES / LT_LINE_BYTES + 1;
    const char *row = row_address<format>(call, slot);
#pragma unroll
    for (int line = 0; line < MOST_LINES; line += SHARERS)
        if (int at = (line + threadIdx.x % ROW_LANES / rows) * LT_LINE_BYTES; slot >= 0)
            lt_prefetch_to_l2(row + min(at, BYTES - 1));
}

/* As soon as a row has left its registers, the next tile's is requested into them. So the first round of the
 * loop only loads. */
template <lt_row_format format, int rows, int heads>
LT_DEVICE void load_fp8_tiles(const sparse_call &call, sparse_shared<heads> &shared) {
    typedef loader_rows<rows> own;
    slot_reader reader(call, own::looked_up_key());
    int lane = threadIdx.x % ROW_LANES;
    fp8_row<format> held[rows];
    stage_ring ring;
#pragma unroll 1
    for (int tile = -1; tile < reader.tiles_read; tile++) {
        const char *looked_up = reader.next_row<format>(call);
        uint32_t stage = lt_shared_address(shared.stages[ring.index]);
        uint32_t latent_place = own::place(stage, 2 * lane + lane / 4);
        uint32_t rope_place = own::place(stage, lane) + LATENT_SLABS * SLAB_BYTES;
#pragma unroll
        for (int row = 0; row < rows; row++) {
            const char *from = own::address(looked_up, row);
            if (tile >= 0) {
                /* One wait would do, but then the compiler moves all the loads behind the last store. */
                lt_wait(&shared.spent[ring.index], ring.parity ^ 1);
                held[row].store(latent_place, rope_place, row * own::KEY_STEP * LT_LINE_BYTES);
            }
            if (tile >= 0 && row == rows - 1) {
                arrive_as_warp(&shared.loaded[ring.index]);
                ring.advance();
            }
            held[row].load(from);
        }
        /* A wide block's shared memory leaves too little of the L1 cache for a tile's loads to be in flight.
         */
        if (heads == WIDE_HEADS)
            prefetch_row<format, rows>(call, reader.slot);
    }
}

LT_DEVICE lt_row_format loaded_format(const sparse_call &call) {
    return call.copy.complete() ? LT_ROWS_PLAIN : call.args.cache.format;
}

template <int threads, int heads>
LT_DEVICE void run_loader(const sparse_call &call, sparse_shared<heads> &shared) {
    constexpr int ROWS = TILE_KEYS * ROW_LANES / threads;
    int format = lt_uniform(loaded_format(call));
    if (format == LT_ROWS_FP8_DS_MLA)
        load_fp8_tiles<LT_ROWS_FP8_DS_MLA, ROWS>(call, shared);
    else if (format == LT_ROWS_FP8)
        load_fp8_tiles<LT_ROWS_FP8, ROWS>(call, shared);
    else
        load_plain_tiles<ROWS>(call, shared);
}

#endif
