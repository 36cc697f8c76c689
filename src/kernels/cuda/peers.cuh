/* How GPUs pass data through each other's memory. As in NCCL's LL protocol, there is no fence. Section
 * numbers are those of the PTX ISA's memory consistency model.
 *
 * A thread sends 16 bytes as three 64-bit words, each with 48 bits of data and a 16-bit flag. Both sides use
 * relaxed accesses of system scope and of one size. Those are morally strong (8.7), so each word is read
 * whole (8.10.3), and a word with the right flag has the right data. A vector access is one access for each
 * word, in any order (8.2.4), so the receiver checks every flag. Nothing else that one rank writes is read by
 * another.
 *
 * A warp's words are a *chunk*. Each rank counts the uses of each chunk, and that count is the flag. The
 * counts are in device memory, so a replayed graph goes on counting. A use always writes the whole chunk, so
 * the flag that it replaces is one or two uses old and cannot be mistaken for it, however long the job runs.
 *
 * Words are not overwritten before they are read. In one shot, uses alternate between two buffers. A rank
 * sends use n + 2 after it has received n + 1 from every rank, and those sent n + 1 from a later kernel than
 * the one whose loop ended on reading n.
 *
 * In two shots one buffer is enough. A rank sends part n + 1 after it has read sum n, which was computed from
 * its part n. Sum n + 1 is computed from every rank's part n + 1. Likewise, the warp that sums a token has
 * read its count before the warp that receives the sum raises it.
 *
 * Relaxed accesses do not synchronise, so both ways rest on dependencies: a read that saw the later word
 * would have caused that word's write, which "no thin air" forbids (8.10.4). They also rest on the order of
 * one GPU's kernels, which lt_wait_for_inputs keeps. Only the gains are read before it.
 *
 * The model speaks of one program with one address for each word, while ranks are processes. And CUDA
 * promises atomicity between GPUs only where cudaDevP2PAttrNativeAtomicSupported holds, which over PCIe it
 * may not. For both, this assumes what LL does, that an aligned 8-byte store arrives whole. comm/peers.c
 * tests the links.
 */
#ifndef LT_KERNELS_CUDA_PEERS_CUH
#define LT_KERNELS_CUDA_PEERS_CUH

#include "kernels/cuda/common.cuh"
#include "kernels/peers.h"

enum { LT_CHUNK_BYTES = LT_WARP * sizeof(uint4), LT_ROW_CHUNKS = LT_PEER_ROW_BYTES / LT_CHUNK_BYTES };

struct alignas(128) lt_peer_chunk {
    uint64_t pairs[LT_WARP][2], singles[LT_WARP];
};

struct lt_peer_memory {
    uint32_t gave_up;
    uint32_t one_shot_uses[LT_ONE_SHOT_TOKENS * LT_ROW_CHUNKS],
        two_shot_uses[LT_TWO_SHOT_TOKENS * LT_ROW_CHUNKS];
    lt_peer_chunk one_shot[LT_ONE_SHOT_TOKENS * LT_ROW_CHUNKS][2][LT_MAX_PEERS]; /* by buffer and sender */
    lt_peer_chunk parts[(LT_TWO_SHOT_TOKENS + LT_MAX_PEERS) * LT_ROW_CHUNKS]; /* of the tokens that it sums */
    lt_peer_chunk sums[LT_TWO_SHOT_TOKENS * LT_ROW_CHUNKS];
};

LT_DEVICE lt_peer_memory &lt_memory_of(const lt_peer_links &links, int rank) {
    return *(lt_peer_memory *)links.memory[rank];
}

LT_DEVICE uint64_t lt_flagged(uint32_t word, uint32_t half, uint32_t use) {
    return (uint64_t)(half & 0xffff | use << 16) << 32 | word;
}

LT_DEVICE void lt_send(lt_peer_chunk &chunk, uint32_t use, uint4 data) {
    unsigned lane = threadIdx.x % LT_WARP;
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%2, %3}; st.relaxed.sys.global.u64 [%1], %4;" ::"l"(
                     chunk.pairs[lane]),
                 "l"(&chunk.singles[lane]), "l"(lt_flagged(data.x, data.w, use)),
                 "l"(lt_flagged(data.y, data.w >> 16, use)), "l"(lt_flagged(data.z, 0, use))
                 : "memory");
}

