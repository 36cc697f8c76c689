#include "model/families/family.h"

typedef struct family {
    const char *model_type;
    lt_family_reader *read;
    const char *text_types; /* of a multimodal model: what its text_config may call itself */
} family;

static const family families[] = {
    {"deepseek_v2", lt_read_deepseek_v2},
    {"deepseek_v3", lt_read_deepseek_v3},
    {"deepseek_v32", lt_read_deepseek_v32},
    {"deepseek_v4", lt_read_deepseek_v4},
    {"deepseek_v41", lt_read_deepseek_v41, "deepseek_v41_text|deepseek_v41"},
    {"kimi_k2", lt_read_deepseek_v3},
    {"kimi_k25", lt_read_deepseek_v3, "kimi_k2|deepseek_v3"},
    {"kimi_k3", lt_read_kimi_k3, "kimi_linear"},
    {"kimi_k31", lt_read_kimi_k31, "kimi_linear"},
    {"kimi_linear", lt_read_kimi_linear},
    {"glm4_moe", lt_read_glm4_moe},
    {"glm4_moe_lite", lt_read_glm4_moe_lite},
    {"glm_moe_dsa", lt_read_glm_moe_dsa},
    {"glm5_next", lt_read_glm5_next, "glm5_next_text"},
    {"hy_v4", lt_read_hy_v4},
    {"minicpm3", lt_read_minicpm3},
    {"youtu", lt_read_youtu},
    {"llama", lt_read_llama},
    {"qwen2", lt_read_qwen2},
    {"qwen3", lt_read_qwen3},
};

static latens_status refuse_model_type(const char *model_type, latens_error *error) {
    lt_buffer names = {0};
    for (size_t i = 0; i < LT_COUNT(families); i++)
        lt_buffer_printf(&names, "%s%s", i ? ", " : "", families[i].model_type);
    lt_error_set(error, LATENS_UNSUPPORTED, "model_type",
                 "model_type '%.80s' is not supported; these are: %s", model_type,
                 names.failed ? "" : names.data);
    lt_buffer_free(&names);
    return LATENS_UNSUPPORTED;
}

static void read_stored_dtype(const json_object *config, lt_model_spec *spec) {
    const json_object *dtype = lt_json_get(config, lt_json_get(config, "dtype") ? "dtype" : "torch_dtype");
    if (dtype)
        spec->stored_dtype = lt_json_is(dtype, "float32") ? LT_F32 : LT_BF16;
}

/* An override that missed text_config would otherwise be ignored. */
static latens_status refuse_misplaced(const json_object *config, json_object *text, latens_error *error) {
    static const char *const keys[] = {"num_hidden_layers", "max_position_embeddings", "rope_scaling"};
    for (size_t i = 0; i < LT_COUNT(keys); i++)
        if (lt_json_get(config, keys[i]) &&
            !json_object_equal(lt_json_get(config, keys[i]), lt_json_get(text, keys[i])))
            return LT_FAIL_PARAM(error, LATENS_INVALID, keys[i],
                                 "'%s' differs from that in text_config, which counts; set it there",
                                 keys[i]);
    return LATENS_OK;
}

static latens_status read_language_model(const json_object *config, const family *f, lt_model_spec *spec,
                                         latens_error *error) {
    json_object *text = NULL;
    const char *type = NULL;
    LT_TRY(lt_json_require(config, "text_config", error));
    LT_TRY(lt_json_get_object(config, "text_config", &text, error));
    LT_TRY(lt_json_get_string(text, "model_type", &type, NULL, error));
    if (type && !lt_is_one_of(type, f->text_types))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "text_config",
                             "a %s whose text_config has model_type '%.80s' is not supported, only '%s'",
                             f->model_type, type, f->text_types);
    LT_TRY(refuse_misplaced(config, text, error));
    spec->root = "language_model.";
    spec->unused_modules = "vision_tower|mm_projector";
    read_stored_dtype(config, spec);
    latens_status status = f->read(text, spec, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "text_config");
    return status;
}

