/* A request's defaults and limits. Errors name the field as the HTTP API does. */
#include "engine/request.h"

#include "base/utf8.h"

#include <float.h>
#include <stdlib.h>

enum {
    MAX_STOP_STRINGS = 256,
    MAX_STOP_BYTES = 1024,
    MAX_STOP_TOKENS = 1024,
    MAX_BAD_WORDS = 512,
    MAX_BAD_WORD_BYTES = 128
};

#define REFUSE(field, ...) LT_FAIL_PARAM(error, LATENS_INVALID, field, "'" field "' " __VA_ARGS__)

void lt_request_defaults(const lt_request_rules *rules, latens_request *params) {
    const lt_generation_config *generation = &rules->generation;
    *params = (latens_request){.size = sizeof *params,
                               .max_tokens = -1,
                               .data_parallel_rank = -1,
                               .skip_special_tokens = true,
                               .temperature = generation->temperature,
                               .top_p = generation->top_p,
                               .min_p = generation->min_p,
                               .top_k = generation->top_k,
                               .repetition_penalty = generation->repetition_penalty,
                               .presence_penalty = generation->presence_penalty,
                               .frequency_penalty = generation->frequency_penalty,
                               .length_penalty = 1,
                               .logprobs = -1,
                               .prompt_logprobs = -1};
}

static latens_status check_token(const lt_request_rules *rules, const char *field, int32_t token,
                                 latens_error *error) {
    if (token >= 0 && token < rules->vocab)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_INVALID, field,
                         "'%s' has token id %d, which is out of vocabulary: the model has %d tokens", field,
                         token, rules->vocab);
}

static latens_status check_lengths(const lt_request_rules *rules, const latens_request *params,
                                   latens_error *error) {
    if (!params->prompt || !params->prompt_count)
        return REFUSE("prompt", "must have at least one token");
    if (params->max_tokens < -1)
        return REFUSE("max_tokens", "must not be negative");
    if (params->prompt_count > (size_t)rules->max_length - (params->max_tokens != 0))
        return REFUSE("prompt",
                      "has %zu tokens, but this model's maximum context length is %d tokens, reply included",
                      params->prompt_count, rules->max_length);
    int32_t room = rules->max_length - (int32_t)params->prompt_count;
    if (params->max_tokens > room)
        return REFUSE(
            "max_tokens",
            "is %d, but this model's maximum context length is %d tokens and the prompt has %zu; ask for at "
            "most %d",
            params->max_tokens, rules->max_length, params->prompt_count, room);
    if (params->min_tokens < 0 || params->min_tokens > (params->max_tokens < 0 ? room : params->max_tokens))
        return REFUSE("min_tokens", "must be from 0 to max_tokens");
    if (params->stable_count > params->prompt_count)
        return REFUSE("stable_count", "must not exceed the prompt's length");
    uint32_t largest = 0; /* a negative id is the largest of all */
    for (size_t i = 0; i < params->prompt_count; i++)
        largest = LT_MAX(largest, (uint32_t)params->prompt[i]);
    return check_token(rules, "prompt", (int32_t)largest, error);
}

