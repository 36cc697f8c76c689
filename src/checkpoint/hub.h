/* From a MODEL argument to a local folder, downloading from the Hugging Face Hub where needed. */
#ifndef LT_CHECKPOINT_HUB_H
#define LT_CHECKPOINT_HUB_H

#include "base/status.h"

/* Each level includes the one before it. */
typedef enum lt_hub_files {
    LT_HUB_CONFIG, /* config.json, and what else describes the weights' format */
    LT_HUB_TEXT,   /* generation_config.json, the tokenizer and the chat template */
    LT_HUB_WEIGHTS
} lt_hub_files;

/* Any of these may be NULL. */
typedef struct lt_hub_source {
    const char *revision;
    const char *cache_dir, *token; /* in place of what the environment says */
} lt_hub_source;

/* `model` is a folder, which is returned as it is, or a repository's name. The revision is a branch, a tag or
 * a commit; NULL means what the cache holds of "main", so that a complete snapshot needs no network. A branch
 * or tag that is named is looked up again. The caller frees *folder. */
latens_status lt_hub_resolve(const char *model, lt_hub_source source, lt_hub_files files,
                             const latens_observer *observer, char **folder, latens_error *error);

#endif
