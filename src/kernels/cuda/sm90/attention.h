/* The kernels behind lt_hopper_attention(). All arrays are bf16, with rows at multiples of 16 bytes, except
 * that the expanded form may write fp32. The scale is positive. */
#ifndef LT_KERNELS_CUDA_SM90_ATTENTION_H
#define LT_KERNELS_CUDA_SM90_ATTENTION_H

#include "kernels/attention.h"

LT_BEGIN_C

/* For a latent of 512 and 64 rotated columns, in pages of 16 rows or more. */
void lt_hopper_attend_paged(lt_exec exec, const lt_attend_paged_args *args);

/* For keys of 128 + 64 columns and values of 128. */
void lt_hopper_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args);

/* For a latent of 512 and 64 rotated columns, in rows of bf16 or either FP8 format. */
void lt_hopper_attend_sparse(lt_exec exec, const lt_attend_sparse_args *args);

LT_END_C
#endif
