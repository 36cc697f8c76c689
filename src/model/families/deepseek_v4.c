/* DeepSeek-V4 and V4.1: attention over a window and compressed rows, experts in every layer, and residual
 * streams that mix with each other. V4's config may be the publisher's, or as transformers saves it. */
#include "kernels/compressor.h"
#include "kernels/engram.h"
#include "model/families/family.h"

static const lt_tensor_names NAMES = {.model = "",
                                      .embedding = "embed.weight",
                                      .head = "head.weight",
                                      .feed_forward_norm = "ffn_norm",
                                      .draft_embedding = "emb.tok_emb.weight",
                                      .draft_head = "head.weight"};

/* Neither rotation has YaRN's factors of magnitude. `parameters` may be NULL. */
static latens_status read_rotation(const json_object *parameters, double theta, int dim, lt_model_spec *spec,
                                   latens_error *error) {
    json_object *config = json_object_new_object(), *copy = NULL;
    bool ok = config && (parameters ? json_object_deep_copy((json_object *)parameters, &copy, NULL) == 0
                                    : (copy = json_object_new_object()) != NULL);
    if (ok) {
        json_object_object_del(copy, "partial_rotary_factor");
        ok = json_object_object_add(copy, "rope_theta", json_object_new_double(theta)) == 0 &&
             json_object_object_add(config, "rope_scaling", copy) == 0;
    }
    latens_status status = ok ? lt_read_rope(config, dim, true, spec, error) : LT_FAIL_MEMORY(error);
    json_object_put(config);
    float factor = spec->rope.scale = 1;
    LT_TRY(status);
    return lt_json_get_float(parameters, "attention_factor", 1, 1, &factor, error);
}

static latens_status read_rotations(const json_object *config, lt_model_spec *spec, latens_error *error) {
    json_object *scaling = NULL, *plain = NULL;
    double theta = 10000, compressed_theta = 160000, part = 0.125;
    LT_TRY(lt_json_get_double(config, "partial_rotary_factor", 0, 1, &part, error));
    int dim = (int)(spec->compressed.dim * part);
    LT_TRY(lt_json_get_int(config, "qk_rope_head_dim", 2, spec->compressed.dim, &dim, error));
    if (dim < 2)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "qk_rope_head_dim",
                             "'qk_rope_head_dim' must be at least 2");
    LT_TRY(lt_json_get_double(config, "rope_theta", 1.001, 1e15, &theta, error));
    LT_TRY(lt_json_get_double(config, "compress_rope_theta", 1.001, 1e15, &compressed_theta, error));
    LT_TRY(lt_json_get_object(config, "rope_parameters", &scaling, error));
    LT_TRY(lt_json_get_object(config, "rope_scaling", &scaling, error));
    LT_TRY(lt_json_get_object(scaling, "main", &plain, error));
    if (plain) {
        LT_TRY(lt_json_require(scaling, "compress", error));
        LT_TRY(lt_json_get_object(scaling, "compress", &scaling, error));
        LT_TRY(lt_json_get_double(plain, "rope_theta", 1.001, 1e15, &theta, error));
        LT_TRY(lt_json_get_double(scaling, "rope_theta", 1.001, 1e15, &compressed_theta, error));
    }
    LT_TRY(read_rotation(scaling, compressed_theta, dim, spec, error));
    spec->compressed.rope = spec->rope;
    return read_rotation(plain, theta, dim, spec, error);
}

static latens_status read_attention(const json_object *config, lt_model_spec *spec, latens_error *error) {
    lt_compressed_spec *own = &spec->compressed;
    int kv_heads = 1;
    own->window = 128;
    LT_TRY(lt_read_size(config, "num_attention_heads", 512, &own->heads, error));
    LT_TRY(lt_read_size(config, "head_dim", LT_MAX_COMPRESSED_WIDTH, &own->dim, error));
    LT_TRY(lt_read_size(config, "q_lora_rank", LT_MAX_WIDTH, &own->query_rank, error));
    LT_TRY(lt_read_size(config, "o_groups", own->heads, &own->groups, error));
    LT_TRY(lt_read_size(config, "o_lora_rank", 1 << 16, &own->group_rank, error));
    LT_TRY(lt_json_get_int(config, "sliding_window", 1, 1 << 20, &own->window, error));
    LT_TRY(lt_json_get_int(config, "num_key_value_heads", 1, 1, &kv_heads, error));
    LT_TRY(lt_refuse_switch(config, "attention_bias", error));
    if (own->heads % own->groups || (own->dim | own->group_rank) % 8)
        return LT_FAIL_PARAM(
            error, LATENS_UNSUPPORTED, "o_groups",
            "'o_groups' must divide the heads, and 'head_dim' and 'o_lora_rank' be multiples of 8");
    LT_TRY(read_rotations(config, spec, error));
    spec->indexer = (lt_indexer_spec){.k = 512, .heads = 64, .dim = 128};
    LT_TRY(lt_read_indexer_sizes(config, "index_n_heads", spec, error));
    for (int i = 0; i < spec->layers; i++)
        spec->mixers[i] = LT_MIXER_COMPRESSED;
    return LATENS_OK;
}

