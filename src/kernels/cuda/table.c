#include "kernels/cuda/operations.h"

const lt_kernels *lt_cuda_kernels(void) {
    static const lt_kernels table = {
        .name = "cuda",
        .embed = lt_cuda_embed,
        .rms_norm = lt_cuda_rms_norm,
        .linear = lt_cuda_linear,
        .rotations = lt_cuda_rotations,
        .transform = lt_cuda_transform,
        .cache_update = lt_cuda_cache_update,
        .absorb = lt_cuda_absorb,
        .expand_values = lt_cuda_expand_values,
        .route = lt_cuda_route,
        .feed_forward = lt_cuda_feed_forward,
        .kda = lt_cuda_kda,
        .index_scores = lt_cuda_index_scores,
        .top_k = lt_cuda_top_k,
        .compact = lt_cuda_compact,
        .gate_heads = lt_cuda_gate_heads,
        .mix_streams = lt_cuda_mix_streams,
        .mix_spans = lt_cuda_mix_spans,
        .sample = lt_cuda_sample,
        .verify = lt_cuda_verify,
        .shift_hidden = lt_cuda_shift_hidden,
        .prepare_draft = lt_cuda_prepare_draft,
        .move_rows = lt_cuda_move_rows,
        .regroup = lt_cuda_regroup,
        .nominate = lt_cuda_nominate,
        .elect = lt_cuda_elect,
        .change_table = lt_cuda_change_table,
        .quantize = lt_cuda_quantize,
        .fill_random = lt_cuda_fill_random,
        .read_through = lt_cuda_read_through,
    };
    return &table;
}
