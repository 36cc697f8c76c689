/* Kimi Linear: KDA layers beside latent attention that keeps its rotary elements but never rotates them. */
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

static latens_status read_kda(const json_object *config, const json_object *linear, lt_kda_spec *kda,
                              latens_error *error) {
    *kda = (lt_kda_spec){.heads = 32, .head_dim = 128, .taps = 4};
    LT_TRY(lt_json_get_int(config, "linear_num_heads", 1, 512, &kda->heads, error));
    LT_TRY(lt_json_get_int(config, "linear_head_dim", 1, 128, &kda->head_dim, error));
    LT_TRY(lt_json_get_int(config, "linear_conv_kernel_dim", 2, 4, &kda->taps, error));
    LT_TRY(lt_json_get_int(linear, "num_heads", 1, 512, &kda->heads, error));
    LT_TRY(lt_json_get_int(linear, "head_dim", 1, 128, &kda->head_dim, error));
    LT_TRY(lt_json_get_int(linear, "short_conv_kernel_size", 2, 4, &kda->taps, error));
    if (kda->head_dim != 32 && kda->head_dim != 64 && kda->head_dim != 128)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "linear_attn_config",
                             "a KDA head_dim of %d is not supported; these are: 32, 64, 128", kda->head_dim);
    return LATENS_OK;
}

/* Kimi K3's language model calls itself kimi_linear too, and differs in all of these. */
static latens_status refuse_extensions(const json_object *config, const json_object *linear,
                                       latens_error *error) {
    static const char *const keys[] = {"attn_res_block_size", "routed_expert_hidden_size",
                                       "mla_use_output_gate", "latent_moe_use_norm",
                                       "use_full_rank_gate",  "gate_lower_bound"};
    for (size_t i = 0; i < LT_COUNT(keys); i++)
        if (json_object_get_boolean(lt_json_get(config, keys[i])) ||
            json_object_get_boolean(lt_json_get(linear, keys[i])))
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, keys[i], "'%s' is not supported", keys[i]);
    bool unrotated = true;
    LT_TRY(lt_json_get_bool(config, "mla_use_nope", &unrotated, error));
    if (!unrotated)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "mla_use_nope", "'mla_use_nope' must be true");
    return LATENS_OK;
}

latens_status lt_read_kimi_linear(const json_object *config, lt_model_spec *spec, latens_error *error) {
    static const lt_expert_keys keys = {.count = "num_experts",
                                        .chosen = "num_experts_per_token",
                                        .shared = "num_shared_experts",
                                        .groups = "num_expert_group",
                                        .renormalize = "moe_renormalize",
                                        .scoring = "moe_router_activation_func"};
    spec->max_length = 1 << 20;
    spec->epsilon = 1e-5f;
    spec->rope.latent_boost = 1;
    spec->experts = (lt_experts_spec){
        .shared = 1,
        .router = {.sigmoid = true, .renormalize = true, .groups = 1, .chosen_groups = 1, .scale = 2.446f},
        .names = {"block_sparse_moe", "w1", "w3", "w2"}};
    json_object *linear = NULL;
    LT_TRY(lt_json_get_object(config, "linear_attn_config", &linear, error));
    LT_TRY(refuse_extensions(config, linear, error));
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(lt_json_get_int(config, "model_max_length", 2, 1 << 30, &spec->max_length, error));
    LT_TRY(lt_read_latent_attention(config, spec, error));
    LT_TRY(read_mixers(config, linear, spec, error));
    LT_TRY(read_kda(config, linear, &spec->kda, error));
    return lt_read_experts(config, &keys, 1, spec, error);
}
