/* Reads the fields that routes share. Types are checked here; the engine checks what values mean. */
#include "server/api.h"

#include "base/util.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LOGIT_BIAS = 100 };

void *api_keep(api_request *request, const void *bytes, size_t length) {
    return lt_arena_strndup(&request->arena, bytes, length);
}

static latens_status refuse_field(json_object *value, const api_refusal *refusal, latens_error *error) {
    json_object *harmless;
    LT_TRY(lt_json_parse(refusal->harmless, strlen(refusal->harmless), &harmless, error));
    bool allowed = false;
    for (size_t i = 0; i < json_object_array_length(harmless); i++)
        allowed = allowed || json_object_equal(value, json_object_array_get_idx(harmless, i));
    json_object_put(harmless);
    if (allowed)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, refusal->field,
                         "'%s' is not supported, and ignoring it would change the answer; leave it out",
                         refusal->field);
}

latens_status api_refuse_fields(const json_object *body, const api_refusal *refusals, size_t count,
                                latens_error *error) {
    for (size_t i = 0; i < count; i++) {
        json_object *value = lt_json_get(body, refusals[i].field);
        if (value)
            LT_TRY(refuse_field(value, &refusals[i], error));
    }
    return LATENS_OK;
}

/* Reads a field that is one string or an array of them. */
static latens_status read_strings(api_request *request, const json_object *body, const char *field,
                                  const char *const **items, size_t *count, latens_error *error) {
    const json_object *value = lt_json_get(body, field);
    bool several = json_object_is_type(value, json_type_array);
    *count = several ? json_object_array_length(value) : value != NULL;
    const char **strings = API_NEW(request, const char *, *count);
    if (!strings)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < *count; i++) {
        const char *text;
        LT_TRY(lt_json_as_string(several ? json_object_array_get_idx(value, i) : value, field, &text, NULL,
                                 error));
        strings[i] = api_keep(request, text, strlen(text));
        if (!strings[i])
            return LT_FAIL_MEMORY(error);
    }
    *items = strings;
    return LATENS_OK;
}

static latens_status read_token_list(api_request *request, const json_object *body, const char *field,
                                     const int32_t **tokens, size_t *count, latens_error *error) {
    const json_object *ids = lt_json_get(body, field);
    api_prompt list = {0};
    if (ids)
        LT_TRY(api_read_tokens(request, ids, field, &list, error));
    *tokens = list.tokens;
    *count = list.count;
    return LATENS_OK;
}

static latens_status read_stopping(api_request *request, const json_object *body, latens_error *error) {
    latens_request *sampling = &request->sampling;
    LT_TRY(lt_json_get_int(body, "min_tokens", 0, INT_MAX, &sampling->min_tokens, error));
    LT_TRY(lt_json_get_bool(body, "ignore_eos", &sampling->ignore_eos, error));
    LT_TRY(
        lt_json_get_bool(body, "include_stop_str_in_output", &sampling->include_stop_str_in_output, error));
    LT_TRY(read_strings(request, body, "stop", &sampling->stop, &sampling->stop_count, error));
    return read_token_list(request, body, "stop_token_ids", &sampling->stop_token_ids,
                           &sampling->stop_token_count, error);
}

static latens_status read_token_limits(api_request *request, const json_object *body, latens_error *error) {
    latens_request *sampling = &request->sampling;
    LT_TRY(read_token_list(request, body, "allowed_token_ids", &sampling->allowed_token_ids,
                           &sampling->allowed_token_count, error));
    if (sampling->allowed_token_ids && !sampling->allowed_token_count)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "allowed_token_ids",
                             "'allowed_token_ids' must not be empty");
    return read_strings(request, body, "bad_words", &sampling->bad_words, &sampling->bad_word_count, error);
}

static latens_status read_truncation(api_request *request, const json_object *body, latens_error *error) {
    const json_object *side = lt_json_get(body, "truncation_side");
    LT_TRY(lt_json_get_int(body, "truncate_prompt_tokens", -1, (int)api_context_length(request),
                           &request->truncation, error));
    if (!request->truncation && lt_json_get(body, "truncate_prompt_tokens"))
        return LT_FAIL_PARAM(error, LATENS_INVALID, "truncate_prompt_tokens",
                             "'truncate_prompt_tokens' must keep at least one token, or be -1");
    request->truncates_right = lt_json_is(side, "right");
    return !side || request->truncates_right || lt_json_is(side, "left")
               ? LATENS_OK
               : LT_FAIL_JSON(error, side, "truncation_side", "left or right");
}

