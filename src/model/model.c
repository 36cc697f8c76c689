/* Describing and loading a model. */
#include "model/dspark.h"

#include <stdio.h>
#include <stdlib.h>

static const char DRAFT_EMBEDDING[] = "embed_tokens.weight", MTP_HEAD[] = "shared_head.head.weight",
                  HEAD[] = "lm_head.weight";

static void forget_blocks(lt_model *model) {
    lt_arena_free(&model->arena);
    lt_registry_free(&model->registry);
    model->registry = (lt_registry){0};
    model->attention = NULL;
    model->block_count = 0;
    model->sparse_bytes = 0;
}

/* A step reads all of a head, but only a few rows of an embedding. */
static lt_matrix_request vocab_table(const lt_model *model, bool is_head) {
    return (lt_matrix_request){model->own_vocab, lt_whole(model->spec.hidden),
                               is_head ? LT_INT8_OR_WIDER : LT_AT_LEAST_BF16};
}

/* An embedding or a head of an MTP layer or a DSpark drafter. Checkpoints repeat the target's, which is then
 * shared. */
static lt_weight load_draft_table(const lt_builder *builder, bool own, const char *name, lt_weight targets) {
    lt_loader_skip(builder->loader, "%s", name);
    return own ? lt_load_matrix(builder->loader, vocab_table(builder->model, name != DRAFT_EMBEDDING), "%s",
                                name)
               : targets;
}

static void add_mtp_ends(const lt_builder *builder, const lt_model *target) {
    lt_model *model = builder->model;
    bool has_embedding = model->settings.layout.stages == 1 || builder->spec->tied_embeddings;
    model->embedding = load_draft_table(builder, model->own_embedding, DRAFT_EMBEDDING,
                                        has_embedding ? target->embedding : model->embedding);
    model->head = load_draft_table(builder, model->own_head, MTP_HEAD, target->head);
    model->sparse_bytes += model->own_embedding ? lt_weight_bytes(model->embedding) : 0;
    model->final_norm =
        lt_load_norm(builder->loader, builder->spec->hidden, builder->spec->epsilon, "shared_head.norm");
    lt_add_mtp_front(builder);
}

static void add_dspark_ends(const lt_builder *builder) {
    lt_model *model = builder->model;
    const lt_model *target = model->settings.drafts_for;
    model->embedding = load_draft_table(builder, model->own_embedding, DRAFT_EMBEDDING, target->embedding);
    model->head = load_draft_table(builder, model->own_head, HEAD, target->head);
    model->sparse_bytes += model->own_embedding ? lt_weight_bytes(model->embedding) : 0;
    lt_add_dspark_ends(builder);
}

static void add_layer(const lt_builder *builder) {
    static void (*const add_mixer[])(const lt_builder *) = {
        [LT_MIXER_GQA] = lt_add_gqa, [LT_MIXER_MLA] = lt_add_mla, [LT_MIXER_KDA] = lt_add_kda};
    lt_loader *loader = builder->loader;
    const lt_model_settings *settings = &builder->model->settings;
    snprintf(loader->prefix, sizeof loader->prefix, "%slayers.%d.",
             settings->role == LT_DSPARK ? "" : "model.", builder->layer);
    if (settings->drafts_for && settings->role == LT_MTP_LAYER)
        add_mtp_ends(builder, settings->drafts_for);
    lt_add_stream_mixer(builder, "hc_attn_layer.hc_pre.hc", true);
    lt_add_span_mixer(builder, "self_attention_res", true);
    add_mixer[builder->spec->mixers[builder->layer]](builder);
    lt_add_stream_mixer(builder, "hc_mlp_layer.hc_pre.hc", true);
    lt_add_span_mixer(builder, "mlp_res", false);
    lt_add_feed_forward(builder);
    loader->prefix[0] = '\0';
}

