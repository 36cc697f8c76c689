#include "kernels/backend.h"

static const lt_backend *(*const BACKENDS[])(void) = {
    [LT_DEVICE_CPU] = lt_cpu_backend, [LT_DEVICE_CUDA] = lt_cuda_backend};

const lt_backend *lt_device_backend(const lt_device *device) {
    return BACKENDS[device->kind]();
}

const lt_backend *lt_target_backend(lt_target target) {
    return BACKENDS[target.kind]();
}

lt_target lt_target_of(const lt_device *device, lt_dtype dtype) {
    const lt_backend *backend = device ? lt_device_backend(device) : lt_cuda_backend();
    return (lt_target){.kind = backend->kind,
                       .threads = device ? device->processors : 0,
                       .dtype = backend->has_bf16_activations ? dtype : LT_F32};
}

const lt_attention_backend *lt_attention_backend_named(const char *name) {
    for (size_t kind = 0; kind < LT_COUNT(BACKENDS); kind++) {
        const lt_backend *backend = BACKENDS[kind]();
        for (int i = 0; backend->attention[i]; i++)
            if (strcmp(name, backend->attention[i]()->name) == 0)
                return backend->attention[i]();
    }
    return strcmp(name, lt_reference_attention()->name) == 0 ? lt_reference_attention() : NULL;
}
