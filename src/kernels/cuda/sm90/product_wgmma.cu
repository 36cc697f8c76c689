/* bf16 products for many tokens on sm_90. Each multiprocessor runs one block, which walks through tiles.
 *
 * One warpgroup fills a ring of stages: weights by bulk copy, and inputs row by row, since an expert's tokens
 * are scattered. It runs ahead into the next tile while the other two write theirs out. Each of those two
 * multiplies 64 tokens by all 256 weight rows, and rests if the tile has no tokens for it. */
#include "kernels/cuda/product.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

enum { ROWS = 256, HALF = ROWS / 2, TOKENS = 128, GROUP_TOKENS = 64, COLUMNS = LT_LINE_COLUMNS, STAGES = 4 };
enum { CONSUMER_WARPS = 8, WARP_TOKENS = 16, THREADS = 3 * LT_WARPGROUP };

struct shared_memory {
    struct {
        char weights[ROWS][LT_LINE_BYTES], inputs[TOKENS][LT_LINE_BYTES];
    } stages[STAGES];
    char outputs[CONSUMER_WARPS][WARP_TOKENS][LT_LINE_BYTES];
    lt_barrier full[STAGES], empty[STAGES];
};

/* For each part, the weights behind the two halves of a tile. */
struct weight_maps {
    CUtensorMap halves[LT_MAX_PROJECTIONS][2];
};

/* Calls work(tile) for each of the block's tiles that has tokens. */
template <typename Work> LT_DEVICE void for_each_tile(const lt_product &product, Work work) {
    for (unsigned index = blockIdx.x; index < product.tile_count; index += gridDim.x) {
        lt_tile tile = lt_locate_tile(product, index, ROWS);
        lt_find_tokens(product, tile, TOKENS);
        tile.count = __shfl_sync(LT_ALL_LANES, tile.count, 0);
        if (tile.count)
            work(tile);
    }
}

/* Counts as one arrival, once this thread's asynchronous copies so far have landed. */
LT_DEVICE void arrive_after_copies(lt_barrier *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(lt_shared_address(barrier))
                 : "memory");
}

LT_DEVICE void produce(const lt_product &product, const weight_maps &maps, shared_memory &shared) {
    constexpr int OCTETS = COLUMNS / 8, ROWS_PER_COPY = LT_WARPGROUP / OCTETS,
                  COPIES = TOKENS / ROWS_PER_COPY;
    int octet = threadIdx.x % OCTETS, row = threadIdx.x / OCTETS;
    lt_ring<STAGES> ring;
    for_each_tile(product, [&](const lt_tile &tile) {
        const lt_bf16 *sources[COPIES];
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            int target = lt_tile_target(product, tile, min(row + i * ROWS_PER_COPY, tile.count - 1));
            sources[i] = (const lt_bf16 *)lt_tile_input(tile, target).data;
        }
        const CUtensorMap *halves = maps.halves[tile.part - product.parts];
        int second_row = tile.first_row + (tile.part->up ? 0 : HALF), columns = tile.part->weight.columns;
        for (int first = 0; first < columns; first += COLUMNS, ring.advance()) {
            lt_barrier *full = &shared.full[ring.index];
            uint32_t weights = lt_shared_address(shared.stages[ring.index].weights);
            uint32_t inputs =
                lt_swizzle(lt_shared_address(&shared.stages[ring.index].inputs[row][octet * 16]));
            lt_wait(&shared.empty[ring.index], ring.parity ^ 1);
            if (threadIdx.x == 0) {
                lt_arrive_expecting(full, ROWS * LT_LINE_BYTES);
                lt_load_box(weights, halves, full, first, tile.first_row, tile.group);
                lt_load_box(weights + HALF * LT_LINE_BYTES, halves + 1, full, first, second_row, tile.group);
            }
            int column = first + octet * 8;
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                if (row + i * ROWS_PER_COPY < tile.count)
                    lt_copy_async(inputs + i * ROWS_PER_COPY * LT_LINE_BYTES,
                                  sources[i] + (column < columns ? column : 0), column < columns);
            arrive_after_copies(full);
        }
    });
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

LT_DEVICE void release(shared_memory &shared, int stage) {
    if (threadIdx.x % LT_WARP == 0)
        lt_arrive(&shared.empty[stage]);
}

/* Rows of a stage past the tile's tokens hold anything, and their sums are never written. */
LT_DEVICE void sum_tile(float (&sums)[HALF], shared_memory &shared, lt_ring<STAGES> &ring, int columns,
                        int first_token) {
    int previous = 0;
    for (int first = 0; first < columns; first += COLUMNS, ring.advance()) {
        auto &stage = shared.stages[ring.index];
        uint64_t inputs = lt_matrix(lt_shared_address(stage.inputs[first_token]), LT_ATOM_BYTES);
        uint64_t weights = lt_matrix(lt_shared_address(stage.weights), LT_ATOM_BYTES);
        lt_wait(&shared.full[ring.index], ring.parity);
        lt_fence_async();
        lt_wgmma_begin();
#pragma unroll
        for (int k = 0; k < COLUMNS; k += 16)
            lt_wgmma<LT_B_N_BY_K>(sums, lt_matrix_at(inputs, 2 * k), lt_matrix_at(weights, 2 * k), first + k);
        lt_wgmma_commit();
        lt_wgmma_wait<1>();
        if (first)
            release(shared, previous);
        previous = ring.index;
    }
    lt_wgmma_wait<0>();
    lt_pin(sums);
    release(shared, previous);
}

