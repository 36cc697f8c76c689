/* Attention reads its batch while earlier kernels still run, so no kernel may start early beside one that
 * writes the batch. The linker hands every launch to this program, which therefore needs no GPU. */
#include "device/cuda/cuda_device.h"
#include "kernels/candidates.h"
#include "kernels/inputs.h"
#include "kernels/kernels.h"
#include "kernels/key_splits.h"
#include "kernels/validation.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static int launches;
static bool starts_early; /* whether the last launch may overlap the one before it */

cudaError_t record_launch(const cudaLaunchConfig_t *config, const void *kernel,
                          void **arguments) __asm__("__wrap_cudaLaunchKernelExC");

cudaError_t record_launch(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    (void)kernel, (void)arguments;
    launches++;
    starts_early = false;
    for (unsigned i = 0; i < config->numAttrs; i++)
        starts_early |= config->attrs[i].id == cudaLaunchAttributeProgrammaticStreamSerialization &&
                        config->attrs[i].val.programmaticStreamSerializationAllowed;
    return cudaSuccess;
}

static lt_cuda_device hopper = {.base = {.compute_capability = 90, .processors = 132}};
static const lt_exec exec = {.device = &hopper.base};

static void launch_other_kernel(int tokens) {
    lt_cuda_validation()->join_rows(exec.device, &(lt_join_rows_args){.tokens = tokens});
}

/* An empty grid launches nothing, so it must not use up the wait. */
static void assert_only_the_next_kernel_waits(void) {
    assert_int_equal(launches, 1);
    launch_other_kernel(0);
    launch_other_kernel(1);
    assert_false(starts_early);
    launch_other_kernel(1);
    assert_true(starts_early);
    launches = 0;
}

static void no_kernel_starts_beside_one_that_writes_a_batch(void **state) {
    (void)state;
    const lt_kernels *kernels = lt_cuda_kernels();
    kernels->change_table(exec, NULL, NULL, 1);
    assert_only_the_next_kernel_waits();
    kernels->prepare_batch(exec, &(lt_prepare_batch_args){.sequences = 1, .tokens = 1});
    assert_only_the_next_kernel_waits();
    kernels->block_scores(exec, &(lt_block_scores_args){.tokens = 1});
    assert_only_the_next_kernel_waits();
    kernels->split_keys(exec, &(lt_split_keys_args){.splits = 1});
    assert_only_the_next_kernel_waits();
    lt_cuda_validation()->sanitize_batch(exec.device, &(lt_sanitize_batch_args){.sequences = 1});
    assert_only_the_next_kernel_waits();
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_kernel_starts_beside_one_that_writes_a_batch)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
