/* Large dense bf16 GEMMs through cuBLASLt, which is opened at run time. */
#ifndef LT_DEVICE_CUDA_BLAS_H
#define LT_DEVICE_CUDA_BLAS_H

#include "base/dtype.h"
#include "device/cuda/cuda_device.h"

LT_BEGIN_C

/* NULL when the library is absent or does not start. `close` accepts NULL. */
lt_cuda_blas *lt_cuda_blas_open(void);
void lt_cuda_blas_close(lt_cuda_blas *blas);

/* output (+)= input * weight^T, with fp32 sums. Pointers and strides are multiples of 16 bytes. */
typedef struct lt_blas_gemm {
    int tokens, rows, columns;
    const void *weight; /* [rows][columns] */
    const void *input;  /* [tokens][columns] */
    void *output;       /* [tokens][rows] */
    int64_t input_stride, output_stride;
    lt_dtype output_dtype;
    bool accumulate;
} lt_blas_gemm;

/* Queues the GEMM. False, with nothing queued, if the library has no kernel for it. */
bool lt_cuda_blas_multiply(lt_device *device, const lt_blas_gemm *gemm);

LT_END_C
#endif
