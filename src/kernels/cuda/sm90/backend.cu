/* The back end for sm_90. The portable kernels serve the calls that its own do not take. */
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/short.h"
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/joint.h"
#include "kernels/key_splits.h"

static const char *refusal(const lt_device *device, const lt_attention_needs *needs) {
    const lt_attention_shape &shape = needs->shape;
    if (device->kind != LT_DEVICE_CUDA || device->compute_capability != 90)
        return "it needs a GPU of compute capability 9.0";
    if (needs->dtype != LT_BF16 || needs->cache_dtype == LT_F32)
        return "it needs bfloat16 activations and a bfloat16 or FP8 cache";
    if (needs->joint)
        return shape.key_dim == LT_DS_LATENT ? NULL : "it needs rows of 512 elements";
    bool joins = needs->cache_format == LT_ROWS_PLAIN && shape.key_dim == LT_DS_LATENT;
    if (shape.kv_heads != 1 || shape.value_offset != 0 || shape.value_dim != 512 ||
        (shape.key_dim != 576 && !joins))
        return "it needs latent attention with a latent of 512 and 64 rotated columns";
    if (needs->window || needs->soft_cap || needs->alibi)
        return "it has no sliding window, soft cap or ALiBi";
    return needs->page_size < 16 && !needs->sparse && needs->cache_format == LT_ROWS_PLAIN
               ? "it needs pages of 16 tokens or more"
               : NULL;
}

/* The kernels plan in 32 bits. They count tiles of 64 keys for each 16 heads or more, with some padding. */
static bool plan_fits(int tokens, int sequences, int heads, double keys) {
    return ((double)tokens * heads / 16 + sequences) * (keys / 64 + 8) < INT32_MAX;
}

static bool takes_rows(const lt_paged_rows &cache) {
    return cache.format != LT_ROWS_FP8_SCALED || cache.scale_span == LT_DS_LATENT;
}

/* Args is the argument struct of attend_paged or attend_sparse. */
template <typename Args> static bool takes_absorbed(const Args &args) {
    return args.shape.key_dim == LT_DS_LATENT + LT_DS_ROPE && takes_rows(args.cache) && args.scale > 0 &&
           lt_rows_aligned(args.queries) && lt_rows_aligned(args.output);
}

static void attend_paged(lt_exec exec, const lt_attend_paged_args *args) {
    if (lt_attend_short(exec, *args))
        return;
    const lt_attention_batch &batch = args->batch;
    double keys = (double)batch.table_stride * args->cache.page_size;
    if (exec.device->batch_invariant && args->options.first_rows) /* a sequence is one split of the keys */
        keys = LT_MAX(keys - lt_key_split_start(LT_MAX_KEY_SPLITS - 1),
                      lt_key_split_start(LT_MAX_KEY_SPLITS) / 64);
    if (!takes_absorbed(*args) || !plan_fits(batch.tokens, batch.sequences, args->shape.heads, keys))
        lt_cuda_attend_paged(exec, args);
    else if (args->cache.format == LT_ROWS_PLAIN)
        lt_hopper_attend_paged(exec, args);
    else
        lt_hopper_attend_paged_fp8(exec, args);
}

static void attend_expanded(lt_exec exec, const lt_attend_expanded_args *args) {
    if (lt_hopper_expands(args->nope_dim, args->rope_dim, args->value_dim) && args->scale > 0 &&
        lt_rows_aligned(args->queries) && lt_rows_aligned(args->keys_values) &&
        lt_rows_aligned(args->rope_keys) && lt_rows_aligned(args->output))
        lt_hopper_attend_expanded(exec, args);
    else
        lt_cuda_attend_expanded(exec, args);
}

static void attend_sparse(lt_exec exec, const lt_attend_sparse_args *args) {
    if (!takes_absorbed(*args) || !plan_fits(args->tokens, args->tokens, args->shape.heads, args->k))
        lt_cuda_attend_sparse(exec, args);
    else if (args->cache.format != LT_ROWS_FP8_SCALED &&
             (args->cache.format == LT_ROWS_PLAIN || args->shape.heads > 16 ||
              (args->tokens < 2 * exec.device->processors && !exec.device->batch_invariant)))
        lt_hopper_attend_sparse(exec, args);
    else
        lt_hopper_attend_sparse_fp8(exec, args);
}

static const char *stand_in(const lt_attention_needs *needs) {
    if (needs->shape.key_dim == LT_DS_LATENT)
        return needs->sparse || needs->joint ? NULL : "for dense attention it needs 64 rotated columns";
    bool expands =
        !needs->nope_dim || lt_hopper_expands(needs->nope_dim, LT_DS_ROPE, needs->expanded_value_dim);
    return expands ? NULL : "for prompts it needs heads of 192 with values of 128, or of 256 with 256";
}

const lt_attention_backend *lt_hopper_attention(void) {
    static const lt_attention_backend backend = {"hopper",       refusal,         attend_paged,
                                                 lt_cuda_gather, attend_expanded, lt_cuda_merge,
                                                 attend_sparse,  stand_in,        lt_hopper_attend_joint};
    return &backend;
}
