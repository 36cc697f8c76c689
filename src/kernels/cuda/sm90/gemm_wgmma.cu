/* GEMMs of bf16 or FP8 weights and many tokens on sm_90, around the ring of product_ring.cuh. Each
 * consuming warpgroup multiplies 64 tokens by all the weight rows, and rests if the tile has no tokens for
 * it.
 *
 * A stage is one line of every row: 64 columns in bf16, or with FP8 a block of 128 and its scales. */
#include "kernels/cuda/sm90/gemm_ring.cuh"
#include "kernels/cuda/sm90/rounding.cuh"

enum { GROUP_TOKENS = 64, WARP_TOKENS = 16, RING_LINES = 1536 };
static_assert((int)LT_LINE_BYTES == LT_BLOCK && LT_WGMMA_ROWS == 2 * LT_BLOCK, "a box has one scale");

template <bool FP8_, int ROWS_, bool SPLIT_ = false> struct shape {
    static constexpr bool FP8 = FP8_, SPLIT = SPLIT_;
    static constexpr int ROWS = ROWS_, SUMS = ROWS / 2; /* of a thread */
    static constexpr int BOX_ROWS = box_rows(ROWS), BOXES = ROWS / BOX_ROWS;
    static constexpr int STAGES = RING_LINES / (ROWS + TOKENS);
    using ring = lt_ring<STAGES>;
};

struct stage_scales {
    float weights[2], inputs[TOKENS];
};

typedef char warp_lines[WARP_TOKENS][LT_LINE_BYTES];

template <typename S> struct shared_memory {
    struct {
        char weights[S::ROWS][LT_LINE_BYTES];
        input_lines inputs;
    } stages[S::STAGES];
    warp_lines outputs[CONSUMER_WARPS];
    stage_scales scales[S::STAGES];
    ring_barriers<S::STAGES> barriers;
};

template <typename S> LT_DEVICE int row_bytes(const lt_tile &tile) {
    return tile.part->weight.columns * (S::FP8 ? 1 : 2);
}

/* Thread i copies the scales of token i. The first two threads also copy those of the weights' halves. */
struct scale_copier {
    const float *weights, *inputs;

    __device__ scale_copier(const lt_gemm &gemm, const lt_tile &tile) {
        int target = lt_tile_target(gemm, tile, min(threadIdx.x, tile.count - 1));
        inputs = lt_rounded_scales(lt_tile_input(tile, target).data, tile.part->weight.columns);
        weights = lt_tile_scales(tile, LT_WGMMA_ROWS, threadIdx.x == 1);
    }

    __device__ void copy_next(stage_scales &to) {
        lt_copy_word_async(lt_shared_address(&to.inputs[threadIdx.x]), inputs++);
        if (threadIdx.x < 2)
            lt_copy_word_async(lt_shared_address(&to.weights[threadIdx.x]), weights++);
    }
};

