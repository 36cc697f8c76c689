/* Clusters of blocks, for kernels that also compile for GPUs without them. There a cluster has one block, and
 * none of this may run. Addresses of type uint32_t are in shared memory. */
#ifndef LT_KERNELS_CUDA_CLUSTER_CUH
#define LT_KERNELS_CUDA_CLUSTER_CUH

#include "kernels/cuda/common.cuh"

#if __CUDA_ARCH__ >= 900
#define LT_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define LT_CLUSTER_ASM(...) __trap()
#endif

/* The most blocks that a cluster of `kernel` may have. */
template <typename Kernel> static int lt_allow_clusters(lt_device *device, Kernel *kernel) {
    if (device->compute_capability < 90)
        return 1;
    bool large =
        device->compute_capability == 90 &&
        lt_cuda_note(device, cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
                     "allowing large clusters");
    return large ? 16 : 8;
}

/* A barrier of the cluster's threads, after which each sees what the others wrote before it. */
LT_DEVICE void lt_sync_cluster() {
    LT_CLUSTER_ASM("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* The halves of a barrier that orders no memory. Whole warps call them. */
LT_DEVICE void lt_cluster_arrive() {
    LT_CLUSTER_ASM("barrier.cluster.arrive.relaxed;" ::: "memory");
}

LT_DEVICE void lt_cluster_wait() {
    LT_CLUSTER_ASM("barrier.cluster.wait;" ::: "memory");
}

/* Counts the bytes that the cluster's blocks send to one of them, which is much faster than a barrier that
 * orders memory. A barrier of the cluster lies between `init` and the first `send`. */
struct lt_inbox {
    uint64_t state;

    /* One thread does this, before a barrier of the block. */
    __device__ void init() {
        LT_CLUSTER_ASM("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                           lt_shared_address(this))
                       : "memory");
    }

    /* One thread does this in each round. */
    __device__ void expect(int bytes) {
        LT_CLUSTER_ASM(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(lt_shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* To the same place as `to` in block `rank`. */
    __device__ void send(int rank, const void *to, uint4 words) {
        LT_CLUSTER_ASM("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
                       " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(address_in(rank, to)),
                       "r"(address_in(rank, this)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                       : "memory");
    }

    __device__ void send(int rank, const void *to, unsigned long long words) {
        LT_CLUSTER_ASM("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %2, [%1];" ::"r"(
                           address_in(rank, to)),
                       "r"(address_in(rank, this)), "l"(words)
                       : "memory");
    }

    __device__ void send(int rank, const void *to, int word) {
        LT_CLUSTER_ASM("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(
                           address_in(rank, to)),
                       "r"(address_in(rank, this)), "r"(word)
                       : "memory");
    }

    __device__ void receive(int round) {
        LT_CLUSTER_ASM("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                       "@!p bra again; }" ::"r"(lt_shared_address(this)),
                       "r"(round % 2)
                       : "memory");
    }

    LT_DEVICE uint32_t address_in(int rank, const void *own) {
        uint32_t address = lt_shared_address(own);
#if __CUDA_ARCH__ >= 900
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
        return address;
    }
};

#endif
