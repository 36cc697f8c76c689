/* GEMMs of grouped weights and many tokens on sm_90, around the ring of product_ring.cuh.
 *
 * Weights stay codes in the ring. They are the operand that the tensor cores take from registers, so a warp
 * dequantises its own two fragments of 16 rows, one strip ahead of the GEMMs, and multiplies them by all the
 * tile's tokens. Sums therefore come out by row, and are turned in shared memory. */
#include "kernels/cuda/gemm/dequantize.cuh"
#include "kernels/cuda/sm90/gemm_ring.cuh"
#include "kernels/cuda/vec8.cuh"

enum { ROWS = LT_WGMMA_ROWS, COLUMNS = 128, STAGES = 3, FRAGMENTS = 2, FRAGMENT_ROWS = 16 };
enum { ROUND_TOKENS = 16, ROUNDS = TOKENS / ROUND_TOKENS }; /* of writing a tile out */

using tile_scales = lt_tile_group_scales<ROWS, COLUMNS>;
typedef float turned_sums[ROUND_TOKENS][FRAGMENTS * FRAGMENT_ROWS + 4];
typedef float warp_sums[FRAGMENTS][TOKENS / 2];

struct stage {
    input_lines inputs[COLUMNS / LT_LINE_COLUMNS];
    char codes[ROWS * COLUMNS]; /* four bits fill half */
    char scales[ROWS][tile_scales::PITCH];
};
static_assert(sizeof(stage) % LT_ATOM_BYTES == 0, "the swizzles go by address");

struct shared_memory {
    stage stages[STAGES];
    turned_sums outputs[CONSUMER_WARPS];
    ring_barriers<STAGES> barriers;
};

LT_DEVICE void produce(const lt_gemm &gemm, const weight_maps &maps, shared_memory &shared) {
    constexpr int ROW_LANES = 2; /* that copy a row's scales */
    int code_bytes = lt_array_bytes(gemm.parts[0].weight.dtype, COLUMNS);
    lt_ring<STAGES> ring;
    for_each_tile<ROWS>(gemm, [&](const lt_tile &tile) {
        int columns = tile.part->weight.columns;
        input_copier inputs(gemm, tile, columns * sizeof(lt_bf16));
        weight_loader<ROWS> weights(gemm, maps, tile);
        tile_scales scales(tile);
        for (int step = 0; step * COLUMNS < columns; step++, ring.advance()) {
            stage &to = shared.stages[ring.index];
            lt_wait(&shared.barriers.empty[ring.index], ring.parity ^ 1);
            weights.load(to.codes, &shared.barriers.full[ring.index], step * code_bytes, code_bytes);
#pragma unroll
            for (int line = 0; line < 2; line++)
                inputs.copy(to.inputs[line], (2 * step + line) * LT_LINE_BYTES);
#pragma unroll
            for (int i = 0; i < ROWS; i += LT_WARPGROUP / ROW_LANES) {
                unsigned row = i + threadIdx.x % LT_WARPGROUP / ROW_LANES;
                scales.copy<ROW_LANES>(lt_shared_address(to.scales[row]), scales.rows(row), step);
            }
            lt_arrive_after_copies(&shared.barriers.full[ring.index]);
        }
    });
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

/* A warp's rows of the tile: 32 in a run, or 16 of the gate and the same of up. */
struct warp_rows {
    int first, step; /* from one fragment to the other */

    __device__ warp_rows(const lt_gemm_part &part, int warp)
        : first(warp * FRAGMENT_ROWS * (part.up ? 1 : FRAGMENTS)), step(part.up ? ROWS / 2 : FRAGMENT_ROWS) {}
};

/* With c = lane % 4, pairs[i] gets columns 8i + 2c and 8i + 2c + 1 of a strip of one row. */
template <lt_dtype CODES>
LT_DEVICE void dequantize_strip(uint32_t (&pairs)[LT_STRIP_VEC8S], const char *codes, unsigned row, int strip,
                                float scale) {
    lt_dequantizer<CODES> dequantize(scale);
    unsigned c = threadIdx.x % 4;
    if constexpr (CODES == LT_INT8) {
#pragma unroll
        for (int i = 0; i < LT_STRIP_VEC8S; i++) {
            unsigned piece = (2 * strip + i / 2) ^ threadIdx.x / 4 % 8;
            uint32_t two = *(const uint16_t *)(codes + row * COLUMNS + piece * 16 + i % 2 * 8 + 2 * c);
            pairs[i] = dequantize(lt_select_bytes(two ^ 0x8080, 0, 0x4140));
        }
    } else {
        uint4 four = *(const uint4 *)(codes + row * (COLUMNS / 2) + (strip ^ threadIdx.x / 8 % 4) * 16);
        uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < LT_STRIP_VEC8S; i++) {
            uint32_t bytes =
                lt_select_bytes(words[i], words[i] >> (CODES == LT_E2M1 ? 4 : 0), 0x0400 + c * 0x0101);
            pairs[i] = dequantize(bytes & (CODES == LT_E2M1 ? 0x000f000fu : 0x00f0000fu));
        }
    }
}

