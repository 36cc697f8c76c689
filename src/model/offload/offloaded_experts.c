#include "device/cpu/cpu_device.h"
#include "model/offload/parts.h"

#include <stdlib.h>

/* Each step waits for its uploads into the caches, so it gets only a few. */
enum { CACHE_UPLOADS_PER_STEP = 8 };

static const size_t SLOT_ID_BYTES = sizeof(int32_t) * LT_MAX_HOST_TOKENS * LT_MAX_CHOSEN_EXPERTS;
static const size_t TILING_BYTES = 16 * LT_MIB;

void lt_offload_count_layer(lt_offload_sizes *sizes, const lt_feed_forward_args *experts, bool on_host) {
    uint64_t bytes = (uint64_t)experts->expert_count * lt_mlp_bytes(experts->experts);
    size_t chunk_bytes =
        LT_MAX(sizes->chunk_bytes, lt_placed_mlp_bytes(experts->experts, lt_chunk_experts(experts)));
    sizes->buffer_bytes += (sizes->routed_bytes ? 0 : SLOT_ID_BYTES + TILING_BYTES) +
                           lt_expert_cache_overhead(experts) +
                           LT_STREAM_BUFFERS * (chunk_bytes - sizes->chunk_bytes);
    sizes->chunk_bytes = chunk_bytes;
    sizes->routed_bytes += bytes;
    sizes->host_bytes += on_host ? bytes : 0;
}

static size_t host_memory_bytes(const lt_offload *offload) {
    return offload->config.sizes.tensor_bytes + offload->config.sizes.scale_bytes;
}

static const size_t HUGE_PAGE_BYTES = 2 * LT_MIB;

/* The system clears a huge page on the thread that touches it first. A loader's threads share few pages. */
static void touch_page(const void *memory, int page, int thread) {
    (void)thread;
    ((char *)memory)[(size_t)page * HUGE_PAGE_BYTES] = 0;
}

/* The host's allocations succeed beyond what is free, and the system would end the process as they fill. */
static latens_status allocate_on_host(lt_offload *offload, latens_error *error) {
    lt_device *host = offload->host;
    size_t bytes = host_memory_bytes(offload);
    uint64_t free_bytes, total;
    host->ops->memory(host, &free_bytes, &total);
    offload->host_memory = bytes <= free_bytes ? host->ops->allocate(host, bytes) : NULL;
    if (offload->host_memory) {
        lt_cpu_run(host, (int)(bytes / HUGE_PAGE_BYTES), touch_page, offload->host_memory);
        return LATENS_OK;
    }
    return LT_FAIL_PARAM(
        error, LATENS_NO_MEMORY, "cpu-offload-gb",
        "--cpu-offload-gb puts %.2f GiB of experts in host memory, where only %.2f of %.2f GiB are "
        "free; lower it, or choose a narrower --quantization",
        (double)bytes / LT_GIB, (double)free_bytes / LT_GIB, (double)total / LT_GIB);
}

latens_status lt_offload_create(lt_device *device, const lt_offload_config *config, lt_offload **offload,
                                latens_error *error) {
    lt_offload *made = *offload = calloc(1, sizeof *made);
    if (!made)
        return LT_FAIL_MEMORY(error);
    made->config = *config;
    made->device = device;
    LT_TRY(lt_cpu_device_create(config->threads, &made->host, error));
    LT_TRY(allocate_on_host(made, error));
    for (int i = 0; i < LT_STREAM_BUFFERS; i++) {
        made->stream.buffers[i].filled = device->ops->create_event(device);
        made->stream.buffers[i].released = device->ops->create_event(device);
        if (!made->stream.buffers[i].filled || !made->stream.buffers[i].released)
            return LT_FAIL_MEMORY(error);
    }
    made->device_memory = device->ops->allocate(device, lt_offload_device_bytes(&config->sizes));
    return made->device_memory ? LATENS_OK
                               : LT_FAIL(error, LATENS_NO_MEMORY,
                                         "%s has no room for the buffers of --cpu-offload-gb", device->name);
}

/* The worker outlives all queued work, which may be waiting for it. */
void lt_offload_destroy(lt_offload *offload) {
    if (!offload)
        return;
    lt_device *device = offload->device, *host = offload->host;
    device->ops->synchronize(device, NULL);
    for (int i = 0; i < LT_STREAM_BUFFERS && offload->stream.buffers[i].filled; i++) {
        device->ops->wait(device, offload->stream.buffers[i].filled, NULL);
        device->ops->destroy_event(device, offload->stream.buffers[i].filled);
        device->ops->destroy_event(device, offload->stream.buffers[i].released);
    }
    lt_host_worker_free(offload);
    device->ops->release(device, offload->device_memory, lt_offload_device_bytes(&offload->config.sizes));
    if (offload->is_pinned)
        lt_device_backend(device)->offload()->unpin(device, offload->host_memory);
    if (host) {
        host->ops->release(host, offload->host_memory, host_memory_bytes(offload));
        host->ops->destroy(host);
    }
    lt_arena_free(&offload->arena);
    free(offload->layers.items);
    free(offload);
}