struct lt_peer_words {
    uint64_t x, y, z;

    __device__ __forceinline__ void load(const lt_peer_chunk &chunk) {
        unsigned lane = threadIdx.x % LT_WARP;
        asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%3]; ld.relaxed.sys.global.u64 %2, [%4];"
                     : "=&l"(x), "=&l"(y), "=l"(z)
                     : "l"(chunk.pairs[lane]), "l"(&chunk.singles[lane])
                     : "memory");
    }

    __device__ __forceinline__ bool are_of(uint32_t use) const {
        uint64_t flag = (uint64_t)use << 48;
        return ((x ^ flag) | (y ^ flag) | (z ^ flag)) >> 48 == 0;
    }

    __device__ __forceinline__ uint4 data() const {
        return {(uint32_t)x, (uint32_t)y, (uint32_t)z, __byte_perm(x >> 32, y >> 32, 0x5410)};
    }
};

/* `since` starts at 0. Volatile accesses are relaxed ones of system scope (8.4.2). The host reads `timed_out`
 * after a step's last event, which orders the two, and before it uses the results. */
LT_DEVICE bool lt_gives_up(const lt_peer_links &links, uint64_t &since, int awaited) {
    volatile uint32_t &gave_up = lt_memory_of(links, links.rank).gave_up;
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    since = since ? since : now;
    if (!gave_up && links.patience_nanoseconds && now > since + links.patience_nanoseconds) {
        *(volatile uint32_t *)links.timed_out = 1 + awaited;
        gave_up = 1;
    }
    return gave_up;
}

/* Waits for the chunks of `count` ranks from `sender` on, which lie `pitch` chunks apart, and calls
 * take(rank, data) for each in order. It reads IN_FLIGHT at once. */
template <int IN_FLIGHT, typename Take>
LT_DEVICE void lt_receive(const lt_peer_links &links, const lt_peer_chunk *chunks, int pitch, int sender,
                          int count, uint32_t use, Take take) {
    constexpr unsigned SPINS_PER_CLOCK = 256;
#pragma unroll 1
    for (int first = 0; first < count; first += IN_FLIGHT) {
        lt_peer_words words[IN_FLIGHT];
        unsigned missing = (1u << min(count - first, IN_FLIGHT)) - 1;
        uint64_t since = 0;
        for (unsigned spins = 1; missing; spins++) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                if (missing >> i & 1)
                    words[i].load(chunks[(first + i) * pitch]);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                missing &= ~((unsigned)words[i].are_of(use) << i);
            if (missing && spins % SPINS_PER_CLOCK == 0 &&
                lt_gives_up(links, since, sender + first + __ffs(missing) - 1))
                break;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i < count)
                take(sender + first + i, missing ? uint4{~0u, ~0u, ~0u, ~0u} : words[i].data());
    }
}

/* Called by a whole warp, once its lanes have read the count. */
LT_DEVICE void lt_count_use(uint32_t &uses, uint32_t use) {
    __syncwarp();
    if (threadIdx.x % LT_WARP == 0)
        uses = use;
}

/* A warp sends data_for(rank) to every rank, and calls take(rank, data) for what each has sent. */
template <int IN_FLIGHT, typename DataFor, typename Take>
LT_DEVICE void lt_trade(const lt_peer_links &links, int chunk, uint32_t use, DataFor data_for, Take take) {
    lt_peer_memory &own = lt_memory_of(links, links.rank);
#pragma unroll
    for (int i = 1; i <= LT_MAX_PEERS; i++) { /* each rank begins with another, and ends with itself */
        int rank = links.rank + i - (links.rank + i < links.ranks ? 0 : links.ranks);
        if (i <= links.ranks)
            lt_send(lt_memory_of(links, rank).one_shot[chunk][use % 2][links.rank], use, data_for(rank));
    }
    lt_receive<IN_FLIGHT>(links, own.one_shot[chunk][use % 2], 1, 0, links.ranks, use, take);
    lt_count_use(own.one_shot_uses[chunk], use);
}

#endif