latens_status api_read_alternative_count(const api_request *request, const json_object *body,
                                         const char *field, int *count, latens_error *error) {
    int vocab = latens_engine_describe(request->config->engine)->vocab_size;
    LT_TRY(lt_json_get_int(body, field, -1, LT_MAX(vocab, LATENS_MAX_LOGPROBS), count, error));
    *count = *count < 0 && lt_json_get(body, field) ? vocab : *count;
    return LATENS_OK;
}

latens_status api_check_stream_options(const api_request *request, const json_object *body,
                                       latens_error *error) {
    const json_object *options = lt_json_get(body, "stream_options");
    if (request->stream || !options || !json_object_object_length(options))
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_INVALID, "stream_options",
                         "'stream_options' can only be defined when 'stream' is true");
}

latens_status api_read_scores(api_request *request, const json_object *body, latens_error *error) {
    latens_request *sampling = &request->sampling;
    LT_TRY(api_read_alternative_count(request, body, "prompt_logprobs", &request->prompt_logprobs, error));
    if (request->stream && request->prompt_logprobs > 0)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "prompt_logprobs",
                             "'prompt_logprobs' are not available when 'stream' is true");
    request->prompt_logprobs = request->stream ? -1 : request->prompt_logprobs;
    sampling->prompt_logprobs = LT_MAX(request->prompt_logprobs, request->echo ? sampling->logprobs : -1);
    return read_token_list(request, body, "logprob_token_ids", &sampling->logprob_token_ids,
                           &sampling->logprob_token_count, error);
}

/* The token id that a key spells, or -1. */
static int32_t token_of_key(const char *key) {
    char *end;
    long token = strtol(key, &end, 10);
    return end == key || *end || token < 0 || token > INT32_MAX ? -1 : (int32_t)token;
}

/* Names as many bad keys as the message holds. */
static latens_status check_bias_keys(const json_object *biases, latens_error *error) {
    char bad[400];
    int length = 0;
    for (const struct lh_entry *entry = json_object_get_object(biases)->head; entry && length < 350;
         entry = entry->next)
        if (token_of_key(lh_entry_k(entry)) < 0)
            length += snprintf(bad + length, sizeof bad - (size_t)length, "%s'%.40s'", length ? ", " : "",
                               (const char *)lh_entry_k(entry));
    return length ? LT_FAIL_PARAM(error, LATENS_INVALID, "logit_bias",
                                  "the keys of 'logit_bias' must be token ids, not %s", bad)
                  : LATENS_OK;
}

static latens_status read_bias(const char *key, const json_object *value, latens_logit_bias *bias,
                               latens_error *error) {
    double amount;
    LT_TRY(lt_json_as_double(value, "logit_bias", -DBL_MAX, DBL_MAX, &amount, error));
    /* vLLM clamps too, and its clients rely on that. */
    *bias = (latens_logit_bias){token_of_key(key),
                                (float)LT_MAX(-MAX_LOGIT_BIAS, LT_MIN(amount, MAX_LOGIT_BIAS))};
    return LATENS_OK;
}

static latens_status read_logit_bias(api_request *request, const json_object *body, latens_error *error) {
    json_object *object = NULL;
    LT_TRY(lt_json_get_object(body, "logit_bias", &object, error));
    if (!object)
        return LATENS_OK;
    LT_TRY(check_bias_keys(object, error));
    latens_logit_bias *biases =
        API_NEW(request, latens_logit_bias, (size_t)json_object_object_length(object));
    if (!biases)
        return LT_FAIL_MEMORY(error);
    request->sampling.logit_bias = biases;
    json_object_object_foreach(object, key, value) {
        LT_TRY(read_bias(key, value, &biases[request->sampling.logit_bias_count++], error));
    }
    return LATENS_OK;
}

/* For a seed out of range, vLLM's clients look for the name of the bound that it breaks. */
static latens_status read_seed(latens_request *sampling, const json_object *body, latens_error *error) {
    json_object *given = lt_json_get(body, "seed");
    int64_t seed = -1; /* -1 means no seed, as in vLLM */
    latens_status status = lt_json_get_int64(body, "seed", INT64_MIN, INT64_MAX, &seed, error);
    if (status != LATENS_OK && fabs(json_object_get_double(given)) >= 0x1p63)
        lt_error_prefix(error, "%s",
                        json_object_get_double(given) < 0 ? "greater_than_equal" : "less_than_equal");
    sampling->has_seed = seed != -1;
    sampling->seed = (uint64_t)seed;
    return status;
}