/* Where a warp's sums go. Lane i has the output row of the warp's token i % 16, or -1. */
struct destination {
    lt_rows output; /* from the tile's first row */
    int rows, target;
};

/* Goes through shared memory a line at a time, so that each token's line leaves in one piece. */
template <int OUTPUTS, typename Value>
LT_DEVICE void write_bf16(const destination &to, char (&lines)[WARP_TOKENS][LT_LINE_BYTES], Value value) {
    int lane = threadIdx.x % LT_WARP;
    lt_bf16 *targets[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int target = __shfl_sync(LT_ALL_LANES, to.target, 4 * i + lane / 8);
        targets[i] = target < 0 ? NULL : (lt_bf16 *)to.output.data + target * to.output.stride + lane % 8 * 8;
    }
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
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (targets[i] && first + lane % 8 * 8 < to.rows)
                *(uint4 *)(targets[i] + first) = *(uint4 *)(lines[0] + lt_swizzle((i * LT_WARP + lane) * 16));
        __syncwarp();
    }
}

LT_DEVICE void write_fp32(const destination &to, const float (&sums)[HALF], bool accumulate) {
    int lane = threadIdx.x % LT_WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int target = __shfl_sync(LT_ALL_LANES, to.target, 8 * half + lane / 4);
        float2 *output = (float2 *)((float *)to.output.data + target * to.output.stride) + lane % 4;
#pragma unroll
        for (int i = 0; i < HALF; i += 4) {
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

LT_DEVICE void consume(const lt_product &product, shared_memory &shared, int warp) {
    int first_token = warp / LT_WARPGROUP_WARPS * GROUP_TOKENS, token = warp * WARP_TOKENS + threadIdx.x % 16;
    lt_ring<STAGES> ring;
    for_each_tile(product, [&](const lt_tile &tile) {
        const lt_product_part &part = *tile.part;
        if (first_token >= tile.count) {
            for (int first = 0; first < part.weight.columns; first += COLUMNS, ring.advance()) {
                lt_wait(&shared.full[ring.index], ring.parity);
                __syncwarp();
                release(shared, ring.index);
            }
            return;
        }
        destination to = {lt_rows_at(part.output, 0, tile.group * part.output_step + tile.first_row),
                          part.weight.rows - tile.first_row,
                          token < tile.count ? lt_tile_target(product, tile, token) : -1};
        float sums[HALF];
        sum_tile(sums, shared, ring, part.weight.columns, first_token);
        if (part.up)
            write_bf16<HALF>(to, shared.outputs[warp],
                             [&](int i) { return lt_swiglu(sums[i], sums[i + HALF / 2], part.limit); });
        else if (part.output.dtype == LT_BF16)
            write_bf16<ROWS>(to, shared.outputs[warp], [&](int i) { return sums[i]; });
        else
            write_fp32(to, sums, product.accumulate);
    });
}

static __global__ void __launch_bounds__(THREADS, 1)
    multiply(const __grid_constant__ lt_product product, const __grid_constant__ weight_maps maps) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    shared_memory &shared = *(shared_memory *)memory;
    if (threadIdx.x < STAGES) {
        lt_barrier_init(&shared.full[threadIdx.x], LT_WARPGROUP + 1);
        lt_barrier_init(&shared.empty[threadIdx.x], CONSUMER_WARPS);
        lt_publish_barriers();
    }
    __syncthreads();
    lt_wait_for_inputs();
    lt_let_next_start();
    int warp = lt_warp_index();
    if (warp < LT_WARPGROUP_WARPS) {
        lt_give_registers<72>();
        produce(product, maps, shared);
    } else {
        lt_take_registers<216>();
        consume(product, shared, warp - LT_WARPGROUP_WARPS);
    }
}

static bool map_weights(lt_device *device, const lt_product_part &part, const void *data, CUtensorMap *map) {
    uint64_t columns = part.weight.columns, rows = part.weight.rows;
    uint64_t step = part.groups > 1 ? part.weight_step : rows * columns;
    lt_cuda_tensor tensor = {data,
                             3,
                             {columns, rows, (uint64_t)part.groups},
                             {columns * sizeof(lt_bf16), step * sizeof(lt_bf16)},
                             {COLUMNS, HALF, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, map);
}

static void launch(lt_device *device, const lt_product &product) {
    weight_maps maps = {};
    for (int p = 0; p < product.part_count; p++) {
        const lt_product_part &part = product.parts[p];
        if (!map_weights(device, part, part.weight.data, &maps.halves[p][0]) ||
            !map_weights(device, part, part.up ? part.up : part.weight.data, &maps.halves[p][1]))
            return;
    }
    unsigned blocks = LT_MIN(product.tile_count, (unsigned)device->processors);
    lt_launch(device, multiply, {blocks, THREADS, sizeof(shared_memory)}, product, maps);
}

bool lt_suits_wgmma(const lt_device *device, const lt_product &product) {
    for (int p = 0; p < product.part_count; p++) {
        const lt_product_part &part = product.parts[p];
        if (part.weight.dtype != LT_BF16 || part.bias || part.weight.rows % 8 ||
            !lt_rows_aligned(part.output))
            return false;
    }
    return device->compute_capability == 90;
}

lt_product_kernel lt_wgmma_product_kernel() {
    return {ROWS, TOKENS, launch};
}
