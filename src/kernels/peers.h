/* Collectives among the GPUs of one machine, which write into each other's memory. Every rank queues the same
 * calls in the same order. Each is one launch, which a graph can hold. kernels/cuda/peers.cuh has the
 * protocol. */
#ifndef LT_KERNELS_PEERS_H
#define LT_KERNELS_PEERS_H

#include "kernels/ranks.h"

LT_BEGIN_C

enum {
    LT_MAX_PEERS = 8,
    LT_PEER_ROW_BYTES = 16384, /* the most of a token in the activation type */
    LT_ONE_SHOT_TOKENS = 64,
    LT_TWO_SHOT_TOKENS = 512,
    LT_PEER_EXCHANGE_BYTES = LT_ONE_SHOT_TOKENS * LT_PEER_ROW_BYTES
};

typedef struct lt_peer_links {
    int rank, ranks;
    void *memory[LT_MAX_PEERS]; /* of each rank, as this one addresses it; all zero at first */
    int processors;             /* that this rank can count on having at once */
    /* A wait that lasts longer, unless this is 0, gives NaN and sets *timed_out, which is staging memory, to
     * 1 + a rank that it waited for. All later waits then end soon. */
    uint64_t patience_nanoseconds;
    uint32_t *timed_out;
} lt_peer_links;

/* Rank r gets `bytes` from sent + r * sent_pitch, and what rank r sends goes to received + r * bytes. Sizes
 * and addresses are multiples of 16. */
typedef struct lt_exchange_args {
    const void *sent;
    void *received;
    size_t bytes, sent_pitch;
} lt_exchange_args;

typedef struct lt_peer_kernels {
    size_t memory_bytes;
    /* Loads the code now. A first launch would otherwise do so, and wait for kernels that wait for it. */
    void (*load)(lt_device *device);
    /* lt_kernels.add_norm, to the bit, where each rank has one of the parts. In one shot all ranks get all
     * parts. In two, one rank sums each token and sends the sum to all, which is less traffic. */
    void (*add_norm)(lt_device *device, const lt_peer_links *links, const lt_add_norm_args *args,
                     bool two_shot);
    void (*exchange)(lt_device *device, const lt_peer_links *links, const lt_exchange_args *args);
} lt_peer_kernels;

const lt_peer_kernels *lt_cuda_peer_kernels(void);

LT_END_C
#endif
