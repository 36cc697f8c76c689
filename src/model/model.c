/* Describing and loading a model. */
#include "model/model.h"

#include "weights/methods/methods.h"
#include "weights/stored_layout.h"

#include <stdio.h>
#include <stdlib.h>

static void free_host_table(lt_host_table *table) {
    lt_device *device = table->device;
    if (!device)
        return;
    if (table->memory)
        device->ops->release_staging(device, table->memory, table->bytes);
    device->ops->destroy_event(device, table->begun);
    device->ops->destroy_event(device, table->fetched);
    *table = (lt_host_table){0};
}

static void forget_blocks(lt_model *model) {
    for (size_t i = 0; i < LT_COUNT(model->host_tables); i++)
        free_host_table(&model->host_tables[i]);
    lt_arena_free(&model->arena);
    lt_registry_free(&model->registry);
    model->registry = (lt_registry){0};
    model->attention_count = model->block_count = 0;
    model->conditionally_read_bytes = model->host_bytes = 0;
}

static void load_frequencies(lt_model *model, lt_loader *loader) {
    const lt_model_spec *spec = &model->spec;
    int pairs = spec->rope.dim / 2, count = lt_rotation_tables(spec) * pairs;
    float all[LT_ROTATION_TABLES * LT_MAX_ROPE_DIM / 2];
    for (int i = 0; i < count; i++) {
        const lt_rope_spec *rope = i / pairs < LT_COMPRESSED_ROTATIONS ? &spec->rope : &spec->compressed.rope;
        all[i] = i / pairs % 2 ? -rope->frequencies[i % pairs] : rope->frequencies[i % pairs];
    }
    model->frequencies = lt_load_values(loader, all, count);
}

/* Runs the loader over the whole model: once to measure it, and once to load it. */
static latens_status build(lt_model *model, lt_loader *loader, latens_error *error) {
    const lt_model_spec *spec = &model->spec;
    forget_blocks(model);
    loader->target = model->settings.target;
    loader->root = spec->root;
    loader->assumed_dtype = spec->stored_dtype;
    loader->dequantized_dtype = model->settings.dtype;
    loader->format = &model->format;
    loader->quantization = model->settings.quantization;

    const lt_model *before = model->settings.follows;
    for (size_t i = 0; before && i < before->registry.entries.count; i++)
        if (!LT_VEC_PUSH(&model->registry.entries, before->registry.entries.items[i]))
            return LT_FAIL_MEMORY(error);
    model->architecture->build(model, loader);
    model->conditionally_read_bytes -= model->offload.counted.host_bytes;
    load_frequencies(model, loader);
    lt_loader_flush(loader);
    if (!lt_loader_ok(loader) && error)
        *error = loader->failure;
    return loader->failure.status;
}

static latens_status check_layout(const lt_model *model, latens_error *error) {
    const lt_model_spec *spec = &model->spec;
    lt_layout layout = model->settings.layout;
    if (layout.stages > spec->layers && !model->settings.drafts_for)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "pipeline-parallel-size",
            "--pipeline-parallel-size %d is above the model's %d layers; every stage needs one",
            layout.stages, spec->layers);
    if (lt_ceil_div(model->head_vocab, layout.tensor) * (layout.tensor - 1) >= model->head_vocab)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "tensor-parallel-size",
            "--tensor-parallel-size %d leaves a rank none of the %d tokens of the vocabulary", layout.tensor,
            model->head_vocab);
    if (layout.whole_experts && spec->experts.count < lt_expert_ranks(layout))
        return LT_FAIL_PARAM(error, LATENS_INVALID, "enable-expert-parallel",
                             "--enable-expert-parallel needs a routed expert for each of the %d "
                             "ranks, and the model has %d",
                             lt_expert_ranks(layout), spec->experts.count);
    return LATENS_OK;
}

static bool begins_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* The layer that a tensor belongs to, or -1. */
static long layer_of(const lt_model_spec *spec, const char *name) {
    char layers[64];
    int length = snprintf(layers, sizeof layers, "%s%slayers.", spec->root, lt_names_of(spec)->model);
    return begins_with(name, layers) ? strtol(name + length, NULL, 10) : -1;
}

/* A sparse layer may be told to share an earlier selection although the checkpoint gives it an indexer. */
static bool is_unused(const lt_model_spec *spec, const char *name) {
    char module[64];
    snprintf(module, sizeof module, "%.*s", (int)strcspn(name, "."), name);
    long layer = layer_of(spec, name);
    bool shares_selection = spec->indexer.k && layer >= 0 && layer < spec->layers && !spec->indexed[layer];
    return strstr(name, "rotary_emb.") || strstr(name, ".gate.bias_vl") ||
           (shares_selection && strstr(name, ".self_attn.indexer.")) ||
           (spec->unused_modules && lt_is_one_of(module, spec->unused_modules));
}

