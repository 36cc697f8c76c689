/* DeepSeek V3's layout with sparse attention: DeepSeek V3.2, GLM-5 and HY V4. */
#include "model/families/family.h"

/* Reads which layers own an indexer, where the config lists them. */
static latens_status read_owners(const json_object *config, lt_model_spec *spec, latens_error *error) {
    const char *key = "indexer_types";
    if (!lt_json_get(config, key))
        key = "index_topk_pattern";
    json_object *listed = lt_json_get(config, key);
    if (!json_object_is_type(listed, json_type_string))
        return lt_read_layer_list(config, key, "shared", "full", spec->layers, spec->indexed, error);
    const char *pattern = json_object_get_string(listed);
    if (strspn(pattern, "FS") < (size_t)spec->layers)
        return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' must have an F or an S for each layer", key);
    for (int i = 0; i < spec->layers; i++)
        spec->indexed[i] = pattern[i] == 'F';
    return LATENS_OK;
}

latens_status lt_read_indexer_sizes(const json_object *config, const char *heads_key, lt_model_spec *spec,
                                    latens_error *error) {
    lt_indexer_spec *indexer = &spec->indexer;
    LT_TRY(lt_json_get_int(config, "index_topk", 1, 1 << 16, &indexer->k, error));
    LT_TRY(lt_json_get_int(config, heads_key, 1, 256, &indexer->heads, error));
    LT_TRY(lt_json_get_int(config, "index_head_dim", 1, 512, &indexer->dim, error));
    if (!(spec->mla.query_rank || spec->compressed.query_rank) || indexer->dim < spec->rope.dim ||
        indexer->dim % 4)
        return LT_FAIL_PARAM(
            error, LATENS_UNSUPPORTED, "index_head_dim",
            "an indexer needs a q_lora_rank, and an index_head_dim that is a multiple of 4 and at "
            "least qk_rope_head_dim");
    return LATENS_OK;
}

/* Unless the config says otherwise, layers 0 to `offset - 1` own an indexer, and then every `period`th. */
static latens_status read_indexer(const json_object *config, int offset, int period, lt_model_spec *spec,
                                  latens_error *error) {
    lt_indexer_spec *indexer = &spec->indexer;
    bool other[LT_MAX_LAYERS];
    indexer->k = 2048;
    indexer->dim = 128;
    LT_TRY(lt_read_layer_list(config, "layer_types", "deepseek_sparse_attention|indexed_attention", NULL,
                              spec->layers, other, error));
    LT_TRY(lt_read_indexer_sizes(config, "index_n_heads", spec, error));
    LT_TRY(lt_json_get_bool(config, "indexer_rope_interleave", &indexer->rope_interleaved, error));
    LT_TRY(lt_json_get_int(config, "index_skip_topk_offset", 0, LT_MAX_LAYERS, &offset, error));
    LT_TRY(lt_json_get_int(config, "index_topk_freq", 1, LT_MAX_LAYERS, &period, error));
    for (int i = 0; i < spec->layers; i++)
        spec->indexed[i] = LT_MAX(i - offset + 1, 0) % period == 0;
    LT_TRY(read_owners(config, spec, error));
    if (!spec->indexed[0])
        return LT_FAIL_PARAM(error, LATENS_INVALID, "indexer_types",
                             "'indexer_types': the first layer has no earlier indexer to share");
    return LATENS_OK;
}

latens_status lt_read_deepseek_v32(const json_object *config, lt_model_spec *spec, latens_error *error) {
    LT_TRY(lt_read_deepseek_v3(config, spec, error));
    spec->indexer = (lt_indexer_spec){.heads = 64, .epsilon = 1e-6f, .rope_first = true};
    return read_indexer(config, 2, 1, spec, error);
}

latens_status lt_read_glm_moe_dsa(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 202752;
    spec->epsilon = 1e-5f;
    spec->mla.query_rank = 2048;
    spec->experts.shared = 1;
    spec->experts.router =
        (lt_router){.sigmoid = true, .renormalize = true, .groups = 1, .chosen_groups = 1, .scale = 2.5f};
    spec->indexer =
        (lt_indexer_spec){.heads = 32, .epsilon = 1e-6f, .rope_first = true, .rope_interleaved = true};
    LT_TRY(lt_read_deepseek_layout(config, 3, spec, error));
    lt_use_model_epsilon_for_latents(spec);
    return read_indexer(config, 2, 1, spec, error);
}

static latens_status read_hy_v4_parts(const json_object *config, lt_model_spec *spec, latens_error *error) {
    const char *gating = "elementwise";
    bool has_streams = true;
    bool gated = true;
    spec->mla.sinks = true;
    spec->streams = (lt_hyper_connection_spec){.count = 4, .floor = 1e-6f, .magnitude = 2};
    spec->experts.limit = 10;
    LT_TRY(lt_json_get_bool(config, "gated_mla", &gated, error));
    spec->mla.gate = gated ? "self_attn.linear_gate" : NULL;
    LT_TRY(lt_json_get_bool(config, "learnable_sink", &spec->mla.sinks, error));
    LT_TRY(lt_json_get_string(config, "gating_type", &gating, NULL, error));
    LT_TRY(lt_json_get_bool(config, "enable_ihc", &has_streams, error));
    LT_TRY(lt_json_get_int(config, "hc_mult", 1, LT_MAX_STREAMS, &spec->streams.count, error));
    LT_TRY(lt_json_get_float(config, "hc_eps", 0, 1, &spec->streams.floor, error));
    LT_TRY(lt_json_get_float(config, "hc_magnitude", 0, 1e6, &spec->streams.magnitude, error));
    LT_TRY(lt_json_get_float(config, "swiglu_limit", 1e-6, 1e30, &spec->experts.limit, error));
    if (gated && strcmp(gating, "elementwise") != 0)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "gating_type", "gating_type '%.80s' is not supported",
                             gating);
    if (!has_streams)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "enable_ihc", "'enable_ihc' must be true");
    return LATENS_OK;
}

/* The released weights rotate adjacent pairs, as vLLM runs them. transformers 5.17 rotates halves. */
latens_status lt_read_hy_v4(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 262144;
    spec->epsilon = 1e-5f;
    spec->mla.query_rank = 1536;
    spec->experts.shared = 1;
    spec->experts.router =
        (lt_router){.sigmoid = true, .renormalize = true, .groups = 1, .chosen_groups = 1, .scale = 2.827f};
    LT_TRY(lt_read_deepseek_layout(config, 1, spec, error));
    lt_use_model_epsilon_for_latents(spec);
    LT_TRY(read_hy_v4_parts(config, spec, error));
    spec->mtp.module = "mtp_layers";
    spec->mtp.final_norm = "final_layernorm";
    spec->experts.names =
        (lt_expert_names){"mlp", "gate_up_proj", "gate_up_proj", "down_proj", .stacked = true};
    spec->indexer = (lt_indexer_spec){.heads = 16, .epsilon = 1e-6f, .rope_interleaved = true};
    return read_indexer(config, 2, 4, spec, error);
}
