#include "kernels/cuda/gemm/widen.h"
#include "kernels/cuda/moe/formats.cuh"
#include "kernels/cuda/vec8.cuh"

constexpr size_t BAND_BYTES = 32 * LT_MIB - LT_DEVICE_ALIGNMENT;
enum { THREADS = 256, FEWEST_TOKENS = 128 };

/* Each thread writes eight elements, which have one scale. `to` gets the rows from `first_row` on. */
static __global__ void __launch_bounds__(THREADS)
    widen(lt_weight weight, int first_row, unsigned count, uint4 *to) {
    unsigned own = blockIdx.x * THREADS + threadIdx.x, in_row = weight.columns / LT_VEC8;
    if (own >= count)
        return lt_wait_for_inputs();
    int64_t index = (int64_t)first_row * in_row + own;
    bool nibbles = weight.dtype == LT_INT4 || weight.dtype == LT_E2M1;
    uint2 codes =
        nibbles ? uint2{((const uint32_t *)weight.data)[index]} : ((const uint2 *)weight.data)[index];
    float scale, zero = 0, values[LT_VEC8];
    if (weight.dtype == LT_E4M3) {
        scale = lt_weight_scale(weight, first_row + own / in_row, own % in_row * LT_VEC8);
    } else {
        int64_t group = index * LT_VEC8 >> (__ffs(weight.groups.size) - 1);
        if (lt_has_zero_points(weight)) {
            scale = ((const float *)weight.groups.scales)[group];
            zero = (float)(lt_take_zero_point(&scale) - 8);
        } else {
            scale = lt_scaled_code(weight, weight.groups.scales, group, 1);
        }
    }
    auto convert = [&](lt_dtype dtype) {
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
            values[i] = (lt_load_code(&codes, dtype, i) - zero) * scale;
    };
    if (nibbles)
        weight.dtype == LT_INT4 ? convert(LT_INT4) : convert(LT_E2M1);
    else
        weight.dtype == LT_INT8 ? convert(LT_INT8) : convert(LT_E4M3_CODE);
    lt_wait_for_inputs();
    to[own] = lt_pack_vec8(values);
}

/* The same for a tiled weight. x is a column block, and y a row block from `first_row` on. */
static __global__ void __launch_bounds__(LT_WARPGROUP)
    widen_tiled(lt_weight weight, int first_row, int group_shift, uint32_t *to) {
    uint32_t pairs[2][2][4];
    with_format(
        format_of(weight), [&](auto format) __attribute__((always_inline)) {
            if constexpr (format.value > FP8) {
                size_t before = (size_t)(first_row / BLOCK_ROWS + blockIdx.y) * gridDim.x;
                block_reader<format.value> reader;
                reader.read((const char *)weight.data + before * planes_of(format.value) * PLANE_BYTES,
                            (const char *)weight.groups.scales +
                                (before * BLOCK_COLUMNS >> group_shift) * group_bytes(format.value),
                            blockIdx.x, group_shift);
                reader.dequantize(pairs[0], 0);
                reader.dequantize(pairs[1], 1);
            }
        });
    float gain = LT_DEQUANTIZED_GAIN;
    if (lt_is_nvfp4(weight))
        gain *= nvfp4_matrix_scale((const char *)weight.groups.scales, lt_scale_bytes(weight), 0);
    unsigned lane = threadIdx.x % LT_WARP, in_row = weight.columns / 2;
    to += (blockIdx.y * BLOCK_ROWS + threadIdx.x / LT_WARP * 16 + lane / 4) * in_row +
          blockIdx.x * BLOCK_COLUMNS / 2 + lane % 4;
    lt_wait_for_inputs();
#pragma unroll
    for (int i = 0; i < 16; i++) {
        float2 two = lt_unpack_bf16(pairs[i / 8][i / 4 % 2][i % 4]);
        to[i % 2 * 8 * in_row + i / 2 * 4] = lt_pack_bf16(two.x * gain, two.y * gain);
    }
}

/* GEMMs fetch weights before they wait for earlier kernels, so none may start before this has ended. */
static void widen_rows(lt_device *device, lt_weight weight, int first_row, int rows, void *to) {
    if (weight.tiled)
        return lt_launch_batch_writer(device, widen_tiled,
                                      {dim3(weight.columns / BLOCK_COLUMNS, rows / BLOCK_ROWS), LT_WARPGROUP},
                                      weight, first_row, group_shift_of(weight), (uint32_t *)to);
    unsigned count = (unsigned)rows * (weight.columns / LT_VEC8);
    lt_launch_batch_writer(device, widen, {lt_blocks_for(count, THREADS), THREADS}, weight, first_row, count,
                           (uint4 *)to);
}

static int band_rows(const lt_gemm_part &part) {
    size_t row_bytes = (part.up ? 2 : 1) * sizeof(lt_bf16) * part.weight.columns;
    int most = (int)(BAND_BYTES / row_bytes / LT_BLOCK * LT_BLOCK);
    return most ? (int)lt_round_up(lt_ceil_div(part.weight.rows, lt_ceil_div(part.weight.rows, most)),
                                   LT_BLOCK)
                : 0;
}

static void multiply_band(lt_device *device, lt_gemm gemm, lt_gemm_part whole, int first, int rows,
                          char *room) {
    lt_gemm_part &band = gemm.parts[0] = whole;
    gemm.part_count = 1;
    band.weight = {.data = room, .dtype = LT_BF16, .rows = rows, .columns = whole.weight.columns};
    band.output = lt_rows_at(whole.output, 0, first);
    band.bias = whole.bias ? whole.bias + first : NULL;
    widen_rows(device, whole.weight, first, rows, room);
    if (!whole.up)
        return lt_multiply_plain(device, gemm);
    lt_weight up = whole.weight;
    up.data = whole.up;
    up.groups.scales = up.scales = (const float *)whole.up_scales;
    band.up = room += lt_weight_bytes(band.weight);
    widen_rows(device, up, first, rows, room);
    lt_multiply(device, lt_choose_gemm_kernel(device, gemm), gemm);
}

bool lt_multiply_widened(lt_exec exec, const lt_gemm &gemm) {
    int fewest = gemm.parts[0].weight.tiled ? (int)LT_WIDENED_TILED_TOKENS : FEWEST_TOKENS;
    bool gains = gemm.tokens >= fewest && !exec.device->batch_invariant && !gemm.norm.weight &&
                 gemm.parts[0].weight.dtype != LT_BF16 && lt_suits_tensor_cores(gemm);
    for (int p = 0; p < gemm.part_count; p++)
        gains =
            gains && gemm.parts[p].weight.rows && gemm.parts[p].weight.columns && band_rows(gemm.parts[p]);
    if (!gains)
        return false;
    char *room =
        (char *)exec.scratch + (exec.scratch_bytes - BAND_BYTES) / LT_DEVICE_ALIGNMENT * LT_DEVICE_ALIGNMENT;
    for (int p = 0; p < gemm.part_count; p++) {
        const lt_gemm_part &part = gemm.parts[p];
        for (int first = 0, rows = band_rows(part); first < part.weight.rows; first += rows)
            multiply_band(exec.device, gemm, part, first, LT_MIN(rows, part.weight.rows - first), room);
    }
    return true;
}