static void add_embedding(const lt_builder *builder) {
    lt_model *model = builder->model;
    const lt_model_spec *spec = builder->spec;
    lt_matrix_request table = vocab_table(model, spec->tied_embeddings);
    /* A dummy embedding outweighs what the blocks add, so tokens stay unlike and spread over the experts. */
    table.gain = spec->tied_embeddings ? 1 : sqrtf((float)spec->hidden * (float)spec->layers);
    model->embedding = lt_load_matrix(builder->loader, table, "model.embed_tokens.weight");
    model->sparse_bytes += spec->tied_embeddings ? 0 : lt_weight_bytes(model->embedding);
}

static void add_head(const lt_builder *builder) {
    lt_model *model = builder->model;
    const lt_model_spec *spec = builder->spec;
    lt_add_stream_mixer(builder, "model.hc_head.hc_head", false);
    lt_add_span_mixer(builder, "model.output_attn_res", false);
    model->final_norm = lt_load_norm(builder->loader, spec->hidden, spec->epsilon, "model.norm");
    bool lends_embedding = model->settings.role == LT_TARGET && model->settings.drafting.taps;
    if ((spec->tied_embeddings || lends_embedding) && model->settings.layout.stages > 1)
        add_embedding(builder);
    lt_loader_skip(builder->loader, "lm_head.weight");
    model->head = spec->tied_embeddings
                      ? model->embedding
                      : lt_load_matrix(builder->loader, vocab_table(model, true), "lm_head.weight");
}

/* A part of another stage is checked and registers its caches, but leaves no weights and no blocks. */
static void add_part(lt_model *model, lt_loader *loader, int layer, void (*add)(const lt_builder *)) {
    model->first_blocks[layer] = model->block_count;
    if (lt_model_stage_of(model, layer) == lt_layout_stage(model->settings.layout)) {
        add(&(lt_builder){model, &model->spec, loader, layer});
        return;
    }
    lt_loader checker = *loader;
    checker.device = NULL;
    checker.observer = NULL;
    checker.tensors = checker.scales = (lt_region){0};
    int block_count = model->block_count;
    uint64_t sparse_bytes = model->sparse_bytes;
    lt_weight embedding = model->embedding; /* a tied head asks for it again */
    add(&(lt_builder){model, &model->spec, &checker, layer});
    model->embedding = embedding;
    model->block_count = block_count;
    model->sparse_bytes = sparse_bytes;
    loader->failure = checker.failure;
}

/* One pass of the loader over the whole model. */
static latens_status build(lt_model *model, lt_loader *loader, latens_error *error) {
    const lt_model_spec *spec = &model->spec;
    forget_blocks(model);
    loader->target = model->settings.target;
    loader->root = spec->root;
    loader->assumed_dtype = spec->stored_dtype;
    loader->widened_dtype = model->settings.dtype;
    loader->format = &model->format;
    loader->quantization = model->settings.quantization;

    const lt_model *target = model->settings.drafts_for;
    for (size_t i = 0; target && i < target->registry.entries.count; i++)
        if (!LT_VEC_PUSH(&model->registry.entries, target->registry.entries.items[i]))
            return LT_FAIL_MEMORY(error);
    model->hidden_entry = -1;

    bool is_mtp = model->settings.role == LT_MTP_LAYER, is_dspark = model->settings.role == LT_DSPARK;
    if (is_dspark)
        lt_add_taps(&(lt_builder){model, spec, loader});
    else if (!is_mtp ||
             (model->settings.layout.stages > 1 && !model->own_embedding && !spec->tied_embeddings))
        add_part(model, loader, 0, add_embedding);
    for (int layer = is_mtp ? spec->layers - 1 : 0; layer < spec->layers && lt_loader_ok(loader); layer++)
        add_part(model, loader, layer, add_layer);
    if (!is_mtp)
        add_part(model, loader, spec->layers, is_dspark ? add_dspark_ends : add_head);
    model->frequencies = lt_load_values(loader, spec->rope.frequencies, spec->rope.dim / 2);
    if (!lt_loader_ok(loader) && error)
        *error = loader->failure;
    return loader->failure.status;
}

