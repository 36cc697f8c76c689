/* The entries of the CUDA kernel table. */
#ifndef LT_KERNELS_CUDA_OPERATIONS_H
#define LT_KERNELS_CUDA_OPERATIONS_H

#include "kernels/kernels.h"

LT_BEGIN_C

void lt_cuda_embed(lt_exec exec, const lt_embed_args *args);
void lt_cuda_rms_norm(lt_exec exec, const lt_rms_norm_args *args);
void lt_cuda_linear(lt_exec exec, const lt_linear_args *args);
bool lt_cuda_fused_linear(lt_exec exec, const lt_linear_args *args, const lt_cache_update_args *updates,
                          int update_count);
void lt_cuda_rotations(lt_exec exec, const lt_rotations_args *args);
void lt_cuda_transform(lt_exec exec, const lt_transform_args *args);
void lt_cuda_cache_update(lt_exec exec, const lt_cache_update_args *args);
void lt_cuda_absorb(lt_exec exec, const lt_absorb_args *args);
void lt_cuda_expand_values(lt_exec exec, const lt_expand_values_args *args);
void lt_cuda_route(lt_exec exec, const lt_route_args *args);
void lt_cuda_feed_forward(lt_exec exec, const lt_feed_forward_args *args);
void lt_cuda_tile_mlps(lt_exec exec, lt_mlp *mlps, int count);
void lt_cuda_kda(lt_exec exec, const lt_kda_args *args);
void lt_cuda_index_scores(lt_exec exec, const lt_index_scores_args *args);
void lt_cuda_top_k(lt_exec exec, const lt_top_k_args *args);
void lt_cuda_compress(lt_exec exec, const lt_compress_args *args);
void lt_cuda_round_queries(lt_exec exec, const lt_round_queries_args *args);
void lt_cuda_block_scores(lt_exec exec, const lt_block_scores_args *args);
void lt_cuda_keep_candidates(lt_exec exec, const lt_keep_candidates_args *args);
void lt_cuda_engram_rows(lt_exec exec, const lt_engram_rows_args *args);
void lt_cuda_engram_gate(lt_exec exec, const lt_engram_gate_args *args);
void lt_cuda_expand_pools(lt_exec exec, const lt_expand_pools_args *args);
void lt_cuda_compact(lt_exec exec, const lt_compact_args *args);
void lt_cuda_gate_heads(lt_exec exec, const lt_gate_heads_args *args);
void lt_cuda_hyper_connection(lt_exec exec, const lt_hyper_connection_args *args);
void lt_cuda_attention_residual(lt_exec exec, const lt_attention_residual_args *args);
void lt_cuda_sample(lt_exec exec, const lt_sample_args *args);
void lt_cuda_split_keys(lt_exec exec, const lt_split_keys_args *args);
void lt_cuda_verify(lt_exec exec, const lt_verify_args *args);
void lt_cuda_shift_hidden(lt_exec exec, const lt_shift_hidden_args *args);
void lt_cuda_expand_logits(lt_exec exec, const lt_expand_logits_args *args);
void lt_cuda_prepare_batch(lt_exec exec, const lt_prepare_batch_args *args);
void lt_cuda_record_progress(lt_exec exec, const lt_step_arrays *step);
void lt_cuda_copy_host_rows(lt_exec exec, const lt_copy_host_rows_args *args);
void lt_cuda_add_norm(lt_exec exec, const lt_add_norm_args *args);
void lt_cuda_regroup(lt_exec exec, const lt_regroup_args *args);
void lt_cuda_local_top_k(lt_exec exec, const lt_local_top_k_args *args);
void lt_cuda_global_top_k(lt_exec exec, const lt_global_top_k_args *args);
void lt_cuda_change_table(lt_exec exec, int32_t *table, const lt_table_change *changes, int count);
void lt_cuda_quantize(lt_exec exec, lt_weight from, uint8_t *data, float *scales);
void lt_cuda_fill_random(lt_exec exec, void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                         float deviation);
void lt_cuda_read_through(lt_exec exec, const void *data, size_t bytes, uint32_t *checksum);
void lt_cuda_stamp(lt_exec exec, const lt_stamp_args *args);

LT_END_C
#endif
