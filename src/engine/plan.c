#include "engine/plan.h"

#include "checkpoint/config.h"
#include "engine/runner.h"
#include "engine/scheduler.h"
#include "model/drafter.h"

#include <stdio.h>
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

static lt_model_settings choose_settings(const latens_options *options, const lt_device *device,
                                         lt_layout layout) {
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
                               .quantization = options->quantization,
                               .max_tokens = tokens,
                               .max_sequences = LT_MIN(sequences, tokens),
                               .layout = layout,
                               .drafting = options->draft.drafting};
}

static void close_files(lt_checkpoint_files *files) {
    if (files->weights)
        lt_weights_close(files->weights);
    json_object_put(files->config);
    free(files->folder);
    *files = (lt_checkpoint_files){0};
}

static latens_status open_files(const char *model, const latens_options *options, lt_hub_files wanted,
                                lt_checkpoint_files *files, latens_error *error) {
    close_files(files);
    LT_TRY(lt_hub_resolve(model, options->revision, wanted, &options->observer, &files->folder, error));
    LT_TRY(lt_config_load(files->folder, options->hf_overrides, &files->config, error));
    return wanted == LT_HUB_WEIGHTS ? lt_weights_open(files->folder, &files->weights, error) : LATENS_OK;
}

static latens_status blame_drafter(const latens_options *options, latens_status status, latens_error *error) {
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", options->draft.model ? "the draft model" : "--speculative-config");
    return status;
}

static latens_status read_config(const char *model, const latens_options *options, lt_hub_files wanted,
                                 lt_blueprint *blueprint, latens_error *error) {
    LT_TRY(open_files(model, options, wanted, &blueprint->files, error));
    latens_options plain = {.observer = options->observer};
    const char *draft = options->draft.model;
    return draft ? blame_drafter(options, open_files(draft, &plain, wanted, &blueprint->draft_files, error),
                                 error)
                 : LATENS_OK;
}

static uint64_t weight_bytes(const lt_blueprint *blueprint) {
    return blueprint->model->weight_bytes + (blueprint->drafter ? blueprint->drafter->weight_bytes : 0);
}

static uint64_t step_bytes(const lt_blueprint *blueprint) {
    const lt_model *model = blueprint->model, *drafter = blueprint->drafter;
    uint64_t bytes = model->weight_bytes - model->sparse_bytes;
    return bytes + (drafter ? lt_draft_step_bytes(drafter) : 0);
}

static lt_step_limits limits_for(const lt_blueprint *blueprint, int max_length, int64_t pages) {
    const lt_geometry *geometry = &blueprint->geometry;
    /* Slots are numbered in 32 bits. */
    pages = LT_MIN(pages, INT32_MAX / LT_MAX(geometry->page_tokens, geometry->window.pane_tokens));
    return (lt_step_limits){.seats = blueprint->model->settings.max_sequences,
                            .tokens = blueprint->model->settings.max_tokens,
                            .max_length = max_length,
                            .pages_per_seat = (int)lt_ceil_div(max_length, geometry->page_tokens),
                            .pages = (int)pages,
                            .slots = geometry->pages_per_state ? (int)(pages / geometry->pages_per_state) : 0,
                            .stages = blueprint->layout.stages,
                            .drafts = blueprint->model->settings.drafting.tokens};
}

/* The target's weights under other settings, from the config alone. */
static uint64_t target_bytes_with(const lt_blueprint *blueprint, lt_model_settings settings) {
    lt_model *model;
    latens_status status =
        lt_model_describe(blueprint->files.config, NULL, settings, &(latens_observer){0}, &model, NULL);
    uint64_t bytes = (status == LATENS_OK ? model : blueprint->model)->weight_bytes;
    lt_model_destroy(model);
    return bytes;
}

static uint64_t model_weight_bytes(const lt_blueprint *blueprint) {
    lt_model_settings settings = blueprint->model->settings;
    settings.layout = LT_ONE_RANK;
    return lt_layout_ranks(blueprint->layout) > 1 ? target_bytes_with(blueprint, settings)
                                                  : blueprint->model->weight_bytes;
}

static uint64_t weight_bytes_as(const lt_blueprint *blueprint, lt_quantization quantization) {
    lt_model_settings settings = blueprint->model->settings;
    settings.quantization = quantization;
    return weight_bytes(blueprint) - blueprint->model->weight_bytes + target_bytes_with(blueprint, settings);
}

