/* A feed-forward layer for few tokens. */
#ifndef LT_KERNELS_CUDA_MOE_GEMV_H
#define LT_KERNELS_CUDA_MOE_GEMV_H

#include "kernels/kernels.h"

/* The most tokens, and (token, choice) pairs. An MLP's weights are read once for each run of tokens. */
enum { LT_GEMV_TOKENS = 32, LT_GEMV_PAIRS = 256, LT_GEMV_RUN_TOKENS = 8 };

/* Needs weights in the formats of formats.cuh, and aligned rows with a bf16 input. */
void lt_feed_forward_gemv(lt_exec exec, const lt_feed_forward_args &args);

#endif
