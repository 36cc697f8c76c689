/* Products for many tokens on sm_90. Each multiprocessor runs one block, which walks through tiles.
 *
 * One warpgroup fills a ring of stages: weights by bulk copy, and inputs row by row, since an expert's tokens
 * are scattered. It runs ahead into the next tile while the other two write theirs out. Each of those two
 * multiplies 64 tokens by all the weight rows, and rests if the tile has no tokens for it.
 *
 * A stage is one line of every row: 64 columns in bf16, or with FP8 a block of 128 and its scales. Grouped
 * weights land in a second, smaller ring, and the first warpgroup widens them from there into bf16 stages. */
#include "kernels/cuda/grouped.cuh"
#include "kernels/cuda/sm90/hopper.cuh"
#include "kernels/cuda/sm90/rounding.cuh"

enum { TOKENS = 128, GROUP_TOKENS = 64, RING_LINES = 1536, CODE_STAGES = 2, WIDENED_STAGES = 3 };
enum { CONSUMER_WARPS = 8, WARP_TOKENS = 16, THREADS = 3 * LT_WARPGROUP };
static_assert((int)LT_LINE_BYTES == LT_BLOCK && LT_WGMMA_ROWS == 2 * LT_BLOCK, "a box has one scale");

enum weight_kind { BF16_WEIGHTS, E4M3_WEIGHTS, GROUPED_WEIGHTS };

/* Weights come in boxes, and the tallest tile has two: its halves. */
template <weight_kind KIND, int ROWS_> struct shape {
    static constexpr bool FP8 = KIND == E4M3_WEIGHTS, GROUPED = KIND == GROUPED_WEIGHTS;
    static constexpr int ROWS = ROWS_, SUMS = ROWS / 2; /* of a thread */
    static constexpr int BOXES = ROWS == LT_WGMMA_ROWS ? 2 : 1, BOX_ROWS = ROWS / BOXES;
    static constexpr int STAGES = GROUPED ? WIDENED_STAGES : RING_LINES / (ROWS + TOKENS);
    static constexpr int PRODUCER_REGISTERS = FP8 ? 56 : GROUPED ? 88 : 72;
    static constexpr int CONSUMER_REGISTERS = (504 - PRODUCER_REGISTERS) / 2;
    using ring = lt_ring<STAGES>;
};

struct stage_scales {
    float weights[2], inputs[TOKENS];
};

typedef char warp_lines[WARP_TOKENS][LT_LINE_BYTES];

template <typename S> struct alignas(LT_ATOM_BYTES) shared_memory {
    struct {
        char weights[S::ROWS][LT_LINE_BYTES], inputs[TOKENS][LT_LINE_BYTES];
    } stages[S::STAGES];
    warp_lines outputs[CONSUMER_WARPS];
    stage_scales scales[S::STAGES];
    lt_barrier full[S::STAGES], empty[S::STAGES];
};

/* With grouped weights, this follows. */
struct code_ring {
    char stages[CODE_STAGES][LT_WGMMA_ROWS][LT_LINE_BYTES];
    lt_barrier full[CODE_STAGES];
};

template <typename S> LT_DEVICE code_ring &codes_after(shared_memory<S> &shared) {
    return *(code_ring *)(&shared + 1);
}

/* For each part, the weights behind the two halves of a tile. */
struct weight_maps {
    CUtensorMap halves[LT_MAX_PROJECTIONS][2];
};

/* Calls work(tile) for each of the block's tiles that has tokens. */
template <typename S, typename Work> LT_DEVICE void for_each_tile(const lt_product &product, Work work) {
    for (unsigned index = blockIdx.x; index < product.tile_count; index += gridDim.x) {
        lt_tile tile = lt_locate_tile(product, index, S::ROWS);
        lt_find_tokens(product, tile, TOKENS);
        tile.count = __shfl_sync(LT_ALL_LANES, tile.count, 0);
        if (tile.count)
            work(tile);
    }
}

template <typename S> LT_DEVICE int row_bytes(const lt_tile &tile) {
    return tile.part->weight.columns * (S::FP8 ? 1 : 2);
}

