#include "comm/link_test.h"

#include "device/workspace.h"
#include "kernels/backend.h"

#include <stdlib.h>
#include <xxhash.h>

enum { CALLS_TIMED = 8 };

static const lt_kernels *kernels_of(const lt_link_test *test) {
    return lt_device_kernels(test->group->device);
}

static lt_exec exec_of(const lt_link_test *test) {
    return (lt_exec){.device = test->group->device};
}

/* `parts` and `received` have room for a part from every rank, up to the size of an exchange. */
static void lay_out(lt_link_test *test) {
    lt_workspace workspace = {test->memory};
    size_t all =
        lt_link_test_bytes(test, LT_MAX(test->most_tokens, test->group->size * LT_MOST_EXCHANGED_TOKENS));
    test->parts = lt_workspace_take(&workspace, all);
    test->received = lt_workspace_take(&workspace, all);
    test->residual =
        lt_workspace_take(&workspace, lt_rows_bytes(test->most_tokens, LT_LINK_TEST_WIDTH, LT_F32));
    test->normed = lt_workspace_take(&workspace, lt_link_test_bytes(test, test->most_tokens));
    LT_WORKSPACE_ARRAY(&workspace, test->gains, LT_LINK_TEST_WIDTH);
    test->bytes = workspace.bytes;
}

latens_status lt_link_test_open(lt_link_test *test, lt_group *group, int most_tokens, latens_error *error) {
    lt_device *device = group->device;
    *test = (lt_link_test){.group = group,
                           .most_tokens = LT_MAX(most_tokens, LT_MOST_EXCHANGED_TOKENS),
                           .dtype = lt_device_backend(device)->has_bf16_activations ? LT_BF16 : LT_F32};
    lay_out(test);
    test->memory = device->ops->allocate(device, test->bytes);
    lay_out(test);
    size_t buffer_bytes =
        lt_sum_buffer_bytes(group->size, test->most_tokens, LT_LINK_TEST_WIDTH, test->dtype);
    double failed = lt_group_reserve(group, buffer_bytes, NULL) != LATENS_OK || !test->memory;
    LT_TRY(lt_largest_of_ranks(group, &failed, error));
    if (failed)
        return LT_FAIL(error, LATENS_NO_MEMORY, "a rank has no memory for testing its links");
    device->ops->fill(device, test->memory, 0, test->bytes);
    kernels_of(test)->fill_random(exec_of(test), test->gains, LT_F32, LT_LINK_TEST_WIDTH, 0, 1, 0.1f);
    return LATENS_OK;
}

void lt_link_test_close(lt_link_test *test) {
    lt_device *device = test->group->device;
    device->ops->synchronize(device, NULL);
    device->ops->release(device, test->memory, test->bytes);
    lt_group_reserve(test->group, 0, NULL);
}

static lt_add_norm_args sum_args(const lt_link_test *test, int tokens, int width, lt_dtype dtype) {
    return (lt_add_norm_args){.tokens = tokens,
                              .width = width,
                              .dtype = dtype,
                              .count = 1,
                              .parts = {test->parts, dtype, width},
                              .part_bytes = (int64_t)tokens * width * (int64_t)lt_dtype_bytes(dtype),
                              .residual = {test->residual, LT_F32, width},
                              .norm = {.weight = test->gains, .epsilon = 1e-6f},
                              .normed = {test->normed, dtype, width}};
}

static void communicate(const lt_link_test *test, lt_collective collective, const lt_add_norm_args *args) {
    if (collective == LT_SUM_AND_NORM)
        lt_add_norm_over_ranks(test->group, kernels_of(test), exec_of(test), args, false);
    else
        (collective == LT_ALL_GATHER ? lt_all_gather : lt_all_to_all)(
            test->group, test->parts, test->received, (size_t)args->part_bytes);
}

/* Checking. */

/* Most rounds have a few tokens, as decodes do. Narrow rows leave some of a row's memory out of use. */
static lt_add_norm_args round_args(const lt_link_test *test, int round) {
    uint64_t random = lt_mix64((uint64_t)round);
    int tokens = 1 + (int)(random % (round % 4 == 3 ? LT_MOST_EXCHANGED_TOKENS : 4));
    bool narrow = round % 3 == 1;
    return sum_args(test, tokens, narrow ? 8 + 8 * (int)(random >> 56) : LT_LINK_TEST_WIDTH,
                    narrow && round % 2 ? LT_F32 : test->dtype);
}

