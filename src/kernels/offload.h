/* How a device has the host's threads compute routed experts in the middle of a step, or of a graph.
 *
 *     device   send ------- shared and cached experts ------- receive ------ ...
 *                  \ LT_MAILBOX_SENT     LT_MAILBOX_ANSWERED /
 *     host          `---------- all other experts ----------'
 *
 * Both sides read and write one mailbox in staging memory, and poll its state. */
#ifndef LT_KERNELS_OFFLOAD_H
#define LT_KERNELS_OFFLOAD_H

#include "kernels/tensor.h"

LT_BEGIN_C

enum { LT_MAILBOX_ANSWERED, LT_MAILBOX_SENT };

typedef struct lt_mailbox_header {
    uint32_t state; /* written last, and with release order */
    int32_t layer, tokens;
    uint64_t experts_read; /* by the host, for this call */
} lt_mailbox_header;

typedef struct lt_mailbox {
    lt_mailbox_header *header;
    int width;
    float *input, *output; /* [tokens][width] */
    int32_t *ids;          /* [tokens][chosen], as lt_divide_pair gives them */
    float *topk_weights;   /* [tokens][chosen] */
} lt_mailbox;

/* Divides a layer's (token, choice) pairs between the device's cache and the host, and fills the mailbox. */
typedef struct lt_send_args {
    lt_mailbox mailbox;
    int layer, tokens, chosen;
    lt_rows input;
    const int32_t *ids;
    const float *topk_weights;
    int first_expert, expert_count; /* this rank's, as in lt_feed_forward_args */
    const int32_t *slots;           /* [expert_count]: each expert's slot in the cache, or -1 */
    int32_t *slot_ids;              /* [tokens][chosen]: the output for the device's own call */
} lt_send_args;

/* With e the expert's index on this rank, the host gets e to compute it, ~e if the device does, or
 * expert_count for another rank's. The device gets the slot, or else a number beyond all slots. */
LT_INLINE void lt_divide_pair(const lt_send_args *args, int pair) {
    int expert = args->ids[pair] - args->first_expert;
    bool is_own = expert >= 0 && expert < args->expert_count;
    int slot = is_own ? args->slots[expert] : -1;
    args->slot_ids[pair] = slot >= 0 ? slot : args->expert_count + pair % args->chosen;
    args->mailbox.ids[pair] = !is_own ? args->expert_count : slot >= 0 ? ~expert : expert;
    args->mailbox.topk_weights[pair] = args->topk_weights[pair];
}

/* Waits for the host's answer, and adds it to `output` and to *experts_read. */
typedef struct lt_receive_args {
    lt_mailbox mailbox;
    int tokens;
    lt_rows output;         /* fp32 */
    uint64_t *experts_read; /* or NULL */
} lt_receive_args;

typedef struct lt_offload_kernels {
    /* Calls alternate between these two, and have at least one token. */
    void (*send)(lt_device *device, const lt_send_args *args);
    void (*receive)(lt_device *device, const lt_receive_args *args);
    /* Makes host memory as fast for transfers as staging memory. False if the system refuses. */
    bool (*pin)(lt_device *device, void *memory, size_t bytes);
    void (*unpin)(lt_device *device, void *memory);
} lt_offload_kernels;

const lt_offload_kernels *lt_reference_offload(void); /* serves the CPU */
const lt_offload_kernels *lt_cuda_offload(void);

LT_END_C
#endif