/* Sums the first 2 * COUNT tokens. Rows of a stage past the tile's hold anything, and are never written. */
template <lt_dtype CODES, int COUNT>
LT_DEVICE void sum_tile(warp_sums &sums, shared_memory &shared, lt_ring<STAGES> &ring, const lt_tile &tile,
                        warp_rows own) {
    tile_scales scales(tile);
    unsigned lane_row = own.first + threadIdx.x % LT_WARP / 4, skew = scales.skew(lane_row);
    int previous = 0;
    for (unsigned step = 0; step * COLUMNS <= scales.last_column; step++, ring.advance()) {
        const stage &from = shared.stages[ring.index];
        uint64_t inputs = lt_matrix(lt_shared_address(from.inputs), LT_ATOM_BYTES);
        lt_wait(&shared.barriers.full[ring.index], ring.parity);
        lt_fence_async();
#pragma unroll
        for (int strip = 0; strip < COLUMNS / LT_STRIP; strip++) {
            unsigned place = scales.place(skew, step, strip * LT_STRIP);
            uint32_t pairs[2 * FRAGMENTS][LT_STRIP_VEC8S];
#pragma unroll
            for (int i = 0; i < 2 * FRAGMENTS; i++) {
                unsigned row = lane_row + i / 2 * own.step + i % 2 * 8;
                dequantize_strip<CODES>(pairs[i], from.codes, row, strip,
                                        scales.unpack<CODES>(&from.scales[row][place]));
            }
            lt_wgmma_begin();
#pragma unroll
            for (int k = 0; k < LT_STRIP_VEC8S; k += 2) {
                int column = strip * LT_STRIP + 8 * k;
                uint64_t tokens = lt_matrix_at(inputs, column / LT_LINE_COLUMNS * sizeof(input_lines) +
                                                           column % LT_LINE_COLUMNS * 2);
#pragma unroll
                for (int f = 0; f < FRAGMENTS; f++) {
                    const uint32_t *upper = pairs[2 * f] + k, *lower = pairs[2 * f + 1] + k;
                    lt_wgmma<LT_B_N_BY_K>((float(&)[COUNT])sums[f], {upper[0], lower[0], upper[1], lower[1]},
                                          tokens, true);
                }
            }
            lt_wgmma_commit();
            lt_wgmma_wait<1>();
            if (step && strip == 0)
                shared.barriers.release(previous);
        }
        previous = ring.index;
    }
    lt_wgmma_wait<0>();
    lt_pin(sums[0]);
    lt_pin(sums[1]);
    shared.barriers.release(previous);
}

/* Half the tokens take half the time on the tensor cores. */
template <lt_dtype CODES>
LT_DEVICE void sum_tile(warp_sums &sums, shared_memory &shared, lt_ring<STAGES> &ring, const lt_tile &tile,
                        warp_rows own) {
    if (tile.count <= TOKENS / 2)
        sum_tile<CODES, TOKENS / 4>(sums, shared, ring, tile, own);
    else
        sum_tile<CODES, TOKENS / 2>(sums, shared, ring, tile, own);
}

LT_DEVICE void write_vec8(const lt_gemm &gemm, const lt_gemm_part &part, lt_rows to, int row,
                          const float *sums) {
    if (row >= part.weight.rows)
        return;
    float4 *wide = (float4 *)((float *)to.data + row), first = {sums[0], sums[1], sums[2], sums[3]},
           second = {sums[4], sums[5], sums[6], sums[7]};
    if (to.dtype == LT_BF16) {
        *(uint4 *)((lt_bf16 *)to.data + row) = lt_pack_vec8((const float(&)[LT_VEC8]) * sums);
    } else if (gemm.accumulate) {
        atomicAdd(wide, first); /* the only writer */
        atomicAdd(wide + 1, second);
    } else {
        wide[0] = first;
        wide[1] = second;
    }
}

