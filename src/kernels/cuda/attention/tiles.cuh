/* Brings tiles of keys and values into shared memory as bf16, whatever their source and format.
 *
 * FP8 needs no space of its own. Each 16 bytes land at the front of the 32 that they will fill, and the
 * thread that copied them dequantises them there before the block meets. A layer's scales are left to the
 * caller.
 */
#ifndef LT_KERNELS_CUDA_ATTENTION_TILES_CUH
#define LT_KERNELS_CUDA_ATTENTION_TILES_CUH

#include "kernels/cuda/attention/plan.cuh"

/* Eight threads share a row, and take its vectors of 16 bytes in turn. */
enum { LT_ROW_THREADS = 8 };

LT_DEVICE int lt_own_vector() {
    return threadIdx.x % LT_ROW_THREADS;
}

/* Fills COLUMNS columns from the `width` elements of BYTES each at `from`, and zeros. Those from `split` on
 * come from `rest` instead. */
template <int COLUMNS, int BYTES>
LT_DEVICE void lt_copy_columns(uint32_t to, const char *from, int width, int split = COLUMNS,
                               const char *rest = nullptr) {
    constexpr int STEP = LT_ROW_THREADS * 16 / BYTES;
    int own = lt_own_vector() * (16 / BYTES);
    const char *before = from + BYTES * own, *after = rest + BYTES * (own - split);
#pragma unroll
    for (int at = 0; at < COLUMNS; at += STEP)
        if (at + STEP <= COLUMNS || at + own < COLUMNS)
            lt_copy_async(to + 2 * (own + at),
                          (split == COLUMNS || at < split - own ? before : after) + BYTES * at,
                          at < width - own);
}

/* Two e4m3, in the high bytes of a word's halves, over 256. With its exponent one bit wider an e4m3 is that
 * fp16, subnormals too; only NaN needs the new bit set. */
LT_DEVICE float2 lt_e4m3_pair_over_256(uint32_t pair) {
    uint32_t magnitude = pair >> 1 & 0x3f803f80u;
    uint32_t halves = (pair & 0x80008000u) | magnitude | ((magnitude + 0x00800080u) & 0x40004000u);
    return {lt_dequantize_f16((uint16_t)halves), lt_dequantize_f16((uint16_t)(halves >> 16))};
}

/* Turns the e4m3 in vectors[0] into bf16 in vectors[0] and vectors[1]. */
LT_DEVICE void lt_dequantize_vector(uint4 *vectors, float scale) {
    uint4 bytes = vectors[0];
    auto dequantize = [=](uint32_t word, unsigned selector) {
        float2 pair = lt_e4m3_pair_over_256(__byte_perm(word, 0, selector));
        return lt_pack_bf16(pair.x * (256 * scale), pair.y * (256 * scale));
    };
    constexpr unsigned LOW = 0x1404, HIGH = 0x3424;
    vectors[0] = {dequantize(bytes.x, LOW), dequantize(bytes.x, HIGH), dequantize(bytes.y, LOW),
                  dequantize(bytes.y, HIGH)};
    vectors[1] = {dequantize(bytes.z, LOW), dequantize(bytes.z, HIGH), dequantize(bytes.w, LOW),
                  dequantize(bytes.w, HIGH)};
}

