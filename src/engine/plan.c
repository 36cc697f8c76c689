#include "engine/plan.h"

#include "checkpoint/config.h"
#include "engine/runner.h"
#include "engine/scheduler.h"

#include <stdlib.h>

/* A GPU's context, its code and the graphs take memory that we do not allocate ourselves. */
static const uint64_t driver_bytes = LT_GIB, graph_bytes = 512 * LT_MIB;

static double gib(uint64_t bytes) {
    return (double)bytes / LT_GIB;
}

void lt_copy_sized(void *to, const void *from) {
    size_t size = LT_MIN(*(size_t *)to, *(const size_t *)from);
    if (size > sizeof size)
        memcpy((char *)to + sizeof size, (const char *)from + sizeof size, size - sizeof size);
}

latens_status lt_device_open(const latens_options *options, lt_device **device, latens_error *error) {
    if (options->device != LT_CHOOSE_CPU) {
        latens_status status = lt_cuda_device_create(0, device, error);
        if (status != LATENS_NOT_FOUND || options->device == LT_CHOOSE_CUDA)
            return status;
    }
    return lt_cpu_device_create(options->threads, device, error);
}

static lt_model_settings choose_settings(const latens_options *options, const lt_device *device) {
    static const lt_device absent_gpu = {.kind = LT_DEVICE_CUDA};
    device = device ? device : &absent_gpu;
    bool gpu = device->kind == LT_DEVICE_CUDA;
    lt_dtype dtype = options->float32 ? LT_F32 : LT_BF16;
    int tokens = options->max_num_batched_tokens ? options->max_num_batched_tokens : gpu ? 8192 : 512;
    int sequences = options->max_num_seqs ? options->max_num_seqs : gpu ? 256 : 64;
    if (!options->max_num_batched_tokens)
        tokens = LT_MAX(tokens, sequences);
    return (lt_model_settings){.target = lt_target_of(device, dtype),
                               .dtype = dtype,
                               .cache_format = options->cache_format,
                               .quantize = options->quantize,
                               .max_tokens = tokens,
                               .max_sequences = LT_MIN(sequences, tokens)};
}

static latens_status read_config(const char *model, const latens_options *options, lt_hub_files files,
                                 lt_blueprint *blueprint, latens_error *error) {
    free(blueprint->folder);
    json_object_put(blueprint->config);
    blueprint->folder = NULL;
    blueprint->config = NULL;
    LT_TRY(lt_hub_resolve(model, options->revision, files, &options->observer, &blueprint->folder, error));
    return lt_config_load(blueprint->folder, options->hf_overrides, &blueprint->config, error);
}

static lt_step_limits limits_for(const lt_blueprint *blueprint, int max_length, int64_t pages) {
    const lt_geometry *geometry = &blueprint->geometry;
    pages = LT_MIN(pages, INT32_MAX / geometry->page_tokens); /* slots are numbered in 32 bits */
    return (lt_step_limits){.seats = blueprint->model->settings.max_sequences,
                            .tokens = blueprint->model->settings.max_tokens,
                            .max_length = max_length,
                            .pages_per_seat = (int)lt_ceil_div(max_length, geometry->page_tokens),
                            .pages = (int)pages,
                            .slots =
                                geometry->pages_per_state ? (int)(pages / geometry->pages_per_state) : 0};
}

