/* The entries of the portable CUDA attention back end. Other CUDA back ends use them for what they do not
 * tune. They take any shape and type. */
#ifndef LT_KERNELS_CUDA_ATTENTION_ATTENTION_H
#define LT_KERNELS_CUDA_ATTENTION_ATTENTION_H

#include "kernels/attention.h"

LT_BEGIN_C

const char *lt_cuda_attention_refusal(const lt_device *device, const lt_attention_needs *needs);
void lt_cuda_attend_paged(lt_exec exec, const lt_attend_paged_args *args);
bool lt_cuda_attend_joint(lt_exec exec, const lt_attend_joint_args *args);
void lt_cuda_gather(lt_exec exec, const lt_gather_args *args);
void lt_cuda_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args);
void lt_cuda_merge(lt_exec exec, const lt_merge_args *args);
void lt_cuda_attend_sparse(lt_exec exec, const lt_attend_sparse_args *args);

LT_END_C
#endif
