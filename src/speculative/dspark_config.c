/* The configs of DSpark drafters. Their layers are Qwen3's or DeepSeek's, and each trainer spells the rest
 * its own way:
 *
 *     DeepSpec       a qwen3 config with further keys
 *     SpecForge      likewise, with some of them in `dflash_config`
 *     speculators    those keys, and the qwen3 config in `transformer_layer_config`
 *     TorchSpec      `k3_dspark`: latent attention, and other names for three tensors
 *
 * DeepSeek-V4's lie in the target's own checkpoint, as layers of its kind. */
#include "speculative/dspark_config.h"

#include "model/families/family.h"

#include <stdio.h>

static latens_status check_architecture(const json_object *config, latens_error *error) {
    const char *architecture;
    LT_TRY(lt_read_architecture(config, &architecture, error));
    if (!*architecture && lt_json_is(lt_json_get(config, "model_type"), "k3_dspark"))
        return LATENS_OK;
    if (!lt_is_one_of(architecture, LT_DSPARK_ARCHITECTURES))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "architectures",
                             "dspark needs the architecture %s, not '%.80s'", LT_DSPARK_ARCHITECTURES,
                             architecture);
    return LATENS_OK;
}

/* Trainers keep their variants' settings in dflash_config, so an unknown key there could change the draft
 * tokens. */
static latens_status check_dflash_config(const json_object *fields, latens_error *error) {
    static const char known[] =
        "mask_token_id|target_layer_ids|block_size|causal|aux_hidden_stream|attention_mode|projector_type|"
        "markov_rank|markov_head_type|enable_confidence_head|confidence_head_with_markov|confidence_head_"
        "alpha";
    json_object_iter field;
    json_object_object_foreachC(fields, field) {
        if (field.val && !lt_is_one_of(field.key, known))
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "dflash_config",
                                 "'%.80s' in 'dflash_config' is not supported", field.key);
    }
    return LATENS_OK;
}

static latens_status add_fields(json_object *to, const json_object *from, latens_error *error) {
    json_object_iter field;
    json_object_object_foreachC(from, field) {
        if (!field.val && json_object_object_get_ex(to, field.key, NULL))
            continue;
        if (json_object_object_add(to, field.key, field.val) != 0)
            return LT_FAIL_MEMORY(error);
        json_object_get(field.val);
    }
    return LATENS_OK;
}

/* Gives `flat` all the keys, as those of a decoder. */
static latens_status flatten(const json_object *config, json_object *flat, latens_error *error) {
    json_object *layers = NULL, *dflash = NULL;
    LT_TRY(lt_json_get_object(config, "transformer_layer_config", &layers, error));
    LT_TRY(lt_json_get_object(config, "dflash_config", &dflash, error));
    LT_TRY(add_fields(flat, config, error));
    if (layers)
        LT_TRY(add_fields(flat, layers, error));
    if (dflash) {
        LT_TRY(check_dflash_config(dflash, error));
        LT_TRY(add_fields(flat, dflash, error));
    }
    json_object_object_del(flat, "architectures");
    return LATENS_OK;
}

static latens_status require_word(const json_object *config, const char *key, const char *only,
                                  latens_error *error) {
    const char *value = only;
    LT_TRY(lt_json_get_string(config, key, &value, NULL, error));
    if (strcmp(value, only) != 0)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, key, "%s '%.80s' is not supported, only '%s'", key,
                             value, only);
    return LATENS_OK;
}

static latens_status require_number(const json_object *config, const char *key, double only,
                                    latens_error *error) {
    double value = only;
    LT_TRY(lt_json_get_double(config, key, -1e12, 1e12, &value, error));
    if (value != only)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, key, "a %s of %.9g is not supported, only %.9g", key,
                             value, only);
    return LATENS_OK;
}

/* TorchSpec and vLLM read YaRN as DeepSeek's own code does. That is transformers' reading only with an
 * `mscale` of 1, and has a further factor for the cosines and sines. */
