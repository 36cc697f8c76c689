/* The values behind latens_options. A 0 that the comment calls automatic is settled by the memory plan. */
#ifndef LT_ENGINE_OPTIONS_H
#define LT_ENGINE_OPTIONS_H

#include "comm/layout.h"
#include "latens/engine.h"
#include "model/loader.h"
#include "model/spec.h"

typedef enum lt_device_choice { LT_CHOOSE_ANY_DEVICE, LT_CHOOSE_CPU, LT_CHOOSE_CUDA } lt_device_choice;

typedef enum lt_draft_method {
    LT_DRAFT_NONE,
    LT_DRAFT_MTP,
    LT_DRAFT_MODEL,
    LT_DRAFT_NGRAM,
    LT_DRAFT_DSPARK
} lt_draft_method;

typedef struct lt_draft_options {
    lt_draft_method method;
    lt_drafting drafting;
    char *model;
    int lookup_min, lookup_max;
    char *attention_backend; /* NULL: automatic */
    bool has_cache_format;   /* otherwise the target's */
    lt_row_format cache_format;
} lt_draft_options;

/* A failure leaves `draft` as it was. */
latens_status lt_draft_options_parse(const char *text, const latens_observer *observer,
                                     lt_draft_options *draft, latens_error *error);
void lt_draft_options_free(lt_draft_options *draft);

typedef enum lt_pool_role { LT_NO_ROLE, LT_BOTH_ROLES, LT_PRODUCER, LT_CONSUMER } lt_pool_role;

typedef struct lt_pool_options {
    double host_gib; /* of all ranks together */
    char *url;       /* or NULL */
    double timeout;
    lt_pool_role role;
} lt_pool_options;

latens_status lt_pool_role_parse(const char *text, const latens_observer *observer, lt_pool_role *role,
                                 latens_error *error);
latens_status lt_pool_options_check(const latens_options *options, latens_error *error);

struct latens_options {
    latens_observer observer;

    lt_device_choice device;
    int threads;  /* 0: automatic */
    bool float32; /* --dtype float32; otherwise bfloat16 */
    lt_quantization quantization;
    bool expects_packed; /* --quantization compressed-tensors, which vLLM accepts for such a checkpoint */
    bool dummy_weights;  /* --load-format dummy */
    char *hf_overrides;  /* a JSON object, or NULL */
    char *revision;      /* or NULL */
    uint64_t seed;       /* of dummy weights, and of requests that bring none */

    char *attention_backend; /* "reference", "cpu", "cuda" or "hopper"; NULL: automatic */
    lt_row_format cache_format;
    int block_size; /* a power of two; 0: automatic */
    bool enforce_eager;

    int max_model_len, max_num_seqs, max_num_batched_tokens; /* 0: automatic */
    double gpu_memory_utilization;
    uint64_t kv_cache_memory_bytes; /* 0: automatic */

    bool enable_prefix_caching;
    int prefix_cache_retention_interval; /* tokens; 0: no periodic checkpoints; -1: automatic */

    lt_layout layout; /* unchecked */
    lt_draft_options draft;
    lt_pool_options pool;

    bool poison_memory; /* fill the cache and the workspace with NaN at load */
};

static inline bool lt_has_pool(const latens_options *options) {
    return options->pool.url || options->pool.host_gib > 0;
}

/* Rank 0's layout, if the sizes go together. */
latens_status lt_options_layout(const latens_options *options, lt_layout *layout, latens_error *error);

#endif
