/* What the files of this folder share. */
#ifndef LT_MODEL_OFFLOAD_PARTS_H
#define LT_MODEL_OFFLOAD_PARTS_H

#include "base/containers.h"
#include "kernels/offload.h"
#include "model/offload/offload.h"

#include <pthread.h>
#include <stdatomic.h>

/* Copies on the device of some of a layer's experts. */
typedef struct lt_expert_cache {
    int slot_count;
    lt_mlp *mlps;          /* [slot_count] */
    int32_t *slots;        /* [experts]: each one's slot, or -1 */
    int32_t *device_slots; /* the same on the device */
    atomic_uint *uses;     /* [experts]: recent calls that needed each; the host's worker writes them */
} lt_expert_cache;

struct lt_offloaded_layer {
    lt_offload *offload;
    int index;
    lt_feed_forward_args experts; /* without tokens */
    lt_expert_cache cache;
};

/* The thread that answers the mailbox, as the caller of the host device's other threads. */
typedef struct lt_host_worker {
    lt_mailbox mailbox;
    size_t mailbox_bytes;
    int capacity; /* in tokens */
    lt_exec exec;
    pthread_t thread;
    bool is_running;
    atomic_bool stops;
    pthread_mutex_t lock;
    pthread_cond_t step_begun;
    _Atomic double last_active; /* by lt_now */
} lt_host_worker;

enum { LT_STREAM_BUFFERS = 4 };

/* Experts from `first` on of one layer, as many as a chunk holds. */
typedef struct lt_expert_chunk {
    int layer, first;
} lt_expert_chunk;

/* A ring of buffers on the device. The `queued` from `head` on hold the next chunks, or are being filled. */
typedef struct lt_expert_stream {
    struct {
        char *memory;
        lt_event *filled, *released;
        lt_expert_chunk chunk;
    } buffers[LT_STREAM_BUFFERS];
    int head, queued;
    lt_expert_chunk next; /* to be queued */
    lt_mlp mlps[LT_MAX_EXPERTS];
} lt_expert_stream;

struct lt_offload {
    lt_offload_config config;
    lt_device *device, *host;
    char *host_memory, *device_memory;
    bool is_pinned;
    lt_arena arena;
    LT_VEC(lt_offloaded_layer *) layers;
    int32_t *slot_ids; /* on the device, for lt_send_args */
    lt_exec tiling;    /* for lt_tile_copies */
    lt_host_worker worker;
    lt_expert_stream stream;
    int most_host_tokens;   /* calls of more tokens stream */
    size_t next_cache_turn; /* the layer whose cache is looked at next */
};

enum { LT_MAX_HOST_TOKENS = 2048 };

/* mlp_copies.c */

/* The bytes of one MLP; and of `count` that lt_place_mlps lays out, with their padding. */
size_t lt_mlp_bytes(const lt_mlp *mlp);
size_t lt_placed_mlp_bytes(const lt_mlp *mlp, int count);

/* Describes `count` MLPs in the shape and format of `like` that lie back to back in `memory`. */
void lt_place_mlps(const lt_mlp *like, int count, char *memory, lt_mlp *mlps);

/* Queues the upload of `count` MLPs that lie back to back from `from` on, to the place of those from `to` on.
 */
void lt_upload_mlps(lt_device *device, const lt_mlp *to, const lt_mlp *from, int count);

/* Gives uploaded MLPs the order that the device's kernels read fastest. The host keeps the stored order. */
void lt_tile_copies(const lt_offload *offload, lt_mlp *mlps, int count);

/* host_experts.c */

latens_status lt_host_worker_allocate(lt_offload *offload, latens_error *error);
latens_status lt_host_worker_start(lt_offload *offload, latens_error *error);
void lt_host_worker_wake(lt_host_worker *worker);
void lt_host_worker_free(lt_offload *offload);

/* The seconds that the host takes for each expert that `tokens` visit. Only before the worker starts. */
double lt_time_host_experts(lt_offload *offload, int tokens, int trial);

void lt_run_on_host(const lt_kernels *kernels, lt_exec exec, const lt_offloaded_layer *layer,
                    const lt_feed_forward_args *args);

/* expert_stream.c */

/* The experts in each chunk of a layer. */
int lt_chunk_experts(const lt_feed_forward_args *experts);

/* The seconds that the bus takes for each expert. */
double lt_time_streamed_experts(lt_offload *offload);

void lt_run_streamed(const lt_kernels *kernels, lt_exec exec, const lt_offloaded_layer *layer,
                     const lt_feed_forward_args *args);

/* expert_cache.c */

/* Device memory for a layer's cache, beside its experts' own bytes. */
size_t lt_expert_cache_overhead(const lt_feed_forward_args *experts);

/* Takes the layer's share of the spare memory from `memory`, and fills it. False if memory ran out. */
bool lt_expert_cache_init(lt_offloaded_layer *layer, lt_exec *memory);

/* Counts the experts among `ids`, which are as the mailbox has them. */
void lt_expert_cache_count(const lt_offloaded_layer *layer, const int32_t *ids, int count);

/* Replaces the least used cached expert if another is used far more. Returns whether it did. */
bool lt_expert_cache_update(const lt_offloaded_layer *layer);

#endif