/* The bytes for the cache, given what the weights and the workspace take. */
static latens_status budget_cache(const lt_blueprint *blueprint, const latens_options *options,
                                  uint64_t taken, uint64_t *bytes, latens_error *error) {
    uint64_t total = blueprint->plan.device_bytes, usable = total, asked = options->kv_cache_memory_bytes;
    bool gpu = blueprint->model->settings.target.kind == LT_DEVICE_CUDA;
    if (gpu) {
        usable = asked ? total : (uint64_t)((double)total * options->gpu_memory_utilization);
        usable -= LT_MIN(usable, driver_bytes);
    }
    if (gpu && blueprint->device) {
        uint64_t free_bytes;
        blueprint->device->ops->memory(blueprint->device, &free_bytes, &total);
        usable = LT_MIN(usable, free_bytes - LT_MIN(free_bytes, graph_bytes));
    }
    if (taken >= usable)
        return LT_FAIL(
            error, LATENS_NO_MEMORY,
            "the model does not fit: its weights take %.2f GiB and its workspace %.2f GiB, and %.2f GiB "
            "can be used; free some memory, %slower --max-num-batched-tokens, or use a larger device",
            gib(blueprint->model->weight_bytes), gib(taken - blueprint->model->weight_bytes), gib(usable),
            gpu ? "raise --gpu-memory-utilization, " : "");
    if (asked > usable - taken)
        return LT_FAIL_PARAM(
            error, LATENS_NO_MEMORY, "kv-cache-memory-bytes",
            "--kv-cache-memory-bytes asks for %.2f GiB, but %.2f GiB are left beside the model", gib(asked),
            gib(usable - taken));
    /* The CPU's memory is shared with other programs. */
    *bytes = asked ? asked : (usable - taken) / (gpu ? 1 : 2);
    return LATENS_OK;
}

