/* GLM-5.3-Flash: KDA layers beside sparse latent attention that has no rotary elements and pools its
 * indexer's keys, on residual streams that mix with each other. */
#include "model/families/family.h"

enum { MAX_POOL_SIZE = 16 };

static latens_status read_mixers(const json_object *config, lt_model_spec *spec, latens_error *error) {
    bool recurrent[LT_MAX_LAYERS], owns[LT_MAX_LAYERS];
    for (int i = 0; i < spec->layers; i++) {
        recurrent[i] = i % 4 != 3;
        owns[i] = true;
    }
    LT_TRY(lt_read_layer_list(config, "layer_types",
                              "deepseek_sparse_attention|indexed_attention|full_attention",
                              "linear_attention", spec->layers, recurrent, error));
    LT_TRY(lt_read_layer_list(config, "indexer_types", "shared", "full", spec->layers, owns, error));
    for (int i = 0; i < spec->layers; i++) {
        spec->mixers[i] = recurrent[i] ? LT_MIXER_KDA : LT_MIXER_MLA;
        spec->indexed[i] = !recurrent[i];
        if (!recurrent[i] && !owns[i])
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "indexer_types",
                                 "'indexer_types': every sparse layer of this family needs its own indexer");
    }
    if (!memchr(spec->indexed, true, (size_t)spec->layers))
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "layer_types",
                             "a model with no full-attention layer is not supported");
    spec->kda = (lt_kda_spec){.heads = 64, .head_dim = 128, .taps = 4, .decay_floor = -5};
    LT_TRY(lt_json_get_float(config, "linear_lower_bound", -1e4, -1e-4, &spec->kda.decay_floor, error));
    return lt_read_kda(config, &spec->kda, error);
}

static latens_status read_indexer(const json_object *config, lt_model_spec *spec, latens_error *error) {
    lt_indexer_spec *indexer = &spec->indexer;
    *indexer =
        (lt_indexer_spec){.k = 2048, .heads = 32, .dim = 128, .epsilon = 1e-6f, .pool_size = MAX_POOL_SIZE};
    LT_TRY(lt_read_indexer_sizes(config, "index_n_heads", spec, error));
    LT_TRY(lt_json_get_int(config, "index_kpool", 2, MAX_POOL_SIZE, &indexer->pool_size, error));
    if (MAX_POOL_SIZE % indexer->pool_size || indexer->k % indexer->pool_size)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "index_kpool",
                             "'index_kpool' must be a power of two that divides 'index_topk'");
    indexer->k += indexer->pool_size - 1;
    LT_TRY(lt_require_switch(config, "index_kpool_compress", error));
    return lt_require_switch(config, "index_kpool_always_select_tail", error);
}

latens_status lt_read_glm5_next(const json_object *config, lt_model_spec *spec, latens_error *error) {
    spec->root = ""; /* checkpoint/weights.h lifts its language model */
    spec->unused_modules = "visual";
    spec->max_length = 1 << 20;
    spec->epsilon = 1e-5f;
    spec->rope.latent_boost = 1;
    spec->mla.query_rank = 1536;
    spec->experts = (lt_experts_spec){.shared = 1, .limit = 10, .limits_all = true};
    spec->experts.router =
        (lt_router){.sigmoid = true, .renormalize = true, .groups = 1, .chosen_groups = 1, .scale = 2.5f};
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(lt_read_latent_attention(config, spec, error));
    if (spec->mla.rope_dim)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "qk_rope_head_dim", "'qk_rope_head_dim' must be 0");
    spec->mla.epsilon = spec->epsilon;
    LT_TRY(read_mixers(config, spec, error));
    LT_TRY(read_indexer(config, spec, error));
    LT_TRY(lt_read_mixing_streams(config, &spec->streams, error));
    LT_TRY(lt_json_get_float(config, "swiglu_limit", 1e-6, 1e30, &spec->experts.limit, error));
    return lt_read_deepseek_experts(config, 3, spec, error);
}
