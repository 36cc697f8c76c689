#include "device/cuda/cuda_device.h"

#include "device/caller_device.h"
#include "device/cuda/blas.h"
#include "device/cuda/clusters.h"
#include "device/cuda/mailboxes.h"
#include "device/cuda/preload.h"

#include <cudaTypedefs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum { OLDEST_CAPABILITY = 80 };

/* What LATENS_PORTABLE_CUDA makes of any GPU: the most limited card that Latens supports. */
enum { PORTABLE_CAPABILITY = 86, PORTABLE_SHARED_BYTES = 99 << 10 };

typedef struct gpu {
    lt_cuda_device cuda;
    int ordinal;
    int shared_percent;        /* of a multiprocessor's shared memory that kernels may use; 0 for all */
    cudaStream_t other_stream; /* made when it is first wanted */
    int host_ordinal;          /* of the GPU that was current when a caller's device entered */
    int clusters_at_once[LT_MAX_CLUSTER_BLOCKS]; /* by size, from 1; 0 until it is known */
    PFN_cuTensorMapEncodeTiled_v12000 encode_tensor_map;
    pthread_mutex_t failure_lock;
    latens_error failure;
} gpu;

static gpu *gpu_of(lt_device *device) {
    return (gpu *)device;
}

static cudaStream_t stream_of(lt_device *device) {
    return lt_cuda(device)->stream;
}

/* Failures. */

void lt_cuda_fail(lt_device *device, const char *what, const char *reason) {
    gpu *self = gpu_of(device);
    pthread_mutex_lock(&self->failure_lock);
    if (self->failure.status == LATENS_OK)
        lt_error_set(&self->failure, LATENS_DEVICE, "", "%s failed on the GPU: %s", what, reason);
    pthread_mutex_unlock(&self->failure_lock);
}

bool lt_cuda_note(lt_device *device, cudaError_t result, const char *what) {
    if (result == cudaErrorNoKernelImageForDevice)
        lt_cuda_fail(device, what,
                     "this build has no code for the card; build it here, or with "
                     "-DLATENS_CUDA_ARCHITECTURES=all");
    else if (result != cudaSuccess)
        lt_cuda_fail(device, what, cudaGetErrorString(result));
    return result == cudaSuccess;
}

static latens_status check(lt_device *device, latens_error *error) {
    gpu *self = gpu_of(device);
    pthread_mutex_lock(&self->failure_lock);
    latens_status status = self->failure.status;
    if (status != LATENS_OK && error)
        *error = self->failure;
    pthread_mutex_unlock(&self->failure_lock);
    return status;
}

static latens_status synchronize(lt_device *device, latens_error *error) {
    lt_cuda_note(device, cudaStreamSynchronize(stream_of(device)), "queued work");
    return check(device, error);
}

/* Memory. */

static void memory(lt_device *device, uint64_t *free_bytes, uint64_t *total_bytes) {
    size_t available = 0, total = 0;
    lt_cuda_note(device, cudaMemGetInfo(&available, &total), "measuring free memory");
    *free_bytes = available;
    *total_bytes = total;
}

/* Running out of memory is the caller's to handle, and does not fail the device. */
static void *allocated(lt_device *device, cudaError_t result, void *pointer) {
    if (result != cudaErrorMemoryAllocation)
        lt_cuda_note(device, result, "an allocation");
    return result == cudaSuccess ? pointer : NULL;
}

static void *allocate(lt_device *device, size_t bytes) {
    void *pointer = NULL;
    cudaError_t result = cudaMalloc(&pointer, LT_MAX(bytes, 1));
    return allocated(device, result, pointer);
}

static void release(lt_device *device, void *pointer, size_t bytes) {
    (void)bytes;
    if (pointer)
        lt_cuda_note(device, cudaFree(pointer), "releasing memory");
}

static void *allocate_staging(lt_device *device, size_t bytes) {
    void *pointer = NULL;
    cudaError_t result = cudaMallocHost(&pointer, LT_MAX(bytes, 1));
    return allocated(device, result, pointer);
}

