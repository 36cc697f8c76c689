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
    (void)group;
    return lt_nccl_check_support(error);
}

#else

#include "device/cuda/cuda_device.h"

#include <dlfcn.h>
#include <nccl.h>

#define FUNCTIONS(X)         \
    X(ncclGetUniqueId)       \
    X(ncclCommInitRank)      \
    X(ncclCommDestroy)       \
    X(ncclCommGetAsyncError) \
    X(ncclGetErrorString)    \
    X(ncclGroupStart)        \
    X(ncclGroupEnd)          \
    X(ncclAllGather)         \
    X(ncclReduce)            \
    X(ncclSend)              \
    X(ncclRecv)

typedef struct nccl_group {
    lt_group base;
    cudaStream_t stream;
    ncclComm_t comm;
#define DECLARE(name) __typeof__(name) *(name);
    FUNCTIONS(DECLARE)

    /* From NCCL 2.19 on, and NULL before. */
    ncclResult_t (*allocate)(void **memory, size_t bytes);
    ncclResult_t (*release)(void *memory);
    ncclResult_t (*register_memory)(ncclComm_t comm, void *memory, size_t bytes, void **handle);
    ncclResult_t (*deregister_memory)(ncclComm_t comm, void *handle);
    void *registration;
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
    g->allocate = (__typeof__(g->allocate))dlsym(library, "ncclMemAlloc");
    g->release = (__typeof__(g->release))dlsym(library, "ncclMemFree");
    g->register_memory = (__typeof__(g->register_memory))dlsym(library, "ncclCommRegister");
    g->deregister_memory = (__typeof__(g->deregister_memory))dlsym(library, "ncclCommDeregister");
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

static void all_gather_rows(lt_group *group, const int *rows, const lt_gathered_rows *arrays, int count) {
    CALL(group, ncclGroupStart, );
    for (const lt_gathered_rows *array = arrays; array < arrays + count; array++) {
        char *at = array->all;
        for (int peer = 0; peer < group->size; at += (size_t)rows[peer++] * array->row_bytes) {
            if (rows[group->rank])
                send_to(group, peer, array->own, (size_t)rows[group->rank] * array->row_bytes);
            if (rows[peer])
                receive_from(group, peer, at, (size_t)rows[peer] * array->row_bytes);
        }
    }
    CALL(group, ncclGroupEnd, );
}

static void reduce_scatter_rows(lt_group *group, const int *rows, const float *all, float *own,
                                size_t width) {
    CALL(group, ncclGroupStart, );
    for (int root = 0; root < group->size; all += (size_t)rows[root++] * width)
        if (rows[root])
            CALL(group, ncclReduce, all, own, (size_t)rows[root] * width, ncclFloat32, ncclSum, root, g->comm,
                 g->stream);
    CALL(group, ncclGroupEnd, );
}

static void unregister_buffer(lt_group *group) {
    nccl_group *g = (nccl_group *)group;
    if (g->registration)
        g->deregister_memory(g->comm, g->registration);
    if (group->buffer)
        g->release(group->buffer);
    g->registration = group->buffer = NULL;
}

/* NCCL requires that a call's buffers are registered on all ranks or on none. */
static bool register_buffer(lt_group *group, size_t bytes) {
    nccl_group *g = (nccl_group *)group;
    group->buffer = NULL;
    double failed = !g->allocate || !g->release || !g->register_memory || !g->deregister_memory ||
                    g->allocate(&group->buffer, bytes) != ncclSuccess ||
                    g->register_memory(g->comm, group->buffer, bytes, &g->registration) != ncclSuccess;
    if (lt_largest_of_ranks(group, &failed, &group->failure) == LATENS_OK && !failed)
        return true;
    unregister_buffer(group);
    return false;
}

static void destroy(lt_group *group) {
    nccl_group *g = (nccl_group *)group;
    if (g->comm)
        g->ncclCommDestroy(g->comm);
    free(g);
}

/* A network that fails leaves the kernels waiting, and is reported only here. */
static latens_status poll_errors(lt_group *group, latens_error *error) {
    nccl_group *g = (nccl_group *)group;
    ncclResult_t state = ncclSuccess, result = g->ncclCommGetAsyncError(g->comm, &state);
    result = result == ncclSuccess ? state : result;
    if (result == ncclSuccess || result == ncclInProgress)
        return LATENS_OK;
    return LT_FAIL(error, LATENS_DEVICE, "NCCL failed: %s", g->ncclGetErrorString(result));
}

static latens_status introduce(lt_group *hosts, nccl_group *self, latens_error *error) {
    ncclUniqueId id = {0};
    if (hosts->rank == 0)
        CALL(self, ncclGetUniqueId, &id);
    else
        hosts->ops->receive(hosts, 0, &id, sizeof id);
    for (int peer = 1; hosts->rank == 0 && peer < hosts->size; peer++)
        hosts->ops->send(hosts, peer, &id, sizeof id);
    LT_TRY(lt_group_check(hosts, error));
    CALL(self, ncclCommInitRank, &g->comm, hosts->size, id, hosts->rank);
    return lt_group_check(&self->base, error);
}

/* NCCL connects two ranks when they first talk. */
static latens_status connect_all(lt_group *group, lt_device *device, latens_error *error) {
    size_t part = LT_MIB / 16, bytes = part * (size_t)group->size;
    char *buffers = device->ops->allocate(device, 2 * bytes);
    if (!buffers)
        return LT_FAIL(error, LATENS_NO_MEMORY, "%s is out of memory", device->name);
    device->ops->fill(device, buffers, 0, bytes);
    all_gather(group, buffers, buffers + bytes, part);
    all_to_all(group, buffers, buffers + bytes, part);
    latens_status status = device->ops->synchronize(device, error);
    device->ops->release(device, buffers, 2 * bytes);
    return status == LATENS_OK ? lt_group_check(group, error) : status;
}

latens_status lt_nccl_group_open(lt_group *hosts, lt_device *device, lt_group **group, latens_error *error) {
    static const lt_group_ops ops = {.all_gather = all_gather,
                                     .all_to_all = all_to_all,
                                     .send = send_to,
                                     .receive = receive_from,
                                     .destroy = destroy,
                                     .poll = poll_errors,
                                     .all_gather_rows = all_gather_rows,
                                     .reduce_scatter_rows = reduce_scatter_rows,
                                     .register_buffer = register_buffer,
                                     .unregister_buffer = unregister_buffer};
    nccl_group *self = malloc(sizeof *self);
    if (!self)
        return LT_FAIL_MEMORY(error);
    *self = (nccl_group){
        .base = {.ops = &ops, .rank = hosts->rank, .size = hosts->size, .device = device, .hosts = hosts},
        .stream = lt_cuda(device)->stream};
    *group = &self->base;
    LT_TRY(load(self, error));
    LT_TRY(introduce(hosts, self, error));
    return connect_all(*group, device, error);
}

#endif
