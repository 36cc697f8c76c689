/* A checkpoint's multi-token prediction layers (DeepSeek-V3, section 2.2). Each is a model of one decoder
 * layer with full attention and a plain residual stream. With h the hidden vector of the token before, that
 * starts from
 *
 *     residual = W_eh [norm(embedding), norm(h)]
 *
 * DeepSeek-V4's has the target's streams instead, and each starts from W_e norm(embedding) + W_h norm(its h).
 */
#include "model/residual.h"
#include "speculative/sequential.h"

#include <stdio.h>

typedef struct mtp_layer {
    char prefix[48]; /* of its tensors */
    lt_draft_tables tables;
} mtp_layer;

enum { JOINED };

typedef struct front_block {
    lt_block base;
    lt_norm embedding_norm, hidden_norm;
    lt_weight joint, of_embedding, of_hidden;
    int first_column; /* of this tensor rank's columns of `joint` */
    const lt_model_spec *spec;
} front_block;

static void run_front(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const front_block *b = (const front_block *)block;
    const lt_activations *activations = pass->activations;
    lt_rms_norm_args norm = {.tokens = pass->tokens,
                             .width = b->joint.rows,
                             .input = activations->residual,
                             .norm = b->embedding_norm,
                             .output = x[JOINED]};
    pass->kernels->rms_norm(exec, &norm);
    norm.input = activations->previous;
    norm.select = activations->previous_rows;
    norm.norm = b->hidden_norm;
    norm.output = lt_rows_at(x[JOINED], 0, norm.width);
    pass->kernels->rms_norm(exec, &norm);
    lt_replace_residual(pass, exec, lt_rows_at(x[JOINED], 0, b->first_column),
                        (lt_projection){.weight = b->joint});
}

static void run_streams_front(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    const front_block *b = (const front_block *)block;
    const lt_activations *activations = pass->activations;
    lt_rows streams = lt_stream_array(b->spec, activations, 0);
    LT_PROJECT(pass, exec, activations->residual, b->embedding_norm,
               {.weight = b->of_embedding, .output = activations->input});
    for (int first = 0; first < lt_hidden_width(b->spec); first += b->spec->hidden) {
        lt_rms_norm_args norm = {.tokens = pass->tokens,
                                 .width = b->spec->hidden,
                                 .input = activations->input,
                                 .output = activations->residual};
        pass->kernels->rms_norm(exec, &norm); /* without a norm, a copy */
        norm.input = lt_rows_at(activations->previous, 0, first);
        norm.select = activations->previous_rows;
        norm.norm = b->hidden_norm;
        norm.output = x[JOINED];
        pass->kernels->rms_norm(exec, &norm);
        lt_accumulate(pass, exec, x[JOINED], b->of_hidden, activations->residual);
        pass->kernels->rms_norm(exec, &(lt_rms_norm_args){.tokens = pass->tokens,
                                                          .width = b->spec->hidden,
                                                          .input = activations->residual,
                                                          .output = lt_rows_at(streams, 0, first)});
    }
}

static void add_front(const lt_builder *builder) {
    bool has_streams = builder->spec->streams.count;
    front_block *b = lt_new_block(builder, sizeof *b, has_streams ? run_streams_front : run_front);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    int hidden = builder->spec->hidden;
    b->embedding_norm = lt_load_norm(loader, hidden, builder->spec->epsilon, "enorm");
    b->hidden_norm = lt_load_norm(loader, hidden, builder->spec->epsilon, "hnorm");
    b->spec = builder->spec;
    if (has_streams) {
        b->of_embedding =
            lt_load_projection(loader, lt_whole(hidden), lt_whole(hidden), false, "e_proj").weight;
        b->of_hidden = lt_load_projection(loader, lt_whole(hidden), lt_whole(hidden), false, "h_proj").weight;
    } else {
        lt_weight_shard columns = lt_own_width(builder, 2 * hidden);
        b->first_column = columns.first;
        b->joint = lt_load_matrix(loader, (lt_matrix_request){lt_whole(hidden), columns, LT_AT_LEAST_BF16},
                                  "eh_proj.weight");
    }
    b->base.widths[JOINED] = 2 * hidden;
    lt_block_projects(builder, &b->base, 2 * hidden);
    lt_register_hidden_vector(builder);
}

/* The last stage of a pipeline has the target's embedding only if that is also the head. */
static bool target_has_embedding(const lt_model *model) {
    return model->settings.layout.stages == 1 || model->spec.tied_embeddings;
}

