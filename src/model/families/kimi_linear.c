/* Kimi Linear: KDA layers beside latent attention that keeps its rotary elements but never rotates them.
 * Kimi K3's language model calls itself kimi_linear too, and differs by switches. K3.1 adds an indexer. */
#include "model/families/family.h"

/* Marks the layers that a list names, counting from 1. */
static latens_status read_numbers(const json_object *linear, const char *key, int layers, bool *listed,
                                  latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_require(linear, key, error));
    LT_TRY(lt_json_get_array(linear, key, &list, error));
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        int64_t number;
        LT_TRY(lt_json_as_int64(json_object_array_get_idx(list, i), key, 1, INT32_MAX, &number, error));
        if (number <= layers)
            listed[number - 1] = true;
    }
    return LATENS_OK;
}

/* Publishers number the layers of each kind; transformers writes layer_types. */
static latens_status read_mixers(const json_object *config, const json_object *linear, lt_model_spec *spec,
                                 latens_error *error) {
    bool recurrent[LT_MAX_LAYERS] = {0}, full[LT_MAX_LAYERS] = {0};
    bool typed = lt_json_get(config, "layer_types") != NULL;
    LT_TRY(lt_read_layer_list(config, "layer_types", "full_attention", "linear_attention", spec->layers,
                              recurrent, error));
    if (!typed) {
        LT_TRY(read_numbers(linear, "kda_layers", spec->layers, recurrent, error));
        LT_TRY(read_numbers(linear, "full_attn_layers", spec->layers, full, error));
    }
    int recurrent_count = 0;
    for (int i = 0; i < spec->layers; i++) {
        if (!typed && recurrent[i] == full[i])
            return LT_FAIL_PARAM(error, LATENS_INVALID, "linear_attn_config",
                                 "layer %d must be in exactly one of kda_layers and full_attn_layers", i + 1);
        spec->mixers[i] = recurrent[i] ? LT_MIXER_KDA : LT_MIXER_MLA;
        recurrent_count += recurrent[i];
    }
    if (recurrent_count == spec->layers)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "linear_attn_config",
                             "a model with no full-attention layer is not supported");
    return LATENS_OK;
}

latens_status lt_read_kda(const json_object *config, lt_kda_spec *kda, latens_error *error) {
    json_object *linear = NULL;
    LT_TRY(lt_json_get_object(config, "linear_attn_config", &linear, error));
    LT_TRY(lt_json_get_int(config, "linear_num_heads", 1, 512, &kda->heads, error));
    LT_TRY(lt_json_get_int(config, "linear_head_dim", 1, 128, &kda->head_dim, error));
    LT_TRY(lt_json_get_int(config, "linear_conv_kernel_dim", 2, 4, &kda->taps, error));
    LT_TRY(lt_json_get_int(linear, "num_heads", 1, 512, &kda->heads, error));
    LT_TRY(lt_json_get_int(linear, "head_dim", 1, 128, &kda->head_dim, error));
    LT_TRY(lt_json_get_int(linear, "short_conv_kernel_size", 2, 4, &kda->taps, error));
    LT_TRY(lt_json_get_bool(linear, "use_full_rank_gate", &kda->full_rank_gate, error));
    LT_TRY(lt_json_get_float(linear, "gate_lower_bound", -1e4, -1e-4, &kda->decay_floor, error));
    if (kda->head_dim != 32 && kda->head_dim != 64 && kda->head_dim != 128)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "linear_attn_config",
                             "a KDA head_dim of %d is not supported; these are: 32, 64, 128", kda->head_dim);
    return LATENS_OK;
}

static latens_status read_activation(const json_object *config, lt_situ *situ, latens_error *error) {
    if (!lt_json_is(lt_json_get(config, "hidden_act"), "situ"))
        return LATENS_OK;
    *situ = (lt_situ){.gate_bound = 1, .up_bound = 0x1p40f}; /* so large that it bounds nothing */
    LT_TRY(lt_json_get_float(config, "activation_situ_beta", 1e-3, 1e6, &situ->gate_bound, error));
    return lt_json_get_float(config, "activation_situ_linear_beta", 1e-3, 1e6, &situ->up_bound, error);
}

static latens_status read_attention(const json_object *config, lt_model_spec *spec, latens_error *error) {
    bool unrotated = true, gated = false;
    LT_TRY(lt_json_get_bool(config, "mla_use_nope", &unrotated, error));
    if (!unrotated)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "mla_use_nope", "'mla_use_nope' must be true");
    LT_TRY(lt_json_get_bool(config, "mla_use_output_gate", &gated, error));
    spec->mla.gate = gated ? "self_attn.g_proj" : NULL;
    spec->rope.latent_boost = 1;
    return lt_read_latent_attention(config, spec, error);
}