/* Names the mildest --quantization that makes the model fit, if one does. */
static latens_status refuse_size(const lt_blueprint *blueprint, uint64_t workspace, uint64_t usable,
                                 latens_error *error) {
    char advice[96] = "", share[64] = "";
    int ranks = lt_layout_ranks(blueprint->layout);
    if (ranks > 1)
        snprintf(share, sizeof share, "on one of %d ranks, which share %.2f GiB, ", ranks,
                 gib(model_weight_bytes(blueprint)));
    for (lt_quantization q = LT_TO_INT8; q <= LT_TO_INT4 && !*advice; q++) {
        uint64_t bytes = weight_bytes_as(blueprint, q);
        if (q != blueprint->model->settings.quantization && bytes + workspace < usable)
            snprintf(advice, sizeof advice, "use --quantization %s (%.2f GiB of weights), ",
                     lt_quantization_name(q), gib(bytes));
    }
    bool gpu = blueprint->model->settings.target.kind == LT_DEVICE_CUDA;
    return LT_FAIL(error, LATENS_NO_MEMORY,
                   "the model does not fit: %sits weights take %.2f GiB and its workspace %.2f GiB, and %.2f "
                   "GiB can be used; %sfree some memory, %slower --max-num-batched-tokens, or use more ranks",
                   share, gib(weight_bytes(blueprint)), gib(workspace), gib(usable), advice,
                   gpu ? "raise --gpu-memory-utilization, " : "");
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
        free_bytes /= (uint64_t)blueprint->sharers;
        usable = LT_MIN(usable, free_bytes - LT_MIN(free_bytes, graph_bytes));
    }
    if (taken >= usable)
        return refuse_size(blueprint, taken - weight_bytes(blueprint), usable, error);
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

static latens_status count_pages(lt_blueprint *blueprint, const latens_options *options,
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
    if (lt_page_table_at(&most, lt_group_count(geometry), 0) > INT32_MAX)
        return LT_FAIL(
            error, LATENS_INVALID,
            "the page tables would be too large; lower --max-num-seqs or --max-model-len, or raise "
            "--block-size");
    uint64_t cache_bytes = 0, taken = weight_bytes(blueprint) +
                                      lt_runner_workspace_bytes(model, blueprint->drafter, geometry, &most);
    LT_TRY(budget_cache(blueprint, options, taken, &cache_bytes, error));

    blueprint->limits = limits_for(blueprint, wanted, (int64_t)(cache_bytes / geometry->page_bytes));
    return LATENS_OK;
}

static uint64_t attended_bytes(const lt_blueprint *blueprint) {
    const lt_registry *registry = lt_blueprint_registry(blueprint);
    const lt_model *model = blueprint->model;
    int64_t bytes = 0;
    for (size_t i = 0; model->spec.indexer.k && i < registry->entries.count; i++) {
        const lt_cache_entry *entry = &registry->entries.items[i];
        if (entry->stage == 0 && entry->name == registry->entries.items[model->attention_entry].name)
            bytes += lt_row_bytes(entry->format, entry->dtype, entry->elements);
    }
    return (uint64_t)bytes;
}

static void summarize(lt_blueprint *blueprint) {
    const lt_model *model = blueprint->model;
    const lt_geometry *geometry = &blueprint->geometry;
    const lt_step_limits *limits = &blueprint->limits;
    blueprint->plan = (latens_plan){
        .size = sizeof(latens_plan),
        .device_bytes = blueprint->plan.device_bytes,
        .weight_bytes = weight_bytes(blueprint),
        .workspace_bytes = lt_runner_workspace_bytes(model, blueprint->drafter, geometry, limits),
        .cache_bytes = (uint64_t)limits->pages * (uint64_t)geometry->page_bytes,
        .cache_tokens = (uint64_t)limits->pages * (uint64_t)geometry->page_tokens,
        .token_bytes = (uint64_t)geometry->token_bytes,
        .state_bytes = (uint64_t)geometry->state_bytes,
        .step_bytes = step_bytes(blueprint),
        .expert_bytes = model->expert_bytes,
        .max_model_len = limits->max_length,
        .block_size = geometry->page_size,
        .max_num_seqs = limits->seats,
        .max_num_batched_tokens = limits->tokens,
        .num_speculative_tokens = limits->drafts,
        .attended_tokens = model->spec.indexer.k,
        .attended_bytes = attended_bytes(blueprint),
        .model_weight_bytes = model_weight_bytes(blueprint),
        .window_bytes = (uint64_t)geometry->window_token_bytes,
        .window_tokens = model->attention->options.window,
    };
}