static latens_status read_family(const json_object *config, lt_model_spec *spec, latens_error *error) {
    const char *model_type = "";
    LT_TRY(lt_json_require(config, "model_type", error));
    LT_TRY(lt_json_get_string(config, "model_type", &model_type, NULL, error));
    for (const family *f = families; f < families + LT_COUNT(families); f++)
        if (strcmp(model_type, f->model_type) == 0) {
            *spec = (lt_model_spec){.model_type = f->model_type,
                                    .root = "",
                                    .mtp.final_norm = "shared_head.norm",
                                    .stored_dtype = LT_BF16,
                                    .epsilon = 1e-6f};
            return f->text_types ? read_language_model(config, f, spec, error) : f->read(config, spec, error);
        }
    return refuse_model_type(model_type, error);
}

latens_status lt_model_spec_read(const json_object *config, lt_model_spec *spec, latens_error *error) {
    latens_status status = read_family(config, spec, error);
    if (status != LATENS_OK)
        lt_error_prefix(error, "config.json");
    return status;
}

latens_status lt_read_size(const json_object *config, const char *key, int max, int *size,
                           latens_error *error) {
    LT_TRY(lt_json_require(config, key, error));
    return lt_json_get_int(config, key, 1, max, size, error);
}

latens_status lt_refuse_switch(const json_object *config, const char *key, latens_error *error) {
    bool on = false;
    LT_TRY(lt_json_get_bool(config, key, &on, error));
    return on ? LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, key, "'%s' is not supported", key) : LATENS_OK;
}

latens_status lt_require_switch(const json_object *config, const char *key, latens_error *error) {
    bool on = true;
    LT_TRY(lt_json_get_bool(config, key, &on, error));
    return on ? LATENS_OK : LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, key, "'%s' must be true", key);
}

latens_status lt_read_mixing_streams(const json_object *config, lt_hyper_connection_spec *streams,
                                     latens_error *error) {
    *streams =
        (lt_hyper_connection_spec){.count = 4, .floor = 1e-6f, .magnitude = 2, .sinkhorn_iterations = 20};
    LT_TRY(lt_json_get_int(config, "hc_mult", 1, LT_MAX_STREAMS, &streams->count, error));
    LT_TRY(lt_json_get_float(config, "hc_eps", 0, 1, &streams->floor, error));
    LT_TRY(lt_json_get_int(config, "hc_sinkhorn_iters", 1, 1000, &streams->sinkhorn_iterations, error));
    return lt_require_switch(config, "mhc", error);
}

latens_status lt_read_layer_list(const json_object *config, const char *key, const char *no, const char *yes,
                                 int layers, bool *is_yes, latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_get_array(config, key, &list, error));
    if (list && json_object_array_length(list) < (size_t)layers)
        return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' has fewer entries than the %d layers", key,
                             layers);
    for (int i = 0; list && i < layers; i++) {
        const char *kind;
        LT_TRY(lt_json_as_string(json_object_array_get_idx(list, (size_t)i), key, &kind, NULL, error));
        is_yes[i] = yes && lt_is_one_of(kind, yes);
        if (!is_yes[i] && !lt_is_one_of(kind, no))
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, key, "'%.80s' in '%s' is not supported", kind,
                                 key);
    }
    return LATENS_OK;
}

latens_status lt_read_architecture(const json_object *config, const char **architecture,
                                   latens_error *error) {
    json_object *list = NULL;
    *architecture = "";
    LT_TRY(lt_json_get_array(config, "architectures", &list, error));
    if (!list || !json_object_array_length(list))
        return LATENS_OK;
    return lt_json_as_string(json_object_array_get_idx(list, 0), "architectures", architecture, NULL, error);
}

