/* The one table of the engine's options. It drives parsing, defaults, help and docs/reference/cli.md. */
#include "engine/options.h"

#include "base/containers.h"
#include "base/json.h"
#include "base/util.h"
#include "engine/vllm_flags.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct option option;

typedef latens_status setter(latens_options *options, const option *o, const char *value,
                             latens_error *error);

struct option {
    latens_option_info info; /* its default is also what a new set of options is given */
    setter *set;
    size_t field;  /* the offset of what a generic setter writes */
    int min, max;  /* of a number */
    int automatic; /* what "auto" stores in an int whose default it is */
};

#define FIELD(type, options, o) (*(type *)((char *)(options) + (o)->field))

static latens_status fail_value(const option *o, const char *value, const char *expected,
                                latens_error *error) {
    return LT_FAIL_PARAM(error, LATENS_INVALID, o->info.name, "--%s takes %s, not '%s'", o->info.name,
                         expected, value);
}

/* Digits with an optional fraction, whatever the locale. Returns where they end, or NULL if there are none.
 */
static const char *parse_decimal(const char *text, double *number) {
    double digits = 0, scale = 1;
    size_t count = 0;
    for (; isdigit((unsigned char)*text); text++, count++)
        digits = digits * 10 + (*text - '0');
    if (*text == '.')
        for (text++; isdigit((unsigned char)*text); text++, count++, scale *= 10)
            digits = digits * 10 + (*text - '0');
    *number = digits / scale;
    return count ? text : NULL;
}

/* A count as vLLM writes them: 1k is 1,000 and 1K is 1,024, and so on with m, g and t. */
static bool parse_count(const char *text, double min, double max, double *count) {
    static const char suffixes[] = "kmgt";
    const char *end = parse_decimal(text, count);
    if (!end)
        return false;
    if (*end) {
        const char *suffix = strchr(suffixes, tolower((unsigned char)*end));
        if (!suffix || end[1])
            return false;
        *count = round(*count * pow(*end == *suffix ? 1000 : 1024, (double)(suffix - suffixes + 1)));
    }
    return *count == floor(*count) && *count >= min && *count <= max;
}

/* Generic setters. */

static latens_status set_switch(latens_options *options, const option *o, const char *value,
                                latens_error *error) {
    if (!lt_is_one_of(value, "true|false"))
        return fail_value(o, value, "true or false", error);
    FIELD(bool, options, o) = value[0] == 't';
    return LATENS_OK;
}

static latens_status set_int(latens_options *options, const option *o, const char *value,
                             latens_error *error) {
    double count = o->automatic;
    if (!lt_is_one_of(value, "auto|-1") && !parse_count(value, o->min, o->max, &count))
        return LT_FAIL_PARAM(error, LATENS_INVALID, o->info.name,
                             "--%s takes auto or an integer from %d to %d, not '%s'", o->info.name, o->min,
                             o->max, value);
    FIELD(int, options, o) = (int)count;
    return LATENS_OK;
}

static latens_status set_number(latens_options *options, const option *o, const char *value,
                                latens_error *error) {
    double number;
    const char *end = parse_decimal(value, &number);
    if (!end || *end || !(number >= o->min && number <= o->max))
        return LT_FAIL_PARAM(error, LATENS_INVALID, o->info.name,
                             "--%s takes a number from %d to %d, not '%s'", o->info.name, o->min, o->max,
                             value);
    FIELD(double, options, o) = number;
    return LATENS_OK;
}

/* Stores a copy of the text. NULL clears the option. */
static latens_status set_text(latens_options *options, const option *o, const char *value,
                              latens_error *error) {
    char *copy = value ? strdup(value) : NULL;
    if (value && !copy)
        return LT_FAIL_MEMORY(error);
    free(FIELD(char *, options, o));
    FIELD(char *, options, o) = copy;
    return LATENS_OK;
}

/* Setters of one option each. */