latens_status lt_blueprint_fit(lt_blueprint *blueprint, const latens_options *options, int pages,
                               latens_error *error) {
    int wanted = blueprint->limits.max_length, fits = longest_that_fits(&blueprint->geometry, pages, wanted);
    if (fits < 2 || (fits < wanted && options->max_model_len))
        return LT_FAIL_PARAM(error, LATENS_NO_MEMORY, "max-model-len",
                             "a cache of %.3f GiB holds a request of %d tokens, not %d; raise "
                             "--kv-cache-memory-bytes or lower --max-model-len",
                             gib((uint64_t)(pages * blueprint->geometry.page_bytes)), fits, wanted);
    if (fits < wanted)
        lt_log(&options->observer, LATENS_LOG_WARNING,
               "requests are limited to %d of the model's %d tokens, which is what the cache holds", fits,
               wanted);
    blueprint->limits = limits_for(blueprint, fits, pages);
    summarize(blueprint);
    return LATENS_OK;
}

static latens_status describe(lt_blueprint *b, const latens_options *options, latens_error *error) {
    const lt_draft_options *draft = &options->draft;
    lt_model_settings settings = choose_settings(options, b->device, b->layout);
    if (draft->drafting.tokens >= settings.max_tokens)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "max-num-batched-tokens",
                             "--max-num-batched-tokens must be above num_speculative_tokens, which is %d",
                             draft->drafting.tokens);
    lt_model_destroy(b->drafter);
    lt_model_destroy(b->model);
    b->drafter = NULL;
    LT_TRY(
        lt_model_describe(b->files.config, b->files.weights, settings, &options->observer, &b->model, error));
    if (options->expects_packed && !b->model->format.rules.count)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "quantization",
                             "--quantization compressed-tensors needs a checkpoint in that format; int8 and "
                             "int4 convert others");
    if (draft->method == LT_DRAFT_NONE || draft->method == LT_DRAFT_NGRAM)
        return LATENS_OK;
    const lt_checkpoint_files *files = draft->model ? &b->draft_files : &b->files;
    settings.role = draft->drafting.taps ? LT_DSPARK : draft->model ? LT_OWN_DRAFTER : LT_MTP_LAYER;
    settings.drafts_for = b->model;
    settings.quantization = draft->model ? LT_UNQUANTIZED : settings.quantization;
    settings.cache_format = draft->has_cache_format ? draft->cache_format : settings.cache_format;
    return blame_drafter(
        options,
        lt_model_describe(files->config, files->weights, settings, &options->observer, &b->drafter, error),
        error);
}

lt_drafter_traits lt_blueprint_drafter(const lt_blueprint *blueprint, const latens_options *options) {
    const lt_draft_options *draft = &options->draft;
    if (draft->method == LT_DRAFT_NGRAM)
        return (lt_drafter_traits){draft->lookup_min, draft->lookup_max};
    const lt_model *drafter = blueprint->drafter;
    if (!drafter)
        return (lt_drafter_traits){0};
    if (drafter->settings.role == LT_MTP_LAYER)
        return (lt_drafter_traits){.repeats_token = drafter->hidden_entry < 0};
    if (drafter->settings.role == LT_DSPARK)
        return (lt_drafter_traits){.spare_rows = !drafter->spec.dspark.anchor_guesses};
    size_t first = blueprint->model->registry.entries.count;
    return (lt_drafter_traits){.has_states = lt_registry_has_states(&drafter->registry, first)};
}

static latens_status plan_model(lt_blueprint *blueprint, const latens_options *options, latens_error *error) {
    LT_TRY(describe(blueprint, options, error));
    lt_shard shard = lt_layout_shard(blueprint->layout);
    int usual = blueprint->model->settings.target.kind == LT_DEVICE_CUDA ? 64 : 16;
    int page_size = options->block_size ? options->block_size : LT_MAX(usual, shard.interleave);
    LT_TRY(lt_geometry_make(lt_blueprint_registry(blueprint), page_size, shard.ranks, &blueprint->geometry,
                            error));
    lt_window *window = &blueprint->geometry.window;
    if (window->tokens && lt_has_pool(options)) /* which saves a chunk when it is whole */
        window->tokens = LT_MAX(window->tokens, LT_CHUNK);
    return count_pages(blueprint, options, error);
}

