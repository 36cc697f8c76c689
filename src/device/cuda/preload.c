#include "device/cuda/preload.h"

#include "device/cuda/blas.h"

#include <stdlib.h>

/* The linker names the ends of a section. */
extern const void *const FIRST_FILE[] __asm__("__start_" LT_KERNEL_FILES);
extern const void *const FILES_END[] __asm__("__stop_" LT_KERNEL_FILES);

enum { FIRST_DRIVER = 12040 }; /* that can list a module's kernels */

typedef struct driver {
    CUresult (*module_of)(CUmodule *module, CUfunction function);
    CUresult (*count)(unsigned *count, CUmodule module);
    CUresult (*list)(CUfunction *functions, unsigned count, CUmodule module);
    CUresult (*load)(CUfunction function);
} driver;

/* A file without code for this card fails, and none of its kernels will be launched. */
static void load_file(const driver *cu, const void *kernel) {
    CUfunction known;
    CUmodule module;
    unsigned count = 0;
    if (cudaGetFuncBySymbol(&known, kernel) != cudaSuccess || !cu->load || cu->module_of(&module, known) ||
        cu->count(&count, module) || !count)
        return;
    CUfunction *all = calloc(count, sizeof(CUfunction));
    if (all && cu->list(all, count, module) == CUDA_SUCCESS)
        for (unsigned i = 0; i < count; i++)
            cu->load(all[i]);
    free(all);
}

/* cuBLASLt has a module for each type of output. Products of the counters leave them zero. */
static void load_gemms(lt_device *device) {
    enum { SIZE = 128, ELEMENTS = SIZE * SIZE };
    _Static_assert(3 * ELEMENTS <= LT_CUDA_COUNTERS, "three matrices fit");
    unsigned *zeros = lt_cuda(device)->counters;
    for (int wide = 0; wide < 2; wide++)
        lt_cuda_blas_multiply(device, &(lt_blas_gemm){SIZE, SIZE, SIZE, zeros, zeros + ELEMENTS,
                                                      zeros + ELEMENTS + ELEMENTS, SIZE, SIZE,
                                                      wide ? LT_F32 : LT_BF16, wide});
}

void lt_cuda_preload(lt_device *device) {
    driver cu = {0};
    *(void **)&cu.module_of = lt_cuda_driver_function("cuFuncGetModule", FIRST_DRIVER);
    *(void **)&cu.count = lt_cuda_driver_function("cuModuleGetFunctionCount", FIRST_DRIVER);
    *(void **)&cu.list = lt_cuda_driver_function("cuModuleEnumerateFunctions", FIRST_DRIVER);
    *(void **)&cu.load = lt_cuda_driver_function("cuFuncLoad", FIRST_DRIVER);
    for (const void *const *file = FIRST_FILE; file != FILES_END; file++)
        load_file(&cu, *file);
    cudaGetLastError();
    load_gemms(device);
}
