/* --speculative-config, with vLLM's keys. */
#include "engine/options.h"

#include "base/json.h"

#include <stdlib.h>

enum { DEFAULT_LOOKUP_MIN = 2, DEFAULT_LOOKUP_MAX = 5, LONGEST_LOOKUP = 64 };

/* Beside a drafter on the device, a match must be long to be worth more than its draft tokens. */
enum { LONG_LOOKUP_MIN = 8, LONG_LOOKUP_MAX = 16 };

static latens_status refuse_unknown_keys(const json_object *config, latens_error *error) {
    static const char known[] =
        "method|model|num_speculative_tokens|draft_sample_method|rejection_sample_method|"
        "attention_backend|kv_cache_dtype|prompt_lookup_min|prompt_lookup_max|prompt_lookup_num_tokens|"
        "num_speculative_tokens_per_batch_size|synthetic_acceptance_rates|synthetic_acceptance_length";
    json_object_iter field;
    json_object_object_foreachC(config, field) {
        if (field.val && !lt_is_one_of(field.key, known))
            return LT_FAIL(error, LATENS_UNSUPPORTED, "'%.80s' is not supported, only %s", field.key, known);
    }
    return LATENS_OK;
}

/* Reads a field that must be one of two words, and says whether it is the second. */
static latens_status read_either(const json_object *config, const char *key, const char *usual,
                                 const char *other, bool *is_other, latens_error *error) {
    const json_object *value = lt_json_get(config, key);
    *is_other = lt_json_is(value, other);
    if (value && !*is_other && !lt_json_is(value, usual))
        return LT_FAIL(error, LATENS_INVALID, "'%s' must be \"%s\" or \"%s\"", key, usual, other);
    return LATENS_OK;
}

static latens_status refuse_method(const char *name, latens_error *error) {
    lt_buffer names = {0};
    for (size_t i = 0; lt_draft_method_at(i); i++)
        lt_buffer_printf(&names, "%s%s",
                         !i                          ? ""
                         : lt_draft_method_at(i + 1) ? ", "
                                                     : " or ",
                         lt_draft_method_at(i)->name);
    latens_status status = LT_FAIL(error, *name ? LATENS_UNSUPPORTED : LATENS_INVALID,
                                   "'method' must be %s, not '%.80s'", names.failed ? "" : names.data, name);
    lt_buffer_free(&names);
    return status;
}

static latens_status read_method(const json_object *config, lt_draft_options *draft, latens_error *error) {
    const char *model = NULL;
    LT_TRY(lt_json_get_string(config, "model", &model, NULL, error));
    const char *method = !model ? "" : strcmp(model, "ngram") == 0 ? "ngram" : "draft_model";
    LT_TRY(lt_json_get_string(config, "method", &method, NULL, error));
    draft->method = lt_draft_method_called(method);
    if (!draft->method)
        return refuse_method(method, error);
    if (!draft->method->has_checkpoint && draft->method->describe && model)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "%s uses the checkpoint's own layers; leave 'model' out",
                       draft->method->name);
    if (!draft->method->has_checkpoint || (draft->method->may_be_built_in && !model))
        return LATENS_OK;
    LT_TRY(lt_json_require(config, "model", error));
    draft->model = model ? strdup(model) : NULL;
    return draft->model ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* As in vLLM, one bound given alone is also the other. */
static latens_status read_lookup(const json_object *config, lt_draft_options *draft, latens_error *error) {
    int low = 0, high = 0, tokens = 0;
    LT_TRY(lt_json_get_int(config, "prompt_lookup_min", 1, LONGEST_LOOKUP, &low, error));
    LT_TRY(lt_json_get_int(config, "prompt_lookup_max", LT_MAX(low, 1), LONGEST_LOOKUP, &high, error));
    LT_TRY(lt_json_get_int(config, "prompt_lookup_num_tokens", LT_MAX(draft->proposals, 1), LT_MAX_DRAFTS,
                           &tokens, error));
    bool alone = !draft->proposals;
    if (alone && tokens)
        return LT_FAIL(error, LATENS_INVALID,
                       "'prompt_lookup_num_tokens' is for lookups beside another method; ngram takes "
                       "'num_speculative_tokens'");
    if (!alone && !low && !high && !tokens)
        return LATENS_OK;
    draft->lookup_min = low ? low : high ? high : alone ? DEFAULT_LOOKUP_MIN : LONG_LOOKUP_MIN;
    draft->lookup_max = high ? high : low ? low : alone ? DEFAULT_LOOKUP_MAX : LONG_LOOKUP_MAX;
    if (!alone)
        draft->drafting.tokens = tokens ? tokens : LT_MAX_DRAFTS;
    return LATENS_OK;
}

