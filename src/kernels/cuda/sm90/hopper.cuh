/* The instructions of sm_90a: transaction barriers, the bulk copy engine (TMA), and matrix products issued
 * by a warpgroup (wgmma). Addresses of type uint32_t are in shared memory. */
#ifndef LT_KERNELS_CUDA_SM90_HOPPER_CUH
#define LT_KERNELS_CUDA_SM90_HOPPER_CUH

#include "kernels/cuda/cluster.cuh"

/* Warpgroups. */

/* True in one lane of a converged warp. */
LT_DEVICE bool lt_elect() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

/* A warpgroup lowers or raises its registers a thread to `count`. Raising waits for others to lower. */
template <int count> LT_DEVICE void lt_give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count> LT_DEVICE void lt_take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

/* Named barriers, for `threads` of the block. __syncthreads is number 0. */
LT_DEVICE void lt_named_sync(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

LT_DEVICE void lt_named_arrive(int name, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/* Transaction barriers. A phase ends when all its arrivals, and all the bytes they expected, have come. */

struct lt_barrier {
    uint64_t state;
};

LT_DEVICE void lt_barrier_init(lt_barrier *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(lt_shared_address(barrier)), "r"(arrivals)
                 : "memory");
}

/* Follows the last lt_barrier_init, before the block or the cluster synchronises. */
LT_DEVICE void lt_publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

LT_DEVICE void lt_arrive(lt_barrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(lt_shared_address(barrier)) : "memory");
}

/* Arrives at the same barrier of another block of the cluster. */
LT_DEVICE void lt_arrive_at_rank(lt_barrier *barrier, int rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(lt_shared_address(barrier)),
                 "r"(rank)
                 : "memory");
}

/* Arrives once this thread's calls of lt_copy_async so far have finished. */
LT_DEVICE void lt_arrive_after_copies(lt_barrier *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(lt_shared_address(barrier))
                 : "memory");
}

/* Makes the phase wait for this thread's calls of lt_copy_async so far. It counts as no arrival. */
LT_DEVICE void lt_expect_copies(lt_barrier *barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(lt_shared_address(barrier))
                 : "memory");
}

LT_DEVICE void lt_arrive_expecting(lt_barrier *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(lt_shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
}

/* Whether the latest phase of this parity has ended. A new barrier says so of parity 1. */
LT_DEVICE bool lt_phase_ended(lt_barrier *barrier, int parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(lt_shared_address(barrier)), "r"(parity)
        : "memory");
    return ended;
}

