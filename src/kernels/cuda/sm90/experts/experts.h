/* Hopper's feed-forward kernel, as the portable code calls it. */
#ifndef LT_KERNELS_CUDA_SM90_EXPERTS_EXPERTS_H
#define LT_KERNELS_CUDA_SM90_EXPERTS_EXPERTS_H

#include "kernels/kernels.h"

/* Needs bf16, FP8 or tiled weights in whole blocks of 64 by 64, and aligned rows with a bf16 input. */
void lt_hopper_feed_forward(lt_exec exec, const lt_feed_forward_args &args);

#endif
