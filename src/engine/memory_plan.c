#include "engine/memory_plan.h"

#include "model/decoder.h"

#include <stdio.h>

static double gib(uint64_t bytes) {
    return (double)bytes / LT_GIB;
}

static const lt_backend *backend_of(const lt_engine_config *engine_config) {
    return lt_target_backend(engine_config->model->settings.target);
}

static lt_offload_sizes *offload_of(const lt_engine_config *engine_config) {
    return &engine_config->model->offload.counted;
}

/* On the device, whose memory may also be the host's. */
static uint64_t weight_bytes(const lt_engine_config *engine_config) {
    const lt_drafter *drafter = engine_config->drafter;
    uint64_t bytes = engine_config->model->weight_bytes;
    bytes += backend_of(engine_config)->uses_host_memory ? offload_of(engine_config)->host_bytes : 0;
    for (int i = 0; drafter && i < drafter->model_count; i++)
        bytes += drafter->models[i]->weight_bytes;
    return bytes;
}

static uint64_t step_bytes(const lt_engine_config *engine_config) {
    const lt_model *model = engine_config->model;
    uint64_t bytes = model->weight_bytes - model->conditionally_read_bytes;
    return bytes + (engine_config->drafter ? engine_config->drafter->needs.step_bytes : 0);
}

static uint64_t workspace_bytes(const lt_engine_config *engine_config, lt_step_limits limits) {
    lt_worker_config worker = lt_engine_config_worker(engine_config);
    const lt_offload_sizes *offload = offload_of(engine_config);
    worker.limits = limits;
    return (offload->host_bytes ? offload->buffer_bytes : 0) + lt_workspace_bytes(&worker) +
           lt_group_buffer_bytes(&worker);
}

static int graph_count(const lt_engine_config *engine_config, const latens_options *options) {
    return options->enforce_eager ? 0 : backend_of(engine_config)->graphs;
}

/* A graph holds the target's blocks, the drafter's for observing and for each draft token, and a block's
 * worth of kernels for each pass's inputs and for its sampling. */
static uint64_t graph_bytes(const lt_engine_config *engine_config, const latens_options *options) {
    const lt_drafter *drafter = engine_config->drafter;
    int blocks = engine_config->model->block_count + 2;
    for (int i = 0; drafter && i < drafter->model_count; i++)
        blocks += (1 + drafter->models[i]->settings.proposed_tokens) * (drafter->models[i]->block_count + 2);
    return (uint64_t)(graph_count(engine_config, options) * blocks) *
           backend_of(engine_config)->graph_block_bytes;
}

static lt_step_limits limits_for(const lt_engine_config *engine_config, int max_length, int64_t pages) {
    const lt_geometry *geometry = &engine_config->geometry;
    /* Slots are numbered in 32 bits. */
    pages = LT_MIN(pages, lt_most_pages(geometry));
    return (lt_step_limits){.batch_slots = engine_config->model->settings.max_sequences,
                            .tokens = engine_config->model->settings.max_tokens,
                            .max_length = max_length,
                            .pages_per_batch_slot = lt_table_length(geometry, max_length),
                            .pages = (int)pages,
                            .slots = lt_slot_count(geometry, (int)pages),
                            .stages = engine_config->layout.stages,
                            .logit_rows = engine_config->logit_rows,
                            .vocab = engine_config->model->vocab,
                            .drafts = engine_config->model->settings.draft_tokens,
                            .proposals = engine_config->drafter
                                             ? engine_config->drafter->models[0]->settings.proposed_tokens
                                             : 0};
}

/* The target's weights under other settings, from the config alone. */
static uint64_t target_bytes_with(const lt_engine_config *engine_config, lt_model_settings settings) {
    lt_model *model;
    latens_status status = lt_model_describe(lt_decoder(), engine_config->files.config, NULL, settings,
                                             &(latens_observer){0}, &model, NULL);
    uint64_t bytes = (status == LATENS_OK ? model : engine_config->model)->weight_bytes;
    lt_model_destroy(model);
    return bytes;
}