/* Thread i copies the scales of token i. The first two threads also copy those of the weights' halves. */
struct scale_copier {
    const float *weights, *inputs;

    __device__ scale_copier(const lt_product &product, const lt_tile &tile) {
        int target = lt_tile_target(product, tile, min(threadIdx.x, tile.count - 1));
        inputs = lt_rounded_scales(lt_tile_input(tile, target).data, tile.part->weight.columns);
        weights = lt_tile_scales(tile, LT_WGMMA_ROWS, threadIdx.x == 1);
    }

    LT_DEVICE void copy(float *to, const float *from) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(lt_shared_address(to)), "l"(from)
                     : "memory");
    }

    __device__ void copy_next(stage_scales &to) {
        copy(&to.inputs[threadIdx.x], inputs++);
        if (threadIdx.x < 2)
            copy(&to.weights[threadIdx.x], weights++);
    }
};

/* A thread's share in gathering a tile's tokens. */
struct input_copier {
    static constexpr int PIECES = LT_LINE_BYTES / 16, ROWS_PER_COPY = LT_WARPGROUP / PIECES,
                         COPIES = TOKENS / ROWS_PER_COPY;
    const char *sources[COPIES];
    int own = threadIdx.x % PIECES * 16, row = threadIdx.x / PIECES, count, bytes;

    __device__ input_copier(const lt_product &product, const lt_tile &tile, int bytes)
        : count(tile.count), bytes(bytes) {
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            int target = lt_tile_target(product, tile, min(row + i * ROWS_PER_COPY, count - 1));
            sources[i] = (const char *)lt_tile_input(tile, target).data;
        }
    }

    /* The line that starts at byte `first` of each token. */
    __device__ __forceinline__ void copy(char (&to)[TOKENS][LT_LINE_BYTES], int first) const {
        uint32_t inputs = lt_swizzle(lt_shared_address(&to[row][own]));
        bool present = first + own < bytes;
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            if (row + i * ROWS_PER_COPY < count)
                lt_copy_async(inputs + i * ROWS_PER_COPY * LT_LINE_BYTES,
                              sources[i] + (present ? first + own : 0), present);
    }
};

/* Thread 0 loads lines of a tile's weight rows. */
template <typename S> struct weight_loader {
    const CUtensorMap *halves;
    int first_row, second_row, group;

    __device__ weight_loader(const lt_product &product, const weight_maps &maps, const lt_tile &tile)
        : halves(maps.halves[tile.part - product.parts]), first_row(tile.first_row),
          second_row(first_row + (tile.part->up ? 0 : S::BOX_ROWS)), group(tile.group) {}

    __device__ __forceinline__ void load(char (&to)[S::ROWS][LT_LINE_BYTES], lt_barrier *full,
                                         int first_byte) const {
        if (threadIdx.x != 0)
            return;
        lt_arrive_expecting(full, sizeof to);
        lt_load_box(lt_shared_address(to), halves, full, first_byte / 2, first_row, group);
        if (S::BOXES == 2)
            lt_load_box(lt_shared_address(to + S::BOX_ROWS), halves + 1, full, first_byte / 2, second_row,
                        group);
    }
};

template <typename S>
LT_DEVICE void produce(const lt_product &product, const weight_maps &maps, shared_memory<S> &shared) {
    typename S::ring ring;
    for_each_tile<S>(product, [&](const lt_tile &tile) {
        input_copier inputs(product, tile, row_bytes<S>(tile));
        scale_copier scales(product, tile);
        weight_loader<S> weights(product, maps, tile);
        for (int first = 0; first < inputs.bytes; first += LT_LINE_BYTES, ring.advance()) {
            lt_wait(&shared.empty[ring.index], ring.parity ^ 1);
            weights.load(shared.stages[ring.index].weights, &shared.full[ring.index], first);
            inputs.copy(shared.stages[ring.index].inputs, first);
            if (S::FP8)
                scales.copy_next(shared.scales[ring.index]);
            lt_arrive_after_copies(&shared.full[ring.index]);
        }
    });
    lt_commit_copies();
    lt_wait_for_copies<0>();
}

