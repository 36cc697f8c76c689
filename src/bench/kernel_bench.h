/* What the benchmarks of single kernels share: a device, its memory, and the method of timing. */
#ifndef LT_BENCH_KERNEL_BENCH_H
#define LT_BENCH_KERNEL_BENCH_H

#include "base/containers.h"
#include "kernels/scratch.h"

typedef struct cli_allocation {
    void *memory;
    size_t bytes;
} cli_allocation;

typedef struct cli_kernel_bench {
    lt_device *device;
    const lt_kernels *kernels;
    lt_target target; /* bf16 on a GPU, fp32 on the CPU */
    double bandwidth; /* of reading, in bytes a second */
    LT_VEC(cli_allocation) allocations;
    bool out_of_memory;
} cli_kernel_bench;

/* `device` is "auto", "cpu" or "cuda". Close the zeroed bench whether or not this succeeds. */
latens_status cli_kernel_bench_open(cli_kernel_bench *bench, const char *device, latens_error *error);
void cli_kernel_bench_close(cli_kernel_bench *bench);

/* Device memory that lasts until the bench is cleared or closed. When there is no room these return NULL, and
 * cli_kernel_bench_time fails without running anything. */
void *cli_kernel_bench_allocate(cli_kernel_bench *bench, size_t bytes);
void *cli_kernel_bench_copy(cli_kernel_bench *bench, const void *values, size_t bytes);
void *cli_kernel_bench_random(cli_kernel_bench *bench, lt_dtype dtype, size_t count, float mean,
                              float deviation);
void cli_kernel_bench_clear(cli_kernel_bench *bench);

/* The median time of what `work` queues, replayed as a graph where the device has them, with its caches
 * flushed before each run. */
latens_status cli_kernel_bench_time(cli_kernel_bench *bench, void (*work)(void *context), void *context,
                                    double *seconds, latens_error *error);

#endif