static latens_status read_yarn_factor(const json_object *parameters, lt_rope_spec *rope,
                                      latens_error *error) {
    float factor = 1;
    if (lt_json_get(parameters, "mscale_all_dim"))
        LT_TRY(lt_json_require(parameters, "mscale", error));
    LT_TRY(require_number(parameters, "mscale", 1, error));
    LT_TRY(lt_json_get_float(parameters, "attn_factor", 1e-6, 1e6, &factor, error));
    rope->scale *= factor;
    return LATENS_OK;
}

static latens_status read_latent_layers(const json_object *config, lt_model_spec *spec, latens_error *error) {
    bool interleaved = true;
    spec->max_length = 32768;
    spec->mla.query_rank = 1536;
    LT_TRY(lt_refuse_switch(config, "mla_use_nope", error));
    LT_TRY(lt_refuse_switch(config, "mla_use_output_gate", error));
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(lt_read_latent_attention(config, spec, error));
    LT_TRY(lt_json_get_bool(config, "rope_interleave", &interleaved, error));
    LT_TRY(lt_read_rope(config, spec->mla.rope_dim, interleaved, spec, error));
    spec->mla.epsilon = spec->epsilon;
    const char *key = lt_json_get(config, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    return read_yarn_factor(lt_json_get(config, key), &spec->rope, error);
}

/* Takes the keys of the window out of `flat`. Sliding layers are causal within the block and others are not,
 * and a pass has one mask, so all must be of one kind. */
static latens_status take_window(json_object *flat, lt_dspark_spec *dspark, latens_error *error) {
    bool sliding[LT_MAX_LAYERS] = {false};
    int layers = 0;
    LT_TRY(lt_read_size(flat, "num_hidden_layers", LT_MAX_LAYERS, &layers, error));
    LT_TRY(lt_read_layer_list(flat, "layer_types", "full_attention", "sliding_attention", layers, sliding,
                              error));
    if (memchr(sliding, !sliding[0], (size_t)layers))
        return LT_FAIL_PARAM(
            error, LATENS_UNSUPPORTED, "layer_types",
            "'layer_types' that mixes sliding and full layers is not supported in a DSpark drafter");
    if (!lt_json_get(flat, "layer_types"))
        return lt_refuse_switch(flat, "use_sliding_window", error);
    json_object_object_del(flat, "layer_types");
    json_object_object_del(flat, "use_sliding_window");
    if (!sliding[0])
        return LATENS_OK;
    LT_TRY(lt_json_require(flat, "sliding_window", error)); /* which covers any block */
    return lt_json_get_int(flat, "sliding_window", 1 + LT_MAX_DRAFTS, 1 << 30, &dspark->window, error);
}

static latens_status read_layers(const json_object *config, lt_model_spec *spec, lt_dspark_spec *dspark,
                                 latens_error *error) {
    if (lt_json_is(lt_json_get(config, "model_type"), "k3_dspark")) {
        spec->model_type = "k3_dspark";
        dspark->names = (lt_dspark_names){"context_proj", "context_norm", "final_norm"};
        LT_TRY(require_word(config, "attention_mode", "mla", error));
        if (dspark->window)
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "layer_types",
                                 "sliding layers are not supported in k3_dspark");
        LT_TRY(read_latent_layers(config, spec, error));
    } else {
        spec->model_type = "qwen3";
        dspark->names = (lt_dspark_names){"fc", "hidden_norm", "norm"};
        LT_TRY(require_word(config, "model_type", "qwen3", error));
        LT_TRY(require_word(config, "attention_mode", "gqa", error));
        LT_TRY(lt_read_qwen3(config, spec, error));
        for (int layer = 0; layer < spec->layers; layer++)
            spec->gqa.windows[layer] = dspark->window;
    }
    spec->tied_embeddings = false;
    return LATENS_OK;
}