static latens_status read_range(const json_object *item, const char *key, lt_draft_range *range,
                                latens_error *error) {
    int64_t numbers[3];
    if (!json_object_is_type(item, json_type_array) || json_object_array_length(item) != LT_COUNT(numbers))
        return LT_FAIL(error, LATENS_INVALID, "'%s' must be a list of [first batch size, last, draft tokens]",
                       key);
    for (size_t i = 0; i < LT_COUNT(numbers); i++)
        LT_TRY(lt_json_as_int64(json_object_array_get_idx(item, i), key,
                                i == 0   ? 1
                                : i == 1 ? numbers[0]
                                         : 0,
                                INT32_MAX, &numbers[i], error));
    *range = (lt_draft_range){
        .first_batch = (int)numbers[0], .last_batch = (int)numbers[1], .tokens = (int)numbers[2]};
    return LATENS_OK;
}

static int by_first_batch(const void *left, const void *right) {
    const lt_draft_range *a = left, *b = right;
    return (a->first_batch > b->first_batch) - (a->first_batch < b->first_batch);
}

static latens_status read_lengths(const json_object *config, lt_draft_options *draft, latens_error *error) {
    static const char key[] = "num_speculative_tokens_per_batch_size";
    lt_draft_length_rule *rule = &draft->lengths;
    json_object *list = NULL;
    LT_TRY(lt_json_get_array(config, key, &list, error));
    rule->adaptive = !list && draft->proposals;
    if (!list)
        return LATENS_OK;
    size_t count = json_object_array_length(list);
    if (count < 1 || count > LT_MAX_DRAFT_RANGES)
        return LT_FAIL(error, LATENS_INVALID, "'%s' must have 1 to %d ranges", key, LT_MAX_DRAFT_RANGES);
    rule->range_count = (int)count;
    for (size_t i = 0; i < count; i++)
        LT_TRY(read_range(json_object_array_get_idx(list, i), key, &rule->ranges[i], error));
    qsort(rule->ranges, count, sizeof *rule->ranges, by_first_batch);
    for (size_t i = 0; i < count; i++)
        if (i ? rule->ranges[i].first_batch <= rule->ranges[i - 1].last_batch
              : rule->ranges[i].first_batch != 1)
            return LT_FAIL(error, LATENS_INVALID, "the ranges of '%s' must begin at 1, and not overlap", key);
    return LATENS_OK;
}

static const char RATES[] = "synthetic_acceptance_rates", MEAN_LENGTH[] = "synthetic_acceptance_length";

/* rates[i] is the chance that draft tokens 0 to i are all accepted. */
static latens_status read_rates(const json_object *config, int tokens, double *rates, latens_error *error) {
    json_object *list = NULL;
    double length = 0;
    LT_TRY(lt_json_get_array(config, RATES, &list, error));
    LT_TRY(lt_json_get_double(config, MEAN_LENGTH, 1, 1 + tokens, &length, error));
    if (!list == !length)
        return LT_FAIL(error, LATENS_INVALID, "synthetic needs exactly one of '%s' and '%s'", RATES,
                       MEAN_LENGTH);
    if (list && json_object_array_length(list) != (size_t)tokens)
        return LT_FAIL(error, LATENS_INVALID, "'%s' must have a value for each of the %d draft tokens", RATES,
                       tokens);
    for (int i = 0; i < tokens; i++) {
        rates[i] = fmin(fmax(length - 1 - i, 0), 1);
        if (list)
            LT_TRY(
                lt_json_as_double(json_object_array_get_idx(list, (size_t)i), RATES, 0, 1, &rates[i], error));
        if (i && rates[i] > rates[i - 1])
            return LT_FAIL(error, LATENS_INVALID, "'%s' must never rise", RATES);
    }
    return LATENS_OK;
}