/* One arrival for the warp. */
LT_DEVICE void release(lt_barrier &barrier) {
    if (threadIdx.x % LT_WARP == 0)
        lt_arrive(&barrier);
}

/* A thread's share in widening a tile: in every stage, one of the two strips of several rows. Neighbouring
 * lanes have neighbouring rows, which lie in different banks. Scales are fetched a stage ahead. */
struct widener {
    static constexpr int ROW_STEP = LT_WARPGROUP / 2, ROWS = LT_WGMMA_ROWS / ROW_STEP;
    lt_tile_group_scales<LT_WGMMA_ROWS> scales;
    const char *scale_rows[ROWS];
    uint32_t scale_bits[ROWS];
    unsigned row = threadIdx.x / LT_WARP * 16 + threadIdx.x % 16, strip = threadIdx.x / 16 % 2;

    __device__ explicit widener(const lt_tile &tile) : scales(tile) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            scale_rows[i] = scales.rows(row + i * ROW_STEP);
            scale_bits[i] = scales.fetch(scale_rows[i], strip * LT_STRIP);
        }
        scales.prefetch<LT_WARPGROUP>();
    }

    /* Makes the stage that starts at `column` from the lines of codes that hold it. */
    template <lt_dtype CODES>
    __device__ __forceinline__ void widen(uint32_t to, uint32_t lines, unsigned column) {
        column += strip * LT_STRIP;
        uint32_t from =
            lt_swizzle(lines + row * LT_LINE_BYTES + lt_array_bytes(CODES, column) % LT_LINE_BYTES);
        to = lt_swizzle(to + row * LT_LINE_BYTES + strip * LT_STRIP * sizeof(lt_bf16));
        lt_strip<CODES> strips[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            strips[i].load(scales.unpack<CODES>(scale_bits[i]),
                           [&](int piece) { return (from ^ 16 * piece) + i * ROW_STEP * LT_LINE_BYTES; });
            scale_bits[i] = scales.fetch(scale_rows[i], column + LT_LINE_COLUMNS);
        }
#pragma unroll
        for (int i = 0; i < ROWS; i++)
#pragma unroll
            for (int octet = 0; octet < LT_STRIP_OCTETS; octet++)
                lt_shared_piece((to ^ 16 * octet) + i * ROW_STEP * LT_LINE_BYTES) = strips[i].widen(octet);
    }

    __device__ __forceinline__ void widen(lt_dtype codes, uint32_t to, uint32_t lines, unsigned column) {
        if (codes == LT_INT8)
            widen<LT_INT8>(to, lines, column);
        else if (codes == LT_INT4)
            widen<LT_INT4>(to, lines, column);
        else
            widen<LT_E2M1>(to, lines, column);
    }
};