template <typename S>
LT_DEVICE void produce(const lt_gemm &gemm, const weight_maps &maps, shared_memory<S> &shared) {
    typename S::ring ring;
    for_each_tile<S::ROWS>(gemm, [&](const lt_tile &tile) {
        input_copier inputs(gemm, tile, row_bytes<S>(tile));
        scale_copier scales(gemm, tile);
        weight_loader<S::ROWS> weights(gemm, maps, tile);
        for (int first = 0; first < inputs.bytes; first += LT_LINE_BYTES, ring.advance()) {
            lt_barrier *full = &shared.barriers.full[ring.index];
            lt_wait(&shared.barriers.empty[ring.index], ring.parity ^ 1);
            weights.load(shared.stages[ring.index].weights, full, first, LT_LINE_BYTES);
            inputs.copy(shared.stages[ring.index].inputs, first);
            if (S::FP8)
                scales.copy_next(shared.scales[ring.index]);
            lt_arrive_after_copies(full);
        }
    });
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

/* Rows of a stage past the tile's tokens hold anything, and their sums are never written. */
template <typename S>
LT_DEVICE void sum_bf16(float (&sums)[S::SUMS], shared_memory<S> &shared, typename S::ring &ring, int columns,
                        int first_token) {
    int previous = 0;
    for (int first = 0; first < columns; first += LT_LINE_COLUMNS, ring.advance()) {
        auto &stage = shared.stages[ring.index];
        uint64_t inputs = lt_matrix(lt_shared_address(stage.inputs[first_token]), LT_ATOM_BYTES);
        uint64_t weights = lt_matrix(lt_shared_address(stage.weights), LT_ATOM_BYTES);
        lt_wait(&shared.barriers.full[ring.index], ring.parity);
        lt_fence_async();
        lt_wgmma_begin();
#pragma unroll
        for (int k = 0; k < LT_LINE_COLUMNS; k += 16)
            lt_wgmma<LT_B_N_BY_K>(sums, lt_matrix_at(inputs, 2 * k), lt_matrix_at(weights, 2 * k), first + k);
        lt_wgmma_commit();
        lt_wgmma_wait<1>();
        if (first)
            shared.barriers.release(previous);
        previous = ring.index;
    }
    lt_wgmma_wait<0>();
    lt_pin(sums);
    shared.barriers.release(previous);
}

/* The tensor cores sum one block of weights at a time, which is then scaled and added in fp32. Meanwhile they
 * work for the other warpgroup. */
template <typename S>
LT_DEVICE void sum_e4m3(float (&sums)[S::SUMS], shared_memory<S> &shared, typename S::ring &ring, int columns,
                        int first_token) {
    int token = first_token + threadIdx.x % LT_WARPGROUP / LT_WARP * WARP_TOKENS + threadIdx.x % LT_WARP / 4;
    float unscaled[S::BOX_ROWS / 2];
#pragma unroll
    for (float &sum : sums)
        sum = 0;
    for (int first = 0; first < columns; first += LT_BLOCK, ring.advance()) {
        auto &stage = shared.stages[ring.index];
        auto &scales = shared.scales[ring.index];
        uint64_t inputs = lt_matrix(lt_shared_address(stage.inputs[first_token]), LT_ATOM_BYTES);
        uint64_t weights = lt_matrix(lt_shared_address(stage.weights), LT_ATOM_BYTES);
        lt_wait(&shared.barriers.full[ring.index], ring.parity);
        lt_fence_async();
#pragma unroll
        for (int box = 0; box < S::BOXES; box++) {
            float factors[2] = {scales.weights[box] * scales.inputs[token],
                                scales.weights[box] * scales.inputs[token + 8]};
            lt_wgmma_begin();
#pragma unroll
            for (int k = 0; k < LT_BLOCK; k += 32)
                lt_wgmma_e4m3(unscaled, lt_matrix_at(inputs, k),
                              lt_matrix_at(weights, box * S::BOX_ROWS * LT_LINE_BYTES + k), k);
            lt_wgmma_commit();
            lt_wgmma_wait<0>();
            lt_pin(unscaled);
            if (box == S::BOXES - 1) {
                __syncwarp(); /* every lane has its scales */
                shared.barriers.release(ring.index);
            }
#pragma unroll
            for (int i = 0; i < S::BOX_ROWS / 2; i++)
                sums[box * S::BOX_ROWS / 2 + i] += unscaled[i] * factors[i / 2 % 2];
            lt_pin(sums);
        }
    }
}

/* Where a warp's sums go. Lane i has the output row of the warp's token i % 16, or -1. */
struct destination {
    lt_rows output; /* from the tile's first row */
    int rows, target;
};

/* Results go through shared memory a line at a time, so that each token's line leaves in one piece. */
struct line_writer {
    warp_lines &lines;
    char *targets[4];
    int lane = threadIdx.x % LT_WARP, bytes; /* from the lane's piece to the row's end */

    __device__ line_writer(const destination &to, warp_lines &lines, int element_bytes)
        : lines(lines), bytes(to.rows * element_bytes - lane % 8 * 16) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int target = __shfl_sync(LT_ALL_LANES, to.target, 4 * i + lane / 8);
            targets[i] = target < 0 ? NULL
                                    : (char *)to.output.data + target * to.output.stride * element_bytes +
                                          lane % 8 * 16;
        }
    }

    __device__ __forceinline__ void flush(int first_byte) const {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (targets[i] && first_byte < bytes)
                *(uint4 *)(targets[i] + first_byte) =
                    *(uint4 *)(lines[0] + lt_swizzle((i * LT_WARP + lane) * 16));
        __syncwarp();
    }
};

