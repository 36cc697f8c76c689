/* A device: memory, and one stream of work in order. The CPU runs each operation before it returns; a GPU
 * queues it. Queued operations return nothing: the first failure sticks, and `check` or `wait` reports it.
 *
 * One thread at a time queues work. Another may `wait` meanwhile. */
#ifndef LT_DEVICE_DEVICE_H
#define LT_DEVICE_DEVICE_H

#include "base/status.h"
#include "base/util.h"

LT_BEGIN_C

typedef enum lt_device_kind { LT_DEVICE_CPU, LT_DEVICE_CUDA } lt_device_kind;

typedef struct lt_device lt_device;
typedef struct lt_event lt_event;
typedef struct lt_graph lt_graph;

enum { LT_DEVICE_ALIGNMENT = 256 };

/* Names an allocation to another process on the same machine. */
typedef struct lt_memory_handle {
    char bytes[64];
} lt_memory_handle;

typedef struct lt_device_ops {
    void (*destroy)(lt_device *device);
    /* A thread calls this once before it uses the device. The creating thread need not. */
    void (*attach_thread)(lt_device *device);
    /* attach_thread, for a thread that will only launch work. It may be bound to the device's cores for good.
     */
    void (*dedicate_thread)(lt_device *device);
    void (*preload)(lt_device *device); /* loads all kernels, so that no request waits for one */
    void (*memory)(lt_device *device, uint64_t *free_bytes, uint64_t *total_bytes);

    /* Aligned to LT_DEVICE_ALIGNMENT, with unspecified content; NULL when there is no room. CPU memory
     * becomes resident only as it is touched. `release` accepts NULL. */
    void *(*allocate)(lt_device *device, size_t bytes);
    void (*release)(lt_device *device, void *memory, size_t bytes);
    /* Host memory that transfers use without blocking the queueing thread. */
    void *(*allocate_staging)(lt_device *device, size_t bytes);
    void (*release_staging)(lt_device *device, void *memory, size_t bytes);

    /* Maps a whole allocation into the devices of other processes, which unmap it before it is released. A
     * failure does not stick. NULL on the CPU. */
    latens_status (*share)(lt_device *device, void *memory, lt_memory_handle *handle, latens_error *error);
    latens_status (*map)(lt_device *device, const lt_memory_handle *handle, void **memory,
                         latens_error *error);
    void (*unmap)(lt_device *device, void *memory);

    /* Staging memory must stay untouched until the transfer has run. Other host memory is free again, or
     * filled, on return. */
    void (*upload)(lt_device *device, void *to, const void *from, size_t bytes);
    void (*download)(lt_device *device, void *to, const void *from, size_t bytes);
    void (*copy)(lt_device *device, void *to, const void *from, size_t bytes);
    void (*fill)(lt_device *device, void *to, int byte, size_t bytes);

    latens_status (*check)(lt_device *device, latens_error *error); /* does not wait */
    latens_status (*synchronize)(lt_device *device, latens_error *error);

    lt_event *(*create_event)(lt_device *device); /* NULL on failure */
    void (*destroy_event)(lt_device *device, lt_event *event);
    void (*record)(lt_device *device, lt_event *event);
    latens_status (*wait)(lt_device *device, lt_event *event, latens_error *error);
    double (*seconds_between)(lt_device *device, lt_event *start, lt_event *end);

    /* There is a second stream, for transfers. Switching to it and back leaves the two unordered, but for
     * events: what is queued after `await` follows what the event had last recorded. */
    void (*switch_streams)(lt_device *device);
    void (*await)(lt_device *device, lt_event *event);

    /* Work queued between these two is recorded instead of run. NULL on a device without graphs. */
    void (*begin_graph)(lt_device *device);
    latens_status (*end_graph)(lt_device *device, lt_graph **graph, latens_error *error);
    void (*launch_graph)(lt_device *device, lt_graph *graph);
    void (*destroy_graph)(lt_device *device, lt_graph *graph);

    /* For a device on the caller's stream (device/caller_device.h); NULL on the CPU. `enter` makes the GPU
     * the thread's current one, and `counters` must be zeroed before a kernel that uses them. `leave`
     * restores the thread's GPU and reports the first failure since `enter`, which then does not stick. */
    void (*enter)(lt_device *device, void *stream, void *counters);
    latens_status (*leave)(lt_device *device, latens_error *error);
} lt_device_ops;

/* The first member of each kind's own struct. */
/* What a processor multiplies bf16 with, where that is faster than fp32: AVX512-BF16, or AMX. */
typedef enum lt_bf16_unit { LT_NO_BF16_UNIT, LT_BF16_VECTORS, LT_BF16_TILES } lt_bf16_unit;

struct lt_device {
    const lt_device_ops *ops;
    lt_device_kind kind;
    char name[96];
    int processors;         /* threads, or multiprocessors */
    int compute_capability; /* 90 for sm_90; 0 on the CPU */
    bool multiplies_bytes;  /* whether the CPU may round activations to 8 bits */
    lt_bf16_unit bf16_unit; /* of the CPU */
    uint64_t identity;      /* tells one GPU from all others */
    const char *warning;    /* something that slows the device and that the user can mend, or NULL */
    /* Set by the owner before any work. Kernels then give a token the same bits whatever else is in the call:
     * they choose no order of summation and no rounding by the batch, and attention splits no keys. */
    bool batch_invariant;
    bool sleeps_in_waits; /* for events made from now on, so that the waiting thread leaves its core to others
                           */
};

/* `threads` 0 takes what affinity and container limits allow. */
latens_status lt_cpu_device_create(int threads, lt_device **device, latens_error *error);

/* LATENS_NOT_FOUND, with the reason, when the build or the machine has no usable GPU. `ordinal` counts among
 * those that CUDA_VISIBLE_DEVICES leaves. */
latens_status lt_cuda_device_create(int ordinal, lt_device **device, latens_error *error);

int lt_cuda_device_count(void);

LT_END_C
#endif
