/* Dense GEMMs of quantised weights and many tokens, where arithmetic is the limit. A band of rows at a time
 * becomes bf16 in the scratch, and the fastest kernel for bf16 multiplies it. */
#ifndef LT_KERNELS_CUDA_GEMM_WIDEN_H
#define LT_KERNELS_CUDA_GEMM_WIDEN_H

#include "kernels/cuda/gemm/gemm.cuh"

/* Tiled weights have faster kernels of their own, which widening beats only from here on. */
enum { LT_WIDENED_TILED_TOKENS = 2048 };

/* Takes a GEMM without groups, and the last 32 MiB of the scratch. False, with nothing queued,
 * where a kernel that dequantises as it goes is faster. */
bool lt_multiply_widened(lt_exec exec, const lt_gemm &gemm);

#endif