lt_device *lt_offload_host(const lt_offload *offload) {
    return offload->host;
}

char *lt_offload_memory(const lt_offload *offload) {
    return offload->host_memory;
}

lt_offloaded_layer *lt_offload_add_layer(lt_offload *offload, const lt_feed_forward_args *experts) {
    lt_offloaded_layer *layer = lt_arena_alloc(&offload->arena, 1, sizeof *layer);
    if (layer)
        *layer = (lt_offloaded_layer){
            .offload = offload, .index = (int)offload->layers.count, .experts = *experts};
    return layer && LT_VEC_PUSH(&offload->layers, layer) ? layer : NULL;
}

/* A stream takes every expert once, whatever the tokens. The host's time for an expert grows with its tokens,
 * and is timed at their powers of two until it passes that; cached experts cost it nothing. */
static int find_most_host_tokens(lt_offload *offload) {
    const lt_offloaded_layer *layer = offload->layers.items[0];
    int count = layer->experts.expert_count, capacity = offload->worker.capacity;
    double tokens_per_visit = (double)LT_MAX(layer->experts.router_experts, count) / layer->experts.chosen;
    double limit = lt_time_streamed_experts(offload) * count / LT_MAX(count - layer->cache.slot_count, 1);
    double seconds_before = 0;
    for (int before = 0, visits = 1, trial = 0; before * tokens_per_visit < capacity;
         before = visits, visits *= 2) {
        double seconds = INFINITY;
        for (int i = 0; i < 3; i++)
            seconds = fmin(seconds, lt_time_host_experts(offload, LT_MIN(visits, capacity), trial++));
        if (seconds > limit) {
            double even = before + (visits - before) * (limit - seconds_before) / (seconds - seconds_before);
            return (int)LT_MIN(even * tokens_per_visit, capacity);
        }
        seconds_before = seconds;
    }
    return capacity;
}

latens_status lt_offload_start(lt_offload *offload, const latens_observer *observer, latens_error *error) {
    lt_device *device = offload->device;
    const lt_offload_sizes *sizes = &offload->config.sizes;
    offload->is_pinned =
        lt_device_backend(device)->offload()->pin(device, offload->host_memory, host_memory_bytes(offload));
    if (!offload->is_pinned)
        lt_log(observer, LATENS_LOG_WARNING,
               "the experts in host memory cannot be pinned, so long prompts are slower");
    lt_exec memory = {.scratch = offload->device_memory, .scratch_bytes = lt_offload_device_bytes(sizes)};
    offload->slot_ids = lt_scratch_take(&memory, SLOT_ID_BYTES);
    offload->tiling = (lt_exec){
        .device = device, .scratch = lt_scratch_take(&memory, TILING_BYTES), .scratch_bytes = TILING_BYTES};
    for (int i = 0; i < LT_STREAM_BUFFERS; i++)
        offload->stream.buffers[i].memory = lt_scratch_take(&memory, sizes->chunk_bytes);
    for (size_t i = 0; i < offload->layers.count; i++)
        if (!lt_expert_cache_init(offload->layers.items[i], &memory))
            return LT_FAIL_MEMORY(error);
    LT_TRY(lt_host_worker_allocate(offload, error));
    LT_TRY(device->ops->synchronize(device, error));
    int most = find_most_host_tokens(offload);
    offload->most_host_tokens = LT_MAX(most, LT_OFFLOAD_GRAPH_TOKENS);
    lt_log(observer, LATENS_LOG_INFO,
           "the experts of %zu layers take %.2f GiB of host memory; %d threads compute them for steps of up "
           "to %d tokens, and longer steps stream them",
           offload->layers.count, (double)sizes->host_bytes / LT_GIB, offload->host->processors,
           offload->most_host_tokens);
    LT_TRY(device->ops->check(device, error));
    device->sleeps_in_waits = true;
    return lt_host_worker_start(offload, error);
}

void lt_offload_begin_step(lt_offload *offload) {
    lt_host_worker_wake(&offload->worker);
    size_t count = offload->config.sizes.cache_bytes ? offload->layers.count : 0;
    for (size_t i = 0, uploads = 0; i < count && uploads < CACHE_UPLOADS_PER_STEP; i++)
        uploads += lt_expert_cache_update(offload->layers.items[offload->next_cache_turn++ % count]);
}

void lt_run_experts(const lt_kernels *kernels, lt_exec exec, lt_offloaded_layer *layer,
                    const lt_feed_forward_args *args) {
    if (!layer || !args->experts || !args->tokens) {
        kernels->feed_forward(exec, args);
    } else if (layer->cache.slot_count == args->expert_count) {
        lt_feed_forward_args cached = *args;
        cached.experts = layer->cache.mlps;
        kernels->feed_forward(exec, &cached);
    } else if (args->tokens <= layer->offload->most_host_tokens) {
        lt_run_on_host(kernels, exec, layer, args);
    } else {
        lt_run_streamed(kernels, exec, layer, args);
    }
}
