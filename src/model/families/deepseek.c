/* DeepSeek V2 and V3, and the families that keep their layout: Kimi K2, GLM-4.7-Flash and Youtu. */
#include "model/families/family.h"

static latens_status read_dense(const json_object *config, lt_model_spec *spec, latens_error *error) {
    bool interleaved = true;
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(lt_read_latent_attention(config, spec, error));
    LT_TRY(lt_json_get_bool(config, "rope_interleave", &interleaved, error));
    return lt_read_rope(config, spec->mla.rope_dim, interleaved, spec, error);
}

latens_status lt_read_deepseek_experts(const json_object *config, int dense_layers, lt_model_spec *spec,
                                       latens_error *error) {
    static const lt_expert_keys keys = {.count = "n_routed_experts",
                                        .chosen = "num_experts_per_tok",
                                        .shared = "n_shared_experts",
                                        .groups = "n_group",
                                        .renormalize = "norm_topk_prob",
                                        .scoring = "scoring_func"};
    spec->experts.names = (lt_expert_names){"mlp", "gate_proj", "up_proj", "down_proj"};
    return lt_read_experts(config, &keys, dense_layers, spec, error);
}

latens_status lt_read_deepseek_layout(const json_object *config, int dense_layers, lt_model_spec *spec,
                                      latens_error *error) {
    LT_TRY(read_dense(config, spec, error));
    return lt_read_deepseek_experts(config, dense_layers, spec, error);
}

latens_status lt_read_deepseek_v2(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 2048;
    spec->mla.query_rank = 1536;
    spec->experts.shared = 2;
    spec->experts.router = (lt_router){.groups = 1, .chosen_groups = 1, .scale = 1};
    return lt_read_deepseek_layout(config, 0, spec, error);
}

latens_status lt_read_deepseek_v3(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 4096;
    spec->mla.query_rank = 1536;
    spec->experts.shared = 1;
    spec->experts.router =
        (lt_router){.sigmoid = true, .renormalize = true, .groups = 8, .chosen_groups = 4, .scale = 2.5f};
    return lt_read_deepseek_layout(config, 3, spec, error);
}

latens_status lt_read_glm4_moe_lite(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 202752;
    spec->epsilon = 1e-5f;
    spec->mla.query_rank = 768;
    spec->experts.shared = 1;
    spec->experts.router =
        (lt_router){.sigmoid = true, .renormalize = true, .groups = 1, .chosen_groups = 1, .scale = 1.8f};
    LT_TRY(lt_read_deepseek_layout(config, 1, spec, error));
    lt_use_model_epsilon_for_latents(spec);
    return LATENS_OK;
}

latens_status lt_read_youtu(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->max_length = 131072;
    spec->mla.query_rank = 1536;
    spec->tied_embeddings = true;
    return read_dense(config, spec, error);
}
