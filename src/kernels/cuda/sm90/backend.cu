/* The back end for sm_90. The portable kernels serve the calls that its own do not take. */
#include "kernels/cuda/attention.h"
#include "kernels/cuda/common.cuh"

static const char *refusal(const lt_device *device, const lt_attention_needs *needs) {
    const lt_attention_shape &shape = needs->shape;
    if (device->kind != LT_DEVICE_CUDA || device->compute_capability != 90)
        return "it needs a GPU of compute capability 9.0";
    if (needs->dtype != LT_BF16 || needs->cache_dtype != LT_BF16)
        return "it needs bfloat16 activations and a bfloat16 cache";
    if (shape.kv_heads != 1 || shape.value_offset != 0 || shape.value_dim != 512 || shape.key_dim != 576)
        return "it needs latent attention with a latent of 512 and 64 rotated columns";
    return needs->page_size < 16 ? "it needs pages of 16 tokens or more" : NULL;
}

const lt_attention_backend *lt_hopper_attention(void) {
    static const lt_attention_backend backend = {
        "hopper", refusal, lt_cuda_attend_paged, lt_cuda_gather, lt_cuda_attend_expanded, lt_cuda_merge};
    return &backend;
}