static latens_status refuse_other_variants(const json_object *config, const lt_model_spec *spec,
                                           latens_error *error) {
    const char *activation = "silu", *architecture;
    LT_TRY(lt_json_get_string(config, "hidden_act", &activation, NULL, error));
    if (!lt_is_one_of(activation, spec->situ.gate_bound > 0 ? "situ" : "silu|swish"))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "hidden_act", "hidden_act '%.80s' is not supported",
                             activation);
    LT_TRY(lt_read_architecture(config, &architecture, error));
    if (*architecture && !strstr(architecture, "ForCausalLM"))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "architectures",
                             "the architecture '%.80s' is not a causal language model", architecture);
    return lt_refuse_switch(config, "mlp_bias", error);
}

latens_status lt_read_decoder(const json_object *config, lt_model_spec *spec, latens_error *error) {
    LT_TRY(refuse_other_variants(config, spec, error));
    LT_TRY(lt_read_size(config, "num_hidden_layers", LT_MAX_LAYERS, &spec->layers, error));
    LT_TRY(lt_json_get_int(config, "num_nextn_predict_layers", 0, LT_MAX_LAYERS - spec->layers,
                           &spec->mtp.layers, error));
    LT_TRY(lt_json_get_bool(config, "index_share_for_mtp_iteration", &spec->mtp.shares_selection, error));
    LT_TRY(lt_read_size(config, "hidden_size", LT_MAX_WIDTH, &spec->hidden, error));
    if (!spec->dense_width)
        LT_TRY(lt_read_size(config, "intermediate_size", LT_MAX_WIDTH, &spec->dense_width, error));
    LT_TRY(lt_read_size(config, "vocab_size", 1 << 24, &spec->vocab, error));
    LT_TRY(lt_json_get_int(config, "max_position_embeddings", 2, 1 << 30, &spec->max_length, error));
    LT_TRY(lt_json_get_float(config, "rms_norm_eps", 0, 1, &spec->epsilon, error));
    LT_TRY(lt_json_get_bool(config, "tie_word_embeddings", &spec->tied_embeddings, error));
    read_stored_dtype(config, spec);
    return LATENS_OK;
}

latens_status lt_read_latent_attention(const json_object *config, lt_model_spec *spec, latens_error *error) {
    lt_mla_spec *mla = &spec->mla; /* head_dim and num_key_value_heads mean nothing here */
    LT_TRY(lt_read_size(config, "num_attention_heads", 512, &mla->heads, error));
    LT_TRY(lt_read_size(config, "kv_lora_rank", 2048, &mla->latent, error));
    LT_TRY(lt_read_size(config, "qk_nope_head_dim", 512, &mla->nope_dim, error));
    LT_TRY(lt_json_require(config, "qk_rope_head_dim", error));
    LT_TRY(lt_json_get_int(config, "qk_rope_head_dim", 0, LT_MAX_ROPE_DIM, &mla->rope_dim, error));
    if (!mla->value_dim || mla->value_dim > 512 || lt_json_get(config, "v_head_dim"))
        LT_TRY(lt_read_size(config, "v_head_dim", 512, &mla->value_dim, error));
    if (json_object_object_get_ex(config, "q_lora_rank", NULL)) /* here null means none, not the default */
        mla->query_rank = 0;
    LT_TRY(lt_json_get_int(config, "q_lora_rank", 0, LT_MAX_WIDTH, &mla->query_rank, error));
    LT_TRY(lt_json_get_bool(config, "attention_bias", &mla->bias, error));
    mla->epsilon = 1e-6f; /* as in DeepSeek's and Kimi's own code, whatever rms_norm_eps says */
    for (int i = 0; i < spec->layers; i++)
        spec->mixers[i] = LT_MIXER_MLA;
    return LATENS_OK;
}

void lt_use_model_epsilon_for_latents(lt_model_spec *spec) {
    if (spec->mla.epsilon != spec->epsilon)
        spec->correction = "latent norms take rms_norm_eps";
    spec->mla.epsilon = spec->epsilon;
}

