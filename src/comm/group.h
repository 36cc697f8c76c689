/* Collectives on device memory: MPI's on CPUs and NCCL's on GPUs. They are queued like kernels, graphs can
 * hold them, and all ranks of a group must make the same calls in the same order. */
#ifndef LT_COMM_GROUP_H
#define LT_COMM_GROUP_H

#include "comm/layout.h"

typedef struct lt_group lt_group;

typedef struct lt_group_ops {
    /* Sums in place. Every rank gets the same bits. */
    void (*all_reduce)(lt_group *group, float *data, size_t count);
    /* `all` is [size][bytes]. */
    void (*all_gather)(lt_group *group, const void *own, void *all, size_t bytes);
    /* Both are [size][bytes]: part r goes to rank r, and comes from it. */
    void (*all_to_all)(lt_group *group, const void *sent, void *received, size_t bytes);
    void (*send)(lt_group *group, int peer, const void *data, size_t bytes);
    void (*receive)(lt_group *group, int peer, void *data, size_t bytes);
    void (*destroy)(lt_group *group);
} lt_group_ops;

/* The first member of each kind's own struct. */
struct lt_group {
    const lt_group_ops *ops;
    int rank, size;
    latens_error failure; /* the first one sticks, and later calls do nothing */
};

/* The groups that a rank is in; NULL where it would be alone. A pipeline has one rank of each stage. */
typedef struct lt_groups {
    lt_group *tensor, *context, *pipeline;
} lt_groups;

typedef struct lt_world lt_world;

/* All ranks call this together. The device must outlive the groups, and they the graphs that use them. Close
 * them whether or not it succeeds. */
latens_status lt_groups_open(lt_world *world, lt_layout layout, lt_device *device, lt_groups *groups,
                             latens_error *error);
void lt_groups_close(lt_groups *groups);

/* The ranks that give the same colour, for collectives on host memory, which return when they are done. */
latens_status lt_host_group_open(lt_world *world, int colour, lt_group **group, latens_error *error);

latens_status lt_groups_check(const lt_groups *groups, latens_error *error);

#endif
