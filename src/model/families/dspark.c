/* DSpark drafters. Their layers are Qwen3's or DeepSeek's, and each trainer spells the rest its own way:
 *
 *     DeepSpec       a qwen3 config with further keys
 *     SpecForge      likewise, with some of them in `dflash_config`
 *     speculators    those keys, and the qwen3 config in `transformer_layer_config`
 *     TorchSpec      `k3_dspark`: latent attention, and other names for three tensors */
#include "model/families/family.h"

static const char ARCHITECTURES[] = "Qwen3DSparkModel|DSparkDraftModel|K3DSparkModel";

static latens_status read_architecture(const json_object *config, const char **architecture,
                                       latens_error *error) {
    json_object *list = NULL;
    *architecture = lt_json_is(lt_json_get(config, "model_type"), "k3_dspark") ? "K3DSparkModel" : "";
    LT_TRY(lt_json_get_array(config, "architectures", &list, error));
    if (!list || !json_object_array_length(list))
        return LATENS_OK;
    return lt_json_as_string(json_object_array_get_idx(list, 0), "architectures", architecture, NULL, error);
}

latens_status lt_refuse_dspark(const json_object *config, latens_error *error) {
    const char *architecture;
    LT_TRY(read_architecture(config, &architecture, error));
    if (lt_is_one_of(architecture, ARCHITECTURES))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "architectures",
                             "%s is a DSpark drafter, which cannot run alone; give it as the 'model' of "
                             "--speculative-config, with \"method\": \"dspark\"",
                             architecture);
    return LATENS_OK;
}

static latens_status check_architecture(const json_object *config, latens_error *error) {
    const char *architecture;
    LT_TRY(read_architecture(config, &architecture, error));
    if (!lt_is_one_of(architecture, ARCHITECTURES))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "architectures",
                             "dspark needs the architecture %s, not '%.80s'", ARCHITECTURES, architecture);
    return LATENS_OK;
}

/* Trainers keep their variants' settings here, so one that is unknown would change the guesses. */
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

static latens_status read_layers(const json_object *config, lt_model_spec *spec, latens_error *error) {
    if (lt_json_is(lt_json_get(config, "model_type"), "k3_dspark")) {
        spec->model_type = "k3_dspark";
        spec->dspark.names = (lt_dspark_names){"context_proj", "context_norm", "final_norm"};
        LT_TRY(require_word(config, "attention_mode", "mla", error));
        if (spec->dspark.window)
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "layer_types",
                                 "sliding layers are not supported in k3_dspark");
        LT_TRY(read_latent_layers(config, spec, error));
    } else {
        spec->model_type = "qwen3";
        spec->dspark.names = (lt_dspark_names){"fc", "hidden_norm", "norm"};
        LT_TRY(require_word(config, "model_type", "qwen3", error));
        LT_TRY(require_word(config, "attention_mode", "gqa", error));
        LT_TRY(lt_read_qwen3(config, spec, error));
        for (int layer = 0; layer < spec->layers; layer++)
            spec->gqa.windows[layer] = spec->dspark.window;
    }
    spec->tied_embeddings = false;
    return LATENS_OK;
}

/* `first` is the list's number for the input of layer 0. */
static latens_status read_tapped_layers(const json_object *config, const char *key, int first,
                                        lt_dspark_spec *dspark, latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_require(config, key, error));
    LT_TRY(lt_json_get_array(config, key, &list, error));
    size_t count = json_object_array_length(list);
    if (count < 1 || count > LT_MAX_TAPS)
        return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' must name 1 to %d layers", key, LT_MAX_TAPS);
    for (size_t i = 0; i < count; i++) {
        int64_t id;
        LT_TRY(lt_json_as_int64(json_object_array_get_idx(list, i), key, first, LT_MAX_LAYERS, &id, error));
        dspark->depths[dspark->taps++] = (int)id - first;
        if (i && dspark->depths[i] <= dspark->depths[i - 1])
            return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' must be in ascending order", key);
    }
    return LATENS_OK;
}

static latens_status read_taps(const json_object *config, bool of_speculators, lt_model_spec *spec,
                               latens_error *error) {
    lt_dspark_spec *dspark = &spec->dspark;
    LT_TRY(of_speculators ? read_tapped_layers(config, "aux_hidden_state_layer_ids", 0, dspark, error)
                          : read_tapped_layers(config, "target_layer_ids", -1, dspark, error));
    LT_TRY(require_number(config, "target_hidden_size", spec->hidden, error));
    LT_TRY(lt_json_get_bool(config, "fc_norm", &dspark->tap_norms, error));
    /* TorchSpec's `num_target_layers` is the number of taps. */
    LT_TRY(lt_json_get_int(config, spec->mla.heads ? "target_num_hidden_layers" : "num_target_layers", 1,
                           LT_MAX_LAYERS, &dspark->target_layers, error));

    /* SpecForge records the target with SGLang, and the others with vLLM. */
    bool of_specforge = lt_json_get(config, "dflash_config") && !of_speculators && !spec->mla.heads;
    const char *stream = of_specforge ? "attn_res" : "prefix";
    LT_TRY(lt_json_get_string(config, "aux_hidden_stream", &stream, NULL, error));
    dspark->taps_mixture = strcmp(stream, "attn_res") == 0;
    return dspark->taps_mixture ? LATENS_OK : require_word(config, "aux_hidden_stream", "prefix", error);
}

static latens_status read_block(const json_object *config, bool of_speculators, lt_model_spec *spec,
                                latens_error *error) {
    lt_dspark_spec *dspark = &spec->dspark;
    dspark->anchor_guesses = !of_speculators;
    LT_TRY(lt_json_get_bool(config, "sample_from_anchor", &dspark->anchor_guesses, error));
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

static latens_status read_head(const json_object *config, lt_model_spec *spec, latens_error *error) {
    LT_TRY(require_number(config, "draft_vocab_size", spec->vocab, error));
    LT_TRY(require_number(config, "logit_scale", 1, error));
    LT_TRY(require_number(config, "final_logit_softcapping", 0, error));
    LT_TRY(require_word(config, "projector_type", "dspark", error));
    LT_TRY(lt_json_require(config, "markov_rank", error));
    LT_TRY(lt_json_get_int(config, "markov_rank", 0, 1 << 16, &spec->dspark.markov_rank, error));
    return spec->dspark.markov_rank ? require_word(config, "markov_head_type", "vanilla", error) : LATENS_OK;
}

static latens_status read_dspark(const json_object *config, json_object *flat, lt_model_spec *spec,
                                 latens_error *error) {
    bool of_speculators = lt_json_get(config, "transformer_layer_config") != NULL;
    LT_TRY(check_architecture(config, error));
    LT_TRY(flatten(config, flat, error));
    LT_TRY(take_window(flat, &spec->dspark, error));
    LT_TRY(read_layers(flat, spec, error));
    LT_TRY(read_taps(flat, of_speculators, spec, error));
    LT_TRY(read_block(flat, of_speculators, spec, error));
    return read_head(flat, spec, error);
}

latens_status lt_dspark_spec_read(const json_object *config, lt_model_spec *spec, latens_error *error) {
    json_object *flat = json_object_new_object();
    *spec = (lt_model_spec){.root = "", .stored_dtype = LT_BF16, .epsilon = 1e-6f};
    latens_status status = flat ? read_dspark(config, flat, spec, error) : LT_FAIL_MEMORY(error);
    json_object_put(flat);
    if (status != LATENS_OK)
        lt_error_prefix(error, "config.json");
    return status;
}
