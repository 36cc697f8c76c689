/* A checkpoint's config.json and generation_config.json. */
#ifndef LT_CHECKPOINT_CONFIG_H
#define LT_CHECKPOINT_CONFIG_H

#include "base/json.h"

/* `overrides` is a JSON object or NULL. As in vLLM its fields replace the file's, except that those of a
 * nested model config (such as text_config) are merged one by one. Release with json_object_put. */
latens_status lt_config_load(const char *folder, const char *overrides, json_object **config,
                             latens_error *error);

enum { LT_MAX_EOS_TOKENS = 32 };

/* The publisher's defaults for sampling. What is not given has the neutral value noted. */
typedef struct lt_generation_config {
    int32_t eos_tokens[LT_MAX_EOS_TOKENS]; /* distinct, and not yet checked against the vocabulary */
    int eos_count;
    float temperature;        /* 1 */
    float top_p;              /* 1 */
    int top_k;                /* 0 */
    float min_p;              /* 0 */
    float repetition_penalty; /* 1 */
} lt_generation_config;

/* The file is optional. Where it names no end tokens, they come from `config` or its text_config. */
latens_status lt_generation_config_load(const char *folder, const json_object *config,
                                        lt_generation_config *generation, latens_error *error);

#endif
