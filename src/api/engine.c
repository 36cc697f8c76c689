/* latens/engine.h. */
#include "engine/engine.h"
#include "comm/launch.h"

#include "api/arguments.h"

#include <stdlib.h>

const latens_option_info *latens_option_at(size_t index) {
    return lt_option_at(index);
}

latens_status latens_options_create(const latens_observer *observer, latens_options **options,
                                    latens_error *error) {
    return lt_options_create(observer, options, error);
}

void latens_options_destroy(latens_options *options) {
    lt_options_destroy(options);
}

latens_status latens_options_set(latens_options *options, const char *name, const char *value,
                                 latens_error *error) {
    return lt_options_set(options, name, value, error);
}

int32_t latens_options_ranks(const latens_options *options) {
    return lt_options_ranks(options);
}

latens_status latens_plan_memory(const char *model, const latens_options *options, uint64_t device_bytes,
                                 latens_plan *plan, latens_error *error) {
    LT_TRY(LT_CHECK_SIZE(plan, "plan", error));
    return lt_plan_memory(model, options, device_bytes, plan, error);
}

latens_status latens_launch_ranks(int32_t ranks, const char *const *command, latens_error *error) {
    if (ranks < 1 || !command || !command[0])
        return LT_FAIL(error, LATENS_INVALID, "launching needs a command and at least one rank");
    return lt_launch_ranks(ranks, command, error);
}

int32_t latens_launched_rank(void) {
    int rank, size;
    lt_launcher_says(&rank, &size);
    return size > 1 ? rank : -1;
}

latens_status latens_engine_create(const char *model, const latens_options *options, latens_engine **engine,
                                   latens_error *error) {
    *engine = NULL;
    if (lt_options_ranks(options) > 1 && latens_launched_rank() > 0)
        return LT_FAIL(error, LATENS_INVALID,
                       "only rank 0 creates the engine; the others call latens_engine_follow");
    return lt_engine_create(model, options, engine, error);
}

latens_status latens_engine_follow(const char *model, const latens_options *options, latens_error *error) {
    if (latens_launched_rank() < 1 || lt_options_ranks(options) == 1)
        return LT_FAIL(error, LATENS_INVALID,
                       "only the ranks after the first of an engine with several can follow it");
    return lt_engine_follow(model, options, error);
}

void latens_engine_destroy(latens_engine *engine) {
    lt_engine_destroy(engine);
}

const latens_engine_info *latens_engine_describe(const latens_engine *engine) {
    return &engine->info;
}

latens_status latens_engine_health(latens_engine *engine, latens_error *error) {
    return lt_engine_health(engine, error);
}

void latens_request_init(const latens_engine *engine, latens_request *request, size_t size) {
    if (size == sizeof *request)
        lt_request_defaults(&engine->rules, request);
    else
        request->size = size;
}

latens_status latens_request_check(const latens_engine *engine, const latens_request *request,
                                   latens_error *error) {
    LT_TRY(LT_CHECK_SIZE(request, "request", error));
    return lt_request_check(&engine->rules, request, error);
}

latens_status latens_engine_submit(latens_engine *engine, const latens_request *request, uint64_t *id,
                                   latens_error *error) {
    return latens_engine_submit_batch(engine, request, 1, id, error);
}

latens_status latens_engine_submit_batch(latens_engine *engine, const latens_request *requests, size_t count,
                                         uint64_t *ids, latens_error *error) {
    for (size_t i = 0; i < count; i++)
        LT_TRY(latens_request_check(engine, &requests[i], error));
    return lt_engine_submit(engine, requests, count, ids, error);
}

void latens_engine_cancel(latens_engine *engine, uint64_t id) {
    lt_engine_cancel(engine, id);
}

latens_output *latens_engine_next(latens_engine *engine, int timeout_ms) {
    return lt_engine_next(engine, timeout_ms);
}

void latens_output_destroy(latens_output *output) {
    free(output);
}

int latens_engine_output_fd(const latens_engine *engine) {
    return engine->output_fd;
}

latens_status latens_engine_stats(latens_engine *engine, latens_stats *stats) {
    LT_TRY(LT_CHECK_SIZE(stats, "stats", NULL));
    lt_engine_stats(engine, 0, engine->core_count, stats);
    return LATENS_OK;
}

latens_status latens_engine_rank_stats(latens_engine *engine, int32_t data_parallel_rank,
                                       latens_stats *stats) {
    LT_TRY(LT_CHECK_SIZE(stats, "stats", NULL));
    if (data_parallel_rank < 0 || data_parallel_rank >= engine->core_count)
        return LATENS_INVALID;
    lt_engine_stats(engine, data_parallel_rank, 1, stats);
    return LATENS_OK;
}

void latens_engine_reset_prefix_cache(latens_engine *engine) {
    lt_engine_reset_prefix_cache(engine);
}
