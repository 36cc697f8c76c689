/* Each layer's cache starts with its first experts, and then follows their recent use. Uploads are queued
 * between steps on the steps' own stream, so no step sees a slot change. */
#include "model/offload/parts.h"

/* Counts are halved when their mean reaches MEAN_USES. An upload costs as much as a few uses on the host, so
 * a newcomer needs twice the count of the expert that it replaces, and MARGIN more; chance seldom gives that.
 */
enum { MEAN_USES = 64, MARGIN = 8 };

static size_t table_bytes(const lt_feed_forward_args *experts) {
    return (size_t)experts->expert_count * sizeof(int32_t);
}

size_t lt_expert_cache_overhead(const lt_feed_forward_args *experts) {
    return lt_device_align(table_bytes(experts)) + lt_placed_mlp_bytes(experts->experts, 0) +
           LT_DEVICE_ALIGNMENT;
}

static void upload_table(const lt_offloaded_layer *layer) {
    lt_device *device = layer->offload->device;
    device->ops->upload(device, layer->cache.device_slots, layer->cache.slots, table_bytes(&layer->experts));
}

bool lt_expert_cache_init(lt_offloaded_layer *layer, lt_exec *memory) {
    lt_offload *offload = layer->offload;
    const lt_offload_sizes *sizes = &offload->config.sizes;
    const lt_mlp *experts = layer->experts.experts;
    int count = layer->experts.expert_count;
    lt_expert_cache *cache = &layer->cache;
    cache->slot_count =
        (int)(LT_MIN(sizes->cache_bytes, sizes->host_bytes) * (uint64_t)count / sizes->host_bytes);
    cache->mlps = lt_arena_alloc(&offload->arena, (size_t)cache->slot_count + 1, sizeof *cache->mlps);
    cache->slots = lt_arena_alloc(&offload->arena, (size_t)count, sizeof *cache->slots);
    cache->uses = lt_arena_alloc(&offload->arena, (size_t)count, sizeof *cache->uses);
    if (!cache->mlps || !cache->slots || !cache->uses)
        return false;
    cache->device_slots = lt_scratch_take(memory, table_bytes(&layer->experts));
    lt_place_mlps(experts, cache->slot_count,
                  lt_scratch_take(memory, lt_placed_mlp_bytes(experts, cache->slot_count)), cache->mlps);
    for (int e = 0; e < count; e++)
        cache->slots[e] = e < cache->slot_count ? e : -1;
    lt_upload_mlps(offload->device, cache->mlps, experts, cache->slot_count);
    lt_tile_copies(offload, cache->mlps, cache->slot_count);
    upload_table(layer);
    return true;
}

static unsigned uses_of(const lt_expert_cache *cache, int expert) {
    return atomic_load_explicit(&cache->uses[expert], memory_order_relaxed);
}

/* A call reads an expert once however many tokens visit it, so it counts once. */
void lt_expert_cache_count(const lt_offloaded_layer *layer, const int32_t *ids, int count) {
    const lt_expert_cache *cache = &layer->cache;
    int experts = layer->experts.expert_count;
    bool is_used[LT_MAX_EXPERTS + 1] = {0};
    for (int i = 0; i < count; i++)
        is_used[ids[i] < 0 ? ~ids[i] : ids[i]] = true;
    unsigned total = 0;
    for (int e = 0; e < experts; e++)
        total += uses_of(cache, e);
    bool halves = total >= (unsigned)experts * MEAN_USES;
    for (int e = 0; e < experts; e++)
        atomic_store_explicit(&cache->uses[e], (uses_of(cache, e) >> halves) + is_used[e],
                              memory_order_relaxed);
}

bool lt_expert_cache_update(const lt_offloaded_layer *layer) {
    const lt_expert_cache *cache = &layer->cache;
    int newcomer = -1, victim = -1;
    for (int e = 0; e < layer->experts.expert_count; e++) {
        if (cache->slots[e] < 0 && (newcomer < 0 || uses_of(cache, e) > uses_of(cache, newcomer)))
            newcomer = e;
        if (cache->slots[e] >= 0 && (victim < 0 || uses_of(cache, e) < uses_of(cache, victim)))
            victim = e;
    }
    if (newcomer < 0 || victim < 0 || uses_of(cache, newcomer) < 2 * uses_of(cache, victim) + MARGIN)
        return false;
    int slot = cache->slots[newcomer] = cache->slots[victim];
    cache->slots[victim] = -1;
    lt_upload_mlps(layer->offload->device, &cache->mlps[slot], &layer->experts.experts[newcomer], 1);
    lt_tile_copies(layer->offload, &cache->mlps[slot], 1);
    upload_table(layer);
    return true;
}