/* Copies tile after tile of the tiling T. It reads the table one tile ahead, so that no copy waits for it. */
template <typename T> struct lt_tile_copier {
    static constexpr int ROWS_AT_ONCE = T::THREADS / LT_ROW_THREADS, THREAD_ROWS = T::TILE / ROWS_AT_ONCE;
    static constexpr bool FITS_DS_MLA = !T::VALUE_AT && T::KEY == LT_DS_LATENT + LT_DS_ROPE;
    static_assert(T::TILE % ROWS_AT_ONCE == 0 && LT_DS_TILE == 16 * LT_ROW_THREADS);

    const lt_attention_problem &problem;
    const lt_block_work &work;
    int start;
    int entries[THREAD_ROWS];

    static __device__ int tile_row(int i) {
        return threadIdx.x / LT_ROW_THREADS + i * ROWS_AT_ONCE;
    }

    __device__ void read_table() {
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            entries[i] = lt_table_entry(problem, work, start + tile_row(i));
    }

    template <int BYTES> __device__ void copy_head(uint32_t to, lt_key_place place, bool present) const {
        const char *row = (const char *)problem.cache.data + place.page * problem.cache.page_bytes +
                          (int64_t)place.row * (BYTES * problem.cache.width);
        int key_dim = present ? problem.key_dim : 0;
        if constexpr (T::VALUE_AT == 0) {
            lt_copy_columns<T::KEY, BYTES>(to, row, key_dim);
        } else {
            const char *shared_key =
                (const char *)problem.shared_keys.data + place.row * BYTES * problem.shared_keys.stride;
            lt_copy_columns<T::KEY, BYTES>(to, row + BYTES * work.rows.kv_head * problem.key_stride, key_dim,
                                           problem.own_key_dim, shared_key);
            lt_copy_columns<T::VALUE, BYTES>(
                to + 2 * T::VALUE_AT,
                row + BYTES * (problem.value_offset + work.rows.kv_head * problem.value_stride),
                present ? problem.value_dim : 0);
        }
    }

    /* Puts the scale of each of this thread's vectors behind it. Columns from `width` on get a scale of 0. */
    template <int COLUMNS>
    __device__ void copy_scales(uint32_t to, const float *scales, int first_column, int width) const {
#pragma unroll 1
        for (int column = 16 * lt_own_vector(); column < COLUMNS; column += 16 * LT_ROW_THREADS) {
            int index = column < width ? (first_column + column) / lt_scale_span(&problem.cache) : 0;
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to + 2 * column + 16),
                         "l"(scales + index), "r"(column < width ? 4 : 0)
                         : "memory");
        }
    }

    __device__ void copy_row_scales(uint32_t to, lt_key_place place, bool present) const {
        const float *scales = lt_row_scales(&problem.cache, place.page, place.row);
        int kv_head = T::VALUE_AT ? work.rows.kv_head : 0;
        copy_scales<T::KEY>(to, scales, kv_head * problem.key_stride, present ? problem.key_dim : 0);
        if constexpr (T::VALUE_AT > 0)
            copy_scales<T::VALUE>(to + 2 * T::VALUE_AT, scales,
                                  problem.value_offset + kv_head * problem.value_stride,
                                  present ? problem.value_dim : 0);
    }

    /* Each thread keeps the row's scales behind its first vector. */
    __device__ void copy_ds_mla(uint32_t to, lt_key_place place, bool present) const {
        const char *row = (const char *)lt_paged_row(&problem.cache, place.page, place.row);
        lt_copy_columns<LT_DS_LATENT, 1>(to, row, present ? LT_DS_LATENT : 0);
        lt_copy_async(to + 32 * lt_own_vector() + 16, row + LT_DS_SCALES_AT, present);
        lt_copy_columns<LT_DS_ROPE, 2>(to + 2 * LT_DS_LATENT, row + LT_DS_ROPE_AT, present ? LT_DS_ROPE : 0);
    }

    /* Rows without a key become zeros: a NaN there would survive a weight of zero. */
    __device__ void copy_next(uint32_t stage) {
        if (start < work.end) {
#pragma unroll
            for (int i = 0; i < THREAD_ROWS; i++) {
                lt_key_place place = lt_place_key(problem, work, start + tile_row(i), entries[i]);
                uint32_t to = stage + tile_row(i) * T::ROW_BYTES;
                if (problem.cache.format == LT_ROWS_PLAIN)
                    copy_head<2>(to, place, entries[i] >= 0);
                else if (FITS_DS_MLA && problem.cache.format == LT_ROWS_FP8_DS_MLA)
                    copy_ds_mla(to, place, entries[i] >= 0);
                else
                    copy_head<1>(to, place, entries[i] >= 0);
                if (problem.cache.format == LT_ROWS_FP8_SCALED)
                    copy_row_scales(to, place, entries[i] >= 0);
            }
            start += T::TILE;
            read_table();
        }
        lt_commit_copies();
    }

    template <int COLUMNS> __device__ void dequantize_columns(char *columns) const {
        bool scaled = problem.cache.format == LT_ROWS_FP8_SCALED;
#pragma unroll 1
        for (int vector = lt_own_vector(); vector < COLUMNS / 16; vector += LT_ROW_THREADS) {
            uint4 *own = (uint4 *)columns + 2 * vector;
            lt_dequantize_vector(own, scaled ? __uint_as_float(own[1].x) : 1);
        }
    }

    static __device__ void dequantize_ds_mla(char *row) {
        uint4 *own = (uint4 *)row + 2 * lt_own_vector();
#pragma unroll 1
        for (int tile = LT_DS_LATENT / LT_DS_TILE - 1; tile >= 0;
             tile--) /* the first overwrites the scales */
            lt_dequantize_vector(own + 2 * LT_ROW_THREADS * tile,
                                 __uint_as_float(((const uint32_t *)(own + 1))[tile]));
    }

    /* Call it once this thread's copies to `stage` have arrived. */
    __device__ void dequantize(char *stage) const {
        if (problem.cache.format == LT_ROWS_PLAIN)
            return;
#pragma unroll 1
        for (int i = 0; i < THREAD_ROWS; i++) {
            char *row = stage + tile_row(i) * T::ROW_BYTES;
            if (FITS_DS_MLA && problem.cache.format == LT_ROWS_FP8_DS_MLA) {
                dequantize_ds_mla(row);
                continue;
            }
            dequantize_columns<T::KEY>(row);
            if constexpr (T::VALUE_AT > 0)
                dequantize_columns<T::VALUE>(row + 2 * T::VALUE_AT);
        }
    }
};

#endif