static latens_status set_device(latens_options *options, const option *o, const char *value,
                                latens_error *error) {
    if (!lt_is_one_of(value, o->info.value_name))
        return fail_value(o, value, o->info.value_name, error);
    options->device = strcmp(value, "cpu") == 0    ? LT_CHOOSE_CPU
                      : strcmp(value, "cuda") == 0 ? LT_CHOOSE_CUDA
                                                   : LT_CHOOSE_ANY_DEVICE;
    return LATENS_OK;
}

static latens_status set_dtype(latens_options *options, const option *o, const char *value,
                               latens_error *error) {
    if (!lt_is_one_of(value, "auto|bfloat16|float32|float"))
        return fail_value(o, value, o->info.value_name, error);
    options->float32 = value[0] == 'f';
    return LATENS_OK;
}

static latens_status set_quantization(latens_options *options, const option *o, const char *value,
                                      latens_error *error) {
    bool stored =
        lt_is_one_of(value, "compressed-tensors|modelopt|modelopt_fp4|modelopt_mxfp8|modelopt_mixed|quark|"
                            "mxfp4|w4afp8|awq|awq_marlin|auto_awq|gptq|gptq_marlin|auto_gptq|moe_wna16|"
                            "deepseek_v4_fp8");
    if (!stored && !lt_is_one_of(value, "none|None|fp8|int8|int4"))
        return fail_value(o, value, o->info.value_name, error);
    options->expects_quantized = stored;
    options->quantization = LT_UNQUANTIZED;
    for (lt_quantization q = LT_TO_FP8; q <= LT_TO_INT4; q++)
        if (strcmp(value, lt_quantization_name(q)) == 0)
            options->quantization = q;
    return LATENS_OK;
}

static latens_status set_cache_format(latens_options *options, const option *o, const char *value,
                                      latens_error *error) {
    options->plain_cache = strcmp(value, "bfloat16") == 0;
    if (lt_is_one_of(value, "auto|bfloat16"))
        options->cache_format = LT_ROWS_PLAIN;
    else if (lt_is_one_of(value, "fp8|fp8_e4m3"))
        options->cache_format = LT_ROWS_FP8;
    else if (strcmp(value, "fp8_ds_mla") == 0)
        options->cache_format = LT_ROWS_FP8_DS_MLA;
    else
        return fail_value(o, value, o->info.value_name, error);
    return LATENS_OK;
}

static latens_status set_load_format(latens_options *options, const option *o, const char *value,
                                     latens_error *error) {
    if (!lt_is_one_of(value, "auto|dummy|safetensors"))
        return fail_value(o, value, o->info.value_name, error);
    options->dummy_weights = strcmp(value, "dummy") == 0;
    return LATENS_OK;
}

static latens_status set_overrides(latens_options *options, const option *o, const char *value,
                                   latens_error *error) {
    json_object *json = NULL;
    latens_error cause;
    if (lt_json_parse(value, strlen(value), &json, &cause) != LATENS_OK)
        return LT_FAIL_PARAM(error, cause.status, o->info.name, "--%s: %s", o->info.name, cause.message);
    bool is_object = json_object_is_type(json, json_type_object);
    json_object_put(json);
    return is_object ? set_text(options, o, value, error) : fail_value(o, value, "a JSON object", error);
}

/* In vLLM `true` means the token that `hf auth login` saved, which is the default here. */
static latens_status set_hub_token(latens_options *options, const option *o, const char *value,
                                   latens_error *error) {
    return set_text(options, o, lt_is_one_of(value, "true|True") ? NULL : value, error);
}

static latens_status set_seed(latens_options *options, const option *o, const char *value,
                              latens_error *error) {
    char *end;
    errno = 0;
    uint64_t seed = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || errno)
        return fail_value(o, value, "an integer from 0 to 2^64 - 1", error);
    options->seed = seed;
    options->has_seed = true;
    return LATENS_OK;
}

static latens_status set_backend(latens_options *options, const option *o, const char *value,
                                 latens_error *error) {
    if (!lt_is_one_of(value, o->info.value_name))
        return fail_value(o, value, o->info.value_name, error);
    return set_text(options, o, strcmp(value, "auto") == 0 ? NULL : value, error);
}

