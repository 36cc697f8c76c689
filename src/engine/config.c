#include "engine/config.h"

#include "checkpoint/config.h"
#include "device/cpu/host.h"
#include "model/decoder.h"

#include <stdlib.h>

static latens_status create_device(const latens_options *options, lt_device **device, latens_error *error) {
    if (options->device != LT_CHOOSE_CPU) {
        latens_status status = lt_cuda_device_create(0, device, error);
        if (status != LATENS_NOT_FOUND || options->device == LT_CHOOSE_CUDA)
            return status;
    }
    return lt_cpu_device_create(options->threads, device, error);
}

latens_status lt_device_open(const latens_options *options, lt_device **device, latens_error *error) {
    LT_TRY(create_device(options, device, error));
    (*device)->batch_invariant = options->batch_invariant;
    return LATENS_OK;
}

/* What would make a reply depend on more than its request, or NULL. */
static const char *obstacle_to_invariance(const latens_options *options) {
    if (options->draft.drafting.at_random)
        return "probabilistic drafting, under which the draft tokens change the reply";
    if (options->draft.drafting.synthetic)
        return "a synthetic acceptance, under which the draft tokens change the reply";
    if (options->offload_gib > 0)
        return "--cpu-offload-gb, under which the batch decides who computes an expert";
    return NULL;
}

/* The ranks divide the cores, and each leaves one to the threads that launch and serve. */
static int offload_threads(const latens_options *options, lt_layout layout) {
    return options->threads ? options->threads : LT_MAX(lt_host_threads("") / lt_job_ranks(layout) - 1, 1);
}

static lt_model_settings choose_settings(const latens_options *options, const lt_device *device,
                                         lt_layout layout) {
    lt_dtype dtype = options->float32 ? LT_F32 : LT_BF16;
    lt_target target = lt_target_of(device, dtype);
    target.batch_invariant = options->batch_invariant;
    const lt_backend *backend = lt_target_backend(target);
    int tokens = options->max_num_batched_tokens ? options->max_num_batched_tokens : backend->step_tokens;
    int sequences = options->max_num_seqs ? options->max_num_seqs : backend->batch_slots;
    if (!options->max_num_batched_tokens)
        tokens = LT_MAX(tokens, sequences);
    return (lt_model_settings){
        .target = target,
        .dtype = dtype,
        .cache_format = options->cache_format,
        .plain_cache = options->plain_cache,
        .quantization = options->quantization,
        .max_tokens = tokens,
        .max_sequences = LT_MIN(sequences, tokens),
        .layout = layout,
        .offload_bytes = (uint64_t)ceil(options->offload_gib * LT_GIB),
        .offload_threads = options->offload_gib > 0 ? offload_threads(options, layout) : 0,
        .draft_tokens = options->draft.drafting.tokens,
        .lends_embedding = options->draft.method && options->draft.method->borrows_embedding};
}

static void close_files(lt_checkpoint_files *files) {
    if (files->weights)
        lt_weights_close(files->weights);
    json_object_put(files->config);
    free(files->folder);
    *files = (lt_checkpoint_files){0};
}

static bool describes_a_model(const json_object *config) {
    lt_model_spec spec;
    return lt_model_spec_read(config, &spec, NULL) == LATENS_OK;
}

static latens_status open_files(const char *model, const latens_options *options, lt_hub_files wanted,
                                lt_checkpoint_files *files, latens_error *error) {
    close_files(files);
    lt_hub_source source = {options->revision, options->download_dir, options->hf_token};
    LT_TRY(lt_hub_resolve(model, source, wanted, &options->observer, &files->folder, error));
    LT_TRY(lt_config_load(files->folder, options->hf_overrides, &files->config, error));
    LT_TRY(lt_config_check_overrides(files->folder, options->hf_overrides, files->config, describes_a_model,
                                     error));
    return wanted == LT_HUB_WEIGHTS ? lt_weights_open(files->folder, &files->weights, error) : LATENS_OK;
}

static latens_status blame_drafter(const latens_options *options, latens_status status, latens_error *error) {
    if (status != LATENS_OK)
        lt_error_prefix(error, "%s", options->draft.model ? "the draft model" : "--speculative-config");
    return status;
}

latens_status lt_engine_config_read(const char *model, const latens_options *options, lt_hub_files wanted,
                                    lt_engine_config *engine_config, latens_error *error) {
    LT_TRY(open_files(model, options, wanted, &engine_config->files, error));
    latens_options plain = {
        .observer = options->observer, .download_dir = options->download_dir, .hf_token = options->hf_token};
    const char *draft = options->draft.model;
    return draft ? blame_drafter(options,
                                 open_files(draft, &plain, wanted, &engine_config->draft_files, error), error)
                 : LATENS_OK;
}

/* The rows of logits that a step may return: about 20 MB for the largest vocabularies. */
enum { LOGIT_ROWS = 32 };