static uint64_t model_weight_bytes(const lt_engine_config *engine_config) {
    lt_model_settings settings = engine_config->model->settings;
    settings.layout = LT_ONE_RANK;
    settings.offload_bytes = 0;
    return lt_job_ranks(engine_config->layout) > 1
               ? target_bytes_with(engine_config, settings)
               : engine_config->model->weight_bytes + offload_of(engine_config)->host_bytes;
}

static uint64_t weight_bytes_as(const lt_engine_config *engine_config, lt_quantization quantization) {
    lt_model_settings settings = engine_config->model->settings;
    settings.quantization = quantization;
    return weight_bytes(engine_config) - engine_config->model->weight_bytes +
           target_bytes_with(engine_config, settings);
}

/* The whole GiB of --cpu-offload-gb that free the `lacking` bytes and room for the cache; 0 if none do.
 * Unless the options size the cache, it gets one request of the model's length, or else whatever all experts
 * leave. */
static int offload_that_fits(const lt_engine_config *engine_config, const latens_options *options,
                             uint64_t lacking) {
    const lt_offload_sizes *offload = offload_of(engine_config);
    const lt_geometry *geometry = &engine_config->geometry;
    int length = options->max_model_len ? options->max_model_len : engine_config->model->max_length;
    uint64_t without_cache = lacking + (offload->host_bytes ? offload->host_bytes : offload->buffer_bytes);
    uint64_t cache = options->kv_cache_memory_bytes
                         ? options->kv_cache_memory_bytes
                         : (uint64_t)(lt_pages_needed(geometry, length) * geometry->page_bytes);
    uint64_t least_cache = options->kv_cache_memory_bytes || options->max_model_len
                               ? cache
                               : (uint64_t)(lt_pages_needed(geometry, 2) * geometry->page_bytes);
    if (backend_of(engine_config)->uses_host_memory || without_cache + least_cache > offload->routed_bytes)
        return 0;
    return (int)ceil(gib(LT_MIN(without_cache + cache, offload->routed_bytes)));
}

/* Names the --cpu-offload-gb and the mildest --quantization that make the model fit, if any do. */
static latens_status refuse_size(const lt_engine_config *engine_config, const latens_options *options,
                                 uint64_t workspace, uint64_t usable, latens_error *error) {
    char advice[96] = "", share[64] = "", offload[64] = "";
    int offload_gib =
        offload_that_fits(engine_config, options, weight_bytes(engine_config) + workspace - usable);
    if (offload_gib)
        snprintf(offload, sizeof offload, "use --cpu-offload-gb %d, ", offload_gib);
    int ranks = lt_job_ranks(engine_config->layout);
    if (ranks > 1)
        snprintf(share, sizeof share, "on one of %d ranks, which share %.2f GiB, ", ranks,
                 gib(model_weight_bytes(engine_config)));
    for (lt_quantization q = LT_TO_INT8; q <= LT_TO_INT4 && !*advice; q++) {
        uint64_t bytes = weight_bytes_as(engine_config, q);
        if (q != engine_config->model->settings.quantization && bytes + workspace < usable)
            snprintf(advice, sizeof advice, "use --quantization %s (%.2f GiB of weights), ",
                     lt_quantization_name(q), gib(bytes));
    }
    bool gpu = !backend_of(engine_config)->uses_host_memory;
    return LT_FAIL(
        error, LATENS_NO_MEMORY,
        "the model does not fit: %sits weights take %.2f GiB and its workspace %.2f GiB, and %.2f "
        "GiB can be used; %s%sfree some memory, %slower --max-num-batched-tokens, or use more ranks",
        share, gib(weight_bytes(engine_config)), gib(workspace), gib(usable), offload, advice,
        gpu ? "raise --gpu-memory-utilization, " : "");
}

