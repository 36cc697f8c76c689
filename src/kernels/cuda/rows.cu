/* Operations that pass once over rows or arrays. */
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vec8.cuh"

enum { THREADS = 256, BLOCKS_PER_PROCESSOR = 8 };

static __global__ void embed(lt_embed_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    int row = lt_embed_row(&args, blockIdx.x);
    lt_rows table = {(void *)args.table.data, args.table.dtype, args.table.columns};
    bool plain = row >= 0 && args.table.dtype != LT_INT8;
    if (plain)
        lt_copy_elements(lt_rows_at(args.output, blockIdx.x, 0), lt_rows_at(table, row, 0), 0,
                         args.table.columns, threadIdx.x, THREADS);
    for (int i = threadIdx.x; !plain && i < args.table.columns; i += THREADS)
        lt_write(args.output, blockIdx.x, i, row < 0 ? 0 : lt_grouped_element(args.table, row, i));
    if (args.scale == 0)
        return;
    __syncthreads();
    for (int i = threadIdx.x; i < args.table.columns; i += THREADS)
        lt_write(args.output, blockIdx.x, i, args.scale * lt_read(args.output, blockIdx.x, i));
}

void lt_cuda_embed(lt_exec exec, const lt_embed_args *args) {
    lt_launch(exec.device, embed, {(unsigned)args->tokens, THREADS}, *args);
}

template <int HELD> static __global__ void __launch_bounds__(THREADS) rms_norm(lt_rms_norm_args args) {
    lt_let_next_start();
    lt_normalizer<THREADS, HELD> normalizer(args.norm, args.width);
    lt_wait_for_inputs();
    int token = blockIdx.x, source = args.select ? args.select[token] : token;
    lt_rows row = lt_rows_at(args.input, source, 0);
    if (!args.norm.weight) {
        lt_copy_elements(lt_rows_at(args.output, token, 0), row, 0, args.width, threadIdx.x, THREADS);
        return;
    }
    normalizer.run(row, [&](int column, const float(&values)[LT_VEC8]) {
        lt_store_vec8(lt_row(args.output, token), args.output.dtype, column, args.width, values);
    });
}

void lt_cuda_rms_norm(lt_exec exec, const lt_rms_norm_args *args) {
    /* Few rows take as long as one, which should then be a single trip to memory. */
    bool few = args->tokens <= 2 * exec.device->processors || exec.device->batch_invariant;
    lt_launch(exec.device, few ? rms_norm<4> : rms_norm<1>, {(unsigned)args->tokens, THREADS}, *args);
}

static __global__ void change_table(int32_t *table, const lt_table_change *changes, int count) {
    lt_wait_for_inputs();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < count)
        table[changes[i].index] = changes[i].value;
}

void lt_cuda_change_table(lt_exec exec, int32_t *table, const lt_table_change *changes, int count) {
    lt_launch_batch_writer(exec.device, change_table, {lt_blocks_for(count, THREADS), THREADS}, table,
                           changes, count);
}

LT_DEVICE uint64_t random_codes(uint64_t seed, size_t first) {
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < LT_VEC8; i++)
        codes |= (uint64_t)(uint8_t)lt_random_code(seed, first | i) << 8 * i;
    return codes;
}

/* This kernel writes weights, which the next may read without waiting. So it never lets the next start
 * early, and publishes its writes before it ends. */
static __global__ void fill_random(void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                                   float deviation) {
    lt_wait_for_inputs();
    size_t step = (size_t)gridDim.x * THREADS;
    for (size_t vec8 = blockIdx.x * THREADS + threadIdx.x; vec8 * LT_VEC8 < count; vec8 += step) {
        size_t first = vec8 * LT_VEC8;
        if (lt_dtype_is_grouped(dtype)) {
            ((uint64_t *)data)[vec8] = random_codes(seed, first) & lt_random_code_mask(dtype);
            continue;
        }
        float values[LT_VEC8];
#pragma unroll
        for (int i = 0; i < LT_VEC8; i++)
            values[i] = __fadd_rn(mean, __fmul_rn(deviation, lt_random_element(seed, first | i)));
        lt_store_vec8((char *)data + first * lt_dtype_bytes(dtype), dtype, 0,
                      (int)min(count - first, (size_t)LT_VEC8), values);
    }
    __threadfence();
}

void lt_cuda_fill_random(lt_exec exec, void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                         float deviation) {
    unsigned blocks = LT_MIN(lt_blocks_for((int64_t)count, THREADS * LT_VEC8),
                             (unsigned)exec.device->processors * BLOCKS_PER_PROCESSOR);
    lt_launch(exec.device, fill_random, {blocks, THREADS}, data, dtype, count, seed, mean, deviation);
}

enum { READS_PER_THREAD = 16 };

static __global__ void read_through(const uint4 *data, size_t count, uint32_t *checksum) {
    lt_wait_for_inputs();
    size_t first = (size_t)blockIdx.x * THREADS * READS_PER_THREAD + threadIdx.x;
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < READS_PER_THREAD; i++) {
        uint4 words = first + i * THREADS < count ? data[first + i * THREADS] : uint4{};
        bits ^= words.x ^ words.y ^ words.z ^ words.w;
    }
    /* An atomic for each warp, all on one word, would limit the rate. */
    __shared__ uint32_t warp_bits[THREADS / LT_WARP];
    bits = __reduce_xor_sync(LT_ALL_LANES, bits);
    if (threadIdx.x % LT_WARP == 0)
        warp_bits[threadIdx.x / LT_WARP] = bits;
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    for (int warp = 1; warp < THREADS / LT_WARP; warp++)
        bits ^= warp_bits[warp];
    atomicXor(checksum, bits);
}

void lt_cuda_read_through(lt_exec exec, const void *data, size_t bytes, uint32_t *checksum) {
    size_t count = bytes / sizeof(uint4);
    lt_launch(exec.device, read_through, {lt_blocks_for((int64_t)count, THREADS * READS_PER_THREAD), THREADS},
              (const uint4 *)data, count, checksum);
}

/* An event would keep the next kernel from starting early, and so change what it measures. */
static __global__ void stamp(lt_stamp_args args) {
    lt_let_next_start();
    lt_wait_for_inputs();
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(nanoseconds)::"memory");
    lt_stamp_at(&args, nanoseconds);
}

void lt_cuda_stamp(lt_exec exec, const lt_stamp_args *args) {
    lt_launch(exec.device, stamp, {1, 1}, *args);
}
