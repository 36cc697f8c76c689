#include "attention/attention.h"

static latens_status choose_by_name(const lt_device *device, const char *name,
                                    const lt_attention_needs *needs, const lt_attention_backend **backend,
                                    latens_error *error) {
    *backend = lt_attention_backend_named(name);
    const char *reason = *backend ? (*backend)->refusal(device, needs) : "this build has no CUDA support";
    if (reason)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "attention-backend",
                             "the attention back end '%s' cannot be used: %s; try 'auto'", name, reason);
    return LATENS_OK;
}

static lt_attention_needs needs_of(const lt_attention_layer *layer, lt_dtype dtype, lt_paged_rows cache) {
    return (lt_attention_needs){.shape = layer->shape,
                                .nope_dim = layer->up.nope_dim,
                                .expanded_value_dim = layer->up.value_dim,
                                .dtype = dtype,
                                .cache_dtype = cache.dtype,
                                .page_size = cache.page_size,
                                .cache_format = cache.format,
                                .sparse = layer->sparse,
                                .window = layer->options.window > 0,
                                .soft_cap = layer->options.soft_cap > 0,
                                .alibi = layer->options.slopes != NULL,
                                .joint = layer->joint};
}

const char *lt_attention_stand_in(const lt_device *device, const lt_attention_layer *layer, lt_dtype dtype,
                                  lt_paged_rows cache) {
    lt_attention_needs needs = needs_of(layer, dtype, cache);
    const lt_attention_backend *fastest = lt_device_backend(device)->attention[0]();
    const char *refusal = fastest->refusal(device, &needs);
    return refusal ? refusal : fastest->stand_in ? fastest->stand_in(&needs) : NULL;
}

latens_status lt_attention_choose(const lt_device *device, const char *name, const lt_attention_layer *layer,
                                  lt_dtype dtype, lt_paged_rows cache, const lt_attention_backend **backend,
                                  latens_error *error) {
    lt_attention_needs needs = needs_of(layer, dtype, cache);
    if (needs.sparse && (needs.window || needs.soft_cap || needs.alibi))
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "sparse attention takes no sliding window, soft cap or ALiBi");
    if (name)
        return choose_by_name(device, name, &needs, backend, error);
    /* The reference back end is not among these: it is far too slow to fall back on unasked. */
    const lt_backend *own = lt_device_backend(device);
    const char *reason = NULL;
    for (int i = 0; own->attention[i]; i++) {
        *backend = own->attention[i]();
        reason = (*backend)->refusal(device, &needs);
        if (!reason)
            return LATENS_OK;
    }
    return LT_FAIL(error, LATENS_UNSUPPORTED, "no attention back end serves this model on %s: %s",
                   device->name, reason);
}
