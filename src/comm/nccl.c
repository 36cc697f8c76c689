#include "comm/nccl.h"

#include <stdio.h>
#include <stdlib.h>

void lt_nccl_share_gpu(int rank) {
    char host[32];
    snprintf(host, sizeof host, "latens-rank-%d", rank);
    setenv("NCCL_HOSTID", host, false);
    setenv("NCCL_SOCKET_IFNAME", "lo", false);
    setenv("NCCL_IB_DISABLE", "1", false);
}

#ifndef LATENS_WITH_NCCL

latens_status lt_nccl_check_support(latens_error *error) {
    return LT_FAIL(error, LATENS_UNSUPPORTED,
                   "several GPUs need NCCL, and this build lacks it; install libnccl-dev and build again");
}

latens_status lt_nccl_group_open(lt_group *hosts, lt_device *device, lt_group **group, latens_error *error) {
    (void)hosts;
    (void)device;
    *group = NULL;
    return lt_nccl_check_support(error);
}

#else

#include "device/cuda/cuda_device.h"

#include <dlfcn.h>
#include <nccl.h>

#define FUNCTIONS(X)      \
    X(ncclGetUniqueId)    \
    X(ncclCommInitRank)   \
    X(ncclCommDestroy)    \
    X(ncclGetErrorString) \
    X(ncclGroupStart)     \
    X(ncclGroupEnd)       \
    X(ncclAllReduce)      \
    X(ncclAllGather)      \
    X(ncclSend)           \
    X(ncclRecv)

typedef struct nccl_group {
    lt_group base;
    cudaStream_t stream;
    ncclComm_t comm;
#define DECLARE(name) __typeof__(name) *(name);
    FUNCTIONS(DECLARE)
} nccl_group;

static latens_status load(nccl_group *g, latens_error *error) {
    void *library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
    bool found = library != NULL;
#define FIND(name) found = found && (g->name = (__typeof__(name) *)dlsym(library, #name)) != NULL;
    FUNCTIONS(FIND)
    if (!found)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "several GPUs need NCCL; install libnccl2 or add its folder to LD_LIBRARY_PATH (%s)",
                       dlerror());
    return LATENS_OK;
}

latens_status lt_nccl_check_support(latens_error *error) {
    nccl_group unused;
    return load(&unused, error);
}

static void note(nccl_group *g, ncclResult_t result) {
    if (result != ncclSuccess)
        lt_error_set(&g->base.failure, LATENS_DEVICE, "", "NCCL failed: %s", g->ncclGetErrorString(result));
}

/* `g` is in scope in the arguments. */
#define CALL(group, function, ...)             \
    do {                                       \
        nccl_group *g = (nccl_group *)(group); \
        if (!g->base.failure.status)           \
            note(g, g->function(__VA_ARGS__)); \
    } while (0)

static void all_reduce(lt_group *group, float *data, size_t count) {
    CALL(group, ncclAllReduce, data, data, count, ncclFloat32, ncclSum, g->comm, g->stream);
}

static void all_gather(lt_group *group, const void *own, void *all, size_t bytes) {
    CALL(group, ncclAllGather, own, all, bytes, ncclInt8, g->comm, g->stream);
}

static void send_to(lt_group *group, int peer, const void *data, size_t bytes) {
    CALL(group, ncclSend, data, bytes, ncclInt8, peer, g->comm, g->stream);
}

static void receive_from(lt_group *group, int peer, void *data, size_t bytes) {
    CALL(group, ncclRecv, data, bytes, ncclInt8, peer, g->comm, g->stream);
}

/* Grouped sends and receives are one kernel. */
static void all_to_all(lt_group *group, const void *sent, void *received, size_t bytes) {
    CALL(group, ncclGroupStart, );
    for (int peer = 0; peer < group->size; peer++) {
        send_to(group, peer, (const char *)sent + (size_t)peer * bytes, bytes);
        receive_from(group, peer, (char *)received + (size_t)peer * bytes, bytes);
    }
    CALL(group, ncclGroupEnd, );
}

static void destroy(lt_group *group) {
    nccl_group *g = (nccl_group *)group;
    if (g->comm)
        g->ncclCommDestroy(g->comm);
    free(g);
}

static latens_status introduce(lt_group *hosts, nccl_group *self, latens_error *error) {
    ncclUniqueId id = {0};
    if (hosts->rank == 0)
        CALL(self, ncclGetUniqueId, &id);
    else
        hosts->ops->receive(hosts, 0, &id, sizeof id);
    for (int peer = 1; hosts->rank == 0 && peer < hosts->size; peer++)
        hosts->ops->send(hosts, peer, &id, sizeof id);
    LT_TRY(lt_groups_check(&(lt_groups){hosts}, error));
    CALL(self, ncclCommInitRank, &g->comm, hosts->size, id, hosts->rank);
    return lt_groups_check(&(lt_groups){&self->base}, error);
}

/* NCCL connects two ranks when they first talk. */
static latens_status connect_all(lt_group *group, lt_device *device, latens_error *error) {
    size_t part = LT_MIB / 16, bytes = part * (size_t)group->size;
    char *buffers = device->ops->allocate(device, 2 * bytes);
    if (!buffers)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s is out of memory", device->name);
    device->ops->fill(device, buffers, 0, bytes);
    all_reduce(group, (float *)buffers, bytes / sizeof(float));
    all_gather(group, buffers, buffers + bytes, part);
    all_to_all(group, buffers, buffers + bytes, part);
    latens_status status = device->ops->synchronize(device, error);
    device->ops->release(device, buffers, 2 * bytes);
    return status == LATENS_OK ? lt_groups_check(&(lt_groups){group}, error) : status;
}

latens_status lt_nccl_group_open(lt_group *hosts, lt_device *device, lt_group **group, latens_error *error) {
    static const lt_group_ops ops = {all_reduce, all_gather, all_to_all, send_to, receive_from, destroy};
    nccl_group *self = malloc(sizeof *self);
    *group = (lt_group *)self;
    if (!self)
        return LT_FAIL_MEMORY(error);
    *self = (nccl_group){{&ops, hosts->rank, hosts->size}, lt_cuda(device)->stream};
    LT_TRY(load(self, error));
    LT_TRY(introduce(hosts, self, error));
    return connect_all(*group, device, error);
}

#endif
