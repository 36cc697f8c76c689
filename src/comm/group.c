/* Groups over MPI. On GPUs each is the `hosts` of a group over NCCL. */
#include "comm/group.h"

#include "comm/mpi/plugin.h"
#include "comm/nccl.h"
#include "comm/peers.h"
#include "comm/world.h"
#include "kernels/backend.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct mpi_group {
    lt_group base;
    const lt_world *world;
    lt_mpi_comm *comm;
} mpi_group;

#define CALL(group, function, ...)                                                            \
    do {                                                                                      \
        const mpi_group *self = (mpi_group *)(group);                                         \
        if (!(group)->failure.status)                                                         \
            lt_world_status(self->world, self->world->mpi->function(self->comm, __VA_ARGS__), \
                            &(group)->failure);                                               \
    } while (0)

static void all_gather(lt_group *group, const void *own, void *all, size_t bytes) {
    CALL(group, all_gather, own, all, bytes);
}

static void all_to_all(lt_group *group, const void *sent, void *received, size_t bytes) {
    CALL(group, all_to_all, sent, received, bytes);
}

static void send_to(lt_group *group, int peer, const void *data, size_t bytes) {
    CALL(group, send, peer, data, bytes);
}

static void receive_from(lt_group *group, int peer, void *data, size_t bytes) {
    CALL(group, receive, peer, data, bytes);
}

static void all_gather_rows(lt_group *group, const int *rows, const lt_gathered_rows *arrays, int count) {
    for (const lt_gathered_rows *array = arrays; array < arrays + count; array++) {
        char *at = array->all;
        for (int root = 0; root < group->size; at += (size_t)rows[root++] * array->row_bytes) {
            size_t bytes = (size_t)rows[root] * array->row_bytes;
            if (bytes && root == group->rank)
                memcpy(at, array->own, bytes);
            if (bytes)
                CALL(group, broadcast, root, at, bytes);
        }
    }
}

static void reduce_scatter_rows(lt_group *group, const int *rows, const float *all, float *own,
                                size_t width) {
    for (int root = 0; root < group->size; all += (size_t)rows[root++] * width)
        if (rows[root])
            CALL(group, reduce, root, all, own, (size_t)rows[root] * width);
}

static void destroy(lt_group *group) {
    mpi_group *self = (mpi_group *)group;
    if (self->comm)
        self->world->mpi->release(self->comm);
    free(self);
}

latens_status lt_host_group_open(lt_world *world, int colour, lt_group **group, latens_error *error) {
    static const lt_group_ops ops = {.all_gather = all_gather,
                                     .all_to_all = all_to_all,
                                     .send = send_to,
                                     .receive = receive_from,
                                     .destroy = destroy,
                                     .all_gather_rows = all_gather_rows,
                                     .reduce_scatter_rows = reduce_scatter_rows};
    mpi_group *hosts = malloc(sizeof *hosts);
    if (!hosts)
        return LT_FAIL_MEMORY(error);
    *hosts = (mpi_group){{&ops}, world};
    *group = &hosts->base;
    int code = world->mpi->split(world->comm, colour, &hosts->comm, &hosts->base.rank, &hosts->base.size);
    return lt_world_status(world, code, error);
}

static latens_status open_group(lt_world *world, int colour, lt_device *device, lt_group **group,
                                latens_error *error) {
    LT_TRY(lt_host_group_open(world, colour, group, error));
    lt_group *hosts = *group;
    if (!lt_device_backend(device)->uses_host_memory)
        return lt_nccl_group_open(hosts, device, group, error);
    hosts->device = device;
    return LATENS_OK;
}