static latens_status read_aux_states(const json_object *config, bool of_speculators, lt_model_spec *spec,
                                     lt_dspark_spec *dspark, latens_error *error) {
    LT_TRY(of_speculators ? lt_read_aux_layers(config, "aux_hidden_state_layer_ids", 0, &dspark->aux, error)
                          : lt_read_aux_layers(config, "target_layer_ids", -1, &dspark->aux, error));
    LT_TRY(require_number(config, "target_hidden_size", spec->hidden, error));
    LT_TRY(lt_json_get_bool(config, "fc_norm", &dspark->aux.norms, error));
    /* TorchSpec's `num_target_layers` is the number of auxiliary hidden states. */
    LT_TRY(lt_json_get_int(config, spec->mla.heads ? "target_num_hidden_layers" : "num_target_layers", 1,
                           LT_MAX_LAYERS, &dspark->target_layers, error));

    /* SpecForge records the target with SGLang, and the others with vLLM. */
    bool of_specforge = lt_json_get(config, "dflash_config") && !of_speculators && !spec->mla.heads;
    const char *stream = of_specforge ? "attn_res" : "prefix";
    LT_TRY(lt_json_get_string(config, "aux_hidden_stream", &stream, NULL, error));
    dspark->aux.mixture = strcmp(stream, "attn_res") == 0;
    return dspark->aux.mixture ? LATENS_OK : require_word(config, "aux_hidden_stream", "prefix", error);
}

static latens_status read_block(const json_object *config, bool of_speculators, lt_model_spec *spec,
                                lt_dspark_spec *dspark, latens_error *error) {
    dspark->anchor_drafts = !of_speculators;
    LT_TRY(lt_json_get_bool(config, "sample_from_anchor", &dspark->anchor_drafts, error));
    bool looks_ahead = !dspark->window;
    if (dspark->window)
        LT_TRY(lt_json_get_bool(config, "sliding_window_non_causal", &looks_ahead, error));
    dspark->causal = !looks_ahead;
    LT_TRY(lt_json_get_bool(config, "causal", &dspark->causal, error));
    LT_TRY(lt_json_get_bool(config, "is_causal", &dspark->causal, error));
    if (!dspark->causal && !dspark->window)
        LT_TRY(lt_refuse_switch(config, "full_attention_causal", error));
    LT_TRY(lt_json_require(config, "mask_token_id", error));
    return lt_json_get_int(config, "mask_token_id", 0, spec->vocab - 1, &dspark->mask_token, error);
}

static latens_status read_head(const json_object *config, lt_model_spec *spec, lt_dspark_spec *dspark,
                               latens_error *error) {
    LT_TRY(require_number(config, "draft_vocab_size", spec->vocab, error));
    LT_TRY(require_number(config, "logit_scale", 1, error));
    LT_TRY(require_number(config, "final_logit_softcapping", 0, error));
    LT_TRY(require_word(config, "projector_type", "dspark", error));
    LT_TRY(lt_json_require(config, "markov_rank", error));
    LT_TRY(lt_json_get_int(config, "markov_rank", 0, 1 << 16, &dspark->markov_rank, error));
    return dspark->markov_rank ? require_word(config, "markov_head_type", "vanilla", error) : LATENS_OK;
}

static latens_status read_dspark(const json_object *config, json_object *flat, lt_model_spec *spec,
                                 lt_dspark_spec *dspark, latens_error *error) {
    bool of_speculators = lt_json_get(config, "transformer_layer_config") != NULL;
    LT_TRY(check_architecture(config, error));
    LT_TRY(flatten(config, flat, error));
    LT_TRY(take_window(flat, dspark, error));
    LT_TRY(read_layers(flat, spec, dspark, error));
    LT_TRY(read_aux_states(flat, of_speculators, spec, dspark, error));
    LT_TRY(read_block(flat, of_speculators, spec, dspark, error));
    return read_head(flat, spec, dspark, error);
}

/* Some configs give the wrong number of stages, so the tensors count. */
static int count_stages(const lt_model *model) {
    char prefix[16];
    int stages = 0;
    do
        snprintf(prefix, sizeof prefix, "mtp.%d.", stages);
    while (lt_model_has_tensor(model, prefix, "attn_norm.weight") && ++stages < LT_MAX_LAYERS);
    return stages;
}