static latens_status read_common(const json_object *config, lt_model_spec *spec, latens_error *error) {
    static const lt_expert_keys keys = {.count = "n_routed_experts",
                                        .chosen = "num_experts_per_tok",
                                        .shared = "n_shared_experts",
                                        .groups = "n_group",
                                        .renormalize = "norm_topk_prob",
                                        .scoring = "scoring_func",
                                        .routed_types = "moe|hash_moe"};
    spec->root = "";
    spec->names = &NAMES;
    spec->unused_modules = "vision|aligner|image_start|image_end|image_newline|image_pad";
    spec->max_length = 1 << 20;
    spec->dense_width = 1; /* no layer has it */
    spec->mtp = (lt_mtp_spec){.module = "mtp", .final_norm = "norm"};
    spec->experts = (lt_experts_spec){
        .shared = 1,
        .router =
            {.sqrt_softplus = true, .renormalize = true, .groups = 1, .chosen_groups = 1, .scale = 1.5f},
        .limit = 10,
        .limits_all = true,
        .names = {
            .module = "ffn", .gate = "w1", .up = "w3", .down = "w2", .bias = "bias", .name_shared = true}};
    LT_TRY(lt_read_decoder(config, spec, error));
    LT_TRY(read_attention(config, spec, error));
    LT_TRY(lt_read_mixing_streams(config, &spec->streams, error));
    LT_TRY(lt_json_get_float(config, "swiglu_limit", 0, 1e30, &spec->experts.limit, error));
    LT_TRY(lt_read_experts(config, &keys, 0, spec, error));
    if (memchr(spec->routed, false, (size_t)spec->layers) || spec->experts.router.groups > 1)
        return LT_FAIL(error, LATENS_UNSUPPORTED,
                       "dense layers and 'n_group' are not supported in this family");
    spec->mtp.is_dspark = lt_json_get(config, "dspark_target_layer_ids") != NULL;
    return LATENS_OK;
}

/* A list of at least `fewest` integers, of which the first `most` count. Returns how many did, in *count. */
static latens_status read_numbers(const json_object *config, const char *key, int fewest, int most,
                                  int64_t max, int64_t *numbers, int *count, latens_error *error) {
    json_object *list = NULL;
    LT_TRY(lt_json_get_array(config, key, &list, error));
    *count = list ? (int)LT_MIN(json_object_array_length(list), (size_t)most) : 0;
    if (*count < fewest)
        return LT_FAIL_PARAM(error, LATENS_INVALID, key, "'%s' must have at least %d entries", key, fewest);
    for (int i = 0; i < *count; i++)
        LT_TRY(lt_json_as_int64(json_object_array_get_idx(list, (size_t)i), key, 0, max, &numbers[i], error));
    return LATENS_OK;
}

/* Each layer's ratio is 0 or one of the two `allowed`. */
static latens_status read_ratios(const json_object *config, const int *allowed, lt_model_spec *spec,
                                 latens_error *error) {
    int64_t ratios[LT_MAX_LAYERS];
    int count;
    LT_TRY(read_numbers(config, "compress_ratios", spec->layers, spec->layers, INT32_MAX, ratios, &count,
                        error));
    for (int i = 0; i < count; i++) {
        int ratio = spec->compressed.ratios[i] = (int)ratios[i];
        if (ratio && ratio != allowed[0] && ratio != allowed[1])
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "compress_ratios",
                                 "%d in 'compress_ratios' is not supported, only 0, %d and %d", ratio,
                                 allowed[0], allowed[1]);
    }
    return LATENS_OK;
}