/* The bytes for the cache, given what the weights and the workspace take. Also sizes the expert cache. */
static latens_status budget_cache(const lt_engine_config *engine_config, const latens_options *options,
                                  uint64_t taken, uint64_t *bytes, latens_error *error) {
    uint64_t total = engine_config->plan.device_bytes, usable = total, asked = options->kv_cache_memory_bytes;
    const lt_backend *backend = backend_of(engine_config);
    bool gpu = !backend->uses_host_memory;
    if (gpu) {
        usable = asked ? total : (uint64_t)((double)total * options->gpu_memory_utilization);
        usable -= LT_MIN(usable, backend->driver_bytes);
    }
    if (gpu && engine_config->device) {
        uint64_t free_bytes;
        engine_config->device->ops->memory(engine_config->device, &free_bytes, &total);
        free_bytes /= (uint64_t)engine_config->sharers;
        usable =
            LT_MIN(usable, free_bytes - LT_MIN(free_bytes, backend->driver_bytes / 4)); /* code loads late */
    }
    if (taken >= usable)
        return refuse_size(engine_config, options, taken - weight_bytes(engine_config), usable, error);
    if (asked > usable - taken)
        return LT_FAIL_PARAM(
            error, LATENS_NO_MEMORY, "kv-cache-memory-bytes",
            "--kv-cache-memory-bytes asks for %.2f GiB, but %.2f GiB are left beside the model", gib(asked),
            gib(usable - taken));
    /* A cache of a given size leaves the rest of the share to offloaded experts. */
    uint64_t share = (uint64_t)((double)total * options->gpu_memory_utilization);
    uint64_t spare = LT_MIN(usable, share - LT_MIN(share, backend->driver_bytes));
    spare = gpu && asked && spare > taken + asked ? spare - taken - asked : 0;
    offload_of(engine_config)->cache_bytes = LT_MIN(spare, offload_of(engine_config)->host_bytes);
    /* The CPU's memory is shared with other programs. */
    *bytes = asked ? asked : (usable - taken) / (gpu ? 1 : 2);
    return LATENS_OK;
}

