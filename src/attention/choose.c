#include "attention/attention.h"

latens_status lt_attention_choose(const lt_device *device, const char *name, const lt_attention_layer *layer,
                                  lt_dtype dtype, lt_paged_rows cache, const lt_attention_backend **backend,
                                  latens_error *error) {
    const lt_attention_backend *fastest_first[] = {
#ifdef LATENS_WITH_CUDA
        lt_hopper_attention(),
        lt_cuda_attention(),
#endif
        lt_cpu_attention(),
        lt_reference_attention(),
    };
    lt_attention_needs needs = {.shape = layer->shape,
                                .nope_dim = layer->up.nope_dim,
                                .expanded_value_dim = layer->up.value_dim,
                                .dtype = dtype,
                                .cache_dtype = cache.dtype,
                                .page_size = cache.page_size,
                                .cache_format = cache.format,
                                .sparse = layer->sparse,
                                .window = layer->options.window > 0,
                                .soft_cap = layer->options.soft_cap > 0,
                                .alibi = layer->options.slopes != NULL};
    if (needs.sparse && (needs.window || needs.soft_cap || needs.alibi))
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "sparse attention takes no sliding window, soft cap or ALiBi");
    const char *reason = "this build has no CUDA support";
    for (size_t i = 0; i < LT_COUNT(fastest_first); i++) {
        *backend = fastest_first[i];
        /* The definition is far too slow to fall back on unasked. */
        if (name ? strcmp(name, (*backend)->name) != 0 : *backend == lt_reference_attention())
            continue;
        const char *refusal = (*backend)->refusal(device, &needs);
        if (!refusal)
            return LATENS_OK;
        if (name || (*backend == lt_cpu_attention()) == (device->kind == LT_DEVICE_CPU))
            reason = refusal;
    }
    if (!name)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "no attention back end serves this model on %s: %s",
                       device->name, reason);
    return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "attention-backend",
                         "the attention back end '%s' cannot be used: %s; try 'auto'", name, reason);
}
