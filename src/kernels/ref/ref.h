/* The definitions of the kernel table: the plainest C that states each result. Sums are in double, so that
 * tests measure the error of the tuned kernel alone. Having no scratch, they work in pieces on the stack. */
#ifndef LT_KERNELS_REF_REF_H
#define LT_KERNELS_REF_REF_H

#include "kernels/kernels.h"

static inline float lt_ref_get(lt_rows rows, int64_t row, int64_t column) {
    return lt_load(rows.data, rows.dtype, row * rows.stride + column);
}

static inline void lt_ref_set(lt_rows rows, int64_t row, int64_t column, double value) {
    lt_store(rows.data, rows.dtype, row * rows.stride + column, (float)value);
}

static inline float lt_ref_weight(lt_weight weight, int64_t row, int64_t column) {
    if (lt_dtype_is_grouped(weight.dtype))
        return lt_grouped_element(weight, row, column);
    float value = lt_load(weight.data, weight.dtype, row * weight.columns + column);
    return weight.dtype == LT_E4M3 ? value * lt_weight_scale(weight, row, column) : value;
}

/* `value` as an activation of this type would hold it. */
static inline float lt_ref_round(double value, lt_dtype dtype) {
    return dtype == LT_BF16 ? lt_from_bf16(lt_to_bf16((float)value)) : (float)value;
}

static inline double lt_ref_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* weight[row][first ...] . x[token][0 .. count). */
double lt_ref_dot(lt_weight weight, int row, int first, lt_rows x, int token, int count);

/* 1 / sqrt(mean square + epsilon) of the first `width` elements of a row. */
double lt_ref_inverse_rms(lt_rows rows, int row, int width, float epsilon);

float lt_ref_largest_magnitude(const float *values, int count);

/* Writes `values` as a row in the cache's format. */
void lt_ref_store_row(const lt_paged_rows *cache, int page, int row, const float *values);

/* One token's part of compress, round_queries, engram_rows and engram_gate. `shared` is their arguments. */
void lt_ref_compress_token(const void *shared, int t);
void lt_ref_round_token_queries(const void *shared, int t);
void lt_ref_engram_token_rows(const void *shared, int t);
void lt_ref_engram_gate_token(const void *shared, int t);

void lt_ref_embed(lt_exec exec, const lt_embed_args *args);
void lt_ref_rms_norm(lt_exec exec, const lt_rms_norm_args *args);
void lt_ref_linear(lt_exec exec, const lt_linear_args *args);
void lt_ref_rotations(lt_exec exec, const lt_rotations_args *args);
void lt_ref_transform(lt_exec exec, const lt_transform_args *args);
void lt_ref_cache_update(lt_exec exec, const lt_cache_update_args *args);
void lt_ref_absorb(lt_exec exec, const lt_absorb_args *args);
void lt_ref_expand_values(lt_exec exec, const lt_expand_values_args *args);
void lt_ref_stamp(lt_exec exec, const lt_stamp_args *args);
void lt_ref_route(lt_exec exec, const lt_route_args *args);
void lt_ref_feed_forward(lt_exec exec, const lt_feed_forward_args *args);
void lt_ref_kda(lt_exec exec, const lt_kda_args *args);
void lt_ref_index_scores(lt_exec exec, const lt_index_scores_args *args);
void lt_ref_top_k(lt_exec exec, const lt_top_k_args *args);
void lt_ref_compress(lt_exec exec, const lt_compress_args *args);
void lt_ref_round_queries(lt_exec exec, const lt_round_queries_args *args);
void lt_ref_block_scores(lt_exec exec, const lt_block_scores_args *args);
void lt_ref_keep_candidates(lt_exec exec, const lt_keep_candidates_args *args);
void lt_ref_engram_rows(lt_exec exec, const lt_engram_rows_args *args);
void lt_ref_engram_gate(lt_exec exec, const lt_engram_gate_args *args);
void lt_ref_expand_pools(lt_exec exec, const lt_expand_pools_args *args);
void lt_ref_compact(lt_exec exec, const lt_compact_args *args);
void lt_ref_gate_heads(lt_exec exec, const lt_gate_heads_args *args);
void lt_ref_hyper_connection(lt_exec exec, const lt_hyper_connection_args *args);
void lt_ref_attention_residual(lt_exec exec, const lt_attention_residual_args *args);
void lt_ref_sample(lt_exec exec, const lt_sample_args *args);
void lt_ref_split_keys(lt_exec exec, const lt_split_keys_args *args);
void lt_ref_verify(lt_exec exec, const lt_verify_args *args);
void lt_ref_shift_hidden(lt_exec exec, const lt_shift_hidden_args *args);
void lt_ref_expand_logits(lt_exec exec, const lt_expand_logits_args *args);
void lt_ref_prepare_batch(lt_exec exec, const lt_prepare_batch_args *args);
void lt_ref_record_progress(lt_exec exec, const lt_step_arrays *step);
void lt_ref_copy_host_rows(lt_exec exec, const lt_copy_host_rows_args *args);
void lt_ref_add_norm(lt_exec exec, const lt_add_norm_args *args);
void lt_ref_regroup(lt_exec exec, const lt_regroup_args *args);
void lt_ref_local_top_k(lt_exec exec, const lt_local_top_k_args *args);
void lt_ref_global_top_k(lt_exec exec, const lt_global_top_k_args *args);
void lt_ref_change_table(lt_exec exec, int32_t *table, const lt_table_change *changes, int count);

#endif
