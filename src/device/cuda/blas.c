#include "device/cuda/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <stdlib.h>

#define FUNCTIONS(X)                         \
    X(cublasLtCreate)                        \
    X(cublasLtDestroy)                       \
    X(cublasLtMatmulDescInit_internal)       \
    X(cublasLtMatmulDescSetAttribute)        \
    X(cublasLtMatrixLayoutInit_internal)     \
    X(cublasLtMatmulPreferenceInit_internal) \
    X(cublasLtMatmulPreferenceSetAttribute)  \
    X(cublasLtMatmulAlgoGetHeuristic)        \
    X(cublasLtMatmul)

struct lt_cuda_blas {
    cublasLtHandle_t handle;
#define DECLARE(name) __typeof__(name) *(name);
    FUNCTIONS(DECLARE)
};

/* The library stays mapped for good: it registers exit handlers with the driver. */
lt_cuda_blas *lt_cuda_blas_open(void) {
    void *library =
        dlopen("libcublasLt.so." LT_STRING(CUBLAS_VER_MAJOR), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return NULL;
    lt_cuda_blas *blas = calloc(1, sizeof *blas);
    bool found = blas != NULL;
#define FIND(name) found = found && (blas->name = (__typeof__(name) *)dlsym(library, #name)) != NULL;
    FUNCTIONS(FIND)
    dlclose(library);
    if (found && blas->cublasLtCreate(&blas->handle) == CUBLAS_STATUS_SUCCESS)
        return blas;
    free(blas);
    return NULL;
}

void lt_cuda_blas_close(lt_cuda_blas *blas) {
    if (blas)
        blas->cublasLtDestroy(blas->handle);
    free(blas);
}

/* cuBLASLt is column-major, so it sees output^T = (weight^T)^T * input^T. */
typedef struct description {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight, input, output;
} description;

static bool describe(const lt_cuda_blas *blas, const lt_blas_gemm *gemm, description *out) {
    int32_t transpose = CUBLAS_OP_T;
    uint64_t tokens = (uint64_t)gemm->tokens, rows = (uint64_t)gemm->rows;
    uint64_t columns = (uint64_t)gemm->columns;
    cudaDataType output_type = gemm->output_dtype == LT_F32 ? CUDA_R_32F : CUDA_R_16BF;
    return !blas->cublasLtMatmulDescInit_internal(&out->operation, sizeof out->operation, CUBLAS_COMPUTE_32F,
                                                  CUDA_R_32F) &&
           !blas->cublasLtMatmulDescSetAttribute(&out->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                                 sizeof transpose) &&
           !blas->cublasLtMatrixLayoutInit_internal(&out->weight, sizeof out->weight, CUDA_R_16BF, columns,
                                                    rows, gemm->columns) &&
           !blas->cublasLtMatrixLayoutInit_internal(&out->input, sizeof out->input, CUDA_R_16BF, columns,
                                                    tokens, gemm->input_stride) &&
           !blas->cublasLtMatrixLayoutInit_internal(&out->output, sizeof out->output, output_type, rows,
                                                    tokens, gemm->output_stride);
}

/* Split sums are ruled out: they may use atomics or round their parts to bf16. */
static bool choose(const lt_cuda_blas *blas, description *described, cublasLtMatmulAlgo_t *algorithm) {
    static const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } limits[] = {{CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_NONE},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 16},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 16},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 16},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 16}};
    cublasLtMatmulPreferenceOpaque_t preference;
    if (blas->cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference))
        return false;
    for (size_t i = 0; i < LT_COUNT(limits); i++)
        if (blas->cublasLtMatmulPreferenceSetAttribute(&preference, limits[i].name, &limits[i].value,
                                                       sizeof limits[i].value))
            return false;
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    if (blas->cublasLtMatmulAlgoGetHeuristic(blas->handle, &described->operation, &described->weight,
                                             &described->input, &described->output, &described->output,
                                             &preference, 1, &best, &found) ||
        !found)
        return false;
    *algorithm = best.algo;
    return true;
}

bool lt_cuda_blas_multiply(lt_device *device, const lt_blas_gemm *gemm) {
    const lt_cuda_blas *blas = lt_cuda(device)->blas;
    description described;
    cublasLtMatmulAlgo_t algorithm;
    if (!blas || !describe(blas, gemm, &described) || !choose(blas, &described, &algorithm))
        return false;
    float one = 1, kept = gemm->accumulate ? 1 : 0;
    if (blas->cublasLtMatmul(blas->handle, &described.operation, &one, gemm->weight, &described.weight,
                             gemm->input, &described.input, &kept, gemm->output, &described.output,
                             gemm->output, &described.output, &algorithm, NULL, 0, lt_cuda(device)->stream))
        lt_cuda_fail(device, "a matrix product", "cuBLASLt refused the kernel that it had chosen");
    return true;
}