static latens_status read_routing_rule(const json_object *config, const lt_expert_keys *keys,
                                       lt_experts_spec *experts, latens_error *error) {
    lt_router *router = &experts->router;
    const char *scoring = router->sqrt_softplus ? "sqrtsoftplus" : router->sigmoid ? "sigmoid" : "softmax";
    const char *method = router->sigmoid || router->sqrt_softplus ? "noaux_tc" : "greedy";
    LT_TRY(lt_json_get_string(config, keys->scoring, &scoring, NULL, error));
    LT_TRY(lt_json_get_string(config, "topk_method", &method, NULL, error));
    router->sigmoid = strcmp(scoring, "sigmoid") == 0;
    router->sqrt_softplus = strcmp(scoring, "sqrtsoftplus") == 0;
    if (!lt_is_one_of(scoring, "softmax|sigmoid|sqrtsoftplus"))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, keys->scoring, "%s '%.80s' is not supported",
                             keys->scoring, scoring);
    experts->has_bias = strcmp(method, "noaux_tc") == 0;
    router->group_votes = experts->has_bias ? 2 : 1;
    if (strcmp(method, "greedy") == 0) {
        router->groups = router->chosen_groups = 1;
        return LATENS_OK;
    }
    if (!experts->has_bias && strcmp(method, "group_limited_greedy") != 0)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "topk_method", "topk_method '%.80s' is not supported",
                             method);
    LT_TRY(lt_json_get_int(config, keys->groups, 1, experts->count, &router->groups, error));
    LT_TRY(lt_json_get_int(config, "topk_group", 1, router->groups, &router->chosen_groups, error));
    int size = experts->count / router->groups;
    if (experts->count % router->groups || router->chosen_groups > router->groups ||
        size * router->chosen_groups < router->chosen || (router->groups > 1 && size < router->group_votes))
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, keys->groups,
            "'%s': %d experts cannot be chosen from the best %d of %d equal groups of %d experts",
            keys->groups, router->chosen, router->chosen_groups, router->groups, experts->count);
    return LATENS_OK;
}

latens_status lt_read_experts(const json_object *config, const lt_expert_keys *keys, int dense_layers,
                              lt_model_spec *spec, latens_error *error) {
    lt_experts_spec *experts = &spec->experts;
    int frequency = 1;
    LT_TRY(lt_json_get_int(config, "first_k_dense_replace", 0, INT32_MAX, &dense_layers, error));
    LT_TRY(lt_json_get_int(config, "moe_layer_freq", 1, LT_MAX_LAYERS, &frequency, error));
    for (int i = 0; i < spec->layers; i++)
        spec->routed[i] = i >= dense_layers && i % frequency == 0;
    LT_TRY(lt_read_layer_list(config, "mlp_layer_types", "dense",
                              keys->routed_types ? keys->routed_types : "sparse", spec->layers, spec->routed,
                              error));
    if (!memchr(spec->routed, true, (size_t)spec->layers))
        return LATENS_OK;

    LT_TRY(lt_read_size(config, keys->count, LT_MAX_EXPERTS, &experts->count, error));
    LT_TRY(lt_read_size(config, keys->chosen, LT_MIN(experts->count, LT_MAX_CHOSEN_EXPERTS),
                        &experts->router.chosen, error));
    LT_TRY(lt_read_size(config, "moe_intermediate_size", LT_MAX_WIDTH, &experts->width, error));
    if (json_object_object_get_ex(config, keys->shared, NULL)) /* null means none */
        experts->shared = 0;
    LT_TRY(lt_json_get_int(config, keys->shared, 0, 64, &experts->shared, error));
    LT_TRY(lt_json_get_bool(config, keys->renormalize, &experts->router.renormalize, error));
    LT_TRY(lt_json_get_float(config, "routed_scaling_factor", 0, 1e6, &experts->router.scale, error));
    return read_routing_rule(config, keys, experts, error);
}
