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
    float value = lt_load(weight.data, weight.dtype, row * weight.columns + column);
    if (lt_dtype_is_grouped(weight.dtype))
        return value * lt_group_scale(weight, row, column);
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

void lt_ref_embed(lt_exec exec, const lt_embed_args *args);
void lt_ref_rms_norm(lt_exec exec, const lt_rms_norm_args *args);
void lt_ref_linear(lt_exec exec, const lt_linear_args *args);
void lt_ref_rotations(lt_exec exec, const lt_rotations_args *args);
void lt_ref_transform(lt_exec exec, const lt_transform_args *args);
void lt_ref_cache_update(lt_exec exec, const lt_cache_update_args *args);
void lt_ref_absorb(lt_exec exec, const lt_absorb_args *args);
void lt_ref_expand_values(lt_exec exec, const lt_expand_values_args *args);
void lt_ref_route(lt_exec exec, const lt_route_args *args);
void lt_ref_feed_forward(lt_exec exec, const lt_feed_forward_args *args);
void lt_ref_kda(lt_exec exec, const lt_kda_args *args);
void lt_ref_index_scores(lt_exec exec, const lt_index_scores_args *args);
void lt_ref_top_k(lt_exec exec, const lt_top_k_args *args);
void lt_ref_compact(lt_exec exec, const lt_compact_args *args);
void lt_ref_gate_heads(lt_exec exec, const lt_gate_heads_args *args);
void lt_ref_mix_streams(lt_exec exec, const lt_mix_streams_args *args);
void lt_ref_mix_spans(lt_exec exec, const lt_mix_spans_args *args);
void lt_ref_sample(lt_exec exec, const lt_sample_args *args);
void lt_ref_verify(lt_exec exec, const lt_verify_args *args);
void lt_ref_shift_hidden(lt_exec exec, const lt_shift_hidden_args *args);
void lt_ref_prepare_draft(lt_exec exec, const lt_prepare_draft_args *args);
void lt_ref_move_rows(lt_exec exec, const lt_move_rows_args *args);
void lt_ref_regroup(lt_exec exec, const lt_regroup_args *args);
void lt_ref_nominate(lt_exec exec, const lt_nominate_args *args);
void lt_ref_elect(lt_exec exec, const lt_elect_args *args);
void lt_ref_change_table(lt_exec exec, int32_t *table, const lt_table_change *changes, int count);

#endif