static latens_status check_stops(const lt_request_rules *rules, const latens_request *params,
                                 latens_error *error) {
    int most_tokens = params->min_tokens ? LT_MAX_BARRED_TOKENS - LT_MAX_EOS_TOKENS : MAX_STOP_TOKENS;
    if (params->stop_token_count > (size_t)most_tokens)
        return REFUSE("stop_token_ids", "may have at most %d tokens", most_tokens);
    for (size_t i = 0; i < params->stop_token_count; i++)
        LT_TRY(check_token(rules, "stop_token_ids", params->stop_token_ids[i], error));
    if (params->stop_count && !rules->tokenizer)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "stop",
                             "stop strings require a tokenizer, and this checkpoint has none");
    if (params->stop_count > MAX_STOP_STRINGS)
        return REFUSE("stop", "may have at most %d strings", MAX_STOP_STRINGS);
    const latens_reasoning *tags = &params->reasoning;
    bool overruns = tags->open[LATENS_MAX_TAG_BYTES - 1] || tags->close[0][LATENS_MAX_TAG_BYTES - 1] ||
                    tags->close[1][LATENS_MAX_TAG_BYTES - 1];
    for (size_t i = 0; i < LATENS_MAX_MARKER_TOKENS; i++)
        overruns = overruns || tags->tokens.items[i].text[sizeof tags->tokens.items[i].text - 1];
    if (overruns)
        return REFUSE("reasoning", "must be zeroed, or come from latens_prompt_reasoning");
    for (size_t i = 0; i < params->stop_count; i++) {
        size_t length = params->stop[i] ? strlen(params->stop[i]) : 0;
        if (!length || length > MAX_STOP_BYTES || lt_utf8_valid_prefix(params->stop[i], length) < length)
            return REFUSE("stop", "strings must be 1 to %d bytes of UTF-8", MAX_STOP_BYTES);
    }
    return LATENS_OK;
}

static latens_status check_token_lists(const lt_request_rules *rules, const latens_request *params,
                                       latens_error *error) {
    if (params->logprob_token_count > LATENS_MAX_LOGPROBS)
        return REFUSE("logprob_token_ids", "may have at most %d tokens", LATENS_MAX_LOGPROBS);
    if (params->logprob_token_count && params->logprobs < 0)
        return REFUSE("logprob_token_ids", "needs 'logprobs'");
    for (size_t i = 0; i < params->logprob_token_count; i++)
        LT_TRY(check_token(rules, "logprob_token_ids", params->logprob_token_ids[i], error));
    if (params->allowed_token_count > (size_t)rules->vocab)
        return REFUSE("allowed_token_ids", "has more tokens than the vocabulary");
    for (size_t i = 0; i < params->allowed_token_count; i++)
        LT_TRY(check_token(rules, "allowed_token_ids", params->allowed_token_ids[i], error));
    if (params->bad_word_count && !rules->tokenizer)
        return REFUSE("bad_words", "needs a tokenizer, and this checkpoint has none");
    if (params->bad_word_count > MAX_BAD_WORDS)
        return REFUSE("bad_words", "may have at most %d texts", MAX_BAD_WORDS);
    for (size_t i = 0; i < params->bad_word_count; i++) {
        const char *word = params->bad_words[i];
        size_t length = word ? strlen(word) : 0;
        if (!length || length > MAX_BAD_WORD_BYTES || !word[strspn(word, " ")] ||
            lt_utf8_valid_prefix(word, length) < length)
            return REFUSE("bad_words", "texts must be 1 to %d bytes of UTF-8, and not only spaces",
                          MAX_BAD_WORD_BYTES);
    }
    return LATENS_OK;
}

