#include "kernels/cuda/common.cuh"
#include "kernels/cuda/operations.h"

/* Enough loads in flight to fill the bus, from few multiprocessors: a step is computing beside this. */
enum { BLOCKS = 16, THREADS = 512, IN_FLIGHT = 4 };

static __global__ void __launch_bounds__(THREADS) copy_host_rows(const lt_copy_host_rows_args args) {
    lt_wait_for_inputs();
    for (int i = blockIdx.x; i < args.count; i += gridDim.x) {
        lt_byte_copy copy = lt_bytes_of_copy(&args, args.copies[i]);
        int64_t words =
            ((uintptr_t)copy.to | (uintptr_t)copy.from) % sizeof(int4) ? 0 : copy.bytes / sizeof(int4);
        for (int64_t first = threadIdx.x; first < words; first += IN_FLIGHT * THREADS) {
            int4 held[IN_FLIGHT];
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; j++)
                if (first + j * THREADS < words)
                    held[j] = __ldcs((const int4 *)copy.from + first + j * THREADS);
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; j++)
                if (first + j * THREADS < words)
                    __stcs((int4 *)copy.to + first + j * THREADS, held[j]);
        }
        for (int64_t byte = words * sizeof(int4) + threadIdx.x; byte < copy.bytes; byte += THREADS)
            copy.to[byte] = copy.from[byte];
    }
}

void lt_cuda_copy_host_rows(lt_exec exec, const lt_copy_host_rows_args *args) {
    lt_launch(exec.device, copy_host_rows, {(unsigned)LT_MIN(args->count, BLOCKS), THREADS}, *args);
}