static latens_status read_v4_layers(const json_object *config, lt_model_spec *spec, latens_error *error) {
#define SPARSE "compressed_sparse_attention"
#define HEAVY "heavily_compressed_attention"
    lt_compressed_spec *own = &spec->compressed;
    int usual[] = {4, 128}, rates[] = {4, 128};
    bool windowed[LT_MAX_LAYERS] = {0};
    LT_TRY(lt_json_get_int(lt_json_get(config, "compress_rates"), SPARSE, 2, 256, &rates[0], error));
    LT_TRY(lt_json_get_int(lt_json_get(config, "compress_rates"), HEAVY, 2, 256, &rates[1], error));
    LT_TRY(lt_json_get_int(config, "compress_rate_csa", 2, 256, &rates[0], error));
    LT_TRY(lt_json_get_int(config, "compress_rate_hca", 2, 256, &rates[1], error));
    if (!lt_json_get(config, "layer_types"))
        LT_TRY(read_ratios(config, usual, spec, error));
    for (int i = 0; i < spec->layers; i++) {
        windowed[i] = !own->ratios[i];
        own->sparse[i] = own->ratios[i] == usual[0];
    }
    LT_TRY(lt_read_layer_list(config, "layer_types", SPARSE "|" HEAVY, "sliding_attention", spec->layers,
                              windowed, error));
    LT_TRY(lt_read_layer_list(config, "layer_types", "sliding_attention|" HEAVY, SPARSE, spec->layers,
                              own->sparse, error));
    for (int i = 0; i < spec->layers; i++) {
        own->ratios[i] = windowed[i] ? 0 : rates[!own->sparse[i]];
        own->sources[i] = i;
        spec->indexed[i] = own->sparse[i];
    }
    return LATENS_OK;
}

latens_status lt_read_deepseek_v4(const json_object *config, lt_model_spec *spec, latens_error *error) {
    int hashed = 3;
    LT_TRY(read_common(config, spec, error));
    spec->streams.head_mixer = "hc_head";
    spec->mtp.takes_streams = spec->compressed.head_norms = true;
    spec->compressed.window_format = spec->compressed.row_format = LT_ROWS_MXFP8_ROPE;
    LT_TRY(lt_json_get_int(config, "num_hash_layers", 0, INT32_MAX, &hashed, error));
    for (int i = 0; i < spec->layers; i++)
        spec->experts.hashed[i] = i < hashed;
    LT_TRY(lt_read_layer_list(config, "mlp_layer_types", "moe", "hash_moe", spec->layers,
                              spec->experts.hashed, error));
    return read_v4_layers(config, spec, error);
}

/* Sets the flag of each layer that the list names. */
static latens_status read_layer_ids(const json_object *config, const char *key, bool *named,
                                    latens_error *error) {
    int64_t ids[LT_MAX_LAYERS];
    int count;
    LT_TRY(read_numbers(config, key, 0, LT_MAX_LAYERS, LT_MAX_LAYERS - 1, ids, &count, error));
    for (int i = 0; i < count; i++)
        named[ids[i]] = true;
    return LATENS_OK;
}

static latens_status read_sources(const json_object *config, lt_model_spec *spec, latens_error *error) {
    lt_compressed_spec *own = &spec->compressed;
    bool makes_rows[LT_MAX_LAYERS] = {0};
    LT_TRY(read_ratios(config, (const int[]){1, 2}, spec, error));
    LT_TRY(read_layer_ids(config, "kv_source_layer_ids", makes_rows, error));
    LT_TRY(read_layer_ids(config, "index_source_layer_ids", spec->indexed, error));
    for (int i = 0, source = -1; i < spec->layers; i++) {
        own->sources[i] = source = makes_rows[i] ? i : source;
        own->sparse[i] = own->ratios[i] > 0;
        if (own->sparse[i] ? source < 0 || own->ratios[source] != own->ratios[i] || !spec->indexed[source]
                           : source >= 0 || spec->indexed[i])
            return LT_FAIL_PARAM(
                error, LATENS_UNSUPPORTED, "kv_source_layer_ids",
                "layer %d: from the first of 'kv_source_layer_ids' on, and only there, each layer must "
                "compress at the ratio of the latest, which must be in 'index_source_layer_ids'",
                i);
    }
    return LATENS_OK;
}

