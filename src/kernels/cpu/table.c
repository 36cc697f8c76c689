#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/operations.h"
#include "kernels/ref/ref.h"

extern const lt_cpu_variant lt_cpu_table PER_VARIANT(lt_cpu_table);

/* The entries that are the definitions are too little work to gain from vectors. */
const lt_cpu_variant lt_cpu_table = {
    .kernels =
        {
            .name = LT_VARIANT,
            .embed = lt_cpu_embed,
            .rms_norm = lt_cpu_rms_norm,
            .linear = lt_cpu_linear,
            .rotations = lt_ref_rotations,
            .transform = lt_cpu_transform,
            .cache_update = lt_cpu_cache_update,
            .absorb = lt_cpu_absorb,
            .expand_values = lt_cpu_expand_values,
            .route = lt_cpu_route,
            .feed_forward = lt_cpu_feed_forward,
            .kda = lt_cpu_kda,
            .sample = lt_cpu_sample,
            .index_scores = lt_cpu_index_scores,
            .top_k = lt_cpu_top_k,
            .compact = lt_ref_compact,
            .gate_heads = lt_cpu_gate_heads,
            .mix_streams = lt_cpu_mix_streams,
            .mix_spans = lt_cpu_mix_spans,
            .quantize = lt_cpu_quantize,
            .verify = lt_ref_verify,
            .shift_hidden = lt_ref_shift_hidden,
            .prepare_draft = lt_ref_prepare_draft,
            .move_rows = lt_ref_move_rows,
            .regroup = lt_ref_regroup,
            .nominate = lt_ref_nominate,
            .elect = lt_ref_elect,
            .change_table = lt_ref_change_table,
            .fill_random = lt_cpu_fill_random,
            .read_through = lt_cpu_read_through,
        },
    .attention =
        {
            .name = "cpu",
            .refusal = lt_cpu_refusal,
            .attend_paged = lt_cpu_attend_paged,
            .attend_sparse = lt_cpu_attend_sparse,
            .gather = lt_cpu_gather,
            .attend_expanded = lt_cpu_attend_expanded,
            .merge = lt_cpu_merge,
        },
};
