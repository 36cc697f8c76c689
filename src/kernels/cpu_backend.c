/* The back end for the CPU. This file is outside cpu/, which is compiled once for each instruction set. */
#include "kernels/backend.h"
#include "kernels/cpu/limits.h"

/* Activations as the CPU packs them for a matmul. */
static size_t packed_bytes(int tokens, int columns) {
    return lt_device_align(((size_t)tokens + LT_CPU_TOKEN_PADDING) *
                           ((size_t)columns + LT_CPU_COLUMN_PADDING) * sizeof(float));
}

static size_t base_scratch(lt_target target) {
    return (size_t)target.threads * LT_CPU_WORKSPACE_BYTES;
}

static size_t linear_scratch(lt_target target, int tokens, int columns) {
    return base_scratch(target) + packed_bytes(tokens, columns);
}

/* A wave's budget, the block of tokens that may go past it, and an input and an output row for every use of
 * an MLP. */
static size_t feed_forward_scratch(lt_target target, int tokens, int hidden, int shared_width,
                                   int expert_width, int experts, int chosen) {
    (void)experts;
    int block = LT_MIN(tokens, LT_CPU_TOKEN_BLOCK);
    return 2 * base_scratch(target) + packed_bytes(block, hidden) +
           packed_bytes(block, LT_MAX(shared_width, expert_width)) +
           2 * lt_device_align((size_t)tokens * (size_t)(1 + chosen) * 16);
}

static size_t kda_scratch(lt_target target, int tokens, int heads, int head_dim) {
    (void)tokens, (void)heads, (void)head_dim;
    return base_scratch(target);
}

static size_t sample_scratch(lt_target target, int count, int vocab) {
    return base_scratch(target) + (size_t)count * 4096 + (size_t)target.threads * (size_t)vocab * 8;
}

static size_t attention_scratch(lt_target target) {
    return 2 * base_scratch(target) + 2 * LT_MIB;
}

const lt_backend *lt_cpu_backend(void) {
    static const lt_backend backend = {
        .name = "cpu",
        .kind = LT_DEVICE_CPU,
        .kernels = lt_cpu_kernels,
        .validation = lt_reference_validation,
        .offload = lt_reference_offload,
        .attention = {lt_cpu_attention},
        .scratch = {.base = base_scratch,
                    .linear = linear_scratch,
                    .feed_forward = feed_forward_scratch,
                    .kda = kda_scratch,
                    .sample = sample_scratch,
                    .attention = attention_scratch,
                    .expanded_context_bytes = 16 * LT_MIB,
                    .sparse_query_bytes = 16 * LT_MIB,
                    .index_score_bytes = 16 * LT_MIB,
                    .logit_rows = 64},
        .uses_host_memory = true,
        .least_saved_rows = 128,
        .least_sharded_tokens = 32,
        .least_sharded_queries = 4,
        .step_tokens = 512,
        .batch_slots = 64,
        .page_size = 16,
    };
    return &backend;
}
