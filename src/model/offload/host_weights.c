#include "model/offload/host_weights.h"

latens_status lt_begin_offloading(lt_model_offload *offload, int threads, const lt_loader *loader,
                                  latens_error *error) {
    lt_offload_config config = {.sizes = offload->counted,
                                .dtype = loader->target.dtype,
                                .threads = threads,
                                .max_tokens = offload->max_tokens};
    *offload = (lt_model_offload){.counted.cache_bytes = config.sizes.cache_bytes};
    if (!config.sizes.host_bytes)
        return LATENS_OK;
    LT_TRY(lt_offload_create(loader->device, &config, &offload->running, error));
    lt_device *host = offload->device = lt_offload_host(offload->running);
    offload->tensors.memory = lt_offload_memory(offload->running);
    offload->scales.memory = offload->tensors.memory + config.sizes.tensor_bytes;
    offload->band =
        (lt_region){.memory = host->ops->allocate(host, loader->band.bytes), .bytes = loader->band.bytes};
    return offload->band.memory ? lt_upload_queue_create(host, loader->weights, &offload->uploads, error)
                                : LT_FAIL_MEMORY(error);
}

latens_status lt_end_offloading(lt_model_offload *offload, const lt_loader *loader, latens_status status,
                                latens_error *error) {
    if (!offload->device)
        return status;
    lt_upload_queue_destroy(offload->uploads);
    offload->device->ops->release(offload->device, offload->band.memory, offload->band.bytes);
    return status == LATENS_OK ? lt_offload_start(offload->running, loader->observer, error) : status;
}
