/* Rearranging grouped weights into the tiled order of formats.cuh. No row block grows, so the work
 * is done in place, from a copy of as many row blocks as the scratch holds. */
#include "kernels/cuda/moe/formats.cuh"
#include "kernels/cuda/operations.h"

#include <initializer_list>

/* Some row blocks of matrices that lie back to back, and the copy of them in the scratch. */
struct block_range {
    lt_weight first_matrix;
    size_t first_block;
    char *codes, *scales; /* the copy */

    __host__ __device__ size_t code_offset(size_t block) const {
        return block * first_matrix.columns * (BLOCK_ROWS / 2) * planes_of(format_of(first_matrix));
    }

    /* Where a block's scales start, if each group has `bytes` of them. */
    __host__ __device__ size_t scale_offset(size_t block, size_t bytes) const {
        size_t blocks = first_matrix.rows / BLOCK_ROWS;
        size_t groups = first_matrix.columns / LT_MAX(first_matrix.groups.size, LT_MIN_GROUP);
        return block / blocks * lt_scale_bytes(first_matrix) + block % blocks * groups * bytes;
    }

    /* Before tiling, which narrows the fp32 scales of int8. */
    __host__ __device__ size_t scale_offset(size_t block) const {
        return scale_offset(
            block, BLOCK_ROWS * (lt_is_nvfp4(first_matrix) ? 2 : lt_dtype_bytes(first_matrix.groups.dtype)));
    }
};

/* Writes a thread's scales of one group, given the indices of those of its rows g and g + 8. */
LT_DEVICE void tile_scales(lt_weight weight, const char *from, int upper, int lower, char *to) {
    weight_format format = format_of(weight);
    if (format == MXFP4 || format == MXFP8) {
        to[0] = from[upper], to[1] = from[lower];
    } else if (format == NVFP4) {
        *(ushort2 *)to = {((const uint16_t *)from)[upper], ((const uint16_t *)from)[lower]};
    } else {
        float2 scales = {lt_read(from, weight.groups.dtype, upper),
                         lt_read(from, weight.groups.dtype, lower)};
        if (format == INT4_WITH_ZERO_POINTS)
            ((uint32_t *)to)[1] = lt_pack_bf16((float)lt_take_zero_point(&scales.x) / -LT_DEQUANTIZED_GAIN,
                                               (float)lt_take_zero_point(&scales.y) / -LT_DEQUANTIZED_GAIN);
        float2 rounded = lt_unpack_bf16(*(uint32_t *)to = lt_pack_bf16(scales.x, scales.y));
        if (format == FP8_FP32_SCALES)
            ((uint32_t *)to)[1] =
                lt_pack_bf16((scales.x - rounded.x) * 0x1p96f, (scales.y - rounded.y) * 0x1p96f);
    }
}

/* The tiled words that start with the pair of codes at `first`. */
LT_DEVICE uint32_t word_of_nibbles(lt_weight weight, const uint8_t *first) {
    uint32_t word = 0;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        uint32_t two = first[(pair % 2 * 8 * weight.columns + pair / 2 * 8) / 2];
        word |= weight.dtype == LT_INT4 ? ((two & 15) | two >> 4 << 16) << 4 * pair
                                        : place_e2m1(two & 15, pair) | place_e2m1(two >> 4, pair) << 16;
    }
    return word;
}

LT_DEVICE uint32_t word_of_bytes(lt_weight weight, const uint8_t *first) {
    uint32_t upper = *(const uint16_t *)first, lower = *(const uint16_t *)(first + 8 * weight.columns);
    return (upper | lower << 16) ^ (weight.dtype == LT_INT8 ? 0x80808080u : 0);
}

/* x is a row block and y a column block. */
static __global__ void __launch_bounds__(LT_WARPGROUP) tile_block(block_range range) {
    lt_wait_for_inputs();
    lt_weight weight = range.first_matrix;
    size_t block = range.first_block + blockIdx.x;
    unsigned thread = threadIdx.x, first_column = blockIdx.y * BLOCK_COLUMNS;
    int row = thread / LT_WARP * 16 + thread % LT_WARP / 4;
    const uint8_t *codes = (const uint8_t *)range.codes + range.code_offset(blockIdx.x);
    int planes = planes_of(format_of(weight));
    uint4 *tiled = (uint4 *)((char *)weight.data + range.code_offset(block));
    for (int plane = 0; plane < planes; plane++) {
        const uint8_t *own =
            codes +
            (row * weight.columns + first_column + plane * STRIP_COLUMNS + thread % 4 * 2) * planes / 2;
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[i] =
                planes == 1 ? word_of_nibbles(weight, own + 8 * i) : word_of_bytes(weight, own + 8 * i);
        tiled[(blockIdx.y * planes + plane) * LT_WARPGROUP + thread] = {words[0], words[1], words[2],
                                                                        words[3]};
    }

    /* Two of four lanes take a strip each. */
    int size = LT_MAX(weight.groups.size, LT_MIN_GROUP), column = first_column + thread % 4 * STRIP_COLUMNS;
    if (thread % 4 >= 2 || column % size)
        return;
    int groups = weight.columns / size, group = column / size, bytes = group_bytes(format_of(weight));
    size_t offset = range.scale_offset(block);
    tile_scales(weight, range.scales + offset - range.scale_offset(range.first_block), row * groups + group,
                (row + 8) * groups + group,
                (char *)weight.groups.scales + range.scale_offset(block, bytes) + group * bytes +
                    thread / 4 * (bytes / (BLOCK_ROWS / 2)));
}

static void tile_matrices(lt_exec exec, lt_weight first, int count) {
    lt_weight block = first;
    block.rows = BLOCK_ROWS;
    size_t blocks = (size_t)count * first.rows / BLOCK_ROWS;
    size_t most = exec.scratch_bytes / (lt_weight_bytes(block) + lt_scale_bytes(block));
    block_range range = {first, 0, (char *)exec.scratch,
                         (char *)exec.scratch + most * lt_weight_bytes(block)};
    for (size_t done = 0; done < blocks; range.first_block = done += most) {
        size_t now = LT_MIN(most, blocks - done), scales = range.scale_offset(done);
        exec.device->ops->copy(exec.device, range.codes, (const char *)first.data + range.code_offset(done),
                               range.code_offset(now));
        exec.device->ops->copy(exec.device, range.scales, (const char *)first.groups.scales + scales,
                               range.scale_offset(done + now) - scales);
        dim3 grid((unsigned)now, first.columns / BLOCK_COLUMNS);
        lt_launch(exec.device, tile_block, {grid, LT_WARPGROUP}, range);
    }
}

/* An fp16 scale of FP8 would lose bits, and has no room for them. */
static bool can_tile(lt_weight weight) {
    return !(weight.dtype == LT_E4M3_CODE && weight.groups.dtype == LT_F16) &&
           lt_dtype_is_grouped(weight.dtype) && weight.rows % BLOCK_ROWS == 0 && weight.rows &&
           weight.columns % BLOCK_COLUMNS == 0 &&
           ((uintptr_t)weight.data | (uintptr_t)weight.groups.scales) % 16 == 0;
}

void lt_cuda_tile_mlps(lt_exec exec, lt_mlp *mlps, int count) {
    if (!can_tile(mlps->gate) || !can_tile(mlps->up) || !can_tile(mlps->down))
        return;
    for (lt_weight lt_mlp::*matrix : {&lt_mlp::gate, &lt_mlp::up, &lt_mlp::down}) {
        tile_matrices(exec, mlps->*matrix, count);
        for (int i = 0; i < count; i++)
            (mlps[i].*matrix).tiled = true;
    }
}