static latens_status check_constraint(const lt_request_rules *rules, const latens_request *params,
                                      latens_error *error) {
    if (!rules->tokenizer || !rules->generation.eos_count)
        return REFUSE("response_format", "needs a tokenizer and an end token, and this checkpoint lacks one");
    if (params->constraint->only_limits_reasoning)
        return LATENS_OK;
    if (params->ignore_eos)
        return REFUSE("ignore_eos", "cannot be used with a constrained reply, which ends when it is whole");
    if (params->min_tokens)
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

static int compare_tokens(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static latens_status check_biases(const lt_request_rules *rules, const latens_request *params,
                                  latens_error *error) {
    int32_t tokens[LATENS_MAX_LOGIT_BIASES];
    if (params->logit_bias_count > LATENS_MAX_LOGIT_BIASES)
        return REFUSE("logit_bias", "may have at most %d tokens", LATENS_MAX_LOGIT_BIASES);
    for (size_t i = 0; i < params->logit_bias_count; i++) {
        tokens[i] = params->logit_bias[i].token;
        LT_TRY(check_token(rules, "logit_bias", tokens[i], error));
        LT_TRY(check_range("logit_bias", params->logit_bias[i].bias, -100, 100, "from -100 to 100", error));
    }
    qsort(tokens, params->logit_bias_count, sizeof *tokens, compare_tokens);
    for (size_t i = 1; i < params->logit_bias_count; i++)
        if (tokens[i] == tokens[i - 1])
            return REFUSE("logit_bias", "has token id %d twice", tokens[i]);
    return LATENS_OK;
}

static latens_status check_sampling(const lt_request_rules *rules, const latens_request *params,
                                    latens_error *error) {
    LT_TRY(check_range("temperature", params->temperature, 0, FLT_MAX, "0 or more", error));
    LT_TRY(check_range("top_p", params->top_p, FLT_MIN, 1, "above 0 and at most 1", error));
    LT_TRY(check_range("min_p", params->min_p, 0, 1, "from 0 to 1", error));
    LT_TRY(check_range("top_k", (float)params->top_k, -1, FLT_MAX, "-1 or more", error));
    LT_TRY(check_range("presence_penalty", params->presence_penalty, -2, 2, "from -2 to 2", error));
    LT_TRY(check_range("frequency_penalty", params->frequency_penalty, -2, 2, "from -2 to 2", error));
    LT_TRY(check_range("repetition_penalty", params->repetition_penalty, 1e-6f, 1e6f, "from 1e-6 to 1e6",
                       error));
    if (params->logprobs < -1 || params->logprobs > rules->max_logprobs)
        return REFUSE("logprobs", "must be at most %d (--max-logprobs), not %d", rules->max_logprobs,
                      params->logprobs);
    if (params->prompt_logprobs < -1 || params->prompt_logprobs > rules->max_logprobs)
        return REFUSE("prompt_logprobs", "must be at most %d (--max-logprobs), not %d", rules->max_logprobs,
                      params->prompt_logprobs);
    return check_biases(rules, params, error);
}

static latens_status check_beams(const lt_request_rules *rules, const latens_request *params,
                                 latens_error *error) {
    const struct {
        const char *field;
        bool is_set;
    } conflicts[] = {{"max_tokens", !params->max_tokens || rules->generation.max_new_tokens < 1},
                     {"min_tokens", params->min_tokens > 0},
                     {"stop", params->stop_count > 0},
                     {"logit_bias", params->logit_bias_count > 0},
                     {"logprobs", params->logprobs > LATENS_MAX_LOGPROBS},
                     {"prompt_logprobs", params->prompt_logprobs >= 0},
                     {"logprob_token_ids", params->logprob_token_count > 0},
                     {"allowed_token_ids", params->allowed_token_count > 0},
                     {"bad_words", params->bad_word_count > 0},
                     {"response_format", params->constraint != NULL}};
    for (size_t i = 0; i < LT_COUNT(conflicts); i++)
        if (conflicts[i].is_set)
            return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, conflicts[i].field,
                                 "beam search cannot honour this '%s'; leave it out", conflicts[i].field);
    int32_t widest = LT_MIN(rules->max_logprobs, rules->vocab) / 2;
    if (LT_MAX(params->n, 1) > widest)
        return REFUSE("n", "must be at most %d for beam search, which is half of --max-logprobs", widest);
    return check_range("length_penalty", params->length_penalty, -FLT_MAX, FLT_MAX, "finite", error);
}

latens_status lt_request_check(const lt_request_rules *rules, const latens_request *params,
                               latens_error *error) {
    if (params->data_parallel_rank < -1 || params->data_parallel_rank >= rules->engines)
        return REFUSE("data_parallel_rank", "must be below --data-parallel-size, which is %d",
                      rules->engines);
    if (params->n < 0)
        return REFUSE("n", "must not be negative");
    LT_TRY(check_lengths(rules, params, error));
    LT_TRY(check_stops(rules, params, error));
    LT_TRY(check_token_lists(rules, params, error));
    if (params->constraint)
        LT_TRY(check_constraint(rules, params, error));
    if (params->use_beam_search)
        LT_TRY(check_beams(rules, params, error));
    return check_sampling(rules, params, error);
}