/* `turned` is a token's sums, from the lane's vec8 of the first fragment on. That is weight row `row`. */
LT_DEVICE void write_token(const lt_gemm &gemm, const lt_tile &tile, int target, int row,
                           const float *turned) {
    const lt_gemm_part &part = *tile.part;
    float sums[FRAGMENTS * LT_VEC8];
#pragma unroll
    for (int i = 0; i < FRAGMENTS * LT_VEC8; i++)
        sums[i] = turned[i / LT_VEC8 * FRAGMENT_ROWS + i % LT_VEC8] * LT_DEQUANTIZED_GAIN;
    lt_rows to = lt_rows_at(part.output, target, tile.group * part.output_step);
    if (part.up)
        lt_activate<LT_VEC8>(part.limit, part.situ, sums);
    else
        write_vec8(gemm, part, to, row + FRAGMENT_ROWS, sums + LT_VEC8);
    write_vec8(gemm, part, to, row, sums);
}

/* In each round two lanes write a token. The loop stays rolled, and registers are picked by comparison. */
LT_DEVICE void write_tile(const lt_gemm &gemm, const lt_tile &tile, warp_rows own, const warp_sums &sums,
                          turned_sums &turned) {
    unsigned lane = threadIdx.x % LT_WARP, vec8 = lane % 2 * LT_VEC8;
    int targets[ROUNDS];
#pragma unroll
    for (int r = 0; r < ROUNDS; r++)
        targets[r] = lt_tile_target(gemm, tile, min(r * ROUND_TOKENS + lane / 2, tile.count - 1));
#pragma unroll 1
    for (int round = 0; round * ROUND_TOKENS < tile.count; round++) {
        int target = 0;
#pragma unroll
        for (int r = 0; r < ROUNDS; r++) {
            if (r != round)
                continue;
            target = targets[r];
#pragma unroll
            for (int f = 0; f < FRAGMENTS; f++)
#pragma unroll
                for (int i = 0; i < 8; i++)
                    turned[i / 4 * 8 + lane % 4 * 2 + i % 2][f * FRAGMENT_ROWS + i / 2 % 2 * 8 + lane / 4] =
                        sums[f][8 * r + i];
        }
        __syncwarp();
        if (round * ROUND_TOKENS + lane / 2 < tile.count)
            write_token(gemm, tile, target, tile.first_row + own.first + vec8,
                        (const float *)__builtin_assume_aligned(&turned[lane / 2][vec8], 16));
        __syncwarp();
    }
}

/* Each type has its own loop over tiles. If they share the sums, ptxas 13.0 waits after every GEMM. */
template <lt_dtype CODES> LT_DEVICE void consume(const lt_gemm &gemm, shared_memory &shared, int warp) {
    lt_ring<STAGES> ring;
    for_each_tile<ROWS>(gemm, [&](const lt_tile &tile) {
        warp_rows own(*tile.part, warp);
        warp_sums sums = {};
        sum_tile<CODES>(sums, shared, ring, tile, own);
        write_tile(gemm, tile, own, sums, shared.outputs[warp]);
    });
}

static __global__ void __launch_bounds__(THREADS, 1)
    multiply_dequantizing(const __grid_constant__ lt_gemm gemm, const __grid_constant__ weight_maps maps) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    auto &shared = *(shared_memory *)memory;
    shared.barriers.begin_kernel();
    int warp = lt_warp_index();
    if (warp < LT_WARPGROUP_WARPS) {
        lt_give_registers<56>();
        produce(gemm, maps, shared);
    } else {
        lt_take_registers<224>();
        lt_dtype codes = gemm.parts[0].weight.dtype;
        if (codes == LT_INT8)
            consume<LT_INT8>(gemm, shared, warp - LT_WARPGROUP_WARPS);
        else if (codes == LT_INT4)
            consume<LT_INT4>(gemm, shared, warp - LT_WARPGROUP_WARPS);
        else
            consume<LT_E2M1>(gemm, shared, warp - LT_WARPGROUP_WARPS);
    }
}

static void launch(lt_device *device, const lt_gemm &gemm) {
    int code_bytes = (int)lt_array_bytes(gemm.parts[0].weight.dtype, COLUMNS);
    launch_ring(device, multiply_dequantizing, gemm, ROWS, code_bytes, sizeof(shared_memory));
}

lt_gemm_kernel lt_wgmma_grouped_kernel() {
    return {ROWS, TOKENS, launch};
}