static void release_staging(lt_device *device, void *pointer, size_t bytes) {
    (void)bytes;
    if (pointer)
        lt_cuda_note(device, cudaFreeHost(pointer), "releasing memory");
}

_Static_assert(sizeof(lt_memory_handle) == sizeof(cudaIpcMemHandle_t), "a handle is CUDA's");

static latens_status mapping_status(cudaError_t result, latens_error *error) {
    return result == cudaSuccess ? LATENS_OK
                                 : LT_FAIL(error, LATENS_UNSUPPORTED, "%s", cudaGetErrorString(result));
}

static latens_status share(lt_device *device, void *pointer, lt_memory_handle *handle, latens_error *error) {
    (void)device;
    return mapping_status(cudaIpcGetMemHandle((cudaIpcMemHandle_t *)handle, pointer), error);
}

static latens_status map(lt_device *device, const lt_memory_handle *handle, void **pointer,
                         latens_error *error) {
    (void)device;
    cudaIpcMemHandle_t own;
    memcpy(&own, handle, sizeof own);
    return mapping_status(cudaIpcOpenMemHandle(pointer, own, cudaIpcMemLazyEnablePeerAccess), error);
}

static void unmap(lt_device *device, void *pointer) {
    lt_cuda_note(device, cudaIpcCloseMemHandle(pointer), "unmapping a peer's memory");
}

/* Transfers. For pageable memory cudaMemcpyAsync returns only when it is done with the host's side. */

static void transfer(lt_device *device, void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (bytes)
        lt_cuda_note(device, cudaMemcpyAsync(to, from, bytes, kind, stream_of(device)), "a transfer");
}

static void upload(lt_device *device, void *to, const void *from, size_t bytes) {
    transfer(device, to, from, bytes, cudaMemcpyHostToDevice);
}

static void download(lt_device *device, void *to, const void *from, size_t bytes) {
    transfer(device, to, from, bytes, cudaMemcpyDeviceToHost);
}

static void copy(lt_device *device, void *to, const void *from, size_t bytes) {
    transfer(device, to, from, bytes, cudaMemcpyDeviceToDevice);
}

static void fill(lt_device *device, void *to, int byte, size_t bytes) {
    if (bytes)
        lt_cuda_note(device, cudaMemsetAsync(to, byte, bytes, stream_of(device)), "filling memory");
}

/* Events. */

static lt_event *create_event(lt_device *device) {
    cudaEvent_t event = NULL;
    unsigned flags = device->sleeps_in_waits ? cudaEventBlockingSync : cudaEventDefault;
    return lt_cuda_note(device, cudaEventCreateWithFlags(&event, flags), "creating an event")
               ? (lt_event *)event
               : NULL;
}

static void destroy_event(lt_device *device, lt_event *event) {
    if (event)
        lt_cuda_note(device, cudaEventDestroy((cudaEvent_t)event), "destroying an event");
}

static void record(lt_device *device, lt_event *event) {
    lt_cuda_note(device, cudaEventRecord((cudaEvent_t)event, stream_of(device)), "recording an event");
}

static latens_status wait_for(lt_device *device, lt_event *event, latens_error *error) {
    lt_cuda_note(device, cudaEventSynchronize((cudaEvent_t)event), "queued work");
    return check(device, error);
}

static double seconds_between(lt_device *device, lt_event *start, lt_event *end) {
    float milliseconds = 0;
    lt_cuda_note(device, cudaEventElapsedTime(&milliseconds, (cudaEvent_t)start, (cudaEvent_t)end), "timing");
    return 1e-3 * milliseconds;
}

/* Transfers come first, so that their few blocks do not wait behind a step's many. */
static void switch_streams(lt_device *device) {
    gpu *self = gpu_of(device);
    cudaStream_t next = self->other_stream;
    if (!next && !lt_cuda_note(device, cudaStreamCreateWithPriority(&next, cudaStreamNonBlocking, -1),
                               "making a stream"))
        return;
    self->other_stream = self->cuda.stream;
    self->cuda.stream = next;
}