static latens_status read_distribution(latens_request *sampling, const json_object *body,
                                       latens_error *error) {
    const struct {
        const char *field;
        float *value;
    } numbers[] = {{"temperature", &sampling->temperature},
                   {"top_p", &sampling->top_p},
                   {"min_p", &sampling->min_p},
                   {"presence_penalty", &sampling->presence_penalty},
                   {"frequency_penalty", &sampling->frequency_penalty},
                   {"repetition_penalty", &sampling->repetition_penalty},
                   {"length_penalty", &sampling->length_penalty}};
    for (size_t i = 0; i < LT_COUNT(numbers); i++)
        LT_TRY(lt_json_get_float(body, numbers[i].field, -FLT_MAX, FLT_MAX, numbers[i].value, error));
    LT_TRY(lt_json_get_int(body, "top_k", -1, INT_MAX, &sampling->top_k, error));
    LT_TRY(lt_json_get_bool(body, "use_beam_search", &sampling->use_beam_search, error));
    return read_seed(sampling, body, error);
}

static latens_status read_cache_salt(api_request *request, const json_object *body, latens_error *error) {
    latens_request *sampling = &request->sampling;
    const char *salt = NULL;
    LT_TRY(lt_json_get_string(body, "cache_salt", &salt, &sampling->cache_salt_length, error));
    if (!salt)
        return LATENS_OK;
    /* Treating an empty salt as none would share what the client meant to keep apart. */
    if (!sampling->cache_salt_length)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "cache_salt", "'cache_salt' must not be empty");
    sampling->cache_salt = api_keep(request, salt, sampling->cache_salt_length);
    return sampling->cache_salt ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* A decode server needs nothing of `kv_transfer_params`: it finds the prompt in the pool by its tokens. */
static latens_status read_routing(latens_request *sampling, const json_object *body, latens_error *error) {
    json_object *transfer = NULL;
    LT_TRY(lt_json_get_int64(body, "priority", INT64_MIN, INT64_MAX, &sampling->priority, error));
    LT_TRY(lt_json_get_object(body, "kv_transfer_params", &transfer, error));
    return lt_json_get_bool(transfer, "do_remote_decode", &sampling->awaits_store, error);
}

static latens_status read_reply_form(api_request *request, const json_object *body, latens_error *error) {
    json_object *options = NULL;
    request->tokens_as_ids = request->config->tokens_as_ids;
    LT_TRY(lt_json_get_bool(body, "stream", &request->stream, error));
    LT_TRY(lt_json_get_object(body, "stream_options", &options, error));
    LT_TRY(lt_json_get_bool(options, "include_usage", &request->include_usage, error));
    LT_TRY(lt_json_get_bool(options, "continuous_usage_stats", &request->continuous_usage, error));
    if (request->config->always_includes_usage)
        request->include_usage = request->continuous_usage = true;
    LT_TRY(lt_json_get_bool(body, "skip_special_tokens", &request->sampling.skip_special_tokens, error));
    LT_TRY(lt_json_get_bool(body, "return_token_ids", &request->return_token_ids, error));
    request->returns_prompt_ids = request->return_token_ids;
    return lt_json_get_bool(body, "return_tokens_as_token_ids", &request->tokens_as_ids, error);
}

static latens_status read_choice_count(api_request *request, const json_object *body, latens_error *error) {
    request->n = 1;
    LT_TRY(lt_json_get_int(body, "n", 1, INT_MAX, &request->n, error));
    int best_of = request->n;
    LT_TRY(lt_json_get_int(body, "best_of", 1, INT_MAX, &best_of, error));
    if (best_of > request->n)
        return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "best_of",
                             "'best_of' above 'n' is not supported; raise 'n' and choose among the replies");
    return LATENS_OK;
}

latens_status api_read_sampling(api_request *request, const json_object *body, latens_error *error) {
    static const api_refusal refusals[] = {
        {"structural_tag", "[]"},       {"guided_json", "[]"},
        {"guided_regex", "[]"},         {"guided_choice", "[]"},
        {"guided_grammar", "[]"},       {"logits_processors", "[[]]"},
        {"repetition_detection", "[]"}, {"watermarking", "[false]"},
        {"vllm_xargs", "[{}]"},         {"previous_input_messages", "[[]]"}};
    latens_request_init(request->config->engine, &request->sampling, sizeof request->sampling);
    request->prompt_logprobs = -1;
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    LT_TRY(read_token_limits(request, body, error));
    LT_TRY(read_truncation(request, body, error));
    LT_TRY(read_choice_count(request, body, error));
    LT_TRY(read_distribution(&request->sampling, body, error));
    LT_TRY(read_logit_bias(request, body, error));
    LT_TRY(read_stopping(request, body, error));
    LT_TRY(read_cache_salt(request, body, error));
    LT_TRY(read_routing(&request->sampling, body, error));
    return read_reply_form(request, body, error);
}
