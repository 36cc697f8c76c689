/* The kernels behind lt_hopper_attention(). All arrays are bf16, with rows at multiples of 16 bytes, except
 * that the expanded form may write fp32. The scale is positive. */
#ifndef LT_KERNELS_CUDA_SM90_ATTENTION_H
#define LT_KERNELS_CUDA_SM90_ATTENTION_H

#include "kernels/attention.h"

LT_BEGIN_C

/* The absorbed form takes a latent of 512 and 64 rotated columns. */

/* Dense attention over bf16 rows, in pages of 16 or more. */
void lt_hopper_attend_paged(lt_exec exec, const lt_attend_paged_args *args);

/* Sparse attention over rows of any format but LT_ROWS_FP8_SCALED. */
void lt_hopper_attend_sparse(lt_exec exec, const lt_attend_sparse_args *args);

/* For FP8 rows. Those with scales of their own have one for the latent and one for the rotated columns. */
void lt_hopper_attend_paged_fp8(lt_exec exec, const lt_attend_paged_args *args);
void lt_hopper_attend_sparse_fp8(lt_exec exec, const lt_attend_sparse_args *args);

/* The expanded form takes keys of 128 + 64 columns with values of 128, or of 192 + 64 with values of 256. */
static inline bool lt_hopper_expands(int nope_dim, int rope_dim, int value_dim) {
    return rope_dim == 64 && ((nope_dim == 128 && value_dim == 128) || (nope_dim == 192 && value_dim == 256));
}

void lt_hopper_attend_expanded(lt_exec exec, const lt_attend_expanded_args *args);

LT_END_C
#endif