static void await(lt_device *device, lt_event *event) {
    lt_cuda_note(device, cudaStreamWaitEvent(stream_of(device), (cudaEvent_t)event, 0), "awaiting an event");
}

/* Graphs. Capture is local to its thread, so that others may wait for events meanwhile. */

static void begin_graph(lt_device *device) {
    lt_cuda_note(device, cudaStreamBeginCapture(stream_of(device), cudaStreamCaptureModeThreadLocal),
                 "capturing a graph");
}

static void destroy_graph(lt_device *device, lt_graph *graph) {
    if (graph)
        lt_cuda_note(device, cudaGraphExecDestroy((cudaGraphExec_t)graph), "destroying a graph");
}

static latens_status end_graph(lt_device *device, lt_graph **graph, latens_error *error) {
    cudaGraph_t captured = NULL;
    cudaGraphExec_t executable = NULL;
    if (lt_cuda_note(device, cudaStreamEndCapture(stream_of(device), &captured), "capturing a graph")) {
        lt_cuda_note(device, cudaGraphInstantiate(&executable, captured, 0), "instantiating a graph");
        cudaGraphDestroy(captured);
    }
    latens_status status = check(device, error);
    if (status != LATENS_OK)
        destroy_graph(device, (lt_graph *)executable);
    *graph = status == LATENS_OK ? (lt_graph *)executable : NULL;
    return status;
}

static void launch_graph(lt_device *device, lt_graph *graph) {
    lt_cuda_note(device, cudaGraphLaunch((cudaGraphExec_t)graph, stream_of(device)), "launching a graph");
}

/* What kernel launchers ask of the device. */

/* The limit is the kernel's in the whole process. Always asking for the most keeps two engines, or two
 * graphs, from lowering it under each other. */
void lt_cuda_allow_shared(lt_device *device, const void *kernel, size_t bytes) {
    struct cudaFuncAttributes attributes;
    if (!lt_cuda_note(device, cudaFuncGetAttributes(&attributes, kernel), "loading a kernel"))
        return;
    int most = lt_cuda(device)->max_shared_bytes - (int)attributes.sharedSizeBytes;
    if (bytes > (size_t)most)
        lt_cuda_fail(device, "launching a kernel", "it needs more shared memory than the card has");
    else if (bytes > (size_t)attributes.maxDynamicSharedSizeBytes)
        lt_cuda_note(device, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
                     "raising a kernel's shared memory");
    int percent = gpu_of(device)->shared_percent;
    if (percent && percent != attributes.preferredShmemCarveout)
        lt_cuda_note(device,
                     cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent),
                     "limiting a kernel's shared memory");
}

int lt_cuda_clusters_at_once(lt_device *device, const void *kernel, int blocks) {
    int *known = &gpu_of(device)->clusters_at_once[blocks - 1];
    if (!*known) {
        cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension,
                                       .val.clusterDim = {(unsigned)blocks, 1, 1}};
        cudaLaunchConfig_t config = {.gridDim = {(unsigned)blocks, 1, 1},
                                     .blockDim = {128, 1, 1},
                                     .dynamicSmemBytes = (size_t)lt_cuda(device)->max_shared_bytes * 3 / 4,
                                     .attrs = &cluster,
                                     .numAttrs = 1};
        lt_cuda_allow_shared(device, kernel, config.dynamicSmemBytes);
        lt_cuda_note(device, cudaOccupancyMaxActiveClusters(known, kernel, &config), "planning clusters");
    }
    return LT_MAX(*known, 1);
}