latens_status lt_engine_config_describe(lt_engine_config *config, const latens_options *options,
                                        latens_error *error) {
    const lt_draft_options *draft = &options->draft;
    lt_model_settings settings = choose_settings(options, config->device, config->layout);
    settings.folder = config->files.folder;
    if (options->batch_invariant && obstacle_to_invariance(options))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "batch-invariant",
                             "--batch-invariant does not work with %s", obstacle_to_invariance(options));
    if (draft->drafting.tokens >= settings.max_tokens)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "max-num-batched-tokens",
                             "--max-num-batched-tokens must be above %s, which is %d",
                             draft->proposals && draft->lookup_min ? "prompt_lookup_num_tokens"
                                                                   : "num_speculative_tokens",
                             draft->drafting.tokens);
    lt_drafter_destroy(config->drafter);
    lt_model_destroy(config->model);
    config->drafter = NULL;
    config->model = NULL;
    config->verification = draft->drafting;
    config->logit_rows = options->max_logprobs > LATENS_MAX_LOGPROBS ? LOGIT_ROWS : 0;
    LT_TRY(lt_refuse_drafter(config->files.config, error));
    LT_TRY(lt_model_describe(lt_decoder(), config->files.config, config->files.weights, settings,
                             &options->observer, &config->model, error));
    if (settings.offload_bytes &&
        (!config->model->spec.experts.count || lt_target_backend(settings.target)->uses_host_memory))
        lt_log(&options->observer, LATENS_LOG_WARNING, "--cpu-offload-gb gains nothing %s",
               config->model->spec.experts.count ? "on the CPU" : "for a model without routed experts");
    if (options->expects_quantized && !config->model->format.declared)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "quantization",
                             "that --quantization needs a checkpoint in its format; int8 and "
                             "int4 convert others");
    if (!draft->method || !draft->method->describe)
        return LATENS_OK;
    const lt_checkpoint_files *files = draft->model ? &config->draft_files : &config->files;
    settings.folder = files->folder;
    settings.drafts_for = config->model;
    if (draft->model) { /* each engine has all of a draft model's experts */
        settings.layout.engines = 1;
        settings.layout.engine = 0;
    }
    settings.proposed_tokens = draft->proposals;
    settings.quantization = draft->model ? LT_UNQUANTIZED : settings.quantization;
    settings.cache_format = draft->has_cache_format ? draft->cache_format : settings.cache_format;
    settings.plain_cache = draft->has_cache_format ? draft->plain_cache : settings.plain_cache;
    lt_draft_source source = {.config = files->config,
                              .weights = files->weights,
                              .settings = settings,
                              .observer = &options->observer};
    return blame_drafter(options, lt_drafter_describe(draft->method, &source, &config->drafter, error),
                         error);
}

lt_drafter_traits lt_engine_config_drafter(const lt_engine_config *engine_config,
                                           const latens_options *options) {
    const lt_draft_options *draft = &options->draft;
    const lt_drafter *drafter = engine_config->drafter;
    lt_drafter_traits traits = {
        .lookup_min = draft->lookup_min, .lookup_max = draft->lookup_max, .lengths = draft->lengths};
    if (!drafter)
        return traits;
    if (drafter->needs.recurs)
        traits.scratch_states = lt_registry_scratch_states(lt_engine_config_registry(engine_config),
                                                           engine_config->model->registry.entries.count);
    traits.repeated_tokens = drafter->needs.repeated_tokens;
    traits.block_rows = drafter->needs.block_rows;
    return traits;
}

/* Each late layer reaches one window further back. So may each layer of a drafter that reads their outputs.
 */
int lt_engine_config_late_reach(const lt_engine_config *engine_config, const latens_options *options) {
    const lt_model_spec *spec = &engine_config->model->spec;
    const lt_registry *registry = lt_engine_config_registry(engine_config);
    /* A trace has every layer's output, and data-parallel engines go through their layers together. */
    if (!spec->compressed.late_layer || options->trace_dir || engine_config->layout.engines > 1)
        return 0;
    bool is_read = engine_config->drafter && engine_config->drafter->needs.state_width;
    int64_t layers = spec->layers - spec->compressed.late_layer - !is_read;
    int64_t reach = layers * (spec->compressed.window - 1);
    for (size_t i = engine_config->model->registry.entries.count; is_read && i < registry->entries.count;
         i++) {
        if (!registry->entries.items[i].window)
            return 0;
        reach += registry->entries.items[i].window;
    }
    return reach < spec->max_length ? (int)reach : 0;
}

void lt_engine_config_free(lt_engine_config *engine_config) {
    lt_drafter_destroy(engine_config->drafter);
    lt_model_destroy(engine_config->model);
    if (engine_config->device)
        engine_config->device->ops->destroy(engine_config->device);
    close_files(&engine_config->files);
    close_files(&engine_config->draft_files);
}
