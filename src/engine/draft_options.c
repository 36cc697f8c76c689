/* --speculative-config, with vLLM's keys. */
#include "engine/options.h"

#include "base/json.h"

#include <stdlib.h>

enum { MOST_MTP_DRAFTS = 7, DEFAULT_LOOKUP_MIN = 2, DEFAULT_LOOKUP_MAX = 5, LONGEST_LOOKUP = 64 };

static latens_status refuse_unknown_keys(const json_object *config, latens_error *error) {
    static const char known[] =
        "method|model|num_speculative_tokens|draft_sample_method|rejection_sample_method|"
        "attention_backend|kv_cache_dtype|prompt_lookup_min|prompt_lookup_max";
    json_object_iter field;
    json_object_object_foreachC(config, field) {
        if (field.val && !lt_is_one_of(field.key, known))
            return LT_FAIL(error, LATENS_UNSUPPORTED, "'%.80s' is not supported, only %s", field.key, known);
    }
    return LATENS_OK;
}

/* Whether the field is the second of two words. */
static latens_status read_either(const json_object *config, const char *key, const char *usual,
                                 const char *other, bool *is_other, latens_error *error) {
    const json_object *value = lt_json_get(config, key);
    *is_other = lt_json_is(value, other);
    if (value && !*is_other && !lt_json_is(value, usual))
        return LT_FAIL(error, LATENS_INVALID, "'%s' must be \"%s\" or \"%s\"", key, usual, other);
    return LATENS_OK;
}

static lt_draft_method method_called(const char *name) {
    static const char *const names[] = {[LT_DRAFT_MTP] = "mtp|deepseek_mtp|glm4_moe_mtp|glm4_moe_lite_mtp",
                                        [LT_DRAFT_MODEL] = "draft_model",
                                        [LT_DRAFT_NGRAM] = "ngram",
                                        [LT_DRAFT_DSPARK] = "dspark"};
    for (size_t method = LT_DRAFT_MTP; method < LT_COUNT(names); method++)
        if (lt_is_one_of(name, names[method]))
            return (lt_draft_method)method;
    return LT_DRAFT_NONE;
}

static latens_status read_method(const json_object *config, lt_draft_options *draft, latens_error *error) {
    const char *model = NULL;
    LT_TRY(lt_json_get_string(config, "model", &model, NULL, error));
    const char *method = !model ? "" : strcmp(model, "ngram") == 0 ? "ngram" : "draft_model";
    LT_TRY(lt_json_get_string(config, "method", &method, NULL, error));
    draft->method = method_called(method);
    draft->drafting.taps = draft->method == LT_DRAFT_DSPARK;
    if (draft->method == LT_DRAFT_NONE)
        return LT_FAIL(error, *method ? LATENS_UNSUPPORTED : LATENS_INVALID,
                       "'method' must be mtp, dspark, draft_model or ngram, not '%.80s'", method);
    if (draft->method == LT_DRAFT_MTP && model)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "mtp uses the checkpoint's own layer; leave 'model' out");
    if (draft->method != LT_DRAFT_MODEL && draft->method != LT_DRAFT_DSPARK)
        return LATENS_OK;
    LT_TRY(lt_json_require(config, "model", error));
    draft->model = model ? strdup(model) : NULL;
    return draft->model ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* As in vLLM, one bound given alone is also the other. */
static latens_status read_lookup(const json_object *config, lt_draft_options *draft, latens_error *error) {
    int low = 0, high = 0;
    LT_TRY(lt_json_get_int(config, "prompt_lookup_min", 1, LONGEST_LOOKUP, &low, error));
    LT_TRY(lt_json_get_int(config, "prompt_lookup_max", LT_MAX(low, 1), LONGEST_LOOKUP, &high, error));
    draft->lookup_min = low ? low : high ? high : DEFAULT_LOOKUP_MIN;
    draft->lookup_max = high ? high : low ? low : DEFAULT_LOOKUP_MAX;
    return LATENS_OK;
}

/* These two take the values of the flags of the same names. */
static latens_status read_attention(const json_object *config, const latens_observer *observer,
                                    lt_draft_options *draft, latens_error *error) {
    const char *backend = "auto", *format = NULL;
    LT_TRY(lt_json_get_string(config, "attention_backend", &backend, NULL, error));
    LT_TRY(lt_json_get_string(config, "kv_cache_dtype", &format, NULL, error));
    latens_options own = {.observer = *observer};
    LT_TRY(latens_options_set(&own, "kv-cache-dtype", format ? format : "auto", error));
    LT_TRY(latens_options_set(&own, "attention-backend", backend, error));
    draft->attention_backend = own.attention_backend;
    draft->has_cache_format = format != NULL;
    draft->cache_format = own.cache_format;
    return LATENS_OK;
}

static latens_status read_config(const json_object *config, const latens_observer *observer,
                                 lt_draft_options *draft, latens_error *error) {
    if (!json_object_is_type(config, json_type_object))
        return LT_FAIL(error, LATENS_INVALID, "it must be a JSON object");
    LT_TRY(read_method(config, draft, error));
    LT_TRY(refuse_unknown_keys(config, error));
    lt_drafting *drafting = &draft->drafting;
    bool mtp = draft->method == LT_DRAFT_MTP;
    if (!mtp)
        LT_TRY(lt_json_require(config, "num_speculative_tokens", error));
    drafting->tokens = 1;
    LT_TRY(lt_json_get_int(config, "num_speculative_tokens", 1, mtp ? MOST_MTP_DRAFTS : LT_MAX_DRAFTS,
                           &drafting->tokens, error));
    LT_TRY(
        read_either(config, "draft_sample_method", "greedy", "probabilistic", &drafting->at_random, error));
    LT_TRY(read_either(config, "rejection_sample_method", "standard", "block", &drafting->by_block, error));
    drafting->at_random &= draft->method != LT_DRAFT_NGRAM; /* a lookup has one answer */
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
