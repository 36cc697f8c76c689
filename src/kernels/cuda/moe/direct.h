/* The experts' GEMMs on every card, with weights that become bf16 in the registers that multiply them. */
#ifndef LT_KERNELS_CUDA_MOE_DIRECT_H
#define LT_KERNELS_CUDA_MOE_DIRECT_H

#include "kernels/cuda/gemm/gemm.cuh"

/* The kernel for runs of about `tokens`. It needs weights that are tiled, or FP8 in whole blocks of 64 by 64,
 * and aligned rows with bf16 inputs. It writes bf16, or adds to fp32. */
lt_gemm_kernel lt_direct_gemm_kernel(int tokens);

#endif
