/* The back end for NVIDIA's GPUs. This file is outside cuda/ because every build has it. */
#include "kernels/scratch.h"

static size_t activation_bytes(lt_target target, size_t rows, size_t width) {
    return lt_device_align(rows * (size_t)lt_round_up((int64_t)width, 64) * lt_dtype_bytes(target.dtype));
}

static size_t base_scratch(lt_target target) {
    (void)target;
    return 32 * LT_MIB;
}

static size_t linear_scratch(lt_target target, int tokens, int columns) {
    return base_scratch(target) + activation_bytes(target, (size_t)tokens, (size_t)columns);
}

static size_t feed_forward_scratch(lt_target target, int tokens, int hidden, int shared_width,
                                   int expert_width, int experts, int chosen) {
    size_t pairs = (size_t)tokens * (size_t)chosen;
    hidden = (int)lt_round_up(hidden, 256); /* Hopper keeps the experts' outputs in whole tiles */
    return linear_scratch(target, tokens, hidden) +
           activation_bytes(target, (size_t)tokens, 2 * (size_t)shared_width) +
           activation_bytes(target, pairs, (size_t)expert_width + (size_t)hidden) +
           (pairs + (size_t)experts) * 16;
}

/* The chunked kernels keep four bf16 vectors, one in fp32 and two short rows for each token and head. */
static size_t kda_scratch(lt_target target, int tokens, int heads, int head_dim) {
    size_t chunked = (size_t)tokens * (size_t)heads * (size_t)head_dim * 13;
    return base_scratch(target) + (target.dtype == LT_BF16 ? chunked : 0);
}

/* For each row the sampler keeps the adjusted logits, and summaries of under a byte a token. */
static size_t sample_scratch(lt_target target, int count, int vocab) {
    return base_scratch(target) + (size_t)LT_MIN(count, LT_GPU_SAMPLE_ROWS) * (size_t)vocab * 5;
}

static size_t attention_scratch(lt_target target) {
    (void)target;
    return 64 * LT_MIB;
}

const lt_backend *lt_cuda_backend(void) {
    static const lt_backend backend = {
        .name = "cuda",
        .kind = LT_DEVICE_CUDA,
#ifdef LATENS_WITH_CUDA
        .kernels = lt_cuda_kernels,
        .validation = lt_cuda_validation,
        .peer_kernels = lt_cuda_peer_kernels,
        .offload = lt_cuda_offload,
        .attention = {lt_hopper_attention, lt_cuda_attention},
#endif
        .scratch = {.base = base_scratch,
                    .linear = linear_scratch,
                    .feed_forward = feed_forward_scratch,
                    .kda = kda_scratch,
                    .sample = sample_scratch,
                    .attention = attention_scratch,
                    .expanded_context_bytes = 640 * LT_MIB,
                    .sparse_query_bytes = 512 * LT_MIB,
                    .index_score_bytes = 256 * LT_MIB,
                    .logit_rows = 256},
        .has_bf16_activations = true,
        .page_alignment = 128,
        .driver_bytes = LT_GIB,
        .graphs = 256,
        .graph_block_bytes = 32 << 10, /* an H100 took 20 KiB for a block of seven launches */
        .least_saved_rows = 32768,     /* 12 microseconds, which the three further launches take */
        .least_sharded_tokens = 1024,
        .least_sharded_queries = 16,
        .step_tokens = 8448, /* 66 tiles of 128 make whole waves on the 132 multiprocessors of an H100 */
        .batch_slots = 256,
        .page_size = 64,
    };
    return &backend;
}