static latens_status read_candidates(const json_object *config, lt_model_spec *spec, latens_error *error) {
    static const char key[] = "candidate_source_layer_id";
    lt_compressed_spec *own = &spec->compressed;
    int layer = -1;
    LT_TRY(lt_json_get_int(config, key, -1, LT_MAX_LAYERS, &layer, error));
    if (layer < 0 || layer >= spec->layers)
        return LATENS_OK;
    own->candidate_layer = layer;
    LT_TRY(lt_read_size(config, "candidate_topk_blocks", 1 << 14, &own->candidates.k, error));
    LT_TRY(lt_read_size(config, "candidate_block_size", 256, &own->candidates.block_rows, error));
    if (!spec->indexed[layer] || own->sources[spec->layers - 1] > layer ||
        (own->candidates.k - 1) * own->candidates.block_rows + 1 < spec->indexer.k)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, key,
                             "'%s' must have an indexer over the last source's rows, and its candidates hold "
                             "'index_topk' rows",
                             key);
    return LATENS_OK;
}

static latens_status read_engram(const json_object *config, lt_model_spec *spec, latens_error *error) {
    lt_engram_spec *own = &spec->engram;
    int count;
    LT_TRY(read_numbers(config, "engram_layer_ids", 0, LT_MAX_ENGRAM_LAYERS + 1, LT_MAX_LAYERS, own->layers,
                        &own->count, error));
    if (!own->count)
        return LATENS_OK;
    LT_TRY(read_numbers(config, "engram_num_embeddings", own->count, own->count, INT64_MAX, own->rows, &count,
                        error));
    LT_TRY(lt_json_require(config, "engram_max_ngram_size", error));
    LT_TRY(lt_json_get_int(config, "engram_max_ngram_size", 2, LT_MAX_NGRAM, &own->longest, error));
    LT_TRY(lt_read_size(config, "engram_n_heads", LT_MAX_ENGRAM_TABLES / (own->longest - 1), &own->heads,
                        error));
    LT_TRY(lt_read_size(config, "engram_head_dim", 1 << 12, &own->width, error));
    LT_TRY(lt_read_size(config, "engram_vocab_size", 1 << 30, &own->least_rows, error));
    LT_TRY(lt_read_size(config, "engram_compressed_vocab_size", 1 << 24, &own->classes, error));
    LT_TRY(lt_json_require(config, "engram_pad_token_id", error));
    LT_TRY(lt_json_get_int(config, "engram_pad_token_id", 0, spec->vocab - 1, &own->pad_token, error));
    bool rises = own->count <= LT_MAX_ENGRAM_LAYERS;
    for (int i = 0; i < own->count; i++)
        rises &= own->layers[i] > (i ? own->layers[i - 1] : 0);
    if (!rises || own->width % LT_ENGRAM_GROUP)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "engram_layer_ids",
                             "'engram_layer_ids' must be up to %d layers that rise from 1, and "
                             "'engram_head_dim' a multiple of %d",
                             LT_MAX_ENGRAM_LAYERS, LT_ENGRAM_GROUP);
    return LATENS_OK;
}

latens_status lt_read_deepseek_v41(const json_object *config, lt_model_spec *spec, latens_error *error) {
    int hashed = 0;
    spec->epsilon = 1e-20f;
    LT_TRY(read_common(config, spec, error));
    LT_TRY(lt_json_get_int(config, "num_hash_layers", 0, 0, &hashed, error));
    spec->streams.delayed = spec->compressed.shares_rows = spec->mtp.is_dspark = true;
    spec->compressed.window_format = LT_ROWS_MXFP8;
    spec->compressed.row_format = LT_ROWS_NVFP4;
    LT_TRY(read_sources(config, spec, error));
    LT_TRY(read_candidates(config, spec, error));
    LT_TRY(read_engram(config, spec, error));
    int last_source = spec->compressed.sources[spec->layers - 1];
    bool keeps_state = spec->engram.count && spec->engram.layers[spec->engram.count - 1] >= last_source;
    spec->compressed.late_layer = keeps_state ? 0 : LT_MAX(last_source, 0);
    return LATENS_OK;
}