static bool is_past_the_layers(const lt_model_spec *spec, const char *name) {
    return layer_of(spec, name) >= spec->layers || (spec->mtp.module && strstr(name, spec->mtp.module));
}

/* A tensor that the model would not read means that it computes something else than the checkpoint's makers
 * did. Whole layers past the last are draft layers, or were cut off on purpose. */
static latens_status check_all_used(const lt_model *model, const lt_loader *loader,
                                    const latens_observer *observer, latens_error *error) {
    size_t later = 0;
    for (size_t i = 0; i < lt_weights_count(loader->weights); i++) {
        const char *name = lt_weights_name(loader->weights, i);
        if (loader->used[i] || lt_is_activation_scale(name) || is_unused(&model->spec, name) ||
            !begins_with(name, model->tensor_prefix))
            continue;
        if (*model->tensor_prefix || !is_past_the_layers(&model->spec, name))
            return LT_FAIL(
                error, LATENS_INVALID,
                "the checkpoint has a tensor '%.200s' that the %s model of its config.json has no use for",
                name, model->model_type);
        later++;
    }
    if (later && !model->settings.draft_tokens)
        lt_log(observer, LATENS_LOG_INFO, "skipping %zu tensors that lie past the config's %d layers", later,
               model->spec.layers);
    return LATENS_OK;
}

static latens_status suit_target(lt_model *model, latens_error *error) {
    const lt_model *target = model->settings.drafts_for;
    model->spec.max_length = target->spec.max_length; /* past its own limit, a drafter only drafts badly */
    model->settings.layout.whole_experts &= model->spec.experts.count > 0;
    if (model->spec.vocab != target->vocab)
        return LT_FAIL(error, LATENS_INVALID,
                       "its vocabulary has %d tokens and the target's %d; they must be the same",
                       model->spec.vocab, target->vocab);
    return LATENS_OK;
}

static void warn_of_wide_matrices(const lt_model *model, const lt_loader *loader,
                                  const latens_observer *observer) {
    int ranks = lt_expert_ranks(model->settings.layout);
    const char *wide = lt_dtype_name(model->settings.dtype);
    if (loader->dequantized && ranks > 1)
        lt_log(observer, LATENS_LOG_WARNING,
               "%d matrices stay in %s, since %d ranks cut their blocks of scales", loader->dequantized, wide,
               ranks);
    else if (loader->dequantized)
        lt_log(observer, LATENS_LOG_WARNING,
               "%d packed matrices are widened to %s: only groups and widths that are multiples of %d stay "
               "packed",
               loader->dequantized, wide, LT_MIN_GROUP);
    if (loader->unquantized)
        lt_log(observer, LATENS_LOG_WARNING,
               "%d matrices are not made %s, since a width is no multiple of %d", loader->unquantized,
               lt_quantization_name(loader->quantization), LT_MIN_GROUP);
}

static latens_status describe(lt_model *model, const json_object *config, lt_loader *loader,
                              const latens_observer *observer, latens_error *error) {
    LT_TRY(model->architecture->read(model, config, error));
    LT_TRY(lt_read_quantization_config(config, &model->format, error));
    if (model->settings.drafts_for)
        LT_TRY(suit_target(model, error));
    model->model_type = model->spec.model_type;
    model->vocab = model->spec.vocab;
    model->head_vocab = model->head_vocab ? model->head_vocab : model->vocab;
    model->max_length = model->spec.max_length;
    const lt_model_settings *settings = &model->settings;
    lt_layout layout = settings->layout;
    LT_TRY(check_layout(model, error));
    model->own_vocab = lt_weight_shard_without_idle(
        lt_weight_shard_of(model->vocab, lt_layout_tensor_rank(layout), layout.tensor));
    model->attention_limits = (lt_attention_limits){.target = settings->target,
                                                    .tokens = settings->max_tokens,
                                                    .sequences = settings->max_sequences,
                                                    .shard = lt_layout_shard(layout),
                                                    .drafts = settings->draft_tokens,
                                                    .replicas = layout.tensor / layout.context,
                                                    .may_round = settings->dtype != LT_F32};
    LT_TRY(build(model, loader, error));
    warn_of_wide_matrices(model, loader, observer);
    if (model->host_bytes)
        lt_log(observer, LATENS_LOG_INFO, "Engram's tables take %.2f GiB of host memory on this rank",
               (double)model->host_bytes / LT_GIB);
    model->weight_bytes = loader->bytes - model->offload.counted.host_bytes;
    model->tensor_bytes = lt_device_align(loader->tensors.bytes);
    model->scale_bytes = loader->scales.bytes;
    model->widest_quantized = loader->widest;
    return loader->weights ? check_all_used(model, loader, observer, error) : LATENS_OK;
}