static latens_status check_layout(const lt_model *model, latens_error *error) {
    const lt_model_spec *spec = &model->spec;
    lt_layout layout = model->settings.layout;
    if (layout.stages > spec->layers && model->settings.role == LT_TARGET)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "pipeline-parallel-size",
            "--pipeline-parallel-size %d is above the model's %d layers; every stage needs one",
            layout.stages, spec->layers);
    if (lt_ceil_div(spec->vocab, layout.tensor) * (layout.tensor - 1) >= spec->vocab)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "tensor-parallel-size",
            "--tensor-parallel-size %d leaves a rank none of the %d tokens of the vocabulary", layout.tensor,
            spec->vocab);
    if (layout.whole_experts && spec->experts.count < layout.tensor)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "enable-expert-parallel",
            "--enable-expert-parallel needs a routed expert for each of the %d tensor-parallel "
            "ranks, and the model has %d",
            layout.tensor, spec->experts.count);
    if (spec->mixers[0] == LT_MIXER_GQA && layout.context > 1 &&
        layout.tensor % (spec->gqa.kv_heads * layout.context))
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "decode-context-parallel-size",
            "only ranks with the same KV head can share its rows, so --tensor-parallel-size %d "
            "must be a multiple of the model's %d KV heads times --decode-context-parallel-size %d",
            layout.tensor, spec->gqa.kv_heads, layout.context);
    return LATENS_OK;
}

static bool begins_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_for_images(const lt_model_spec *spec, const char *name) {
    return *spec->root && (begins_with(name, "vision_tower.") || begins_with(name, "mm_projector."));
}

/* The layer that a tensor belongs to, or -1. */
static long layer_of(const lt_model_spec *spec, const char *name) {
    char layers[64];
    int length = snprintf(layers, sizeof layers, "%smodel.layers.", spec->root);
    return begins_with(name, layers) ? strtol(name + length, NULL, 10) : -1;
}

/* A tensor that the model would not read means that it computes something else than the checkpoint's makers
 * did. Whole layers past the last are draft layers, or were cut off on purpose. */
static latens_status check_all_used(const lt_model *model, const lt_loader *loader,
                                    const latens_observer *observer, latens_error *error) {
    size_t later = 0;
    for (size_t i = 0; i < lt_weights_count(loader->weights); i++) {
        const char *name = lt_weights_name(loader->weights, i);
        if (loader->used[i] || strstr(name, "rotary_emb.") || is_for_images(&model->spec, name))
            continue;
        long layer = layer_of(&model->spec, name);
        if (model->settings.role == LT_MTP_LAYER && layer != model->spec.layers - 1)
            continue;
        if (layer < model->spec.layers && !strstr(name, "mtp_layers."))
            return LT_FAIL(
                error, LATENS_INVALID,
                "the checkpoint has a tensor '%.200s' that the %s model of its config.json has no use for",
                name, model->model_type);
        later++;
    }
    if (later && !model->settings.drafting.tokens)
        lt_log(observer, LATENS_LOG_INFO, "skipping %zu tensors that lie past the config's %d layers", later,
               model->spec.layers);
    return LATENS_OK;
}

static bool find_tensor(const lt_model *model, const char *prefix, const char *name,
                        lt_stored_tensor *tensor) {
    char full[128];
    snprintf(full, sizeof full, "%s%s%s", model->spec.root, prefix, name);
    return model->weights && lt_weights_find(model->weights, full, tensor, NULL) == LATENS_OK;
}

/* Whether the drafter has this tensor, and it is not the target's over again. */
static bool has_own(const lt_model *drafter, const char *prefix, const char *name, const char *targets_name) {
    const lt_model *target = drafter->settings.drafts_for;
    lt_stored_tensor own, targets;
    if (!find_tensor(drafter, prefix, name, &own))
        return false;
    if (!targets_name || !find_tensor(target, "", targets_name, &targets) || own.bytes != targets.bytes)
        return true;
    bool differs = memcmp(own.data, targets.data, own.bytes) != 0;
    lt_weights_evict(drafter->weights, &own);
    lt_weights_evict(target->weights, &targets);
    return differs;
}