static int longest_that_fits(const lt_geometry *geometry, int64_t pages, int limit) {
    int low = 0, high = limit;
    while (low < high) {
        int middle = high - (high - low) / 2;
        if (lt_scheduler_pages_needed(geometry, middle) <= pages)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static latens_status plan_limits(lt_blueprint *blueprint, const latens_options *options,
                                 latens_error *error) {
    const lt_model *model = blueprint->model;
    const lt_geometry *geometry = &blueprint->geometry;
    int wanted = options->max_model_len ? options->max_model_len : model->max_length;
    if (wanted > model->max_length)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "max-model-len",
            "--max-model-len %d is above the model's limit of %d; lower it, or raise the limit in "
            "the config with --hf-overrides",
            wanted, model->max_length);
    /* The tables grow with the cache, so bound them by a cache of the whole device. */
    lt_step_limits most =
        limits_for(blueprint, wanted, (int64_t)(blueprint->plan.device_bytes / geometry->page_bytes));
    if ((int64_t)most.seats * most.pages_per_seat > INT32_MAX)
        return LT_FAIL(
            error, LATENS_INVALID,
            "the page tables would be too large; lower --max-num-seqs or --max-model-len, or raise "
            "--block-size");
    uint64_t cache_bytes, taken = model->weight_bytes + lt_runner_workspace_bytes(model, geometry, &most);
    LT_TRY(budget_cache(blueprint, options, taken, &cache_bytes, error));

    int pages = limits_for(blueprint, wanted, (int64_t)(cache_bytes / geometry->page_bytes)).pages;
    int fits = longest_that_fits(geometry, pages, wanted);
    if (fits < 2 || (fits < wanted && options->max_model_len))
        return LT_FAIL_PARAM(error, LATENS_NO_MEMORY, "max-model-len",
                             "a cache of %.3f GiB holds a request of %d tokens, not %d; raise "
                             "--kv-cache-memory-bytes or lower --max-model-len",
                             gib(cache_bytes), fits, wanted);
    if (fits < wanted)
        lt_log(&options->observer, LATENS_LOG_WARNING,
               "requests are limited to %d of the model's %d tokens, which is what the cache holds", fits,
               wanted);
    blueprint->limits = limits_for(blueprint, fits, pages);
    return LATENS_OK;
}

static void summarize(lt_blueprint *blueprint) {
    const lt_model *model = blueprint->model;
    const lt_geometry *geometry = &blueprint->geometry;
    const lt_step_limits *limits = &blueprint->limits;
    blueprint->plan = (latens_plan){
        .size = sizeof(latens_plan),
        .device_bytes = blueprint->plan.device_bytes,
        .weight_bytes = model->weight_bytes,
        .workspace_bytes = lt_runner_workspace_bytes(model, geometry, limits),
        .cache_bytes = (uint64_t)limits->pages * (uint64_t)geometry->page_bytes,
        .cache_tokens = (uint64_t)limits->pages * (uint64_t)geometry->page_tokens,
        .token_bytes = (uint64_t)geometry->token_bytes,
        .state_bytes = (uint64_t)geometry->state_bytes,
        .step_bytes = model->weight_bytes - model->sparse_bytes,
        .expert_bytes = model->expert_bytes,
        .max_model_len = limits->max_length,
        .block_size = geometry->page_size,
        .max_num_seqs = limits->seats,
        .max_num_batched_tokens = limits->tokens,
    };
}

static latens_status plan_model(lt_blueprint *blueprint, const latens_options *options,
                                lt_model_settings settings, latens_error *error) {
    int page_size = options->block_size                      ? options->block_size
                    : settings.target.kind == LT_DEVICE_CUDA ? 64
                                                             : 16;
    lt_model_destroy(blueprint->model);
    LT_TRY(lt_model_describe(blueprint->config, blueprint->weights, settings, &options->observer,
                             &blueprint->model, error));
    LT_TRY(lt_geometry_make(&blueprint->model->registry, page_size, 1, &blueprint->geometry, error));
    LT_TRY(plan_limits(blueprint, options, error));
    summarize(blueprint);
    return LATENS_OK;
}

latens_status lt_blueprint_make(const char *model, const latens_options *options, lt_hub_files files,
                                uint64_t device_bytes, lt_blueprint *blueprint, latens_error *error) {
    *blueprint = (lt_blueprint){.plan.device_bytes = device_bytes};
    LT_TRY(read_config(model, options, LT_HUB_CONFIG, blueprint, error));
    if (!device_bytes || options->device == LT_CHOOSE_CPU)
        LT_TRY(lt_device_open(options, &blueprint->device, error));
    lt_device *device = blueprint->device;
    uint64_t free_bytes;
    if (!device_bytes)
        device->ops->memory(device, &free_bytes, &blueprint->plan.device_bytes);
    lt_model_settings settings = choose_settings(options, device);

    if (files == LT_HUB_WEIGHTS) { /* a model that cannot run here is refused before its download */
        latens_options quiet = *options;
        quiet.observer = (latens_observer){0};
        LT_TRY(plan_model(blueprint, &quiet, settings, error));
    }
    if (files != LT_HUB_CONFIG)
        LT_TRY(read_config(model, options, files, blueprint, error));
    if (files == LT_HUB_WEIGHTS)
        LT_TRY(lt_weights_open(blueprint->folder, &blueprint->weights, error));
    return plan_model(blueprint, options, settings, error);
}

void lt_blueprint_free(lt_blueprint *blueprint) {
    lt_model_destroy(blueprint->model);
    if (blueprint->device)
        blueprint->device->ops->destroy(blueprint->device);
    if (blueprint->weights)
        lt_weights_close(blueprint->weights);
    json_object_put(blueprint->config);
    free(blueprint->folder);
}

latens_status latens_plan_memory(const char *model, const latens_options *options, uint64_t device_bytes,
                                 latens_plan *plan, latens_error *error) {
    lt_blueprint blueprint;
    latens_status status = lt_blueprint_make(model, options, LT_HUB_CONFIG, device_bytes, &blueprint, error);
    if (status == LATENS_OK)
        lt_copy_sized(plan, &blueprint.plan);
    lt_blueprint_free(&blueprint);
    return status;
}

latens_status lt_model_registry(const char *model, const latens_options *options, lt_registry *registry,
                                latens_error *error) {
    lt_blueprint blueprint = {0};
    latens_status status = read_config(model, options, LT_HUB_CONFIG, &blueprint, error);
    if (status == LATENS_OK)
        status = lt_model_describe(blueprint.config, NULL, choose_settings(options, NULL), NULL,
                                   &blueprint.model, error);
    if (status == LATENS_OK) {
        *registry = blueprint.model->registry;
        blueprint.model->registry = (lt_registry){0};
    }
    lt_blueprint_free(&blueprint);
    return status;
}