/* A line of codes makes two stages, or with four bits four. Then its place takes the line after the next. */
template <typename S>
LT_DEVICE void produce_widened(const lt_product &product, const weight_maps &maps, shared_memory<S> &shared) {
    static_assert(CODE_STAGES == 2, "a tile's second line goes to the other place");
    code_ring &codes = codes_after(shared);
    lt_dtype dtype = product.parts[0].weight.dtype;
    int line_columns = dtype == LT_INT8 ? LT_LINE_BYTES : 2 * LT_LINE_BYTES;
    typename S::ring ring;
    lt_ring<CODE_STAGES> place;
    for_each_tile<S>(product, [&](const lt_tile &tile) {
        int columns = tile.part->weight.columns;
        weight_loader<S> weights(product, maps, tile);
        auto load_line = [&](int line, int index) {
            if (line * line_columns < columns)
                weights.load(codes.stages[index], &codes.full[index], line * LT_LINE_BYTES);
        };
        load_line(0, place.index);
        load_line(1, place.index ^ 1);
        widener own(tile);
        input_copier inputs(product, tile, row_bytes<S>(tile));
        for (int line = 0, column = 0; column < columns; line++, place.advance()) {
            lt_wait(&codes.full[place.index], place.parity);
            for (int end = min(column + line_columns, columns); column < end;
                 column += LT_LINE_COLUMNS, ring.advance()) {
                auto &stage = shared.stages[ring.index];
                lt_wait(&shared.empty[ring.index], ring.parity ^ 1);
                inputs.copy(stage.inputs, 2 * column);
                lt_arrive_after_copies(&shared.full[ring.index]);
                own.widen(dtype, lt_shared_address(stage.weights),
                          lt_shared_address(codes.stages[place.index]), column);
                __syncwarp();
                release(shared.full[ring.index]);
            }
            lt_named_sync(1, LT_WARPGROUP);
            load_line(line + CODE_STAGES, place.index);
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
        lt_wait(&shared.full[ring.index], ring.parity);
        lt_fence_async();
        lt_wgmma_begin();
#pragma unroll
        for (int k = 0; k < LT_LINE_COLUMNS; k += 16)
            lt_wgmma<LT_B_N_BY_K>(sums, lt_matrix_at(inputs, 2 * k), lt_matrix_at(weights, 2 * k), first + k);
        lt_wgmma_commit();
        lt_wgmma_wait<1>();
        if (first)
            release(shared.empty[previous]);
        previous = ring.index;
    }
    lt_wgmma_wait<0>();
    lt_pin(sums);
    release(shared.empty[previous]);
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
        lt_wait(&shared.full[ring.index], ring.parity);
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
                release(shared.empty[ring.index]);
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

template <int SUMS, typename Value>
LT_DEVICE void write_fp32(const destination &to, bool accumulate, Value value) {
    int lane = threadIdx.x % LT_WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int target = __shfl_sync(LT_ALL_LANES, to.target, 8 * half + lane / 4);
        float2 *output = (float2 *)((float *)to.output.data + target * to.output.stride) + lane % 4;
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) {
            float2 pair = {value(i + 2 * half), value(i + 2 * half + 1)};
            if (target >= 0 && 2 * i < to.rows) {
                if (accumulate)
                    atomicAdd(output + i, pair); /* the only writer */
                else
                    output[i] = pair;
            }
        }
    }
}

template <typename S> LT_DEVICE void consume(const lt_product &product, shared_memory<S> &shared, int warp) {
    int first_token = warp / LT_WARPGROUP_WARPS * GROUP_TOKENS, token = warp * WARP_TOKENS + threadIdx.x % 16;
    typename S::ring ring;
    for_each_tile<S>(product, [&](const lt_tile &tile) {
        const lt_product_part &part = *tile.part;
        if (first_token >= tile.count) {
            for (int first = 0; first < row_bytes<S>(tile); first += LT_LINE_BYTES, ring.advance()) {
                lt_wait(&shared.full[ring.index], ring.parity);
                __syncwarp();
                release(shared.empty[ring.index]);
            }
            return;
        }
        destination to = {lt_rows_at(part.output, 0, tile.group * part.output_step + tile.first_row),
                          part.weight.rows - tile.first_row,
                          token < tile.count ? lt_tile_target(product, tile, token) : -1};
        float sums[S::SUMS];
        if constexpr (S::FP8)
            sum_e4m3(sums, shared, ring, part.weight.columns, first_token);
        else
            sum_bf16(sums, shared, ring, part.weight.columns, first_token);
        constexpr float GAIN = S::GROUPED ? LT_WIDENED_GAIN : 1;
        if constexpr (S::BOXES == 2) {
            if (part.up) {
                lt_activate<S::SUMS / 2>(part, sums, GAIN);
                auto gated = [&](int i) { return sums[i]; };
                if (S::FP8 && part.output.dtype == LT_E4M3)
                    return write_rounded(to, shared.outputs[warp], tile.first_row / LT_BLOCK, gated);
                return write_bf16<S::BOX_ROWS>(to, shared.outputs[warp], gated);
            }
        }
        auto result = [&](int i) { return sums[i] * GAIN; };
        if (part.output.dtype == LT_BF16)
            write_bf16<S::ROWS>(to, shared.outputs[warp], result);
        else
            write_fp32<S::SUMS>(to, product.accumulate, result);
    });
}

template <typename S>
static __global__ void __launch_bounds__(THREADS, 1)
    multiply(const __grid_constant__ lt_product product, const __grid_constant__ weight_maps maps) {
    extern __shared__ __align__(LT_ATOM_BYTES) char memory[];
    auto &shared = *(shared_memory<S> *)memory;
    if (threadIdx.x < S::STAGES) {
        lt_barrier_init(&shared.full[threadIdx.x], LT_WARPGROUP + (S::GROUPED ? LT_WARPGROUP_WARPS : 1));
        if (S::GROUPED && threadIdx.x < CODE_STAGES)
            lt_barrier_init(&codes_after(shared).full[threadIdx.x], 1);
        lt_barrier_init(&shared.empty[threadIdx.x], CONSUMER_WARPS);
        lt_publish_barriers();
    }
    __syncthreads();
    lt_wait_for_inputs();
    lt_let_next_start();
    int warp = lt_warp_index();
    if (warp < LT_WARPGROUP_WARPS) {
        lt_give_registers<S::PRODUCER_REGISTERS>();
        if constexpr (S::GROUPED)
            produce_widened<S>(product, maps, shared);
        else
            produce<S>(product, maps, shared);
    } else {
        lt_take_registers<S::CONSUMER_REGISTERS>();
        consume<S>(product, shared, warp - LT_WARPGROUP_WARPS);
    }
}

/* A map only moves bytes, so narrower elements pass for one of its bf16. */
template <typename S>
static bool map_weights(lt_device *device, const lt_product_part &part, const void *data, CUtensorMap *map) {
    uint64_t bytes = lt_array_bytes(part.weight.dtype, part.weight.columns), rows = part.weight.rows;
    uint64_t group_bytes = lt_array_bytes(part.weight.dtype, part.weight_step);
    lt_cuda_tensor tensor = {data,
                             3,
                             {bytes / sizeof(lt_bf16), rows, (uint64_t)part.groups},
                             {bytes, part.groups > 1 ? group_bytes : rows * bytes},
                             {LT_LINE_COLUMNS, S::BOX_ROWS, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B};
    return lt_cuda_tensor_map(device, &tensor, map);
}

template <typename S> static void launch(lt_device *device, const lt_product &product) {
    weight_maps maps = {};
    for (int p = 0; p < product.part_count; p++) {
        const lt_product_part &part = product.parts[p];
        if (!map_weights<S>(device, part, part.weight.data, &maps.halves[p][0]) ||
            !map_weights<S>(device, part, part.up ? part.up : part.weight.data, &maps.halves[p][1]))
            return;
    }
    unsigned blocks = LT_MIN(product.tile_count, (unsigned)device->processors);
    constexpr size_t bytes = sizeof(shared_memory<S>) + (S::GROUPED ? sizeof(code_ring) : 0);
    static_assert(bytes <= 227 * 1024, "what a block can have");
    lt_launch(device, multiply<S>, {blocks, THREADS, bytes}, product, maps);
}

bool lt_suits_wgmma(const lt_device *device, const lt_product &product) {
    for (int p = 0; p < product.part_count; p++) {
        const lt_product_part &part = product.parts[p];
        if (part.bias || part.weight.rows % 8 || !lt_rows_aligned(part.output))
            return false;
    }
    return device->compute_capability == 90;
}

template <typename S> static lt_product_kernel kernel_for() {
    return {S::ROWS, TOKENS, launch<S>, S::FP8};
}

lt_product_kernel lt_wgmma_product_kernel() {
    return kernel_for<shape<BF16_WEIGHTS, LT_WGMMA_ROWS>>();
}

lt_product_kernel lt_wgmma_grouped_kernel() {
    return kernel_for<shape<GROUPED_WEIGHTS, LT_WGMMA_ROWS>>();
}

lt_product_kernel lt_wgmma_e4m3_kernel(int rows) {
    if (rows == LT_WGMMA_ROWS)
        return kernel_for<shape<E4M3_WEIGHTS, LT_WGMMA_ROWS>>();
    return rows == LT_WGMMA_ROWS / 2 ? kernel_for<shape<E4M3_WEIGHTS, LT_WGMMA_ROWS / 2>>()
                                     : kernel_for<shape<E4M3_WEIGHTS, LT_WGMMA_ROWS / 4>>();
}