static latens_status set_block_size(latens_options *options, const option *o, const char *value,
                                    latens_error *error) {
    double count = 0;
    if (strcmp(value, "auto") != 0 &&
        (!parse_count(value, 1, 4096, &count) || ((int)count & ((int)count - 1))))
        return fail_value(o, value, "auto or a power of two from 1 to 4096", error);
    options->block_size = (int)count;
    return LATENS_OK;
}

static latens_status set_utilization(latens_options *options, const option *o, const char *value,
                                     latens_error *error) {
    double share;
    const char *end = parse_decimal(value, &share);
    if (!end || *end || !(share > 0 && share <= 1))
        return fail_value(o, value, "a number above 0 and at most 1", error);
    options->gpu_memory_utilization = share;
    return LATENS_OK;
}

static latens_status set_cache_bytes(latens_options *options, const option *o, const char *value,
                                     latens_error *error) {
    double bytes = 0;
    if (strcmp(value, "auto") != 0 && !parse_count(value, 1, 0x1p53, &bytes))
        return fail_value(o, value, "auto or a number of bytes, such as 500000 or 8G", error);
    options->kv_cache_memory_bytes = (uint64_t)bytes;
    return LATENS_OK;
}

static latens_status set_drafting(latens_options *options, const option *o, const char *value,
                                  latens_error *error) {
    (void)o;
    return lt_draft_options_parse(value, &options->observer, &options->draft, error);
}

static latens_status set_role(latens_options *options, const option *o, const char *value,
                              latens_error *error) {
    (void)o;
    return lt_transfer_config_parse(value, &options->observer, &options->pool, error);
}

static latens_status set_events(latens_options *options, const option *o, const char *value,
                                latens_error *error) {
    (void)o;
    return lt_publisher_options_parse(value, &options->events, error);
}

static latens_status set_policy(latens_options *options, const option *o, const char *value,
                                latens_error *error) {
    if (!lt_is_one_of(value, o->info.value_name))
        return fail_value(o, value, o->info.value_name, error);
    options->by_priority = strcmp(value, "priority") == 0;
    return LATENS_OK;
}

#define AT(name) .field = offsetof(latens_options, name)

