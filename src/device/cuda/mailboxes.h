/* Memory through which the running blocks of one launch pass values to each other. Each packet carries a tag
 * that no earlier launch has used, so it is its own flag and nothing is ever cleared. */
#ifndef LT_DEVICE_CUDA_MAILBOXES_H
#define LT_DEVICE_CUDA_MAILBOXES_H

#include "device/cuda/cuda_device.h"

enum { LT_CUDA_PACKETS = 1 << 16 };

typedef struct lt_cuda_packet {
    float values[3];
    uint32_t tag;
} lt_cuda_packet;

/* All zero at first. */
typedef struct lt_cuda_mailboxes {
    lt_cuda_packet packets[LT_CUDA_PACKETS];
    unsigned long long clock; /* from which launches take their tags */
} lt_cuda_mailboxes;

/* They follow the counters. A device on the caller's stream has none. */
static inline lt_cuda_mailboxes *lt_cuda_mailboxes_of(lt_device *device) {
    return (lt_cuda_mailboxes *)(lt_cuda(device)->counters + LT_CUDA_COUNTERS);
}

#endif
