/* Groups over MPI. On GPUs each only introduces its ranks to NCCL, and is replaced. */
#include "comm/group.h"

#include "comm/mpi/plugin.h"
#include "comm/nccl.h"
#include "comm/world.h"

#include <stdlib.h>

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

static void all_reduce(lt_group *group, float *data, size_t count) {
    CALL(group, all_reduce, data, count);
}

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

static void destroy(lt_group *group) {
    mpi_group *self = (mpi_group *)group;
    if (self->comm)
        self->world->mpi->release(self->comm);
    free(self);
}

latens_status lt_host_group_open(lt_world *world, int colour, lt_group **group, latens_error *error) {
    static const lt_group_ops ops = {all_reduce, all_gather, all_to_all, send_to, receive_from, destroy};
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
    if (device->kind == LT_DEVICE_CPU)
        return LATENS_OK;
    lt_group *hosts = *group;
    latens_status status = lt_nccl_group_open(hosts, device, group, error);
    destroy(hosts);
    return status;
}

latens_status lt_groups_open(lt_world *world, lt_layout layout, lt_device *device, lt_groups *groups,
                             latens_error *error) {
    *groups = (lt_groups){0};
    if (layout.tensor > 1)
        LT_TRY(open_group(world, lt_layout_stage(layout), device, &groups->tensor, error));
    if (layout.context > 1)
        LT_TRY(open_group(world, layout.rank / layout.context, device, &groups->context, error));
    if (layout.stages > 1)
        LT_TRY(open_group(world, lt_layout_tensor_rank(layout), device, &groups->pipeline, error));
    return LATENS_OK;
}

void lt_groups_close(lt_groups *groups) {
    lt_group *all[] = {groups->tensor, groups->context, groups->pipeline};
    for (size_t i = 0; i < LT_COUNT(all); i++)
        if (all[i])
            all[i]->ops->destroy(all[i]);
    *groups = (lt_groups){0};
}

latens_status lt_groups_check(const lt_groups *groups, latens_error *error) {
    const lt_group *all[] = {groups->tensor, groups->context, groups->pipeline};
    for (size_t i = 0; i < LT_COUNT(all); i++)
        if (all[i] && all[i]->failure.status)
            return LT_FAIL(error, all[i]->failure.status, "%s", all[i]->failure.message);
    return LATENS_OK;
}