static const option OPTIONS[] = {
    {{"device", NULL, "auto|cpu|cuda", "auto", "Model",
      "Where the model runs. auto takes the GPU if there is one."},
     .set = set_device},
    {{"threads", NULL, "N", "auto", "Model", "CPU threads. auto follows affinity and container limits."},
     set_int,
     AT(threads),
     1,
     1024},
    {{"dtype", NULL, "auto|bfloat16|float32", "auto", "Model",
      "Type of activations and caches. auto is bfloat16."},
     .set = set_dtype},
    {{"quantization", "q", "none|fp8|int8|int4", "none", "Model",
      "Converts weights to 8 or 4 bits while loading. A quantised checkpoint needs no flag."},
     .set = set_quantization},
    {{"load-format", NULL, "auto|dummy", "auto", "Model",
      "dummy makes random weights from the config alone."},
     .set = set_load_format},
    {{"hf-overrides", NULL, "JSON", NULL, "Model", "Fields that replace those of config.json."},
     set_overrides,
     AT(hf_overrides)},
    {{"revision", NULL, "NAME", NULL, "Model", "Branch, tag or commit of a Hub repository."},
     set_text,
     AT(revision)},
    {{"tokenizer", NULL, "MODEL", NULL, "Model", "Take the tokenizer and the chat template from here."},
     set_text,
     AT(tokenizer)},
    {{"tokenizer-revision", NULL, "NAME", NULL, "Model", "Their revision."},
     set_text,
     AT(tokenizer_revision)},
    {{"skip-tokenizer-init", NULL, NULL, NULL, "Model", "Take and give token ids alone."},
     set_switch,
     AT(skip_tokenizer)},
    {{"generation-config", NULL, "auto|vllm|DIR", NULL, "Model",
      "Defaults for sampling: the checkpoint's, neutral ones, or this folder's generation_config.json."},
     set_text,
     AT(generation_config)},
    {{"override-generation-config", NULL, "JSON", NULL, "Model",
      "Replaces some of them. `max_new_tokens` limits every reply."},
     set_overrides,
     AT(generation_overrides)},
    {{"download-dir", NULL, "DIR", NULL, "Model", "The Hub's cache, in place of HF_HUB_CACHE."},
     set_text,
     AT(download_dir)},
    {{"hf-token", NULL, "TOKEN", NULL, "Model",
      "The Hub's access token. Prefer HF_TOKEN, which other users cannot see."},
     set_hub_token,
     AT(hf_token)},
    {{"seed", NULL, "N", NULL, "Model",
      "Seeds dummy weights, and requests that bring no seed. Without it those differ from run to run."},
     .set = set_seed},

    {{"attention-backend", NULL, "auto|reference|cpu|cuda|hopper", "auto", "Attention",
      "Attention kernels. vLLM's names mean auto."},
     set_backend,
     AT(attention_backend)},
    {{"kv-cache-dtype", NULL, "auto|bfloat16|fp8|fp8_ds_mla", "auto", "Attention",
      "Format of cache rows. auto follows --dtype, but is narrow for DeepSeek-V4."},
     .set = set_cache_format},
    {{"block-size", NULL, "N", "auto", "Attention", "Tokens in a cache page; a power of two."},
     .set = set_block_size},
    {{"batch-invariant", NULL, NULL, NULL, "Attention",
      "Give a request the same bits whatever else runs or is cached. Also set by VLLM_BATCH_INVARIANT=1."},
     set_switch,
     AT(batch_invariant)},
    {{"enforce-eager", NULL, NULL, NULL, "Attention", "Launch kernels one by one, without CUDA graphs."},
     set_switch,
     AT(enforce_eager)},
    {{"poison-memory", NULL, NULL, NULL, "Attention",
      "Fill the cache and the workspace with NaN at load, to expose stray reads."},
     set_switch,
     AT(poison_memory)},
    {{"trace-dir", NULL, "DIR", NULL, "Attention",
      "Record every token's choices and layer outputs there, to check them. It is slow."},
     set_text,
     AT(trace_dir)},

    {{"max-model-len", NULL, "N", "auto", "Limits", "Most tokens in a prompt and its output together."},
     set_int,
     AT(max_model_len),
     1,
     1 << 30},
    {{"max-num-seqs", NULL, "N", "auto", "Limits", "Most sequences in one step."},
     set_int,
     AT(max_num_seqs),
     1,
     1 << 16},
    {{"max-num-batched-tokens", NULL, "N", "auto", "Limits",
      "Most tokens in one step. Longer prompts are computed in chunks."},
     set_int,
     AT(max_num_batched_tokens),
     1,
     1 << 20},
    {{"max-logprobs", NULL, "N", "20", "Limits",
      "Most alternatives for a token; -1 is all. Above 20 the host selects them."},
     set_int,
     AT(max_logprobs),
     0,
     INT_MAX,
     .automatic = INT_MAX},
    {{"scheduling-policy", NULL, "fcfs|priority", "fcfs", "Limits",
      "With priority, requests with a lower `priority` go first."},
     .set = set_policy},
    {{"gpu-memory-utilization", NULL, "SHARE", "0.92", "Limits",
      "Share of the device's memory for weights, workspace and cache."},
     .set = set_utilization},
    {{"kv-cache-memory-bytes", NULL, "BYTES", "auto", "Limits",
      "Size of the cache, rows and states together. auto takes what the share leaves."},
     .set = set_cache_bytes},
    {{"cpu-offload-gb", NULL, "GIB", "0", "Limits",
      "Routed experts that each rank keeps in host memory, rounded up to whole layers."},
     set_number,
     AT(offload_gib),
     0,
     1 << 20},

    {{"enable-prefix-caching", NULL, NULL, "true", "Prefix cache",
      "Reuse what earlier requests computed. --no-enable-prefix-caching turns it off."},
     set_switch,
     AT(enable_prefix_caching)},
    {{"prefix-cache-retention-interval", NULL, "N", "auto", "Prefix cache",
      "Tokens between periodic checkpoints of recurrent state; 0 for none."},
     set_int,
     AT(prefix_cache_retention_interval),
     0,
     INT_MAX,
     .automatic = -1},
    {{"kv-events-config", NULL, "JSON", NULL, "Prefix cache",
      "Tell a router through ZeroMQ which prefixes are cached."},
     .set = set_events},

    {{"tensor-parallel-size", "tp", "N", "1", "Ranks", "Ranks that share out each layer's heads and widths."},
     set_int,
     AT(layout.tensor),
     1,
     LT_MAX_TENSOR_RANKS,
     .automatic = 1},
    {{"decode-context-parallel-size", "dcp", "N", "1", "Ranks",
      "How many of those also share out each sequence's rows, and so hold that many times the tokens."},
     set_int,
     AT(layout.context),
     1,
     1024,
     .automatic = 1},
    {{"cp-kv-cache-interleave-size", NULL, "N", "1", "Ranks", "Consecutive tokens that one of them keeps."},
     set_int,
     AT(layout.interleave),
     1,
     4096,
     .automatic = 1},
    {{"pipeline-parallel-size", "pp", "N", "1", "Ranks", "Stages that share out the layers."},
     set_int,
     AT(layout.stages),
     1,
     LT_MAX_STAGES,
     .automatic = 1},
    {{"data-parallel-size", "dp", "N", "1", "Ranks",
      "Engines, each with those ranks, its own requests and its own cache. They share out the routed "
      "experts."},
     set_int,
     AT(layout.engines),
     1,
     LT_MAX_ENGINES,
     .automatic = 1},
    {{"data-parallel-size-local", "dpl", "N", NULL, "Ranks",
      "For vLLM's command lines: it must equal --data-parallel-size."},
     set_int,
     AT(local_engines),
     1,
     LT_MAX_ENGINES},
    {{"enable-expert-parallel", "ep", NULL, NULL, "Ranks", "Give each rank whole routed experts."},
     set_switch,
     AT(layout.whole_experts)},
    {{"disable-custom-all-reduce", NULL, NULL, NULL, "Ranks",
      "Use NCCL for all collectives, and no peer memory."},
     set_switch,
     AT(disable_custom_all_reduce)},
    {{"rank-timeout", NULL, "SECONDS", "60", "Ranks",
      "How long a rank may show no sign of life before the job fails; 0 for ever. A long step is a sign of "
      "life."},
     set_number,
     AT(rank_timeout),
     0,
     86400},

    {{"speculative-config", "sc", "JSON", NULL, "Drafting",
      "Draft several tokens a step, with `method` mtp, eagle3, dspark, draft_model or ngram."},
     .set = set_drafting},

    {{"kv-offloading-size", NULL, "GIB", "0", "Pool",
      "Host memory that keeps prefixes, for all ranks together."},
     set_number,
     AT(pool.host_gib),
     0,
     1 << 20},
    {{"kv-pool", NULL, "URL", NULL, "Pool",
      "A store that keeps and shares prefixes: file:///DIR, redis://HOST:PORT or mooncake://HOST:PORT. "
      "LATENS_KV_POOL gives it too."},
     set_text,
     AT(pool.url)},
    {{"kv-pool-timeout", NULL, "SECONDS", "10", "Pool", "The longest that a request waits for the store."},
     set_number,
     AT(pool.timeout),
     0,
     3600},
    {{"kv-transfer-config", NULL, "JSON", NULL, "Pool",
      "`kv_role` is kv_producer to only write to the store, kv_consumer to only read, or kv_both."},
     .set = set_role},
};