static latens_options quietly(const latens_options *options) {
    latens_options quiet = *options;
    quiet.observer = (latens_observer){0};
    return quiet;
}

latens_status lt_blueprint_make(lt_blueprint *blueprint, const char *model, const latens_options *options,
                                lt_hub_files files, latens_error *error) {
    LT_TRY(read_config(model, options, LT_HUB_CONFIG, blueprint, error));
    if (!blueprint->plan.device_bytes) {
        uint64_t free_bytes, total;
        blueprint->device->ops->memory(blueprint->device, &free_bytes, &total);
        blueprint->plan.device_bytes = total / (uint64_t)blueprint->sharers;
    }
    if (files == LT_HUB_WEIGHTS) { /* a model that cannot run here is refused before its download */
        latens_options quiet = quietly(options);
        LT_TRY(plan_model(blueprint, &quiet, error));
        LT_TRY(lt_blueprint_fit(blueprint, &quiet, blueprint->limits.pages, error));
    }
    if (files != LT_HUB_CONFIG)
        LT_TRY(read_config(model, options, files, blueprint, error));
    return plan_model(blueprint, options, error);
}

void lt_blueprint_free(lt_blueprint *blueprint) {
    lt_model_destroy(blueprint->drafter);
    lt_model_destroy(blueprint->model);
    if (blueprint->device)
        blueprint->device->ops->destroy(blueprint->device);
    close_files(&blueprint->files);
    close_files(&blueprint->draft_files);
}

/* The first rank of a stage has the most weights, and the fullest stage limits all. */
static latens_status plan_all_stages(lt_blueprint *b, const char *model, const latens_options *options,
                                     latens_error *error) {
    LT_TRY(lt_options_layout(options, &b->layout, error));
    if (!b->plan.device_bytes || options->device == LT_CHOOSE_CPU)
        LT_TRY(lt_device_open(options, &b->device, error));
    b->sharers = b->device && b->device->kind == LT_DEVICE_CPU ? lt_layout_ranks(b->layout) : 1;
    LT_TRY(lt_blueprint_make(b, model, options, LT_HUB_CONFIG, error));
    int pages = b->limits.pages;
    latens_options quiet = quietly(options);
    for (int stage = b->layout.stages - 1; stage >= 0 && b->layout.stages > 1; stage--) {
        b->layout.rank = stage * b->layout.tensor;
        LT_TRY(plan_model(b, &quiet, error));
        pages = LT_MIN(pages, b->limits.pages);
    }
    return lt_blueprint_fit(b, options, pages, error);
}

latens_status latens_plan_memory(const char *model, const latens_options *options, uint64_t device_bytes,
                                 latens_plan *plan, latens_error *error) {
    lt_blueprint blueprint = {.plan.device_bytes = device_bytes};
    latens_status status = plan_all_stages(&blueprint, model, options, error);
    if (status == LATENS_OK)
        lt_copy_sized(plan, &blueprint.plan);
    lt_blueprint_free(&blueprint);
    return status;
}

static latens_status describe_config(lt_blueprint *blueprint, const char *model,
                                     const latens_options *options, latens_error *error) {
    latens_options quiet = quietly(options);
    LT_TRY(read_config(model, options, LT_HUB_CONFIG, blueprint, error));
    return describe(blueprint, &quiet, error);
}

latens_status lt_check_before_launch(const char *model, const latens_options *options, latens_error *error) {
    lt_blueprint blueprint = {0};
    LT_TRY(lt_pool_options_check(options, error));
    LT_TRY(lt_options_layout(options, &blueprint.layout, error));
    latens_status status = describe_config(&blueprint, model, options, error);
    if (status == LATENS_OK)
        status = read_config(model, options, lt_files_to_run(options), &blueprint, error);
    lt_blueprint_free(&blueprint);
    return status;
}

latens_status lt_model_registry(const char *model, const latens_options *options, lt_registry *registry,
                                lt_drafter_traits *drafter, latens_error *error) {
    lt_blueprint blueprint = {.layout = LT_ONE_RANK};
    latens_status status = describe_config(&blueprint, model, options, error);
    if (status == LATENS_OK) {
        lt_model *last = blueprint.drafter ? blueprint.drafter : blueprint.model;
        *drafter = lt_blueprint_drafter(&blueprint, options);
        *registry = last->registry;
        last->registry = (lt_registry){0};
    }
    lt_blueprint_free(&blueprint);
    return status;
}