/* Makes the part that `sender` has for `receiver`. */
static void make_part(const lt_link_test *test, const lt_add_norm_args *args, void *parts, int index,
                      uint64_t stream, int sender, int receiver) {
    uint64_t seed = lt_mix64(lt_mix64(stream) + ((uint64_t)sender << 32 | (uint64_t)receiver));
    kernels_of(test)->fill_random(exec_of(test), (char *)parts + index * args->part_bytes, args->dtype,
                                  (size_t)args->tokens * (size_t)args->width, seed, 0, 1);
}

/* What is exchanged is added to the residual too, and so are the normed rows. */
static void run_collective(const lt_link_test *test, int round, lt_collective collective, bool alone) {
    const lt_group *group = test->group;
    uint64_t stream = (uint64_t)round * LT_COLLECTIVES + collective;
    lt_add_norm_args args = round_args(test, round);
    bool differs = collective == LT_ALL_TO_ALL; /* by receiver */
    for (int r = 0; r < group->size; r++)
        if (alone)
            make_part(test, &args, test->received, r, stream, r, differs ? group->rank : 0);
        else if (differs || r == 0)
            make_part(test, &args, test->parts, r, stream, group->rank, r);
    if (!alone)
        communicate(test, collective, &args);
    if (alone || collective != LT_SUM_AND_NORM) {
        args.count = group->size;
        args.parts.data = test->received;
        kernels_of(test)->add_norm(exec_of(test), &args);
    }
    args.count = 1;
    args.parts = args.normed;
    args.norm = (lt_norm){0};
    kernels_of(test)->add_norm(exec_of(test), &args);
}

/* A wait for a peer that has timed out is the caller's to find. */
static latens_status finish(const lt_link_test *test, latens_error *error) {
    const lt_group *group = test->group;
    LT_TRY(group->device->ops->synchronize(group->device, error));
    return group->failure.status ? lt_group_check(group, error) : LATENS_OK;
}

latens_status lt_link_test_run(lt_link_test *test, int rounds, bool alone, uint64_t *hash,
                               latens_error *error) {
    lt_device *device = test->group->device;
    size_t bytes = lt_rows_bytes(LT_MOST_EXCHANGED_TOKENS, LT_LINK_TEST_WIDTH, LT_F32);
    device->ops->fill(device, test->residual, 0, bytes);
    for (int round = 0; round < rounds; round++)
        for (lt_collective collective = 0; collective < LT_COLLECTIVES; collective++)
            run_collective(test, round, collective, alone);
    void *residual = malloc(bytes);
    if (!residual)
        return LT_FAIL_MEMORY(error);
    device->ops->download(device, residual, test->residual, bytes);
    latens_status status = finish(test, error);
    *hash = XXH3_64bits(residual, bytes);
    free(residual);
    return status;
}

/* Timing. */

static void queue_calls(const lt_link_test *test, lt_collective collective, const lt_add_norm_args *args,
                        lt_graph *graph) {
    if (graph)
        test->group->device->ops->launch_graph(test->group->device, graph);
    for (int i = 0; !graph && i < CALLS_TIMED; i++)
        communicate(test, collective, args);
}

/* The first run brings the ranks into step. */
static latens_status time_calls(const lt_link_test *test, lt_collective collective,
                                const lt_add_norm_args *args, lt_graph *graph, double *seconds,
                                latens_error *error) {
    lt_device *device = test->group->device;
    lt_event *start = device->ops->create_event(device), *end = device->ops->create_event(device);
    latens_status status = start && end ? LATENS_OK : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK) {
        queue_calls(test, collective, args, graph);
        device->ops->record(device, start);
        queue_calls(test, collective, args, graph);
        device->ops->record(device, end);
        status = finish(test, error);
    }
    if (status == LATENS_OK)
        *seconds = device->ops->seconds_between(device, start, end) / CALLS_TIMED;
    device->ops->destroy_event(device, start);
    device->ops->destroy_event(device, end);
    return status;
}

latens_status lt_link_test_time(lt_link_test *test, lt_collective collective, int tokens, double *seconds,
                                latens_error *error) {
    lt_device *device = test->group->device;
    lt_add_norm_args args = sum_args(test, tokens, LT_LINK_TEST_WIDTH, test->dtype);
    args.parts = lt_group_outbox(test->group, args.width, args.dtype);
    lt_graph *graph = NULL;
    if (device->ops->begin_graph) {
        device->ops->begin_graph(device);
        queue_calls(test, collective, &args, NULL);
        LT_TRY(device->ops->end_graph(device, &graph, error));
    }
    latens_status status = time_calls(test, collective, &args, graph, seconds, error);
    if (graph)
        device->ops->destroy_graph(device, graph);
    LT_TRY(status);
    return lt_largest_of_ranks(test->group, seconds, error);
}
