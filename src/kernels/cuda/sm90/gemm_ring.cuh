/* What Hopper's GEMM kernels share. Each multiprocessor runs one block, which walks through tiles.
 *
 * One warpgroup fills a ring of stages: weights by bulk copy, and inputs row by row, since an expert's tokens
 * are scattered. It runs ahead into the next tile while the other two write theirs out. */
#ifndef LT_KERNELS_CUDA_SM90_GEMM_RING_CUH
#define LT_KERNELS_CUDA_SM90_GEMM_RING_CUH

#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

enum { TOKENS = 128, CONSUMER_WARPS = 8, THREADS = 3 * LT_WARPGROUP };

/* A stage is full after an arrival from each thread of the producer, and one that expects the weights. */
template <int STAGES> struct ring_barriers {
    lt_barrier full[STAGES], empty[STAGES];

    /* The whole block calls this first. */
    __device__ __forceinline__ void begin_kernel() {
        if (threadIdx.x < STAGES) {
            lt_barrier_init(&full[threadIdx.x], LT_WARPGROUP + 1);
            lt_barrier_init(&empty[threadIdx.x], CONSUMER_WARPS);
            lt_publish_barriers();
        }
        __syncthreads();
        lt_wait_for_inputs();
        lt_let_next_start();
    }

    /* Each of the consumers' warps calls this when it has read a stage. */
    __device__ __forceinline__ void release(int stage) {
        if (threadIdx.x % LT_WARP == 0)
            lt_arrive(&empty[stage]);
    }
};

/* Calls work(tile) for each of the block's tiles that has tokens. */
template <int ROWS, typename Work> LT_DEVICE void for_each_tile(const lt_gemm &gemm, Work work) {
    for (unsigned index = blockIdx.x; index < gemm.tile_count; index += gridDim.x) {
        lt_tile tile = lt_locate_tile(gemm, index, ROWS);
        lt_find_tokens(gemm, tile, TOKENS);
        tile.count = lt_uniform(tile.count);
        if (tile.count)
            work(tile);
    }
}

typedef char input_lines[TOKENS][LT_LINE_BYTES];

/* A thread's share in gathering a tile's tokens, which have `bytes` each. */
struct input_copier {
    static constexpr int PIECES = LT_LINE_BYTES / 16, ROWS_PER_COPY = LT_WARPGROUP / PIECES,
                         COPIES = TOKENS / ROWS_PER_COPY;
    const char *sources[COPIES];
    int own = threadIdx.x % PIECES * 16, row = threadIdx.x / PIECES, count, bytes;

    __device__ input_copier(const lt_gemm &gemm, const lt_tile &tile, int bytes)
        : count(tile.count), bytes(bytes) {
        int targets[COPIES]; /* all are in flight before the first is used */
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            targets[i] = lt_tile_target(gemm, tile, min(row + i * ROWS_PER_COPY, count - 1));
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            sources[i] = (const char *)lt_tile_input(tile, targets[i]).data;
    }

    /* The line that starts at byte `first` of each token. Bytes past its end are zero. */
    __device__ __forceinline__ void copy(input_lines &to, int first) const {
        uint32_t inputs = lt_swizzle(lt_shared_address(&to[row][own]));
        bool present = first + own < bytes;
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            if (row + i * ROWS_PER_COPY < count)
                lt_copy_async(inputs + i * ROWS_PER_COPY * LT_LINE_BYTES,
                              sources[i] + (present ? first + own : 0), present);
    }
};

/* Weights come in boxes, and the tallest tile has two: its halves. */
constexpr __host__ __device__ int box_rows(int tile_rows) {
    return tile_rows == LT_WGMMA_ROWS ? tile_rows / 2 : tile_rows;
}

/* For each part, the weights behind the two halves of a tile. */
struct weight_maps {
    CUtensorMap halves[LT_MAX_PROJECTIONS][2];
};

template <int ROWS> struct weight_loader {
    const CUtensorMap *halves;
    int first_row, second_row, group;

    __device__ weight_loader(const lt_gemm &gemm, const weight_maps &maps, const lt_tile &tile)
        : halves(maps.halves[tile.part - gemm.parts]), first_row(tile.first_row),
          second_row(first_row + (tile.part->up ? 0 : box_rows(ROWS))), group(tile.group) {}

    /* Thread 0 loads `bytes` of each of the tile's rows, from byte `first` on. */
    __device__ __forceinline__ void load(void *to, lt_barrier *full, int first, int bytes) const {
        if (threadIdx.x != 0)
            return;
        lt_arrive_expecting(full, ROWS * bytes);
        lt_load_box(lt_shared_address(to), halves, full, first / 2, first_row, group);
        if (box_rows(ROWS) < ROWS)
            lt_load_box(lt_shared_address(to) + box_rows(ROWS) * bytes, halves + 1, full, first / 2,
                        second_row, group);
    }
};

/* A box is a line wide, or half of one. A map only moves bytes, so narrower elements pass for its bf16. */
static bool map_weights(lt_device *device, const lt_gemm_part &part, const void *data, uint32_t box_rows,
                        uint32_t box_bytes, CUtensorMap *map) {
    uint64_t bytes = lt_array_bytes(part.weight.dtype, part.weight.columns), rows = part.weight.rows;
    uint64_t group_bytes = lt_array_bytes(part.weight.dtype, part.weight_step);
    lt_cuda_tensor tensor = {data,
                             3,
                             {bytes / sizeof(lt_bf16), rows, (uint64_t)part.groups},
                             {bytes, part.groups > 1 ? group_bytes : rows * bytes},
                             {box_bytes / 2, box_rows, 1},
                             box_bytes == LT_LINE_BYTES ? CU_TENSOR_MAP_SWIZZLE_128B
                                                        : CU_TENSOR_MAP_SWIZZLE_64B};
    return lt_cuda_tensor_map(device, &tensor, map);
}

/* `kernel` has tiles of `rows` rows, and stages that hold `box_bytes` of each. */
static void launch_ring(lt_device *device, void (*kernel)(lt_gemm, weight_maps), const lt_gemm &gemm,
                        int rows, int box_bytes, size_t shared_bytes) {
    weight_maps maps = {};
    for (int p = 0; p < gemm.part_count; p++) {
        const lt_gemm_part &part = gemm.parts[p];
        const void *halves[2] = {part.weight.data, part.up ? part.up : part.weight.data};
        for (int half = 0; half < 2; half++)
            if (!map_weights(device, part, halves[half], box_rows(rows), box_bytes, &maps.halves[p][half]))
                return;
    }
    unsigned blocks = LT_MIN(gemm.tile_count, (unsigned)device->processors);
    lt_launch(device, kernel, {blocks, THREADS, shared_bytes}, gemm, maps);
}

#endif
