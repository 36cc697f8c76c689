/* The entries of the CPU tables, and how they share out work and scratch. Activations are always fp32. */
#ifndef LT_KERNELS_CPU_OPERATIONS_H
#define LT_KERNELS_CPU_OPERATIONS_H

#include "device/cpu/cpu_device.h"
#include "kernels/attention.h"
#include "kernels/cpu/limits.h"
#include "kernels/cpu/vector.h"
#include "kernels/kernels.h"

/* Tasks of a job for each thread, so that the threads finish close together. */
enum { TASKS_PER_THREAD = 12 };

/* Takes LT_CPU_WORKSPACE_BYTES for each thread. */
static inline char *lt_take_workspaces(lt_exec *exec) {
    return lt_scratch_take(exec, (size_t)exec->device->processors * LT_CPU_WORKSPACE_BYTES);
}

/* One thread's workspace, as scratch to take from. */
static inline lt_exec lt_workspace(char *workspaces, int thread) {
    return (lt_exec){NULL, workspaces + (size_t)thread * LT_CPU_WORKSPACE_BYTES, LT_CPU_WORKSPACE_BYTES};
}

static inline float *lt_take_floats(lt_exec *exec, int64_t count) {
    return lt_scratch_take(exec, (size_t)count * sizeof(float));
}

/* Calls `run` for every token, several to a task. */
void lt_for_each_token(lt_exec exec, int tokens, void (*run)(const void *args, int token), const void *args)
    PER_VARIANT(lt_for_each_token);

void lt_cpu_embed(lt_exec exec, const lt_embed_args *args) PER_VARIANT(lt_cpu_embed);
void lt_cpu_rms_norm(lt_exec exec, const lt_rms_norm_args *args) PER_VARIANT(lt_cpu_rms_norm);
void lt_cpu_add_norm(lt_exec exec, const lt_add_norm_args *args) PER_VARIANT(lt_cpu_add_norm);
void lt_cpu_linear(lt_exec exec, const lt_linear_args *args) PER_VARIANT(lt_cpu_linear);
void lt_cpu_transform(lt_exec exec, const lt_transform_args *args) PER_VARIANT(lt_cpu_transform);
void lt_cpu_cache_update(lt_exec exec, const lt_cache_update_args *args) PER_VARIANT(lt_cpu_cache_update);
void lt_cpu_absorb(lt_exec exec, const lt_absorb_args *args) PER_VARIANT(lt_cpu_absorb);
void lt_cpu_expand_values(lt_exec exec, const lt_expand_values_args *args) PER_VARIANT(lt_cpu_expand_values);
void lt_cpu_route(lt_exec exec, const lt_route_args *args) PER_VARIANT(lt_cpu_route);
void lt_cpu_feed_forward(lt_exec exec, const lt_feed_forward_args *args) PER_VARIANT(lt_cpu_feed_forward);
void lt_cpu_kda(lt_exec exec, const lt_kda_args *args) PER_VARIANT(lt_cpu_kda);
void lt_cpu_sample(lt_exec exec, const lt_sample_args *args) PER_VARIANT(lt_cpu_sample);
void lt_cpu_index_scores(lt_exec exec, const lt_index_scores_args *args) PER_VARIANT(lt_cpu_index_scores);
void lt_cpu_top_k(lt_exec exec, const lt_top_k_args *args) PER_VARIANT(lt_cpu_top_k);
void lt_cpu_gate_heads(lt_exec exec, const lt_gate_heads_args *args) PER_VARIANT(lt_cpu_gate_heads);
void lt_cpu_hyper_connection(lt_exec exec, const lt_hyper_connection_args *args)
    PER_VARIANT(lt_cpu_hyper_connection);
void lt_cpu_attention_residual(lt_exec exec, const lt_attention_residual_args *args)
    PER_VARIANT(lt_cpu_attention_residual);
void lt_cpu_compress(lt_exec exec, const lt_compress_args *args) PER_VARIANT(lt_cpu_compress);
void lt_cpu_round_queries(lt_exec exec, const lt_round_queries_args *args) PER_VARIANT(lt_cpu_round_queries);
void lt_cpu_engram_rows(lt_exec exec, const lt_engram_rows_args *args) PER_VARIANT(lt_cpu_engram_rows);
void lt_cpu_engram_gate(lt_exec exec, const lt_engram_gate_args *args) PER_VARIANT(lt_cpu_engram_gate);
void lt_cpu_quantize(lt_exec exec, lt_weight from, uint8_t *data, float *scales) PER_VARIANT(lt_cpu_quantize);
void lt_cpu_fill_random(lt_exec exec, void *data, lt_dtype dtype, size_t count, uint64_t seed, float mean,
                        float deviation) PER_VARIANT(lt_cpu_fill_random);
void lt_cpu_read_through(lt_exec exec, const void *data, size_t bytes, uint32_t *checksum)
    PER_VARIANT(lt_cpu_read_through);

const char *lt_cpu_refusal(const lt_device *device, const lt_attention_needs *needs)
    PER_VARIANT(lt_cpu_refusal);
void lt_cpu_attend_paged(lt_exec exec, const lt_attend_paged_args *args) PER_VARIANT(lt_cpu_attend_paged);
void lt_cpu_attend_sparse(lt_exec exec, const lt_attend_sparse_args *args) PER_VARIANT(lt_cpu_attend_sparse);
void lt_cpu_gather(lt_exec exec, const lt_gather_args *args) PER_VARIANT(lt_cpu_gather);
void lt_cpu_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args)
    PER_VARIANT(lt_cpu_attend_expanded);
void lt_cpu_merge(lt_exec exec, const lt_merge_args *args) PER_VARIANT(lt_cpu_merge);

#endif
