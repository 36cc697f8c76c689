#include "kernels/scratch.h"

#include "kernels/cpu/limits.h"

static bool on_gpu(lt_target target) {
    return target.kind == LT_DEVICE_CUDA;
}

static size_t activation_bytes(lt_target target, size_t rows, size_t width) {
    return lt_device_align(rows * (size_t)lt_round_up((int64_t)width, 64) * lt_dtype_bytes(target.dtype));
}

/* Activations as the CPU packs them for a product. */
static size_t packed_bytes(int tokens, int columns) {
    return lt_device_align(((size_t)tokens + LT_CPU_TOKEN_PADDING) *
                           ((size_t)columns + LT_CPU_COLUMN_PADDING) * sizeof(float));
}

/* A wave's budget, the piece that may go past it, and an input and an output row for every use of an MLP. */
static size_t cpu_feed_forward_scratch(lt_target target, int tokens, int hidden, int width, int chosen) {
    int piece = LT_MIN(tokens, LT_CPU_TOKEN_BLOCK);
    return 2 * lt_base_scratch(target) + packed_bytes(piece, hidden) + packed_bytes(piece, width) +
           2 * lt_device_align((size_t)tokens * (size_t)(1 + chosen) * 16);
}

size_t lt_base_scratch(lt_target target) {
    return on_gpu(target) ? 32 * LT_MIB : (size_t)target.threads * LT_CPU_WORKSPACE_BYTES;
}

size_t lt_linear_scratch(lt_target target, int tokens, int columns) {
    if (!on_gpu(target))
        return lt_base_scratch(target) + packed_bytes(tokens, columns);
    return lt_base_scratch(target) + activation_bytes(target, (size_t)tokens, (size_t)columns);
}

size_t lt_route_scratch(lt_target target, int tokens, int hidden, int experts) {
    return lt_linear_scratch(target, tokens, hidden) +
           lt_device_align((size_t)tokens * (size_t)experts * sizeof(float));
}

size_t lt_feed_forward_scratch(lt_target target, int tokens, int hidden, int shared_width, int expert_width,
                               int experts, int chosen) {
    if (!on_gpu(target))
        return cpu_feed_forward_scratch(target, tokens, hidden, LT_MAX(shared_width, expert_width), chosen);
    size_t pairs = (size_t)tokens * (size_t)chosen;
    return lt_linear_scratch(target, tokens, hidden) +
           activation_bytes(target, (size_t)tokens, 2 * (size_t)shared_width) +
           activation_bytes(target, pairs, (size_t)expert_width + (size_t)hidden) +
           (pairs + (size_t)experts) * 16;
}

size_t lt_kda_scratch(lt_target target, int tokens, int sequences, int heads, int head_dim) {
    (void)sequences;
    /* The chunked kernels keep four bf16 vectors, one in fp32 and two short rows for each token and head. */
    if (on_gpu(target) && target.dtype == LT_BF16)
        return lt_base_scratch(target) + (size_t)tokens * (size_t)heads * (size_t)head_dim * 13;
    return lt_base_scratch(target);
}

size_t lt_sample_scratch(lt_target target, int count, int vocab) {
    /* For each row a GPU keeps the adjusted logits, and summaries of under a byte a token. */
    if (on_gpu(target))
        return lt_base_scratch(target) + (size_t)LT_MIN(count, LT_GPU_SAMPLE_ROWS) * (size_t)vocab * 5;
    return lt_base_scratch(target) + (size_t)count * 4096 + (size_t)target.threads * (size_t)vocab * 8;
}

size_t lt_attention_scratch(lt_target target) {
    return on_gpu(target) ? 64 * LT_MIB : 2 * lt_base_scratch(target) + 2 * LT_MIB;
}
