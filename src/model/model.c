#include "model/blocks/block.h"

#include <stdio.h>
#include <stdlib.h>

/* Draws whose logits exist at once. Scoring a prompt has a draw for every token. */
static int draws_at_once(const lt_model_settings *settings) {
    return LT_MIN(settings->target.kind == LT_DEVICE_CUDA ? 256 : 64, settings->max_tokens);
}

/* What lasts through a step, in rows of 32-bit elements. */
enum { RESIDUAL, ROTATIONS, SLOTS, SLOT_COUNTS, BLOCK_INPUT, STREAMS, WRITE_GAINS, LASTING };

static void lasting_widths(const lt_model_spec *spec, int widths[LASTING]) {
    widths[RESIDUAL] = spec->hidden;
    widths[ROTATIONS] = spec->rope.dim;
    widths[SLOTS] = spec->indexer.k;
    widths[SLOT_COUNTS] = spec->indexer.k > 0;
    widths[BLOCK_INPUT] = spec->streams.count ? spec->hidden : 0;
    widths[STREAMS] = spec->streams.count * spec->hidden;
    widths[WRITE_GAINS] = spec->streams.count;
}

static size_t scratch_needed(const lt_model *model) {
    const lt_model_spec *spec = &model->spec;
    lt_target target = model->settings.target;
    int tokens = model->settings.max_tokens, draws = draws_at_once(&model->settings);
    size_t most =
        lt_rows_bytes(draws, spec->hidden, target.dtype) + lt_rows_bytes(draws, spec->vocab, LT_F32) +
        LT_MAX(lt_linear_scratch(target, draws, spec->hidden), lt_sample_scratch(target, draws, spec->vocab));
    for (int i = 0; i < model->block_count; i++) {
        size_t bytes = model->blocks[i]->scratch_bytes;
        for (int a = 0; a < LT_MAX_ACTIVATIONS; a++)
            bytes += lt_rows_bytes(tokens, model->blocks[i]->widths[a], target.dtype);
        most = LT_MAX(most, bytes);
    }
    int widths[LASTING];
    lasting_widths(spec, widths);
    for (int i = 0; i < LASTING; i++)
        most += lt_rows_bytes(tokens, widths[i], LT_F32);
    return most;
}

static void forget_blocks(lt_model *model) {
    lt_arena_free(&model->arena);
    lt_registry_free(&model->registry);
    model->registry = (lt_registry){0};
    model->block_count = 0;
    model->sparse_bytes = 0;
}

/* One pass of the loader over the whole model. */
static latens_status build(lt_model *model, lt_loader *loader, latens_error *error) {
    static void (*const add_mixer[])(const lt_builder *) = {
        [LT_MIXER_GQA] = lt_add_gqa, [LT_MIXER_MLA] = lt_add_mla, [LT_MIXER_KDA] = lt_add_kda};
    const lt_model_spec *spec = &model->spec;
    forget_blocks(model);
    loader->target = model->settings.target;
    loader->assumed_dtype = spec->stored_dtype;
    loader->widened_dtype = model->settings.dtype;
    loader->quantize = model->settings.quantize || (spec->stored_in_fp8 && !loader->weights);

    /* A dummy embedding outweighs what the blocks add, so tokens stay unlike and spread over the experts. */
    lt_matrix_request table = {spec->vocab, spec->hidden, LT_AT_LEAST_BF16}, embedding = table;
    embedding.gain = spec->tied_embeddings ? 1 : sqrtf((float)spec->hidden * (float)spec->layers);
    model->embedding = lt_load_matrix(loader, embedding, "model.embed_tokens.weight");
    for (int layer = 0; layer < spec->layers && lt_loader_ok(loader); layer++) {
        lt_builder builder = {model, spec, loader, layer};
        snprintf(loader->prefix, sizeof loader->prefix, "model.layers.%d.", layer);
        lt_add_stream_mixer(&builder, "hc_attn_layer.hc_pre.hc", true);
        add_mixer[spec->mixers[layer]](&builder);
        lt_add_stream_mixer(&builder, "hc_mlp_layer.hc_pre.hc", true);
        lt_add_feed_forward(&builder);
    }
    loader->prefix[0] = '\0';
    lt_add_stream_mixer(&(lt_builder){model, spec, loader, spec->layers}, "model.hc_head.hc_head", false);
    model->final_norm = lt_load_norm(loader, spec->hidden, spec->epsilon, "model.norm");
    model->frequencies = lt_load_values(loader, spec->rope.frequencies, spec->rope.dim / 2);
    if (spec->tied_embeddings) {
        model->head = model->embedding;
        lt_loader_skip(loader, "lm_head.weight");
    } else {
        model->head = lt_load_matrix(loader, table, "lm_head.weight");
        model->sparse_bytes += lt_weight_bytes(model->embedding);
    }
    if (!lt_loader_ok(loader) && error)
        *error = loader->failure;
    return loader->failure.status;
}

/* A tensor that the model would not read means that it computes something else than the checkpoint's makers
 * did. Whole layers past the last are draft layers, or were cut off on purpose. */
