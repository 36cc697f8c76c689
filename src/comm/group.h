/* Collectives on device memory: MPI's on CPUs and NCCL's on GPUs. They are queued like kernels, graphs can
 * hold them, and all ranks of a group must make the same calls in the same order. */
#ifndef LT_COMM_GROUP_H
#define LT_COMM_GROUP_H

#include "comm/layout.h"
#include "kernels/peers.h"

typedef struct lt_group lt_group;

/* For `receive` in a group of hosts. */
enum { LT_ANY_PEER = -1 };

/* This rank's rows, and room for those of all ranks in order. */
typedef struct lt_gathered_rows {
    const void *own;
    void *all;
    size_t row_bytes;
} lt_gathered_rows;

typedef struct lt_group_ops {
    /* `all` is [size][bytes], and `own` may be this rank's part of it. */
    void (*all_gather)(lt_group *group, const void *own, void *all, size_t bytes);
    /* Both are [size][bytes]: part r goes to rank r, and comes from it. */
    void (*all_to_all)(lt_group *group, const void *sent, void *received, size_t bytes);
    void (*send)(lt_group *group, int peer, const void *data, size_t bytes);
    void (*receive)(lt_group *group, int peer, void *data, size_t bytes);
    void (*destroy)(lt_group *group);
    /* Reports a failure of calls that were queued earlier. For any thread. NULL if calls are not queued. */
    latens_status (*poll)(lt_group *group, latens_error *error);

    /* Rank r has rows[r] rows, which may be none. reduce_scatter_rows sums every rank's `all`, and gives each
     * rank its own rows of the sum. */
    void (*all_gather_rows)(lt_group *group, const int *rows, const lt_gathered_rows *arrays, int count);
    void (*reduce_scatter_rows)(lt_group *group, const int *rows, const float *all, float *own, size_t width);

    /* Makes `buffer` this large, in memory that the library sends from without a copy; NULL for a library
     * that has no such memory. False, on all ranks, if one cannot. */
    bool (*register_buffer)(lt_group *group, size_t bytes);
    void (*unregister_buffer)(lt_group *group);
} lt_group_ops;

/* The largest messages, in one rank's bytes, that go through peer memory in each way. */
typedef struct lt_peer_limits {
    size_t one_shot_bytes, two_shot_bytes, exchange_bytes;
} lt_peer_limits;

typedef struct lt_peers {
    const lt_peer_kernels *kernels; /* NULL if the group does without peer memory */
    lt_peer_links links;
    lt_peer_limits limits;
} lt_peers;

/* The first member of each kind's own struct. */
struct lt_group {
    const lt_group_ops *ops;
    int rank, size;
    latens_error failure; /* the first failure sticks, and later calls do nothing */
    lt_device *device;    /* NULL in a group of hosts */
    lt_group *hosts;      /* the same ranks on host memory; NULL if that is this group */
    lt_peers peers;
    void *buffer; /* for the parts of sums */
    size_t buffer_bytes;
    bool buffer_is_registered;
};

/* The groups that a rank is in; NULL where it would be alone. A pipeline has one rank of each stage. */
typedef struct lt_groups {
    lt_group *tensor, *context, *pipeline;
    lt_group *replicas;          /* as lt_replicas_of; NULL too where that is `tensor` */
    lt_group *data, *data_hosts; /* the same rank of every engine; `data_hosts` is for host memory */
} lt_groups;

/* The tensor ranks that keep the same rows as this one, or NULL if it is alone in that. */
static inline lt_group *lt_replicas_of(const lt_groups *groups) {
    return groups->context ? groups->replicas : groups->tensor;
}

static inline lt_group *lt_hosts_of(lt_group *group) {
    return group->hosts ? group->hosts : group;
}

typedef struct lt_world lt_world;

/* All ranks call this together. The device must outlive the groups, and they the graphs that use them. Close
 * them whether or not it succeeds. */
latens_status lt_groups_open(lt_world *world, lt_layout layout, lt_device *device, lt_groups *groups,
                             latens_error *error);
void lt_groups_close(lt_groups *groups);

/* The ranks that give the same colour, for collectives on host memory, which return when they are done. */
latens_status lt_host_group_open(lt_world *world, int colour, lt_group **group, latens_error *error);

/* All ranks call these two together, and wait for each other. lt_group_reserve replaces the group's buffer,
 * which no queued call may be using; 0 bytes only release it. */
latens_status lt_group_reserve(lt_group *group, size_t bytes, latens_error *error);
latens_status lt_largest_of_ranks(lt_group *group, double *value, latens_error *error);

/* Fails if a kernel has given up waiting for a peer. For any thread. */
latens_status lt_peers_check(const lt_peers *peers, latens_error *error);

/* The checks give the first failure of a call, and are for the thread that makes the calls. lt_groups_poll
 * gives failures behind the queued calls, and is for any thread. */
latens_status lt_group_check(const lt_group *group, latens_error *error);
latens_status lt_groups_check(const lt_groups *groups, latens_error *error);
latens_status lt_groups_poll(const lt_groups *groups, latens_error *error);

#endif