static void find_own_tables(lt_model *drafter, const char *prefix, const char *head) {
    static const char embedding[] = "model.embed_tokens.weight";
    bool tied = drafter->settings.drafts_for->spec.tied_embeddings;
    drafter->own_embedding = has_own(drafter, prefix, DRAFT_EMBEDDING, embedding);
    drafter->own_head = has_own(drafter, prefix, head, tied ? embedding : HEAD);
}

/* Makes the spec that of a model whose last layer is the first MTP layer, which is of the full-attention
 * kind. */
static latens_status become_mtp(lt_model *model, const latens_observer *observer, latens_error *error) {
    lt_model_spec *spec = &model->spec;
    if (!spec->mtp_layers)
        return LT_FAIL(error, LATENS_INVALID,
                       "mtp needs an MTP layer, and this checkpoint has none ('num_nextn_predict_layers' in "
                       "config.json); use ngram or draft_model");
    if (spec->streams.count || spec->span_layers)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "mtp is not supported for %s; use ngram or draft_model",
                       spec->model_type);
    if (spec->mtp_layers > 1)
        lt_log(observer, LATENS_LOG_INFO, "drafting with the first of the %d MTP layers", spec->mtp_layers);
    int layer = spec->layers++;
    char prefix[32];
    snprintf(prefix, sizeof prefix, "model.layers.%d.", layer);
    spec->mixers[layer] = spec->mla.heads ? LT_MIXER_MLA : LT_MIXER_GQA;
    spec->indexed[layer] = spec->indexer.k > 0;
    spec->routed[layer] = spec->experts.count && !has_own(model, prefix, "mlp.gate_proj.weight", NULL) &&
                          !has_own(model, prefix, "mlp.gate_proj.weight_packed", NULL);
    find_own_tables(model, prefix, MTP_HEAD);
    return LATENS_OK;
}

/* Its pass has a block for every sequence, which can be more tokens than a step has. */
static latens_status become_dspark(lt_model *model, latens_error *error) {
    lt_model_settings *settings = &model->settings;
    LT_TRY(lt_dspark_check(model, error));
    settings->max_tokens =
        LT_MAX(settings->max_tokens, settings->max_sequences * lt_dspark_block_length(model));
    find_own_tables(model, "", HEAD);
    return LATENS_OK;
}

static latens_status become_drafter(lt_model *model, const latens_observer *observer, latens_error *error) {
    const lt_model *target = model->settings.drafts_for;
    model->spec.max_length = target->spec.max_length; /* past its own, it only guesses badly */
    model->settings.layout.whole_experts &= model->spec.experts.count > 0;
    if (model->spec.vocab != target->vocab)
        return LT_FAIL(error, LATENS_INVALID,
                       "its vocabulary has %d tokens and the target's %d; they must be the same",
                       model->spec.vocab, target->vocab);
    if (model->settings.role == LT_DSPARK)
        return become_dspark(model, error);
    return model->settings.role == LT_MTP_LAYER ? become_mtp(model, observer, error) : LATENS_OK;
}

static void warn_of_wide_matrices(const lt_model *model, const lt_loader *loader,
                                  const latens_observer *observer) {
    int ranks = model->settings.layout.tensor;
    const char *wide = lt_dtype_name(model->settings.dtype);
    if (loader->widened && ranks > 1)
        lt_log(observer, LATENS_LOG_WARNING,
               "%d matrices stay in %s, since %d tensor-parallel ranks cut their blocks of scales",
               loader->widened, wide, ranks);
    else if (loader->widened)
        lt_log(observer, LATENS_LOG_WARNING,
               "%d packed matrices are widened to %s: only 16-bit scales for multiples of %d columns stay "
               "packed",
               loader->widened, wide, LT_MIN_GROUP);
    if (loader->unquantized)
        lt_log(observer, LATENS_LOG_WARNING,
               "%d matrices are not made %s, since a width is no multiple of %d", loader->unquantized,
               lt_quantization_name(loader->quantization), LT_MIN_GROUP);
}