template <int OUTPUTS, typename Value>
LT_DEVICE void write_bf16(const destination &to, warp_lines &lines, Value value) {
    int lane = threadIdx.x % LT_WARP;
    line_writer writer(to, lines, sizeof(lt_bf16));
    uint32_t base = lt_shared_address(lines);
#pragma unroll
    for (int first = 0; first < OUTPUTS; first += LT_LINE_COLUMNS) {
#pragma unroll
        for (int column = 0; column < LT_LINE_COLUMNS; column += 16) {
            uint32_t matrices[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                matrices[i] = lt_pack_bf16(value((first + column) / 2 + 2 * i),
                                           value((first + column) / 2 + 2 * i + 1));
            lt_store_matrices(lt_swizzle(base + lane % 16 * LT_LINE_BYTES + 2 * column + lane / 16 * 16),
                              matrices);
        }
        writer.flush(2 * first);
    }
}

/* A tile with `up` has the columns of exactly one scale, number `block`, and four lanes hold a token's. */
template <typename Value>
LT_DEVICE void write_rounded(const destination &to, warp_lines &lines, int block, Value value) {
    int lane = threadIdx.x % LT_WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float values[LT_BLOCK / 4], largest = 0;
#pragma unroll
        for (int i = 0; i < LT_BLOCK / 4; i++) {
            values[i] = value(i / 2 * 4 + 2 * half + i % 2);
            largest = fmaxf(largest, fabsf(values[i]));
        }
        float scale = lt_block_scale(lt_warp_max(largest, 4)), inverse = 1 / scale;
        int token = 8 * half + lane / 4, target = __shfl_sync(LT_ALL_LANES, to.target, token);
#pragma unroll
        for (int i = 0; i < LT_BLOCK / 4; i += 2)
            *(uint16_t *)(lines[0] + (lt_swizzle(token * LT_LINE_BYTES + lane % 4 * 2) ^ 4 * i)) =
                lt_pack_e4m3(values[i] * inverse, values[i + 1] * inverse);
        if (target >= 0 && lane % 4 == 0)
            lt_rounded_scales(lt_row(to.output, target), to.rows)[block] = scale;
    }
    line_writer(to, lines, 1).flush(0);
}

template <int SUMS>
LT_DEVICE void write_fp32(const destination &to, const float (&sums)[SUMS], bool accumulate) {
    int lane = threadIdx.x % LT_WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int target = __shfl_sync(LT_ALL_LANES, to.target, 8 * half + lane / 4);
        float2 *output = (float2 *)((float *)to.output.data + target * to.output.stride) + lane % 4;
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) {
            float2 pair = {sums[i + 2 * half], sums[i + 2 * half + 1]};
            if (target >= 0 && 2 * i < to.rows) {
                if (accumulate)
                    atomicAdd(output + i, pair); /* the only writer */
                else
                    output[i] = pair;
            }
        }
    }
}

