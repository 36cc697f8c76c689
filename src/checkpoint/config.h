/* A checkpoint's config.json and generation_config.json. */
#ifndef LT_CHECKPOINT_CONFIG_H
#define LT_CHECKPOINT_CONFIG_H

#include "base/json.h"

#define LT_MODELOPT_FILE "hf_quant_config.json"

/* A config without a quantization_config gets LT_MODELOPT_FILE as one, if that declares a format.
 * `overrides` is a JSON object or NULL. As in vLLM its fields replace the file's, except that those of a
 * nested model config (such as text_config) are merged one by one. Release with json_object_put. */
latens_status lt_config_load(const char *folder, const char *overrides, json_object **config,
                             latens_error *error);

/* Whether a config describes a model. */
typedef bool lt_config_reader(const json_object *config);

/* Refuses an override that could have no effect, such as a misspelt one: its key is not in the folder's
 * config.json, and `reads` takes no notice of it. `config` is what lt_config_load gave. */
latens_status lt_config_check_overrides(const char *folder, const char *overrides, json_object *config,
                                        lt_config_reader *reads, latens_error *error);

enum { LT_MAX_EOS_TOKENS = 32 };

/* The publisher's defaults for sampling. What is not given has the neutral value noted. */
typedef struct lt_generation_config {
    int32_t eos_tokens[LT_MAX_EOS_TOKENS]; /* distinct, and not yet checked against the vocabulary */
    int eos_count;
    float temperature;                         /* 1 */
    float top_p;                               /* 1 */
    int top_k;                                 /* 0 */
    float min_p;                               /* 0 */
    float repetition_penalty;                  /* 1 */
    float presence_penalty, frequency_penalty; /* 0 */
    int max_new_tokens; /* INT_MAX. A limit for every request, so only the operator's own settings give one */
} lt_generation_config;

/* The file is optional. Where it names no end tokens, they come from `config` or its text_config. */
latens_status lt_generation_config_load(const char *folder, const json_object *config,
                                        lt_generation_config *generation, latens_error *error);

/* Changes the defaults for sampling as vLLM's flags do. `source` is --generation-config: "vllm" for neutral
 * values, or a folder with a generation_config.json. `overrides` is a JSON object. Either may be NULL. */
latens_status lt_generation_config_override(const char *source, const char *overrides,
                                            lt_generation_config *generation, latens_error *error);

#endif
