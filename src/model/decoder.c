#include "model/decoder.h"

#include <stdio.h>

/* A step reads all of a head, but only a few rows of an embedding. */
static lt_matrix_request vocab_table(const lt_model *model, bool is_head) {
    lt_layout layout = model->settings.layout;
    lt_weight_shard rows = lt_weight_shard_of(is_head ? model->head_vocab : model->vocab,
                                              lt_layout_tensor_rank(layout), layout.tensor);
    return (lt_matrix_request){lt_weight_shard_without_idle(rows), lt_whole(model->spec.hidden),
                               is_head ? LT_INT8_OR_WIDER : LT_AT_LEAST_BF16};
}

void lt_add_residual_block(const lt_builder *builder, lt_residual_site site) {
    const lt_residual_kind *kind = lt_residual_kind_of(builder->spec);
    if (kind)
        kind->add(builder, site);
}

void lt_add_layer_blocks(const lt_builder *builder) {
    static void (*const add_mixer[])(const lt_builder *) = {[LT_MIXER_GQA] = lt_add_gqa,
                                                            [LT_MIXER_MLA] = lt_add_mla,
                                                            [LT_MIXER_KDA] = lt_add_kda,
                                                            [LT_MIXER_COMPRESSED] =
                                                                lt_add_compressed_attention};
    if (lt_engram_index(builder->spec, builder->layer) >= 0) {
        lt_add_residual_block(builder, LT_BEFORE_ENGRAM);
        lt_add_engram(builder);
    }
    lt_add_residual_block(builder, LT_BEFORE_MIXER);
    add_mixer[builder->spec->mixers[builder->layer]](builder);
    lt_add_residual_block(builder, LT_BEFORE_FEED_FORWARD);
    lt_add_feed_forward(builder);
}

static void add_layer(const lt_builder *builder) {
    lt_loader *loader = builder->loader;
    snprintf(loader->prefix, sizeof loader->prefix, "%slayers.%d.", lt_names_of(builder->spec)->model,
             builder->layer);
    lt_add_layer_blocks(builder);
    loader->prefix[0] = '\0';
}

void lt_add_embedding(const lt_builder *builder) {
    lt_model *model = builder->model;
    const lt_model_spec *spec = builder->spec;
    lt_matrix_request table = vocab_table(model, spec->tied_embeddings);
    /* A dummy embedding outweighs what the blocks add, so tokens stay unlike and spread over the experts. */
    table.gain = spec->tied_embeddings ? 1 : sqrtf((float)spec->hidden * (float)spec->layers);
    model->embedding = lt_load_matrix(builder->loader, table, "%s", lt_names_of(spec)->embedding);
    model->conditionally_read_bytes += spec->tied_embeddings ? 0 : lt_weight_bytes(model->embedding);
}

/* Tensor ranks would have to agree on the rows to refine. Steps with draft tokens mostly read the whole head.
 */
static void add_screen(lt_model *model, lt_loader *loader) {
    const lt_model_settings *settings = &model->settings;
    lt_weight head = model->head;
    if (!lt_target_screen_kernels(settings->target) || !lt_screen_suits(head) || settings->dtype == LT_F32 ||
        settings->layout.tensor > 1 || settings->drafts_for)
        return;
    model->screen = lt_load_screen(loader, head);
    model->conditionally_read_bytes +=
        settings->draft_tokens ? lt_screen_bytes(head) : lt_weight_bytes(head) + lt_scale_bytes(head);
}

static void add_head(const lt_builder *builder) {
    lt_model *model = builder->model;
    const lt_model_spec *spec = builder->spec;
    char norm[16];
    snprintf(norm, sizeof norm, "%snorm", lt_names_of(spec)->model);
    lt_add_residual_block(builder, LT_BEFORE_HEAD);
    model->final_norm =
        lt_load_scaled_norm(builder->loader, spec->hidden, spec->epsilon, spec->head_scale, norm);
    if ((spec->tied_embeddings || model->settings.lends_embedding) && model->settings.layout.stages > 1)
        lt_add_embedding(builder);
    lt_loader_skip(builder->loader, "%s", lt_names_of(spec)->head);
    model->head = spec->tied_embeddings ? model->embedding
                                        : lt_load_matrix(builder->loader, vocab_table(model, true), "%s",
                                                         lt_names_of(spec)->head);
    add_screen(model, builder->loader);
}

