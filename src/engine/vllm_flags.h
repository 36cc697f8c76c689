/* The flags and variables of `vllm serve` (0.36, and those of earlier releases that are still in use) that
 * Latens does not implement. One that only tunes vLLM's internals or concerns images is without effect. One
 * whose omission would change answers, access or the layout of ranks is refused with the reason. */
#ifndef LT_ENGINE_VLLM_FLAGS_H
#define LT_ENGINE_VLLM_FLAGS_H

#include <stdbool.h>

typedef enum lt_flag_kind { LT_FLAG_UNKNOWN, LT_FLAG_SWITCH, LT_FLAG_VALUE, LT_FLAG_LIST } lt_flag_kind;

/* What kind of vLLM flag this is. Names have hyphens between their words, and none in front. */
lt_flag_kind lt_vllm_flag_kind(const char *name);

/* The flag that a short form such as "cc" stands for, or else `name` itself. */
const char *lt_vllm_flag_name(const char *name);

/* Why a flag that Latens lacks cannot be ignored with this value, or NULL if it can. A switch's value is
 * "true" or "false". */
const char *lt_vllm_flag_refusal(const char *name, const char *value);

/* Why a variable of the environment whose name begins with VLLM_ cannot be ignored, or NULL if it can. */
const char *lt_vllm_variable_refusal(const char *name, const char *value);

/* Whether a flag that Latens has is given one of vLLM's values that are without effect. */
bool lt_vllm_value_is_ignored(const char *name, const char *value);

#endif
