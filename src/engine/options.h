/* The values behind latens_options. A 0 that the comment calls automatic is settled by the memory plan. */
#ifndef LT_ENGINE_OPTIONS_H
#define LT_ENGINE_OPTIONS_H

#include "comm/layout.h"
#include "engine/publisher.h"
#include "latens/engine.h"
#include "speculative/draft_length.h"
#include "speculative/drafter.h"
#include "weights/loader.h"

typedef enum lt_device_choice { LT_CHOOSE_ANY_DEVICE, LT_CHOOSE_CPU, LT_CHOOSE_CUDA } lt_device_choice;

typedef struct lt_draft_options {
    const lt_draft_method *method; /* NULL without drafting */
    lt_verification drafting;
    int proposals; /* the most draft tokens that a drafter makes on the device */
    lt_draft_length_rule lengths;
    char *model;
    int lookup_min, lookup_max; /* 0 without n-gram lookups */
    char *attention_backend;    /* NULL: automatic */
    bool has_cache_format;      /* otherwise the target's */
    lt_row_format cache_format;
    bool plain_cache; /* as in lt_model_settings */
} lt_draft_options;

/* Parses --speculative-config. A failure leaves `draft` as it was. */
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

/* Parses --kv-transfer-config. It sets the role, and the URL if there is none yet and the text names a store.
 * */
latens_status lt_transfer_config_parse(const char *text, const latens_observer *observer,
                                       lt_pool_options *pool, latens_error *error);
latens_status lt_pool_options_check(const latens_options *options, latens_error *error);

struct latens_options {
    latens_observer observer;

    lt_device_choice device;
    int threads;  /* 0: automatic */
    bool float32; /* --dtype float32; otherwise bfloat16 */
    lt_quantization quantization;
    bool expects_quantized; /* --quantization names a stored format, as vLLM allows for such a checkpoint */
    bool dummy_weights;     /* --load-format dummy */
    char *hf_overrides;     /* a JSON object, or NULL */
    char *revision;         /* or NULL */
    uint64_t seed;          /* of dummy weights, and with `has_seed` of requests that bring none */
    bool has_seed;
    char *download_dir, *hf_token; /* NULL: as the environment says */

    char *tokenizer, *tokenizer_revision; /* NULL: the model's */
    bool skip_tokenizer;
    char *generation_config, *generation_overrides; /* as lt_generation_config_override takes them */
    int max_logprobs;

    char *attention_backend; /* "reference", "cpu", "cuda" or "hopper"; NULL: automatic */
    lt_row_format cache_format;
    bool plain_cache; /* as in lt_model_settings */
    int block_size;   /* a power of two; 0: automatic */
    bool enforce_eager, batch_invariant;

    int max_model_len, max_num_seqs, max_num_batched_tokens; /* 0: automatic */
    double gpu_memory_utilization;
    uint64_t kv_cache_memory_bytes; /* 0: automatic */
    double offload_gib;             /* of each rank's routed experts */

    bool enable_prefix_caching;
    int prefix_cache_retention_interval; /* tokens; 0: no periodic checkpoints; -1: automatic */

    int local_engines; /* 0 unless it was given */
    lt_layout layout;  /* unchecked */
    bool disable_custom_all_reduce;
    double rank_timeout; /* seconds; 0: none */
    lt_draft_options draft;
    lt_pool_options pool;
    lt_publisher_options events;
    bool by_priority; /* --scheduling-policy priority */

    char *trace_dir;            /* or NULL */
    bool poison_memory;         /* fill the cache and the workspace with NaN at load */
    struct lt_profile *profile; /* not owned: for `bench latency --profile`, or NULL */
};

static inline bool lt_has_pool(const latens_options *options) {
    return options->pool.url || options->pool.host_gib > 0;
}

/* Checks that the sizes of -tp, -dcp, -pp and -dp go together, and gives rank 0's layout. */
latens_status lt_options_layout(const latens_options *options, lt_layout *layout, latens_error *error);

/* These implement the latens_ functions of the same names in latens/engine.h. */
const latens_option_info *lt_option_at(size_t index);
latens_status lt_options_create(const latens_observer *observer, latens_options **options,
                                latens_error *error);
void lt_options_destroy(latens_options *options);
latens_status lt_options_set(latens_options *options, const char *name, const char *value,
                             latens_error *error);
int32_t lt_options_ranks(const latens_options *options);

#endif
