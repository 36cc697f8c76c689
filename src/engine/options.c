/* The one table of the engine's options. It drives parsing, defaults, help and docs/cli.md. */
#include "engine/options.h"

#include "base/containers.h"
#include "base/json.h"
#include "base/util.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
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

/* NULL clears it. */
static latens_status set_text(latens_options *options, const option *o, const char *value,
                              latens_error *error) {
    char *copy = value ? strdup(value) : NULL;
    if (value && !copy)
        return LT_FAIL_MEMORY(error);
    free(FIELD(char *, options, o));
    FIELD(char *, options, o) = copy;
    return LATENS_OK;
}

static latens_status ignore(latens_options *options, const option *o, const char *value,
                            latens_error *error) {
    (void)error;
    bool shown = o->info.value_name != NULL;
    lt_log(&options->observer, LATENS_LOG_INFO, "--%s%s%s has no effect in Latens", o->info.name,
           shown ? " " : "", shown ? value : "");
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
    if (!lt_is_one_of(value, "none|None|fp8|int8|int4|compressed-tensors"))
        return fail_value(o, value, o->info.value_name, error);
    options->expects_packed = strcmp(value, "compressed-tensors") == 0;
    options->quantization = LT_UNQUANTIZED;
    for (lt_quantization q = LT_TO_FP8; q <= LT_TO_INT4; q++)
        if (strcmp(value, lt_quantization_name(q)) == 0)
            options->quantization = q;
    return LATENS_OK;
}

static latens_status set_cache_format(latens_options *options, const option *o, const char *value,
                                      latens_error *error) {
    if (strcmp(value, "auto") == 0)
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
    if (!lt_is_one_of(value, "auto|dummy|safetensors|fastsafetensors"))
        return fail_value(o, value, o->info.value_name, error);
    options->dummy_weights = strcmp(value, "dummy") == 0;
    return strcmp(value, "fastsafetensors") == 0 ? ignore(options, o, value, error) : LATENS_OK;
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

static latens_status set_seed(latens_options *options, const option *o, const char *value,
                              latens_error *error) {
    char *end;
    errno = 0;
    uint64_t seed = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || errno)
        return fail_value(o, value, "an integer from 0 to 2^64 - 1", error);
    options->seed = seed;
    return LATENS_OK;
}

static latens_status set_backend(latens_options *options, const option *o, const char *value,
                                 latens_error *error) {
    static const char vllm_names[] =
        "FLASH_ATTN|FLASH_ATTN_MLA|FLASHMLA|FLASHMLA_SPARSE|FLASHINFER|FLASHINFER_MLA|FLASHINFER_MLA_SPARSE|"
        "CUTLASS_MLA|TRITON_ATTN|TRITON_MLA|FLEX_ATTENTION|TORCH_SDPA|CPU_ATTN";
    bool foreign = lt_is_one_of(value, vllm_names);
    if (!foreign && !lt_is_one_of(value, o->info.value_name))
        return fail_value(o, value, o->info.value_name, error);
    if (foreign)
        lt_log(&options->observer, LATENS_LOG_INFO, "--%s %s is vLLM's and means auto in Latens",
               o->info.name, value);
    return set_text(options, o, foreign || strcmp(value, "auto") == 0 ? NULL : value, error);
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
    return lt_pool_role_parse(value, &options->observer, &options->pool.role, error);
}