static latens_status describe(lt_model *model, const json_object *config, lt_loader *loader,
                              const latens_observer *observer, latens_error *error) {
    bool is_dspark = model->settings.role == LT_DSPARK;
    LT_TRY((is_dspark ? lt_dspark_spec_read : lt_model_spec_read)(config, &model->spec, error));
    LT_TRY(lt_stored_format_read(config, &model->format, error));
    if (model->settings.role != LT_TARGET)
        LT_TRY(become_drafter(model, observer, error));
    model->model_type = model->spec.model_type;
    model->vocab = model->spec.vocab;
    model->max_length = model->spec.max_length;
    const lt_model_settings *settings = &model->settings;
    lt_layout layout = settings->layout;
    LT_TRY(check_layout(model, error));
    model->own_vocab =
        lt_share_without_idle(lt_share_of(model->vocab, lt_layout_tensor_rank(layout), layout.tensor));
    model->attention_limits =
        (lt_attention_limits){settings->target, settings->max_tokens, settings->max_sequences,
                              lt_layout_shard(layout), settings->drafting.tokens};
    LT_TRY(build(model, loader, error));
    warn_of_wide_matrices(model, loader, observer);
    model->weight_bytes = loader->bytes;
    model->tensor_bytes = lt_device_align(loader->tensors.bytes);
    model->scale_bytes = loader->scales.bytes;
    model->widest_quantized = loader->widest;
    model->scratch_bytes = lt_model_run_scratch(model);
    return loader->weights ? check_all_used(model, loader, observer, error) : LATENS_OK;
}

latens_status lt_model_describe(const json_object *config, const lt_weights *weights,
                                lt_model_settings settings, const latens_observer *observer, lt_model **model,
                                latens_error *error) {
    lt_loader loader = {.weights = weights,
                        .used = weights ? calloc(lt_weights_count(weights) + 1, 1) : NULL};
    latens_status status;
    *model = calloc(1, sizeof **model);
    if (!*model || (weights && !loader.used)) {
        status = LT_FAIL_MEMORY(error);
    } else {
        (*model)->settings = settings;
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
    if (device->kind != LT_DEVICE_CPU || bytes <= free_bytes)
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
    loader.total_bytes = model->weight_bytes + 1;
    loader.band.bytes = LT_MAX(32 * LT_MIB, sizeof(float) * LT_BLOCK * (size_t)model->widest_quantized);
    loader.band.memory = device->ops->allocate(device, loader.band.bytes);
    model->device = device;
    model->memory = device->ops->allocate(device, bytes);
    latens_status status;
    if (model->memory && loader.band.memory) {
        loader.tensors.memory = model->memory;
        loader.scales.memory = loader.tensors.memory + model->tensor_bytes;
        status = build(model, &loader, error);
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

latens_status lt_model_load(lt_model *model, lt_device *device, const lt_weights *weights, uint64_t seed,
                            const latens_observer *observer, latens_error *error) {
    lt_loader loader = {
        .weights = weights, .seed = seed, .device = device, .host = device, .observer = observer};
    if (device->kind != LT_DEVICE_CPU)
        LT_TRY(lt_cpu_device_create(0, &loader.host, error));
    latens_status status = fill(model, loader, error);
    if (loader.host != device)
        loader.host->ops->destroy(loader.host);
    return status;
}

void lt_model_destroy(lt_model *model) {
    if (!model)
        return;
    forget_blocks(model);
    lt_stored_format_free(&model->format);
    if (model->device)
        model->device->ops->release(model->device, model->memory, model->tensor_bytes + model->scale_bytes);
    free(model);
}