static int longest_that_fits(const lt_geometry *geometry, int64_t pages, int limit) {
    int low = 0, high = limit;
    while (low < high) {
        int middle = high - (high - low) / 2;
        if (lt_pages_needed(geometry, middle) <= pages)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static latens_status count_pages(lt_engine_config *engine_config, const latens_options *options,
                                 latens_error *error) {
    const lt_model *model = engine_config->model;
    const lt_geometry *geometry = &engine_config->geometry;
    int wanted = options->max_model_len ? options->max_model_len : model->max_length;
    if (wanted > model->max_length)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "max-model-len",
            "--max-model-len %d is above the model's limit of %d; lower it, or raise the limit in "
            "the config with --hf-overrides",
            wanted, model->max_length);
    /* The tables grow with the cache, so bound them by a cache of the whole device. */
    lt_step_limits most =
        limits_for(engine_config, wanted, (int64_t)(engine_config->plan.device_bytes / geometry->page_bytes));
    if (lt_page_table_at(&most, geometry->table_count, 0) > INT32_MAX)
        return LT_FAIL(
            error, LATENS_INVALID,
            "the page tables would be too large; lower --max-num-seqs or --max-model-len, or raise "
            "--block-size");
    uint64_t cache_bytes = 0, taken = weight_bytes(engine_config) + workspace_bytes(engine_config, most) +
                                      graph_bytes(engine_config, options);
    LT_TRY(budget_cache(engine_config, options, taken, &cache_bytes, error));

    engine_config->limits = limits_for(engine_config, wanted, (int64_t)(cache_bytes / geometry->page_bytes));
    return LATENS_OK;
}

/* The bytes of one token's rows in a model's sparse layers on the first stage. */
static uint64_t sparse_row_bytes(const lt_model *model) {
    int64_t bytes = 0;
    for (int i = 0; i < model->attention_count; i++) {
        const lt_cache_entry *entry = &model->registry.entries.items[model->attention[i].entry];
        bytes += entry->stage == 0 && model->attention[i].layer->sparse ? lt_entry_bytes(entry) : 0;
    }
    return (uint64_t)bytes;
}

static uint64_t attended_bytes(const lt_engine_config *engine_config) {
    const lt_drafter *drafter = engine_config->drafter;
    uint64_t bytes = sparse_row_bytes(engine_config->model);
    for (int i = 0; drafter && i < drafter->model_count; i++)
        bytes += sparse_row_bytes(drafter->models[i]);
    return bytes;
}

static void summarize(lt_engine_config *engine_config, const latens_options *options) {
    const lt_model *model = engine_config->model;
    const lt_geometry *geometry = &engine_config->geometry;
    const lt_step_limits *limits = &engine_config->limits;
    engine_config->plan = (latens_plan){
        .size = sizeof(latens_plan),
        .device_bytes = engine_config->plan.device_bytes,
        .weight_bytes = weight_bytes(engine_config),
        .workspace_bytes = workspace_bytes(engine_config, *limits),
        .cache_bytes = (uint64_t)limits->pages * (uint64_t)geometry->page_bytes,
        .cache_tokens = (uint64_t)limits->pages * (uint64_t)geometry->page_tokens,
        .token_bytes = (uint64_t)geometry->token_bytes,
        .state_bytes = (uint64_t)geometry->state_bytes,
        .step_bytes = step_bytes(engine_config),
        .expert_bytes = model->expert_bytes,
        .max_model_len = limits->max_length,
        .block_size = geometry->page_size,
        .max_num_seqs = limits->batch_slots,
        .max_num_batched_tokens = limits->tokens,
        .num_speculative_tokens = limits->drafts,
        .attended_tokens = model->spec.indexer.k,
        .attended_bytes = attended_bytes(engine_config),
        .model_weight_bytes = model_weight_bytes(engine_config),
        .window_bytes = (uint64_t)geometry->window_token_bytes,
        .window_tokens = lt_widest_window(geometry),
        .graphs = graph_count(engine_config, options),
        .graph_bytes = graph_bytes(engine_config, options),
        .offloaded_bytes = offload_of(engine_config)->host_bytes,
        .expert_cache_bytes = offload_of(engine_config)->cache_bytes,
    };
}

latens_status lt_engine_config_fit(lt_engine_config *engine_config, const latens_options *options, int pages,
                                   latens_error *error) {
    int wanted = engine_config->limits.max_length,
        fits = longest_that_fits(&engine_config->geometry, pages, wanted);
    if (fits < 2 || (fits < wanted && options->max_model_len))
        return LT_FAIL_PARAM(error, LATENS_NO_MEMORY, "max-model-len",
                             "a cache of %.3f GiB holds a request of %d tokens, not %d; raise "
                             "--kv-cache-memory-bytes or lower --max-model-len",
                             gib((uint64_t)(pages * engine_config->geometry.page_bytes)), fits, wanted);
    if (fits < wanted)
        lt_log(&options->observer, LATENS_LOG_WARNING,
               "requests are limited to %d of the model's %d tokens, which is what the cache holds", fits,
               wanted);
    engine_config->limits = limits_for(engine_config, fits, pages);
    summarize(engine_config, options);
    return LATENS_OK;
}

latens_status lt_engine_config_measure(lt_engine_config *engine_config, const latens_options *options,
                                       latens_error *error) {
    lt_shard shard = lt_layout_shard(engine_config->layout);
    int usual = backend_of(engine_config)->page_size;
    int page_size = options->block_size ? options->block_size : LT_MAX(usual, shard.interleave);
    if (options->batch_invariant && !backend_of(engine_config)->uses_host_memory)
        page_size = LT_MAX(page_size, usual); /* smaller pages take other kernels, which round differently */
    lt_page_settings pages = {.page_size = page_size,
                              .row_ranks = shard.ranks,
                              .interleave = shard.interleave,
                              .window_alignment = lt_has_pool(options) ? LT_CHUNK : 1};
    LT_TRY(
        lt_geometry_make(lt_engine_config_registry(engine_config), pages, &engine_config->geometry, error));
    return count_pages(engine_config, options, error);
}
