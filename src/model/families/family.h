/* A family is a translation of its config into the shared blocks. Keys that a config leaves out have the
 * defaults of transformers; sizes must be given. */
#ifndef LT_MODEL_FAMILIES_FAMILY_H
#define LT_MODEL_FAMILIES_FAMILY_H

#include "model/spec.h"

typedef latens_status lt_family_reader(const json_object *config, lt_model_spec *spec, latens_error *error);

lt_family_reader lt_read_llama, lt_read_qwen2, lt_read_qwen3;
lt_family_reader lt_read_deepseek_v2, lt_read_deepseek_v3, lt_read_glm4_moe_lite, lt_read_youtu;
lt_family_reader lt_read_deepseek_v32, lt_read_glm_moe_dsa, lt_read_hy_v4;
lt_family_reader lt_read_kimi_linear, lt_read_kimi_k3;

/* Fails for a DSpark drafter's config, and says how to use one. */
latens_status lt_refuse_dspark(const json_object *config, latens_error *error);

/* Parts that families share. Where they find a value in `spec` already, that is the default. */

/* What every decoder has: depth, widths, vocabulary, epsilon, length, tied embeddings. */
lt_family_reader lt_read_decoder;

/* Makes every layer latent attention, without reading how it rotates. */
lt_family_reader lt_read_latent_attention;

/* The names under which a family's config describes its experts. */
typedef struct lt_expert_keys {
    const char *count, *chosen, *shared, *groups, *renormalize, *scoring;
} lt_expert_keys;

latens_status lt_read_experts(const json_object *config, const lt_expert_keys *keys, int dense_layers,
                              lt_model_spec *spec, latens_error *error);

/* A decoder with rotary latent attention and experts, under DeepSeek's names. */
latens_status lt_read_deepseek_layout(const json_object *config, int dense_layers, lt_model_spec *spec,
                                      latens_error *error);

/* Rotary positions over `dim` elements, from rope_parameters or the older rope_scaling and rope_theta. */
latens_status lt_read_rope(const json_object *config, int dim, bool interleaved, lt_model_spec *spec,
                           latens_error *error);

/* A positive integer that must be there. */
latens_status lt_read_size(const json_object *config, const char *key, int max, int *size,
                           latens_error *error);

/* Refuses a config in which the switch is on. */
latens_status lt_refuse_switch(const json_object *config, const char *key, latens_error *error);

/* Reads a list with an entry for each layer, if there is one: which layers are `yes` rather than `no`. A
 * longer list is a model cut short by num_hidden_layers. `yes` may be NULL. */
latens_status lt_read_layer_list(const json_object *config, const char *key, const char *no, const char *yes,
                                 int layers, bool *is_yes, latens_error *error);

#endif
