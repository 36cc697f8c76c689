/* What all CUDA kernels share: launching, element access, reductions, and the instructions of sm_80.
 *
 * Launches overlap. From sm_90 on, a kernel may start while those before it still run, so every kernel calls
 * lt_wait_for_inputs() before it reads anything but weights and an lt_attention_batch, writes anything, or
 * returns. A kernel's end then implies the end of all earlier ones. Results of earlier kernels are never read
 * through __ldg or a `const __restrict__` pointer, since the compiler may move such a load above the wait. */
#ifndef LT_KERNELS_CUDA_COMMON_CUH
#define LT_KERNELS_CUDA_COMMON_CUH

#include "device/cuda/cuda_device.h"
#include "device/cuda/preload.h"
#include "kernels/rows.h"

#define LT_DEVICE static __device__ __forceinline__

/* The toolkit's headers for 16-bit types would add a second to the compiling of every file. */
struct lt_bf16 {
    uint16_t bits;
};

enum { LT_WARP = 32, LT_WARPGROUP_WARPS = 4, LT_WARPGROUP = LT_WARPGROUP_WARPS * LT_WARP };
constexpr unsigned LT_ALL_LANES = 0xffffffffu;

/* Launching. */

/* Never launched: lt_cuda_preload finds the file's other kernels through it. */
static __global__ void lt_kernel_of_file() {}
#ifndef __CUDA_ARCH__
__attribute__((used, section(LT_KERNEL_FILES))) static void (*lt_kernel_file)() = lt_kernel_of_file;
#endif

struct lt_grid {
    dim3 blocks, threads;
    size_t shared_bytes = 0; /* dynamic */
    unsigned cluster = 1;    /* blocks along x; more than one needs sm_90 */
};

/* Queues `kernel`, unless the grid is empty. A failure sticks to the device. */
template <typename... Parameters, typename... Arguments>
static void lt_launch(lt_device *device, void (*kernel)(Parameters...), lt_grid grid,
                      const Arguments &...arguments) {
    if (!grid.blocks.x || !grid.blocks.y || !grid.blocks.z)
        return;
    if (grid.shared_bytes)
        lt_cuda_allow_shared(device, (const void *)kernel, grid.shared_bytes);
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (device->compute_capability >= 90 && !lt_cuda(device)->next_launch_waits) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
    }
    cudaLaunchConfig_t config = {grid.blocks, grid.threads, grid.shared_bytes, lt_cuda(device)->stream,
                                 attributes,  count};
    lt_cuda_note(device, cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
    lt_cuda(device)->next_launch_waits = false;
}

/* lt_launch for a kernel that writes an lt_attention_batch. No later kernel starts before it has ended. */
template <typename... Parameters, typename... Arguments>
static void lt_launch_batch_writer(lt_device *device, void (*kernel)(Parameters...), lt_grid grid,
                                   const Arguments &...arguments) {
    lt_launch(device, kernel, grid, arguments...);
    lt_cuda(device)->next_launch_waits = true;
}

static inline unsigned lt_blocks_for(int64_t items, int64_t per_block) {
    return (unsigned)lt_ceil_div(items, per_block);
}

/* Whether every row starts at a multiple of 16 bytes. */
LT_INLINE bool lt_rows_aligned(lt_rows rows) {
    return ((uintptr_t)rows.data | (uintptr_t)rows.stride * lt_dtype_bytes(rows.dtype)) % 16 == 0;
}

/* Tells the compiler that a warp agrees on `value`, which can then live in a uniform register. */
LT_DEVICE int lt_uniform(int value) {
    return __shfl_sync(LT_ALL_LANES, value, 0);
}

LT_DEVICE int lt_warp_index() {
    return lt_uniform(threadIdx.x / LT_WARP);
}

/* Returns when all earlier kernels have ended and their writes are visible. */
LT_DEVICE void lt_wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The next kernel may start, and fetch its weights, once every block of this one has called this or ended. */
LT_DEVICE void lt_let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Called by a whole block when its results are written. True in the last of `blocks` to arrive, which then
 * sees the results of all if it reads them with __ldcg. The counter is back at zero by then. */
LT_DEVICE bool lt_last_block_to_arrive(unsigned *counter, unsigned blocks) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0 && threadIdx.y == 0) {
        unsigned before;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(blocks - 1)
                     : "memory");
        last = before == blocks - 1;
    }
    return __syncthreads_or(last);
}

/* Elements. */

LT_DEVICE float lt_dequantize_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

LT_DEVICE lt_bf16 lt_round_to_bf16(float value) {
    lt_bf16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    return rounded;
}

LT_DEVICE float lt_read(const void *data, lt_dtype dtype, int64_t index) {
    if (dtype == LT_F32)
        return ((const float *)data)[index];
    uint16_t bits = ((const uint16_t *)data)[index];
    return dtype == LT_BF16 ? lt_from_bf16(bits) : lt_dequantize_f16(bits);
}

LT_DEVICE void lt_write(void *data, lt_dtype dtype, int64_t index, float value) {
    if (dtype == LT_F32)
        ((float *)data)[index] = value;
    else
        ((lt_bf16 *)data)[index] = lt_round_to_bf16(value);
}

LT_DEVICE float lt_read(const lt_rows &rows, int64_t row, int64_t column) {
    return lt_read(rows.data, rows.dtype, row * rows.stride + column);
}

LT_DEVICE void lt_write(const lt_rows &rows, int64_t row, int64_t column, float value) {
    lt_write(rows.data, rows.dtype, row * rows.stride + column, value);
}