template <typename S> LT_DEVICE void consume(const lt_gemm &gemm, shared_memory<S> &shared, int warp) {
    int first_token = warp / LT_WARPGROUP_WARPS * GROUP_TOKENS, token = warp * WARP_TOKENS + threadIdx.x % 16;
    typename S::ring ring;
    for_each_tile<S::ROWS>(gemm, [&](const lt_tile &tile) {
        const lt_gemm_part &part = *tile.part;
        if (first_token >= tile.count) {
            for (int first = 0; first < row_bytes<S>(tile); first += LT_LINE_BYTES, ring.advance()) {
                lt_wait(&shared.barriers.full[ring.index], ring.parity);
                __syncwarp();
                shared.barriers.release(ring.index);
            }
            return;
        }
        destination to = {lt_rows_at(part.output, 0, tile.group * part.output_step + tile.first_row),
                          part.weight.rows - tile.first_row,
                          token < tile.count ? lt_tile_target(gemm, tile, token) : -1};
        float sums[S::SUMS];
        auto sum = [&](float(&to)[S::SUMS], int columns) {
            if constexpr (S::FP8)
                sum_e4m3(to, shared, ring, columns, first_token);
            else
                sum_bf16(to, shared, ring, columns, first_token);
        };
        sum(sums, S::SPLIT ? gemm.split_columns : part.weight.columns);
        for (int left = part.weight.columns - gemm.split_columns; S::SPLIT && left > 0;
             left -= gemm.split_columns) {
            float of_split[S::SUMS];
            sum(of_split, min(left, gemm.split_columns));
#pragma unroll
            for (int i = 0; i < S::SUMS; i++)
                sums[i] += of_split[i];
        }
        auto result = [&](int i) { return sums[i]; };
        if constexpr (S::BOXES == 2) {
            if (part.up) {
                lt_activate<S::SUMS / 2>(part.limit, part.situ, sums);
                if (S::FP8 && part.output.dtype == LT_E4M3)
                    return write_rounded(to, shared.outputs[warp], tile.first_row / LT_BLOCK, result);
                return write_bf16<S::BOX_ROWS>(to, shared.outputs[warp], result);
            }
        }
        if (part.output.dtype == LT_BF16)
            write_bf16<S::ROWS>(to, shared.outputs[warp], result);
        else
            write_fp32(to, sums, gemm.accumulate);
    });
}

template <typename S>
static __global__ void __launch_bounds__(THREADS, 1)
    multiply(const __grid_constant__ lt_gemm gemm, const __grid_constant__ weight_maps maps) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    auto &shared = *(shared_memory<S> *)memory;
    shared.barriers.begin_kernel();
    int warp = lt_warp_index();
    if (warp < LT_WARPGROUP_WARPS) {
        lt_give_registers<S::FP8 ? 56 : 72>();
        produce<S>(gemm, maps, shared);
    } else {
        lt_take_registers<S::FP8 ? 224 : 216>();
        consume<S>(gemm, shared, warp - LT_WARPGROUP_WARPS);
    }
}

template <typename S> static void launch(lt_device *device, const lt_gemm &gemm) {
    launch_ring(device, multiply<S>, gemm, S::ROWS, LT_LINE_BYTES, sizeof(shared_memory<S>));
}

bool lt_suits_wgmma(const lt_device *device, const lt_gemm &gemm) {
    for (int p = 0; p < gemm.part_count; p++) {
        const lt_gemm_part &part = gemm.parts[p];
        if (part.bias || part.weight.rows % 8 || !lt_rows_aligned(part.output))
            return false;
    }
    return device->compute_capability == 90;
}

template <typename S> static lt_gemm_kernel kernel_for() {
    return {S::ROWS, TOKENS, launch<S>, S::FP8};
}

lt_gemm_kernel lt_wgmma_gemm_kernel() {
    return kernel_for<shape<false, LT_WGMMA_ROWS>>();
}

/* A third set of sums leaves room for half the rows. */
lt_gemm_kernel lt_wgmma_ordered_kernel(const lt_gemm &gemm) {
    bool fp8 = gemm.parts[0].weight.dtype == LT_E4M3;
    if (gemm.split_columns >= gemm.parts[0].weight.columns)
        return fp8 ? lt_wgmma_e4m3_kernel(LT_WGMMA_ROWS) : lt_wgmma_gemm_kernel();
    return fp8 ? kernel_for<shape<true, LT_WGMMA_ROWS / 2, true>>()
               : kernel_for<shape<false, LT_WGMMA_ROWS / 2, true>>();
}

lt_gemm_kernel lt_wgmma_e4m3_kernel(int rows) {
    if (rows == LT_WGMMA_ROWS)
        return kernel_for<shape<true, LT_WGMMA_ROWS>>();
    return rows == LT_WGMMA_ROWS / 2 ? kernel_for<shape<true, LT_WGMMA_ROWS / 2>>()
                                     : kernel_for<shape<true, LT_WGMMA_ROWS / 4>>();
}
