/* A layer's experts cross the bus in chunks, on the device's second stream. Each chunk is one feed_forward
 * call over all tokens. The ring runs ahead into the next layer, so the bus stays busy during its attention.
 */
#include "model/offload/parts.h"

/* A ring of these hides about 20 ms of other work on a PCIe 5 link. */
static const size_t CHUNK_BYTES = 256 * LT_MIB;

int lt_chunk_experts(const lt_feed_forward_args *experts) {
    int64_t most = (int64_t)(CHUNK_BYTES / lt_mlp_bytes(experts->experts));
    return (int)LT_MAX(LT_MIN(most, lt_ceil_div(experts->expert_count, LT_STREAM_BUFFERS)), 1);
}

/* Describes a chunk as it lies in a buffer, in the stream's `mlps`. Returns how many experts it has. */
static int place_chunk(lt_offload *offload, int buffer) {
    lt_expert_stream *stream = &offload->stream;
    lt_expert_chunk chunk = stream->buffers[buffer].chunk;
    const lt_feed_forward_args *experts = &offload->layers.items[chunk.layer]->experts;
    int count = LT_MIN(lt_chunk_experts(experts), experts->expert_count - chunk.first);
    lt_place_mlps(experts->experts, count, stream->buffers[buffer].memory, stream->mlps);
    return count;
}

static void queue_next_chunk(lt_offload *offload) {
    lt_expert_stream *stream = &offload->stream;
    lt_device *device = offload->device;
    const lt_feed_forward_args *experts = &offload->layers.items[stream->next.layer]->experts;
    int buffer = (stream->head + stream->queued++) % LT_STREAM_BUFFERS;
    stream->buffers[buffer].chunk = stream->next;
    int count = place_chunk(offload, buffer);
    device->ops->switch_streams(device);
    device->ops->await(device, stream->buffers[buffer].released);
    lt_upload_mlps(device, stream->mlps, experts->experts + stream->next.first, count);
    device->ops->record(device, stream->buffers[buffer].filled);
    device->ops->switch_streams(device);
    stream->next.first += count;
    if (stream->next.first == experts->expert_count)
        stream->next = (lt_expert_chunk){.layer = stream->next.layer + 1};
}

static void fill_ring(lt_offload *offload) {
    lt_expert_stream *stream = &offload->stream;
    while (stream->queued < LT_STREAM_BUFFERS && (size_t)stream->next.layer < offload->layers.count)
        queue_next_chunk(offload);
}

/* Keeps what has been queued only if it starts with this layer. */
static void seek(lt_expert_stream *stream, int layer) {
    lt_expert_chunk head = stream->buffers[stream->head].chunk;
    if (stream->queued && head.layer == layer && head.first == 0)
        return;
    stream->queued = 0;
    stream->next = (lt_expert_chunk){.layer = layer};
}

void lt_run_streamed(const lt_kernels *kernels, lt_exec exec, const lt_offloaded_layer *layer,
                     const lt_feed_forward_args *args) {
    lt_offload *offload = layer->offload;
    lt_expert_stream *stream = &offload->stream;
    lt_device *device = offload->device;
    seek(stream, layer->index);
    fill_ring(offload);
    lt_feed_forward_args chunk = *args;
    chunk.experts = stream->mlps;
    chunk.router_experts = LT_MAX(args->router_experts, args->expert_count);
    while (chunk.first_expert < args->first_expert + args->expert_count) {
        chunk.expert_count = place_chunk(offload, stream->head);
        device->ops->await(device, stream->buffers[stream->head].filled);
        lt_tile_copies(offload, stream->mlps, chunk.expert_count);
        kernels->feed_forward(exec, &chunk);
        device->ops->record(device, stream->buffers[stream->head].released);
        stream->head = (stream->head + 1) % LT_STREAM_BUFFERS;
        stream->queued--;
        fill_ring(offload);
        chunk.first_expert += chunk.expert_count;
        chunk.shared = (lt_mlp){0};
    }
}

/* Sends the first chunk twice, since the first time also pays for starting the stream. */
double lt_time_streamed_experts(lt_offload *offload) {
    lt_expert_stream *stream = &offload->stream;
    lt_device *device = offload->device;
    double seconds = 0;
    for (int trial = 0; trial < 2; trial++) {
        stream->next = (lt_expert_chunk){0};
        double start = lt_now();
        queue_next_chunk(offload);
        device->ops->wait(device, stream->buffers[stream->head].filled, NULL);
        seconds = lt_now() - start;
        stream->queued = 0;
    }
    return seconds / place_chunk(offload, stream->head);
}
