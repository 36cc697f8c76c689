#include "device/cuda/upload.h"

#include "base/thread_pool.h"

#include <stdlib.h>
#include <string.h>

enum { THREADS = 8, BUFFERS_PER_THREAD = 2, BUFFERS = THREADS * BUFFERS_PER_THREAD, BUFFER_BYTES = 1 << 20 };

struct lt_uploader {
    lt_device *device;
    lt_thread_pool *pool;
    void *pinned; /* [BUFFERS][BUFFER_BYTES] */
    cudaEvent_t sent[BUFFERS];
    unsigned turns[THREADS]; /* pieces that each thread has sent */
};

lt_uploader *lt_uploader_create(lt_device *device) {
    lt_uploader *uploader = calloc(1, sizeof *uploader);
    if (!uploader)
        return NULL;
    uploader->device = device;
    bool ready = lt_thread_pool_create(THREADS, &uploader->pool, NULL) == LATENS_OK &&
                 cudaMallocHost(&uploader->pinned, (size_t)BUFFERS * BUFFER_BYTES) == cudaSuccess;
    for (int i = 0; ready && i < BUFFERS; i++)
        ready = cudaEventCreateWithFlags(&uploader->sent[i], cudaEventDisableTiming) == cudaSuccess;
    if (ready)
        return uploader;
    lt_uploader_destroy(uploader);
    return NULL;
}

void lt_uploader_destroy(lt_uploader *uploader) {
    if (!uploader)
        return;
    for (int i = 0; i < BUFFERS; i++)
        if (uploader->sent[i])
            cudaEventDestroy(uploader->sent[i]);
    cudaFreeHost(uploader->pinned);
    if (uploader->pool)
        lt_thread_pool_destroy(uploader->pool);
    free(uploader);
}

typedef struct transfer {
    lt_uploader *uploader;
    char *to;
    const char *from;
    size_t bytes;
} transfer;

static void send_piece(const void *job, int piece, int thread) {
    const transfer *whole = job;
    lt_uploader *uploader = whole->uploader;
    lt_device *device = uploader->device;
    cudaStream_t stream = lt_cuda(device)->stream;
    size_t first = (size_t)piece * BUFFER_BYTES, bytes = LT_MIN(whole->bytes - first, BUFFER_BYTES);
    if (uploader->turns[thread] == 0)
        device->ops->attach_thread(device);
    size_t own = (size_t)thread * BUFFERS_PER_THREAD + uploader->turns[thread]++ % BUFFERS_PER_THREAD;
    if (!lt_cuda_note(device, cudaEventSynchronize(uploader->sent[own]), "an upload"))
        return;
    void *buffer = memcpy((char *)uploader->pinned + own * BUFFER_BYTES, whole->from + first, bytes);
    lt_cuda_note(device, cudaMemcpyAsync(whole->to + first, buffer, bytes, cudaMemcpyHostToDevice, stream),
                 "an upload");
    lt_cuda_note(device, cudaEventRecord(uploader->sent[own], stream), "an upload");
}

void lt_uploader_send(lt_uploader *uploader, void *to, const void *from, size_t bytes) {
    lt_thread_pool_run(uploader->pool, (int)lt_ceil_div((int64_t)bytes, BUFFER_BYTES), send_piece,
                       &(transfer){uploader, to, from, bytes});
}
