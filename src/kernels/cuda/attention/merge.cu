/* Merging partial results of attention.
 *
 * A thread has eight columns of one head of one token, and one of up to eight *ways*: the parts whose indices
 * leave one remainder. Ways are added in a fixed order, and an empty part adds exact zeros, so further empty
 * parts change no bit. */
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/vec8.cuh"

enum { THREADS = 256, MOST_WAYS = 8, MOST_SERIAL_PARTS = 12 };

/* Eight columns of a weighted sum. A weight is e^(LSE - base). */
struct running_sum {
    float base = LT_NO_SCORE, total = 0, columns[LT_VEC8] = {};

    __device__ float weight(float lse) const {
        return lt_fast_exp2((lse - base) * LT_LOG2_E);
    }

    /* A factor of zero removes NaN too. */
    __device__ void raise_base(float next) {
        float before = base;
        base = next;
        float fade = weight(before);
        total = __fmul_rn(total, fade);
#pragma unroll
        for (float &column : columns)
            column = fade == 0 ? 0 : __fmul_rn(column, fade);
    }

    __device__ void add(const float (&values)[LT_VEC8], float lse) {
        float own = weight(lse);
        total += own;
#pragma unroll
        for (int i = 0; i < LT_VEC8 && own != 0; i++)
            columns[i] = fmaf(own, values[i], columns[i]);
    }

    /* The ways are `lanes` apart in the warp. */
    __device__ void add_ways(int lanes) {
        float top = base;
        for (int distance = lanes; distance < LT_WARP; distance *= 2)
            top = fmaxf(top, __shfl_xor_sync(LT_ALL_LANES, top, distance));
        raise_base(top);
        for (int distance = lanes; distance < LT_WARP; distance *= 2) {
            total += __shfl_xor_sync(LT_ALL_LANES, total, distance);
#pragma unroll
            for (float &column : columns)
                column += __shfl_xor_sync(LT_ALL_LANES, column, distance);
        }
    }
};

/* How the threads are dealt out. All are powers of two. */
struct merge_layout {
    int ways;
    int head_lanes; /* of each way, in a block */
};

/* x is a run of heads and y a run of columns. If an LSE is overwritten, one block has all the head's columns.
 * WHOLE rows are aligned, and have whole vec8s. */
template <lt_dtype dtype, bool WHOLE>
static __global__ void __launch_bounds__(THREADS, WHOLE ? 3 : 1)
    merge(const __grid_constant__ lt_merge_args args, merge_layout layout) {
    constexpr int IN_FLIGHT = dtype == LT_F32 ? 3 : 6;
    lt_let_next_start();
    int lanes = LT_WARP / layout.ways, way = threadIdx.x % LT_WARP >> __ffs(lanes) - 1;
    unsigned place = blockIdx.x * (THREADS / LT_WARP * lanes) + threadIdx.x / LT_WARP * lanes +
                     (threadIdx.x & (lanes - 1));
    unsigned pair = place >> __ffs(layout.head_lanes) - 1;
    int token = pair / args.heads, head = pair - token * args.heads, own = place & (layout.head_lanes - 1);
    int64_t lse_bytes = args.lse_bytes ? args.lse_bytes : args.part_bytes;
    bool exists = token < args.tokens;
    void *output = lt_rows_at(args.output, token, head * args.value_dim).data;
    lt_wait_for_inputs();
    int later = exists && args.later_rows ? args.later_rows[token] : token;
    running_sum sum;
#pragma unroll 1
    for (int start = blockIdx.y * layout.head_lanes * LT_VEC8; start < args.value_dim;
         start += gridDim.y * layout.head_lanes * LT_VEC8) {
        int column = start + own * LT_VEC8, count = !exists || column >= args.value_dim ? 0
                                                    : later < 0                         ? 1
                                                                                        : args.count;
        auto columns_at = [&](int64_t row) {
            return (const char *)args.part.data + way * args.part_bytes +
                   (row * args.part.stride + head * args.value_dim + column) * lt_dtype_bytes(dtype);
        };
        auto lse_at = [&](int64_t row) {
            return (const char *)(args.part_lse + row * args.heads + head) + way * lse_bytes;
        };
        const char *columns = columns_at(later), *lse = lse_at(later);
        sum = {};
#pragma unroll 1
        for (int first = way; first < count; first += layout.ways * IN_FLIGHT) {
            lt_vec8 vec8s[IN_FLIGHT];
            float lses[IN_FLIGHT], top = sum.base;
#pragma unroll
            for (int j = 0; j < IN_FLIGHT;
                 j++, columns += layout.ways * args.part_bytes, lse += layout.ways * lse_bytes) {
                const uint4 *from = (const uint4 *)(j || first ? columns : columns_at(token));
                lses[j] = -INFINITY;
                if (first + j * layout.ways >= count)
                    continue;
                lses[j] = *(const float *)(j || first ? lse : lse_at(token));
                vec8s[j] = WHOLE ? lt_vec8{from[0], dtype == LT_F32 ? from[1] : uint4{}}
                                 : lt_fetch_vec8(from, dtype, 0, args.value_dim - column);
            }
#pragma unroll
            for (float own_lse : lses)
                top = fmaxf(top, own_lse);
            sum.raise_base(top);
#pragma unroll
            for (int j = 0; j < IN_FLIGHT && first + j * layout.ways < count; j++) {
                float values[LT_VEC8];
                lt_unpack_vec8(vec8s[j], dtype, values);
                sum.add(values, lses[j]);
            }
        }
        if (layout.ways > 1)
            sum.add_ways(lanes);
        float inverse = lt_inverse_or_zero(sum.total);
#pragma unroll
        for (float &value : sum.columns)
            value *= inverse;
        if (count && way == 0)
            lt_store_vec8(output, args.output.dtype, column, args.value_dim, sum.columns);
    }
    __syncthreads();
    if (args.lse && exists && own == 0 && way == 0 && blockIdx.y == 0)
        args.lse[pair] = sum.base + logf(sum.total);
}

/* A few parts need no ways, but on a batch-invariant device the count must not change the order. */
void lt_cuda_merge(lt_exec exec, const lt_merge_args *args) {
    merge_layout layout = {1, 1};
    bool whole = lt_rows_aligned(args->part) && args->part_bytes % 16 == 0 && args->value_dim % LT_VEC8 == 0;
    if (exec.device->batch_invariant || args->count > MOST_SERIAL_PARTS)
        while (layout.ways < LT_MIN(args->count, MOST_WAYS))
            layout.ways *= 2;
    while (layout.ways * layout.head_lanes < THREADS && layout.head_lanes * LT_VEC8 < args->value_dim)
        layout.head_lanes *= 2;
    dim3 blocks(lt_blocks_for((int64_t)args->tokens * args->heads * layout.head_lanes, THREADS / layout.ways),
                args->lse == args->part_lse ? 1
                                            : lt_blocks_for(args->value_dim, layout.head_lanes * LT_VEC8));
    auto kernel = args->part.dtype == LT_F32 ? whole ? merge<LT_F32, true> : merge<LT_F32, false>
                  : whole ? merge<LT_BF16, true>
                                             : merge<LT_BF16, false>;
    lt_launch(exec.device, kernel, {blocks, THREADS}, *args, layout);
}