static latens_status read_residual_blocks(const json_object *config, lt_model_spec *spec,
                                          latens_error *error) {
    static const char key[] = "attn_res_block_size";
    LT_TRY(lt_json_get_int(config, key, 1, INT32_MAX, &spec->residual_block_layers, error));
    if (spec->residual_block_layers &&
        lt_ceil_div(spec->layers, spec->residual_block_layers) > LT_MAX_RESIDUAL_BLOCKS)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, key,
                             "'%s' cuts the %d layers into more than %d blocks, which is not supported", key,
                             spec->layers, LT_MAX_RESIDUAL_BLOCKS);
    return LATENS_OK;
}

static latens_status read_experts(const json_object *config, int dense_layers, lt_model_spec *spec,
                                  latens_error *error) {
    static const lt_expert_keys keys = {.count = "num_experts",
                                        .chosen = "num_experts_per_token",
                                        .shared = "num_shared_experts",
                                        .groups = "num_expert_group",
                                        .renormalize = "moe_renormalize",
                                        .scoring = "moe_router_activation_func"};
    lt_experts_spec *experts = &spec->experts;
    experts->names = (lt_expert_names){"block_sparse_moe", "w1", "w3", "w2"};
    experts->router.sigmoid = experts->router.renormalize = true;
    experts->router.groups = experts->router.chosen_groups = 1;
    bool normalized = false;
    LT_TRY(lt_json_get_int(config, "routed_expert_hidden_size", 1, LT_MAX_WIDTH, &experts->latent, error));
    LT_TRY(lt_json_get_bool(config, "latent_moe_use_norm", &normalized, error));
    if (experts->latent && !normalized)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "latent_moe_use_norm",
                             "'routed_expert_hidden_size' without 'latent_moe_use_norm' is not supported");
    return lt_read_experts(config, &keys, dense_layers, spec, error);
}

static latens_status read_layout(const json_object *config, int dense_layers, lt_model_spec *spec,
                                 latens_error *error) {
    json_object *linear = NULL;
    LT_TRY(lt_json_get_object(config, "linear_attn_config", &linear, error));
    LT_TRY(read_activation(config, &spec->situ, error));
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(lt_json_get_int(config, "model_max_length", 2, 1 << 30, &spec->max_length, error));
    LT_TRY(read_attention(config, spec, error));
    LT_TRY(read_mixers(config, linear, spec, error));
    spec->kda = (lt_kda_spec){.heads = 32, .head_dim = 128, .taps = 4};
    LT_TRY(lt_read_kda(config, &spec->kda, error));
    LT_TRY(read_residual_blocks(config, spec, error));
    return read_experts(config, dense_layers, spec, error);
}

latens_status lt_read_kimi_linear(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 1 << 20;
    spec->epsilon = 1e-5f;
    spec->experts = (lt_experts_spec){.shared = 1, .router.scale = 2.446f};
    return read_layout(config, 1, spec, error);
}

/* transformers lacks Kimi K3, so the defaults are its publisher's, who does not renormalise a lone expert. */
latens_status lt_read_kimi_k3(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 4096;
    spec->experts.router.scale = 1;
    LT_TRY(read_layout(config, 0, spec, error));
    spec->experts.router.renormalize &= spec->experts.router.chosen > 1;
    return LATENS_OK;
}

static latens_status read_indexer(const json_object *dsa, lt_model_spec *spec, latens_error *error) {
    int rotated = 0, period = 1;
    spec->indexer = (lt_indexer_spec){.k = 2048, .heads = 32, .dim = 128, .epsilon = spec->epsilon};
    LT_TRY(lt_read_indexer_sizes(dsa, "index_num_heads", spec, error));
    LT_TRY(lt_json_get_int(dsa, "index_rope_dim", 0, 0, &rotated, error));
    LT_TRY(lt_json_get_int(dsa, "index_topk_freq", 1, 1, &period, error));
    if (!lt_json_is(lt_json_get(dsa, "index_k_norm_type"), "layernorm"))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "index_k_norm_type",
                             "'index_k_norm_type' must be layernorm");
    LT_TRY(read_numbers(dsa, "dsa_layers", spec->layers, spec->indexed, error));
    for (int i = 0; i < spec->layers; i++)
        if (spec->indexed[i] != (spec->mixers[i] == LT_MIXER_MLA))
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "dsa_layers",
                                 "'dsa_layers' must be the same as full_attn_layers");
    return LATENS_OK;
}

/* Its publisher has no model code, so it follows vLLM and SGLang where they differ from K3's. */
latens_status lt_read_kimi_k31(const json_object *config, lt_model_spec *spec, latens_error *error) {
    json_object *dsa = NULL;
    LT_TRY(lt_read_kimi_k3(config, spec, error));
    lt_use_model_epsilon_for_latents(spec);
    LT_TRY(lt_json_require(config, "dsa_config", error));
    LT_TRY(lt_json_get_object(config, "dsa_config", &dsa, error));
    return read_indexer(dsa, spec, error);
}