/* Two bf16 in a word, the first in its low half. */
LT_DEVICE uint32_t lt_pack_bf16(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

LT_DEVICE float2 lt_unpack_bf16(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

/* Bytes 2 * pair and 2 * pair + 1 of a word of e4m3, as two bf16. That is exact, but for NaN, which becomes
 * 480. Moved into the fields of a bf16, an e4m3 is 2^120 times too small, subnormals too. */
LT_DEVICE uint32_t lt_dequantize_e4m3_pair(uint32_t bytes, int pair) {
    uint32_t halves; /* each a byte with its sign extended */
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(bytes), "r"(pair ? 0xb3a2 : 0x9180));
    halves = halves << 4 & 0x87f087f0u;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(halves) : "r"(0x7b807b80u), "r"(0x80008000u));
    return halves;
}

/* One instruction, good to 22 bits. Results too small to be normal become zero. */
LT_DEVICE float lt_fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

LT_DEVICE float lt_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* Reductions. Every thread gets the result. `lanes` is a power of two, and each aligned run of that many
 * lanes is reduced on its own. */

LT_DEVICE float lt_warp_sum(float value, int lanes = LT_WARP) {
#pragma unroll
    for (int distance = lanes / 2; distance; distance /= 2)
        value += __shfl_xor_sync(LT_ALL_LANES, value, distance);
    return value;
}

LT_DEVICE float lt_warp_max(float value, int lanes = LT_WARP) {
#pragma unroll
    for (int distance = lanes / 2; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(LT_ALL_LANES, value, distance));
    return value;
}

/* The sum over a one-dimensional block of whole warps. */
LT_DEVICE float lt_block_sum(float value) {
    __shared__ float sums[LT_WARP];
    unsigned lane = threadIdx.x % LT_WARP;
    value = lt_warp_sum(value);
    __syncthreads();
    if (lane == 0)
        sums[threadIdx.x / LT_WARP] = value;
    __syncthreads();
    return lt_warp_sum(lane < blockDim.x / LT_WARP ? sums[lane] : 0);
}

/* The sum of `value` over the block's threads before this one. `total` gets the sum over all. */
LT_DEVICE int lt_block_sum_before(int value, int &total) {
    __shared__ int warp_totals[LT_WARP];
    unsigned lane = threadIdx.x % LT_WARP, warp = threadIdx.x / LT_WARP;
    int sum = value;
#pragma unroll
    for (unsigned distance = 1; distance < LT_WARP; distance *= 2) {
        int other = __shfl_up_sync(LT_ALL_LANES, sum, distance);
        sum += lane >= distance ? other : 0;
    }
    __syncthreads();
    if (lane == LT_WARP - 1)
        warp_totals[warp] = sum;
    __syncthreads();
    int other = lane < blockDim.x / LT_WARP ? warp_totals[lane] : 0;
    total = __reduce_add_sync(LT_ALL_LANES, other);
    return sum - value + __reduce_add_sync(LT_ALL_LANES, lane < warp ? other : 0);
}

LT_DEVICE void lt_prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Asks for a run of bytes in the L2 cache, from sm_90 on. Both are multiples of 16. */
LT_DEVICE void lt_prefetch_bytes(const void *address, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/* Asynchronous copies to shared memory. */

LT_DEVICE uint32_t lt_shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Copies 16 bytes, or writes 16 zeros without reading `from`. */
LT_DEVICE void lt_copy_async(uint32_t to, const void *from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

LT_DEVICE void lt_commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most `pending` of this thread's committed groups are unfinished. */
template <int pending> LT_DEVICE void lt_wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/* Tensor cores. With g = lane / 4 and c = 2 * (lane % 4), a lane holds elements (g, c) and (g, c + 1) of an
 * 8 x 8 matrix in one register. */

/* Matrices in shared memory are bf16, in atoms of 8 rows by 64 columns that are aligned to their size. The
 * 16-byte pieces of each 128-byte line are permuted as CU_TENSOR_MAP_SWIZZLE_128B leaves them. */

enum { LT_LINE_COLUMNS = 64, LT_LINE_BYTES = 128, LT_ATOM_ROWS = 8, LT_ATOM_BYTES = 1024 };

/* Where the byte lies that would be at `address` without the permutation. */
LT_DEVICE uint32_t lt_swizzle(uint32_t address) {
    return address ^ (address >> 3 & 0x70);
}

/* Loads four 8 x 8 matrices. Lane 8m + r gives the address of row r of matrix m. */
LT_DEVICE void lt_load_matrices(uint32_t (&matrices)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
}

LT_DEVICE void lt_load_matrices_transposed(uint32_t (&matrices)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
}

/* sums[16][8] += a[16][16] * b[8][16]^T in bf16. `a` is the matrices at (0, 0), (8, 0), (0, 8) and (8, 8),
 * and `b` those at (0, 0) and (0, 8). `sums` is elements (g, c), (g, c + 1), (g + 8, c) and (g + 8, c + 1).
 */
LT_DEVICE void lt_mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Rounds two neighbouring results of lt_mma, so that they can be its next `a`. */
LT_DEVICE void lt_sums_as_operand(uint32_t (&a)[4], const float (&left)[4], const float (&right)[4]) {
    a[0] = lt_pack_bf16(left[0], left[1]);
    a[1] = lt_pack_bf16(left[2], left[3]);
    a[2] = lt_pack_bf16(right[0], right[1]);
    a[3] = lt_pack_bf16(right[2], right[3]);
}

#endif