LT_DEVICE void lt_wait(lt_barrier *barrier, int parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "@!p bra again; }" ::"r"(lt_shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* A place in a ring of buffers, with the parity of the lap. */
template <int size> struct lt_ring {
    int index = 0, parity = 0;

    __device__ void advance() {
        if (++index == size) {
            index = 0;
            parity ^= 1;
        }
    }
};

/* Bulk copies. Each moves one box of a tensor map, which is a __grid_constant__ parameter, and counts the
 * whole box's bytes at `barrier`. Coordinates start with the contiguous dimension. Elements outside the map
 * arrive as zeros, but then its base address must be valid memory. */

/* Orders this thread's accesses to shared memory before later bulk copies and matrix products. */
LT_DEVICE void lt_fence_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

LT_DEVICE void lt_prefetch_map(const CUtensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* A plain run of bytes instead of a box. All three are multiples of 16. */
LT_DEVICE void lt_load_bytes(uint32_t to, const void *from, int bytes, lt_barrier *barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(lt_shared_address(barrier))
        : "memory");
}

#define LT_LOAD_BOX(rank) \
    "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"

LT_DEVICE void lt_load_box(uint32_t to, const CUtensorMap *map, lt_barrier *barrier, int a, int b, int c) {
    asm volatile(LT_LOAD_BOX(3) " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to), "l"(map),
                 "r"(lt_shared_address(barrier)), "r"(a), "r"(b), "r"(c)
                 : "memory");
}

LT_DEVICE void lt_load_box(uint32_t to, const CUtensorMap *map, lt_barrier *barrier, int a, int b, int c,
                           int d) {
    asm volatile(LT_LOAD_BOX(4) " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(map),
                 "r"(lt_shared_address(barrier)), "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
}

LT_DEVICE uint64_t lt_evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* lt_load_bytes and lt_load_box under a policy for the L2 cache. */
LT_DEVICE void lt_load_bytes(uint32_t to, const void *from, int bytes, lt_barrier *barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(lt_shared_address(barrier)), "l"(policy)
                 : "memory");
}

LT_DEVICE void lt_load_box(uint32_t to, const CUtensorMap *map, lt_barrier *barrier, const int (&at)[3],
                           uint64_t policy) {
    asm volatile(LT_LOAD_BOX(3) ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to), "l"(map),
                 "r"(lt_shared_address(barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "l"(policy)
                 : "memory");
}

/* Lets the L2 cache drop an aligned line of 128 bytes without writing it to memory. */
LT_DEVICE void lt_discard_line(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/* Loads a box that will not be needed again, so that it displaces nothing useful from the L2 cache. */
LT_DEVICE void lt_stream_box(uint32_t to, const CUtensorMap *map, lt_barrier *barrier, const int (&at)[5]) {
    asm volatile(LT_LOAD_BOX(5) ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
                 "l"(map), "r"(lt_shared_address(barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                 "r"(at[4]), "l"(lt_evict_first())
                 : "memory");
}

/* Copies a box to `to` and `barrier` in both blocks of a cluster of two. */
LT_DEVICE void lt_stream_box_to_pair(uint32_t to, const CUtensorMap *map, lt_barrier *barrier,
                                     const int (&at)[5]) {
    const uint16_t both = 3;
    asm volatile(LT_LOAD_BOX(5) ".multicast::cluster.L2::cache_hint"
                                " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8, %9;" ::"r"(to),
                 "l"(map), "r"(lt_shared_address(barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                 "r"(at[4]), "h"(both), "l"(lt_evict_first())
                 : "memory");
}

/* An operand of lt_wgmma. From one atom, the next 8 rows are `down_bytes` away, and the next 64 columns
 * `across_bytes`. An operand that is summed along its rows never spans two atoms across. */
LT_DEVICE uint64_t lt_matrix(uint32_t address, uint32_t down_bytes, uint32_t across_bytes = 16) {
    const uint32_t swizzle_128 = 1u << 30;
    return (uint64_t)(swizzle_128 | down_bytes >> 4) << 32 | (across_bytes << 12 | (address & 0x3ffff) >> 4);
}

/* The operand that starts `bytes` further on. */
LT_DEVICE uint64_t lt_matrix_at(uint64_t matrix, uint32_t bytes) {
    return (matrix & 0xffffffff00000000u) | ((uint32_t)matrix + (bytes >> 4));
}

/* Stores four 8 x 8 matrices: the inverse of lt_load_matrices. */
LT_DEVICE void lt_store_matrices(uint32_t address, const uint32_t (&matrices)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
}

/* One `a` operand of 64 x 16 by itself, unpermuted: columns 0 to 7 of every row, and then columns 8 to 15. */
enum { LT_PLAIN_MATRIX_BYTES = 2048 };

LT_DEVICE uint64_t lt_plain_matrix(uint32_t address) {
    return (uint32_t)lt_matrix(address, 0, LT_PLAIN_MATRIX_BYTES / 2) | (uint64_t)(LT_ATOM_ROWS * 16 >> 4)
                                                                            << 32;
}

/* A warpgroup writes there an operand that it has in registers. */
LT_DEVICE void lt_store_plain_matrix(uint32_t address, const uint32_t (&a)[4]) {
    int row = threadIdx.x % LT_WARPGROUP / LT_WARP * 16 + threadIdx.x % 16;
    lt_store_matrices(address + threadIdx.x / 16 % 2 * (LT_PLAIN_MATRIX_BYTES / 2) + row * 16, a);
}

/* Matrix products. They run in the background: lt_wgmma_begin, some lt_wgmma, lt_wgmma_commit, and then
 * lt_wgmma_wait and lt_pin before their registers are touched again. */

LT_DEVICE void lt_wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

LT_DEVICE void lt_wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most `pending` committed groups are unfinished. */
template <int pending> LT_DEVICE void lt_wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/* Keeps the compiler from moving work on `sums` across this point. */
template <int count> LT_DEVICE void lt_pin(float (&sums)[count]) {
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory");
}

#define LT_OPERANDS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LT_OPERANDS_16 LT_OPERANDS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LT_OPERANDS_32 \
    LT_OPERANDS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LT_OPERANDS_48 \
    LT_OPERANDS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define LT_OPERANDS_64 \
    LT_OPERANDS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LT_OPERANDS_128                                                                                 \
    LT_OPERANDS_64                                                                                      \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, " \
    "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, " \
    "%102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "  \
    "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define LT_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LT_SUMS_16(i) LT_SUMS_4(i), LT_SUMS_4(i + 4), LT_SUMS_4(i + 8), LT_SUMS_4(i + 12)
#define LT_SUMS_32 LT_SUMS_16(0), LT_SUMS_16(16)
#define LT_SUMS_48 LT_SUMS_32, LT_SUMS_16(32)
#define LT_SUMS_64 LT_SUMS_48, LT_SUMS_16(48)
#define LT_SUMS_128 LT_SUMS_64, LT_SUMS_16(64), LT_SUMS_16(80), LT_SUMS_16(96), LT_SUMS_16(112)

/* `add` and `rest` are the operands after the sums. */
#define LT_WGMMA(n, count, add, rest, ...)                                                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                 "k16.f32.bf16.bf16 {" LT_OPERANDS_##count "}, " rest "; }"                        \
                 : LT_SUMS_##count                                                                 \
                 : "r"((int)accumulate), "l"(b), "n"((int)layout), __VA_ARGS__)

/* How b is stored: [n][16] like keys and weights, or [16][n] like values. */
enum lt_b_layout { LT_B_N_BY_K, LT_B_K_BY_N };

/* sums[64][n] = a[64][16] * b, plus sums if `accumulate`, where n = 2 * count. Warp w has rows 16w to
 * 16w + 15, and sums[4j] to sums[4j + 3] are columns 8j to 8j + 7 as lt_mma lays them out. */
template <lt_b_layout layout, int count>
LT_DEVICE void lt_wgmma(float (&sums)[count], uint64_t a, uint64_t b, bool accumulate) {
    static_assert(count == 32 || count == 64 || count == 128);
    if constexpr (count == 32)
        LT_WGMMA(64, 32, "%32", "%35, %33, p, 1, 1, 0, %34", "l"(a));
    else if constexpr (count == 64)
        LT_WGMMA(128, 64, "%64", "%67, %65, p, 1, 1, 0, %66", "l"(a));
    else
        LT_WGMMA(256, 128, "%128", "%131, %129, p, 1, 1, 0, %130", "l"(a));
}

#define LT_WGMMA_E4M3(n, count, add, rest)                                                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                 "k32.f32.e4m3.e4m3 {" LT_OPERANDS_##count "}, " rest ", p, 1, 1; }"               \
                 : LT_SUMS_##count                                                                 \
                 : "r"((int)accumulate), "l"(a), "l"(b))

/* The same for a[64][32] and b[n][32] in e4m3. These sums keep only about 14 bits, so they should be short.
 */
template <int count>
LT_DEVICE void lt_wgmma_e4m3(float (&sums)[count], uint64_t a, uint64_t b, bool accumulate) {
    static_assert(count == 32 || count == 64 || count == 128);
    if constexpr (count == 32)
        LT_WGMMA_E4M3(64, 32, "%32", "%33, %34");
    else if constexpr (count == 64)
        LT_WGMMA_E4M3(128, 64, "%64", "%65, %66");
    else
        LT_WGMMA_E4M3(256, 128, "%128", "%129, %130");
}

/* The arguments after `rest` are the sums. */
#define LT_WGMMA_FROM_REGISTERS(n, count, add, rest, ...)                                           \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n  \
                 "k16.f32.bf16.bf16 {" LT_OPERANDS_##count "}, " rest "; }"                         \
                 : __VA_ARGS__                                                                      \
                 : "r"((int)accumulate), "l"(b), "n"((int)layout), "r"(a[0]), "r"(a[1]), "r"(a[2]), \
                   "r"(a[3]))

/* lt_wgmma with each warp's rows of `a` in registers, as lt_mma takes them. */
template <lt_b_layout layout, int count>
LT_DEVICE void lt_wgmma(float (&sums)[count], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    static_assert(count == 8 || (count % 16 == 0 && count <= 64));
    if constexpr (count == 8)
        LT_WGMMA_FROM_REGISTERS(16, 8, "%8", "{%11, %12, %13, %14}, %9, p, 1, 1, %10", LT_SUMS_4(0),
                                LT_SUMS_4(4));
    else if constexpr (count == 16)
        LT_WGMMA_FROM_REGISTERS(32, 16, "%16", "{%19, %20, %21, %22}, %17, p, 1, 1, %18", LT_SUMS_16(0));
    else if constexpr (count == 32)
        LT_WGMMA_FROM_REGISTERS(64, 32, "%32", "{%35, %36, %37, %38}, %33, p, 1, 1, %34", LT_SUMS_32);
    else if constexpr (count == 48)
        LT_WGMMA_FROM_REGISTERS(96, 48, "%48", "{%51, %52, %53, %54}, %49, p, 1, 1, %50", LT_SUMS_48);
    else
        LT_WGMMA_FROM_REGISTERS(128, 64, "%64", "{%67, %68, %69, %70}, %65, p, 1, 1, %66", LT_SUMS_64);
}

#endif
