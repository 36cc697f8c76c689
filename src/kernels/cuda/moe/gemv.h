/* A feed-forward layer for the fewest tokens, which seldom share an expert. */
#ifndef LT_KERNELS_CUDA_MOE_GEMV_H
#define LT_KERNELS_CUDA_MOE_GEMV_H

#include "kernels/kernels.h"

enum { LT_GEMV_TOKENS = 4 };

/* Needs weights in the formats of formats.cuh, and aligned rows with a bf16 input. */
void lt_feed_forward_gemv(lt_exec exec, const lt_feed_forward_args &args);

#endif