const latens_option_info *lt_option_at(size_t index) {
    return index < LT_COUNT(OPTIONS) ? &OPTIONS[index].info : NULL;
}

latens_status lt_options_create(const latens_observer *observer, latens_options **options,
                                latens_error *error) {
    *options = calloc(1, sizeof **options);
    if (!*options)
        return LT_FAIL_MEMORY(error);
    if (observer)
        (*options)->observer = *observer;
    for (const option *o = OPTIONS; o < OPTIONS + LT_COUNT(OPTIONS); o++)
        if (o->info.default_value)
            o->set(*options, o, o->info.default_value, NULL); /* defaults are legal, and allocate nothing */
    const char *invariant = getenv("VLLM_BATCH_INVARIANT");
    (*options)->batch_invariant = invariant && *invariant && !lt_is_one_of(invariant, "0|false|False");
    return LATENS_OK;
}

void lt_options_destroy(latens_options *options) {
    if (!options)
        return;
    free(options->hf_overrides);
    free(options->revision);
    free(options->trace_dir);
    free(options->tokenizer);
    free(options->tokenizer_revision);
    free(options->generation_config);
    free(options->generation_overrides);
    free(options->download_dir);
    free(options->hf_token);
    free(options->attention_backend);
    free(options->pool.url);
    lt_draft_options_free(&options->draft);
    free(options);
}

