/* A request's defaults and limits. Errors name the field as the HTTP API does. */
#include "engine/job.h"

#include "base/utf8.h"

#include <float.h>

enum { MAX_STOP_STRINGS = 256, MAX_STOP_BYTES = 1024, MAX_STOP_TOKENS = 1024 };

#define REFUSE(field, ...) LT_FAIL_PARAM(error, LATENS_INVALID, field, "'" field "' " __VA_ARGS__)

void lt_request_defaults(const lt_job_rules *rules, latens_request *request) {
    const lt_generation_config *generation = &rules->generation;
    *request = (latens_request){.size = sizeof *request,
                                .max_tokens = -1,
                                .skip_special_tokens = true,
                                .temperature = generation->temperature,
                                .top_p = generation->top_p,
                                .min_p = generation->min_p,
                                .top_k = generation->top_k,
                                .repetition_penalty = generation->repetition_penalty,
                                .logprobs = -1,
                                .prompt_logprobs = -1};
}

static latens_status check_token(const lt_job_rules *rules, const char *field, int32_t token,
                                 latens_error *error) {
    if (token >= 0 && token < rules->vocab)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_INVALID, field,
                         "'%s' has token id %d, outside the vocabulary of 0 to %d", field, token,
                         rules->vocab - 1);
}

static latens_status check_lengths(const lt_job_rules *rules, const latens_request *request,
                                   latens_error *error) {
    if (!request->prompt || !request->prompt_count)
        return REFUSE("prompt", "must have at least one token");
    if (request->max_tokens < -1)
        return REFUSE("max_tokens", "must not be negative");
    if (request->prompt_count > (size_t)rules->max_length - (request->max_tokens != 0))
        return REFUSE("prompt",
                      "has %zu tokens, but this model's maximum context length is %d tokens, reply included",
                      request->prompt_count, rules->max_length);
    int32_t room = rules->max_length - (int32_t)request->prompt_count;
    if (request->max_tokens > room)
        return REFUSE(
            "max_tokens",
            "is %d, but this model's maximum context length is %d tokens and the prompt has %zu; ask for at "
            "most %d",
            request->max_tokens, rules->max_length, request->prompt_count, room);
    if (request->min_tokens < 0 ||
        request->min_tokens > (request->max_tokens < 0 ? room : request->max_tokens))
        return REFUSE("min_tokens", "must be from 0 to max_tokens");
    if (request->stable_count > request->prompt_count)
        return REFUSE("stable_count", "must not exceed the prompt's length");
    for (size_t i = 0; i < request->prompt_count; i++)
        LT_TRY(check_token(rules, "prompt", request->prompt[i], error));
    return LATENS_OK;
}

static latens_status check_stops(const lt_job_rules *rules, const latens_request *request,
                                 latens_error *error) {
    int most_tokens = request->min_tokens ? LT_MAX_BARRED_TOKENS - LT_MAX_EOS_TOKENS : MAX_STOP_TOKENS;
    if (request->stop_token_count > (size_t)most_tokens)
        return REFUSE("stop_token_ids", "may have at most %d tokens", most_tokens);
    for (size_t i = 0; i < request->stop_token_count; i++)
        LT_TRY(check_token(rules, "stop_token_ids", request->stop_token_ids[i], error));
    if (request->stop_count && !rules->tokenizer)
        return REFUSE("stop", "needs a tokenizer, and this checkpoint has none");
    if (request->stop_count > MAX_STOP_STRINGS)
        return REFUSE("stop", "may have at most %d strings", MAX_STOP_STRINGS);
    for (size_t i = 0; i < request->stop_count; i++) {
        size_t length = request->stop[i] ? strlen(request->stop[i]) : 0;
        if (!length || length > MAX_STOP_BYTES || lt_utf8_valid_prefix(request->stop[i], length) < length)
            return REFUSE("stop", "strings must be 1 to %d bytes of UTF-8", MAX_STOP_BYTES);
    }
    return LATENS_OK;
}

static latens_status check_constraint(const lt_job_rules *rules, const latens_request *request,
                                      latens_error *error) {
    if (!rules->tokenizer || !rules->generation.eos_count)
        return REFUSE("response_format", "needs a tokenizer and an end token, and this checkpoint lacks one");
    if (request->ignore_eos)
        return REFUSE("ignore_eos", "cannot be used with a constrained reply, which ends when it is whole");
    if (request->min_tokens)
        return REFUSE("min_tokens", "cannot be used with a constrained reply, which ends when it is whole");
    return LATENS_OK;
}

static latens_status check_range(const char *field, float value, float low, float high, const char *range,
                                 latens_error *error) {
    if (value >= low && value <= high)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_INVALID, field, "'%s' must be %s, not %g", field, range,
                         (double)value);
}

static latens_status check_sampling(const lt_job_rules *rules, const latens_request *request,
                                    latens_error *error) {
    LT_TRY(check_range("temperature", request->temperature, 0, FLT_MAX, "0 or more", error));
    LT_TRY(check_range("top_p", request->top_p, FLT_MIN, 1, "above 0 and at most 1", error));
    LT_TRY(check_range("min_p", request->min_p, 0, 1, "from 0 to 1", error));
    LT_TRY(check_range("top_k", (float)request->top_k, -1, FLT_MAX, "-1 or more", error));
    LT_TRY(check_range("presence_penalty", request->presence_penalty, -2, 2, "from -2 to 2", error));
    LT_TRY(check_range("frequency_penalty", request->frequency_penalty, -2, 2, "from -2 to 2", error));
    LT_TRY(check_range("repetition_penalty", request->repetition_penalty, 1e-6f, 1e6f, "from 1e-6 to 1e6",
                       error));
    LT_TRY(check_range("logprobs", (float)request->logprobs, -1, LATENS_MAX_LOGPROBS, "at most 20", error));
    LT_TRY(check_range("prompt_logprobs", (float)request->prompt_logprobs, -1, LATENS_MAX_LOGPROBS,
                       "at most 20", error));
    if (request->logit_bias_count > LATENS_MAX_LOGIT_BIASES)
        return REFUSE("logit_bias", "may have at most %d tokens", LATENS_MAX_LOGIT_BIASES);
    for (size_t i = 0; i < request->logit_bias_count; i++) {
        latens_logit_bias bias = request->logit_bias[i];
        LT_TRY(check_token(rules, "logit_bias", bias.token, error));
        LT_TRY(check_range("logit_bias", bias.bias, -100, 100, "from -100 to 100", error));
        for (size_t j = 0; j < i; j++)
            if (request->logit_bias[j].token == bias.token)
                return REFUSE("logit_bias", "has token id %d twice", bias.token);
    }
    return LATENS_OK;
}

latens_status lt_request_check(const lt_job_rules *rules, const latens_request *request,
                               latens_error *error) {
    LT_TRY(check_lengths(rules, request, error));
    LT_TRY(check_stops(rules, request, error));
    if (request->constraint)
        LT_TRY(check_constraint(rules, request, error));
    return check_sampling(rules, request, error);
}