latens_status lt_groups_open(lt_world *world, lt_layout layout, lt_device *device, lt_groups *groups,
                             latens_error *error) {
    *groups = (lt_groups){0};
    if (layout.tensor > 1)
        LT_TRY(open_group(world, lt_job_rank(layout) / layout.tensor, device, &groups->tensor, error));
    if (layout.context > 1)
        LT_TRY(open_group(world, lt_job_rank(layout) / layout.context, device, &groups->context, error));
    if (layout.context > 1 && layout.context < layout.tensor)
        LT_TRY(open_group(world,
                          lt_job_rank(layout) - lt_layout_tensor_rank(layout) + layout.rank % layout.context,
                          device, &groups->replicas, error));
    if (layout.stages > 1)
        LT_TRY(open_group(world, lt_expert_rank(layout), device, &groups->pipeline, error));
    if (layout.engines > 1) {
        LT_TRY(open_group(world, layout.rank, device, &groups->data, error));
        LT_TRY(lt_host_group_open(world, layout.rank, &groups->data_hosts, error));
    }
    return LATENS_OK;
}

latens_status lt_largest_of_ranks(lt_group *group, double *value, latens_error *error) {
    lt_group *hosts = lt_hosts_of(group);
    double all[LT_MAX_TENSOR_RANKS];
    hosts->ops->all_gather(hosts, value, all, sizeof *value);
    LT_TRY(lt_group_check(hosts, error));
    for (int r = 0; r < hosts->size; r++)
        *value = fmax(*value, all[r]);
    return LATENS_OK;
}

latens_status lt_group_reserve(lt_group *group, size_t bytes, latens_error *error) {
    lt_device *device = group->device;
    if (group->buffer_is_registered)
        group->ops->unregister_buffer(group);
    else if (group->buffer)
        device->ops->release(device, group->buffer, group->buffer_bytes);
    group->buffer_is_registered =
        bytes && group->ops->register_buffer && group->ops->register_buffer(group, bytes);
    if (!group->buffer_is_registered)
        group->buffer = bytes ? device->ops->allocate(device, bytes) : NULL;
    group->buffer_bytes = bytes;
    if (bytes && !group->buffer)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s has no room for the buffer of its collectives",
                       device->name);
    return LATENS_OK;
}

#define ALL_GROUPS(groups)                                                                           \
    {                                                                                                \
        (groups)->tensor, (groups)->context, (groups)->replicas, (groups)->pipeline, (groups)->data, \
            (groups)->data_hosts                                                                     \
    }

static void close_group(lt_group *group) {
    lt_group *hosts = group->hosts;
    lt_peers_close(group);
    lt_group_reserve(group, 0, NULL);
    group->ops->destroy(group);
    if (hosts)
        destroy(hosts);
}

void lt_groups_close(lt_groups *groups) {
    lt_group *all[] = ALL_GROUPS(groups);
    for (size_t i = 0; i < LT_COUNT(all); i++)
        if (all[i])
            close_group(all[i]);
    *groups = (lt_groups){0};
}

latens_status lt_peers_check(const lt_peers *peers, latens_error *error) {
    uint32_t awaited = peers->links.timed_out ? __atomic_load_n(peers->links.timed_out, __ATOMIC_RELAXED) : 0;
    if (awaited)
        return LT_FAIL(error, LATENS_DEVICE, "a collective waited %g s for rank %u of its group",
                       (double)peers->links.patience_nanoseconds / 1e9, awaited - 1);
    return LATENS_OK;
}

latens_status lt_group_check(const lt_group *group, latens_error *error) {
    if (group->failure.status)
        return LT_FAIL(error, group->failure.status, "%s", group->failure.message);
    return lt_peers_check(&group->peers, error);
}

latens_status lt_groups_check(const lt_groups *groups, latens_error *error) {
    const lt_group *all[] = ALL_GROUPS(groups);
    for (size_t i = 0; i < LT_COUNT(all); i++)
        if (all[i])
            LT_TRY(lt_group_check(all[i], error));
    return LATENS_OK;
}

latens_status lt_groups_poll(const lt_groups *groups, latens_error *error) {
    lt_group *all[] = ALL_GROUPS(groups);
    for (size_t i = 0; i < LT_COUNT(all); i++) {
        if (!all[i] || !all[i]->ops->poll)
            continue;
        LT_TRY(all[i]->ops->poll(all[i], error));
        LT_TRY(lt_peers_check(&all[i]->peers, error));
    }
    return LATENS_OK;
}
