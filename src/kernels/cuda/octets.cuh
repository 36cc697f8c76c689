/* Rows of any type, length and alignment, eight elements at a time, and RMS normalisation on top of that.
 * Fetching is apart from unpacking, so that a thread can have several fetches in flight. */
#ifndef LT_KERNELS_CUDA_OCTETS_CUH
#define LT_KERNELS_CUDA_OCTETS_CUH

#include "kernels/cuda/common.cuh"

enum { LT_OCTET = 8 };

/* Eight elements as stored. Those of 16 bits fill `low` alone. */
struct lt_octet {
    uint4 low, high;
};

static __device__ __noinline__ lt_octet lt_fetch_ragged_octet(const void *from, int bytes) {
    uint32_t words[8] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
        if (2 * i < bytes)
            words[i / 2] |= (uint32_t)((const uint16_t *)from)[i] << i % 2 * 16;
    return {{words[0], words[1], words[2], words[3]}, {words[4], words[5], words[6], words[7]}};
}

/* Elements `column` and up of a row. Those at or past `width` are zero. */
LT_DEVICE lt_octet lt_fetch_octet(const void *row, lt_dtype dtype, int column, int width) {
    int size = (int)lt_dtype_bytes(dtype);
    const uint4 *from = (const uint4 *)((const char *)row + column * size);
    lt_octet octet = {};
    if (column + LT_OCTET <= width && (uintptr_t)from % 16 == 0) {
        octet.low = from[0];
        if (dtype == LT_F32)
            octet.high = from[1];
    } else if (column < width) {
        octet = lt_fetch_ragged_octet(from, min(width - column, LT_OCTET) * size);
    }
    return octet;
}

LT_DEVICE void lt_unpack_octet(const lt_octet &octet, lt_dtype dtype, float (&values)[LT_OCTET]) {
    uint32_t words[8] = {octet.low.x,  octet.low.y,  octet.low.z,  octet.low.w,
                         octet.high.x, octet.high.y, octet.high.z, octet.high.w};
#pragma unroll
    for (int i = 0; i < LT_OCTET; i++) {
        uint16_t half = (uint16_t)(words[i / 2] >> i % 2 * 16);
        values[i] = dtype == LT_F16 ? lt_widen_f16(half)
                                    : __uint_as_float(dtype == LT_F32 ? words[i] : (uint32_t)half << 16);
    }
}

LT_DEVICE uint4 lt_pack_octet(const float (&values)[LT_OCTET]) {
    return {lt_pack_bf16(values[0], values[1]), lt_pack_bf16(values[2], values[3]),
            lt_pack_bf16(values[4], values[5]), lt_pack_bf16(values[6], values[7])};
}

/* Writes those of the elements that lie before `width`. */
LT_DEVICE void lt_store_octet(void *row, lt_dtype dtype, int column, int width,
                              const float (&values)[LT_OCTET]) {
    void *to = (char *)row + column * (int)lt_dtype_bytes(dtype);
    if (column + LT_OCTET > width || (uintptr_t)to % 16) {
#pragma unroll
        for (int i = 0; i < LT_OCTET; i++)
            if (column + i < width)
                lt_write(to, dtype, i, values[i]);
    } else if (dtype == LT_F32) {
        ((float4 *)to)[0] = {values[0], values[1], values[2], values[3]};
        ((float4 *)to)[1] = {values[4], values[5], values[6], values[7]};
    } else {
        *(uint4 *)to = lt_pack_octet(values);
    }
}

/* Copies and converts the elements from `first` to `width` - 1. Thread `rank` of `team` takes part. */
LT_DEVICE void lt_copy_elements(lt_rows to, lt_rows from, int first, int width, int rank, int team) {
#pragma unroll 1
    for (int column = first + rank * LT_OCTET; column < width; column += team * LT_OCTET) {
        float values[LT_OCTET];
        lt_unpack_octet(lt_fetch_octet(from.data, from.dtype, column, width), from.dtype, values);
        lt_store_octet(to.data, to.dtype, column, width, values);
    }
}

/* Normalises rows with TEAM threads: a warp, or the whole block. A thread keeps its first HELD octets in
 * registers, so a row that fits them costs one trip to memory. Construction fetches only gains, which are
 * weights, and so may precede the wait for inputs. */
template <int TEAM, int HELD> struct lt_normalizer {
    static constexpr int SPAN = TEAM * LT_OCTET;
    lt_norm norm;
    int width, first;
    lt_octet gains[HELD];

    __device__ lt_normalizer(lt_norm norm, int width)
        : norm(norm), width(norm.weight ? width : 0), first(threadIdx.x % TEAM * LT_OCTET) {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            gains[i] = lt_fetch_octet(norm.weight, LT_F32, first + i * SPAN, this->width);
    }

    /* Calls emit(column, values) for each of the thread's octets, and returns the row's inverse RMS. */
    template <typename Emit> __device__ __forceinline__ float run(lt_rows row, Emit emit) const {
        lt_octet held[HELD];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            held[i] = lt_fetch_octet(row.data, row.dtype, first + i * SPAN, width);
#pragma unroll 1
        for (int column = first + HELD * SPAN; column < width; column += SPAN)
            squares += sum_of_squares(lt_fetch_octet(row.data, row.dtype, column, width), row.dtype);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            squares += sum_of_squares(held[i], row.dtype);
        squares = TEAM == LT_WARP ? lt_warp_sum(squares) : lt_block_sum(squares);
        float scale = rsqrtf(squares / width + norm.epsilon);

        auto finish = [&](int column, const lt_octet &octet, const lt_octet &gain) {
            float values[LT_OCTET], factors[LT_OCTET];
            lt_unpack_octet(octet, row.dtype, values);
            lt_unpack_octet(gain, LT_F32, factors);
#pragma unroll
            for (int i = 0; i < LT_OCTET; i++)
                values[i] = values[i] * scale * factors[i];
            emit(column, values);
        };
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (first + i * SPAN < width)
                finish(first + i * SPAN, held[i], gains[i]);
#pragma unroll 1
        for (int column = first + HELD * SPAN; column < width; column += SPAN)
            finish(column, lt_fetch_octet(row.data, row.dtype, column, width),
                   lt_fetch_octet(norm.weight, LT_F32, column, width));
        return scale;
    }

    LT_DEVICE float sum_of_squares(const lt_octet &octet, lt_dtype dtype) {
        float values[LT_OCTET], sum = 0;
        lt_unpack_octet(octet, dtype, values);
#pragma unroll
        for (int i = 0; i < LT_OCTET; i++)
            sum += values[i] * values[i];
        return sum;
    }
};

#endif