#define AT(name) .field = offsetof(latens_options, name)
#define IGNORED(name, value_name, help) \
    { {name, NULL, value_name, NULL, "Accepted without effect", help}, .set = ignore }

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
      "Converts weights to 8 or 4 bits while loading. A checkpoint in FP8, int4 or MXFP4 needs no flag."},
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
    {{"seed", NULL, "N", "0", "Model", "Seeds dummy weights, and requests that bring no seed."},
     .set = set_seed},

    {{"attention-backend", NULL, "auto|reference|cpu|cuda|hopper", "auto", "Attention",
      "Attention kernels. vLLM's names mean auto."},
     set_backend,
     AT(attention_backend)},
    {{"kv-cache-dtype", NULL, "auto|fp8|fp8_ds_mla", "auto", "Attention",
      "Format of cache rows. auto follows --dtype."},
     .set = set_cache_format},
    {{"block-size", NULL, "N", "auto", "Attention", "Tokens in a cache page; a power of two."},
     .set = set_block_size},
    {{"enforce-eager", NULL, NULL, NULL, "Attention", "Launch kernels one by one, without CUDA graphs."},
     set_switch,
     AT(enforce_eager)},
    {{"poison-memory", NULL, NULL, NULL, "Attention",
      "Fill the cache and the workspace with NaN at load, to expose stray reads."},
     set_switch,
     AT(poison_memory)},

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
    {{"gpu-memory-utilization", NULL, "SHARE", "0.92", "Limits",
      "Share of the device's memory for weights, workspace and cache."},
     .set = set_utilization},
    {{"kv-cache-memory-bytes", NULL, "BYTES", "auto", "Limits",
      "Size of the cache, rows and states together. auto takes what the share leaves."},
     .set = set_cache_bytes},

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

    {{"tensor-parallel-size", "tp", "N", "1", "Ranks", "Ranks that share out each layer's heads and widths."},
     set_int,
     AT(layout.tensor),
     1,
     1024,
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
    {{"enable-expert-parallel", "ep", NULL, NULL, "Ranks",
      "Give each tensor-parallel rank whole routed experts."},
     set_switch,
     AT(layout.whole_experts)},

    {{"speculative-config", "sc", "JSON", NULL, "Drafting",
      "Guess several tokens a step, with `method` mtp, dspark, draft_model or ngram."},
     .set = set_drafting},

    {{"kv-offloading-size", NULL, "GIB", "0", "Pool",
      "Host memory that keeps prefixes, for all ranks together."},
     set_number,
     AT(pool.host_gib),
     0,
     1 << 20},
    {{"kv-pool", NULL, "URL", NULL, "Pool",
      "A store that keeps and shares prefixes: file:///DIR or redis://HOST:PORT."},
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

    IGNORED("trust-remote-code", NULL, "Latens never runs a checkpoint's code."),
    IGNORED("language-model-only", NULL, "Latens loads only the language model."),
    IGNORED("moe-backend", "NAME", "Expert kernels are chosen for each step."),
    IGNORED("mamba-cache-mode", "MODE", "Recurrent state is checkpointed at any token."),
    IGNORED("dcp-comm-backend", "NAME", "There is one way to merge partial attention."),
    IGNORED("prefix-match-unit", "N", "Prefixes match to the token."),
};

const latens_option_info *latens_option_at(size_t index) {
    return index < LT_COUNT(OPTIONS) ? &OPTIONS[index].info : NULL;
}

latens_status latens_options_create(const latens_observer *observer, latens_options **options,
                                    latens_error *error) {
    *options = calloc(1, sizeof **options);
    if (!*options)
        return LT_FAIL_MEMORY(error);
    if (observer)
        (*options)->observer = *observer;
    for (const option *o = OPTIONS; o < OPTIONS + LT_COUNT(OPTIONS); o++)
        if (o->info.default_value)
            o->set(*options, o, o->info.default_value, NULL); /* defaults are legal, and allocate nothing */
    return LATENS_OK;
}

void latens_options_destroy(latens_options *options) {
    if (!options)
        return;
    free(options->hf_overrides);
    free(options->revision);
    free(options->attention_backend);
    free(options->pool.url);
    lt_draft_options_free(&options->draft);
    free(options);
}

static bool is_spelling(const char *given, const char *name) {
    if (!name)
        return false;
    for (; *name && (*given == '_' ? '-' : *given) == *name; name++)
        given++;
    return !*name && !*given;
}

latens_status latens_options_set(latens_options *options, const char *name, const char *value,
                                 latens_error *error) {
    for (const option *o = OPTIONS; o < OPTIONS + LT_COUNT(OPTIONS); o++) {
        if (!is_spelling(name, o->info.name) && !is_spelling(name, o->info.alias))
            continue;
        if (!value && o->info.value_name)
            return LT_FAIL_PARAM(error, LATENS_INVALID, o->info.name, "--%s needs a value", o->info.name);
        return o->set(options, o, value ? value : "true", error);
    }
    return LT_FAIL_PARAM(error, LATENS_NOT_FOUND, name, "there is no option --%s", name);
}

int32_t latens_options_ranks(const latens_options *options) {
    return lt_layout_ranks(options->layout);
}

latens_status lt_options_layout(const latens_options *options, lt_layout *layout, latens_error *error) {
    *layout = options->layout;
    layout->whole_experts &= layout->tensor > 1;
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