static latens_status read_rejection(const json_object *config, lt_verification *verification,
                                    latens_error *error) {
    const char *method = "standard";
    LT_TRY(lt_json_get_string(config, "rejection_sample_method", &method, NULL, error));
    if (!lt_is_one_of(method, "standard|block|synthetic"))
        return LT_FAIL(error, LATENS_INVALID,
                       "'rejection_sample_method' must be standard, block or synthetic");
    verification->by_block = strcmp(method, "block") == 0;
    verification->synthetic = strcmp(method, "synthetic") == 0;
    if (!verification->synthetic && (lt_json_get(config, RATES) || lt_json_get(config, MEAN_LENGTH)))
        return LT_FAIL(error, LATENS_INVALID,
                       "a synthetic acceptance needs \"rejection_sample_method\": \"synthetic\"");
    if (!verification->synthetic)
        return LATENS_OK;
    double rates[LT_MAX_DRAFTS];
    LT_TRY(read_rates(config, verification->tokens, rates, error));
    for (int i = 0; i < verification->tokens; i++)
        verification->acceptance[i] = (float)(i && rates[i] ? rates[i] / rates[i - 1] : rates[i]);
    return LATENS_OK;
}

/* Reads attention_backend and kv_cache_dtype, which take the values of the flags of the same names. */
static latens_status read_attention(const json_object *config, const latens_observer *observer,
                                    lt_draft_options *draft, latens_error *error) {
    const char *backend = "auto", *format = NULL;
    LT_TRY(lt_json_get_string(config, "attention_backend", &backend, NULL, error));
    LT_TRY(lt_json_get_string(config, "kv_cache_dtype", &format, NULL, error));
    latens_options own = {.observer = *observer};
    LT_TRY(lt_options_set(&own, "kv-cache-dtype", format ? format : "auto", error));
    LT_TRY(lt_options_set(&own, "attention-backend", backend, error));
    draft->attention_backend = own.attention_backend;
    draft->has_cache_format = format != NULL;
    draft->cache_format = own.cache_format;
    draft->plain_cache = own.plain_cache;
    return LATENS_OK;
}

static latens_status read_config(const json_object *config, const latens_observer *observer,
                                 lt_draft_options *draft, latens_error *error) {
    if (!json_object_is_type(config, json_type_object))
        return LT_FAIL(error, LATENS_INVALID, "it must be a JSON object");
    LT_TRY(read_method(config, draft, error));
    LT_TRY(refuse_unknown_keys(config, error));
    lt_verification *drafting = &draft->drafting;
    drafting->tokens = draft->method->default_tokens;
    if (!drafting->tokens)
        LT_TRY(lt_json_require(config, "num_speculative_tokens", error));
    LT_TRY(lt_json_get_int(config, "num_speculative_tokens", 1, draft->method->most_tokens, &drafting->tokens,
                           error));
    LT_TRY(
        read_either(config, "draft_sample_method", "greedy", "probabilistic", &drafting->at_random, error));
    draft->proposals = draft->method->describe ? drafting->tokens : 0;
    LT_TRY(read_rejection(config, drafting, error));
    LT_TRY(read_lengths(config, draft, error));
    drafting->at_random &= draft->method->describe != NULL; /* a lookup has one answer */
    LT_TRY(read_lookup(config, draft, error));
    return read_attention(config, observer, draft, error);
}

latens_status lt_draft_options_parse(const char *text, const latens_observer *observer,
                                     lt_draft_options *draft, latens_error *error) {
    json_object *config = NULL;
    lt_draft_options parsed = {0};
    latens_error cause;
    latens_status status = lt_json_parse(text, strlen(text), &config, &cause);
    if (status == LATENS_OK)
        status = read_config(config, observer, &parsed, &cause);
    json_object_put(config);
    lt_draft_options_free(status == LATENS_OK ? draft : &parsed);
    if (status != LATENS_OK)
        return LT_FAIL_PARAM(error, status, "speculative-config", "--speculative-config: %s", cause.message);
    *draft = parsed;
    return LATENS_OK;
}

void lt_draft_options_free(lt_draft_options *draft) {
    free(draft->model);
    free(draft->attention_backend);
    *draft = (lt_draft_options){0};
}