/* Cuts the target's spec down to that of its drafter. */
static latens_status read_built_in(const json_object *config, lt_model *model, lt_dspark_spec *dspark,
                                   latens_error *error) {
    lt_model_spec *spec = &model->spec;
    bool is_v41 = spec->compressed.shares_rows;
    int stages = 3;
    *dspark = (lt_dspark_spec){.aux.stream_means = true,
                               .target_layers = spec->layers,
                               .anchor_drafts = true,
                               .names = {.projection = "main_proj",
                                         .context_norm = "main_norm",
                                         .final_norm = "norm",
                                         .layers = "mtp",
                                         .markov_embedding = is_v41 ? "embed" : "markov_w1",
                                         .markov_head = is_v41 ? "head" : "markov_w2",
                                         .first = "mtp.0."}};
    LT_TRY(lt_read_aux_layers(config, "dspark_target_layer_ids", is_v41 ? 0 : -1, &dspark->aux, error));
    LT_TRY(lt_json_require(config, "dspark_noise_token_id", error));
    LT_TRY(lt_json_get_int(config, "dspark_noise_token_id", 0, spec->vocab - 1, &dspark->mask_token, error));
    LT_TRY(lt_read_size(config, "dspark_markov_rank", 1 << 16, &dspark->markov_rank, error));
    LT_TRY(
        lt_json_get_int(config, "dspark_n_routed_experts", 1, LT_MAX_EXPERTS, &spec->experts.count, error));
    LT_TRY(lt_json_get_int(config, "dspark_num_experts_per_tok", 1, LT_MAX_CHOSEN_EXPERTS,
                           &spec->experts.router.chosen, error));
    if (spec->experts.router.chosen > spec->experts.count)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "dspark_num_experts_per_tok",
                             "'dspark_num_experts_per_tok' is above the number of experts");
    LT_TRY(lt_json_get_int(config, is_v41 ? "num_nextn_predict_layers" : "n_mtp_layers", 1, LT_MAX_LAYERS,
                           &stages, error));
    spec->layers = LT_MAX(model->weights ? count_stages(model) : stages, 1);
    spec->indexer.k = spec->compressed.candidates.k = spec->engram.count = 0;
    spec->compressed.shares_rows = false;
    for (int i = 0; i < spec->layers; i++) {
        spec->mixers[i] = LT_MIXER_COMPRESSED;
        spec->routed[i] = true;
        spec->indexed[i] = spec->experts.hashed[i] = false;
        spec->compressed.ratios[i] = 0;
    }
    snprintf(dspark->names.last, sizeof dspark->names.last, "mtp.%d.", spec->layers - 1);
    snprintf(model->tensor_prefix, sizeof model->tensor_prefix, "mtp.");
    return LATENS_OK;
}

static latens_status read_separate(const json_object *config, lt_model_spec *spec, lt_dspark_spec *dspark,
                                   latens_error *error) {
    json_object *flat = json_object_new_object();
    *spec = (lt_model_spec){.root = "", .stored_dtype = LT_BF16, .epsilon = 1e-6f};
    latens_status status = flat ? read_dspark(config, flat, spec, dspark, error) : LT_FAIL_MEMORY(error);
    json_object_put(flat);
    dspark->names.layers = "layers";
    dspark->names.markov_embedding = "markov_w1";
    dspark->names.markov_head = "markov_w2";
    return status;
}

latens_status lt_dspark_spec_read(const json_object *config, lt_model *model, lt_dspark_spec *dspark,
                                  latens_error *error) {
    const json_object *text = lt_json_get(config, "text_config");
    bool is_built_in =
        lt_model_spec_read(config, &model->spec, NULL) == LATENS_OK && model->spec.mtp.is_dspark;
    if (!is_built_in && model->settings.folder == model->settings.drafts_for->settings.folder)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "model",
                             "'model' is required, since the checkpoint has no DSpark drafter of its own");
    latens_status status = is_built_in ? read_built_in(text ? text : config, model, dspark, error)
                                       : read_separate(config, &model->spec, dspark, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "config.json");
    return status;
}
