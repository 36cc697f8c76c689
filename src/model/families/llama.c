/* Grouped-query attention: Llama and Qwen with dense feed-forward blocks, and GLM-4.5 with experts. */
#include "model/families/family.h"

static latens_status read_grouped(const json_object *config, lt_model_spec *spec, latens_error *error) {
    lt_gqa_spec *gqa = &spec->gqa;
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(lt_read_size(config, "num_attention_heads", 512, &gqa->heads, error));
    gqa->kv_heads = gqa->heads;
    if (!gqa->head_dim)
        gqa->head_dim = spec->hidden / gqa->heads;
    LT_TRY(lt_json_get_int(config, "num_key_value_heads", 1, gqa->heads, &gqa->kv_heads, error));
    LT_TRY(lt_json_get_int(config, "head_dim", 2, LT_MAX_ROPE_DIM, &gqa->head_dim, error));
    if (gqa->heads % gqa->kv_heads)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "num_key_value_heads",
                             "num_key_value_heads (%d) must divide num_attention_heads (%d)", gqa->kv_heads,
                             gqa->heads);
    if (gqa->head_dim < 2 || gqa->head_dim > LT_MAX_ROPE_DIM)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "head_dim", "a head_dim of %d is not supported",
                             gqa->head_dim);
    return lt_read_rope(config, gqa->head_dim, false, spec, error);
}

/* `layer_types` says which layers slide, and without it those from `max_window_layers` on do. */
static latens_status read_windows(const json_object *config, lt_model_spec *spec, latens_error *error) {
    bool used = false, sliding[LT_MAX_LAYERS];
    int window = 0, full_layers = 28;
    LT_TRY(lt_json_get_bool(config, "use_sliding_window", &used, error));
    if (used) {
        window = json_object_object_get_ex(config, "sliding_window", NULL) ? 0 : 4096; /* null means none */
        LT_TRY(lt_json_get_int(config, "sliding_window", 1, INT32_MAX, &window, error));
        LT_TRY(lt_json_get_int(config, "max_window_layers", 0, INT32_MAX, &full_layers, error));
    }
    for (int layer = 0; layer < spec->layers; layer++)
        sliding[layer] = window && layer >= full_layers;
    LT_TRY(lt_read_layer_list(config, "layer_types", "full_attention", "sliding_attention", spec->layers,
                              sliding, error));
    for (int layer = 0; layer < spec->layers; layer++) {
        if (sliding[layer] && !window)
            return LT_FAIL_PARAM(error, LATENS_INVALID, "layer_types",
                                 "'sliding_attention' in 'layer_types' needs 'use_sliding_window' and a "
                                 "'sliding_window'");
        spec->gqa.windows[layer] = sliding[layer] && window < spec->max_length ? window : 0;
    }
    return LATENS_OK;
}

static latens_status read_attention_bias(const json_object *config, lt_gqa_spec *gqa, latens_error *error) {
    LT_TRY(lt_json_get_bool(config, "attention_bias", &gqa->input_bias, error));
    gqa->output_bias = gqa->input_bias;
    return LATENS_OK;
}

latens_status lt_read_llama(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 2048;
    bool sliding[LT_MAX_LAYERS];
    LT_TRY(read_attention_bias(config, &spec->gqa, error));
    LT_TRY(read_grouped(config, spec, error));
    LT_TRY(lt_refuse_switch(config, "use_sliding_window", error));
    return lt_read_layer_list(config, "layer_types", "full_attention", NULL, spec->layers, sliding, error);
}

latens_status lt_read_qwen2(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 32768;
    spec->gqa.input_bias = true;
    LT_TRY(read_grouped(config, spec, error));
    return read_windows(config, spec, error);
}

latens_status lt_read_qwen3(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 32768;
    spec->gqa = (lt_gqa_spec){.head_dim = 128, .head_norms = true};
    LT_TRY(read_attention_bias(config, &spec->gqa, error));
    LT_TRY(read_grouped(config, spec, error));
    return read_windows(config, spec, error);
}

latens_status lt_read_glm4_moe(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 131072;
    spec->epsilon = 1e-5f;
    spec->rope.default_share = 0.5f;
    spec->experts.shared = 1;
    spec->experts.router =
        (lt_router){.sigmoid = true, .renormalize = true, .groups = 1, .chosen_groups = 1, .scale = 1};
    LT_TRY(lt_json_get_bool(config, "attention_bias", &spec->gqa.input_bias, error));
    LT_TRY(lt_json_get_bool(config, "use_qk_norm", &spec->gqa.head_norms, error));
    LT_TRY(read_grouped(config, spec, error));
    return lt_read_deepseek_experts(config, 1, spec, error);
}