static void add_layer(const lt_builder *builder) {
    lt_model *model = builder->model;
    const lt_model_spec *spec = builder->spec;
    const mtp_layer *layer = model->own;
    lt_loader *loader = builder->loader;
    snprintf(loader->prefix, sizeof loader->prefix, "%s", layer->prefix);
    lt_add_draft_tables(builder, layer->tables,
                        target_has_embedding(model) ? model->settings.drafts_for->embedding
                                                    : model->embedding);
    model->final_norm = lt_load_norm(loader, spec->hidden, spec->epsilon, spec->mtp.final_norm);
    add_front(builder);
    lt_add_layer_blocks(builder);
    if (spec->streams.count)
        lt_add_residual_block(builder, LT_BEFORE_HEAD);
    loader->prefix[0] = '\0';
}

static void build(lt_model *model, lt_loader *loader) {
    const mtp_layer *layer = model->own;
    if (!target_has_embedding(model) && !layer->tables.own_embedding)
        lt_add_part(model, loader, 0, lt_add_embedding);
    lt_add_part(model, loader, model->spec.layers - 1, add_layer);
}

/* Makes the spec that of a model whose last layer is this MTP layer. */
static latens_status read_layer(lt_model *model, const json_object *config, latens_error *error) {
    (void)config, (void)error;
    lt_model_spec *spec = &model->spec;
    mtp_layer *own = model->own;
    *spec = model->settings.drafts_for->spec;
    int index = model->settings.index, layer = spec->layers + index;
    snprintf(own->prefix, sizeof own->prefix, "%s%s.%d.", lt_names_of(spec)->model,
             spec->mtp.module ? spec->mtp.module : "layers", spec->mtp.module ? index : layer);
    snprintf(model->tensor_prefix, sizeof model->tensor_prefix, "%s%s", spec->root, own->prefix);
    model->layer_offset = 0;
    spec->layers = layer + 1;
    spec->streams.given = spec->mtp.takes_streams;
    if (!spec->streams.given)
        spec->streams.count = 0;
    if (spec->compressed.heads) /* the layer has only its window */
        spec->indexer.k = 0;
    spec->mixers[layer] = spec->compressed.heads ? LT_MIXER_COMPRESSED
                          : spec->mla.heads      ? LT_MIXER_MLA
                                                 : LT_MIXER_GQA;
    spec->indexed[layer] = spec->indexer.k > 0;
    spec->indexer.pool_shift = index + 1;
    spec->routed[layer] = spec->experts.count &&
                          !lt_model_has_tensor(model, own->prefix, "mlp.gate_proj.weight") &&
                          !lt_model_has_tensor(model, own->prefix, "mlp.gate_proj.weight_packed");
    own->tables = lt_find_draft_tables(model, own->prefix, lt_names_of(spec)->draft_head);
    return LATENS_OK;
}

static latens_status describe(lt_drafter *drafter, const lt_draft_source *source, latens_error *error) {
    static const lt_architecture architecture = {
        .own_bytes = sizeof(mtp_layer), .read = read_layer, .build = build};
    const lt_model_spec *target = &source->settings.drafts_for->spec;
    if (target->mtp.is_dspark)
        return LT_FAIL(
            error, LATENS_INVALID,
            "this checkpoint has a DSpark drafter in place of MTP layers; use \"method\": \"dspark\"");
    if (!target->mtp.layers)
        return LT_FAIL(error, LATENS_INVALID,
                       "mtp needs an MTP layer, and this checkpoint has none ('num_nextn_predict_layers' in "
                       "config.json); use ngram or draft_model");
    if (target->residual_block_layers)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "mtp is not supported for %s; use ngram or draft_model",
                       target->model_type);
    int layers = LT_MIN(target->mtp.layers, source->settings.proposed_tokens);
    if (layers > 1 && lt_model_widest_window(source->settings.drafts_for)) {
        /* A hit keeps enough of a window to compute one token again, but not several. */
        lt_log(source->observer, LATENS_LOG_INFO,
               "with sliding windows, only the first of the MTP layers drafts");
        layers = 1;
    }
    while (drafter->model_count < layers)
        LT_TRY(lt_drafter_add_model(drafter, &architecture, source, error));
    const mtp_layer *last = lt_drafter_last_model(drafter)->own;
    lt_describe_sequential(drafter, true, last->tables.own_head);
    return LATENS_OK;
}

const lt_draft_method lt_mtp = {.name = "mtp",
                                .aliases =
                                    "deepseek_mtp|glm4_moe_mtp|glm4_moe_lite_mtp|glm5_next_mtp|hy_v4_mtp",
                                .default_tokens = 1,
                                .most_tokens = LT_MAX_DRAFT_MODELS,
                                .describe = describe,
                                .observe = lt_observe_sequential,
                                .propose = lt_propose_sequential};