latens_status lt_model_describe(const lt_architecture *architecture, const json_object *config,
                                const lt_weights *weights, lt_model_settings settings,
                                const latens_observer *observer, lt_model **model, latens_error *error) {
    lt_loader loader = {.weights = weights,
                        .used = weights ? calloc(lt_weights_count(weights) + 1, 1) : NULL};
    latens_status status;
    *model = calloc(1, sizeof **model + architecture->own_bytes);
    if (!*model || (weights && !loader.used)) {
        status = LT_FAIL_MEMORY(error);
    } else {
        (*model)->architecture = architecture;
        (*model)->own = *model + 1;
        (*model)->settings = settings;
        (*model)->layer_offset = settings.drafts_for ? settings.drafts_for->spec.layers : 0;
        (*model)->weights = weights;
        status = describe(*model, config, &loader, observer, error);
    }
    free(loader.used);
    if (status != LATENS_OK) {
        lt_model_destroy(*model);
        *model = NULL;
    }
    return status;
}

/* The CPU's allocations succeed beyond what is free, and the system would end the process as they fill. */
static latens_status check_free_memory(lt_device *device, size_t bytes, latens_error *error) {
    uint64_t free_bytes, total;
    device->ops->memory(device, &free_bytes, &total);
    if (!lt_device_backend(device)->uses_host_memory || bytes <= free_bytes)
        return LATENS_OK;
    return LT_FAIL(error, LATENS_NO_MEMORY,
                   "the model does not fit: its weights need %.2f GiB, and only %.2f of %.2f GiB are free; "
                   "end other programs, or choose a narrower --quantization",
                   (double)bytes / LT_GIB, (double)free_bytes / LT_GIB, (double)total / LT_GIB);
}

static latens_status fill(lt_model *model, lt_loader loader, latens_error *error) {
    lt_device *device = loader.device;
    size_t bytes = model->tensor_bytes + model->scale_bytes;
    LT_TRY(check_free_memory(device, bytes, error));
    loader.total_bytes = model->weight_bytes + model->offload.counted.host_bytes + 1;
    loader.band.bytes = LT_MAX(32 * LT_MIB, sizeof(float) * LT_BLOCK * (size_t)model->widest_quantized);
    loader.band.memory = device->ops->allocate(device, loader.band.bytes);
    model->device = device;
    model->memory = device->ops->allocate(device, bytes);
    latens_status status;
    if (model->memory && loader.band.memory) {
        loader.tensors.memory = model->memory;
        loader.scales.memory = loader.tensors.memory + model->tensor_bytes;
        status = lt_begin_offloading(&model->offload, model->settings.offload_threads, &loader, error);
        if (status == LATENS_OK)
            status = build(model, &loader, error);
        status = lt_end_offloading(&model->offload, &loader, status, error);
    } else {
        status = LT_FAIL(error, LATENS_NO_MEMORY, "%s has no room for %.2f GiB of weights", device->name,
                         (double)bytes / LT_GIB);
    }
    if (status == LATENS_OK)
        status = device->ops->synchronize(device, error);
    device->ops->release(device, loader.band.memory, loader.band.bytes);
    if (status == LATENS_OK)
        lt_progress(loader.observer, "Loading weights", loader.total_bytes, loader.total_bytes);
    return status;
}

latens_status lt_model_load(lt_model *model, lt_device *device, uint64_t seed,
                            const latens_observer *observer, latens_error *error) {
    lt_loader loader = {.weights = model->weights, .seed = seed, .device = device, .observer = observer};
    double start = lt_now();
    latens_status status = lt_upload_queue_create(device, model->weights, &loader.uploads, error);
    if (status == LATENS_OK)
        status = fill(model, loader, error);
    lt_upload_queue_destroy(loader.uploads);
    double gib = (double)(model->weight_bytes + model->offload.counted.host_bytes) / LT_GIB;
    if (status == LATENS_OK && model->weights && gib >= 1)
        lt_log(observer, LATENS_LOG_INFO, "loaded %.2f GiB of weights in %.2f s", gib, lt_now() - start);
    return status;
}

void lt_model_destroy(lt_model *model) {
    if (!model)
        return;
    lt_offload_destroy(model->offload.running);
    forget_blocks(model);
    lt_stored_format_free(&model->format);
    if (model->device)
        model->device->ops->release(model->device, model->memory, model->tensor_bytes + model->scale_bytes);
    free(model);
}