bool lt_cuda_tensor_map(lt_device *device, const lt_cuda_tensor *tensor, CUtensorMap *map) {
    static const uint32_t steps[5] = {1, 1, 1, 1, 1};
    CUresult result = gpu_of(device)->encode_tensor_map(
        map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, (uint32_t)tensor->rank, (void *)tensor->data, tensor->sizes,
        tensor->stride_bytes, tensor->box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, tensor->swizzle,
        tensor->wide_fetches ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        lt_cuda_fail(device, "describing a tensor", "the driver refused its shape or alignment");
    return result == CUDA_SUCCESS;
}

/* Life cycle. */

static void attach_thread(lt_device *device) {
    lt_cuda_note(device, cudaSetDevice(gpu_of(device)->ordinal), "selecting the device");
}

static void destroy(lt_device *device) {
    gpu *self = gpu_of(device);
    if (self->cuda.stream) {
        cudaStreamSynchronize(self->cuda.stream);
        cudaStreamDestroy(self->cuda.stream);
    }
    if (self->other_stream)
        cudaStreamDestroy(self->other_stream);
    lt_cuda_blas_close(self->cuda.blas);
    if (self->cuda.counters) /* even freeing NULL would start a context */
        cudaFree(self->cuda.counters);
    pthread_mutex_destroy(&self->failure_lock);
    free(self);
}

static void enter(lt_device *device, void *stream, void *counters) {
    gpu *self = gpu_of(device);
    self->cuda.stream = stream;
    self->cuda.counters = counters;
    lt_cuda_note(device, cudaGetDevice(&self->host_ordinal), "selecting the device");
    if (self->host_ordinal != self->ordinal)
        attach_thread(device);
}

static latens_status leave(lt_device *device, latens_error *error) {
    gpu *self = gpu_of(device);
    self->cuda.stream = NULL;
    self->cuda.counters = NULL;
    if (self->host_ordinal != self->ordinal)
        lt_cuda_note(device, cudaSetDevice(self->host_ordinal), "selecting the device");
    latens_status status = check(device, error);
    self->failure.status = LATENS_OK;
    return status;
}

static const lt_device_ops OPS = {
    .destroy = destroy,
    .attach_thread = attach_thread,
    .dedicate_thread = attach_thread,
    .preload = lt_cuda_preload,
    .memory = memory,
    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate_staging,
    .release_staging = release_staging,
    .share = share,
    .map = map,
    .unmap = unmap,
    .upload = upload,
    .download = download,
    .copy = copy,
    .fill = fill,
    .check = check,
    .synchronize = synchronize,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record = record,
    .wait = wait_for,
    .seconds_between = seconds_between,
    .switch_streams = switch_streams,
    .await = await,
    .begin_graph = begin_graph,
    .end_graph = end_graph,
    .launch_graph = launch_graph,
    .destroy_graph = destroy_graph,
    .enter = enter,
    .leave = leave,
};

static latens_status find_gpu(int ordinal, struct cudaDeviceProp *properties, latens_error *error) {
    cudaError_t result = cudaGetDeviceProperties(properties, ordinal);
    if (result == cudaErrorInsufficientDriver)
        return LT_FAIL(error, LATENS_NOT_FOUND, "no NVIDIA driver for CUDA %d or later is installed",
                       CUDART_VERSION / 1000);
    if (result != cudaSuccess)
        return LT_FAIL(error, LATENS_NOT_FOUND, "no usable GPU: %s", cudaGetErrorString(result));
    if (properties->major * 10 + properties->minor < OLDEST_CAPABILITY)
        return LT_FAIL(error, LATENS_NOT_FOUND, "%s is sm_%d%d, and Latens needs sm_%d or later",
                       properties->name, properties->major, properties->minor, OLDEST_CAPABILITY);
    return LATENS_OK;
}

void *lt_cuda_driver_function(const char *name, unsigned version) {
    void *function = NULL;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, NULL);
#else
    (void)version;
    cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, NULL);
#endif
    return function;
}

