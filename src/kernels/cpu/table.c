#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/screen.h"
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
            .stamp = lt_ref_stamp,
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
            .hyper_connection = lt_cpu_hyper_connection,
            .attention_residual = lt_cpu_attention_residual,
            .quantize = lt_cpu_quantize,
            .compress = lt_cpu_compress,
            .round_queries = lt_cpu_round_queries,
            .block_scores = lt_ref_block_scores,
            .keep_candidates = lt_ref_keep_candidates,
            .engram_rows = lt_cpu_engram_rows,
            .engram_gate = lt_cpu_engram_gate,
            .expand_pools = lt_ref_expand_pools,
            .split_keys = lt_ref_split_keys,
            .verify = lt_ref_verify,
            .shift_hidden = lt_ref_shift_hidden,
            .expand_logits = lt_ref_expand_logits,
            .prepare_batch = lt_ref_prepare_batch,
            .record_progress = lt_ref_record_progress,
            .copy_host_rows = lt_ref_copy_host_rows,
            .add_norm = lt_cpu_add_norm,
            .regroup = lt_ref_regroup,
            .local_top_k = lt_ref_local_top_k,
            .global_top_k = lt_ref_global_top_k,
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
    .screen = {.make = lt_cpu_make_screen, .sample = lt_cpu_sample_screened},
};
