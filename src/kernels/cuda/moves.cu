#include "kernels/cuda/common.cuh"
#include "kernels/cuda/operations.h"

/* Enough loads in flight to fill the bus, from few multiprocessors: a step is computing beside this. */
enum { BLOCKS = 16, THREADS = 512, IN_FLIGHT = 4 };

static __global__ void __launch_bounds__(THREADS) move_rows(const lt_move_rows_args args) {
    lt_wait_for_inputs();
    for (int i = blockIdx.x; i < args.count; i += gridDim.x) {
        lt_byte_move move = lt_bytes_of_move(&args, args.moves[i]);
        int64_t words =
            ((uintptr_t)move.to | (uintptr_t)move.from) % sizeof(int4) ? 0 : move.bytes / sizeof(int4);
        for (int64_t first = threadIdx.x; first < words; first += IN_FLIGHT * THREADS) {
            int4 held[IN_FLIGHT];
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; j++)
                if (first + j * THREADS < words)
                    held[j] = __ldcs((const int4 *)move.from + first + j * THREADS);
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; j++)
                if (first + j * THREADS < words)
                    __stcs((int4 *)move.to + first + j * THREADS, held[j]);
        }
        for (int64_t byte = words * sizeof(int4) + threadIdx.x; byte < move.bytes; byte += THREADS)
            move.to[byte] = move.from[byte];
    }
}

void lt_cuda_move_rows(lt_exec exec, const lt_move_rows_args *args) {
    lt_launch(exec.device, move_rows, {(unsigned)LT_MIN(args->count, BLOCKS), THREADS}, *args);
}
