#include "device/cuda/upload.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { LANES = 6, BUFFERS_PER_LANE = 2, BUFFER_BYTES = 2 << 20, SMALLEST_SHARE = 512 << 10 };

/* One thread's buffers, and its share of the transfer in progress. */
typedef struct lane {
    lt_uploader *uploader;
    char *buffers;
    cudaEvent_t sent[BUFFERS_PER_LANE];
    int next_buffer;
    char *to;
    const char *from;
    size_t bytes;
} lane;

struct lt_uploader {
    lt_device *device;
    int ordinal;
    void *pinned;
    lane lanes[LANES];
};

lt_uploader *lt_uploader_create(lt_device *device, int ordinal) {
    lt_uploader *uploader = calloc(1, sizeof *uploader);
    if (!uploader)
        return NULL;
    uploader->device = device;
    uploader->ordinal = ordinal;
    size_t lane_bytes = (size_t)BUFFERS_PER_LANE * BUFFER_BYTES;
    bool ready = cudaMallocHost(&uploader->pinned, LANES * lane_bytes) == cudaSuccess;
    for (int i = 0; ready && i < LANES; i++) {
        lane *own = &uploader->lanes[i];
        own->uploader = uploader;
        own->buffers = (char *)uploader->pinned + (size_t)i * lane_bytes;
        for (int b = 0; ready && b < BUFFERS_PER_LANE; b++)
            ready = cudaEventCreateWithFlags(&own->sent[b], cudaEventDisableTiming) == cudaSuccess;
    }
    if (ready)
        return uploader;
    lt_uploader_destroy(uploader);
    return NULL;
}

void lt_uploader_destroy(lt_uploader *uploader) {
    if (!uploader)
        return;
    for (int i = 0; i < LANES; i++)
        for (int b = 0; b < BUFFERS_PER_LANE; b++)
            if (uploader->lanes[i].sent[b])
                cudaEventDestroy(uploader->lanes[i].sent[b]);
    cudaFreeHost(uploader->pinned);
    free(uploader);
}

static void *send_share(void *argument) {
    lane *own = argument;
    lt_device *device = own->uploader->device;
    cudaStream_t stream = lt_cuda(device)->stream;
    lt_cuda_note(device, cudaSetDevice(own->uploader->ordinal), "an upload");
    for (size_t done = 0; done < own->bytes; done += BUFFER_BYTES) {
        size_t bytes = LT_MIN(own->bytes - done, BUFFER_BYTES);
        char *buffer = own->buffers + (size_t)own->next_buffer * BUFFER_BYTES;
        cudaEvent_t sent = own->sent[own->next_buffer];
        own->next_buffer = (own->next_buffer + 1) % BUFFERS_PER_LANE;
        if (!lt_cuda_note(device, cudaEventSynchronize(sent), "an upload"))
            break;
        memcpy(buffer, own->from + done, bytes);
        lt_cuda_note(device, cudaMemcpyAsync(own->to + done, buffer, bytes, cudaMemcpyHostToDevice, stream),
                     "an upload");
        lt_cuda_note(device, cudaEventRecord(sent, stream), "an upload");
    }
    return NULL;
}

void lt_uploader_send(lt_uploader *uploader, void *to, const void *from, size_t bytes) {
    size_t share = (size_t)LT_MAX(lt_round_up(lt_ceil_div((int64_t)bytes, LANES), 4096), SMALLEST_SHARE);
    pthread_t threads[LANES];
    int started = 0;
    lane *own = uploader->lanes;
    for (size_t first = 0; first < bytes; first += share, own++) {
        own->to = (char *)to + first;
        own->from = (const char *)from + first;
        own->bytes = LT_MIN(share, bytes - first);
        bool last = first + share >= bytes;
        if (!last && pthread_create(&threads[started], NULL, send_share, own) == 0)
            started++;
        else
            send_share(own);
    }
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
}
