/* Rows of any type, length and alignment, eight elements at a time, and RMS normalisation on top of that.
 * Fetching is apart from unpacking, so that a thread can have several fetches in flight. */
#ifndef LT_KERNELS_CUDA_VEC8_CUH
#define LT_KERNELS_CUDA_VEC8_CUH

#include "kernels/cuda/common.cuh"

enum { LT_VEC8 = 8 };

/* Eight elements as stored. Those of 16 bits fill `low` alone. */
struct lt_vec8 {
    uint4 low, high;
};

static __device__ __noinline__ lt_vec8 lt_fetch_ragged_vec8(const void *from, int bytes) {
    uint32_t words[8] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
        if (2 * i < bytes)
            words[i / 2] |= (uint32_t)((const uint16_t *)from)[i] << i % 2 * 16;
    return {{words[0], words[1], words[2], words[3]}, {words[4], words[5], words[6], words[7]}};
}

/* Elements `column` and up of a row. Those at or past `width` are zero. */
LT_DEVICE lt_vec8 lt_fetch_vec8(const void *row, lt_dtype dtype, int column, int width) {
    int size = (int)lt_dtype_bytes(dtype);
    const uint4 *from = (const uint4 *)((const char *)row + column * size);
    lt_vec8 vec8 = {};
    if (column + LT_VEC8 <= width && (uintptr_t)from % 16 == 0) {
        vec8.low = from[0];
        if (dtype == LT_F32)
            vec8.high = from[1];
    } else if (column < width) {
        vec8 = lt_fetch_ragged_vec8(from, min(width - column, LT_VEC8) * size);
    }
    return vec8;
}

LT_DEVICE void lt_unpack_vec8(const lt_vec8 &vec8, lt_dtype dtype, float (&values)[LT_VEC8]) {
    uint32_t words[8] = {vec8.low.x,  vec8.low.y,  vec8.low.z,  vec8.low.w,
                         vec8.high.x, vec8.high.y, vec8.high.z, vec8.high.w};
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++) {
        uint16_t half = (uint16_t)(words[i / 2] >> i % 2 * 16);
        values[i] = dtype == LT_F16 ? lt_dequantize_f16(half)
                                    : __uint_as_float(dtype == LT_F32 ? words[i] : (uint32_t)half << 16);
    }
}

LT_DEVICE uint4 lt_pack_vec8(const float (&values)[LT_VEC8]) {
    return {lt_pack_bf16(values[0], values[1]), lt_pack_bf16(values[2], values[3]),
            lt_pack_bf16(values[4], values[5]), lt_pack_bf16(values[6], values[7])};
}

/* Writes those of the elements that lie before `width`. */
LT_DEVICE void lt_store_vec8(void *row, lt_dtype dtype, int column, int width,
                             const float (&values)[LT_VEC8]) {
    void *to = (char *)row + column * (int)lt_dtype_bytes(dtype);
    if (column + LT_VEC8 > width || (uintptr_t)to % 16) {
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
            if (column + i < width)
                lt_write(to, dtype, i, values[i]);
    } else if (dtype == LT_F32) {
        ((float4 *)to)[0] = {values[0], values[1], values[2], values[3]};
        ((float4 *)to)[1] = {values[4], values[5], values[6], values[7]};
    } else {
        *(uint4 *)to = lt_pack_vec8(values);
    }
}

/* Copies and converts the elements from `first` to `width` - 1. Thread `rank` of `team` takes part. */
LT_DEVICE void lt_copy_elements(lt_rows to, lt_rows from, int first, int width, int rank, int team) {
#pragma unroll 1
    for (int column = first + rank * LT_VEC8; column < width; column += team * LT_VEC8) {
        float values[LT_VEC8];
        lt_unpack_vec8(lt_fetch_vec8(from.data, from.dtype, column, width), from.dtype, values);
        lt_store_vec8(to.data, to.dtype, column, width, values);
    }
}

/* Normalises rows with TEAM threads: a warp, or the whole block. A thread keeps its first HELD vec8s in
 * registers, so a row that fits them costs one trip to memory. Construction fetches only gains, which are
 * weights, and so may precede the wait for inputs. */
template <int TEAM, int HELD> struct lt_normalizer {
    static constexpr int SPAN = TEAM * LT_VEC8;
    lt_norm norm;
    int width, first;
    lt_vec8 gains[HELD];

    __device__ lt_normalizer(lt_norm norm, int width)
        : norm(norm), width(norm.weight ? width : 0), first(threadIdx.x % TEAM * LT_VEC8) {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            gains[i] = lt_fetch_vec8(norm.weight, LT_F32, first + i * SPAN, this->width);
    }

    /* Calls emit(column, values) for each of the thread's vec8s, and returns the row's inverse RMS. */
    template <typename Emit> __device__ __forceinline__ float run(lt_rows row, Emit emit) const {
        lt_vec8 held[HELD];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            held[i] = lt_fetch_vec8(row.data, row.dtype, first + i * SPAN, width);
#pragma unroll 1
        for (int column = first + HELD * SPAN; column < width; column += SPAN)
            squares += sum_of_squares(lt_fetch_vec8(row.data, row.dtype, column, width), row.dtype);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            squares += sum_of_squares(held[i], row.dtype);
        squares = TEAM == LT_WARP ? lt_warp_sum(squares) : lt_block_sum(squares);
        float scale = rsqrtf(squares / width + norm.epsilon);

        auto finish = [&](int column, const lt_vec8 &vec8, const lt_vec8 &gain) {
            float values[LT_VEC8], factors[LT_VEC8];
            lt_unpack_vec8(vec8, row.dtype, values);
            lt_unpack_vec8(gain, LT_F32, factors);
#pragma unroll
            for (int i = 0; i < LT_VEC8; i++)
                values[i] = values[i] * scale * factors[i];
            emit(column, values);
        };
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (first + i * SPAN < width)
                finish(first + i * SPAN, held[i], gains[i]);
#pragma unroll 1
        for (int column = first + HELD * SPAN; column < width; column += SPAN)
            finish(column, lt_fetch_vec8(row.data, row.dtype, column, width),
                   lt_fetch_vec8(norm.weight, LT_F32, column, width));
        return scale;
    }

    LT_DEVICE float sum_of_squares(const lt_vec8 &vec8, lt_dtype dtype) {
        float values[LT_VEC8], sum = 0;
        lt_unpack_vec8(vec8, dtype, values);
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
            sum += values[i] * values[i];
        return sum;
    }
};

#endif