static latens_status find_driver_functions(gpu *self, latens_error *error) {
    void *encode = lt_cuda_driver_function("cuTensorMapEncodeTiled", 12000);
    if (!encode)
        lt_cuda_fail(&self->cuda.base, "starting", "the driver lacks cuTensorMapEncodeTiled; update it");
    self->encode_tensor_map = (PFN_cuTensorMapEncodeTiled_v12000)encode;
    return check(&self->cuda.base, error);
}

static latens_status start(gpu *self, latens_error *error) {
    lt_device *device = &self->cuda.base;
    size_t counter_bytes = LT_CUDA_COUNTERS * sizeof *self->cuda.counters + sizeof(lt_cuda_mailboxes);
    attach_thread(device);
    lt_cuda_note(device, cudaStreamCreateWithFlags(&self->cuda.stream, cudaStreamNonBlocking), "starting");
    lt_cuda_note(device, cudaMalloc((void **)&self->cuda.counters, counter_bytes), "starting");
    LT_TRY(find_driver_functions(self, error));
    fill(device, self->cuda.counters, 0, counter_bytes);
    self->cuda.blas = lt_cuda_blas_open();
    if (!self->cuda.blas)
        device->warning = "cuBLASLt was not found, so long prompts use slower matrix kernels; install it or "
                          "add its folder to LD_LIBRARY_PATH";
    return synchronize(device, error);
}

int lt_cuda_device_count(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

static latens_status hide_features_if_asked(gpu *self, const struct cudaDeviceProp *properties,
                                            latens_error *error) {
    const char *setting = getenv("LATENS_PORTABLE_CUDA");
    if (!setting || !*setting || strcmp(setting, "0") == 0)
        return LATENS_OK;
    if (strcmp(setting, "1") != 0)
        return LT_FAIL(error, LATENS_INVALID, "LATENS_PORTABLE_CUDA must be 0 or 1");
    lt_device *base = &self->cuda.base;
    snprintf(base->name, sizeof base->name, "%.64s (portable)", properties->name);
    base->compute_capability = LT_MIN(base->compute_capability, PORTABLE_CAPABILITY);
    self->cuda.max_shared_bytes = LT_MIN(self->cuda.max_shared_bytes, PORTABLE_SHARED_BYTES);
    self->shared_percent = 100 * self->cuda.max_shared_bytes / (int)properties->sharedMemPerMultiprocessor;
    return LATENS_OK;
}

static latens_status create(int ordinal, bool caller_device, lt_device **device, latens_error *error) {
    *device = NULL;
    struct cudaDeviceProp properties;
    LT_TRY(find_gpu(ordinal, &properties, error));
    gpu *self = calloc(1, sizeof *self);
    if (!self)
        return LT_FAIL_MEMORY(error);
    pthread_mutex_init(&self->failure_lock, NULL);
    self->ordinal = ordinal;
    lt_device *base = &self->cuda.base;
    base->ops = &OPS;
    base->kind = LT_DEVICE_CUDA;
    snprintf(base->name, sizeof base->name, "%.*s", (int)sizeof base->name - 1, properties.name);
    base->identity = XXH3_64bits(&properties.uuid, sizeof properties.uuid);
    base->processors = properties.multiProcessorCount;
    base->compute_capability = properties.major * 10 + properties.minor;
    self->cuda.max_shared_bytes = (int)properties.sharedMemPerBlockOptin;
    latens_status status = hide_features_if_asked(self, &properties, error);
    if (status == LATENS_OK)
        status = caller_device ? find_driver_functions(self, error) : start(self, error);
    if (status == LATENS_OK)
        *device = base;
    else
        destroy(base);
    return status;
}

latens_status lt_cuda_device_create(int ordinal, lt_device **device, latens_error *error) {
    return create(ordinal, false, device, error);
}

/* Caller's devices. */

_Static_assert(LT_CALLER_DEVICE_COUNTER_BYTES == LT_CUDA_COUNTERS * sizeof(unsigned),
               "a device on the caller's stream has all counters");

latens_status lt_caller_device_create(int ordinal, lt_device **device, latens_error *error) {
    return create(ordinal, true, device, error);
}
