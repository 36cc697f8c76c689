/* The back end for sm_90. The portable kernels serve the calls that its own do not take. */
#include "kernels/cuda/attention.h"
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/sm90/attention.h"

static const char *refusal(const lt_device *device, const lt_attention_needs *needs) {
    const lt_attention_shape &shape = needs->shape;
    if (device->kind != LT_DEVICE_CUDA || device->compute_capability != 90)
        return "it needs a GPU of compute capability 9.0";
    if (needs->dtype != LT_BF16 || needs->cache_dtype == LT_F32)
        return "it needs bfloat16 activations and a bfloat16 or FP8 cache";
    if (shape.kv_heads != 1 || shape.value_offset != 0 || shape.value_dim != 512 || shape.key_dim != 576)
        return "it needs latent attention with a latent of 512 and 64 rotated columns";
    if (needs->window || needs->soft_cap || needs->alibi)
        return "it has no sliding window, soft cap or ALiBi";
    return needs->page_size < 16 && !needs->sparse ? "it needs pages of 16 tokens or more" : NULL;
}

/* The kernel plans in 32 bits. It counts tiles of 64 keys for each 64 heads, with some padding. */
static bool plan_fits(const lt_attend_paged_args *args) {
    double blocks = (double)args->batch.tokens * args->shape.heads / 64 + args->batch.sequences;
    double tiles = (double)args->batch.table_stride * args->cache.page_size / 64 + 8;
    return blocks * tiles < 1 << 30;
}

static void attend_paged(lt_exec exec, const lt_attend_paged_args *args) {
    if (args->cache.format == LT_ROWS_PLAIN && args->scale > 0 && lt_rows_aligned(args->queries) &&
        lt_rows_aligned(args->output) && plan_fits(args))
        lt_hopper_attend_paged(exec, args);
    else
        lt_cuda_attend_paged(exec, args);
}

static void attend_expanded(lt_exec exec, const lt_attend_expanded_args *args) {
    if (args->nope_dim == 128 && args->rope_dim == 64 && args->value_dim == 128 && args->scale > 0 &&
        lt_rows_aligned(args->queries) && lt_rows_aligned(args->keys_values) &&
        lt_rows_aligned(args->rope_keys) && lt_rows_aligned(args->output))
        lt_hopper_attend_expanded(exec, args);
    else
        lt_cuda_attend_expanded(exec, args);
}

static void attend_sparse(lt_exec exec, const lt_attend_sparse_args *args) {
    if (args->scale > 0 && lt_rows_aligned(args->queries) && lt_rows_aligned(args->output))
        lt_hopper_attend_sparse(exec, args);
    else
        lt_cuda_attend_sparse(exec, args);
}

const lt_attention_backend *lt_hopper_attention(void) {
    static const lt_attention_backend backend = {"hopper",        refusal,       attend_paged, lt_cuda_gather,
                                                 attend_expanded, lt_cuda_merge, attend_sparse};
    return &backend;
}