void lt_add_part(lt_model *model, lt_loader *loader, int layer, void (*add)(const lt_builder *)) {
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
    uint64_t conditionally_read_bytes = model->conditionally_read_bytes, host_bytes = model->host_bytes;
    lt_weight embedding = model->embedding; /* a tied head asks for it again */
    add(&(lt_builder){model, &model->spec, &checker, layer});
    model->embedding = embedding;
    model->block_count = block_count;
    model->conditionally_read_bytes = conditionally_read_bytes;
    model->host_bytes = host_bytes;
    loader->failure = checker.failure;
}

static latens_status read_decoder(lt_model *model, const json_object *config, latens_error *error) {
    return lt_model_spec_read(config, &model->spec, error);
}

static void build_decoder(lt_model *model, lt_loader *loader) {
    lt_add_part(model, loader, 0, lt_add_embedding);
    for (int layer = 0; layer < model->spec.layers && lt_loader_ok(loader); layer++)
        lt_add_part(model, loader, layer, add_layer);
    lt_add_part(model, loader, model->spec.layers, add_head);
}

const lt_architecture *lt_decoder(void) {
    static const lt_architecture decoder = {.read = read_decoder, .build = build_decoder};
    return &decoder;
}

static bool find_tensor(const lt_model *model, const char *prefix, const char *name,
                        lt_stored_tensor *tensor) {
    char full[128];
    snprintf(full, sizeof full, "%s%s%s", model->spec.root, prefix, name);
    return model->weights && lt_weights_find(model->weights, full, tensor, NULL) == LATENS_OK;
}

bool lt_model_has_tensor(const lt_model *model, const char *prefix, const char *name) {
    return find_tensor(model, prefix, name, &(lt_stored_tensor){0});
}

/* Whether a drafter's model has this tensor, and it is not the target's over again. */
static bool has_own(const lt_model *model, const char *prefix, const char *name, const char *targets_name) {
    const lt_model *target = model->settings.drafts_for;
    lt_stored_tensor own, targets;
    if (!find_tensor(model, prefix, name, &own))
        return false;
    if (!find_tensor(target, "", targets_name, &targets) || own.bytes != targets.bytes)
        return true;
    bool differs = memcmp(own.data, targets.data, own.bytes) != 0;
    lt_weights_evict(model->weights, &own);
    lt_weights_evict(target->weights, &targets);
    return differs;
}

lt_draft_tables lt_find_draft_tables(const lt_model *model, const char *prefix, const char *head_name) {
    const lt_tensor_names *targets = lt_names_of(&model->settings.drafts_for->spec);
    bool tied = model->settings.drafts_for->spec.tied_embeddings;
    return (lt_draft_tables){
        .own_embedding =
            has_own(model, prefix, lt_names_of(&model->spec)->draft_embedding, targets->embedding),
        .own_head = has_own(model, prefix, head_name, tied ? targets->embedding : targets->head),
        .head_name = head_name};
}

void lt_add_draft_tables(const lt_builder *builder, lt_draft_tables tables, lt_weight embedding) {
    lt_model *model = builder->model;
    lt_loader *loader = builder->loader;
    lt_loader_skip(loader, "%s", lt_names_of(builder->spec)->draft_embedding);
    lt_loader_skip(loader, "%s", tables.head_name);
    model->embedding = tables.own_embedding ? lt_load_matrix(loader, vocab_table(model, false), "%s",
                                                             lt_names_of(builder->spec)->draft_embedding)
                                            : embedding;
    model->head = tables.own_head ? lt_load_matrix(loader, vocab_table(model, true), "%s", tables.head_name)
                                  : model->settings.drafts_for->head;
    model->conditionally_read_bytes += tables.own_embedding ? lt_weight_bytes(model->embedding) : 0;
}

uint64_t lt_draft_pass_bytes(const lt_model *model, bool own_head) {
    lt_weight head = model->settings.drafts_for->head;
    bool borrows = !own_head && lt_layout_is_last_stage(model->settings.layout);
    return model->weight_bytes - model->conditionally_read_bytes +
           (borrows ? lt_weight_bytes(head) + lt_scale_bytes(head) : 0);
}