static latens_status check_all_used(const lt_model *model, const lt_loader *loader,
                                    const latens_observer *observer, latens_error *error) {
    static const char layers[] = "model.layers.";
    size_t later = 0;
    for (size_t i = 0; i < lt_weights_count(loader->weights); i++) {
        const char *name = lt_weights_name(loader->weights, i);
        if (loader->used[i] || strstr(name, "rotary_emb."))
            continue;
        bool is_later = strncmp(name, layers, strlen(layers)) == 0 &&
                        strtol(name + strlen(layers), NULL, 10) >= model->spec.layers;
        if (!is_later && !strstr(name, "mtp_layers."))
            return LT_FAIL(
                error, LATENS_INVALID,
                "the checkpoint has a tensor '%.200s' that the %s model of its config.json has no use for",
                name, model->model_type);
        later++;
    }
    if (later)
        lt_log(observer, LATENS_LOG_INFO, "skipping %zu tensors that lie past the config's %d layers", later,
               model->spec.layers);
    return LATENS_OK;
}

static latens_status describe(lt_model *model, const json_object *config, lt_loader *loader,
                              const latens_observer *observer, latens_error *error) {
    LT_TRY(lt_model_spec_read(config, &model->spec, error));
    model->model_type = model->spec.model_type;
    model->vocab = model->spec.vocab;
    model->max_length = model->spec.max_length;
    LT_TRY(build(model, loader, error));
    model->weight_bytes = loader->bytes;
    model->tensor_bytes = lt_device_align(loader->tensors.bytes);
    model->scale_bytes = loader->scales.bytes;
    model->widest_quantized = loader->widest;
    model->scratch_bytes = scratch_needed(model);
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
        status = describe(*model, config, &loader, observer, error);
    }
    free(loader.used);
    if (status != LATENS_OK) {
        lt_model_destroy(*model);
        *model = NULL;
    }
    return status;
}

latens_status lt_model_load(lt_model *model, lt_device *device, const lt_weights *weights, uint64_t seed,
                            const latens_observer *observer, latens_error *error) {
    size_t bytes = model->tensor_bytes + model->scale_bytes;
    lt_loader loader = {.weights = weights, .seed = seed, .device = device, .observer = observer};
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
        lt_progress(observer, "Loading weights", loader.total_bytes, loader.total_bytes);
    return status;
}

void lt_model_destroy(lt_model *model) {
    if (!model)
        return;
    forget_blocks(model);
    if (model->device)
        model->device->ops->release(model->device, model->memory, model->tensor_bytes + model->scale_bytes);
    free(model);
}

static void run_block(const lt_block *block, const lt_forward *forward, lt_exec exec) {
    lt_rows activations[LT_MAX_ACTIVATIONS];
    for (int i = 0; i < LT_MAX_ACTIVATIONS; i++)
        activations[i] =
            lt_take_rows(&exec, forward->tokens, block->widths[i], forward->attention.target.dtype);
    block->run(block, forward, exec, activations);
}

/* Draws `first` to `first + count - 1`. */
static void run_head(const lt_model *model, const lt_forward *forward, lt_exec exec, int first, int count) {
    const lt_model_spec *spec = &model->spec;
    lt_dtype dtype = model->settings.target.dtype;
    lt_rows hidden = lt_take_rows(&exec, count, spec->hidden, dtype);
    lt_sample_args sample = forward->sample;
    sample.count = count;
    sample.draws += first;
    sample.results += first;
    sample.logits = lt_take_rows(&exec, count, spec->vocab, LT_F32);

    forward->kernels->rms_norm(exec,
                               &(lt_rms_norm_args){count, spec->hidden, forward->input,
                                                   forward->draw_tokens + first, model->final_norm, hidden});
    forward->kernels->linear(exec, &(lt_linear_args){.tokens = count,
                                                     .dtype = dtype,
                                                     .input = hidden,
                                                     .count = 1,
                                                     .projections = {{model->head, NULL, sample.logits}}});
    forward->kernels->sample(exec, &sample);
}

void lt_model_run(const lt_model *model, lt_exec exec, lt_forward forward) {
    const lt_rope_spec *rope = &model->spec.rope;
    int widths[LASTING];
    lt_rows lasting[LASTING];
    lasting_widths(&model->spec, widths);
    for (int i = 0; i < LASTING; i++)
        lasting[i] = lt_take_rows(&exec, forward.tokens, widths[i], LT_F32);
    forward.residual = lasting[RESIDUAL];
    forward.input = lasting[widths[BLOCK_INPUT] ? BLOCK_INPUT : RESIDUAL];
    forward.streams = lasting[STREAMS];
    forward.write_gains = lasting[WRITE_GAINS].data;
    forward.attention.rotations = lasting[ROTATIONS].data;
    forward.attention.selection =
        (lt_selection){widths[SLOTS], lasting[SLOTS].data, lasting[SLOT_COUNTS].data};

    forward.kernels->embed(exec, &(lt_embed_args){forward.tokens, forward.ids, forward.sample.latest,
                                                  model->embedding, forward.residual});
    if (rope->dim)
        forward.kernels->rotations(exec, &(lt_rotations_args){forward.tokens, rope->dim / 2,
                                                              forward.positions, model->frequencies,
                                                              rope->scale, lasting[ROTATIONS].data});
    for (int i = 0; i < model->block_count; i++)
        run_block(model->blocks[i], &forward, exec);
    int at_once = draws_at_once(&model->settings);
    for (int first = 0; first < forward.sample.count; first += at_once)
        run_head(model, &forward, exec, first, LT_MIN(at_once, forward.sample.count - first));
}