static latens_status set_vllm_flag(const latens_options *options, const char *name, const char *value,
                                   latens_error *error) {
    if (lt_vllm_flag_kind(name) == LT_FLAG_UNKNOWN)
        return LT_FAIL_PARAM(error, LATENS_NOT_FOUND, name, "there is no option --%s", name);
    const char *reason = lt_vllm_flag_refusal(name, value);
    if (reason)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, name, "cannot honour --%s (%s)", name, reason);
    lt_log(&options->observer, LATENS_LOG_INFO, "no effect in Latens: --%s", name);
    return LATENS_OK;
}

latens_status lt_options_set(latens_options *options, const char *name, const char *value,
                             latens_error *error) {
    char flag[128];
    snprintf(flag, sizeof flag, "%s", name);
    for (char *c = flag; (c = strchr(c, '_'));)
        *c = '-';
    if (value && lt_vllm_value_is_ignored(flag, value)) {
        lt_log(&options->observer, LATENS_LOG_INFO, "no effect in Latens: --%s %s", flag, value);
        value = "auto";
    }
    for (const option *o = OPTIONS; o < OPTIONS + LT_COUNT(OPTIONS); o++) {
        if (strcmp(flag, o->info.name) != 0 && !(o->info.alias && strcmp(flag, o->info.alias) == 0))
            continue;
        if (!value && o->info.value_name)
            return LT_FAIL_PARAM(error, LATENS_INVALID, o->info.name, "--%s needs a value", o->info.name);
        return o->set(options, o, value ? value : "true", error);
    }
    return set_vllm_flag(options, lt_vllm_flag_name(flag), value ? value : "true", error);
}

int32_t lt_options_ranks(const latens_options *options) {
    return lt_job_ranks(options->layout);
}

latens_status lt_options_layout(const latens_options *options, lt_layout *layout, latens_error *error) {
    *layout = options->layout;
    layout->whole_experts &= lt_expert_ranks(*layout) > 1;
    if (options->local_engines && options->local_engines != layout->engines)
        return LT_FAIL_PARAM(
            error, LATENS_UNSUPPORTED, "data-parallel-size-local",
            "--data-parallel-size-local differs from --data-parallel-size; on several machines, "
            "leave it out and start one command under mpirun or srun");
    if (layout->tensor % layout->context)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "decode-context-parallel-size",
                             "--decode-context-parallel-size %d must divide --tensor-parallel-size %d, whose "
                             "ranks it uses",
                             layout->context, layout->tensor);
    if ((options->block_size ? options->block_size : 4096) % layout->interleave)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "cp-kv-cache-interleave-size",
            "--cp-kv-cache-interleave-size %d must divide --block-size, which is a power of two",
            layout->interleave);
    return LATENS_OK;
}
