/* A family is a translation of its config into the shared blocks. Keys that a config leaves out have the
 * defaults of transformers; sizes must be given. */
#ifndef LT_MODEL_FAMILIES_FAMILY_H
#define LT_MODEL_FAMILIES_FAMILY_H

#include "model/spec.h"

typedef latens_status lt_family_reader(const json_object *config, lt_model_spec *spec, latens_error *error);

lt_family_reader lt_read_llama, lt_read_qwen2, lt_read_qwen3, lt_read_glm4_moe;
lt_family_reader lt_read_deepseek_v2, lt_read_deepseek_v3, lt_read_glm4_moe_lite, lt_read_youtu,
    lt_read_minicpm3;
lt_family_reader lt_read_deepseek_v32, lt_read_glm_moe_dsa, lt_read_hy_v4;
lt_family_reader lt_read_deepseek_v4, lt_read_deepseek_v41;
lt_family_reader lt_read_kimi_linear, lt_read_kimi_k3, lt_read_kimi_k31, lt_read_glm5_next;

/* Readers that families share. A value that `spec` already holds is the default for a missing key. */

/* What every decoder has: depth, widths, vocabulary, epsilon, length, tied embeddings. */
lt_family_reader lt_read_decoder;

/* Makes every layer latent attention, without reading how it rotates. */
lt_family_reader lt_read_latent_attention;

/* For the families whose latent norms take rms_norm_eps, as vLLM and SGLang run them. transformers has 1e-6.
 */
void lt_use_model_epsilon_for_latents(lt_model_spec *spec);

/* The names under which a family's config describes its experts. */
typedef struct lt_expert_keys {
    const char *count, *chosen, *shared, *groups, *renormalize, *scoring;
    const char *routed_types; /* what mlp_layer_types calls a layer of experts, if not "sparse" */
} lt_expert_keys;

latens_status lt_read_experts(const json_object *config, const lt_expert_keys *keys, int dense_layers,
                              lt_model_spec *spec, latens_error *error);

/* lt_read_experts under DeepSeek's names. */
latens_status lt_read_deepseek_experts(const json_object *config, int dense_layers, lt_model_spec *spec,
                                       latens_error *error);

/* Reads the indexer's k, heads and width. Families use different keys for the heads. */
latens_status lt_read_indexer_sizes(const json_object *config, const char *heads_key, lt_model_spec *spec,
                                    latens_error *error);

/* KDA's sizes and gates, from linear_attn_config or from transformers' keys. */
latens_status lt_read_kda(const json_object *config, lt_kda_spec *kda, latens_error *error);

/* A decoder with rotary latent attention and experts, under DeepSeek's names. */
latens_status lt_read_deepseek_layout(const json_object *config, int dense_layers, lt_model_spec *spec,
                                      latens_error *error);

/* Rotary positions over `dim` elements, from rope_parameters or the older rope_scaling and rope_theta. */
latens_status lt_read_rope(const json_object *config, int dim, bool interleaved, lt_model_spec *spec,
                           latens_error *error);

/* Reads a required positive integer. */
latens_status lt_read_size(const json_object *config, const char *key, int max, int *size,
                           latens_error *error);

/* Residual streams that mix with each other (mHC). */
latens_status lt_read_mixing_streams(const json_object *config, lt_hyper_connection_spec *streams,
                                     latens_error *error);

/* Refuses a config in which the switch is off. */
latens_status lt_require_switch(const json_object *config, const char *key, latens_error *error);

/* Refuses a config in which the switch is on. */
latens_status lt_refuse_switch(const json_object *config, const char *key, latens_error *error);

/* Reads a list with an entry for each layer, if there is one: which layers are `yes` rather than `no`. A
 * longer list is a model cut short by num_hidden_layers. Each of the two is
 * a list of spellings for lt_is_one_of, and `yes` may be NULL. */
latens_status lt_read_layer_list(const json_object *config, const char *key, const char *no, const char *yes,
                                 int layers, bool *is_yes, latens_error *error);

/* The first of the config's `architectures`, or "". */
latens_status lt_read_architecture(const json_object *config, const char **architecture, latens_error *error);

#endif
