/* Hopper's kernels for the dense part of a layer. Each function returns false, with nothing queued, unless it
 * suits the device and the call. The GEMMs take bf16 and FP8 weights, also together. */
#ifndef LT_KERNELS_CUDA_SM90_DENSE_H
#define LT_KERNELS_CUDA_SM90_DENSE_H

#include "kernels/cuda/common.cuh"
#include "kernels/kernels.h"

/* What a call does beside its GEMM. */
struct lt_dense_extras {
    const lt_cache_update_args *updates; /* as for lt_kernels.fused_linear */
    int update_count;
    lt_rows normalized; /* gets the normalised input of bf16 weights; or absent */
    /* For lt_hopper_gemv only, without updates: the results are this router's logits, and the launch chooses
     * the experts instead of writing them. */
    const lt_route_args *route;
    /* For lt_hopper_split_gemm only, with one bf16 weight and a plain bf16 input: unless 0, each of `heads`
     * has such a weight, `head_rows` after the last one's, and the next columns of the input and of the
     * output. */
    int heads, head_rows;
};

/* Multiplies one token, in one launch. */
bool lt_hopper_gemv(lt_exec exec, const lt_linear_args *args, lt_dense_extras extras);

/* Multiplies any number of tokens, but leaves many to other kernels if their input needs no preparing. */
bool lt_hopper_split_gemm(lt_exec exec, const lt_linear_args *args, lt_dense_extras extras);

/* For lt_hopper_split_gemm, which leaves it the calls that have too many tokens: one pass prepares the input,
 * and kernels with large tiles multiply. Unless `split_columns` is 0, they add up as splits of that width do.
 */
bool lt_hopper_tiled_gemm(lt_exec exec, const lt_linear_args &args, const lt_dense_extras &extras,
                          int split_columns);

/* The GEMM of a router, for a few tokens. `hidden` gets the normalised input. Each logit is left as the sum
 * of `parts`, which is [tokens][LT_LOGIT_PARTS][experts]. */
enum { LT_LOGIT_PARTS = 8 };
bool lt_hopper_score_experts(lt_exec exec, const lt_linear_args *args, lt_rows hidden, float *parts);

bool lt_hopper_cache_update(lt_exec exec, const lt_cache_update_args *args);

/* Narrows a call to its tokens from `first` on, and to `most` of them. */
static inline void lt_keep_tokens(lt_linear_args &args, lt_dense_extras &extras, int first, int most) {
    args.tokens = LT_MIN(most, args.tokens - first);
    args.input = lt_rows_at(args.input, first, 0);
    for (int p = 0; p < args.count; p++)
        args.projections[p].output = lt_rows_at(args.projections[p].output, first, 0);
    if (extras.normalized.data)
        extras.normalized = lt_rows_at(extras.normalized, first, 0);
}

/* What the GEMMs ask of a call. */
static inline bool lt_suits_hopper_dense(const lt_device *device, const lt_linear_args &args,
                                         const lt_dense_extras &extras) {
    for (int p = 0; p < args.count; p++) {
        const lt_weight &weight = args.projections[p].weight;
        bool grouped = weight.dtype == LT_E4M3_CODE && weight.groups.dtype != LT_F16 && !weight.tiled;
        if ((weight.dtype != LT_BF16 && weight.dtype != LT_E4M3 && !grouped) || (uintptr_t)weight.data % 16 ||
            lt_array_bytes(weight.dtype, weight.columns) % 16 || !weight.rows || !weight.columns)
            return false;
    }
    return device->compute_capability == 90 && args.dtype == LT_BF16 && args.count && args.tokens &&
           lt_rows_aligned(args.input) && lt_rows_aligned(extras.normalized) &&
           (uintptr_t)args.norm.weight % 16 == 0;
}

#endif
