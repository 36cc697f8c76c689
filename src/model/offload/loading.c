#include "model/offload/loading.h"

#include "model/expert_exchange.h"

#define SWAP(type, a, b) \
    do {                 \
        type held = (a); \
        (a) = (b);       \
        (b) = held;      \
    } while (0)

static bool is_on_this_stage(const lt_builder *builder) {
    const lt_model *model = builder->model;
    return lt_model_stage_of(model, builder->layer) == lt_layout_stage(model->settings.layout);
}

static bool goes_to_host(const lt_builder *builder) {
    const lt_model *model = builder->model;
    return !model->settings.drafts_for && is_on_this_stage(builder) &&
           model->offload.counted.host_bytes < model->settings.offload_bytes;
}

static void swap_destinations(lt_loader *loader, lt_model_offload *offload) {
    SWAP(lt_device *, loader->device, offload->device);
    SWAP(lt_upload_queue *, loader->uploads, offload->uploads);
    SWAP(lt_region, loader->band, offload->band);
    SWAP(lt_region, loader->tensors, offload->tensors);
    SWAP(lt_region, loader->scales, offload->scales);
}

void lt_begin_routed_experts(const lt_builder *builder) {
    if (goes_to_host(builder))
        swap_destinations(builder->loader, &builder->model->offload);
}

lt_offloaded_layer *lt_end_routed_experts(const lt_builder *builder, const lt_feed_forward_args *experts) {
    lt_model_offload *offload = &builder->model->offload;
    lt_loader *loader = builder->loader;
    bool on_host = goes_to_host(builder);
    if (on_host) {
        lt_loader_flush(loader);
        swap_destinations(loader, offload);
    }
    if (!lt_loader_ok(loader) || !is_on_this_stage(builder))
        return NULL;
    lt_offload_count_layer(&offload->counted, experts, on_host);
    offload->max_tokens = lt_exchange_rows(&builder->model->settings);
    offload->counted.tensor_bytes = lt_device_align(offload->tensors.bytes);
    offload->counted.scale_bytes = offload->scales.bytes;
    if (!on_host || !offload->running)
        return NULL;
    lt_offloaded_layer *layer = lt_offload_add_layer(offload->running, experts);
    if (!layer)
        (void)LT_FAIL_MEMORY(&loader->failure);
    return layer;
}
